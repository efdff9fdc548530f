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

/// The priority of every Binding, and of a Delivery that sets no `priority`.
pub const DEFAULT_PRIORITY: i32 = 100;

/// What the hub renders, which clusters get the result, and how it is kept there.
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
    /// Label selectors for the clusters to deliver to. A WorkloadCluster is selected if any selector matches its
    /// labels, so `[]` selects none and `[{}]` selects all. A tenant reaches only the clusters that its TenantGrants
    /// allow.
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// The 1 to 64 parts of the Delivery, each of which is rendered and applied as a whole. They are applied in
    /// parallel unless `dependsOn` orders them. Renaming a component removes it and installs a new one.
    #[schemars(length(min = 1, max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub components: Vec<ComponentSpec>,
    /// Other Deliveries that must be ready on a cluster before this one is installed or updated there. A dependency
    /// that stops being ready uninstalls nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<Dependency>,
    /// Decides who wins when two Deliveries, or a Delivery and a Binding, want the same object with different content.
    /// The higher priority wins, and the loser reports `Conflict`. The default is 100, which is also the priority of
    /// every Binding. A tenant's Delivery always loses to Bindings and to the hub's namespace.
    #[serde(default = "default_priority")]
    pub priority: i32,
    /// If true, components can start a new revision on a cluster where another component of this Delivery has failed.
    /// By default, they wait and report `SiblingFailed`.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub continue_on_error: bool,
    /// If true, nothing further of this Delivery is applied on a cluster while one of its objects has a `Conflict`
    /// there. By default, its other objects are still applied.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub stop_on_conflict: bool,
    /// What the agent does when someone changes or deletes a delivered object on a cluster. By default, it repairs the
    /// object at once.
    #[serde(default)]
    pub drift: Drift,
    /// If true, the delivered Deployments, StatefulSets and DaemonSets are restarted when a ConfigMap or Secret that
    /// they use changes on the cluster.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub reload_on_config_change: bool,
    /// If true, a cluster that `clusterSelectors` no longer matches keeps the objects that it has, and gets no further
    /// changes. By default, the objects are removed according to `deletionPolicy`.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub keep_on_selector_mismatch: bool,
    /// What happens to the objects on a cluster when the Delivery is deleted, a component is removed, or the cluster is
    /// no longer selected. `Delete`, the default, deletes them, except for those that spokesync always leaves in place,
    /// such as CRDs and PersistentVolumeClaims. `Orphan` leaves them all in place, and stops managing them.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// If true, the hub renders the components and each cluster checks the result with a server-side dry run, but
    /// nothing on the clusters changes. Success shows as `Pending`, with the reason `DryRunPassed`.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub dry_run: bool,
    /// If true, nothing of the Delivery is rendered, applied, repaired or removed. Deleting a suspended Delivery waits
    /// until it is resumed, unless `deletionPolicy` is `Orphan`.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub suspend: bool,
    /// Gives each change to a few clusters at a time, and stops if it fails there. By default, all clusters get a
    /// change at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutSpec>,
    /// How many revisions `status.history` keeps, from 0 to 50. The default is 10. With 0 there is nothing to undo to,
    /// and only a rollout with approvals keeps the revisions that it needs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 50))]
    pub history_limit: Option<u32>,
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

/// A reference to a Delivery that must be ready first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dependency {
    /// The name of the Delivery that must be ready first.
    pub name: String,
    /// The namespace of the Delivery that must be ready first: either this Delivery's namespace, which is the default,
    /// or the hub's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Drift {
    /// What the agent does about an object that was changed or deleted on a cluster. `Correct`, the default, repairs
    /// it. `Report` leaves it, and makes the cluster `NonCompliant`. `Disabled` leaves it, and reports nothing.
    #[serde(default)]
    pub mode: DriftMode,
    /// Fields or whole objects that are written when the object is created, and then left to the cluster. They are
    /// neither repaired nor updated.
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

/// Some objects, and which of their fields are left to the cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DriftIgnore {
    /// Selects the objects that this rule applies to. `{}` selects all.
    pub target: Target,
    /// The fields to leave to the cluster, as JSON pointers such as `/spec/replicas`. A pointer must not contain a
    /// comma. If there are none, the whole object is left to the cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Delete,
    Orphan,
}

/// Selects the objects that match all the fields that are set. As in kustomize, each field but the two selectors is a
/// regular expression that must match the whole value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    /// A regular expression that must match the object's whole API group, such as `apps`. `""` matches only the core
    /// group. By default, any group matches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// A regular expression that must match the object's whole API version without the group, such as `v1`. By default,
    /// any version matches.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// A regular expression that must match the object's whole kind, such as `Deployment`. By default, any kind
    /// matches.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub kind: String,
    /// A regular expression that must match the object's whole namespace. By default, any namespace matches.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// A regular expression that must match the object's whole name, such as `web-.*`. By default, any name matches.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// A selector that the object's labels must match, in kubectl's syntax, such as `app=shop,tier!=db`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub label_selector: String,
    /// A selector that the object's annotations must match, in the syntax of kubectl's label selectors.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub annotation_selector: String,
}

