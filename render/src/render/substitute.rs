//! `${name}` and its forms. They are expanded within each text of an object, so a value can never add
//! a field or an object.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};
use spokesync_api::names::annotation;

use super::clauses::MAX_OBJECT_BYTES;

const FLUX_SWITCH: &str = "kustomize.toolkit.fluxcd.io/substitute";
/// Kubernetes wants text below these, however much it looks like a number.
const TEXT_FIELDS: [&str; 14] = [
    "annotations",
    "args",
    "command",
    "data",
    "env",
    "labels",
    "matchExpressions",
    "matchLabels",
    "name",
    "namespace",
    "nodeSelector",
    "parameters",
    "selector",
    "stringData",
];

pub type Variables = BTreeMap<String, String>;

pub fn variables(values: &Map<String, Value>, cluster: &Value) -> Variables {
    let scalar = |(name, value): (&str, &Value)| match value {
        Value::String(text) => Some((name.into(), text.clone())),
        Value::Number(_) | Value::Bool(_) => Some((name.into(), value.to_string())),
        _ => None,
    };
    values
        .iter()
        .map(|(name, value)| (name.as_str(), value))
        .chain([("CLUSTER_NAME", cluster)])
        .filter_map(scalar)
        .collect()
}

pub fn expand(object: &mut Value, variables: &Variables) -> anyhow::Result<()> {
    let is_off = |map: &str| {
        [annotation::SUBSTITUTE, FLUX_SWITCH]
            .iter()
            .filter_map(|key| object["metadata"][map][key].as_str())
            .any(|word| word.eq_ignore_ascii_case("disabled"))
    };
    if is_off("labels") || is_off("annotations") {
        Ok(())
    } else {
        Expansion { variables, room: MAX_OBJECT_BYTES }.value(object, false)
    }
}

struct Expansion<'a> {
    variables: &'a Variables,
    /// For what variables may yet add.
    room: usize,
}

impl Expansion<'_> {
    fn value(&mut self, value: &mut Value, wants_text: bool) -> anyhow::Result<()> {
        match value {
            Value::Object(members) => {
                for (name, mut member) in std::mem::take(members) {
                    let wants_text = wants_text || TEXT_FIELDS.contains(&name.as_str());
                    self.value(&mut member, wants_text)?;
                    members.insert(self.text(&name)?, member);
                }
            }
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.value(item, wants_text))?,
            Value::String(text) if text.contains("${") => {
                let expanded = self.text(text)?;
                let typed = serde_json::from_str(&expanded)
                    .ok()
                    .filter(|typed: &Value| typed.is_number() || typed.is_boolean())
                    // Or the version 1.20 would become 1.2.
                    .filter(|typed| serde_json::to_string(typed).is_ok_and(|text| text == expanded));
                *value = typed.filter(|_| !wants_text).unwrap_or(expanded.into());
            }
            _ => {}
        }
        Ok(())
    }

    fn text(&mut self, mut rest: &str) -> anyhow::Result<String> {
        let mut expanded = String::new();
        while let Some((before, after)) = rest.split_once("${") {
            expanded += before;
            rest = after;
            if before.ends_with('$') {
                expanded.push('{');
                continue;
            }
            let (form, after) =
                after.split_once('}').context("a ${ is not closed; write $${ to leave it alone")?;
            let value = self.form(form)?;
            self.room = self.room.checked_sub(value.len()).context("it expands to too large an object")?;
            crate::budget::spend(value.len())?;
            (expanded, rest) = (expanded + &value, after);
        }
        Ok(expanded + rest)
    }

    fn form(&self, form: &str) -> anyhow::Result<String> {
        let (name, operation) =
            form.split_at(form.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(form.len()));
        let unknown = || format!("${{{form:.60}}} is not a known form; write $${{ to leave it alone");
        ensure!(!name.is_empty() && !form.contains("${"), unknown());
        let value = self.variables.get(name);
        if let Some(default) = operation.strip_prefix(":=").or(operation.strip_prefix(":-")) {
            return Ok(value.filter(|value| !value.is_empty()).map_or(default, String::as_str).into());
        }
        let value = value.with_context(|| format!("the variable {name} has no value and no default"))?;
        if let Some(slice) = operation.strip_prefix(':') {
            let (start, length) =
                slice.split_once(':').map_or((slice, None), |(start, length)| (start, Some(length)));
            let (start, length) = (
                start.parse().ok().with_context(unknown)?,
                length.map(str::parse).transpose().ok().with_context(unknown)?,
            );
            Ok(value.chars().skip(start).take(length.unwrap_or(usize::MAX)).collect())
        } else if let Some((old, new)) = operation
            .strip_prefix('/')
            .and_then(|pair| pair.split_once('/'))
            .filter(|(old, _)| !old.is_empty())
        {
            Ok(value.replacen(old, new, 1))
        } else if operation.is_empty() {
            Ok(value.clone())
        } else {
            bail!(unknown())
        }
    }
}
