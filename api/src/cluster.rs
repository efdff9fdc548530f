use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps,
};
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, names::ClusterName};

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
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct WorkloadClusterSpec {
    /// Who holds this name. The hub writes it when the cluster joins; removing it revokes the
    /// cluster's certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<ClusterIdentity>,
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

/// The state of the cluster's link to the hub.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadClusterStatus {
    /// `Connected`: the cluster's agent has a stream open to the hub.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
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
