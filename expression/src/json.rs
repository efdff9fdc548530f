//! Converts between JSON and CEL's values.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use cel::objects::Key;
use serde_json::{Value, json};

/// How deeply a result may be nested. The limit ensures that a stored result can be read back.
const MAX_DEPTH: usize = 100;

/// Converts JSON to a CEL value. The library's own conversion turns a count into a `uint`, to which no integer literal
/// can then be added.
pub fn to_cel(value: Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(truth) => cel::Value::Bool(truth),
        Value::Number(n) => {
            n.as_i64().map_or_else(|| cel::Value::Float(n.as_f64().unwrap_or(f64::NAN)), cel::Value::Int)
        }
        Value::String(text) => text.into(),
        Value::Array(items) => Vec::from_iter(items.into_iter().map(to_cel)).into(),
        Value::Object(members) => {
            members.into_iter().map(|(key, member)| (key, to_cel(member))).collect::<HashMap<_, _>>().into()
        }
    }
}

pub fn to_json(value: &cel::Value) -> Result<Value, String> {
    convert(value, 0)
}

fn convert(value: &cel::Value, depth: usize) -> Result<Value, String> {
    Ok(match value {
        _ if depth > MAX_DEPTH => {
            return Err(format!("the value is nested more than {MAX_DEPTH} levels deep"));
        }
        cel::Value::Null => Value::Null,
        cel::Value::Bool(truth) => json!(truth),
        cel::Value::Int(number) => json!(number),
        cel::Value::UInt(number) => json!(number),
        // A whole number becomes an integer, which is how the API server stores it.
        cel::Value::Float(number) if number.fract() == 0.0 && number.abs() < 9e18 => json!(*number as i64),
        cel::Value::Float(number) if number.is_finite() => json!(number),
        cel::Value::Float(number) => json!(format_double(*number)),
        cel::Value::String(text) => json!(text),
        cel::Value::Bytes(bytes) => json!(BASE64_STANDARD.encode(&**bytes)),
        cel::Value::Timestamp(time) => {
            json!(time.to_utc().to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true))
        }
        cel::Value::Duration(duration) => json!(format!("{}s", duration.as_seconds_f64())),
        cel::Value::List(items) => {
            items.iter().map(|item| convert(item, depth + 1)).collect::<Result<_, _>>()?
        }
        cel::Value::Map(map) => {
            let mut members = Vec::from_iter(map.map.iter());
            members.sort_by_key(|(key, _)| *key);
            let member = |(key, value): (&Key, _)| Ok((key.to_string(), convert(value, depth + 1)?));
            Value::Object(members.into_iter().map(member).collect::<Result<_, String>>()?)
        }
        _ => return Err("a value of this type cannot be shown".into()),
    })
}

/// Formats a number with the fewest digits that read back as the same number. It uses exponent form from a million up
/// and below 0.0001.
pub fn format_double(number: f64) -> String {
    let scientific = format!("{number:e}");
    let parts = scientific
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    match parts {
        Some((_, -4..6)) => number.to_string(),
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None if number.is_nan() => "NaN".into(),
        None => if number > 0.0 { "+Inf" } else { "-Inf" }.into(),
    }
}
