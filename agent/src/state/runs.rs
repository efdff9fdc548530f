//! Moves the runs on, and says what their order allows. It only ever holds an object back: what is
//! written, and whether it may be deleted, is decided as for any other.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Instant,
};

use spokesync_proto::{
    Clause, ObjectKey, UnitId,
    wire::{self, terms::Drift},
};
use spokesync_runtime::{Identity, identity};

use super::{
    Agent,
    kinds::Kind,
    queue::Blocker,
    run::{Departure, Run, Step, rank},
    tracked::{Offer, Tracked},
};
use crate::object::{Live, Origin, Problem};

#[derive(Default)]
pub struct Runs {
    pub all: BTreeMap<UnitId, Run>,
    /// Those of whose objects something has been heard.
    pub touched: BTreeSet<UnitId>,
    /// Those that have leftovers, or are departing.
    pub pruning: BTreeSet<UnitId>,
    pub leftover_of: BTreeMap<ObjectKey, BTreeSet<UnitId>>,
    /// No run's deadline is earlier.
    pub timer: Option<Instant>,
}

impl Runs {
    pub fn identity(&self, id: &UnitId) -> Identity {
        identity(&self.all.get(id)?.terms.identity)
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

    /// A run whose next render may want what this one has dropped.
    fn possible_taker(&self, run: &Run) -> Option<(&UnitId, &Run)> {
        let sources = run.content_terms().map_or(&[][..], |content| &content.sources);
        // A render that keeps failing must not keep another Delivery from being deleted.
        let may_want_them = |other: &Run| {
            let only_its_own = other.terms.render_failed && run.departure.is_some();
            let counts = |scope: &&String| !only_its_own || scope.starts_with("Delivery/");
            // What both have gone back from may never be rendered in full.
            let is_given_up =
                other.terms.render_failed && other.progress.is_reverted && run.progress.is_reverted;
            !is_given_up
                && other.terms.awaited_sources.iter().filter(counts).any(|scope| sources.contains(scope))
        };
        self.all.iter().find(|(_, other)| may_want_them(other))
    }

    /// What a run's removals wait for before they are even asked for.
    fn reason_to_keep(&self, run: &Run) -> Option<String> {
        match self.possible_taker(run) {
            _ if run.is_orphaning() => None,
            _ if run.terms.suspended => Some("it is suspended".into()),
            Some((id, other)) => {
                let state = if other.terms.suspended { "is suspended" } else { "has yet to be rendered" };
                Some(format!("{id} {state}, and may want its objects"))
            }
            None => (run.departure.is_none() && !run.is_complete())
                .then(|| "its new revision is not ready".into()),
        }
    }

    /// Why a run that is complete keeps what it has dropped, if that may go on for long.
    fn pruning_obstacle(&self, run: &Run) -> Option<String> {
        let (_, key) = run.remaining.last().filter(|_| run.is_complete())?;
        self.possible_taker(run).filter(|(_, taker)| taker.terms.render_failed)?;
        Some(format!("{key} is not removed yet: {}", self.reason_to_keep(run)?))
    }

    fn departing_dependant(&self, id: &UnitId) -> Option<&UnitId> {
        let needs_it = |run: &Run| {
            run.content_terms()
                .is_some_and(|content| content.needs.iter().any(|need| UnitId::from(&**need) == *id))
        };
        self.pruning.iter().find(|other| {
            *other != id && self.all.get(other).is_some_and(|run| run.departure.is_some() && needs_it(run))
        })
    }

    /// The run that must remove this leftover instead: it waits for its dependants to go, and the object
    /// for it.
    fn heir(&self, from: &UnitId, key: &ObjectKey) -> Option<UnitId> {
        let stands_in_its_way =
            |other: &ObjectKey| other == key || key.kind.is_namespace() && other.namespace == key.name;
        let waiting = self.pruning.iter().filter_map(|other| self.all.get_key_value(other));
        waiting
            .filter(|(other, _)| self.identity(other) == self.identity(from))
            .filter(|(other, run)| {
                run.step() == Some(&Step::Permit) && self.departing_dependant(other).is_some()
            })
            .find(|(_, run)| run.remaining.iter().any(|(_, other)| stands_in_its_way(other)))
            .map(|(other, _)| other.clone())
    }

    /// Returns whether any of its leftovers had an heir.
    fn bequeath(&mut self, id: &UnitId) -> bool {
        let Some(run) = self.all.get(id).filter(|run| run.step() == Some(&Step::Clear)) else { return false };
        let is_contested = |clause: &&Clause| {
            clause.key().kind.is_namespace() || self.leaving(clause.key()).nth(1).is_some()
        };
        let contested = run.leftovers.clauses().filter(|clause| !clause.is_hook()).filter(is_contested);
        let bequests = Vec::from_iter(
            contested.filter_map(|clause| Some((self.heir(id, clause.key())?, clause.clone()))),
        );
        for (heir, clause) in &bequests {
            let key = clause.key();
            self.all.entry(id.clone()).and_modify(|run| run.take_back(key));
            if self.leftover_of.entry(key.clone()).or_default().insert(heir.clone()) {
                self.all.entry(heir.clone()).and_modify(|run| run.drop_clause(clause));
            }
            self.forget_leftover(key, id);
        }
        !bequests.is_empty()
    }

    /// Whether the object may yet be wanted, so that its removal must not be asked for.
    pub fn keeps(&self, key: &ObjectKey) -> bool {
        self.leaving(key).any(|(_, run)| self.reason_to_keep(run).is_some())
    }

    /// Whether all that is to go before the object has gone.
    pub fn is_next_to_go(&self, key: &ObjectKey) -> bool {
        self.leaving(key).all(|(_, run)| {
            let own = run.leftovers.get(key).map_or(0, rank);
            let is_due = run.is_complete() || run.step() == Some(&Step::Clear) && own > 0;
            run.is_orphaning() || is_due && run.remaining.last().is_none_or(|(highest, _)| *highest <= own)
        })
    }

    /// `is_accounted_for` is whether some unit is known to have let go of it.
    pub fn orphans(&self, key: &ObjectKey, is_accounted_for: bool) -> bool {
        let may_have_had_it = |run: &Run| run.is_orphaning() && run.departure == Some(Departure::Uncertain);
        self.leaving(key).any(|(_, run)| run.is_orphaning())
            || !is_accounted_for && self.pruning.iter().filter_map(|id| self.all.get(id)).any(may_have_had_it)
    }

    /// The runs of the units that offer this content; `None` for a Binding's.
    fn offering<'a>(
        &'a self,
        tracked: &'a Tracked,
        offer: &'a Offer,
    ) -> impl Iterator<Item = (Option<&'a Run>, &'a Offer)> {
        tracked
            .offers
            .iter()
            .filter(|(_, own)| own.digest() == offer.digest())
            .map(|(id, own)| (self.all.get(id), own))
    }

