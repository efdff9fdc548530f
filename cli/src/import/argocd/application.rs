//! Translates one of Argo CD's Applications.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use spokesync_api::names::label::CLUSTER_NAME;
use spokesync_render::{parent, resolve};

use super::{SECRET_TYPE, chart, placeholder};
use crate::import::{
    checkout::Checkout,
    fields::{Fields, ObjectId, items, text, tidy},
    findings::Findings,
    merge::{Definition, Destination, for_templated_fields},
    naming::as_name,
    plan::Plan,
};

/// With this finalizer, deleting an Application deletes its objects.
pub const FINALIZER: &str = "resources-finalizer.argocd.argoproj.io";
const OWN_SERVER: &str = "https://kubernetes.default.svc";
const OWN_NAME: &str = "in-cluster";

pub struct Application {
    pub object: Value,
    /// The name that its Delivery should have.
    pub name: String,
    /// What findings call it, or the set that it comes from.
    pub title: String,
    /// The selector of the cluster generator that it comes from.
    pub selector: Option<Value>,
    /// Whether all fields of its set were carried over.
    pub is_whole: bool,
}

impl Application {
    pub fn of(object: Value) -> Self {
        let id = ObjectId::of(&object);
        Self {
            title: format!("{} {}", id.kind, id.name),
            name: id.name,
            object,
            selector: None,
            is_whole: true,
        }
    }
}

pub struct Translator<'a> {
    /// The name of the cluster that Argo CD runs on.
    pub home: Option<&'a str>,
    /// The name of each cluster, by its URL.
    pub servers: BTreeMap<String, String>,
    pub checkout: Option<&'a Checkout>,
}

