//! A fleet's objects, in a form in which they can be created on another API server.

pub mod bucket;
mod deliveries;
pub mod encryption;
pub mod file;
mod plant;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use k8s_openapi::{
    api::core::v1::{Namespace, Secret, Service},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use spokesync_api::{
    Binding, BindingPolicy, CustomTransform, Delivery, Facade, History, Notifier, Package, RolloutState,
    Source, StatusCollector, WorkloadCluster,
    marks::Marks,
    names::{PROPERTIES_NAMESPACE, annotation, label},
};
use spokesync_hub::Preview;
use spokesync_hub_core::{model::managed_clusters, policies::resolve::manifest};
use spokesync_proto::GroupKind;
use spokesync_runtime::{
    Kube, Name, RawObject, ResourceType,
    watch::{Query, list_each},
};

pub use self::{
    deliveries::deliveries,
    plant::{OnFailure, plant},
};

#[derive(Serialize, Deserialize)]
pub struct Item {
    pub resource: ResourceType,
    /// The digest of the object's content on the API server that it was read from, before CustomTransforms and
    /// templates.
    digest: String,
    object: Box<RawValue>,
    /// The part of the object's status that cannot be worked out again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    status: Option<Value>,
}

/// The status to restore: an owner's history, or what a Notifier has said. It describes no generation, so the hub
/// works out all the rest anew.
fn lasting_status(resource: &ResourceType, status: &Value) -> Option<Value> {
    let is_an_owner =
        *resource == ResourceType::of::<BindingPolicy>() || status["complianceState"].is_string();
    let fields = if *resource == ResourceType::of::<Notifier>() && status["reported"].is_object() {
        &["serial", "outbox", "reported"][..]
    } else if is_an_owner && History::deserialize(status).is_ok_and(|history| history != History::default()) {
        // A Delivery's status must have a summary.
        &[&History::FIELDS[..], &["summary"]].concat()
    } else {
        return None;
    };
    let mut lasting = json!({"observedGeneration": 0});
    for (field, value) in fields.iter().filter_map(|field| Some((field, status.get(field)?))) {
        lasting[field] = value.clone();
    }
    Some(lasting)
}

/// Reduces an object to what its author wrote, as the hub would deliver it. Returns that content and its digest.
fn content(resource: &ResourceType, object: Value) -> anyhow::Result<(Value, String)> {
    let manifest =
        manifest(&GroupKind::new(&resource.group, &resource.kind).object("", ""), resource, object);
    Ok((serde_json::from_slice(manifest.json())?, manifest.digest().to_string()))
}

impl Item {
    fn new(resource: &ResourceType, mut original: Value) -> anyhow::Result<Self> {
        // A rollout's status is not saved, so a hub would retry a revision that has failed. The rollout is paused to prevent that.
        let is_an_owner =
            [ResourceType::of::<BindingPolicy>(), ResourceType::of::<Delivery>()].contains(resource);
        let state = RolloutState::deserialize(&original["status"]["rollout"]["state"]);
        if is_an_owner && state.is_ok_and(RolloutState::has_failed) && original["spec"]["rollout"].is_object()
        {
            original["spec"]["rollout"]["paused"] = true.into();
        }
        if *resource == ResourceType::of::<Package>()
            && let Some(pins) = original["status"].get("stages")
        {
            let [family, version] =
                ["family", "version"].map(|field| original["spec"][field].as_str().unwrap_or_default());
            let pins = json!({format!("{family} {version}"): pins});
            original["metadata"]["annotations"][annotation::PINS] = pins.to_string().into();
        }
        let is_frozen = *resource == ResourceType::of::<Source>() && original["spec"]["suspend"] == true;
        if is_frozen && let Some(artifact) = original["status"].get("artifact") {
            original["metadata"]["annotations"][annotation::PINS] = artifact.to_string().into();
        }
        let (mut object, digest) = content(resource, original.clone())?;
        // `content` drops the following fields because they are not delivered. They matter on the hub, so they are put
        // back.
        if let Some(last) = original["metadata"]["annotations"].get(annotation::LAST_APPLIED) {
            object["metadata"]["annotations"][annotation::LAST_APPLIED] = last.clone();
        }
        if let Some(suspend) = original["spec"].get("suspend") {
            object["spec"]["suspend"] = suspend.clone();
        }
        let managers = original["metadata"]["managedFields"].as_array().into_iter().flatten();
        let managers = Vec::from_iter(managers.filter(|manager| manager.get("subresource").is_none()));
        if managers.iter().any(|manager| manager["operation"] == "Apply") {
            object["metadata"]["managedFields"] = json!(managers);
        }
        Ok(Self {
            resource: resource.clone(),
            digest,
            object: to_raw_value(&object)?,
            status: lasting_status(resource, &original["status"]),
        })
    }

