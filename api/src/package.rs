use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Condition, DNS_LABEL, ReadinessRule, Stage, delivery::free_form};

/// One version of a building block. None of it can be changed.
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
    /// Groups the versions of one product. Of two Packages with the same family and version, the older counts.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub family: String,
    /// By semver.org, such as `4.11.0`.
    #[schemars(length(max = 128))]
    pub version: String,
    /// For people.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub description: String,
    /// The range of versions that may move straight to this one. Any, if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256))]
    pub upgrades_from: String,
    /// The range of Kubernetes versions that it runs on. Any, if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256))]
    pub kubernetes_version: String,
    /// What a cluster must serve: each a `group/version` or a `group/version/Kind`, with no group for the core one.
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "requiredAPIs")]
    #[schemars(length(max = 64))]
    pub required_apis: Vec<String>,
    /// Defaults, over which all of a component's values win.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub values: Map<String, Value>,
    /// Tried after the component's own rules.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readiness: Vec<ReadinessRule>,
    /// Their content is pinned when the Package is first ready. A chart's `version` must be exact.
    #[schemars(length(min = 1, max = 32))]
    pub stages: Vec<Stage>,
}

/// What it is pinned to, and whether it can be used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PackageStatus {
    /// The generation that the status describes.
    pub observed_generation: i64,
    /// The value of the annotation `spokesync.io/reconcile-at` that the status is about.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// `Ready`: it is valid, and the hub has its content. `Reconciling` and `Stalled` are there while they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// One for each stage.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageStatus>,
    /// The ready Packages of its family, with a higher version, that it may move straight to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub available_upgrades: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StageStatus {
    /// The stage's.
    pub name: String,
    /// Its Source's revision, or its chart's version. Absent until it is pinned, and for a stage without a Source.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// The digest of the files at that revision.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub digest: String,
    /// The hub has its content, and has found nothing wrong with it.
    pub valid: bool,
    /// Why not.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PackageReference {
    /// The name of the Package.
    pub name: String,
    /// The Delivery's, if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpgradePolicy {
    #[default]
    Stepwise,
    Direct,
}
