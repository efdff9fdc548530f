//! What Flux has on one cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::import::fields::{ObjectId, items, text};

/// The namespace of Flux itself, and the name of the Kustomization and the GitRepository that it starts from.
pub const FLUX_SYSTEM: &str = "flux-system";
pub const KUSTOMIZATION: &str = "Kustomization";
pub const RELEASE: &str = "HelmRelease";
/// Selects the objects that Flux itself is installed as.
pub const PARTS_OF_FLUX: &str = "app.kubernetes.io/part-of=flux,app.kubernetes.io/instance";
/// The branch of a GitRepository that has no `ref`.
pub const DEFAULT_BRANCH: &str = "master";

pub fn is_of_flux(group: &str) -> bool {
    group.ends_with(".fluxcd.io") || group == "fluxcd.controlplane.io"
}

#[derive(Default)]
pub struct Installation {
    pub cluster: String,
    /// Flux's own objects, and the ConfigMaps that are known.
    pub objects: BTreeMap<ObjectId, Value>,
    /// The Kustomization that applies each of Flux's objects.
    pub parents: BTreeMap<ObjectId, ObjectId>,
    /// What each Kustomization applies, where that is known.
    pub contents: BTreeMap<ObjectId, Contents>,
    /// The objects in which Flux substitutes variables whose values are not known here.
    pub unsubstituted: BTreeSet<ObjectId>,
    /// Why the files may not show an object, or what it applies, as Flux has it on the cluster.
    pub doubts: BTreeMap<ObjectId, String>,
    /// The ServiceAccount that Flux acts as for an object that names none, if Flux is locked down for tenants.
    pub default_account: Option<String>,
}

#[derive(Clone, Default)]
pub struct Contents {
    /// Whether it has objects of Flux's kinds.
    pub has_flux_objects: bool,
    /// Whether it installs Flux itself.
    pub has_flux: bool,
    /// The kinds of its other objects.
    pub kinds: BTreeSet<String>,
}

/// Resolves one of Flux's references. `kind` is for a reference that names none.
pub fn referent(reference: &Value, kind: &str, namespace: &str) -> ObjectId {
    let or =
        |field: &str, default| reference[field].as_str().filter(|text| !text.is_empty()).unwrap_or(default);
    ObjectId::new(or("kind", kind), or("namespace", namespace), or("name", ""))
}

impl Installation {
    pub fn new(cluster: &str) -> Self {
        Self { cluster: cluster.into(), ..Self::default() }
    }

    /// The Kustomizations and the HelmReleases.
    pub fn workloads(&self) -> impl Iterator<Item = (&ObjectId, &Value)> {
        self.objects.iter().filter(|(id, _)| [KUSTOMIZATION, RELEASE].contains(&id.kind.as_str()))
    }

    /// Adds an object that was read from a cluster, where Flux has recorded who applies what.
    pub fn add_live(&mut self, object: Value) {
        self.note_lockdown(&object);
        let id = ObjectId::of(&object);
        let label =
            |name: &str| text(&object["metadata"]["labels"][format!("kustomize.toolkit.fluxcd.io/{name}")]);
        let parent = ObjectId::new(KUSTOMIZATION, label("namespace"), label("name"));
        if !parent.name.is_empty() && parent != id {
            self.parents.insert(id.clone(), parent);
        }
        if let Some(entries) = object["status"]["inventory"]["entries"].as_array()
            && id.kind == KUSTOMIZATION
        {
            self.contents.insert(id.clone(), contents_of_inventory(entries));
        }
        self.objects.insert(id, object);
    }

    /// Learns of a lockdown from one of Flux's Deployments, or from a FluxInstance.
    pub fn note_lockdown(&mut self, object: &Value) {
        let containers = items(&object["spec"]["template"]["spec"]["containers"]).iter();
        let mut arguments = containers.flat_map(|container| items(&container["args"])).map(text);
        let cluster = &object["spec"]["cluster"];
        if let Some(account) = arguments.find_map(|word| word.strip_prefix("--default-service-account=")) {
            self.default_account = Some(account.into());
        } else if object["kind"] == "FluxInstance" && cluster["multitenant"] == true {
            self.default_account =
                Some(cluster["tenantDefaultServiceAccount"].as_str().unwrap_or("default").into());
        }
    }

