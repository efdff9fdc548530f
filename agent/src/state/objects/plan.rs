//! What to do about one wanted object, decided from the current state alone.

use std::{sync::Arc, time::Instant};

use serde_json::json;
use spokesync_api::Reason;
use spokesync_proto::{GroupKind, Manifest, ObjectKey, UnitId, wire::terms::Drift};
use spokesync_runtime::{Identity, ResourceType};

use super::{expiring::failure_of, kinds::resource_of};
use crate::{
    object::{Live, Origin, Problem, Removal, holds_data},
    state::{
        Agent,
        model::{
            io::{Apply, Cause, Operation, Task},
            queue::Blocker,
            tracked::{ObjectState, Offer, Restraint, Tracked},
        },
    },
};

#[expect(clippy::large_enum_variant, reason = "it is returned and matched, never stored")]
pub enum Step {
    /// Nothing is to be done until there is news about the object or its kind.
    Rest,
    Wait(Blocker),
    Run(Operation),
    /// The object need not be tracked: it is not wanted, and nothing of ours is left of it.
    Forget,
}

/// What a write has to wait for, and the problem to report if the wait counts as one.
pub type Obstacle = (Blocker, Option<Problem>);

impl Agent {
    /// Returns the next step for the object, and the object's state for the units that offer the chosen content.
    pub(crate) fn plan(&mut self, key: &ObjectKey, now: Instant) -> (Step, ObjectState) {
        let (Some(tracked), Some(kind)) = (self.objects.get(key), self.kinds.get(&key.kind)) else {
            return (Step::Forget, ObjectState::Applied);
        };
        if let Some(planned) = self.plan_hook(key, now) {
            if tracked.is_wanted() {
                self.removals.cancel(key);
            }
            return planned;
        }
        if !tracked.is_wanted() {
            let (step, problem) = self.plan_removal(key, now);
            return (step, problem.map_or(ObjectState::Applied, ObjectState::Failed));
        }
        self.removals.cancel(key);
        let offer = tracked.choice().cloned();
        let is_confirmed = offer.as_ref().is_some_and(|offer| tracked.confirmed == Some(offer.digest()));
        let health = tracked.health();
        let waiting = |standing| if is_confirmed { health.clone() } else { standing };
        if offer.as_ref().is_some_and(|offer| offer.options.is_skipped) {
            return (Step::Rest, ObjectState::Applied);
        }
        if offer.as_ref().is_some_and(|offer| offer.lacks_its_stamp) {
            return (Step::Rest, ObjectState::Unknown);
        }
        if let Some(offer) =
            offer.as_ref().filter(|offer| !self.runs.is_due(tracked, offer) || self.awaits_configs(offer))
        {
            // A conflict can be the reason why the object is held back, so it must still be reported during the wait.
            let conflict = tracked.forbidden_adoption(offer);
            return (Step::Wait(Blocker::Turn), conflict.map_or(ObjectState::Pending, ObjectState::Failed));
        }
        if let Some(problem) = &kind.problem {
            return (Step::Rest, ObjectState::Failed(problem.clone()));
        }
        if !kind.listed {
            return (Step::Rest, waiting(ObjectState::Unknown));
        }
        let Some((offer, unit)) = offer.zip(tracked.winner().map(|(id, _)| id.clone())) else {
            return (Step::Rest, ObjectState::Applied);
        };
        let live = tracked.live.as_ref();
        if self.ran.contains(&offer.digest()) && live.is_none_or(|live| live.deleting) {
            if self.ran.contains(&failure_of(offer.digest())) {
                let message = "it has failed, and its ttlSecondsAfterFinished has removed it";
                return (Step::Rest, ObjectState::Failed(Problem::new(Reason::Unhealthy, message)));
            }
            return (Step::Rest, ObjectState::Applied);
        }
        if let Some(live) = live.filter(|live| live.deleting) {
            return (Step::Rest, ObjectState::Failed(terminating(live)));
        }
        if offer.options.is_scalable && live.is_some() && !self.autoscalers.known {
            return (Step::Wait(Blocker::Autoscalers), waiting(ObjectState::Unknown));
        }

        let is_running = self.queue.is_running(key);
        if !is_running && self.confirm(key, &offer) {
            return (Step::Rest, health);
        }
        let scales_down_at = self.time_to_scale_down(key, &offer, now);
        let tracked = &self.objects[key];
        let standing = tracked
            .failure
            .as_ref()
            .map_or(waiting(ObjectState::Pending), |f| ObjectState::Failed(f.problem.clone()));
        if is_running {
            return (Step::Rest, standing);
        }
        match self.runs.drift_mode(tracked, &offer) {
            Drift::Correct => {}
            Drift::Report => {
                return (
                    Step::Rest,
                    ObjectState::Failed(Problem::new(Reason::Drifted, tracked.describe_drift())),
                );
            }
            Drift::Disabled if tracked.live.is_some() => return (Step::Rest, health),
            Drift::Disabled => return (Step::Rest, ObjectState::Applied),
        }
        let pause = scales_down_at.filter(|at| *at > now).map(|at| (Blocker::Until(at), None));
        match self.obstacle(key, tracked, &offer, now).or(pause) {
            Some((blocker, problem)) => (Step::Wait(blocker), problem.map_or(standing, ObjectState::Failed)),
            None => (Step::Run(self.write(key, tracked, unit, &offer)), standing),
        }
    }

