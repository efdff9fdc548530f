//! Discovers which resources an API server has. If one API group is down, the other groups are still discovered.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use kube::core::discovery::v2::{ACCEPT_AGGREGATED_DISCOVERY_V2, APIGroupDiscovery, APIGroupDiscoveryList};
use serde::{Deserialize, Serialize};

use crate::{ApiError, Kube, ResourceType, client::version_path, no_such};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Discovery {
    /// Each resource that can be listed, once, in the most preferred version that has it.
    pub resources: Vec<Served>,
    /// Each resource that can be listed, in every version that has it.
    pub versions: Vec<Served>,
    /// The groups that answered, or for which the API server still lists resources.
    pub groups: BTreeSet<String>,
    /// Groups that are registered, but whose resources cannot be learnt.
    pub silent_groups: BTreeSet<String>,
    /// The versions that are registered but whose resources cannot be learnt, as `group/version`.
    pub silent_versions: BTreeSet<String>,
    /// The short names of each resource, such as `deploy`.
    pub short_names: BTreeMap<ResourceType, Vec<String>>,
    /// The resources of each category, such as `all`.
    pub categories: BTreeMap<String, Vec<Served>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Served {
    pub resource: ResourceType,
    pub namespaced: bool,
    pub watchable: bool,
    pub status_subresource: bool,
}

pub async fn discover(kube: &Kube) -> Result<Discovery, ApiError> {
    #[derive(Deserialize)]
    struct Document {
        kind: String,
        #[serde(flatten)]
        list: APIGroupDiscoveryList,
    }
    let mut discovery = Discovery::default();
    for path in ["/api", "/apis"] {
        let body = kube.read(path, ACCEPT_AGGREGATED_DISCOVERY_V2).await?;
        let document: Document = serde_json::from_slice(&body).map_err(ApiError::unreadable)?;
        // The older format would decode as a server with no resources at all.
        if document.kind != "APIGroupDiscoveryList" {
            return Err(ApiError::refused(
                406,
                "the API server lacks aggregated discovery (Kubernetes 1.29 has it); upgrade it",
            ));
        }
        for group in document.list.items {
            discovery.add(group);
        }
    }
    Ok(discovery)
}

/// Looks up one kind and whether it is namespaced, with one small request instead of a full discovery. Returns `None`
/// if the kind is not served.
pub async fn locate(
    kube: &Kube,
    api_version: &str,
    kind: &str,
) -> Result<Option<(ResourceType, bool)>, ApiError> {
    let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
    let body = match kube.read(&version_path(group, version), "application/json").await {
        Err(error) if error.is_not_found() => return Ok(None),
        result => result?,
    };
    let list: APIResourceList = serde_json::from_slice(&body).map_err(ApiError::unreadable)?;
    let found = list.resources.into_iter().find(|entry| entry.kind == kind && !entry.name.contains('/'));
    Ok(found.map(|entry| (ResourceType::new(group, version, kind, &entry.name), entry.namespaced)))
}

impl Discovery {
    /// Finds a resource by its plural, its kind or a short name, with or without its group, in lower case. As in
    /// kubectl, the first group that matches wins. The error suggests a near name.
    pub fn find(&self, typed: &str) -> Result<&Served, String> {
        let (word, group) = typed.split_once('.').map_or((typed, None), |(word, group)| (word, Some(group)));
        let is_meant = |Served { resource, .. }: &&Served| {
            let in_version =
                |group: &str| group.split_once('.') == Some((&resource.version, &resource.group));
            group.is_none_or(|group| group == resource.group || in_version(group))
                && self.words_for(resource).any(|known| known.eq_ignore_ascii_case(word))
        };
        self.resources.iter().find(is_meant).ok_or_else(|| {
            let spellings = self.resources.iter().flat_map(|Served { resource, .. }| {
                self.words_for(resource).map(|word| match group {
                    Some(_) => format!("{}.{}", word.to_lowercase(), resource.group),
                    None => word.to_lowercase(),
                })
            });
            no_such("kind", typed, spellings)
        })
    }

    fn words_for<'a>(&'a self, resource: &'a ResourceType) -> impl Iterator<Item = &'a String> {
        [&resource.plural, &resource.kind]
            .into_iter()
            .chain(self.short_names.get(resource).into_iter().flatten())
    }

    /// The resource of a kind, in its preferred version.
    pub fn of_kind(&self, group: &str, kind: &str) -> Option<&Served> {
        self.resources.iter().find(|served| served.resource.group == group && served.resource.kind == kind)
    }

    fn add(&mut self, group: APIGroupDiscovery) {
        let name = group.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
        let mut seen = BTreeSet::new();
        // Versions come in order of preference.
        for version in group.versions {
            if version.freshness.as_deref() == Some("Stale") && version.resources.is_empty() {
                self.silent_groups.insert(name.clone());
                if let Some(version) = &version.version {
                    self.silent_versions.insert(format!("{name}/{version}"));
                }
                continue;
            }
            self.groups.insert(name.clone());
            for entry in &version.resources {
                let kind = entry.response_kind.as_ref().and_then(|kind| kind.kind.as_ref());
                let (Some(version), Some(kind), Some(plural)) = (&version.version, kind, &entry.resource)
                else {
                    continue;
                };
                let allows = |verb: &str| entry.verbs.iter().any(|allowed| allowed == verb);
                if !allows("list") {
                    continue;
                }
                let mut subresources = entry.subresources.iter().map(|sub| sub.subresource.as_deref());
                let served = Served {
                    resource: ResourceType::new(&name, version, kind, plural),
                    namespaced: entry.scope.as_deref() == Some("Namespaced"),
                    watchable: allows("watch"),
                    status_subresource: subresources.any(|name| name == Some("status")),
                };
                if seen.insert(plural.clone()) {
                    self.short_names.insert(served.resource.clone(), entry.short_names.clone());
                    for category in &entry.categories {
                        self.categories.entry(category.clone()).or_default().push(served.clone());
                    }
                    self.resources.push(served.clone());
                }
                self.versions.push(served);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_resource_is_found_once_and_a_dead_group_is_not_taken_for_an_empty_one() {
        let resource =
            |plural, verbs| json!({"resource": plural, "responseKind": {"kind": "K"}, "verbs": verbs});
        let groups = json!([
            {"metadata": {"name": "a.io"}, "versions": [
                {"version": "v2", "resources": [resource("both", json!(["list", "watch"]))]},
                {"version": "v1", "resources": [
                    resource("both", json!(["list", "watch"])),
                    resource("old", json!(["list"])),
                    resource("reviews", json!(["create"])),
                ]},
            ]},
            {"metadata": {"name": "dead.io"}, "versions": [{"version": "v1", "freshness": "Stale"}]},
        ]);
        let mut discovery = Discovery::default();
        serde_json::from_value::<Vec<_>>(groups).unwrap().into_iter().for_each(|group| discovery.add(group));

        let found =
            discovery.resources.iter().map(|s| (&*s.resource.plural, &*s.resource.version, s.watchable));
        assert_eq!(found.collect::<Vec<_>>(), [("both", "v2", true), ("old", "v1", false)]);
        assert_eq!(discovery.silent_groups, ["dead.io".to_owned()].into());
    }
}
