//! A tenant's offer counts only for an object that the tenant may write. Until that is proven the offer is unverified:
//! it displaces no other offer, and its readiness rules are not shown the object.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use spokesync_proto::{Clause, ObjectKey, UnitId};
use spokesync_runtime::{ApiError, Identity, Lanes};

use crate::{
    object::Problem,
    state::{
        Agent,
        model::{
            io::Action,
            tracked::{Failure, ObjectState},
        },
    },
};

/// The most dry runs that one tenant has under way at a time.
const CHECKS_PER_TENANT: usize = 4;

pub struct UnverifiedOffers {
    all: BTreeMap<ObjectKey, BTreeMap<UnitId, UnverifiedOffer>>,
    /// The dry runs that are to be made, in a lane for each tenant.
    checks: Lanes<Identity, (Identity, ObjectKey, UnitId)>,
}

impl Default for UnverifiedOffers {
    fn default() -> Self {
        Self { all: BTreeMap::new(), checks: Lanes::new(|(identity, ..)| identity.clone()) }
    }
}

struct UnverifiedOffer {
    clause: Clause,
    identity: Identity,
    /// A dry run has succeeded.
    is_proven: bool,
    check: Check,
    failure: Option<Box<Failure>>,
    /// The cluster has said no, and not merely failed to answer.
    is_refused: bool,
    counts: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Check {
    None,
    Waiting,
    Running,
}

impl UnverifiedOffers {
    fn of(&self, key: &ObjectKey) -> impl Iterator<Item = (&UnitId, &UnverifiedOffer)> + use<'_> {
        self.all.get(key).into_iter().flatten()
    }

    pub fn has_any(&self, key: &ObjectKey) -> bool {
        self.all.contains_key(key)
    }

    /// Whether some tenant's offer for the object may yet turn out to count.
    pub fn is_undecided(&self, key: &ObjectKey) -> bool {
        self.of(key).any(|(_, offer)| !offer.counts && !offer.is_refused)
    }

    pub fn is_void(&self, key: &ObjectKey, unit: &UnitId) -> bool {
        self.of(key).any(|(id, offer)| id == unit && !offer.counts)
    }

    pub fn is_unproven(&self, key: &ObjectKey, unit: &UnitId) -> bool {
        self.of(key).any(|(id, offer)| id == unit && !offer.is_proven)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.checks.next_timer()
    }
}

impl Agent {
    /// Records the unit's new clause for the object. `clause` is `None` if the unit has dropped the object.
    pub(crate) fn update_unverified_offer(&mut self, id: &UnitId, key: &ObjectKey, clause: Option<&Clause>) {
        let identity = self.runs.identity(id);
        let unverified = self.unverified.all.entry(key.clone()).or_default();
        let earlier = unverified.remove(id);
        let counted = earlier.as_ref().is_none_or(|earlier| earlier.counts);
        let earlier = earlier.filter(|earlier| earlier.identity == identity);
        let mut is_void = false;
        if identity.is_some()
            && let Some(clause) = clause
        {
            let offer = UnverifiedOffer {
                clause: clause.clone(),
                identity,
                is_proven: earlier.as_ref().is_some_and(|earlier| earlier.is_proven),
                check: Check::None,
                failure: None,
                is_refused: false,
                counts: earlier.is_some_and(|earlier| earlier.counts),
            };
            is_void = !offer.counts;
            unverified.insert(id.clone(), offer);
        }
        if unverified.is_empty() {
            self.unverified.all.remove(key);
        }
        match clause {
            Some(clause) if is_void => {
                self.retract_offer(id, key);
                self.follow_kind_of(id, clause, &Default::default());
            }
            None if !counted => self.reports.set_state(id, key, ObjectState::Applied),
            clause => self.update_offer(id, key, clause),
        }
        self.dirty.insert(key.clone());
    }

    /// Decides which tenants' offers for the object count. It is called before the object is planned. If the object
    /// does not exist and nobody else wants it, the tenant's own write is proof enough, because that write can only
    /// create.
    pub(crate) fn weigh_unverified_offers(&mut self, key: &ObjectKey, now: Instant) {
        let Some(tracked) = self.objects.get(key) else { return };
        let identities = tracked.offers.values().map(|offer| &offer.identity);
        let identities =
            BTreeSet::from_iter(identities.chain(self.unverified.of(key).map(|(_, offer)| &offer.identity)));
        let is_uncontested = tracked.live.is_none() && identities.len() == 1;
        let writer = tracked.live.as_ref().map(|live| &live.applied_as);
        let is_known = self.kinds.get(&key.kind).is_some_and(|kind| kind.listed || kind.problem.is_some());
        let mut changes = Vec::new();
        for (id, offer) in self.unverified.all.get_mut(key).into_iter().flatten() {
            offer.is_proven |= writer == Some(&offer.identity);
            let counts = offer.is_proven || is_uncontested;
            if std::mem::replace(&mut offer.counts, counts) != counts {
                changes.push((id.clone(), counts.then(|| offer.clause.clone())));
            }
            if counts {
                continue;
            }
            let failure = offer.failure.as_deref();
            let standing =
                failure.map_or(ObjectState::Pending, |failure| ObjectState::Failed(failure.problem.clone()));
            self.reports.set_state(id, key, standing);
            self.runs.touched.insert(id.clone());
            if is_known && offer.check == Check::None {
                let at = failure.map_or(now, |failure| failure.retry_at);
                offer.check = Check::Waiting;
                let check = (offer.identity.clone(), key.clone(), id.clone());
                self.unverified.checks.schedule(&check, at, CHECKS_PER_TENANT);
            }
        }
        for (id, clause) in changes {
            match clause {
                Some(clause) => self.update_offer(&id, key, Some(&clause)),
                None => self.retract_offer(&id, key),
            }
        }
    }

    pub(crate) fn start_checks(&mut self, now: Instant) {
        let UnverifiedOffers { all, checks } = &mut self.unverified;
        while let Some(check) = checks.start(now) {
            let (identity, key, id) = &check;
            match all.get_mut(key).and_then(|offers| offers.get_mut(id)) {
                Some(offer) if offer.identity == *identity && offer.check == Check::Waiting => {
                    offer.check = Check::Running;
                    self.actions.push(Action::Check(id.clone(), offer.clause.clone(), identity.clone()));
                }
                // The offer has been replaced or withdrawn since.
                _ => checks.finish(&check),
            }
        }
    }

    pub(crate) fn record_check(
        &mut self,
        (id, clause, identity): (UnitId, Clause, Identity),
        result: Result<(), ApiError>,
        now: Instant,
    ) {
        let key = clause.key();
        self.unverified.checks.finish(&(identity.clone(), key.clone(), id.clone()));
        let is_confidential =
            crate::state::is_confidential(key, self.runs.all.get(&id).and_then(|run| run.content_terms()));
        let offer = self.unverified.all.get_mut(key).and_then(|unverified| unverified.get_mut(&id));
        let is_awaited = |offer: &&mut UnverifiedOffer| {
            offer.check == Check::Running && offer.identity == identity && offer.clause == clause
        };
        let Some(offer) = offer.filter(is_awaited) else { return };
        offer.check = Check::None;
        match result {
            Ok(()) => offer.is_proven = true,
            // The server checks rights first, so a 404 means that only the object's Namespace or CRD is missing.
            Err(error) if error.is_not_found() => offer.is_proven = true,
            Err(error) => {
                offer.is_refused |= error.code().is_some_and(|code| (400..429).contains(&code));
                Failure::repeat(&mut offer.failure, Problem::refused(&error, is_confidential), now);
            }
        }
        self.dirty.insert(key.clone());
    }
}
