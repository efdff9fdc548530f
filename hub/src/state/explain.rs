//! What the core makes of one object, and why. The command line asks this of a core of its own.

use serde::Serialize;
use spokesync_api::{Modulation, names::ClusterName};
use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{RawObject, ResourceType};

use super::Hub;
use crate::{customize, resolve::Candidate};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub never_delivered: Option<&'static str>,
    pub owners: Vec<Owner>,
    pub transforms: Vec<Transform>,
    pub expands_templates: bool,
}

/// A policy, or a hand-made Binding.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    pub kind: &'static str,
    pub name: String,
    pub errors: Vec<String>,
    pub frozen: bool,
    pub clauses: Vec<Clause>,
    /// `None` if it does not select the object.
    pub treatment: Option<Modulation>,
    /// Of the clusters that were asked about.
    pub clusters: Vec<ClusterName>,
    /// Why it does not select the one cluster that was asked about.
    pub cluster_miss: Option<String>,
}

#[derive(Serialize)]
pub struct Clause {
    pub field: String,
    /// The first test that the object fails.
    pub miss: Option<String>,
}

#[derive(Serialize)]
pub struct Transform {
    pub name: String,
    pub remove: Vec<String>,
}

pub fn key_of(resource: &ResourceType, object: &RawObject) -> ObjectKey {
    GroupKind::new(&resource.group, &resource.kind).object(&object.name.namespace, &object.name.name)
}

impl Hub {
    pub fn cluster_names(&self) -> impl Iterator<Item = &ClusterName> {
        self.fleet.members.keys()
    }

    pub fn binding_names(&self) -> impl Iterator<Item = &str> {
        self.units.keys().map(|name| &**name)
    }

    /// The kind of object that users write for this Binding.
    pub fn owner_kind(&self, name: &str) -> &'static str {
        if self.policies.get(name).is_some() { "BindingPolicy" } else { "Binding" }
    }

    /// Each object that some Binding selects.
    pub fn selection(&self) -> impl Iterator<Item = (&ResourceType, &ObjectKey)> {
        self.resolver.catalog().kinds.values().flat_map(|kind| {
            let selected = kind.objects.iter().filter(|(_, entry)| !entry.selected_by.is_empty());
            selected.map(|(key, _)| (&kind.served.resource, key))
        })
    }

    /// What keeps `selection` from being whole, and what might.
    pub fn selection_gaps(&self) -> (Vec<String>, Vec<String>) {
        let placements = self.binding_names().filter_map(|name| self.resolver.placement(name));
        let gaps = placements.map(|placement| self.resolver.gaps(placement));
        let (errors, remarks): (Vec<_>, Vec<_>) = gaps.map(|gaps| (gaps.errors, gaps.remarks)).unzip();
        (errors.concat(), remarks.concat())
    }

    pub fn explain(
        &self,
        resource: &ResourceType,
        object: &RawObject,
        only: Option<&ClusterName>,
    ) -> Explanation {
        let key = key_of(resource, object);
        if let never_delivered @ Some(_) = self.resolver.exclusion(&key.kind, object) {
            return Explanation { never_delivered, ..Explanation::default() };
        }
        let labels = crate::resolve::Entry::new(object).labels;
        let namespace_labels = self.resolver.catalog().namespace_labels(&key.namespace);
        let is_a_tenants = self.resolver.is_guarded(&key.namespace);
        let candidate = Candidate { resource, key: &key, labels: &labels, namespace_labels, is_a_tenants };
        let transforms = self.transforms.keys().filter_map(|name| {
            let spec = self.transforms.get(name)?.spec.as_ref().ok()?;
            (spec.api_group == resource.group && spec.resource == resource.plural)
                .then(|| Transform { name: name.to_string(), remove: spec.remove.clone() })
        });
        Explanation {
            never_delivered: None,
            owners: self
                .binding_names()
                .filter_map(|name| self.explain_owner(name, &candidate, only))
                .collect(),
            transforms: transforms.collect(),
            expands_templates: object.decode().is_ok_and(|object| customize::opts_in(&object)),
        }
    }

    fn explain_owner(
        &self,
        name: &str,
        candidate: &Candidate<'_>,
        only: Option<&ClusterName>,
    ) -> Option<Owner> {
        let placement = self.resolver.placement(name)?;
        let missed = only.filter(|cluster| !placement.destinations.contains(*cluster));
        let cluster_miss = missed.map(|cluster| match self.resolver.cluster_labels(cluster) {
            Some(labels) => placement.rule.explain_cluster(labels),
            None => "it is the hub's own cluster, which is never a destination".into(),
        });
        let clusters =
            placement.destinations.iter().filter(|cluster| only.is_none_or(|only| only == *cluster));
        Some(Owner {
            kind: self.owner_kind(name),
            name: name.into(),
            errors: self.errors(name),
            frozen: self.units.get(name)?.on_hold,
            clauses: placement
                .rule
                .explain(candidate)
                .into_iter()
                .map(|(field, miss)| Clause { field, miss })
                .collect(),
            treatment: placement.rule.selects(candidate),
            clusters: clusters.cloned().collect(),
            cluster_miss,
        })
    }
}
