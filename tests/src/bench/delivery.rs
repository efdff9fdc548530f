//! One hub and two clusters, all with real API servers. Each round has new ones.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use futures::future::join_all;
use serde_json::{Value, json};
use spokesync_runtime::{Name, Patch};

use super::{
    in_turns,
    objects::{
        apply, apply_each, config_map, core, create, deployment, namespace, policy, resource, stamped,
    },
    observe::{Watcher, milliseconds, peak_mebibytes, sample, wait_for_quiet, writes},
    report::{Section, Target, median, percentile},
    size::Size,
};
use crate::{Api, Daemon, Fleet, Lab, block_on, eventually, proxy::Proxy};

const OBJECTS: Size<usize> = Size::new(1000, 5);
const EDITS: Size<usize> = Size::new(200, 5);
/// The namespaces of what spokesync delivers, and of what the plain client writes.
const OURS: &str = "ours";
const FLOOR: &str = "floor";
const ROUND_TRIP: Duration = Duration::from_millis(100);
/// Longer than the hub puts off a write, with 1,000 objects.
const QUIET: f64 = 1.5;
/// After this, an agent has stored the last edit, which would otherwise slow what is measured next.
const LEDGER_SPACING: Size<Duration> = Size::new(Duration::from_secs(10), Duration::ZERO);

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("Two real clusters");
    for round in 0..rounds {
        eprintln!("delivery: round {} of {rounds}", round + 1);
        let (base, tenfold) = in_turns(round, || measure_base(round, &mut section), measure_tenfold);
        let ratios = [
            ("10,000 objects against 1,000: all delivered", "ms", 12.0, (tenfold.delivery, base.delivery)),
            ("10,000 objects against 1,000: one edit", "ms", 1.2, (tenfold.edit, base.edit)),
            ("10,000 objects against 1,000: hub's growth", "MiB", 12.0, (tenfold.growth[0], base.growth[0])),
            (
                "10,000 objects against 1,000: agent's growth",
                "MiB",
                12.0,
                (tenfold.growth[1], base.growth[1]),
            ),
        ];
        for (name, unit, limit, values) in ratios {
            section.compare(name, unit, Target::Times(limit), values);
        }
    }
    section
}

struct Cost {
    delivery: f64,
    edit: f64,
    /// How much the hub's and an agent's peak memory have grown since they had nothing to deliver.
    growth: [f64; 2],
}

fn measure_base(round: u32, section: &mut Section) -> Cost {
    let lab = Lab::start(&["east", "west"]);
    let mut rig = Rig::start(&lab, OBJECTS.get());
    let (delivery, floor) = in_turns(round, || rig.deliver(OURS), || rig.deliver_plainly());
    section.compare(
        "Policy created, to all objects on both",
        "ms",
        Target::Times(1.05),
        (delivery.time, floor),
    );

    let edit_and_settle = || (rig.edit(OURS, EDITS.get()), sleep(LEDGER_SPACING.get())).0;
    let (edits, floors) = in_turns(round, edit_and_settle, || rig.edit(FLOOR, EDITS.get()));
    let edit = median(&edits);
    let floor = median(&floors);
    section.compare("One edit, to both: p50", "ms", Target::Times(1.1), (edit, floor));
    section.compare(
        "One edit, to both: p99",
        "ms",
        Target::Times(2.0),
        (percentile(&edits, 99), percentile(&floors, 99)),
    );
    let growth = rig.growth();
    section.compare("Drift, to repaired", "ms", Target::Times(1.2), (median(&rig.drift()), floor));
    section.compare(
        "Status on a cluster, to the hub",
        "ms",
        Target::Times(1.5),
        (median(&rig.return_status()), floor),
    );
    section.add("Writes for the first delivery: hub", "", Target::AtMost(40.0), delivery.writes[0]);
    section.add(
        "Writes for the first delivery: a cluster",
        "",
        Target::AtMost(1030.0),
        delivery.writes[1].max(delivery.writes[2]),
    );

    let standby = rig.fleet.start_agent(&lab.clusters[0], &[]);
    standby.wait_for_log("standing by");
    wait_for_quiet(lab.apis(), 6.0);
    let before = rig.peaks();
    let standby_peak = peak_mebibytes(&standby);
    drop(standby);
    let (written, sent) = rig.restart();
    let after = rig.peaks();
    section.add("Peak memory: hub", "MiB", Target::AtMost(35.0), before[0].max(after[0]));
    section.add("Peak memory: agent", "MiB", Target::AtMost(25.0), before[1].max(after[1]));
    section.add("Peak memory: standby agent", "MiB", Target::AtMost(12.0), standby_peak);
    section.add("Restart of hub and agents: workload writes", "", Target::AtMost(0.0), written);
    section.add("Restart of hub and agents: objects sent", "", Target::AtMost(0.0), sent);

    // A first delivery also lists the kind, so it would be no fair reference.
    rig.fill("near");
    let near = rig.deliver("near").first;
    let _proxy = rig.move_agents_away();
    rig.fill("far");
    let far = (rig.deliver("far").first, median(&rig.edit("far", EDITS.get().div_ceil(20))));
    section.compare(
        "A 100 ms round trip, against none: first object",
        "ms",
        Target::Plus(300.0),
        (far.0, near),
    );
    section.compare("A 100 ms round trip, against none: one edit", "ms", Target::Plus(75.0), (far.1, edit));
    Cost { delivery: delivery.time, edit, growth }
}

