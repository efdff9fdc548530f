use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// A label selector. All of its requirements must hold; an empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(inline, extend("x-kubernetes-map-type" = "atomic"))]
pub struct LabelSelector {
    /// Labels that must all be present with exactly these values for the selector to match.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements on labels that must all hold, in addition to `matchLabels`, for the selector to match.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<LabelRequirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct LabelRequirement {
    /// The key of the label that the requirement tests.
    pub key: String,
    /// How the label is tested. `In`: its value is one of `values`. `NotIn`: its value is none of `values`, or the
    /// label is missing. `Exists`: the label is present. `DoesNotExist`: the label is missing.
    pub operator: String,
    /// The values to compare the label with. `In` and `NotIn` need at least one, and `Exists` and `DoesNotExist` take
    /// none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

/// Returns the schema of a list of selectors whose keys, operators and values the API server validates. A BindingPolicy
/// has it only for cluster selectors, because KubeStellar's schema validates no others.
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
