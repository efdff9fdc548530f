//! What a stage reads from its Source.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_api::{Stage, is_template};
use spokesync_render::fetch::ChartName;

use crate::model::{Key, key};

pub fn source_of(stage: &Stage) -> Option<&str> {
    stage.source_ref.as_ref().map(|source| source.name.as_str())
}

/// The Sources that a stage reads values files from, other than the stage's own Source.
pub fn values_sources_of(stage: &Stage) -> BTreeSet<&str> {
    let files = stage.helm.iter().flat_map(|helm| &helm.values_files);
    let names = files.filter_map(|file| Some(file.source_ref.as_ref()?.name.as_str()));
    names.filter(|name| source_of(stage) != Some(name)).collect()
}

/// The chart that a stage names. It is `None` while a template stands for the chart's name or version.
pub fn chart_of(stage: &Stage) -> Option<ChartName> {
    let helm = stage.helm.as_ref().filter(|helm| !is_template(&helm.chart) && !is_template(&helm.version))?;
    Some(ChartName { name: helm.chart.clone(), range: helm.version.clone() })
}

pub fn path_of(stage: &Stage) -> String {
    let files = stage.manifests.as_ref().or(stage.jinja.as_ref()).map(|files| &files.path);
    files
        .or(stage.kustomize.as_ref().map(|kustomize| &kustomize.path))
        .or(stage.helm.as_ref().map(|helm| &helm.chart))
        .cloned()
        .unwrap_or_default()
}

/// The Sources that these stages name, each with the charts that they ask of it.
pub fn sources_of<'a>(
    stages: impl IntoIterator<Item = &'a Stage>,
    namespace: &str,
) -> BTreeMap<Key, BTreeSet<ChartName>> {
    let mut sources = BTreeMap::<_, BTreeSet<_>>::new();
    for stage in stages {
        if let Some(name) = source_of(stage) {
            sources.entry(key(namespace, name)).or_default().extend(chart_of(stage));
        }
        for name in values_sources_of(stage) {
            sources.entry(key(namespace, name)).or_default();
        }
    }
    sources
}
