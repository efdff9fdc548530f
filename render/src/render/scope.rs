//! Which resource an object is, and which namespace it goes to.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use serde_json::Value;
use spokesync_api::{NamespaceMode, Reason};
use spokesync_proto::{GroupKind, ObjectKey, wire::Api};

use super::{Failure, Recipe};

/// The kinds that the cluster serves, and those that it will serve once it has the unit's CRDs. They are looked up by
/// group, version and kind.
pub struct Kinds<'a> {
    served: &'a [Api],
    guesses: bool,
    from_crds: BTreeMap<[String; 3], Api>,
}

/// Returns the kinds that the object defines, if it is a CRD.
pub fn kinds_of(object: &Value) -> Vec<Api> {
    if object["kind"] != "CustomResourceDefinition" {
        return Vec::new();
    }
    let spec = &object["spec"];
    let api = |version: &Value| {
        let [group, version, kind, resource] =
            [&spec["group"], &version["name"], &spec["names"]["kind"], &spec["names"]["plural"]]
                .map(|value| value.as_str().unwrap_or_default().to_owned());
        Api { group, version, kind, resource, namespaced: spec["scope"] != "Cluster" }
    };
    let versions = spec["versions"].as_array().into_iter().flatten();
    versions.map(api).filter(|api| !api.resource.is_empty() && !api.version.is_empty()).collect()
}

impl<'a> Kinds<'a> {
    pub fn new<'b>(served: &'a [Api], guesses: bool, objects: impl Iterator<Item = &'b Value>) -> Self {
        let entry = |api: Api| ([api.group.clone(), api.version.clone(), api.kind.clone()], api);
        Self { served, guesses, from_crds: objects.flat_map(kinds_of).map(entry).collect() }
    }

    /// Sets the object's namespace, or removes it if the kind is cluster-scoped. Returns the object's key and its API.
    pub fn place(&self, object: &mut Value, recipe: &Recipe) -> anyhow::Result<(ObjectKey, Api)> {
        let [api_version, kind, namespace, name] =
            ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"]
                .map(|field| object.pointer(field).and_then(Value::as_str).unwrap_or_default().to_owned());
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", &api_version));
        let served = || {
            self.served.iter().find(|api| api.kind == kind && api.group == group && api.version == version)
        };
        let guess = || Api {
            group: group.into(),
            version: version.into(),
            kind: kind.clone(),
            resource: kind.to_lowercase(),
            namespaced: true,
        };
        let known =
            served().or_else(|| self.from_crds.get(&[group, version, &kind].map(String::from))).cloned();
        let Some(api) = known.or_else(|| self.guesses.then(guess)) else {
            let message = format!(
                "the cluster does not serve {kind} in {api_version}; install its CRD, or depend on what does"
            );
            bail!(Failure { reason: Reason::KindNotServed, message, is_transient: false });
        };
        ensure!(
            matches!(object["metadata"]["namespace"], Value::Null | Value::String(_)),
            "metadata.namespace is not text"
        );
        let namespace = match (api.namespaced, recipe.component.namespace_mode) {
            (false, NamespaceMode::Inherit) => {
                bail!("{kind} {name} is cluster-scoped, which namespaceMode Inherit refuses")
            }
            (false, _) => "",
            (true, NamespaceMode::Explicit) if namespace.is_empty() => {
                bail!("{kind} {name} names no namespace, which namespaceMode Explicit refuses")
            }
            (true, mode) if namespace.is_empty() || mode == NamespaceMode::Inherit => recipe.namespace(),
            (true, _) => &namespace,
        };
        let key = GroupKind::new(group, &kind).object(namespace, &name);
        let is_usable = ObjectKey::from_wire(Some(&key.to_wire())).is_ok()
            && name.len() + namespace.len() <= 512
            && !name.contains('/');
        ensure!(is_usable, "{:.100} is not the name of an object", key.to_string());
        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.remove("namespace");
            if !namespace.is_empty() {
                metadata.insert("namespace".into(), namespace.into());
            }
        }
        Ok((key, api))
    }
}
