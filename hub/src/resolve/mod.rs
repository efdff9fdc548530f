//! Which objects each Binding sends to which clusters, kept up to date one change at a time.
//!
//! The result depends on the current state alone. A change costs work for what it touches, not
//! for the size of the hub or the fleet.

mod catalog;
mod excluded;
mod guards;
mod kinds;
mod rule;
mod selector;

#[cfg(test)]
pub mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

pub use catalog::{Catalog, Entry, Kinds, Original, WatchId};
pub use excluded::{is_excluded_group, is_excluded_resource, managed_clusters};
pub use kinds::WatchChange;
pub use rule::{Candidate, Rule};
pub use selector::{Selection, Selector};
use spokesync_api::{Modulation, names::ClusterName};
use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{Labels, Name, RawObject, ResourceType};

use self::excluded::exclusion;
use crate::BindingName;

pub struct Resolver {
    hub_namespace: String,
    guards: BTreeMap<String, guards::Guard>,
    catalog: Catalog,
    clusters: BTreeMap<ClusterName, Cluster>,
    placements: BTreeMap<BindingName, Placement>,
    changes: Changes,
    last_watch: WatchId,
    watches_outdated: bool,
}

struct Cluster {
    labels: Labels,
    bindings: Bindings,
}

/// Those that match one cluster.
#[derive(Default)]
struct Bindings {
    bound: BTreeSet<BindingName>,
    withheld: BTreeSet<BindingName>,
}

/// What one rule selects at present.
pub struct Placement {
    pub rule: Rule,
    /// The kinds that the rule reaches.
    kinds: BTreeSet<GroupKind>,
    pub objects: BTreeMap<ObjectKey, Modulation>,
    pub destinations: BTreeSet<ClusterName>,
    /// The objects that only the guard of their namespace keeps it from selecting. Clusters that have them keep them.
    pub guarded: BTreeSet<ObjectKey>,
    /// See `Selection::Withheld`.
    pub withheld: BTreeSet<ClusterName>,
}

/// What has happened since they were last taken.
#[derive(Default)]
pub struct Changes {
    /// A Binding gained or lost this object, or its modulation or content changed.
    pub objects: BTreeMap<BindingName, BTreeSet<ObjectKey>>,
    /// A Binding gained or lost this cluster.
    pub destinations: BTreeMap<BindingName, BTreeSet<ClusterName>>,
    /// Its rule changed, or how much is known of the kinds that it reaches.
    pub bindings: BTreeSet<BindingName>,
    /// Selected or marked objects that changed in any way, status included.
    pub observed: BTreeSet<ObjectKey>,
    /// Objects that became selected while their body was not kept.
    pub bodies_needed: BTreeSet<ObjectKey>,
    /// Namespaces that need the label of a guard.
    pub unstored_guards: BTreeSet<String>,
}

/// Returns whether that is a change.
fn set_membership<T: Clone + Ord>(set: &mut BTreeSet<T>, member: &T, is_in: bool) -> bool {
    if is_in { set.insert(member.clone()) } else { set.remove(member) }
}

impl Placement {
    /// Returns whether the cluster stands otherwise than before.
    fn record(
        &mut self,
        own_name: &BindingName,
        cluster: &ClusterName,
        selection: Selection,
        bindings: &mut Bindings,
    ) -> bool {
        let (is_bound, is_withheld) = (selection == Selection::Yes, selection == Selection::Withheld);
        set_membership(&mut bindings.bound, own_name, is_bound);
        set_membership(&mut bindings.withheld, own_name, is_withheld);
        set_membership(&mut self.destinations, cluster, is_bound)
            | set_membership(&mut self.withheld, cluster, is_withheld)
    }
}

