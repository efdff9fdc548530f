//! Which clusters each owner selects, kept up to date one change at a time. It is the same for policies, Bindings,
//! Deliveries and instances.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use spokesync_api::names::ClusterName;

use crate::{
    clusters::{ClusterChanges, ClusterState, Clusters},
    model::{BindingName, DeliveryId, Match, OwnerId, Selector, Settings},
    tenants::{TenantChanges, Tenants},
};

/// How an owner names its clusters.
#[derive(Clone, Debug, PartialEq)]
pub enum ClusterSelector {
    Labels {
        /// A cluster must match one of these.
        selectors: Vec<Selector>,
        /// If this is set, a cluster must match one of these selectors too. An instance narrows its Facade's selection
        /// this way.
        narrowing: Option<Vec<Selector>>,
    },
    /// The destinations of a Binding.
    Names(BTreeSet<String>),
}

impl Default for ClusterSelector {
    /// Selects nothing.
    fn default() -> Self {
        Self::Names(BTreeSet::new())
    }
}

impl ClusterSelector {
    /// Whether the owner selects a cluster, before any TenantGrant is checked. `system` is the hub's namespace.
    pub fn matches(
        &self,
        owner: &OwnerId,
        name: &ClusterName,
        cluster: &ClusterState,
        system: &str,
    ) -> Match {
        let namespace = match owner {
            // A Binding to the hub's own API server would overwrite the objects that it copies.
            OwnerId::Binding(_) if cluster.description.is_hub => return Match::No,
            OwnerId::Binding(_) => system,
            OwnerId::Delivery(id) => id.namespace(),
        };
        let asks_for_the_hub =
            |selector: &Selector| selector.asks_for_the_hub() && selector.matches(cluster.labels());
        match self {
            // What is meant for all clusters is not meant for the hub's API server, which may run no pods at all.
            Self::Labels { selectors, narrowing }
                if cluster.description.is_built_in
                    && !selectors.iter().chain(narrowing.iter().flatten()).any(asks_for_the_hub) =>
            {
                Match::No
            }
            Self::Labels { narrowing: Some(narrowing), .. }
                if !Selector::any_matches(narrowing, cluster.labels()) =>
            {
                Match::No
            }
            Self::Labels { selectors, .. } => Match::of(selectors, cluster.labels(), &[system, namespace]),
            Self::Names(names) if names.contains(name.as_str()) => Match::Yes,
            Self::Names(_) => Match::No,
        }
    }
}

/// The selectors that have been compiled anew. A selector of `None` means that its owner is gone.
pub type NewSelectors = Vec<(OwnerId, Option<ClusterSelector>)>;

pub struct Placements {
    settings: Arc<Settings>,
    owners: BTreeMap<Arc<OwnerId>, Owner>,
    clusters: HashMap<ClusterName, Placed<Arc<OwnerId>>>,
}

struct Owner {
    /// The owner's ID. It shares one allocation with the key in `Placements::owners` and the entries in
    /// `Placements::clusters`.
    id: Arc<OwnerId>,
    selector: ClusterSelector,
    placement: Placement,
}

impl Owner {
    /// Whether the owner selects a cluster. A cluster that no TenantGrant lets the owner reach is not selected.
    /// `system` is the hub's namespace.
    fn matches(&self, name: &ClusterName, cluster: &ClusterState, tenants: &Tenants, system: &str) -> Match {
        let matched = self.selector.matches(&self.id, name, cluster, system);
        let is_refused = |id: &DeliveryId| tenants.access(id.namespace(), cluster.labels()).is_err();
        if matched != Match::No && self.id.as_delivery().is_some_and(is_refused) {
            Match::No
        } else {
            matched
        }
    }
}

/// The clusters of one owner.
pub type Placement = Placed<ClusterName>;

/// The clusters of one owner, or the owners on one cluster.
pub struct Placed<T> {
    pub selected: BTreeSet<T>,
    /// The matches that are not selected, because a tenant has enrolled the cluster. See `Match::Withheld`.
    pub withheld: BTreeSet<T>,
    /// When `selected` or `withheld` last changed.
    moved_at: Option<Instant>,
}

static NOWHERE: Placement = Placed::new();

#[derive(Default)]
pub struct PlacementChanges {
    /// For each owner, the clusters that it has gained or lost.
    pub moved: BTreeMap<OwnerId, BTreeSet<ClusterName>>,
}

impl<T> Placed<T> {
    const fn new() -> Self {
        Self { selected: BTreeSet::new(), withheld: BTreeSet::new(), moved_at: None }
    }
}

impl<T: Clone + Ord> Placed<T> {
    pub fn matched(&self, member: &T) -> Match {
        if self.selected.contains(member) {
            Match::Yes
        } else if self.withheld.contains(member) {
            Match::Withheld
        } else {
            Match::No
        }
    }

    fn set(&mut self, member: &T, matched: Match, now: Instant) {
        self.selected.remove(member);
        self.withheld.remove(member);
        match matched {
            Match::Yes => drop(self.selected.insert(member.clone())),
            Match::Withheld => drop(self.withheld.insert(member.clone())),
            Match::No => {}
        }
        self.moved_at = Some(now);
    }
}

