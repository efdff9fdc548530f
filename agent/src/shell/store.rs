//! The ledger in Secrets: one index, and the units' content in compressed chunks.
//!
//! A chunk is named by its content and never changed. Chunks are written before the index that
//! names them and deleted after the last that does, so a crash at any point leaves a whole ledger.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{Read, Write},
};

use anyhow::{Context, ensure};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use prost::Message;
use serde::{Deserialize, Serialize};
use spokesync_proto::{Clause, Digest, Unit, UnitId, wire};
use spokesync_runtime::{
    ApiError, Kube, Name, ResourceType, View,
    stored::{Record, Store, StoreError},
    watch::{Pages, Query},
};

use crate::state::{Course, Departure, Fallback, Ledger, RunRecord};

const INDEX_SECRET: &str = "spokesync-agent-ledger";
/// A chunk ends at a clause whose key says so, once it is this large. An edit then rewrites its own
/// chunk, and seldom moves the ends of others.
const MIN_CHUNK_BYTES: usize = 256 * 1024;
const MAX_CHUNK_BYTES: usize = 1024 * 1024;
/// Leaves room for base64 in the megabyte that a Secret holds.
const PART_BYTES: usize = 700 * 1024;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    hub_id: String,
    kinds: BTreeSet<ResourceType>,
    /// The names of each unit's chunks; null if its content could not be stored.
    units: BTreeMap<UnitId, Option<Vec<String>>>,
    suspended: bool,
    installation: String,
    ran: Vec<String>,
    #[serde(default)]
    runs: BTreeMap<UnitId, StoredRun>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    fallbacks: BTreeMap<UnitId, StoredFallback>,
}

#[derive(Serialize, Deserialize)]
struct StoredFallback {
    cycle: i64,
    /// Null if there is nothing to go back to.
    chunks: Option<Vec<String>>,
    package: String,
    partial: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredRun {
    /// A `Terms` message.
    terms: ByteString,
    /// The names of their chunks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    leftovers: Vec<String>,
    #[serde(flatten)]
    course: Course,
}

impl Record for Index {
    const TYPE: &'static str = "spokesync.io/agent-ledger";
    const VERSION: u32 = 1;
}

/// One Secret's share of a chunk, which is the gzip of length-delimited `Clause` messages.
#[derive(Serialize, Deserialize)]
struct Part {
    parts: usize,
    bytes: ByteString,
}

impl Record for Part {
    const TYPE: &'static str = "spokesync.io/agent-chunk";
    const VERSION: u32 = 1;
}

pub struct LedgerStore {
    kube: Kube,
    namespace: String,
    hub_id: String,
    index: Store,
    /// The chunks that are known to be stored whole.
    chunks: BTreeSet<String>,
}

impl LedgerStore {
    pub async fn open(kube: &Kube, namespace: &str, hub_id: &str) -> Result<(Self, Ledger), StoreError> {
        let (index, stored) = Store::open::<Index>(kube, namespace, INDEX_SECRET).await?;
        let (namespace, hub_id) = (namespace.into(), hub_id.into());
        let mut store = Self { kube: kube.clone(), namespace, hub_id, index, chunks: BTreeSet::new() };
        // What another hub sent is not this one's to repair or to prune.
        let stored = stored.filter(|stored| stored.hub_id == store.hub_id).unwrap_or_default();
        let mut units = BTreeMap::new();
        for (id, names) in stored.units {
            let content = store.read_or_lose(&id, names).await?;
            units.insert(id, content);
        }
        let mut runs = BTreeMap::new();
        for (id, StoredRun { terms, leftovers, mut course }) in stored.runs {
            let damaged = |_| StoreError::Damaged(Name::new(&store.namespace, INDEX_SECRET));
            let (terms, leftovers) = (
                Message::decode(&terms.0[..]).map_err(damaged)?,
                store.read_or_lose(&id, Some(leftovers)).await?,
            );
            course.departure =
                course.departure.map(|known| if leftovers.is_some() { known } else { Departure::Uncertain });
            runs.insert(id, RunRecord { terms, leftovers: leftovers.unwrap_or_default(), course });
        }
        let mut fallbacks = BTreeMap::new();
        for (id, StoredFallback { cycle, chunks, package, partial }) in stored.fallbacks {
            let content = if chunks.is_some() { store.read_or_lose(&id, chunks).await? } else { None };
            fallbacks.insert(id, Fallback { cycle, content, package, is_partial: partial });
        }
        let ran = stored.ran.iter().filter_map(|digest| digest.parse().ok()).collect();
        Ok((
            store,
            Ledger {
                kinds: stored.kinds,
                units,
                suspended: stored.suspended,
                installation: stored.installation,
                ran,
                runs,
                fallbacks,
            },
        ))
    }

