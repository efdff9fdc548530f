//! All that is known of one object: who wants it, and how it is on the cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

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
    pub offers: BTreeMap<UnitId, Offer>,
    pub live: Option<Live>,
    /// The content that it last had in full. That still counts as applied while drift is repaired.
    pub confirmed: Option<Digest>,
    /// The unit whose content that was.
    pub holder: Option<UnitId>,
    pub failure: Option<Box<Failure>>,
    /// The unit that let go of it last.
    pub withdrawal: Option<Withdrawal>,
    /// When OCM may next be taken off it. Never reset, as OCM's agent may still be putting itself back.
    pub disowning: Option<Box<Failure>>,
    /// The repairs that followed each other closely.
    pub fight: Option<Box<Fight>>,
    /// When the content that takes it to one replica may be written.
    pub scales_down_at: Option<Instant>,
    /// It has been seen with other content than the store's, which is therefore not to be restored.
    pub outran_store: bool,
    /// Its last write got no answer, and the watch may have yet to show it.
    pub may_have_been_created: bool,
    /// An operation has found it missing. No watch can show that of an object without our label.
    pub was_found_missing: bool,
    /// What was found to have happened to it, if it has drifted.
    pub drift: Option<String>,
    /// The fingerprint of a state that is known to be as applied.
    accepted: Option<Digest>,
    /// Outlasts the stamps, which a `kubectl replace` wipes.
    created_uid: Option<String>,
    /// The newest revision that the watch has shown since the current operation began.
    watched: Option<Revision>,
    /// `live` is from an answer at this revision, which the watch has yet to reach.
    ahead: Option<Revision>,
}

#[derive(Clone)]
pub struct Offer {
    pub clause: Clause,
    pub options: Options,
    pub priority: i32,
    /// Whose rights the write is made with, if the unit is a tenant's.
    pub identity: Identity,
    pub is_of_a_binding: bool,
    pub restraint: Restraint,
    /// What it adopts counts as created.
    pub owns: bool,
    /// The release that it is part of, as `namespace/name`.
    pub release: Option<String>,
    /// Its unit waits for its turn, and will drop the object then.
    pub is_outgoing: bool,
    pub rule: Option<Arc<Result<Rule, String>>>,
    /// Those whose change restarts it.
    pub configs: BTreeSet<ConfigId>,
    /// They have yet to be read.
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
    /// Repairs are this many before they slow down. A minute without one starts the count again.
    const FREE_REPAIRS: u32 = 10;

    pub fn record(slot: &mut Option<Box<Self>>, now: Instant) {
        let earlier = slot.take().filter(|fight| fight.is_on(now)).map_or(0, |fight| fight.repairs);
        *slot = Some(Box::new(Self { repairs: earlier.saturating_add(1), last_repair: now }));
    }

    fn is_on(&self, now: Instant) -> bool {
        now < self.last_repair + Duration::from_secs(60)
    }

    /// When the next repair may be made, if they have slowed down.
    pub fn next_repair(&self, now: Instant) -> Option<Instant> {
        if !self.is_on(now) {
            return None;
        }
        let excess = self.repairs.checked_sub(Self::FREE_REPAIRS)?;
        Some(self.last_repair + Duration::from_secs(1 << excess.min(5)))
    }
}

pub struct Withdrawal {
    /// It hears if the removal fails.
    pub unit: UnitId,
    /// Its last content said so, which a `createOnly` object on the cluster does not show.
    pub forbids_pruning: bool,
    /// If its Binding has left the cluster by this: how many setbacks there had been. See `Takers`.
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

    /// The unit that let go of it, or else the one that wrote it.
    pub fn last_unit(&self) -> Option<&UnitId> {
        self.withdrawal.as_ref().map(|last| &last.unit).or_else(|| self.live.as_ref()?.unit.as_ref())
    }

    pub fn is_wanted_to_stay(&self) -> bool {
        self.offers.values().any(|offer| !offer.clause.is_hook())
    }

    pub fn forbidden_adoption(&self, offer: &Offer) -> Option<Problem> {
        let is_foreign = self.live.as_ref().is_some_and(|live| live.origin == Origin::Foreign);
        (is_foreign && offer.options.forbids_adoption && !self.is_left_alone()).then(|| {
            Problem::new(
                Reason::Conflict,
                format!("it is there already, and {} forbids adopting it", annotation::ADOPT),
            )
        })
    }

    /// Whether an object that was there before is to count as created, and does not yet. What was adopted under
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
        // A hook comes and goes, so it gives way to whatever is meant to stay.
        // An outgoing offer must give way, as its unit's turn may depend on the one that takes over.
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

    /// It is there, and some unit wants it only created.
    pub fn is_left_alone(&self) -> bool {
        self.live.is_some() && self.foremost().any(|(_, offer)| offer.clause.create_only)
    }

    pub fn choice(&self) -> Option<&Offer> {
        self.winner().map(|(_, offer)| offer)
    }

    /// The content to apply.
    pub fn winner(&self) -> Option<(&UnitId, &Offer)> {
        let by_rank = self.winner_by_rank();
        let differs =
            |(_, offer): &(_, &Offer)| by_rank.is_none_or(|(_, best)| best.digest() != offer.digest());
        self.restrainer().filter(differs).or(by_rank)
    }

    fn running(&self) -> Option<Digest> {
        self.live.as_ref().and_then(|live| live.stamp).or(self.confirmed)
    }

    /// The offer that a rollout keeps the object to.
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

    /// By priority, then that of its holder, then by name. While Bindings differ, it is the one that is
    /// there already.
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
        // The server's own answer to an apply is the better yardstick, but is lost with a restart.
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

    /// A field that was left to the cluster is ours again, so the object is applied once more.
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

    /// Takes the object from an answer, unless the watch has been quicker.
    pub fn answered(&mut self, revision: Revision, live: Live) {
        if self.watched.is_none_or(|watched| watched < revision) {
            let is_news =
                self.live.as_ref().is_none_or(|known| known.resource_version != live.resource_version);
            self.ahead = if is_news { Some(revision) } else { self.ahead };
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

    /// How it stands once its content is applied.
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
                // Its stamps are gone, so it counts as drifted and gets them back.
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

/// How one object stands for one unit.
#[derive(Clone, Debug, PartialEq)]
pub enum ObjectState {
    /// Its kind is being listed.
    Unknown,
    Pending,
    Applied,
    /// Applied, but not current.
    Ailing(Problem),
    Failed(Problem),
}

/// What a rollout makes of a unit's offers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Restraint {
    #[default]
    Free,
    /// An object that has its content keeps that.
    Held,
    /// Its content also replaces that of its equals.
    Reverted,
}

impl Restraint {
    pub fn of(unit: &KeptUnit) -> Self {
        // A render can go on failing for ever, which must stop no other owner. A suspension is meant to.
        let has_failed = unit.terms.as_ref().is_some_and(|terms| terms.may_last && !terms.suspended);
        match unit.staging.map(|staging| staging.gate()) {
            Some(Gate::Revert) if !unit.held => Self::Reverted,
            Some(Gate::Revert | Gate::Closed) if !has_failed => Self::Held,
            _ => Self::Free,
        }
    }
}

/// A ConfigMap or a Secret, and who reads it.
pub type ConfigId = (ObjectKey, Identity);
