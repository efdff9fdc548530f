//! What Deliveries render to, whether or not a cluster may start on that yet.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use spokesync_api::{UnitState, names::ClusterName};
use spokesync_proto::{
    DesiredState, Digest, Directive, Unit, UnitId,
    wire::{ContentTerms, Terms},
};
use spokesync_render::render::Wait;

use super::View;
use crate::{
    deliveries::{CompiledDelivery, ComponentState, Selection},
    model::{DeliveryId, OwnerId, hold},
};

/// A component's render, as far as that gets without asking a cluster.
pub struct PreviewRender<'a> {
    pub unit: &'a Unit,
    /// The stage at which it ends, as that reads from the cluster.
    pub unread: Option<&'a str>,
    /// A chart's lookups have found nothing, or its generated values are not the cluster's.
    pub is_supposed: bool,
    id: Digest,
}

/// A render that ends at a `get` from a cluster.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct BlindSpot {
    /// The title of its Delivery.
    pub owner: String,
    pub stage: String,
    pub cluster: ClusterName,
    /// Tells it from a render of other inputs.
    id: Digest,
}

impl PreviewRender<'_> {
    fn directive(&self) -> Directive {
        let content = ContentTerms { partial: self.unread.is_some(), ..ContentTerms::default() };
        Directive::set(self.unit.clone()).on(Terms { content: Some(content), ..Terms::default() })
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
        Some(
            state
                .components
                .iter()
                .map(|own| (&own.unit, self.preview(own).ok_or(own.status.message.as_str())))
                .collect(),
        )
    }

    pub fn blind_spots(self) -> BTreeSet<BlindSpot> {
        let mut spots = BTreeSet::new();
        for delivery in self.delivery_ids() {
            for (cluster, state) in self.deliveries.states().of(delivery) {
                for PreviewRender { unread, id, .. } in
                    state.components.iter().filter_map(|own| self.preview(own))
                {
                    let Some(stage) = unread else { continue };
                    let owner = self.title(&OwnerId::Delivery(delivery.clone()));
                    spots.insert(BlindSpot { owner, stage: stage.into(), cluster: cluster.clone(), id });
                }
            }
        }
        spots
    }

    /// By title, a digest of each Delivery's or instance's spec, and of the state of what it reads.
    pub fn delivery_versions(self) -> BTreeMap<String, Digest> {
        let version = |delivery: &CompiledDelivery| {
            let title = self.title(&OwnerId::Delivery(delivery.id.clone()));
            (title, Digest::of(json!([delivery.spec, delivery.inputs]).to_string()))
        };
        self.deliveries.iter().map(version).collect()
    }

    /// What the cluster has in the end, once all its dependencies are ready and its turn has come.
    pub fn outcome(self, cluster: &ClusterName) -> DesiredState {
        let mut desired = self.desired_state(cluster);
        desired.retain(|unit, _| unit.as_component().is_none());
        for (id, state) in
            self.deliveries.states().on(cluster).filter(|(_, state)| state.selection != Selection::Leaving)
        {
            desired.extend(state.directives.keys().map(|unit| (unit.clone(), hold())));
            if self.delivery_spec(id).is_none_or(|spec| !spec.dry_run) {
                let previews =
                    state.components.iter().filter_map(|own| Some((own.unit.clone(), self.preview(own)?)));
                desired.extend(previews.map(|(unit, preview)| (unit, preview.directive())));
            }
        }
        desired
    }

    /// Why the owner is not resolved or rendered in full. A Delivery has one error at most for each component.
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
        let failing = components.filter(|own| {
            own.status.state == UnitState::Failed || own.render.is_some() && self.preview(own).is_none()
        });
        let errors =
            BTreeMap::from_iter(failing.map(|component| (&component.unit, component.status.message.clone())));
        BTreeSet::from_iter(errors.into_values()).into_iter().collect()
    }
}
