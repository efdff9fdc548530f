//! The hub's control objects, as their watches last showed them.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};
use spokesync_api::names::annotation;
use spokesync_runtime::{Labels, Name, RawObject, ResourceType, abbreviate, watch::WatchEvent};

use super::write::{Step, Write};

/// A cache of one kind, which keeps a `V` for each object.
pub struct Store<K, V> {
    /// The values are boxed, as they are large, and a map's nodes are often half empty.
    entries: BTreeMap<K, Box<V>>,
    listed: bool,
}

/// A cache of records, keyed by name, or by `Key` if their kind is namespaced.
pub type Table<Spec, Stored> = Store<Arc<str>, Record<Spec, Stored>>;

pub struct Record<Spec, Stored> {
    pub name: Name,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub created: Option<Time>,
    pub deleting: bool,
    pub labels: Labels,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    pub owners: Vec<OwnerReference>,
    /// The spec, or an error if the object was stored under a schema that this hub cannot read.
    pub spec: Result<Spec, String>,
    pub status: Option<Stored>,
}

impl<K, V> Default for Store<K, V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), listed: false }
    }
}

impl<K: Clone + Ord, V> Store<K, V> {
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.entries.get(key).map(Box::as_ref)
    }

    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.entries.get_mut(key).map(Box::as_mut)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.entries.keys()
    }

    /// The keys from this one on.
    pub fn keys_from(&self, first: &K) -> impl Iterator<Item = &K> + use<'_, K, V> {
        self.entries.range(first.clone()..).map(|(key, _)| key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter().map(|(key, value)| (key, value.as_ref()))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.values().map(Box::as_ref)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn is_listed(&self) -> bool {
        self.listed
    }

    /// Applies a watch event to the cache, and returns the keys that changed.
    pub fn observe(
        &mut self,
        event: WatchEvent,
        key: impl Fn(&Name) -> K,
        read: impl FnOnce(RawObject) -> V,
    ) -> Vec<K> {
        self.observe_with_earlier(event, key, |object, _| read(object))
    }

    /// Like `observe`, but `read` is also given what was kept under the object's key.
    pub fn observe_with_earlier(
        &mut self,
        event: WatchEvent,
        key: impl Fn(&Name) -> K,
        read: impl FnOnce(RawObject, Option<&V>) -> V,
    ) -> Vec<K> {
        match event {
            WatchEvent::Present(object) => {
                let key = key(&object.name);
                let entry = read(object, self.get(&key));
                self.entries.insert(key.clone(), entry.into());
                vec![key]
            }
            WatchEvent::Deleted(object) => {
                self.entries.remove_entry(&key(&object.name)).map(|(key, _)| key).into_iter().collect()
            }
            WatchEvent::Listed { names, .. } => {
                self.listed = true;
                let listed: BTreeSet<_> = names.iter().map(key).collect();
                self.entries.extract_if(.., |key, _| !listed.contains(key)).map(|(key, _)| key).collect()
            }
            WatchEvent::Failed(_) | WatchEvent::Resumed => Vec::new(),
        }
    }
}

impl<Spec: DeserializeOwned + Default, Stored: DeserializeOwned> Table<Spec, Stored> {
    pub fn update(&mut self, event: WatchEvent) -> Vec<Arc<str>> {
        self.observe(event, |name| name.to_string().into(), Record::new)
    }
}

impl<Spec: DeserializeOwned + Default, Stored: DeserializeOwned> Record<Spec, Stored> {
    pub fn new(object: RawObject) -> Self {
        #[derive(Deserialize)]
        struct Parts {
            metadata: Metadata,
            spec: Option<Box<RawValue>>,
            status: Option<Box<RawValue>>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Metadata {
            annotations: BTreeMap<String, String>,
            creation_timestamp: Option<Time>,
            finalizers: Vec<String>,
            owner_references: Vec<OwnerReference>,
        }

        let (metadata, spec, status) = match object.decode() {
            Ok(Parts { metadata, spec, status }) => (
                metadata,
                spec.map_or_else(|| Ok(Spec::default()), |spec| serde_json::from_str(spec.get())),
                status,
            ),
            Err(error) => (Metadata::default(), Err(error), None),
        };
        Self {
            name: object.name,
            uid: object.uid,
            resource_version: object.resource_version,
            generation: object.generation,
            created: metadata.creation_timestamp,
            deleting: object.deleting,
            labels: object.labels,
            annotations: metadata.annotations,
            finalizers: metadata.finalizers,
            owners: metadata.owner_references,
            spec: spec.map_err(|error| format!("spec cannot be read: {error}")),
            status: status.and_then(|status| serde_json::from_str(status.get()).ok()),
        }
    }

    pub fn write<K: kube::Resource<DynamicType = ()>>(&self, steps: impl IntoIterator<Item = Step>) -> Write {
        self.write_as(ResourceType::of::<K>(), steps)
    }

    pub fn write_as(&self, resource: ResourceType, steps: impl IntoIterator<Item = Step>) -> Write {
        Write {
            resource,
            name: self.name.clone(),
            uid: self.uid.clone(),
            resource_version: self.resource_version.clone(),
            steps: steps.into_iter().collect(),
        }
    }

    /// The value for `status.lastHandledReconcileAt`.
    pub fn reconcile_at(&self) -> String {
        self.annotations.get(annotation::RECONCILE_AT).map(|at| abbreviate(at, 256)).unwrap_or_default()
    }

    pub fn undo_request(&self) -> Option<&str> {
        self.annotations.get(annotation::UNDO).map(String::as_str).filter(|request| request.len() <= 256)
    }

    /// The object as templates see it, in their `owner` variable.
    pub fn as_owner(&self, resource: &ResourceType, spec: Value) -> Value {
        let mut annotations = self.annotations.clone();
        annotations.remove(annotation::LAST_APPLIED);
        annotations.remove(annotation::UNDO);
        let Name { namespace, name } = &self.name;
        let metadata =
            json!({"namespace": namespace, "name": name, "labels": self.labels, "annotations": annotations});
        json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": metadata, "spec": spec})
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|present| present == finalizer)
    }

    pub fn add_finalizer(&self, finalizer: &str) -> Option<Step> {
        if self.deleting || self.has_finalizer(finalizer) {
            return None;
        }
        let finalizers = [self.finalizers.clone(), vec![finalizer.into()]].concat();
        Some(Step::Merge(json!({"metadata": {"finalizers": finalizers}})))
    }

    /// The step that removes this finalizer from an object that is being deleted. Returns `None` if the object is not
    /// being deleted, or does not have the finalizer.
    pub fn drop_finalizer(&self, finalizer: &str) -> Option<Step> {
        let rest: Vec<_> = self.finalizers.iter().filter(|other| *other != finalizer).collect();
        (self.deleting && rest.len() < self.finalizers.len())
            .then(|| Step::Merge(json!({"metadata": {"finalizers": rest}})))
    }

    /// The step that stores `status`, unless it is stored already.
    pub fn set_status(&self, status: Stored) -> Option<Step>
    where
        Stored: PartialEq + serde::Serialize,
    {
        (self.status.as_ref() != Some(&status))
            .then(|| Step::Status { status: json!(status), subresource: true })
    }
}
