//! What to do about an object that no unit wants. Only the agent knows which objects would go, and only the hub knows
//! how much of the fleet that is. So the agent asks, and removes nothing without a permit.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use spokesync_api::Reason;
use spokesync_proto::{Digest, ObjectKey, REMOVAL_SAMPLE, REMOVAL_SHARES, UnitId, wire};
use spokesync_runtime::{Identity, special::may_be_part_of_an_operator};

use super::{
    kinds::Kind,
    plan::{Obstacle, Step, terminating},
};
use crate::{
    object::{Origin, Problem, Removal, Retention},
    state::{
        Agent,
        model::{
            io::{Operation, Remove, Task},
            queue::Blocker,
        },
    },
};

/// How long the removal of a Namespace, a ServiceAccount or an RBAC object waits for tenants, who may need it to remove
/// their own objects. The wait is limited, so that a tenant cannot keep its rights by never finishing.
const TIME_FOR_TENANTS: Duration = Duration::from_secs(120);
const LOOK_AGAIN: Duration = Duration::from_millis(500);

pub struct Removals {
    awaiting: BTreeMap<ObjectKey, Request>,
    /// How many of the objects in `awaiting` each unit has dropped.
    shares: BTreeMap<UnitId, u32>,
    /// Identifies the set of objects in `awaiting`. It is the sum of the digests of their UIDs.
    id: Digest,
    serial: u64,
    /// The objects whose removal is permitted, each with the digest of its UID and the time of the permit.
    permitted: BTreeMap<ObjectKey, (Digest, Instant)>,
    /// The hub installation that last accounted for every stored unit. A different one may not know them all.
    pub installation: String,
}

struct Request {
    uid: Digest,
    serial: u64,
    unit: Option<UnitId>,
}

impl Removals {
    pub fn new(installation: String) -> Self {
        Self {
            awaiting: BTreeMap::new(),
            shares: BTreeMap::new(),
            id: Digest::default(),
            serial: 0,
            permitted: BTreeMap::new(),
            installation,
        }
    }

    /// Asks for a permit to remove the object with this UID, unless that has been done. Returns whether the object has
    /// its permit.
    fn ask(&mut self, key: &ObjectKey, uid: &str, unit: Option<&UnitId>) -> bool {
        let uid = Digest::of(uid);
        let is_permitted = self.permitted.get(key).is_some_and(|(known, _)| *known == uid);
        if !is_permitted && self.awaiting.get(key).is_none_or(|known| known.uid != uid) {
            self.cancel(key);
            self.serial += 1;
            self.id = self.id.combine(uid, u128::wrapping_add);
            if let Some(unit) = unit {
                *self.shares.entry(unit.clone()).or_default() += 1;
            }
            self.awaiting.insert(key.clone(), Request { uid, serial: self.serial, unit: unit.cloned() });
        }
        is_permitted
    }

    /// The objects that have yet to get their permit, each with the unit that has dropped it.
    pub fn awaiting(&self) -> impl Iterator<Item = (&ObjectKey, Option<&UnitId>)> {
        self.awaiting.iter().map(|(key, request)| (key, request.unit.as_ref()))
    }

    pub fn is_permitted(&self, key: &ObjectKey) -> bool {
        self.permitted.contains_key(key)
    }

    pub fn cancel(&mut self, key: &ObjectKey) {
        self.permitted.remove(key);
        let Some(Request { uid, unit, .. }) = self.awaiting.remove(key) else { return };
        self.id = self.id.combine(uid, u128::wrapping_sub);
        if let Some((unit, count @ 2..)) = unit.and_then(|unit| self.shares.remove_entry(&unit)) {
            self.shares.insert(unit, count - 1);
        }
    }

    /// Takes the hub's permit for all requests up to this serial number. Returns whether any object has got its permit
    /// by that.
    pub fn permit(&mut self, up_to: u64, now: Instant) -> bool {
        let covered = self.awaiting.iter().filter(|(_, request)| request.serial <= up_to);
        let covered = Vec::from_iter(covered.map(|(key, request)| (key.clone(), request.uid)));
        for (key, uid) in &covered {
            self.cancel(key);
            self.permitted.insert(key.clone(), (*uid, now));
        }
        !covered.is_empty()
    }
}

