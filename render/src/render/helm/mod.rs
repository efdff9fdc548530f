//! Charts, as `helm install` and `helm upgrade` would render them for one cluster.
//!
//! The cluster holds each release's record (`record.rs`), so the hub renders only when an input has changed. helm is
//! shown the cluster through a server on loopback (`server.rs`), which also gives a rewritten copy of the chart
//! (`rewrite.rs`) the values that it has generated before (`generated.rs`).

mod assembly;
mod certificate;
mod chart;
mod discovery;
mod fields;
mod generated;
mod output;
mod pinning;
mod pins;
mod program;
mod record;
mod recovery;
mod release;
mod rewrite;
mod server;
mod session;
mod settle;
mod takeover;
mod unit;
mod view;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, anyhow, ensure};
pub use chart::Chart;
pub use record::Record;
pub use release::Pure;
use serde_json::{Map, Value, json};
use spokesync_api::{Helm, Reason, Stage, ValuesFile};
use spokesync_proto::Digest;
use spokesync_runtime::to_yaml;
use tokio::task::block_in_place;

use self::{assembly::Assembly, chart::Habits};
use super::{Failure, Recipe, Work, ciphertext, values};
use crate::{
    Artifact,
    artifact::Missing,
    fetch::{ChartName, Snapshot},
    sops::Ciphertext,
};

/// A chart with its values. All that its render still needs comes from the cluster.
pub struct Prepared {
    chart: Arc<Chart>,
    helm: Helm,
    runs_tests: bool,
    program: Option<PathBuf>,
    values: String,
    namespace: String,
    name: String,
    /// Tells apart releases that have the same name. See `Release::chart`.
    chart_id: String,
    /// What the chart and its values, taken together, may do as templates.
    habits: Habits,
    /// A digest of the chart, its values and its options. A change of this digest is an upgrade.
    pub inputs: Digest,
}

pub fn release_name<'a>(component: &'a str, helm: &'a Helm) -> &'a str {
    if helm.release_name.is_empty() { component } else { &helm.release_name }
}

/// Returns the artifact that has the chart, and the chart's folder in it.
pub fn locate<'a>(source: &'a Snapshot, helm: &Helm) -> anyhow::Result<(&'a Artifact, String)> {
    match source.charts.get(&ChartName { name: helm.chart.clone(), range: helm.version.clone() }) {
        Some(chart) => {
            Ok((&chart.as_ref().map_err(|error| anyhow!("{}", error.message))?.files, String::new()))
        }
        None => {
            let files = source.artifact.as_ref().context(
                "its Source is a chart repository, which has no files; use a helm stage with a chart",
            )?;
            Ok((files, files.find("", &helm.chart)?))
        }
    }
}

/// Computes `ContentTerms::install_inputs`, or `None` if the component has no chart. Agents have stored these digests,
/// so the formula must not change.
fn install_inputs(recipe: &Recipe, values: &Map<String, Value>) -> Option<Digest> {
    let charts = recipe.component.stages.iter().filter_map(|stage| {
        let helm = stage.helm.as_ref()?;
        let (files, folder) = locate(recipe.source(stage).ok()?, helm).ok()?;
        Some(json!([helm, files.digest_of(&folder).ok()?.to_string()]))
    });
    let charts = Vec::from_iter(charts);
    (!charts.is_empty()).then(|| Digest::of(json!([charts, values]).to_string()))
}

fn too_old(what: &str) -> Failure {
    let message = format!(
        "{what}, for which the cluster's agent is too old; it keeps what it has until you upgrade the agent"
    );
    Failure { reason: Reason::Incompatible, message, is_transient: false }
}

fn note_texts(value: &Value, habits: &mut Habits) {
    match value {
        Value::String(text) => habits.note(text),
        Value::Array(items) => items.iter().for_each(|item| note_texts(item, habits)),
        Value::Object(members) => {
            for (name, member) in members {
                habits.note(name);
                note_texts(member, habits);
            }
        }
        _ => {}
    }
}

