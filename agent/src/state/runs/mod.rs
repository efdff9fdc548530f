//! Advances the runs, and says which writes their order allows. A run plans its hooks itself. Of any other object it
//! can hold back a write, and its terms can turn off the repair of drift, or leave the object in place when it would be
//! deleted. All else is decided as for an object without a run.

pub mod holdings;
pub mod hooks;
pub mod pruning;
pub mod releases;
mod updates;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Instant,
};

use spokesync_api::Reason;
use spokesync_proto::{Clause, ObjectKey, UnitId, wire::terms::Drift};
use spokesync_runtime::{Identity, identity};

use super::{
    Agent,
    model::{
        queue::Blocker,
        run::{Rank, Run},
        steps::Step,
        tracked::{Offer, Tracked},
    },
};
use crate::object::{Live, Problem};

#[derive(Default)]
pub struct Runs {
    pub all: BTreeMap<UnitId, Run>,
    /// The runs to look at again, because there is news about their objects.
    pub touched: BTreeSet<UnitId>,
    /// The runs that have leftovers, or are departing.
    pub pruning: BTreeSet<UnitId>,
    pub leftover_of: BTreeMap<ObjectKey, BTreeSet<UnitId>>,
    /// The pruning units that are being uninstalled, and wait for their dependants to go.
    pub awaiting_dependants: BTreeSet<UnitId>,
    /// `awaiting_dependants` has gained a run, which may be in the way of any other run.
    pub has_new_heirs: bool,
    /// The pruning runs that must see every object accounted for before they end. See `has_found_all`.
    pub searching: BTreeSet<UnitId>,
    /// The departing runs of tenants.
    pub of_tenants: BTreeSet<UnitId>,
    /// When to check the runs' deadlines next. No run's deadline is earlier.
    pub timer: Option<Instant>,
}

impl Runs {
    pub fn identity(&self, id: &UnitId) -> Identity {
        identity(&self.all.get(id)?.terms.identity)
    }

    /// Has all pruning runs looked at again, after an event on which any removal may depend.
    pub fn touch_pruning(&mut self) {
        self.touched.extend(self.pruning.iter().cloned());
    }

    pub fn leaving<'a>(
        &'a self,
        key: &ObjectKey,
    ) -> impl Iterator<Item = (&'a UnitId, &'a Run)> + Clone + use<'a> {
        self.leftover_of.get(key).into_iter().flatten().filter_map(|id| self.all.get_key_value(id))
    }

    pub fn forget_leftover(&mut self, key: &ObjectKey, id: &UnitId) {
        if self.leftover_of.get_mut(key).is_some_and(|units| units.remove(id) && units.is_empty()) {
            self.leftover_of.remove(key);
        }
    }

    /// The offers that have the same content as `offer`, each with its unit's run. A Binding's unit has `None` for a
    /// run.
    fn offering<'a>(
        &'a self,
        tracked: &'a Tracked,
        offer: &'a Offer,
    ) -> impl Iterator<Item = (Option<&'a Run>, &'a Offer)> {
        tracked
            .offers
            .iter()
            .filter(|(_, candidate)| candidate.digest() == offer.digest())
            .map(|(id, candidate)| (self.all.get(id), candidate))
    }

    /// Whether the order of the runs allows this offer to be written. Content that the object has had may be restored
    /// at any time.
    pub fn is_due(&self, tracked: &Tracked, offer: &Offer) -> bool {
        let is_its_turn = |run: &Run, clause: &Clause| {
            run.is_open(clause.wave()) || run.has_no_steps_left() && run.carried.get(clause.key()).is_some()
        };
        self.offering(tracked, offer)
            .any(|(run, offer)| run.is_none_or(|run| is_its_turn(run, &offer.clause)))
            || [tracked.confirmed, tracked.live.as_ref().and_then(|live| live.stamp)]
                .contains(&Some(offer.digest()))
    }

    pub fn suspension(&self, tracked: &Tracked, offer: &Offer) -> Option<Problem> {
        let is_suspended =
            self.offering(tracked, offer).all(|(run, _)| run.is_some_and(|run| run.terms.suspended));
        is_suspended
            .then(|| Problem::new(Reason::Suspended, "a change to it waits, as its Delivery is suspended"))
    }

    /// The strictest drift mode among the units that offer this content. While a run is applying, a difference does not
    /// count as drift, and is always corrected.
    pub fn drift_mode(&self, tracked: &Tracked, offer: &Offer) -> Drift {
        let stamp = tracked.live.as_ref().and_then(|live| live.stamp);
        let is_changed = stamp.is_some_and(|stamp| stamp != offer.digest());
        if is_changed || tracked.must_be_claimed(offer) {
            return Drift::Correct;
        }
        let modes = self.offering(tracked, offer).map(|(run, offer)| {
            match run {
                Some(run) if !run.has_no_steps_left() => Drift::Correct,
                Some(_) if offer.options.tolerates_drift && tracked.live.is_some() => Drift::Disabled,
                Some(run) => run.terms.drift(),
                // A policy's unit has no run, so the stamp says whether its content has been applied.
                None if offer.options.tolerates_drift && stamp.is_some() => Drift::Disabled,
                None => Drift::Correct,
            }
        });
        modes.min().unwrap_or(Drift::Correct)
    }
}

