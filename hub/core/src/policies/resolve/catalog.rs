//! What the hub knows of workload objects: labels of all in a watched kind, and bodies only of
//! those that are selected.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use serde_json::Value;
use spokesync_api::names::{annotation::LAST_APPLIED, label::STATUS_MARKS};
use spokesync_proto::{Digest, GroupKind, Manifest, ObjectKey, wire::ResourcePattern};
use spokesync_runtime::{Labels, RawObject, ResourceType, discovery::Served};

use super::manifest::{manifest, opts_in};
use crate::model::{BindingName, WatchId, status_digest};

#[derive(Default)]
pub struct Catalog {
    pub kinds: BTreeMap<GroupKind, Kind>,
    pub unknown: Vec<ResourcePattern>,
}

pub struct Kind {
    pub served: Served,
    pub watch: Option<Watch>,
    /// Some object of this kind has had status returned to it. That status must be cleared even if no rule is left that
    /// reaches the kind.
    pub has_marks: bool,
    pub objects: BTreeMap<ObjectKey, Entry>,
}

pub struct Watch {
    pub id: WatchId,
    /// A list has been read to its end, so an object that is not in the cache does not exist.
    pub complete: bool,
    pub error: Option<String>,
}

pub struct Entry {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    /// When the object was created, in Unix seconds.
    pub created: i64,
    /// The object's labels without `marks`, so that returning status never changes what is selected.
    pub labels: Labels,
    /// The labels that the hub has put on the object when returning status to it.
    pub marks: Labels,
    pub selected_by: BTreeSet<BindingName>,
    pub body: Option<Body>,
}

pub struct Body {
    /// The object after the built-in transforms, or why it cannot be read.
    pub manifest: Result<Arc<Manifest>, String>,
    /// The resourceVersion at which `manifest` last changed.
    pub changed_at: String,
    pub status: Digest,
    /// The object has the annotation that asks for template expansion. A CustomTransform may still remove it.
    pub opts_in: bool,
    /// The untransformed object. It is kept only while a StatusCollector may read it.
    pub original: Option<Original>,
}

/// The hub's object, untransformed, without its status.
pub struct Original {
    pub json: Bytes,
    /// The digest of `json` without `resourceVersion` and `managedFields`, which change with every write.
    pub substance: Digest,
}

impl Original {
    fn new(resource: &ResourceType, mut object: Value) -> Option<Self> {
        let members = object.as_object_mut()?;
        members.remove("status");
        members.extend([
            ("apiVersion".into(), resource.api_version().into()),
            ("kind".into(), resource.kind.as_str().into()),
        ]);
        // A collector must not be a way to copy a Secret into a status.
        if resource.is_secret() {
            members.remove("data");
            if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
                annotations.remove(LAST_APPLIED);
            }
        }
        object.sort_all_objects();
        let json = object.to_string().into();
        object
            .get_mut("metadata")?
            .as_object_mut()?
            .retain(|key, _| key != "resourceVersion" && key != "managedFields");
        Some(Self { json, substance: Digest::of(object.to_string()) })
    }
}

impl Catalog {
    pub fn entry(&self, key: &ObjectKey) -> Option<&Entry> {
        self.kinds.get(&key.kind)?.objects.get(key)
    }

    pub fn entry_mut(&mut self, key: &ObjectKey) -> Option<&mut Entry> {
        self.kinds.get_mut(&key.kind)?.objects.get_mut(key)
    }

    pub fn namespace_labels(&self, namespace: &str) -> Option<&Labels> {
        self.entry(&GroupKind::namespace().object("", namespace)).map(|entry| &entry.labels)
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

    /// Whether the kind's first list has neither ended nor failed.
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
    /// Makes an entry that no Binding selects yet, and that has no body.
    pub fn new(object: &RawObject) -> Self {
        let (marks, labels) =
            object.labels.clone().into_iter().partition(|(key, _)| STATUS_MARKS.contains(&&**key));
        Self {
            uid: object.uid.clone(),
            resource_version: object.resource_version.clone(),
            generation: object.generation,
            created: object.created.as_ref().map_or(0, |time| time.0.as_second()),
            labels,
            marks,
            selected_by: BTreeSet::new(),
            body: None,
        }
    }

    /// Caches the object's body. Returns whether the manifest that is delivered has changed.
    pub fn load_body(
        &mut self,
        key: &ObjectKey,
        resource: &ResourceType,
        object: &RawObject,
        keep_original: bool,
    ) -> bool {
        let parsed = object.decode::<Value>().ok();
        let status = status_digest(parsed.as_ref().and_then(|object| object.get("status")));
        let opts_in = parsed.as_ref().is_some_and(opts_in);
        let original = match &parsed {
            Some(parsed) if keep_original => Original::new(resource, parsed.clone()),
            _ => None,
        };
        let manifest = parsed
            .map(|object| Arc::new(manifest(key, resource, object)))
            // The JSON has been read once already, so nothing else can be wrong with it.
            .ok_or_else(|| "it is nested more than 127 levels deep".to_owned());
        match &mut self.body {
            Some(body) if body.manifest == manifest => {
                body.status = status;
                body.original = original;
                false
            }
            body => {
                *body = Some(Body {
                    manifest,
                    changed_at: object.resource_version.clone(),
                    status,
                    opts_in,
                    original,
                });
                true
            }
        }
    }
}
