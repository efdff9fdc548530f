//! The state of each Delivery on each cluster that it has anything to do with. Other pairs cost nothing, and clusters on
//! which a Delivery stands alike mostly share one state.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Weak},
};

use spokesync_api::names::ClusterName;

use super::on_cluster::ClusterDelivery;
use crate::model::DeliveryId;

#[derive(Default)]
pub struct ClusterDeliveries {
    by_cluster: HashMap<ClusterName, BTreeMap<DeliveryId, Arc<ClusterDelivery>>>,
    by_delivery: HashMap<DeliveryId, Reach>,
    /// The pairs of a Delivery and a cluster, ordered by their `next_expiry`, which is a time on the wall clock.
    expiries: BTreeSet<(i64, DeliveryId, ClusterName)>,
}

/// The clusters of one Delivery.
#[derive(Default)]
struct Reach {
    clusters: BTreeSet<ClusterName>,
    /// The state that was stored last. Clusters go through a change together, so the next one is often the same.
    latest: Weak<ClusterDelivery>,
}

impl Reach {
    fn share(&mut self, mut state: ClusterDelivery) -> Arc<ClusterDelivery> {
        if let Some(latest) = self.latest.upgrade()
            && state.share_directives_with(&latest)
            && state == *latest
        {
            return latest;
        }
        state.components.shrink_to_fit();
        let state = Arc::new(state);
        self.latest = Arc::downgrade(&state);
        state
    }
}

impl ClusterDeliveries {
    pub fn get(&self, delivery: &DeliveryId, cluster: &ClusterName) -> Option<&ClusterDelivery> {
        self.by_cluster.get(cluster)?.get(delivery).map(Arc::as_ref)
    }

    /// The Delivery's state on each of its clusters, in the order of the clusters' names.
    pub fn of<'a>(
        &'a self,
        delivery: &'a DeliveryId,
    ) -> impl Iterator<Item = (&'a ClusterName, &'a ClusterDelivery)> {
        let clusters = self.by_delivery.get(delivery).into_iter().flat_map(|reach| &reach.clusters);
        clusters.filter_map(move |cluster| Some((cluster, self.get(delivery, cluster)?)))
    }

    pub fn on(
        &self,
        cluster: &ClusterName,
    ) -> impl Iterator<Item = (&DeliveryId, &ClusterDelivery)> + use<'_> {
        self.by_cluster.get(cluster).into_iter().flatten().map(|(id, state)| (id, state.as_ref()))
    }

    pub fn next_expiry(&self) -> Option<i64> {
        self.expiries.first().map(|(time, ..)| *time)
    }

    /// Removes a pair whose `next_expiry` has come from the schedule of expiries, and returns it.
    pub fn pop_expired(&mut self, now: i64) -> Option<(DeliveryId, ClusterName)> {
        if self.next_expiry()? > now {
            return None;
        }
        self.expiries.pop_first().map(|(_, delivery, cluster)| (delivery, cluster))
    }

    /// Replaces the state of a Delivery on a cluster, or removes it if `state` is `None`. Returns the earlier state.
    pub fn replace(
        &mut self,
        delivery: &DeliveryId,
        cluster: &ClusterName,
        state: Option<ClusterDelivery>,
    ) -> Option<Arc<ClusterDelivery>> {
        let expiry =
            |state: Option<&ClusterDelivery>| Some((state?.next_expiry?, delivery.clone(), cluster.clone()));
        if let Some(earlier) = expiry(self.get(delivery, cluster)) {
            self.expiries.remove(&earlier);
        }
        self.expiries.extend(expiry(state.as_ref()));
        if let Some(state) = state {
            let reach = self.by_delivery.entry(delivery.clone()).or_default();
            reach.clusters.insert(cluster.clone());
            let state = reach.share(state);
            return self.by_cluster.entry(cluster.clone()).or_default().insert(delivery.clone(), state);
        }
        let on_cluster = self.by_cluster.get_mut(cluster)?;
        let earlier = on_cluster.remove(delivery)?;
        if on_cluster.is_empty() {
            self.by_cluster.remove(cluster);
        }
        if let Some(Reach { clusters, .. }) = self.by_delivery.get_mut(delivery)
            && clusters.remove(cluster)
            && clusters.is_empty()
        {
            self.by_delivery.remove(delivery);
        }
        Some(earlier)
    }
}
