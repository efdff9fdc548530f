//! The discovery documents from which helm learns a cluster's kinds. An API that is down is an `Api` without a kind. Its
//! version is listed all the same, so that an outage takes nothing out of a chart.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use spokesync_proto::wire::Api;

/// The media type of the document that `aggregated` makes.
pub const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const VERBS: [&str; 2] = ["get", "list"];

pub fn api_version(group: &str, version: &str) -> String {
    if group.is_empty() { version.into() } else { format!("{group}/{version}") }
}

/// The kinds in each version of each group.
fn by_group<'a>(apis: impl Iterator<Item = &'a Api>) -> BTreeMap<&'a str, BTreeMap<&'a str, Vec<&'a Api>>> {
    let mut groups = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for api in apis {
        let kinds = groups.entry(api.group.as_str()).or_default().entry(api.version.as_str()).or_default();
        if !api.kind.is_empty() {
            kinds.push(api);
        }
    }
    groups
}

/// All groups with their kinds. It saves helm a request for each group and version.
pub fn aggregated<'a>(apis: impl Iterator<Item = &'a Api>) -> Value {
    let resource = |api: &&Api| {
        json!({
            "resource": api.resource,
            "responseKind": {"group": api.group, "version": api.version, "kind": api.kind},
            "scope": if api.namespaced { "Namespaced" } else { "Cluster" },
            "verbs": VERBS,
        })
    };
    let groups = Vec::from_iter(by_group(apis).into_iter().map(|(name, versions)| {
        let versions = Vec::from_iter(versions.iter().map(|(version, kinds)| {
            json!({"version": version, "resources": Vec::from_iter(kinds.iter().map(resource))})
        }));
        json!({"metadata": {"name": name}, "versions": versions})
    }));
    json!({"kind": "APIGroupDiscoveryList", "apiVersion": "apidiscovery.k8s.io/v2", "items": groups})
}

/// The kinds of one group and version, which a chart's `lookup` asks for.
pub fn resources(group: &str, version: &str, apis: &[&Api]) -> Value {
    let resource = |api: &&Api| json!({"name": api.resource, "singularName": "", "kind": api.kind, "namespaced": api.namespaced, "verbs": VERBS});
    let resources = Vec::from_iter(apis.iter().filter(|api| !api.kind.is_empty()).map(resource));
    json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": api_version(group, version), "resources": resources})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_of_an_api_that_is_down_is_listed() {
        let api = |version: &str, kind: &str| Api {
            group: "a.test".into(),
            version: version.into(),
            kind: kind.into(),
            resource: "widgets".into(),
            namespaced: true,
        };
        let apis = [api("v1", "Widget"), api("v2", "")];
        let versions = &aggregated(apis.iter())["items"][0]["versions"];
        assert_eq!(versions[0]["resources"][0]["responseKind"]["kind"], "Widget");
        assert_eq!(versions[1], json!({"version": "v2", "resources": []}));
    }
}
