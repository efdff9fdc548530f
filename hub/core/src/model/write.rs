//! Writes to the hub's API server.

use std::sync::Arc;

use serde_json::{Value, json};
use spokesync_api::{Right, names::ClusterName};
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
    /// A tenant's Namespace. The hub writes the label `TENANT_SINCE` to it, which marks the namespace as guarded.
    Guard(String),
    Approval(Key),
    Inspection(Right, Key),
    SignIn(Key),
    Notifier(Key),
    /// A Secret that holds a revision, by its name.
    Revision(String),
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

/// A sequence of API calls on one object. Each has a resourceVersion as its precondition: the first step applies only
/// to the version that the write was derived from, and each later step only to the result of the step before.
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

/// The digest of a `.status`, with which the hub can tell whether a status needs writing without keeping a copy of it.
/// A missing status has the same digest as an empty one.
pub fn status_digest(status: Option<&Value>) -> Digest {
    let mut status = status.filter(|status| !status.is_null()).cloned().unwrap_or(json!({}));
    status.sort_all_objects();
    Digest::of(status.to_string())
}

/// Whether the API server has rejected the request itself, so that retrying the same request is of little use.
pub fn is_refusal(error: &ApiError) -> bool {
    matches!(error.code(), Some(400 | 403 | 413 | 422))
}