impl Agent {
    /// Advances each run that has news or has reached its deadline. Returns whether objects have to be planned again.
    pub(crate) fn advance_runs(&mut self, now: Instant) -> bool {
        if self.runs.timer.take_if(|at| *at <= now).is_some() {
            for (id, run) in &self.runs.all {
                match run.deadline() {
                    Some(deadline) if deadline <= now => drop(self.runs.touched.insert(id.clone())),
                    deadline => self.runs.timer = self.runs.timer.into_iter().chain(deadline).min(),
                }
            }
        }
        self.runs.touched.extend(self.runs.searching.iter().cloned());
        if mem::take(&mut self.runs.has_new_heirs) {
            self.runs.touch_pruning();
        }
        let mut any_has_moved = false;
        for id in mem::take(&mut self.runs.touched) {
            let mut has_moved = self.runs.pruning.contains(&id) && self.advance_pruning(&id);
            has_moved |= self.advance(&id, now);
            if has_moved {
                self.ledger.review_unit(&id);
                self.wake_objects_of(&id);
                self.runs.touched.insert(id);
                any_has_moved = true;
            }
        }
        any_has_moved || self.runs.has_new_heirs || !self.runs.touched.is_empty()
    }

    /// Marks as dirty the objects that wait for this unit's run.
    pub(crate) fn wake_objects_of(&mut self, id: &UnitId) {
        let content = self.receiver.units().get(id).and_then(|unit| unit.content.as_ref());
        let to_prune = self.runs.all.get(id).map(|run| &run.to_prune);
        let keys = content.into_iter().chain(to_prune).flat_map(|unit| unit.clauses()).map(Clause::key);
        let waits =
            |key: &&ObjectKey| matches!(self.queue.blocker(key), Some(Blocker::Turn | Blocker::Revision));
        self.dirty.extend(keys.filter(waits).cloned());
    }

    fn advance(&mut self, id: &UnitId, now: Instant) -> bool {
        let Some(run) = self.runs.all.get(id) else { return false };
        let has_conflict = run.terms.stops_on_conflict && self.reports.has_conflict(id);
        let hooks = run.hooks().to_vec();
        let outcome = match run.step() {
            Some(step) if !run.terms.suspended || run.is_orphaning() => self.outcome(id, run, step),
            _ => None,
        };
        let skips_hooks = outcome.is_some() && run.step() == Some(&Step::Permit) && self.lives_on(id, run);
        let Some(run) = self.runs.all.get_mut(id) else { return false };
        let was_inheriting = run.is_inheriting();
        let before = (run.progress, mem::replace(&mut run.has_conflict, has_conflict), run.has_timed_out);
        run.progress.skips_hooks |= skips_hooks;
        match outcome {
            Some(true) => run.pass(now),
            Some(false) => run.progress.hook_failed = true,
            None => {}
        }
        run.has_been_ready |= run.is_complete() && run.content_terms().is_some() && run.departure.is_none();
        run.note_installed();
        run.has_timed_out |= run.deadline().is_some_and(|deadline| deadline <= now);
        self.runs.timer = self.runs.timer.into_iter().chain(run.deadline()).min();
        // A stored copy may be older than the terms that were stored with it.
        let is_confirmed = self.receiver.units().get(id).is_some_and(|unit| !unit.remembered);
        let has_new_package = is_confirmed && run.note_ready_package();
        let has_moved = has_new_package
            || was_inheriting != run.is_inheriting()
            || before != (run.progress, has_conflict, run.has_timed_out);
        if has_moved {
            self.reports.review_holding(id);
            self.dirty.extend(hooks.iter().map(|clause| clause.key().clone()));
            self.reports.review_unit(id);
            self.summon_hooks(id);
        }
        has_moved
    }

    /// Whether the step has succeeded, or `None` while it is under way. Only a hook can fail for good.
    fn outcome(&self, id: &UnitId, run: &Run, step: &Step) -> Option<bool> {
        let is_done = match step {
            _ if run.is_orphaning() => true,
            Step::Hook(_) | Step::Sweep(_) if run.progress.skips_hooks => true,
            Step::Hook(_) if run.progress.hook_failed => false,
            Step::Hook(clause) => {
                if !self.hook_outcome(run, clause)? {
                    return Some(false);
                }
                !run.ends_a_wave() || self.is_wave_done(id, run, clause.wave())
            }
            Step::Open(_) => true,
            Step::Inherit(clauses) => clauses.iter().all(|clause| self.is_inherited(clause)),
            Step::Sweep(clauses) => clauses.iter().all(|clause| self.is_swept(clause)),
            Step::Wave(wave) => self.is_wave_done(id, run, *wave),
            Step::Permit => {
                self.has_desired_state
                    && run.remaining.iter().all(|(_, key)| {
                        self.is_gone(key)
                            || self.removals.is_permitted(key) && !self.is_reserved_by_name(key)
                            || self.live(key).is_some_and(|live| live.deleting)
                    })
                    && self.reason_to_keep(id, run).is_none()
                    && self.runs.departing_dependant(id).is_none()
            }
            Step::Clear => run.remaining.last().is_none_or(|(rank, _)| *rank <= Rank::Hook),
        };
        is_done.then_some(true)
    }

    fn is_wave_done(&self, id: &UnitId, run: &Run, wave: u32) -> bool {
        let Some(content) = self.receiver.units().get(id).and_then(|unit| unit.content.as_ref()) else {
            return false;
        };
        let is_in_it =
            |key| content.get(key).is_some_and(|clause| clause.wave() == wave && !clause.is_hook());
        !self.reports.unsettled(id, run.terms.stops_on_conflict).any(is_in_it)
    }

    pub(crate) fn live(&self, key: &ObjectKey) -> Option<&Live> {
        self.objects.get(key)?.live.as_ref()
    }
}
