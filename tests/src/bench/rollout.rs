//! One staged rollout over many simulated clusters.

use std::time::Instant;

use serde_json::json;
use spokesync_runtime::{Name, Patch};

use super::{
    Agents,
    objects::{config_map, core, create, namespace, policy, resource},
    observe::{Watcher, cpu_seconds, milliseconds, peak_mebibytes, wait_for_quiet},
    report::{Section, Target},
};
use crate::{Fleet, Lab, Web, block_on, eventually};

const CLUSTERS: usize = 5000;
const OBJECTS: usize = 20;
const NAME: &str = "staged";

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("A rollout over 5,000 simulated clusters");
    let lab = Lab::start(&[]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let api = &lab.hub;
    let hub = fleet.start_hub(&[]);
    create(api, [namespace(NAME)]);
    create(api, (0..OBJECTS).map(|index| config_map(NAME, index, "")));
    let agents = Agents::start(&fleet, CLUSTERS);

    std::fs::write(lab.folder().join("hook"), "").unwrap();
    let receiver = Web::start(lab.folder(), None, None);
    let metadata = json!({"name": "hook", "namespace": fleet.namespace});
    let address = json!({"address": format!("{}/hook", receiver.url)});
    let spec = json!({"type": "CloudEvents", "secretRef": {"name": "hook"}, "insecure": true});
    create(api, [json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": address})]);
    create(
        api,
        [
            json!({"apiVersion": "spokesync.io/v1alpha1", "kind": "Notifier", "metadata": metadata, "spec": spec}),
        ],
    );
    let told_of = |revision: u32| {
        let is_told = |post: &String| post.contains(&format!("revision {revision} is on"));
        eventually(|| receiver.posts().iter().position(is_told).ok_or("no notification has come".into()))
    };

    let mut staged = policy(NAME, json!({}), json!([core("configmaps", NAME)]));
    staged["spec"]["rollout"] =
        json!({"steps": [{"name": "canary", "clusterSelectors": [{"matchLabels": {"group": "0"}}]}]});
    let mut watcher = Watcher::start(api, resource("control.kubestellar.io/v1alpha1", "BindingPolicy"), "");
    let mut completion = |cycle: u32| watcher.sees(&format!("\"cycle\":{cycle},"));
    create(api, [staged]);
    completion(1);
    for round in 0..rounds {
        eprintln!("rollout: round {} of {rounds}", round + 1);
        let notifications = told_of(round + 1);
        wait_for_quiet([api], 5.0);
        let writes = api.writes("bindingpolicies");
        let cpu = cpu_seconds(&hub);
        let objects = agents.tally().objects;
        let name = Name::new(NAME, config_map(NAME, 0, "")["metadata"]["name"].as_str().unwrap());
        let edit = Patch::Merge(json!({"data": {"round": round.to_string()}}));
        let started = Instant::now();
        block_on(api.kube.patch(&resource("v1", "ConfigMap"), &name, edit)).unwrap();
        let seconds = milliseconds(started, completion(round + 2)) / 1000.0;
        let writes = api.writes("bindingpolicies") - writes;
        assert_eq!(agents.tally().objects - objects, CLUSTERS, "each agent gets the edit once");
        section.add("One edit, to complete", "s", Target::None, seconds);
        section.add("Writes to its policy", "", Target::None, writes);
        // The span starts and ends with a write, so it has one gap fewer than writes.
        section.add("Their rate", "a second", Target::AtMost(1.0), (writes - 1.0) / seconds);
        section.add("Hub CPU for that", "s", Target::None, cpu_seconds(&hub) - cpu);
        section.add("Notifications", "", Target::AtMost(1.0), (told_of(round + 2) - notifications) as f64);
    }
    section.add("Hub's peak memory", "MiB", Target::None, peak_mebibytes(&hub));
    section
}
