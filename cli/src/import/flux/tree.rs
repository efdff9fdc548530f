//! Finds what Flux would run on each cluster, by following its Kustomizations through a repository.

use std::collections::{BTreeSet, VecDeque};

use anyhow::Context;
use serde_json::{Map, Value, json};
use spokesync_render::{parent, prefix};

use super::installation::{Contents, FLUX_SYSTEM, Installation, KUSTOMIZATION, is_of_flux, referent};
use crate::import::{
    checkout::Checkout,
    fields::{ObjectId, group_of, items, text},
    findings::Findings,
};

const GIT_REPOSITORY: &str = "GitRepository";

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
        let mut installation = Installation::new(cluster);
        for object in
            checkout.manifests("fluxcd", findings).into_iter().filter(|object| is_of_flux(group_of(object)))
        {
            let id = ObjectId::of(&object);
            if installation.objects.get(&id).is_some_and(|other| *other != object) {
                findings.gap(
                    &id.title(),
                    "the files have it twice, and only the last counts; name a folder that has one",
                );
            }
            installation.add_live(object);
        }
        installations.push(installation);
    }
    for folder in &folders {
        let own_name = folder.rsplit('/').next().filter(|name| !name.is_empty());
        let name = if folders.len() == 1 { cluster.or(own_name) } else { own_name };
        let name =
            name.context("the repository's root is a cluster's folder; name that cluster with --cluster")?;
        installations.push(start(checkout, name, folder)?);
    }
    for installation in &mut installations {
        follow(checkout, installation, findings).await;
    }
    Ok(installations)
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
        let url =
            checkout.url.as_ref().context("the repository has no remote origin; give its URL with --url")?;
        for (kind, spec) in [
            (GIT_REPOSITORY, json!({"url": url, "ref": {"branch": checkout.branch}})),
            (
                KUSTOMIZATION,
                json!({"path": folder, "prune": true, "sourceRef": {"kind": GIT_REPOSITORY, "name": FLUX_SYSTEM}}),
            ),
        ] {
            let object = json!({"kind": kind, "metadata": {"name": FLUX_SYSTEM, "namespace": FLUX_SYSTEM}, "spec": spec});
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
    let is_on_this_branch = spec["ref"].is_null() || spec["ref"] == json!({"branch": checkout.branch});
    source.kind == GIT_REPOSITORY && (is_the_root || checkout.is_at(text(&spec["url"])) && is_on_this_branch)
}

/// Builds each Kustomization whose files are at hand, and adds the objects of Flux that it brings.
async fn follow(checkout: &Checkout, installation: &mut Installation, findings: &mut Findings) {
    let kustomizations = installation.objects.keys().filter(|id| id.kind == KUSTOMIZATION);
    let mut open = VecDeque::from_iter(kustomizations.cloned());
    // A Kustomization can name a source or a ConfigMap that a later one brings, so one that fails gets more tries.
    let mut failures = Vec::new();
    let mut is_last_round = false;
    let mut has_progressed = false;
    loop {
        while let Some(id) = open.pop_front() {
            match build(checkout, installation, &id, is_last_round, findings).await {
                Ok(objects) => {
                    has_progressed = true;
                    open.extend(add(installation, &id, objects));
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
        findings.gap(&id.title(), format!("any of Flux's objects in it are not imported, as {why}"));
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
        return Err("its files are in another source; --from-context sees them".into());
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
    let component = |substitutes: bool| {
        let stage = json!({
            "sourceRef": {"name": "own"}, "kustomize": {"path": path}, "patches": items(&spec["patches"]), "substitute": substitutes,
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

/// Records what a Kustomization applies, and returns the Kustomizations that are new.
fn add(installation: &mut Installation, parent: &ObjectId, objects: Vec<Value>) -> Vec<ObjectId> {
    let mut contents = Contents::default();
    let mut new = Vec::new();
    for object in objects {
        let id = ObjectId::of(&object);
        if is_of_flux(group_of(&object)) {
            contents.has_flux_objects = true;
            if id != *parent {
                installation.parents.insert(id.clone(), parent.clone());
            }
            if installation.objects.insert(id.clone(), object).is_none() && id.kind == KUSTOMIZATION {
                new.push(id);
            }
        } else if object["metadata"]["labels"]["app.kubernetes.io/part-of"] == "flux" {
            contents.has_flux = true;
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
