//! All compiled Deliveries, and which depend on which.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_proto::UnitId;

use super::compiled::CompiledDelivery;
use crate::{model::DeliveryId, spec::is_in_cycle};

#[derive(Default)]
pub struct DeliveryCatalog {
    all: BTreeMap<DeliveryId, CompiledDelivery>,
    /// For each Delivery, whether or not it exists, the Deliveries that depend on it.
    dependants: BTreeMap<DeliveryId, BTreeSet<DeliveryId>>,
    deleting: BTreeSet<DeliveryId>,
}

impl DeliveryCatalog {
    pub fn get(&self, id: &DeliveryId) -> Option<&CompiledDelivery> {
        self.all.get(id)
    }

    pub fn get_mut(&mut self, id: &DeliveryId) -> Option<&mut CompiledDelivery> {
        self.all.get_mut(id)
    }

    pub fn owner_of(&self, unit: &UnitId) -> Option<&CompiledDelivery> {
        self.all.get(unit.as_component()?.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &CompiledDelivery> {
        self.all.values()
    }

    pub fn deleting(&self) -> impl Iterator<Item = &DeliveryId> {
        self.deleting.iter()
    }

    pub fn dependants(&self, id: &DeliveryId) -> impl Iterator<Item = &DeliveryId> + use<'_> {
        self.dependants.get(id).into_iter().flatten()
    }

    /// A dependant that the deletion of `delivery` must wait for. A Delivery in a cycle waits for none, as the members
    /// of the cycle would wait for each other. Only dependants in the same namespace count, so that no tenant can block
    /// a deletion in the hub's namespace.
    pub fn blocking_dependant(&self, delivery: &CompiledDelivery) -> Option<&DeliveryId> {
        if !delivery.is_deleting || delivery.is_in_cycle {
            return None;
        }
        self.dependants(&delivery.id).find(|dependant| dependant.namespace() == delivery.id.namespace())
    }

    /// Replaces a Delivery, or removes it if `delivery` is `None`. Returns the earlier Delivery.
    pub fn replace(
        &mut self,
        id: &DeliveryId,
        delivery: Option<CompiledDelivery>,
    ) -> Option<CompiledDelivery> {
        let earlier = self.all.remove(id);
        self.deleting.remove(id);
        for need in earlier.iter().flat_map(|earlier| &earlier.needs) {
            let dependants = self.dependants.entry(need.clone()).or_default();
            dependants.remove(id);
            if dependants.is_empty() {
                self.dependants.remove(need);
            }
        }
        if let Some(delivery) = delivery {
            for need in &delivery.needs {
                self.dependants.entry(need.clone()).or_default().insert(id.clone());
            }
            if delivery.is_deleting {
                self.deleting.insert(id.clone());
            }
            self.all.insert(id.clone(), delivery);
        }
        earlier
    }

    /// Updates `is_in_cycle` of all Deliveries. Returns the Deliveries that have entered or left a dependency cycle.
    pub fn find_cycles(&mut self) -> Vec<DeliveryId> {
        let needs = |id: &str| {
            self.all.get(id).into_iter().flat_map(|delivery| delivery.needs.iter().map(DeliveryId::as_str))
        };
        let changed =
            self.iter().filter(|delivery| delivery.is_in_cycle != is_in_cycle(delivery.id.as_str(), needs));
        let changed = Vec::from_iter(changed.map(|delivery| delivery.id.clone()));
        for id in &changed {
            self.all.entry(id.clone()).and_modify(|delivery| delivery.is_in_cycle = !delivery.is_in_cycle);
        }
        changed
    }
}
