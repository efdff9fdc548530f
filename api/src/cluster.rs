use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceDefinition, JSONSchemaProps},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ClusterReport, Condition, names::ClusterName};

/// The identity of the cluster, and whether delivery to it is suspended.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "WorkloadCluster",
    shortname = "wec",
    status = "WorkloadClusterStatus",
    doc = "A WorkloadCluster is a destination. Policies select on its labels. Deleting it revokes the cluster's access, and leaves its workloads running.",
    printcolumn = r#"{"name":"Connected","type":"string","jsonPath":".status.conditions[?(@.type==\"Connected\")].status"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Compliance","type":"string","jsonPath":".status.complianceState"}"#,
    printcolumn = r#"{"name":"Kubernetes","type":"string","jsonPath":".status.cluster.serverVersion"}"#,
    printcolumn = r#"{"name":"Agent","type":"string","jsonPath":".status.agent.version"}"#,
    printcolumn = r#"{"name":"Nodes","type":"integer","jsonPath":".status.cluster.nodes","priority":1}"#,
    printcolumn = r#"{"name":"Reported","type":"date","jsonPath":".status.lastReportTime","priority":1}"#,
    printcolumn = r#"{"name":"Held","type":"integer","jsonPath":".status.heldDeletions.count"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadClusterSpec {
    /// Identifies the cluster and the agent that have joined under this name. The hub writes it when the cluster joins.
    /// Removing it revokes the cluster's certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<ClusterIdentity>,
    /// If true, the agent stops all writes to the cluster's workloads, including drift repair and deletions. The agent
    /// remembers this across restarts and while it is disconnected.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub suspend: bool,
    /// If true, this cluster is the hub's own API server, and the hub runs its agent itself. `spokesync bootstrap` sets
    /// it. Only a selector that asks for the label `spokesync.io/hub`, or for the cluster's name, selects it.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub built_in: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterIdentity {
    /// The UID of the cluster's `kube-system` Namespace, by which the hub tells clusters apart.
    #[serde(rename = "clusterUID")]
    pub cluster_uid: String,
    /// A random value that is new with each join. The hub accepts only an agent certificate that carries this value.
    #[serde(rename = "joinID")]
    pub join_id: String,
    /// The SHA-256 digest of the agent's public key. The hub accepts only an agent certificate for this key.
    #[serde(rename = "publicKeySHA256")]
    pub public_key_sha256: String,
}

/// The state of the cluster's connection to the hub, and a report on what has been delivered to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadClusterStatus {
    /// The `metadata.generation` that this status describes.
    #[serde(default)]
    pub observed_generation: i64,
    /// The value that the annotation `spokesync.io/reconcile-at` had when this status was written. Setting a new value
    /// makes the hub write the cluster's report at once.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// The cluster's conditions. `Connected` is true while its agent has a stream open to the hub. `Ready` is true
    /// while it is connected, is not suspended, and has only one agent acting for it. `DeletionsHeld` is true while
    /// deletions on it wait for `spokesync confirm`, or for the hub to catch up with a change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The deletions that the deletion brake holds because a change would remove much of what the cluster has. They
    /// wait until you run `spokesync confirm`, or restore what selected the objects. It is absent if none are held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_deletions: Option<HeldDeletions>,
    /// How many objects the agent managed when it was last connected. It is present only while the cluster is
    /// disconnected, and lets the deletion brake estimate what the cluster would lose.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub objects: Option<i64>,
    /// The name of the CA that issued the certificate with which the agent last connected. It shows whether the cluster
    /// has followed a `spokesync ca rotate`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub issuer: String,
    /// When the report in this status last changed. It is not a heartbeat: see the condition `Connected` for whether
    /// the agent is alive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_report_time: Option<Time>,
    #[serde(flatten)]
    pub report: ClusterReport,
}

/// Deletions that wait until someone runs `spokesync confirm`, or restores what selected the objects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HeldDeletions {
    /// The number of objects that would be removed from the cluster.
    pub count: i64,
    /// Identifies exactly this set of objects, so that `spokesync confirm` releases no others. For a disconnected
    /// cluster it is absent until the agent has reported which objects they are.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub id: String,
    /// The first 50 of the objects that would be removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sample: Vec<String>,
    /// For each Binding or component of a Delivery that has dropped some of the objects, how many it has dropped. At
    /// most 10 are listed.
    #[serde(default, skip_serializing_if = "std::collections::BTreeMap::is_empty")]
    pub units: std::collections::BTreeMap<String, i64>,
}

/// Returns the generated CRD, with the limit on the length of names that the derive cannot express.
pub(crate) fn crd() -> CustomResourceDefinition {
    let of_type = |name: &str| JSONSchemaProps { type_: Some(name.into()), ..JSONSchemaProps::default() };
    let name = JSONSchemaProps { max_length: Some(ClusterName::MAX_LENGTH as i64), ..of_type("string") };
    let metadata = JSONSchemaProps { properties: Some([("name".into(), name)].into()), ..of_type("object") };
    let mut crd = WorkloadCluster::crd();
    for schema in crate::schemas(&mut crd) {
        schema.properties.get_or_insert_default().insert("metadata".into(), metadata.clone());
    }
    crd
}
