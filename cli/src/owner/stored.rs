//! Reads a Delivery or an instance of a Facade as it is stored, whatever its kind.

use anyhow::{Context, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use spokesync_api::{Condition, Delivery, DeliveryStatus, Facade, Reason, names::DELIVERY_FINALIZER};
use spokesync_hub_core::{facades::read_status, model::DeliveryId};
use spokesync_proto::GroupKind;
use spokesync_runtime::{Kube, Name, ResourceType};

use crate::until::UNREPORTED;

/// The reason and the message of the `Ready` condition.
pub fn readiness(conditions: &[Condition]) -> (Reason, &str) {
    match Condition::find(conditions, "Ready") {
        Some(ready) => (ready.reason.clone(), &ready.message),
        None => (Reason::None, UNREPORTED),
    }
}

/// The ID by which the hub knows the object, if the object is a Delivery or an instance of a Facade.
pub async fn delivery_id(
    kube: &Kube,
    resource: &ResourceType,
    name: &Name,
) -> anyhow::Result<Option<DeliveryId>> {
    if *resource == ResourceType::of::<Delivery>() {
        return Ok(Some(DeliveryId::new(name)));
    } else if !resource.group.contains('.')
        || ["spokesync.io", "control.kubestellar.io"].contains(&&*resource.group)
    {
        return Ok(None);
    }
    let is_an_instance =
        match kube.get(&ResourceType::of::<Facade>(), &Name::global(&resource.to_string())).await {
            // A tenant may read its instances, but no Facade. The hub's finalizer then shows that the object is an
            // instance.
            Err(error) if error.code() == Some(403) => {
                let object =
                    kube.get(resource, name).await?.and_then(|object| object.decode::<StoredObject>().ok());
                object.is_some_and(|owner| owner.is_taken_up())
            }
            facade => facade.context("cannot read the Facades")?.is_some(),
        };
    if !is_an_instance {
        return Ok(None);
    }
    Ok(Some(DeliveryId::of_instance(&GroupKind::new(&resource.group, &resource.kind), name)))
}

/// Fails if `resource` is the kind of a Facade whose instances have no status to wait for.
pub async fn ensure_status(kube: &Kube, resource: &ResourceType) -> anyhow::Result<()> {
    let facade = kube.get(&ResourceType::of::<Facade>(), &Name::global(&resource.to_string())).await;
    let status = facade.ok().flatten().and_then(|facade| facade.decode::<StoredObject>().ok()?.status());
    let conditions = status.map(|status| status.conditions).unwrap_or_default();
    let (reason, message) = readiness(&conditions);
    ensure!(reason != Reason::ServedWithoutStatus, "{message}");
    Ok(())
}

/// The fields that a Delivery and an instance of a Facade have in common. It also decodes from spokesync's other kinds,
/// to read their conditions.
#[derive(Deserialize)]
pub struct StoredObject {
    pub kind: String,
    pub metadata: ObjectMeta,
    #[serde(default)]
    status: serde_json::Map<String, serde_json::Value>,
}

impl StoredObject {
    pub fn is_taken_up(&self) -> bool {
        self.metadata.finalizers.iter().flatten().any(|finalizer| finalizer == DELIVERY_FINALIZER)
    }

    pub fn last_status(&self) -> DeliveryStatus {
        // An instance's own status fields may have the same names as a Delivery's, so decoding them as a Delivery's can
        // fail.
        DeliveryStatus::deserialize(&self.status).unwrap_or_else(|_| read_status(&self.status))
    }

    /// The status, or `None` if it is not about the current generation.
    pub fn status(&self) -> Option<DeliveryStatus> {
        Some(self.last_status()).filter(|status| self.metadata.generation == Some(status.observed_generation))
    }
}
