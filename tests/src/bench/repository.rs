//! A fleet that is run from one repository: many Deliveries, each to many simulated clusters.

use std::time::Instant;

use serde_json::json;
use spokesync_runtime::{Name, Patch};

use super::{
    Agents,
    git::{OBJECTS_IN_A_FOLDER, Renderer::Kustomize, commit, publish},
    objects::{NAMESPACE, create, resource},
    observe::{cpu_seconds, milliseconds, peak_mebibytes, wait_for_quiet, writes},
    report::{Section, Target},
    size::Size,
};
use crate::{Daemon, Fleet, Lab, Repository, block_on};

const CLUSTERS: Size<usize> = Size::new(500, 3);
const DELIVERIES: Size<usize> = Size::new(100, 3);
const QUIET: f64 = 2.0;

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("500 simulated clusters with 100 Deliveries each");
    eprintln!("repository");
    let (clusters, deliveries) = (CLUSTERS.get(), DELIVERIES.get());
    let lab = Lab::start(&[]);
    let fleet = Fleet::new(&lab, NAMESPACE);
    let hub = fleet.start_hub(&[]);
    let agents = Agents::start(&fleet, clusters);
    let (repository, _web) =
        publish(&lab, &Vec::from_iter((0..deliveries).flat_map(|it| Kustomize.folder(it, ""))));
    let mut rig = Rig { lab: &lab, hub, agents, repository };

    rig.cost(1, || create(&lab.hub, [Kustomize.delivery(0)]));
    let alone = Vec::from_iter((0..rounds).map(|round| rig.edit(&format!("alone {round}"))));
    let first =
        rig.cost(deliveries - 1, || create(&lab.hub, (1..deliveries).map(|it| Kustomize.delivery(it))));
    section.add("The other 99 Deliveries, to all (once)", "s", Target::None, first.time / 1000.0);
    section.add("Hub CPU for that", "s", Target::None, first.cpu / 1000.0);
    for (round, alone) in alone.iter().enumerate() {
        let edit = rig.edit(&format!("among many {round}"));
        let name = "A commit to one folder, against the same with one Delivery";
        section.compare(name, "ms", Target::Times(2.0), (edit.time, alone.time));
        section.add("Its renders", "", Target::AtMost(1.0), edit.renders);
        section.compare("Its hub CPU", "ms", Target::None, (edit.cpu, alone.cpu));
        section.compare("Its hub writes", "", Target::None, (edit.writes, alone.writes));

        commit(&rig.repository, &[("README.md".into(), round.to_string())]);
        let idle = rig.cost(0, || {
            rig.ask_for_fetch(&format!("r{round}"));
            lab.hub.expect(
                &format!("sources/{NAMESPACE}/git"),
                &format!("status: {{lastHandledReconcileAt: r{round}}}"),
            );
        });
        section.add("A commit to no folder: renders", "", Target::AtMost(0.0), idle.renders);
        section.add("A commit to no folder: hub CPU", "ms", Target::None, idle.cpu);
        section.add("A commit to no folder: hub writes", "", Target::None, idle.writes);
    }
    let mut peak = 0.0_f64;
    for _ in 0..rounds {
        peak = peak.max(peak_mebibytes(&rig.hub));
        let (before, started) = (rig.agents.tally(), Instant::now());
        rig.hub.kill();
        rig.hub = fleet.start_replica(fleet.address, &[]);
        let ended =
            rig.agents.until(|tally| tally.confirmations >= before.confirmations + clusters * deliveries);
        wait_for_quiet([&lab.hub], QUIET);
        section.add("Hub killed, to all in step", "s", Target::None, milliseconds(started, ended) / 1000.0);
        let sent = rig.agents.tally().objects - before.objects;
        section.add("Objects sent for that", "", Target::AtMost(0.0), sent as f64);
    }
    section.add("Hub's peak memory", "MiB", Target::AtMost(250.0), peak.max(peak_mebibytes(&rig.hub)));
    section
}

struct Rig<'a> {
    lab: &'a Lab,
    agents: Agents,
    hub: Daemon,
    repository: Repository,
}

/// `time` lasts until the agents have the objects. The rest is counted until the hub is quiet.
struct Cost {
    time: f64,
    cpu: f64,
    renders: f64,
    writes: f64,
}

impl Rig<'_> {
    /// The cost of an action after which each agent receives this many folders.
    fn cost(&self, folders: usize, action: impl FnOnce()) -> Cost {
        let counters = || [cpu_seconds(&self.hub) * 1000.0, Kustomize.runs(&self.hub), writes(&self.lab.hub)];
        let goal = self.agents.tally().objects + folders * OBJECTS_IN_A_FOLDER * CLUSTERS.get();
        let (before, started) = (counters(), Instant::now());
        action();
        let time = milliseconds(started, self.agents.until(|tally| tally.objects >= goal));
        wait_for_quiet([&self.lab.hub], QUIET);
        assert_eq!(self.agents.tally().objects, goal, "more was sent than had changed");
        let after = counters();
        let [cpu, renders, writes] = [0, 1, 2].map(|index| after[index] - before[index]);
        Cost { time, cpu, renders, writes }
    }

    /// As a webhook would.
    fn ask_for_fetch(&self, request: &str) {
        let sources = resource("spokesync.io/v1alpha1", "Source");
        let patch =
            Patch::Merge(json!({"metadata": {"annotations": {"spokesync.io/reconcile-at": request}}}));
        block_on(self.lab.hub.kube.patch(&sources, &Name::new(NAMESPACE, "git"), patch)).unwrap();
    }

    fn edit(&self, mark: &str) -> Cost {
        commit(&self.repository, &Kustomize.folder(0, mark));
        self.cost(1, || self.ask_for_fetch(mark))
    }
}
