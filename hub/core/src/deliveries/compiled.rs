//! One compiled Delivery or instance: all of it that is the same for every cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use serde_json::Value;
use spokesync_api::{
    ComponentSpec, DeletionPolicy, DeliverySpec, DriftMode, Reason,
    names::{ClusterName, annotation},
};
use spokesync_proto::{
    Digest, UnitId,
    wire::{ContentTerms, Terms, terms::Drift},
};
use spokesync_render::{render::Rendered, variant::varies};
use spokesync_runtime::Name;

use super::{
    component::{Choice, CompiledComponent, ComponentOwner, RenderInputs},
    variants::{TemplateContext, Variants},
};
use crate::{
    model::{DeliveryId, Key, Selector, Status, name_pattern},
    packages::version_label,
    placement::ClusterSelector,
    rollout::{RolloutGate, Strategy},
    sources::{ConfigName, Demand},
    spec::{DeliveryInput, InstanceTerms, chart_of, check, sources_of},
    tenants::TenantAccess,
};

pub struct CompiledDelivery {
    pub id: DeliveryId,
    pub spec: DeliverySpec,
    /// What templates see as `owner`.
    pub owner: Arc<Value>,
    owner_digest: Digest,
    pub instance: Option<InstanceTerms>,
    pub is_deleting: bool,
    /// Whether the finalizer is stored. No cluster is sent anything before that, as a deletion could then skip the
    /// order and the manner of a removal.
    pub has_finalizer: bool,
    /// Whether the stored spec cannot be read, so that `spec` is only a stand-in.
    pub is_unreadable: bool,
    /// A digest of the `reconcile-at` annotation, or the empty string if there is none.
    pub attempt: String,
    /// The compiled cluster selector, or an error if any part of the spec is not valid.
    selector: Result<ClusterSelector, Status>,
    /// The rollout strategy, if the spec has a valid one.
    pub strategy: Option<Strategy>,
    /// What the stored rollout allows. A dry run has no gate.
    pub gate: Option<RolloutGate>,
    /// Whether the Delivery depends on itself, through other Deliveries.
    pub is_in_cycle: bool,
    /// The Deliveries that this one depends on.
    pub needs: BTreeSet<DeliveryId>,
    pub packages: BTreeSet<Key>,
    /// The compiled components, in the order of `spec.components`. One that has templates is never rendered itself, and
    /// stands for what its variants have in common.
    pub components: Vec<CompiledComponent>,
    /// The variants of each component that has templates, by the component's position.
    variants: BTreeMap<usize, Variants>,
    /// See `DeliveryStatus::observed_inputs`.
    pub inputs: BTreeMap<String, String>,
    /// The digest by which the history knows the Delivery's content, or `None` while some input is not known.
    pub inputs_digest: Option<Digest>,
}

/// Resolves a reference. A reference without a namespace is to the owner's namespace.
fn resolve(owner: &DeliveryId, namespace: &str, name: &str) -> Name {
    Name::new(if namespace.is_empty() { owner.namespace() } else { namespace }, name)
}

fn package_of(owner: &DeliveryId, component: &ComponentSpec) -> Option<Key> {
    let package = component.package_ref.as_ref()?;
    Some(resolve(owner, &package.namespace, &package.name).to_string().into())
}

fn compile_selector(input: &DeliveryInput, namespace: &str, system: &str) -> Result<ClusterSelector, Status> {
    let spec = input.spec.as_ref().map_err(|error| Status::failed(Reason::InvalidSpec, error))?;
    let selectors = check(spec, namespace, system)?;
    let Some(instance) = &input.instance else {
        let mut checks = spec.rollout.iter().flat_map(|rollout| &rollout.steps).flat_map(|step| &step.checks);
        if namespace != system
            && let Some(check) = checks.find(|check| check.prometheus.iter().any(|it| !it.url.is_empty()))
        {
            let message = format!("check {}: a tenant's check cannot have a url; name a service", check.name);
            return Err(Status::failed(Reason::InvalidSpec, message));
        }
        return Ok(ClusterSelector::Labels { selectors, narrowing: None });
    };
    if let Some(refusal) = &instance.refusal {
        return Err(refusal.clone());
    }
    let mut errors = Vec::new();
    let narrowing = instance
        .narrowing
        .as_ref()
        .map(|list| Selector::compile_all(list, "spec.clusterSelectors", &mut errors));
    match errors.first() {
        Some(error) => Err(Status::failed(Reason::InvalidSpec, error)),
        None => Ok(ClusterSelector::Labels { selectors, narrowing }),
    }
}

