//! Many Deliveries that change at once, as after a commit to a large repository. To tell a cluster, and for it to
//! store what it was told, costs in proportion to all its units. So renders then go out in batches.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use spokesync_api::names::ClusterName;

use crate::model::DeliveryId;

/// It is a rush while more Deliveries than this wait for a render, or have had news `LATELY`.
const CROWD: usize = 32;
const LATELY: Duration = Duration::from_secs(1);
const BATCH: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Rush {
    began: Option<Instant>,
    /// When the `untold` clusters are to be told.
    next_batch: Option<Instant>,
    untold: BTreeSet<ClusterName>,
    /// When each Delivery last had news.
    recent: BTreeMap<DeliveryId, Instant>,
}

impl Rush {
    /// The Delivery has news for the cluster.
    pub fn tell(&mut self, delivery: &DeliveryId, cluster: &ClusterName, now: Instant) {
        self.recent.insert(delivery.clone(), now);
        self.untold.insert(cluster.clone());
        self.next_batch.get_or_insert(now + BATCH);
    }

    /// Returns the clusters that are to be told now. `rendering` is how many Deliveries wait for a render.
    pub fn take_batch(&mut self, rendering: usize, now: Instant) -> BTreeSet<ClusterName> {
        self.recent.retain(|_, at| now < *at + LATELY);
        let is_a_rush = rendering.max(self.recent.len()) > CROWD;
        self.began = is_a_rush.then(|| self.began.unwrap_or(now));
        match self.next_batch.take_if(|at| *at <= now || !is_a_rush) {
            Some(_) => mem::take(&mut self.untold),
            None => BTreeSet::new(),
        }
    }

    /// When the rush began, if there is one.
    pub fn began(&self) -> Option<Instant> {
        self.began
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.next_batch
    }
}
