//! Tracks the takers: units whose next content has yet to arrive, and may want an object that another unit has dropped.
//! A taker's scopes are the repositories and the Delivery whose render it awaits.
//!
//! A taker that is only being fetched or rendered holds all removals in its scopes. A taker whose wait may last has had
//! a *setback*, and holds only the removals of the change that caused the setback. Setbacks are numbered, and a unit
//! that drops an object notes how many there had been when its own change began.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_proto::{Digest, UnitId, wire::Terms};

use crate::state::model::stored::Setback;

/// The number under which a taker without a setback is filed. It is higher than the count at the beginning of any
/// change.
const UNDER_WAY: u64 = u64::MAX;

#[derive(Default)]
pub struct Takers {
    setbacks: BTreeMap<UnitId, Setback>,
    count: u64,
    /// The value of `count` before the present batch from the hub.
    count_before: u64,
    by_scope: BTreeMap<String, BTreeSet<(u64, UnitId)>>,
    filed: BTreeMap<UnitId, (u64, Vec<String>)>,
    has_changed: bool,
}

/// The scope of the units that are new to the cluster and broken. One relabelling can bring such a unit and take
/// another unit away, whatever their Sources are. `identity` is empty unless the units are a tenant's.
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

    /// The count of setbacks to note for a change that begins with the present batch.
    pub fn beginning(&self) -> u64 {
        self.count_before
    }

    /// Files the unit as a taker, or takes it off the file. `terms` are the terms that the hub has just stated, if any.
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

    /// Forgets the stored setbacks that the hub's first whole desired state did not mention, and returns their units.
    pub fn forget_unmentioned(&mut self) -> Vec<UnitId> {
        self.setbacks.extract_if(.., |id, _| !self.filed.contains_key(id)).map(|(id, _)| id).collect()
    }

    /// Ends a batch. Returns whether the batch may have held or freed some removal.
    pub fn end_batch(&mut self) -> bool {
        self.count_before = self.count;
        std::mem::take(&mut self.has_changed)
    }

    /// The takers in `scope` that hold a removal whose change began when the count of setbacks was `since`. Takers with
    /// a setback come first.
    pub fn holding<'a>(&'a self, scope: &str, since: u64) -> impl Iterator<Item = &'a UnitId> + use<'a> {
        let first = (since.saturating_add(1), UnitId::from(""));
        let units = self.by_scope.get(scope).map(|units| units.range(first..));
        units.into_iter().flatten().map(|(_, id)| id)
    }
}
