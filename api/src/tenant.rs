use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, DNS_LABEL, LabelSelector, delivery::default_priority, selector::checked_selectors};

/// Who may reach which clusters, and as whom.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "TenantGrant",
    status = "TenantGrantStatus",
    doc = "A TenantGrant lets the Deliveries and Facade instances of some hub namespaces reach some clusters, with the rights of a ServiceAccount there.",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Namespaces","type":"integer","jsonPath":".status.namespaces"}"#,
    printcolumn = r#"{"name":"Clusters","type":"integer","jsonPath":".status.clusters"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct TenantGrantSpec {
    /// Over the labels of the hub's Namespaces. `kubernetes.io/metadata.name` selects by name.
    #[schemars(schema_with = "checked_selectors")]
    pub namespace_selectors: Vec<LabelSelector>,
    /// The WorkloadClusters that they may reach.
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// Whom the agent acts as there.
    #[serde(default)]
    pub service_account: ServiceAccountReference,
    /// The Packages of the hub's namespace that they may use there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "checked_selectors")]
    pub package_selectors: Vec<LabelSelector>,
    /// A higher priority is lowered to this.
    #[serde(default = "default_priority")]
    pub max_priority: i32,
    /// They may enrol clusters of their own, which then get whatever selects all clusters.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub enroll: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceAccountReference {
    /// It need not exist: only the roles that are bound to it count.
    #[schemars(length(max = 253), pattern("^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// On the cluster. That of the Delivery or instance, if it is empty.
    #[serde(skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 63), pattern(format!("^$|{DNS_LABEL}")))]
    pub namespace: String,
}

impl Default for ServiceAccountReference {
    fn default() -> Self {
        Self { name: "spokesync-tenant".into(), namespace: String::new() }
    }
}

impl ServiceAccountReference {
    /// As an API server knows it, for an owner in this namespace.
    pub fn user(&self, namespace: &str) -> String {
        let namespace = if self.namespace.is_empty() { namespace } else { &self.namespace };
        format!("system:serviceaccount:{namespace}:{}", self.name)
    }
}

/// What it comes to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TenantGrantStatus {
    /// The generation that the status describes.
    pub observed_generation: i64,
    /// The value of the annotation `spokesync.io/reconcile-at` that the status is about.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// `Ready`: it is valid. `Stalled` is there while it is not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How many it selects.
    pub namespaces: i64,
    /// How many it selects.
    pub clusters: i64,
}
