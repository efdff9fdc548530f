//! Deliveries from one git repository, to one real cluster.

use std::{process::Command, thread, time::Instant};

use serde_json::{Value, json};

use super::{
    in_turns,
    objects::{config_map, create, namespace, resource, stamped},
    observe::{Watcher, milliseconds, peak_mebibytes, wait_for_quiet},
    report::{Section, Target},
};
use crate::{Api, Fleet, Lab, Repository, Web, isolated, kubernetes_path, run};

const DELIVERIES: usize = 1000;
const OBJECTS_EACH: usize = 4;
pub const NAMESPACE: &str = "spokesync-system";

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("Deliveries from one git repository");
    for round in 0..rounds {
        eprintln!("rendering: round {} of {rounds}", round + 1);
        measure_many_deliveries(round, &mut section);
    }
    section
}

fn own(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "spokesync.io/v1alpha1", "kind": kind, "metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec})
}

pub fn delivery(name: &str, mut stage: Value) -> Value {
    stage["sourceRef"] = json!({"name": "git"});
    own("Delivery", name, json!({"clusterSelectors": [{}], "components": [{"name": "c", "stages": [stage]}]}))
}

/// Returns when the hub has fetched them.
pub fn publish(lab: &Lab, files: &[(String, String)]) -> (Repository, Web) {
    let folder = lab.folder().join("git");
    let repository = Repository::create(folder.join("repo"));
    let web = Web::start(&folder, None, None);
    repository.commit(&Vec::from_iter(files.iter().map(|(path, text)| (path.as_str(), text.as_str()))));
    let spec = json!({"git": {"url": format!("{}/repo", web.url)}, "insecure": true, "interval": "1h"});
    create(&lab.hub, [own("Source", "git", spec)]);
    lab.hub.expect(&format!("sources/{NAMESPACE}/git"), "status: {artifact: {}}");
    (repository, web)
}

fn time_until_all_are_on(cluster: &Api, name: &str, start: impl FnOnce()) -> f64 {
    create(cluster, [namespace(name)]);
    let mut watcher = Watcher::start(cluster, resource("v1", "ConfigMap"), name);
    let started = Instant::now();
    start();
    milliseconds(started, watcher.sees_objects(DELIVERIES * OBJECTS_EACH).1)
}

/// As many at a time as there are cores.
pub fn time_runs(count: usize, command: impl Fn(usize) -> Command + Sync) -> f64 {
    let lanes = thread::available_parallelism().unwrap().get();
    let started = Instant::now();
    thread::scope(|scope| {
        for lane in 0..lanes {
            let command = &command;
            scope.spawn(move || {
                (lane..count).step_by(lanes).for_each(|index| drop(run(&mut command(index)).unwrap()))
            });
        }
    });
    milliseconds(started, Instant::now())
}

fn time_builds(repository: &Repository) -> f64 {
    time_runs(DELIVERIES, |index| {
        let mut command = isolated(&kubernetes_path("kustomize"));
        command.arg("build").arg(repository.folder.join(format!("d{index}")));
        command
    })
}

fn measure_many_deliveries(round: u32, section: &mut Section) {
    let lab = Lab::start(&["east"]);
    let fleet = Fleet::new(&lab, NAMESPACE);
    let east = &lab.clusters[0];
    let hub = fleet.start_hub(&[]);
    let _agent = fleet.join(east, "env=prod");
    let files = (0..DELIVERIES).flat_map(|folder| {
        let objects = (0..OBJECTS_EACH)
            .map(|index| format!("---\n{}\n", config_map("ours", folder * OBJECTS_EACH + index, "")));
        [
            (format!("d{folder}/objects.yaml"), objects.collect()),
            (format!("d{folder}/kustomization.yaml"), "resources: [objects.yaml]".into()),
        ]
    });
    let (repository, _web) = publish(&lab, &Vec::from_iter(files));

    let deliveries = (0..DELIVERIES)
        .map(|index| format!("d{index}"))
        .map(|name| delivery(&name, json!({"kustomize": {"path": name}})));
    let deliver = || {
        (
            time_until_all_are_on(east, "ours", || create(&lab.hub, deliveries)),
            wait_for_quiet(lab.apis(), 2.0),
        )
            .0
    };
    let plain = (0..DELIVERIES * OBJECTS_EACH).map(|index| stamped(config_map("floor", index, "")));
    let do_it_plainly =
        || (time_until_all_are_on(east, "floor", || create(east, plain)), time_builds(&repository));
    let (ours, (floor, builds)) = in_turns(round, deliver, do_it_plainly);
    section.compare(
        "1,000 Deliveries, against twice the floor plus the builds",
        "ms",
        Target::Times(1.0),
        (ours, 2.0 * floor + builds),
    );
    section.add("The floor for their 4,000 objects", "ms", Target::None, floor);
    section.add("Their 1,000 builds, by kustomize alone", "ms", Target::None, builds);
    section.add("Hub's peak memory", "MiB", Target::AtMost(150.0), peak_mebibytes(&hub));
}
