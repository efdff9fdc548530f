//! What a Delivery and an instance of a Facade have in common: what each asks for, what is stored of it, and what is
//! written back.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Map, Value};
use spokesync_api::{DeliverySpec, DeliveryStatus, LabelSelector, ServiceAccountReference};

use crate::model::Status;

/// All that a Delivery is compiled from.
pub struct DeliveryInput {
    pub spec: Result<DeliverySpec, String>,
    /// The whole Delivery or instance, without its status.
    pub owner: Value,
    pub is_deleting: bool,
    pub instance: Option<InstanceTerms>,
}

/// How an instance of a Facade differs from a Delivery.
#[derive(Clone, PartialEq)]
pub struct InstanceTerms {
    pub facade: Arc<str>,
    pub facade_generation: i64,
    /// The instance's own selectors. A cluster must match one of them, besides the Facade's selectors.
    pub narrowing: Option<Vec<LabelSelector>>,
    pub service_account: Option<ServiceAccountReference>,
    pub plural: String,
    pub status_from: BTreeMap<String, String>,
    /// Why the instance may not change anything on its clusters, if it is held.
    pub refusal: Option<Status>,
}

/// The stored object of a Delivery or an instance.
pub struct StoredDelivery<'a> {
    pub uid: &'a str,
    pub generation: i64,
    /// The value of the `reconcile-at` annotation.
    pub request: String,
    /// The value of the `undo` annotation.
    pub undo_request: Option<&'a str>,
    pub labels: &'a spokesync_runtime::Labels,
    pub status: Option<&'a DeliveryStatus>,
    /// Whether the status has room for a history. An instance's may not.
    pub keeps_history: bool,
    pub has_finalizer: bool,
    /// Whether the object has no finalizer, and can be given one.
    pub lacks_finalizer: bool,
    /// Whether the object is an instance whose CRD is being deleted. Its finalizer is then dropped, and clusters keep
    /// what it has sent.
    pub goes_with_its_crd: bool,
}

/// The next write to a Delivery or an instance.
pub enum DeliveryUpdate {
    AddFinalizer,
    DropFinalizer,
    Status(Box<DeliveryStatus>, InstanceFields),
}

/// The result of evaluating an instance's `statusFrom`.
#[derive(Default)]
pub struct InstanceFields {
    /// The value of each field, or `None` while the values are not known. The stored values then stay.
    pub values: Option<Map<String, Value>>,
    /// Why some field cannot be evaluated, on any cluster.
    pub error: Option<String>,
}
