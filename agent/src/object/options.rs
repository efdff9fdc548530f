//! What a manifest says about how it is to be treated.

use serde::{Deserialize, de::IgnoredAny};
use spokesync_api::{marks::Marks, names::annotation};
use spokesync_proto::{GroupKind, Manifest, ObjectKey};
use spokesync_runtime::special;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub forbids_pruning: bool,
    pub forbids_adoption: bool,
    pub allows_replacement: bool,
    pub tolerates_drift: bool,
    /// The object is neither written nor deleted.
    pub is_skipped: bool,
    /// JSON pointers to the fields that are left to the cluster once the object exists.
    pub ignored: Vec<String>,
    /// An autoscaler may take over the object's `spec.replicas`.
    pub is_scalable: bool,
    pub replicas: Option<i64>,
    /// The object's scale target, if the object is an autoscaler.
    pub scales: Option<Box<ObjectKey>>,
    /// The object is a Job that Kubernetes removes some time after it has finished.
    pub expires: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Head {
    metadata: Marks,
    #[serde(rename = "aggregationRule")]
    aggregation_rule: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: Option<i64>,
    ttl_seconds_after_finished: Option<IgnoredAny>,
}

impl Options {
    pub fn of(manifest: &Manifest) -> Self {
        // `spec` is parsed separately from `Head`, because a custom resource's `spec` need not be a map.
        #[derive(Default, Deserialize)]
        struct Body {
            spec: Spec,
        }
        let Head { metadata, aggregation_rule } = serde_json::from_slice(manifest.json()).unwrap_or_default();
        let Body { spec } = serde_json::from_slice(manifest.json()).unwrap_or_default();
        let word = |key| metadata.annotation(key);
        // Any value but `enabled` forbids, so that a misspelt value allows nothing.
        let forbids = |key| word(key).is_some_and(|word| word != "enabled");
        let kind = &manifest.key.kind;
        let pointers = word(annotation::IGNORE_DRIFT).unwrap_or_default().split(',').map(str::trim);
        // An aggregated ClusterRole's rules are ignored fields. An apply that merely left them out would wipe them, if
        // we have ever written them.
        let pointers = pointers.chain(aggregation_rule.map(|_| "/rules"));
        let forbids_pruning = forbids(annotation::PRUNE) || metadata.forbid_deletion();
        Self {
            forbids_pruning,
            tolerates_drift: metadata.tolerate_drift(),
            is_skipped: word(annotation::SKIP) == Some("true") || metadata.exclusion().is_some(),
            forbids_adoption: forbids(annotation::ADOPT),
            allows_replacement: word(annotation::REPLACE) == Some("enabled")
                && !forbids_pruning
                && !(kind.is_namespace() || super::removal::holds_data(kind)),
            ignored: pointers.filter(|pointer| is_ignorable(pointer)).map(String::from).collect(),
            is_scalable: spec.replicas.is_some() || special::has_replicas(kind.parts()),
            replicas: spec.replicas,
            scales: scale_target(&manifest.key, manifest.json()).map(Box::new),
            expires: kind.parts() == ("batch", "Job") && spec.ttl_seconds_after_finished.is_some(),
        }
    }
}

pub fn scale_target(autoscaler: &ObjectKey, json: &[u8]) -> Option<ObjectKey> {
    let kind = special::autoscaler_kinds().find(|kind| *kind == autoscaler.kind.parts())?;
    let object = serde_json::from_slice(json).ok()?;
    let ((group, kind), name) = special::scale_target(kind, &object)?;
    Some(GroupKind::new(group, kind).object(&autoscaler.namespace, name))
}

/// Whether drift may be ignored at this JSON pointer. It may not in the fields that identify the object, nor in the
/// stamps or the maps that hold them.
fn is_ignorable(pointer: &str) -> bool {
    match pointer.split('/').collect::<Vec<_>>()[..] {
        ["", "metadata", "labels" | "annotations", key] => !key.starts_with("spokesync.io~1"),
        ["", first, ..] => !["metadata", "apiVersion", "kind"].contains(&first),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn options(kind: &str, annotations: Value) -> Options {
        let object = json!({"metadata": {"annotations": annotations}, "spec": "no map"});
        Options::of(&Manifest::new(GroupKind::new("", kind).object("", "a"), "v1", "things", object))
    }

    #[test]
    fn what_holds_data_or_may_not_be_deleted_is_never_replaced() {
        let enabled = || json!({annotation::REPLACE: "enabled"});
        assert!(options("Service", enabled()).allows_replacement);
        for kind in ["PersistentVolumeClaim", "PersistentVolume", "Namespace"] {
            assert!(!options(kind, enabled()).allows_replacement, "{kind}");
        }
        assert!(
            !options("Service", json!({annotation::REPLACE: "enabled", annotation::PRUNE: "disabled"}))
                .allows_replacement
        );
    }

    #[test]
    fn pointers_are_read_as_people_type_them_and_spare_the_stamps() {
        let list = " /spec/a , /metadata/labels/x,,/metadata/annotations,/metadata/labels/spokesync.io~1managed,/kind\n";
        assert_eq!(
            options("Service", json!({annotation::IGNORE_DRIFT: list})).ignored,
            ["/spec/a", "/metadata/labels/x"]
        );
    }
}
