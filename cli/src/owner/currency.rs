//! Checks whether an owner's status is about the owner's inputs and clusters as they are now. A hub that is slow or
//! stopped leaves a status that is true only of what the hub saw last.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use spokesync_api::{Facade, Package, Source, names::annotation};
use spokesync_hub::preview::{NO_POLICY, Preview};
use spokesync_hub_core::model::{OwnerId, joint_version, without_private_secrets};
use spokesync_runtime::{
    ApiError, Backoff, Kube, Name, ResourceType, View,
    discovery::locate,
    watch::{Query, list_all},
};
use tokio::time::Instant;

use super::status::Basis;

pub struct Currency<'a> {
    kube: &'a Kube,
    hub_namespace: &'a str,
    id: &'a OwnerId,
    owner: &'a Name,
    /// The basis that was last found to be out of date, and until when that result is cached. It is cached because a
    /// check can take a long list.
    outdated: Option<(Basis, Instant)>,
    backoff: Backoff,
}

pub fn is_forbidden(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<ApiError>()).any(|cause| cause.code() == Some(403))
}

impl<'a> Currency<'a> {
    pub fn new(kube: &'a Kube, hub_namespace: &'a str, id: &'a OwnerId, owner: &'a Name) -> Self {
        let backoff = Backoff::jittered(Duration::from_secs(1), Duration::from_secs(10));
        Self { kube, hub_namespace, id, owner, outdated: None, backoff }
    }

    pub async fn is_current(&mut self, basis: Basis) -> anyhow::Result<bool> {
        if self.outdated.as_ref().is_some_and(|(known, until)| *known == basis && Instant::now() < *until) {
            return Ok(false);
        }
        let is_current = match &basis {
            Basis::Content(digest) => self.content().await? == *digest,
            Basis::Inputs(inputs) => self.has_inputs(inputs).await?,
        };
        self.outdated =
            if is_current { None } else { Some((basis, Instant::now() + self.backoff.next_delay())) };
        Ok(is_current)
    }

    async fn content(&self) -> anyhow::Result<String> {
        let name = &self.owner.name;
        let preview = Preview::load(self.kube, self.hub_namespace, Some(name)).await?;
        preview.view().content_digest(name).with_context(|| format!("{name} was deleted"))
    }

    async fn has_inputs(&self, inputs: &BTreeMap<String, String>) -> anyhow::Result<bool> {
        let is_of_an_instance = inputs.keys().any(|input| input.starts_with("Facade/"));
        for (input, known) in inputs {
            let (kind, name) = input.split_once('/').unwrap_or_default();
            match self.state_of(kind, name).await {
                Ok(state) if state == *known => {}
                Ok(_) => return Ok(false),
                // A tenant may be allowed to read only its own objects. It then cannot have changed the other inputs
                // either, so they count as current.
                Err(error)
                    if is_forbidden(&error)
                        && (is_of_an_instance || ["Clusters", "Package"].contains(&kind)) => {}
                Err(error) => return Err(error.context(format!("cannot read {kind} {name}"))),
            }
        }
        Ok(true)
    }

    /// The current state of one input, as the hub would write it into `status.observedInputs`. It is empty for an
    /// object that is missing.
    async fn state_of(&self, kind: &str, name: &str) -> anyhow::Result<String> {
        let kube = self.kube;
        let state = match kind {
            "Clusters" => {
                let mut preview = Preview::load(kube, self.hub_namespace, Some(NO_POLICY)).await?;
                preview.read_deliveries(Some(self.owner)).await?;
                self.id.as_delivery().map(|id| preview.view().selection_digest(id, name == "labels"))
            }
            "Source" => {
                let name = Name::new(&self.owner.namespace, name);
                let source = kube.get(&ResourceType::of::<Source>(), &name).await?;
                source.map(|source| source.decode()).transpose()?.map(of_source)
            }
            "Facade" => {
                let facade = kube.get(&ResourceType::of::<Facade>(), &Name::global(name)).await?;
                facade.map(|facade| facade.generation.to_string())
            }
            "Package" => {
                let (namespace, name) = name.split_once('/').unwrap_or_default();
                let package = kube.get(&ResourceType::of::<Package>(), &Name::new(namespace, name)).await?;
                package.map(|package| package.uid)
            }
            "Get" => {
                let (rest, name) = name.rsplit_once('/').unwrap_or_default();
                let (api_version, kind) = rest.rsplit_once('/').unwrap_or_default();
                match locate(kube, api_version, kind).await? {
                    Some((resource, _)) => Some(self.version(resource, name).await?),
                    None => None,
                }
            }
            "Secret" => Some(self.version(ResourceType::of::<Secret>(), name).await?),
            _ => Some(self.version(ResourceType::of::<ConfigMap>(), name).await?),
        };
        Ok(state.unwrap_or_default())
    }

    /// The version of the object with this name in the owner's namespace. If the name is a pattern, the version covers
    /// all objects that match it.
    async fn version(&self, resource: ResourceType, name: &str) -> anyhow::Result<String> {
        let namespace = &self.owner.namespace;
        if !name.contains('*') {
            let found = self.kube.get(&resource, &Name::new(namespace, name)).await?;
            return Ok(found.map(|found| found.resource_version).unwrap_or_default());
        }
        let query = Query { namespace: namespace.clone(), view: View::Metadata, ..Query::all(resource) };
        let objects = list_all(self.kube, &without_private_secrets(query)).await?;
        let versions =
            objects.iter().map(|object| (object.name.name.as_str(), object.resource_version.as_str()));
        Ok(joint_version(name, versions))
    }
}

fn of_source(Source { metadata, status, .. }: Source) -> String {
    let request =
        metadata.annotations.unwrap_or_default().remove(annotation::RECONCILE_AT).unwrap_or_default();
    let revision =
        status.and_then(|status| status.artifact).map(|artifact| artifact.revision).unwrap_or_default();
    format!("{} {revision} {request}", metadata.generation.unwrap_or_default())
}
