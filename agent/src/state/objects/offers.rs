//! Turns what the hub says of a unit into an offer for each of the unit's objects.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use litemap::LiteMap;
use spokesync_api::DEFAULT_PRIORITY;
use spokesync_expression::readiness::Rule;
use spokesync_proto::{Clause, KeptUnit, ObjectKey, Unit, UnitChange, UnitId, wire::Terms};
use spokesync_runtime::identity;

use super::expiring::failure_of;
use crate::{
    object::{Options, configs},
    state::{
        Agent,
        model::{
            terms::release_in,
            tracked::{ObjectState, Offer, Restraint, Withdrawal},
        },
    },
};

/// Whether the hub has no other content on its way for the unit.
pub fn is_at_rest(unit: &KeptUnit) -> bool {
    !unit.held && unit.terms.as_ref().is_none_or(|terms| terms.awaited_sources.is_empty())
}

fn reserves_next(unit: &KeptUnit) -> bool {
    unit.held && unit.terms.as_ref().is_some_and(|terms| terms.reserves_next)
}

/// See `Offer::is_outgoing`.
fn is_outgoing(unit: &KeptUnit, key: &ObjectKey) -> bool {
    reserves_next(unit) && !unit.reserved.objects.contains(key)
}

fn with(content: Option<&Unit>, carried: &Unit) -> Unit {
    let mut combined = content.cloned().unwrap_or_default();
    for clause in carried.clauses() {
        combined.put(clause.clone());
    }
    combined
}

impl Agent {
    /// Takes in a change to one unit. Returns whether what the hub holds or reserves has changed.
    pub(crate) fn update_unit(&mut self, UnitChange { id, before }: UnitChange, now: Instant) -> bool {
        let before = before.unwrap_or_default();
        let after = self.receiver.units().get(&id).cloned();
        self.actions.extend(self.lookups.update_unit(&id, &before, after.as_ref()));
        match after {
            Some(_) => self.reports.repeat_unit(&id),
            None => self.reports.drop_unit(&id),
        }
        if self.dry_runs.contains_key(&id)
            || after.iter().flat_map(|unit| &unit.terms).any(|terms| terms.rehearsal)
        {
            self.update_dry_runs(&id);
            return false;
        }
        self.ledger.review_unit(&id);
        self.reservations.update(&id, &before, after.as_ref());
        let has_other_terms = self.update_run(&id, &before, after.as_ref(), now);
        let after = after.unwrap_or_default();
        let restraint = Restraint::of(&after);
        let has_other_restraint = Restraint::of(&before) != restraint;
        let hold_changed = has_other_restraint
            || (before.held, before.remembered, &before.reserved)
                != (after.held, after.remembered, &after.reserved);
        let content = after.content.clone().unwrap_or_default();
        let carried = self.runs.all.get_mut(&id).map(|run| (run.carry(&content), run.carried.clone()));
        let (was_carried, carried) = carried.unwrap_or_default();
        let old = with(before.content.as_ref(), &was_carried);
        let new = with(Some(&content), &carried);
        if hold_changed {
            // The hub drops statuses that it cannot place, as it may have done during the hold.
            for clause in new.clauses() {
                self.reports.repeat_status(clause.key());
            }
        }
        for (key, clause) in new.changes_since(&old) {
            self.update_unverified_offer(&id, key, clause);
        }
        if has_other_restraint || reserves_next(&before) || reserves_next(&after) {
            for key in new.clauses().map(Clause::key) {
                let Some(tracked) = self.objects.get_mut(key) else { continue };
                if let Some(offer) = tracked.offers.get_mut(&id) {
                    offer.restraint = restraint;
                    offer.is_outgoing = is_outgoing(&after, key);
                }
                if tracked.offers.len() > 1 {
                    self.dirty.insert(key.clone());
                }
            }
        }
        if has_other_terms || before.owns != after.owns {
            for clause in new.clauses() {
                self.update_unverified_offer(&id, clause.key(), Some(clause));
            }
        }
        self.wake_objects_of(&id);
        hold_changed
    }

    /// Makes the object's offers anew, because the hash of a ConfigMap or Secret that it uses has changed.
    pub(crate) fn renew_offers(&mut self, key: &ObjectKey) {
        let units = Vec::from_iter(
            self.objects.get(key).into_iter().flat_map(|tracked| tracked.offers.keys().cloned()),
        );
        for id in units {
            let in_content = self.receiver.units().get(&id).and_then(|unit| unit.content.as_ref()?.get(key));
            let clause = in_content.or_else(|| self.runs.all.get(&id)?.carried.get(key)).cloned();
            if let Some(clause) = clause {
                self.update_offer(&id, key, Some(&clause));
            }
        }
    }

