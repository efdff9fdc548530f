//! What a compiled Delivery is made from, as its history names it and records it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::ByteString;
use serde_json::json;
use spokesync_api::{ComponentSpec, SourceRevision, Stage, UpgradePolicy, ValuesKind};
use spokesync_proto::Digest;
use spokesync_render::{
    Data,
    fetch::{Chart, ChartName, Snapshot},
    render::footprint,
    variant::widened,
};

use crate::{
    history::Inputs,
    model::{RecordedChart, RecordedConfig, RecordedSource},
};

const MAX_LISTED: usize = 20;

/// The inputs of one component.
#[derive(Clone, Default)]
pub struct Provenance {
    /// A digest of the inputs' content. It is the same in every hub process and after a restore, and a commit to other
    /// files leaves it alone.
    pub digest: Digest,
    /// A ConfigMap or Secret that the component needs does not exist, so the inputs are not whole.
    pub lacks_values: bool,
    listed: BTreeSet<SourceRevision>,
    package: Option<String>,
    sources: BTreeMap<String, RecordedSource>,
    configs: BTreeMap<(ValuesKind, String), Data>,
}

impl Provenance {
    pub fn new(spec: &ComponentSpec) -> Self {
        // These two say how the content gets to a cluster, and not what it is.
        let spec = ComponentSpec { suspend: false, upgrade_policy: UpgradePolicy::default(), ..spec.clone() };
        Self { digest: Digest::of(json!(spec).to_string()), ..Self::default() }
    }

    fn add(&mut self, digest: Digest) {
        self.digest = Digest::of_parts([self.digest.as_bytes(), digest.as_bytes()]);
    }

    pub fn add_files(&mut self, stage: &Stage, name: &str, url: String, snapshot: &Snapshot) {
        self.add(footprint(&widened(stage), name, snapshot));
        let Snapshot { revision, subject, author, .. } = snapshot.clone();
        let digest = snapshot.artifact.iter().map(|files| format!("sha256:{}", files.digest)).collect();
        self.sources
            .insert(name.into(), RecordedSource { revision: revision.clone(), digest, ..Default::default() });
        self.listed.insert(SourceRevision { name: name.into(), url, revision, subject, author });
    }

    /// Adds a chart repository, with the chart that the stage takes from it unless a template stands for that.
    pub fn add_repository(&mut self, source: &str, chart: Option<(&ChartName, &Chart)>) {
        let recorded = self.sources.entry(source.into()).or_default();
        if let Some((ChartName { name, range }, chart)) = chart {
            let version = chart.version.clone();
            recorded.charts.insert(RecordedChart { name: name.clone(), range: range.clone(), version });
            self.add(chart.files.digest);
        }
    }

    pub fn add_package(&mut self, label: String, digest: Digest) {
        self.package = Some(label);
        self.add(digest);
    }

    pub fn add_values(&mut self, kind: ValuesKind, name: &str, data: &Data) {
        let entries = data.iter().flat_map(|(key, value)| [key.as_bytes(), value]);
        self.add(Digest::of_parts(entries.chain([name.as_bytes()])));
        self.keep(kind, name, data);
    }

    /// Records an object whose content is in the digest already, as the files of a Source.
    pub fn keep(&mut self, kind: ValuesKind, name: &str, data: &Data) {
        self.configs.insert((kind, name.into()), data.clone());
    }

    /// Adds what another component, or a variant, is made from.
    pub fn absorb(&mut self, other: &Self) {
        self.listed.extend(other.listed.iter().cloned());
        self.configs.extend(other.configs.clone());
        for (name, source) in &other.sources {
            let known = self.sources.entry(name.clone()).or_insert_with(|| source.clone());
            known.charts.extend(source.charts.iter().cloned());
        }
    }

    /// Describes the inputs of a whole Delivery. `self` has absorbed all of `components`.
    pub fn describe<'a>(&self, digest: Digest, components: impl Iterator<Item = &'a Self>) -> Inputs {
        let charts = self.sources.values().flat_map(|source| &source.charts);
        let charts = BTreeSet::from_iter(charts.map(|chart| format!("{} {}", chart.name, chart.version)));
        let packages = BTreeSet::from_iter(components.filter_map(|component| component.package.clone()));
        Inputs {
            digest,
            choices: Default::default(),
            sources: self.listed.iter().take(MAX_LISTED).cloned().collect(),
            charts: charts.into_iter().take(MAX_LISTED).collect(),
            packages: packages.into_iter().take(MAX_LISTED).collect(),
        }
    }

    pub fn into_recorded(self) -> (BTreeMap<String, RecordedSource>, Vec<RecordedConfig>) {
        let config = |((kind, name), data): ((ValuesKind, String), Data)| RecordedConfig {
            kind,
            name,
            data: data.iter().map(|(key, value)| (key.clone(), ByteString(value.clone()))).collect(),
        };
        (self.sources, self.configs.into_iter().map(config).collect())
    }
}
