//! Divides the ledger's entries into pages, so that a write costs little however many entries there are.
//!
//! Each entry is on one page. An entry that changes moves to the open page, which is stored in the index, as it is
//! likely to change again soon. When the open page is full it is sealed, and stored by itself.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
};

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use spokesync_proto::{Digest, UnitId};

use super::chunks;
use crate::state::{Setback, Stint, StoredProgress};

/// The size of JSON at which the open page is full.
const FULL_BYTES: usize = 64 * 1024;
/// A sealed page that has shrunk below this size is merged into the open one.
const SPARSE_BYTES: usize = FULL_BYTES / 4;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Page {
    /// The names of each unit's chunks; null if its content could not be stored.
    pub units: BTreeMap<UnitId, Option<Vec<String>>>,
    pub ran: BTreeSet<String>,
    pub runs: BTreeMap<UnitId, StoredRun>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fallbacks: BTreeMap<UnitId, StoredFallback>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub setbacks: BTreeMap<UnitId, Setback>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub stints: BTreeMap<UnitId, Vec<Stint>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredFallback {
    pub cycle: i64,
    /// The turn's content and revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<[u64; 2]>,
    /// The names of the fallback's chunks, or null if there is nothing to go back to.
    pub chunks: Option<Vec<String>>,
    pub package: String,
    pub partial: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
    #[serde(default)]
    pub stint: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredRun {
    /// The run's terms, as an encoded `Terms` message.
    pub terms: ByteString,
    /// The names of the chunks that hold the run's leftovers.
    #[serde(rename = "leftovers", default, skip_serializing_if = "Vec::is_empty")]
    pub to_prune: Vec<String>,
    #[serde(flatten)]
    pub stored: StoredProgress,
}

impl Page {
    pub fn absorb(&mut self, Self { units, ran, runs, fallbacks, setbacks, stints }: Self) {
        self.stints.extend(stints);
        self.units.extend(units);
        self.ran.extend(ran);
        self.runs.extend(runs);
        self.fallbacks.extend(fallbacks);
        self.setbacks.extend(setbacks);
    }

    /// The chunks that the entries name, each with its unit.
    pub fn chunks(&self) -> impl Iterator<Item = (&UnitId, &String)> {
        let contents = self.units.iter().map(|(id, names)| (id, names.as_ref()));
        let fallbacks = self.fallbacks.iter().map(|(id, fallback)| (id, fallback.chunks.as_ref()));
        let leftovers = self.runs.iter().map(|(id, run)| (id, Some(&run.to_prune)));
        let all = contents.chain(fallbacks).chain(leftovers);
        all.flat_map(|(id, names)| names.into_iter().flatten().map(move |name| (id, name)))
    }

    /// The key of each entry, which is a unit's ID or a digest in `ran`.
    fn keys(&self) -> BTreeSet<Box<str>> {
        let Self { units, ran, runs, fallbacks, setbacks, stints } = self;
        let ids = units.keys().chain(runs.keys()).chain(fallbacks.keys());
        let ids = ids.chain(setbacks.keys()).chain(stints.keys()).map(UnitId::as_str);
        ids.chain(ran.iter().map(String::as_str)).map(Box::from).collect()
    }

    fn move_entry(&mut self, key: &str, to: &mut Self) {
        let Self { units, ran, runs, fallbacks, setbacks, stints } = self;
        to.units.extend(units.remove_entry(key));
        to.ran.extend(ran.take(key));
        to.runs.extend(runs.remove_entry(key));
        to.fallbacks.extend(fallbacks.remove_entry(key));
        to.setbacks.extend(setbacks.remove_entry(key));
        to.stints.extend(stints.remove_entry(key));
    }
}

#[derive(Default)]
pub struct Pages {
    open: Page,
    /// Each sealed page by its number, with the name of the chunk that stores it.
    sealed: BTreeMap<u64, (String, Page)>,
    next_number: u64,
    /// The number of the page that has each entry, for those that are not on the open page.
    homes: HashMap<Box<str>, u64>,
    /// The sealed pages that have lost an entry since they were named.
    thinned: BTreeSet<u64>,
}

impl Pages {
    /// The pages as they were stored, so that the next write need not store them again.
    pub fn restore(open: Page, sealed: impl IntoIterator<Item = (String, Page)>) -> Self {
        let mut pages = Self { open, ..Self::default() };
        for (name, page) in sealed {
            pages.add_sealed(name, page);
        }
        pages
    }

    pub fn open(&self) -> &Page {
        &self.open
    }

    pub fn sealed(&self) -> impl Iterator<Item = &(String, Page)> {
        self.sealed.values()
    }

    pub fn chunks(&self) -> impl Iterator<Item = (&UnitId, &String)> {
        self.sealed().flat_map(|(_, page)| page.chunks()).chain(self.open.chunks())
    }

    /// The page on which to change the entry with this key. Call `arrange` after the last change.
    pub fn edit(&mut self, key: &str) -> &mut Page {
        if let Some(number) = self.homes.remove(key)
            && let Some((_, page)) = self.sealed.get_mut(&number)
        {
            page.move_entry(key, &mut self.open);
            self.thinned.insert(number);
        }
        &mut self.open
    }

    /// Names the pages that have changed, merges the sparse ones, and seals the open page if it is full.
    pub fn arrange(&mut self) -> serde_json::Result<()> {
        for number in mem::take(&mut self.thinned) {
            let Some((name, page)) = self.sealed.get_mut(&number) else { continue };
            let json = serde_json::to_vec(page)?;
            if json.len() < SPARSE_BYTES {
                for key in page.keys() {
                    self.homes.remove(&key);
                }
                self.open.absorb(mem::take(page));
                self.sealed.remove(&number);
            } else {
                *name = chunks::name(Digest::of(json));
            }
        }
        let full_pages = serde_json::to_vec(&self.open)?.len() / FULL_BYTES;
        if full_pages > 0 {
            let keys = Vec::from_iter(self.open.keys());
            for keys in keys.chunks(keys.len().div_ceil(full_pages)) {
                self.seal(keys)?;
            }
        }
        Ok(())
    }

    fn seal(&mut self, keys: &[Box<str>]) -> serde_json::Result<()> {
        let mut page = Page::default();
        for key in keys {
            self.open.move_entry(key, &mut page);
        }
        self.add_sealed(chunks::name(Digest::of(serde_json::to_vec(&page)?)), page);
        Ok(())
    }

    fn add_sealed(&mut self, name: String, page: Page) {
        self.homes.extend(page.keys().into_iter().map(|key| (key, self.next_number)));
        self.sealed.insert(self.next_number, (name, page));
        self.next_number += 1;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Sets or removes a unit's entry of about 1 KiB.
    fn change(page: &mut Page, id: &UnitId, version: Option<u32>) {
        page.units.remove(id);
        page.stints.remove(id);
        if let Some(version) = version {
            let stint = Stint { revision: version.into(), since: 0, is_rollback: false, is_deferred: false };
            page.units.insert(id.clone(), Some(vec![format!("{version:01000}")]));
            page.stints.insert(id.clone(), vec![stint]);
        }
    }

    fn id(number: u32) -> UnitId {
        UnitId::binding(&number.to_string())
    }

    #[test]
    fn after_any_changes_each_entry_is_on_one_page_whose_name_says_what_it_holds() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut pages, mut all) = (Pages::default(), Page::default());
        let mut most_pages = 0;
        for round in 0..60 {
            // The ledger grows, and then shrinks.
            let share_removed = if round < 30 { 0.2 } else { 0.95 };
            for _ in 0..random.choice([1, 3, 40, 400]).unwrap() {
                let number = random.u32(..500);
                let version = (random.f64() > share_removed).then(|| random.u32(..));
                change(pages.edit(id(number).as_str()), &id(number), version);
                change(&mut all, &id(number), version);
                let digest = random.u8(..).to_string();
                for page in [pages.edit(&digest), &mut all] {
                    if version.is_some() {
                        page.ran.insert(digest.clone());
                    } else {
                        page.ran.remove(&digest);
                    }
                }
            }
            pages.arrange().unwrap();

            let mut read = pages.open().clone();
            assert!(json!(read).to_string().len() < FULL_BYTES);
            for (name, page) in pages.sealed() {
                assert_eq!(*name, chunks::name(Digest::of(serde_json::to_vec(page).unwrap())));
                assert!(read.keys().is_disjoint(&page.keys()));
                read.absorb(page.clone());
            }
            assert_eq!(json!(read), json!(all));
            assert_eq!(BTreeSet::from_iter(pages.chunks()), BTreeSet::from_iter(all.chunks()));
            if random.bool() {
                pages = Pages::restore(pages.open().clone(), pages.sealed().cloned());
            }
            most_pages = most_pages.max(pages.sealed().count());
        }
        assert!(most_pages > 3 && pages.sealed().count() == 0, "{most_pages}");
    }

    #[test]
    fn units_that_arrive_one_by_one_and_soon_change_cost_few_pages() {
        let mut pages = Pages::default();
        let mut written = BTreeSet::new();
        for number in 1..=300 {
            for (number, version) in [(number, 1), (number - 1, 2)] {
                change(pages.edit(id(number).as_str()), &id(number), Some(version));
            }
            pages.arrange().unwrap();
            written.extend(pages.sealed().map(|(name, _)| name.clone()));
        }
        // Each is written when it is sealed, and again when its last unit changes.
        assert_eq!((pages.sealed().count(), written.len()), (4, 8));
    }
}
