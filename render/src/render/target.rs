use std::sync::LazyLock;

use anyhow::{Context, ensure};
use regex::{Regex, RegexBuilder};
use serde_json::Value;
use spokesync_api::{
    LabelRequirement, LabelSelector, Target,
    names::{is_label_key, is_label_value},
};
use spokesync_proto::ObjectKey;

const MAX_PATTERN_BYTES: usize = 256 << 10;

/// A `Target` that has been checked and compiled, so that objects can be matched against it.
pub struct Matcher<'a> {
    /// The patterns for group, version, kind, namespace and name, in that order. `None` matches anything.
    patterns: Vec<Option<Regex>>,
    labels: Vec<Requirement<'a>>,
    annotations: Vec<Requirement<'a>>,
}

struct Requirement<'a> {
    key: &'a str,
    /// The values that match. If this is empty, any value does.
    values: Vec<&'a str>,
    is_negated: bool,
}

impl<'a> Requirement<'a> {
    fn all_of(selector: &'a str) -> anyhow::Result<Vec<Self>> {
        static REQUIREMENT: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(
                r"^\s*(!)?\s*([^\s,=!()]+)\s*(?:(==?|!=)\s*([^\s,]*)|\s(in|notin)\s*\(([^)]*)\))?\s*(?:,|$)",
            )
            .expect("it is constant")
        });
        let mut rest = selector.trim();
        let mut requirements = Vec::new();
        let malformed = || format!("{selector:?} is not a label selector");
        while !rest.is_empty() {
            let found = REQUIREMENT.captures(rest).with_context(malformed)?;
            let part = |index| found.get(index).map(|part| part.as_str());
            let key = part(2).unwrap_or_default();
            let list = part(4).or(part(6));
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
        Ok(requirements)
    }

    fn holds(&self, map: &Value) -> bool {
        let Self { key, values, is_negated } = self;
        map[key].as_str().is_some_and(|value| values.is_empty() || values.contains(&value)) != *is_negated
    }
}

/// Reads a label selector as kubectl's `--selector` takes it.
pub fn parse_selector(text: &str) -> anyhow::Result<LabelSelector> {
    let expression = |Requirement { key, values, is_negated }| LabelRequirement {
        key: key.into(),
        operator: match (values.is_empty(), is_negated) {
            (true, false) => "Exists".into(),
            (true, true) => "DoesNotExist".into(),
            (false, false) => "In".into(),
            (false, true) => "NotIn".into(),
        },
        values: values.into_iter().map(String::from).collect(),
    };
    let match_expressions = Requirement::all_of(text)?.into_iter().map(expression).collect();
    Ok(LabelSelector { match_expressions, ..LabelSelector::default() })
}

fn compile(pattern: &str) -> anyhow::Result<Regex> {
    let regex = RegexBuilder::new(&format!("^(?:{pattern})$")).size_limit(MAX_PATTERN_BYTES).build().ok();
    regex.with_context(|| format!("{pattern:?} is not a regular expression; write .* for any text"))
}

impl<'a> Matcher<'a> {
    pub fn new(target: &'a Target) -> anyhow::Result<Self> {
        let Target { group, version, kind, namespace, name, label_selector, annotation_selector } = target;
        let others = [version, kind, namespace, name].map(|word| Some(word).filter(|word| !word.is_empty()));
        let patterns =
            [group.as_ref()].into_iter().chain(others).map(|word| word.map(|word| compile(word)).transpose());
        Ok(Self {
            patterns: patterns.collect::<Result<_, _>>()?,
            labels: Requirement::all_of(label_selector)?,
            annotations: Requirement::all_of(annotation_selector)?,
        })
    }

    pub(super) fn matches(&self, key: &ObjectKey, object: &Value) -> bool {
        self.matches_in(&key.namespace, object)
    }

    /// Matches an object that has yet to be given its namespace, as kustomize sees it.
    pub(super) fn matches_as_written(&self, object: &Value) -> bool {
        self.matches_in(object["metadata"]["namespace"].as_str().unwrap_or("default"), object)
    }

    fn matches_in(&self, namespace: &str, object: &Value) -> bool {
        let metadata = &object["metadata"];
        let [api_version, kind, name] = [&object["apiVersion"], &object["kind"], &metadata["name"]]
            .map(|word| word.as_str().unwrap_or_default());
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        let mut pairs = self.patterns.iter().zip([group, version, kind, namespace, name]);
        pairs.all(|(pattern, word)| pattern.as_ref().is_none_or(|pattern| pattern.is_match(word)))
            && self.labels.iter().all(|requirement| requirement.holds(&metadata["labels"]))
            && self.annotations.iter().all(|requirement| requirement.holds(&metadata["annotations"]))
    }
}
