//! The core's actions that take time: calls to the API server, and jobs.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use spokesync_api::names::label::STATUS_MARKS;
use spokesync_hub_core::{
    Input,
    effects::BodyRequest,
    job::{Done, Job},
    model::{STACK_BYTES, Step, Write},
};
use spokesync_proto::GroupKind;
use spokesync_runtime::{
    ApiError, Backoff, Kube, Name, Patch, RawObject, ResourceType, View,
    watch::{Pages, Query, WatchEvent, list_all},
};
use tokio::sync::{mpsc, oneshot};

/// Runs a job on a new thread. A job cannot be cancelled, but its own limits make it end.
pub async fn run(job: Job) -> Done {
    let (done, result) = oneshot::channel();
    let thread = std::thread::Builder::new().name("job".into()).stack_size(STACK_BYTES);
    thread.spawn(move || drop(done.send(job.run()))).expect("the system has a thread to spare");
    result.await.expect("a job contains the panics of what it evaluates")
}

/// Carries out the steps of a write, and returns the object's new resourceVersion.
pub async fn write(kube: &Kube, write: Write) -> Result<String, ApiError> {
    let Write { resource, name, uid, mut resource_version, steps } = write;
    for step in steps {
        let result = match step {
            Step::Create(object) => kube.create(&resource, &name.namespace, &object).await,
            Step::Merge(mut patch) => {
                patch["metadata"]["resourceVersion"] = json!(resource_version);
                kube.patch(&resource, &name, Patch::Merge(patch)).await
            }
            Step::Status { status, subresource } => {
                write_status(kube, (&resource, &name, &resource_version), status, subresource).await
            }
            Step::Delete => match kube.delete(&resource, &name, &uid, &resource_version).await {
                Ok(()) => break,
                Err(error) => Err(error),
            },
        };
        // A conflict or a missing object only means that the cache is stale, and that the watch will bring the change.
        let log = |error: &ApiError| {
            if !error.is_conflict() && !error.is_not_found() {
                tracing::warn!(%resource, %name, %error, "cannot write to the hub; retrying");
            }
        };
        resource_version = result.inspect_err(log)?.resource_version;
    }
    Ok(resource_version)
}

/// Replaces an object's status. The API server forbids removing some fields, such as a Job's `startTime`. A status that
/// is being cleared keeps those fields, and any status keeps a StatefulSet's `collisionCount`.
async fn write_status(
    kube: &Kube,
    (resource, name, resource_version): (&ResourceType, &Name, &str),
    mut status: Value,
    subresource: bool,
) -> Result<RawObject, ApiError> {
    let is_clearing = status == json!({});
    loop {
        let patch = Patch::Json(json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": resource_version},
            {"op": "add", "path": "/status", "value": status},
        ]));
        let result = if subresource {
            kube.patch_status(resource, name, patch).await
        } else {
            kube.patch(resource, name, patch).await
        };
        let Err(error) = &result else { return result };
        let missed = (error.fields())
            .filter_map(|field| field.strip_prefix("status.")?.split(['.', '[']).next())
            .find(|field| status.get(field).is_none() && (is_clearing || *field == "collisionCount"));
        let Some(field) = missed else { return result };
        let stored = kube.get(resource, name).await?.and_then(|object| object.decode::<Value>().ok());
        // Each retry adds one more stored field, so the loop ends.
        match stored.as_ref().and_then(|object| object["status"].get(field)) {
            Some(value) => status[field] = value.clone(),
            None => return result,
        }
    }
}

/// Reads the requested objects for the core, and retries until that succeeds. Meanwhile the kind's watch is reported as
/// failed, so that whatever reads the kind shows the error.
pub async fn read_bodies(kube: &Kube, request: BodyRequest, inputs: &mpsc::Sender<Input>) {
    let tell = async |event| drop(inputs.send(Input::of_watch(request.cache.clone(), event)).await);
    let mut backoff = Backoff::jittered(Duration::from_millis(250), Duration::from_secs(10));
    let mut failed = false;
    while let Err(error) = try_reading(kube, &request, inputs).await {
        // A resource that is gone has nothing to fetch, and its watch will say so.
        if error.is_not_found() {
            return;
        }
        failed = true;
        tell(WatchEvent::Failed(error)).await;
        tokio::time::sleep(backoff.next_delay()).await;
    }
    if failed {
        tell(WatchEvent::Resumed).await;
    }
}

async fn try_reading(
    kube: &Kube,
    request: &BodyRequest,
    inputs: &mpsc::Sender<Input>,
) -> Result<(), ApiError> {
    let offer = async |object| drop(inputs.send(Input::Body(request.cache.clone(), object)).await);
    if !request.by_list {
        let get = |name: Name| async move { kube.get(&request.resource, &name).await };
        let mut objects = stream::iter(request.names.clone()).map(get).buffer_unordered(8);
        while let Some(found) = objects.try_next().await? {
            if let Some(object) = found {
                offer(object).await;
            }
        }
        return Ok(());
    }
    let query = Query::all(request.resource.clone());
    let mut pages = Pages::new(kube, &query);
    while let Some(page) = pages.next().await? {
        for object in page.objects {
            if request.names.contains(&object.name) {
                offer(object).await;
            }
        }
    }
    Ok(())
}

/// Finds the kinds in which some object has a label of returned status. Such status is left over if the request for it
/// ended while no hub was running.
pub async fn find_marks(kube: &Kube, resources: Vec<ResourceType>, inputs: &mpsc::Sender<Input>) {
    for resource in resources {
        for mark in STATUS_MARKS {
            let query = Query { labels: mark.into(), view: View::Metadata, ..Query::all(resource.clone()) };
            match list_all(kube, &query).await {
                Ok(marked) if marked.is_empty() => continue,
                Ok(_) => drop(
                    inputs.send(Input::MarksFound(GroupKind::new(&resource.group, &resource.kind))).await,
                ),
                // The hub needs no rights on a kind that no policy names.
                Err(error) => tracing::debug!(%resource, %error, "cannot look for returned status"),
            }
            break;
        }
    }
}