    /// Returns whether the object needs no write, and records it if so.
    fn confirm(&mut self, key: &ObjectKey, offer: &Offer) -> bool {
        let kept = [kept_fields(offer, self.keeps_replicas(key, offer)), preserved(offer)].concat();
        let Some(tracked) = self.objects.get_mut(key) else { return false };
        let live = tracked.live.as_ref();
        tracked.outran_store |= live.and_then(|live| live.stamp).is_some_and(|stamp| stamp != offer.digest());
        let is_ocms = live.is_some_and(|live| live.owners_but_ocm.is_some());
        if is_ocms
            || tracked.must_be_claimed(offer)
            || !(tracked.is_left_alone() || tracked.is_in_step(&offer.clause.manifest, &self.hub_id, &kept))
        {
            return false;
        }
        tracked.confirmed = Some(offer.digest());
        tracked.failure = None;
        tracked.outran_store = false;
        tracked.scales_down_at = None;
        tracked.holder = tracked.winner().map(|(id, _)| id.clone());
        if let Some(live) = &mut tracked.live {
            live.forget_body();
        }
        if offer.options.expires {
            let has_failed = tracked.live.as_ref().is_some_and(|live| live.outcome == Some(false));
            self.note_run(offer.digest(), has_failed);
        }
        true
    }

    fn obstacle(&self, key: &ObjectKey, tracked: &Tracked, offer: &Offer, now: Instant) -> Option<Obstacle> {
        let live = tracked.live.as_ref();
        if let Some(obstacle) = self.need_for_the_hub(key, tracked, offer, now) {
            return Some(obstacle);
        }
        if let Some(problem) = self.suspension.stops(live) {
            return Some((Blocker::Resumption, problem));
        }
        if let problem @ Some(_) = live.and_then(exclusion) {
            return Some((Blocker::Resumption, problem));
        }
        if let problem @ Some(_) = self.runs.suspension(tracked, offer) {
            return Some((Blocker::Turn, problem));
        }
        if let problem @ Some(_) = tracked.forbidden_adoption(offer) {
            return Some((Blocker::Hub, problem));
        }
        let is_a_repair =
            [tracked.confirmed, live.and_then(|live| live.stamp)].contains(&Some(offer.digest()));
        if !is_a_repair
            && offer.restraint == Restraint::Free
            && let Some(keeper) = self.gatekeeper(key)
        {
            return Some((Blocker::Hub, Some(held_by_rollout(keeper))));
        }
        if !tracked.offers.keys().any(|unit| self.ledger.surely_has(&key.kind, unit))
            || !is_a_repair && tracked.offers.keys().any(|unit| self.awaits_its_fallback(unit))
        {
            return Some((Blocker::Ledger, self.store_problem()));
        }
        if live.is_none() && self.namespace_is_coming(&key.namespace, &offer.identity) {
            return Some((Blocker::Namespace(key.namespace.clone()), None));
        }
        if let Some(failure) = &tracked.failure
            && failure.retry_at > now
        {
            return Some((Blocker::Until(failure.retry_at), None));
        }
        if live.is_some_and(|live| live.owners_but_ocm.is_some())
            && let Some(pause) = &tracked.disowning
            && pause.retry_at > now
        {
            return Some((Blocker::Until(pause.retry_at), Some(pause.problem.clone())));
        }
        if tracked.confirmed == Some(offer.digest())
            && let Some(fight) = &tracked.fight
            && let Some(next_repair) = fight.next_repair(now)
            && next_repair > now
        {
            let message =
                format!("{} again and again, so it is repaired ever more slowly", tracked.describe_drift());
            return Some((Blocker::Until(next_repair), Some(Problem::new(Reason::Contested, message))));
        }
        None
    }

