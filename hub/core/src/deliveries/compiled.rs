//! One Delivery or instance, as far as it is the same for all its clusters.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use serde_json::Value;
use spokesync_api::{ComponentSpec, DeletionPolicy, DeliverySpec, DriftMode, Reason, names::annotation};
use spokesync_proto::{
    Digest, UnitId,
    wire::{ContentTerms, Terms, terms::Drift},
};
use spokesync_render::render::Rendered;
use spokesync_runtime::Name;

use super::component::{Choice, CompiledComponent, ComponentOwner, RenderInputs};
use crate::{
    model::{DeliveryId, Key, Selector, Status, name_pattern},
    packages::version_label,
    placement::ClusterSelector,
    rollout::{RolloutGate, Strategy},
    sources::{ConfigName, Demand},
    spec::{DeliveryInput, InstanceTerms, check, sources_of},
    tenants::TenantAccess,
};

pub struct CompiledDelivery {
    pub id: DeliveryId,
    pub spec: DeliverySpec,
    /// What templates see as `owner`.
    pub owner: Arc<Value>,
    pub instance: Option<InstanceTerms>,
    pub is_deleting: bool,
    /// Nothing is sent without it, as a deletion could then skip the order and the manner of a removal.
    pub has_finalizer: bool,
    /// The stored spec cannot be read, so `spec` is only a stand-in.
    pub is_unreadable: bool,
    /// A digest of its `reconcile-at`, or the empty text.
    pub attempt: String,
    /// An error if the spec is not valid.
    selector: Result<ClusterSelector, Status>,
    /// Its rollout, if it has one and that is valid.
    pub strategy: Option<Strategy>,
    /// What its stored rollout allows. A dry run has no gate.
    pub gate: Option<RolloutGate>,
    /// It depends on itself, through other Deliveries.
    pub is_in_cycle: bool,
    /// The Deliveries that it depends on.
    pub needs: BTreeSet<DeliveryId>,
    pub packages: BTreeSet<Key>,
    /// In the order of `spec.components`.
    pub components: Vec<CompiledComponent>,
    /// See `DeliveryStatus::observed_inputs`.
    pub inputs: BTreeMap<String, String>,
}

