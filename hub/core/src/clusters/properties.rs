//! What a template can read about a cluster.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_api::names::ClusterName;

pub type Values = BTreeMap<String, String>;

const GO_KEYWORDS: [&str; 25] = [
    "break",
    "case",
    "chan",
    "const",
    "continue",
    "default",
    "defer",
    "else",
    "fallthrough",
    "for",
    "func",
    "go",
    "goto",
    "if",
    "import",
    "interface",
    "map",
    "package",
    "range",
    "return",
    "select",
    "struct",
    "switch",
    "type",
    "var",
];

/// The properties of one cluster. An error says why a ConfigMap or Secret cannot be read, which is not the same as an
/// empty one.
#[derive(PartialEq)]
pub struct Properties {
    plain: Result<Values, String>,
    /// The properties that only the templates in a Secret can read.
    secret: Result<Values, String>,
}

/// The sources of a cluster's properties, in order of precedence, the highest first.
pub struct PropertySources<'a> {
    pub secret: Result<Option<&'a Values>, String>,
    pub config_map: Result<Option<&'a Values>, String>,
    pub annotations: &'a Values,
    pub labels: &'a Values,
}

impl Properties {
    pub fn new(cluster: &ClusterName, sources: PropertySources<'_>) -> Self {
        let usable = |values: &Values| -> Values {
            values
                .iter()
                .filter(|(key, _)| is_go_identifier(key))
                .map(|(k, v)| (k.clone(), v.clone()))
                .collect()
        };
        let plain = sources.config_map.map(|config_map| {
            let mut plain = Values::from([("clusterName".into(), cluster.to_string())]);
            plain
                .extend([sources.labels, sources.annotations].into_iter().chain(config_map).flat_map(usable));
            plain
        });
        Self { plain, secret: sources.secret.map(|secret| secret.map(usable).unwrap_or_default()) }
    }

    pub fn visible_to(&self, is_secret: bool) -> Result<Values, String> {
        let mut values = self.plain.clone()?;
        if is_secret {
            values.extend(self.secret.clone()?);
        }
        Ok(values)
    }

    /// The keys whose value may differ from that in `older`, or `None` if any key may differ.
    pub fn changed_since<'a>(&'a self, older: &'a Self, is_secret: bool) -> Option<BTreeSet<&'a str>> {
        let mut pairs = vec![(&self.plain, &older.plain)];
        if is_secret {
            pairs.push((&self.secret, &older.secret));
        }
        let mut changed = BTreeSet::new();
        for (new, old) in pairs {
            let new = new.as_ref().ok()?;
            let old = old.as_ref().ok()?;
            changed.extend(
                new.keys().chain(old.keys()).filter(|key| new.get(*key) != old.get(*key)).map(String::as_str),
            );
        }
        Some(changed)
    }
}

fn is_go_identifier(key: &str) -> bool {
    key.starts_with(|c: char| !c.is_numeric())
        && key.chars().all(|c| c.is_alphanumeric() || c == '_')
        && !GO_KEYWORDS.contains(&key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::yaml;

    #[test]
    fn the_first_source_wins_and_only_go_identifiers_count() {
        let [secret, config_map, annotations, labels]: [Values; 4] = [
            "{a: secret}",
            "{a: map, b: map}",
            "{a: note, b: note, c: note, größe_2: note}",
            "{b: label, c: label, d: label, location-group: x, a.io/b: x, type: x, 1st: x, '': x}",
        ]
        .map(yaml);
        let sources = PropertySources {
            secret: Ok(Some(&secret)),
            config_map: Ok(Some(&config_map)),
            annotations: &annotations,
            labels: &labels,
        };
        let properties = Properties::new(&"oslo".parse().unwrap(), sources);
        let rest = "b: map, c: note, d: label, größe_2: note, clusterName: oslo";
        assert_eq!(properties.visible_to(false), Ok(yaml(&format!("{{a: map, {rest}}}"))));
        assert_eq!(properties.visible_to(true), Ok(yaml(&format!("{{a: secret, {rest}}}"))));
    }
}