/// A set of objects that is rendered and applied as a whole. Set exactly one of `packageRef` and `stages`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.packageRef) != has(self.stages)",
    "message": "give exactly one of packageRef and stages",
}]))]
pub struct ComponentSpec {
    /// The component's name, which must be a DNS label and unique in the Delivery. It is also the default release name
    /// of its charts. Renaming a component removes it and installs a new one.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub name: String,
    /// The Package that provides the component's stages and default values. Name another version's Package to upgrade.
    /// Set either this field or `stages`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub package_ref: Option<PackageReference>,
    /// How a cluster gets from the Package version that it runs to the one in `packageRef`. `Stepwise`, the default,
    /// takes the fewest hops that the Packages' `upgradesFrom` allows. `Longest` takes the most hops that it allows, as
    /// k0rdent does. `Direct` goes straight there, and is needed to move to another family.
    #[serde(default)]
    pub upgrade_policy: UpgradePolicy,
    /// The 1 to 32 stages that render the component's objects, again whenever their Sources change. On each cluster, a
    /// stage is applied when the one before it is ready. Set either this field or `packageRef`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32))]
    pub stages: Vec<Stage>,
    /// Rules that say when the component's objects are ready. The first rule that matches an object is used. An object
    /// that no rule matches is judged by the built-in rules for its kind, which follow kstatus.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readiness: Vec<ReadinessRule>,
    /// The namespace on each cluster for the component's objects and Helm releases; `namespaceMode` says which objects
    /// go there. It is created if it is missing. In a Delivery the default is `default`, and in a Facade it is the name
    /// of the instance's namespace. It can be a template that uses `cluster`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), pattern(r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$|\{[{%]"))]
    pub target_namespace: Option<String>,
    /// How objects get their namespace. `Fallback` puts the objects that name no namespace into `targetNamespace`.
    /// `Inherit` puts all objects there, and refuses cluster-scoped ones. `Explicit` refuses a namespaced object that
    /// names no namespace. The default is `Fallback` in a Delivery, and `Inherit` in a Facade.
    #[serde(default)]
    pub namespace_mode: NamespaceMode,
    /// ConfigMaps and Secrets to read values from, in the hub namespace of the Delivery or Facade instance. Later
    /// entries override earlier ones, and `valuesTemplate` and `values` override them all. The component is rendered
    /// again when they change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values_from: Vec<ValuesFrom>,
    /// A Jinja template that produces values as YAML for each cluster, for example from `cluster.name` or
    /// `cluster.labels`. Its output overrides `valuesFrom`, and `values` overrides its output.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub values_template: String,
    /// Values for the component's charts, templates and substitutions. They override `valuesTemplate`, `valuesFrom` and
    /// the defaults of a Package or chart. Maps are merged, and anything else is replaced.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub values: Map<String, Value>,
    /// The names of other components of this Delivery that must be ready on a cluster before this one is installed or
    /// updated there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<String>,
    /// Whether the component waits for its objects to become healthy before it counts as ready. The default is true. If
    /// false, it is enough that they are applied, although CRDs and hooks are still waited for.
    #[serde(default = "yes")]
    pub wait: bool,
    /// How long each step on a cluster, which is a wave of objects or a hook, may take to become ready. After that the
    /// component has failed with the reason `Timeout`, and the agent keeps trying. The default is `5m`.
    #[serde(default = "Period::minutes::<5>")]
    pub timeout: Period,
    /// Whether objects are deleted from a cluster when the component no longer has them. The default is true. If false,
    /// none of its objects but hooks is ever deleted, not even for `force` or when the Delivery is deleted.
    #[serde(default = "yes")]
    pub prune: bool,
    /// What happens to an object that already existed on a cluster when the component first delivered it. It is managed
    /// in either case. When it is no longer wanted, `Keep`, the default, leaves it in place, and `Own` deletes it like
    /// an object that spokesync created.
    #[serde(default, skip_serializing_if = "Adoption::is_default")]
    pub adoption: Adoption,
    /// If true, an object is deleted and created again when a change touches an immutable field. This is done only for
    /// objects that spokesync may delete, and never for a PersistentVolumeClaim, PersistentVolume, Namespace or CRD.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub force: bool,
    /// If true, the component's objects are created where they are missing, and never changed where they exist.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub create_only: bool,
    /// If true, nothing of this component is rendered, applied, repaired or removed. The Delivery's other components go
    /// on.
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

/// A rule that says when some objects are ready, and when they have failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReadinessRule {
    /// Selects the objects that this rule applies to. `{}` selects all.
    pub target: Target,
    /// A CEL expression that is true when the object is ready, such as `status.phase == 'Running'`. It can use `self`,
    /// `metadata`, `spec`, `status` and `data` of the object on the cluster. If it reads a missing field, the object is
    /// not ready yet.
    pub ready_if: String,
    /// A CEL expression that is true when the object has failed, which fails the component at once. It can use the same
    /// variables as `readyIf`, and is evaluated before it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub failed_if: String,
}

