//! A chart with all its dependencies, unpacked, so that helm needs nothing else and all of it can be checked.

use std::{collections::BTreeSet, fs::File};

use anyhow::{Context, ensure};
use futures::future::BoxFuture;
use serde::Deserialize;
use serde_json::Value;
use tokio::task::block_in_place;

use crate::{
    Artifact, Limits,
    artifact::{parent, prefix},
    fetch::{Access, Chart, ChartName, charts::Repository},
    render::{KnownRepository, Repositories, transient, within_deadline},
    tree::{Rules, Tree},
    yaml,
};

const IGNORE_FILE: &str = ".helmignore";
const MAX_DEPTH: usize = 8;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Description {
    pub name: String,
    pub dependencies: Option<Vec<Dependency>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Dependency {
    pub name: String,
    pub alias: String,
    version: String,
    repository: String,
}

pub struct Assembly<'a> {
    pub repositories: &'a Repositories,
    pub limits: Limits,
}

pub fn describe(artifact: &Artifact, folder: &str, file: &str) -> anyhow::Result<Description> {
    let path = prefix(folder) + file;
    if !artifact.is_file(&path) {
        return Ok(Description::default());
    }
    let mut file = yaml::texts(&path, &artifact.read(&path)?, &|_, _| true)?;
    let dependencies = file.get_mut("dependencies").and_then(Value::as_array_mut).into_iter().flatten();
    for fields in dependencies.filter_map(Value::as_object_mut) {
        fields.retain(|_, field| !field.is_null());
    }
    Ok(Option::deserialize(file).with_context(|| path)?.unwrap_or_default())
}

