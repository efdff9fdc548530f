use std::{borrow::Cow, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// A duration as Go writes it, such as `1h30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Period(pub Duration);

impl Period {
    pub fn minutes<const N: u64>() -> Self {
        Self(Duration::from_mins(N))
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(
            &format_args!("{:#}", jiff::SignedDuration::try_from(self.0).unwrap_or_default())
                .to_string()
                .replace(' ', ""),
        )
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Far beyond any use, and so safe to add to an instant.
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
