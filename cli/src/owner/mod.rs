//! Owners, as `status`, `wait`, `explain` and `rollout` see them. An owner is a policy, a hand-made Binding, a Delivery
//! or an instance of a Facade.
//!
//! Policies and Deliveries store their status in different schemas. `policy.rs` and `delivery.rs` each read one schema
//! as an `OwnerStatus`, so that `status`, `wait` and `explain` are written once, against that trait. `rollout` and
//! `history` need only fields that both schemas have.

mod currency;
mod delivery;
mod object_state;
mod policy;
mod problem;
mod status;
mod stored;

use spokesync_api::{Binding, BindingPolicy};
use spokesync_hub_core::model::OwnerId;
use spokesync_runtime::{Kube, Name, ResourceType};

pub use self::{
    currency::{Currency, is_forbidden},
    delivery::StatusOfDelivery,
    object_state::{ObjectState, problem_of},
    policy::{PolicyState, PolicyStatus},
    problem::{Problem, group},
    status::{Basis, Goal, OwnerStatus, Progress, Target},
    stored::{StoredObject, delivery_id, ensure_status, readiness},
};

pub struct Owner {
    pub id: OwnerId,
    pub resource: ResourceType,
    pub name: Name,
}

impl Owner {
    /// Recognizes an object as an owner. Returns `None` for an object that sends nothing to clusters.
    pub async fn recognize(
        kube: &Kube,
        resource: &ResourceType,
        name: &Name,
    ) -> anyhow::Result<Option<Self>> {
        let id = if [ResourceType::of::<BindingPolicy>(), ResourceType::of::<Binding>()].contains(resource) {
            Some(OwnerId::Binding(name.name.as_str().into()))
        } else {
            delivery_id(kube, resource, name).await?.map(OwnerId::Delivery)
        };
        Ok(id.map(|id| Self { id, resource: resource.clone(), name: name.clone() }))
    }

    /// Like `recognize`, but a hand-made Binding is not recognized, as it has no revisions and no rollout.
    pub async fn recognize_revised(
        kube: &Kube,
        resource: &ResourceType,
        name: &Name,
    ) -> anyhow::Result<Option<Self>> {
        if *resource == ResourceType::of::<Binding>() {
            Ok(None)
        } else {
            Self::recognize(kube, resource, name).await
        }
    }

    /// The kind of a second object of the same name that holds a part of the status.
    pub fn companion(&self) -> Option<ResourceType> {
        (self.resource == ResourceType::of::<BindingPolicy>()).then(ResourceType::of::<Binding>)
    }

    /// Reads the owner's status. `object` is the owner itself, as it was last read.
    pub async fn status(&self, kube: &Kube, object: StoredObject) -> anyhow::Result<Box<dyn OwnerStatus>> {
        Ok(match &self.id {
            OwnerId::Binding(name) => Box::new(PolicyStatus::read(kube, name).await?),
            OwnerId::Delivery(_) => Box::new(StatusOfDelivery::new(&object)),
        })
    }
}
