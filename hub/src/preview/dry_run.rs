//! Finds what the hub's API server would store if `kubectl apply` were given some manifests. It uses a server-side dry
//! run, which adds the defaults, and refuses what a real apply would refuse.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};
use futures::{StreamExt, stream};
use serde_json::{Map, Value, json};
use spokesync_api::names::{FIELD_MANAGER, annotation::LAST_APPLIED};
use spokesync_hub_core::policies::resolve::is_excluded_resource;
use spokesync_render::yaml::Object as Manifest;
use spokesync_runtime::{
    Kube, Name, RawObject, ResourceType,
    discovery::{Served, discover},
    no_such,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    KubectlApply,
    /// With `may_lack_the_right`, an object that the caller may not write is taken as written.
    AgentApply {
        may_lack_the_right: bool,
    },
    Delete,
}

#[derive(Default)]
pub struct Outcome {
    /// The kinds that CRDs among the manifests add.
    pub kinds: Vec<Served>,
    /// The objects as they would be stored. For a deletion, the objects as the hub has them now.
    pub objects: Vec<(ResourceType, RawObject)>,
    /// The objects that are to be deleted and do not exist, each as its kind and its name.
    pub absent: Vec<String>,
    /// The manifests that cannot be written, by their place.
    pub refusals: Vec<(String, anyhow::Error)>,
}

pub async fn dry_run(
    kube: &Kube,
    manifests: Vec<Manifest>,
    namespace: Option<&str>,
    write: Write,
) -> anyhow::Result<Outcome> {
    if manifests.is_empty() {
        return Ok(Outcome::default());
    }
    let served = discover(kube).await.context("cannot learn which kinds there are")?.resources;
    let of_kind = |kind: &'static str| {
        manifests.iter().map(|manifest| &manifest.object).filter(move |object| object["kind"] == kind)
    };
    let mut new_kinds = Vec::from_iter(of_kind("CustomResourceDefinition").filter_map(defined_kind));
    new_kinds.retain(|new| served.iter().all(|known| known.resource.to_string() != new.resource.to_string()));
    let namespaces = of_kind("Namespace").map(|object| text(object, "/metadata/name").to_owned()).collect();
    let stage = Stage { kube, served, new_kinds, namespaces, namespace, write };

    let dry_runs =
        stream::iter(manifests).map(async |Manifest { place, object }| (place, stage.outcome(object).await));
    let mut objects = BTreeMap::new();
    let (mut absent, mut refusals) = (Vec::new(), Vec::new());
    for (place, result) in dry_runs.buffered(8).collect::<Vec<_>>().await {
        match result {
            // If two manifests describe the same object, the later manifest counts.
            Ok(Ok((resource, object))) => drop(objects.insert((resource, object.name.clone()), object)),
            Ok(Err(missing)) => absent.push(missing),
            Err(error) => refusals.push((place, error)),
        }
    }
    let objects = objects.into_iter().map(|((resource, _), object)| (resource, object)).collect();
    let mut kinds = stage.new_kinds;
    kinds.retain(|new| !is_excluded_resource(&new.resource.group, &new.resource.plural));
    Ok(Outcome { kinds, objects, absent, refusals })
}

struct Stage<'a> {
    kube: &'a Kube,
    served: Vec<Served>,
    new_kinds: Vec<Served>,
    /// The names of the Namespaces among the manifests.
    namespaces: Vec<String>,
    /// The namespace that was given with `-n`.
    namespace: Option<&'a str>,
    write: Write,
}

fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

fn defined_kind(crd: &Value) -> Option<Served> {
    let version = crd["spec"]["versions"].as_array()?.iter().find(|version| version["storage"] == true)?;
    let [group, kind, plural] =
        ["/spec/group", "/spec/names/kind", "/spec/names/plural"].map(|pointer| text(crd, pointer));
    Some(Served {
        resource: ResourceType::new(group, text(version, "/name"), kind, plural),
        namespaced: crd["spec"]["scope"] == "Namespaced",
        watchable: true,
        status_subresource: false,
    })
}

