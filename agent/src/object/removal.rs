//! What becomes of an object that no unit wants any longer.

use serde::Deserialize;

use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{RawObject, discovery::Discovery};

use super::{Origin, Retention};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Removal {
    Delete,
    /// The object is deleted if it is empty, and released otherwise. This is for a Namespace or a CRD, whose deletion
    /// takes other objects along.
    DeleteIfEmpty,
    /// The object stays on the cluster, and loses our stamps.
    Release(Retention),
}

impl Removal {
    /// Decides how the object is removed. Returns `None` for an object that is not ours to touch.
    pub fn of(key: &ObjectKey, origin: Origin, prune: Option<bool>) -> Option<Self> {
        let kind = &key.kind;
        // An API server refuses to delete these Namespaces, even if they have come to count as ours.
        let is_built_in =
            kind.is_namespace() && ["default", "kube-system", "kube-public"].contains(&&*key.name);
        Some(match (origin, prune) {
            (Origin::Foreign, _) => return None,
            (_, Some(false)) => Self::Release(Retention::Marked),
            (Origin::Adopted, None) => Self::Release(Retention::Adopted),
            _ if is_built_in => Self::Release(Retention::Adopted),
            (_, None) if holds_data(kind) => Self::Release(Retention::HoldsData),
            _ if kind.is_namespace() || kind.is_crd() => Self::DeleteIfEmpty,
            _ => Self::Delete,
        })
    }
}

/// A WorkloadCluster counts, as it has the key of its cluster, which would be cut off without it.
pub fn holds_data(kind: &GroupKind) -> bool {
    kind.is_crd()
        || matches!(
            kind.parts(),
            ("", "PersistentVolumeClaim" | "PersistentVolume") | ("spokesync.io", "WorkloadCluster")
        )
}

/// Whether an object is no reason to keep its Namespace: Kubernetes made it by itself, or it
/// belongs to another object there.
pub fn is_incidental(kind: &GroupKind, object: &RawObject, discovery: &Discovery) -> bool {
    #[derive(Deserialize)]
    struct Head {
        metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta,
    }
    let owners =
        object.decode::<Head>().ok().and_then(|head| head.metadata.owner_references).unwrap_or_default();
    // An owner in the same Namespace either exists, and then counts as an occupant itself, or is gone and has left this
    // object for the garbage collector.
    let is_namespaced = |api_version: &str, kind: &str| {
        let group = api_version.rsplit_once('/').map_or("", |(group, _)| group);
        let mut namespaced = discovery.resources.iter().filter(|served| served.namespaced);
        namespaced.any(|served| served.resource.group == group && served.resource.kind == kind)
    };
    let has_only_local_owners =
        !owners.is_empty() && owners.iter().all(|owner| is_namespaced(&owner.api_version, &owner.kind));
    let is_made_by_kubernetes = matches!(
        (kind.parts(), object.name.name.as_str()),
        (("" | "events.k8s.io", "Event"), _)
            | (("", "ServiceAccount"), "default")
            | (("", "ConfigMap"), "kube-root-ca.crt")
    );
    has_only_local_owners || is_made_by_kubernetes
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use spokesync_runtime::{ResourceType, discovery::Served};

    use super::*;

    #[test]
    fn only_what_we_created_is_deleted_unasked_and_never_data() {
        let fate = |group, kind, origin, prune| match Removal::of(
            &GroupKind::new(group, kind).object("", "a"),
            origin,
            prune,
        ) {
            None => "untouched",
            Some(Removal::Release(_)) => "released",
            Some(Removal::DeleteIfEmpty) => "deleted if empty",
            Some(Removal::Delete) => "deleted",
        };
        let crds = "apiextensions.k8s.io";
        let crd = "CustomResourceDefinition";
        assert_eq!(fate("", "ConfigMap", Origin::Created, None), "deleted");
        assert_eq!(fate("", "ConfigMap", Origin::Created, Some(false)), "released");
        assert_eq!(fate("", "ConfigMap", Origin::Adopted, None), "released");
        assert_eq!(fate("", "ConfigMap", Origin::Adopted, Some(true)), "deleted");
        assert_eq!(fate("", "ConfigMap", Origin::Foreign, Some(true)), "untouched");
        assert_eq!(fate("", "PersistentVolumeClaim", Origin::Created, None), "released");
        assert_eq!(fate("", "PersistentVolume", Origin::Created, Some(true)), "deleted");
        assert_eq!(fate(crds, crd, Origin::Created, None), "released");
        assert_eq!(fate(crds, crd, Origin::Created, Some(true)), "deleted if empty");
        assert_eq!(fate("", "Namespace", Origin::Created, None), "deleted if empty");
        assert_eq!(fate("", "Namespace", Origin::Adopted, None), "released");
    }

    #[test]
    fn what_a_cluster_scoped_owner_keeps_in_a_namespace_is_not_incidental() {
        let resource = ResourceType::new("apps", "v1", "ReplicaSet", "replicasets");
        let served = Served { resource, namespaced: true, watchable: true, status_subresource: true };
        let discovery = Discovery { resources: vec![served], ..Discovery::default() };
        let incidental = |kind, metadata: Value| {
            let object = RawObject::parse(json!({"metadata": metadata}).to_string()).unwrap();
            is_incidental(&GroupKind::new("", kind), &object, &discovery)
        };
        let owned_by = |api_version, kind| json!({"ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": "o", "uid": "u"}]});
        assert!(incidental("ServiceAccount", json!({"name": "default"})));
        assert!(!incidental("ConfigMap", json!({"name": "default"})));
        assert!(incidental("Pod", owned_by("apps/v1", "ReplicaSet")));
        assert!(!incidental("Pod", owned_by("example.com/v1", "Platform")));
    }
}