impl Placements {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, owners: BTreeMap::new(), clusters: HashMap::new() }
    }

    pub fn of(&self, owner: &OwnerId) -> &Placement {
        self.owners.get(owner).map_or(&NOWHERE, |owner| &owner.placement)
    }

    pub fn of_binding(&self, name: &BindingName) -> &Placement {
        self.of(&OwnerId::Binding(name.clone()))
    }

    /// The owners that select the cluster.
    pub fn on(&self, cluster: &ClusterName) -> impl Iterator<Item = &OwnerId> + use<'_> {
        self.clusters.get(cluster).into_iter().flat_map(|owners| &owners.selected).map(Arc::as_ref)
    }

    pub fn bindings_on(&self, cluster: &ClusterName) -> impl Iterator<Item = &BindingName> + use<'_> {
        self.on(cluster).map_while(OwnerId::as_binding)
    }

    pub fn withheld_from(&self, cluster: &ClusterName) -> impl Iterator<Item = &OwnerId> + use<'_> {
        self.clusters.get(cluster).into_iter().flat_map(|owners| &owners.withheld).map(Arc::as_ref)
    }

    pub fn sync(
        &mut self,
        selectors: NewSelectors,
        (clusters, cluster_changes): (&Clusters, &ClusterChanges),
        (tenants, tenant_changes): (&Tenants, &TenantChanges),
        now: Instant,
    ) -> PlacementChanges {
        // These owners are matched against the whole fleet again.
        let mut outdated = BTreeSet::new();
        let mut gone = Vec::new();
        for (id, selector) in selectors {
            if selector.is_none() {
                gone.push(id.clone());
            }
            let selector = selector.unwrap_or_default();
            let id = Arc::new(id);
            let owner = self.owners.entry(id.clone()).or_insert_with(|| Owner {
                id,
                selector: ClusterSelector::default(),
                placement: Placed::new(),
            });
            if owner.selector != selector {
                owner.selector = selector;
                outdated.insert(owner.id.clone());
            }
        }
        if !tenant_changes.is_empty() {
            let is_regranted = |id: &&Arc<OwnerId>| {
                id.as_delivery().is_some_and(|id| tenant_changes.namespaces.contains(id.namespace()))
            };
            outdated.extend(self.owners.keys().filter(is_regranted).cloned());
        }

        let mut changes = PlacementChanges::default();
        let mut place = |owner: &mut Owner, name: &ClusterName, cluster: Option<&ClusterState>| {
            let matched = cluster
                .map_or(Match::No, |cluster| owner.matches(name, cluster, tenants, &self.settings.namespace));
            if matched != owner.placement.matched(name) {
                owner.placement.set(name, matched, now);
                self.clusters.entry(name.clone()).or_insert_with(Placed::new).set(&owner.id, matched, now);
                changes.moved.entry(OwnerId::clone(&owner.id)).or_default().insert(name.clone());
            }
        };
        for id in &outdated {
            let Some(owner) = self.owners.get_mut(id) else { continue };
            for (name, cluster) in clusters.iter() {
                place(owner, name, Some(cluster));
            }
        }
        let (present, removed): (Vec<_>, Vec<_>) = (cluster_changes.relabelled.iter())
            .map(|name| (name, clusters.get(name)))
            .partition(|(_, cluster)| cluster.is_some());
        if !cluster_changes.relabelled.is_empty() {
            for owner in self.owners.values_mut() {
                let unmatched = if outdated.contains(&owner.id) { &[][..] } else { &present };
                for (name, cluster) in unmatched.iter().chain(&removed) {
                    place(owner, name, *cluster);
                }
            }
        }

        for id in &gone {
            self.owners.remove(id);
        }
        for (name, _) in removed {
            self.clusters.remove(name);
        }
        changes
    }
}

/// The clusters, and who selects them.
#[derive(Clone, Copy)]
pub struct Fleet<'a> {
    pub clusters: &'a Clusters,
    pub placements: &'a Placements,
}

impl<'a> Fleet<'a> {
    /// The clusters that the owner selects, in the order of their names.
    pub fn destinations(
        self,
        owner: &OwnerId,
    ) -> impl Iterator<Item = (&'a ClusterName, &'a ClusterState)> + use<'a> {
        let selected = self.placements.of(owner).selected.iter();
        selected.filter_map(move |name| Some((name, self.clusters.get(name)?)))
    }

    /// The latest time at which the cluster may have connected, or the owner may have come to select it. No time is
    /// kept for each pair of owner and cluster. But a pair cannot have changed after the owner's clusters last did, nor
    /// after the cluster's owners last did.
    pub fn arrived_at(self, owner: &OwnerId, cluster: &ClusterName) -> Option<Instant> {
        let of_owner = self.placements.of(owner).moved_at;
        let of_cluster = self.placements.clusters.get(cluster).and_then(|owners| owners.moved_at);
        self.clusters.get(cluster)?.connected_at.max(of_owner.min(of_cluster))
    }
}

#[cfg(test)]
mod tests;
