//! The rendered forms of the selected objects that have transforms or templates, and the jobs that
//! keep them up to date. Objects with neither are not tracked here.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use spokesync_api::names::ClusterName;
use spokesync_proto::{Manifest, ObjectKey};
use spokesync_runtime::WorkQueue;

use super::{
    render::{CustomizeDone, CustomizeJob, Form, Recipe},
    transform::Removal,
};
use crate::{
    clusters::Properties, model::CLUSTERS_PER_JOB, placement::Placements, policies::resolve::Resolver,
};

/// The removals of all CustomTransforms, by API group and resource.
pub type Removals = BTreeMap<(String, String), Arc<[Removal]>>;

/// Which objects go to which clusters.
#[derive(Clone, Copy)]
pub struct Selections<'a> {
    pub resolver: &'a Resolver,
    pub placements: &'a Placements,
}

impl<'a> Selections<'a> {
    /// The clusters of each Binding that selects the object.
    fn destinations_of(self, key: &'a ObjectKey) -> impl Iterator<Item = &'a BTreeSet<ClusterName>> {
        self.resolver.uses_of(key).map(|(name, _)| &self.placements.of_binding(name).selected)
    }
}

#[derive(Default)]
pub struct Customizer {
    removals: Removals,
    properties: BTreeMap<ClusterName, Arc<Properties>>,
    objects: BTreeMap<ObjectKey, Rendering>,
    queue: WorkQueue<ObjectKey>,
    changes: CustomizerChanges,
}

/// The results of transforms and template expansion for one object. None of them is outdated: a result is dropped as
/// soon as one of its inputs changes.
pub struct Rendering {
    recipe: Recipe,
    /// The object after its transforms, or `None` until its first job is done.
    pub form: Option<Form>,
    /// The clusters for which the templates have yet to be expanded. If the object may have templates, each of its
    /// destinations is in one of `pending`, `expanded` and `failed`.
    pub pending: BTreeSet<ClusterName>,
    pub expanded: BTreeMap<ClusterName, Arc<Manifest>>,
    pub failed: BTreeMap<ClusterName, Vec<String>>,
    may_have_templates: bool,
}

#[derive(Default)]
pub struct CustomizerChanges {
    pub forms: BTreeSet<ObjectKey>,
    pub expansions: BTreeMap<ObjectKey, BTreeSet<ClusterName>>,
}

impl Rendering {
    fn new(recipe: Recipe, may_have_templates: bool) -> Self {
        Self {
            recipe,
            form: None,
            pending: BTreeSet::new(),
            expanded: BTreeMap::new(),
            failed: BTreeMap::new(),
            may_have_templates,
        }
    }

    fn has(&self, cluster: &ClusterName) -> bool {
        self.pending.contains(cluster)
            || self.expanded.contains_key(cluster)
            || self.failed.contains_key(cluster)
    }

    fn forget(&mut self, cluster: &ClusterName) {
        self.pending.remove(cluster);
        self.expanded.remove(cluster);
        self.failed.remove(cluster);
    }

    pub fn is_settled(&self) -> bool {
        self.form.is_some() && self.pending.is_empty()
    }

    /// What this cluster is to have, if that is known.
    pub fn manifest_for(&self, cluster: &ClusterName) -> Option<&Arc<Manifest>> {
        match self.form.as_ref()? {
            Form::Shared(manifest) => Some(manifest),
            Form::Templated(..) | Form::Failed(_) => self.expanded.get(cluster),
        }
    }
}

impl Customizer {
    /// A customizer for a fixed set of objects that have templates, and whose transforms are done.
    pub fn of_templates(manifests: impl Iterator<Item = Arc<Manifest>>) -> Self {
        let rendering = |source: Arc<Manifest>| {
            (source.key.clone(), Rendering::new(Recipe { source, removals: Arc::default() }, true))
        };
        Self { objects: manifests.map(rendering).collect(), ..Self::default() }
    }

    /// Has all objects expanded for the cluster, with these properties.
    pub fn add_destination(&mut self, cluster: &ClusterName, properties: Arc<Properties>) {
        if !self.objects.is_empty() {
            self.set_properties(cluster, Some(properties));
        }
        for (key, rendering) in self.objects.iter_mut().filter(|(_, rendering)| !rendering.has(cluster)) {
            rendering.pending.insert(cluster.clone());
            self.queue.add(key);
        }
    }

    pub fn rendering(&self, key: &ObjectKey) -> Option<&Rendering> {
        self.objects.get(key)
    }

    pub fn take_changes(&mut self) -> CustomizerChanges {
        mem::take(&mut self.changes)
    }

    pub fn set_removals(&mut self, removals: Removals, selections: Selections<'_>) {
        let old = mem::replace(&mut self.removals, removals);
        for kind in selections.resolver.catalog().kinds.values() {
            let resource = (kind.served.resource.group.clone(), kind.served.resource.plural.clone());
            if old.get(&resource) != self.removals.get(&resource) {
                for key in kind.objects.keys() {
                    self.update_object(key, selections);
                }
            }
        }
    }

