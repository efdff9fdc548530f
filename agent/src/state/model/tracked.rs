//! All that is known of one object: which units want it, and its state on the cluster.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use litemap::LiteMap;
use spokesync_api::{Reason, names::annotation};
use spokesync_expression::readiness::Rule;
use spokesync_proto::{
    Clause, Digest, KeptUnit, MAX_STATUS_BYTES, Manifest, ObjectKey, UnitId,
    wire::{Handling, staging::Gate},
};
use spokesync_runtime::{Backoff, Identity, RawObject, Revision};

use crate::object::{Live, Options, Origin, Problem, Stamps};

#[derive(Default)]
pub struct Tracked {
    /// Most objects have one offer, for which a `BTreeMap` would take the room of eleven.
    pub offers: LiteMap<UnitId, Offer>,
    pub live: Option<Live>,
    /// The digest of the content that the object last had in full. That content still counts as applied while drift is
    /// repaired.
    pub confirmed: Option<Digest>,
    /// The unit whose content the object last had in full.
    pub holder: Option<UnitId>,
    pub failure: Option<Box<Failure>>,
    /// The last unit to drop the object, once no unit wants it.
    pub withdrawal: Option<Withdrawal>,
    /// When OCM may next be taken out of the object's owner references. This backoff is never reset, because OCM's
    /// agent may still be putting itself back.
    pub disowning: Option<Box<Failure>>,
    /// The repairs that followed each other closely.
    pub fight: Option<Box<Fight>>,
    /// The earliest time to write content that scales the object down to one replica.
    pub scales_down_at: Option<Instant>,
    /// The object has been seen with other content than the stored copy has, so the stored copy must not be restored.
    pub outran_store: bool,
    /// The last write to the object got no answer. It may have created the object, which the watch has yet to show.
    pub may_have_been_created: bool,
    /// An operation has found the object missing. No watch can show that for an object without our label.
    pub was_found_missing: bool,
    /// A description of the object's drift, if it has drifted.
    pub drift: Option<String>,
    /// The `Live::fingerprint` of a state that is known to match what was applied.
    accepted: Option<Digest>,
    /// The UID of the object that we created. This record outlasts the stamps, which a `kubectl replace` wipes.
    created_uid: Option<String>,
    /// The newest revision that the watch has shown since the current operation began.
    watched: Option<Revision>,
    /// The revision of the API server's answer that `live` was read from, while the watch has yet to reach that
    /// revision.
    ahead: Option<Revision>,
}

/// One unit's wish for an object: the content, and how to treat it.
#[derive(Clone)]
pub struct Offer {
    pub clause: Clause,
    pub options: Options,
    pub priority: i32,
    /// The identity with whose rights the write is made, if the unit is a tenant's.
    pub identity: Identity,
    pub is_of_a_binding: bool,
    pub restraint: Restraint,
    /// An object that the unit adopts counts as created by the agent.
    pub owns: bool,
    /// The Helm release that the object is part of, as `namespace/name`.
    pub release: Option<String>,
    /// The unit waits for its turn, and will drop the object when that comes.
    pub is_outgoing: bool,
    pub rule: Option<Arc<Result<Rule, String>>>,
    /// The ConfigMaps and Secrets whose change restarts the workload.
    pub configs: BTreeSet<ConfigId>,
    /// Some of `configs` have yet to be read, so the manifest lacks their hash.
    pub lacks_its_stamp: bool,
}

impl Offer {
    pub fn digest(&self) -> Digest {
        self.clause.manifest.digest()
    }
}

pub struct Fight {
    repairs: u32,
    last_repair: Instant,
}

impl Fight {
    /// How many repairs are made before they slow down. A minute without a repair starts the count again.
    const FREE_REPAIRS: u32 = 10;

    pub fn record(slot: &mut Option<Box<Self>>, now: Instant) {
        let earlier = slot.take().filter(|fight| fight.is_on(now)).map_or(0, |fight| fight.repairs);
        *slot = Some(Box::new(Self { repairs: earlier.saturating_add(1), last_repair: now }));
    }

    fn is_on(&self, now: Instant) -> bool {
        now < self.last_repair + Duration::from_secs(60)
    }

