//! Imports Flux: finds what it runs on each cluster, and translates that.

mod installation;
mod kustomization;
mod release;
mod sources;
mod translation;
mod tree;

use anyhow::ensure;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use spokesync_runtime::{KubeArgs, Name, ResourceType, watch::Query};

use self::installation::{Installation, PARTS_OF_FLUX, is_of_flux};
use super::{
    checkout::Checkout,
    origin::{LiveCluster, Origin},
    plan::Plan,
};

pub async fn import(origin: &Origin, args: &KubeArgs, mut plan: Plan) -> anyhow::Result<Plan> {
    let mut installations = Vec::new();
    if let Some(path) = &origin.path {
        let checkout = Checkout::open(path, origin.url.clone()).await?;
        installations = tree::read(&checkout, origin.cluster.as_deref(), &mut plan.findings).await?;
    }
    for cluster in origin.connect(args).await? {
        installations.push(read_live(&cluster).await?);
    }
    let has_any = installations.iter().any(|installation| installation.workloads().next().is_some());
    ensure!(has_any, "{}there is no Kustomization and no HelmRelease", plan.findings);
    for installation in &installations {
        translation::translate(installation, &mut plan);
    }
    Ok(plan)
}

/// Reads Flux's objects, and the ConfigMaps that they take values from. No Secret is read.
async fn read_live(cluster: &LiveCluster) -> anyhow::Result<Installation> {
    let mut installation = Installation::new(&cluster.name);
    for object in cluster.objects(|group, _| is_of_flux(group)).await? {
        installation.add_live(object);
    }
    let controllers = Query { labels: PARTS_OF_FLUX.into(), ..Query::all(ResourceType::of::<Deployment>()) };
    for controller in cluster.list(controllers).await? {
        installation.note_lockdown(&controller);
    }
    for id in installation.named_config_maps() {
        let found =
            cluster.kube.get(&ResourceType::of::<ConfigMap>(), &Name::new(&id.namespace, &id.name)).await?;
        if let Some(found) = found {
            installation.objects.insert(id, found.decode()?);
        }
    }
    Ok(installation)
}
