//! What the hub knows of a cluster besides its WorkloadCluster: an OCM ManagedCluster, and a
//! ConfigMap and a Secret of properties, each of the same name.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::ByteString;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value, json};
use spokesync_api::names::{ClusterName, PROPERTIES_NAMESPACE, annotation, label};
use spokesync_runtime::{Labels, RawObject, watch::WatchEvent};

use super::records::{Mirror, Record, Table};
use crate::customize::{Properties, Sources, Values};

#[derive(Default)]
pub struct Inventory {
    /// `None` while the hub has no such kind.
    pub managed_clusters: Option<Table<IgnoredAny, IgnoredAny>>,
    /// The labels that each cluster's ManagedCluster last had, until its WorkloadCluster has them too.
    lent: BTreeMap<ClusterName, Labels>,
    config_maps: PropertySource,
    secrets: PropertySource,
}

#[derive(Default)]
struct PropertySource {
    values: Mirror<Arc<str>, Values>,
    /// Why it has never been listed.
    error: Option<String>,
}

/// The labels of a WorkloadCluster, apart from those that the hub has copied from a ManagedCluster, and those.
/// One that someone has given another value is the cluster's own from then on.
fn own_and_lent<A, B>(record: &Record<A, B>) -> (Labels, Labels) {
    let lent =
        record.annotations.get(annotation::LENT_LABELS).and_then(|json| serde_json::from_str(json).ok());
    let lent: Labels = lent.unwrap_or_default();
    record.labels.clone().into_iter().partition(|(key, value)| lent.get(key) != Some(value))
}

impl Inventory {
    /// A hub may lack the right to read properties, which stops only templates. Labels decide what
    /// is deleted, so there is no going on without them.
    pub fn is_loaded(&self) -> bool {
        self.managed_clusters.as_ref().is_none_or(Table::is_listed)
            && [&self.config_maps, &self.secrets]
                .iter()
                .all(|source| source.values.is_listed() || source.error.is_some())
    }

    /// Returns the names that changed; `None` if any may have.
    pub fn observe_properties(&mut self, secrets: bool, event: WatchEvent) -> Option<Vec<Arc<str>>> {
        let (source, kind) =
            if secrets { (&mut self.secrets, "Secrets") } else { (&mut self.config_maps, "ConfigMaps") };
        let before = (source.values.is_listed(), source.error.clone());
        if let WatchEvent::Failed(error) = &event {
            source.error = Some(format!("the hub cannot list the {kind} in {PROPERTIES_NAMESPACE}: {error}"));
        }
        let changed =
            source.values.observe(event, |name| name.name.as_str().into(), |object| values(&object, secrets));
        source.error.take_if(|_| source.values.is_listed());
        (before == (source.values.is_listed(), source.error.clone())).then_some(changed)
    }

    pub fn forget(&mut self, name: &ClusterName) {
        self.lent.remove(name);
    }

    /// A merge patch for a WorkloadCluster that lacks the labels of its ManagedCluster. With them it keeps its
    /// workloads when OCM is uninstalled.
    pub fn lent_labels_patch<A, B>(&self, name: &ClusterName, record: &Record<A, B>) -> Option<Value> {
        let (own, stored) = own_and_lent(record);
        let mut wanted = self.lent.get(name)?.clone();
        wanted.retain(|key, _| !own.contains_key(key) && key != label::CLUSTER_NAME);
        if wanted == stored {
            return None;
        }
        let mut labels = Map::from_iter(stored.into_keys().map(|key| (key, Value::Null)));
        labels.extend(wanted.clone().into_iter().map(|(key, value)| (key, value.into())));
        let note = (!wanted.is_empty()).then(|| json!(wanted).to_string());
        Some(json!({"metadata": {"labels": labels, "annotations": {annotation::LENT_LABELS: note}}}))
    }

    /// The cluster's labels, and its properties.
    pub fn describe<A, B>(&mut self, name: &ClusterName, own: &Record<A, B>) -> (Labels, Properties) {
        let managed = self.managed_clusters.as_ref().and_then(|table| table.get(name.as_str()));
        let mut annotations = managed.map(|managed| managed.annotations.clone()).unwrap_or_default();
        if let Some(managed) = managed.filter(|managed| !managed.deleting) {
            self.lent.insert(name.clone(), managed.labels.clone());
        } else if self.lent_labels_patch(name, own).is_none() {
            self.lent.remove(name);
        }
        let (own_labels, stored) = own_and_lent(own);
        let mut labels = self.lent.get(name).cloned().unwrap_or(stored);
        labels.extend(own_labels);
        labels.insert(label::CLUSTER_NAME.into(), name.to_string());
        annotations.extend(own.annotations.clone());
        let (secret, config_map) = (self.secrets.get(name), self.config_maps.get(name));
        let properties =
            Properties::new(name, Sources { secret, config_map, annotations: &annotations, labels: &labels });
        (labels, properties)
    }
}

impl PropertySource {
    fn get(&self, cluster: &ClusterName) -> Result<Option<&Values>, String> {
        self.error.clone().map_or_else(|| Ok(self.values.get(cluster.as_str())), Err)
    }
}

/// A template's output is text, so a value that is not UTF-8 is left out rather than garbled.
fn values(object: &RawObject, is_secret: bool) -> Values {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Content<Data: Default> {
        data: Data,
        binary_data: BTreeMap<String, ByteString>,
    }
    let (mut values, binary) = match is_secret {
        true => (Values::new(), object.decode::<Content<_>>().unwrap_or_default().data),
        false => {
            object.decode().map(|content: Content<_>| (content.data, content.binary_data)).unwrap_or_default()
        }
    };
    values
        .extend(binary.into_iter().filter_map(|(key, bytes)| Some((key, String::from_utf8(bytes.0).ok()?))));
    values
}
