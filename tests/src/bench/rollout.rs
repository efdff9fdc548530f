//! Staged rollouts over many simulated clusters.

use std::{collections::HashMap, time::Instant};

use serde_json::{Value, json};
use spokesync_runtime::{Name, Patch};

use super::{
    Agents,
    objects::{config_map, core, create, namespace, policy, resource},
    observe::{Watcher, cpu_seconds, milliseconds, peak_mebibytes, wait_for_quiet},
    report::{Section, Target},
    size::Size,
};
use crate::{Fleet, Lab, Web, block_on, eventually};

const CLUSTERS: Size<usize> = Size::new(5000, 20);
const OBJECTS: usize = 20;
const NAME: &str = "staged";

/// A policy for the ConfigMaps of the namespace with its name, with a tenth of the clusters as its canary.
fn staged(name: &str) -> Value {
    let mut staged = policy(name, json!({}), json!([core("configmaps", name)]));
    staged["spec"]["rollout"] =
        json!({"steps": [{"name": "canary", "clusterSelectors": [{"matchLabels": {"group": "0"}}]}]});
    staged
}

pub fn measure_many(rounds: u32) -> Section {
    let mut section = Section::new("100 rollouts at once over 1,000 simulated clusters");
    let names = Vec::from_iter((0..Size::new(100, 2).get()).map(|index| format!("r{index}")));
    let lab = Lab::start(&[]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let api = &lab.hub;
    let hub = fleet.start_hub(&[]);
    let _agents = Agents::start(&fleet, Size::new(1000, 3).get());
    let mut watcher = Watcher::start(api, resource("control.kubestellar.io/v1alpha1", "BindingPolicy"), "");
    // Edits the objects of these policies, and returns when the rollouts that this starts are complete.
    let mut cycles = vec![0; names.len()];
    let mut roll_out = |count: usize, start: &dyn Fn()| {
        let (cpu, started) = (cpu_seconds(&hub), Instant::now());
        cycles[..count].iter_mut().for_each(|cycle| *cycle += 1);
        let mut open = HashMap::<_, _>::from_iter(names.iter().zip(&cycles).take(count));
        start();
        let ended = watcher.until(|policy| {
            let text = String::from_utf8_lossy(&policy.json);
            if open.get(&policy.name.name).is_some_and(|cycle| text.contains(&format!("\"cycle\":{cycle},")))
            {
                open.remove(&policy.name.name);
            }
            open.is_empty()
        });
        wait_for_quiet([api], 3.0);
        (milliseconds(started, ended) / 1000.0, cpu_seconds(&hub) - cpu)
    };
    let edit =
        |count: usize, mark: &str| create(api, names[..count].iter().map(|name| config_map(name, 0, mark)));
    create(api, names.iter().map(|name| namespace(name)));
    edit(names.len(), "");
    roll_out(names.len(), &|| create(api, names.iter().map(|name| staged(name))));
    for round in 0..rounds {
        eprintln!("rollouts: round {} of {rounds}", round + 1);
        let one = roll_out(1, &|| edit(1, &format!("one {round}")));
        let all = roll_out(names.len(), &|| edit(names.len(), &format!("all {round}")));
        section.compare("All complete, against one alone", "s", Target::None, (all.0, one.0));
        section.compare("Hub CPU for that", "s", Target::None, (all.1, one.1));
    }
    section.add("Hub's peak memory", "MiB", Target::None, peak_mebibytes(&hub));
    section
}

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("A rollout over 5,000 simulated clusters");
    let lab = Lab::start(&[]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let api = &lab.hub;
    let hub = fleet.start_hub(&[]);
    create(api, [namespace(NAME)]);
    create(api, (0..OBJECTS).map(|index| config_map(NAME, index, "")));
    let agents = Agents::start(&fleet, CLUSTERS.get());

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

    let mut watcher = Watcher::start(api, resource("control.kubestellar.io/v1alpha1", "BindingPolicy"), "");
    let mut completion = |cycle: u32| watcher.sees(&format!("\"cycle\":{cycle},"));
    create(api, [staged(NAME)]);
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
        assert_eq!(agents.tally().objects - objects, CLUSTERS.get(), "each agent gets the edit once");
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
