//! Whose turn it is. The queue holds keys, never operations: those are decided when they start.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use spokesync_proto::ObjectKey;
use spokesync_runtime::special::calls_a_server;

use super::io::{Operation, Task};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Namespaces and CRDs.
    Foundations,
    Ordinary,
    /// A webhook that came before its server would refuse that server.
    Webhooks,
    /// Removals of what an operator finalizes. That operator may be among the later removals.
    FinalizedRemovals,
    /// A webhook that outlasted its server would refuse the later removals.
    WebhookRemovals,
    Removals,
    FoundationRemovals,
}

impl Phase {
    pub fn of(Operation { key, task, .. }: &Operation) -> Self {
        let is_foundation = key.kind.is_namespace() || key.kind.is_crd();
        let is_webhook = calls_a_server(key.kind.parts());
        match task {
            Task::Remove(_) if is_foundation => Self::FoundationRemovals,
            Task::Remove(remove) if remove.needs_an_operator => Self::FinalizedRemovals,
            Task::Remove(_) if is_webhook => Self::WebhookRemovals,
            Task::Remove(_) => Self::Removals,
            _ if is_foundation => Self::Foundations,
            _ if is_webhook => Self::Webhooks,
            _ => Self::Ordinary,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blocker {
    /// The next attempt. These sort first, and by time.
    Until(Instant),
    /// A held unit, a reservation, or the hub's word on what is only remembered.
    Hub,
    Ledger,
    /// The hub's permit to remove it.
    Permit,
    /// The end of a suspension.
    Resumption,
    /// The first list of them.
    Autoscalers,
    Namespace(Arc<str>),
    /// The removal of what is inside.
    Contents,
    /// An operator's work on what the same unit has let go of.
    Finalizers,
    /// Whether a tenant that wants it may have it.
    UnverifiedOffer,
    /// An earlier step of its run.
    Turn,
    /// A new revision, which may still want it, or must first be ready.
    Revision,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Ready(Phase),
    Blocked(Blocker),
}

#[derive(Default)]
pub struct Queue {
    places: HashMap<ObjectKey, Place>,
    lines: BTreeMap<Place, BTreeSet<ObjectKey>>,
    /// With the phase that each holds open. A retry holds none, so a bad object delays no other.
    running: HashMap<ObjectKey, Option<Phase>>,
}

impl Queue {
    pub fn place(&mut self, key: &ObjectKey, place: Option<Place>) {
        if let Some(old) = self.places.remove(key)
            && self.lines.get_mut(&old).is_some_and(|line| line.remove(key) && line.is_empty())
        {
            self.lines.remove(&old);
        }
        if let Some(place) = place {
            self.lines.entry(place.clone()).or_default().insert(key.clone());
            self.places.insert(key.clone(), place);
        }
    }

    pub fn blocked_by(&self, blocker: Blocker) -> impl Iterator<Item = ObjectKey> + use<'_> {
        self.lines.get(&Place::Blocked(blocker)).into_iter().flatten().cloned()
    }

    pub fn blocker(&self, key: &ObjectKey) -> Option<&Blocker> {
        match self.places.get(key)? {
            Place::Blocked(blocker) => Some(blocker),
            Place::Ready(_) => None,
        }
    }

    /// The objects that wait for their next attempt, the earliest first.
    pub fn retries(&self) -> impl Iterator<Item = (Instant, &ObjectKey)> {
        let timed = self.lines.iter().filter_map(|(place, keys)| match place {
            Place::Blocked(Blocker::Until(at)) => Some((*at, keys)),
            _ => None,
        });
        timed.flat_map(|(at, keys)| keys.iter().map(move |key| (at, key)))
    }

    /// The object whose operation may start. Ordinary objects wait for their own Namespace and
    /// CRD only; later phases wait for all earlier work, of which more is to come while `loading`.
    pub fn next(&self, loading: bool, window: usize) -> Option<ObjectKey> {
        let (Place::Ready(phase), keys) = self.lines.first_key_value()? else { return None };
        let must_wait =
            *phase > Phase::Ordinary && (loading || self.running.values().flatten().any(|p| p < phase));
        keys.first().filter(|_| self.running.len() < window && !must_wait).cloned()
    }

    pub fn start(&mut self, key: &ObjectKey, holds: Option<Phase>) {
        self.place(key, None);
        self.running.insert(key.clone(), holds);
    }

    pub fn finish(&mut self, key: &ObjectKey) {
        self.running.remove(key);
    }

    pub fn depth(&self) -> usize {
        self.places.len() + self.running.len()
    }

    pub fn is_busy(&self) -> bool {
        !self.running.is_empty() || matches!(self.lines.first_key_value(), Some((Place::Ready(_), _)))
    }

    pub fn is_running(&self, key: &ObjectKey) -> bool {
        self.running.contains_key(key)
    }
}
