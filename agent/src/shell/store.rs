//! Stores the ledger in Secrets: one index, and the units' content in chunks. A large ledger has most of its
//! entries in pages, which are chunks too.
//!
//! A chunk is written before the first index that names it, and is deleted only once the stored index does not name it.
//! So a crash at any point leaves a whole ledger. A write costs only the chunks and pages that have changed.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    mem,
};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::ByteString;
use prost::Message;
use serde::{Deserialize, Serialize};
use spokesync_proto::{Clause, Digest, Unit, UnitId};
use spokesync_runtime::{
    ApiError, Kube, Name, ResourceType,
    stored::{Record, Store, StoreError},
};

use super::{
    chunks::{self, Chunks, Content, Parts},
    pages::{Page, Pages, StoredFallback, StoredRun},
};
use crate::state::{Fallback, Ledger, RunRecord, StoredProgress, Uninstall};

const INDEX_SECRET: &str = "spokesync-agent-ledger";
const CALLS_AT_A_TIME: usize = 8;
const DELETIONS_AT_A_TIME: usize = 64;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    hub_id: String,
    kinds: BTreeSet<ResourceType>,
    suspended: bool,
    installation: String,
    #[serde(default)]
    setback_count: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bindings_left_at: Option<u64>,
    #[serde(flatten)]
    inline: Page,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pages: Vec<String>,
}

impl Record for Index {
    const TYPE: &'static str = "spokesync.io/agent-ledger";
    const VERSION: u32 = 2;

    fn version(&self) -> u32 {
        if self.pages.is_empty() { 1 } else { 2 }
    }
}

/// Whether the error says that the cluster has no room for a write, or will not take it, and has written none of it.
pub fn is_full(error: &StoreError) -> bool {
    let StoreError::Api(error) = error else { return false };
    matches!(error.code(), Some(400 | 403 | 413 | 422))
        || error.to_string().contains("database space exceeded")
}

pub struct LedgerStore {
    secrets: Chunks,
    hub_id: String,
    index: Store,
    /// The ledger that a restart would find.
    saved: Ledger,
    /// The ledger that `pages` hold, which differs from `saved` after a write has failed.
    paged: Ledger,
    pages: Pages,
    /// The chunks that are known to be stored whole.
    whole: BTreeMap<String, Parts>,
    /// The units of which some chunk has found no room, or is gone. Each write tries them again.
    unstored: BTreeSet<UnitId>,
    /// The chunks that the stored index does not name.
    garbage: BTreeMap<String, Parts>,
    /// Some chunk may be stored that is in neither `whole` nor `garbage`.
    may_have_strays: bool,
}

impl LedgerStore {
    pub async fn open(kube: &Kube, namespace: &str, hub_id: &str) -> Result<(Self, Ledger), StoreError> {
        let (index, stored) = Store::open::<Index>(kube, namespace, INDEX_SECRET).await?;
        let mut store = Self {
            secrets: Chunks::new(kube, namespace),
            hub_id: hub_id.into(),
            index,
            saved: Ledger::default(),
            paged: Ledger::default(),
            pages: Pages::default(),
            whole: BTreeMap::new(),
            unstored: BTreeSet::new(),
            garbage: BTreeMap::new(),
            may_have_strays: true,
        };
        // What another hub sent must not be repaired or pruned for this hub.
        let stored = stored.filter(|stored| stored.hub_id == hub_id).unwrap_or_default();
        store.saved = store.read(stored).await?;
        store.note_lost_chunks();
        store.paged = store.saved.clone();
        let ledger = store.saved.clone();
        Ok((store, ledger))
    }

