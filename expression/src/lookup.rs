//! Watches a few fields of one object, for a `get` stage. An agent does so on its cluster, and the hub on its own API
//! server.

use std::{convert::Infallible, time::Duration};

use serde_json::{Map, Value};
use spokesync_proto::{
    MAX_STATUS_BYTES,
    wire::{Lookup, answer::Finding},
};
use spokesync_runtime::{
    ApiError, Backoff, Kube, Name, RawObject, abbreviate,
    discovery::locate,
    identity,
    watch::{Query, WatchEvent, follow, list_all},
};
use tokio::{sync::mpsc, time::sleep};

use crate::{Expression, OBJECT_VARIABLES, Variables};

pub fn compile_field(source: &str) -> Result<Expression, String> {
    Expression::compile(source, &OBJECT_VARIABLES)
}

/// A function that narrows the query for an object to what may be read, or says why the object may not be read.
pub type Confinement = fn(Query) -> Result<Query, String>;

fn subject(lookup: &Lookup) -> String {
    format!("{} {}", lookup.kind, lookup.name)
}

fn missing(lookup: &Lookup) -> Finding {
    Finding::Absent(format!("there is no {}", subject(lookup)))
}

fn refused(lookup: &Lookup, error: &ApiError) -> Finding {
    if error.is_not_found() {
        Finding::Absent(format!("{} is not served in {}", lookup.kind, lookup.api_version))
    } else {
        Finding::Error(abbreviate(&format!("cannot read {}: {error}", subject(lookup)), 600))
    }
}

fn extract(lookup: &Lookup, object: &RawObject) -> Finding {
    let object = object.decode::<Value>().unwrap_or_default();
    let mut fields = Map::new();
    for field in &lookup.fields {
        let value = compile_field(&field.expression).and_then(|expression| {
            Variables::of_object(&object, [&expression].into_iter()).field(&expression)
        });
        match value {
            Ok(Some(value)) => fields.insert(field.name.clone(), value),
            Ok(None) => {
                return Finding::Absent(format!("{} has no {:.200}", subject(lookup), field.expression));
            }
            // The error may quote the Secret, so it is left out.
            Err(_) if lookup.kind == "Secret" => {
                return Finding::Error(format!("field {} cannot be evaluated", field.name));
            }
            Err(error) => return Finding::Error(format!("field {}: {error}", field.name)),
        };
    }
    match Value::from(fields).to_string() {
        json if json.len() > MAX_STATUS_BYTES => {
            Finding::Error(format!("its fields are larger than {} KiB", MAX_STATUS_BYTES >> 10))
        }
        json => Finding::Fields(json),
    }
}

async fn query(kube: &Kube, lookup: &Lookup, confine: Confinement) -> Result<Query, Finding> {
    let served = locate(kube, &lookup.api_version, &lookup.kind).await;
    let served = served.and_then(|served| served.ok_or_else(|| ApiError::refused(404, "")));
    let (resource, is_namespaced) = served.map_err(|error| refused(lookup, &error))?;
    let name = Name::new(if is_namespaced { &lookup.namespace } else { "" }, &lookup.name);
    confine(Query::one(resource, &name)).map_err(Finding::Error)
}

/// Answers a lookup once, without a watch. If `stand_in` returns an object for the query, that object is used in place
/// of the API server's.
pub async fn read_once(
    kube: &Kube,
    lookup: &Lookup,
    confine: Confinement,
    stand_in: impl Fn(&Query) -> Option<RawObject>,
) -> Finding {
    let query = match query(kube, lookup, confine).await {
        Ok(query) => query,
        Err(finding) => return finding,
    };
    let listed = match stand_in(&query) {
        Some(object) => Ok(vec![object]),
        None => list_all(kube, &query).await,
    };
    match listed {
        Ok(objects) => objects.first().map_or_else(|| missing(lookup), |object| extract(lookup, object)),
        Err(error) => refused(lookup, &error),
    }
}

/// Watches a lookup until the future is dropped. Sends each new finding with the resourceVersion of its object, which
/// is empty if there is no object. During an outage of the API server, the last finding still stands.
pub async fn follow_lookup<T>(
    kube: Kube,
    lookup: Lookup,
    confine: Confinement,
    findings: mpsc::Sender<T>,
    wrap: impl Fn(Finding, String) -> T,
) -> Infallible {
    let kube = kube.acting_as(&identity(&lookup.identity));
    let mut last = None;
    let mut news = |found: (Finding, String)| {
        let previous = last.replace(found.clone());
        if previous.as_ref() == Some(&found) {
            return None;
        }
        let (finding, resource_version) = found;
        Some(wrap(finding, resource_version))
    };
    let mut backoff = Backoff::jittered(Duration::from_millis(250), Duration::from_secs(10));
    let query = loop {
        match query(&kube, &lookup, confine).await.map_err(|finding| news((finding, String::new()))) {
            Ok(query) => break query,
            Err(Some(news)) => drop(findings.send(news).await),
            Err(None) => {}
        }
        sleep(backoff.next_delay()).await;
    };
    let (sender, mut events) = mpsc::channel(1);
    let read = async {
        let mut known = None;
        while let Some(event) = events.recv().await {
            let finding = match event {
                WatchEvent::Present(object) => {
                    Some(known.insert((extract(&lookup, &object), object.resource_version)).clone())
                }
                WatchEvent::Deleted(_) => Some(known.insert((missing(&lookup), String::new())).clone()),
                WatchEvent::Listed { names, .. } if names.is_empty() => {
                    Some(known.insert((missing(&lookup), String::new())).clone())
                }
                WatchEvent::Failed(error) if known.is_none() || matches!(error.code(), Some(403 | 404)) => {
                    Some((refused(&lookup, &error), String::new()))
                }
                _ => known.clone(),
            };
            if let Some(news) = finding.and_then(&mut news) {
                drop(findings.send(news).await);
            }
        }
    };
    tokio::join!(follow(kube.clone(), query, sender, |event| event), read).0
}
