//! The units whose next content has yet to arrive, and may want what another unit has dropped.
//!
//! One that is only being fetched or rendered holds all removals in its scopes. One whose wait may last has had
//! a *setback*, and holds only those of the change that brought that about. Setbacks are numbered, and whoever
//! drops an object notes how many there had been when its own change began.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_proto::{Digest, UnitId, wire::Terms};

use crate::state::model::stored::Setback;

/// The number under which a unit that has had no setback is filed. It is later than any change's beginning.
const UNDER_WAY: u64 = u64::MAX;

#[derive(Default)]
pub struct Takers {
    setbacks: BTreeMap<UnitId, Setback>,
    count: u64,
    /// Before the present batch from the hub.
    count_before: u64,
    by_scope: BTreeMap<String, BTreeSet<(u64, UnitId)>>,
    filed: BTreeMap<UnitId, (u64, Vec<String>)>,
    has_changed: bool,
}

/// The scope of the units that are new to the cluster and broken. One relabelling can bring such a unit and take
/// another away, whatever their Sources. `identity` is empty unless they are a tenant's.
pub fn arrivals(identity: &str) -> String {
    format!("Arrival/{identity}")
}

impl Takers {
    pub fn remembering(setbacks: impl IntoIterator<Item = (UnitId, Setback)>, count: u64) -> Self {
        Self { setbacks: setbacks.into_iter().collect(), count, count_before: count, ..Self::default() }
    }

    pub fn setback(&self, id: &UnitId) -> Option<Setback> {
        self.setbacks.get(id).copied()
    }

    pub fn setback_count(&self) -> u64 {
        self.count
    }

    /// What a change that begins now notes.
    pub fn beginning(&self) -> u64 {
        self.count_before
    }

    /// `terms` are those that the hub has just stated, if any.
    pub fn update(&mut self, id: &UnitId, terms: Option<&Terms>, is_new_here: bool) {
        let entry = terms.filter(|terms| !terms.awaited_sources.is_empty()).map(|terms| {
            let mut scopes = terms.awaited_sources.clone();
            if !terms.may_last {
                return (UNDER_WAY, scopes);
            }
            if is_new_here {
                scopes.push(arrivals(&terms.identity));
            }
            (self.note_setback(id, Digest::from_wire(&terms.footprint).unwrap_or_default()), scopes)
        });
        if entry.is_none() {
            self.setbacks.remove(id);
        }
        if self.filed.get(id) == entry.as_ref() {
            return;
        }
        self.has_changed = true;
        if let Some((number, scopes)) = self.filed.remove(id) {
            for scope in scopes {
                let units = self.by_scope.entry(scope.clone()).or_default();
                units.remove(&(number, id.clone()));
                if units.is_empty() {
                    self.by_scope.remove(&scope);
                }
            }
        }
        if let Some((number, scopes)) = entry {
            for scope in &scopes {
                self.by_scope.entry(scope.clone()).or_default().insert((number, id.clone()));
            }
            self.filed.insert(id.clone(), (number, scopes));
        }
    }

    fn note_setback(&mut self, id: &UnitId, footprint: Digest) -> u64 {
        if let Some(known) = self.setbacks.get(id).filter(|known| known.footprint == footprint) {
            return known.number;
        }
        self.count = self.count_before + 1;
        self.setbacks.insert(id.clone(), Setback { number: self.count, footprint });
        self.count
    }

    /// After the hub's first whole desired state: forgets the stored setbacks that it did not mention, and returns their units.
    pub fn forget_unmentioned(&mut self) -> Vec<UnitId> {
        self.setbacks.extract_if(.., |id, _| !self.filed.contains_key(id)).map(|(id, _)| id).collect()
    }

    /// Ends a batch. Returns whether some removal may be held or freed by it.
    pub fn end_batch(&mut self) -> bool {
        self.count_before = self.count;
        std::mem::take(&mut self.has_changed)
    }

    /// Those in `scope` that hold a removal whose change began at this count. Any with a setback come first.
    pub fn holding<'a>(&'a self, scope: &str, since: u64) -> impl Iterator<Item = &'a UnitId> + use<'a> {
        let first = (since.saturating_add(1), UnitId::from(""));
        let units = self.by_scope.get(scope).map(|units| units.range(first..));
        units.into_iter().flatten().map(|(_, id)| id)
    }
}
