//! The state of each Delivery on each cluster that it has anything to do with. Other pairs cost nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use spokesync_api::names::ClusterName;

use super::on_cluster::ClusterDelivery;
use crate::model::DeliveryId;

#[derive(Default)]
pub struct ClusterDeliveries {
    by_cluster: HashMap<ClusterName, BTreeMap<DeliveryId, ClusterDelivery>>,
    clusters: HashMap<DeliveryId, BTreeSet<ClusterName>>,
    /// The pairs of a Delivery and a cluster, ordered by their `next_expiry`, which is a time on the wall clock.
    expiries: BTreeSet<(i64, DeliveryId, ClusterName)>,
}

impl ClusterDeliveries {
    pub fn get(&self, delivery: &DeliveryId, cluster: &ClusterName) -> Option<&ClusterDelivery> {
        self.by_cluster.get(cluster)?.get(delivery)
    }

    /// The Delivery's state on each of its clusters, in the order of the clusters' names.
    pub fn of<'a>(
        &'a self,
        delivery: &'a DeliveryId,
    ) -> impl Iterator<Item = (&'a ClusterName, &'a ClusterDelivery)> {
        let clusters = self.clusters.get(delivery).into_iter().flatten();
        clusters.filter_map(move |cluster| Some((cluster, self.get(delivery, cluster)?)))
    }

    pub fn on(
        &self,
        cluster: &ClusterName,
    ) -> impl Iterator<Item = (&DeliveryId, &ClusterDelivery)> + use<'_> {
        self.by_cluster.get(cluster).into_iter().flatten()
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
    ) -> Option<ClusterDelivery> {
        let expiry =
            |state: Option<&ClusterDelivery>| Some((state?.next_expiry?, delivery.clone(), cluster.clone()));
        if let Some(earlier) = expiry(self.get(delivery, cluster)) {
            self.expiries.remove(&earlier);
        }
        self.expiries.extend(expiry(state.as_ref()));
        if let Some(state) = state {
            self.clusters.entry(delivery.clone()).or_default().insert(cluster.clone());
            return self.by_cluster.entry(cluster.clone()).or_default().insert(delivery.clone(), state);
        }
        let on_cluster = self.by_cluster.get_mut(cluster)?;
        let earlier = on_cluster.remove(delivery)?;
        if on_cluster.is_empty() {
            self.by_cluster.remove(cluster);
        }
        if let Some(clusters) = self.clusters.get_mut(delivery)
            && clusters.remove(cluster)
            && clusters.is_empty()
        {
            self.clusters.remove(delivery);
        }
        Some(earlier)
    }
}
