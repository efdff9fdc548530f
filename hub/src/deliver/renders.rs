//! Renders, each kept for as long as some cluster's component has those inputs. Deliveries take turns,
//! and so do tenants, each with one render at a time and apart from the hub's namespace. A render that is slow
//! gives up its place to the next Delivery, and goes on beside it.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use spokesync_api::{Reason, names::ClusterName};
use spokesync_proto::Digest;
use spokesync_render::render::{Access, Failure, Rendered, Request, Wait};
use spokesync_runtime::Backoff;

use super::{Key, namespace_of};
use crate::jobs::Turns;

const TENANTS_AT_A_TIME: usize = 8;
const AT_A_TIME: usize = 2;
const SLOW: Duration = Duration::from_secs(1);
const MAX_SLOW: usize = 6;
/// A chart's render spends much of its time waiting for its cluster, so a few more may run beside a Delivery's own turn.
const EXTRA_LANES: usize = 2;
/// After an expander has said to wait.
const ASK_AGAIN: Duration = Duration::from_secs(10);

pub struct RenderJob {
    pub delivery: Key,
    pub slot: Digest,
    pub request: Request,
    /// The one that it is for, if it may have to ask that.
    pub cluster: Option<ClusterName>,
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
    /// The hub's namespace.
    system: String,
    turns: Turns<Key>,
    /// When each render that has one of those turns began.
    began: HashMap<Digest, Instant>,
    /// When the next of them turns slow, if another waits for that.
    next_slow: Option<Instant>,
    extra_turns: Turns<(Key, usize)>,
    extra_lanes: HashMap<Digest, usize>,
    tenants: Turns<String>,
    turns_of_tenants: HashMap<String, Turns<Key>>,
    retries: BTreeSet<(Instant, Key, Digest)>,
}

struct Slot {
    /// Until it has a lasting result, as it keeps artifacts on disk.
    request: Option<Request>,
    is_running: bool,
    /// It was given up while it ran. If it is wanted again by then, what it has read may be out of date.
    is_outdated: bool,
    users: BTreeSet<ClusterName>,
    result: Option<Result<Rendered, Failure>>,
    backoff: Backoff,
}

impl Slot {
    fn asks_its_cluster(&self) -> bool {
        self.request.as_ref().is_some_and(|request| matches!(request.access, Access::Through(_)))
    }
}

impl Renders {
    pub fn new(system: &str) -> Self {
        Self {
            system: system.into(),
            tenants: Turns::new(TENANTS_AT_A_TIME),
            extra_turns: Turns::new(EXTRA_LANES),
            ..Self::default()
        }
    }

    fn tenant_of(&self, delivery: &str) -> Option<String> {
        Some(namespace_of(delivery)).filter(|namespace| *namespace != self.system).map(String::from)
    }

    pub fn result(&self, slot: Digest) -> Option<&Result<Rendered, Failure>> {
        self.slots.get(&slot)?.result.as_ref()
    }

    pub fn claim(
        &mut self,
        delivery: &Key,
        cluster: &ClusterName,
        slot: Digest,
        request: impl FnOnce() -> Request,
    ) {
        let is_new = !self.slots.contains_key(&slot);
        let backoff = Backoff::exact(Duration::from_secs(5), Duration::from_secs(300));
        let new = || Slot {
            request: Some(request()),
            is_running: false,
            is_outdated: false,
            users: BTreeSet::new(),
            result: None,
            backoff,
        };
        self.slots.entry(slot).or_insert_with(new).users.insert(cluster.clone());
        if is_new {
            self.enqueue(delivery, slot);
        }
    }

    /// If the render has found its cluster away, it is made again now.
    pub fn resume(&mut self, delivery: &Key, digest: Digest) {
        let is_unreachable = |slot: &&mut Slot| matches!(&slot.result, Some(Err(failure)) if failure.reason == Reason::Unreachable);
        if let Some(slot) = self.slots.get_mut(&digest).filter(is_unreachable) {
            slot.result = None;
            self.retries.retain(|(.., other)| *other != digest);
            self.enqueue(delivery, digest);
        }
    }

    pub fn release(&mut self, digest: Digest, cluster: &ClusterName) {
        let Some(slot) = self.slots.get_mut(&digest) else { return };
        if !slot.users.remove(cluster) || !slot.users.is_empty() {
            return;
        }
        if slot.is_running {
            slot.is_outdated = slot.asks_its_cluster();
        } else {
            self.slots.remove(&digest);
        }
    }

    fn enqueue(&mut self, delivery: &Key, slot: Digest) {
        self.queues.entry(delivery.clone()).or_default().push_back(slot);
        let Some(tenant) = self.tenant_of(delivery) else {
            if self.slots.get(&slot).is_some_and(Slot::asks_its_cluster) {
                (0..EXTRA_LANES).for_each(|lane| self.extra_turns.request(&(delivery.clone(), lane)));
            }
            return self.turns.request(delivery);
        };
        self.tenants.request(&tenant);
        self.turns_of_tenants.entry(tenant).or_insert_with(|| Turns::new(1)).request(delivery);
    }

