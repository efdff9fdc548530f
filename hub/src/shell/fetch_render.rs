//! Fetches and renders, as tasks beside the engine.

use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::json;
use spokesync_api::Source;
use spokesync_hub_core::effects::{DeployKey, FetchDone, FetchJob, RenderDone, RenderJob};
use spokesync_proto::wire::Api;
use spokesync_render::{
    fetch::{FetchError, IDENTITY, new_deploy_key},
    render::Renderer,
};
use spokesync_runtime::{
    Kube, Name, ResourceType,
    discovery::{Served, discover},
};

/// Like `fetch`, but for a caller that must write nothing. It uses the deploy key if that exists, and never creates it.
pub async fn fetch_without_writing(kube: &Kube, mut job: FetchJob) -> FetchDone {
    if let Some(DeployKey { secret, .. }) = &job.deploy_key
        && matches!(kube.get(&ResourceType::of::<Secret>(), secret).await, Ok(None))
    {
        job.deploy_key = None;
    }
    fetch(kube, job).await
}

pub async fn fetch(
    kube: &Kube,
    FetchJob { id, mut fetch, deploy_key, wants_public_key }: FetchJob,
) -> FetchDone {
    let mut public_key = None;
    let run = async {
        if let Some(DeployKey { secret, source, source_uid }) = deploy_key {
            let identity = identity(kube, &secret, &source, &source_uid)
                .await
                .with_context(|| format!("Secret {}", secret.name))?;
            Arc::make_mut(&mut fetch.access.secret).insert(IDENTITY.into(), identity);
        }
        public_key = if wants_public_key { fetch.public_key().await } else { None };
        fetch.run().await
    };
    let result = run.await.map_err(FetchError::from);
    FetchDone { id, result, public_key }
}

/// Returns a Source's private SSH key. The key is generated on first use, and stored in a Secret that the Source owns,
/// so that both are deleted together.
async fn identity(kube: &Kube, name: &Name, source: &str, uid: &str) -> anyhow::Result<Vec<u8>> {
    let secrets = ResourceType::of::<Secret>();
    let sources = ResourceType::of::<Source>();
    let stored = match kube.get(&secrets, name).await? {
        Some(stored) => stored,
        None => {
            let owner = json!({"apiVersion": sources.api_version(), "kind": sources.kind, "name": source, "uid": uid});
            let secret = json!({"metadata": {"name": name.name, "ownerReferences": [owner]}, "data": {IDENTITY: ByteString(new_deploy_key().await?)}});
            kube.create(&secrets, &name.namespace, &secret).await?
        }
    };
    let identity = stored.decode().ok().and_then(|secret: Secret| secret.data?.remove(IDENTITY));
    Ok(identity.with_context(|| format!("it has no key {IDENTITY}"))?.0)
}

pub async fn render(renderer: &Renderer, RenderJob { delivery, id, request, .. }: RenderJob) -> RenderDone {
    RenderDone { delivery, id, result: renderer.render(&request).await }
}

pub async fn served_apis(kube: &Kube) -> anyhow::Result<Vec<Api>> {
    let served = discover(kube).await.context("cannot learn which kinds there are")?.versions;
    let api = |Served { resource: ResourceType { group, version, kind, plural }, namespaced, .. }| Api {
        group,
        version,
        kind,
        resource: plural,
        namespaced,
    };
    Ok(served.into_iter().map(api).collect())
}
