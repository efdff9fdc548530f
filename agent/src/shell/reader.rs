//! Reads objects for the hub, once.

use serde_json::Value;
use spokesync_proto::{
    MAX_READING_BYTES,
    wire::{ObjectQuery, reading},
};
use spokesync_runtime::{
    ApiError, Kube, Name, RawObject, ResourceType, View,
    watch::{Pages, Query},
};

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
    let (mut items, mut bytes) = (Vec::new(), 0);
    let mut add = |object: &RawObject| {
        let json = trimmed(object, &resource)?;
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
    } else {
        kube.get(&resource, &Name::new(&namespace, &name)).await?.iter().try_for_each(add)?;
    }
    Ok(format!("[{}]", items.join(",")))
}

fn trimmed(object: &RawObject, resource: &ResourceType) -> Result<String, ApiError> {
    let mut object: serde_json::Map<String, Value> = object.decode().map_err(ApiError::unanswered)?;
    object
        .get_mut("metadata")
        .and_then(Value::as_object_mut)
        .map(|metadata| metadata.remove("managedFields"));
    // The items of a list of a built-in kind lack these.
    object.insert("apiVersion".into(), resource.api_version().into());
    object.insert("kind".into(), resource.kind.clone().into());
    Ok(Value::from(object).to_string())
}
