//! The variants of a component whose fields have templates. Clusters for which the templates come out alike share one.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use spokesync_api::{
    ComponentSpec, Reason, Stage,
    names::{ClusterName, annotation},
};
use spokesync_proto::Digest;
use spokesync_render::variant::for_cluster;
use spokesync_runtime::Labels;

use super::component::CompiledComponent;
use crate::{
    clusters::{ClusterState, Clusters},
    model::Status,
};

#[derive(Default)]
pub struct Variants {
    /// The variant of each selected cluster.
    chosen: HashMap<ClusterName, Digest>,
    all: BTreeMap<Digest, Variant>,
    /// The variants that have yet to be compiled from the current Sources and values.
    outdated: Vec<Digest>,
}

struct Variant {
    /// The component with its templates expanded, or why they cannot be.
    spec: Result<ComponentSpec, Status>,
    clusters: usize,
    compiled: Option<CompiledComponent>,
}

/// What templates see of one cluster.
pub struct TemplateContext {
    pub cluster: Value,
    /// Whether the cluster has reported its version and its platform.
    pub is_complete: bool,
}

/// What templates see as `cluster`.
pub fn template_context(name: &ClusterName, cluster: &ClusterState, annotations: &Labels) -> Value {
    // The annotations that are meant for the hub are left out. Removals wait for renders, so if confirming a removal
    // started a render, that render would undo the confirmation.
    let is_the_hubs =
        |key: &str| [annotation::CONFIRM, annotation::LENT_LABELS, annotation::FIRST_JOIN].contains(&key);
    let annotations = BTreeMap::from_iter(annotations.iter().filter(|(key, _)| !is_the_hubs(key)));
    let mut context = json!({"name": name, "labels": cluster.labels(), "annotations": annotations});
    if let Some(facts) = &cluster.facts {
        context["kubernetesVersion"] = json!(facts.server_version);
        context["platform"] = json!(facts.server_platform);
    }
    context
}

impl TemplateContext {
    pub fn of(name: &ClusterName, clusters: &Clusters) -> Option<Self> {
        let cluster = clusters.get(name)?;
        Some(Self {
            cluster: template_context(name, cluster, &clusters.record(name)?.annotations),
            is_complete: cluster.facts.is_some(),
        })
    }
}

impl Variants {
    pub fn compiled(&self) -> impl Iterator<Item = &CompiledComponent> {
        self.all.values().filter_map(|variant| variant.compiled.as_ref())
    }

    /// Expands the templates for a cluster, or forgets the cluster if there is no context. Returns whether a variant
    /// has come or gone.
    pub fn choose(
        &mut self,
        cluster: &ClusterName,
        template: &ComponentSpec,
        context: Option<&TemplateContext>,
    ) -> bool {
        let mut has_changed = false;
        let earlier = match context {
            None => self.chosen.remove(cluster),
            Some(context) => {
                let spec = expand(template, context);
                let id = Digest::of(json!(spec.as_ref().map_err(|status| &status.message)).to_string());
                let variant = self.all.entry(id).or_insert_with(|| {
                    has_changed = true;
                    self.outdated.push(id);
                    Variant { spec, clusters: 0, compiled: None }
                });
                variant.clusters += 1;
                self.chosen.insert(cluster.clone(), id)
            }
        };
        if let Some(id) = earlier
            && let Some(variant) = self.all.get_mut(&id)
        {
            variant.clusters -= 1;
            if variant.clusters == 0 {
                self.all.remove(&id);
                has_changed = true;
            }
        }
        has_changed
    }

    pub fn stages(&self) -> impl Iterator<Item = &Stage> {
        self.all.values().filter_map(|variant| variant.spec.as_ref().ok()).flat_map(|spec| &spec.stages)
    }

    pub fn outdate(&mut self) {
        self.outdated = self.all.keys().copied().collect();
    }

    /// Compiles the variants that are new or outdated. One whose templates have failed is the template itself, with
    /// that failure as its obstacle.
    pub fn compile(
        &mut self,
        template: &ComponentSpec,
        mut compile: impl FnMut(&ComponentSpec) -> CompiledComponent,
    ) {
        for id in self.outdated.drain(..) {
            let Some(variant) = self.all.get_mut(&id) else { continue };
            variant.compiled = Some(match &variant.spec {
                Ok(spec) => compile(spec),
                Err(obstacle) => CompiledComponent { recipe: Err(obstacle.clone()), ..compile(template) },
            });
        }
    }

    pub fn of(&self, cluster: &ClusterName) -> Option<&CompiledComponent> {
        self.all.get(self.chosen.get(cluster)?)?.compiled.as_ref()
    }
}

fn expand(template: &ComponentSpec, context: &TemplateContext) -> Result<ComponentSpec, Status> {
    for_cluster(template, &context.cluster).map_err(|error| {
        if context.is_complete {
            Status::failed(Reason::RenderFailed, format!("{error:#}"))
        } else {
            Status::pending(Reason::Rendering, "the cluster has yet to report its version")
        }
    })
}