impl Translator<'_> {
    /// `patch` is added to each stage.
    pub fn translate(
        &self,
        application: &Application,
        patch: Option<Value>,
        plan: &mut Plan,
    ) -> Result<Definition, String> {
        let object = &application.object;
        let mut fields = Fields::of(object);
        fields.title = application.title.clone();
        let destination = self.destination(&mut fields, application, &mut plan.findings)?;
        let mut paths = fields.each("sources");
        if paths.is_empty() {
            paths.push("source".into());
        } else {
            // Argo CD ignores it beside `sources`.
            fields.take("source");
        }
        let mut sources = Vec::new();
        let mut named = BTreeMap::new();
        for path in &paths {
            let (name, spec, version) = take_source(&mut fields, path, &mut plan.findings)?;
            let url = text(&spec["git"]["url"]).to_owned();
            named.insert(fields.text(&format!("{path}.ref")), (name.clone(), spec.clone()));
            fields.take(&format!("{path}.name"));
            sources.push((name, spec, version, url));
        }

        let namespace = fields.text("destination.namespace");
        let mut components = Vec::new();
        for (index, (path, (name, spec, version, url))) in paths.iter().zip(sources).enumerate() {
            let has_content =
                ["path", "chart"].iter().any(|field| !fields.peek(&format!("{path}.{field}")).is_null());
            if !has_content && paths.len() > 1 {
                continue;
            }
            let status = &object["status"];
            let known_type = status["sourceTypes"][index].as_str().or(status["sourceType"].as_str());
            let checkout = self.checkout.filter(|checkout| checkout.is_at(&url));
            let (kind, folder) = kind_of(&mut fields, path, known_type, checkout, &mut plan.findings)?;
            let source = plan.source(&plan.system.clone(), &name, spec);
            let mut component = match kind {
                Kind::Chart => chart::component(
                    &mut fields,
                    path,
                    chart::Place { folder, version, source: &source, named: &named },
                    plan,
                )?,
                Kind::Kustomization => {
                    kustomization(&mut fields, path, &folder, &namespace, &mut plan.findings)
                }
                Kind::Folder => {
                    let manifests = json!({"path": folder, "skipSubfolders": !fields.flag(&format!("{path}.directory.recurse"))});
                    json!({"stages": [{"manifests": manifests}]})
                }
            };
            component["name"] = if components.is_empty() {
                "app".into()
            } else {
                format!("app-{}", components.len() + 1).into()
            };
            component["targetNamespace"] = json!(namespace);
            let stage = &mut component["stages"][0];
            stage["sourceRef"] = source;
            stage["patches"] = items(&stage["patches"]).iter().chain(&patch).cloned().collect();
            components.push(component);
        }

        let allows_empty = fields.flag("syncPolicy.automated.allowEmpty");
        let mut spec = sync_policy(&mut fields, components, &mut plan.findings);
        let finalizers = items(&object["metadata"]["finalizers"]);
        if !finalizers.iter().any(|finalizer| text(finalizer).starts_with(FINALIZER)) {
            spec["deletionPolicy"] = "Orphan".into();
        }
        let annotations = &object["metadata"]["annotations"];
        spec["suspend"] = json!(annotations["argocd.argoproj.io/skip-reconcile"] == "true");
        if annotations.get("argocd-image-updater.argoproj.io/image-list").is_some() {
            fields.spoil(
                "Image Updater sets its images; write the current ones into its files",
                &mut plan.findings,
            );
        }
        if annotations.get("argocd.argoproj.io/sync-wave").is_some() {
            plan.findings.gap(&fields.title, "its sync-wave: order Deliveries with dependsOn");
        }
        fields.skip("project", "default");
        fields.lost(
            &["project"],
            "the Delivery has all of the agent's rights; see TenantGrant",
            &mut plan.findings,
        );
        fields.needless(
            &["info", "revisionHistoryLimit"],
            "it is for Argo CD's own pages",
            &mut plan.findings,
        );
        for_templated_fields(&mut spec, &mut |text| *text = placeholder::to_template(text));
        if placeholder::is_in(&spec) {
            return Err("a cluster's parameter is used in a field that cannot differ by cluster".into());
        }
        let id = fields.id.clone();
        spec["dryRun"] = json!(!fields.finish(&mut plan.findings) || !application.is_whole);
        let name = application.name.clone();
        Ok(Definition {
            id,
            name,
            namespace: plan.system.clone(),
            destination,
            spec,
            allows_empty,
            needs: BTreeSet::new(),
        })
    }

    /// Translates the selector of a cluster generator. To ask for the label of Argo CD's cluster Secrets is the way to
    /// leave out Argo CD's own cluster, which has no Secret.
    fn own_selector(&self, selector: &Value) -> Value {
        let mut labels = selector["matchLabels"].as_object().cloned().unwrap_or_default();
        let (of_secrets, mut expressions): (Vec<_>, Vec<_>) =
            items(&selector["matchExpressions"]).iter().cloned().partition(|rule| rule["key"] == SECRET_TYPE);
        let operator = match of_secrets.first().map(|rule| text(&rule["operator"])) {
            Some("DoesNotExist" | "NotIn") => Some("In"),
            Some(_) => Some("NotIn"),
            None => labels.remove(SECRET_TYPE).map(|_| "NotIn"),
        };
        let home = self.home.unwrap_or(OWN_NAME);
        expressions.extend(
            operator.map(|operator| json!({"key": CLUSTER_NAME, "operator": operator, "values": [home]})),
        );
        let mut selector = json!({"matchLabels": labels, "matchExpressions": expressions});
        tidy(&mut selector);
        selector
    }

    fn destination(
        &self,
        fields: &mut Fields,
        application: &Application,
        findings: &mut Findings,
    ) -> Result<Destination, String> {
        let [server, name] = ["destination.server", "destination.name"].map(|path| fields.text(path));
        let is_each_cluster = server == placeholder::of("server") || name == placeholder::of("name");
        match &application.selector {
            Some(selector) if is_each_cluster => {
                return Ok(Destination::Selector(self.own_selector(selector)));
            }
            Some(_) => return Err("it is made for each cluster, but goes to another one".into()),
            None => {}
        }
        let server = server.trim_end_matches('/');
        let cluster = if server == OWN_SERVER || name == OWN_NAME {
            self.home.unwrap_or_else(|| {
                findings.step(OWN_NAME, "join the cluster that Argo CD runs on under this name, or give its name with --cluster");
                OWN_NAME
            }).to_owned()
        } else if !name.is_empty() {
            name
        } else if let Some(name) = self.servers.get(server) {
            name.clone()
        } else if server.is_empty() {
            return Err("it has no destination".into());
        } else {
            as_name(server.rsplit("://").next().unwrap_or_default())
        };
        if cluster.parse::<spokesync_api::names::ClusterName>().is_err()
            || as_name(server).ends_with(&cluster)
        {
            let cluster = as_name(&cluster);
            findings.step(
                &fields.title,
                format!("join its cluster as {cluster}, or correct the Delivery's clusterSelectors"),
            );
            return Ok(Destination::Cluster(cluster));
        }
        Ok(Destination::Cluster(cluster))
    }
}

