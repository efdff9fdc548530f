use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{BindingStatus, Modulation};

/// The objects and the clusters of this Binding. Every listed object is delivered to every listed cluster. If a
/// BindingPolicy owns the Binding, the hub writes this spec and reverts edits to it.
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
    /// The objects on the hub to deliver. An object that is missing, or of a kind that is never delivered, is skipped
    /// and named in `status.errors`.
    #[serde(default, skip_serializing_if = "Workload::is_empty")]
    pub workload: Workload,
    /// The clusters to deliver the objects to. An unknown cluster is skipped and named in `status.errors`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["clusterId"]))]
    pub destinations: Vec<Destination>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    /// The cluster-scoped objects to deliver, such as Namespaces and CRDs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend(
        "x-kubernetes-list-type" = "map",
        "x-kubernetes-list-map-keys" = ["group", "resource", "name"]
    ))]
    pub cluster_scope: Vec<ObjectReference>,
    /// The namespaced objects to deliver.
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

    /// Returns each reference with its namespace, which is empty for a cluster-scoped object.
    pub fn references(&self) -> impl Iterator<Item = (&str, &ObjectReference)> {
        let namespaced = self.namespace_scope.iter().map(|entry| (entry.namespace.as_str(), &entry.object));
        self.cluster_scope.iter().map(|object| ("", object)).chain(namespaced)
    }
}

/// A reference to an object on the hub, with the options for its delivery.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectReference {
    /// The object's API group, such as `apps`. `""` is the core group.
    pub group: String,
    /// The object's API version, such as `v1`. It is only informative: clusters get the object in the version that the
    /// hub's API server prefers.
    pub version: String,
    /// The object's resource, as a lower-case plural such as `deployments`.
    pub resource: String,
    /// The name of the object on the hub.
    pub name: String,
    /// The resourceVersion that the object had when its delivered content last changed. It is only informative:
    /// clusters always get the object as it is now. In a hand-made Binding it can be `""`.
    pub resource_version: String,
    #[serde(flatten)]
    pub modulation: Modulation,
}

/// A reference to a namespaced object on the hub, with the options for its delivery.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamespacedReference {
    /// The object's namespace, both on the hub and on the clusters.
    pub namespace: String,
    #[serde(flatten)]
    pub object: ObjectReference,
}

/// A reference to a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Destination {
    /// The name of the cluster's WorkloadCluster.
    pub cluster_id: String,
}
