//! Resolves the kinds and names that a user types, and suggests a similar name when nothing matches.

use std::{fmt, str::FromStr};

use anyhow::{Context, anyhow};
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{model::metadata_of, view::View};
use spokesync_runtime::{
    Kube, Name, RawObject, ResourceType,
    discovery::{Discovery, Served, discover},
    no_such, suggestion,
    watch::list_all,
};

use crate::output::no_effect;

pub const NO_HUB: &str = "this API server has none of spokesync's kinds, so no hub has run on it; name the hub's with --kubeconfig or --context";

/// The everyday names that the manual uses for these kinds. A kind that really has such a name is tried first. The
/// everyday meaning applies if there is no such kind, or if that kind has no such object.
const EVERYDAY_NAMES: [(&str, &str); 7] = [
    ("cluster", "workloadcluster"),
    ("clusters", "workloadcluster"),
    ("policy", "bindingpolicy"),
    ("policies", "bindingpolicy"),
    ("grant", "tenantgrant"),
    ("transform", "customtransform"),
    ("collector", "statuscollector"),
];

/// The error for a kind or an object that the hub does not have.
#[derive(Debug)]
pub struct Missing {
    pub resource: Option<ResourceType>,
    message: String,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Missing {}

/// The namespaces that a command works in. `object` is the value of `--namespace`, if that was given, and `hub` is the
/// hub's own namespace.
pub struct Namespaces {
    pub object: Option<String>,
    pub hub: String,
}

impl Namespaces {
    /// The namespaces in which the user may have a right to ask something of the hub, the widest first.
    pub fn homes<'a>(&'a self, kube: &'a Kube) -> Vec<&'a str> {
        [Some(&*self.hub), self.object.as_deref(), Some(kube.default_namespace())]
            .into_iter()
            .flatten()
            .collect()
    }
}

/// An object as the user names it: `KIND/NAME`.
#[derive(Clone)]
pub struct Reference {
    pub kind: String,
    pub name: String,
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text
            .split_once('/')
            .filter(|(kind, name)| !kind.is_empty() && !name.is_empty() && !name.contains('/'));
        let (kind, name) =
            parts.ok_or("write it as KIND/NAME, such as deployment/web, with -n for its namespace")?;
        Ok(Self { kind: kind.to_lowercase(), name: name.into() })
    }
}

impl Reference {
    /// Finds the object on the hub. The default namespace is the hub's for spokesync's own kinds, and that of the
    /// kubeconfig's context for other kinds.
    pub async fn find(
        &self,
        kube: &Kube,
        namespaces: &Namespaces,
    ) -> anyhow::Result<(ResourceType, RawObject)> {
        let discovery = discover(kube).await.context("cannot learn which kinds there are")?;
        let found = self.find_as(&self.kind, &discovery, kube, namespaces).await;
        let meant = EVERYDAY_NAMES.iter().find(|(word, _)| *word == self.kind);
        let found = match (found, meant) {
            (Err(error), Some((_, kind))) if error.is::<Missing>() => {
                self.find_as(kind, &discovery, kube, namespaces).await
            }
            (found, _) => found,
        };
        let (resource, object) = found?;
        if namespaces.object.is_some() && object.name.namespace.is_empty() {
            no_effect("-n", &format!("a {} has no namespace", resource.kind));
        }
        Ok((resource, object))
    }

    async fn find_as(
        &self,
        kind: &str,
        discovery: &Discovery,
        kube: &Kube,
        namespaces: &Namespaces,
    ) -> anyhow::Result<(ResourceType, RawObject)> {
        let Served { resource, namespaced, .. } = find_kind(discovery, kind)?;
        let default =
            if resource.group == "spokesync.io" { &namespaces.hub } else { kube.default_namespace() };
        let namespace = if *namespaced { namespaces.object.as_deref().unwrap_or(default) } else { "" };
        let found = kube.get(resource, &Name::new(namespace, &self.name)).await;
        match found.with_context(|| format!("cannot read {} {}", resource.kind, self.name))? {
            Some(object) => Ok((resource.clone(), object)),
            None => Err(missing_object(kube, resource, &Name::new(namespace, &self.name)).await),
        }
    }
}

fn find_kind<'a>(discovery: &'a Discovery, typed: &str) -> anyhow::Result<&'a Served> {
    discovery.find(typed).map_err(|message| {
        if discovery.resources.iter().all(|served| served.resource.group != "spokesync.io") {
            return anyhow!(NO_HUB);
        }
        Missing { resource: None, message }.into()
    })
}

pub async fn missing_object(kube: &Kube, resource: &ResourceType, name: &Name) -> anyhow::Error {
    let objects = list_all(kube, &metadata_of(resource.clone())).await.unwrap_or_default();
    let (beside, elsewhere): (Vec<_>, Vec<_>) =
        objects.into_iter().map(|object| object.name).partition(|other| other.namespace == name.namespace);
    let hint = match elsewhere.iter().find(|other| other.name == name.name) {
        Some(other) => format!("; did you mean -n {}?", other.namespace),
        None => suggestion(&name.name, beside.iter().map(|other| &other.name)),
    };
    let place =
        if name.namespace.is_empty() { String::new() } else { format!(" in namespace {}", name.namespace) };
    let message = format!("there is no {} {}{place}{hint}", resource.kind, name.name);
    Missing { resource: Some(resource.clone()), message }.into()
}

pub fn check_cluster(view: View<'_>, cluster: &ClusterName) -> anyhow::Result<()> {
    if view.cluster_names().any(|known| known == cluster) {
        return Ok(());
    }
    Err(unknown("cluster", cluster.as_str(), view.cluster_names().map(ClusterName::as_str)))
}

pub fn unknown(what: &str, typed: &str, known: impl IntoIterator<Item: AsRef<str>>) -> anyhow::Error {
    anyhow!(no_such(what, typed, known))
}
