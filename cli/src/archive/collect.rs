//! Collects a fleet's policies, their objects and its clusters from an API server.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use k8s_openapi::{
    api::core::v1::{Namespace, Secret},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use serde::Deserialize;
use serde_json::{Value, json};
use spokesync_api::{
    Binding, BindingPolicy, CustomTransform, Facade, Package, StatusCollector, WorkloadCluster,
    marks::Marks,
    names::{PROPERTIES_NAMESPACE, annotation, label},
};
use spokesync_hub::Preview;
use spokesync_hub_core::model::managed_clusters;
use spokesync_runtime::{
    Kube, Name, RawObject, ResourceType,
    watch::{Query, list_each},
};

use super::{Item, content};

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

pub async fn read(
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
