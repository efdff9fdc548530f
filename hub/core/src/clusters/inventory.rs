//! What the hub knows of a cluster besides its WorkloadCluster: an OCM ManagedCluster, and a
//! ConfigMap and a Secret of properties, each of the same name.

use std::{collections::BTreeMap, sync::Arc};

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use spokesync_api::{
    ValuesKind,
    names::{ClusterName, PROPERTIES_NAMESPACE, annotation, label},
};
use spokesync_runtime::{Labels, watch::WatchEvent};

use super::properties::{Properties, PropertySources, Values};
use crate::model::{ChangedNames, ConfigCache, Record, Table};

#[derive(Default)]
pub struct Inventory {
    /// The ManagedClusters, or `None` while the hub's API server has no such kind.
    managed_clusters: Option<Table<IgnoredAny, IgnoredAny>>,
    /// The labels that each cluster's ManagedCluster last had, which it "lends" to the WorkloadCluster. After the
    /// ManagedCluster has gone, they are kept here until the WorkloadCluster has them too.
    lent: BTreeMap<ClusterName, Labels>,
    properties: ConfigCache,
}

/// Splits the labels of a WorkloadCluster into its own and the ones that the hub has copied from a ManagedCluster. A
/// copied label that someone has given another value counts as the cluster's own from then on.
fn own_and_lent<A, B>(record: &Record<A, B>) -> (Labels, Labels) {
    let lent =
        record.annotations.get(annotation::LENT_LABELS).and_then(|json| serde_json::from_str(json).ok());
    let lent: Labels = lent.unwrap_or_default();
    record.labels.clone().into_iter().partition(|(key, value)| lent.get(key) != Some(value))
}

impl Inventory {
    /// Whether the first lists have ended. The lists of properties may have failed, as a hub may lack the right to read
    /// them, and that affects only templates. The list of ManagedClusters must succeed, as their labels decide what is
    /// deleted.
    pub fn is_loaded(&self) -> bool {
        let has_ended = |kind| self.properties.is_listed(kind) || self.properties.list_error(kind).is_some();
        self.managed_clusters.as_ref().is_none_or(Table::is_listed)
            && has_ended(ValuesKind::ConfigMap)
            && has_ended(ValuesKind::Secret)
    }

    /// Starts or stops caching ManagedClusters, and returns whether that changed anything.
    pub fn follow_managed_clusters(&mut self, follows: bool) -> bool {
        let is_a_change = follows != self.managed_clusters.is_some();
        if is_a_change {
            self.managed_clusters = follows.then(Table::default);
        }
        is_a_change
    }

    /// Applies a watch event, and returns the names of the ManagedClusters that changed.
    pub fn observe_managed_clusters(&mut self, event: WatchEvent) -> Vec<Arc<str>> {
        self.managed_clusters.as_mut().map(|table| table.update(event)).unwrap_or_default()
    }

    pub fn observe_properties(&mut self, kind: ValuesKind, event: WatchEvent) -> ChangedNames {
        self.properties.observe(kind, event, |_| true)
    }

    pub fn forget(&mut self, name: &ClusterName) {
        self.lent.remove(name);
    }

    /// The merge patch that copies a ManagedCluster's labels to its WorkloadCluster, or `None` if they are up to date.
    /// With the copies, the cluster keeps its workloads when OCM is uninstalled.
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
    pub fn describe<A, B>(&mut self, name: &ClusterName, record: &Record<A, B>) -> (Labels, Properties) {
        let managed = self.managed_clusters.as_ref().and_then(|table| table.get(name.as_str()));
        let mut annotations = managed.map(|managed| managed.annotations.clone()).unwrap_or_default();
        if let Some(managed) = managed.filter(|managed| !managed.deleting) {
            self.lent.insert(name.clone(), managed.labels.clone());
        } else if self.lent_labels_patch(name, record).is_none() {
            self.lent.remove(name);
        }
        let (own_labels, stored) = own_and_lent(record);
        let mut labels = self.lent.get(name).cloned().unwrap_or(stored);
        labels.extend(own_labels);
        labels.insert(label::CLUSTER_NAME.into(), name.to_string());
        annotations.extend(record.annotations.clone());
        let secret = self.values(ValuesKind::Secret, name);
        let config_map = self.values(ValuesKind::ConfigMap, name);
        let sources = PropertySources {
            secret: secret.as_ref().map(Option::as_ref).map_err(String::clone),
            config_map: config_map.as_ref().map(Option::as_ref).map_err(String::clone),
            annotations: &annotations,
            labels: &labels,
        };
        let properties = Properties::new(name, sources);
        (labels, properties)
    }

    /// The values in a cluster's ConfigMap or Secret of properties. A template's output is text, so a value that is not
    /// UTF-8 is left out rather than garbled.
    fn values(&self, kind: ValuesKind, cluster: &ClusterName) -> Result<Option<Values>, String> {
        if let Some(error) = self.properties.list_error(kind) {
            return Err(format!("the hub cannot list the {kind:?}s in {PROPERTIES_NAMESPACE}: {error}"));
        }
        let text =
            |(key, bytes): (&String, &Vec<u8>)| Some((key.clone(), str::from_utf8(bytes).ok()?.to_owned()));
        Ok(self.properties.get(kind, cluster.as_str()).map(|data| data.iter().filter_map(text).collect()))
    }
}

#[cfg(test)]
mod tests {
    use spokesync_runtime::ApiError;

    use super::*;
    use crate::model::testing::{listing, raw};

    #[test]
    fn properties_that_cannot_be_read_are_not_taken_for_missing_ones() {
        let mut inventory = Inventory::default();
        inventory
            .observe_properties(ValuesKind::Secret, WatchEvent::Failed(ApiError::refused(403, "forbidden")));
        for event in listing(&[]) {
            inventory.observe_properties(ValuesKind::ConfigMap, event);
        }
        assert!(inventory.is_loaded());
        let record = Record::<IgnoredAny, IgnoredAny>::new(raw(json!({"metadata": {"name": "oslo"}})));
        let (_, properties) = inventory.describe(&"oslo".parse().unwrap(), &record);
        assert!(properties.visible_to(false).is_ok());
        assert!(properties.visible_to(true).is_err_and(|error| error.contains("forbidden")));
    }
}
