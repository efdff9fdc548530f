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

#[derive(Default)]
pub struct Selected<'a> {
    pub clusters: Vec<ClusterName>,
    pub objects: Vec<(&'a ResourceType, &'a ObjectKey)>,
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

    /// By one Binding.
    pub fn selected_by(&self, name: &str) -> Selected<'_> {
        let (Some(placement), kinds) = (self.resolver.placement(name), &self.resolver.catalog().kinds) else {
            return Selected::default();
        };
        let objects =
            placement.objects.keys().filter_map(|key| Some((&kinds.get(&key.kind)?.served.resource, key)));
        Selected { clusters: placement.destinations.iter().cloned().collect(), objects: objects.collect() }
    }

    /// Why the Binding does not select the cluster, if it does not.
    pub fn policy_miss(&self, name: &str, cluster: &ClusterName) -> Option<String> {
        let Some(placement) = self.resolver.placement(name) else { return Some("it is invalid".into()) };
        (!placement.destinations.contains(cluster)).then(|| match self.resolver.cluster_labels(cluster) {
            Some(labels) => placement.rule.explain_cluster(labels),
            None => "it is the hub's own cluster, which is never a destination".into(),
        })
    }

    /// A line for each resource that a policy names, and that the hub has none of to deliver.
    pub fn unknown_resources(&self, name: &str) -> Vec<String> {
        let catalog = self.resolver.catalog();
        let is_known = |group: Option<&str>, resource: Option<&str>| {
            let fits = |own_group: &str, own: Option<&str>| {
                group.is_none_or(|group| group == own_group)
                    && resource.zip(own).is_none_or(|(one, other)| one == other)
            };
            catalog
                .kinds
                .values()
                .any(|kind| fits(&kind.served.resource.group, Some(&kind.served.resource.plural)))
                || catalog.unknown.iter().any(|pattern| fits(pattern.group(), pattern.resource.as_deref()))
        };
        self.resolver
            .placement(name)
            .map(|placement| placement.rule.unknown_resources(is_known))
            .unwrap_or_default()
    }

    /// The titles of the policies and Bindings that a CustomTransform or a StatusCollector bears on.
    pub fn policies_using(&self, kind: &str, name: &str) -> Vec<String> {
        let transform = self.transforms.get(name).and_then(|own| own.spec.as_ref().ok());
        let uses = |binding: &&str| {
            if kind == "CustomTransform" {
                let is_its = |own: &ResourceType| {
                    transform
                        .is_some_and(|spec| (&spec.api_group, &spec.resource) == (&own.group, &own.plural))
                };
                return self.selected_by(binding).objects.iter().any(|(resource, _)| is_its(resource));
            }
            let mut treatments =
                self.resolver.placement(binding).into_iter().flat_map(|own| own.objects.values());
            treatments.any(|treatment| treatment.status_collectors.iter().any(|own| own == name))
        };
        self.binding_names().filter(uses).map(|own| format!("{} {own}", self.owner_kind(own))).collect()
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
        let cluster_miss = only.and_then(|cluster| self.policy_miss(name, cluster));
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
