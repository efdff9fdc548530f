//! The conversion of a SimpleSchema to an OpenAPI schema.

use serde_json::{Map, Value, json};
use spokesync_api::SimpleSchema;

const MAX_DEPTH: usize = 32;
/// How many fields a schema may expand to. Named types can double its size at each level.
const MAX_FIELDS: usize = 10_000;
const BUILT_IN: [&str; 5] = ["string", "integer", "float", "boolean", "object"];

/// The OpenAPI schema of the whole object.
pub fn to_open_api(simple: &SimpleSchema) -> Result<Value, String> {
    let mut reader = Reader { types: &simple.types, inside: Vec::new(), fields: 0 };
    for name in simple.types.keys() {
        let path = format!("types.{name}");
        if BUILT_IN.contains(&name.as_str()) {
            return Err(format!("{path}: this type is built in"));
        }
        reader.of_type(name, &path, 0)?;
    }
    reader.fields = 0;
    let spec = reader.map(&simple.spec, "spec", 0)?;
    let status = reader.map(&simple.status, "status", 0)?;
    Ok(json!({"type": "object", "properties": {"spec": spec, "status": status}}))
}

struct Reader<'a> {
    types: &'a Map<String, Value>,
    /// The named types that are being read.
    inside: Vec<&'a str>,
    fields: usize,
}

impl Reader<'_> {
    fn map(&mut self, fields: &Map<String, Value>, path: &str, depth: usize) -> Result<Value, String> {
        let mut properties = Map::new();
        let mut required = Vec::new();
        for (name, field) in fields {
            let (schema, is_required) = self.field(field, &format!("{path}.{name}"), depth + 1)?;
            if is_required {
                required.push(name);
            }
            properties.insert(name.clone(), schema);
        }
        let has_defaults = properties.values().any(|child| child.get("default").is_some());
        let mut schema = json!({"type": "object", "properties": properties});
        if !required.is_empty() {
            schema["required"] = json!(required);
        } else if has_defaults {
            schema["default"] = json!({});
        }
        Ok(schema)
    }

    /// Returns the schema of a field, and whether the field is required.
    fn field(&mut self, field: &Value, path: &str, depth: usize) -> Result<(Value, bool), String> {
        self.fields += 1;
        if self.fields > MAX_FIELDS {
            return Err(format!("{path}: the schema has more than {MAX_FIELDS} fields"));
        }
        if depth > MAX_DEPTH {
            return Err(too_deep(path));
        }
        match field {
            Value::Object(fields) => Ok((self.map(fields, path, depth)?, false)),
            Value::String(text) => {
                let (name, markers) = text.split_once('|').unwrap_or((text, ""));
                let mut schema = self.of_type(name.trim(), path, depth)?;
                let is_required = mark(&mut schema, markers).map_err(|error| format!("{path}: {error}"))?;
                Ok((schema, is_required))
            }
            _ => Err(format!("{path}: a field is a map, or a text such as \"string | required=true\"")),
        }
    }

    fn of_type(&mut self, name: &str, path: &str, depth: usize) -> Result<Value, String> {
        if depth > MAX_DEPTH {
            return Err(too_deep(path));
        } else if let Some(item) = name.strip_prefix("[]") {
            return Ok(json!({"type": "array", "items": self.of_type(item, path, depth + 1)?}));
        } else if let Some(member) = name.strip_prefix("map[string]") {
            return Ok(
                json!({"type": "object", "additionalProperties": self.of_type(member, path, depth + 1)?}),
            );
        }
        Ok(match (name, self.types.get_key_value(name)) {
            ("string" | "integer" | "boolean", _) => json!({"type": name}),
            ("float", _) => json!({"type": "number"}),
            ("object", _) => json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
            (_, None) => return Err(format!("{path}: there is no type {name:.100?}")),
            _ if self.inside.contains(&name) => return Err(format!("{path}: type {name} contains itself")),
            (_, Some((name, definition))) => {
                self.inside.push(name);
                let (schema, _) = self.field(definition, path, depth + 1)?;
                self.inside.pop();
                schema
            }
        })
    }
}

