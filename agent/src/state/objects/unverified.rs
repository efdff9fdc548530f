//! A tenant's offer counts only for an object that the tenant can write. Until that is known it is a mere
//! claim: it displaces nobody, and none of its rules is shown the object.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use spokesync_proto::{Clause, ObjectKey, UnitId};
use spokesync_runtime::{ApiError, Identity};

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

/// Each has as many dry runs under way as this, at most.
const CHECKS_PER_TENANT: usize = 4;

#[derive(Default)]
pub struct UnverifiedOffers {
    all: BTreeMap<ObjectKey, BTreeMap<UnitId, UnverifiedOffer>>,
    /// The dry runs that are to be made, each with its earliest time.
    due: BTreeMap<Identity, BTreeSet<(Instant, ObjectKey, UnitId)>>,
    running: BTreeMap<Identity, usize>,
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
    Due(Instant),
    Running,
}

impl UnverifiedOffers {
    fn of(&self, key: &ObjectKey) -> impl Iterator<Item = (&UnitId, &UnverifiedOffer)> + use<'_> {
        self.all.get(key).into_iter().flatten()
    }

    pub fn has_any(&self, key: &ObjectKey) -> bool {
        self.all.contains_key(key)
    }

    /// Some tenant may turn out to want it.
    pub fn is_undecided(&self, key: &ObjectKey) -> bool {
        self.of(key).any(|(_, unverified_offer)| !unverified_offer.counts && !unverified_offer.is_refused)
    }

    pub fn is_void(&self, key: &ObjectKey, unit: &UnitId) -> bool {
        self.of(key).any(|(id, unverified_offer)| id == unit && !unverified_offer.counts)
    }

    pub fn is_unproven(&self, key: &ObjectKey, unit: &UnitId) -> bool {
        self.of(key).any(|(id, unverified_offer)| id == unit && !unverified_offer.is_proven)
    }

    fn has_room(&self, identity: &Identity) -> bool {
        self.running.get(identity).is_none_or(|running| *running < CHECKS_PER_TENANT)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let open = self.due.iter().filter(|(identity, _)| self.has_room(identity));
        open.filter_map(|(_, due)| Some(due.first()?.0)).min()
    }
}

impl Agent {
    /// The unit has this clause now, or none for this key.
    pub(crate) fn update_claim(&mut self, id: &UnitId, key: &ObjectKey, clause: Option<&Clause>) {
        let identity = self.runs.identity(id);
        let unverified = self.unverified.all.entry(key.clone()).or_default();
        let earlier = unverified.remove(id);
        let counted = earlier.as_ref().is_none_or(|earlier| earlier.counts);
        let earlier = earlier.filter(|earlier| earlier.identity == identity);
        let unverified_offer = clause.filter(|_| identity.is_some()).map(|clause| UnverifiedOffer {
            clause: clause.clone(),
            identity,
            is_proven: earlier.as_ref().is_some_and(|earlier| earlier.is_proven),
            check: Check::None,
            failure: None,
            is_refused: false,
            counts: earlier.is_some_and(|earlier| earlier.counts),
        });
        let is_void = unverified_offer.as_ref().is_some_and(|unverified_offer| !unverified_offer.counts);
        unverified.extend(unverified_offer.map(|unverified_offer| (id.clone(), unverified_offer)));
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

    /// Comes before the object is planned. Where nothing is there and nobody else wants anything, the
    /// tenant's own write is proof enough, as that can only create.
    pub(crate) fn weigh_claims(&mut self, key: &ObjectKey, now: Instant) {
        let Some(tracked) = self.objects.get(key) else { return };
        let identities = tracked.offers.values().map(|offer| &offer.identity);
        let identities = BTreeSet::from_iter(
            identities.chain(self.unverified.of(key).map(|(_, unverified_offer)| &unverified_offer.identity)),
        );
        let is_uncontested = tracked.live.is_none() && identities.len() == 1;
        let writer = tracked.live.as_ref().map(|live| &live.applied_as);
        let is_known = self.kinds.get(&key.kind).is_some_and(|kind| kind.listed || kind.problem.is_some());
        let mut changes = Vec::new();
        for (id, unverified_offer) in self.unverified.all.get_mut(key).into_iter().flatten() {
            unverified_offer.is_proven |= writer == Some(&unverified_offer.identity);
            let counts = unverified_offer.is_proven || is_uncontested;
            if std::mem::replace(&mut unverified_offer.counts, counts) != counts {
                changes.push((id.clone(), counts.then(|| unverified_offer.clause.clone())));
            }
            if counts {
                continue;
            }
            let failure = unverified_offer.failure.as_deref();
            let standing =
                failure.map_or(ObjectState::Pending, |failure| ObjectState::Failed(failure.problem.clone()));
            self.reports.set_state(id, key, standing);
            self.runs.touched.insert(id.clone());
            if is_known && unverified_offer.check == Check::None {
                let at = failure.map_or(now, |failure| failure.retry_at);
                unverified_offer.check = Check::Due(at);
                self.unverified.due.entry(unverified_offer.identity.clone()).or_default().insert((
                    at,
                    key.clone(),
                    id.clone(),
                ));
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
        let UnverifiedOffers { all, due, running } = &mut self.unverified;
        due.retain(|identity, due| {
            let running = running.entry(identity.clone()).or_default();
            while *running < CHECKS_PER_TENANT && due.first().is_some_and(|(at, ..)| *at <= now) {
                let Some((at, key, id)) = due.pop_first() else { break };
                let unverified_offer = all.get_mut(&key).and_then(|unverified| unverified.get_mut(&id));
                if let Some(unverified_offer) = unverified_offer.filter(|unverified_offer| {
                    unverified_offer.identity == *identity && unverified_offer.check == Check::Due(at)
                }) {
                    unverified_offer.check = Check::Running;
                    *running += 1;
                    self.actions.push(Action::Check(id, unverified_offer.clause.clone(), identity.clone()));
                }
            }
            !due.is_empty()
        });
    }

    pub(crate) fn record_check(
        &mut self,
        (id, clause, identity): (UnitId, Clause, Identity),
        result: Result<(), ApiError>,
        now: Instant,
    ) {
        self.unverified
            .running
            .entry(identity.clone())
            .and_modify(|running| *running = running.saturating_sub(1));
        self.unverified.running.retain(|_, running| *running > 0);
        let key = clause.key();
        let is_confidential = crate::state::is_confidential(
            key,
            self.runs.all.get(&id).into_iter().flat_map(|run| run.releases()),
        );
        let unverified_offer =
            self.unverified.all.get_mut(key).and_then(|unverified| unverified.get_mut(&id));
        let is_awaited = |unverified_offer: &&mut UnverifiedOffer| {
            unverified_offer.check == Check::Running
                && unverified_offer.identity == identity
                && unverified_offer.clause == clause
        };
        let Some(unverified_offer) = unverified_offer.filter(is_awaited) else { return };
        unverified_offer.check = Check::None;
        match result {
            Ok(()) => unverified_offer.is_proven = true,
            // Rights are checked first, so only its Namespace or its CRD is missing.
            Err(error) if error.is_not_found() => unverified_offer.is_proven = true,
            Err(error) => {
                unverified_offer.is_refused |= error.code().is_some_and(|code| (400..429).contains(&code));
                Failure::repeat(
                    &mut unverified_offer.failure,
                    Problem::refused(&error, is_confidential),
                    now,
                );
            }
        }
        self.dirty.insert(key.clone());
    }
}
