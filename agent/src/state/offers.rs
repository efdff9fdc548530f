//! From what the hub says of a unit to what each of its objects is offered.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use spokesync_api::DEFAULT_PRIORITY;
use spokesync_expression::readiness::Rule;
use spokesync_proto::{Clause, KeptUnit, ObjectKey, Unit, UnitChange, UnitId, wire::Terms};

use super::{
    Agent,
    queue::Blocker,
    reports::Standing,
    run::{Departure, Run, RunRecord},
    staging::Restraint,
    tracked::{Offer, Withdrawal},
};
use crate::object::{Options, configs};

/// What of the terms bears on each object.
pub fn essence(terms: &Terms) -> Terms {
    Terms { awaited_sources: Vec::new(), may_last: false, lookups: Vec::new(), ..terms.clone() }
}

impl Agent {
    pub(super) fn restore_run(&mut self, id: UnitId, record: RunRecord, now: Instant) {
        for key in record.leftovers.clauses().map(Clause::key) {
            self.runs.leftover_of.entry(key.clone()).or_default().insert(id.clone());
        }
        self.runs.pruning.extend(
            (record.leftovers.object_count() > 0 || record.course.departure.is_some()).then(|| id.clone()),
        );
        let stored = self.receiver.units().get(&id).and_then(|unit| unit.content.as_ref());
        self.runs.all.insert(id.clone(), Run::new(record, stored, now));
        self.summon_hooks(&id);
    }

    pub(super) fn update_unit(&mut self, UnitChange { id, before }: UnitChange, now: Instant) {
        let (before, after) = (before.unwrap_or_default(), self.receiver.units().get(&id).cloned());
        self.actions.extend(self.lookups.update_unit(&id, &before, after.as_ref()));
        match after {
            Some(_) => self.reports.repeat_unit(&id),
            None => self.reports.drop_unit(&id),
        }
        if self.rehearsals.contains_key(&id)
            || after.iter().flat_map(|unit| &unit.terms).any(|terms| terms.rehearsal)
        {
            return self.update_rehearsal(&id);
        }
        let has_other_terms = self.update_run(&id, &before, after.as_ref(), now);
        let after = after.unwrap_or_default();
        let has_other_restraint = Restraint::of(&before) != Restraint::of(&after);
        let hold_changed = has_other_restraint
            || (before.held, before.remembered, &before.reserved)
                != (after.held, after.remembered, &after.reserved);
        let restraint = Restraint::of(&after);
        let (old, new) = (before.content.unwrap_or_default(), after.content.unwrap_or_default());
        if hold_changed {
            self.dirty.extend(self.queue.blocked_by(Blocker::Hub));
            // The hub drops statuses that it cannot place, as it may have done during the hold.
            new.clauses().for_each(|clause| self.reports.repeat_status(clause.key()));
        }
        for (key, clause) in new.changes_since(&old) {
            self.update_claim(&id, key, clause);
        }
        for key in new.clauses().take_while(|_| has_other_restraint).map(Clause::key) {
            let Some(tracked) = self.objects.get_mut(key) else { continue };
            tracked.offers.entry(id.clone()).and_modify(|offer| offer.restraint = restraint);
            self.dirty.extend((tracked.offers.len() > 1).then(|| key.clone()));
        }
        if has_other_terms {
            new.clauses().for_each(|clause| self.update_claim(&id, clause.key(), Some(clause)));
        }
    }

    /// Returns whether its terms have changed.
    fn update_run(&mut self, id: &UnitId, before: &KeptUnit, after: Option<&KeptUnit>, now: Instant) -> bool {
        let terms = after.and_then(|unit| unit.terms.as_deref());
        let is_new = terms.is_some() && !self.runs.all.contains_key(id);
        self.runs.all.extend(is_new.then(|| (id.clone(), Run::new(RunRecord::default(), None, now))));
        let Some(run) = self.runs.all.get_mut(id) else { return false };
        let (earlier, hooks) = (essence(&run.terms), run.hooks().to_vec());
        let was_partial = run.is_partial();
        terms.into_iter().for_each(|terms| run.set_terms(terms, now));
        let has_other_terms = !is_new && essence(&run.terms) != earlier;

        let empty = Unit::default();
        let (old, new) = (
            before.content.as_ref().unwrap_or(&empty),
            after.and_then(|unit| unit.content.as_ref()).unwrap_or(&empty),
        );
        let is_absent = |key: &ObjectKey| {
            self.kinds.get(&key.kind).is_some_and(|kind| kind.listed)
                && !self.queue.is_running(key)
                && self.objects.get(key).is_none_or(|tracked| tracked.live.is_none())
        };
        let mut taken_back = Vec::new();
        for (key, clause) in new.changes_since(old) {
            match (clause, old.get(key)) {
                // It has no say in what becomes of another's object.
                (None, Some(_)) if self.claims.is_void(key, id) => {}
                (None, Some(dropped))
                    if !dropped.is_hook() && self.claims.is_unproven(key, id) && is_absent(key) => {}
                (None, Some(dropped)) => {
                    run.drop_clause(dropped);
                    self.runs.leftover_of.entry(key.clone()).or_default().insert(id.clone());
                    self.runs.pruning.insert(id.clone());
                }
                _ => taken_back.extend(run.leftovers.get(key).is_some().then_some(key)),
            }
        }
        taken_back.iter().for_each(|key| run.take_back(key));
        match after {
            Some(unit) if !unit.held => {
                let is_reverted = Restraint::of(unit) == Restraint::Reverted;
                if !is_reverted && (was_partial || run.is_partial()) {
                    run.carry_on(old, new, now);
                }
                run.aim_at(new, is_reverted, now)
            }
            None if run.departure.is_none() => {
                run.depart(if before.remembered { Departure::Uncertain } else { Departure::Known }, now);
                self.runs.pruning.insert(id.clone());
            }
            _ => {}
        }
        let leftovers = run.leftovers.clauses().filter(|_| has_other_terms);
        self.dirty.extend(hooks.iter().chain(leftovers).map(|clause| clause.key().clone()));
        taken_back.into_iter().for_each(|key| self.runs.forget_leftover(key, id));
        self.runs.touched.insert(id.clone());
        self.reports.review_holdings();
        self.summon_hooks(id);
        has_other_terms
    }