fn measure_tenfold() -> Cost {
    let lab = Lab::start(&["east", "west"]);
    let rig = Rig::start(&lab, 10 * OBJECTS.get());
    let delivery = rig.deliver(OURS).time;
    wait_for_quiet(lab.apis(), 5.0);
    Cost { delivery, edit: median(&rig.edit(OURS, EDITS.get())), growth: rig.growth() }
}

struct Rig<'a> {
    lab: &'a Lab,
    fleet: Fleet<'a>,
    objects: usize,
    hub: Daemon,
    agents: Vec<Daemon>,
    idle_peaks: [f64; 2],
}

struct Delivery {
    /// Until a ConfigMap is on both. A unit takes effect whole, so all have crossed the link by then.
    first: f64,
    time: f64,
    /// The hub's first.
    writes: Vec<f64>,
}

fn watch_config_maps(api: &Api, namespace: &str) -> Watcher {
    Watcher::start(api, resource("v1", "ConfigMap"), namespace)
}

fn watch_deployments(api: &Api, namespace: &str) -> Watcher {
    Watcher::start(api, resource("apps/v1", "Deployment"), namespace)
}

impl<'a> Rig<'a> {
    fn start(lab: &'a Lab, objects: usize) -> Self {
        let fleet = Fleet::new(lab, "spokesync-system");
        let hub = fleet.start_hub(&[]);
        let agents = lab.clusters.iter().map(|api| fleet.join(api, "env=prod")).collect();
        let mut rig = Self { lab, fleet, objects, hub, agents, idle_peaks: [0.0; 2] };
        // So that neither side pays for an API server's first requests, and the growth of its heap.
        for api in &lab.clusters {
            create(api, [namespace("warm")]);
            create(
                api,
                (0..OBJECTS.get()).map(|index| config_map("warm", index, "")).chain([deployment("warm")]),
            );
        }
        rig.fill(OURS);
        create(&lab.hub, [namespace(FLOOR)]);
        create(&lab.hub, (0..EDITS.get()).map(|index| config_map(FLOOR, index, "")));
        wait_for_quiet(lab.apis(), QUIET);
        rig.idle_peaks = rig.peaks();
        rig
    }

    fn config_maps(&self, namespace: &str) -> Vec<Value> {
        (0..self.objects).map(|index| config_map(namespace, index, "")).collect()
    }

    fn fill(&self, name: &str) {
        self.lab.apis().for_each(|api| create(api, [namespace(name)]));
        create(&self.lab.hub, self.config_maps(name).into_iter().chain([deployment(name)]));
    }

    fn peaks(&self) -> [f64; 2] {
        [peak_mebibytes(&self.hub), self.agents.iter().map(peak_mebibytes).fold(0.0, f64::max)]
    }

    fn growth(&self) -> [f64; 2] {
        let peaks = self.peaks();
        [0, 1].map(|index| peaks[index] - self.idle_peaks[index])
    }

    /// From the start of `send` until all ConfigMaps are on both clusters, and the Deployment on one.
    fn time_delivery(&self, namespace: &str, send: impl Future) -> Delivery {
        let before: Vec<_> = self.lab.apis().map(writes).collect();
        let clusters = &self.lab.clusters;
        let mut watchers =
            Vec::from_iter(clusters.iter().map(|api| (watch_config_maps(api, namespace), self.objects)));
        watchers.push((watch_deployments(&clusters[0], namespace), 1));
        sleep(Duration::from_millis(200));
        let start = Instant::now();
        block_on(send);
        let arrivals = watchers.iter_mut().map(|(watcher, count)| watcher.sees_objects(*count));
        let (first, last) = arrivals.reduce(|a, b| (a.0.max(b.0), a.1.max(b.1))).unwrap();
        wait_for_quiet(self.lab.apis(), QUIET);
        let writes = self.lab.apis().zip(before).map(|(api, before)| writes(api) - before).collect();
        Delivery { first: milliseconds(start, first), time: milliseconds(start, last), writes }
    }

