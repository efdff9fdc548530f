use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use spokesync_api::names::{PROPERTIES_NAMESPACE, REPORT_NAMESPACE};
use spokesync_runtime::{Kube, Name, Patch, RawObject, ResourceType};

/// Installs or upgrades the CRDs, and waits until they are served. Changes nothing if all is in place.
pub async fn install(kube: &Kube, namespace: &str) -> anyhow::Result<()> {
    for namespace in [namespace, PROPERTIES_NAMESPACE, REPORT_NAMESPACE] {
        kube.ensure_namespace(namespace).await.with_context(|| format!("Namespace {namespace}"))?;
    }
    let installs = spokesync_api::crds().into_iter().map(async |crd| {
        let name = Name::global(crd.metadata.name.as_deref().unwrap_or_default());
        install_crd(kube, &name, &crd).await.with_context(|| format!("CRD {name}"))
    });
    futures::future::try_join_all(installs).await.map(drop)
}

async fn install_crd(kube: &Kube, name: &Name, crd: &CustomResourceDefinition) -> anyhow::Result<()> {
    let crds = ResourceType::of::<CustomResourceDefinition>();
    let mut stored = kube.patch(&crds, name, Patch::Apply(serde_json::to_vec(crd)?)).await?;
    // With several API servers, a new CRD takes five seconds to be established.
    for _ in 0..200 {
        ensure!(!stored.deleting, "it is being deleted");
        if is_established(&stored) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
        stored = kube.get(&crds, name).await?.context("it was deleted")?;
    }
    anyhow::bail!("it is not established; see its conditions")
}

pub(super) fn is_established(crd: &RawObject) -> bool {
    use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinitionStatus;
    #[derive(serde::Deserialize)]
    struct Crd {
        status: CustomResourceDefinitionStatus,
    }
    let conditions = crd.decode().ok().and_then(|crd: Crd| crd.status.conditions).unwrap_or_default();
    conditions.iter().any(|condition| condition.type_ == "Established" && condition.status == "True")
}
