//! When, and in which order, what a run has dropped may go.

use std::mem;

use spokesync_proto::{Clause, ObjectKey, UnitId};

use super::Runs;
use crate::{
    object::Origin,
    state::{
        Agent,
        model::{
            run::{Rank, Run, Step, Uninstall},
            tracked::Tracked,
        },
        objects::{kinds::Kind, offers::is_at_rest, takers::arrivals},
    },
};

/// Why a removal is not even asked for yet.
pub struct Reprieve {
    pub reason: String,
    /// It will not end by itself.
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

    /// The run that must remove this leftover instead: it waits for its dependants to go, and the object
    /// for it.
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

    /// Returns the heirs of its leftovers, each with what it has got.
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

    /// Whether all that is to go before the object has gone.
    pub fn is_next_to_go(&self, key: &ObjectKey) -> bool {
        self.leaving(key).all(|(_, run)| {
            let own = run.to_prune.get(key).map_or(Rank::Hook, |clause| run.rank(clause));
            let is_due = run.is_complete() || run.step() == Some(&Step::Clear) && own > Rank::Hook;
            run.is_orphaning() || is_due && run.remaining.last().is_none_or(|(highest, _)| *highest <= own)
        })
    }

    /// `is_accounted_for` is whether some unit is known to have let go of it. `writer` is what its stamp says.
    pub fn orphans(&self, key: &ObjectKey, is_accounted_for: bool, writer: Option<&UnitId>) -> bool {
        let is_sought = writer.map_or(!self.searching.is_empty(), |writer| self.searching.contains(writer));
        self.leaving(key).any(|(_, run)| run.is_orphaning()) || !is_accounted_for && is_sought
    }
}

impl Agent {
    /// A unit in one of these scopes that may want what a change, which began at this count, has dropped.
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
        // What its Delivery has gone back from may never be rendered in full.
        let is_given_up = |other: &UnitId, taker: &Run| {
            let is_of_its_delivery = other == id || id.is_sibling_of(other);
            run.progress.is_reverted && is_of_its_delivery && taker.terms.may_last && !taker.terms.suspended
        };
        let since = run.since.unwrap_or(self.takers.setback_count());
        self.taker(&scopes, since, |other, taker| !is_given_up(other, taker)).or_else(|| {
            let is_unready = run.departure.is_none() && !run.is_complete();
            is_unready.then(|| Reprieve {
                reason: "its new revision is not ready".into(),
                may_last: run.is_partial(),
            })
        })
    }

    /// Why the object may yet be wanted, so that its removal must not be asked for.
    pub(crate) fn reprieve(&self, key: &ObjectKey) -> Option<Reprieve> {
        self.runs
            .leaving(key)
            .find_map(|(id, run)| self.reason_to_keep(id, run))
            .or_else(|| self.taker(&[arrivals("")], self.binding_left_at(key)?, |_, _| true))
            .or_else(|| self.taker_of_a_stray(key))
    }

    /// After a crash, the stored copy of a unit can lack an object that the unit had just gained. Nothing then says
    /// which change has dropped it, so every taker in the scopes of its writer counts.
    fn taker_of_a_stray(&self, key: &ObjectKey) -> Option<Reprieve> {
        let writer = self.live(key)?.unit.as_ref().filter(|_| !self.is_accounted_for(key))?;
        self.taker(&self.runs.all.get(writer)?.content_terms()?.sources, 0, |_, _| true)
    }

    /// See `Withdrawal::since`. After a restart, all that is known is the earliest of them.
    pub(crate) fn binding_left_at(&self, key: &ObjectKey) -> Option<u64> {
        match &self.objects.get(key)?.withdrawal {
            Some(withdrawal) => withdrawal.since,
            None if self.is_accounted_for(key) => None,
            None => self.bindings_left_at,
        }
    }

    /// Returns whether the run has moved.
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

    /// Keeps the subsets of the pruning runs up to date.
    pub(crate) fn classify(&mut self, id: &UnitId) {
        let runs = &mut self.runs;
        let run = if runs.pruning.contains(id) { runs.all.get(id) } else { None };
        let awaits_dependants = run.is_some_and(|run| runs.awaits_dependants(id, run));
        let is_searching =
            run.is_some_and(|run| run.is_orphaning() && run.departure == Some(Uninstall::Uncertain));
        let is_a_tenants = run.is_some_and(|run| run.departure.is_some() && !run.terms.identity.is_empty());
        // Another run may be waiting for an object that this one will now keep.
        runs.has_new_heirs |= awaits_dependants && !runs.awaiting_dependants.contains(id);
        for (set, is_in) in [
            (&mut runs.awaiting_dependants, awaits_dependants),
            (&mut runs.searching, is_searching),
            (&mut runs.of_tenants, is_a_tenants),
        ] {
            if is_in {
                set.insert(id.clone())
            } else {
                set.remove(id)
            };
        }
    }
    /// Nothing of the leftover is ours to remove any longer.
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
        // What it carries is on offer, and would pass for taken over.
        if self.runs.all.get(id).is_some_and(|run| run.carried.object_count() > 0) {
            return false;
        }
        // What it has yet to inherit would pass for gone.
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
            self.runs.all.get_mut(id).map(|run| run.remaining.pop_last());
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

    /// An object that nobody is known to have had would be deleted once the run is forgotten.
    fn has_found_all(&self, run: &Run, departure: Uninstall) -> bool {
        let is_accounted_for =
            |(key, tracked): (&ObjectKey, &Tracked)| tracked.is_wanted() || self.is_accounted_for(key);
        departure == Uninstall::Known
            || !run.terms.orphans
            || self
                .kinds
                .iter()
                .all(|(name, Kind { listed, .. })| *listed || !self.ledger.may_have_kind(name))
                && self.objects.iter().all(is_accounted_for)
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
        // A rollback would need the run's terms.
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
