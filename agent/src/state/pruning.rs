//! When, and in which order, what a run has dropped may go.

use std::mem;

use spokesync_proto::{Clause, ObjectKey, UnitId, wire::Terms};

use super::{
    Agent,
    kinds::Kind,
    run::{Departure, Run, Step, rank},
    runs::Runs,
    tracked::Tracked,
};
use crate::object::Origin;

impl Runs {
    /// A run whose next render may want what this one has dropped.
    pub fn possible_taker(&self, run: &Run) -> Option<(&UnitId, &Run)> {
        let sources = run.content_terms().map_or(&[][..], |content| &content.sources);
        let may_want_them = |Terms { awaited_sources, may_last, suspended, .. }: &Terms| {
            let shared = || awaited_sources.iter().filter(|scope| sources.contains(scope));
            let is_a_sibling = shared().any(|scope| scope.starts_with("Delivery/"));
            match may_last {
                // A wait without end must not keep another Delivery from being deleted.
                true if run.departure.is_some() => is_a_sibling,
                // What its Delivery has gone back from may never be rendered in full.
                true if run.progress.is_reverted && is_a_sibling && !suspended => false,
                _ => shared().next().is_some(),
            }
        };
        self.all.iter().find(|(_, other)| may_want_them(&other.terms))
    }

    /// What a run's removals wait for before they are even asked for.
    pub fn reason_to_keep(&self, run: &Run) -> Option<String> {
        match self.possible_taker(run) {
            _ if run.is_orphaning() => None,
            _ if run.terms.suspended => Some("it is suspended".into()),
            Some((id, other)) => {
                let state = if other.terms.suspended { "is suspended" } else { "has yet to arrive" };
                Some(format!("{id} {state}, and may want its objects"))
            }
            None => (run.departure.is_none() && !run.is_complete())
                .then(|| "its new revision is not ready".into()),
        }
    }

    pub fn departing_dependant(&self, id: &UnitId) -> Option<&UnitId> {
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
    pub fn bequeath(&mut self, id: &UnitId) -> bool {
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
}

impl Agent {
    /// Nothing of the leftover is ours to remove any longer.
    pub(super) fn is_gone(&self, key: &ObjectKey) -> bool {
        let is_known =
            self.kinds.get(&key.kind).is_none_or(|kind| kind.listed) || !self.ledger.may_have_kind(&key.kind);
        self.is_wanted(key)
            || is_known
                && !self.queue.is_running(key)
                && self.live(key).is_none_or(|live| live.origin == Origin::Foreign)
    }

    pub(super) fn tick_off_leftovers(&mut self, id: &UnitId) -> bool {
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
}