/// A reference without a namespace means that of its owner.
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
    /// `system` is the hub's namespace. It has no components until `refresh`.
    pub fn new(id: &DeliveryId, input: DeliveryInput, system: &str) -> Self {
        let selector = compile_selector(&input, id.namespace(), system);
        let DeliveryInput { spec, owner, is_deleting, instance } = input;
        let is_unreadable = spec.is_err();
        // One that cannot be read may be suspended.
        let spec = spec.unwrap_or(DeliverySpec { suspend: true, ..DeliverySpec::default() });
        let request = owner["metadata"]["annotations"][annotation::RECONCILE_AT].as_str();
        let needs =
            spec.depends_on.iter().map(|other| DeliveryId::new(&resolve(id, &other.namespace, &other.name)));
        Self {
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
        }
    }

    /// Whether it was compiled from just this.
    pub fn is_of(&self, input: &DeliveryInput) -> bool {
        *self.owner == input.owner
            && self.is_deleting == input.is_deleting
            && self.instance == input.instance
            && input.spec.as_ref().map_or(self.is_unreadable, |spec| *spec == self.spec)
    }

    /// One that is not valid selects nothing.
    pub fn selector(&self) -> ClusterSelector {
        self.selector.clone().unwrap_or_default()
    }

    /// `system` is the hub's namespace.
    pub fn demand(&self, system: &str) -> Demand {
        let namespace = self.id.namespace();
        let mut sources =
            sources_of(self.spec.components.iter().flat_map(|component| &component.stages), namespace);
        let mut configs = BTreeSet::from([ConfigName::of_expanders(system)]);
        for from in self.spec.components.iter().flat_map(|component| &component.values_from) {
            let pattern = name_pattern(&from.name).unwrap_or_else(|| from.name.clone());
            configs.insert(ConfigName::new(namespace, from.kind, &pattern));
        }
        // One that is being deleted has nothing fetched for it.
        if self.is_deleting {
            sources.values_mut().for_each(BTreeSet::clear);
        }
        Demand {
            sources,
            configs,
            request: if self.is_deleting { String::new() } else { self.attempt.clone() },
        }
    }

    /// Compiles its components from what its Sources, values and Packages have now.
    pub fn refresh(&mut self, inputs: RenderInputs<'_>) {
        let mut observed = BTreeMap::new();
        if let Some(instance) = &self.instance {
            observed.insert(format!("Facade/{}", instance.facade), instance.facade_generation.to_string());
        }
        let owner = ComponentOwner {
            id: &self.id,
            spec: &self.spec,
            object: &self.owner,
            instance: self.instance.as_ref(),
        };
        let compile =
            |spec| CompiledComponent::new(spec, package_of(&self.id, spec), owner, inputs, &mut observed);
        self.components = self.spec.components.iter().map(compile).collect();
        self.inputs = observed;
    }

    /// Whether it may use this Package on some cluster.
    pub fn may_use(&self, package: &str, inputs: RenderInputs<'_>) -> bool {
        inputs.may_use(&self.id, self.instance.is_some(), package)
    }

    /// Why nothing of it may change.
    pub fn fault(&self) -> Option<Status> {
        if let Err(fault) = &self.selector {
            return Some(fault.clone());
        }
        let message = "it depends on itself, through other Deliveries; remove one dependsOn";
        self.is_in_cycle.then(|| Status::failed(Reason::DependencyCycle, message))
    }

    /// Whether a cluster's labels or annotations can bear on what it gets.
    pub fn may_read_clusters(&self) -> bool {
        self.components.iter().any(|component| {
            component.upgrade_path.is_some()
                || component.recipe.as_ref().is_ok_and(|own| own.recipe.reads_the_cluster())
        })
    }

    /// The components that are not suspended.
    pub fn active_components(&self) -> impl Iterator<Item = &CompiledComponent> {
        self.components.iter().filter(|component| !component.is_suspended)
    }

    /// Whether the unit's component has its own `suspend`.
    pub fn suspends(&self, unit: &UnitId) -> bool {
        self.components.iter().any(|component| component.is_suspended && component.unit == *unit)
    }

    /// A digest of what its components are rendered from, once all of that is there.
    pub fn revision(&self) -> Option<Digest> {
        let revisions =
            self.active_components().map(|own| own.recipe.is_ok().then(|| own.revision.as_bytes()));
        revisions.collect::<Option<Vec<_>>>().map(Digest::of_parts)
    }

    pub fn regenerate_at(&self) -> Option<Timestamp> {
        self.owner["metadata"]["annotations"][annotation::REGENERATE_AT].as_str()?.parse().ok()
    }

    pub fn orphans(&self) -> bool {
        self.spec.deletion_policy == DeletionPolicy::Orphan
    }

    /// It is suspended, and not being deleted in a way that leaves its objects alone.
    pub fn is_paused(&self) -> bool {
        self.spec.suspend && !(self.is_deleting && self.orphans())
    }

    /// The user that its objects are written as. It is empty for the agent itself.
    pub fn identity(&self, access: &TenantAccess<'_>) -> String {
        match self.instance.as_ref().and_then(|instance| instance.service_account.as_ref()) {
            Some(account) => account.user(self.id.namespace()),
            None => access.identity.clone(),
        }
    }

    /// The terms of its units, without what belongs to a content.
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

    /// Adds to the terms that the component may want what others drop. `may_last` is whether its render can stay away
    /// for ever.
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
            // It changes with each commit, which would otherwise have each cluster store all its units again.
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
            install_inputs: rendered.install_inputs.map(Digest::to_wire).unwrap_or_default(),
            partial: rendered.wait.is_some(),
        }
    }

    /// Where an object can move from and to by one change: the component's repositories, and the Delivery itself.
    fn scopes(&self, component: &CompiledComponent) -> Vec<String> {
        let repositories = component.repositories.iter().cloned();
        BTreeSet::from_iter(repositories.chain([format!("Delivery/{}", self.id)])).into_iter().collect()
    }
}
