//! The name, labels and annotations of the WorkloadCluster that is made for a Cluster API Cluster.

use serde_json::{Map, Value, json};
use spokesync_api::names::{ClusterName, annotation, label};
use spokesync_runtime::{Labels, Name};

use crate::model::{Key, key};

pub fn cluster_name(cluster: &Name) -> Result<ClusterName, String> {
    let name = format!("{}.{}", cluster.namespace, cluster.name);
    name.parse().map_err(|error| format!("it cannot be enrolled as {name}: {error}"))
}

/// The Cluster that a WorkloadCluster of this name would come from. No namespace has a dot in its name.
pub fn origin(name: &str) -> Option<Key> {
    name.split_once('.').map(|(namespace, name)| key(namespace, name))
}

pub fn is_enrolled(cluster: &Name, labels: &Labels, annotations: &Labels) -> bool {
    labels.get(label::OWNER_NAMESPACE) == Some(&cluster.namespace)
        && annotations.contains_key(annotation::COPIED_LABELS)
}

/// A merge patch for the WorkloadCluster's metadata, or `None` if the metadata is right already. `offered` are the
/// Cluster's labels. Labels that others have put on the WorkloadCluster stay.
pub fn metadata_patch(
    (cluster, offered): (&Name, &Labels),
    is_a_tenants: bool,
    (labels, annotations): (&Labels, &Labels),
) -> Option<Value> {
    // Of a tenant's labels, only those with the tenant prefix are copied. With any other label, a tenant's cluster
    // could pass for one that other namespaces' Deliveries are meant for.
    let is_copied = |key: &str| {
        if is_a_tenants { key.starts_with(label::TENANT_PREFIX) } else { !key.starts_with("spokesync.io/") }
    };
    let mut wanted = offered.clone();
    wanted.retain(|key, _| is_copied(key));
    let keys = Vec::from_iter(wanted.keys().cloned()).join(",");
    let earlier = annotations.get(annotation::COPIED_LABELS);
    wanted.insert(label::OWNER_NAMESPACE.into(), cluster.namespace.clone());
    let dropped = earlier
        .iter()
        .flat_map(|keys| keys.split(','))
        .filter(|key| labels.contains_key(*key) && !wanted.contains_key(*key));
    let mut changes = Map::from_iter(dropped.map(|key| (key.into(), Value::Null)));
    for (key, value) in wanted {
        if labels.get(&key) != Some(&value) {
            changes.insert(key, value.into());
        }
    }
    if changes.is_empty() && earlier == Some(&keys) {
        return None;
    }
    Some(json!({"labels": changes, "annotations": {annotation::COPIED_LABELS: keys}}))
}
