//! Fills in the template of an ApplicationSet. Only plain parameters are understood, in both of Argo CD's syntaxes.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;
use serde_json::Value;

use super::placeholder;

/// What a generator yields for one Application.
#[derive(Clone, Default)]
pub struct Parameters {
    /// Each parameter by its dotted path, such as `path.basename`.
    pub values: BTreeMap<String, String>,
    /// The selector of a cluster generator. The cluster's own parameters are then placeholders.
    pub selector: Option<Value>,
}

impl Parameters {
    /// Adds the scalars in `value`, below the path `name`.
    pub fn add(&mut self, name: &str, value: &Value) {
        let below = |part: &str| if name.is_empty() { part.to_owned() } else { format!("{name}.{part}") };
        match value {
            Value::Object(members) => members.iter().for_each(|(key, member)| self.add(&below(key), member)),
            Value::Array(items) => {
                items.iter().enumerate().for_each(|(index, item)| self.add(&below(&index.to_string()), item))
            }
            Value::String(text) => drop(self.values.insert(name.into(), text.clone())),
            other => drop(self.values.insert(name.into(), other.to_string())),
        }
    }

    fn get(&self, name: &str) -> Option<String> {
        if let Some(value) = self.values.get(name) {
            return Some(value.clone());
        }
        self.selector.as_ref()?;
        match name {
            "name" | "nameNormalized" => Some(placeholder::of("name")),
            "server" => Some(placeholder::of("server")),
            _ => {
                let property = name.strip_prefix("metadata.")?;
                let (map, key) = property.split_once('.')?;
                let is_known =
                    ["labels", "annotations"].contains(&map) && spokesync_api::names::is_label_key(key);
                is_known.then(|| placeholder::of(property))
            }
        }
    }

    /// Fills in all texts in `template`. The error is the first action that is not understood. Outside of Go's syntax,
    /// Argo CD leaves an unknown parameter as it is, and so does this.
    pub fn fill(&self, template: &Value, is_go: bool) -> Result<Value, String> {
        Ok(match template {
            Value::String(text) => self.fill_text(text, is_go)?.into(),
            Value::Array(items) => {
                items.iter().map(|item| self.fill(item, is_go)).collect::<Result<_, _>>()?
            }
            Value::Object(members) => {
                let member = |(name, member): (&String, _)| {
                    Ok((self.fill_text(name, is_go)?, self.fill(member, is_go)?))
                };
                Value::Object(members.iter().map(member).collect::<Result<_, String>>()?)
            }
            other => other.clone(),
        })
    }

    fn fill_text(&self, mut rest: &str, is_go: bool) -> Result<String, String> {
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once("{{")
            && let Some((action, after)) = after.split_once("}}")
        {
            text += before;
            let name = if is_go { go_parameter(action.trim()) } else { Some(action.trim().to_owned()) };
            match name.and_then(|name| self.get(&name)) {
                Some(value) => text += &value,
                None if is_go => {
                    return Err(format!("its template has {{{{{action}}}}}, which is no plain parameter"));
                }
                None => text += &format!("{{{{{action}}}}}"),
            }
            rest = after;
        }
        Ok(text + rest)
    }
}

/// The parameter that `.a.b` or `index .a "b"` names.
fn go_parameter(action: &str) -> Option<String> {
    static FORM: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^(?:\.([\w.]+)|index\s+\.([\w.]+)\s+"?([^\s"]+)"?)$"#).expect("it is constant")
    });
    let found = FORM.captures(action)?;
    Some(Vec::from_iter(found.iter().skip(1).flatten().map(|part| part.as_str())).join("."))
}