impl CompiledDelivery {
    /// Compiles a Delivery without its components, which `refresh` adds. `system` is the hub's namespace.
    pub fn new(id: &DeliveryId, input: DeliveryInput, system: &str) -> Self {
        let selector = compile_selector(&input, id.namespace(), system);
        let DeliveryInput { spec, owner, is_deleting, instance } = input;
        let is_unreadable = spec.is_err();
        // A spec that cannot be read counts as suspended, because it may be.
        let spec = spec.unwrap_or(DeliverySpec { suspend: true, ..DeliverySpec::default() });
        let request = owner["metadata"]["annotations"][annotation::RECONCILE_AT].as_str();
        let needs =
            spec.depends_on.iter().map(|need| DeliveryId::new(&resolve(id, &need.namespace, &need.name)));
        let varied = spec.components.iter().enumerate().filter(|(_, component)| varies(component));
        Self {
            variants: varied.map(|(index, _)| (index, Variants::default())).collect(),
            owner_digest: Digest::of(owner.to_string()),
            id: id.clone(),
            attempt: request.map(|at| format!("{:.16}", Digest::of(at).to_string())).unwrap_or_default(),
            needs: needs.collect(),
            packages: spec.components.iter().filter_map(|component| package_of(id, component)).collect(),
            strategy: spec.rollout.as_ref().and_then(|rollout| Strategy::compile(rollout).ok()),
            gate: None,
            spec,
            owner: owner.into(),
            instance,
            is_deleting,
            has_finalizer: false,
            is_unreadable,
            selector,
            is_in_cycle: false,
            components: Vec::new(),
            inputs: BTreeMap::new(),
            inputs_digest: None,
        }
    }

    /// Whether the Delivery was compiled from exactly this input.
    pub fn is_of(&self, input: &DeliveryInput) -> bool {
        *self.owner == input.owner
            && self.is_deleting == input.is_deleting
            && self.instance == input.instance
            && input.spec.as_ref().map_or(self.is_unreadable, |spec| *spec == self.spec)
    }

    /// The Delivery's cluster selector. A Delivery that is not valid selects nothing.
    pub fn selector(&self) -> ClusterSelector {
        self.selector.clone().unwrap_or_default()
    }

    /// The Sources, ConfigMaps and Secrets that the Delivery needs. `system` is the hub's namespace.
    pub fn demand(&self, system: &str) -> Demand {
        let namespace = self.id.namespace();
        let stages = self.spec.components.iter().flat_map(|component| &component.stages);
        let mut sources =
            sources_of(stages.chain(self.variants.values().flat_map(Variants::stages)), namespace);
        let mut configs = BTreeSet::from([ConfigName::of_expanders(system)]);
        for from in self.spec.components.iter().flat_map(|component| &component.values_from) {
            let pattern = name_pattern(&from.name).unwrap_or_else(|| from.name.clone());
            configs.insert(ConfigName::new(namespace, from.kind, &pattern));
        }
        // Nothing is fetched for a Delivery that is being deleted.
        if self.is_deleting {
            sources.values_mut().for_each(BTreeSet::clear);
        }
        Demand {
            sources,
            configs,
            request: if self.is_deleting { String::new() } else { self.attempt.clone() },
        }
    }

    pub fn variants(&self) -> impl Iterator<Item = &CompiledComponent> {
        self.variants.values().flat_map(Variants::compiled)
    }

    pub fn has_variants(&self) -> bool {
        !self.variants.is_empty()
    }