/// Takes the repository and the revision of a source. Returns a name and a spec for its Source, and a chart's version.
fn take_source(
    fields: &mut Fields,
    path: &str,
    findings: &mut Findings,
) -> Result<(String, Value, String), String> {
    let url = fields.text(&format!("{path}.repoURL"));
    let revision = fields.text(&format!("{path}.targetRevision"));
    if url.is_empty() {
        return Err("it has no source".into());
    }
    let name = url
        .trim_end_matches('/')
        .trim_end_matches(".git")
        .rsplit(['/', ':'])
        .next()
        .unwrap_or_default()
        .to_owned();
    let is_a_range = revision.contains(['*', '^', '~', '<', '>', '|', ' ']) || revision.ends_with(".x");
    let mut version = String::new();
    let mut spec = if !fields.peek(&format!("{path}.chart")).is_null() {
        version = revision;
        json!({"helm": {"url": if url.contains("://") { url.clone() } else { format!("oci://{url}") }}})
    } else if url.starts_with("oci://") {
        let field = if revision.starts_with("sha256:") {
            "digest"
        } else if is_a_range {
            "semver"
        } else {
            "tag"
        };
        json!({"oci": {"url": url, "ref": {field: revision}}})
    } else {
        let is_a_version = revision
            .trim_start_matches('v')
            .split('.')
            .take(2)
            .filter(|part| part.parse::<u64>().is_ok())
            .count()
            == 2;
        let reference = match revision.as_str() {
            "" | "HEAD" => json!({}),
            _ if is_a_range => json!({"semver": revision}),
            _ if revision.len() == 40 && revision.chars().all(|c| c.is_ascii_hexdigit()) => {
                json!({"commit": revision})
            }
            _ if revision.starts_with("refs/") => json!({"name": revision}),
            // Argo CD does not say which it is. A wrong guess fails the fetch, and changes nothing.
            _ if is_a_version => json!({"tag": revision}),
            _ => json!({"branch": revision}),
        };
        json!({"git": {"url": url, "ref": reference, "submodules": true}})
    };
    if placeholder::is_in(&spec) {
        return Err("its repository or revision differs by cluster, and a Source is the same for all".into());
    }
    spec["insecure"] = url.starts_with("http://").into();
    if spec["git"].is_object() && !url.starts_with("http") {
        let secret = format!("{}-ssh", as_name(&name));
        findings.step(&url, format!("create the Secret {secret} on the hub, with known_hosts and identity"));
        spec["secretRef"] = json!({"name": secret});
    }
    Ok((name, spec, version))
}

enum Kind {
    Chart,
    Kustomization,
    Folder,
}

/// Tells how Argo CD renders a source, and takes its folder or the name of its chart. `known` is what Argo CD has
/// recorded, and `checkout` is the source's repository if that is at hand.
fn kind_of(
    fields: &mut Fields,
    path: &str,
    known: Option<&str>,
    checkout: Option<&Checkout>,
    findings: &mut Findings,
) -> Result<(Kind, String), String> {
    let chart = fields.text(&format!("{path}.chart"));
    if !chart.is_empty() {
        return Ok((Kind::Chart, chart));
    }
    let folder = resolve("", fields.text(&format!("{path}.path")).trim_start_matches('/'))
        .ok_or("its path leaves its repository")?;
    let has = |field: &str| fields.peek(&format!("{path}.{field}")).is_object();
    if has("plugin") || known == Some("Plugin") {
        return Err("it is rendered by a plugin; see the stage grpc".into());
    }
    // A folder that differs by cluster is judged by the first folder that it can stand for.
    let sample = checkout.and_then(|checkout| Some((checkout, sample_of(checkout, &folder)?)));
    let is_jsonnet = sample.is_some_and(|(checkout, folder)| {
        checkout.files.paths_under(folder).any(|file| parent(file) == folder && file.ends_with(".jsonnet"))
    });
    let has_overrides = sample.is_some_and(|(checkout, folder)| {
        let own = [".argocd-source.yaml".into(), format!(".argocd-source-{}.yaml", fields.id.name)];
        own.iter().any(|name| checkout.files.is_file(&(spokesync_render::prefix(folder) + name)))
    });
    let kind = match (known, sample) {
        _ if has("helm") => Kind::Chart,
        _ if has("kustomize") => Kind::Kustomization,
        (Some("Helm"), _) => Kind::Chart,
        (Some("Kustomize"), _) => Kind::Kustomization,
        (_, Some((checkout, folder))) if !has("directory") && checkout.has_chart(folder) => Kind::Chart,
        (_, Some((checkout, folder))) if !has("directory") && checkout.has_kustomization(folder) => {
            Kind::Kustomization
        }
        _ if is_jsonnet => return Err("it has Jsonnet, which the hub does not render".into()),
        (Some(_), _) | (_, Some(_)) => Kind::Folder,
        _ if has("directory") => Kind::Folder,
        _ => {
            fields.spoil(
                "its folder is not at hand, and was taken for a kustomization; check that, and --url",
                findings,
            );
            Kind::Kustomization
        }
    };
    if has_overrides {
        fields.spoil(
            "its folder has an .argocd-source file; write those overrides into the Delivery",
            findings,
        );
    }
    Ok((kind, folder))
}

