//! The hub's control objects, as their watches last showed them.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use spokesync_runtime::{Labels, Name, RawObject, ResourceType, watch::WatchEvent};

use super::{Step, Write};

/// All objects of one kind, by name.
pub struct Table<Spec, Status> {
    records: BTreeMap<Arc<str>, Record<Spec, Status>>,
    listed: bool,
}

pub struct Record<Spec, Status> {
    pub name: Name,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub deleting: bool,
    pub labels: Labels,
    pub annotations: BTreeMap<String, String>,
    pub owners: Vec<OwnerReference>,
    /// An error if it was stored under another schema than ours.
    pub spec: Result<Spec, String>,
    pub status: Option<Status>,
}

impl<Spec, Status> Default for Table<Spec, Status> {
    fn default() -> Self {
        Self { records: BTreeMap::new(), listed: false }
    }
}

impl<Spec: DeserializeOwned + Default, Status: DeserializeOwned> Table<Spec, Status> {
    pub fn get(&self, name: &str) -> Option<&Record<Spec, Status>> {
        self.records.get(name)
    }

    pub fn is_listed(&self) -> bool {
        self.listed
    }

    /// Returns the names that changed.
    pub fn observe(&mut self, event: WatchEvent) -> Vec<Arc<str>> {
        match event {
            WatchEvent::Present(object) => {
                let name: Arc<str> = object.name.name.as_str().into();
                self.records.insert(name.clone(), Record::new(object));
                vec![name]
            }
            WatchEvent::Deleted(object) => self
                .records
                .remove_entry(object.name.name.as_str())
                .map(|(name, _)| name)
                .into_iter()
                .collect(),
            WatchEvent::Listed { names, .. } => {
                self.listed = true;
                self.records
                    .extract_if(.., |_, record| !names.contains(&record.name))
                    .map(|(name, _)| name)
                    .collect()
            }
            WatchEvent::Failed(_) | WatchEvent::Resumed => Vec::new(),
        }
    }
}

impl<Spec: DeserializeOwned + Default, Status: DeserializeOwned> Record<Spec, Status> {
    fn new(object: RawObject) -> Self {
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
            deleting: object.deleting,
            labels: object.labels,
            annotations: metadata.annotations,
            owners: metadata.owner_references,
            spec: spec.map_err(|error| format!("spec cannot be read: {error}")),
            status: status.and_then(|status| serde_json::from_str(status.get()).ok()),
        }
    }

    pub fn write<K: kube::Resource<DynamicType = ()>>(&self, steps: impl IntoIterator<Item = Step>) -> Write {
        Write {
            resource: ResourceType::of::<K>(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            resource_version: self.resource_version.clone(),
            steps: steps.into_iter().collect(),
        }
    }

    /// The step that stores `status`, unless it is stored already.
    pub fn set_status(&self, status: Status) -> Option<Step>
    where
        Status: PartialEq + serde::Serialize,
    {
        (self.status.as_ref() != Some(&status))
            .then(|| Step::Status { status: serde_json::json!(status), subresource: true })
    }
}
