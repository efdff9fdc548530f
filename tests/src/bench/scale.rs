//! The real hub on a real API server, with simulated agents.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use spokesync_runtime::{Name, Patch};

use super::{
    agents::{Agents, GROUPS},
    broadcast::Floor,
    in_turns,
    objects::{config_map, core, create, deployment, namespace, policy, resource},
    observe::{Watcher, cpu_seconds, milliseconds, peak_mebibytes, wait_for_quiet, writes},
    report::{Section, Target, median},
    size::Size,
};
use crate::{Daemon, Fleet, Lab, block_on, eventually};

const EVERYWHERE: &str = "everywhere";
const KUBESTELLAR: &str = "control.kubestellar.io/v1alpha1";
/// The time in which each agent sends one heartbeat, or changes its status once.
const PERIOD: Size<Duration> = Size::new(Duration::from_secs(10), Duration::from_millis(1200));

/// Each policy sends objects of its own to a tenth of the clusters.
#[derive(Clone, Copy)]
struct Shape {
    clusters: usize,
    policies: usize,
    objects_each: usize,
    /// The objects of one more policy, which selects all clusters.
    objects_everywhere: usize,
}

pub fn measure_fleets(rounds: u32) -> Vec<Section> {
    let (policies, objects) = (Size::new(100, GROUPS).get(), Size::new(20, 1).get());
    let shape = |clusters| Shape { clusters, policies, objects_each: objects, objects_everywhere: objects };
    let mut section = Section::new("10,000 simulated clusters");
    let mut at_a_tenth = Section::new("1,000 simulated clusters");
    let small = measure_fleet(shape(Size::new(1000, GROUPS).get()), rounds, &mut at_a_tenth);
    let large = measure_fleet(shape(Size::new(10_000, 2 * GROUPS).get()), rounds, &mut section);
    let deliveries = (large.first_delivery, small.first_delivery);
    section.compare("Policies created, against 1,000 clusters (once)", "s", Target::Times(11.0), deliveries);
    for (large, small) in large.relabellings.iter().zip(&small.relabellings) {
        section.compare(
            "Relabelling, against 1,000 clusters: to its agent",
            "ms",
            Target::Times(1.2),
            (large.time, small.time),
        );
        section.compare(
            "Relabelling, against 1,000 clusters: hub writes",
            "",
            Target::Times(1.2),
            (large.writes, small.writes),
        );
        section.compare(
            "Relabelling, against 1,000 clusters: hub CPU",
            "ms",
            Target::Times(2.0),
            (large.cpu, small.cpu),
        );
    }
    section.compare(
        "Hub's peak memory, against the bare server's",
        "MiB",
        Target::AtMost(400.0),
        (large.peak, large.floor_peak),
    );
    section.compare(
        "Hub's peak memory, against 1,000 clusters",
        "MiB",
        Target::Times(12.0),
        (large.peak, small.peak),
    );
    // The targets are set for the large fleet.
    at_a_tenth.figures.iter_mut().for_each(|figure| figure.target = Target::None);
    vec![section, at_a_tenth]
}

struct Growth {
    first_delivery: f64,
    relabellings: Vec<Cost>,
    peak: f64,
    floor_peak: f64,
}

fn measure_fleet(shape: Shape, rounds: u32, section: &mut Section) -> Growth {
    let lab = Lab::start(&[]);
    let mut rig = Rig::start(&lab, shape);
    let first_delivery = rig.deliver().time / 1000.0;
    rig.wait_for_fleet_report();
    let mut floor = Floor::start(&rig.fleet, shape.clusters);
    let mut relabellings = Vec::new();
    // Each side's first one also grows its buffers.
    floor.broadcast();
    for round in 0..rounds {
        eprintln!("scale: {} clusters, round {} of {rounds}", shape.clusters, round + 1);
        let (edit, broadcast) =
            in_turns(round, || rig.edit(EVERYWHERE, round, shape.clusters), || floor.broadcast());
        section.compare("One edit, to every agent", "ms", Target::Times(1.5), (edit.time, broadcast));
        section.add("Hub writes for that edit", "", Target::AtMost(5.0), edit.writes);
        let relabelling = rig.relabel(round as usize);
        let idle = rig.cost(Window::WholePeriods, Instant::now);
        section.add("Idle: hub writes", "", Target::AtMost(0.0), idle.writes);
        section.add("Idle: hub CPU", "% of a core", Target::AtMost(10.0), idle.cpu / idle.span * 100.0);
        // Heartbeats go on meanwhile, and are no cost of it.
        relabellings
            .push(Cost { cpu: relabelling.cpu - idle.cpu / idle.span * relabelling.span, ..relabelling });

        let (restart, handshakes) = in_turns(round, || rig.restart(), || floor.handshakes());
        section.compare("Hub killed, to all in step", "ms", Target::Times(2.0), (restart.time, handshakes));
        section.add("Objects sent for that", "", Target::AtMost(0.0), restart.objects as f64);
        section.add("Hub writes for that", "", Target::None, restart.writes);
    }
    rig.collect(rounds, section);
    let peak = rig.peak.max(peak_mebibytes(&rig.hub));
    Growth { first_delivery, relabellings, peak, floor_peak: floor.memory() }
}