    /// When the next repair may be made, or `None` if repairs have not slowed down.
    pub fn next_repair(&self, now: Instant) -> Option<Instant> {
        if !self.is_on(now) {
            return None;
        }
        let excess = self.repairs.checked_sub(Self::FREE_REPAIRS)?;
        Some(self.last_repair + Duration::from_secs(1 << excess.min(5)))
    }
}

pub struct Withdrawal {
    /// The unit that dropped the object. If the removal fails, that is reported for this unit.
    pub unit: UnitId,
    /// The unit's last content forbade pruning. A `createOnly` object on the cluster would not show that.
    pub forbids_pruning: bool,
    /// How many setbacks there had been, if the object was dropped because its Binding left the cluster. See `Takers`.
    pub since: Option<u64>,
}

pub struct Failure {
    pub problem: Problem,
    pub retry_at: Instant,
    backoff: Backoff,
}

impl Failure {
    pub fn repeat(slot: &mut Option<Box<Self>>, problem: Problem, now: Instant) {
        let fresh = || Backoff::exact(Duration::from_millis(250), Duration::from_secs(30));
        let mut backoff = slot.take().map_or_else(fresh, |failure| failure.backoff);
        *slot = Some(Box::new(Self { problem, retry_at: now + backoff.next_delay(), backoff }));
    }
}

impl Tracked {
    pub fn is_wanted(&self) -> bool {
        !self.offers.is_empty()
    }

    /// The unit that dropped the object, or else the unit that last wrote it.
    pub fn last_unit(&self) -> Option<&UnitId> {
        self.withdrawal.as_ref().map(|last| &last.unit).or_else(|| self.live.as_ref()?.unit.as_ref())
    }

    pub fn is_wanted_to_stay(&self) -> bool {
        self.offers.values().any(|offer| !offer.clause.is_hook())
    }

    pub fn forbidden_adoption(&self, offer: &Offer) -> Option<Problem> {
        let is_foreign = self.live.as_ref().is_some_and(|live| live.origin == Origin::Foreign);
        if !is_foreign || !offer.options.forbids_adoption || self.is_left_alone() {
            return None;
        }
        let message = format!("it is there already, and {} forbids adopting it", annotation::ADOPT);
        Some(Problem::new(Reason::Conflict, message))
    }

    /// Whether an existing object is to count as created by us, and does not yet. An object that was adopted under
    /// other terms is written to only if the owner asks for that.
    pub fn must_be_claimed(&self, offer: &Offer) -> bool {
        let Some(live) = self.live.as_ref().filter(|live| live.origin != Origin::Created) else {
            return false;
        };
        let is_helms =
            live.origin == Origin::Foreign && offer.release.is_some() && offer.release == live.helm_release;
        // A create-only object is claimed by an apply without content, which would take away what we had applied.
        live.is_inherited
            || is_helms
            || offer.owns && (live.origin == Origin::Foreign || !self.is_left_alone())
    }

    pub fn wants_status(&self) -> bool {
        self.offers.values().any(|offer| offer.clause.want_status)
    }

    fn foremost(&self) -> impl Iterator<Item = (&UnitId, &Offer)> + Clone {
        // A hook comes and goes, so it gives way to any offer that is meant to stay. An outgoing offer must give way
        // too, because its unit's turn may depend on the unit that takes the object over.
        let rank = |offer: &Offer| {
            (
                !offer.options.is_skipped,
                !offer.clause.is_hook(),
                offer.identity.is_none(),
                !offer.is_outgoing,
                offer.priority,
            )
        };
        let highest = self.offers.values().map(rank).max();
        self.offers.iter().filter(move |(_, offer)| Some(rank(offer)) == highest)
    }

    /// Whether the object exists, and one of the foremost offers is `createOnly`.
    pub fn is_left_alone(&self) -> bool {
        self.live.is_some() && self.foremost().any(|(_, offer)| offer.clause.create_only)
    }

    pub fn choice(&self) -> Option<&Offer> {
        self.winner().map(|(_, offer)| offer)
    }

