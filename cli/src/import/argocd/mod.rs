//! Imports Argo CD: finds its Applications, also those that others bring or generate, and translates them.

mod application;
mod chart;
mod generators;
mod placeholder;
mod template;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use spokesync_render::parent;
use spokesync_runtime::{KubeArgs, ResourceType, watch::Query};

use self::application::{Application, Translator};
use super::{
    checkout::Checkout,
    fields::{ObjectId, deletion, group_of, items, text},
    findings::Findings,
    origin::Origin,
    plan::Plan,
};

const GROUP: &str = "argoproj.io";
/// Argo Rollouts and Argo Workflows have kinds in the same group, and those are ordinary objects.
const KINDS: [&str; 3] = ["Application", "ApplicationSet", "AppProject"];
const SECRET_TYPE: &str = "argocd.argoproj.io/secret-type";
/// The most Applications that one import follows, as each can bring more.
const MAX_APPLICATIONS: usize = 100_000;

fn is_of_argo(object: &Value) -> bool {
    group_of(object) == GROUP && KINDS.contains(&text(&object["kind"]))
}

pub async fn import(origin: &Origin, args: &KubeArgs, mut plan: Plan) -> anyhow::Result<Plan> {
    let mut found = 0;
    if let Some(path) = &origin.path {
        let checkout = Checkout::open(path, origin.url.clone()).await?;
        let objects = read_files(&checkout, &mut plan.findings).await;
        found += translate(objects, origin.cluster.as_deref(), Some(&checkout), &mut plan).await?;
    }
    for cluster in origin.connect(args).await? {
        let mut objects = cluster.objects(|group, kind| group == GROUP && KINDS.contains(&kind)).await?;
        let secrets =
            Query { labels: format!("{SECRET_TYPE}=cluster"), ..Query::all(ResourceType::of::<Secret>()) };
        // They are needed only for the names of clusters that are given by their URL, so they may be forbidden.
        objects.extend(cluster.list(secrets).await.unwrap_or_default());
        found += translate(objects, Some(&cluster.name), None, &mut plan).await?;
    }
    ensure!(found > 0, "{}there is no Application and no ApplicationSet", plan.findings);
    Ok(plan)
}

/// Reads the plain manifests, and renders the charts and the kustomization that have Applications.
async fn read_files(checkout: &Checkout, findings: &mut Findings) -> Vec<Value> {
    let start = &checkout.start;
    let mut stages = Vec::new();
    let mut objects = Vec::new();
    if checkout.has_kustomization(start) {
        stages.push((start.as_str(), json!({"kustomize": {"path": start}})));
    } else {
        objects = checkout.manifests(GROUP, findings);
        let charts =
            checkout.files.paths_under(start).filter(|file| file.ends_with("Chart.yaml")).map(parent);
        for chart in
            charts.filter(|chart| checkout.has_chart(chart) && may_have_applications(checkout, chart))
        {
            stages.push((chart, json!({"helm": {"chart": if chart.is_empty() { "." } else { chart }}})));
        }
    }
    for (folder, mut stage) in stages {
        stage["sourceRef"] = json!({"name": "own"});
        match checkout.render(&json!({"name": "apps", "stages": [stage]})).await {
            Ok(rendered) => objects.extend(rendered),
            Err(error) => findings.gap(folder, format!("it cannot be rendered: {error:#}")),
        }
    }
    objects
}

fn may_have_applications(checkout: &Checkout, folder: &str) -> bool {
    checkout.files.paths_under(folder).any(|file| checkout.mentions(file, "kind: Application"))
}

/// The name of each cluster that Argo CD knows, by its URL.
fn cluster_names(objects: &[Value]) -> BTreeMap<String, String> {
    let secrets = objects.iter().filter(|object| object["metadata"]["labels"][SECRET_TYPE] == "cluster");
    let key = |secret: &Value, name: &str| {
        let decoded = || String::from_utf8(BASE64_STANDARD.decode(secret["data"][name].as_str()?).ok()?).ok();
        secret["stringData"][name].as_str().map(String::from).or_else(decoded)
    };
    secrets.filter_map(|secret| Some((key(secret, "server")?, key(secret, "name")?))).collect()
}

