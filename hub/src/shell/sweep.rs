//! Deletes what an enrolled cluster holds at its cloud, before the cluster itself is deleted.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota, Service};
use serde_json::{Value, json};
use spokesync_hub_core::effects::{SweepJob, SweepResult};
use spokesync_runtime::{
    Kube, Name, Patch, ResourceType, to_yaml,
    watch::{Query, list_each},
};

use super::enrol::{Connection, connect};

const DEADLINE: Duration = Duration::from_secs(300);
/// The most objects of one kind that a sweep takes on. The next sweep finds the rest.
const MAX_OBJECTS: usize = 2000;
const QUOTA_NAME: &str = "spokesync-cleanup";

/// An object that has to go.
struct Found {
    resource: ResourceType,
    name: Name,
    uid: String,
    resource_version: String,
    is_deleting: bool,
}

/// Goes over the cluster once. It is clean only when a sweep finds nothing.
pub async fn sweep(hub: &Kube, job: &SweepJob) -> SweepResult {
    match tokio::time::timeout(DEADLINE, try_sweep(hub, job)).await {
        Ok(Ok(result)) => result,
        Ok(Err(error)) => SweepResult::Failed(format!("{error:#}")),
        Err(_) => SweepResult::Failed("its API server is too slow".into()),
    }
}

async fn try_sweep(hub: &Kube, job: &SweepJob) -> anyhow::Result<SweepResult> {
    let Some(Connection { kube: cluster, .. }) = connect(hub, &job.origin, &job.reach).await? else {
        return Ok(SweepResult::Impossible(format!("the Secret {}-kubeconfig is gone", job.origin.name)));
    };
    let uid = cluster.cluster_uid().await.context("cannot reach its API server")?;
    ensure!(
        uid.as_ref() == Some(&job.cluster_uid),
        "its kubeconfig leads to another cluster than the one that joined"
    );

    let is_a_load_balancer = |service: &Value| service["spec"]["type"] == "LoadBalancer";
    let mut doomed = find(&cluster, ResourceType::of::<Service>(), is_a_load_balancer).await?;
    let mut volumes = Vec::new();
    let mut limits = json!({"services.loadbalancers": "0"});
    if job.removes_volumes {
        limits["persistentvolumeclaims"] = "0".into();
        doomed.extend(find(&cluster, ResourceType::of::<PersistentVolumeClaim>(), |_| true).await?);
        doomed.extend(find(&cluster, ResourceType::of::<Pod>(), holds_a_claim).await?);
        volumes = find(&cluster, ResourceType::of::<PersistentVolume>(), goes_with_its_claim).await?;
    }

    for namespace in BTreeSet::from_iter(doomed.iter().map(|found| &found.name.namespace)) {
        forbid_more(&cluster, namespace, &limits).await?;
    }
    for Found { resource, name, uid, resource_version, .. } in
        doomed.iter().filter(|found| !found.is_deleting)
    {
        match cluster.delete(resource, name, uid, resource_version).await {
            Err(error) if !error.is_not_found() && !error.is_conflict() => {
                return Err(error).with_context(|| format!("cannot delete {} {name}", resource.kind));
            }
            _ => {}
        }
    }
    let Some(first) = doomed.first().or(volumes.first()) else { return Ok(SweepResult::Clean) };
    Ok(SweepResult::Waiting(format!("{} {} has yet to go", first.resource.kind, first.name)))
}

async fn find(
    cluster: &Kube,
    resource: ResourceType,
    is_meant: impl Fn(&Value) -> bool,
) -> anyhow::Result<Vec<Found>> {
    let mut found = Vec::new();
    let query = Query::all(resource.clone());
    let listed = list_each(cluster, &query, |object| {
        if found.len() < MAX_OBJECTS && object.decode().is_ok_and(|json| is_meant(&json)) {
            found.push(Found {
                resource: resource.clone(),
                name: object.name,
                uid: object.uid,
                resource_version: object.resource_version,
                is_deleting: object.deleting,
            });
        }
    });
    listed.await.with_context(|| format!("cannot list {resource}"))?;
    Ok(found)
}

/// A claim stays while a pod on a node mounts it. The pod's replacement is never scheduled, as its claim is going.
fn holds_a_claim(pod: &Value) -> bool {
    let is_a_claim =
        |volume: &Value| volume["persistentVolumeClaim"].is_object() || volume["ephemeral"].is_object();
    pod["spec"]["nodeName"].is_string()
        && pod["spec"]["volumes"].as_array().into_iter().flatten().any(is_a_claim)
}

/// A volume with the policy `Retain` is meant to outlast its claim, and stays.
fn goes_with_its_claim(volume: &Value) -> bool {
    volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete" && volume["spec"]["claimRef"].is_object()
}

/// The agent, an operator or a StatefulSet would create at once what a sweep deletes. A quota stops them all.
async fn forbid_more(cluster: &Kube, namespace: &str, limits: &Value) -> anyhow::Result<()> {
    let quota = json!({
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": QUOTA_NAME, "namespace": namespace},
        "spec": {"hard": limits},
    });
    let name = Name::new(namespace, QUOTA_NAME);
    match cluster
        .patch(&ResourceType::of::<ResourceQuota>(), &name, Patch::Apply(to_yaml(&quota).into()))
        .await
    {
        // A namespace that is being deleted takes no new object, and so needs no quota.
        Err(error) if error.code() != Some(403) && !error.is_not_found() => {
            Err(error).with_context(|| format!("cannot write ResourceQuota {name}"))
        }
        _ => Ok(()),
    }
}
