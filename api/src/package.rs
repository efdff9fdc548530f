use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Condition, DNS_LABEL, ReadinessRule, Stage, delivery::free_form};

/// One version of a building block: its stages, default values and requirements. The spec cannot be changed, so create
/// another Package for each new version.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "Package",
    plural = "packages",
    namespaced,
    status = "PackageStatus",
    doc = "A Package is a frozen, versioned list of stages, which the components of Deliveries can name.",
    printcolumn = r#"{"name":"Family","type":"string","jsonPath":".spec.family"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".spec.version"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self == oldSelf",
    "message": "a Package cannot be changed; create one with another version",
}]))]
pub struct PackageSpec {
    /// The name of the product that this Package is a version of, as a DNS label. Clusters are upgraded through the
    /// Packages of one family in one namespace. If two of them have the same version, only the older one can be used.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub family: String,
    /// The Package's version, as a semantic version such as `4.11.0`.
    #[schemars(length(max = 128))]
    pub version: String,
    /// A description of the Package for its users. It has no effect on delivery.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub description: String,
    /// The range of versions from which a cluster may move directly to this one, such as `>=4.9.0 <4.11.0`. A cluster
    /// on an older version is first upgraded through other Packages of the family. By default, any version may move
    /// directly.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256))]
    pub upgrades_from: String,
    /// The range of Kubernetes versions that the Package runs on, such as `>=1.29`. A cluster outside the range keeps
    /// what it has, and reports `Incompatible`. By default, any version is accepted.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256))]
    pub kubernetes_version: String,
    /// The APIs that a cluster must serve, at most 64. Write each as `group/version` or `group/version/Kind`, and for
    /// the core group as `v1` or `v1/Kind`. A cluster that lacks one keeps what it has, and reports `Incompatible`.
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "requiredAPIs")]
    #[schemars(length(max = 64))]
    pub required_apis: Vec<String>,
    /// Default values for the Package's charts and templates. All the values of the component that uses the Package
    /// override them.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub values: Map<String, Value>,
    /// Rules that say when the Package's objects are ready. The first rule that matches an object is used, and the
    /// rules of the component that uses the Package are tried before these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readiness: Vec<ReadinessRule>,
    /// The 1 to 32 stages that render the Package's objects, in order. Once all are valid, the hub pins their content,
    /// and later changes in their Sources have no effect. A chart from a Helm repository needs an exact `version`.
    #[schemars(length(min = 1, max = 32))]
    pub stages: Vec<Stage>,
}

/// The content that the Package is pinned to, and whether it can be used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PackageStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The value that the annotation `spokesync.io/reconcile-at` had when this status was written.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// The Package's conditions. `Ready` is true if it is valid and the hub has its content. `Reconciling` is present
    /// while the hub is trying to get that content, and `Stalled` while the Package is invalid, is a duplicate, or is
    /// in a namespace that needs a TenantGrant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The state of each stage and the content that it is pinned to, in the order of `spec.stages`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageStatus>,
    /// The names of the ready Packages of the same family that have a higher version and allow a direct upgrade from
    /// this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub available_upgrades: Vec<String>,
}

/// The state of one stage of a Package.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StageStatus {
    /// The name of the stage.
    pub name: String,
    /// The Source revision or chart version that the stage is pinned to. It is absent until the Package is pinned, and
    /// for a stage without a Source.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// The digest of the files that the stage is pinned to. It is absent until the Package is pinned, and for a stage
    /// without a Source.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub digest: String,
    /// True if the hub has the stage's content and has found nothing wrong with it. Some errors show only when the
    /// stage is rendered for a cluster.
    pub valid: bool,
    /// Why the stage is not valid.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PackageReference {
    /// The name of the Package.
    pub name: String,
    /// The Package's namespace: either the Delivery's, which is the default, or the hub's. A tenant can use a Package
    /// in the hub's namespace only if a TenantGrant's `packageSelectors` allows it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpgradePolicy {
    #[default]
    Stepwise,
    Longest,
    Direct,
}
