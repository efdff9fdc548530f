//! The work queue, which decides which object is written next. It holds keys, never operations: an operation is decided
//! when it starts.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use spokesync_proto::ObjectKey;
use spokesync_runtime::special::calls_a_server;

use super::io::{Operation, Task};

/// The classes of operations, in the order in which they start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Applies of Namespaces and CRDs.
    Foundations,
    Ordinary,
    /// Applies of webhooks. A webhook that was applied before its server would refuse that server's objects.
    Webhooks,
    /// Removals of objects that an operator finalizes. They go first because that operator may be among the later
    /// removals.
    FinalizedRemovals,
    /// Removals of webhooks. A webhook that outlasted its server would refuse the later removals.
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

/// What an object waits for before its operation may start.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blocker {
    /// The time of the next attempt. These blockers sort first, and by time.
    Until(Instant),
    /// A word from the hub: about a held unit, a reservation, or content that the agent has only from its stored copy.
    Hub,
    Ledger,
    /// The hub's permit to remove the object.
    Permit,
    /// The end of a suspension.
    Resumption,
    /// The first list of the cluster's autoscalers.
    Autoscalers,
    Namespace(Arc<str>),
    /// The removal of the objects in this Namespace, or of this CRD's custom resources.
    Contents,
    /// An operator's work on the finalizers of other objects that the same unit has dropped.
    Finalizers,
    /// The check of whether a tenant that wants the object may write it.
    UnverifiedOffer,
    /// An earlier step of the object's run.
    Turn,
    /// A new revision, which may still want the object, or must be ready before the object goes.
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
    /// The running operations, each with the phase that it keeps open. A retry keeps no phase open, so an object that
    /// goes on failing delays no other object.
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

    /// The next object whose operation may start. Ordinary objects wait only for their own Namespace and CRD. Later
    /// phases wait for all the work of earlier phases, and `loading` says that more of that work is still to come.
    pub fn next(&self, loading: bool, window: usize) -> Option<ObjectKey> {
        let (Place::Ready(phase), keys) = self.lines.first_key_value()? else { return None };
        let must_wait =
            *phase > Phase::Ordinary && (loading || self.running.values().flatten().any(|p| p < phase));
        if must_wait || self.running.len() >= window {
            return None;
        }
        keys.first().cloned()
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