impl Resolver {
    pub fn new(hub_namespace: &str) -> Self {
        Self {
            hub_namespace: hub_namespace.into(),
            guards: BTreeMap::new(),
            catalog: Catalog::default(),
            clusters: BTreeMap::new(),
            placements: BTreeMap::new(),
            changes: Changes::default(),
            last_watch: WatchId::default(),
            watches_outdated: true,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn placement(&self, binding: &str) -> Option<&Placement> {
        self.placements.get(binding)
    }

    pub fn bindings_to(&self, cluster: &ClusterName) -> impl Iterator<Item = &BindingName> + use<'_> {
        self.clusters.get(cluster).into_iter().flat_map(|cluster| &cluster.bindings.bound)
    }

    pub fn bindings_withheld_from(
        &self,
        cluster: &ClusterName,
    ) -> impl Iterator<Item = &BindingName> + use<'_> {
        self.clusters.get(cluster).into_iter().flat_map(|cluster| &cluster.bindings.withheld)
    }

    /// `None` for a cluster that may not be a destination.
    pub fn cluster_labels(&self, cluster: &ClusterName) -> Option<&Labels> {
        self.clusters.get(cluster).map(|cluster| &cluster.labels)
    }

    /// Why no Binding delivers this object, whatever it says.
    pub fn exclusion(&self, kind: &GroupKind, object: &RawObject) -> Option<&'static str> {
        match self.catalog.kinds.contains_key(kind) {
            true => exclusion(kind, object, &self.hub_namespace),
            false => {
                Some("its kind steers the hub, is made by each cluster for itself, or cannot be watched")
            }
        }
    }

    /// Each Binding that selects the object, and how.
    pub fn uses_of<'a>(
        &'a self,
        key: &'a ObjectKey,
    ) -> impl Iterator<Item = (&'a BindingName, &'a Placement, &'a Modulation)> {
        let bindings = self.catalog.entry(key).into_iter().flat_map(|entry| &entry.selected_by);
        bindings.filter_map(|name| {
            let placement = self.placements.get(name)?;
            Some((name, placement, placement.objects.get(key)?))
        })
    }

    pub fn take_changes(&mut self) -> Changes {
        let mut changes = mem::take(&mut self.changes);
        // Bodies go only now, so that an object which moves between Bindings keeps its own.
        for key in changes.objects.values().flatten() {
            if let Some(entry) = self.catalog.entry_mut(key).filter(|entry| entry.selected_by.is_empty()) {
                entry.body = None;
            }
        }
        changes.bodies_needed.retain(|key| self.lacks_body(key));
        changes
    }

    fn is_collected(&self, key: &ObjectKey) -> bool {
        self.uses_of(key).any(|(.., modulation)| !modulation.status_collectors.is_empty())
    }

    fn lacks_body(&self, key: &ObjectKey) -> bool {
        match self.catalog.body(key) {
            Some(body) => body.original.is_none() && self.is_collected(key),
            None => self.uses_of(key).next().is_some(),
        }
    }

    /// `None` removes the Binding.
    pub fn set_rule(&mut self, binding: &BindingName, rule: Option<Rule>) {
        if self.placements.get(binding).map(|placement| &placement.rule) == rule.as_ref() {
            return;
        }
        let removed = rule.is_none();
        let rule = rule.unwrap_or(Rule::Policy { clusters: Vec::new(), clauses: Vec::new() });
        let kinds = self.kinds_reached_by(&rule);
        let old = self
            .placements
            .remove(binding)
            .map(|old| (old.objects, old.destinations, old.guarded, old.withheld));
        let (objects, destinations, guarded, withheld) = old.unwrap_or_default();

        let reached = kinds.iter().filter_map(|kind| self.catalog.kinds.get(kind));
        let left_behind = objects.keys().chain(&guarded).filter(|key| !kinds.contains(&key.kind));
        let keys: Vec<_> = reached.flat_map(|kind| kind.objects.keys()).chain(left_behind).cloned().collect();
        self.placements
            .insert(binding.clone(), Placement { rule, kinds, objects, destinations, guarded, withheld });
        keys.iter().for_each(|key| self.match_object(binding, key));
        self.match_clusters(binding);
        if removed {
            self.placements.remove(binding);
        }
        self.changes.bindings.insert(binding.clone());
        self.watches_outdated = true;
    }

    /// `None` for a cluster that is gone, or that may not be a destination.
    pub fn set_cluster(&mut self, name: &ClusterName, labels: Option<Labels>) {
        if self.clusters.get(name).map(|cluster| &cluster.labels) == labels.as_ref() {
            return;
        }
        let mut bindings = self.clusters.remove(name).map(|cluster| cluster.bindings).unwrap_or_default();
        for (binding, placement) in &mut self.placements {
            let select = |labels| placement.rule.selects_cluster(name, labels, &self.hub_namespace);
            if placement.record(binding, name, labels.as_ref().map_or(Selection::No, select), &mut bindings) {
                self.changes.destinations.entry(binding.clone()).or_default().insert(name.clone());
            }
            // A listing names clusters that may not exist, and its status says which.
            if matches!(&placement.rule, Rule::Listing { clusters, .. } if clusters.contains(name.as_str())) {
                self.changes.bindings.insert(binding.clone());
            }
        }
        self.clusters.extend(labels.map(|labels| (name.clone(), Cluster { labels, bindings })));
    }

    /// Takes a body that was fetched outside the watch. One of any other resourceVersion is
    /// dropped: the watch is about to bring that or a newer one, in its proper order.
    pub fn offer_body(&mut self, kind: &GroupKind, watch: WatchId, object: &RawObject) {
        let key = kind.object(&object.name.namespace, &object.name.name);
        let is_as_watched =
            self.catalog.entry(&key).is_some_and(|entry| entry.resource_version == object.resource_version);
        if self.is_current(kind, watch) && is_as_watched && self.lacks_body(&key) {
            self.load_body(&key, object);
        }
    }

    /// What a hand-made Binding lists in vain.
    pub fn skipped_references(&self, placement: &Placement) -> Vec<String> {
        let Rule::Listing { clusters, objects } = &placement.rule else { return Vec::new() };
        let mut lines = Vec::new();
        for ((group, plural), names) in objects {
            let is_listed = |resource: &ResourceType| resource.group == *group && resource.plural == *plural;
            let kind = self.catalog.kinds.iter().find(|(_, kind)| is_listed(&kind.served.resource));
            // What cannot be known has its own line.
            if kind.is_some_and(|(_, kind)| !kind.is_complete())
                || self.catalog.unknown.iter().any(|p| p.matches(group, plural))
            {
                continue;
            }
            let is_selected = |name: &&Name| {
                kind.is_some_and(|(kind, _)| {
                    placement.objects.contains_key(&kind.object(&name.namespace, &name.name))
                })
            };
            let resource = ResourceType::new(group, "", "", plural);
            let skipped = names.keys().filter(|name| !is_selected(name));
            lines.extend(skipped.map(|name| {
                format!("{resource} {name} is skipped: it does not exist, or is never delivered")
            }));
        }
        let unknown = clusters.iter().filter(|name| !placement.destinations.contains(name.as_str()));
        lines.extend(unknown.map(|name| {
            format!("cluster {name} is skipped: it has no WorkloadCluster, or is the hub's own")
        }));
        lines
    }

    fn put_object(&mut self, kind: &GroupKind, object: &RawObject) {
        let key = kind.object(&object.name.namespace, &object.name.name);
        if exclusion(kind, object, &self.hub_namespace).is_some() {
            return self.remove_object(&key);
        }
        let was_guarded = kind.is_namespace() && self.is_guarded(&key.name);
        let Some(view) = self.catalog.kinds.get_mut(kind) else { return };
        let mut entry = Entry::new(object);
        let old = view.objects.remove(&key);
        let relabelled = old.as_ref().is_none_or(|old| old.labels != entry.labels);
        if let Some(old) = old {
            (entry.selected_by, entry.body) = (old.selected_by, old.body.filter(|_| old.uid == entry.uid));
        }
        if !entry.marks.is_empty() {
            view.has_marks = true;
            self.changes.observed.insert(key.clone());
        }
        view.objects.insert(key.clone(), entry);
        if relabelled {
            self.rematch(&key);
        }
        if kind.is_namespace() {
            self.review_guard(&key.name, was_guarded);
        }
        self.load_body(&key, object);
    }

    fn remove_object(&mut self, key: &ObjectKey) {
        if self.catalog.kinds.get_mut(&key.kind).and_then(|kind| kind.objects.remove(key)).is_some() {
            self.rematch(key);
        }
    }

    fn load_body(&mut self, key: &ObjectKey, object: &RawObject) {
        let is_collected = self.is_collected(key);
        let Some(kind) = self.catalog.kinds.get_mut(&key.kind) else { return };
        let Some(entry) = kind.objects.get_mut(key) else { return };
        if entry.selected_by.is_empty() {
            entry.body = None;
            return;
        }
        self.changes.observed.insert(key.clone());
        if entry.load_body(key, &kind.served.resource, object, is_collected) {
            for binding in &entry.selected_by {
                self.changes.objects.entry(binding.clone()).or_default().insert(key.clone());
            }
        }
    }

    /// The object came, went or was relabelled.
    fn rematch(&mut self, key: &ObjectKey) {
        for binding in self.bindings_where(|placement| placement.kinds.contains(&key.kind)) {
            self.match_object(&binding, key);
        }
        if key.kind.is_namespace() {
            self.rematch_inside(&key.name, |placement| placement.rule.reads_namespace_labels());
        }
    }

    fn rematch_inside(&mut self, namespace: &str, is_concerned: impl Fn(&Placement) -> bool) {
        for binding in self.bindings_where(is_concerned) {
            let kinds = self.placements[&binding]
                .kinds
                .iter()
                .filter_map(|kind| self.catalog.kinds.get_key_value(kind));
            let inside: Vec<_> =
                kinds.flat_map(|(kind, view)| view.keys_in(kind, namespace)).cloned().collect();
            inside.iter().for_each(|key| self.match_object(&binding, key));
        }
    }

    fn match_object(&mut self, binding: &BindingName, key: &ObjectKey) {
        let (is_guarded, predates_guard) = (self.is_guarded(&key.namespace), self.predates_guard(key));
        let Some(placement) = self.placements.get_mut(binding) else { return };
        let catalog = &self.catalog;
        let select = |is_a_tenants| {
            let kind = catalog.kinds.get(&key.kind)?;
            placement.rule.selects(&Candidate {
                resource: &kind.served.resource,
                key,
                labels: &kind.objects.get(key)?.labels,
                namespace_labels: catalog.namespace_labels(&key.namespace),
                is_a_tenants,
            })
        };
        let modulation = select(is_guarded);
        let is_kept = modulation.is_none() && predates_guard && select(false).is_some();
        if set_membership(&mut placement.guarded, key, is_kept) {
            self.changes.bindings.insert(binding.clone());
        }
        if placement.objects.get(key) == modulation.as_ref() {
            return;
        }
        self.changes.objects.entry(binding.clone()).or_default().insert(key.clone());
        let entry = self.catalog.entry_mut(key);
        match (modulation, entry) {
            (Some(modulation), Some(entry)) => {
                if entry.selected_by.is_empty() || !modulation.status_collectors.is_empty() {
                    self.changes.bodies_needed.insert(key.clone());
                }
                placement.objects.insert(key.clone(), modulation);
                entry.selected_by.insert(binding.clone());
            }
            (_, entry) => {
                placement.objects.remove(key);
                entry.map(|entry| entry.selected_by.remove(binding));
            }
        }
    }

    fn match_clusters(&mut self, binding: &BindingName) {
        let Some(placement) = self.placements.get_mut(binding) else { return };
        for (name, Cluster { labels, bindings }) in &mut self.clusters {
            let selection = placement.rule.selects_cluster(name, labels, &self.hub_namespace);
            if placement.record(binding, name, selection, bindings) {
                self.changes.destinations.entry(binding.clone()).or_default().insert(name.clone());
            }
        }
    }

    fn bindings_where(&self, test: impl Fn(&Placement) -> bool) -> Vec<BindingName> {
        self.placements
            .iter()
            .filter(|(_, placement)| test(placement))
            .map(|(name, _)| name.clone())
            .collect()
    }
}
