//! Which objects each Binding selects, kept up to date one change at a time.
//!
//! The result depends on the current state alone. A change costs work for what it touches, not
//! for the size of the hub.

mod builtin;
mod catalog;
mod excluded;
mod guards;
mod kinds;
mod manifest;
mod rule;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use spokesync_api::{Modulation, names::ClusterName};
use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{Name, RawObject, ResourceType};

use self::excluded::exclusion;
pub use self::{
    catalog::{Catalog, Entry, Original},
    excluded::{is_excluded_group, is_excluded_resource},
    manifest::{manifest, opts_in},
    rule::{Candidate, Rule},
};
use crate::{
    model::{BindingName, WatchId},
    placement::ClusterSelector,
};

pub struct Resolver {
    hub_namespace: String,
    guards: BTreeMap<String, guards::Guard>,
    catalog: Catalog,
    workloads: BTreeMap<BindingName, Workload>,
    changes: ResolverChanges,
    last_watch: WatchId,
    watches_outdated: bool,
}

/// The objects that one rule selects at present.
pub struct Workload {
    pub rule: Rule,
    /// The kinds that the rule reaches, which are those of which it could select an object.
    kinds: BTreeSet<GroupKind>,
    pub objects: BTreeMap<ObjectKey, Modulation>,
    /// The objects that the rule would select if their namespace were not guarded as a tenant's (see `guards.rs`).
    /// Clusters that already have these objects keep them.
    pub guarded: BTreeSet<ObjectKey>,
}

/// What has changed since the last call of `Resolver::take_changes`.
#[derive(Default)]
pub struct ResolverChanges {
    /// For each Binding, the objects that it gained or lost, or whose modulation or content changed.
    pub objects: BTreeMap<BindingName, BTreeSet<ObjectKey>>,
    /// The Bindings for which the rule changed, or how much is known of the kinds that the rule reaches.
    pub bindings: BTreeSet<BindingName>,
    /// The objects that changed in any way, status included, and that are selected or carry the labels that mark a
    /// returned status.
    pub observed: BTreeSet<ObjectKey>,
    /// Objects that became selected while their body was not cached, so that it must be fetched.
    pub bodies_needed: BTreeSet<ObjectKey>,
    /// The guarded Namespaces whose `TENANT_SINCE` label has yet to be written.
    pub unstored_guards: BTreeSet<String>,
}

impl Resolver {
    pub fn new(hub_namespace: &str) -> Self {
        Self {
            hub_namespace: hub_namespace.into(),
            guards: BTreeMap::new(),
            catalog: Catalog::default(),
            workloads: BTreeMap::new(),
            changes: ResolverChanges::default(),
            last_watch: WatchId::default(),
            watches_outdated: true,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn workload(&self, binding: &str) -> Option<&Workload> {
        self.workloads.get(binding)
    }

    /// Why no Binding can deliver this object, or `None` if the object is not excluded.
    pub fn exclusion(&self, kind: &GroupKind, object: &RawObject) -> Option<&'static str> {
        if !self.catalog.kinds.contains_key(kind) {
            return Some("its kind steers the hub, is made by each cluster for itself, or cannot be watched");
        }
        exclusion(kind, object, &self.hub_namespace)
    }

    /// Each Binding that selects the object, with the modulation that it gives the object.
    pub fn uses_of<'a>(
        &'a self,
        key: &'a ObjectKey,
    ) -> impl Iterator<Item = (&'a BindingName, &'a Modulation)> {
        let bindings = self.catalog.entry(key).into_iter().flat_map(|entry| &entry.selected_by);
        bindings.filter_map(|name| Some((name, self.workloads.get(name)?.objects.get(key)?)))
    }