/// Translates one installation of Argo CD, and returns how many of its objects were found. `home` is the cluster that
/// it runs on.
async fn translate(
    objects: Vec<Value>,
    home: Option<&str>,
    checkout: Option<&Checkout>,
    plan: &mut Plan,
) -> anyhow::Result<usize> {
    let translator = Translator { home, checkout, servers: cluster_names(&objects) };
    let mut known = BTreeMap::new();
    for object in objects.into_iter().filter(is_of_argo) {
        let id = key_of(&object);
        if known.get(&id).is_some_and(|other| *other != object) {
            plan.findings.gap(
                &id.title(),
                "the files have it twice, and only the last counts; name a folder that has one",
            );
        }
        known.insert(id, object);
    }
    let contents = follow(&translator, &mut known, &plan.system).await?;

    let mut imported_sets = BTreeSet::new();
    let mut applications = Vec::new();
    for (id, object) in &known {
        match id.kind.as_str() {
            "ApplicationSet" => match generators::expand(object, checkout, &mut plan.findings) {
                Ok(generated) => {
                    imported_sets.insert(&id.name);
                    applications.extend(generated);
                }
                Err(why) => plan.findings.gap(&id.title(), format!("it is left out, as {why}")),
            },
            "AppProject" if id.name == "default" && allows_all(&object["spec"]) => {}
            "AppProject" => plan.findings.gap(
                &id.title(),
                "its limits and sync windows are gone; see TenantGrant, and a rollout's windows",
            ),
            _ => {}
        }
    }
    // On a cluster, the Applications of a set that cannot be imported are there to be taken one by one.
    let is_of_an_imported_set = |object: &Value| {
        let mut owners = items(&object["metadata"]["ownerReferences"]).iter();
        owners.any(|owner| {
            owner["kind"] == "ApplicationSet" && imported_sets.contains(&text(&owner["name"]).to_owned())
        })
    };
    let written =
        known.values().filter(|object| object["kind"] == "Application" && !is_of_an_imported_set(object));
    applications.extend(written.cloned().map(Application::of));

    for application in applications {
        let id = key_of(&application.object);
        let is_argos =
            |resource: &Value| resource["group"] == GROUP && KINDS.contains(&text(&resource["kind"]));
        let live = Vec::from_iter(items(&application.object["status"]["resources"]).iter().map(is_argos));
        let are_of_argo = contents.get(&id).unwrap_or(&live);
        if !are_of_argo.is_empty() && are_of_argo.iter().all(|is_of_argo| *is_of_argo) {
            plan.findings.needless(&application.title, "it has nothing but Argo CD's objects");
            continue;
        }
        let patch = are_of_argo
            .contains(&true)
            .then(|| deletion(json!({"group": r"argoproj\.io", "kind": KINDS.join("|")})));
        match translator.translate(&application, patch, plan) {
            Ok(definition) => plan.definitions.push(definition),
            Err(why) => plan.findings.gap(&application.title, format!("it is left out, as {why}")),
        }
    }
    Ok(known.len())
}

/// Whether an AppProject is as Argo CD makes its default one.
fn allows_all(spec: &Value) -> bool {
    let is_a_wildcard = |rule: &Value| {
        *rule == "*" || rule.as_object().is_some_and(|parts| parts.values().all(|part| *part == "*"))
    };
    let allowed = ["sourceRepos", "destinations", "clusterResourceWhitelist"];
    let forbidden =
        ["syncWindows", "clusterResourceBlacklist", "namespaceResourceBlacklist", "signatureKeys"];
    allowed.iter().all(|list| items(&spec[list]).iter().any(is_a_wildcard))
        && forbidden.iter().all(|list| items(&spec[list]).is_empty())
}

/// Identifies an object within one installation. Files often leave out the namespace, so that does not count there.
fn key_of(object: &Value) -> ObjectId {
    let id = ObjectId::of(object);
    if object["metadata"]["uid"].is_string() { id } else { ObjectId { namespace: String::new(), ..id } }
}

/// Renders the Applications that bring others, and adds those to `known`. Returns for each of them which of its
/// objects are Argo CD's.
async fn follow(
    translator: &Translator<'_>,
    known: &mut BTreeMap<ObjectId, Value>,
    system: &str,
) -> anyhow::Result<BTreeMap<ObjectId, Vec<bool>>> {
    let mut contents = BTreeMap::new();
    let Some(checkout) = translator.checkout else { return Ok(contents) };
    // What this finds fault with is reported when the objects are translated for good.
    let applications_of = |object: &Value| match text(&object["kind"]) {
        "Application" => vec![Application::of(object.clone())],
        "ApplicationSet" => {
            generators::expand(object, Some(checkout), &mut Findings::default()).unwrap_or_default()
        }
        _ => Vec::new(),
    };
    let mut open = Vec::from_iter(known.values().flat_map(applications_of));
    while let Some(application) = open.pop() {
        ensure!(known.len() <= MAX_APPLICATIONS, "there are more than {MAX_APPLICATIONS} Applications");
        let id = key_of(&application.object);
        let spec = &application.object["spec"];
        let may_bring_others = |source: &Value| {
            let folder = source["path"].as_str().and_then(|path| spokesync_render::resolve("", path));
            checkout.is_at(text(&source["repoURL"]))
                && folder.is_some_and(|folder| {
                    checkout.has_kustomization(&folder) || may_have_applications(checkout, &folder)
                })
        };
        if contents.contains_key(&id)
            || !items(&spec["sources"]).iter().chain([&spec["source"]]).any(may_bring_others)
        {
            continue;
        }
        let Ok(mut definition) = translator.translate(&application, None, &mut Plan::new(system, None))
        else {
            continue;
        };
        super::fields::tidy(&mut definition.spec);
        let mut are_of_argo = Vec::new();
        for component in items(&definition.spec["components"]) {
            // One that cannot be rendered here, as when it is in another repository, has other objects.
            let objects = checkout.render(component).await.unwrap_or(vec![Value::Null]);
            are_of_argo.extend(objects.iter().map(is_of_argo));
            for object in objects.into_iter().filter(is_of_argo) {
                open.extend(applications_of(&object));
                known.insert(key_of(&object), object);
            }
        }
        contents.insert(id, are_of_argo);
    }
    Ok(contents)
}