/// A folder of the checkout that this path, which may have placeholders, can stand for.
fn sample_of<'a>(checkout: &'a Checkout, path: &str) -> Option<&'a str> {
    let wanted = Vec::from_iter(path.split('/').filter(|name| !name.is_empty()));
    checkout.files.paths_under("").find_map(|file| {
        let names =
            Vec::from_iter(parent(file).split('/').filter(|name| !name.is_empty()).take(wanted.len()));
        let fits = |(name, wanted): (&&str, &&str)| name == wanted || placeholder::is_in(&json!(wanted));
        (names.len() == wanted.len() && names.iter().zip(&wanted).all(fits))
            .then(|| &file[..names.join("/").len()])
    })
}

fn kustomization(
    fields: &mut Fields,
    path: &str,
    folder: &str,
    destination: &str,
    findings: &mut Findings,
) -> Value {
    let namespace = fields.text(&format!("{path}.kustomize.namespace"));
    if !namespace.is_empty() && namespace != destination {
        fields.spoil("spec.source.kustomize.namespace: it cannot differ from the destination's", findings);
    }
    let field = |name: &str| format!("{path}.kustomize.{name}");
    let kustomize = json!({
        "path": folder,
        "keepNamespaces": namespace.is_empty(),
        "components": fields.texts(&field("components")),
        "images": Vec::from_iter(fields.texts(&field("images")).iter().map(|image| image_change(image))),
        "namePrefix": fields.text(&field("namePrefix")),
        "nameSuffix": fields.text(&field("nameSuffix")),
    });
    json!({"stages": [{"kustomize": kustomize, "patches": fields.patches(&format!("{path}.kustomize.patches"))}]})
}

/// Reads `[NAME=]NEW_NAME[:TAG][@DIGEST]`, as `kustomize edit set image` does.
fn image_change(text: &str) -> Value {
    let (old, new) = text.split_once('=').unwrap_or(("", text));
    let (new, digest) = new.split_once('@').unwrap_or((new, ""));
    let (new, tag) = new.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((new, ""));
    let (name, new_name) = if old.is_empty() { (new, "") } else { (old, new) };
    json!({"name": name, "newName": new_name, "newTag": tag, "digest": digest})
}

/// Takes what says how the Application is kept in step, and returns the spec of a Delivery with these components.
fn sync_policy(fields: &mut Fields, mut components: Vec<Value>, findings: &mut Findings) -> Value {
    let is_automated = fields.peek("syncPolicy.automated").is_object()
        && fields.take("syncPolicy.automated.enabled") != false;
    if !is_automated {
        fields.spoil("it is synced by hand, and a Delivery follows its Source by itself", findings);
    }
    let prunes = fields.flag("syncPolicy.automated.prune");
    let heals = fields.flag("syncPolicy.automated.selfHeal");
    let mut forces = false;
    for option in items(&fields.take("syncPolicy.syncOptions")).iter().map(text) {
        let message = |advice: &str| format!("spec.syncPolicy.syncOptions {option}: {advice}");
        match option.split('=').next().unwrap_or_default() {
            "Force" => forces = option == "Force=true",
            "CreateNamespace"
            | "ServerSideApply"
            | "ApplyOutOfSyncOnly"
            | "PruneLast"
            | "RespectIgnoreDifferences"
            | "SkipDryRunOnMissingResource"
            | "FailOnSharedResource" => {
                findings.needless(&fields.title, message("the agent always works that way"));
            }
            "Replace" | "Validate" | "PrunePropagationPolicy" => {
                findings.gap(&fields.title, message("it has no counterpart"))
            }
            _ => fields.spoil(&message("it has no counterpart"), findings),
        }
    }
    fields.needless(&["syncPolicy.retry"], "the agent retries by itself", findings);
    for component in &mut components {
        component["prune"] = prunes.into();
        component["adoption"] = json!(prunes.then_some("Own"));
        component["force"] = forces.into();
    }

    let mut ignored = Vec::new();
    for rule in fields.each("ignoreDifferences") {
        let [group, kind, name, namespace] = ["group", "kind", "name", "namespace"].map(|field| {
            let word = fields.text(&format!("{rule}.{field}"));
            if word == "*" { ".*".into() } else { regex::escape(&word) }
        });
        let managers = format!("{rule}.managedFieldsManagers");
        fields.needless(&[&managers], "a field that the manifest lacks is never drift", findings);
        let paths = fields.take(&format!("{rule}.jsonPointers"));
        if !items(&paths).is_empty() {
            ignored.push(json!({"target": {"group": group, "kind": kind, "name": name, "namespace": namespace}, "paths": paths}));
        }
    }
    json!({"components": components, "drift": {"mode": (!heals).then_some("Report"), "ignore": ignored}})
}