fn too_deep(path: &str) -> String {
    format!("{path}: it is nested more than {MAX_DEPTH} levels deep")
}

/// Splits the text at spaces, except for spaces between double quotes or brackets.
fn words(text: &str) -> Result<Vec<&str>, String> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let mut depth = 0_usize;
    let is_a_gap = |c: char| {
        match c {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' => is_escaped = true,
            '"' => is_quoted = !is_quoted,
            '[' | '{' if !is_quoted => depth += 1,
            ']' | '}' if !is_quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        c.is_whitespace() && !is_quoted && depth == 0
    };
    let words = text.split(is_a_gap).filter(|word| !word.is_empty()).collect();
    if is_quoted || depth > 0 { Err("a quote or a bracket is not closed".into()) } else { Ok(words) }
}

/// Removes the double quotes around a text, if it has any. Only `\"` and `\\` are escapes, so that a pattern can be
/// written as it is.
fn unquoted(text: &str) -> String {
    let inner = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.map_or(text.into(), |inner| {
        Vec::from_iter(inner.split(r"\\").map(|part| part.replace("\\\"", "\""))).join("\\")
    })
}

/// Parses the value of a marker as the given OpenAPI type.
fn typed(text: &str, r#type: &str) -> Result<Value, String> {
    let is_of_the_type = |value: &Value| match r#type {
        "string" => value.is_string(),
        "integer" => value.is_i64(),
        "number" => value.is_number(),
        "boolean" => value.is_boolean(),
        "array" => value.is_array(),
        _ => value.is_object(),
    };
    let parse = |text: &str| serde_json::from_str(text).ok().filter(is_of_the_type);
    let inner = unquoted(text);
    let value = parse(text).or_else(|| if r#type == "string" { Some(inner.into()) } else { parse(&inner) });
    value.ok_or_else(|| format!("{text:.100} is not of type {type}"))
}