    /// Content that an object has had may be restored at any time.
    pub fn is_due(&self, tracked: &Tracked, offer: &Offer) -> bool {
        self.offering(tracked, offer).any(|(run, own)| run.is_none_or(|run| run.is_open(own.clause.wave())))
            || [tracked.confirmed, tracked.live.as_ref().and_then(|live| live.stamp)]
                .contains(&Some(offer.digest()))
    }

    pub fn suspension(&self, tracked: &Tracked, offer: &Offer) -> Option<Problem> {
        let is_suspended =
            self.offering(tracked, offer).all(|(run, _)| run.is_some_and(|run| run.terms.suspended));
        is_suspended.then(|| Problem::new("Suspended", "a change to it waits, as its Delivery is suspended"))
    }

    /// The strictest mode of those that offer it. Until a run is complete, a difference is no drift.
    pub fn drift_mode(&self, tracked: &Tracked, offer: &Offer) -> Drift {
        let is_changed =
            tracked.live.as_ref().and_then(|live| live.stamp).is_some_and(|stamp| stamp != offer.digest());
        let modes = self.offering(tracked, offer).map(|(run, _)| {
            run.filter(|run| run.is_complete()).map_or(Drift::Correct, |run| run.terms.drift())
        });
        modes.min().filter(|_| !is_changed).unwrap_or(Drift::Correct)
    }
}

impl Agent {
    /// Returns whether objects have to be planned again.
    pub(super) fn advance_runs(&mut self, now: Instant) -> bool {
        if self.runs.timer.take_if(|at| *at <= now).is_some() {
            self.runs.touched.extend(
                self.runs.all.iter().filter(|(_, run)| run.deadline().is_some()).map(|(id, _)| id.clone()),
            );
        }
        let mut has_moved = false;
        for id in mem::take(&mut self.runs.touched) {
            has_moved |= self.advance(&id, now);
        }
        for id in Vec::from_iter(self.runs.pruning.iter().cloned()) {
            has_moved |= self.runs.bequeath(&id) | self.tick_off_leftovers(&id) | self.advance(&id, now);
        }
        if has_moved {
            self.ledger_outdated = true;
            self.wake_those_in_line();
        }
        has_moved
    }