    /// The offer whose content is to be applied, with its unit.
    pub fn winner(&self) -> Option<(&UnitId, &Offer)> {
        let by_rank = self.winner_by_rank();
        let differs =
            |(_, offer): &(_, &Offer)| by_rank.is_none_or(|(_, best)| best.digest() != offer.digest());
        self.restrainer().filter(differs).or(by_rank)
    }

    fn running(&self) -> Option<Digest> {
        self.live.as_ref().and_then(|live| live.stamp).or(self.confirmed)
    }

    /// The offer to whose content a rollout pins the object.
    fn restrainer(&self) -> Option<(&UnitId, &Offer)> {
        let restrains = |(_, offer): &(_, &Offer)| {
            offer.restraint != Restraint::Free && !offer.clause.is_hook() && !offer.is_outgoing
        };
        let mut foremost = self.foremost().filter(restrains);
        let reverted = foremost.clone().find(|(_, offer)| offer.restraint == Restraint::Reverted);
        reverted.or_else(|| match self.running() {
            Some(running) => {
                let is_of_tenants = self.foremost().all(|(_, offer)| offer.identity.is_some());
                let entitled =
                    self.offers.iter().filter(|(_, offer)| is_of_tenants || offer.identity.is_none());
                entitled.filter(restrains).find(|(_, offer)| offer.digest() == running)
            }
            None => foremost.next(),
        })
    }

    /// Chooses among the offers by priority, then prefers the holder's, then goes by the unit's name. While Bindings
    /// differ, the winner is the offer whose content the object already has.
    fn winner_by_rank(&self) -> Option<(&UnitId, &Offer)> {
        let best = self.foremost();
        let first = best.clone().next()?;
        let holder = best.clone().find(|(id, _)| Some(*id) == self.holder.as_ref());
        if best.clone().all(|(_, offer)| offer.digest() == first.1.digest()) {
            return holder.or(Some(first));
        }
        let in_place = best.clone().find(|(_, offer)| Some(offer.digest()) == self.running());
        if best.clone().all(|(_, offer)| offer.is_of_a_binding) {
            in_place
        } else {
            holder.or(in_place).or(Some(first))
        }
    }

    pub fn configs(&self) -> BTreeSet<ConfigId> {
        self.offers.values().flat_map(|offer| offer.configs.iter().cloned()).collect()
    }

    fn judge(&self) -> Option<&Offer> {
        self.foremost().map(|(_, offer)| offer).find(|offer| offer.rule.is_some())
    }

    pub fn rule_source(&self) -> Option<&Arc<Handling>> {
        self.judge()?.clause.handling.as_ref()
    }

    pub fn read(&self, key: &ObjectKey, object: &RawObject, hub_id: &str) -> Live {
        let live = Live::read(key, object, hub_id);
        match self.judge().and_then(|offer| offer.rule.as_ref()) {
            Some(rule) => live.judged_by(rule, key, object),
            None => live,
        }
    }

    /// Whether the object is as `manifest` wants it, but for the `ignored` fields.
    pub fn is_in_step(&mut self, manifest: &Manifest, hub_id: &str, ignored: &[String]) -> bool {
        let Some(live) = self.live.as_mut().filter(|live| live.stamp == Some(manifest.digest())) else {
            return false;
        };
        // The best proof is the fingerprint of the server's answer to our apply, but a restart loses that. The object's
        // `managedFields` are then checked instead.
        if self.accepted != Some(live.fingerprint) && live.has_body() {
            let identity = live.applied_as.clone();
            let unit = live.unit.clone();
            let stamps = Stamps {
                hub_id,
                created: live.origin == Origin::Created,
                identity: identity.as_deref(),
                unit: unit.as_ref(),
            };
            self.drift = live.take_drift(manifest, &stamps, ignored);
            self.accepted = self.drift.is_none().then_some(live.fingerprint);
        }
        self.accepted == Some(live.fingerprint)
    }

    pub fn describe_drift(&self) -> &str {
        if self.live.is_none() {
            "someone deletes it"
        } else {
            self.drift.as_deref().unwrap_or("someone changes it")
        }
    }

    /// Has the object applied once more, because a field that was left to the cluster is ours again.
    pub fn doubt(&mut self) {
        self.accepted = None;
    }