    /// The obstacle to a write that must wait for word from the hub. A stored copy may be behind what is on the
    /// cluster. So it restores only the content that an object is stamped with, or an object of which nothing newer has
    /// been seen.
    fn need_for_the_hub(
        &self,
        key: &ObjectKey,
        tracked: &Tracked,
        offer: &Offer,
        now: Instant,
    ) -> Option<Obstacle> {
        let units = self.receiver.units();
        let stamp = tracked.live.as_ref().and_then(|live| live.stamp);
        // A held unit may have delivered this object after its content was last stored.
        let may_hold = |id: &&UnitId| {
            units.get(*id).is_some_and(|unit| unit.remembered) && !tracked.offers.contains_key(*id)
        };
        if stamp.is_some_and(|s| s != offer.digest())
            && let Some(holder) = self.reservations.of(key).find(may_hold)
        {
            return Some((Blocker::Hub, Some(held_by(holder))));
        }
        let mut offering = tracked.offers.iter().filter(|(_, other)| other.digest() == offer.digest());
        if offering.any(|(id, _)| units.get(id).is_some_and(|unit| !unit.remembered)) {
            return None;
        }
        let is_unstamped = tracked.live.is_some() && stamp.is_none() && tracked.confirmed.is_none();
        if tracked.outran_store || is_unstamped {
            return Some((Blocker::Hub, None));
        }
        if self.has_desired_state {
            return None;
        }
        match self.on_its_own_from {
            None => Some((Blocker::Hub, None)),
            Some(from) => (from > now).then_some((Blocker::Until(from), None)),
        }
    }

    pub(crate) fn store_problem(&self) -> Option<Problem> {
        let error = self.ledger.error.as_ref()?;
        Some(Problem::new(Reason::StoreFailed, format!("the agent cannot write its own records: {error}")))
    }

    fn wanted_namespace(&self, name: &str, user: &Identity) -> Option<&Tracked> {
        // A Namespace cannot be waited for if it is in a later wave, or if only another tenant offers it.
        let is_due = |namespace: &&Tracked| {
            namespace
                .offers
                .values()
                .filter(|offer| offer.identity.is_none() || offer.identity == *user)
                .any(|offer| !offer.clause.is_hook() && self.runs.is_due(namespace, offer))
        };
        self.objects.get(&GroupKind::namespace().object("", name)).filter(is_due)
    }

    /// Whether the Namespace is about to be created: it is wanted and missing, and nothing has gone wrong with it so
    /// far.
    pub(crate) fn namespace_is_coming(&self, name: &str, user: &Identity) -> bool {
        let is_coming = |namespace: &Tracked| {
            namespace.live.is_none() && namespace.failure.is_none() && namespace.choice().is_some()
        };
        self.wanted_namespace(name, user).is_some_and(is_coming)
            && self.kinds.get(&GroupKind::namespace()).is_some_and(|kind| kind.problem.is_none())
    }

    fn write(&self, key: &ObjectKey, tracked: &Tracked, unit: UnitId, offer: &Offer) -> Operation {
        let operation = |task| Operation {
            key: key.clone(),
            resource: resource_of(&offer.clause),
            identity: offer.identity.clone(),
            is_confidential: self.is_confidential(key),
            task,
        };
        let live = tracked.live.as_ref();
        // OCM's owner reference is taken off first. Otherwise uninstalling OCM would have the object garbage-collected.
        if let Some(Live { owners_but_ocm: Some(owners), resource_version, .. }) = live {
            return operation(Task::Disown {
                resource_version: resource_version.clone(),
                owners: owners.clone(),
            });
        }
        let kept = kept_fields(offer, self.keeps_replicas(key, offer));
        let bare_namespace = self.wanted_namespace(&key.namespace, &offer.identity).is_none();
        operation(Task::Apply(apply_task(key, tracked, unit, offer, kept, bare_namespace)))
    }
}

/// JSON pointers to the fields that an apply leaves as they are.
pub fn kept_fields(offer: &Offer, keeps_replicas: bool) -> Vec<String> {
    let mut kept = offer.options.ignored.clone();
    if keeps_replicas {
        kept.push("/spec/replicas".to_owned());
    }
    kept
}

