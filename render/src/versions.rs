//! Versions and their ranges, in Helm's dialect. Cargo's dialect has no `||`, and takes `1.2.3` for `^1.2.3`.

use std::{cmp::Ordering, str::FromStr, sync::LazyLock};

use regex::Regex;
use semver::{Prerelease, Version};

pub struct Range(Vec<Vec<Bound>>);

/// A version of which the last numbers may be left open.
struct Partial {
    numbers: Vec<u64>,
    pre: Prerelease,
}

struct Bound {
    operator: String,
    version: Partial,
}

impl Partial {
    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix('v').unwrap_or(text).split('+').next()?;
        let (numbers, pre) = text.split_once('-').unwrap_or((text, ""));
        let parts = Vec::from_iter(numbers.split('.'));
        if parts.len() > 3 {
            return None;
        }
        let numbers =
            parts.iter().take_while(|part| !["x", "X", "*"].contains(part)).map(|part| part.parse().ok());
        Some(Self { numbers: numbers.collect::<Option<_>>()?, pre: Prerelease::new(pre).ok()? })
    }

    fn lowest(&self) -> Version {
        let number = |index: usize| self.numbers.get(index).copied().unwrap_or(0);
        Version { pre: self.pre.clone(), ..Version::new(number(0), number(1), number(2)) }
    }

    /// Compares `version` with this partial version, by at most the first `numbers` numbers.
    fn place(&self, version: &Version, numbers: usize) -> Ordering {
        let compared = &self.numbers[..numbers.min(self.numbers.len())];
        [version.major, version.minor, version.patch][..compared.len()].cmp(compared)
    }
}

impl Bound {
    fn admits(&self, candidate: &Version) -> bool {
        let version = &self.version;
        let order = match version.numbers.len() {
            3 => candidate.cmp(&version.lowest()),
            _ => version.place(candidate, 3),
        };
        let is_from = *candidate >= version.lowest();
        match self.operator.as_str() {
            "!=" => order.is_ne(),
            ">" => order.is_gt(),
            "<" => order.is_lt(),
            ">=" | "=>" => order.is_ge(),
            "<=" | "=<" => order.is_le(),
            "~" | "~>" => is_from && version.place(candidate, 2).is_eq(),
            "^" => {
                let fixed = version.numbers.iter().take_while(|number| **number == 0).count() + 1;
                is_from && version.place(candidate, fixed).is_eq()
            }
            _ => order.is_eq(),
        }
    }
}

impl FromStr for Range {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        static HYPHEN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(\S+)\s+-\s+(\S+)").expect("it is constant"));
        static BOUND: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?:(!=|>=|=>|<=|=<|~>|[=<>~^])\s*)?([^\s,]+)").expect("it is constant")
        });
        let bound = |found: regex::Captures<'_>| {
            let operator = found.get(1).map_or("", |operator| operator.as_str()).into();
            Some(Bound { operator, version: Partial::parse(&found[2])? })
        };
        let all_of = |text: &str| {
            let bounds: Vec<_> = BOUND
                .captures_iter(&HYPHEN.replace_all(text, ">=$1 <=$2"))
                .map(bound)
                .collect::<Option<_>>()?;
            (!bounds.is_empty()).then_some(bounds)
        };
        let alternatives =
            if text.is_empty() { "*" } else { text }.split("||").map(all_of).collect::<Option<_>>();
        alternatives
            .map(Self)
            .ok_or_else(|| anyhow::anyhow!("{text:?} is not a range of versions, such as \">=1.2 <2\""))
    }
}

impl Range {
    pub fn admits(&self, text: &str) -> bool {
        self.admitted(text).is_some()
    }

    /// Returns the item with the highest version in the range. Items that have no valid version are skipped.
    pub fn highest<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        version: impl Fn(&T) -> String,
    ) -> Option<T> {
        let admitted = items.into_iter().filter_map(|item| {
            let text = version(&item);
            Some(((self.admitted(&text)?, text), item))
        });
        admitted.max_by(|(one, _), (other, _)| one.cmp(other)).map(|(_, item)| item)
    }

    /// Returns the highest tag in the range. Only a version with all three numbers counts, as a date, a commit or a
    /// floating `1.2` is not a release.
    pub fn highest_tag<T>(
        &self,
        tags: impl IntoIterator<Item = T>,
        version: impl Fn(&T) -> String,
    ) -> Option<T> {
        let is_release =
            |tag: &T| Partial::parse(&version(tag)).is_some_and(|partial| partial.numbers.len() == 3);
        self.highest(tags.into_iter().filter(is_release), &version)
    }

    fn admitted(&self, text: &str) -> Option<Version> {
        let partial = Partial::parse(text)?;
        let has_wildcard = text.split(['-', '+']).next()?.contains(['x', 'X', '*']);
        let version = partial.lowest();
        let admits = |bounds: &Vec<Bound>| {
            (version.pre.is_empty() || bounds.iter().any(|bound| !bound.version.pre.is_empty()))
                && bounds.iter().all(|bound| bound.admits(&version))
        };
        (!has_wildcard && self.0.iter().any(admits)).then_some(version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_takes_the_highest_that_it_admits() {
        let tags = [
            "0.1.1",
            "0.1.9",
            "0.2.0",
            "v1.2.3",
            "1.2.10",
            "1.3.0-rc.1",
            "1.9",
            "2.0.0+build",
            "3.0.0-beta",
            "main",
            "4.x",
        ];
        for (range, highest) in [
            ("", Some("2.0.0+build")),
            ("1.2.3", Some("v1.2.3")),
            ("=v1.2.3", Some("v1.2.3")),
            ("1.2", Some("1.2.10")),
            ("1.x", Some("1.9")),
            ("~1.2.3", Some("1.2.10")),
            ("~1", Some("1.9")),
            ("^1.2.3", Some("1.9")),
            ("^0.1.1", Some("0.1.9")),
            ("^0", Some("0.2.0")),
            (">= 1.0, <1.9", Some("1.2.10")),
            (">1.2 <2", Some("1.9")),
            ("<=1.2", Some("1.2.10")),
            ("<1.2.10 != 1.2.3", Some("0.2.0")),
            ("0.1 - 1.2", Some("1.2.10")),
            ("0.1.x || 1.2.3", Some("v1.2.3")),
            (">=1.3.0-0 <1.4", Some("1.3.0-rc.1")),
            (">=0.0.0-0", Some("3.0.0-beta")),
            (">2", None),
        ] {
            assert_eq!(
                range.parse::<Range>().unwrap().highest(tags, |tag| tag.to_string()),
                highest,
                "{range}"
            );
        }
        let any: Range = "*".parse().unwrap();
        assert_eq!(any.highest_tag(["20240101", "1.2.3", "1.9"], |tag| tag.to_string()), Some("1.2.3"));
        assert!(
            ["latest", "1.2.3.4", ">", "1 ||", "--upload-pack=x"]
                .iter()
                .all(|text| text.parse::<Range>().is_err())
        );
    }
}
