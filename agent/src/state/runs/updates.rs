//! Creates a unit's run, and keeps it in step with what the hub says of the unit.

use std::time::Instant;

use spokesync_proto::{Clause, KeptUnit, ObjectKey, Unit, UnitId};

use crate::state::{
    Agent,
    model::{
        run::{Run, RunRecord, Uninstall},
        terms::essence,
        tracked::Restraint,
    },
    objects::offers::is_at_rest,
};

impl Agent {
    pub(crate) fn restore_run(&mut self, id: UnitId, record: RunRecord, now: Instant) {
        for key in record.to_prune.clauses().map(Clause::key) {
            self.runs.leftover_of.entry(key.clone()).or_default().insert(id.clone());
        }
        if record.to_prune.object_count() > 0 || record.stored.departure.is_some() {
            self.runs.pruning.insert(id.clone());
        }
        let stored = self.receiver.units().get(&id).and_then(|unit| unit.content.as_ref());
        let mut run = Run::new(record, stored, now);
        run.since = run.since.or(Some(self.takers.beginning()));
        self.runs.all.insert(id.clone(), run);
        self.runs.touched.insert(id.clone());
        self.classify(&id);
        self.summon_hooks(&id);
    }

    /// Creates or updates the unit's run. Returns whether the terms that bear on the unit's objects have changed.
    pub(crate) fn update_run(
        &mut self,
        id: &UnitId,
        before: &KeptUnit,
        after: Option<&KeptUnit>,
        now: Instant,
    ) -> bool {
        let terms = after.and_then(|unit| unit.terms.as_deref());
        let is_new = terms.is_some() && !self.runs.all.contains_key(id);
        if is_new {
            self.runs.all.insert(id.clone(), Run::new(RunRecord::default(), None, now));
        }
        let Some(run) = self.runs.all.get_mut(id) else {
            self.takers.update(id, None, false);
            return false;
        };
        let earlier = essence(&run.terms);
        let hooks = run.hooks().to_vec();
        let was_partial = run.is_partial();
        if let Some(terms) = terms {
            run.set_terms(terms, now);
        }
        let has_other_terms = !is_new && essence(&run.terms) != earlier;

        // A stored copy has no terms, so the unit's stored setback stands until the hub has sent its desired state.
        if self.has_desired_state {
            self.takers.update(id, terms, run.content_terms().is_none());
        }
        let empty = Unit::default();
        let old = before.content.as_ref().unwrap_or(&empty);
        let new = after.and_then(|unit| unit.content.as_ref()).unwrap_or(&empty);
        let is_absent = |key: &ObjectKey| {
            self.kinds.get(&key.kind).is_some_and(|kind| kind.listed)
                && !self.queue.is_running(key)
                && self.objects.get(key).is_none_or(|tracked| tracked.live.is_none())
        };
        let mut taken_back = Vec::new();
        for (key, clause) in new.changes_since(old) {
            match (clause, old.get(key)) {
                // A tenant whose offer does not count has no say in what becomes of another owner's object.
                (None, Some(_)) if self.unverified.is_void(key, id) => {}
                (None, Some(dropped))
                    if !dropped.is_hook() && self.unverified.is_unproven(key, id) && is_absent(key) => {}
                // The object was never applied, and to carry it as a leftover would apply it out of turn.
                (None, Some(dropped))
                    if run.is_partial()
                        && !dropped.is_hook()
                        && is_absent(key)
                        && self.objects.get(key).is_none_or(|tracked| tracked.confirmed.is_none())
                        && !before.remembered => {}
                (None, Some(dropped)) => {
                    run.drop_clause(dropped);
                    self.runs.leftover_of.entry(key.clone()).or_default().insert(id.clone());
                    self.runs.pruning.insert(id.clone());
                }
                _ if run.to_prune.get(key).is_some() => taken_back.push(key),
                _ => {}
            }
        }
        for key in &taken_back {
            run.take_back(key);
        }
        let departs = terms.is_some_and(|terms| terms.departs);
        match after {
            Some(unit) if !departs && unit.held => {}
            Some(unit) if !departs => {
                let is_reverted = Restraint::of(unit) == Restraint::Reverted;
                if !is_reverted && (was_partial || run.is_partial()) {
                    run.carry_on(old, new, now);
                }
                run.aim_at(new, is_reverted, now)
            }
            _ if run.departure.is_none() => {
                run.depart(if before.remembered { Uninstall::Uncertain } else { Uninstall::Known }, now);
            }
            _ => {}
        }
        if after.is_some_and(|unit| !unit.held) {
            for clause in run.start_inheriting() {
                if new.get(clause.key()).is_none() {
                    run.drop_clause(&clause);
                    self.runs.leftover_of.entry(clause.key().clone()).or_default().insert(id.clone());
                    self.runs.pruning.insert(id.clone());
                }
            }
        }
        // A run that has departed is kept only for as long as its fallback is.
        if run.departure.is_some() {
            self.runs.pruning.insert(id.clone());
        }
        let is_between_contents = self.runs.pruning.contains(id) || !after.is_some_and(is_at_rest);
        run.since = if is_between_contents { run.since.or(Some(self.takers.beginning())) } else { None };
        self.dirty.extend(hooks.iter().map(|clause| clause.key().clone()));
        if has_other_terms {
            self.dirty.extend(run.to_prune.clauses().map(|clause| clause.key().clone()));
        }
        for key in taken_back {
            self.runs.forget_leftover(key, id);
        }
        self.runs.touched.insert(id.clone());
        let siblings = Vec::from_iter(id.siblings_in(&self.runs.all).map(|(other, _)| other.clone()));
        self.runs.touched.extend(siblings.into_iter().filter(|other| self.runs.pruning.contains(other)));
        self.classify(id);
        self.reports.review_holding(id);
        self.summon_hooks(id);
        has_other_terms
    }
}
