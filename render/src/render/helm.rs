//! `helm template`. A chart is rendered twice: what differs is random. Only the first time includes
//! `crds/`, which tells those from the rest.

use std::{
    collections::BTreeSet,
    fs,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, anyhow};
use regex::bytes::Regex;
use serde_json::{Map, Value, json};
use spokesync_api::{CrdPolicy, Helm, Stage, names::annotation};
use spokesync_proto::Digest;
use spokesync_runtime::to_yaml;
use tokio::task::block_in_place;

use super::{MAX_OUTPUT_BYTES, Recipe, Work, chart::Assembly, clauses::Staged, values, within_deadline};
use crate::{
    Artifact,
    fetch::{ChartName, Snapshot},
    process::Program,
    tree::scratch,
    yaml::{self, Object},
};

const EVENTS: [&str; 6] =
    ["pre-install", "post-install", "pre-upgrade", "post-upgrade", "pre-delete", "post-delete"];

pub struct Output {
    with_crds: Vec<u8>,
    without_crds: Vec<u8>,
    /// A template calls `lookup`.
    looks_up: bool,
    /// Some cluster has had it, so another may not if it has random values.
    is_taken: AtomicBool,
}

pub fn release_name<'a>(component: &'a str, helm: &'a Helm) -> &'a str {
    if helm.release_name.is_empty() { component } else { &helm.release_name }
}

/// The chart's files, and its folder in them.
pub fn locate<'a>(source: &'a Snapshot, helm: &Helm) -> anyhow::Result<(&'a Artifact, String)> {
    match source.charts.get(&ChartName { name: helm.chart.clone(), range: helm.version.clone() }) {
        Some(chart) => Ok((&chart.as_ref().map_err(|error| anyhow!("{error}"))?.files, String::new())),
        None => {
            let files = source.artifact.as_ref().context("its Source has charts, and no files")?;
            Ok((files, files.find("", &helm.chart)?))
        }
    }
}

/// Stands for what a user changes to cause an upgrade. `None` without a chart.
pub fn inputs(recipe: &Recipe, values: &Map<String, Value>) -> Option<Digest> {
    let charts = recipe.component.stages.iter().filter_map(|stage| {
        let helm = stage.helm.as_ref()?;
        let (files, folder) = locate(recipe.source(stage).ok()?, helm).ok()?;
        Some(json!([helm, files.digest_of(&folder).ok()?.to_string()]))
    });
    let charts = Vec::from_iter(charts);
    (!charts.is_empty()).then(|| Digest::of(json!([charts, values]).to_string()))
}

impl Work<'_> {
    pub(super) async fn helm(&mut self, stage: &Stage, helm: &Helm) -> anyhow::Result<Staged> {
        let (renderer, recipe) = (self.renderer, &self.request.recipe);
        let (files, folder) = locate(recipe.source(stage)?, helm)?;
        let assemble = async {
            // It is on disk, where there is more room.
            let chart = Assembly { repositories: &recipe.repositories, limits: renderer.limits }
                .run(files, &folder)
                .await?;
            let weight = chart.size as usize / 16;
            Ok((chart, weight))
        };
        // What one namespace's login has fetched is not another's to have.
        let chart = renderer
            .charts
            .get(
                Digest::of_parts([
                    files.digest.as_bytes(),
                    folder.as_bytes(),
                    recipe.repositories.namespace.as_bytes(),
                ]),
                assemble,
            )
            .await?;

        let mut values = Map::new();
        for path in &helm.values_files {
            let bytes =
                files.find(&folder, path).and_then(|path| files.read(&path)).context("valuesFiles")?;
            values::merge(&mut values, values::parse(path, &bytes)?);
        }
        let own = match helm.values_template.as_str() {
            "" => self.values.merged.clone(),
            template => block_in_place(|| values::from_template(recipe, template, &self.context()))?,
        };
        values::merge(&mut values, own);
        let (values, arguments) = (to_yaml(&values.into()), self.arguments(helm));

        let key = Digest::of_parts(
            [chart.digest.as_bytes(), values.as_bytes()]
                .into_iter()
                .chain(arguments.iter().map(String::as_bytes)),
        );
        let output = renderer.outputs.get(key, template(&chart, &values, &arguments)).await?;
        let mut staged = block_in_place(|| read(&output, helm))?;
        if staged.again.is_some() && output.is_taken.swap(true, Ordering::Relaxed) {
            let (output, _) = template(&chart, &values, &arguments).await?;
            staged = block_in_place(|| read(&output, helm))?;
        }
        self.warnings.extend(
            output
                .looks_up
                .then(|| format!("HelmLookup: chart {} calls lookup, which finds nothing here", helm.chart)),
        );
        Ok(staged)
    }

    /// Each value is joined to its flag, so none can be taken for an option.
    fn arguments(&self, helm: &Helm) -> Vec<String> {
        let request = self.request;
        let apis = request.apis.iter().flat_map(|api| {
            let version = if api.group.is_empty() {
                api.version.clone()
            } else {
                format!("{}/{}", api.group, api.version)
            };
            // An API that is down has no kinds, and Helm lists its version all the same.
            let kind = (!api.kind.is_empty()).then(|| format!("{version}/{}", api.kind));
            kind.into_iter().chain([version])
        });
        let apis = Vec::from_iter(BTreeSet::from_iter(apis));
        let mut arguments = vec![
            format!("--namespace={}", request.recipe.namespace()),
            format!("--kube-version={}", request.kubernetes_version),
        ];
        arguments.extend(apis.chunks(100).map(|apis| format!("--api-versions={}", apis.join(","))));
        arguments.extend(self.is_upgrade.then(|| "--is-upgrade".into()));
        arguments.extend(["--".into(), release_name(&request.recipe.component.name, helm).into()]);
        arguments
    }
}

