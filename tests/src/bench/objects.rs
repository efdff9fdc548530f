//! What is delivered, and the plain client that writes it.

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use spokesync_proto::Digest;
use spokesync_runtime::{Name, Patch, ResourceType};

use crate::{Api, block_on};

/// As many as an agent runs by default.
pub const CONCURRENCY: usize = 16;

/// The hub's own.
pub const NAMESPACE: &str = "spokesync-system";

/// One of spokesync's objects, in the hub's namespace.
pub fn own(kind: &str, name: &str, spec: Value) -> Value {
    let namespace = if ["TenantGrant", "Facade"].contains(&kind) { "" } else { NAMESPACE };
    json!({"apiVersion": "spokesync.io/v1alpha1", "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

pub fn resource(api_version: &str, kind: &str) -> ResourceType {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let plural = format!("{}s", kind.to_lowercase()).replace("ys", "ies").replace("uss", "uses");
    ResourceType::new(group, version, kind, &plural)
}

fn place(object: &Value) -> (ResourceType, Name) {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    (
        resource(text("/apiVersion"), text("/kind")),
        Name::new(text("/metadata/namespace"), text("/metadata/name")),
    )
}

pub async fn apply(api: &Api, object: &Value) {
    let (resource, name) = place(object);
    api.kube.patch(&resource, &name, Patch::Apply(object.to_string().into())).await.unwrap();
}

pub async fn apply_each(api: &Api, objects: impl IntoIterator<Item = Value>) {
    stream::iter(objects).for_each_concurrent(CONCURRENCY, async |object| apply(api, &object).await).await;
}

pub fn create(api: &Api, objects: impl IntoIterator<Item = Value>) {
    block_on(apply_each(api, objects));
}

pub fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// Text that compresses about as well as real settings do.
pub fn filler(bytes: usize, seed: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..bytes).map(|_| random.digit(16)).collect()
}

/// A ConfigMap of 1 KiB. `mark` tells one version from another.
pub fn config_map(namespace: &str, index: usize, mark: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": format!("c{index}")},
        "data": {"mark": mark, "settings": filler(1024, index)},
    })
}

/// With a label and annotations of the size of an agent's, which no agent takes for its own.
pub fn stamped(mut object: Value) -> Value {
    let (resource, name) = place(&object);
    let digest = Digest::of(object.to_string()).to_string();
    object["metadata"]["labels"] = json!({"benchmark.io/managed": "true"});
    object["metadata"]["annotations"] = json!({
        "benchmark.io/created-as": format!("{}/{name}", resource.kind),
        "benchmark.io/digest": digest,
        "benchmark.io/hub-id": digest[..32],
    });
    object
}

pub fn deployment(namespace: &str) -> Value {
    let labels = json!({"app": "web"});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": namespace, "name": "web"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": "nginx"}]}},
        },
    })
}

/// `clusters` are labels to match.
pub fn policy(name: &str, clusters: Value, clauses: Value) -> Value {
    json!({
        "apiVersion": "control.kubestellar.io/v1alpha1", "kind": "BindingPolicy", "metadata": {"name": name},
        "spec": {"clusterSelectors": [{"matchLabels": clusters}], "downsync": clauses},
    })
}

/// A clause for these resources of the core group.
pub fn core(resources: &str, namespace: &str) -> Value {
    json!({"apiGroup": "", "resources": [resources], "namespaces": [namespace]})
}
