//! The ConfigMaps and Secrets that a workload's pods use, and the stamp that restarts them.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use spokesync_api::names::annotation;
use spokesync_proto::{Digest, GroupKind, Manifest, ObjectKey};
use spokesync_runtime::RawObject;

fn items<'a>(value: &'a Value, field: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    value[field].as_array().into_iter().flatten()
}

pub fn configs_of(manifest: &Manifest) -> BTreeSet<ObjectKey> {
    if !matches!(manifest.key.kind.parts(), ("apps", "Deployment" | "StatefulSet" | "DaemonSet")) {
        return BTreeSet::new();
    }
    let object: Value = serde_json::from_slice(manifest.json()).unwrap_or_default();
    let pod = &object["spec"]["template"]["spec"];
    let volumes =
        items(pod, "volumes").flat_map(|volume| items(&volume["projected"], "sources").chain([volume]));
    let containers = items(pod, "containers").chain(items(pod, "initContainers"));
    let variables = containers.flat_map(|container| {
        items(container, "env").map(|entry| &entry["valueFrom"]).chain(items(container, "envFrom"))
    });
    let places = [
        ("ConfigMap", "/configMap/name"),
        ("ConfigMap", "/configMapRef/name"),
        ("ConfigMap", "/configMapKeyRef/name"),
        ("Secret", "/secret/secretName"),
        ("Secret", "/secret/name"),
        ("Secret", "/secretRef/name"),
        ("Secret", "/secretKeyRef/name"),
    ];
    let named = |entry: &Value| {
        places.map(|(kind, place)| {
            Some(GroupKind::new("", kind).object(&manifest.key.namespace, entry.pointer(place)?.as_str()?))
        })
    };
    volumes.chain(variables).flat_map(named).flatten().collect()
}

/// A hash of the data in a ConfigMap or Secret. It is salted with the object's UID, so that only someone who can read a
/// Secret can test a guess at its values.
pub fn content_hash(config: &RawObject) -> Digest {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Content {
        data: Option<Box<RawValue>>,
        binary_data: Option<Box<RawValue>>,
    }
    let Content { data, binary_data } = config.decode().unwrap_or_default();
    let [data, binary] = [&data, &binary_data].map(|map| map.as_deref().map_or("", RawValue::get));
    Digest::of_parts([&config.uid, data, binary].map(str::as_bytes))
}

/// Returns the manifest with `hash` in an annotation of its pod template, or `None` if it has no pod template to stamp.
pub fn stamped(manifest: &Manifest, hash: Digest) -> Option<Manifest> {
    let mut object: Value = serde_json::from_slice(manifest.json()).ok()?;
    let metadata = object.pointer_mut("/spec/template/metadata")?.as_object_mut()?;
    let annotations = metadata.entry("annotations").or_insert(Value::Null);
    if !annotations.is_null() && !annotations.is_object() {
        return None;
    }
    annotations[annotation::CONFIG_HASH] = hash.to_string().into();
    let digest = Digest::of_parts([manifest.digest().as_bytes(), hash.as_bytes()]);
    Some(
        Manifest::new(manifest.key.clone(), &manifest.version, &manifest.resource, object)
            .with_digest(digest),
    )
}
