//! What one question may be shown: which objects are below the cluster's ceiling, and what must be masked in them.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use spokesync_proto::{GroupKind, ObjectKey, wire::Ceiling};
use spokesync_runtime::{Name, RawObject, ResourceType, View};
use tokio::task::spawn_blocking;

use super::Context;
use crate::object::{KnownSecrets, Mask};

/// How far owner references are followed. It also ends a circle of them.
const MAX_DEPTH: usize = 8;
const MAX_OWNERS: usize = 8;
/// How long what was learnt of owners and Secrets holds, for an answer that follows.
const FRESH: Duration = Duration::from_secs(5);
/// The most owners that are remembered.
const MAX_KNOWN: usize = 10_000;

pub const CEILING: &str = "only what spokesync has delivered is shown, as the agent has --access=managed";

/// What an object has from spokesync, by itself or through its owners.
#[derive(Clone, Copy, Default)]
pub struct Lineage {
    pub is_managed: bool,
    pub is_confidential: bool,
}

pub struct Sight<'a> {
    context: &'a Context<'a>,
    known: HashMap<ObjectKey, (Lineage, Instant)>,
}

/// The mask for each namespace.
#[derive(Default)]
pub struct Masks {
    /// What is masked everywhere, besides what has been delivered.
    more: KnownSecrets,
    known: HashMap<String, KnownMask>,
}

struct KnownMask {
    mask: Arc<Mask>,
    /// What it was made from, and when that was last compared with what is delivered.
    secrets: KnownSecrets,
    compared: Instant,
}

pub fn key_of(resource: &ResourceType, name: &Name) -> ObjectKey {
    GroupKind::new(&resource.group, &resource.kind).object(&name.namespace, &name.name)
}

pub fn owners_of(object: &RawObject) -> Vec<OwnerReference> {
    #[derive(Deserialize)]
    struct Head {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        owner_references: Vec<OwnerReference>,
    }
    object.decode().map(|Head { metadata }| metadata.owner_references).unwrap_or_default()
}

impl<'a> Sight<'a> {
    pub fn new(context: &'a Context<'a>) -> Self {
        Self { context, known: HashMap::new() }
    }

    pub fn shows(&self, lineage: Lineage) -> bool {
        lineage.is_managed || !self.is_limited()
    }

    pub fn is_limited(&self) -> bool {
        self.context.shared.ceiling != Ceiling::Read
    }

    /// The error for an object that is missing or hidden. It is the same for both, so that it gives nothing away.
    pub fn missing(&self, resource: &ResourceType, name: &Name) -> String {
        let ceiling = if self.is_limited() { format!("; {CEILING}") } else { String::new() };
        format!("there is no {} {name}{ceiling}", resource.kind)
    }

    pub async fn of(&mut self, resource: &ResourceType, object: &RawObject) -> anyhow::Result<Lineage> {
        let key = key_of(resource, &object.name);
        match self.delivered(&key).await? {
            Some(lineage) => Ok(lineage),
            None => self.inherited(object, 0).await,
        }
    }

    /// The lineage of an object that another refers to. `namespace` is ignored for a cluster-scoped kind.
    pub async fn of_reference(
        &mut self,
        api_version: &str,
        kind: &str,
        name: Name,
    ) -> anyhow::Result<Lineage> {
        self.look_up(api_version, kind, name, 0).await
    }

    async fn delivered(&self, key: &ObjectKey) -> anyhow::Result<Option<Lineage>> {
        let key = key.clone();
        let delivered = self.context.glance(move |agent| agent.delivered(&key)).await?;
        Ok(delivered.map(|is_confidential| Lineage { is_managed: true, is_confidential }))
    }

    async fn inherited(&mut self, object: &RawObject, depth: usize) -> anyhow::Result<Lineage> {
        let mut lineage = Lineage::default();
        for owner in owners_of(object).into_iter().take(if depth < MAX_DEPTH { MAX_OWNERS } else { 0 }) {
            let name = Name::new(&object.name.namespace, &owner.name);
            let theirs = self.look_up(&owner.api_version, &owner.kind, name, depth + 1).await?;
            lineage.is_managed |= theirs.is_managed;
            lineage.is_confidential |= theirs.is_confidential;
        }
        Ok(lineage)
    }

    fn look_up<'f>(
        &'f mut self,
        api_version: &'f str,
        kind: &'f str,
        name: Name,
        depth: usize,
    ) -> BoxFuture<'f, anyhow::Result<Lineage>> {
        async move {
            let group = api_version.rsplit_once('/').map_or("", |(group, _)| group);
            let discovery = self.context.discovery().await?;
            let Some(served) = discovery.of_kind(group, kind) else { return Ok(Lineage::default()) };
            let name = if served.namespaced { name } else { Name::global(&name.name) };
            let key = key_of(&served.resource, &name);
            if let Some((lineage, _)) = self.known.get(&key).filter(|(_, learnt)| learnt.elapsed() < FRESH) {
                return Ok(*lineage);
            }
            if self.known.len() >= MAX_KNOWN {
                self.known.clear();
            }
            // An owner that leads back here finds nothing more.
            self.known.insert(key.clone(), (Lineage::default(), Instant::now()));
            let lineage = match self.delivered(&key).await? {
                Some(lineage) => lineage,
                None => match self.context.shared.own.get_as(&served.resource, &name, View::Metadata).await {
                    Ok(Some(owner)) => self.inherited(&owner, depth).await?,
                    // Nothing proves that it is ours, or that it holds no secret.
                    Ok(None) => Lineage { is_managed: false, is_confidential: true },
                    Err(error) if matches!(error.code(), Some(400..=405)) => {
                        Lineage { is_managed: false, is_confidential: true }
                    }
                    Err(error) => {
                        return Err(anyhow::Error::new(error).context("cannot read an object's owner"));
                    }
                },
            };
            self.known.insert(key, (lineage, Instant::now()));
            Ok(lineage)
        }
        .boxed()
    }
}

impl Masks {
    pub fn with(more: KnownSecrets) -> Self {
        Self { more, known: HashMap::new() }
    }

    pub async fn of(&mut self, context: &Context<'_>, namespace: &str) -> anyhow::Result<Arc<Mask>> {
        if let Some(known) = self.known.get(namespace).filter(|known| known.compared.elapsed() < FRESH) {
            return Ok(known.mask.clone());
        }
        let name = namespace.to_owned();
        let mut secrets = context.glance(move |agent| agent.secrets_in(&name)).await?;
        secrets.extend(&self.more);
        // Lists come namespace by namespace, so an older mask is seldom needed again.
        self.known.retain(|other, known| other == namespace || known.compared.elapsed() < FRESH);
        let mask = match self.known.get(namespace) {
            Some(known) if known.secrets == secrets => known.mask.clone(),
            _ if secrets == KnownSecrets::default() => Arc::default(),
            _ => {
                let secrets = secrets.clone();
                spawn_blocking(move || Mask::of(&secrets)).await??.into()
            }
        };
        self.known
            .insert(namespace.into(), KnownMask { mask: mask.clone(), secrets, compared: Instant::now() });
        Ok(mask)
    }
}