    async fn read(&mut self, index: Index) -> Result<Ledger, StoreError> {
        let damaged = || StoreError::Damaged(Name::new(&self.secrets.namespace, INDEX_SECRET));
        let mut entries = index.inline.clone();
        let mut sealed = Vec::new();
        for name in index.pages {
            let (json, parts) = self
                .secrets
                .read(&name)
                .await
                .map_err(|error| error.downcast().unwrap_or_else(|_| damaged()))?;
            let page: Page = serde_json::from_slice(&json).map_err(|_| damaged())?;
            entries.absorb(page.clone());
            self.whole.insert(name.clone(), parts);
            sealed.push((name, page));
        }
        self.pages = Pages::restore(index.inline, sealed);
        let mut chunks = BTreeMap::new();
        let names = BTreeSet::from_iter(entries.chunks().map(|(_, name)| name.clone()));
        let secrets = &self.secrets;
        let read = |name: String| async move { (secrets.read_clauses(&name).await, name) };
        let mut reads = stream::iter(names).map(read).buffer_unordered(CALLS_AT_A_TIME);
        while let Some((result, name)) = reads.next().await {
            match result.map_err(anyhow::Error::downcast::<StoreError>) {
                Ok((clauses, parts)) => {
                    self.whole.insert(name.clone(), parts);
                    chunks.insert(name, clauses);
                }
                Err(Ok(error)) => return Err(error),
                Err(Err(_)) => tracing::warn!(
                    chunk = name,
                    "the stored copy of a unit is lost; the hub will send it again"
                ),
            }
        }
        let unit = |names: &[String]| {
            let contents: Option<Vec<&Vec<Clause>>> = names.iter().map(|name| chunks.get(name)).collect();
            contents.map(|contents| Unit::from_iter(contents.into_iter().flatten().cloned()))
        };
        let mut ledger = Ledger {
            kinds: index.kinds,
            suspended: index.suspended,
            installation: index.installation,
            setback_count: index.setback_count,
            bindings_left_at: index.bindings_left_at,
            setbacks: entries.setbacks.into_iter().collect(),
            stints: entries.stints.into_iter().collect(),
            ran: entries.ran.iter().filter_map(|digest| digest.parse::<Digest>().ok()).collect(),
            ..Ledger::default()
        };
        for (id, names) in entries.units {
            ledger.units.insert(id, names.as_deref().and_then(unit));
        }
        for (id, StoredRun { terms, to_prune, mut stored }) in entries.runs {
            let terms = Message::decode(&terms.0[..]).map_err(|_| damaged())?;
            let to_prune = unit(&to_prune);
            stored.departure =
                stored.departure.map(|known| if to_prune.is_some() { known } else { Uninstall::Uncertain });
            ledger.runs.insert(id, RunRecord { terms, to_prune: to_prune.unwrap_or_default(), stored });
        }
        for (id, StoredFallback { cycle, turn, chunks, package, partial, revision, stint }) in
            entries.fallbacks
        {
            let content = chunks.as_deref().and_then(unit);
            let turn = turn.map(|[content, revision]| spokesync_proto::wire::Turn { content, revision });
            ledger
                .fallbacks
                .insert(id, Fallback { cycle, turn, content, package, revision, is_partial: partial, stint });
        }
        Ok(ledger)
    }

    pub async fn save(&mut self, ledger: &Ledger) -> Result<(), StoreError> {
        let paged = self.paged.clone();
        let changed = BTreeSet::from_iter(ledger.differences(&paged).chain(&self.unstored).cloned());
        let contents = changed.iter().flat_map(|id| ledger.contents_of(id));
        let missing = contents.flat_map(chunks::split).filter(|(name, _)| !self.whole.contains_key(name));
        let missing = BTreeMap::from_iter(missing.map(|(name, clauses)| (name, Content::Clauses(clauses))));
        let fresh = Vec::from_iter(missing.keys().cloned());
        match self.write_chunks(missing).await {
            // A lack of room for the units' content must not stop delivery.
            Err(error) if is_full(&error) => {
                tracing::warn!(%error, "cannot store some units, so they are not repaired without the hub");
            }
            result => result?,
        }
        self.update_pages(ledger, &paged, changed.clone())?;
        match self.write_index(ledger).await {
            // The index matters more than the copies that have just taken its room.
            Err(error) if is_full(&error) && fresh.iter().any(|name| self.whole.contains_key(name)) => {
                let unwanted = Vec::from_iter(fresh.iter().filter_map(|name| self.whole.remove_entry(name)));
                self.update_pages(ledger, ledger, changed)?;
                self.may_have_strays = true;
                for (name, parts) in unwanted {
                    self.secrets.delete(&name, parts).await?;
                }
                self.write_index(ledger).await
            }
            result => result,
        }
    }

