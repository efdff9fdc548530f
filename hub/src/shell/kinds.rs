//! Keeps the core informed of which kinds the hub's API server has.
//!
//! Discovery alone cannot show that a kind is gone, as it also lacks kinds while an API server starts or an aggregated
//! API server is down. So discovery is compared with the CRDs and APIServices, whose watches also signal when to read
//! it again.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use spokesync_hub_core::{
    Input,
    model::{Kinds, managed_clusters},
    policies::resolve::{is_excluded_group, is_excluded_resource},
};
use spokesync_proto::wire::ResourcePattern;
use spokesync_runtime::{
    ApiError, Backoff, Kube, Name, RawObject, ResourceType,
    daemon::insist,
    discovery::{Discovery, discover},
    watch::{Query, WatchEvent, follow, list_all},
};
use tokio::{sync::mpsc, time::timeout};

use super::crds::is_established;

/// How many times discovery is read after a CRD or an APIService changes, over about six seconds. Discovery lags a
/// moment behind such a change, and gives no signal when it has caught up.
const READS_AFTER_A_CHANGE: u32 = 7;
/// For this many reads after a change, a kind that has yet to appear in discovery is waited for, and not reported as
/// unknown.
const PATIENT_READS: u32 = 4;

pub async fn follow_kinds(kube: Kube, inputs: mpsc::Sender<Input>) -> Infallible {
    let (sender, events) = mpsc::channel(4);
    let watch =
        |resource, source| follow(kube.clone(), Query::all(resource), sender.clone(), move |e| (source, e));
    tokio::select! {
        never = watch(ResourceType::of::<CustomResourceDefinition>(), Source::Crds) => never,
        never = watch(ResourceType::of::<APIService>(), Source::ApiServices) => never,
        never = rediscover(&kube, events, inputs) => never,
    }
}

/// Reads the current kinds once, without watching.
pub async fn read_kinds(kube: &Kube) -> Result<Kinds, ApiError> {
    let mut registered = Registered::default();
    let sources = [
        (ResourceType::of::<CustomResourceDefinition>(), Source::Crds),
        (ResourceType::of::<APIService>(), Source::ApiServices),
    ];
    for (resource, source) in sources {
        let objects = list_all(kube, &Query::all(resource)).await?;
        for object in objects {
            registered.observe(source, WatchEvent::Present(object));
        }
    }
    Ok(registered.kinds(discover(kube).await?))
}