    /// Chooses the variants for a cluster, or drops them if there is no context. Returns whether the Delivery may need
    /// other charts than before.
    pub fn choose_variants(&mut self, cluster: &ClusterName, context: Option<&TemplateContext>) -> bool {
        let mut needs_other_charts = false;
        for (index, variants) in &mut self.variants {
            let template = &self.spec.components[*index];
            let varies_a_chart =
                template.stages.iter().any(|stage| stage.helm.is_some() && chart_of(stage).is_none());
            needs_other_charts |= variants.choose(cluster, template, context) && varies_a_chart;
        }
        needs_other_charts
    }

    /// Compiles the components from the current state of their Sources, values and Packages.
    pub fn refresh(&mut self, inputs: RenderInputs<'_>) {
        let mut observed = BTreeMap::new();
        if let Some(instance) = &self.instance {
            observed.insert(format!("Facade/{}", instance.facade), instance.facade_generation.to_string());
        }
        let compile = |spec| self.compile(spec, inputs, &mut observed);
        self.components = self.spec.components.iter().map(compile).collect();
        self.inputs = observed;
        self.inputs_digest = self.digest_inputs();
        self.variants.values_mut().for_each(Variants::outdate);
        self.compile_variants(inputs);
    }

    /// Compiles the variants that are new or outdated.
    pub fn compile_variants(&mut self, inputs: RenderInputs<'_>) {
        let mut all = std::mem::take(&mut self.variants);
        for (index, variants) in &mut all {
            // A variant reads the same objects on the hub as its template, so it has nothing to add to `inputs`.
            variants.compile(&self.spec.components[*index], |spec| {
                self.compile(spec, inputs, &mut BTreeMap::new())
            });
        }
        self.variants = all;
    }

    fn compile(
        &self,
        spec: &ComponentSpec,
        inputs: RenderInputs<'_>,
        observed: &mut BTreeMap<String, String>,
    ) -> CompiledComponent {
        let owner = ComponentOwner {
            id: &self.id,
            spec: &self.spec,
            object: &self.owner,
            object_digest: self.owner_digest,
            instance: self.instance.as_ref(),
        };
        CompiledComponent::new(spec, package_of(&self.id, spec), owner, inputs, observed)
    }

    /// The components as they are for a cluster that the Delivery selects.
    pub fn components_for(&self, cluster: &ClusterName) -> impl Iterator<Item = &CompiledComponent> {
        self.components.iter().enumerate().map(move |(index, component)| {
            self.variants.get(&index).and_then(|variants| variants.of(cluster)).unwrap_or(component)
        })
    }

    /// Whether the Delivery may use this Package on some cluster.
    pub fn may_use(&self, package: &str, inputs: RenderInputs<'_>) -> bool {
        inputs.may_use(&self.id, self.instance.is_some(), package)
    }

    /// What is wrong with the Delivery as a whole, if anything. A fault keeps it from changing anything on its
    /// clusters.
    pub fn fault(&self) -> Option<Status> {
        if let Err(fault) = &self.selector {
            return Some(fault.clone());
        }
        let message = "it depends on itself, through other Deliveries; remove one dependsOn";
        self.is_in_cycle.then(|| Status::failed(Reason::DependencyCycle, message))
    }

    /// Whether a cluster's labels or annotations can affect what the Delivery sends to that cluster.
    pub fn may_read_clusters(&self) -> bool {
        self.has_variants()
            || self.components.iter().any(|component| {
                component.upgrade_path.is_some()
                    || component.recipe.as_ref().is_ok_and(|known| known.recipe.reads_the_cluster())
            })
    }

    /// The components that are not suspended.
    pub fn active_components(&self) -> impl Iterator<Item = &CompiledComponent> {
        self.components.iter().filter(|component| !component.is_suspended)
    }

    /// Whether `suspend` is set on the unit's component itself.
    pub fn suspends(&self, unit: &UnitId) -> bool {
        self.components.iter().any(|component| component.is_suspended && component.unit == *unit)
    }