    pub fn take_changes(&mut self) -> ResolverChanges {
        let mut changes = mem::take(&mut self.changes);
        // The bodies of unselected objects are dropped only here, so that an object which moves between Bindings keeps
        // its cached body.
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

    /// Sets the Binding's rule and matches objects against it. A `rule` of `None` removes the Binding.
    pub fn set_rule(&mut self, binding: &BindingName, rule: Option<Rule>) {
        if self.workloads.get(binding).map(|workload| &workload.rule) == rule.as_ref() {
            return;
        }
        let removed = rule.is_none();
        let rule = rule.unwrap_or(Rule::Policy { clusters: ClusterSelector::default(), clauses: Vec::new() });
        let kinds = self.kinds_reached_by(&rule);
        let (objects, guarded) =
            self.workloads.remove(binding).map(|old| (old.objects, old.guarded)).unwrap_or_default();

        let reached = kinds.iter().filter_map(|kind| self.catalog.kinds.get(kind));
        let left_behind = objects.keys().chain(&guarded).filter(|key| !kinds.contains(&key.kind));
        let keys: Vec<_> = reached.flat_map(|kind| kind.objects.keys()).chain(left_behind).cloned().collect();
        self.workloads.insert(binding.clone(), Workload { rule, kinds, objects, guarded });
        for key in &keys {
            self.match_object(binding, key);
        }
        if removed {
            self.workloads.remove(binding);
        }
        self.changes.bindings.insert(binding.clone());
        self.watches_outdated = true;
    }

    /// Takes a body that was fetched outside the watch. It is dropped unless it has the resourceVersion that the watch
    /// last reported: the watch is about to bring that body or a newer one, in the proper order.
    pub fn offer_body(&mut self, kind: &GroupKind, watch: WatchId, object: &RawObject) {
        let key = kind.object(&object.name.namespace, &object.name.name);
        let is_as_watched =
            self.catalog.entry(&key).is_some_and(|entry| entry.resource_version == object.resource_version);
        if self.is_current(kind, watch) && is_as_watched && self.lacks_body(&key) {
            self.load_body(&key, object);
        }
    }

    /// An error line for each object and cluster that a hand-made Binding lists, but that is skipped.
    pub fn skipped_references(
        &self,
        workload: &Workload,
        destinations: &BTreeSet<ClusterName>,
    ) -> Vec<String> {
        let Rule::Listing { clusters: ClusterSelector::Names(clusters), objects } = &workload.rule else {
            return Vec::new();
        };
        let mut lines = Vec::new();
        for ((group, plural), names) in objects {
            let is_listed = |resource: &ResourceType| resource.group == *group && resource.plural == *plural;
            let kind = self.catalog.kinds.iter().find(|(_, kind)| is_listed(&kind.served.resource));
            // Nothing can be said of the objects of a kind that is not fully known. `gaps` reports such a kind.
            if kind.is_some_and(|(_, kind)| !kind.is_complete())
                || self.catalog.unknown.iter().any(|p| p.matches(group, plural))
            {
                continue;
            }
            let is_selected = |name: &&Name| {
                kind.is_some_and(|(kind, _)| {
                    workload.objects.contains_key(&kind.object(&name.namespace, &name.name))
                })
            };
            let resource = ResourceType::new(group, "", "", plural);
            let skipped = names.keys().filter(|name| !is_selected(name));
            lines.extend(skipped.map(|name| {
                format!("{resource} {name} is skipped: it does not exist, or is never delivered")
            }));
        }
        let unknown = clusters.iter().filter(|name| !destinations.contains(name.as_str()));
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
            entry.selected_by = old.selected_by;
            entry.body = if old.uid == entry.uid { old.body } else { None };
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

    /// Matches an object against the rules again, after it was created, deleted or relabelled.
    fn rematch(&mut self, key: &ObjectKey) {
        for binding in self.bindings_where(|workload| workload.kinds.contains(&key.kind)) {
            self.match_object(&binding, key);
        }
        if key.kind.is_namespace() {
            self.rematch_inside(&key.name, |workload| workload.rule.reads_namespace_labels());
        }
    }

    fn rematch_inside(&mut self, namespace: &str, is_concerned: impl Fn(&Workload) -> bool) {
        for binding in self.bindings_where(is_concerned) {
            let kinds = self.workloads[&binding]
                .kinds
                .iter()
                .filter_map(|kind| self.catalog.kinds.get_key_value(kind));
            let inside: Vec<_> =
                kinds.flat_map(|(kind, view)| view.keys_in(kind, namespace)).cloned().collect();
            for key in &inside {
                self.match_object(&binding, key);
            }
        }
    }

    fn match_object(&mut self, binding: &BindingName, key: &ObjectKey) {
        let is_guarded = self.is_guarded(&key.namespace);
        let predates_guard = is_guarded && self.predates_guard(key);
        let Some(workload) = self.workloads.get_mut(binding) else { return };
        let catalog = &self.catalog;
        // This runs for each pair of a policy and an object, so it looks up only what the rule reads.
        let namespace_labels = if workload.rule.reads_namespace_labels() {
            catalog.namespace_labels(&key.namespace)
        } else {
            None
        };
        let select = |is_a_tenants| {
            let kind = catalog.kinds.get(&key.kind)?;
            workload.rule.selects(&Candidate {
                resource: &kind.served.resource,
                key,
                labels: &kind.objects.get(key)?.labels,
                namespace_labels,
                is_a_tenants,
            })
        };
        let modulation = select(is_guarded);
        let is_kept = modulation.is_none() && predates_guard && select(false).is_some();
        let has_changed =
            if is_kept { workload.guarded.insert(key.clone()) } else { workload.guarded.remove(key) };
        if has_changed {
            self.changes.bindings.insert(binding.clone());
        }
        if workload.objects.get(key) == modulation.as_ref() {
            return;
        }
        self.changes.objects.entry(binding.clone()).or_default().insert(key.clone());
        let entry = self.catalog.entry_mut(key);
        match (modulation, entry) {
            (Some(modulation), Some(entry)) => {
                if entry.selected_by.is_empty() || !modulation.status_collectors.is_empty() {
                    self.changes.bodies_needed.insert(key.clone());
                }
                workload.objects.insert(key.clone(), modulation);
                entry.selected_by.insert(binding.clone());
            }
            (_, entry) => {
                workload.objects.remove(key);
                if let Some(entry) = entry {
                    entry.selected_by.remove(binding);
                }
            }
        }
    }

    fn bindings_where(&self, test: impl Fn(&Workload) -> bool) -> Vec<BindingName> {
        self.workloads.iter().filter(|(_, workload)| test(workload)).map(|(name, _)| name.clone()).collect()
    }
}
