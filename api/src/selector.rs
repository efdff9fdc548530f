use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// A label selector. All of its requirements must hold; an empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(inline, extend("x-kubernetes-map-type" = "atomic"))]
pub struct LabelSelector {
    /// Labels that must be present with exactly these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
    /// Further requirements on labels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<LabelRequirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct LabelRequirement {
    /// The label's key.
    pub key: String,
    /// `In`, `NotIn`, `Exists` or `DoesNotExist`. `NotIn` also holds when the label is missing.
    pub operator: String,
    /// At least one for `In` and `NotIn`; none for `Exists` and `DoesNotExist`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

/// KubeStellar's schema checks the syntax of cluster selectors, and of no other selector.
pub(crate) fn checked_selectors(generator: &mut SchemaGenerator) -> Schema {
    const KEY: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$";
    const VALUE: &str = r"^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$";

    let mut selector = LabelSelector::json_schema(generator).to_value();
    selector["properties"]["matchLabels"]["additionalProperties"]["pattern"] = json!(VALUE);
    let requirement = &mut selector["properties"]["matchExpressions"]["items"]["properties"];
    requirement["key"]["pattern"] = json!(KEY);
    requirement["operator"]["enum"] = json!(["In", "NotIn", "Exists", "DoesNotExist"]);
    requirement["values"]["items"]["pattern"] = json!(VALUE);
    schemars::json_schema!({"type": "array", "items": selector})
}
