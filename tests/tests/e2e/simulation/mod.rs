//! The real cores of hub and agent over a simulated link, clock and API servers, with crashes at any
//! step. `cluster` checks each write as it lands, and `settle` checks the end.

/// A run of one seed prints what happens.
macro_rules! trace {
    ($($line:tt)*) => {
        if crate::simulation::IS_TRACED.get() {
            println!($($line)*);
        }
    };
}

mod approvals;
mod cluster;
mod deliveries;
mod hub;
mod releases;
mod rollout;
mod stories;
mod user;

use std::{
    cell::Cell,
    collections::{BTreeSet, VecDeque},
    panic::catch_unwind,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde_json::{Value, json};
use spokesync_agent::state::Operation;
use spokesync_hub_core::{
    Input,
    clusters::{admit, agent_info},
    effects::Action,
    model::{Now, Report},
};
use spokesync_proto::{
    Sender,
    wire::{AgentFrame, HubFrame},
};
use spokesync_runtime::{RawObject, Revision, watch::WatchEvent};

use self::{
    cluster::Cluster,
    user::{POLICIES, Placed, User},
};

const CLUSTERS: [&str; 2] = ["east", "west"];
/// It is on each cluster before spokesync comes.
const ADOPTED: &str = "adopted";
const NAMES: [&str; 5] = ["a", "b", "c", "d", ADOPTED];
const KINDS_OF_STEP: usize = 10;

thread_local!(static IS_TRACED: Cell<bool> = const { Cell::new(false) });

/// Whose edits are simulated.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Policies,
    Rollouts,
    Approvals,
    Deliveries,
    Releases,
}

#[test]
fn simulation_of_policies() {
    simulate(Mode::Policies, 200);
}

#[test]
fn simulation_of_rollouts() {
    simulate(Mode::Rollouts, 100);
}

/// A success that other content overtakes, and a canary that is away at a retry.
#[test]
fn rare_seeds_of_rollouts() {
    for seed in [2890, 4444, 5872] {
        World::run(seed, Mode::Rollouts);
    }
}

#[test]
fn simulation_of_approvals() {
    simulate(Mode::Approvals, 20);
}

#[test]
fn simulation_of_deliveries() {
    simulate(Mode::Deliveries, 50);
}

#[test]
fn simulation_of_releases() {
    simulate(Mode::Releases, 20);
}

fn simulate(mode: Mode, usual_seeds: u32) {
    let seeds = std::env::var("SEEDS").unwrap_or(usual_seeds.to_string());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let mut totals = [0; 4];
    let range = first.parse().unwrap()..end.parse::<u64>().unwrap();
    IS_TRACED.set(range.end == range.start + 1);
    let mut failed = Vec::new();
    for seed in range {
        match catch_unwind(|| World::run(seed, mode)) {
            Ok(counts) => totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count),
            Err(_) => {
                println!("repeat it with `make simulate SEEDS={seed}..{}`", seed + 1);
                failed.push(seed);
            }
        }
    }
    assert_eq!(failed, [0; 0], "these seeds have failed");
    let [edits, faults, writes, rollbacks] = totals;
    println!(
        "seeds {seeds}: {edits} edits, {faults} faults, {writes} writes by agents, {rollbacks} rollbacks or undos checked"
    );
}

fn raw(object: &Value) -> RawObject {
    RawObject::parse(object.to_string()).unwrap()
}

fn listing<'a>(objects: impl Iterator<Item = &'a Value>, revision: u64) -> Vec<WatchEvent> {
    let objects: Vec<_> = objects.map(raw).collect();
    let names = objects.iter().map(|object| object.name.clone()).collect();
    let revision = Revision::of(&revision.to_string());
    objects.into_iter().map(WatchEvent::Present).chain([WatchEvent::Listed { names, revision }]).collect()
}

struct Stream {
    sender: Sender,
    down: VecDeque<HubFrame>,
    up: VecDeque<AgentFrame>,
}

struct World {
    random: Rng,
    now: Now,
    deletion_brake: u64,
    user: User,
    /// Takes the place of `user`.
    staged: Option<rollout::Staged>,
    /// Takes the place of `user` in a world of approvals.
    approver: Option<approvals::Approver>,
    /// Takes the place of `user` in a world of Deliveries.
    author: Option<deliveries::Author>,
    /// Takes the place of `user` in the world of a release.
    operator: Option<releases::Operator>,
    wanted: BTreeSet<Placed>,
    hub: hub::Side,
    clusters: [Cluster; 2],
    streams: [Option<Stream>; 2],
    /// By all agents.
    frames_received: usize,
}