    /// Sets a cluster's properties, and queues the expansions that they may affect. `properties` is `None` for a
    /// cluster that is gone.
    pub fn set_properties(&mut self, cluster: &ClusterName, properties: Option<Arc<Properties>>) {
        let Some(new) = properties else {
            self.properties.remove(cluster);
            return;
        };
        if self.properties.get(cluster).is_some_and(|old| *old == new) {
            return;
        }
        let old = self.properties.insert(cluster.clone(), new.clone());
        let changed = [false, true].map(|is_secret| new.changed_since(old.as_ref()?, is_secret));
        for (key, rendering) in self.objects.iter_mut().filter(|(_, rendering)| rendering.has(cluster)) {
            let depends = match (&rendering.form, &changed[usize::from(key.kind.is_secret())]) {
                (Some(Form::Templated(_, reads)), Some(changed)) => {
                    reads.any_of(changed) || rendering.failed.contains_key(cluster)
                }
                _ => true,
            };
            if depends {
                rendering.forget(cluster);
                rendering.pending.insert(cluster.clone());
                self.queue.add(key);
                self.changes.expansions.entry(key.clone()).or_default().insert(cluster.clone());
            }
        }
    }

    /// Follows a change in the object's content, or in which Bindings select it.
    pub fn update_object(&mut self, key: &ObjectKey, selections: Selections<'_>) {
        let wanted = selections.resolver.catalog().body(key).and_then(|body| {
            let source = body.manifest.clone().ok()?;
            let removals = self.removals.get(&(key.kind.group().into(), source.resource.as_ref().into()));
            let recipe = Recipe { source, removals: removals.cloned().unwrap_or_default() };
            (body.opts_in || !recipe.removals.is_empty()).then_some((recipe, body.opts_in))
        });
        if self.objects.get(key).map(|known| &known.recipe) != wanted.as_ref().map(|(recipe, _)| recipe) {
            self.changes.forms.insert(key.clone());
            self.objects.remove(key);
            let Some((recipe, may_have_templates)) = wanted else { return };
            self.objects.insert(key.clone(), Rendering::new(recipe, may_have_templates));
            self.queue.add(key);
        }
        if let Some(rendering) = self.objects.get(key).filter(|rendering| rendering.may_have_templates) {
            let known =
                rendering.pending.iter().chain(rendering.expanded.keys()).chain(rendering.failed.keys());
            let destinations = selections.destinations_of(key).flatten();
            self.update_destinations(key, &known.chain(destinations).cloned().collect(), selections);
        }
    }

    /// Updates the destinations of all objects that may have templates, after some Binding gained or lost these
    /// clusters.
    pub fn update_clusters(&mut self, clusters: &BTreeSet<ClusterName>, selections: Selections<'_>) {
        let templated = self.objects.iter().filter(|(_, rendering)| rendering.may_have_templates);
        for key in templated.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.update_destinations(&key, clusters, selections);
        }
    }

    fn update_destinations(
        &mut self,
        key: &ObjectKey,
        clusters: &BTreeSet<ClusterName>,
        selections: Selections<'_>,
    ) {
        let Some(rendering) = self.objects.get_mut(key) else { return };
        let destinations = Vec::from_iter(selections.destinations_of(key));
        for cluster in clusters {
            if !destinations.iter().any(|selected| selected.contains(cluster)) {
                rendering.forget(cluster);
            } else if !rendering.has(cluster) {
                rendering.pending.insert(cluster.clone());
                self.queue.add(key);
            }
        }
    }

    pub fn next_job(&mut self) -> Option<CustomizeJob> {
        self.queue.start(|key| {
            let rendering = self.objects.get(key)?;
            let clusters = rendering
                .pending
                .iter()
                .filter_map(|name| Some((name.clone(), self.properties.get(name)?.clone())));
            let clusters: Vec<_> = clusters.take(CLUSTERS_PER_JOB).collect();
            (rendering.form.is_none() || !clusters.is_empty())
                .then(|| CustomizeJob { recipe: rendering.recipe.clone(), clusters })
        })
    }

    pub fn finish(&mut self, CustomizeDone { recipe, form, expansions }: CustomizeDone) {
        let key = &recipe.source.key;
        self.queue.finish_and_requeue(key);
        let Some(rendering) = self.objects.get_mut(key).filter(|known| known.recipe == recipe) else {
            return;
        };
        if !matches!(form, Form::Templated(..)) {
            rendering.may_have_templates = false;
            rendering.pending.clear();
        }
        if rendering.form.replace(form).is_none() {
            self.changes.forms.insert(key.clone());
        }
        for (cluster, properties, expansion) in expansions {
            if self.properties.get(&cluster) == Some(&properties) && rendering.pending.remove(&cluster) {
                self.changes.expansions.entry(key.clone()).or_default().insert(cluster.clone());
                match expansion {
                    Ok(manifest) => drop(rendering.expanded.insert(cluster, manifest)),
                    Err(errors) => drop(rendering.failed.insert(cluster, errors)),
                }
            }
        }
    }
}
