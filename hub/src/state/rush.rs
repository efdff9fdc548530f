//! Many Deliveries that change at once, as after a commit to a large repository. Telling a cluster, and its
//! storing what it was told, cost in proportion to all its units, so renders then go out in batches. And
//! writes that would only say that a Delivery is under way give way to delivering it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use spokesync_api::{Reason, UnitState, names::ClusterName};

use super::{Hub, WriteKey};
use crate::deliver::Key;

/// It is a rush while more Deliveries than this wait for a render, or have had news `LATELY`.
const CROWD: usize = 32;
const LATELY: Duration = Duration::from_secs(1);
const BATCH: Duration = Duration::from_millis(500);
/// How long into a rush status is put off.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Rush {
    began: Option<Instant>,
    /// When these clusters are to be told.
    pub next_batch: Option<Instant>,
    untold: BTreeSet<ClusterName>,
    /// When each last had news.
    recent: BTreeMap<Key, Instant>,
    /// Until when each write that has been put off may wait.
    put_off: BTreeMap<Key, Instant>,
}

impl Rush {
    /// The Delivery has news for the cluster.
    pub fn tell(&mut self, delivery: &Key, cluster: &ClusterName, now: Instant) {
        self.recent.insert(delivery.clone(), now);
        self.untold.insert(cluster.clone());
        self.next_batch.get_or_insert(now + BATCH);
    }
}

impl Hub {
    pub(super) fn release_batch(&mut self) {
        let (rush, now) = (&mut self.rush, self.now.instant);
        rush.recent.retain(|_, at| now < *at + LATELY);
        let crowd = self.bench.renders.waiting_deliveries().max(rush.recent.len());
        rush.began = (crowd > CROWD).then(|| rush.began.unwrap_or(now));
        if rush.next_batch.take_if(|at| *at <= now || rush.began.is_none()).is_some() {
            self.pending.pictures.append(&mut rush.untold);
        }
    }

    /// Returns whether the Delivery's write, which is due, has been put off. One that reports a failure is not, nor
    /// one that decides something: a rollout's, or the end of a deletion.
    pub(super) fn postpone_delivery(&mut self, key: &Key) -> bool {
        let earlier = self.rush.put_off.remove(key);
        let (plans, now) = (&self.deliveries.plans, self.now.instant);
        let outlooks =
            || self.deliveries.sites_of(key).flat_map(|(_, site)| &site.lines).map(|line| &line.outlook);
        let is_plain = || {
            plans.get(key).is_some_and(|plan| {
                let spec = &plan.spec;
                plan.fault().is_none() && spec.rollout.is_none() && !spec.suspend && !plan.is_deleting
            }) && outlooks().all(|outlook| outlook.state != UnitState::Failed)
        };
        // Clusters are still applying a rush when the hub has finished with it.
        let limit = match self.rush.began {
            Some(began) => earlier.or(Some(began + PATIENCE)),
            None => earlier.filter(|_| outlooks().any(|outlook| outlook.reason == Reason::Applying)),
        };
        let Some(limit) = limit.filter(|limit| now < *limit && is_plain()) else { return false };
        self.rush.put_off.insert(key.clone(), limit);
        self.pacer.mark(WriteKey::Delivery(key.clone()), now + LATELY);
        true
    }
}