    /// Removes the unit's offer as if the unit had never made it, so that no withdrawal is recorded.
    pub(crate) fn retract_offer(&mut self, id: &UnitId, key: &ObjectKey) {
        let tracked = self.objects.entry(key.clone()).or_default();
        let configs = tracked.configs();
        let had_the_rule = tracked.rule_source().cloned();
        if tracked.offers.remove(id).is_some() {
            tracked.failure = None;
            self.actions.extend(self.reloads.update_user(key, &configs, &tracked.configs()));
            if tracked.is_wanted() && tracked.live.is_some() && had_the_rule.as_ref() != tracked.rule_source()
            {
                self.list_again(&key.kind);
            }
        }
    }

    pub(crate) fn update_offer(&mut self, id: &UnitId, key: &ObjectKey, clause: Option<&Clause>) {
        let offer = clause.map(|clause| self.offer(id, clause));
        let tracked = self.objects.entry(key.clone()).or_default();
        tracked.failure = None;
        if let Some(earlier) = tracked.withdrawal.take() {
            self.reports.set_state(&earlier.unit, key, ObjectState::Applied);
        }
        let configs = tracked.configs();
        let rule = tracked.rule_source().cloned();
        if tracked.offers.is_empty() {
            tracked.offers = LiteMap::with_capacity(1);
        }
        let last = match offer.clone() {
            Some(offer) => tracked.offers.insert(id.clone(), offer),
            None => tracked.offers.remove(id),
        };
        if let Some(last) = last {
            if tracked.offers.values().all(|offer| offer.digest() != last.digest()) {
                self.ran.remove(&last.digest());
                self.ran.remove(&failure_of(last.digest()));
            }
            let content = self.receiver.units().get(id).and_then(|unit| unit.content.as_ref());
            let has_left = last.is_of_a_binding && content.is_none_or(|content| content.object_count() == 0);
            let since = has_left.then(|| self.takers.beginning());
            let withdrawal =
                Withdrawal { unit: id.clone(), forbids_pruning: last.options.forbids_pruning, since };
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
                if options.is_scalable
                    && let Some(watch) = self.autoscalers.follow()
                {
                    self.actions.push(watch);
                }
            }
            None => self.reports.set_state(id, key, ObjectState::Applied),
        }
        if must_judge_again {
            self.list_again(&key.kind);
        }
        self.reports.repeat_status(key);
        self.dirty.insert(key.clone());
    }

    fn offer(&self, id: &UnitId, clause: &Clause) -> Offer {
        let unit = self.receiver.units().get(id);
        Offer {
            restraint: unit.map(Restraint::of).unwrap_or_default(),
            owns: unit.is_some_and(|unit| unit.owns),
            is_outgoing: unit.is_some_and(|unit| is_outgoing(unit, clause.key())),
            ..self.offer_under(self.runs.all.get(id).map(|run| &run.terms), clause)
        }
    }

    /// The offer of a unit with these terms, which no rollout restrains, and which owns nothing that it adopts.
    pub(crate) fn offer_under(&self, terms: Option<&Terms>, clause: &Clause) -> Offer {
        let reloads = terms.is_some_and(|terms| terms.reloads) && !clause.is_hook();
        let identity = terms.and_then(|terms| identity(&terms.identity));
        let configs = if reloads { configs::configs_of(&clause.manifest) } else { BTreeSet::new() };
        let configs = BTreeSet::from_iter(configs.into_iter().map(|key| (key, identity.clone())));
        let hash = self.reloads.hash(&configs);
        let stamped = match hash {
            Some(hash) if !configs.is_empty() => configs::stamped(&clause.manifest, hash),
            _ => None,
        };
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
            restraint: Restraint::Free,
            owns: false,
            release: (terms.and_then(|terms| release_in(terms, clause)))
                .map(|release| format!("{}/{}", release.namespace, release.name)),
            is_outgoing: false,
            rule: rule.map(|rule| Arc::new(Rule::compile(&rule.ready_if, &rule.failed_if))),
            lacks_its_stamp: hash.is_none(),
            configs,
        }
    }
}
