//! The directives for clusters that a Binding does not select, but that have its unit or may have it.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_api::names::ClusterName;
use spokesync_proto::{Directive, Unit, UnitId};

use crate::{
    clusters::Clusters,
    model::{BindingName, hold},
};

#[derive(Default)]
pub struct Departures {
    holds: BTreeMap<BindingName, Hold>,
    /// The clusters that each Binding has lost, until they have removed its objects. Such a cluster is sent an empty
    /// unit first, so that it can report when all the objects have gone.
    leaving: BTreeMap<BindingName, BTreeSet<ClusterName>>,
}

/// The clusters that must keep the unit of a Binding that is on hold, although the Binding does not select them.
#[derive(Default)]
struct Hold {
    /// The hold applies to every cluster, because it is not known which ones have the unit or should have it. Either
    /// the spec is unusable, or the Binding was on hold when the hub started.
    everywhere: bool,
    /// The clusters that the Binding has lost while on hold.
    lost: BTreeSet<ClusterName>,
}

impl Departures {
    /// The directives that a cluster gets for Bindings that do not select it. Holds are listed first, so that a hold
    /// takes precedence over the empty unit for a leaving cluster.
    pub fn directives_on<'a>(
        &'a self,
        cluster: &'a ClusterName,
    ) -> impl Iterator<Item = (UnitId, Directive)> {
        let held = self.holds.iter().filter(move |(_, hold)| hold.everywhere || hold.lost.contains(cluster));
        let held = held.map(|(name, _)| (UnitId::binding(name), hold()));
        held.chain(
            self.leaving_from(cluster).map(|name| (UnitId::binding(name), Directive::set(Unit::default()))),
        )
    }

    pub fn leaving_from<'a>(&'a self, cluster: &'a ClusterName) -> impl Iterator<Item = &'a BindingName> {
        self.leaving.iter().filter(move |(_, clusters)| clusters.contains(cluster)).map(|(name, _)| name)
    }

    pub fn leaving(&self, name: &str) -> impl Iterator<Item = &ClusterName> + use<'_> {
        self.leaving.get(name).into_iter().flatten()
    }

    /// Records that the Binding is on hold, and that it has lost the clusters in `lost`.
    pub fn hold(
        &mut self,
        name: &BindingName,
        lost: impl Iterator<Item = ClusterName>,
        is_unusable: bool,
        is_warm: bool,
    ) {
        let hold = self
            .holds
            .entry(name.clone())
            .or_insert_with(|| Hold { everywhere: !is_warm, ..Hold::default() });
        hold.everywhere |= is_unusable;
        hold.lost.extend(lost);
    }

    /// Ends the Binding's hold, if it has one. Returns the clusters that may have been told to hold.
    pub fn release(&mut self, name: &str, clusters: &Clusters) -> BTreeSet<ClusterName> {
        match self.holds.remove(name) {
            Some(Hold { everywhere: true, .. }) => clusters
                .iter()
                .filter(|(_, cluster)| cluster.is_connected())
                .map(|(name, _)| name.clone())
                .collect(),
            Some(hold) => hold.lost,
            None => BTreeSet::new(),
        }
    }

    /// Records whether the cluster is leaving the Binding. Returns whether that is a change.
    pub fn set_leaving(&mut self, name: &BindingName, cluster: &ClusterName, is_leaving: bool) -> bool {
        if is_leaving {
            return self.leaving.entry(name.clone()).or_default().insert(cluster.clone());
        }
        let Some(clusters) = self.leaving.get_mut(name) else { return false };
        let was_leaving = clusters.remove(cluster);
        if clusters.is_empty() {
            self.leaving.remove(name);
        }
        was_leaving
    }

    /// Forgets a Binding that is gone. Returns the clusters that were leaving it.
    pub fn forget_binding(&mut self, name: &str) -> BTreeSet<ClusterName> {
        self.leaving.remove(name).unwrap_or_default()
    }

    pub fn forget_cluster(&mut self, cluster: &ClusterName) {
        self.leaving.retain(|_, clusters| !(clusters.remove(cluster) && clusters.is_empty()));
    }
}
