//! Finds objects by their keys, among those that the hub has in memory.

use std::collections::BTreeMap;

use spokesync_api::names::ClusterName;
use spokesync_proto::ObjectKey;
use spokesync_runtime::ResourceType;

use super::View;
use crate::model::DeliveryId;

/// The objects of one Delivery that a search has matched.
#[derive(Default)]
pub struct Sent {
    /// Each object, with the clusters whose render has it.
    pub objects: BTreeMap<ObjectKey, Vec<ClusterName>>,
    /// The clusters for which some component was not built, as they have it already. Only they know its objects.
    pub unbuilt: Vec<ClusterName>,
    /// Whether the Delivery has a cluster, and each of its components is rendered for each.
    pub is_whole: bool,
}

impl<'a> View<'a> {
    /// The objects of the kinds that policies have the hub watch, whether or not they are selected.
    pub fn watched_objects(self) -> impl Iterator<Item = (&'a ResourceType, &'a ObjectKey)> {
        let kinds = self.policies.resolver().catalog().kinds.values();
        kinds.flat_map(|kind| kind.objects.keys().map(|key| (&kind.served.resource, key)))
    }

    pub fn sent_by(self, id: &DeliveryId, is_meant: impl Fn(&ObjectKey) -> bool) -> Sent {
        let mut is_whole = true;
        let mut by_render = BTreeMap::<_, Vec<_>>::new();
        for (cluster, state) in self.deliveries.states().of(id).filter(|(_, state)| state.is_selected()) {
            is_whole &= !state.components.is_empty() && state.renders().count() == state.components.len();
            for render in state.renders() {
                by_render.entry(render).or_default().push(cluster.clone());
            }
        }
        let mut sent = Sent { is_whole: is_whole && !by_render.is_empty(), ..Sent::default() };
        for (render, mut clusters) in by_render {
            let Some(rendered) = self.deliveries.renders().rendered(render) else {
                sent.is_whole = false;
                continue;
            };
            let Some(unit) = rendered.unit() else {
                sent.unbuilt.append(&mut clusters);
                continue;
            };
            for key in unit.clauses().map(|clause| clause.key()).filter(|key| is_meant(key)) {
                sent.objects.entry(key.clone()).or_default().extend_from_slice(&clusters);
            }
        }
        sent
    }
}
