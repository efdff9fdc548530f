use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceDefinition, JSONSchemaProps},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ClusterReport, Condition, names::ClusterName};

/// What the hub records about a cluster.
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
pub struct WorkloadClusterSpec {
    /// Who holds this name. The hub writes it when the cluster joins; removing it revokes the
    /// cluster's certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<ClusterIdentity>,
    /// Stops all writes to the cluster's workloads, drift repair included. Its agent remembers this.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub suspend: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterIdentity {
    /// The UID of the cluster's `kube-system` Namespace.
    #[serde(rename = "clusterUID")]
    pub cluster_uid: String,
    /// A random value, new with each join. Only a certificate that carries it is accepted.
    #[serde(rename = "joinID")]
    pub join_id: String,
    /// The SHA-256 of the agent's public key.
    #[serde(rename = "publicKeySHA256")]
    pub public_key_sha256: String,
}

/// The state of the cluster's link to the hub, and of what it has been sent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadClusterStatus {
    /// The generation that the status describes.
    #[serde(default)]
    pub observed_generation: i64,
    /// The annotation `spokesync.io/reconcile-at`, as it was when this was written.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// `Connected`: its agent has a stream open to the hub. `Ready`: that agent is the only one, and is
    /// not suspended. `DeletionsHeld`: the deletion brake holds some of its deletions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// What the deletion brake holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_deletions: Option<HeldDeletions>,
    /// While it is disconnected: how many objects its agent last managed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub objects: Option<i64>,
    /// The name of the CA whose certificate its agent last connected with.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub issuer: String,
    /// When the report last changed. It is no heartbeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_report_time: Option<Time>,
    #[serde(flatten)]
    pub report: ClusterReport,
}

/// Deletions that wait for `spokesync confirm`, or for their policy to come back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HeldDeletions {
    /// How many objects would go.
    pub count: i64,
    /// Identifies exactly these objects. Absent until a disconnected cluster's agent has named them.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub id: String,
    /// The first 50 of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sample: Vec<String>,
    /// How many of them each Binding or component has let go of, for the first 10 of those.
    #[serde(default, skip_serializing_if = "std::collections::BTreeMap::is_empty")]
    pub units: std::collections::BTreeMap<String, i64>,
}

/// The generated CRD, with the limit on names that the derive cannot state.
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