    /// The hash of a ConfigMap or Secret that it uses has changed.
    pub(super) fn renew_offers(&mut self, key: &ObjectKey) {
        let units = Vec::from_iter(
            self.objects.get(key).into_iter().flat_map(|tracked| tracked.offers.keys().cloned()),
        );
        for id in units {
            let clause =
                self.receiver.units().get(&id).and_then(|unit| unit.content.as_ref()?.get(key)).cloned();
            clause.iter().for_each(|clause| self.update_offer(&id, key, Some(clause)));
        }
    }

    /// As if the unit had never offered it.
    pub(super) fn retract_offer(&mut self, id: &UnitId, key: &ObjectKey) {
        let tracked = self.objects.entry(key.clone()).or_default();
        let (configs, had_the_rule) = (tracked.configs(), tracked.rule_source().cloned());
        if tracked.offers.remove(id).is_some() {
            tracked.failure = None;
            self.actions.extend(self.reloads.update_user(key, &configs, &tracked.configs()));
            if tracked.is_wanted() && tracked.live.is_some() && had_the_rule.as_ref() != tracked.rule_source()
            {
                self.list_again(&key.kind);
            }
        }
    }

    pub(super) fn update_offer(&mut self, id: &UnitId, key: &ObjectKey, clause: Option<&Clause>) {
        let offer = clause.map(|clause| self.offer(id, clause));
        let tracked = self.objects.entry(key.clone()).or_default();
        tracked.failure = None;
        if let Some(earlier) = tracked.withdrawal.take() {
            self.reports.set_standing(&earlier.unit, key, Standing::Applied);
        }
        let (configs, rule) = (tracked.configs(), tracked.rule_source().cloned());
        let last = match offer.clone() {
            Some(offer) => tracked.offers.insert(id.clone(), offer),
            None => tracked.offers.remove(id),
        };
        if let Some(last) = last {
            if tracked.offers.values().all(|offer| offer.digest() != last.digest()) {
                self.ran.remove(&last.digest());
            }
            let withdrawal = Withdrawal { unit: id.clone(), forbids_pruning: last.options.forbids_pruning };
            tracked.withdrawal = (!tracked.is_wanted()).then_some(withdrawal);
        }
        self.actions.extend(self.reloads.update_user(key, &configs, &tracked.configs()));
        let sources = |handling: Option<&Arc<spokesync_proto::wire::Handling>>| {
            handling.map(|rule| (rule.ready_if.clone(), rule.failed_if.clone()))
        };
        let must_judge_again = tracked.is_wanted()
            && tracked.live.is_some()
            && sources(rule.as_ref()) != sources(tracked.rule_source());
        match offer {
            Some(Offer { clause, options, .. }) => {
                self.follow_kind_of(id, &clause, &options);
                self.actions.extend(options.is_scalable.then(|| self.autoscalers.follow()).flatten());
            }
            None => self.reports.set_standing(id, key, Standing::Applied),
        }
        if must_judge_again {
            self.list_again(&key.kind);
        }
        self.reports.repeat_status(key);
        self.dirty.insert(key.clone());
    }

    fn offer(&self, id: &UnitId, clause: &Clause) -> Offer {
        let terms = self.runs.all.get(id).map(|run| &run.terms);
        let reloads = terms.is_some_and(|terms| terms.reloads) && !clause.is_hook();
        let identity = self.runs.identity(id);
        let configs = if reloads { configs::configs_of(&clause.manifest) } else { BTreeSet::new() };
        let configs = BTreeSet::from_iter(configs.into_iter().map(|key| (key, identity.clone())));
        let hash = self.reloads.hash(&configs);
        let stamped =
            hash.filter(|_| !configs.is_empty()).and_then(|hash| configs::stamped(&clause.manifest, hash));
        let rule = clause.handling.as_ref().filter(|handling| !handling.ready_if.is_empty());
        Offer {
            clause: Clause {
                manifest: stamped.map_or_else(|| clause.manifest.clone(), Arc::new),
                ..clause.clone()
            },
            options: Options::of(&clause.manifest),
            priority: terms.map_or(DEFAULT_PRIORITY, |terms| terms.priority),
            identity,
            is_of_a_binding: terms.is_none(),
            restraint: self.receiver.units().get(id).map(Restraint::of).unwrap_or_default(),
            rule: rule.map(|rule| Arc::new(Rule::compile(&rule.ready_if, &rule.failed_if))),
            lacks_its_stamp: hash.is_none(),
            configs,
        }
    }
}