    async fn write_index(&mut self, ledger: &Ledger) -> Result<(), StoreError> {
        let missing = self.pages.sealed().filter(|(name, _)| !self.whole.contains_key(name));
        let missing =
            missing.map(|(name, page)| Ok((name.clone(), Content::Json(serde_json::to_vec(page)?))));
        let missing = missing.collect::<serde_json::Result<_>>().map_err(ApiError::unanswered)?;
        match self.write_chunks(missing).await {
            // The entries of a page that has found no room go into the index, which needs no further Secret.
            Err(error) if is_full(&error) => {}
            result => result?,
        }
        let mut index = Index {
            hub_id: self.hub_id.clone(),
            kinds: ledger.kinds.clone(),
            suspended: ledger.suspended,
            installation: ledger.installation.clone(),
            setback_count: ledger.setback_count,
            bindings_left_at: ledger.bindings_left_at,
            inline: self.pages.open().clone(),
            pages: Vec::new(),
        };
        for (name, page) in self.pages.sealed() {
            if self.whole.contains_key(name) {
                index.pages.push(name.clone());
            } else {
                index.inline.absorb(page.clone());
            }
        }
        self.index.overwrite(&index).await?;
        self.saved = ledger.clone();

        let named = HashSet::<_>::from_iter(self.pages.chunks().map(|(_, name)| name).chain(&index.pages));
        self.garbage.extend(self.whole.extract_if(.., |name, _| !named.contains(name)));
        Ok(())
    }

    async fn write_chunks(&mut self, missing: BTreeMap<String, Content>) -> Result<(), StoreError> {
        self.garbage.retain(|name, _| !missing.contains_key(name));
        let secrets = &self.secrets;
        let write = |(name, content): (String, Content)| async move {
            secrets.write(&name, content).await.map(|parts| (name, parts))
        };
        let mut writes = stream::iter(missing).map(write).buffer_unordered(CALLS_AT_A_TIME);
        while let Some((name, parts)) =
            writes.try_next().await.inspect_err(|_| self.may_have_strays = true)?
        {
            self.whole.insert(name, parts);
        }
        Ok(())
    }

