use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    Adoption, Compliance, Condition, DNS_LABEL, LabelSelector, PackageReference, Period, Reason, RolloutSpec,
    RolloutStatus, Stage, UpgradePolicy, selector::checked_selectors,
};

/// The priority of a Binding, and of a Delivery that names none.
pub const DEFAULT_PRIORITY: i32 = 100;

/// What to render, and where to send it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "Delivery",
    plural = "deliveries",
    namespaced,
    status = "DeliveryStatus",
    doc = "A Delivery has the hub render manifests, kustomizations, charts or templates for each of some clusters, and keeps the result there.",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Compliance","type":"string","jsonPath":".status.complianceState"}"#,
    printcolumn = r#"{"name":"Selected","type":"integer","jsonPath":".status.summary.selected"}"#,
    printcolumn = r#"{"name":"Compliant","type":"integer","jsonPath":".status.summary.compliant"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Rollout","type":"string","jsonPath":".status.rollout.state","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct DeliverySpec {
    /// A WorkloadCluster is selected if any of these matches its labels. `[]` selects none, `[{}]` all.
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// Each is rendered and applied as a whole. Renaming one removes it and installs another.
    #[schemars(length(min = 1, max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub components: Vec<ComponentSpec>,
    /// Deliveries that must be ready on a cluster before this one changes there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<Dependency>,
    /// Where two owners want one object with different content, the higher wins. Bindings have 100.
    #[serde(default = "default_priority")]
    pub priority: i32,
    /// Let components start a new revision on a cluster where another has failed.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub continue_on_error: bool,
    /// Apply nothing further on a cluster where another owner wins one of its objects.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub stop_on_conflict: bool,
    /// What to do when an object is changed on a cluster.
    #[serde(default)]
    pub drift: Drift,
    /// Restart its Deployments, StatefulSets and DaemonSets when a ConfigMap or Secret that they use changes.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub reload_on_config_change: bool,
    /// A cluster that is no longer selected keeps what it has, unchanged.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub keep_on_selector_mismatch: bool,
    /// What becomes of its objects when it, a component or a cluster's selection ends.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Only render, and have each cluster check the result. What runs there stays.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub dry_run: bool,
    /// Stop rendering, applying, pruning and repairing.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub suspend: bool,
    /// Gives a change to a few clusters at a time, and stops if it fails there. Without it, all get it at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutSpec>,
}

pub(crate) fn default_priority() -> i32 {
    DEFAULT_PRIORITY
}

fn yes() -> bool {
    true
}

