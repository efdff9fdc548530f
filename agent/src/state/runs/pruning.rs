//! When, and in which order, the objects that a run has dropped may be removed.

use std::mem;

use spokesync_proto::{Clause, ObjectKey, UnitId};

use super::Runs;
use crate::{
    object::Origin,
    state::{
        Agent,
        model::{
            run::{Rank, Run, Uninstall},
            steps::Step,
            tracked::Tracked,
        },
        objects::{kinds::Kind, offers::is_at_rest, takers::arrivals},
    },
};

/// Why a removal is not even asked for yet.
pub struct Reprieve {
    pub reason: String,
    /// The wait will not end by itself.
    pub may_last: bool,
}

impl Runs {
    pub fn departing_dependant<'a>(&'a self, id: &'a UnitId) -> Option<&'a UnitId> {
        let needs_it = |run: &Run| {
            run.content_terms()
                .is_some_and(|content| content.needs.iter().any(|need| UnitId::from(&**need) == *id))
        };
        let is_departing =
            |other: &UnitId, run: &Run| run.departure.is_some() && self.pruning.contains(other);
        id.siblings_in(&self.all)
            .find(|(other, run)| is_departing(other, run) && needs_it(run))
            .map(|(other, _)| other)
    }

    /// The run that must remove this leftover in place of `from`. That run waits for its dependants to go, and the
    /// object has to wait for that run: it is one of the run's leftovers too, or is the Namespace of one.
    fn heir(&self, from: &UnitId, key: &ObjectKey) -> Option<UnitId> {
        let stands_in_its_way =
            |other: &ObjectKey| other == key || key.kind.is_namespace() && other.namespace == key.name;
        let waiting = self.awaiting_dependants.iter().filter_map(|other| self.all.get_key_value(other));
        waiting
            .filter(|(other, _)| self.identity(other) == self.identity(from))
            .filter(|(other, run)| self.awaits_dependants(other, run))
            .find(|(_, run)| run.remaining.iter().any(|(_, other)| stands_in_its_way(other)))
            .map(|(other, _)| other.clone())
    }

    fn awaits_dependants(&self, id: &UnitId, run: &Run) -> bool {
        run.step() == Some(&Step::Permit) && self.departing_dependant(id).is_some()
    }

    /// Hands each of the run's leftovers to its heir, if it has one. Returns each heir with the clause that it has got.
    fn bequeath(&mut self, id: &UnitId) -> Vec<(UnitId, Clause)> {
        let may_have_heirs = |run: &&Run| run.has_reached_clearing() && !self.awaiting_dependants.is_empty();
        let Some(run) = self.all.get(id).filter(may_have_heirs) else { return Vec::new() };
        let is_contested = |clause: &&Clause| {
            clause.key().kind.is_namespace() || self.leaving(clause.key()).nth(1).is_some()
        };
        let contested = run.to_prune.clauses().filter(|clause| !clause.is_hook()).filter(is_contested);
        let handed_over = Vec::from_iter(
            contested.filter_map(|clause| Some((self.heir(id, clause.key())?, clause.clone()))),
        );
        for (heir, clause) in &handed_over {
            let key = clause.key();
            self.all.entry(id.clone()).and_modify(|run| run.take_back(key));
            if self.leftover_of.entry(key.clone()).or_default().insert(heir.clone()) {
                self.all.entry(heir.clone()).and_modify(|run| run.drop_clause(clause));
            }
            self.forget_leftover(key, id);
        }
        handed_over
    }

    /// Whether all that is to be removed before the object has gone.
    pub fn is_next_to_go(&self, key: &ObjectKey) -> bool {
        self.leaving(key).all(|(_, run)| {
            let rank = run.to_prune.get(key).map_or(Rank::Hook, |clause| run.rank(clause));
            let is_due = run.is_complete() || run.step() == Some(&Step::Clear) && rank > Rank::Hook;
            run.is_orphaning() || is_due && run.remaining.last().is_none_or(|(highest, _)| *highest <= rank)
        })
    }

    /// Whether the object is to be orphaned and not deleted. `is_accounted_for` is whether some unit is known to have
    /// dropped the object. `writer` is the unit that the object's stamp names.
    pub fn orphans(&self, key: &ObjectKey, is_accounted_for: bool, writer: Option<&UnitId>) -> bool {
        let is_sought = writer.map_or(!self.searching.is_empty(), |writer| self.searching.contains(writer));
        self.leaving(key).any(|(_, run)| run.is_orphaning()) || !is_accounted_for && is_sought
    }
}

