//! Writes to the hub's API server.

use std::sync::Arc;

use serde_json::{Value, json};
use spokesync_api::names::ClusterName;
use spokesync_proto::{Digest, ObjectKey};
use spokesync_runtime::{ApiError, Name, ResourceType};

use super::{
    key::Key,
    owner::{BindingName, DeliveryId, OwnerId},
};

/// An object that the hub writes to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteKey {
    Binding(BindingName),
    Policy(BindingName),
    Cluster(ClusterName),
    Transform(Arc<str>),
    Collector(Arc<str>),
    Combined(Name),
    FleetReport,
    Source(Key),
    Package(Key),
    /// A Delivery or an instance.
    Delivery(DeliveryId),
    Grant(Arc<str>),
    Facade(Arc<str>),
    /// The CRD of the Facade with this name.
    Crd(Arc<str>),
    /// The WorkloadCluster for this Cluster of Cluster API.
    Enrolment(Key),
    /// The Namespace of a tenant, which gets the label of its guard.
    Guard(String),
    /// An object whose status is returned from clusters.
    Workload(ObjectKey),
}

impl WriteKey {
    /// The object in whose status the owner's rollout is stored.
    pub fn of_owner(owner: &OwnerId) -> Self {
        match owner {
            OwnerId::Binding(name) => Self::Policy(name.clone()),
            OwnerId::Delivery(id) => Self::Delivery(id.clone()),
        }
    }

    pub fn owner(&self) -> Option<OwnerId> {
        match self {
            Self::Policy(name) => Some(OwnerId::Binding(name.clone())),
            Self::Delivery(id) => Some(OwnerId::Delivery(id.clone())),
            _ => None,
        }
    }
}

/// Steps on one object. The first is made only on the state that it was decided on, and each
/// later one only on the result of the one before.
#[derive(Debug, PartialEq)]
pub struct Write {
    pub resource: ResourceType,
    pub name: Name,
    pub uid: String,
    pub resource_version: String,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Create(Value),
    /// A JSON merge patch.
    Merge(Value),
    /// Replaces `.status` whole.
    Status {
        status: Value,
        subresource: bool,
    },
    Delete,
}

impl Write {
    pub fn create(resource: ResourceType, name: Name, steps: Vec<Step>) -> Self {
        Self { resource, name, uid: String::new(), resource_version: String::new(), steps }
    }
}

/// Tells whether a `.status` needs writing, without keeping it. No status equals an empty one.
pub fn status_digest(status: Option<&Value>) -> Digest {
    let mut status = status.filter(|status| !status.is_null()).cloned().unwrap_or(json!({}));
    status.sort_all_objects();
    Digest::of(status.to_string())
}

/// Whether the API server has judged the write itself, so that sending it again is of little use.
pub fn is_refusal(error: &ApiError) -> bool {
    matches!(error.code(), Some(400 | 403 | 413 | 422))
}
