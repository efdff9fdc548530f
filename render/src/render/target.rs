use std::sync::LazyLock;

use anyhow::{Context, ensure};
use regex::Regex;
use serde_json::Value;
use spokesync_api::{
    Target,
    names::{is_label_key, is_label_value},
};
use spokesync_proto::ObjectKey;

/// A target whose label selector is known to be well formed.
pub struct Matcher<'a> {
    target: &'a Target,
    requirements: Vec<Requirement<'a>>,
}

struct Requirement<'a> {
    key: &'a str,
    /// Empty for any.
    values: Vec<&'a str>,
    is_negated: bool,
}

impl<'a> Matcher<'a> {
    pub fn new(target: &'a Target) -> anyhow::Result<Self> {
        static REQUIREMENT: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(
                r"^\s*(!)?\s*([^\s,=!()]+)\s*(?:(==?|!=)\s*([^\s,]*)|\s(in|notin)\s*\(([^)]*)\))?\s*(?:,|$)",
            )
            .expect("it is constant")
        });
        let (mut rest, mut requirements) = (target.label_selector.trim(), Vec::new());
        let malformed = || format!("{:?} is not a label selector", target.label_selector);
        while !rest.is_empty() {
            let found = REQUIREMENT.captures(rest).with_context(malformed)?;
            let part = |index| found.get(index).map(|part| part.as_str());
            let (key, list) = (part(2).unwrap_or_default(), part(4).or(part(6)));
            let values = Vec::from_iter(list.into_iter().flat_map(|list| list.split(',')).map(str::trim));
            ensure!(
                is_label_key(key)
                    && values.iter().all(|value| is_label_value(value))
                    && part(1).and(list).is_none(),
                malformed()
            );
            requirements.push(Requirement {
                key,
                values,
                is_negated: part(1).is_some() || part(3) == Some("!=") || part(5) == Some("notin"),
            });
            rest = &rest[found[0].len()..];
        }
        Ok(Self { target, requirements })
    }

    pub(super) fn matches(&self, key: &ObjectKey, object: &Value) -> bool {
        let Target { group, kind, namespace, name, .. } = self.target;
        let holds = |Requirement { key, values, is_negated }: &Requirement<'_>| {
            object["metadata"]["labels"][key]
                .as_str()
                .is_some_and(|value| values.is_empty() || values.contains(&value))
                != *is_negated
        };
        group.as_ref().is_none_or(|group| group == key.kind.group())
            && [(kind, key.kind.kind()), (namespace, &key.namespace), (name, &key.name)]
                .iter()
                .all(|(wanted, own)| wanted.is_empty() || wanted == own)
            && self.requirements.iter().all(holds)
    }
}