async fn template(chart: &Artifact, values: &str, arguments: &[String]) -> anyhow::Result<(Output, usize)> {
    static CALL: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        ["lookup", "now"].map(|name| {
            Regex::new(&format!(r"\{{\{{((?-u:[^}}])*(?-u:[\s(|]))?{name}(?-u:[\s)|}}])"))
                .expect("it is constant")
        })
    });
    let [looks_up, reads_the_clock] = CALL.each_ref().map(|call| {
        let mut templates = chart.files.keys().filter(|path| path.contains("templates/"));
        block_in_place(|| templates.any(|path| chart.read(path).is_ok_and(|text| call.is_match(&text))))
    });
    let folder = scratch()?;
    fs::write(folder.path().join("values.yaml"), format!("---\n{values}"))?;
    let run = |crds: &'static str| {
        let program = Program::new("helm", folder.path()).map(|mut program| {
            program
                .command
                .args(["template", "--values=values.yaml", crds])
                .args(arguments)
                .arg(chart.root());
            program
        });
        async { within_deadline("helm", program?.output(MAX_OUTPUT_BYTES as u64)).await }
    };
    let with_crds = run("--include-crds").await?;
    if reads_the_clock {
        // So that a time in seconds differs between the two.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let without_crds = run("--include-crds=false").await?;
    let bytes = with_crds.len() + without_crds.len();
    Ok((Output { with_crds, without_crds, looks_up, is_taken: AtomicBool::new(false) }, bytes))
}

fn read(output: &Output, helm: &Helm) -> anyhow::Result<Staged> {
    let (mut objects, mut again) = (parse(&output.with_crds, helm)?, parse(&output.without_crds, helm)?);
    // helm prints them first.
    let crds = Vec::from_iter(objects.drain(..objects.len().saturating_sub(again.len())));
    let runs = |events: &str| {
        !helm.skip_hooks
            && events.split(',').any(|event| EVENTS.contains(&event.trim().to_lowercase().as_str()))
    };
    for objects in [&mut objects, &mut again] {
        objects.retain(|one| {
            one.object["metadata"]["annotations"][annotation::HELM_HOOK].as_str().is_none_or(runs)
        });
    }
    let is_random = !objects.iter().map(|one| &one.object).eq(again.iter().map(|other| &other.object));
    // Subcharts may bring the same one.
    let mut names = BTreeSet::new();
    let crds = crds
        .into_iter()
        .filter(|crd| helm.crds != CrdPolicy::Skip && names.insert(super::clauses::identity(&crd.object)));
    let crds = Vec::from_iter(crds);
    Ok(Staged {
        again: is_random.then(|| [crds.clone(), again].concat()),
        objects: [crds, objects].concat(),
        crds: names,
        are_crds_create_only: helm.crds == CrdPolicy::CreateOnly,
        is_chart: true,
    })
}

fn parse(output: &[u8], helm: &Helm) -> anyhow::Result<Vec<Object>> {
    let text = yaml::text("the output of helm", output)?;
    let sources = Vec::from_iter(
        text.lines().zip(1..).filter_map(|(line, number)| Some((number, line.strip_prefix("# Source: ")?))),
    );
    let mut objects = Vec::new();
    for (line, document) in yaml::documents("the output of helm", output)? {
        let source = sources[..sources.partition_point(|(number, _)| *number <= line)].last();
        yaml::add(&mut objects, source.map_or(&*helm.chart, |(_, path)| path).into(), document)?;
    }
    Ok(objects)
}
