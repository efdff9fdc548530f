use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which fields to remove, from which resource.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "control.kubestellar.io",
    version = "v1alpha1",
    kind = "CustomTransform",
    shortname = "ct",
    category = "all",
    status = "CustomTransformStatus",
    doc = "A CustomTransform removes fields from every delivered object of one resource.",
    printcolumn = r#"{"name":"SUBJECT_GROUP","type":"string","jsonPath":".spec.apiGroup"}"#,
    printcolumn = r#"{"name":"SUBJECT_RESOURCE","type":"string","jsonPath":".spec.resource"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct CustomTransformSpec {
    /// The API group; `""` is the core group.
    pub api_group: String,
    /// The lower-case plural resource name.
    pub resource: String,
    /// JSONPath queries (RFC 9535), run in order. What they select is removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remove: Vec<String>,
}

/// What is wrong with the transform.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CustomTransformStatus {
    /// The generation that the status describes.
    pub observed_generation: i64,
    /// The entries of `spec.remove` that are skipped, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
    /// What works, but may not be meant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}
