//! Finds what Flux would run on each cluster, by following its Kustomizations through a repository.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::Context;
use serde_json::{Map, Value, json};
use spokesync_render::{parent, prefix};

use super::{
    installation::{
        Contents, DEFAULT_BRANCH, FLUX_SYSTEM, Installation, KUSTOMIZATION, is_of_flux, referent,
    },
    kustomization::take_build,
};
use crate::import::{
    checkout::Checkout,
    fields::{Fields, ObjectId, group_of, items, text},
    findings::Findings,
};

const GIT_REPOSITORY: &str = "GitRepository";
/// A Kustomization is built again when another changes it. This ends two that keep changing each other.
const MAX_BUILDS: usize = 5;

/// `cluster` names the cluster for files that are in no folder of one.
pub async fn read(
    checkout: &Checkout,
    cluster: Option<&str>,
    findings: &mut Findings,
) -> anyhow::Result<Vec<Installation>> {
    let folders = cluster_folders(checkout);
    let mut installations = Vec::new();
    if folders.is_empty() {
        let cluster = cluster
            .context("no folder stands for a cluster, as clusters/NAME would; name one with --cluster")?;
        installations.push(read_loose(checkout, cluster, findings).await);
    }
    for folder in &folders {
        let own_name = folder.rsplit('/').next().filter(|name| !name.is_empty());
        let name = if folders.len() == 1 { cluster.or(own_name) } else { own_name };
        let name =
            name.context("the repository's root is a cluster's folder; name that cluster with --cluster")?;
        let mut installation = start(checkout, name, folder)?;
        follow(checkout, &mut installation, findings).await;
        installations.push(installation);
    }
    Ok(installations)
}

/// Starts from all of Flux's objects in the files, as when the Flux Operator has the first Kustomization. An object in
/// a file counts only if no Kustomization brings it, as that may patch it or give it a namespace.
async fn read_loose(checkout: &Checkout, cluster: &str, findings: &mut Findings) -> Installation {
    let mut installation = Installation::new(cluster);
    let mut loose = checkout.manifests("fluxcd", findings);
    loose.retain(|object| is_of_flux(group_of(object)));
    let (placed, unplaced): (Vec<_>, Vec<_>) =
        loose.into_iter().partition(|object| object["metadata"]["namespace"].is_string());
    if let Some(source) = own_source(checkout) {
        installation.objects.insert(ObjectId::of(&source), source);
    }
    let mut seen = BTreeMap::new();
    for object in placed {
        let id = ObjectId::of(&object);
        if seen.insert(id.clone(), object.clone()).is_some_and(|other| other != object) {
            let doubt = "the files have it twice, and only the last counts; name a folder that has one";
            installation.doubts.insert(id, doubt.into());
        }
        installation.add_live(object);
    }
    follow(checkout, &mut installation, findings).await;

    let brought =
        BTreeSet::from_iter(installation.parents.keys().map(|id| (id.kind.clone(), id.name.clone())));
    let is_brought = |id: &ObjectId| brought.contains(&(id.kind.clone(), id.name.clone()));
    for id in unplaced.iter().map(ObjectId::of).filter(|id| !is_brought(id)) {
        findings.gap(
            &id.title(),
            "it is left out, as it has no namespace, and no Kustomization that was found applies it",
        );
    }
    installation
}

fn of_flux_system(kind: &str, spec: Value) -> Value {
    json!({"kind": kind, "metadata": {"name": FLUX_SYSTEM, "namespace": FLUX_SYSTEM}, "spec": spec})
}

/// The GitRepository that Flux starts from, as `flux bootstrap` would make it.
fn own_source(checkout: &Checkout) -> Option<Value> {
    Some(of_flux_system(
        GIT_REPOSITORY,
        json!({"url": checkout.url.as_ref()?, "ref": {"branch": checkout.branch}}),
    ))
}