    pub(super) fn wake_those_in_line(&mut self) {
        self.dirty
            .extend(self.queue.blocked_by(Blocker::Turn).chain(self.queue.blocked_by(Blocker::Revision)));
    }

    fn advance(&mut self, id: &UnitId, now: Instant) -> bool {
        let Some(run) = self.runs.all.get(id) else { return false };
        let (has_conflict, hooks) =
            (run.terms.stops_on_conflict && self.reports.has_conflict(id), run.hooks().to_vec());
        let outcome = run
            .step()
            .filter(|_| !run.terms.suspended || run.is_orphaning())
            .and_then(|step| self.outcome(id, run, step));
        let Some(run) = self.runs.all.get_mut(id) else { return false };
        let before = (run.progress, mem::replace(&mut run.has_conflict, has_conflict), run.has_timed_out);
        match outcome {
            Some(true) => run.pass(now),
            Some(false) => run.progress.hook_failed = true,
            None => {}
        }
        run.has_been_ready |= run.is_complete() && run.content_terms().is_some() && run.departure.is_none();
        run.has_timed_out |= run.deadline().is_some_and(|deadline| deadline <= now);
        self.runs.timer = self.runs.timer.into_iter().chain(run.deadline()).min();
        // A stored copy may be older than the terms that were stored with it.
        let is_confirmed = self.receiver.units().get(id).is_some_and(|unit| !unit.remembered);
        let has_new_package = is_confirmed && run.note_ready_package();
        let has_moved = has_new_package || before != (run.progress, has_conflict, run.has_timed_out);
        if has_moved {
            // Looking at the holdings takes all runs, and few of them change with progress.
            if has_new_package
                || run.departure.is_some()
                || !run.remaining.is_empty()
                || run.content_terms().is_some_and(|content| content.has_chart)
            {
                self.reports.review_holdings();
            }
            self.dirty.extend(hooks.iter().map(|clause| clause.key().clone()));
            self.reports.review_unit(id);
            self.runs.touched.insert(id.clone());
            self.summon_hooks(id);
        }
        has_moved
    }

    /// `None` while the step is under way. Only a hook can fail for good.
    fn outcome(&self, id: &UnitId, run: &Run, step: &Step) -> Option<bool> {
        let is_done = match step {
            _ if run.is_orphaning() => true,
            Step::Hook(_) if run.progress.hook_failed => false,
            Step::Hook(clause) => {
                return self
                    .live(clause.key())
                    .filter(|live| live.stamp == Some(run.hook_digest(clause)))?
                    .outcome;
            }
            Step::Sweep(clauses) => clauses.iter().all(|clause| self.is_swept(clause.key())),
            Step::Wave(wave) => {
                let content = self.receiver.units().get(id)?.content.as_ref()?;
                let is_in_it =
                    |key| content.get(key).is_some_and(|clause| clause.wave() == *wave && !clause.is_hook());
                !self.reports.unsettled(id, run.terms.stops_on_conflict).any(is_in_it)
            }
            Step::Permit => {
                self.has_picture
                    && run.remaining.iter().all(|(_, key)| {
                        self.is_gone(key)
                            || self.removals.is_permitted(key)
                            || self.live(key).is_some_and(|live| live.deleting)
                    })
                    && self.runs.reason_to_keep(run).is_none()
                    && self.runs.departing_dependant(id).is_none()
            }
            Step::Clear => run.remaining.last().is_none_or(|(rank, _)| *rank == 0),
        };
        is_done.then_some(true)
    }

    pub(super) fn live(&self, key: &ObjectKey) -> Option<&Live> {
        self.objects.get(key)?.live.as_ref()
    }

    /// Nothing of the leftover is ours to remove any longer.
    fn is_gone(&self, key: &ObjectKey) -> bool {
        let is_known =
            self.kinds.get(&key.kind).is_none_or(|kind| kind.listed) || !self.ledger.may_have_kind(&key.kind);
        self.is_wanted(key)
            || is_known
                && !self.queue.is_running(key)
                && self.live(key).is_none_or(|live| live.origin == Origin::Foreign)
    }

    fn tick_off_leftovers(&mut self, id: &UnitId) -> bool {
        let highest = |agent: &Self| agent.runs.all.get(id)?.remaining.last().cloned();
        let before = highest(self).map(|(rank, _)| rank);
        // A delete hook has yet to create its object.
        let has_hooks_to_run =
            self.runs.all.get(id).is_some_and(|run| run.departure.is_some() && !run.is_complete());
        while highest(self).is_some_and(|(rank, key)| self.is_gone(&key) && !(rank == 0 && has_hooks_to_run))
        {
            self.runs.all.get_mut(id).map(|run| run.remaining.pop_last());
        }
        let Some(run) = self.runs.all.get(id) else { return false };
        let is_over = run.remaining.is_empty()
            && run.departure.is_none_or(|departure| run.is_complete() && self.has_found_all(run, departure));
        if run.departure.is_some() {
            self.reports.review_holdings();
        }
        if is_over {
            self.finish_pruning(id);
        }
        is_over || before != highest(self).map(|(rank, _)| rank)
    }