async fn rediscover(
    kube: &Kube,
    mut events: mpsc::Receiver<(Source, WatchEvent)>,
    inputs: mpsc::Sender<Input>,
) -> Infallible {
    let mut registered = Registered::default();
    let mut backoff = Backoff::jittered(Duration::from_millis(50), Duration::from_secs(30));
    let mut told = None;
    let mut reads = 0;
    let mut pause = Duration::MAX;
    loop {
        if let Ok(Some((source, event))) = timeout(pause, events.recv()).await {
            registered.observe(source, event);
            while let Ok((source, event)) = events.try_recv() {
                registered.observe(source, event);
            }
            backoff.reset();
            reads = 0;
        }
        if registered.listed.len() < 2 {
            continue;
        }
        let kinds = registered.kinds(insist("read the API server's discovery", || discover(kube)).await);
        reads += 1;
        let settled = reads >= READS_AFTER_A_CHANGE && kinds.unknown.is_empty();
        pause = if settled { Duration::MAX } else { backoff.next_delay() };

        let newly_unknown =
            |told: &Kinds| kinds.unknown.iter().any(|pattern| !told.unknown.contains(pattern));
        if told.as_ref().is_none_or(|told| *told != kinds && (reads > PATIENT_READS || !newly_unknown(told)))
        {
            told = Some(kinds.clone());
            let _ = inputs.send(Input::Kinds(kinds)).await;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Crds,
    ApiServices,
}

/// The resources and groups that CRDs and APIServices register, and that discovery therefore ought to show.
#[derive(Default)]
struct Registered {
    patterns: BTreeMap<(Source, Name), ResourcePattern>,
    listed: BTreeSet<Source>,
}

impl Registered {
    fn observe(&mut self, source: Source, event: WatchEvent) {
        match event {
            WatchEvent::Present(object) => match pattern(source, &object) {
                Some(pattern) => drop(self.patterns.insert((source, object.name), pattern)),
                None => drop(self.patterns.remove(&(source, object.name))),
            },
            WatchEvent::Deleted(object) => drop(self.patterns.remove(&(source, object.name))),
            WatchEvent::Listed { names, .. } => {
                self.listed.insert(source);
                self.patterns.retain(|(other, name), _| *other != source || names.contains(name));
            }
            WatchEvent::Failed(_) | WatchEvent::Resumed => {}
        }
    }

    fn kinds(&self, discovery: Discovery) -> Kinds {
        let is_found = |pattern: &&ResourcePattern| match pattern.resource {
            Some(_) => {
                discovery.resources.iter().any(|s| pattern.matches(&s.resource.group, &s.resource.plural))
            }
            None => discovery.groups.contains(pattern.group()),
        };
        let missing = self.patterns.values().filter(|pattern| !is_found(pattern)).cloned();
        let silent = discovery
            .silent_groups
            .iter()
            .map(|group| ResourcePattern { group: Some(group.clone()), resource: None });
        let mut unknown: Vec<_> = missing.chain(silent).collect();
        unknown.retain(|pattern| {
            !is_excluded_group(pattern.group()) && !is_excluded_resource(pattern.group(), pattern.resource())
        });
        unknown.sort_by(|a, b| (&a.group, &a.resource).cmp(&(&b.group, &b.resource)));
        unknown.dedup();

        let ocm = managed_clusters();
        let has_managed_clusters =
            self.patterns.contains_key(&(Source::Crds, Name::global(&ocm.to_string())));
        let mut served = discovery.resources;
        served.retain(|s| s.watchable && !is_excluded_resource(&s.resource.group, &s.resource.plural));
        Kinds { served, unknown, has_managed_clusters }
    }
}

/// The resources that a CRD or an APIService registers, going by its name. A CRD is named `<resource>.<group>`, and an
/// APIService `<version>.<group>`.
fn pattern(source: Source, object: &RawObject) -> Option<ResourcePattern> {
    let (first, group) = object.name.name.split_once('.')?;
    let resource = match source {
        Source::Crds if is_established(object) => Some(first.into()),
        // The APIServices that Kubernetes manages by itself are skipped, as they stand for built-in groups and for
        // CRDs.
        Source::ApiServices if !object.labels.contains_key("kube-aggregator.kubernetes.io/automanaged") => {
            None
        }
        _ => return None,
    };
    Some(ResourcePattern { group: Some(group.into()), resource })
}

#[cfg(test)]
mod tests {
    use spokesync_runtime::{RawObject, discovery::Served};

    use super::*;

    fn served(group: &str, kind: &str, namespaced: bool) -> Served {
        let resource = ResourceType::new(group, "v1", kind, &format!("{}s", kind.to_lowercase()));
        Served { resource, namespaced, watchable: true, status_subresource: true }
    }

    #[test]
    fn what_is_registered_but_not_discovered_is_unknown_not_absent() {
        let established = "status: {conditions: [{type: Established, status: 'True'}]}";
        let objects = [
            (Source::Crds, format!("{{metadata: {{name: widgets.example.com}}, {established}}}")),
            (Source::Crds, format!("{{metadata: {{name: gadgets.example.com}}, {established}}}")),
            (Source::Crds, format!("{{metadata: {{name: bindings.control.kubestellar.io}}, {established}}}")),
            (Source::Crds, "metadata: {name: unaccepted.example.com}".into()),
            (Source::ApiServices, "metadata: {name: v1.metrics.example.com}".into()),
        ];
        let mut registered = Registered::default();
        for (source, object) in objects {
            let object: serde_json::Value = serde_saphyr::from_str(&object).unwrap();
            registered.observe(source, WatchEvent::Present(RawObject::parse(object.to_string()).unwrap()));
        }
        let widgets = served("example.com", "Widget", true);
        let kinds = registered.kinds(Discovery {
            resources: vec![widgets.clone(), served("", "Node", false)],
            groups: ["example.com".into()].into(),
            ..Discovery::default()
        });

        assert_eq!(kinds.served, [widgets]);
        let unknown: Vec<_> =
            kinds.unknown.iter().map(|pattern| (pattern.group(), pattern.resource())).collect();
        assert_eq!(unknown, [("example.com", "gadgets"), ("metrics.example.com", "")]);
    }
}
