//! What a Binding says to the clusters that it does not select, but that have its unit or may have.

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
    /// The clusters that each Binding has lost, until they have removed what it had sent. Such a cluster is sent an
    /// empty unit first, so that it can report when all has gone.
    leaving: BTreeMap<BindingName, BTreeSet<ClusterName>>,
}

/// Where a Binding that is on hold stays although it is not bound there.
#[derive(Default)]
struct Hold {
    /// Which clusters have it, or should, is not known: its spec is unusable, or it was on hold when the hub started.
    everywhere: bool,
    /// The clusters that it has lost meanwhile.
    lost: BTreeSet<ClusterName>,
}

impl Departures {
    /// The directives for a cluster that are to be used unless a Binding selects it. A hold comes first.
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

    /// The Binding is on hold, and has `lost` these clusters.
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

    /// The Binding is not on hold, or is gone. Returns the clusters that may have been told of a hold.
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

    /// Returns whether that is a change.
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

    /// The Binding is gone. Returns the clusters that were leaving it.
    pub fn forget_binding(&mut self, name: &str) -> BTreeSet<ClusterName> {
        self.leaving.remove(name).unwrap_or_default()
    }

    pub fn forget_cluster(&mut self, cluster: &ClusterName) {
        self.leaving.retain(|_, clusters| !(clusters.remove(cluster) && clusters.is_empty()));
    }
}
