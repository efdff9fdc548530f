//! Steady edits on the hub, and drift on the clusters. An object's name says what may happen to it.
//!
//! | Name | On the hub | On a cluster |
//! |---|---|---|
//! | `edited-N` | its counter rises, and it moves between two policies | edited by hand |
//! | `constant-N` | never changes | edited and deleted by hand |
//! | `passing-N` | created once, deleted once | |
//! | `foreign-*` | does not exist | there from the start |

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use serde_json::{Value, json};
use spokesync_runtime::{
    ApiError, Name, Patch, ResourceType,
    watch::{Query, list_all},
};

use crate::{Api, Lab, block_on};

pub const NAMESPACE: &str = "audited";
const EDITED: u32 = 20;
const CONSTANT: u32 = 5;

fn config_maps() -> ResourceType {
    ResourceType::new("", "v1", "ConfigMap", "configmaps")
}

pub struct Workload<'a> {
    lab: &'a Lab,
    random: Rng,
    counter: u64,
    passing: VecDeque<String>,
}

impl<'a> Workload<'a> {
    pub fn start(lab: &'a Lab, random: Rng) -> Self {
        let workload = Self { lab, random, counter: 0, passing: VecDeque::new() };
        lab.apis().for_each(|api| drop(api.kubectl(&format!("create namespace {NAMESPACE}"))));
        for policy in ["p", "q"] {
            let clause = format!(
                "{{resources: [configmaps], objectSelectors: [{{matchLabels: {{owner: {policy}}}}}]}}"
            );
            let head = "apiVersion: control.kubestellar.io/v1alpha1, kind: BindingPolicy";
            lab.hub.apply(&format!("{{{head}, metadata: {{name: {policy}}}, spec: {{clusterSelectors: [{{}}], downsync: [{clause}]}}}}"));
        }
        let names =
            (0..EDITED).map(|n| format!("edited-{n}")).chain((0..CONSTANT).map(|n| format!("constant-{n}")));
        names.for_each(|name| workload.create(&name).unwrap());
        // One that looks in every way like a delivered object, but for who wrote it.
        for api in &lab.clusters {
            let mut annotations =
                api.expect("configmaps/audited/constant-0", "{}")["metadata"]["annotations"].take();
            annotations["spokesync.io/created-as"] = json!("ConfigMap/audited/foreign-twin");
            let twin = json!({"name": "foreign-twin", "labels": {"spokesync.io/managed": "true"}, "annotations": annotations});
            for metadata in [twin, json!({"name": "foreign-plain"})] {
                block_on(api.kube.create(&config_maps(), NAMESPACE, &json!({"metadata": metadata}))).unwrap();
            }
        }
        workload
    }

    fn create(&self, name: &str) -> Result<(), ApiError> {
        let object = json!({"metadata": {"name": name, "labels": {"owner": "p"}}, "data": {"counter": "0", "fixed": "yes"}});
        block_on(self.lab.hub.kube.create(&config_maps(), NAMESPACE, &object)).map(drop)
    }

    /// One change. It fails while its API server is down, which is as good as not making it.
    pub fn step(&mut self) -> Result<(), ApiError> {
        let hub = &self.lab.hub;
        let cluster = &self.lab.clusters[self.random.usize(..self.lab.clusters.len())];
        let edited = format!("edited-{}", self.random.u32(..EDITED));
        let constant = format!("constant-{}", self.random.u32(..CONSTANT));
        self.counter += 1;
        let counter = self.counter.to_string();
        match self.random.u32(..100) {
            0..70 => patch(hub, &edited, json!({"data": {"counter": counter}})),
            70..85 => patch(
                hub,
                &edited,
                json!({"metadata": {"labels": {"owner": self.random.choice(["p", "q"])}}}),
            ),
            85..90 if self.passing.len() < 10 => {
                self.passing.push_back(format!("passing-{counter}"));
                self.create(&format!("passing-{counter}"))
            }
            85..95 => self.passing.pop_front().map_or(Ok(()), |name| delete(hub, &name)),
            95..98 => patch(cluster, &edited, json!({"data": {"fixed": "drifted"}})),
            98 => patch(cluster, &constant, json!({"data": {"fixed": "drifted"}})),
            _ => delete(cluster, &constant),
        }
    }
}

fn patch(api: &Api, name: &str, patch: Value) -> Result<(), ApiError> {
    block_on(api.kube.patch(&config_maps(), &Name::new(NAMESPACE, name), Patch::Merge(patch))).map(drop)
}

fn delete(api: &Api, name: &str) -> Result<(), ApiError> {
    let resource = config_maps();
    let name = Name::new(NAMESPACE, name);
    let Some(object) = block_on(api.kube.get(&resource, &name))? else { return Ok(()) };
    block_on(api.kube.delete(&resource, &name, &object.uid, &object.resource_version))
}

/// The data and the owner of each object but the foreign and the orphaned ones.
pub fn contents(api: &Api) -> BTreeMap<String, Value> {
    let query = Query { namespace: NAMESPACE.into(), ..Query::all(config_maps()) };
    let objects = block_on(list_all(&api.kube, &query)).unwrap();
    let ours = objects
        .into_iter()
        .filter(|object| !["foreign", "orphan"].iter().any(|sort| object.name.name.starts_with(sort)));
    ours.map(|object| {
        (
            object.name.name.clone(),
            json!([object.decode::<Value>().unwrap()["data"], object.labels.get("owner")]),
        )
    })
    .collect()
}
