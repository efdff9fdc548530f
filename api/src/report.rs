//! The reports on one cluster, and on the whole fleet.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, Reason};

// The part of a WorkloadCluster's status that says what runs there. Not a doc comment: flattening
// would make it the description of that status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterReport {
    /// The Kubernetes version, platform and size of the cluster, as its agent last reported them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterInfo>,
    /// The version and platform of the agent that last connected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentInfo>,
    /// The state of the cluster's agent, followed by any aggregated API on the cluster that does not answer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<Component>,
    /// Counts of the Bindings and components that are delivered to the cluster, for each kind of owner: Binding,
    /// Delivery or a Facade's kind. They include those that `units` does not list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reconcilers: Vec<Reconciler>,
    /// Whether the cluster has what it should have. The first that applies is shown. `Suspended`: the cluster is
    /// suspended. `Unknown`: it is disconnected. `NonCompliant`: an entry of `units` has failed. `Pending`: an entry is
    /// not ready yet, or deletions are held. `Compliant`: everything is ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compliance_state: Option<Compliance>,
    /// The state on this cluster of each unit, which is a Binding or one component of a Delivery or Facade instance.
    /// The worst come first, and at most 200 are listed. In a fleet of more than 500 clusters, ready units are only
    /// counted in `reconcilers`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<UnitStatus>,
    /// The objects that are no longer wanted on the cluster but cannot be removed yet, because the removal has failed
    /// or another Binding or component may still want them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked_removals: Option<ObjectListing>,
    /// The objects that are no longer wanted on the cluster and that spokesync will not delete. An object stays listed
    /// until you delete it or remove its label `spokesync.io/managed`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_in_place: Option<ObjectListing>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ObjectListing {
    /// The total number of these objects, including those that are not listed.
    pub count: i64,
    /// The first 50 of the objects, each with the reason why it is still on the cluster.
    pub objects: Vec<Finding>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterInfo {
    /// The Kubernetes version of the API server, such as `v1.34.3`.
    pub server_version: String,
    /// The operating system and architecture of the API server, such as `linux/amd64`.
    pub platform: String,
    /// The number of Nodes. It is absent if spokesync is not allowed to list them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentInfo {
    /// The spokesync version of the agent.
    pub version: String,
    /// The operating system and architecture that the agent runs on, such as `linux/arm64`.
    pub platform: String,
    /// The version of the protocol that the agent speaks with the hub.
    pub protocol_version: i64,
    /// The tool that installed the agent, such as `helm`, from the agent's flag `--managed-by`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub managed_by: String,
}

/// The state of a part of spokesync, or of a program or service that it relies on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Component {
    /// The name of the part: `hub`, `agent`, `helm`, `kustomize`, `expander/<name>`, or the name of an aggregated API.
    pub name: String,
    /// The container image of the hub or the agent, from its flag `--own-image`, which the charts set.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub image: String,
    /// The version of the program, if it is known.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// True if this part is known to work.
    pub ready: bool,
    /// Why this part is not ready.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

/// The counts for one kind of object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reconciler {
    /// The API version of the kind that is counted.
    pub api_version: String,
    /// The kind that is counted, such as `Delivery`.
    pub kind: String,
    /// How many of this kind are running, failing and suspended. Each is in exactly one of the three counts.
    pub stats: Stats,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    /// The number that are neither failing nor suspended.
    pub running: i64,
    /// The number that are failing and are not suspended.
    pub failing: i64,
    /// The number that are suspended.
    pub suspended: i64,
    /// The total size of all fetched files, such as `12Mi`. It is present only for Sources.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub total_size: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Compliance {
    Compliant,
    NonCompliant,
    Pending,
    Suspended,
    Unknown,
}

impl Compliance {
    /// Returns a sort key that puts the worst state first.
    pub fn rank(self) -> u8 {
        match self {
            Self::NonCompliant => 0,
            Self::Unknown => 1,
            Self::Pending => 2,
            Self::Suspended => 3,
            Self::Compliant => 4,
        }
    }
}

/// The state on one cluster of a Binding, or of one component of a Delivery or Facade instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnitStatus {
    /// The Binding, Delivery or Facade instance on the hub that delivers these objects. A BindingPolicy appears as its
    /// Binding, which has the same name.
    pub owner: Subject,
    /// The name of the component. It is absent if the owner is a Binding.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub component: String,
    /// The URL of the first Source that the component is rendered from.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub source: String,
    /// The path or chart that the component takes from its first Source.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// The revision that the component should run on this cluster: the version of its Package, or the revisions of its
    /// Sources and charts, separated by commas.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// The revision of the component that was last ready on this cluster. After a rollback, it is the revision that the
    /// cluster went back to.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ready_revision: String,
    /// A digest of the objects that were rendered for the component on this cluster.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub digest: String,
    /// How delivery stands. `Ready`: all objects are applied and healthy. `Progressing`: they are being applied, or are
    /// not healthy yet. `Pending`: delivery waits for something, which `reason` names. `Deleting`: the objects are
    /// being removed. `Failed`: something has failed. A change shows as `Pending` or `Progressing` only after it has
    /// taken ten seconds.
    pub state: UnitState,
    /// A CamelCase word for the cause of `state`, such as `ApplyFailed`. It is absent if there is nothing to explain.
    #[serde(default, skip_serializing_if = "Reason::is_none")]
    pub reason: Reason,
    /// A human-readable explanation of `state` and `reason`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When `state` last changed.
    pub last_transition_time: Time,
    /// Counts of the objects that this Binding or component has on the cluster.
    pub objects: ObjectCounts,
    /// The first ten objects that have failed or are not healthy yet, each with the cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Finding>,
}

