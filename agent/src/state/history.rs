//! The agent's own short record of which revision each unit has run, and since when.

use std::{collections::BTreeMap, mem, time::Instant};

use spokesync_proto::{
    Commit, UnitChange, UnitId,
    wire::{self, unit_report::Reversion},
};

use super::{Agent, model::stored::Stint};

const MAX_STINTS: usize = 10;
/// The most entries in one answer, which keeps it small for a Delivery with many components.
const MAX_ENTRIES: usize = 200;

#[derive(Default)]
pub struct History {
    /// Each unit's stints, oldest first.
    stints: BTreeMap<UnitId, Vec<Stint>>,
    /// One moment on both clocks. The core is given the wall clock only when a stream opens.
    clock: Option<(Instant, i64)>,
    may_have_deferred: bool,
}

impl History {
    pub fn remembering(stints: impl IntoIterator<Item = (UnitId, Vec<Stint>)>) -> Self {
        Self { stints: stints.into_iter().collect(), clock: None, may_have_deferred: true }
    }

    pub fn set_clock(&mut self, now: Instant, unix_seconds: i64) {
        self.clock = Some((now, unix_seconds));
    }

    pub fn of(&self, unit: &UnitId) -> Option<&Vec<Stint>> {
        self.stints.get(unit)
    }

    fn unix_seconds(&self, now: Instant) -> i64 {
        self.clock.map_or(0, |(then, seconds)| {
            seconds.saturating_add_unsigned(now.saturating_duration_since(then).as_secs())
        })
    }

    /// The revision that the unit runs, or zero if that is not known.
    pub fn revision_of(&self, unit: &UnitId) -> u64 {
        let begun = self.of(unit).and_then(|stints| stints.iter().rfind(|stint| !stint.is_deferred));
        begun.map_or(0, |stint| stint.revision)
    }

    pub fn is_deferred(&self, unit: &UnitId) -> bool {
        self.of(unit).and_then(|stints| stints.last()).is_some_and(|stint| stint.is_deferred)
    }
}

impl Agent {
    /// What the owner's units have run, newest first. `owner` is as for `UnitId::is_of`.
    pub fn stints(&self, owner: &str) -> Vec<wire::Stint> {
        let mut entries = Vec::new();
        for (id, stints) in self.history.stints.iter().filter(|(id, _)| id.is_of(owner)) {
            entries.extend(stints.iter().rev().filter(|stint| !stint.is_deferred).map(|stint| wire::Stint {
                unit: id.to_string(),
                revision: stint.revision,
                unix_seconds: stint.since,
                is_rollback: stint.is_rollback,
            }));
        }
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.unix_seconds));
        entries.truncate(MAX_ENTRIES);
        entries
    }

    /// Begins a stint for each unit whose content a batch has changed.
    pub(super) fn record_stints(&mut self, commit: &Commit, now: Instant) {
        let since = self.history.unix_seconds(now);
        let is_deferred = self.receiver.orders().suspended || self.suspension.at_home != Some(false);
        self.history.may_have_deferred |= is_deferred;
        for UnitChange { id, before } in commit {
            let Some(unit) = self.receiver.units().get(id) else {
                self.history.stints.remove(id);
                continue;
            };
            if unit.held || unit.terms.as_ref().is_some_and(|terms| terms.rehearsal) {
                continue;
            }
            let has_changed = before.as_ref().is_none_or(|before| before.content != unit.content);
            let stints = self.history.stints.entry(id.clone()).or_default();
            match stints.last_mut() {
                // Content can come before the hub knows which revision it belongs to.
                Some(last) if !has_changed && last.revision == 0 => last.revision = unit.revision,
                Some(_) if !has_changed => {}
                _ => {
                    let is_rollback = self.staging.reversions.get(id) == Some(&Reversion::Done);
                    stints.pop_if(|last| last.is_deferred);
                    stints.push(Stint { revision: unit.revision, since, is_rollback, is_deferred });
                }
            }
            stints.drain(..stints.len().saturating_sub(MAX_STINTS));
        }
    }

    /// Begins the stints that a suspension has deferred, if it has ended.
    pub(super) fn begin_deferred_stints(&mut self, now: Instant) {
        let is_free = !self.suspension.by_hub && self.suspension.at_home == Some(false);
        if !is_free || self.history.clock.is_none() || !mem::take(&mut self.history.may_have_deferred) {
            return;
        }
        let since = self.history.unix_seconds(now);
        for (id, stints) in &mut self.history.stints {
            if let Some(last) = stints.last_mut().filter(|last| last.is_deferred) {
                *last = Stint { since, is_deferred: false, ..*last };
                self.ledger.review_unit(id);
                self.reports.review_unit(id);
            }
        }
    }
}
