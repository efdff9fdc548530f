//! What no unit wants and is still on the cluster: what has yet to go, and what was left in place.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_proto::{ObjectKey, REMOVAL_SAMPLE, UnitId, wire};

use crate::object::{Problem, Retention};

#[derive(Default)]
pub struct Remains {
    /// Each object that has yet to go, with the unit that had it, if that is known.
    leaving: BTreeMap<ObjectKey, UnitId>,
    /// How many of those each unit has.
    counts: BTreeMap<UnitId, usize>,
    /// Those of them that are deleted, and that an operator has yet to finalize.
    pub finalizing: ByUnit,
    /// Those of them that are not yet deleted, and may run an operator.
    pub workloads: ByUnit,
    /// Why a removal has failed, or may not come for long.
    blocked: BTreeMap<ObjectKey, Problem>,
    /// By their label, which is their only record. Whoever deletes the object or the label ends the entry.
    left_in_place: BTreeMap<ObjectKey, Retention>,
}

#[derive(Default)]
pub struct ByUnit {
    keys: BTreeMap<UnitId, BTreeSet<ObjectKey>>,
    units: BTreeMap<ObjectKey, UnitId>,
}

impl ByUnit {
    /// Returns whether a unit has thereby lost its last one.
    pub fn set(&mut self, key: &ObjectKey, unit: Option<&UnitId>) -> bool {
        let Self { keys, units } = self;
        if units.get(key) == unit {
            return false;
        }
        let mut was_last = false;
        if let Some(earlier) = units.remove(key)
            && let Some(own) = keys.get_mut(&earlier)
        {
            was_last = own.remove(key) && own.is_empty();
            if was_last {
                keys.remove(&earlier);
            }
        }
        if let Some(unit) = unit {
            keys.entry(unit.clone()).or_default().insert(key.clone());
            units.insert(key.clone(), unit.clone());
        }
        was_last
    }

    fn has(&self, unit: &UnitId) -> bool {
        self.keys.contains_key(unit)
    }
}

impl Remains {
    /// `unit` is `None` once the object has gone or is wanted again. Returns the unit that had it before.
    pub fn set_leaving(&mut self, key: &ObjectKey, unit: Option<UnitId>) -> Option<UnitId> {
        let earlier = self.leaving.remove(key);
        if let Some(earlier) = &earlier {
            let count = self.counts.remove(earlier).unwrap_or(0);
            if count > 1 {
                self.counts.insert(earlier.clone(), count - 1);
            }
        }
        if let Some(unit) = unit {
            *self.counts.entry(unit.clone()).or_default() += 1;
            self.leaving.insert(key.clone(), unit);
        }
        earlier
    }

    /// Something that the unit has let go of waits for an operator, which may be among the rest.
    pub fn needs_its_operator(&self, unit: &UnitId) -> bool {
        self.finalizing.has(unit) && self.workloads.has(unit)
    }

    pub fn has_leaving(&self, unit: &UnitId) -> bool {
        self.counts.contains_key(unit)
    }

    /// Returns whether that is news.
    pub fn set_blocked(&mut self, key: &ObjectKey, cause: Option<Problem>) -> bool {
        match cause {
            Some(cause) => self.blocked.insert(key.clone(), cause.clone()) != Some(cause),
            None => self.blocked.remove(key).is_some(),
        }
    }

    pub fn blockage(&self, key: &ObjectKey) -> Option<&Problem> {
        self.blocked.get(key)
    }

    /// Returns whether that is news.
    pub fn set_left_in_place(&mut self, key: &ObjectKey, reason: Option<Retention>) -> bool {
        match reason {
            Some(reason) => self.left_in_place.insert(key.clone(), reason) != Some(reason),
            None => self.left_in_place.remove(key).is_some(),
        }
    }

    pub fn left_of_kind<'a>(
        &'a self,
        kind: &'a spokesync_proto::GroupKind,
    ) -> impl Iterator<Item = &'a ObjectKey> {
        self.left_in_place
            .range(kind.object("", "")..)
            .map(|(key, _)| key)
            .take_while(move |key| key.kind == *kind)
    }

    pub fn blocked(&self) -> wire::Listing {
        let sample = self.blocked.iter().take(REMOVAL_SAMPLE).map(|(key, problem)| problem.to_wire(key));
        wire::Listing { count: self.blocked.len() as u64, sample: sample.collect() }
    }

    /// One that is wanted again may keep its label, if it is never to be changed.
    pub fn left_in_place(&self, is_wanted: impl Fn(&ObjectKey) -> bool) -> wire::Listing {
        let left = || self.left_in_place.iter().filter(|(key, _)| !is_wanted(key));
        let sample = left()
            .take(REMOVAL_SAMPLE)
            .map(|(key, why)| Problem::new(why.reason(), why.explanation()).to_wire(key));
        wire::Listing { count: left().count() as u64, sample: sample.collect() }
    }
}
