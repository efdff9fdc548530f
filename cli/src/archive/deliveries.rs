//! Collects Deliveries and the instances of Facades, with all that they are rendered from.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use serde::de::DeserializeOwned;
use serde_json::json;
use spokesync_api::{
    ComponentSpec, Delivery, Facade, GetFrom, Notifier, Package, Source, TenantGrant, ValuesKind,
    names::{ENROLMENT_VALUES, EXPANDER_PREFIX},
};
use spokesync_hub_core::model::OptionalWatch;
use spokesync_runtime::{Kube, Name, RawObject, ResourceType, watch::Query};

use super::{
    Item,
    collect::{is_installed, read},
};

/// The names of the ConfigMaps and Secrets to save, by namespace and kind. A name may be a template.
type Configs = BTreeMap<(String, ValuesKind), BTreeSet<String>>;

/// Reads the Deliveries and instances, and all that they are rendered from. `system` is the hub's namespace.
pub async fn deliveries(kube: &Kube, system: &str) -> anyhow::Result<Vec<Item>> {
    let mut items = Vec::new();
    let mut configs = Configs::new();
    let mut want = |namespace: &str, kind, name: &str| {
        configs.entry((namespace.into(), kind)).or_default().insert(name.into());
    };
    want(system, ValuesKind::ConfigMap, ENROLMENT_VALUES);
    want(system, ValuesKind::Secret, &format!("{EXPANDER_PREFIX}{{{{ any }}}}"));
    take::<TenantGrant>(kube, ResourceType::of::<TenantGrant>(), &mut items).await?;
    for (name, Source { spec, .. }) in take(kube, ResourceType::of::<Source>(), &mut items).await? {
        let secrets = spec.secrets().map(String::from);
        for secret in secrets.chain([format!("{}-deploy-key", name.name)]) {
            want(&name.namespace, ValuesKind::Secret, &secret);
        }
        if let Some(files) = &spec.config_map {
            want(&name.namespace, ValuesKind::ConfigMap, &files.name);
        }
    }
    if is_installed(kube, &ResourceType::of::<Notifier>()).await? {
        for (name, Notifier { spec, .. }) in take(kube, ResourceType::of::<Notifier>(), &mut items).await? {
            want(&name.namespace, ValuesKind::Secret, &spec.secret_ref.name);
        }
    }
    let packages: BTreeMap<_, Package> = take(kube, ResourceType::of::<Package>(), &mut items).await?;

    let mut components = Vec::new();
    for (name, Delivery { spec, .. }) in take(kube, ResourceType::of::<Delivery>(), &mut items).await? {
        components.extend(spec.components.into_iter().map(|component| (name.namespace.clone(), component)));
    }
    for (name, Facade { mut spec, .. }) in take(kube, ResourceType::of::<Facade>(), &mut items).await? {
        let kind = ResourceType::new(&spec.group, &spec.version, &spec.names.kind, &spec.names.plural);
        let crds =
            read(kube, Query::one(ResourceType::of::<CustomResourceDefinition>(), &name), |_| true).await?;
        let serves_it = |crd: &Item| {
            let crd = crd.head().ok().and_then(|head| head.decode::<CustomResourceDefinition>().ok());
            crd.is_some_and(|crd| {
                crd.spec.versions.iter().any(|version| version.served && version.name == kind.version)
            })
        };
        // A Facade with the wrong name, or whose CRD does not serve its version, is skipped. The hub serves none of its
        // instances either.
        if kind.to_string() != name.name || !crds.iter().any(serves_it) {
            continue;
        }
        items.extend(crds);
        let instances = take::<serde::de::IgnoredAny>(kube, kind, &mut items).await?;
        spec.component.insert("name".into(), "any".into());
        spec.component
            .insert("packageRef".into(), json!({"name": spec.package_ref.name, "namespace": system}));
        let component: ComponentSpec = serde_json::from_value(spec.component.into())?;
        let namespaces = BTreeSet::from_iter(instances.into_keys().map(|instance| instance.namespace));
        components.extend(namespaces.into_iter().map(|namespace| (namespace, component.clone())));
    }
    for (namespace, component) in &components {
        for (kind, name) in configs_of(namespace, component, &packages) {
            want(namespace, kind, name);
        }
    }

    let namespaces: BTreeSet<_> =
        items.iter().map(|item| Ok(item.head()?.name.namespace)).collect::<anyhow::Result<_>>()?;
    let is_in_use =
        |namespace: &RawObject| namespace.name.name != system && namespaces.contains(&namespace.name.name);
    items.extend(read(kube, Query::all(ResourceType::of::<Namespace>()), is_in_use).await?);
    for ((namespace, kind), names) in configs {
        let is_named = |object: &RawObject| names.iter().any(|name| can_name(name, &object.name.name));
        items.extend(read(kube, OptionalWatch::configs(kind, &namespace), is_named).await?);
    }
    Ok(items)
}

/// Adds all objects of a kind to `items`, and also returns them decoded.
async fn take<T: DeserializeOwned>(
    kube: &Kube,
    resource: ResourceType,
    items: &mut Vec<Item>,
) -> anyhow::Result<BTreeMap<Name, T>> {
    let mut objects = BTreeMap::new();
    for item in read(kube, Query::all(resource), |_| true).await? {
        let head = item.head()?;
        // An object that does not decode is still saved as it is. The hub cannot read it either.
        if let Ok(object) = head.decode::<T>() {
            objects.insert(head.name, object);
        }
        items.push(item);
    }
    Ok(objects)
}

/// The ConfigMaps and Secrets that a component reads in its owner's namespace.
fn configs_of<'a>(
    namespace: &str,
    component: &'a ComponentSpec,
    packages: &'a BTreeMap<Name, Package>,
) -> impl Iterator<Item = (ValuesKind, &'a str)> {
    let package = component.package_ref.as_ref().and_then(|package| {
        let package_namespace = if package.namespace.is_empty() { namespace } else { &package.namespace };
        packages.get(&Name::new(package_namespace, &package.name))
    });
    let stages = package.into_iter().flat_map(|package| &package.spec.stages).chain(&component.stages);
    let gets = stages
        .filter_map(|stage| stage.get.as_ref())
        .filter(|get| get.from == GetFrom::Hub && get.api_version == "v1");
    let gets = gets.filter_map(|get| Some((serde_json::from_value(json!(get.kind)).ok()?, &*get.name)));
    gets.chain(component.values_from.iter().map(|from| (from.kind, &*from.name)))
}

/// Whether `template` can expand to `name`. A template can expand to any name that starts with its literal prefix.
fn can_name(template: &str, name: &str) -> bool {
    match template.split_once('{') {
        Some((start, _)) => name.starts_with(start.trim()) && name != "kube-root-ca.crt",
        None => name == template.trim(),
    }
}
