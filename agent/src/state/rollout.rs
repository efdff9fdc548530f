//! The agent's part in a rollout. It keeps the content from before the rollout as a fallback, goes back to the fallback
//! on request, and lets no other unit change what is held behind the rollout's gate.

use std::collections::BTreeMap;

use spokesync_proto::{
    Commit, KeptUnit, ObjectKey, Unit, UnitChange, UnitId,
    wire::{self, Turn, staging::Gate, unit_report::Reversion},
};

use super::{
    Agent,
    model::{
        run::{Fallback, Run},
        tracked::Restraint,
    },
};

#[derive(Default)]
pub struct Staging {
    pub fallbacks: BTreeMap<UnitId, Fallback>,
    /// The result of each unit's rollback. An entry stays until the hub sets that unit again.
    pub reversions: BTreeMap<UnitId, Reversion>,
}

impl Staging {
    pub fn remembering(fallbacks: BTreeMap<UnitId, Fallback>) -> Self {
        Self { fallbacks, ..Self::default() }
    }

    /// Whether the fallback of another component of the same Delivery has this object. Components are rolled back
    /// together, so the object then returns to that component as it was.
    fn sibling_goes_back_to(&self, id: &UnitId, key: &ObjectKey) -> bool {
        let mut siblings = id.siblings_in(&self.fallbacks);
        siblings.any(|(_, fallback)| fallback.content.iter().any(|content| content.get(key).is_some()))
    }
}

fn has_objects(content: &&Unit) -> bool {
    content.object_count() > 0
}

impl Fallback {
    /// Takes note of a turn that the cluster is given. Returns false if what the cluster runs is now the better fallback.
    fn outlasts(&mut self, staging: wire::Staging) -> bool {
        let Some(turn) = staging.turn.filter(|_| staging.gate() == Gate::Open) else { return true };
        // The hub may have judged by a report that is older than the last turn.
        let has_proved_itself =
            |last: Turn| last.content == staging.healthy_content && last.revision != turn.revision;
        !self.turn.replace(turn).is_some_and(has_proved_itself)
    }

    /// Whether the cluster has taken the turn that has failed. If that is not known, it may have.
    fn is_from_before(&self, failed: Option<Turn>) -> bool {
        self.turn
            .zip(failed)
            .is_none_or(|(last, failed)| last.content == failed.content || last.revision == failed.revision)
    }
}

impl Agent {
    /// Updates the fallbacks for a batch from the hub, and carries out the batch's rollbacks. It must be called before
    /// the batch's changes take effect.
    pub(super) fn stage(&mut self, commit: &Commit) {
        let are_first = Vec::from_iter(commit.iter().map(|change| self.keep_fallback(change)));
        for (UnitChange { id, before }, is_first_change) in commit.iter().zip(are_first) {
            let earlier = before.as_ref().and_then(|before| before.content.as_ref());
            self.complete_fallback(id, earlier, is_first_change);
            self.hand_over(id, earlier);
            self.revert(id);
        }
    }

    /// Keeps the unit's earlier content as its fallback when a rollout first changes it. Returns whether this is the
    /// unit's first change in its cycle.
    fn keep_fallback(&mut self, UnitChange { id, before }: &UnitChange) -> bool {
        let after = self.receiver.units().get(id);
        let Staging { fallbacks, reversions, .. } = &mut self.staging;
        let staging = after.and_then(|unit| unit.staging);
        let is_held = after.is_some_and(|unit| unit.held);
        if !is_held {
            reversions.remove(id);
        }
        // A hold without staging says nothing about the rollout: the unit's owner may be invalid for a moment.
        let is_spent = |fallback: &mut Fallback| {
            staging.map_or(!is_held, |staging| staging.cycle != fallback.cycle || !fallback.outlasts(staging))
        };
        if fallbacks.get_mut(id).is_some_and(is_spent) {
            fallbacks.remove(id);
        }
        let earlier = before.as_ref().and_then(|before| before.content.as_ref());
        let is_first_change = !is_held
            && !fallbacks.contains_key(id)
            && after.and_then(|after| after.content.as_ref()) != earlier;
        if is_first_change && let Some(staging) = staging {
            let content = earlier.filter(has_objects).cloned();
            let run = self.runs.all.get(id);
            let fallback = Fallback {
                cycle: staging.cycle,
                turn: staging.turn,
                content,
                package: run.map(|run| run.ready_package.clone()).unwrap_or_default(),
                revision: run
                    .and_then(Run::content_terms)
                    .map(|terms| terms.revision.clone())
                    .unwrap_or_default(),
                is_partial: run.is_some_and(Run::is_partial),
                stint: self.history.revision_of(id),
            };
            fallbacks.insert(id.clone(), fallback);
        }
        is_first_change
    }