/// Applies a field's markers to its schema. Returns whether the field is required.
fn mark(schema: &mut Value, markers: &str) -> Result<bool, String> {
    let field_type = schema["type"].as_str().unwrap_or_default().to_owned();
    let mut is_required = false;
    for word in words(markers)? {
        let (marker, text) = word.split_once('=').unwrap_or((word, "true"));
        let fits = match marker {
            "required" | "default" | "description" | "immutable" => true,
            "enum" => ["string", "integer", "number"].contains(&field_type.as_str()),
            "minimum" | "maximum" => ["integer", "number"].contains(&field_type.as_str()),
            "minLength" | "maxLength" | "pattern" => field_type == "string",
            "minItems" | "maxItems" | "uniqueItems" | "listType" | "listMapKey" => field_type == "array",
            _ => return Err(format!("there is no marker {marker:.100?}")),
        };
        if !fits {
            return Err(format!("{marker} is not for a field of type {field_type}"));
        }
        let value = |text: &str, r#type| typed(text, r#type).map_err(|error| format!("{marker}: {error}"));
        let list = |r#type| {
            unquoted(text).split(',').map(|item| value(item.trim(), r#type)).collect::<Result<Value, _>>()
        };
        match marker {
            "required" => is_required = value(text, "boolean")? == true,
            "immutable" | "uniqueItems" if value(text, "boolean")? == false => {}
            "immutable" => {
                schema["x-kubernetes-validations"] =
                    json!([{"rule": "self == oldSelf", "message": "it cannot be changed"}]);
            }
            "uniqueItems" => schema["x-kubernetes-list-type"] = "set".into(),
            _ if !word.contains('=') => return Err(format!("{marker} needs a value")),
            "default" => schema[marker] = value(text, &field_type)?,
            "enum" => schema[marker] = list(&field_type)?,
            "description" | "pattern" => schema[marker] = unquoted(text).into(),
            "minimum" | "maximum" => schema[marker] = value(text, "number")?,
            "listType" => schema["x-kubernetes-list-type"] = unquoted(text).into(),
            "listMapKey" => schema["x-kubernetes-list-map-keys"] = list("string")?,
            _ => schema[marker] = value(text, "integer")?,
        }
    }
    Ok(is_required)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(fields: Value, types: Value) -> Result<Value, String> {
        let simple = serde_json::from_value(json!({"spec": fields, "types": types})).unwrap();
        Ok(to_open_api(&simple)?["properties"]["spec"].take())
    }

    fn field(text: &str) -> Result<Value, String> {
        Ok(spec(json!({"a": text}), json!({"Port": "integer | maximum=65535"}))?["properties"]["a"].take())
    }

    #[test]
    fn types_and_markers_become_open_api() {
        for (text, schema) in [
            ("float|default=1 minimum=0.5", json!({"type": "number", "default": 1, "minimum": 0.5})),
            (
                r#"string | default=10 enum="10, a b""#,
                json!({"type": "string", "default": "10", "enum": ["10", "a b"]}),
            ),
            (
                r#"string | default="a \"b\"" maxLength=9"#,
                json!({"type": "string", "default": "a \"b\"", "maxLength": 9}),
            ),
            (
                r#"string | pattern="^(\d|x) $" description=a|b"#,
                json!({"type": "string", "pattern": r"^(\d|x) $", "description": "a|b"}),
            ),
            ("integer | enum=1,2", json!({"type": "integer", "enum": [1, 2]})),
            (
                "[]Port | uniqueItems=true default=[80, 443]",
                json!({"type": "array", "items": {"type": "integer", "maximum": 65535}, "x-kubernetes-list-type": "set", "default": [80, 443]}),
            ),
            (
                "map[string][]boolean | immutable=false",
                json!({"type": "object", "additionalProperties": {"type": "array", "items": {"type": "boolean"}}}),
            ),
            (
                r#"object | default="{\"a\": 1}""#,
                json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "default": {"a": 1}}),
            ),
        ] {
            assert_eq!(field(text), Ok(schema), "{text}");
        }
    }

    #[test]
    fn a_map_has_a_default_only_if_its_children_have_some_and_none_is_required() {
        let fields = json!({"a": {"x": "integer | default=1"}, "b": {"x": "integer | default=1", "y": "string | required"}, "c": {"x": "string"}});
        let schema = spec(fields, json!({})).unwrap();
        let defaults = ["a", "b", "c"].map(|name| schema["properties"][name]["default"].clone());
        assert_eq!(defaults, [json!({}), Value::Null, Value::Null]);
        assert_eq!((&schema["default"], &schema["properties"]["b"]["required"]), (&json!({}), &json!(["y"])));
    }

    #[test]
    fn what_makes_no_sense_is_named_with_its_field() {
        for (text, words) in [
            ("int", "spec.a: there is no type \"int\""),
            ("string | colour=red", "no marker \"colour\""),
            ("string | minimum=1", "minimum is not for a field of type string"),
            ("integer | default=ten", "default: ten is not of type integer"),
            ("string | default", "default needs a value"),
            ("string | default=\"a", "not closed"),
            (&"[]".repeat(100_000), "nested more than 32"),
        ] {
            assert!(field(text).is_err_and(|error| error.contains(words)), "{words}");
        }
        assert!(spec(json!({"a": 1}), json!({})).unwrap_err().contains("a field is a map"));
        assert!(
            spec(json!({}), json!({"A": {"b": "[]B"}, "B": {"a": "A"}}))
                .unwrap_err()
                .contains("contains itself")
        );
        let doubling = (0..15)
            .map(|n| (format!("T{n}"), json!({"a": format!("T{}", n + 1), "b": format!("T{}", n + 1)})));
        let types = Map::from_iter(doubling.chain([("T15".into(), "string".into())]));
        assert!(spec(json!({}), types.into()).unwrap_err().contains("more than 10000 fields"));
    }
}
