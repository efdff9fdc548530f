//! Reads objects once, for the hub or for a diagnosis.

use k8s_openapi::api::{core::v1::Pod, storage::v1::StorageClass};
use serde_json::Value;
use spokesync_proto::{
    MAX_READING_BYTES,
    wire::{ObjectQuery, reading},
};
use spokesync_runtime::{
    ApiError, Kube, Name, RawObject, ResourceType, View,
    watch::{Pages, Query},
};

use crate::object::{Clue, Finding};

/// How many pages are read for one clue. Together they hold about a hundred pods.
const PAGES_OF_A_CLUE: usize = 3;

/// Reads the objects that a clue leads to, and returns the first finding. A read that fails gives no finding.
pub async fn follow_clue(kube: &Kube, namespace: &str, clue: &Clue) -> Option<Finding> {
    let query = match clue {
        Clue::Pods { selector, .. } => Query {
            namespace: namespace.into(),
            labels: selector.clone(),
            fields: "status.phase!=Succeeded,status.phase!=Failed".into(),
            ..Query::all(ResourceType::of::<Pod>())
        },
        Clue::StorageClass(name) => Query::one(ResourceType::of::<StorageClass>(), &Name::global(name)),
    };
    let mut pages = Pages::new(kube, &query);
    for _ in 0..PAGES_OF_A_CLUE {
        let objects = pages.next().await.ok()??.objects;
        if let Some(finding) = objects.iter().find_map(|object| clue.read(&object.decode().ok()?)) {
            return Some(finding);
        }
    }
    None
}

pub async fn read(kube: &Kube, query: ObjectQuery) -> reading::Result {
    match objects(kube, query).await {
        Ok(json) => reading::Result::Objects(json.into()),
        Err(error) if error.is_not_found() => reading::Result::Objects("[]".into()),
        Err(error) if error.code() == Some(403) => reading::Result::Forbidden(error.to_string()),
        Err(error) => reading::Result::Failure(error.to_string()),
    }
}

async fn objects(kube: &Kube, query: ObjectQuery) -> Result<String, ApiError> {
    let ObjectQuery { api, namespace, name, label_selector, metadata_only } = query;
    let api = api.unwrap_or_default();
    let resource = ResourceType::new(&api.group, &api.version, &api.kind, &api.resource);
    let mut items = Vec::new();
    let mut bytes = 0;
    let mut add = |object: &RawObject| {
        let json = trimmed(object, &resource)?.to_string();
        bytes += json.len() + 1;
        if bytes > MAX_READING_BYTES {
            return Err(ApiError::refused(413, format!("it is larger than {} MiB", MAX_READING_BYTES >> 20)));
        }
        items.push(json);
        Ok(())
    };
    if name.is_empty() {
        let view = if metadata_only { View::Metadata } else { View::Full };
        let query = Query { namespace, labels: label_selector, view, ..Query::all(resource.clone()) };
        let mut pages = Pages::new(kube, &query);
        while let Some(page) = pages.next().await? {
            page.objects.iter().try_for_each(&mut add)?;
        }
    } else if let Some(object) = kube.get(&resource, &Name::new(&namespace, &name)).await? {
        add(&object)?;
    }
    Ok(format!("[{}]", items.join(",")))
}

/// The object with its `apiVersion` and `kind`, and without its `managedFields`.
pub fn trimmed(object: &RawObject, resource: &ResourceType) -> Result<Value, ApiError> {
    let mut object: serde_json::Map<String, Value> = object.decode().map_err(ApiError::unanswered)?;
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.remove("managedFields");
    }
    // The items in a list of a built-in kind lack `apiVersion` and `kind`.
    object.insert("apiVersion".into(), resource.api_version().into());
    object.insert("kind".into(), resource.kind.clone().into());
    Ok(object.into())
}
