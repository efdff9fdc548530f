use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionSpec,
};
use spokesync_api::{
    Binding, BindingPolicy, Delivery, Facade, TenantGrant, WorkloadCluster,
    names::{PROPERTIES_NAMESPACE, REPORT_NAMESPACE},
};
use spokesync_proto::Digest;
use spokesync_runtime::{Kube, Name, Patch, RawObject, ResourceType, daemon::insist};

/// Installs or upgrades the CRDs, and waits until they are served. Changes nothing if all is in place.
pub async fn install(kube: &Kube, namespace: &str) -> anyhow::Result<()> {
    for namespace in [namespace, PROPERTIES_NAMESPACE, REPORT_NAMESPACE] {
        kube.ensure_namespace(namespace).await.with_context(|| format!("Namespace {namespace}"))?;
    }
    // The policies come first, so that they are in force by the time that their kinds are served.
    super::vouching::install(kube).await.context("the admission policies")?;
    let installs = spokesync_api::crds().into_iter().map(async |crd| {
        let name = Name::global(crd.metadata.name.as_deref().unwrap_or_default());
        install_crd(kube, &name, &crd).await.with_context(|| format!("CRD {name}"))
    });
    futures::future::try_join_all(installs).await.map(drop)
}

/// Computes the ID of the hub's installation, from the UIDs of the CRDs whose objects say what clusters should have. It
/// fails if one of these CRDs is gone or being deleted, as its objects then are too.
pub async fn installation(kube: &Kube) -> anyhow::Result<String> {
    let crds = ResourceType::of::<CustomResourceDefinition>();
    let mut uids = Vec::new();
    for resource in [
        ResourceType::of::<BindingPolicy>(),
        ResourceType::of::<Binding>(),
        ResourceType::of::<WorkloadCluster>(),
        ResourceType::of::<Delivery>(),
        ResourceType::of::<Facade>(),
        ResourceType::of::<TenantGrant>(),
    ] {
        let name = Name::global(&resource.to_string());
        let crd = insist("read the hub's CRDs", || kube.get(&crds, &name)).await.filter(|crd| !crd.deleting);
        uids.push(crd.with_context(|| uninstalled(&format!("the CRD {name} was deleted")))?.uid);
    }
    Ok(format!("{:.16}", Digest::of(uids.join(" ")).to_string()))
}

pub fn uninstalled(cause: &str) -> String {
    format!(
        "{cause}, so the hub stops and clusters keep what they have; start it again, and restore its objects"
    )
}

fn defines_the_same(stored: &RawObject, wanted: &CustomResourceDefinition) -> bool {
    let Ok(CustomResourceDefinition { spec: stored, .. }) = stored.decode() else { return false };
    // The API server fills in `listKind`, and leaves out lists that are empty.
    let names = |spec: &CustomResourceDefinitionSpec| {
        [&spec.names.short_names, &spec.names.categories].map(|list| list.clone().unwrap_or_default())
    };
    let mut versions = wanted.spec.versions.clone();
    for version in &mut versions {
        version.additional_printer_columns.take_if(|columns| columns.is_empty());
    }
    stored.versions == versions && names(&stored) == names(&wanted.spec)
}

async fn install_crd(kube: &Kube, name: &Name, crd: &CustomResourceDefinition) -> anyhow::Result<()> {
    let crds = ResourceType::of::<CustomResourceDefinition>();
    // An apply that changes nothing still has the API server validate the whole schema, which takes it long.
    let mut stored = match kube.get(&crds, name).await? {
        Some(stored) if defines_the_same(&stored, crd) => stored,
        _ => kube.patch(&crds, name, Patch::Apply(serde_json::to_vec(crd)?)).await?,
    };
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
