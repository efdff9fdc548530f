//! The values in a collector's table, their order, and their encoding.

use std::cmp::Ordering;

use base64::{Engine, prelude::BASE64_STANDARD};
use cel::objects::Key;
use serde_json::{Value, json};
use spokesync_api::Cell;

/// So that a CombinedStatus can be read back.
const MAX_DEPTH: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub enum Datum {
    Null,
    Bool(bool),
    Integer(i128),
    Double(f64),
    String(String),
    /// A map or a list.
    Json(Value),
}

impl Datum {
    pub fn of(value: &cel::Value) -> Result<Self, String> {
        Ok(match value {
            cel::Value::Int(number) => Self::Integer((*number).into()),
            cel::Value::UInt(number) => Self::Integer((*number).into()),
            cel::Value::Float(number) => Self::Double(*number),
            other => match to_json(other, 0)? {
                Value::Null => Self::Null,
                Value::Bool(truth) => Self::Bool(truth),
                Value::String(text) => Self::String(text),
                json => Self::Json(json),
            },
        })
    }

    /// As an aggregator reads it.
    pub fn as_number(&self) -> Option<f64> {
        match self {
            Self::Integer(number) => Some(*number as f64),
            Self::Double(number) => Some(*number),
            Self::String(text) => text.parse().ok(),
            _ => None,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::String(text) => text.len(),
            Self::Json(json) => json.to_string().len(),
            _ => 0,
        }
    }

    pub fn to_cell(&self) -> Cell {
        let of_type = |name: &str| Cell { r#type: name.into(), ..Cell::default() };
        match self {
            Self::Null => of_type("Null"),
            Self::Bool(truth) => Cell { bool: Some(*truth), ..of_type("Bool") },
            Self::Integer(number) => Cell { float: Some(number.to_string()), ..of_type("Number") },
            Self::Double(number) => Cell { float: Some(format_double(*number)), ..of_type("Number") },
            Self::String(text) => Cell { string: Some(text.clone()), ..of_type("String") },
            Self::Json(list @ Value::Array(_)) => Cell { array: Some(list.clone()), ..of_type("Array") },
            Self::Json(map) => Cell { object: Some(map.clone()), ..of_type("Object") },
        }
    }

    /// The order of groups: Null, Bool, Number, String, then by value. 1 equals 1.0.
    pub fn group_order(&self, other: &Self) -> Ordering {
        let rank = |datum: &Self| match datum {
            Self::Null => 0,
            Self::Bool(truth) => 1 + u8::from(*truth),
            Self::Double(number) if number.is_nan() => 4,
            Self::Integer(_) | Self::Double(_) => 3,
            Self::String(_) | Self::Json(_) => 5,
        };
        // Large integers differ where their doubles do not.
        let number = |datum: &Self| match datum {
            Self::Integer(number) => Some((*number as f64, *number)),
            Self::Double(number) => Some((*number, *number as i128)),
            _ => None,
        };
        rank(self).cmp(&rank(other)).then_with(|| match (self, other) {
            (Self::String(a), Self::String(b)) => a.cmp(b),
            _ => number(self).partial_cmp(&number(other)).unwrap_or(Ordering::Equal),
        })
    }
}

fn to_json(value: &cel::Value, depth: usize) -> Result<Value, String> {
    Ok(match value {
        _ if depth > MAX_DEPTH => {
            return Err(format!("the value is nested more than {MAX_DEPTH} levels deep"));
        }
        cel::Value::Null => Value::Null,
        cel::Value::Bool(truth) => json!(truth),
        cel::Value::Int(number) => json!(number),
        cel::Value::UInt(number) => json!(number),
        // As the API server stores it.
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
            items.iter().map(|item| to_json(item, depth + 1)).collect::<Result<_, _>>()?
        }
        cel::Value::Map(map) => {
            let mut members = Vec::from_iter(map.map.iter());
            members.sort_by_key(|(key, _)| *key);
            let member = |(key, value): (&Key, _)| Ok((key.to_string(), to_json(value, depth + 1)?));
            Value::Object(members.into_iter().map(member).collect::<Result<_, String>>()?)
        }
        _ => return Err("a value of this type cannot be shown".into()),
    })
}

/// The shortest digits that read back the same, in exponent form from a million up and below 0.0001.
fn format_double(number: f64) -> String {
    let scientific = format!("{number:e}");
    match scientific
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((_, -4..6)) => number.to_string(),
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None if number.is_nan() => "NaN".into(),
        None => if number > 0.0 { "+Inf" } else { "-Inf" }.into(),
    }
}
