//! What the hub knows of workload objects: labels of all in a watched kind, and bodies only of
//! those that are selected.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use spokesync_api::names::label::STATUS_MARKS;
use spokesync_proto::{Digest, GroupKind, Manifest, ObjectKey, wire::ResourcePattern};
use spokesync_runtime::{Labels, RawObject, ResourceType, discovery::Served};
use std::sync::Arc;

use crate::{BindingName, customize, status::status_digest};

/// The kinds that can be selected.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kinds {
    pub served: Vec<Served>,
    /// Resources that are registered but not served at present. They may well have objects.
    pub unknown: Vec<ResourcePattern>,
}

#[derive(Default)]
pub struct Catalog {
    pub kinds: BTreeMap<GroupKind, Kind>,
    pub unknown: Vec<ResourcePattern>,
}

pub struct Kind {
    pub served: Served,
    pub watch: Option<Watch>,
    /// Some object has had status returned to it, which must be cleared even if no rule is left.
    pub has_marks: bool,
    pub objects: BTreeMap<ObjectKey, Entry>,
}

/// Tells the events of a watch from those that an earlier one left in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WatchId(pub u64);

pub struct Watch {
    pub id: WatchId,
    /// A list has been read to its end, so an object that is not here does not exist.
    pub complete: bool,
    pub error: Option<String>,
}

pub struct Entry {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    /// Without `marks`, so that returning status never changes what is selected.
    pub labels: Labels,
    /// The labels that status return has put on it.
    pub marks: Labels,
    pub selected_by: BTreeSet<BindingName>,
    pub body: Option<Body>,
}

pub struct Body {
    /// After the built-in transforms; or why the object cannot be read.
    pub manifest: Result<Arc<Manifest>, String>,
    /// The resourceVersion at which `manifest` last changed.
    pub changed_at: String,
    pub status: Digest,
}

impl Catalog {
    pub fn entry(&self, key: &ObjectKey) -> Option<&Entry> {
        self.kinds.get(&key.kind)?.objects.get(key)
    }

    pub fn entry_mut(&mut self, key: &ObjectKey) -> Option<&mut Entry> {
        self.kinds.get_mut(&key.kind)?.objects.get_mut(key)
    }

    pub fn body(&self, key: &ObjectKey) -> Option<&Body> {
        self.entry(key)?.body.as_ref()
    }
}

impl Kind {
    pub fn new(served: Served) -> Self {
        Self { served, watch: None, has_marks: false, objects: BTreeMap::new() }
    }

    pub fn is_complete(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.complete)
    }

    pub fn error(&self) -> Option<&str> {
        self.watch.as_ref()?.error.as_deref()
    }

    /// Its first list has neither ended nor failed.
    pub fn is_loading(&self) -> bool {
        !self.is_complete() && self.error().is_none()
    }

    pub fn keys_in<'a>(
        &'a self,
        kind: &GroupKind,
        namespace: &'a str,
    ) -> impl Iterator<Item = &'a ObjectKey> + use<'a> {
        let from_start = self.objects.range(kind.object(namespace, "")..).map(|(key, _)| key);
        from_start.take_while(move |key| &*key.namespace == namespace)
    }
}

impl Entry {
    /// Selected by nothing, and without a body.
    pub fn new(object: &RawObject) -> Self {
        let (marks, labels) =
            object.labels.clone().into_iter().partition(|(key, _)| STATUS_MARKS.contains(&&**key));
        Self {
            uid: object.uid.clone(),
            resource_version: object.resource_version.clone(),
            generation: object.generation,
            labels,
            marks,
            selected_by: BTreeSet::new(),
            body: None,
        }
    }

    /// Returns whether what is delivered has changed.
    pub fn load_body(&mut self, key: &ObjectKey, resource: &ResourceType, object: &RawObject) -> bool {
        let parsed = object.decode::<Value>();
        let status = status_digest(parsed.as_ref().ok().and_then(|object| object.get("status")));
        let manifest = parsed
            .map(|object| Arc::new(customize::manifest(key, resource, object)))
            // The JSON has been read once already, so nothing else can be wrong with it.
            .map_err(|_| "it is nested more than 127 levels deep".to_owned());
        match &mut self.body {
            Some(body) if body.manifest == manifest => {
                body.status = status;
                false
            }
            body => {
                *body = Some(Body { manifest, changed_at: object.resource_version.clone(), status });
                true
            }
        }
    }
}