impl Agent {
    /// Looks in these scopes for a unit that may want what a change has dropped, and returns the reason to wait for it.
    /// `since` is the count of setbacks when that change began. Only units that `counts` accepts are considered.
    fn taker(
        &self,
        scopes: &[String],
        since: u64,
        counts: impl Fn(&UnitId, &Run) -> bool,
    ) -> Option<Reprieve> {
        let takers = scopes.iter().flat_map(|scope| self.takers.holding(scope, since));
        let (id, taker) =
            takers.filter_map(|id| self.runs.all.get_key_value(id)).find(|(id, taker)| counts(id, taker))?;
        let state = if taker.terms.suspended { "is suspended" } else { "has yet to arrive" };
        Some(Reprieve {
            reason: format!("{id} {state}, and may want its objects"),
            may_last: taker.terms.may_last,
        })
    }

    /// What a run's removals wait for before they are even asked for.
    pub(crate) fn reason_to_keep(&self, id: &UnitId, run: &Run) -> Option<Reprieve> {
        if run.is_orphaning() {
            return None;
        }
        if run.terms.suspended {
            return Some(Reprieve { reason: "it is suspended".into(), may_last: true });
        }
        let mut scopes = run.content_terms().map(|content| content.sources.clone()).unwrap_or_default();
        if run.step() == Some(&Step::Permit) {
            scopes.extend([arrivals(""), arrivals(&run.terms.identity)]);
        }
        // The revision from which the Delivery was rolled back may never be rendered in full, so it is not waited for.
        let is_given_up = |other: &UnitId, taker: &Run| {
            let is_of_its_delivery = other == id || id.is_sibling_of(other);
            run.progress.is_reverted && is_of_its_delivery && taker.terms.may_last && !taker.terms.suspended
        };
        let since = run.since.unwrap_or(self.takers.setback_count());
        if let Some(reprieve) = self.taker(&scopes, since, |other, taker| !is_given_up(other, taker)) {
            return Some(reprieve);
        }
        let is_unready = run.departure.is_none() && !run.is_complete();
        is_unready
            .then(|| Reprieve { reason: "its new revision is not ready".into(), may_last: run.is_partial() })
    }

    /// Why the object may yet be wanted, so that its removal must not be asked for.
    pub(crate) fn reprieve(&self, key: &ObjectKey) -> Option<Reprieve> {
        self.runs
            .leaving(key)
            .find_map(|(id, run)| self.reason_to_keep(id, run))
            .or_else(|| self.taker(&[arrivals("")], self.binding_left_at(key)?, |_, _| true))
            .or_else(|| self.taker_of_a_stray(key))
    }

    /// Looks for a taker of an object that no unit is known to have dropped. After a crash, the stored copy of a unit
    /// can lack an object that the unit had just gained. Nothing then says which change has dropped the object, so
    /// every taker in the scopes of its writer counts.
    fn taker_of_a_stray(&self, key: &ObjectKey) -> Option<Reprieve> {
        let writer = self.live(key)?.unit.as_ref()?;
        if self.is_accounted_for(key) {
            return None;
        }
        self.taker(&self.runs.all.get(writer)?.content_terms()?.sources, 0, |_, _| true)
    }

    /// The object's `Withdrawal::since`. After a restart, only the earliest value among all held removals is known.
    pub(crate) fn binding_left_at(&self, key: &ObjectKey) -> Option<u64> {
        match &self.objects.get(key)?.withdrawal {
            Some(withdrawal) => withdrawal.since,
            None if self.is_accounted_for(key) => None,
            None => self.bindings_left_at,
        }
    }

    /// Hands the run's leftovers to their heirs, and ticks off the leftovers that have gone. Returns whether the run
    /// has made progress.
    pub(crate) fn advance_pruning(&mut self, id: &UnitId) -> bool {
        let handed_over = self.runs.bequeath(id);
        for (heir, clause) in &handed_over {
            self.ledger.review_unit(heir);
            self.runs.touched.insert(heir.clone());
            self.dirty.insert(clause.key().clone());
        }
        let has_moved = self.tick_off_leftovers(id);
        self.classify(id);
        has_moved || !handed_over.is_empty()
    }

    /// Updates the run's membership of `awaiting_dependants`, `searching` and `of_tenants`, which are subsets of the
    /// pruning runs.
    pub(crate) fn classify(&mut self, id: &UnitId) {
        let runs = &mut self.runs;
        let run = if runs.pruning.contains(id) { runs.all.get(id) } else { None };
        let awaits_dependants = run.is_some_and(|run| runs.awaits_dependants(id, run));
        let is_searching =
            run.is_some_and(|run| run.is_orphaning() && run.departure == Some(Uninstall::Uncertain));
        let is_a_tenants = run.is_some_and(|run| run.departure.is_some() && !run.terms.identity.is_empty());
        // Another run may be waiting for an object that this run keeps while it awaits its dependants.
        runs.has_new_heirs |= awaits_dependants && !runs.awaiting_dependants.contains(id);
        for (set, is_in) in [
            (&mut runs.awaiting_dependants, awaits_dependants),
            (&mut runs.searching, is_searching),
            (&mut runs.of_tenants, is_a_tenants),
        ] {
            if is_in {
                set.insert(id.clone());
            } else {
                set.remove(id);
            }
        }
    }

