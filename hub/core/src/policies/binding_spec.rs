//! What a policy selects, as the `spec` of its Binding. Sending objects to clusters never waits for that spec to be
//! stored, nor reads it back.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};
use spokesync_api::{
    Binding, BindingSpec, Destination, NamespacedReference, ObjectReference,
    names::{ClusterName, annotation},
};
use spokesync_proto::Digest;

use super::resolve::{Catalog, Workload};

/// The largest size of a Binding's spec. It is half of what etcd accepts by default, which leaves room for status and
/// metadata.
const MAX_SPEC_BYTES: usize = 768 * 1024;

pub struct WantedSpec {
    pub spec: BindingSpec,
    pub truncated: bool,
    /// The digest of what is delivered, salted so that it gives away nothing of a Secret.
    content: Digest,
}

impl WantedSpec {
    pub fn new(
        workload: &Workload,
        destinations: &BTreeSet<ClusterName>,
        catalog: &Catalog,
        unit: Digest,
        salt: &str,
    ) -> Self {
        let mut budget = Budget { bytes: MAX_SPEC_BYTES, exceeded: false };
        // No character of a cluster's name is escaped in JSON.
        let fits = |name: &&ClusterName| budget.spend(r#"{"clusterId":""},"#.len() + name.as_str().len());
        let destination = |name: &ClusterName| Destination { cluster_id: name.as_str().into() };
        let mut spec = BindingSpec {
            destinations: destinations.iter().take_while(fits).map(destination).collect(),
            ..BindingSpec::default()
        };

        let mut references: Vec<_> = (workload.objects.iter())
            .filter_map(|(key, modulation)| {
                let resource = &catalog.kinds.get(&key.kind)?.served.resource;
                let entry = catalog.entry(key)?;
                let changed_at = entry.body.as_ref().map_or(&entry.resource_version, |body| &body.changed_at);
                let object = ObjectReference {
                    group: resource.group.clone(),
                    version: resource.version.clone(),
                    resource: resource.plural.clone(),
                    name: key.name.to_string(),
                    resource_version: changed_at.clone(),
                    modulation: modulation.clone(),
                };
                Some(NamespacedReference { namespace: key.namespace.to_string(), object })
            })
            .collect();
        references.sort_by_cached_key(|NamespacedReference { namespace, object }| {
            let resource = format!("{}/{}, Resource={}", object.group, object.version, object.resource);
            (resource, format!("{namespace}/{}", object.name))
        });
        for reference in
            references.into_iter().take_while(|reference| budget.spend(to_json(reference).len() + 1))
        {
            match reference.namespace.as_str() {
                "" => spec.workload.cluster_scope.push(reference.object),
                _ => spec.workload.namespace_scope.push(reference),
            }
        }
        Self {
            spec,
            truncated: budget.exceeded,
            content: Digest::of_parts([unit.as_bytes(), salt.as_bytes()]),
        }
    }

    /// The value of the `SPEC_DIGEST` annotation: a digest of this spec together with the content that is delivered.
    pub fn seal(&self) -> String {
        self.seal_of(&self.spec)
    }

    fn seal_of(&self, spec: &BindingSpec) -> String {
        Digest::of_parts([self.content.as_bytes(), &to_json(spec)]).to_string()
    }

    /// Whether the stored Binding already has this spec, apart from resourceVersions. A hub that has just started
    /// cannot tell at which resourceVersion an object's content last changed. So the stored resourceVersions are kept
    /// as long as the seal shows that the content is the same and that nobody has edited the spec.
    pub fn is_stored(&self, stored: &BindingSpec, annotations: &BTreeMap<String, String>) -> bool {
        annotations.get(annotation::SPEC_DIGEST) == Some(&self.seal_of(stored))
            && annotations.contains_key(annotation::TRUNCATED) == self.truncated
            && stored.destinations == self.spec.destinations
            && without_versions(stored).eq(without_versions(&self.spec))
    }
}

pub fn new_binding(name: &str, wanted: Option<&WantedSpec>, owners: Value) -> Value {
    let mut object = json!(Binding::new(name, wanted.map(|wanted| wanted.spec.clone()).unwrap_or_default()));
    object["metadata"]["ownerReferences"] = owners;
    if let Some(wanted) = wanted {
        for (key, value) in annotations(wanted).into_iter().filter(|(_, value)| value.is_some()) {
            object["metadata"]["annotations"][key] = json!(value);
        }
    }
    object
}

fn annotations(wanted: &WantedSpec) -> BTreeMap<&'static str, Option<String>> {
    [
        (annotation::SPEC_DIGEST, Some(wanted.seal())),
        (annotation::TRUNCATED, wanted.truncated.then(|| "true".into())),
    ]
    .into()
}

pub fn owners_patch(owners: Value) -> Value {
    // This also clears `managedFields`, because tracking who owns each reference would double the object's size.
    json!({"metadata": {"ownerReferences": owners, "managedFields": [{}]}})
}

pub fn spec_patch(wanted: &WantedSpec, owners: Value) -> Value {
    let mut patch = owners_patch(owners);
    let BindingSpec { workload, destinations, .. } = &wanted.spec;
    // A merge patch removes a list only by naming it as null.
    patch["spec"] = json!({"workload": null, "destinations": unless_empty(destinations)});
    if !workload.is_empty() {
        patch["spec"]["workload"] = json!({
            "clusterScope": unless_empty(&workload.cluster_scope),
            "namespaceScope": unless_empty(&workload.namespace_scope),
        });
    }
    patch["metadata"]["annotations"] = json!(annotations(wanted));
    patch
}

fn unless_empty<T>(list: &[T]) -> Option<&[T]> {
    (!list.is_empty()).then_some(list)
}

fn without_versions(spec: &BindingSpec) -> impl Iterator<Item = impl PartialEq> {
    spec.workload.references().map(|(namespace, object)| {
        (namespace, &object.group, &object.version, &object.resource, &object.name, &object.modulation)
    })
}

struct Budget {
    bytes: usize,
    exceeded: bool,
}

impl Budget {
    fn spend(&mut self, bytes: usize) -> bool {
        match self.bytes.checked_sub(bytes) {
            Some(left) => self.bytes = left,
            None => self.exceeded = true,
        }
        !self.exceeded
    }
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}