impl Agent {
    /// Plans an object that no unit wants. Returns the step, and the problem to report for the unit that dropped the
    /// object.
    pub(crate) fn plan_removal(&mut self, key: &ObjectKey, now: Instant) -> (Step, Option<Problem>) {
        if self.objects.get_mut(key).is_some_and(|tracked| std::mem::take(&mut tracked.may_have_been_created))
        {
            self.list_again(&key.kind);
        }
        let tracked = &self.objects[key];
        let kind = &self.kinds[&key.kind];
        let refusal =
            tracked.failure.as_ref().map(|f| Problem { reason: Reason::RemoveFailed, ..f.problem.clone() });
        if self.queue.is_running(key) {
            return (Step::Rest, refusal);
        }
        let forbids_pruning = tracked.withdrawal.as_ref().is_some_and(|last| last.forbids_pruning);
        let live = tracked.live.as_ref();
        let how = live.and_then(|live| {
            let prune = if forbids_pruning { Some(false) } else { live.prune };
            Removal::of(key, live.origin, prune)
        });
        let is_orphaned =
            self.runs.orphans(key, self.is_accounted_for(key), live.and_then(|live| live.unit.as_ref()));
        let how = how.map(|how| if is_orphaned { Removal::Release(Retention::Orphaned) } else { how });
        let Some((live, how)) = live.zip(how).filter(|(live, _)| !live.deleting) else {
            self.removals.cancel(key);
            let stuck =
                live.filter(|live| live.deleting && live.stamp.is_some() && !live.finalizers.is_empty());
            // A leftover stays tracked until it has vanished, with or without a finalizer, because later removals wait
            // for that.
            let idle = if live.is_some_and(|live| live.deleting && live.origin != Origin::Foreign)
                && self.runs.leftover_of.contains_key(key)
            {
                Step::Rest
            } else {
                Step::Forget
            };
            return stuck.map_or((idle, None), |live| (Step::Rest, Some(terminating(live))));
        };
        if !kind.listed || kind.problem.is_some() {
            return (Step::Rest, refusal.or(kind.problem.clone()));
        }
        let remove = Remove {
            uid: live.uid.clone(),
            resource_version: live.resource_version.clone(),
            how,
            is_awaited: self.runs.leftover_of.contains_key(key) || live.needs_an_operator(key),
            needs_an_operator: live.needs_an_operator(key),
        };
        // The object is removed with the identity of the unit that dropped it last. If that unit is not known, the
        // identity that last wrote the object is used.
        let identity_of_run = self.runs.leaving(key).map(|(id, _)| self.runs.identity(id)).min();
        let is_dropped_by_a_binding =
            tracked.withdrawal.as_ref().is_some_and(|last| last.unit.as_binding().is_some());
        let identity = match identity_of_run {
            Some(identity) => identity,
            None if is_dropped_by_a_binding => None,
            None => live.applied_as.clone(),
        };
        let resource = kind.resource.clone();
        match self.removal_obstacle(key, &remove, &identity, now) {
            Some((blocker, problem)) => (Step::Wait(blocker), problem.or(refusal)),
            None => (
                Step::Run(Operation {
                    key: key.clone(),
                    resource,
                    identity,
                    task: Task::Remove(remove),
                    is_confidential: key.kind.is_secret(),
                }),
                refusal,
            ),
        }
    }

    /// Why a removal waits, if the wait is no failure but may not end by itself.
    pub(crate) fn lasting_wait(&self, key: &ObjectKey, blocker: &Blocker) -> Option<Problem> {
        match blocker {
            Blocker::Hub if self.has_desired_state => self.reservation(key),
            Blocker::Finalizers => Some(Problem::new(
                Reason::RemovalWaits,
                "it may be part of an operator, and goes once the custom resources that were removed with it are finalized",
            )),
            Blocker::Revision => {
                let reprieve = self.reprieve(key).filter(|reprieve| reprieve.may_last)?;
                Some(Problem::new(Reason::RemovalWaits, reprieve.reason))
            }
            _ => None,
        }
    }

    /// Whether the removal of this object must wait until tenants have removed their objects. One relabelling can end
    /// both a tenant's grant and the Delivery of its roles. The tenant needs those roles to remove its objects, so its
    /// objects go first.
    fn awaits_tenants(&self, key: &ObjectKey, now: Instant) -> bool {
        let bears_on_rights = key.kind.is_namespace()
            || matches!(key.kind.parts(), ("rbac.authorization.k8s.io", _) | ("", "ServiceAccount"));
        let is_under_way =
            |id: &UnitId| self.runs.all.get(id).is_some_and(|run| self.departure_obstacle(id, run).is_none());
        bears_on_rights
            && self.removals.permitted.get(key).is_some_and(|(_, since)| now < *since + TIME_FOR_TENANTS)
            && self.runs.of_tenants.iter().any(is_under_way)
    }