    fn deliver(&self, namespace: &str) -> Delivery {
        let singleton = json!({
            "apiGroup": "apps", "resources": ["deployments"], "namespaces": [namespace], "wantSingletonReportedState": true,
        });
        let policies = [
            policy(namespace, json!({"env": "prod"}), json!([core("configmaps", namespace)])),
            policy(&format!("{namespace}-web"), json!({"spokesync.io/name": "east"}), json!([singleton])),
        ];
        self.time_delivery(namespace, apply_each(&self.lab.hub, policies))
    }

    fn deliver_plainly(&self) -> f64 {
        let [east, west] = &self.lab.clusters[..] else { unreachable!() };
        [east, west].iter().for_each(|api| create(api, [namespace(FLOOR)]));
        let objects = Vec::from_iter(self.config_maps(FLOOR).into_iter().map(stamped));
        let with_deployment = [objects.clone(), vec![stamped(deployment(FLOOR))]].concat();
        self.time_delivery(FLOOR, join_all([apply_each(east, with_deployment), apply_each(west, objects)]))
            .time
    }

    /// In the floor's namespace, the plain client also writes to the clusters.
    fn edit(&self, namespace: &str, count: usize) -> Vec<f64> {
        let clusters = &self.lab.clusters;
        let mut watchers = Vec::from_iter(clusters.iter().map(|api| watch_config_maps(api, namespace)));
        let edited = (0..count).map(|index| config_map(namespace, index, "edited"));
        let edited = Vec::from_iter(edited.map(|object| (stamped(object.clone()), object)));
        let times = sample(count, 20, |index| {
            let (copy, object) = &edited[index];
            block_on(async {
                apply(&self.lab.hub, object).await;
                if namespace == FLOOR {
                    join_all(clusters.iter().map(|api| apply(api, copy))).await;
                }
            });
            watchers.iter_mut().map(|watcher| watcher.sees("edited")).max().unwrap()
        });
        wait_for_quiet(self.lab.apis(), QUIET);
        times
    }

    fn drift(&self) -> Vec<f64> {
        let east = &self.lab.clusters[0];
        let mut watcher = watch_config_maps(east, OURS);
        sample(EDITS.get() / 4, 20, |index| {
            let name = Name::new(OURS, &format!("c{index}"));
            let patch = json!({"data": {"mark": "drifted"}});
            block_on(east.kube.patch(&resource("v1", "ConfigMap"), &name, Patch::Merge(patch))).unwrap();
            watcher.sees("drifted");
            watcher.sees("edited")
        })
    }

    /// Each change is far enough from the last to be a first one.
    fn return_status(&self) -> Vec<f64> {
        let mut watcher = watch_deployments(&self.lab.hub, OURS);
        let deployments = resource("apps/v1", "Deployment");
        let name = Name::new(OURS, "web");
        sample(EDITS.get().div_ceil(10), 150, |index| {
            let patch = Patch::Merge(json!({"status": {"replicas": 100 + index}}));
            block_on(self.lab.clusters[0].kube.patch_status(&deployments, &name, patch)).unwrap();
            watcher.sees(&format!("\"replicas\":{}", 100 + index))
        })
    }

    fn wait_for_agents(&self) {
        for agent in &self.agents {
            eventually(|| {
                (agent.metric("spokesync_agent_connected") == 1.0).then_some(()).ok_or("not connected".into())
            });
        }
        wait_for_quiet(self.lab.apis(), QUIET);
    }

    /// Returns how many workload objects were written, and how many were sent.
    fn restart(&mut self) -> (f64, f64) {
        let lab = self.lab;
        let count =
            || lab.apis().map(|api| api.writes_to(|r| r == "configmaps" || r == "deployments")).sum::<f64>();
        let before = count();
        self.hub.kill();
        self.hub = self.fleet.start_hub(&[]);
        self.wait_for_agents();
        self.agents.iter_mut().for_each(Daemon::stop);
        self.agents = lab.clusters.iter().map(|api| self.fleet.start_agent(api, &[])).collect();
        self.wait_for_agents();
        (count() - before, self.hub.metric("spokesync_hub_objects_sent_total"))
    }

    fn move_agents_away(&mut self) -> Proxy {
        let proxy = Proxy::start(self.fleet.address);
        proxy.delay.send_replace(ROUND_TRIP / 2);
        self.agents.iter_mut().for_each(Daemon::stop);
        let start =
            |api: &Api| self.lab.spawn("agent", self.fleet.agent_dialling(&[proxy.address], api, &api.name));
        self.agents = self.lab.clusters.iter().map(start).collect();
        self.wait_for_agents();
        proxy
    }
}
