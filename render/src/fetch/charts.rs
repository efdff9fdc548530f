//! Chart repositories: an index over HTTP, or a prefix in a registry.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    sync::Arc,
};

use anyhow::{Context, ensure};
use reqwest::{Method, StatusCode, Url, header};
use serde_json::Value;
use spokesync_api::Signature;
use tokio::task::block_in_place;

use super::{
    Access, Fetch, FetchError, Snapshot, cosign,
    http::{self, Http, header_of},
    oci,
};
use crate::{Artifact, Data, Limits, Range, tree::Tree, yaml};

const INDEX: &str = "index.yaml";
pub const CHART_LAYER: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChartName {
    pub name: String,
    pub range: String,
}

#[derive(Clone, Debug)]
pub struct Chart {
    pub version: String,
    pub files: Arc<Artifact>,
    pub(super) signature: Option<Signature>,
    /// Why the last fetch could not tell whether this is still the chart that is asked for.
    pub refresh_error: Option<FetchError>,
    /// Identifies the chart's content in the repository, so that an unchanged chart is not downloaded again.
    id: String,
}

struct Entry {
    version: String,
    url: Option<String>,
    digest: String,
}

/// Reads an index's entries for these charts, by the name of their chart. A malformed entry is left out, as in Helm.
fn entries(index: &[u8], charts: &BTreeSet<&str>) -> anyhow::Result<BTreeMap<String, Vec<Entry>>> {
    const DEPTH_OF_A_CHART: usize = 2;
    const DEPTH_OF_AN_ENTRY: usize = 4;
    let is_wanted = |depth, key: &str| match depth {
        DEPTH_OF_A_CHART => charts.contains(key),
        DEPTH_OF_AN_ENTRY => ["version", "urls", "digest"].contains(&key),
        _ => true,
    };
    let index = yaml::texts(INDEX, index, &is_wanted)?;
    let charts =
        index["entries"].as_object().context("index.yaml has no entries, so this is no chart repository")?;
    let entry = |entry: &Value| {
        Some(Entry {
            version: entry["version"].as_str()?.into(),
            url: entry["urls"][0].as_str().map(Into::into),
            digest: entry["digest"].as_str().unwrap_or_default().into(),
        })
    };
    let versions = |list: &Value| list.as_array().into_iter().flatten().filter_map(entry).collect();
    Ok(charts.iter().map(|(name, list)| (name.clone(), versions(list))).collect())
}

pub struct Repository<'a> {
    url: Url,
    access: &'a Access,
    limits: Limits,
    /// The names of the charts that may be asked for. An index can list thousands of others.
    charts: BTreeSet<&'a str>,
    /// The index, unless the repository is a registry.
    index: Option<(Http, Snapshot)>,
    entries: Option<BTreeMap<String, Vec<Entry>>>,
    /// The keys of which one must have signed each chart.
    trusted_keys: Option<&'a Data>,
}

pub async fn fetch(fetch: &Fetch, url: &str) -> anyhow::Result<Snapshot> {
    let previous = fetch.previous.as_ref();
    let access = (&fetch.access, fetch.trusted_keys.as_ref());
    let mut repository = Repository::open(url, &fetch.charts, access, fetch.limits, previous).await?;
    let mut snapshot = repository.index.as_ref().map(|(_, snapshot)| snapshot.clone()).unwrap_or_default();
    let is_unchanged =
        repository.index.is_some() && previous.is_some_and(|previous| previous.revision == snapshot.revision);
    snapshot.charts.clear();
    for name in &fetch.charts {
        let earlier = previous.and_then(|previous| previous.charts.get(name)?.as_ref().ok());
        let chart = match earlier {
            Some(earlier) if is_unchanged && earlier.refresh_error.is_none() => Ok(earlier.clone()),
            _ => repository.chart(name, earlier).await.map_err(FetchError::from),
        };
        let chart = match (chart, earlier) {
            // The last good chart stays in use, and the repository's other charts go on.
            (Err(error), Some(earlier)) => Ok(Chart { refresh_error: Some(error), ..earlier.clone() }),
            (chart, _) => chart,
        };
        snapshot.charts.insert(name.clone(), chart);
    }
    // A registry has no index, so its failure shows only in that of all its charts.
    let charts = Vec::from_iter(snapshot.charts.values().flatten());
    if charts.iter().all(|chart| chart.refresh_error.is_some())
        && let Some(error) = charts.first().and_then(|chart| chart.refresh_error.clone())
    {
        return Err(error.into());
    }
    Ok(snapshot)
}

