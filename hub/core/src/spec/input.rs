//! A Delivery or an instance, as far as they are alike: what it asks for, what is stored of it, and what is written
//! back.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Map, Value};
use spokesync_api::{DeliverySpec, DeliveryStatus, LabelSelector, ServiceAccountReference};

use crate::model::Status;

/// All that a Delivery is compiled from.
pub struct DeliveryInput {
    pub spec: Result<DeliverySpec, String>,
    /// The whole object but for its status.
    pub owner: Value,
    pub is_deleting: bool,
    pub instance: Option<InstanceTerms>,
}

/// How an instance of a Facade differs from a Delivery.
#[derive(PartialEq)]
pub struct InstanceTerms {
    pub facade: Arc<str>,
    pub facade_generation: i64,
    /// A cluster must match one of these too.
    pub narrowing: Option<Vec<LabelSelector>>,
    pub service_account: Option<ServiceAccountReference>,
    pub plural: String,
    pub status_from: BTreeMap<String, String>,
    /// Why nothing of it may change.
    pub refusal: Option<Status>,
}

/// The stored object of a Delivery or an instance.
pub struct StoredDelivery<'a> {
    pub generation: i64,
    /// Its `reconcile-at`.
    pub request: String,
    pub status: Option<&'a DeliveryStatus>,
    pub has_finalizer: bool,
    /// It has no finalizer, and can be given one.
    pub lacks_finalizer: bool,
    /// It is an instance whose CRD is being deleted. Its finalizer goes, and what it has sent stays.
    pub goes_with_its_crd: bool,
}

/// The next write to a Delivery or an instance.
pub enum DeliveryUpdate {
    AddFinalizer,
    DropFinalizer,
    Status(Box<DeliveryStatus>, InstanceFields),
}

/// What an instance's `statusFrom` comes to.
#[derive(Default)]
pub struct InstanceFields {
    /// `None` while they are not known, and so the stored ones stand.
    pub values: Option<Map<String, Value>>,
    /// Why some field cannot be evaluated, on any cluster.
    pub error: Option<String>,
}
