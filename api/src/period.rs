use std::{borrow::Cow, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// A duration in Go's syntax, such as `1h30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Period(pub Duration);

impl Period {
    pub fn minutes<const N: u64>() -> Self {
        Self(Duration::from_mins(N))
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let duration = jiff::SignedDuration::try_from(self.0).unwrap_or_default();
        serializer.collect_str(&format!("{duration:#}").replace(' ', ""))
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Ten years is longer than anyone needs, and short enough to add to an instant without overflow.
        const LONGEST: Duration = Duration::from_hours(87_600);
        let duration: jiff::SignedDuration =
            String::deserialize(deserializer)?.parse().map_err(D::Error::custom)?;
        Ok(Self(duration.unsigned_abs().min(LONGEST)))
    }
}

impl JsonSchema for Period {
    fn schema_name() -> Cow<'static, str> {
        "Period".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"type": "string", "maxLength": 32, "pattern": r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$"})
    }
}
