//! The objects that are never delivered, whatever a Binding selects: the hub's own controls and credentials, and what
//! each cluster makes for itself.

use serde::Deserialize;
use spokesync_api::names::PROPERTIES_NAMESPACE;
use spokesync_proto::GroupKind;
use spokesync_runtime::RawObject;

pub fn is_excluded_group(group: &str) -> bool {
    matches!(
        group,
        "spokesync.io"
            | "control.kubestellar.io"
            | "apiregistration.k8s.io"
            | "coordination.k8s.io"
            | "discovery.k8s.io"
            | "flowcontrol.apiserver.k8s.io"
    )
}

pub fn is_excluded_resource(group: &str, resource: &str) -> bool {
    is_excluded_group(group)
        || matches!(
            (group, resource),
            ("", "events" | "nodes" | "endpoints")
                | ("events.k8s.io", "events")
                | ("storage.k8s.io", "csinodes" | "csistoragecapacities")
                | ("cluster.open-cluster-management.io", "managedclusters")
        )
}

/// Why the object is never delivered, or `None` if it is not excluded.
pub fn exclusion(kind: &GroupKind, object: &RawObject, hub_namespace: &str) -> Option<&'static str> {
    #[derive(Deserialize)]
    struct Secret {
        r#type: String,
    }
    let is_token =
        || object.decode().is_ok_and(|secret: Secret| secret.r#type == "kubernetes.io/service-account-token");
    Some(match kind.parts() {
        _ if [hub_namespace, PROPERTIES_NAMESPACE].contains(&object.name.namespace.as_str()) => {
            "its namespace is the hub's own"
        }
        ("", "ConfigMap") if object.name.name == "kube-root-ca.crt" => "each cluster makes its own",
        ("", "Secret") if is_token() => "it is a credential for the hub's API server",
        ("", "Pod") | ("apps", "ReplicaSet" | "ControllerRevision") | ("batch", "Job")
            if object.controlled =>
        {
            "it has a controller, which makes its own on each cluster"
        }
        _ => return None,
    })
}
