//! Template expansion of a whole object.

mod scan;
mod text;

#[cfg(test)]
mod tests;

use std::time::Instant;

use base64::{Engine, prelude::BASE64_STANDARD};
pub use scan::Reads;
use serde_json::Value;
use spokesync_api::names::annotation;

use self::text::{Dot, MAX_OUTPUT_BYTES, Text};
use super::properties::Values;
use crate::jobs::EVALUATION_DEADLINE;

const MAX_TEMPLATES: usize = 5000;
const MAX_ERRORS: usize = 10;
const IDENTITY: [&str; 4] = ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"];

pub fn opts_in(object: &Value) -> bool {
    object["metadata"]["annotations"][annotation::EXPAND_TEMPLATES] == "true"
}

/// An object with its templates parsed, ready for any number of clusters.
pub struct Templates {
    object: Value,
    fields: Vec<Field>,
}

struct Field {
    pointer: String,
    /// The same place, for people.
    path: String,
    base64: bool,
    text: Result<Text, String>,
}

impl Templates {
    /// Gives the object back if it has no template.
    pub fn find(object: Value, is_secret: bool) -> Result<Self, Value> {
        let mut fields = Vec::new();
        if opts_in(&object) {
            collect(&object, "", "", is_secret, &mut fields);
        }
        if fields.is_empty() { Err(object) } else { Ok(Self { object, fields }) }
    }

    pub fn object(&self) -> &Value {
        &self.object
    }

    pub fn reads(&self) -> Reads {
        let mut reads = Reads::default();
        self.fields.iter().flat_map(|field| &field.text).for_each(|text| reads.extend(&text.reads));
        reads
    }

    /// Each error starts with the path of its field.
    pub fn expand(&self, properties: Values) -> Result<Value, Vec<String>> {
        let (dot, started) = (Dot::new(properties), Instant::now());
        let (mut object, mut errors, mut bytes) = (self.object.clone(), Vec::new(), 0);
        for Field { pointer, path, base64, text } in &self.fields {
            let Some(value) = object.pointer_mut(pointer) else { continue };
            match text.as_ref().map_err(String::clone).and_then(|text| text.render(&dot)) {
                Ok(output) if IDENTITY.contains(&pointer.as_str()) && *value != output => {
                    errors.push(format!("{path}: a template may not change which object this is"));
                }
                Ok(output) => {
                    bytes += output.len();
                    *value = if *base64 { BASE64_STANDARD.encode(output) } else { output }.into();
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

fn collect(value: &Value, pointer: &str, path: &str, is_secret: bool, fields: &mut Vec<Field>) {
    match value {
        Value::Object(members) => {
            for (key, member) in members {
                let pointer = format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"));
                let path = match (key.chars().all(|c| c.is_alphanumeric() || c == '_'), path) {
                    (true, "") => key.clone(),
                    (true, _) => format!("{path}.{key}"),
                    (false, _) => format!("{path}[{key:?}]"),
                };
                collect(member, &pointer, &path, is_secret, fields);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                collect(item, &format!("{pointer}/{index}"), &format!("{path}[{index}]"), is_secret, fields);
            }
        }
        Value::String(text) if fields.len() <= MAX_TEMPLATES => {
            let base64 = is_secret && pointer.starts_with("/data/");
            // Binary data, such as a key store, can hold `{{` by chance, and is left alone.
            let decode = || String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok();
            let decoded = base64.then(|| decode().unwrap_or_default());
            let text = decoded.as_ref().unwrap_or(text);
            if text.contains("{{") {
                let text = match fields.len() {
                    MAX_TEMPLATES => Err(format!("the object has more than {MAX_TEMPLATES} templates")),
                    _ => Text::parse(text, is_secret),
                };
                fields.push(Field { pointer: pointer.into(), path: path.into(), base64, text });
            }
        }
        _ => {}
    }
}
