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
    /// The cluster, as its agent last saw it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterInfo>,
    /// The agent that last connected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentInfo>,
    /// What of spokesync runs there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<Component>,
    /// How many units it has, by the kind of their owner.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reconcilers: Vec<Reconciler>,
    /// The first that holds: `Suspended`; `Unknown`, as it is disconnected; `NonCompliant`, as a unit has
    /// failed; `Pending`, as one is not ready or deletions are held; `Compliant`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compliance_state: Option<Compliance>,
    /// What each owner wants there, worst first, at most 200. In a fleet of more than 500 clusters, those
    /// that are ready are only counted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<UnitStatus>,
    /// Objects that are no longer wanted, and whose removal has failed or is held for some other owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked_removals: Option<ObjectListing>,
    /// Objects that are no longer wanted, and that spokesync will not delete. One is listed until it is deleted, or
    /// loses the label `spokesync.io/managed`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_in_place: Option<ObjectListing>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ObjectListing {
    /// How many there are.
    pub count: i64,
    /// The first 50, each with why.
    pub objects: Vec<Finding>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterInfo {
    /// The version of its API server.
    pub server_version: String,
    /// The platform of its API server, such as `linux/amd64`.
    pub platform: String,
    /// Absent without the right to list them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentInfo {
    /// The version of spokesync.
    pub version: String,
    /// Such as `linux/arm64`.
    pub platform: String,
    /// The version of the link's protocol.
    pub protocol_version: i64,
    /// What installed it, such as `helm`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub managed_by: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Component {
    /// Such as `hub` or `agent`.
    pub name: String,
    /// Absent outside a container.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub image: String,
    /// The version of the program.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// It is known to work.
    pub ready: bool,
    /// Why it is not ready.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reconciler {
    /// The API version of the kind.
    pub api_version: String,
    /// What is counted.
    pub kind: String,
    /// Each counts once.
    pub stats: Stats,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    /// Neither failing nor suspended.
    pub running: i64,
    /// Failing, and not suspended.
    pub failing: i64,
    /// Suspended.
    pub suspended: i64,
    /// For Sources, the size of all artifacts, such as `12Mi`.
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
    /// The worst first.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnitStatus {
    /// Whose it is.
    pub owner: Subject,
    /// The name of the component, if the owner is a Delivery.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub component: String,
    /// The URL of the component's first Source.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub source: String,
    /// The path or chart that it takes from there.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// What the component is to run.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// What was last ready.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ready_revision: String,
    /// The digest of the component's rendered objects.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub digest: String,
    /// A change shows as `Pending` or `Progressing` only once it has taken ten seconds.
    pub state: UnitState,
    /// One word for why it is not ready.
    #[serde(default, skip_serializing_if = "Reason::is_none")]
    pub reason: Reason,
    /// The details, for people.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When `state` last changed.
    pub last_transition_time: Time,
    /// Counts of its objects.
    pub objects: ObjectCounts,
    /// The first ten objects that fail, or are not current.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Finding>,
}

// The worst first.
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
    /// All that it has.
    pub total: i64,
    /// Those that are applied and current. Absent until the agent has tried them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready: Option<i64>,
    /// For a Delivery, how many objects have drift that is only reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drifted: Option<i64>,
    /// For a Delivery, how many objects went with the last revision that dropped any.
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
    /// Absent if it is cluster-scoped.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name of the object.
    pub name: String,
}

/// What is wrong with one object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    #[serde(flatten)]
    pub subject: Subject,
    /// One word for the sort of problem.
    pub reason: Reason,
    /// The cause, for people.
    pub message: String,
}

/// It has no settings.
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

/// The fleet as a whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FleetReportStatus {
    /// The generation that the status describes.
    pub observed_generation: i64,
    /// The annotation `spokesync.io/reconcile-at`, as it was when this was written.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// `Ready`: there is no problem.
    pub conditions: Vec<Condition>,
    /// The hub that wrote this.
    pub hub: HubInfo,
    /// The hub's API server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterInfo>,
    /// What the hub consists of.
    pub components: Vec<Component>,
    /// Counts of WorkloadClusters.
    pub clusters: ClusterCounts,
    /// Counts of the objects that steer the hub. A policy's Binding is not counted.
    pub reconcilers: Vec<Reconciler>,
    /// The first 50 objects with a problem: clusters with held deletions, then what steers the hub, then
    /// other clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Finding>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HubInfo {
    /// The version of the API that it serves.
    pub api_version: String,
    /// The version of spokesync.
    pub version: String,
    /// Such as `linux/amd64`.
    pub platform: String,
    /// What installed it, such as `helm`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub managed_by: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterCounts {
    /// All.
    pub total: i64,
    /// Those whose agent has a stream open.
    pub connected: i64,
    /// Those in this `complianceState`.
    pub compliant: i64,
    /// Those in this `complianceState`.
    pub non_compliant: i64,
    /// Those in this `complianceState`.
    pub pending: i64,
    /// Those in this `complianceState`.
    pub suspended: i64,
    /// Those in this `complianceState`.
    pub unknown: i64,
    /// By their agent's version.
    pub agent_versions: BTreeMap<String, i64>,
    /// By the minor version of Kubernetes, such as `1.33`.
    pub kubernetes_versions: BTreeMap<String, i64>,
}
