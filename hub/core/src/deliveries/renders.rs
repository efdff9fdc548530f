//! The cache of renders, and the work queues that start them. A render is kept for as long as some cluster's component
//! has its inputs. The Deliveries of the hub's namespace take turns. So do tenants, in a separate queue and each with
//! one render at a time. A slow render gives up its place to the next Delivery, and goes on beside it.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use spokesync_api::{Reason, names::ClusterName};
use spokesync_proto::Digest;
use spokesync_render::render::{Access, Failure, Rendered, Request, Wait};
use spokesync_runtime::{Backoff, WorkQueue};

use crate::{
    effects::{RenderDone, RenderJob},
    model::DeliveryId,
};

const TENANTS_AT_A_TIME: usize = 8;
const AT_A_TIME: usize = 2;
const SLOW: Duration = Duration::from_secs(1);
const MAX_SLOW: usize = 6;
/// A chart's render spends much of its time waiting for its cluster, so a few more may run beside a Delivery's own turn.
const EXTRA_LANES: usize = 2;
/// How long the hub waits before it repeats a render in which an expander has said to wait.
const ASK_AGAIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Renders {
    all: HashMap<Digest, Render>,
    /// The renders that each Delivery has yet to start.
    queues: HashMap<DeliveryId, VecDeque<Digest>>,
    /// The hub's namespace.
    system: String,
    /// The work queue for the Deliveries of the hub's namespace, each with one render at a time.
    usual: WorkQueue<DeliveryId>,
    /// When each render in `usual` began.
    began: HashMap<Digest, Instant>,
    /// When the next render in `usual` turns slow, if another Delivery is waiting for its place.
    next_slow: Option<Instant>,
    /// The work queue for the extra lanes of the Deliveries in `usual`. A key is a Delivery and the number of a lane.
    extra: WorkQueue<(DeliveryId, usize)>,
    /// The lane of each render that runs in `extra`.
    extra_lanes: HashMap<Digest, usize>,
    /// The work queue in which tenants' namespaces take turns.
    tenants: WorkQueue<String>,
    /// For each tenant, the work queue in which its Deliveries take turns.
    of_tenants: HashMap<String, WorkQueue<DeliveryId>>,
    retries: WorkQueue<(DeliveryId, Digest)>,
}

struct Render {
    /// What to render. The request is dropped once there is a lasting result, as it keeps artifacts on disk.
    request: Option<Request>,
    is_running: bool,
    /// Whether the last cluster released the render while it ran. If the render is wanted again by the time that it
    /// ends, what it has read from its cluster may be out of date.
    is_outdated: bool,
    users: BTreeSet<ClusterName>,
    result: Option<Result<Rendered, Failure>>,
    backoff: Backoff,
}

impl Render {
    fn asks_its_cluster(&self) -> bool {
        self.request.as_ref().is_some_and(|request| matches!(request.access, Access::Through(_)))
    }
}

impl Renders {
    pub fn new(system: &str) -> Self {
        Self {
            system: system.into(),
            tenants: WorkQueue::new(TENANTS_AT_A_TIME),
            extra: WorkQueue::new(EXTRA_LANES),
            ..Self::default()
        }
    }

    fn tenant_of(&self, delivery: &DeliveryId) -> Option<String> {
        (delivery.namespace() != self.system).then(|| delivery.namespace().into())
    }

    pub fn result(&self, render: Digest) -> Option<&Result<Rendered, Failure>> {
        self.all.get(&render)?.result.as_ref()
    }

    /// The result of a render that has succeeded.
    pub fn rendered(&self, render: Digest) -> Option<&Rendered> {
        self.result(render)?.as_ref().ok()
    }

    pub fn all_rendered(&self) -> impl Iterator<Item = &Rendered> {
        self.all.values().filter_map(|render| render.result.as_ref()?.as_ref().ok())
    }

    /// Records that the cluster needs this render until `release`, and queues the render if it is new.
    pub fn request(
        &mut self,
        delivery: &DeliveryId,
        cluster: &ClusterName,
        render: Digest,
        request: impl FnOnce() -> Request,
    ) {
        let is_new = !self.all.contains_key(&render);
        let backoff = Backoff::exact(Duration::from_secs(5), Duration::from_secs(300));
        let new = || Render {
            request: Some(request()),
            is_running: false,
            is_outdated: false,
            users: BTreeSet::new(),
            result: None,
            backoff,
        };
        self.all.entry(render).or_insert_with(new).users.insert(cluster.clone());
        if is_new {
            self.enqueue(delivery, render);
        }
    }

    /// Queues the render again at once, if it has failed because its cluster was unreachable.
    pub fn resume(&mut self, delivery: &DeliveryId, digest: Digest) {
        if let Some(render) = self.all.get_mut(&digest)
            && matches!(&render.result, Some(Err(failure)) if failure.reason == Reason::Unreachable)
        {
            render.result = None;
            self.retries.remove(&(delivery.clone(), digest));
            self.enqueue(delivery, digest);
        }
    }

    pub fn release(&mut self, digest: Digest, cluster: &ClusterName) {
        let Some(render) = self.all.get_mut(&digest) else { return };
        if !render.users.remove(cluster) || !render.users.is_empty() {
            return;
        }
        if render.is_running {
            render.is_outdated = render.asks_its_cluster();
        } else {
            self.all.remove(&digest);
        }
    }