impl Stage<'_> {
    /// The inner error names an object that is to be deleted and does not exist.
    async fn outcome(&self, mut object: Value) -> anyhow::Result<Result<(ResourceType, RawObject), String>> {
        let api_version = text(&object, "/apiVersion");
        let kind = text(&object, "/kind");
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let known = || self.served.iter().chain(&self.new_kinds);
        let served =
            known().find(|s| s.resource.group == group && s.resource.kind == kind).ok_or_else(|| {
                let spellings =
                    known().map(|s| format!("{} in {}", s.resource.kind, s.resource.api_version()));
                anyhow!(no_such("kind", &format!("{kind} in {api_version}"), spellings))
            })?;
        let written = ResourceType { version: version.into(), ..served.resource.clone() };
        let namespace = match (served.namespaced, text(&object, "/metadata/namespace")) {
            (false, _) => "",
            (true, "") => self.namespace.unwrap_or(self.kube.default_namespace()),
            (true, declared) => declared,
        };
        ensure!(
            namespace.is_empty() || self.namespace.is_none_or(|asked| asked == namespace),
            "its namespace is {namespace}, which is not that of -n"
        );
        let name = Name::new(namespace, text(&object, "/metadata/name"));
        if self.write == Write::Delete {
            let found = self.kube.get(&served.resource, &name).await?;
            return Ok(found
                .map(|found| (served.resource.clone(), found))
                .ok_or(format!("{} {name}", written.kind)));
        }
        object["metadata"]["namespace"] = json!(namespace);
        let stored = if self.new_kinds.contains(served) {
            None
        } else {
            self.dry_run(&written, &name, &object).await?
        };
        // The server cannot dry-run an object whose CRD or Namespace does not exist yet, so that object is taken as
        // written.
        let stored = stored.map_or_else(|| RawObject::parse(object.to_string()), Ok);
        let stored = stored.map_err(|_| anyhow!("its metadata is malformed; labels must be text"))?;
        Ok(Ok((served.resource.clone(), stored)))
    }

    async fn dry_run(
        &self,
        resource: &ResourceType,
        name: &Name,
        object: &Value,
    ) -> anyhow::Result<Option<RawObject>> {
        let result = match self.kube.get(resource, name).await {
            Ok(Some(live)) => {
                let manager = if self.write == Write::KubectlApply { "kubectl" } else { FIELD_MANAGER };
                self.kube.dry_run_merge(resource, name, &apply_patch(&live.decode()?, object, manager)).await
            }
            Ok(None) => self.kube.dry_run_creation(resource, &name.namespace, object).await,
            Err(error) => Err(error),
        };
        match result {
            Err(error) if error.is_missing_namespace() && self.namespaces.contains(&name.namespace) => {
                Ok(None)
            }
            Err(error)
                if error.code() == Some(403)
                    && self.write == (Write::AgentApply { may_lack_the_right: true }) =>
            {
                Ok(None)
            }
            result => result.map(Some).map_err(|error| {
                // When the server cannot decode a patched object, it quotes the whole object, and then names the faulty
                // types and fields. Only that last part is shown.
                let text = error.to_string();
                let message = match text.rsplit_once("}\": ") {
                    Some((_, fault)) if error.fields().eq(["patch"]) => fault.to_owned(),
                    _ => error.describe(resource.is_secret()),
                };
                let cause = message.rsplit("strict decoding error: ").next().unwrap_or_default();
                anyhow!("the hub refuses {} {name}: {cause}", resource.kind)
            }),
        }
    }
}

/// A merge patch that sets `object`, and removes the fields that `manager` or a client-side apply set last time and
/// that `object` no longer has.
fn apply_patch(live: &Value, object: &Value, manager: &str) -> Value {
    let mut patch = object.clone();
    let client_side = live["metadata"]["annotations"][LAST_APPLIED]
        .as_str()
        .and_then(|json| serde_json::from_str(json).ok());
    let managers = live["metadata"]["managedFields"].as_array().into_iter().flatten();
    let server_side = managers
        .filter(|m| m["manager"] == manager && m["operation"] == "Apply")
        .map(|m| field_names(&m["fieldsV1"]));
    for mut last in server_side.chain(client_side) {
        // A Secret that was written with `stringData` has those keys in `data`.
        if object["kind"] == "Secret"
            && let Some(Value::Object(strings)) = last.get("stringData").cloned()
        {
            for key in strings.keys() {
                last["data"][key] = json!(true);
            }
        }
        add_removals(&mut patch, &last);
    }
    patch
}

/// Converts a `fieldsV1` into the object that it describes, without values or list items.
fn field_names(fields: &Value) -> Value {
    let members = fields.as_object().into_iter().flatten();
    let members: Map<_, _> = members
        .filter_map(|(key, inner)| Some((key.strip_prefix("f:")?.into(), field_names(inner))))
        .collect();
    if members.is_empty() { json!(true) } else { members.into() }
}

fn add_removals(patch: &mut Value, last: &Value) {
    let (Some(patch), Some(last)) = (patch.as_object_mut(), last.as_object()) else { return };
    for (key, earlier) in last {
        // Labels and annotations that others have added stay.
        let is_shared = ["labels", "annotations"].contains(&key.as_str()) && earlier.is_object();
        add_removals(patch.entry(key).or_insert(if is_shared { json!({}) } else { Value::Null }), earlier);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_applied_before_and_is_gone_from_the_file_is_removed() {
        let last = json!({"metadata": {"labels": {"app": "shop"}}, "data": {"a": "1", "b": "2"}});
        let fields = json!({"f:metadata": {"f:labels": {"f:app": {}}}, "f:data": {"f:a": {}, "f:b": {}}});
        let lives = [
            json!({"metadata": {"annotations": {LAST_APPLIED: last.to_string()}}}),
            json!({"metadata": {"managedFields": [{"manager": "kubectl", "operation": "Apply", "fieldsV1": fields}]}}),
        ];
        for live in lives {
            let patch = apply_patch(&live, &json!({"metadata": {}, "data": {"a": "3"}}), "kubectl");
            assert_eq!(patch, json!({"metadata": {"labels": {"app": null}}, "data": {"a": "3", "b": null}}));
        }
    }
}
