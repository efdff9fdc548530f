use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The resource that this transform applies to, and the fields to remove from its objects. It applies to all that
/// BindingPolicies and Bindings deliver, and does not change the objects on the hub.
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
    /// The API group of the objects to transform, such as `apps`. `""` is the core group. It must match exactly.
    pub api_group: String,
    /// The resource of the objects to transform, as a lower-case plural such as `deployments`. It must match exactly.
    pub resource: String,
    /// JSONPath queries (RFC 9535) for the fields to remove, such as `$.spec.replicas`, which run in order. There can
    /// be 256 queries of 1,024 bytes each; one that is invalid or over a limit is skipped and named in `status.errors`.
    /// An object's `apiVersion`, `kind`, name and namespace are never removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remove: Vec<String>,
}

/// The errors and warnings that the hub has found in this transform.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CustomTransformStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The entries of `spec.remove` that are skipped, each with the cause. The other entries still apply.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
    /// Warnings about what works but may not be intended, such as several CustomTransforms for the same resource.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}