    fn enqueue(&mut self, delivery: &DeliveryId, render: Digest) {
        self.queues.entry(delivery.clone()).or_default().push_back(render);
        let Some(tenant) = self.tenant_of(delivery) else {
            if self.all.get(&render).is_some_and(Render::asks_its_cluster) {
                for lane in 0..EXTRA_LANES {
                    self.extra.add(&(delivery.clone(), lane));
                }
            }
            return self.usual.add(delivery);
        };
        self.tenants.add(&tenant);
        self.of_tenants.entry(tenant).or_insert_with(|| WorkQueue::new(1)).add(delivery);
    }

    pub fn backlog(&self) -> usize {
        self.all.values().filter(|render| render.result.is_none()).count()
    }

    pub fn waiting_deliveries(&self) -> usize {
        self.queues.len()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.retries.next_timer().into_iter().chain(self.next_slow).min()
    }

    pub fn next_job(&mut self, now: Instant) -> Option<RenderJob> {
        while let Some((delivery, render)) = self.retries.pop_due(now) {
            self.enqueue(&delivery, render);
        }
        let mut make = |delivery: &DeliveryId| {
            let queue = self.queues.get_mut(delivery)?;
            let job = std::iter::from_fn(|| queue.pop_front()).find_map(|digest| {
                let render = self.all.get_mut(&digest).filter(|render| !render.is_running)?;
                let request = render.request.clone()?;
                let cluster = if render.asks_its_cluster() { render.users.first().cloned() } else { None };
                render.is_running = true;
                Some(RenderJob { delivery: delivery.clone(), id: digest, request, cluster })
            });
            if queue.is_empty() {
                self.queues.remove(delivery);
            }
            job
        };
        let slow = self.began.values().filter(|began| **began + SLOW <= now).count();
        self.usual.set_width(AT_A_TIME + slow.min(MAX_SLOW));
        if let Some(job) = self.usual.start(&mut make) {
            self.began.insert(job.id, now);
            return Some(job);
        }
        let slow_times = self.began.values().map(|began| *began + SLOW).filter(|at| now < *at);
        self.next_slow = if self.usual.waiting() > 0 { slow_times.min() } else { None };
        if let Some((job, lane)) = self.extra.start(|(delivery, lane)| Some((make(delivery)?, *lane))) {
            self.extra_lanes.insert(job.id, lane);
            return Some(job);
        }
        self.tenants.start(|tenant| {
            let queue = self.of_tenants.get_mut(tenant)?;
            let job = queue.start(&mut make);
            if queue.is_idle() {
                self.of_tenants.remove(tenant);
            }
            job
        })
    }

    /// Records the result of a render. Returns the clusters that need the render, or none if the result is dropped.
    pub fn finish(
        &mut self,
        RenderDone { delivery, id: digest, result }: RenderDone,
        now: Instant,
    ) -> Vec<ClusterName> {
        match (self.tenant_of(&delivery), self.extra_lanes.remove(&digest)) {
            (None, Some(lane)) => self.extra.finish_and_requeue(&(delivery.clone(), lane)),
            (None, None) => {
                self.began.remove(&digest);
                self.usual.finish_and_requeue(&delivery);
            }
            (Some(tenant), _) => {
                self.tenants.finish_and_requeue(&tenant);
                self.of_tenants.entry(tenant).and_modify(|queue| queue.finish_and_requeue(&delivery));
            }
        }
        let Some(render) = self.all.get_mut(&digest) else { return Vec::new() };
        render.is_running = false;
        if render.users.is_empty() {
            self.all.remove(&digest);
            return Vec::new();
        }
        if std::mem::take(&mut render.is_outdated) {
            self.enqueue(&delivery, digest);
            return Vec::new();
        }
        match &result {
            Err(failure) if failure.is_transient => {
                self.retries.add_at(&(delivery, digest), now + render.backoff.next_delay());
            }
            Ok(Rendered { wait: Some((_, Wait::Later(_))), .. }) => {
                self.retries.add_at(&(delivery, digest), now + ASK_AGAIN);
            }
            _ => render.request = None,
        }
        render.result = Some(result);
        render.users.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use spokesync_runtime::Name;

    use super::*;
    use crate::model::{name_of, namespace_of};

    #[test]
    fn a_tenant_with_many_slow_renders_holds_up_neither_another_tenant_nor_the_hubs_namespace() {
        let mut renders = Renders::new("system");
        let now = Instant::now();
        let id = |key: &str| DeliveryId::new(&Name::new(namespace_of(key), name_of(key)));
        let keys = (0..50)
            .map(|index| format!("busy/{index}"))
            .chain(["calm/a", "system/a", "system/b", "system/c"].map(String::from));
        for key in keys {
            renders.request(&id(&key), &"oslo".parse().unwrap(), Digest::of(&key), Request::default);
        }
        let started = |renders: &mut Renders| {
            Vec::from_iter(std::iter::from_fn(|| renders.next_job(now)).map(|job| job.delivery.to_string()))
        };
        assert_eq!(started(&mut renders), ["system/a", "system/b", "busy/0", "calm/a"]);
        renders.finish(
            RenderDone { delivery: id("busy/0"), id: Digest::of("busy/0"), result: Ok(Rendered::default()) },
            now,
        );
        assert_eq!(started(&mut renders), ["busy/1"]);
        assert_eq!(renders.next_timer(), Some(now + SLOW));
        assert_eq!(renders.next_job(now + SLOW).unwrap().delivery.as_str(), "system/c");
    }
}