    async fn read_or_lose(
        &mut self,
        id: &UnitId,
        names: Option<Vec<String>>,
    ) -> Result<Option<Unit>, StoreError> {
        match self.read_unit(names).await.map_err(anyhow::Error::downcast) {
            Ok(unit) => Ok(Some(unit)),
            Err(Ok(StoreError::Api(error))) => Err(error.into()),
            Err(_) => {
                tracing::warn!(unit = %id, "the stored copy of a unit is lost; the hub will send it again");
                Ok(None)
            }
        }
    }

    async fn read_unit(&mut self, names: Option<Vec<String>>) -> anyhow::Result<Unit> {
        let mut unit = Unit::default();
        for name in names.context("it was not stored")? {
            let (mut compressed, mut parts, mut number) = (Vec::new(), 1, 0);
            while number < parts {
                let part: Part = self.part(&name, number).load().await?.context("a part is missing")?;
                compressed.extend(part.bytes.0);
                (parts, number) = (part.parts, number + 1);
            }
            let clauses = decode(&compressed)?;
            ensure!(chunk_name(&clauses) == name, "it has been changed");
            clauses.into_iter().for_each(|clause| unit.put(clause));
            self.chunks.insert(name);
        }
        Ok(unit)
    }

    fn part(&self, chunk: &str, number: usize) -> Store {
        Store::new(&self.kube, &self.namespace, &format!("{chunk}-{number}"))
    }

    pub async fn save(&mut self, ledger: &Ledger) -> Result<(), StoreError> {
        let mut units = BTreeMap::new();
        for (id, content) in &ledger.units {
            units.insert(id.clone(), self.write_unit(id, content.as_ref()).await?);
        }
        let mut fallbacks = BTreeMap::new();
        for (id, Fallback { cycle, content, package, is_partial }) in &ledger.fallbacks {
            let chunks = self.write_unit(id, content.as_ref()).await?;
            fallbacks.insert(
                id.clone(),
                StoredFallback { cycle: *cycle, chunks, package: package.clone(), partial: *is_partial },
            );
        }
        let mut runs = BTreeMap::new();
        for (id, RunRecord { terms, leftovers, course }) in &ledger.runs {
            let leftovers = self.write_unit(id, Some(leftovers)).await?;
            let departure =
                course.departure.map(|known| if leftovers.is_some() { known } else { Departure::Uncertain });
            let (terms, course) = (ByteString(terms.encode_to_vec()), Course { departure, ..course.clone() });
            runs.insert(id.clone(), StoredRun { terms, leftovers: leftovers.unwrap_or_default(), course });
        }
        let index = Index {
            runs,
            fallbacks,
            hub_id: self.hub_id.clone(),
            kinds: ledger.kinds.clone(),
            units,
            suspended: ledger.suspended,
            installation: ledger.installation.clone(),
            ran: ledger.ran.iter().map(Digest::to_string).collect(),
        };
        self.index.overwrite(&index).await?;

        let leftovers = index.runs.into_values().flat_map(|run| run.leftovers);
        let contents =
            index.units.into_values().chain(index.fallbacks.into_values().map(|fallback| fallback.chunks));
        let named: BTreeSet<_> = contents.flatten().flatten().chain(leftovers).collect();
        if std::mem::replace(&mut self.chunks, named) != self.chunks
            && let Err(error) = self.delete_other_chunks().await
        {
            tracing::warn!(%error, "cannot delete outdated chunks of the ledger; they go with the next");
        }
        Ok(())
    }