impl<'a> Repository<'a> {
    pub async fn open(
        url: &str,
        charts: impl IntoIterator<Item = &'a ChartName>,
        (access, trusted_keys): (&'a Access, Option<&'a Data>),
        limits: Limits,
        previous: Option<&Snapshot>,
    ) -> anyhow::Result<Self> {
        let url = access.url(&format!("{}/", url.trim_end_matches('/')))?;
        let charts = charts.into_iter().map(|chart| chart.name.as_str()).collect();
        if url.scheme() == "oci" {
            return Ok(Self { url, charts, access, limits, index: None, entries: None, trusted_keys });
        }
        ensure!(trusted_keys.is_none(), "verify needs an oci:// URL");
        let mut http = Http::new(&url, access)?;
        http.authorization = access.authorization()?;
        let condition =
            previous.and_then(|previous| previous.etag.as_deref()).map(|etag| (header::IF_NONE_MATCH, etag));
        let response = http.send(Method::GET, &url.join(INDEX)?, condition.as_slice()).await?;
        let mut repository =
            Self { url, charts, access, limits, index: None, entries: None, trusted_keys: None };
        if response.status() == StatusCode::NOT_MODIFIED
            && let Some(previous) = previous
        {
            return Ok(Self { index: Some((http, previous.clone())), ..repository });
        }
        let etag = header_of(&response, "etag").map(String::from);
        let (file, digest) = http::download(response, &limits).await?;
        let mut tree = Tree::new(limits)?;
        tree.add(INDEX, file, false)?;
        let snapshot = Snapshot { etag, ..Snapshot::new(format!("sha256:{digest}"), tree.finish(None)?) };
        let is_new = previous.is_none_or(|previous| previous.revision != snapshot.revision);
        repository.index = Some((http, snapshot));
        if is_new {
            repository.read_index()?;
        }
        Ok(repository)
    }

    /// Parses the index, unless that has been done. A large index takes seconds, so it is parsed only when it is
    /// needed.
    fn read_index(&mut self) -> anyhow::Result<()> {
        if self.entries.is_none()
            && let Some(artifact) = self.index.as_ref().and_then(|(_, snapshot)| snapshot.artifact.as_ref())
        {
            self.entries = Some(block_in_place(|| entries(&artifact.read(INDEX)?, &self.charts))?);
        }
        Ok(())
    }

    pub async fn chart(
        &mut self,
        ChartName { name, range }: &ChartName,
        earlier: Option<&Chart>,
    ) -> anyhow::Result<Chart> {
        let known = |id: &str| {
            Some(Chart { refresh_error: None, ..earlier.filter(|earlier| earlier.id == id)?.clone() })
        };
        self.read_index()?;
        let Some(((http, _), entries)) = self.index.as_ref().zip(self.entries.as_ref()) else {
            ensure!(!name.split('/').any(|part| part.starts_with('.')), "{name:?} is not a chart's name");
            let mut registry = oci::Repository::new(&format!("{}{name}", self.url), self.access)?;
            let (tag, id) = registry.find(range, &self.limits).await?;
            if let Some(chart) = known(&id) {
                return Ok(chart);
            }
            let version = tag.replace('_', "+");
            let signature = match self.trusted_keys {
                Some(keys) => {
                    Some(cosign::verify(&mut registry, &id, format!("chart {name} {version}"), keys).await?)
                }
                None => None,
            };
            let (archive, _) = registry.layer(&id, CHART_LAYER, &self.limits).await?;
            return Ok(Chart { signature, ..self.unpack(version, archive, id)? });
        };
        let versions = entries.get(name).with_context(|| format!("the repository has no chart {name}"))?;
        let entry = range.parse::<Range>()?.highest(versions, |entry| entry.version.clone());
        let entry = entry.with_context(|| format!("chart {name} has no version in the range {range:?}"))?;
        let id = format!("{} {}", entry.version, entry.digest);
        if let Some(chart) = known(&id) {
            return Ok(chart);
        }
        let url = self
            .url
            .join(entry.url.as_ref().with_context(|| format!("the index has no URL for chart {name}"))?)?;
        if url.scheme() == "oci" {
            let (path, tag) = url.as_str().rsplit_once(':').context("the index names no tag")?;
            let mut registry = oci::Repository::new(path, &self.access.anonymous())?;
            let manifest = registry.digest_of(tag).await?;
            let (archive, _) = registry.layer(&manifest, CHART_LAYER, &self.limits).await?;
            return self.unpack(entry.version.clone(), archive, id);
        }
        let (file, digest) = http::download(http.send(Method::GET, &url, &[]).await?, &self.limits).await?;
        let is_genuine =
            entry.digest.is_empty() || entry.digest.trim_start_matches("sha256:") == digest.to_string();
        ensure!(is_genuine, "chart {name} {} does not have the digest that the index gives", entry.version);
        self.unpack(entry.version.clone(), file, id)
    }

    fn unpack(&self, version: String, archive: File, id: String) -> anyhow::Result<Chart> {
        let mut tree = Tree::new(self.limits)?;
        let files = block_in_place(|| tree.unpack("", archive, true).and_then(|()| tree.finish(None)))?;
        Ok(Chart { version, files: files.into(), signature: None, refresh_error: None, id })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_entry_costs_only_itself() {
        let index = "entries:\n  gone:\n  odd: 7\n  bad: [null, 7, {version: {}}, {version: 1.0.0, urls: x}]\n  \
                     good: [null, {version: 1.10, urls: [a.tgz], digest: 12e34, keywords: [.inf]}]";
        let entries = entries(index.as_bytes(), &["gone", "odd", "bad", "good"].into()).unwrap();
        let [Entry { version, url, digest }] = &entries["good"][..] else { panic!("not one entry") };
        assert_eq!((&**version, url.as_deref(), &**digest), ("1.10", Some("a.tgz"), "12e34"));
    }
}