    /// Brings the pages up to date with `ledger`, which differs from `paged` in the `changed` units.
    fn update_pages(
        &mut self,
        ledger: &Ledger,
        paged: &Ledger,
        changed: BTreeSet<UnitId>,
    ) -> Result<(), StoreError> {
        for digest in ledger.ran.symmetric_difference(&paged.ran) {
            let name = digest.to_string();
            let ran = &mut self.pages.edit(&name).ran;
            if ledger.ran.contains(digest) {
                ran.insert(name);
            } else {
                ran.remove(&name);
            }
        }
        for id in changed {
            let mut is_stored = true;
            let mut names = |unit: &Unit| {
                let names = Vec::from_iter(chunks::split(unit).into_iter().map(|(name, _)| name));
                let is_whole = names.iter().all(|name| self.whole.contains_key(name));
                is_stored &= is_whole;
                is_whole.then_some(names)
            };
            let unit = ledger.units.get(&id).map(|content| content.as_ref().and_then(&mut names));
            let fallback = ledger.fallbacks.get(&id).map(|fallback| StoredFallback {
                cycle: fallback.cycle,
                turn: fallback.turn.map(|turn| [turn.content, turn.revision]),
                chunks: fallback.content.as_ref().and_then(&mut names),
                package: fallback.package.clone(),
                partial: fallback.is_partial,
                revision: fallback.revision.clone(),
                stint: fallback.stint,
            });
            let run = ledger.runs.get(&id).map(|RunRecord { terms, to_prune, stored }| {
                let to_prune = names(to_prune);
                let departure = stored
                    .departure
                    .map(|known| if to_prune.is_some() { known } else { Uninstall::Uncertain });
                StoredRun {
                    terms: ByteString(terms.encode_to_vec()),
                    to_prune: to_prune.unwrap_or_default(),
                    stored: StoredProgress { departure, ..stored.clone() },
                }
            });
            let page = self.pages.edit(id.as_str());
            put(&mut page.units, &id, unit);
            put(&mut page.fallbacks, &id, fallback);
            put(&mut page.runs, &id, run);
            put(&mut page.setbacks, &id, ledger.setbacks.get(&id).copied());
            put(&mut page.stints, &id, ledger.stints.get(&id).cloned());
            if is_stored {
                self.unstored.remove(&id);
            } else {
                self.unstored.insert(id);
            }
        }
        self.pages.arrange().map_err(ApiError::unanswered)?;
        self.paged = ledger.clone();
        Ok(())
    }

    /// Deletes the stored copies that could bring back what `wanted` has dropped. This is for when `wanted` cannot be
    /// written, as deleting needs no room. A restart then finds those units' content lost.
    pub async fn discard_outdated(&mut self, wanted: &Ledger) -> Result<(), ApiError> {
        let result = self.delete_outdated(wanted).await;
        self.note_lost_chunks();
        result
    }

    async fn delete_outdated(&mut self, wanted: &Ledger) -> Result<(), ApiError> {
        for id in self.saved.units_that_lose_objects(wanted) {
            for (name, _) in chunks::split(&self.saved.content(&id)) {
                self.secrets.delete(&name, self.whole.get(&name).copied().unwrap_or(1)).await?;
                self.whole.remove(&name);
            }
            self.saved.units.insert(id, None);
        }
        Ok(())
    }

    /// Makes the next write replace each entry that names a chunk which is not whole. Units may share a chunk, so such
    /// an entry would come back to life as soon as another unit stored it.
    fn note_lost_chunks(&mut self) {
        let lost = self.pages.chunks().filter(|(_, name)| !self.whole.contains_key(*name));
        self.unstored.extend(lost.map(|(id, _)| id.clone()));
    }

    /// Deletes a few outdated chunks. Returns whether it should be called again.
    pub async fn tidy(&mut self) -> bool {
        let result = self.delete_garbage().await;
        if let Err(error) = &result {
            self.may_have_strays = true;
            tracing::warn!(%error, "cannot delete outdated chunks of the ledger; they go after the next write");
        }
        result.is_ok() && !self.garbage.is_empty()
    }

    async fn delete_garbage(&mut self) -> Result<(), ApiError> {
        if mem::take(&mut self.may_have_strays) {
            let found = self.secrets.list().await?;
            self.garbage.extend(found.into_iter().filter(|(name, _)| !self.whole.contains_key(name)));
        }
        let batch = Vec::from_iter(std::iter::from_fn(|| self.garbage.pop_first()).take(DELETIONS_AT_A_TIME));
        let secrets = &self.secrets;
        let delete = |(name, parts): (String, Parts)| async move { secrets.delete(&name, parts).await };
        stream::iter(batch).map(delete).buffer_unordered(CALLS_AT_A_TIME).try_collect().await
    }
}

fn put<T>(entries: &mut BTreeMap<UnitId, T>, id: &UnitId, entry: Option<T>) {
    match entry {
        Some(entry) => entries.insert(id.clone(), entry),
        None => entries.remove(id),
    };
}
