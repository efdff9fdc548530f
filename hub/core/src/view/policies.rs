//! The queries about policies and Bindings, and about how they treat one object.

use serde::Serialize;
use spokesync_api::{Modulation, names::ClusterName};
use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{RawObject, ResourceType};

use super::View;
use crate::{
    model::{BindingName, ControlKind, OwnerId},
    policies::resolve::{Candidate, Entry, opts_in},
};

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
    /// How the owner treats the object, or `None` if it does not select the object.
    pub treatment: Option<Modulation>,
    /// The clusters that the owner selects, out of the clusters that were asked about.
    pub clusters: Vec<ClusterName>,
    /// Why the owner does not select the cluster, if a single cluster was asked about.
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

impl<'a> View<'a> {
    /// The kind of the object that users edit for this Binding: its BindingPolicy, or the Binding itself.
    pub fn owner_kind(self, name: &str) -> &'static str {
        if self.policies.records(name).policy.is_some() { "BindingPolicy" } else { "Binding" }
    }

    /// Each object that some Binding selects.
    pub fn selection(self) -> impl Iterator<Item = (&'a ResourceType, &'a ObjectKey)> {
        self.policies.resolver().catalog().kinds.values().flat_map(|kind| {
            let selected = kind.objects.iter().filter(|(_, entry)| !entry.selected_by.is_empty());
            selected.map(|(key, _)| (&kind.served.resource, key))
        })
    }

    /// Each object that one Binding selects.
    pub fn selected_by(
        self,
        name: &str,
    ) -> impl Iterator<Item = (&'a ResourceType, &'a ObjectKey)> + use<'a> {
        let resolver = self.policies.resolver();
        let keys = resolver.workload(name).into_iter().flat_map(|workload| workload.objects.keys());
        keys.filter_map(|key| Some((&resolver.catalog().kinds.get(&key.kind)?.served.resource, key)))
    }

    /// Returns the errors that make `selection` incomplete, and the remarks on gaps that might make it incomplete.
    pub fn selection_gaps(self) -> (Vec<String>, Vec<String>) {
        let resolver = self.policies.resolver();
        let gaps = self.policies.names().filter_map(|name| Some(resolver.gaps(resolver.workload(name)?)));
        let (errors, remarks): (Vec<_>, Vec<_>) = gaps.map(|gaps| (gaps.errors, gaps.remarks)).unzip();
        (errors.concat(), remarks.concat())
    }

    /// The errors of a Binding. A resource that it names and the hub does not have counts as an error here, as the name
    /// is most likely mistyped.
    pub(super) fn binding_errors(self, name: &BindingName) -> Vec<String> {
        let resolver = self.policies.resolver();
        let mut errors = self.policies.errors(name, self.upstream.fleet.placements);
        errors.extend(
            resolver.workload(name).into_iter().flat_map(|workload| resolver.unknown_resources(workload)),
        );
        errors
    }

    /// See `Policies::content_digest`.
    pub fn content_digest(self, name: &str) -> Option<String> {
        self.policies.content_digest(&name.into(), self.upstream.fleet.placements)
    }

    pub(super) fn policy_miss(self, name: &BindingName, cluster: &ClusterName) -> Option<String> {
        let Some(workload) = self.policies.resolver().workload(name) else {
            return Some("it is invalid".into());
        };
        if self.placement(&OwnerId::Binding(name.clone())).selected.contains(cluster) {
            return None;
        }
        Some(match self.clusters().get(cluster).filter(|cluster| !cluster.description.is_hub) {
            Some(cluster) => workload.rule.explain_cluster(cluster.labels()),
            None => "it is the hub's own cluster, which is never a destination".into(),
        })
    }

    /// Whether the CustomTransform or the StatusCollector of this name bears on the Binding.
    pub(super) fn binding_uses(self, binding: &str, kind: ControlKind, name: &str) -> bool {
        match kind {
            ControlKind::Transforms => self.selected_by(binding).any(|(resource, _)| {
                self.policies
                    .transforms()
                    .of_resource(&resource.group, &resource.plural)
                    .any(|(transform, _)| transform == name)
            }),
            ControlKind::Collectors => {
                let workload = self.policies.resolver().workload(binding);
                let treatments = workload.into_iter().flat_map(|workload| workload.objects.values());
                treatments
                    .flat_map(|treatment| &treatment.status_collectors)
                    .any(|collector| collector == name)
            }
            _ => false,
        }
    }

    /// Explains how every Binding treats one object, on all clusters or on the cluster named by `only`.
    pub fn explain(
        self,
        resource: &ResourceType,
        object: &RawObject,
        only: Option<&ClusterName>,
    ) -> Explanation {
        let resolver = self.policies.resolver();
        let key = key_of(resource, object);
        if let never_delivered @ Some(_) = resolver.exclusion(&key.kind, object) {
            return Explanation { never_delivered, ..Explanation::default() };
        }
        let candidate = Candidate {
            resource,
            key: &key,
            labels: &Entry::new(object).labels,
            namespace_labels: resolver.catalog().namespace_labels(&key.namespace),
            is_a_tenants: resolver.is_guarded(&key.namespace),
        };
        let transforms = self.policies.transforms().of_resource(&resource.group, &resource.plural);
        let owners = self.policies.names().filter_map(|name| self.explain_owner(name, &candidate, only));
        Explanation {
            never_delivered: None,
            owners: owners.collect(),
            transforms: transforms
                .map(|(name, spec)| Transform { name: name.into(), remove: spec.remove.clone() })
                .collect(),
            expands_templates: object.decode().is_ok_and(|object| opts_in(&object)),
        }
    }

    fn explain_owner(
        self,
        name: &BindingName,
        candidate: &Candidate<'_>,
        only: Option<&ClusterName>,
    ) -> Option<Owner> {
        let rule = &self.policies.resolver().workload(name)?.rule;
        let owner = OwnerId::Binding(name.clone());
        let clusters = self.destinations(&owner).filter(|cluster| only.is_none_or(|only| only == *cluster));
        Some(Owner {
            kind: self.owner_kind(name),
            name: name.to_string(),
            errors: self.policies.errors(name, self.upstream.fleet.placements),
            frozen: self.policies.unit(name)?.on_hold,
            clauses: rule
                .explain(candidate)
                .into_iter()
                .map(|(field, miss)| Clause { field, miss })
                .collect(),
            treatment: rule.selects(candidate),
            clusters: clusters.cloned().collect(),
            cluster_miss: only.and_then(|cluster| self.policy_miss(name, cluster)),
        })
    }
}
