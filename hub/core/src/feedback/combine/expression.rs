//! CEL expressions over one row.

use std::{collections::HashMap, time::SystemTime};

use jiff::Timestamp;
use serde_json::Value;
use spokesync_expression::{Expression, Variables, to_cel};

use super::datum::Datum;

const MAX_VALUE_BYTES: usize = 64 * 1024;
pub const VARIABLES: [&str; 4] = ["inventory", "obj", "returned", "propagation"];

/// The variables of one object, and of one of its clusters at a time.
pub struct Scope(Variables);

impl Scope {
    pub fn new(object: &[u8]) -> Self {
        let mut variables = Variables::default();
        variables.set("obj", map_of(object));
        Self(variables)
    }

    pub fn enter_cluster(&mut self, name: &str, status: &[u8], changed_at: Option<Timestamp>) {
        let never = || chrono::DateTime::from_timestamp(-62_135_596_800, 0).unwrap_or_default();
        let changed_at = changed_at.map_or_else(never, |time| SystemTime::from(time).into()).fixed_offset();
        for (variable, member, value) in [
            ("inventory", "name", name.into()),
            ("returned", "status", map_of(status)),
            ("propagation", "lastReturnedUpdateTimestamp", cel::Value::Timestamp(changed_at)),
        ] {
            self.0.set(variable, HashMap::from([(member, value)]));
        }
    }

    /// Refills the cost budget, which all expressions of one row share.
    pub fn begin_row(&self) {
        self.0.refill();
    }

    pub fn evaluate(&self, expression: &Expression) -> Result<Datum, String> {
        let datum = self.0.evaluate(expression, Datum::of)?;
        if datum.bytes() > MAX_VALUE_BYTES {
            return Err(format!("the value is larger than {MAX_VALUE_BYTES} bytes"));
        }
        Ok(datum)
    }
}

/// Converts a JSON object to a CEL map. Any other input gives an empty map.
fn map_of(json: &[u8]) -> cel::Value {
    to_cel(Value::Object(serde_json::from_slice(json).unwrap_or_default()))
}
