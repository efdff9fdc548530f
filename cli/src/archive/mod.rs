//! A fleet's objects, in a form in which they can be created on another API server.

pub mod bucket;
mod collect;
mod deliveries;
pub mod encryption;
pub mod file;
mod plant;

use anyhow::Context;
use k8s_openapi::api::core::v1::Service;
use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use spokesync_api::{
    BindingPolicy, Delivery, History, Notifier, Package, RolloutState, Source, names::annotation,
};
use spokesync_hub_core::policies::resolve::manifest;
use spokesync_proto::GroupKind;
use spokesync_runtime::{Name, RawObject, ResourceType};

pub use self::{
    collect::{clusters, clusters_of_ocm, is_installed, properties, revisions, without_repeats, workload},
    deliveries::deliveries,
    plant::{OnFailure, plant},
};

#[derive(Serialize, Deserialize)]
pub struct Item {
    pub resource: ResourceType,
    /// The digest of the object's content on the API server that it was read from, before CustomTransforms and
    /// templates.
    digest: String,
    object: Box<RawValue>,
    /// The part of the object's status that cannot be worked out again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    status: Option<Value>,
}

/// The status to restore: an owner's history, or what a Notifier has said. It describes no generation, so the hub
/// works out all the rest anew.
fn lasting_status(resource: &ResourceType, status: &Value) -> Option<Value> {
    let is_an_owner =
        *resource == ResourceType::of::<BindingPolicy>() || status["complianceState"].is_string();
    let fields = if *resource == ResourceType::of::<Notifier>() && status["reported"].is_object() {
        &["serial", "outbox", "reported"][..]
    } else if is_an_owner && History::deserialize(status).is_ok_and(|history| history != History::default()) {
        // A Delivery's status must have a summary.
        &[&History::FIELDS[..], &["summary"]].concat()
    } else {
        return None;
    };
    let mut lasting = json!({"observedGeneration": 0});
    for (field, value) in fields.iter().filter_map(|field| Some((field, status.get(field)?))) {
        lasting[field] = value.clone();
    }
    Some(lasting)
}

/// Reduces an object to what its author wrote, as the hub would deliver it. Returns that content and its digest.
fn content(resource: &ResourceType, object: Value) -> anyhow::Result<(Value, String)> {
    let manifest =
        manifest(&GroupKind::new(&resource.group, &resource.kind).object("", ""), resource, object);
    Ok((serde_json::from_slice(manifest.json())?, manifest.digest().to_string()))
}

impl Item {
    fn new(resource: &ResourceType, mut original: Value) -> anyhow::Result<Self> {
        // A rollout's status is not saved, so a hub would retry a revision that has failed. The rollout is paused to prevent that.
        let is_an_owner =
            [ResourceType::of::<BindingPolicy>(), ResourceType::of::<Delivery>()].contains(resource);
        let state = RolloutState::deserialize(&original["status"]["rollout"]["state"]);
        if is_an_owner && state.is_ok_and(RolloutState::has_failed) && original["spec"]["rollout"].is_object()
        {
            original["spec"]["rollout"]["paused"] = true.into();
        }
        if *resource == ResourceType::of::<Package>()
            && let Some(pins) = original["status"].get("stages")
        {
            let [family, version] =
                ["family", "version"].map(|field| original["spec"][field].as_str().unwrap_or_default());
            let pins = json!({format!("{family} {version}"): pins});
            original["metadata"]["annotations"][annotation::PINS] = pins.to_string().into();
        }
        let is_frozen = *resource == ResourceType::of::<Source>() && original["spec"]["suspend"] == true;
        if is_frozen && let Some(artifact) = original["status"].get("artifact") {
            original["metadata"]["annotations"][annotation::PINS] = artifact.to_string().into();
        }
        let (mut object, digest) = content(resource, original.clone())?;
        // `content` drops the following fields because they are not delivered. They matter on the hub, so they are put
        // back.
        if let Some(last) = original["metadata"]["annotations"].get(annotation::LAST_APPLIED) {
            object["metadata"]["annotations"][annotation::LAST_APPLIED] = last.clone();
        }
        if let Some(suspend) = original["spec"].get("suspend") {
            object["spec"]["suspend"] = suspend.clone();
        }
        let managers = original["metadata"]["managedFields"].as_array().into_iter().flatten();
        let managers = Vec::from_iter(managers.filter(|manager| manager.get("subresource").is_none()));
        if managers.iter().any(|manager| manager["operation"] == "Apply") {
            object["metadata"]["managedFields"] = json!(managers);
        }
        Ok(Self {
            resource: resource.clone(),
            digest,
            object: to_raw_value(&object)?,
            status: lasting_status(resource, &original["status"]),
        })
    }

    /// Removes the clusterIP that a Service's author gave it, because each cluster has given its copy a different
    /// address. Returns the Service's name if it had such a clusterIP.
    pub fn drop_cluster_ip(&mut self) -> anyhow::Result<Option<Name>> {
        if self.resource != ResourceType::of::<Service>() {
            return Ok(None);
        }
        let mut service: Value = serde_json::from_str(self.object.get())?;
        if service["spec"]["clusterIP"].as_str().is_none_or(|address| address == "None") {
            return Ok(None);
        }
        let remove = |map: Option<&mut Value>, prefix: &str| {
            if let Some(members) = map.and_then(Value::as_object_mut) {
                members.retain(|name, _| !name.starts_with(prefix));
            }
        };
        remove(service.get_mut("spec"), "clusterIP");
        let managers = service.pointer_mut("/metadata/managedFields").and_then(Value::as_array_mut);
        for entry in managers.into_iter().flatten() {
            remove(entry.pointer_mut("/fieldsV1/f:spec"), "f:clusterIP");
        }
        self.digest = content(&self.resource, service.clone())?.1;
        self.object = to_raw_value(&service)?;
        Ok(Some(self.head()?.name))
    }

    pub fn head(&self) -> anyhow::Result<RawObject> {
        RawObject::parse(self.object.get().to_owned())
            .ok()
            .with_context(|| format!("a {} has malformed metadata", self.resource.kind))
    }
}
