//! What Deliveries render to, whether or not a cluster may start on that yet.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use spokesync_api::{Adoption, GetFrom, Reason, UnitState, names::ClusterName};
use spokesync_proto::{
    DesiredState, Digest, Directive, Unit, UnitId,
    wire::{ContentTerms, Release, Terms},
};
use spokesync_render::render::{Rendered, Secrets, Wait};

use super::View;
use crate::{
    deliveries::{ClusterDelivery, CompiledDelivery, ComponentState, Selection},
    model::{DeliveryId, OwnerId, hold},
};

/// A component's render, as far as it can get with what is known of its cluster.
pub struct PreviewRender<'a> {
    /// The objects, or `None` if the cluster has them already, so that they were not built.
    pub unit: Option<&'a Unit>,
    /// The stage at which the render stops, because that stage reads from the cluster and has found nothing yet.
    pub unread: Option<&'a str>,
    /// Whether a chart has looked something up or generated a value, so that the result depends on the cluster.
    pub is_of_its_cluster: bool,
    /// The revision that is rendered. For a Package, that is the next version on the cluster's upgrade route.
    pub revision: &'a str,
    rendered: &'a Rendered,
    id: Digest,
}

/// A render that a preview cannot finish, because it stops at a `get` stage that reads from a cluster.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct BlindSpot {
    /// The title of the Delivery that the render belongs to.
    pub owner: String,
    pub stage: String,
    pub cluster: ClusterName,
    /// The ID of the render, which tells it from a render of other inputs.
    id: Digest,
}

impl PreviewRender<'_> {
    pub fn content_terms(&self) -> ContentTerms {
        self.directive(Terms::default()).terms.and_then(|terms| terms.content.clone()).unwrap_or_default()
    }

    /// The statement that sets the render, with those of its terms that say what is done to its objects.
    fn directive(&self, terms: Terms) -> Directive {
        let Rendered { releases, inheritance, confidential, secret_values, .. } = self.rendered;
        let content = ContentTerms {
            partial: self.unread.is_some(),
            releases: releases
                .iter()
                .map(|release| Release { record: Default::default(), ..release.clone() })
                .collect(),
            inheritance: inheritance.clone(),
            confidential: confidential.clone(),
            secret_values: secret_values.clone(),
            ..ContentTerms::default()
        };
        let directive =
            self.unit.cloned().map_or_else(|| Directive::confirm(self.rendered.digest()), Directive::set);
        directive.on(Terms { content: Some(content), ..terms })
    }
}

impl<'a> View<'a> {
    fn preview(self, component: &'a ComponentState) -> Option<PreviewRender<'a>> {
        let id = component.render?.render;
        let rendered = self.deliveries.renders().rendered(id)?;
        let asks_the_cluster = rendered.lookups.last().is_some_and(|lookup| lookup.from == GetFrom::Cluster);
        let unread = match &rendered.wait {
            None => None,
            Some((stage, Wait::Unread)) => Some(stage.as_str()),
            Some((stage, Wait::Absent(_))) if asks_the_cluster => Some(stage.as_str()),
            Some(_) => return None,
        };
        Some(PreviewRender {
            unit: rendered.unit(),
            unread,
            is_of_its_cluster: rendered.is_of_its_cluster,
            revision: &component.origin.revision,
            rendered,
            id,
        })
    }

    /// The revision that the component's spec asks for on this cluster, at the end of any upgrade route.
    pub fn final_revision(self, unit: &UnitId, cluster: &ClusterName) -> Option<&'a str> {
        let delivery = self.deliveries.get(&DeliveryId::of_unit(unit)?)?;
        let component =
            delivery.components_for(cluster).into_iter().find(|component| component.unit == *unit)?;
        Some(&component.origin.revision)
    }