/// The folders that `flux bootstrap` has been run for, or else those in a folder `clusters`.
fn cluster_folders(checkout: &Checkout) -> BTreeSet<&str> {
    let files = || checkout.files.paths_under(&checkout.start);
    let syncs = files().filter(|file| file.ends_with("flux-system/gotk-sync.yaml"));
    let bootstrapped = BTreeSet::from_iter(syncs.map(|file| parent(parent(file))));
    if !bootstrapped.is_empty() {
        return bootstrapped;
    }
    let folder_of = |file: &'_ str| {
        let start = file
            .match_indices("clusters/")
            .map(|(at, _)| at)
            .find(|at| *at == 0 || file[..*at].ends_with('/'))?;
        let name_at = start + "clusters/".len();
        Some(name_at + file[name_at..].find('/')?)
    };
    let with_flux = files().filter(|file| checkout.mentions(file, "toolkit.fluxcd.io"));
    with_flux.filter_map(|file| Some(&file[..folder_of(file)?])).collect()
}

/// The two objects that Flux starts from. If the folder lacks them, they are made as `flux bootstrap` would make them.
fn start(checkout: &Checkout, cluster: &str, folder: &str) -> anyhow::Result<Installation> {
    let mut installation = Installation::new(cluster);
    let path = prefix(folder) + "flux-system/gotk-sync.yaml";
    if checkout.files.is_file(&path) {
        for manifest in spokesync_render::yaml::objects(&path, &checkout.files.read(&path)?)? {
            installation.objects.insert(ObjectId::of(&manifest.object), manifest.object);
        }
    }
    if installation.objects.is_empty() {
        let source =
            own_source(checkout).context("the repository has no remote origin; give its URL with --url")?;
        let spec = json!({"path": folder, "prune": true, "sourceRef": {"kind": GIT_REPOSITORY, "name": FLUX_SYSTEM}});
        for object in [source, of_flux_system(KUSTOMIZATION, spec)] {
            installation.objects.insert(ObjectId::of(&object), object);
        }
    }
    Ok(installation)
}

/// Whether a source is the repository at hand, on the branch that is checked out.
fn is_at_hand(checkout: &Checkout, installation: &Installation, source: &ObjectId) -> bool {
    let spec_of = |id: &ObjectId| installation.objects.get(id).map_or(&Value::Null, |object| &object["spec"]);
    let root = spec_of(&ObjectId::new(GIT_REPOSITORY, FLUX_SYSTEM, FLUX_SYSTEM));
    let spec = spec_of(source);
    let is_the_root = !root.is_null() && spec["url"] == root["url"] && spec["ref"] == root["ref"];
    let reference =
        if spec["ref"].is_null() { json!({"branch": DEFAULT_BRANCH}) } else { spec["ref"].clone() };
    let is_on_this_branch = reference == json!({"branch": checkout.branch});
    source.kind == GIT_REPOSITORY && (is_the_root || checkout.is_at(text(&spec["url"])) && is_on_this_branch)
}

/// Builds each Kustomization whose files are at hand, and adds the objects of Flux that it brings.
async fn follow(checkout: &Checkout, installation: &mut Installation, findings: &mut Findings) {
    let kustomizations = installation.objects.keys().filter(|id| id.kind == KUSTOMIZATION);
    let mut open = VecDeque::from_iter(kustomizations.cloned());
    // A Kustomization can name a source or a ConfigMap that a later one brings, so one that fails gets more tries.
    let mut failures = Vec::new();
    let mut builds = BTreeMap::new();
    let mut is_last_round = false;
    let mut has_progressed = false;
    loop {
        while let Some(id) = open.pop_front() {
            if builds.get(&id) >= Some(&MAX_BUILDS) {
                continue;
            }
            match build(checkout, installation, &id, is_last_round, findings).await {
                Ok(objects) => {
                    has_progressed = true;
                    *builds.entry(id.clone()).or_default() += 1;
                    for changed in add(installation, &id, objects) {
                        if !open.contains(&changed) {
                            open.push_back(changed);
                        }
                    }
                }
                Err(why) => failures.push((id, why)),
            }
        }
        if failures.is_empty() || is_last_round && !has_progressed {
            break;
        }
        is_last_round = !std::mem::take(&mut has_progressed);
        open.extend(failures.drain(..).map(|(id, _)| id));
    }
    for (id, why) in failures.into_iter().filter(|(id, _)| !installation.contents.contains_key(id)) {
        installation.doubts.insert(id, format!("any of Flux's objects in it are not imported, as {why}"));
    }
}

