use std::collections::BTreeMap;

use anyhow::Context;
use spokesync_api::WorkloadCluster;
use spokesync_runtime::{
    Kube, ResourceType,
    watch::{Pages, Query},
};

/// Every WorkloadCluster, by name.
pub async fn list(kube: &Kube) -> anyhow::Result<BTreeMap<String, WorkloadCluster>> {
    let query = Query::all(ResourceType::of::<WorkloadCluster>());
    let (mut pages, mut clusters) = (Pages::new(kube, &query), BTreeMap::new());
    while let Some(page) =
        pages.next().await.context("cannot list the WorkloadClusters; check --kubeconfig")?
    {
        for object in page.objects {
            let cluster =
                object.decode().with_context(|| format!("cannot read WorkloadCluster {}", object.name))?;
            clusters.insert(object.name.name, cluster);
        }
    }
    Ok(clusters)
}
