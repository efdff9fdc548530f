use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, DNS_LABEL, LabelSelector, delivery::default_priority, selector::checked_selectors};

/// Which hub namespaces become tenants, which clusters they may deliver to, and with whose rights. Where several grants
/// cover the same namespace and cluster, the first by name gives `serviceAccount` and `maxPriority`.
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
    /// Label selectors for the hub's Namespaces. A Namespace becomes a tenant if any selector matches; the label
    /// `kubernetes.io/metadata.name` selects by name. Tenants must not be able to label their own Namespaces.
    #[schemars(schema_with = "checked_selectors")]
    pub namespace_selectors: Vec<LabelSelector>,
    /// Label selectors for the WorkloadClusters that the tenants may deliver to. A cluster is allowed if any selector
    /// matches. `[{}]` allows all, including the hub's own cluster if it has joined.
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// The ServiceAccount that the agent impersonates for the tenant on each cluster, so the roles bound to it decide
    /// what the tenant can do there. The default is `spokesync-tenant`, in the namespace with the same name as the
    /// tenant's.
    #[serde(default)]
    pub service_account: ServiceAccountReference,
    /// Label selectors for the Packages in the hub's namespace that the tenants' Deliveries may use on this grant's
    /// clusters. A Package is allowed if any selector matches. By default, none is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "checked_selectors")]
    pub package_selectors: Vec<LabelSelector>,
    /// The highest `priority` that a tenant's Delivery can have, 100 by default. A higher priority is lowered to this
    /// value.
    #[serde(default = "default_priority")]
    pub max_priority: i32,
    /// If true, the tenants may have the hub enrol the Cluster API Clusters in their namespaces. A tenant can read all
    /// that its cluster is sent, so others deliver to it only with a selector that asks for its name, for the label
    /// `spokesync.io/owner-namespace` or for a label under `tenant.spokesync.io/`.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub enroll: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceAccountReference {
    /// The name of the ServiceAccount on each cluster. The default is `spokesync-tenant`. The ServiceAccount need not
    /// exist: only the roles that are bound to its name count.
    #[schemars(length(max = 253), pattern("^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// The namespace of the ServiceAccount on each cluster. The default is the name of the hub namespace that the
    /// Delivery or Facade instance is in.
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
    /// Returns the user name under which an API server knows this ServiceAccount. `namespace` is that of the Delivery
    /// or instance, and is used if the reference names none.
    pub fn user(&self, namespace: &str) -> String {
        let namespace = if self.namespace.is_empty() { namespace } else { &self.namespace };
        format!("system:serviceaccount:{namespace}:{}", self.name)
    }
}

/// Whether the grant is valid, and how many namespaces and clusters it covers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TenantGrantStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The value that the annotation `spokesync.io/reconcile-at` had when this status was written.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// The grant's conditions. `Ready` is true if the grant is valid, and `Stalled` is present while it is invalid.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The number of hub namespaces that `namespaceSelectors` matches, not counting the hub's own.
    pub namespaces: i64,
    /// The number of WorkloadClusters that `clusterSelectors` matches.
    pub clusters: i64,
}
