//! A component's values, layer by layer.

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};
use spokesync_api::{ValuesFrom, ValuesKind};

use super::{
    Recipe, Secrets, jinja,
    secrets::{SHORTEST_SECRET, spellings},
};
use crate::yaml;

#[derive(Default)]
pub struct Values {
    pub merged: Map<String, Value>,
    /// The texts that no message may have: the secret values, and each word in them.
    redacted: Vec<String>,
    /// The values that came from Secrets and from encrypted files.
    pub secrets: Secrets,
}

/// Merges `stronger` into `weaker`. Maps are merged, and any other value replaces the weaker one. A null is kept, so
/// that Helm drops the chart's default.
pub fn merge(weaker: &mut Map<String, Value>, stronger: Map<String, Value>) {
    for (name, value) in stronger {
        match (weaker.get_mut(&name), value) {
            (Some(Value::Object(weaker)), Value::Object(stronger)) => merge(weaker, stronger),
            (_, value) => drop(weaker.insert(name, value)),
        }
    }
}

pub fn parse(name: &str, bytes: &[u8]) -> anyhow::Result<Map<String, Value>> {
    match yaml::document(name, bytes)? {
        Value::Null => Ok(Map::new()),
        Value::Object(values) => Ok(values),
        _ => bail!("{name}: values must be a map"),
    }
}

pub fn from_template(recipe: &Recipe, template: &str, context: &Value) -> anyhow::Result<Map<String, Value>> {
    parse(
        "the output of valuesTemplate",
        jinja::expand(recipe, "valuesTemplate", template, context, None)?.as_bytes(),
    )
}

impl Values {
    /// Merges the Package's defaults, `valuesFrom`, `valuesTemplate` and `values`, in that order. `context` has the
    /// variables that templates see.
    pub fn gather(&mut self, recipe: &Recipe, mut context: Value) -> anyhow::Result<()> {
        let component = &recipe.component;
        self.merged = recipe.defaults.clone();
        for (index, from) in component.values_from.iter().enumerate() {
            let layer =
                read(recipe, from, &context["cluster"]).with_context(|| format!("valuesFrom[{index}]"))?;
            if from.kind == ValuesKind::Secret {
                layer.values().for_each(|value| self.remember_secret(value));
            }
            merge(&mut self.merged, layer);
        }
        if !component.values_template.is_empty() {
            context["values"] = self.merged.clone().into();
            merge(&mut self.merged, from_template(recipe, &component.values_template, &context)?);
        }
        merge(&mut self.merged, component.values.clone());
        Ok(())
    }

    /// Remembers a value from a Secret or an encrypted file, both as it is and as a Secret's `data` would decode.
    pub fn remember_secret(&mut self, value: &Value) {
        for form in [value, &decoded(value)] {
            self.remember(form);
            self.secrets.add(form);
        }
    }

    /// Remembers a value for the redaction of messages.
    pub fn remember(&mut self, value: &Value) {
        match value {
            Value::Object(members) => members.values().for_each(|member| self.remember(member)),
            Value::Array(items) => items.iter().for_each(|item| self.remember(item)),
            Value::String(text) => {
                self.redacted.extend(text.split_whitespace().map(String::from));
                self.redacted.push(text.trim().to_owned());
                self.redacted.extend(spellings(value));
            }
            Value::Number(_) => self.redacted.extend(spellings(value)),
            Value::Null | Value::Bool(_) => {}
        }
    }

    /// Remembers an object's content and annotations for redaction, both as they are and as `b64dec` decodes them. The
    /// kind and the rest of the metadata are left out.
    pub fn remember_content(&mut self, object: &Value) {
        let content = object
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| !["apiVersion", "kind", "metadata"].contains(&name.as_str()));
        for member in content.map(|(_, member)| member).chain([&object["metadata"]["annotations"]]) {
            self.remember(member);
            self.remember(&decoded(member));
        }
    }

    /// Masks the remembered secrets in a message, as programs and templates quote values in their errors.
    pub fn redact(&mut self, message: String) -> String {
        self.redacted.retain(|secret| secret.len() >= SHORTEST_SECRET);
        self.redacted.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        self.redacted.iter().fold(message, |message, secret| message.replace(secret, "***"))
    }
}

/// Returns what a template's `b64decode` would make of the texts in `value`.
pub fn decoded(value: &Value) -> Value {
    match value {
        Value::Object(members) => members.values().map(decoded).collect(),
        Value::Array(items) => items.iter().map(decoded).collect(),
        Value::String(text) => {
            BASE64_STANDARD.decode(text).ok().and_then(|bytes| String::from_utf8(bytes).ok()).into()
        }
        _ => Value::Null,
    }
}

fn read(recipe: &Recipe, from: &ValuesFrom, cluster: &Value) -> anyhow::Result<Map<String, Value>> {
    let name = jinja::expand(recipe, "name", &from.name, &json!({"cluster": cluster}), None)?;
    let holder = format!("{:?} {name}", from.kind);
    let key = if from.key.is_empty() { "values.yaml" } else { &from.key };
    let Some(data) = recipe.configs.get(&(from.kind, name)) else {
        ensure!(from.optional, "there is no {holder}");
        return Ok(Map::new());
    };
    let text = |key: &str, bytes: &[u8]| {
        anyhow::Ok(Value::from(yaml::text(&format!("{holder}, key {key}"), bytes)?))
    };
    let layer = match data.get(key) {
        _ if key == "*" => Value::Object(
            data.iter()
                .map(|(key, bytes)| Ok((key.clone(), text(key, bytes)?)))
                .collect::<anyhow::Result<_>>()?,
        ),
        None if from.optional => return Ok(Map::new()),
        None => bail!("{holder} has no key {key}"),
        Some(bytes) if from.target_path.is_empty() => parse(&format!("{holder}, key {key}"), bytes)?.into(),
        Some(bytes) => text(key, bytes)?,
    };
    // `\.` is a dot within a name, as for `helm --set`.
    let path = from.target_path.replace("\\.", "\0");
    let names = Vec::from_iter(path.rsplit('.').filter(|name| !name.is_empty()));
    ensure!(names.len() <= 32, "targetPath has more than 32 parts");
    match names.into_iter().fold(layer, |inner, name| json!({name.replace('\0', "."): inner})) {
        Value::Object(layer) => Ok(layer),
        _ => bail!("targetPath names nothing"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_also_hidden_as_a_template_quotes_it() {
        let mut values = Values::default();
        values.remember_secret(&json!({"text": "a\"b&c", "number": 4_815_162_342_u64}));
        let message = r#"got "a\"b&c", "a\"b\u0026c" and 4.815162342e+09"#;
        assert_eq!(values.redact(message.into()), r#"got "***", "***" and ***"#);
    }
}
