//! The values in a collector's table, their order, and their encoding.

use std::cmp::Ordering;

use serde_json::Value;
use spokesync_api::Cell;
use spokesync_expression::{format_double, to_json};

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
            other => match to_json(other)? {
                Value::Null => Self::Null,
                Value::Bool(truth) => Self::Bool(truth),
                Value::String(text) => Self::String(text),
                json => Self::Json(json),
            },
        })
    }

    /// The value as an aggregator such as `SUM` reads it. A string counts if it parses as a number.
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
        // Two large integers can round to the same double, so the integers are compared too.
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