    fn removal_obstacle(
        &mut self,
        key: &ObjectKey,
        remove: &Remove,
        identity: &Identity,
        now: Instant,
    ) -> Option<Obstacle> {
        let tracked = &self.objects[key];
        if !self.has_desired_state || self.reservation(key).is_some() {
            // A reservation lapses whenever its unit is rendered again, and no earlier permit may let the object be
            // removed in that gap.
            if self.is_reserved_by_name(key) {
                self.removals.cancel(key);
            }
            return Some((Blocker::Hub, None));
        }
        // A tenant whose identity has changed may have lost the right to its own object, which then stays.
        let tenant_may_want_it =
            self.unverified.is_undecided(key) || self.unverified.has_any(key) && !self.is_accounted_for(key);
        if tenant_may_want_it {
            self.removals.cancel(key);
            return Some((Blocker::UnverifiedOffer, None));
        }
        if self.reprieve(key).is_some() {
            self.removals.cancel(key);
            return Some((Blocker::Revision, None));
        }
        let unit = tracked.last_unit();
        // The permit and the write of the ledger are asked for at once, because each takes a second.
        let is_permitted = self.removals.ask(key, &remove.uid, unit);
        let is_stored = self.ledger.clears_removal(key, |id| !self.unverified.is_void(key, id));
        if !is_permitted {
            return Some((Blocker::Permit, None));
        }
        if !is_stored || self.is_an_unstored_trace(key) && self.ledger.error.is_none() {
            return Some((Blocker::Ledger, self.store_problem()));
        }
        if let Some(problem) = self.suspension.stops(tracked.live.as_ref()) {
            return Some((Blocker::Resumption, problem));
        }
        if !self.runs.is_next_to_go(key) {
            return Some((Blocker::Turn, None));
        }
        if may_be_part_of_an_operator(key.kind.parts())
            && !matches!(remove.how, Removal::Release(_))
            && unit.is_some_and(|unit| self.remains.needs_its_operator(unit))
        {
            return Some((Blocker::Finalizers, None));
        }
        if remove.how == Removal::DeleteIfEmpty && self.has_unwanted_contents(key) {
            return Some((Blocker::Contents, None));
        }
        if identity.is_none() && self.awaits_tenants(key, now) {
            return Some((Blocker::Until(now + LOOK_AGAIN), None));
        }
        let retry_at = tracked.failure.as_ref()?.retry_at;
        (retry_at > now).then_some((Blocker::Until(retry_at), None))
    }

    /// Whether this Namespace or CRD holds objects of ours that may yet go.
    fn has_unwanted_contents(&self, holder: &ObjectKey) -> bool {
        let namespace = holder.kind.is_namespace().then_some(&*holder.name);
        let mut kinds = self.kinds.iter().filter(|(_, kind)| namespace.is_some() || kind.crd() == *holder);
        kinds.any(|(name, _)| {
            let from = self.objects.range(name.object(namespace.unwrap_or_default(), "")..);
            from.take_while(|(key, _)| key.kind == *name && namespace.is_none_or(|ns| ns == &*key.namespace))
                // An object whose turn comes after the holder's does not count, as the two would wait for each other.
                .filter(|(key, _)| {
                    self.runs.is_next_to_go(key)
                        || self.runs.leaving(holder).all(|(_, run)| run.to_prune.get(key).is_none())
                })
                .any(|(_, tracked)| {
                    !tracked.is_wanted() && tracked.live.as_ref().is_none_or(|live| !live.deleting)
                })
        })
    }

    /// Whether more objects may turn out to be unwanted, without any further word from the hub.
    fn removals_are_partial(&self) -> bool {
        self.kinds.iter().any(|(name, kind)| !kind.listed && self.ledger.may_have_kind(name))
            || self.queue.blocked_by(Blocker::Hub).any(|key| !self.is_wanted(&key))
            // Only departing runs count here. What a revision has dropped may wait for ever, and would keep a hold from
            // ending.
            || self.queue.blocked_by(Blocker::Revision).any(|key| self.runs.leaving(&key).any(|(_, run)| run.departure.is_some()))
    }

    /// Records the hub's current installation. A hub that was reinstalled is trusted again once no object is left that
    /// it does not know.
    pub(crate) fn update_installation(&mut self) {
        let current = &self.receiver.orders().installation;
        if self.has_desired_state
            && self.removals.installation != *current
            && self.removals.awaiting.is_empty()
            && self.removals.permitted.is_empty()
            && !self.removals_are_partial()
            && self.queue.blocked_by(Blocker::Revision).next().is_none()
        {
            self.removals.installation = current.clone();
            self.ledger.review();
        }
    }

    /// The report on the whole cluster, or `None` while a kind is being listed, because the counts would be too low.
    pub(crate) fn cluster_report(&self) -> Option<wire::ClusterReport> {
        let Removals { awaiting, shares, id, serial, permitted, installation } = &self.removals;
        let removals = wire::Removals {
            count: awaiting.len() as u64,
            serial: *serial,
            id: id.to_string(),
            sample: awaiting.keys().take(REMOVAL_SAMPLE).map(ObjectKey::to_string).collect(),
            shares: (shares.iter().take(REMOVAL_SHARES))
                .map(|(unit, count)| wire::removals::Share { unit: unit.to_string(), count: *count })
                .collect(),
            partial: self.removals_are_partial(),
            from_other_installation: *installation != self.receiver.orders().installation,
        };
        (!self.kinds.values().any(Kind::is_loading)).then(|| wire::ClusterReport {
            objects: self.objects.len().saturating_sub(permitted.len()) as u64,
            removals: Some(removals),
            suspended: self.suspension.at_home == Some(true),
            blocked: Some(self.remains.blocked()),
            left_in_place: Some(self.remains.left_in_place(|key| self.is_wanted(key))),
        })
    }
}
