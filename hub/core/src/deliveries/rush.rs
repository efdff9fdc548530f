//! A rush is when many Deliveries change at once, as after a commit to a large repository. The cost of updating a
//! cluster's desired state, and of storing it there, grows with the number of all its units. So during a rush, renders
//! go out in batches.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use spokesync_api::names::ClusterName;

use crate::model::DeliveryId;

/// There is a rush while more than this many Deliveries wait for a render, or have changed within `LATELY`.
const CROWD: usize = 32;
const LATELY: Duration = Duration::from_secs(1);
const BATCH: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Rush {
    began: Option<Instant>,
    /// When the clusters in `untold` are to be sent their desired state.
    next_batch: Option<Instant>,
    /// The clusters whose desired state has changed since the last batch.
    untold: BTreeSet<ClusterName>,
    /// When each Delivery last changed the desired state of some cluster.
    recent: BTreeMap<DeliveryId, Instant>,
}

impl Rush {
    /// Records that the Delivery has changed the cluster's desired state.
    pub fn tell(&mut self, delivery: &DeliveryId, cluster: &ClusterName, now: Instant) {
        self.recent.insert(delivery.clone(), now);
        self.untold.insert(cluster.clone());
        self.next_batch.get_or_insert(now + BATCH);
    }

    /// Returns the clusters that are due to be sent their desired state. `rendering` is how many Deliveries wait for a
    /// render.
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