impl Assembly<'_> {
    /// Assembles the chart in `folder`. A packaged chart's `.helmignore` is not applied, because `helm package` has
    /// applied it already, to the files that it was meant for.
    pub async fn run(
        &self,
        artifact: &Artifact,
        folder: &str,
        is_packaged: bool,
    ) -> anyhow::Result<Artifact> {
        let mut tree = Tree::new(self.limits)?;
        let rules = Rules::of_file(artifact, folder, IGNORE_FILE)?;
        self.add(artifact, folder, (!is_packaged).then_some(&rules), String::new(), &mut tree, MAX_DEPTH)
            .await?;
        let chart = block_in_place(|| tree.finish(None))?;
        for path in chart.files.keys().filter(|path| path.ends_with("values.schema.json")) {
            let schema =
                serde_json::from_str(&yaml::text(path, &chart.read(path)?)?).with_context(|| path.clone())?;
            refuse_references(&schema).with_context(|| path.clone())?;
        }
        Ok(chart)
    }

    /// Copies a chart and its dependencies into the tree, under the prefix `to`, and returns the chart's name. No
    /// `.helmignore` is copied, as helm would also apply it to the files that came in archives.
    fn add<'a>(
        &'a self,
        artifact: &'a Artifact,
        folder: &'a str,
        rules: Option<&'a Rules>,
        to: String,
        tree: &'a mut Tree,
        depth: usize,
    ) -> BoxFuture<'a, anyhow::Result<String>> {
        Box::pin(async move {
            let depth =
                depth.checked_sub(1).context("charts are nested too deeply, or depend on each other")?;
            let from = prefix(folder);
            let description = describe(artifact, folder, "Chart.yaml")?;
            ensure!(
                !description.name.is_empty(),
                "there is no chart in {folder:?}: it has no Chart.yaml with a name"
            );
            let mut vendored = BTreeSet::new();
            let mut slots = (0..).map(|number| format!("{to}charts/{number}/"));
            let mut slot = || slots.next().unwrap_or_default();
            for path in artifact.files_under(folder, |path| rules.is_none_or(|rules| !rules.ignore(path)))? {
                let name = &path[from.len()..];
                match name.strip_prefix("charts/").map(|inner| inner.split_once('/').ok_or(inner)) {
                    None if name == IGNORE_FILE => {}
                    None => block_in_place(|| {
                        tree.add(&format!("{to}{name}"), File::open(artifact.on_disk(path))?, false)
                    })?,
                    Some(Ok((subchart, "Chart.yaml"))) if !subchart.starts_with(['_', '.']) => {
                        vendored.insert(self.add(artifact, parent(path), rules, slot(), tree, depth).await?);
                    }
                    Some(Err(archive)) if archive.ends_with(".tgz") && !archive.starts_with(['_', '.']) => {
                        let mut inner = Tree::new(self.limits)?;
                        let inner = block_in_place(|| {
                            inner
                                .unpack("", File::open(artifact.on_disk(path))?, true)
                                .and_then(|()| inner.finish(None))
                        });
                        let inner = inner.with_context(|| path.to_owned())?;
                        vendored.insert(self.add(&inner, "", None, slot(), tree, depth).await?);
                    }
                    Some(_) => {}
                }
            }
            let list = |file| describe(artifact, folder, file).map(|description| description.dependencies);
            let locked = list("Chart.lock")?.or(list("requirements.lock")?).unwrap_or_default();
            let wanted = description.dependencies.or(list("requirements.yaml")?).unwrap_or_default();
            let mut fetched = BTreeSet::new();
            for Dependency { name, version, repository, .. } in
                wanted.iter().filter(|wanted| !vendored.contains(&wanted.name))
            {
                let is_its_lock = |lock: &&Dependency| {
                    lock.name == *name
                        && version.parse().is_ok_and(|range: crate::Range| range.admits(&lock.version))
                };
                let range = locked.iter().find(is_its_lock).map_or(version, |lock| &lock.version).clone();
                if !fetched.insert((name, range.clone())) {
                    continue;
                }
                let added = async {
                    match repository.strip_prefix("file://") {
                        Some(path) => {
                            let folder = artifact.find(folder, path)?;
                            let rules = Rules::of_file(artifact, &folder, IGNORE_FILE)?;
                            self.add(artifact, &folder, Some(&rules), slot(), tree, depth).await
                        }
                        None => {
                            let chart =
                                self.fetch(repository, ChartName { name: name.clone(), range }).await?;
                            self.add(&chart.files, "", None, slot(), tree, depth).await
                        }
                    }
                };
                added.await.with_context(|| format!("dependency {name}"))?;
            }
            Ok(description.name)
        })
    }

    async fn fetch(&self, repository: &str, chart: ChartName) -> anyhow::Result<Chart> {
        ensure!(!repository.is_empty(), "it is not in charts/, and names no repository");
        let alias = repository.strip_prefix('@').or(repository.strip_prefix("alias:"));
        let is_meant = |known: &&KnownRepository| {
            Some(&*known.name) == alias || known.url.trim_end_matches('/') == repository.trim_end_matches('/')
        };
        // Of several Sources for one repository, one that checks signatures counts.
        let known =
            self.repositories.known.iter().filter(is_meant).min_by_key(|known| known.trusted_keys.is_none());
        let trusted_keys = known.and_then(|known| known.trusted_keys.as_ref());
        let anonymous = Access { reach: self.repositories.reach.clone(), ..Access::default() };
        let (url, access) = known.map_or((repository, &anonymous), |known| (&known.url, &known.access));
        let fetch = async {
            Repository::open(url, [&chart], (access, trusted_keys), self.limits, None)
                .await?
                .chart(&chart, None)
                .await
        };
        within_deadline("fetching it", fetch).await.map_err(|error| transient(format!("{error:#}")))
    }
}

/// Refuses a values schema that refers to anything outside itself, which helm would load from the network or from the
/// hub's disk.
fn refuse_references(schema: &Value) -> anyhow::Result<()> {
    const DRAFTS: [&str; 6] = [
        "schema",
        "draft-04/schema",
        "draft-06/schema",
        "draft-07/schema",
        "draft/2019-09/schema",
        "draft/2020-12/schema",
    ];
    for item in schema.as_array().into_iter().flatten() {
        refuse_references(item)?;
    }
    for (name, member) in schema.as_object().into_iter().flatten() {
        let is_inside = match (name.as_str(), member.as_str()) {
            ("$ref" | "$dynamicRef" | "$recursiveRef", Some(target)) => target.starts_with('#'),
            ("$schema", Some(url)) => {
                let draft = ["http://json-schema.org/", "https://json-schema.org/"]
                    .iter()
                    .find_map(|site| url.strip_prefix(site));
                draft.is_some_and(|draft| DRAFTS.contains(&draft.trim_end_matches('#')))
            }
            _ => true,
        };
        ensure!(is_inside, "{name} names {member}, which is outside the file and is refused");
        refuse_references(member)?;
    }
    Ok(())
}
