//! What an unquoted word means. Go's YAML libraries follow neither version of the specification, and they are what
//! wrote or last read each file that we are given.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

/// The program whose rules decide what an unquoted word means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// The rules of kubectl and Helm. Words such as `yes` and `off` are booleans, in keys too.
    Kubectl,
    /// The rules of kustomize. Only `true` and `false` are booleans, and a key is always text.
    Kustomize,
    /// Every scalar but null is text, as for a Go program that reads into strings.
    Text,
}

pub enum Scalar {
    Value(Value),
    /// A float is kept apart from `Value`, because it has a spelling of its own as a key, and JSON has no infinity.
    Float(f64),
}

impl Dialect {
    pub fn resolve(self, word: &str) -> Scalar {
        let is_loose = self == Self::Kubectl;
        Scalar::Value(match word {
            "" | "~" | "null" | "Null" | "NULL" => Value::Null,
            _ if self == Self::Text => word.into(),
            "true" | "True" | "TRUE" => true.into(),
            "false" | "False" | "FALSE" => false.into(),
            "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" if is_loose => true.into(),
            "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" if is_loose => false.into(),
            ".nan" | ".NaN" | ".NAN" => return Scalar::Float(f64::NAN),
            ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => return Scalar::Float(f64::INFINITY),
            "-.inf" | "-.Inf" | "-.INF" => return Scalar::Float(f64::NEG_INFINITY),
            _ => return number(word).unwrap_or_else(|| Scalar::Value(word.into())),
        })
    }
}

fn number(word: &str) -> Option<Scalar> {
    static FLOAT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?$").expect("it is constant")
    });
    let is_between_digits = |(at, _)| {
        word[..at].ends_with(|c: char| c.is_ascii_digit())
            && word[at + 1..].starts_with(|c: char| c.is_ascii_digit())
    };
    let may_be_a_number = match word.bytes().next()? {
        b'.' => word.match_indices('_').all(is_between_digits),
        first => first.is_ascii_digit() || first == b'+' || first == b'-',
    };
    if !may_be_a_number {
        return None;
    }
    let digits = word.replace('_', "");
    // A commit such as `12e3456` is out of range, and so stays text.
    let float = || digits.parse().ok().filter(|float: &f64| float.is_finite() && FLOAT.is_match(&digits));
    integer(&digits).map(Scalar::Value).or_else(|| float().map(Scalar::Float))
}

fn integer(word: &str) -> Option<Value> {
    let unsigned = word.strip_prefix(['+', '-']).unwrap_or(word);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    if digits.starts_with(['+', '-']) && !word.starts_with("0b") {
        return None;
    }
    let size = i128::from_str_radix(digits, radix).ok()?;
    let number = if word.starts_with('-') { -size } else { size };
    let has_sign = word != unsigned;
    if !has_sign && number > i128::from(i64::MAX) {
        return u64::try_from(number).ok().map(Value::from);
    }
    i64::try_from(number).ok().map(Value::from)
}

impl Scalar {
    /// Converts the scalar to JSON. Returns `None` for infinity and NaN, which JSON cannot hold.
    pub fn into_value(self) -> Option<Value> {
        match self {
            Self::Value(value) => Some(value),
            // Go writes a whole float without a fraction, and the API server then takes it for an integer.
            Self::Float(float) if float.fract() == 0.0 && float.abs() < 2f64.powi(63) => {
                float.to_string().parse::<i64>().ok().map(Value::from)
            }
            Self::Float(float) => float.is_finite().then(|| float.into()),
        }
    }

    /// Spells the scalar as the key of a map. Returns `None` for null.
    pub fn into_key(self) -> Option<String> {
        match self {
            Self::Value(Value::Null) => None,
            Self::Value(Value::String(text)) => Some(text),
            Self::Value(value) => Some(value.to_string()),
            Self::Float(float) => Some(float_key(float as f32)),
        }
    }
}

/// Spells a float as Go's `%g` does.
fn float_key(float: f32) -> String {
    let scientific = format!("{float:e}");
    match scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        None => scientific.to_lowercase().replace("inf", ".inf").replace("nan", ".nan"),
        Some((_, -4..6)) => float.to_string(),
        Some((digits, power)) => format!("{digits}e{power:+03}"),
    }
}