    /// The statements that set each component of the Delivery that has a render, whether or not it is a dry run.
    fn renders_as_directives(self, id: &DeliveryId, state: &'a ClusterDelivery) -> DesiredState {
        let specs = self.delivery_spec(id).map_or(&[][..], |spec| &spec.components);
        let directive = |component: &'a ComponentState| {
            let unit = &component.unit;
            let sent = state.directives.get(&unit.for_dry_run()).or_else(|| state.directives.get(unit));
            let Terms { priority, drift, orphans, reloads, identity, .. } =
                Terms::clone(sent?.terms.as_ref()?);
            let terms = Terms { priority, drift, orphans, reloads, identity, ..Terms::default() };
            let (_, name) = unit.as_component()?;
            let owns = specs.iter().any(|spec| spec.name == name && spec.adoption == Adoption::Own);
            Some((unit.clone(), Directive { owns, ..self.preview(component)?.directive(terms) }.into()))
        };
        state.components.iter().filter_map(directive).collect()
    }

    /// What the owner wants on the cluster, as `outcome` has it, but also if the owner is only a dry run.
    pub fn wanted_by(self, owner: &OwnerId, cluster: &ClusterName) -> DesiredState {
        let mut desired = self.outcome(cluster);
        desired.retain(|unit, _| unit.is_of(&owner.to_string()) && unit.rehearsed().is_none());
        if let Some(id) = owner.as_delivery()
            && let Some(state) = self.deliveries.states().get(id, cluster).filter(|state| state.is_selected())
        {
            desired.retain(|unit, _| state.component(unit).is_some());
            desired.extend(self.renders_as_directives(id, state));
        }
        desired
    }

    /// The units of Deliveries that the cluster has reported.
    pub fn held_units(self, cluster: &ClusterName) -> impl Iterator<Item = &'a UnitId> + use<'a> {
        self.clusters()
            .get(cluster)
            .into_iter()
            .flat_map(|cluster| cluster.all_holdings())
            .map(|(unit, _)| unit)
    }

    /// The render of each component, or why there is none. Returns `None` if the Delivery does not select the cluster.
    pub fn rendered(
        self,
        id: &DeliveryId,
        cluster: &ClusterName,
    ) -> Option<Vec<(&'a UnitId, Result<PreviewRender<'a>, &'a str>)>> {
        let state = self.deliveries.states().get(id, cluster).filter(|state| state.is_selected())?;
        let mut renders = Vec::new();
        for component in &state.components {
            let render = self.preview(component).ok_or(component.status.message.as_str());
            renders.push((&component.unit, render));
        }
        Some(renders)
    }

    /// The values from Secrets and encrypted files that have gone into the renders of a preview.
    pub fn secrets(self) -> Secrets {
        let mut secrets = Secrets::default();
        for rendered in self.deliveries.renders().all_rendered() {
            secrets.extend(&rendered.secrets);
        }
        secrets
    }

    pub fn blind_spots(self) -> BTreeSet<BlindSpot> {
        let mut spots = BTreeSet::new();
        for delivery in self.delivery_ids() {
            for (cluster, state) in self.deliveries.states().of(delivery) {
                let previews = state.components.iter().filter_map(|component| self.preview(component));
                for PreviewRender { unread, id, .. } in previews {
                    let Some(stage) = unread else { continue };
                    let owner = self.title(&OwnerId::Delivery(delivery.clone()));
                    spots.insert(BlindSpot { owner, stage: stage.into(), cluster: cluster.clone(), id });
                }
            }
        }
        spots
    }

    /// A digest for each Delivery or instance, keyed by its title. The digest covers the spec and the state of the
    /// inputs that the spec reads.
    pub fn delivery_versions(self) -> BTreeMap<String, Digest> {
        let version = |delivery: &CompiledDelivery| {
            let title = self.title(&OwnerId::Delivery(delivery.id.clone()));
            (title, Digest::of(json!([delivery.spec, delivery.inputs]).to_string()))
        };
        self.deliveries.iter().map(version).collect()
    }

    /// The desired state that the cluster ends up with, once all dependencies are ready and every rollout has reached
    /// it.
    pub fn outcome(self, cluster: &ClusterName) -> DesiredState {
        let mut desired = self.desired_state(cluster);
        desired.retain(|unit, _| unit.as_component().is_none());
        for (id, state) in
            self.deliveries.states().on(cluster).filter(|(_, state)| state.selection != Selection::Leaving)
        {
            // A component that the spec no longer has may be held for a while, and goes in the end.
            let is_removed = |unit: &UnitId| {
                state
                    .component(unit)
                    .is_some_and(|it| matches!(it.status.reason, Reason::Removing | Reason::RemovalBlocked))
                    || state.retiring.contains(unit)
            };
            let staying = state.directives.keys().filter(|unit| !is_removed(unit));
            desired.extend(staying.map(|unit| (unit.clone(), hold().into())));
            if self.delivery_spec(id).is_none_or(|spec| !spec.dry_run) {
                desired.extend(self.renders_as_directives(id, state));
            }
        }
        desired
    }

    /// Why the earlier revision that the owner is supposed to be at cannot be shown for this cluster, if it cannot.
    pub fn replay_error(self, owner: &OwnerId, number: i64, cluster: &ClusterName) -> Option<String> {
        let id = match owner {
            OwnerId::Binding(name) => {
                return match self.policies.unit(name)?.detour(cluster) {
                    Some(detour) => detour.err().map(|obstacle| obstacle.message),
                    None => Some("the policy is not valid as it is now; correct that first".into()),
                };
            }
            OwnerId::Delivery(id) => id,
        };
        let spec = self.delivery_spec(id)?;
        if spec.suspend || spec.dry_run {
            return Some("a Delivery with suspend or dryRun renders no earlier revision".into());
        }
        let components =
            self.deliveries.states().get(id, cluster).into_iter().flat_map(|state| &state.components);
        let error = self.delivery_errors(id, components).into_iter().next()?;
        Some(format!("cannot render revision {number}: {error}"))
    }

    /// Why the owner is not resolved or rendered in full. Clusters that fail alike share one error.
    pub fn errors(self, owner: &OwnerId) -> Vec<String> {
        match owner {
            OwnerId::Binding(name) => self.binding_errors(name),
            OwnerId::Delivery(id) => self.delivery_errors(
                id,
                self.deliveries.states().of(id).flat_map(|(_, state)| &state.components),
            ),
        }
    }

    fn delivery_errors(
        self,
        id: &DeliveryId,
        components: impl Iterator<Item = &'a ComponentState>,
    ) -> Vec<String> {
        let Some(delivery) = self.deliveries.get(id) else { return Vec::new() };
        if let Some(fault) = self.upstream.tenants.unserved(id.namespace()).or_else(|| delivery.fault()) {
            return vec![fault.message];
        }
        let failing = components.filter(|component| {
            component.status.state == UnitState::Failed
                || component.render.is_some() && self.preview(component).is_none()
        });
        BTreeSet::from_iter(failing.map(|component| component.status.message.clone())).into_iter().collect()
    }
}