/// The apply that gives the object this offer's content.
pub fn apply_task(
    key: &ObjectKey,
    tracked: &Tracked,
    unit: UnitId,
    offer: &Offer,
    kept: Vec<String>,
    bare_namespace: bool,
) -> Apply {
    let live = tracked.live.as_ref();
    let must_be_claimed = tracked.must_be_claimed(offer);
    let is_left_alone = tracked.is_left_alone();
    let cause = match live {
        None => Cause::Missing,
        Some(_) if is_left_alone => Cause::Changed,
        Some(live) if live.origin == Origin::Foreign && tracked.confirmed.is_none() => Cause::Foreign,
        Some(_) if must_be_claimed => Cause::Changed,
        Some(live) if live.stamp.or(tracked.confirmed) == Some(offer.digest()) => Cause::Drifted,
        Some(_) => Cause::Changed,
    };
    Apply {
        manifest: if is_left_alone { bare(&offer.clause.manifest) } else { offer.clause.manifest.clone() },
        unit,
        cause,
        uid: live.map(|live| live.uid.clone()),
        created: must_be_claimed || live.is_none_or(|live| live.origin == Origin::Created),
        kept: if live.is_some() { kept } else { Vec::new() },
        preserved: if live.is_some() { preserved(offer) } else { Vec::new() },
        succeeds_helm: cause == Cause::Foreign
            && offer.release.is_some()
            && live.is_some_and(|live| live.helm_release.is_none() || live.helm_release == offer.release),
        replaceable: cause != Cause::Drifted
            && live.is_some_and(|live| {
                (offer.options.allows_replacement || live.allows_replacement && !holds_data(&key.kind))
                    && Removal::of(key, live.origin, live.prune) == Some(Removal::Delete)
            }),
        bare_namespace,
    }
}

/// The manifest without any of its content, for an object that is to get the stamps and no other change.
fn bare(manifest: &Manifest) -> Arc<Manifest> {
    let Manifest { key, version, resource, .. } = manifest;
    let api_version = ResourceType::new(key.kind.group(), version, "", "").api_version();
    let object =
        json!({"apiVersion": api_version, "kind": key.kind.kind(), "metadata": {"name": &*key.name}});
    Manifest::new(key.clone(), version, resource, object).with_digest(manifest.digest()).into()
}

fn preserved(offer: &Offer) -> Vec<String> {
    offer.clause.handling.iter().flat_map(|handling| handling.preserved.clone()).collect()
}

/// Why the object does not get this offer's content, or `None` if no other offer is in the way.
pub fn rivalry(tracked: &Tracked, offer: &Offer) -> Option<Problem> {
    let (rival, _) = tracked
        .offers
        .iter()
        .find(|(_, other)| other.digest() != offer.digest() && !other.options.is_skipped)?;
    if tracked.is_left_alone() || offer.options.is_skipped || offer.is_outgoing {
        return None;
    }
    match tracked.winner() {
        Some((_, chosen)) if chosen.digest() == offer.digest() => None,
        Some((winner, chosen))
            if chosen.restraint != Restraint::Free && chosen.priority <= offer.priority =>
        {
            Some(held_by_rollout(winner))
        }
        Some((winner, chosen)) if !(chosen.is_of_a_binding && offer.is_of_a_binding) => {
            let why = if offer.clause.is_hook() && !chosen.clause.is_hook() {
                "goes before a hook"
            } else if chosen.identity.is_none() && offer.identity.is_some() {
                "goes before a tenant"
            } else if chosen.priority > offer.priority {
                "has a higher priority"
            } else {
                "holds it, at the same priority"
            };
            Some(Problem::new(
                Reason::Conflict,
                format!("{winner} sends this object with other content, and {why}"),
            ))
        }
        _ => Some(held_by(rival)),
    }
}

pub fn exclusion(live: &Live) -> Option<Problem> {
    let message = format!("a change to it waits because of {} on the cluster's object", live.excluded_by?);
    Some(Problem::new(Reason::Suspended, message))
}

pub fn terminating(live: &Live) -> Problem {
    let blockers =
        if live.finalizers.is_empty() { "what is in it".into() } else { live.finalizers.join(", ") };
    Problem::new(Reason::Terminating, format!("it is being deleted on the cluster, and waits for {blockers}"))
}

fn held_by(unit: &UnitId) -> Problem {
    Problem::new(
        Reason::HeldBy,
        format!("{unit} also sends this object, with other content; it changes when both agree"),
    )
}

fn held_by_rollout(unit: &UnitId) -> Problem {
    Problem::new(
        Reason::HeldBy,
        format!("{unit} also sends this object, and its rollout allows no change on this cluster yet"),
    )
}