/// Builds a Kustomization. In the last round, variables that cannot be known are left as they are.
async fn build(
    checkout: &Checkout,
    installation: &mut Installation,
    id: &ObjectId,
    is_last_round: bool,
    findings: &mut Findings,
) -> Result<Vec<Value>, String> {
    let spec = &installation.objects[id]["spec"].clone();
    let (source, path) =
        installation.locate(referent(&spec["sourceRef"], "", &id.namespace), text(&spec["path"]))?;
    if !is_at_hand(checkout, installation, &source) {
        return Err("its files are in another source; check --url, or use --from-context".into());
    }
    let mut variables = Map::new();
    let mut are_all_known = true;
    for reference in items(&spec["postBuild"]["substituteFrom"]) {
        let data = installation.data_of(&referent(reference, "", &id.namespace)).and_then(Value::as_object);
        are_all_known &= data.is_some();
        variables.extend(data.cloned().unwrap_or_default());
    }
    variables.extend(spec["postBuild"]["substitute"].as_object().cloned().unwrap_or_default());
    if !are_all_known && !is_last_round {
        return Err("its variables are not known".into());
    }
    let kustomize = take_build(&mut Fields::of(&installation.objects[id]), &path);
    let component = |substitutes: bool| {
        let stage = json!({
            "sourceRef": {"name": "own"}, "kustomize": kustomize, "patches": items(&spec["patches"]), "substitute": substitutes,
        });
        json!({"name": "own", "targetNamespace": spec["targetNamespace"], "stages": [stage], "values": variables})
    };
    if spec["postBuild"].is_object() && are_all_known {
        match checkout.render(&component(true)).await {
            Ok(objects) => return Ok(objects),
            Err(error) => findings
                .gap(&id.title(), format!("it will not render on {}: {error:#}", installation.cluster)),
        }
    }
    let objects =
        checkout.render(&component(false)).await.map_err(|error| format!("it cannot be built: {error:#}"))?;
    if spec["postBuild"].is_object() {
        installation.unsubstituted.extend(objects.iter().map(ObjectId::of));
    }
    Ok(objects)
}

/// Why the objects that a Kustomization brings may not be on the cluster as the files have them.
fn doubt_of_children(installation: &Installation, parent: &ObjectId) -> Option<String> {
    /// The fields that the build obeys, or that do not change what is built.
    const UNDERSTOOD: &str = "commonMetadata components decryption deletionPolicy dependsOn force healthCheckExprs \
        healthChecks ignoreMissingComponents images interval namePrefix nameSuffix patches path postBuild prune \
        retryInterval serviceAccountName sourceRef targetNamespace timeout wait";
    let spec = installation.objects[parent]["spec"].as_object()?;
    let other = spec
        .iter()
        .find(|(name, value)| **value != false && !UNDERSTOOD.split(' ').any(|known| known == *name));
    let own = other
        .map(|(name, _)| format!("it comes from {}, whose spec.{name} is not carried over", parent.title()));
    own.or_else(|| installation.doubts.get(parent).cloned())
}

/// Records what a Kustomization applies, and returns the Kustomizations that are new or have changed.
fn add(installation: &mut Installation, parent: &ObjectId, objects: Vec<Value>) -> Vec<ObjectId> {
    let mut contents = Contents::default();
    let mut new = Vec::new();
    let doubt = doubt_of_children(installation, parent);
    for object in objects {
        let id = ObjectId::of(&object);
        let labels = &object["metadata"]["labels"];
        if is_of_flux(group_of(&object)) {
            contents.has_flux_objects = true;
            installation.note_lockdown(&object);
            if id != *parent {
                installation.parents.insert(id.clone(), parent.clone());
                installation.doubts.remove(&id);
                installation.doubts.extend(doubt.clone().map(|doubt| (id.clone(), doubt)));
            }
            let spec = object["spec"].clone();
            let earlier = installation.objects.insert(id.clone(), object);
            if id.kind == KUSTOMIZATION && earlier.is_none_or(|earlier| earlier["spec"] != spec) {
                new.push(id);
            }
        } else if labels["app.kubernetes.io/part-of"] == "flux"
            && labels["app.kubernetes.io/instance"].is_string()
        {
            contents.has_flux = true;
            installation.note_lockdown(&object);
        } else {
            contents.kinds.insert(id.kind.clone());
            if id.kind == "ConfigMap" {
                installation.objects.insert(id, object);
            }
        }
    }
    installation.contents.insert(parent.clone(), contents);
    new
}
