//! The repository that is imported, as the hub would see it.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use serde_json::{Value, json};
use spokesync_api::{GitSource, SourceSpec};
use spokesync_hub_core::sources::repository_id;
use spokesync_render::{
    Artifact,
    fetch::Snapshot,
    prefix,
    render::{Recipe, Renderer, Request},
    yaml,
};
use tokio::process::Command;

use super::findings::Findings;
use crate::manifests;

const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// Charts can refuse an old Kubernetes, and no cluster is known here.
const ASSUMED_VERSION: &str = "v1.34.0";

pub struct Checkout {
    snapshot: Snapshot,
    pub files: Arc<Artifact>,
    /// The path that `-f` names, from the repository's root.
    pub start: String,
    /// The objects that came from stdin, or from a file outside any repository.
    given: Vec<Value>,
    pub url: Option<String>,
    pub branch: Option<String>,
    renderer: Renderer,
}

/// What git prints in `folder`, if it succeeds.
async fn git(folder: &Path, arguments: &[&str]) -> Option<String> {
    let mut git = Command::new("git");
    let run = git.current_dir(folder).args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(Duration::from_secs(30), run).await.ok()?.ok()?;
    let text = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    (output.status.success() && !text.is_empty()).then_some(text)
}

fn id_of(url: &str) -> Option<String> {
    repository_id(&SourceSpec {
        git: Some(GitSource { url: url.into(), ..Default::default() }),
        ..Default::default()
    })
}

impl Checkout {
    pub async fn open(path: &Path, url: Option<String>) -> anyhow::Result<Self> {
        let real = if path == "-" { Ok(PathBuf::new()) } else { path.canonicalize() };
        let real = real.with_context(|| format!("cannot read {}", path.display()))?;
        let is_a_root = |folder: &&Path| folder.is_dir() && folder.join(".git").exists();
        let root = real.ancestors().find(is_a_root).or(real.is_dir().then_some(&real));
        let (snapshot, given) = match root {
            Some(root) => (Snapshot::of_folder(root)?, Vec::new()),
            None => (
                Snapshot::of_files(&Default::default(), "", Default::default())?,
                manifests::read(path, false)?,
            ),
        };
        let mut checkout = Self {
            files: snapshot.artifact.clone().context("it has no files")?,
            snapshot,
            start: String::new(),
            given: given.into_iter().map(|manifest| manifest.object).collect(),
            url,
            branch: None,
            renderer: Renderer::inspecting(),
        };
        if let Some(root) = root {
            checkout.start = real.strip_prefix(root)?.to_string_lossy().into();
            checkout.branch = git(root, &["branch", "--show-current"]).await;
            if checkout.url.is_none() {
                checkout.url =
                    git(root, &["config", "remote.origin.url"]).await.map(|url| without_login(&url));
            }
        }
        // A file that git ignores, such as an export from a cluster, is not among the repository's files.
        if root.is_some() && real.is_file() && !checkout.files.is_file(&checkout.start) {
            checkout.given =
                manifests::read(path, false)?.into_iter().map(|manifest| manifest.object).collect();
        }
        Ok(checkout)
    }

    /// Whether this URL is that of the repository, in any of its usual spellings.
    pub fn is_at(&self, url: &str) -> bool {
        self.url.as_deref().is_some_and(|own| id_of(own) == id_of(url))
    }

    pub fn has_kustomization(&self, folder: &str) -> bool {
        KUSTOMIZATIONS.iter().any(|name| self.files.is_file(&(prefix(folder) + name)))
    }

    pub fn has_chart(&self, folder: &str) -> bool {
        self.files.is_file(&(prefix(folder) + "Chart.yaml"))
    }

    pub fn mentions(&self, file: &str, word: &str) -> bool {
        self.files
            .read(file)
            .is_ok_and(|bytes| yaml::text(file, &bytes).is_ok_and(|text| text.contains(word)))
    }

    /// The objects in the manifests that `-f` names and that mention `word`, apart from those in charts.
    pub fn manifests(&self, word: &str, findings: &mut Findings) -> Vec<Value> {
        let is_in_a_chart = |file: &str| {
            file.match_indices("templates/").any(|(at, _)| self.has_chart(file[..at].trim_end_matches('/')))
        };
        let mut objects = self.given.clone();
        for file in self.files.paths_under(&self.start).chain([self.start.as_str()]) {
            if !yaml::is_manifest(file) || is_in_a_chart(file) || !self.mentions(file, word) {
                continue;
            }
            match self.files.read(file).and_then(|bytes| yaml::documents(file, &bytes)) {
                Ok(documents) => {
                    for (_, mut document) in documents {
                        match document.get_mut("items").map(Value::take) {
                            Some(Value::Array(items)) => objects.extend(items),
                            _ => objects.push(document),
                        }
                    }
                }
                Err(error) => findings.gap(file, format!("it cannot be read: {error:#}")),
            }
        }
        objects
    }

    /// The objects that a component renders to, if all its Sources are this repository.
    pub async fn render(&self, component: &Value) -> anyhow::Result<Vec<Value>> {
        let component: spokesync_api::ComponentSpec = serde_json::from_value(component.clone())?;
        let of_values =
            component.stages.iter().flat_map(|stage| &stage.helm).flat_map(|helm| &helm.values_files);
        let references = component
            .stages
            .iter()
            .map(|stage| &stage.source_ref)
            .chain(of_values.map(|file| &file.source_ref));
        let sources =
            references.flatten().map(|source| (source.name.clone(), self.snapshot.clone())).collect();
        let request = Request {
            recipe: Recipe { component, sources, allows_empty: true, ..Recipe::default() }.into(),
            cluster: json!({}),
            kubernetes_version: ASSUMED_VERSION.into(),
            ..Request::default()
        };
        let rendered = self.renderer.render(&request).await.map_err(|failure| anyhow!(failure.message))?;
        let clauses = rendered.unit().into_iter().flat_map(|unit| unit.clauses());
        clauses.map(|clause| Ok(serde_json::from_slice(clause.manifest.json())?)).collect()
    }
}

/// A remote's URL can have a token in it, which must not be printed.
fn without_login(url: &str) -> String {
    match url.split_once("://") {
        Some((scheme @ ("http" | "https"), rest)) => {
            let end_of_host = rest.find('/').unwrap_or(rest.len());
            format!("{scheme}://{}", &rest[rest[..end_of_host].rfind('@').map_or(0, |at| at + 1)..])
        }
        _ => url.into(),
    }
}
