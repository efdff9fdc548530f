//! What Deliveries render to, whether or not a cluster may start on that yet.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use spokesync_api::{UnitState, names::ClusterName};
use spokesync_proto::{
    DesiredState, Digest, Directive, Unit, UnitId,
    wire::{ContentTerms, Terms},
};
use spokesync_render::render::{Secrets, Wait};

use super::View;
use crate::{
    deliveries::{CompiledDelivery, ComponentState, Selection},
    model::{DeliveryId, OwnerId, hold},
};

/// A component's render, as far as it can get without reading from a cluster.
pub struct PreviewRender<'a> {
    pub unit: &'a Unit,
    /// The stage at which the render stops, because that stage reads from the cluster.
    pub unread: Option<&'a str>,
    /// Whether the real render may differ, because a chart's lookups have found nothing or its generated values are not
    /// the cluster's.
    pub is_supposed: bool,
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
    fn directive(&self, orphans: bool) -> Directive {
        let content = ContentTerms { partial: self.unread.is_some(), ..ContentTerms::default() };
        Directive::set(self.unit.clone()).on(Terms { content: Some(content), orphans, ..Terms::default() })
    }
}

impl<'a> View<'a> {
    fn preview(self, component: &ComponentState) -> Option<PreviewRender<'a>> {
        let id = component.render?.render;
        let rendered = self.deliveries.renders().rendered(id)?;
        let unread = match &rendered.wait {
            None => None,
            Some((stage, Wait::Unread)) => Some(stage.as_str()),
            Some(_) => return None,
        };
        Some(PreviewRender { unit: rendered.unit()?, unread, is_supposed: rendered.is_of_its_cluster, id })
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
            desired.extend(state.directives.keys().map(|unit| (unit.clone(), hold())));
            let orphans = self.deliveries.get(id).is_some_and(CompiledDelivery::orphans);
            if self.delivery_spec(id).is_none_or(|spec| !spec.dry_run) {
                for component in &state.components {
                    if let Some(preview) = self.preview(component) {
                        desired.insert(component.unit.clone(), preview.directive(orphans));
                    }
                }
            }
        }
        desired
    }

    /// Why the earlier revision that the owner is supposed to be at cannot be shown for all its clusters, if it cannot.
    pub fn replay_error(self, owner: &OwnerId, number: i64) -> Option<String> {
        let id = match owner {
            OwnerId::Binding(name) => {
                let unit = self.policies.unit(name)?;
                return self.destinations(owner).find_map(|cluster| match unit.detour(cluster) {
                    Some(detour) => detour.err().map(|obstacle| obstacle.message),
                    None => Some("the policy is not valid as it is now; correct that first".into()),
                });
            }
            OwnerId::Delivery(id) => id,
        };
        let spec = self.delivery_spec(id)?;
        if spec.suspend || spec.dry_run {
            return Some("a Delivery with suspend or dryRun renders no earlier revision".into());
        }
        let error = self.errors(owner).into_iter().next()?;
        Some(format!("cannot render revision {number}: {error}"))
    }

    /// Why the owner is not resolved or rendered in full. Clusters that fail alike share one error.
    pub fn errors(self, owner: &OwnerId) -> Vec<String> {
        let id = match owner {
            OwnerId::Binding(name) => return self.binding_errors(name),
            OwnerId::Delivery(id) => id,
        };
        let Some(delivery) = self.deliveries.get(id) else { return Vec::new() };
        if let Some(fault) = self.upstream.tenants.unserved(id.namespace()).or_else(|| delivery.fault()) {
            return vec![fault.message];
        }
        let components = self.deliveries.states().of(id).flat_map(|(_, state)| &state.components);
        let failing = components.filter(|component| {
            component.status.state == UnitState::Failed
                || component.render.is_some() && self.preview(component).is_none()
        });
        BTreeSet::from_iter(failing.map(|component| component.status.message.clone())).into_iter().collect()
    }
}