/// A ConfigMap or Secret on the hub that provides values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ValuesFrom {
    /// The kind of the object that holds the values: `ConfigMap` or `Secret`.
    pub kind: ValuesKind,
    /// The name of the ConfigMap or Secret, in the namespace of the Delivery or Facade instance. It can be a Jinja
    /// template that uses `cluster`, such as `values-{{ cluster.name }}`.
    pub name: String,
    /// The key to read, whose content is parsed as a YAML map unless `targetPath` is set. The default is `values.yaml`.
    /// With `*`, each key becomes a string value of the same name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// A path in the values, such as `auth.password`, at which the key's content is stored as a string instead of being
    /// parsed. Write `\.` for a dot within a name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub target_path: String,
    /// If true, this entry is skipped when the object or the key is missing. By default, the render then fails.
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

/// How far the Delivery has come on its clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeliveryStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The last value of the annotation `spokesync.io/reconcile-at` that the hub has handled. `spokesync reconcile`
    /// sets a new value to fetch, render and retry at once.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// The conditions of the delivery. `Ready` is true if `complianceState` is `Compliant`. `Reconciling` is present
    /// while the hub is working or retrying, and `Stalled` while the spec needs correcting or a rollout has stopped.
    /// `Caveat` is present if it is ready but something needs attention, such as a suspended Source.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The overall state. `Suspended`: `spec.suspend` is set. `NonCompliant`: the spec is invalid, or something has
    /// failed on the hub or on a cluster. `Unknown`: a selected cluster is disconnected. `Pending`: a cluster is not
    /// ready yet, or none is selected. `Compliant`: all selected clusters that are not suspended are ready. The first
    /// that applies is shown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compliance_state: Option<Compliance>,
    /// The number of clusters in each state.
    pub summary: DeliverySummary,
    /// The state of each component across the clusters, in the order of `spec.components`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<ComponentStatus>,
    /// The state on each selected cluster, with the worst first. At most 100 are listed. During deletion, it lists the
    /// clusters that are still waited for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<ClusterCompliance>,
    /// The version of each input that this status describes, such as Sources, Packages, ConfigMaps and the set of
    /// selected clusters. `spokesync wait` compares them with what is on the hub now, to tell whether the status is up
    /// to date.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub observed_inputs: BTreeMap<String, String>,
    /// The progress of the rollout. It is present only if a rollout is configured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutStatus>,
    #[serde(flatten)]
    pub history: crate::History,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeliverySummary {
    /// The number of selected clusters. It is the sum of `compliant`, `nonCompliant`, `pending`, `suspended` and
    /// `unknown`.
    pub selected: i64,
    /// The number of selected clusters on which every component is ready at its current revision.
    pub compliant: i64,
    /// The number of selected clusters for which something has failed, such as a fetch, a render, an apply or a hook.
    pub non_compliant: i64,
    /// The number of selected clusters that are waiting for a change, or are still applying it.
    pub pending: i64,
    /// The number of selected clusters that are suspended. All count as suspended if the Delivery is, or all its
    /// components are.
    pub suspended: i64,
    /// The number of selected clusters whose agent is not connected.
    pub unknown: i64,
    /// The number of clusters that are no longer selected but keep their objects, for example because of
    /// `keepOnSelectorMismatch`.
    pub retained: i64,
    /// The number of connected clusters, selected or not, that still have an object which is no longer wanted there.
    #[serde(default, skip_serializing_if = "crate::is_zero")]
    pub removing: i64,
}

/// The state of one component across all clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ComponentStatus {
    /// The name of the component.
    pub name: String,
    /// The number of selected clusters on which the component is ready at its current revision.
    pub ready_clusters: i64,
    /// The revisions of the component that clusters have, at most 10. A cluster counts only once it has confirmed its
    /// revision since the hub last started.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<RevisionCount>,
    /// The names of the ready Packages that the component's Package can be upgraded to directly.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub available_upgrades: Vec<String>,
    /// Warnings about what renders but may not be intended, such as a patch that matches no object. At most 10 are
    /// listed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// One revision of a component, and how many clusters have it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RevisionCount {
    /// The version of the component's Package, or the revisions of its Sources and charts, separated by commas.
    pub revision: String,
    /// The number of clusters that have this revision.
    pub clusters: i64,
}

/// The state of the delivery on one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterCompliance {
    /// The name of the cluster's WorkloadCluster.
    pub name: String,
    /// The state on this cluster. The first that applies is shown. `Suspended`: the cluster or the Delivery is
    /// suspended. `Unknown`: the cluster is disconnected. `NonCompliant`: a component has failed. `Pending`: a
    /// component is waiting or being applied. `Compliant`: every component is ready at its current revision.
    pub compliance_state: Compliance,
    /// A CamelCase word for the cause of `complianceState`, such as `RenderFailed`. It is absent if there is nothing to
    /// explain.
    #[serde(default, skip_serializing_if = "Reason::is_none")]
    pub reason: Reason,
    /// A human-readable explanation of `complianceState` and `reason`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When `complianceState` last changed.
    pub last_transition_time: Time,
}