pub fn measure_policies(rounds: u32) -> Section {
    let size = Size::new(1000, GROUPS).get();
    let shape = Shape { clusters: size, policies: size, objects_each: 2, objects_everywhere: 0 };
    let mut section = Section::new("1,000 policies, each to 100 of 1,000 simulated clusters");
    eprintln!("policies");
    let lab = Lab::start(&[]);
    let mut rig = Rig::start(&lab, shape);
    let delivery = rig.deliver();
    section.add("Policies created, to all agents (once)", "s", Target::None, delivery.time / 1000.0);
    section.add("Hub CPU for that", "s", Target::None, delivery.cpu / 1000.0);
    for round in 0..rounds {
        let edits =
            [0, 1, 2].map(|index| rig.edit(&format!("p{index}"), round, shape.clusters / GROUPS).time);
        section.add("One edit, to its 100 agents", "ms", Target::None, median(&edits));
        section.add("Hub killed, to all in step", "ms", Target::None, rig.restart().time);
    }
    section.add("Hub's peak memory", "MiB", Target::None, rig.peak.max(peak_mebibytes(&rig.hub)));
    section
}

struct Rig<'a> {
    agents: Agents,
    hub: Daemon,
    fleet: Fleet<'a>,
    shape: Shape,
    /// Longer than the hub puts off any write.
    quiet: Duration,
    /// The peak memory of the hub's earlier processes.
    peak: f64,
}

/// Times are in milliseconds.
struct Cost {
    /// Until the agents had it.
    time: f64,
    /// The length of the `Window`, over which the rest is counted.
    span: f64,
    cpu: f64,
    /// But for the benchmark's own.
    writes: f64,
}

/// How long CPU time and writes are counted.
#[derive(Clone, Copy)]
enum Window {
    UntilQuiet,
    /// On to the end of a period, as the fleet's heartbeats come in one burst in each.
    WholePeriods,
}

struct Restart {
    time: f64,
    objects: usize,
    writes: f64,
}

fn everywhere(more: Option<Value>) -> Value {
    policy(EVERYWHERE, json!({}), [core("configmaps", EVERYWHERE)].into_iter().chain(more).collect())
}

impl<'a> Rig<'a> {
    fn start(lab: &'a Lab, shape: Shape) -> Self {
        let fleet = Fleet::new(lab, "spokesync-system");
        let hub = fleet.start_hub(&[]);
        let sizes = (0..shape.policies).map(|index| (format!("p{index}"), shape.objects_each));
        let sizes = Vec::from_iter(sizes.chain([(EVERYWHERE.into(), shape.objects_everywhere)]));
        create(&lab.hub, sizes.iter().map(|(name, _)| namespace(name)));
        create(
            &lab.hub,
            sizes.iter().flat_map(|(name, size)| (0..*size).map(|index| config_map(name, index, ""))),
        );
        let quiet = Duration::from_millis(1000 + shape.clusters as u64 / 5);
        let rig = Self { agents: Agents::start(&fleet, shape.clusters), hub, fleet, shape, quiet, peak: 0.0 };
        rig.wait_for_quiet();
        rig
    }

    fn wait_for_quiet(&self) {
        wait_for_quiet([&self.fleet.lab.hub], self.quiet.as_secs_f64());
    }

    /// It is the one write that can follow a change by much longer than `quiet`.
    fn wait_for_fleet_report(&self) {
        let Shape { clusters, policies, .. } = self.shape;
        eventually(|| {
            let status = self.fleet.lab.hub.get("fleetreports/fleet")["status"].take();
            let counts_all =
                |it: &Value| it["kind"] == "BindingPolicy" && it["stats"]["running"] == policies + 1;
            let is_current = status["clusters"]["compliant"] == clusters
                && status["reconcilers"].as_array().is_some_and(|all| all.iter().any(counts_all));
            if is_current { Ok(()) } else { Err(format!("the FleetReport lags: {status}")) }
        });
    }

    fn cost(&self, window: Window, action: impl FnOnce() -> Instant) -> Cost {
        let api = &self.fleet.lab.hub;
        let written = writes(api);
        let cpu = cpu_seconds(&self.hub);
        let start = Instant::now();
        let time = milliseconds(start, action());
        self.wait_for_quiet();
        if let Window::WholePeriods = window {
            let span = PERIOD.get().mul_f64(start.elapsed().div_duration_f64(PERIOD.get()).ceil());
            sleep(span.saturating_sub(start.elapsed()));
        }
        let cpu = (cpu_seconds(&self.hub) - cpu) * 1000.0;
        let span = milliseconds(start, Instant::now());
        Cost { time, span, cpu, writes: writes(api) - written }
    }