pub(crate) fn free_form(_: &mut SchemaGenerator) -> Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dependency {
    /// The name of the Delivery.
    pub name: String,
    /// This Delivery's, if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Drift {
    /// `Correct` repairs it. `Report` leaves it, and makes the cluster NonCompliant. `Disabled` leaves it.
    #[serde(default)]
    pub mode: DriftMode,
    /// What is written when an object is created, and then left to the cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore: Vec<DriftIgnore>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DriftMode {
    #[default]
    Correct,
    Report,
    Disabled,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DriftIgnore {
    /// Which objects.
    pub target: Target,
    /// JSON pointers. Without any, the whole object.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Delete,
    Orphan,
}

/// As in kustomize, each field but the selectors is a regular expression for the whole word.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    /// `""` is the core group. Any if it is not given, as for the other fields.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// Such as `v1`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// Such as `Deployment`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub kind: String,
    /// The object's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The object's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// As for kubectl, such as `app=shop,tier!=db`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub label_selector: String,
    /// A selector over annotations, written like `labelSelector`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub annotation_selector: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.packageRef) != has(self.stages)",
    "message": "give exactly one of packageRef and stages",
}]))]
pub struct ComponentSpec {
    /// A DNS label.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub name: String,
    /// The Package whose stages it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub package_ref: Option<PackageReference>,
    /// `Stepwise` takes each cluster through the versions that `upgradesFrom` demands. `Direct` disregards that.
    #[serde(default)]
    pub upgrade_policy: UpgradePolicy,
    /// Its own instead, which follow their Sources. Each starts on a cluster when the one before it is ready there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32))]
    pub stages: Vec<Stage>,
    /// The first rule that matches an object says when it is ready. Others go by the kstatus rules.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readiness: Vec<ReadinessRule>,
    /// It is created if it is missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub target_namespace: Option<String>,
    /// `Fallback` puts objects that name no namespace into `targetNamespace`, or `default`. `Inherit` moves
    /// all there, and refuses cluster-scoped ones. `Explicit` refuses those that name none.
    #[serde(default)]
    pub namespace_mode: NamespaceMode,
    /// Values from the hub's ConfigMaps and Secrets. Later ones win.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values_from: Vec<ValuesFrom>,
    /// Jinja that gives YAML: values for each cluster. They win over `valuesFrom`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub values_template: String,
    /// They win over all others.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub values: Map<String, Value>,
    /// Components of this Delivery that must be ready on a cluster before this one changes there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<String>,
    /// With `false`, applied counts as ready. CRDs and hooks are still awaited.
    #[serde(default = "yes")]
    pub wait: bool,
    /// For each wave and hook. After that the component has failed, and retries go on.
    #[serde(default = "Period::minutes::<5>")]
    pub timeout: Period,
    /// With `false`, none of its objects is ever deleted.
    #[serde(default = "yes")]
    pub prune: bool,
    /// What becomes of an object that was on a cluster before.
    #[serde(default, skip_serializing_if = "Adoption::is_default")]
    pub adoption: Adoption,
    /// Delete and create an object when an immutable field changes.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub force: bool,
    /// Never change an object that exists.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub create_only: bool,
    /// Stop rendering, applying, pruning and repairing.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub suspend: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum NamespaceMode {
    #[default]
    Fallback,
    Inherit,
    Explicit,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReadinessRule {
    /// Which objects.
    pub target: Target,
    /// CEL over `self`, `metadata`, `spec`, `status` and `data`. A missing field means not yet.
    pub ready_if: String,
    /// A CEL expression like `readyIf`. When it is true the object has failed. It is evaluated first.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub failed_if: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ValuesFrom {
    /// What holds them.
    pub kind: ValuesKind,
    /// Jinja over `cluster`.
    pub name: String,
    /// `values.yaml` if it is not given. `*` makes each key a value, as text.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// A dotted path, at which the key's text is stored as it is.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub target_path: String,
    /// Go on if the object or the key is missing.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub optional: bool,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub enum ValuesKind {
    #[default]
    ConfigMap,
    Secret,
}

/// How far it has come on its clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeliveryStatus {
    /// The generation that the status describes.
    pub observed_generation: i64,
    /// The value of the annotation `spokesync.io/reconcile-at` that the status is about.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// `Ready`: it is Compliant. `Reconciling`, `Stalled` and `Caveat` are there while they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// `Suspended` if it is. Otherwise the worst of its clusters: `NonCompliant`, `Unknown`, `Pending`, `Compliant`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compliance_state: Option<Compliance>,
    /// Counts of clusters.
    pub summary: DeliverySummary,
    /// One for each component.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<ComponentStatus>,
    /// Its clusters, worst first, at most 100.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<ClusterCompliance>,
    /// The state of each input that the status is about, and of the selected clusters. `spokesync wait` compares
    /// them with what is on the hub now.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub observed_inputs: BTreeMap<String, String>,
    /// How far `spec.rollout` has come.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeliverySummary {
    /// All that match, and so the sum of the next five.
    pub selected: i64,
    /// On which every component is ready at its current revision.
    pub compliant: i64,
    /// On which, or for which, something has failed.
    pub non_compliant: i64,
    /// That wait, or are applying.
    pub pending: i64,
    /// That are suspended, or all if the Delivery is.
    pub suspended: i64,
    /// That are not connected.
    pub unknown: i64,
    /// That no longer match, and keep what they have.
    pub retained: i64,
    /// That are connected, and still have some object which is no longer wanted there.
    #[serde(default, skip_serializing_if = "crate::is_zero")]
    pub removing: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ComponentStatus {
    /// The component's.
    pub name: String,
    /// On how many clusters it is ready at its current revision.
    pub ready_clusters: i64,
    /// The revisions that clusters have confirmed to this hub process.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<RevisionCount>,
    /// Those of its Package.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub available_upgrades: Vec<String>,
    /// What renders, but may not be meant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RevisionCount {
    /// The version of its Package, or those of its Sources and charts, with commas between.
    pub revision: String,
    /// How many have it.
    pub clusters: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterCompliance {
    /// The name of the WorkloadCluster.
    pub name: String,
    /// The first that holds: `Suspended`, `Unknown`, `NonCompliant`, `Pending`, `Compliant`.
    pub compliance_state: Compliance,
    /// One word for why it is not Compliant.
    #[serde(default, skip_serializing_if = "Reason::is_none")]
    pub reason: Reason,
    /// The details, for people.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When `complianceState` last changed.
    pub last_transition_time: Time,
}