// The variants are ordered from worst to best, so sorting puts the worst state first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum UnitState {
    Failed,
    Deleting,
    Pending,
    Progressing,
    Ready,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectCounts {
    /// The number of objects that this Binding or component delivers to the cluster.
    pub total: i64,
    /// The number of objects that are applied and healthy. It is absent until the agent has tried to apply them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready: Option<i64>,
    /// The number of objects that were changed on the cluster and are not repaired, because `drift.mode` is `Report`.
    /// It is absent for a Binding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drifted: Option<i64>,
    /// The number of objects that were dropped by the last revision that dropped any. It is absent for a Binding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_pruned: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    /// The API version of the object.
    pub api_version: String,
    /// The kind of the object.
    pub kind: String,
    /// The namespace of the object. It is absent if the object is cluster-scoped.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name of the object.
    pub name: String,
}

/// One object, and what is wrong with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    #[serde(flatten)]
    pub subject: Subject,
    /// A CamelCase word for the kind of problem, such as `ApplyFailed`.
    pub reason: Reason,
    /// A human-readable explanation of the problem.
    pub message: String,
}

/// The spec is empty, as the FleetReport has no settings.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "FleetReport",
    status = "FleetReportStatus",
    validation = kube::core::Rule::new("self.metadata.name == 'fleet'").message("the only FleetReport is named fleet"),
    doc = "The FleetReport `fleet` sums up the hub and all its clusters. The hub writes it, at most every 30 seconds.",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Clusters","type":"integer","jsonPath":".status.clusters.total"}"#,
    printcolumn = r#"{"name":"Connected","type":"integer","jsonPath":".status.clusters.connected"}"#,
    printcolumn = r#"{"name":"Compliant","type":"integer","jsonPath":".status.clusters.compliant"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.hub.version"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct FleetReportSpec {}

impl FleetReport {
    pub const NAME: &str = "fleet";
}

/// A summary of the hub, its clusters and their problems.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FleetReportStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The value that the annotation `spokesync.io/reconcile-at` had when this status was written.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// The fleet's conditions. `Ready` is true if `problems` is empty.
    pub conditions: Vec<Condition>,
    /// The version and platform of the hub that wrote this report.
    pub hub: HubInfo,
    /// The Kubernetes version, platform and number of Nodes of the hub's own API server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterInfo>,
    /// The state of the hub, of each expander, and of the programs `helm` and `kustomize`, which are checked once there
    /// is a Delivery.
    pub components: Vec<Component>,
    /// Counts of the WorkloadClusters, by connection, compliance and version.
    pub clusters: ClusterCounts,
    /// Counts of the objects that configure the hub, such as BindingPolicies, Sources and Deliveries, for each kind. A
    /// Binding that a BindingPolicy owns is not counted.
    pub reconcilers: Vec<Reconciler>,
    /// The first 50 objects on the hub that have a problem. Clusters with held deletions come first, then the objects
    /// that configure the hub, such as policies and Deliveries, and then other clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Finding>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HubInfo {
    /// The group and version of the spokesync API that the hub serves.
    pub api_version: String,
    /// The spokesync version of the hub.
    pub version: String,
    /// The operating system and architecture that the hub runs on, such as `linux/amd64`.
    pub platform: String,
    /// The tool that installed the hub, such as `helm`, from the hub's flag `--managed-by`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub managed_by: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterCounts {
    /// The number of WorkloadClusters.
    pub total: i64,
    /// The number of clusters whose agent is connected to the hub.
    pub connected: i64,
    /// The number of clusters whose `complianceState` is `Compliant`: all that is delivered to them is ready.
    pub compliant: i64,
    /// The number of clusters whose `complianceState` is `NonCompliant`: something that is delivered to them has
    /// failed.
    pub non_compliant: i64,
    /// The number of clusters whose `complianceState` is `Pending`: something is not ready yet, or deletions are held.
    pub pending: i64,
    /// The number of clusters whose `complianceState` is `Suspended`.
    pub suspended: i64,
    /// The number of clusters whose `complianceState` is `Unknown` because they are disconnected, or that have no
    /// report yet.
    pub unknown: i64,
    /// The number of clusters for each version of the agent. Versions beyond the first 50 are counted under `other`.
    pub agent_versions: BTreeMap<String, i64>,
    /// The number of clusters for each minor version of Kubernetes, such as `1.33`. Versions beyond the first 50 are
    /// counted under `other`.
    pub kubernetes_versions: BTreeMap<String, i64>,
}