    pub fn watched(&mut self, revision: Revision, live: Option<Live>) {
        if self.ahead.is_none_or(|ahead| revision >= ahead) {
            self.ahead = None;
            self.watched = Some(revision);
            self.set_live(live);
        }
    }

    pub fn begin(&mut self) {
        self.watched = None;
    }

    /// Takes the object's state from the API server's answer to an operation, unless the watch has already reached that
    /// revision.
    pub fn answered(&mut self, revision: Revision, live: Live) {
        if self.watched.is_none_or(|watched| watched < revision) {
            let is_news =
                self.live.as_ref().is_none_or(|known| known.resource_version != live.resource_version);
            if is_news {
                self.ahead = Some(revision);
            }
            self.set_live(Some(live));
        }
    }

    pub fn applied(&mut self, revision: Revision, live: Live) {
        self.accepted = Some(live.fingerprint);
        self.confirmed = live.stamp;
        self.failure = None;
        self.answered(revision, live);
    }

    pub fn found_missing(&mut self) {
        self.was_found_missing = true;
        if self.watched.is_none() {
            self.live = None;
        }
    }

    pub fn removed(&mut self) {
        let offers = std::mem::take(&mut self.offers);
        let withdrawal = self.withdrawal.take();
        *self = Self { offers, withdrawal, ..Self::default() };
    }

    pub fn failed(&mut self, problem: Problem, now: Instant) {
        Failure::repeat(&mut self.failure, problem, now);
    }

    /// The object's state, given that its content is applied.
    pub fn health(&self) -> ObjectState {
        if self.wants_status() && self.live.as_ref().is_some_and(|live| live.status.len() > MAX_STATUS_BYTES)
        {
            let message =
                format!("its status is not returned, as it is larger than {MAX_STATUS_BYTES} bytes");
            return ObjectState::Failed(Problem::new(Reason::StatusTooLarge, message));
        }
        if let Some(live) = self.live.as_ref().filter(|live| live.has_failed) {
            return ObjectState::Failed(Problem::new(
                Reason::Unhealthy,
                live.ailment.as_deref().unwrap_or_default(),
            ));
        }
        let ailment = self.live.as_ref().map_or(Some("it is missing"), |live| live.ailment.as_deref());
        ailment.map_or(ObjectState::Applied, |ailment| {
            ObjectState::Ailing(Problem::new(Reason::NotCurrent, ailment))
        })
    }

    fn set_live(&mut self, mut live: Option<Live>) {
        if let Some(live) = &mut live {
            if live.origin == Origin::Created {
                self.created_uid = Some(live.uid.clone());
            } else if self.is_wanted() && self.created_uid.as_ref() == Some(&live.uid) {
                // We created this object but its stamps are gone, so it counts as drifted and gets them back.
                live.origin = Origin::Created;
                live.stamp = None;
            }
            if self.accepted == Some(live.fingerprint) {
                live.forget_body();
            }
        }
        self.drift = None;
        self.live = live;
    }
}

/// The state of one object, as it is reported for one unit.
#[derive(Clone, Debug, PartialEq)]
pub enum ObjectState {
    /// The object's kind is being listed.
    Unknown,
    Pending,
    Applied,
    /// The object is applied, but is not ready.
    Ailing(Problem),
    Failed(Problem),
}

/// How a rollout restricts changes to the objects that a unit offers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Restraint {
    #[default]
    Free,
    /// An object that has the unit's content keeps that content.
    Held,
    /// The unit is rolled back, and its content also replaces the content of offers with the same rank.
    Reverted,
}

impl Restraint {
    pub fn of(unit: &KeptUnit) -> Self {
        // A render can go on failing for ever, and that must not stop other owners. A suspension is meant to stop them.
        let has_failed = unit.terms.as_ref().is_some_and(|terms| terms.may_last && !terms.suspended);
        match unit.staging.map(|staging| staging.gate()) {
            Some(Gate::Revert) if !unit.held => Self::Reverted,
            Some(Gate::Revert | Gate::Closed) if !has_failed => Self::Held,
            _ => Self::Free,
        }
    }
}

/// A ConfigMap or a Secret, and the identity as which it is read.
pub type ConfigId = (ObjectKey, Identity);
