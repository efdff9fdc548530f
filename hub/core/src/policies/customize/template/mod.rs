//! Template expansion of a whole object.

mod scan;
mod text;

#[cfg(test)]
mod tests;

use std::time::Instant;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use spokesync_expression::EVALUATION_DEADLINE;
use spokesync_runtime::abbreviate;

pub use self::scan::Reads;
use self::text::{Dot, MAX_OUTPUT_BYTES, Text};
use super::IDENTITY;
use crate::{clusters::Values, policies::resolve::opts_in};

const MAX_TEMPLATES: usize = 5000;
const MAX_ERRORS: usize = 10;

/// An object with its templates parsed, ready for any number of clusters.
pub struct Templates {
    object: Value,
    fields: Vec<Field>,
}

struct Field {
    /// The field's index among the object's strings. An index is used because a path could be far larger than the
    /// object.
    position: usize,
    /// The field's path for error messages, abbreviated if it is long.
    path: String,
    base64: bool,
    text: Result<Text, String>,
}

impl Templates {
    /// Finds and parses the object's templates. If it has none, the object is given back as the error.
    pub fn find(object: Value, is_secret: bool) -> Result<Self, Value> {
        let mut fields = Vec::new();
        if opts_in(&object) {
            let mut finder = Finder { is_secret, position: 0, fields };
            finder.visit(&object, "");
            fields = finder.fields;
        }
        if fields.is_empty() { Err(object) } else { Ok(Self { object, fields }) }
    }

    pub fn object(&self) -> &Value {
        &self.object
    }

    pub fn reads(&self) -> Reads {
        let mut reads = Reads::default();
        for field in &self.fields {
            if let Ok(text) = &field.text {
                reads.extend(&text.reads);
            }
        }
        reads
    }

    /// Expands the templates with one cluster's properties. Each error starts with the path of its field.
    pub fn expand(&self, properties: Values) -> Result<Value, Vec<String>> {
        let dot = Dot::new(properties);
        let started = Instant::now();
        let mut object = self.object.clone();
        let mut errors = Vec::new();
        let mut bytes = 0;
        let mut strings = Vec::new();
        strings_of(&mut object, &mut strings);
        for Field { position, path, base64, text } in &self.fields {
            let Some(value) = strings.get_mut(*position) else { continue };
            let is_identity = IDENTITY.iter().any(|pointer| pointer[1..].replace('/', ".") == *path);
            match text.as_ref().map_err(String::clone).and_then(|text| text.render(&dot)) {
                Ok(output) if is_identity && **value != output => {
                    errors.push(format!("{path}: a template may not change which object this is"));
                }
                Ok(output) => {
                    bytes += output.len();
                    **value = if *base64 { BASE64_STANDARD.encode(output) } else { output };
                }
                Err(cause) => errors.push(format!("{path}: {cause}")),
            }
            let is_too_much = bytes > MAX_OUTPUT_BYTES || started.elapsed() > EVALUATION_DEADLINE;
            if is_too_much && errors.is_empty() {
                errors
                    .push(format!("{path}: the object's templates together give too much, or take too long"));
            }
            if is_too_much || errors.len() == MAX_ERRORS {
                break;
            }
        }
        if errors.is_empty() { Ok(object) } else { Err(errors) }
    }
}

/// Collects all strings in `value`, in the order in which `Finder` visits them.
fn strings_of<'a>(value: &'a mut Value, strings: &mut Vec<&'a mut String>) {
    match value {
        Value::Object(members) => members.values_mut().for_each(|member| strings_of(member, strings)),
        Value::Array(items) => items.iter_mut().for_each(|item| strings_of(item, strings)),
        Value::String(text) => strings.push(text),
        _ => {}
    }
}

struct Finder {
    is_secret: bool,
    position: usize,
    fields: Vec<Field>,
}

impl Finder {
    fn visit(&mut self, value: &Value, path: &str) {
        let mut descend = |child, step: String| self.visit(child, &abbreviate(&format!("{path}{step}"), 300));
        match value {
            Value::Object(members) => {
                for (key, member) in members {
                    let is_identifier = key.chars().all(|c| c.is_alphanumeric() || c == '_');
                    if !is_identifier {
                        descend(member, format!("[{key:?}]"));
                    } else if path.is_empty() {
                        descend(member, key.clone());
                    } else {
                        descend(member, format!(".{key}"));
                    }
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    descend(item, format!("[{index}]"));
                }
            }
            Value::String(text) => {
                self.examine(text, path);
                self.position += 1;
            }
            _ => {}
        }
    }

    fn examine(&mut self, text: &str, path: &str) {
        let base64 = self.is_secret && (path.starts_with("data.") || path.starts_with("data["));
        // Binary data, such as a key store, can hold `{{` by chance, and is left alone.
        let decode = || String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok();
        let decoded = base64.then(|| decode().unwrap_or_default());
        let text = decoded.as_deref().unwrap_or(text);
        if text.contains("{{") && self.fields.len() <= MAX_TEMPLATES {
            let text = match self.fields.len() {
                MAX_TEMPLATES => Err(format!("the object has more than {MAX_TEMPLATES} templates")),
                _ => Text::parse(text, self.is_secret),
            };
            self.fields.push(Field { position: self.position, path: path.into(), base64, text });
        }
    }
}
