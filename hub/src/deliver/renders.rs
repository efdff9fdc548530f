//! Renders, each kept for as long as some cluster's component has those inputs. Deliveries take turns.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use spokesync_api::names::ClusterName;
use spokesync_proto::Digest;
use spokesync_render::render::{Failure, Rendered, Request};
use spokesync_runtime::Backoff;

use super::Key;
use crate::jobs::Turns;

pub struct RenderJob {
    pub delivery: Key,
    pub slot: Digest,
    pub request: Request,
}

pub struct RenderDone {
    pub delivery: Key,
    pub slot: Digest,
    pub result: Result<Rendered, Failure>,
}

#[derive(Default)]
pub struct Renders {
    slots: HashMap<Digest, Slot>,
    queues: HashMap<Key, VecDeque<Digest>>,
    turns: Turns<Key>,
    retries: BTreeSet<(Instant, Key, Digest)>,
}

struct Slot {
    /// Until it has a lasting result, as it keeps artifacts on disk.
    request: Option<Request>,
    /// The digest of its recipe, if it is meant for all clusters that are alike.
    shared_recipe: Option<Digest>,
    users: BTreeSet<ClusterName>,
    result: Option<Result<Rendered, Failure>>,
    backoff: Backoff,
}

impl Renders {
    pub fn result(&self, slot: Digest) -> Option<&Result<Rendered, Failure>> {
        self.slots.get(&slot)?.result.as_ref()
    }

    pub fn claim(
        &mut self,
        delivery: &Key,
        cluster: &ClusterName,
        slot: Digest,
        shared_recipe: Option<Digest>,
        request: impl FnOnce() -> Request,
    ) {
        if !self.slots.contains_key(&slot) {
            self.enqueue(delivery, slot);
        }
        let backoff = Backoff::exact(Duration::from_secs(5), Duration::from_secs(300));
        let new = || Slot {
            request: Some(request()),
            shared_recipe,
            users: BTreeSet::new(),
            result: None,
            backoff,
        };
        self.slots.entry(slot).or_insert_with(new).users.insert(cluster.clone());
    }

    pub fn release(&mut self, slot: Digest, cluster: &ClusterName) {
        if self.slots.get_mut(&slot).is_some_and(|slot| slot.users.remove(cluster) && slot.users.is_empty()) {
            self.slots.remove(&slot);
        }
    }

    fn enqueue(&mut self, delivery: &Key, slot: Digest) {
        self.queues.entry(delivery.clone()).or_default().push_back(slot);
        self.turns.request(delivery);
    }

    pub fn backlog(&self) -> usize {
        self.slots.values().filter(|slot| slot.result.is_none()).count()
    }

    pub fn waiting_deliveries(&self) -> usize {
        self.queues.len()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.retries.first().map(|(at, ..)| *at)
    }

    pub fn next_job(&mut self, now: Instant) -> Option<RenderJob> {
        while self.next_timer().is_some_and(|at| at <= now) {
            let (_, delivery, slot) = self.retries.pop_first()?;
            self.enqueue(&delivery, slot);
        }
        self.turns.start(|delivery| {
            let queue = self.queues.get_mut(delivery)?;
            let next = std::iter::from_fn(|| queue.pop_front())
                .find_map(|slot| Some((slot, self.slots.get(&slot)?.request.clone()?)));
            if queue.is_empty() {
                self.queues.remove(delivery);
            }
            next.map(|(slot, request)| RenderJob { delivery: delivery.clone(), slot, request })
        })
    }

    /// Returns the clusters that it is for, and the recipe if that proves to need a render for each of them.
    pub fn finish(
        &mut self,
        RenderDone { delivery, slot: digest, result }: RenderDone,
        now: Instant,
    ) -> (Vec<ClusterName>, Option<Digest>) {
        self.turns.finish(&delivery);
        let Some(slot) = self.slots.get_mut(&digest) else { return (Vec::new(), None) };
        match &result {
            Err(failure) if failure.is_transient => {
                self.retries.extend([(now + slot.backoff.next_delay(), delivery, digest)])
            }
            _ => slot.request = None,
        }
        let volatile =
            slot.shared_recipe.filter(|_| result.as_ref().is_ok_and(|rendered| rendered.is_volatile));
        slot.result = volatile.is_none().then_some(result);
        (slot.users.iter().cloned().collect(), volatile)
    }
}