impl Work<'_> {
    /// Reads one of a stage's values files. `chart` is the artifact with the chart, and the chart's folder in it.
    async fn values_file(
        &mut self,
        stage: &Stage,
        file: &ValuesFile,
        chart: (&Artifact, &str),
    ) -> anyhow::Result<Map<String, Value>> {
        let (artifact, base) = match &file.source_ref {
            None => chart,
            Some(source) => {
                let files = self
                    .request
                    .recipe
                    .sources
                    .get(&source.name)
                    .and_then(|source| source.artifact.as_deref());
                (files.with_context(|| format!("Source {} has no files", source.name))?, "")
            }
        };
        let path = match artifact.find(base, &file.path) {
            Err(error) if file.optional && error.is::<Missing>() => return Ok(Map::new()),
            found => found?,
        };
        let source = file.source_ref.as_ref().or(stage.source_ref.as_ref());
        let bytes = self.decrypt(source, artifact, &[&path]).await?.read(artifact, &path)?;
        ensure!(Ciphertext::of(&path, &bytes).is_none(), "{path}: {}", ciphertext::ADVICE);
        values::parse(&file.path, &bytes)
    }

    pub(super) async fn prepare_chart(&mut self, stage: &Stage, helm: &Helm) -> anyhow::Result<Prepared> {
        let renderer = self.renderer;
        let recipe = &self.request.recipe;
        let source = recipe.source(stage)?;
        let (files, folder) = locate(source, helm)?;
        let assemble = async {
            let assembly = Assembly { repositories: &recipe.repositories, limits: renderer.limits };
            let files = assembly.run(files, &folder, source.has_packaged_charts()).await?;
            // The chart counts for less in the cache, because it is on disk, where there is more room.
            let weight = files.size as usize / 16;
            Ok((block_in_place(|| Chart::new(files, renderer.limits))?, weight))
        };
        // The namespace is in the key, so that no namespace gets dependencies that another's login has fetched.
        let trust = recipe.repositories.trust().unwrap_or_default();
        let key = [
            files.digest.as_bytes(),
            folder.as_bytes(),
            recipe.repositories.namespace.as_bytes(),
            trust.as_bytes(),
        ];
        let chart = renderer.charts.get(Digest::of_parts(key), assemble).await?;

        let mut values = Map::new();
        for file in &helm.values_files {
            let layer = self.values_file(stage, file, (files, &folder)).await.context("valuesFiles")?;
            values::merge(&mut values, layer);
        }
        let stage_values = match helm.values_template.as_str() {
            "" => self.values.merged.clone(),
            template => block_in_place(|| values::from_template(recipe, template, &self.context()))?,
        };
        values::merge(&mut values, stage_values);
        let mut values = Value::from(values);
        let mut habits = chart.habits;
        values.sort_all_objects();
        note_texts(&values, &mut habits);
        let values = to_yaml(&values);
        let namespace = recipe.namespace().to_owned();
        let name = release_name(&recipe.component.name, helm).to_owned();
        let runs_tests = self.request.runs_tests;
        let mut options =
            json!([namespace, name, helm.crds, helm.skip_hooks, recipe.component.namespace_mode]).to_string();
        if runs_tests {
            options += " with tests";
        }
        let inputs = Digest::of_parts([chart.files.digest.as_bytes(), values.as_bytes(), options.as_bytes()]);

        // One component may have the same chart twice under one name.
        let namesakes =
            self.releases.iter().filter(|other| **other == (name.clone(), chart.name.clone())).count();
        let chart_id =
            if namesakes == 0 { chart.name.clone() } else { format!("{}/{namesakes}", chart.name) };
        self.releases.push((name.clone(), chart.name.clone()));
        Ok(Prepared {
            chart,
            helm: helm.clone(),
            runs_tests,
            program: renderer.helm.clone(),
            values,
            namespace,
            name,
            chart_id,
            habits,
            inputs,
        })
    }
}
