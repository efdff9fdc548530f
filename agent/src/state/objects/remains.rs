//! The objects that no unit wants and that are still on the cluster. Some have yet to be removed, and some were left in
//! place.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_proto::{ObjectKey, REMOVAL_SAMPLE, UnitId, wire};

use crate::object::{Problem, Retention};

#[derive(Default)]
pub struct Remains {
    /// Each object that has yet to be removed, with the unit that had it. An object whose unit is not known has no
    /// entry.
    leaving: BTreeMap<ObjectKey, UnitId>,
    /// How many of the objects in `leaving` each unit has.
    counts: BTreeMap<UnitId, usize>,
    /// The leaving objects that are being deleted, and that an operator has yet to finalize.
    pub finalizing: ByUnit,
    /// The leaving objects that are not yet being deleted, and that may run an operator.
    pub workloads: ByUnit,
    /// For each blocked removal, why it has failed or may wait for a long time.
    blocked: BTreeMap<ObjectKey, Problem>,
    /// The objects that were left in place. Their label is the only record of that, so deleting the object or the label
    /// ends the entry.
    left_in_place: BTreeMap<ObjectKey, Left>,
}

/// Why an object was left in place, and by which unit.
#[derive(Clone, PartialEq)]
pub struct Left {
    pub why: Retention,
    pub unit: Option<UnitId>,
}

#[derive(Default)]
pub struct ByUnit {
    keys: BTreeMap<UnitId, BTreeSet<ObjectKey>>,
    units: BTreeMap<ObjectKey, UnitId>,
}

impl ByUnit {
    /// Files the object under `unit`, or under no unit. Returns whether its previous unit has thereby lost its last
    /// object.
    pub fn set(&mut self, key: &ObjectKey, unit: Option<&UnitId>) -> bool {
        let Self { keys, units } = self;
        if units.get(key) == unit {
            return false;
        }
        let mut was_last = false;
        if let Some(earlier) = units.remove(key)
            && let Some(earlier_keys) = keys.get_mut(&earlier)
        {
            was_last = earlier_keys.remove(key) && earlier_keys.is_empty();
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
    /// Records the unit that the object is leaving. `unit` is `None` once the object has gone or is wanted again.
    /// Returns the unit that was recorded before.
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

    /// Whether an object that the unit has dropped waits for an operator, which may be among the unit's other leaving
    /// objects.
    pub fn needs_its_operator(&self, unit: &UnitId) -> bool {
        self.finalizing.has(unit) && self.workloads.has(unit)
    }

    pub fn has_leaving(&self, unit: &UnitId) -> bool {
        self.counts.contains_key(unit)
    }

    /// Records what blocks the object's removal, if anything. Returns whether that has changed.
    pub fn set_blocked(&mut self, key: &ObjectKey, cause: Option<Problem>) -> bool {
        match cause {
            Some(cause) => self.blocked.insert(key.clone(), cause.clone()) != Some(cause),
            None => self.blocked.remove(key).is_some(),
        }
    }

    pub fn blockage(&self, key: &ObjectKey) -> Option<&Problem> {
        self.blocked.get(key)
    }

    /// Records why the object was left in place, if it was. Returns whether that has changed.
    pub fn set_left_in_place(&mut self, key: &ObjectKey, left: Option<Left>) -> bool {
        match left {
            Some(left) => self.left_in_place.insert(key.clone(), left.clone()) != Some(left),
            None => self.left_in_place.remove(key).is_some(),
        }
    }

    pub fn leaving(&self) -> impl Iterator<Item = (&ObjectKey, &UnitId)> {
        self.leaving.iter()
    }

    pub fn left(&self) -> impl Iterator<Item = (&ObjectKey, &Left)> {
        self.left_in_place.iter()
    }

    pub fn is_left_in_place(&self, key: &ObjectKey) -> bool {
        self.left_in_place.contains_key(key)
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

    /// Lists the objects that were left in place and are not wanted. An object that is wanted again may still have the
    /// label, if it is never to be changed.
    pub fn left_in_place(&self, is_wanted: impl Fn(&ObjectKey) -> bool) -> wire::Listing {
        let left = || self.left_in_place.iter().filter(|(key, _)| !is_wanted(key));
        let sample = left()
            .take(REMOVAL_SAMPLE)
            .map(|(key, Left { why, .. })| Problem::new(why.reason(), why.explanation()).to_wire(key));
        wire::Listing { count: left().count() as u64, sample: sample.collect() }
    }
}
