//! A bystander is a Delivery whose Source is being fetched, or has a new revision, while nothing that the Delivery reads
//! has changed. A commit to a large repository makes many. Their clusters are evaluated late and a few at a time, so
//! that what the commit did change goes out first. If the fetch ends meanwhile, those clusters are sent nothing.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use spokesync_api::Reason;
use spokesync_proto::Digest;
use spokesync_runtime::WorkQueue;

use super::{compiled::CompiledDelivery, component::CompiledComponent};
use crate::model::DeliveryId;

/// How long a fetch may take before the Source's readers are held, and their status says so.
const FOR_A_FETCH: Duration = Duration::from_secs(3);
/// How long a bystander waits to report a new revision.
const FOR_OTHERS: Duration = Duration::from_millis(500);

/// What a Delivery's directives take from its Sources and values, for each component and variant.
#[derive(Clone)]
pub struct Reading(Vec<ComponentReading>);

#[derive(Clone)]
struct ComponentReading {
    /// The digest of the recipe, or `None` while a Source is being fetched.
    recipe: Option<Digest>,
    footprint: Digest,
    repositories: Vec<String>,
}

impl ComponentReading {
    /// Returns `None` if something is amiss, or if the component is a Package's.
    fn of(component: &CompiledComponent) -> Option<Self> {
        let CompiledComponent {
            recipe,
            footprint,
            repositories,
            is_loading,
            upgrade_path: None,
            lender: None,
            fetch_trouble: None,
            is_behind: false,
            // These follow from the spec, or show only in the status and the history.
            unit: _,
            is_suspended: _,
            suspended_source: _,
            origin: _,
            revision: _,
            provenance: _,
        } = component
        else {
            return None;
        };
        let recipe = match recipe {
            Ok(known) if !is_loading => Some(known.digest),
            Err(obstacle) if obstacle.reason == Reason::Fetching => None,
            _ => return None,
        };
        Some(Self { recipe, footprint: *footprint, repositories: repositories.clone() })
    }

    fn stands_by(&self, earlier: &Self) -> bool {
        earlier.recipe.is_some_and(|earlier| self.recipe.is_none_or(|recipe| recipe == earlier))
            && (self.footprint, &self.repositories) == (earlier.footprint, &earlier.repositories)
    }
}

impl Reading {
    /// Returns `None` for a Delivery that cannot be a bystander. One with a rollout cannot, as its directives name the
    /// revision.
    pub fn of(delivery: &CompiledDelivery) -> Option<Self> {
        if delivery.spec.rollout.is_some() {
            return None;
        }
        let components = delivery.components.iter().chain(delivery.variants());
        components.map(ComponentReading::of).collect::<Option<_>>().map(Self)
    }

    fn stands_by(&self, earlier: &Self) -> bool {
        self.0.len() == earlier.0.len()
            && self.0.iter().zip(&earlier.0).all(|(now, earlier)| now.stands_by(earlier))
    }
}

#[derive(Default)]
pub struct Bystanders {
    queue: WorkQueue<DeliveryId>,
    all: HashMap<DeliveryId, Bystander>,
    /// The Deliveries whose status write was put off, and has yet to be made. None of them becomes a bystander anew, or
    /// frequent commits would keep its status from being written at all.
    unwritten: HashSet<DeliveryId>,
}

struct Bystander {
    /// What its clusters were last evaluated with.
    evaluated: Reading,
    awaits_a_fetch: bool,
}

impl Bystanders {
    /// Puts off the evaluation of a Delivery whose reading has gone from `before` to `after`, if that makes it a
    /// bystander. Returns whether it does.
    pub fn admit(
        &mut self,
        id: &DeliveryId,
        before: Option<Reading>,
        after: Option<Reading>,
        now: Instant,
    ) -> bool {
        if self.unwritten.contains(id) && !self.all.contains_key(id) {
            return false;
        }
        let evaluated = self.all.get(id).map(|bystander| bystander.evaluated.clone()).or(before);
        let Some((after, evaluated)) =
            after.zip(evaluated).filter(|(after, evaluated)| after.stands_by(evaluated))
        else {
            return false;
        };
        let awaits_a_fetch = after.0.iter().any(|component| component.recipe.is_none());
        self.queue.add_at(id, now + if awaits_a_fetch { FOR_A_FETCH } else { FOR_OTHERS });
        self.all.insert(id.clone(), Bystander { evaluated, awaits_a_fetch });
        true
    }

    /// Whether a write of the Delivery's status must wait, as its states on its clusters are not current.
    pub fn puts_off_status(&mut self, id: &DeliveryId) -> bool {
        let is_a_bystander = self.all.contains_key(id);
        if is_a_bystander {
            self.unwritten.insert(id.clone());
        }
        is_a_bystander
    }

    pub fn owes_a_status(&self, id: &DeliveryId) -> bool {
        self.unwritten.contains(id)
    }

    /// Notes that the Delivery's status is being written, or that the Delivery is gone.
    pub fn settle_status(&mut self, id: &DeliveryId) {
        self.unwritten.remove(id);
    }

    /// Whether the Delivery may be about to change, although its states on its clusters do not say so.
    pub fn awaits_a_fetch(&self, id: &DeliveryId) -> bool {
        self.all.get(id).is_some_and(|bystander| bystander.awaits_a_fetch)
    }

    /// A bystander that has waited long enough. It stays one until `release`.
    pub fn pop_due(&mut self, now: Instant) -> Option<DeliveryId> {
        self.queue.pop_due(now)
    }

    /// Notes that the Delivery's clusters are being evaluated.
    pub fn release(&mut self, id: &DeliveryId) {
        self.queue.remove(id);
        self.all.remove(id);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.queue.next_timer()
    }
}