    pub fn named_config_maps(&self) -> BTreeSet<ObjectId> {
        let named = self.workloads().flat_map(|(id, object)| {
            let spec = &object["spec"];
            let references =
                items(&spec["valuesFrom"]).iter().chain(items(&spec["postBuild"]["substituteFrom"]));
            references.map(|reference| referent(reference, "", &id.namespace))
        });
        named.filter(|id| id.kind == "ConfigMap").collect()
    }

    /// The data of a ConfigMap that is known, and not encrypted.
    pub fn data_of(&self, id: &ObjectId) -> Option<&Value> {
        let data = self.objects.get(id)?.get("data")?;
        (!data.to_string().contains("ENC[AES256_GCM")).then_some(data)
    }

    /// The Source and the path in it that a reference leads to. An ArtifactGenerator makes artifacts by copying folders
    /// of other Sources, so a path in such an artifact is traced back to its original.
    pub fn locate(&self, source: ObjectId, path: &str) -> Result<(ObjectId, String), String> {
        let path = spokesync_render::resolve("", path.trim_start_matches('/'));
        let path = path.ok_or("its path leaves its source")?;
        if source.kind != "ExternalArtifact" {
            return Ok((source, path));
        }
        let generators = self
            .objects
            .iter()
            .filter(|(id, _)| id.kind == "ArtifactGenerator" && id.namespace == source.namespace);
        let mut origins = Vec::new();
        for (_, generator) in generators {
            let spec = &generator["spec"];
            let artifacts =
                items(&spec["artifacts"]).iter().filter(|artifact| artifact["name"] == *source.name);
            for copy in artifacts.flat_map(|artifact| items(&artifact["copy"])) {
                let to = text(&copy["to"]).trim_start_matches("@artifact/");
                let folder = format!("{path}/");
                if let Some(rest) = folder.strip_prefix(to) {
                    origins.push(original_of(copy, rest, &spec["sources"], &source.namespace));
                } else if to.starts_with(&spokesync_render::prefix(&path)) {
                    origins.push(None);
                }
            }
        }
        match origins.pop() {
            Some(Some(origin)) if origins.is_empty() => Ok(origin),
            _ => Err(format!(
                "{} is no plain copy of one folder, so its files cannot be found",
                source.title()
            )),
        }
    }
}

/// Where a rule that copies a whole folder takes `rest` from.
fn original_of(copy: &Value, rest: &str, sources: &Value, namespace: &str) -> Option<(ObjectId, String)> {
    let from = text(&copy["from"]).strip_prefix('@')?.strip_suffix("**")?;
    let (alias, folder) = from.split_once('/')?;
    if folder.contains('*') || copy.as_object()?.len() > 2 {
        return None;
    }
    let source = items(sources).iter().find(|source| source["alias"] == alias)?;
    Some((referent(source, "", namespace), format!("{folder}{rest}").trim_end_matches('/').into()))
}

/// Reads a Kustomization's inventory, whose entries have the form `namespace_name_group_kind`.
fn contents_of_inventory(entries: &[Value]) -> Contents {
    let parts = entries.iter().filter_map(|entry| {
        let (namespace, rest) = text(&entry["id"]).split_once('_')?;
        let [kind, group, name] = Vec::from_iter(rest.rsplitn(3, '_'))[..] else { return None };
        Some((namespace, name, group, kind))
    });
    let parts = Vec::from_iter(parts);
    let has_flux =
        parts.iter().any(|(_, name, _, kind)| *kind == "Deployment" && *name == "source-controller");
    let mut contents = Contents { has_flux, ..Contents::default() };
    for (namespace, name, group, kind) in parts {
        // An inventory has no labels, so the parts of Flux are told by their names.
        let is_a_part_of_flux = name.contains(FLUX_SYSTEM)
            || name.ends_with(".fluxcd.io")
            || namespace == FLUX_SYSTEM && !["ConfigMap", "Secret"].contains(&kind);
        if is_of_flux(group) {
            contents.has_flux_objects = true;
        } else if !(has_flux && is_a_part_of_flux) {
            contents.kinds.insert(kind.into());
        }
    }
    contents
}