    /// Completes the unit's fallback, so that a rollback removes what the rollout has added to the cluster and nothing
    /// else.
    fn complete_fallback(&mut self, id: &UnitId, earlier: Option<&Unit>, is_first_change: bool) {
        let units = self.receiver.units();
        let fallbacks = &self.staging.fallbacks;
        let (Some(fallback), Some(KeptUnit { content: Some(content), held: false, .. })) =
            (fallbacks.get(id), units.get(id))
        else {
            return;
        };
        // A rollback removes a component that was added to a Delivery which was already on the cluster.
        let was_here = |(other, unit): (&UnitId, &KeptUnit)| {
            let before = fallbacks.get(other).map_or(&unit.content, |fallback| &fallback.content);
            before.iter().any(|content| has_objects(&content))
        };
        let was_absent =
            || earlier.is_some_and(|earlier| !has_objects(&earlier)) && id.siblings_in(units).any(was_here);
        let Some(mut kept) = fallback.content.clone().or_else(|| was_absent().then(Unit::default)) else {
            return;
        };

        // An object that has come over from another owner stays in a rollback.
        let is_inherited = |key: &ObjectKey| {
            let is_shared = |other: &UnitId| {
                units.get(other).and_then(|unit| unit.content.as_ref()?.get(key)).is_some() && other != id
            };
            let is_anothers_leftover =
                self.runs.leftover_of.get(key).is_some_and(|units| !units.contains(id));
            if is_anothers_leftover && !self.is_wanted(key) {
                return true;
            }
            let Some(tracked) = self.objects.get(key) else { return false };
            let is_delivered =
                tracked.live.as_ref().is_some_and(|live| live.stamp.is_some() && !live.deleting);
            let was_written_by_it = tracked.live.as_ref().is_some_and(|live| live.unit.as_ref() == Some(id));
            let was_anothers = match &tracked.withdrawal {
                Some(withdrawal) => withdrawal.unit != *id,
                // After a restart it is not known which unit dropped the object. That may have been an earlier revision
                // of this cycle.
                None => is_first_change && !was_written_by_it || tracked.is_wanted(),
            };
            is_delivered
                && was_anothers
                && !tracked.offers.contains_key(id)
                && !tracked.offers.keys().any(is_shared)
        };
        for (key, clause) in content.changes_since(earlier.unwrap_or(&Unit::default())) {
            if let Some(clause) = clause
                && kept.get(key).is_none()
                && is_inherited(key)
                && !self.staging.sibling_goes_back_to(id, key)
            {
                kept.put(clause.clone());
            }
        }
        self.staging.fallbacks.entry(id.clone()).and_modify(|fallback| fallback.content = Some(kept));
    }

    /// Adds what a unit has dropped to the fallbacks of the units that take it over during their rollout.
    fn hand_over(&mut self, id: &UnitId, earlier: Option<&Unit>) {
        if self.staging.fallbacks.is_empty() {
            return;
        }
        let Some(earlier) = earlier else { return };
        let content = self.receiver.units().get(id).and_then(|unit| unit.content.clone()).unwrap_or_default();
        for (key, _) in content.changes_since(earlier).filter(|(_, clause)| clause.is_none()) {
            for heir in self.objects.get(key).into_iter().flat_map(|tracked| tracked.offers.keys()) {
                if self.staging.sibling_goes_back_to(heir, key) {
                    continue;
                }
                let clause = self.receiver.units().get(heir).and_then(|unit| unit.content.as_ref()?.get(key));
                let kept =
                    self.staging.fallbacks.get_mut(heir).and_then(|fallback| fallback.content.as_mut());
                if let Some(kept) = kept
                    && kept.get(key).is_none()
                    && let Some(clause) = clause
                {
                    kept.put(clause.clone());
                    self.ledger.review_unit(heir);
                }
            }
        }
    }

    fn revert(&mut self, id: &UnitId) {
        let staging = self.receiver.units().get(id).and_then(|unit| unit.staging);
        let Some(staging) = staging.filter(|staging| staging.gate() == Gate::Revert) else { return };
        let mut fallback =
            self.staging.fallbacks.get_mut(id).filter(|fallback| fallback.is_from_before(staging.turn));
        if let Some(fallback) = fallback.as_mut().filter(|fallback| fallback.content.is_some()) {
            // The answer must stay the same when later commits give the failed turn another name.
            fallback.turn = None;
        }
        let reversion = match fallback.as_deref() {
            None => Reversion::Needless,
            Some(Fallback { content: None, .. }) => Reversion::Impossible,
            Some(fallback @ Fallback { content: Some(content), .. }) => {
                self.receiver.revert(id, content.clone(), fallback.stint);
                self.runs.all.entry(id.clone()).and_modify(|run| run.return_to(fallback));
                Reversion::Done
            }
        };
        self.staging.reversions.insert(id.clone(), reversion);
    }

    /// A unit that is to get this object, but whose rollout does not allow that yet.
    pub(super) fn gatekeeper<'a>(&'a self, key: &'a ObjectKey) -> Option<&'a UnitId> {
        self.reservations.of(key).find(|id| {
            self.receiver.units().get(*id).is_some_and(|unit| {
                Restraint::of(unit) == Restraint::Held
                    && unit.content.iter().all(|had| had.get(key).is_none())
            })
        })
    }

    /// Whether the unit's content and fallback have yet to be stored. After a crash the fallback must be known, and an
    /// outdated stored copy must not be mistaken for what the cluster runs.
    pub(super) fn awaits_its_fallback(&self, id: &UnitId) -> bool {
        let content = self.receiver.units().get(id).map(|unit| &unit.content);
        self.staging
            .fallbacks
            .get(id)
            .is_some_and(|fallback| !self.ledger.surely_has_staged(id, content, fallback))
    }
}