    /// The cost of one write by the benchmark, after which agents receive this many objects in all.
    fn cost_of_write(&self, window: Window, objects: usize, write: impl FnOnce()) -> Cost {
        let goal = self.agents.tally().objects + objects;
        let cost = self.cost(window, || {
            write();
            self.agents.until(|tally| tally.objects >= goal)
        });
        assert_eq!(self.agents.tally().objects, goal, "more was sent than had changed");
        Cost { writes: cost.writes - 1.0, ..cost }
    }

    fn objects_of_a_group(&self) -> usize {
        self.shape.policies / GROUPS * self.shape.objects_each
    }

    fn deliver(&self) -> Cost {
        let Shape { clusters, policies, objects_everywhere, .. } = self.shape;
        let to_group = |index: usize| {
            let name = format!("p{index}");
            policy(&name, json!({"group": (index % GROUPS).to_string()}), json!([core("configmaps", &name)]))
        };
        let policies = (0..policies).map(to_group).chain((objects_everywhere > 0).then(|| everywhere(None)));
        let objects = clusters * (self.objects_of_a_group() + objects_everywhere);
        self.cost_of_write(Window::UntilQuiet, objects, || create(&self.fleet.lab.hub, policies))
    }

    fn edit(&self, namespace: &str, round: u32, receivers: usize) -> Cost {
        let object = config_map(namespace, 0, &format!("edit {round}"));
        self.cost_of_write(Window::UntilQuiet, receivers, || create(&self.fleet.lab.hub, [object]))
    }

    /// Moves a cluster to the next group: it loses ten policies, and gains ten.
    fn relabel(&self, index: usize) -> Cost {
        let clusters = resource("spokesync.io/v1alpha1", "WorkloadCluster");
        let name = Name::global(&Agents::name(index));
        let patch =
            Patch::Merge(json!({"metadata": {"labels": {"group": ((index + 1) % GROUPS).to_string()}}}));
        let write = || drop(block_on(self.fleet.lab.hub.kube.patch(&clusters, &name, patch)).unwrap());
        self.cost_of_write(Window::WholePeriods, self.objects_of_a_group(), write)
    }

    fn restart(&mut self) -> Restart {
        self.peak = self.peak.max(peak_mebibytes(&self.hub));
        let before = self.agents.tally();
        let written = writes(&self.fleet.lab.hub);
        let start = Instant::now();
        self.hub.kill();
        self.hub = self.fleet.start_replica(self.fleet.address, &[]);
        let end = self.agents.until(|tally| tally.completed >= before.completed + self.shape.clusters);
        self.wait_for_quiet();
        let objects = self.agents.tally().objects - before.objects;
        let writes = writes(&self.fleet.lab.hub) - written;
        Restart { time: milliseconds(start, end), objects, writes }
    }

    /// A collector sums a number that every cluster raises once in each period.
    fn collect(&self, rounds: u32, section: &mut Section) {
        let api = &self.fleet.lab.hub;
        let clusters = self.shape.clusters;
        let sum = json!({"name": "sum", "type": "SUM", "subject": "has(returned.status.pulse) ? returned.status.pulse : 0"});
        let collector = json!({
            "apiVersion": KUBESTELLAR, "kind": "StatusCollector", "metadata": {"name": "sum"}, "spec": {"combinedFields": [sum]},
        });
        create(api, [collector, deployment(EVERYWHERE)]);
        let clause = json!({"apiGroup": "apps", "resources": ["deployments"], "namespaces": [EVERYWHERE], "statusCollectors": ["sum"]});
        self.cost_of_write(Window::UntilQuiet, clusters, || create(api, [everywhere(Some(clause))]));

        let mut watcher = Watcher::start(api, resource(KUBESTELLAR, "CombinedStatus"), EVERYWHERE);
        for pulse in 1..=rounds {
            let written = api.writes("combinedstatuses");
            let cpu = cpu_seconds(&self.hub);
            let start = Instant::now();
            self.agents.pulse(pulse, PERIOD.get());
            let total = pulse as usize * clusters;
            let last_sent = self.agents.until(|tally| tally.statuses_sent >= total);
            let seen = watcher.until(|combined| {
                let sum = combined.decode::<Value>().unwrap()["results"][0]["rows"][0]["columns"][0]["float"]
                    .take();
                sum.as_str().and_then(|sum| sum.parse().ok()) == Some(total as f64)
            });
            let seconds = (seen - start).as_secs_f64();
            section.add(
                "Collector: last report, to its result",
                "ms",
                Target::AtMost(2000.0),
                milliseconds(last_sent, seen),
            );
            section.add(
                "Collector: writes",
                "a second",
                Target::AtMost(1.0),
                // A window that starts and ends with a write has one more write than gaps.
                (api.writes("combinedstatuses") - written - 1.0) / seconds,
            );
            section.add(
                "Collector: hub CPU",
                "% of a core",
                Target::None,
                (cpu_seconds(&self.hub) - cpu) / seconds * 100.0,
            );
        }
    }
}
