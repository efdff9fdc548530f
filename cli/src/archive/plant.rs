//! Creates an archive's objects. It overwrites nothing, so it can be run again after a failure.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{anyhow, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};
use spokesync_runtime::{ApiError, Kube, Name, Patch, RawObject, ResourceType};
use tokio::time::sleep;

use super::{Item, content};
use crate::output::{count, plain, some_of};

const CONCURRENCY: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Foundations,
    /// The API server refuses a Pod that names one of these before it exists, and a running hub would send an
    /// object without a CustomTransform that came after it.
    Prerequisites,
    Ordinary,
    /// These would change or refuse what came after them.
    Admission,
    Steering,
    /// Last, so that a running hub never sends a part of the whole.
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
    /// Before the policies, which would have clusters remove what is missing.
    Stop,
    GoOn,
}

/// Says on stderr what came of it.
pub async fn plant(kube: &Kube, items: &[Item], on_failure: OnFailure) -> anyhow::Result<()> {
    let mut stages = BTreeMap::<_, Vec<_>>::new();
    let mut planted = Vec::new();
    let mut failures = 0;
    items.iter().for_each(|item| stages.entry(Stage::of(&item.resource)).or_default().push(item));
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
    let written = write(kube, resource, &name, serde_json::from_str(item.object.get())?).await;
    let name = format!("{} {name}", resource.kind);
    let (stored, is_new) =
        written.map_err(|error| anyhow!("{name}: {}", error.describe(resource.is_secret())))?;
    Ok(Planted { name, is_new, is_as_archived: content(resource, stored.decode()?)?.1 == item.digest })
}

/// The object as it is stored, and whether this created it.
async fn write(
    kube: &Kube,
    resource: &ResourceType,
    name: &Name,
    mut object: Value,
) -> Result<(RawObject, bool), ApiError> {
    let managers = object["metadata"].as_object_mut().and_then(|metadata| metadata.remove("managedFields"));
    let merge = |metadata| kube.patch(resource, name, Patch::Merge(json!({"metadata": metadata})));
    match kube.get(resource, name).await? {
        // Each API server has `default` and others, and policies select by their labels.
        Some(existing) if *resource == ResourceType::of::<Namespace>() => {
            let mut metadata = object["metadata"].take();
            let own = existing.decode::<Value>().unwrap_or_default();
            for map in ["labels", "annotations"] {
                metadata
                    .get_mut(map)
                    .and_then(Value::as_object_mut)
                    .into_iter()
                    .for_each(|entries| entries.retain(|key, _| own["metadata"][map].get(key).is_none()));
            }
            Ok((merge(metadata).await?, false))
        }
        Some(existing) => Ok((existing, false)),
        None => match (create(kube, resource, name, &object).await?, managers) {
            // Or the next `kubectl apply --server-side` would find all its fields another's.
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
    // A new CRD is served after up to five seconds.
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
