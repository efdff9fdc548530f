//! The queries about Deliveries and instances that need no render.

use spokesync_api::{DeliverySpec, LabelSelector, names::ClusterName};

use super::View;
use crate::{
    effects::{FetchId, FetchPurpose},
    model::{DeliveryId, OwnerId, Selector},
    sources::Reader,
};

impl<'a> View<'a> {
    /// The title and the first error of each Delivery or instance that has errors.
    pub fn first_errors(self) -> impl Iterator<Item = (String, String)> {
        let owners = self.delivery_ids().cloned().map(OwnerId::Delivery);
        owners.filter_map(move |owner| Some((self.title(&owner), self.errors(&owner).into_iter().next()?)))
    }

    pub fn delivery_ids(self) -> impl Iterator<Item = &'a DeliveryId> {
        self.deliveries.iter().map(|delivery| &delivery.id)
    }

    /// The spec of a Delivery, or the Delivery spec that an instance expands to.
    pub fn delivery_spec(self, id: &DeliveryId) -> Option<&'a DeliverySpec> {
        self.deliveries.get(id).map(|delivery| &delivery.spec)
    }

    /// See `Deliveries::selection_digest`.
    pub fn selection_digest(self, id: &DeliveryId, with_labels: bool) -> String {
        self.deliveries.selection_digest(id, with_labels, self.clusters())
    }

    /// Whether some Delivery may need what this fetch brings.
    pub fn needs(self, fetch: &FetchId) -> bool {
        let uses_packages = || self.deliveries.iter().any(|delivery| !delivery.packages.is_empty());
        match fetch.purpose {
            FetchPurpose::Package => return uses_packages(),
            FetchPurpose::Replay => return true,
            FetchPurpose::Source => {}
        }
        self.upstream
            .sources
            .readers_of(&fetch.key)
            .any(|reader| matches!(reader, Reader::Delivery(_)) || uses_packages())
    }

    pub(super) fn delivery_miss(self, id: &DeliveryId, name: &ClusterName) -> Option<String> {
        if self.placement(&OwnerId::Delivery(id.clone())).withheld.contains(name) {
            return Some(
                "a tenant has enrolled the cluster, and no selector asks for a tenant's cluster".into(),
            );
        }
        let (Some(delivery), Some(cluster)) = (self.deliveries.get(id), self.clusters().get(name)) else {
            let unserved = self.why_unserved(id.namespace());
            return Some(
                unserved.unwrap_or("it or the cluster is not valid for delivery; see its status".into()),
            );
        };
        let miss = |field: &str, list: &[LabelSelector]| {
            let selectors = Selector::compile_all(list, "", &mut Vec::new());
            if Selector::any_matches(&selectors, cluster.labels()) {
                None
            } else if selectors.is_empty() {
                Some(format!("{field} is empty"))
            } else {
                Some(Selector::explain_all(field, &selectors, "the cluster", cluster.labels()))
            }
        };
        let selectors = &delivery.spec.cluster_selectors;
        let unselected = match &delivery.instance {
            None => miss("spec.clusterSelectors", selectors),
            Some(instance) => miss("the Facade's delivery.clusterSelectors", selectors)
                .or_else(|| miss("spec.clusterSelectors", instance.narrowing.as_ref()?)),
        };
        let is_refused = self.upstream.tenants.access(id.namespace(), cluster.labels()).is_err();
        if unselected.is_none() && is_refused {
            return Some(format!("no TenantGrant lets namespace {} reach it", id.namespace()));
        }
        let is_selected = self.placement(&OwnerId::Delivery(id.clone())).selected.contains(name);
        if unselected.is_none() && cluster.description.is_built_in && !is_selected {
            return Some("it is the hub itself, and no selector asks for the label spokesync.io/hub".into());
        }
        unselected
    }
}
