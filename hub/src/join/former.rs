//! Stores the labels of the most recently deleted WorkloadClusters. A cluster that joins again gets its labels back, as
//! it would otherwise lose every workload that selected it by those labels.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use spokesync_api::names::ClusterName;
use spokesync_hub_core::effects::FormerCluster;
use spokesync_runtime::{
    Kube,
    stored::{Record, Store, StoreError},
};
use tokio::sync::mpsc;

const SECRET: &str = "spokesync-former-clusters";
pub const MAX_CLUSTERS: usize = 1000;
const MAX_BYTES: usize = 512 * 1024;

#[derive(Default, Serialize, Deserialize)]
struct FormerClusters {
    /// The deleted clusters, the newest first.
    clusters: VecDeque<FormerCluster>,
}

impl Record for FormerClusters {
    const TYPE: &'static str = "spokesync.io/former-clusters";
    const VERSION: u32 = 1;
}

pub async fn find(
    kube: &Kube,
    namespace: &str,
    name: &ClusterName,
    cluster_uid: &str,
) -> Result<Option<FormerCluster>, StoreError> {
    let (_, record) = Store::open::<FormerClusters>(kube, namespace, SECRET).await?;
    let mut clusters = record.unwrap_or_default().clusters.into_iter();
    Ok(clusters.find(|cluster| cluster.name == *name).filter(|cluster| cluster.cluster_uid == cluster_uid))
}

/// Stores each deleted cluster that arrives on the channel. A failure loses only labels, and no workloads, as the
/// deletion brake holds the removals of a cluster that joins again.
pub async fn keep(kube: Kube, namespace: String, mut deleted: mpsc::Receiver<FormerCluster>) {
    let mut batch = Vec::new();
    while deleted.recv_many(&mut batch, MAX_CLUSTERS).await > 0 {
        if let Err(error) = add(&kube, &namespace, std::mem::take(&mut batch)).await {
            tracing::warn!(%error, "cannot store the labels of deleted clusters");
        }
    }
}

async fn add(kube: &Kube, namespace: &str, batch: Vec<FormerCluster>) -> Result<(), StoreError> {
    let (mut store, record) = Store::open::<FormerClusters>(kube, namespace, SECRET).await?;
    let mut record = record.unwrap_or_default();
    for cluster in batch {
        record.clusters.retain(|other| other.name != cluster.name);
        record.clusters.push_front(cluster);
    }
    record.clusters.truncate(MAX_CLUSTERS);
    let mut bytes = 0;
    record.clusters.retain(|cluster| {
        bytes += serde_json::json!(cluster).to_string().len();
        bytes <= MAX_BYTES
    });
    store.save(&record).await
}