    /// An object that nobody is known to have had would be deleted once the run is forgotten.
    fn has_found_all(&self, run: &Run, departure: Departure) -> bool {
        let is_accounted_for =
            |(key, tracked): (&ObjectKey, &Tracked)| tracked.is_wanted() || self.is_accounted_for(key);
        departure == Departure::Known
            || !run.terms.orphans
            || self
                .kinds
                .iter()
                .all(|(name, Kind { listed, .. })| *listed || !self.ledger.may_have_kind(name))
                && self.objects.iter().all(is_accounted_for)
    }

    pub(super) fn is_accounted_for(&self, key: &ObjectKey) -> bool {
        self.objects.get(key).is_some_and(|tracked| tracked.withdrawal.is_some())
            || self.runs.leftover_of.contains_key(key)
    }

    fn finish_pruning(&mut self, id: &UnitId) {
        self.runs.pruning.remove(id);
        let Some(run) = self.runs.all.get_mut(id) else { return };
        let leftovers = mem::take(&mut run.leftovers);
        run.last_pruned =
            u32::try_from(leftovers.object_count()).ok().filter(|count| *count > 0).or(run.last_pruned);
        if run.departure.is_some() {
            self.runs.all.remove(id);
        }
        leftovers.clauses().map(Clause::key).for_each(|key| self.runs.forget_leftover(key, id));
        self.reports.review_unit(id);
        self.reports.review_holdings();
    }

    /// The runs that have something on the cluster, or may have.
    pub(super) fn substantial_runs(&self) -> impl Iterator<Item = (&UnitId, &Run)> {
        self.runs
            .all
            .iter()
            .filter(|(id, run)| run.content_terms().is_some() || self.runs.pruning.contains(id))
    }

    pub(super) fn holdings(&self) -> wire::Holdings {
        let holding = |(id, run): (&UnitId, &Run)| {
            let chart = run.content_terms().filter(|content| content.has_chart);
            wire::Holding {
                unit: id.to_string(),
                has_been_ready: run.has_been_ready && chart.is_some(),
                install_inputs: chart.map(|content| content.install_inputs.clone()).unwrap_or_default(),
                orphans: self.ledger.stored_run(id).is_some_and(|stored| stored.terms.orphans),
                departing: run.departure.is_some(),
                package: run.content_terms().map(|content| content.package.clone()).unwrap_or_default(),
                // An upgrade that went on from what is not stored could be taken back by a crash.
                ready_package: self
                    .ledger
                    .stored_run(id)
                    .map(|stored| stored.course.ready_package.clone())
                    .unwrap_or_default(),
                obstacle: run
                    .departure
                    .map_or_else(|| self.runs.pruning_obstacle(run), |_| self.departure_obstacle(id, run))
                    .unwrap_or_default(),
            }
        };
        // Such a run stays only so that what it may have had is released, which the hub need not await.
        let lingers = |run: &Run| run.is_orphaning() && run.is_complete() && run.remaining.is_empty();
        wire::Holdings {
            units: self.substantial_runs().filter(|(_, run)| !lingers(run)).map(holding).collect(),
        }
    }

    /// Only once it has failed or timed out, as it would otherwise change with each object.
    fn departure_obstacle(&self, id: &UnitId, run: &Run) -> Option<String> {
        let key = run.hooks().first().map(Clause::key).or(run.remaining.last().map(|(_, key)| key));
        let tracked = key.and_then(|key| self.objects.get(key));
        let refusal = tracked.and_then(|tracked| Some(tracked.failure.as_ref()?.problem.message.clone()));
        let blockers = || {
            tracked?
                .live
                .as_ref()
                .filter(|live| live.deleting && run.has_timed_out)
                .map(|live| super::plan::terminating(live).message)
        };
        let cause =
            run.progress.hook_failed.then(|| "this hook has failed".into()).or(refusal).or_else(blockers);
        let waiting = || {
            self.runs
                .reason_to_keep(run)
                .or_else(|| self.runs.departing_dependant(id).map(|other| format!("{other} goes first")))
        };
        key.zip(cause)
            .map(|(key, cause)| format!("{key}: {cause}"))
            .or_else(|| run.has_timed_out.then(waiting)?)
    }
}