    /// `None` if the cluster has no room for it, which must not stop delivery.
    async fn write_unit(
        &mut self,
        id: &UnitId,
        unit: Option<&Unit>,
    ) -> Result<Option<Vec<String>>, StoreError> {
        let Some(unit) = unit else { return Ok(None) };
        let mut names = Vec::new();
        for clauses in chunks(unit) {
            let name = chunk_name(&clauses);
            if !self.chunks.contains(&name) {
                let encoding = tokio::task::spawn_blocking(move || encode(&clauses)).await;
                let compressed = encoding.ok().and_then(Result::ok).unwrap_or_default();
                let parts = compressed.chunks(PART_BYTES);
                for (number, bytes) in parts.clone().enumerate() {
                    match self
                        .part(&name, number)
                        .overwrite(&Part { parts: parts.len(), bytes: ByteString(bytes.into()) })
                        .await
                    {
                        Err(StoreError::Api(error)) if !matches!(error.code(), Some(400..429)) => {
                            return Err(error.into());
                        }
                        Err(error) => {
                            tracing::warn!(unit = %id, %error, "cannot store a unit, so it is not repaired without the hub");
                            return Ok(None);
                        }
                        Ok(()) => {}
                    }
                }
                self.chunks.insert(name.clone());
            }
            names.push(name);
        }
        Ok(Some(names))
    }

    async fn delete_other_chunks(&self) -> Result<(), ApiError> {
        let query = Query {
            namespace: self.namespace.clone(),
            fields: format!("type={}", Part::TYPE),
            view: View::Metadata,
            ..Query::all(ResourceType::of::<Secret>())
        };
        let mut pages = Pages::new(&self.kube, &query);
        while let Some(page) = pages.next().await? {
            for part in page.objects {
                if part.name.name.rsplit_once('-').is_none_or(|(chunk, _)| !self.chunks.contains(chunk)) {
                    self.kube.delete(&query.resource, &part.name, &part.uid, &part.resource_version).await?;
                }
            }
        }
        Ok(())
    }
}

fn chunks(unit: &Unit) -> Vec<Vec<Clause>> {
    let (mut chunks, mut open, mut bytes) = (Vec::new(), Vec::new(), 0);
    for clause in unit.clauses() {
        bytes += clause.manifest.json().len();
        open.push(clause.clone());
        let is_an_end = || Digest::of(clause.key().to_string()).as_bytes()[0] < 4;
        if bytes >= MAX_CHUNK_BYTES || bytes >= MIN_CHUNK_BYTES && is_an_end() {
            chunks.push(std::mem::take(&mut open));
            bytes = 0;
        }
    }
    chunks.extend((!open.is_empty()).then_some(open));
    chunks
}

fn chunk_name(clauses: &[Clause]) -> String {
    let digests: Vec<_> = clauses.iter().map(Clause::digest).collect();
    format!(
        "spokesync-agent-chunk-{:.32}",
        Digest::of_parts(digests.iter().map(Digest::as_bytes)).to_string()
    )
}

fn encode(clauses: &[Clause]) -> std::io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    for clause in clauses {
        encoder.write_all(&clause.to_wire().encode_length_delimited_to_vec())?;
    }
    encoder.finish()
}

fn decode(compressed: &[u8]) -> anyhow::Result<Vec<Clause>> {
    let mut bytes = Vec::new();
    GzDecoder::new(compressed).read_to_end(&mut bytes)?;
    let (mut rest, mut clauses) = (&bytes[..], Vec::new());
    while !rest.is_empty() {
        clauses.push(Clause::from_wire(&wire::Clause::decode_length_delimited(&mut rest)?)?);
    }
    Ok(clauses)
}

#[cfg(test)]
mod tests {
    use spokesync_proto::{GroupKind, Manifest};

    use super::*;

    fn clause(index: usize, content: &str) -> Clause {
        let key = GroupKind::new("", "ConfigMap").object("shop", &index.to_string());
        let manifest =
            Manifest::new(key, "v1", "configmaps", serde_json::json!([index, content.repeat(1000)]));
        Clause { create_only: index == 7, ..Clause::new(manifest) }
    }

    #[test]
    fn a_unit_is_read_back_as_it_was_and_an_edit_rewrites_one_chunk() {
        let mut unit: Unit = (0..3000).map(|index| clause(index, "a")).collect();
        let read = chunks(&unit).into_iter().flat_map(|chunk| decode(&encode(&chunk).unwrap()).unwrap());
        assert_eq!(Unit::from_iter(read), unit);

        let names = |unit: &Unit| BTreeSet::from_iter(chunks(unit).iter().map(|chunk| chunk_name(chunk)));
        let before = names(&unit);
        unit.put(clause(1500, "bb"));
        assert_eq!((before.len() > 5, names(&unit).difference(&before).count()), (true, 1));
    }
}