    /// Whether nothing of this leftover remains for us to remove.
    pub(crate) fn is_gone(&self, key: &ObjectKey) -> bool {
        let is_known =
            self.kinds.get(&key.kind).is_none_or(|kind| kind.listed) || !self.ledger.may_have_kind(&key.kind);
        self.is_wanted(key)
            || is_known
                && !self.queue.is_running(key)
                && self.objects.get(key).is_none_or(|tracked| !tracked.may_have_been_created)
                && self.live(key).is_none_or(|live| live.origin == Origin::Foreign)
    }

    fn tick_off_leftovers(&mut self, id: &UnitId) -> bool {
        // The leftovers that the run carries are on offer, and would be mistaken for objects that were taken over.
        if self.runs.all.get(id).is_some_and(|run| run.carried.object_count() > 0) {
            return false;
        }
        // The objects that the run has yet to inherit would be mistaken for gone.
        if self.runs.all.get(id).is_some_and(Run::is_inheriting) {
            return false;
        }
        let highest = |agent: &Self| agent.runs.all.get(id)?.remaining.last().cloned();
        let before = highest(self).map(|(rank, _)| rank);
        // A delete hook has yet to create its object.
        let has_hooks_to_run =
            self.runs.all.get(id).is_some_and(|run| run.departure.is_some() && !run.is_complete());
        while highest(self)
            .is_some_and(|(rank, key)| self.is_gone(&key) && !(rank <= Rank::Hook && has_hooks_to_run))
        {
            if let Some(run) = self.runs.all.get_mut(id) {
                run.remaining.pop_last();
            }
        }
        let Some(run) = self.runs.all.get(id) else { return false };
        let is_over = run.remaining.is_empty()
            && run.departure.is_none_or(|departure| run.is_complete() && self.has_found_all(run, departure));
        self.reports.review_holding(id);
        if is_over {
            self.finish_pruning(id);
        }
        is_over || before != highest(self).map(|(rank, _)| rank)
    }

    /// Whether a departing run may end. A run that orphans its objects, but may not know them all, waits until every
    /// object is accounted for. An object that no unit is known to have had would be deleted once the run is forgotten.
    fn has_found_all(&self, run: &Run, departure: Uninstall) -> bool {
        let is_accounted_for =
            |(key, tracked): (&ObjectKey, &Tracked)| tracked.is_wanted() || self.is_accounted_for(key);
        if departure == Uninstall::Known || !run.terms.orphans {
            return true;
        }
        let are_kinds_known =
            self.kinds.iter().all(|(name, Kind { listed, .. })| *listed || !self.ledger.may_have_kind(name));
        are_kinds_known && self.objects.iter().all(is_accounted_for)
    }

    pub(crate) fn is_accounted_for(&self, key: &ObjectKey) -> bool {
        self.objects.get(key).is_some_and(|tracked| tracked.withdrawal.is_some())
            || self.runs.leftover_of.contains_key(key)
    }

    fn finish_pruning(&mut self, id: &UnitId) {
        self.runs.pruning.remove(id);
        let Some(run) = self.runs.all.get_mut(id) else { return };
        let to_prune = mem::take(&mut run.to_prune);
        run.forget_dropped_releases();
        run.last_pruned =
            u32::try_from(to_prune.object_count()).ok().filter(|count| *count > 0).or(run.last_pruned);
        if self.receiver.units().get(id).is_some_and(is_at_rest) {
            run.since = None;
        }
        // A departed run is kept while its unit has a fallback, because a rollback would need the run's terms.
        if run.departure.is_some() && !self.staging.fallbacks.contains_key(id) {
            self.runs.all.remove(id);
        }
        for key in to_prune.clauses().map(Clause::key) {
            self.runs.forget_leftover(key, id);
            self.dirty.insert(key.clone());
        }
        let siblings = Vec::from_iter(id.siblings_in(&self.runs.all).map(|(other, _)| other.clone()));
        self.runs
            .touched
            .extend(siblings.into_iter().filter(|other| self.runs.awaiting_dependants.contains(other)));
        self.reports.review_unit(id);
    }
}
