use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{BindingStatus, Modulation};

/// Every listed object goes to every listed destination.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "control.kubestellar.io",
    version = "v1alpha1",
    kind = "Binding",
    shortname = "bdg",
    status = "BindingStatus",
    doc = "A Binding lists the objects and clusters that the BindingPolicy of the same name selects. One that no policy owns is delivered as written."
)]
pub struct BindingSpec {
    /// The objects to deliver.
    #[serde(default, skip_serializing_if = "Workload::is_empty")]
    pub workload: Workload,
    /// The clusters to deliver to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["clusterId"]))]
    pub destinations: Vec<Destination>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    /// Cluster-scoped objects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend(
        "x-kubernetes-list-type" = "map",
        "x-kubernetes-list-map-keys" = ["group", "resource", "name"]
    ))]
    pub cluster_scope: Vec<ObjectReference>,
    /// Namespaced objects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend(
        "x-kubernetes-list-type" = "map",
        "x-kubernetes-list-map-keys" = ["group", "resource", "namespace", "name"]
    ))]
    pub namespace_scope: Vec<NamespacedReference>,
}

impl Workload {
    pub fn is_empty(&self) -> bool {
        self.cluster_scope.is_empty() && self.namespace_scope.is_empty()
    }

    /// Each reference with its namespace, which is empty for a cluster-scoped object.
    pub fn references(&self) -> impl Iterator<Item = (&str, &ObjectReference)> {
        let namespaced = self.namespace_scope.iter().map(|entry| (entry.namespace.as_str(), &entry.object));
        self.cluster_scope.iter().map(|object| ("", object)).chain(namespaced)
    }
}

/// An object on the hub, and how it is treated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectReference {
    /// The API group; `""` is the core group.
    pub group: String,
    /// The version that the hub prefers for this resource.
    pub version: String,
    /// The lower-case plural resource name.
    pub resource: String,
    /// The object's name.
    pub name: String,
    /// The object's resourceVersion at its last change to what is delivered. It pins nothing.
    pub resource_version: String,
    #[serde(flatten)]
    pub modulation: Modulation,
}

/// A namespaced object on the hub, and how it is treated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamespacedReference {
    /// The object's namespace.
    pub namespace: String,
    #[serde(flatten)]
    pub object: ObjectReference,
}

/// A cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Destination {
    /// The name of a WorkloadCluster.
    pub cluster_id: String,
}