    pub fn backlog(&self) -> usize {
        self.slots.values().filter(|slot| slot.result.is_none()).count()
    }

    pub fn waiting_deliveries(&self) -> usize {
        self.queues.len()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.retries.first().map(|(at, ..)| *at).into_iter().chain(self.next_slow).min()
    }

    pub fn next_job(&mut self, now: Instant) -> Option<RenderJob> {
        while self.retries.first().is_some_and(|(at, ..)| *at <= now) {
            let (_, delivery, slot) = self.retries.pop_first()?;
            self.enqueue(&delivery, slot);
        }
        let mut make = |delivery: &Key| {
            let queue = self.queues.get_mut(delivery)?;
            let job = std::iter::from_fn(|| queue.pop_front()).find_map(|digest| {
                let slot = self.slots.get_mut(&digest).filter(|slot| !slot.is_running)?;
                let (request, cluster) =
                    (slot.request.clone()?, slot.users.first().filter(|_| slot.asks_its_cluster()).cloned());
                slot.is_running = true;
                Some(RenderJob { delivery: delivery.clone(), slot: digest, request, cluster })
            });
            if queue.is_empty() {
                self.queues.remove(delivery);
            }
            job
        };
        let slow = self.began.values().filter(|began| **began + SLOW <= now).count();
        self.turns.set_width(AT_A_TIME + slow.min(MAX_SLOW));
        if let Some(job) = self.turns.start(&mut make) {
            self.began.insert(job.slot, now);
            return Some(job);
        }
        self.next_slow = self
            .began
            .values()
            .map(|began| *began + SLOW)
            .filter(|at| now < *at && self.turns.has_waiting())
            .min();
        if let Some((job, lane)) = self.extra_turns.start(|(delivery, lane)| Some((make(delivery)?, *lane))) {
            self.extra_lanes.insert(job.slot, lane);
            return Some(job);
        }
        self.tenants.start(|tenant| {
            let turns = self.turns_of_tenants.get_mut(tenant)?;
            let job = turns.start(&mut make);
            if turns.is_idle() {
                self.turns_of_tenants.remove(tenant);
            }
            job
        })
    }

    /// Returns the clusters that it is for.
    pub fn finish(
        &mut self,
        RenderDone { delivery, slot: digest, result }: RenderDone,
        now: Instant,
    ) -> Vec<ClusterName> {
        match (self.tenant_of(&delivery), self.extra_lanes.remove(&digest)) {
            (None, Some(lane)) => self.extra_turns.finish(&(delivery.clone(), lane)),
            (None, None) => {
                self.began.remove(&digest);
                self.turns.finish(&delivery);
            }
            (Some(tenant), _) => {
                self.tenants.finish(&tenant);
                self.turns_of_tenants.entry(tenant).and_modify(|turns| turns.finish(&delivery));
            }
        }
        let Some(slot) = self.slots.get_mut(&digest) else { return Vec::new() };
        slot.is_running = false;
        if slot.users.is_empty() || std::mem::take(&mut slot.is_outdated) {
            if slot.users.is_empty() {
                self.slots.remove(&digest);
            } else {
                self.enqueue(&delivery, digest);
            }
            return Vec::new();
        }
        match &result {
            Err(failure) if failure.is_transient => {
                self.retries.extend([(now + slot.backoff.next_delay(), delivery, digest)])
            }
            Ok(Rendered { wait: Some((_, Wait::Later(_))), .. }) => {
                self.retries.extend([(now + ASK_AGAIN, delivery, digest)])
            }
            _ => slot.request = None,
        }
        slot.result = Some(result);
        slot.users.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_with_many_slow_renders_holds_up_neither_another_tenant_nor_the_hubs_namespace() {
        let (mut renders, now) = (Renders::new("system"), Instant::now());
        let keys = (0..50)
            .map(|index| format!("busy/{index}"))
            .chain(["calm/a", "system/a", "system/b", "system/c"].map(String::from));
        for key in keys {
            renders.claim(&key.as_str().into(), &"oslo".parse().unwrap(), Digest::of(&key), Request::default);
        }
        let started = |renders: &mut Renders| {
            Vec::from_iter(std::iter::from_fn(|| renders.next_job(now)).map(|job| job.delivery.to_string()))
        };
        assert_eq!(started(&mut renders), ["system/a", "system/b", "busy/0", "calm/a"]);
        renders.finish(
            RenderDone {
                delivery: "busy/0".into(),
                slot: Digest::of("busy/0"),
                result: Ok(Rendered::default()),
            },
            now,
        );
        assert_eq!(started(&mut renders), ["busy/1"]);
        assert_eq!(renders.next_timer(), Some(now + SLOW));
        assert_eq!(&*renders.next_job(now + SLOW).unwrap().delivery, "system/c");
    }
}