    /// A digest of what the active components are rendered from, or `None` while any of that is missing.
    pub fn revision(&self) -> Option<Digest> {
        if self.active_components().any(|component| component.recipe.is_err()) {
            return None;
        }
        let revisions =
            Vec::from_iter(self.active_components().map(|component| component.revision.as_bytes()));
        Some(Digest::of_parts(revisions))
    }

    pub fn regenerate_at(&self) -> Option<Timestamp> {
        self.owner["metadata"]["annotations"][annotation::REGENERATE_AT].as_str()?.parse().ok()
    }

    pub fn orphans(&self) -> bool {
        self.spec.deletion_policy == DeletionPolicy::Orphan
    }

    /// Whether the Delivery is suspended, and is not being deleted in a way that leaves its objects alone.
    pub fn is_paused(&self) -> bool {
        self.spec.suspend && !(self.is_deleting && self.orphans())
    }

    /// The user that the agent acts as when it writes the Delivery's objects. The empty string means the agent itself.
    pub fn identity(&self, access: &TenantAccess<'_>) -> String {
        match self.instance.as_ref().and_then(|instance| instance.service_account.as_ref()) {
            Some(account) => account.user(self.id.namespace()),
            None => access.identity.clone(),
        }
    }

    /// The terms of the Delivery's units, without the `ContentTerms` that belong to one render.
    pub fn terms(&self, access: &TenantAccess<'_>, is_suspended: bool) -> Terms {
        let drift = match self.spec.drift.mode {
            DriftMode::Correct => Drift::Correct,
            DriftMode::Report => Drift::Report,
            DriftMode::Disabled => Drift::Disabled,
        };
        Terms {
            priority: self.spec.priority.min(access.max_priority),
            identity: self.identity(access),
            drift: drift.into(),
            suspended: self.spec.suspend || is_suspended,
            orphans: self.orphans(),
            stops_on_conflict: self.spec.stop_on_conflict,
            reloads: self.spec.reload_on_config_change,
            attempt: self.attempt.clone(),
            ..Terms::default()
        }
    }

    /// Adds to `terms` that the component's next render may want objects that other units drop. `may_last` is whether
    /// that render may never come.
    pub fn awaiting(&self, component: &CompiledComponent, may_last: bool, terms: Terms) -> Terms {
        let may_last = may_last && !component.is_loading;
        let footprint = if may_last { component.footprint.to_wire() } else { Default::default() };
        Terms { awaited_sources: self.scopes(component), may_last, footprint, ..terms }
    }

    pub fn content_terms(
        &self,
        component: &CompiledComponent,
        choice: Choice<'_>,
        rendered: &Rendered,
    ) -> ContentTerms {
        let spec = &choice.recipe.component;
        let origin = choice.package.map_or(&component.origin, |package| &package.origin);
        ContentTerms {
            // Only a Delivery with a rollout sends the revision. It changes with each commit, which would otherwise
            // make each cluster store all its units again.
            revision: if self.spec.rollout.is_some() { origin.revision.clone() } else { String::new() },
            package: choice.package.map(|package| version_label(&package.spec)).unwrap_or_default(),
            waits: spec.wait,
            timeout_seconds: spec.timeout.0.as_secs().try_into().unwrap_or(u32::MAX),
            needs: spec.depends_on.iter().map(|sibling| self.id.unit(sibling).to_string()).collect(),
            sources: self.scopes(component),
            has_chart: choice.recipe.has_chart(),
            rendition: rendered.rendition.clone(),
            releases: rendered.releases.clone(),
            inheritance: rendered.inheritance.clone(),
            confidential: rendered.confidential.clone(),
            secret_values: rendered.secret_values.clone(),
            once_confidential: Vec::new(),
            install_inputs: rendered.install_inputs.map(Digest::to_wire).unwrap_or_default(),
            partial: rendered.wait.is_some(),
        }
    }

    /// The scopes within which one change can move an object between units: the component's repositories, and the
    /// Delivery itself.
    fn scopes(&self, component: &CompiledComponent) -> Vec<String> {
        let repositories = component.repositories.iter().cloned();
        BTreeSet::from_iter(repositories.chain([format!("Delivery/{}", self.id)])).into_iter().collect()
    }
}
