//! Renders, each kept for as long as some cluster's component has those inputs. Deliveries take turns,
//! and so do tenants, each with one render at a time and apart from the hub's namespace.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use spokesync_api::names::ClusterName;
use spokesync_proto::Digest;
use spokesync_render::render::{Failure, Rendered, Request, Wait};
use spokesync_runtime::Backoff;

use super::{Key, namespace_of};
use crate::jobs::Turns;

const TENANTS_AT_A_TIME: usize = 8;
/// After an expander has said to wait.
const ASK_AGAIN: Duration = Duration::from_secs(10);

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
    /// The hub's namespace.
    system: String,
    turns: Turns<Key>,
    tenants: Turns<String>,
    turns_of_tenants: HashMap<String, Turns<Key>>,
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
    pub fn new(system: &str) -> Self {
        Self { system: system.into(), tenants: Turns::new(TENANTS_AT_A_TIME), ..Self::default() }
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
        let Some(tenant) = self.tenant_of(delivery) else { return self.turns.request(delivery) };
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
        self.retries.first().map(|(at, ..)| *at)
    }

    pub fn next_job(&mut self, now: Instant) -> Option<RenderJob> {
        while self.next_timer().is_some_and(|at| at <= now) {
            let (_, delivery, slot) = self.retries.pop_first()?;
            self.enqueue(&delivery, slot);
        }
        let mut make = |delivery: &Key| {
            let queue = self.queues.get_mut(delivery)?;
            let next = std::iter::from_fn(|| queue.pop_front())
                .find_map(|slot| Some((slot, self.slots.get(&slot)?.request.clone()?)));
            if queue.is_empty() {
                self.queues.remove(delivery);
            }
            next.map(|(slot, request)| RenderJob { delivery: delivery.clone(), slot, request })
        };
        self.turns.start(&mut make).or_else(|| {
            self.tenants.start(|tenant| {
                let turns = self.turns_of_tenants.get_mut(tenant)?;
                let job = turns.start(&mut make);
                if turns.is_idle() {
                    self.turns_of_tenants.remove(tenant);
                }
                job
            })
        })
    }

    /// Returns the clusters that it is for, and the recipe if that proves to need a render for each of them.
    pub fn finish(
        &mut self,
        RenderDone { delivery, slot: digest, result }: RenderDone,
        now: Instant,
    ) -> (Vec<ClusterName>, Option<Digest>) {
        match self.tenant_of(&delivery) {
            None => self.turns.finish(&delivery),
            Some(tenant) => {
                self.tenants.finish(&tenant);
                self.turns_of_tenants.entry(tenant).and_modify(|turns| turns.finish(&delivery));
            }
        }
        let Some(slot) = self.slots.get_mut(&digest) else { return (Vec::new(), None) };
        match &result {
            Err(failure) if failure.is_transient => {
                self.retries.extend([(now + slot.backoff.next_delay(), delivery, digest)])
            }
            Ok(Rendered { wait: Some((_, Wait::Later(_))), .. }) => {
                self.retries.extend([(now + ASK_AGAIN, delivery, digest)])
            }
            _ => slot.request = None,
        }
        let volatile =
            slot.shared_recipe.filter(|_| result.as_ref().is_ok_and(|rendered| rendered.is_volatile));
        slot.result = volatile.is_none().then_some(result);
        (slot.users.iter().cloned().collect(), volatile)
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
            renders.claim(
                &key.as_str().into(),
                &"oslo".parse().unwrap(),
                Digest::of(&key),
                None,
                Request::default,
            );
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
    }
}