    /// Removes the clusterIP that a Service's author gave it, because each cluster has given its copy a different
    /// address. Returns the Service's name if it had such a clusterIP.
    pub fn drop_cluster_ip(&mut self) -> anyhow::Result<Option<Name>> {
        if self.resource != ResourceType::of::<Service>() {
            return Ok(None);
        }
        let mut service: Value = serde_json::from_str(self.object.get())?;
        if service["spec"]["clusterIP"].as_str().is_none_or(|address| address == "None") {
            return Ok(None);
        }
        let remove = |map: Option<&mut Value>, prefix: &str| {
            if let Some(members) = map.and_then(Value::as_object_mut) {
                members.retain(|name, _| !name.starts_with(prefix));
            }
        };
        remove(service.get_mut("spec"), "clusterIP");
        let managers = service.pointer_mut("/metadata/managedFields").and_then(Value::as_array_mut);
        for entry in managers.into_iter().flatten() {
            remove(entry.pointer_mut("/fieldsV1/f:spec"), "f:clusterIP");
        }
        self.digest = content(&self.resource, service.clone())?.1;
        self.object = to_raw_value(&service)?;
        Ok(Some(self.head()?.name))
    }

    pub fn head(&self) -> anyhow::Result<RawObject> {
        RawObject::parse(self.object.get().to_owned())
            .ok()
            .with_context(|| format!("a {} has malformed metadata", self.resource.kind))
    }
}

async fn for_each(
    kube: &Kube,
    query: &Query,
    mut take: impl FnMut(RawObject) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // A Facade or a Package that is being deleted goes on working for as long as something uses it.
    let lingers = [ResourceType::of::<Facade>(), ResourceType::of::<Package>()].contains(&query.resource);
    let mut taken = Ok(());
    let take = |object: RawObject| {
        if taken.is_ok() && (lingers || !object.deleting) {
            taken = take(object);
        }
    };
    list_each(kube, query, take).await.with_context(|| format!("cannot list {}", query.resource))?;
    taken
}

/// Whether the CRD of this kind exists. Use it only for kinds that a hub need not have. For any other kind, "not found"
/// is an error, not an empty list.
pub async fn is_installed(kube: &Kube, resource: &ResourceType) -> anyhow::Result<bool> {
    let crds = ResourceType::of::<CustomResourceDefinition>();
    let name = Name::global(&resource.to_string());
    Ok(kube.get(&crds, &name).await.with_context(|| format!("cannot read the CRD {name}"))?.is_some())
}

fn decode(resource: &ResourceType, object: &RawObject) -> anyhow::Result<Value> {
    object.decode().ok().with_context(|| format!("{} {} is nested too deeply", resource.kind, object.name))
}

async fn read(
    kube: &Kube,
    query: Query,
    is_wanted: impl Fn(&RawObject) -> bool,
) -> anyhow::Result<Vec<Item>> {
    let resource = &query.resource;
    let mut items = Vec::new();
    for_each(kube, &query, |object| {
        if is_wanted(&object) {
            items.push(Item::new(resource, decode(resource, &object)?)?);
        }
        Ok(())
    })
    .await?;
    Ok(items)
}

/// Reads the policies and hand-made Bindings.
async fn owners(kube: &Kube) -> anyhow::Result<Vec<Item>> {
    let mut items = read(kube, Query::all(ResourceType::of::<BindingPolicy>()), |_| true).await?;
    let policies: BTreeSet<_> =
        items.iter().map(|item| Ok(item.head()?.name)).collect::<anyhow::Result<_>>()?;
    let is_hand_made = |binding: &RawObject| !binding.controlled && !policies.contains(&binding.name);
    items.extend(read(kube, Query::all(ResourceType::of::<Binding>()), is_hand_made).await?);
    Ok(items)
}

/// Reads the policies and all else that steers delivery, the objects that they select, and the Namespaces and CRDs of
/// those objects. `namespace` is the hub's own namespace.
pub async fn workload(kube: &Kube, namespace: &str) -> anyhow::Result<Vec<Item>> {
    let mut items = owners(kube).await?;
    let preview = Preview::load(kube, namespace, None).await?;
    let digests = |items: &[Item]| Vec::from_iter(items.iter().map(|item| item.digest.clone()));
    ensure!(
        digests(&items) == digests(&owners(kube).await?),
        "a policy has changed meanwhile; run this again"
    );
    let (errors, remarks) = preview.view().selection_gaps();
    ensure!(errors.is_empty(), "not all that is selected can be read: {}", errors.join("; "));
    for remark in BTreeSet::from_iter(remarks) {
        eprintln!("This may lack objects: {remark}.");
    }
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    for (resource, key) in preview.view().selection() {
        let mut want = |resource, name| wanted.entry(resource).or_default().insert(name);
        want(resource.clone(), Name::new(&key.namespace, &key.name));
        want(ResourceType::of::<Namespace>(), Name::global(&key.namespace));
        want(ResourceType::of::<CustomResourceDefinition>(), Name::global(&resource.to_string()));
    }
    for (resource, names) in wanted {
        items.extend(read(kube, Query::all(resource), |object| names.contains(&object.name)).await?);
    }
    items.extend(helm_records(kube, &items).await?);
    for resource in [ResourceType::of::<CustomTransform>(), ResourceType::of::<StatusCollector>()] {
        if is_installed(kube, &resource).await? {
            items.extend(read(kube, Query::all(resource), |_| true).await?);
        }
    }
    Ok(items)
}

/// Reads Helm's records of the releases that these objects belong to, with their Namespaces. `helm upgrade` needs the
/// records.
async fn helm_records(kube: &Kube, items: &[Item]) -> anyhow::Result<Vec<Item>> {
    #[derive(Deserialize)]
    struct Head {
        metadata: Marks,
    }
    let mut releases = BTreeMap::<_, BTreeSet<_>>::new();
    let mut known = BTreeSet::new();
    let mut records = Vec::new();
    for item in items {
        let Head { metadata } = serde_json::from_str(item.object.get())?;
        let [namespace, name] = [annotation::HELM_RELEASE_NAMESPACE, annotation::HELM_RELEASE_NAME]
            .map(|key| metadata.annotation(key));
        if let Some((namespace, name)) = namespace.zip(name) {
            releases.entry(namespace.to_owned()).or_default().insert(name.to_owned());
        }
        known.insert((&*item.resource.kind, item.head()?.name));
    }
    for (namespace, names) in releases {
        let is_wanted = |secret: &RawObject| {
            secret.labels.get("name").is_some_and(|name| names.contains(name))
                && !known.contains(&("Secret", secret.name.clone()))
        };
        let home = Name::global(&namespace);
        let secrets = Query::all(ResourceType::of::<Secret>());
        let found =
            read(kube, Query { namespace, labels: "owner=helm".into(), ..secrets }, is_wanted).await?;
        if !found.is_empty() && !known.contains(&("Namespace", home.clone())) {
            records.extend(read(kube, Query::one(ResourceType::of::<Namespace>(), &home), |_| true).await?);
        }
        records.extend(found);
    }
    Ok(records)
}

/// Reads the Secrets that hold the owners' revisions. `namespace` is the hub's own namespace.
pub async fn revisions(kube: &Kube, namespace: &str) -> anyhow::Result<Vec<Item>> {
    let secrets = Query::all(ResourceType::of::<Secret>());
    read(kube, Query { namespace: namespace.into(), labels: label::REVISION_OF.into(), ..secrets }, |_| true)
        .await
}

/// Removes duplicates, which arise because an object can be wanted for several reasons.
pub fn without_repeats(items: Vec<Item>) -> anyhow::Result<Vec<Item>> {
    let mut seen = BTreeSet::new();
    let mut distinct = Vec::new();
    for item in items {
        if seen.insert((item.resource.to_string(), item.head()?.name)) {
            distinct.push(item);
        }
    }
    Ok(distinct)
}

/// Reads the objects that hold the clusters' properties. `resource` is ConfigMaps or Secrets.
pub async fn properties(kube: &Kube, resource: ResourceType) -> anyhow::Result<Vec<Item>> {
    let query = Query { namespace: PROPERTIES_NAMESPACE.into(), ..Query::all(resource) };
    read(kube, query, |object| object.name.name != "kube-root-ca.crt").await
}

/// Reads the objects of a kind that describes clusters, by name. The result is empty if the kind is not installed.
async fn cluster_records(kube: &Kube, resource: ResourceType) -> anyhow::Result<BTreeMap<String, Value>> {
    let mut records = BTreeMap::new();
    if !is_installed(kube, &resource).await? {
        return Ok(records);
    }
    for_each(kube, &Query::all(resource.clone()), |object| {
        records.insert(object.name.name.clone(), content(&resource, decode(&resource, &object)?)?.0);
        Ok(())
    })
    .await?;
    Ok(records)
}

/// Reads the WorkloadClusters. Each gets a copy of the labels and annotations that it inherits from OCM's
/// ManagedCluster of the same name, or policies would stop selecting it.
pub async fn clusters(kube: &Kube) -> anyhow::Result<Vec<Item>> {
    let resource = ResourceType::of::<WorkloadCluster>();
    let managed = cluster_records(kube, managed_clusters()).await?;
    let complete = |(name, mut cluster): (String, Value)| {
        for map in ["labels", "annotations"] {
            let inherited = managed.get(&name).and_then(|lender| lender["metadata"][map].as_object());
            for (key, value) in inherited.into_iter().flatten() {
                if cluster["metadata"][map].get(key).is_none() {
                    cluster["metadata"][map][key] = value.clone();
                }
            }
        }
        Item::new(&resource, cluster)
    };
    cluster_records(kube, resource.clone()).await?.into_iter().map(complete).collect()
}

/// Makes a WorkloadCluster that has yet to join, for each of OCM's ManagedClusters.
pub async fn clusters_of_ocm(kube: &Kube) -> anyhow::Result<Vec<Item>> {
    let records = cluster_records(kube, managed_clusters()).await?.into_iter();
    let convert = |(name, mut record): (String, Value)| {
        record["metadata"]["labels"][spokesync_api::names::label::CLUSTER_NAME] = name.into();
        Item::new(&ResourceType::of::<WorkloadCluster>(), json!({"metadata": record["metadata"], "spec": {}}))
    };
    records.map(convert).collect()
}