impl World {
    /// Returns the numbers of edits, faults, writes and rollbacks.
    fn run(seed: u64, mode: Mode) -> [u64; 4] {
        let mut world = Self::new(seed);
        world.begin(mode);
        let mut edits = 0;
        let mut faults = 0;
        for _ in 0..3 {
            // Calm rounds reach states that stormy ones never get to.
            let storm = world.random.u32(1..8);
            // A change to a Delivery takes many more steps to arrive.
            let (steps, odds) = match mode {
                Mode::Policies | Mode::Rollouts => (600, 200),
                Mode::Approvals => (4000, 400),
                Mode::Deliveries => (3000, 800),
                Mode::Releases => (1500, 600),
            };
            for _ in 0..steps {
                match world.random.u32(..odds) {
                    // A rollout needs some peace to get past its first step.
                    0..5 if mode == Mode::Rollouts => {}
                    0..6 => {
                        edits += 1;
                        world.edit();
                    }
                    choice if choice < 6 + storm => {
                        faults += 1;
                        world.fault();
                    }
                    choice if (20..20 + odds * 3 / 100).contains(&choice) => world.recover(),
                    100..120 => world.wait(),
                    _ => {
                        let index = world.random.usize(..2);
                        let kind = world.random.usize(..KINDS_OF_STEP);
                        world.step(index, kind, true);
                    }
                }
            }
            match mode {
                Mode::Policies => world.settle(),
                Mode::Rollouts => world.settle_rollout(),
                Mode::Approvals => world.settle_approvals(),
                Mode::Deliveries => world.settle_deliveries(),
                Mode::Releases => world.settle_releases(),
            }
        }
        if mode == Mode::Releases {
            world.uninstall();
        }
        [
            edits,
            faults,
            world.clusters.iter().map(|cluster| cluster.writes).sum(),
            world.staged.map_or(0, |staged| staged.rollbacks) + world.approver.map_or(0, |user| user.undos),
        ]
    }

    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (user, wanted, hub, clusters, streams) = Default::default();
        let now = Now { instant: Instant::now(), wall: jiff::Timestamp::UNIX_EPOCH };
        let deletion_brake = random.choice([0, 1, 200]).unwrap();
        let mut world = Self {
            random,
            now,
            deletion_brake,
            user,
            staged: None,
            approver: None,
            author: None,
            operator: None,
            wanted,
            hub,
            clusters,
            streams,
            frames_received: 0,
        };
        for (name, cluster) in CLUSTERS.into_iter().zip(&mut world.clusters) {
            let spec = json!({"identity": {"clusterUID": name, "joinID": name, "publicKeySHA256": name}});
            world.hub.write(
                "workloadclusters",
                name,
                Some(json!({"metadata": {"labels": {"colour": "red"}}, "spec": spec})),
            );
            let stamps =
                json!({"spokesync.io/hub-id": "hub", "spokesync.io/created-as": "ConfigMap/shop/foreign"});
            cluster.put(
                "foreign",
                Some(
                    json!({"metadata": {"labels": {"spokesync.io/managed": "true"}, "annotations": stamps}}),
                ),
            );
            cluster.put(ADOPTED, Some(json!({})));
        }
        world
    }

    fn begin(&mut self, mode: Mode) {
        match mode {
            Mode::Policies => {
                POLICIES.iter().for_each(|name| self.user.set_policy(&mut self.hub, name, &mut self.random));
                (0..10).for_each(|_| self.edit());
            }
            Mode::Rollouts => self.begin_rollouts(),
            Mode::Approvals => self.begin_approvals(),
            Mode::Deliveries => self.begin_deliveries(),
            Mode::Releases => self.begin_releases(),
        }
    }

    fn edit(&mut self) {
        if let Some(staged) = &mut self.staged {
            return staged.edit(&mut self.hub, &mut self.random);
        }
        if let Some(approver) = &mut self.approver {
            return approver.edit(&mut self.hub, &mut self.random);
        }
        if self.operator.is_some() {
            return self.edit_release();
        }
        match &mut self.author {
            Some(author) => author.edit(&mut self.hub, &mut self.random),
            None => self.user.edit(&mut self.hub, &mut self.random),
        }
        self.account();
    }

    fn account(&mut self) {
        let wanted = match &self.author {
            Some(author) => author.wanted(&self.hub).into_keys().collect(),
            None => self.user.wanted(&self.hub),
        };
        for placed @ (cluster, name) in wanted.symmetric_difference(&self.wanted) {
            let allowance = self.clusters[usize::from(*cluster == CLUSTERS[1])]
                .allowances
                .entry(name.to_string())
                .or_default();
            allowance.is_wanted = wanted.contains(placed);
            if allowance.is_wanted {
                allowance.creations += 1;
                allowance.is_new = true;
            } else {
                allowance.removals += 1;
            }
        }
        self.wanted = wanted;
    }

    fn fault(&mut self) {
        let index = self.random.usize(..2);
        let name = self.random.choice(NAMES).unwrap();
        match self.random.u32(..if self.author.is_some() { 13 } else { 8 }) {
            8 => self.hub.git_is_down ^= true,
            12 => self.hub.failing_rounds = 1,
            9..12 => {
                let kinds = [
                    "deliveries",
                    "configmaps",
                    "workloadclusters",
                    "sources",
                    hub::CRDS,
                    "boxes",
                    "tenantgrants",
                ];
                let stalled = self.random.choice(kinds).map(String::from);
                if let Some(process) = &mut self.hub.process {
                    process.stalled = if process.stalled.is_none() { stalled } else { None };
                }
            }
            0 => {
                trace!("the hub crashes");
                // A write that is under way lands or not.
                let calls = self.hub.process.take().into_iter().flat_map(|process| process.calls);
                for call in calls {
                    if self.random.bool() {
                        self.hub.answer(call);
                    }
                }
                self.streams = Default::default();
            }
            1..4 => {
                trace!("the agent of {} crashes", CLUSTERS[index]);
                let cluster = &mut self.clusters[index];
                let calls = cluster.process.take().into_iter().flat_map(|process| process.calls);
                for call in calls {
                    if self.random.bool() {
                        cluster.land(call, true);
                    }
                }
                self.cut(index);
            }
            4..6 => self.cut(index),
            6 => self.clusters[index].edit_by_hand(name),
            // Until the agent has put a slow object back, a check would be right to pass.
            _ if self.is_slow(self.clusters[index].objects.get(name).into_iter()) => {}
            _ => self.clusters[index].delete_by_hand(name),
        }
    }

    fn cut(&mut self, index: usize) {
        if self.streams[index].take().is_some() {
            trace!("{} is cut off", CLUSTERS[index]);
            self.tell_hub(Input::Disconnected(CLUSTERS[index].parse().unwrap()));
        }
    }

    /// Starts one of the processes or streams, if it is down.
    fn recover(&mut self) {
        let index = self.random.usize(..2);
        let what = self.random.u32(..3);
        self.bring_up(index, what);
    }

    fn bring_up(&mut self, index: usize, what: u32) {
        match (what, &mut self.hub.process, &mut self.clusters[index].process) {
            (0, None, _) => self.hub.start(self.deletion_brake, self.now),
            (1, _, None) => self.clusters[index].start(self.random.u64(..), self.now.instant),
            (2, Some(hub), Some(agent)) if hub.core.is_warm() && self.streams[index].is_none() => {
                trace!("{} connects", CLUSTERS[index]);
                let hello =
                    agent.core.open_stream(self.now.instant, self.now.wall.as_second()).hello.unwrap();
                hub.desired_states.remove(CLUSTERS[index]);
                self.streams[index] =
                    Some(Stream { sender: Sender::new(&hello), down: VecDeque::new(), up: VecDeque::new() });
                let agent = agent_info(&hello);
                self.tell_hub(Input::Connected(CLUSTERS[index].parse().unwrap(), agent));
            }
            _ => {}
        }
    }

    fn wait(&mut self) {
        let pause = Duration::from_millis(self.random.choice([10, 100, 500, 1000, 3000]).unwrap());
        self.pass(pause);
    }

    fn pass(&mut self, pause: Duration) {
        self.now.instant += pause;
        self.now.wall += pause;
        self.hub.poll(self.now);
        self.clusters.iter_mut().for_each(|cluster| cluster.poll(self.now.instant));
    }

    fn tell_hub(&mut self, input: Input) {
        self.hub
            .process
            .iter_mut()
            .zip([input])
            .for_each(|(process, input)| process.core.handle(input, self.now));
        self.hub.poll(self.now);
    }

    /// Moves one message. Returns `None` if there is none of that kind.
    fn step(&mut self, index: usize, kind: usize, may_lose: bool) -> Option<()> {
        let cluster = &mut self.clusters[index];
        let name = CLUSTERS[index];
        match kind {
            0 => self.hub.deliver_events(&mut self.random, self.now)?,
            9 => {
                let fetched = take_any(&mut self.hub.process.as_mut()?.fetches, &mut self.random)?;
                self.tell_hub(fetched);
            }
            1 => {
                let call = take_any(&mut self.hub.process.as_mut()?.calls, &mut self.random)?;
                let inputs = match call {
                    hub::Call::Action(Action::Render(job)) if job.cluster.is_some() => {
                        vec![self.render_for_a_cluster(*job)]
                    }
                    hub::Call::Action(Action::Measure(job)) => vec![self.measure(*job)],
                    call => self.hub.answer(call),
                };
                inputs.into_iter().for_each(|input| self.tell_hub(input));
            }
            2 => {
                let stream = self.streams[index].as_mut().filter(|stream| stream.down.is_empty())?;
                let (desired, orders) = self.hub.process.as_mut()?.desired_states.remove(name)?;
                let update = stream.sender.update(&desired, &orders);
                stream.down.extend(update.frames);
                let units = update.withdrawn.into_iter().map(|id| (id, None)).collect();
                self.tell_hub(Input::Reported(name.parse().unwrap(), Report { units, ..Report::default() }));
            }
            3 => {
                let process = cluster.process.as_mut()?;
                let frame = self.streams[index].as_mut()?.down.pop_front()?;
                trace!("{name} receives {frame:?}");
                self.frames_received += 1;
                process.core.receive(frame, self.now.instant).unwrap();
            }
            4 => self.streams[index].as_mut()?.up.push_back(cluster.process.as_mut()?.core.take_report()?),
            5 => {
                let stream = self.streams[index].as_mut()?;
                let frame = stream.up.pop_front()?;
                trace!("{name} reports {frame:?}");
                let report = admit(frame, &stream.sender).unwrap();
                self.tell_hub(Input::Reported(name.parse().unwrap(), report));
            }
            6 => {
                let call = take_any(&mut cluster.process.as_mut()?.calls, &mut self.random)?;
                if let spokesync_agent::state::Action::Run(Operation { key, task, .. }) = &call {
                    trace!("{name} writes {key}: {:.150}", format!("{task:?}"));
                }
                let answer = cluster.land(call, may_lose && self.random.u32(..20) == 0);
                cluster.process.as_mut()?.answers.extend(answer);
            }
            _ => {
                let process = cluster.process.as_mut()?;
                let input = if kind == 7 {
                    process.events.pop_front()
                } else {
                    take_any(&mut process.answers, &mut self.random)
                };
                process.core.handle(input?, self.now.instant);
            }
        }
        self.allow_for_a_rollback();
        self.clusters[index].poll(self.now.instant);
        self.staged.iter().for_each(|staged| staged.check(&self.clusters));
        self.approver.iter().for_each(|approver| approver.check(&self.hub, &self.clusters));
        Some(())
    }

    fn run_to_rest(&mut self) {
        let is_quiet = (0..1000)
            .any(|_| (0..2 * KINDS_OF_STEP).filter_map(|n| self.step(n % 2, n / 2, false)).count() == 0);
        assert!(is_quiet, "it never comes to rest");
    }

    /// Ends all faults, and confirms what the brake holds.
    fn calm_down(&mut self) {
        trace!("all faults end");
        self.hub.process.iter_mut().for_each(|process| process.stalled = None);
        for pause in [0, 0, 1, 1, 1, 35, 1, 1, 35, 1, 1, 1, 1, 1, 11, 1] {
            self.pass(Duration::from_secs(pause));
            self.wait();
            for name in CLUSTERS {
                let cluster = self.hub.store.get("workloadclusters", name).unwrap();
                let held = cluster["status"]["heldDeletions"]["id"].clone();
                if held.is_string()
                    && held != cluster["metadata"]["annotations"]["spokesync.io/confirm-deletions"]
                {
                    self.hub.write(
                        "workloadclusters",
                        name,
                        Some(json!({"metadata": {"annotations": {"spokesync.io/confirm-deletions": held}}})),
                    );
                }
            }
            (0..6).for_each(|n| self.bring_up(n % 2, n as u32 / 2));
            self.run_to_rest();
        }
    }

    /// Expects each cluster to come to be as wanted.
    fn settle(&mut self) {
        while let Some(name) = User::invalid_policy(&self.hub) {
            self.user.set_policy(&mut self.hub, name, &mut self.random);
            self.account();
        }
        self.calm_down();
        for (cluster_name, cluster) in CLUSTERS.into_iter().zip(&mut self.clusters) {
            for name in NAMES {
                let wanted = if self.wanted.contains(&(cluster_name, name)) {
                    self.hub.store.get("configmaps", name)
                } else {
                    None
                };
                let managed = cluster.objects.get(name).filter(|object| {
                    name != ADOPTED || object["metadata"]["labels"]["spokesync.io/managed"] == "true"
                });
                assert_eq!(
                    managed.map(|object| &object["data"]),
                    wanted.map(|object| &object["data"]),
                    "{name} on {cluster_name}"
                );
            }
            cluster
                .allowances
                .values_mut()
                .for_each(|allowance| (allowance.removals, allowance.creations) = (0, 0));
        }
        for policy in POLICIES.iter().filter_map(|name| self.hub.store.get("bindingpolicies", name)) {
            let summary = &policy["status"]["summary"];
            assert!(
                summary.is_object() && summary["upToDate"] == summary["clusters"],
                "{}",
                policy["status"]
            );
        }
        self.user.settled(&self.hub);
    }
}

fn take_any<T>(items: &mut Vec<T>, random: &mut Rng) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(random.usize(..items.len())))
}
