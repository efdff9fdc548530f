//! Creates an archive's objects. It overwrites nothing, so it can be run again after a failure.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{anyhow, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};
use spokesync_runtime::{ApiError, Kube, Name, Patch, RawObject, ResourceType, count};
use tokio::time::sleep;

use super::{Item, content};
use crate::output::{plain, some_of};

const CONCURRENCY: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Foundations,
    /// These kinds come before ordinary objects. The API server refuses a Pod whose ServiceAccount, PriorityClass or
    /// RuntimeClass does not exist yet, and a running hub would send an object untransformed if its CustomTransform
    /// came later.
    Prerequisites,
    Ordinary,
    /// These kinds come after ordinary objects, because they would change or refuse objects that were created after
    /// them.
    Admission,
    Steering,
    /// Policies, Bindings and Deliveries come last, so that a running hub never sends only a part of the workload.
    Policies,
}

impl Stage {
    fn of(resource: &ResourceType) -> Self {
        match (resource.group.as_str(), resource.kind.as_str()) {
            ("", "Namespace") | ("apiextensions.k8s.io", _) => Self::Foundations,
            ("", "ServiceAccount") | ("scheduling.k8s.io" | "node.k8s.io", _) => Self::Prerequisites,
            ("admissionregistration.k8s.io", _)
            | ("", "LimitRange" | "ResourceQuota")
            | (_, "StorageClass" | "IngressClass") => Self::Admission,
            ("control.kubestellar.io", "CustomTransform") => Self::Prerequisites,
            ("control.kubestellar.io", "BindingPolicy" | "Binding") | ("spokesync.io", "Delivery") => {
                Self::Policies
            }
            ("control.kubestellar.io" | "spokesync.io", _) => Self::Steering,
            _ => Self::Ordinary,
        }
    }
}

struct Planted {
    name: String,
    is_new: bool,
    is_as_archived: bool,
}

#[derive(PartialEq)]
pub enum OnFailure {
    /// Stop after the stage that has failed. The policies are then not created, as they would make clusters remove the
    /// missing objects.
    Stop,
    GoOn,
}

/// Creates the items stage by stage, and reports the outcome on stderr.
pub async fn plant(kube: &Kube, items: &[Item], on_failure: OnFailure) -> anyhow::Result<()> {
    let mut stages = BTreeMap::<_, Vec<_>>::new();
    let mut planted = Vec::new();
    let mut failures = 0;
    for item in items {
        stages.entry(Stage::of(&item.resource)).or_default().push(item);
    }
    for stage in stages.into_values() {
        let results: Vec<_> =
            stream::iter(stage).map(|item| plant_one(kube, item)).buffered(CONCURRENCY).collect().await;
        for result in results {
            match result {
                Ok(outcome) => planted.push(outcome),
                Err(error) => {
                    failures += 1;
                    eprintln!("{}", plain(&format!("{error:#}")));
                }
            }
        }
        if failures > 0 && on_failure == OnFailure::Stop {
            break;
        }
    }
    let created = planted.iter().filter(|outcome| outcome.is_new).count();
    eprintln!("Created {}; {} existed.", count(created, "object"), planted.len() - created);
    for (is_new, warning) in [
        (false, "These existed with other content, which stays"),
        (true, "This API server has changed these, so clusters will get an update"),
    ] {
        let differing = planted.iter().filter(|outcome| outcome.is_new == is_new && !outcome.is_as_archived);
        let names = Vec::from_iter(differing.map(|outcome| plain(&outcome.name)));
        if !names.is_empty() {
            eprintln!("{warning}: {}.", some_of(&names));
        }
    }
    ensure!(
        failures == 0,
        "{} cannot be created; remove the cause, and run this again",
        count(failures, "object")
    );
    Ok(())
}

async fn plant_one(kube: &Kube, item: &Item) -> anyhow::Result<Planted> {
    let resource = &item.resource;
    let name = item.head()?.name;
    let mut written = write(kube, resource, &name, serde_json::from_str(item.object.get())?).await;
    if let (Some(status), Ok((stored, _))) = (&item.status, &written)
        && stored.decode::<Value>()?.get("status").is_none()
        && let Err(error) = kube.patch_status(resource, &name, Patch::Merge(json!({"status": status}))).await
    {
        written = Err(error);
    }
    let name = format!("{} {name}", resource.kind);
    let (stored, is_new) =
        written.map_err(|error| anyhow!("{name}: {}", error.describe(resource.is_secret())))?;
    Ok(Planted { name, is_new, is_as_archived: content(resource, stored.decode()?)?.1 == item.digest })
}

/// Creates the object unless it exists. Returns the object as it is stored, and whether this call created it.
async fn write(
    kube: &Kube,
    resource: &ResourceType,
    name: &Name,
    mut object: Value,
) -> Result<(RawObject, bool), ApiError> {
    let managers = object["metadata"].as_object_mut().and_then(|metadata| metadata.remove("managedFields"));
    let merge = |metadata| kube.patch(resource, name, Patch::Merge(json!({"metadata": metadata})));
    match kube.get(resource, name).await? {
        // Every API server already has `default` and some other Namespaces. Policies select by a Namespace's labels, so
        // the missing labels and annotations are added.
        Some(existing) if *resource == ResourceType::of::<Namespace>() => {
            let mut metadata = object["metadata"].take();
            let live = existing.decode::<Value>().unwrap_or_default();
            for map in ["labels", "annotations"] {
                if let Some(entries) = metadata.get_mut(map).and_then(Value::as_object_mut) {
                    entries.retain(|key, _| live["metadata"][map].get(key).is_none());
                }
            }
            Ok((merge(metadata).await?, false))
        }
        Some(existing) => Ok((existing, false)),
        None => match (create(kube, resource, name, &object).await?, managers) {
            // Without its `managedFields`, the next `kubectl apply --server-side` would find that another manager owns
            // all the object's fields.
            (_, Some(managers)) => Ok((merge(json!({"managedFields": managers})).await?, true)),
            (created, None) => Ok((created, true)),
        },
    }
}

async fn create(
    kube: &Kube,
    resource: &ResourceType,
    name: &Name,
    object: &Value,
) -> Result<RawObject, ApiError> {
    // It can take up to five seconds until a new CRD is served.
    for _ in 0..50 {
        match kube.create(resource, &name.namespace, object).await {
            Err(error) if error.is_not_found() && !error.is_missing_namespace() => {
                sleep(Duration::from_millis(200)).await
            }
            result => return result,
        }
    }
    Err(ApiError::refused(
        404,
        format!("the API server does not serve {resource} in version {}; install its CRD", resource.version),
    ))
}
