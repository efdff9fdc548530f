//! The short-lived objects by which a user proves the right to look into clusters. RBAC can tell only kinds apart, so
//! each right has a kind of its own. All have the same fields.

use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::LabelSelector;

/// A right to look into clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Right {
    Objects,
    Logs,
    Changes,
}

impl Right {
    pub const ALL: [Self; 3] = [Self::Objects, Self::Logs, Self::Changes];

    /// The kind that a user must be able to create to have the right.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Objects => "Inspection",
            Self::Logs => "LogInspection",
            Self::Changes => "ChangeInspection",
        }
    }

    pub fn plural(self) -> String {
        self.kind().to_lowercase() + "s"
    }
}

/// Which clusters are looked into, and by whose key. It cannot be changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InspectionTerms {
    /// The name of the only WorkloadCluster to look into. A tenant can name only a cluster that it is granted.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 63))]
    pub cluster: String,
    /// The labels that a cluster must have. Without this field and `cluster`, all clusters in reach are looked into.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_selector: Option<LabelSelector>,
    /// A certificate signing request in DER, encoded in base64. The holder of its key may look.
    #[schemars(with = "String", length(max = 4096))]
    pub request: ByteString,
}

/// How to reach the hub, or why the hub refuses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InspectionStatus {
    /// Why the hub refuses, if it does.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub refusal: String,
    /// The client certificate for the hub's port, in PEM. It is of use only with the key, and only until `expires`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub certificate: String,
    /// The SHA-256 of the public key in the certificate.
    #[serde(rename = "publicKeySHA256", skip_serializing_if = "String::is_empty")]
    pub public_key_sha256: String,
    /// The SHA-256 of the certificate of the hub's CA, by which the client recognizes the hub.
    #[serde(rename = "caSHA256", skip_serializing_if = "String::is_empty")]
    pub ca_sha256: String,
    /// Where the hub's port may be reached: the addresses that most agents dial, and the leader's own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// When the right ends, a minute after the hub's answer. A longer look needs a new object for the same key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
}

macro_rules! inspection_kind {
    ($spec:ident, $kind:literal, $doc:literal) => {
        /// Which clusters are looked into, and by whose key. It cannot be changed.
        #[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[kube(group = "spokesync.io", version = "v1alpha1", kind = $kind, namespaced, doc = $doc)]
        #[kube(status = "InspectionStatus")]
        #[kube(printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".spec.cluster"}"#)]
        #[kube(printcolumn = r#"{"name":"Expires","type":"string","jsonPath":".status.expires"}"#)]
        #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "it cannot be changed"}]))]
        pub struct $spec {
            #[serde(flatten)]
            pub terms: InspectionTerms,
        }
    };
}

inspection_kind!(
    InspectionSpec,
    "Inspection",
    "An Inspection lets its creator read objects and Events on clusters for a minute. Its namespace gives the reach: all clusters for the hub's namespace, and the granted ones for a tenant's. `spokesync get`, `events` and `tree` create it, and the hub deletes it."
);
inspection_kind!(
    LogInspectionSpec,
    "LogInspection",
    "A LogInspection lets its creator read the logs of pods on clusters for a minute. Its namespace gives the reach, as for an Inspection. `spokesync logs` creates it, and the hub deletes it."
);
inspection_kind!(
    ChangeInspectionSpec,
    "ChangeInspection",
    "A ChangeInspection lets its creator have the hub render files that are not applied, and dry-run the result on clusters, for a minute. Such a render can read all that a Delivery in this namespace can. `spokesync diff --live` creates it, and the hub deletes it."
);
