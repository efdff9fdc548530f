//! Tests of the gate in a small simulated fleet, which records what really happened on each cluster.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use proptest::{prelude::*, strategy::Strategy as _, test_runner::RngSeed};
use spokesync_api::{
    Admission, AdmissionPhase, CheckProgress, GivenApproval, Revision, RolloutSpec, RolloutState,
    RolloutStatus, names::ClusterName,
};
use spokesync_proto::{
    Digest,
    wire::{staging::Gate, unit_report::Reversion},
};
use spokesync_runtime::Labels;

use super::{
    Strategy,
    decider::{Candidate, DecisionInput, Eligibility},
    decision::{Decision, decide, suspended},
    gate::{RolloutGate, admission_of, fingerprint},
    trials::Trial,
};
use crate::model::testing::yaml;

const STEPS: &str = "steps: [{name: first, clusterSelectors: []}, {name: second, clusterSelectors: []}]";

/// The first step has a check and a soak, and the second needs an approval.
const GUARDED_STEPS: &str = "steps: [
    {name: first, clusterSelectors: [], soak: 10s,
     checks: [{name: fast, prometheus: {url: 'http://p', query: up, passIf: 'true', count: 2, failureLimit: 1}}]},
    {name: second, clusterSelectors: [], approval: {}}]";

fn compile(spec: &str) -> Result<Strategy, Vec<String>> {
    Strategy::compile(&serde_json::from_value::<RolloutSpec>(yaml(&format!("{{{spec}}}"))).unwrap())
}

fn digest(content: u32) -> Digest {
    Digest::of(content.to_string())
}

struct Cluster {
    name: ClusterName,
    step: usize,
    target: u32,
    /// The content that the cluster last reported to the hub.
    content: Option<u32>,
    healthy_since: Option<Timestamp>,
    is_connected: bool,
    lost_at: Option<Timestamp>,
    /// The hub knows the cluster's target.
    is_rendered: bool,
    /// When the gate let a revision through that the cluster has not yet been healthy with, if the cluster was healthy
    /// before.
    at_risk_since: Option<Timestamp>,
    /// The contents with which the cluster has stayed healthy for long enough.
    proved: Vec<u32>,
    /// The measurements of the cluster's turn, as the hub has them in memory.
    trial: Option<Trial>,
    /// The contents with which a measurement has passed on the cluster.
    passed: Vec<u32>,
}

struct World {
    strategy: Strategy,
    clusters: Vec<Cluster>,
    revision: u32,
    request: String,
    stored: Option<RolloutStatus>,
    now: Timestamp,
    history: Vec<Revision>,
    /// The target of each cluster in each revision, by the revision's number.
    targets: BTreeMap<i64, Vec<u32>>,
    /// The revision that the targets are from, if that is in the history.
    in_effect: Option<i64>,
    is_undo: bool,
    /// The clusters that the last decision has asked to be measured.
    on_trial: Vec<String>,
}

impl World {
    /// Each letter of `steps` is a cluster, and spaces separate the steps. All clusters are healthy with content 0, and
    /// are to get 1.
    fn new(steps: &str, spec: &str) -> Self {
        let now = Timestamp::from_second(1000).unwrap();
        let names = steps
            .split(' ')
            .enumerate()
            .flat_map(|(step, names)| names.chars().map(move |name| (step, name)));
        let cluster = |(step, name): (usize, char)| Cluster {
            name: name.to_string().parse().unwrap(),
            step,
            target: 1,
            content: Some(0),
            healthy_since: Some(Timestamp::UNIX_EPOCH),
            is_connected: true,
            lost_at: None,
            is_rendered: true,
            at_risk_since: None,
            proved: Vec::new(),
            trial: None,
            passed: Vec::new(),
        };
        let mut clusters = Vec::from_iter(names.map(cluster));
        clusters.sort_by_key(|cluster| cluster.name.clone());
        let steps = if spec.starts_with("steps") { "" } else { &format!("{STEPS},") };
        Self {
            strategy: compile(&format!("{steps} progressDeadline: 60s, {spec}")).unwrap(),
            clusters,
            revision: 1,
            request: String::new(),
            stored: None,
            now,
            history: Vec::new(),
            targets: BTreeMap::new(),
            in_effect: None,
            is_undo: false,
            on_trial: Vec::new(),
        }
    }

    fn gate(&self, cluster: &Cluster) -> Gate {
        RolloutGate { stored: self.stored.clone(), salt: String::new() }
            .for_cluster(&cluster.name, cluster.is_rendered.then(|| digest(cluster.target)))
            .staging(None)
            .gate()
    }

    /// Stores the next decision, and returns the clusters whose gate is then open.
    fn decide(&mut self) -> String {
        let candidate = |cluster: &'_ Cluster| Candidate {
            name: "",
            step: cluster.step,
            target: cluster.is_rendered.then(|| fingerprint(digest(cluster.target), "")),
            lost_at: if cluster.is_connected { None } else { cluster.lost_at },
            content: cluster.content.map(|content| fingerprint(digest(content), "")),
            healthy_since: cluster.healthy_since,
            is_en_route: false,
            unhealthy_reason: "it is ill".into(),
            eligibility: if !cluster.is_connected || !cluster.is_rendered {
                Eligibility::Away("is not connected")
            } else if cluster.healthy_since.is_none() {
                Eligibility::Unhealthy
            } else {
                Eligibility::Ready
            },
            reversion: Reversion::NotAsked,
            is_a_newcomer: false,
            lacks_content: cluster.is_connected && cluster.content.is_none(),
            has_failed_hook: false,
            trial: None,
        };
        let clusters = &Vec::from_iter(self.clusters.iter().map(|cluster| Candidate {
            name: cluster.name.as_str(),
            trial: cluster.trial.as_ref(),
            ..candidate(cluster)
        }));
        let strategy = if self.is_undo { &self.strategy.for_undo() } else { &self.strategy };
        let revision = self.revision.to_string();
        let revision = self.clusters.iter().any(|cluster| cluster.is_rendered).then_some(&*revision);
        let history = &self.history;
        let in_effect = history.iter().find(|revision| Some(revision.number) == self.in_effect);
        let input = DecisionInput {
            strategy,
            revision,
            request: &self.request,
            clusters,
            history,
            in_effect,
            now: self.now,
        };
        let Decision { status, on_trial, .. } = decide(self.stored.as_ref(), &input);
        self.on_trial = on_trial;
        self.stored = serde_json::from_value(serde_json::json!(status)).unwrap();
        assert_eq!(self.stored, Some(status), "it would be written again and again");
        let open = self.clusters.iter().filter(|cluster| self.gate(cluster) == Gate::Open);
        open.map(|cluster| cluster.name.as_str()).collect()
    }

    fn status(&self) -> &RolloutStatus {
        self.stored.as_ref().unwrap()
    }

    fn each(&mut self, names: &str, change: impl Fn(&mut Cluster)) -> &mut Self {
        self.clusters.iter_mut().filter(|cluster| names.contains(cluster.name.as_str())).for_each(change);
        self
    }

    fn report(&mut self, names: &str, content: u32, is_healthy: bool) -> &mut Self {
        let now = self.now;
        self.each(names, |cluster| {
            let since = if cluster.content == Some(content) { cluster.healthy_since } else { None };
            cluster.content = Some(content);
            cluster.is_connected = true;
            cluster.healthy_since = if is_healthy { since.or(Some(now)) } else { None };
        })
    }

    fn cut(&mut self, names: &str) -> &mut Self {
        self.each(names, |cluster| {
            cluster.is_connected = false;
            cluster.healthy_since = None;
        })
    }

    fn wait(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self
    }

    fn edit(&mut self, content: u32) -> &mut Self {
        self.revision += 1;
        for cluster in &mut self.clusters {
            cluster.target = content;
        }
        self.in_effect = None;
        self.is_undo = false;
        self
    }

    /// Makes a revision of the targets, unless they are one.
    fn record(&mut self) -> &mut Self {
        if self.in_effect.is_none() {
            let number = self.history.len() as i64 + 1;
            let fields =
                format!("{{number: {number}, time: '{}', digest: '', result: Progressing}}", self.now);
            self.history.insert(0, yaml(&fields));
            self.targets.insert(number, self.clusters.iter().map(|cluster| cluster.target).collect());
            self.in_effect = Some(number);
        }
        self
    }

    fn approve(&mut self, number: i64) -> &mut Self {
        for revision in self.history.iter_mut().filter(|revision| revision.number == number) {
            let time = revision.time.clone();
            revision.approvals.push(GivenApproval {
                step: "second".into(),
                approver: "someone".into(),
                lapsed: false,
                time,
            });
        }
        self
    }

    fn undo(&mut self, number: i64) -> &mut Self {
        for (cluster, target) in self.clusters.iter_mut().zip(&self.targets[&number]) {
            cluster.target = *target;
        }
        self.revision += 1;
        self.in_effect = Some(number);
        self.is_undo = true;
        self
    }

    /// Makes one measurement on each of these clusters, if it is on trial.
    fn measure(&mut self, names: &str, passes: bool) -> &mut Self {
        let on_trial = |cluster: &&mut Cluster| self.on_trial.contains(&cluster.name.to_string());
        let named = self.clusters.iter_mut().filter(|cluster| names.contains(cluster.name.as_str()));
        for cluster in named.filter(on_trial) {
            let admission = admission_of(self.stored.as_ref().unwrap(), cluster.name.as_str()).unwrap();
            let running = cluster.trial.take().filter(|trial| trial.is_of(admission));
            let mut progress = running.map_or(admission.checks.clone(), |trial| trial.progress);
            progress.resize(1, CheckProgress { name: "fast".into(), ..CheckProgress::default() });
            progress[0].passed += i64::from(passes);
            progress[0].failed += i64::from(!passes);
            cluster.passed.extend(cluster.content.filter(|_| passes));
            cluster.trial = Some(Trial {
                turn: (admission.content.clone(), admission.since.clone()),
                progress,
                causes: [("fast".into(), "it is slow".into())].into(),
                queries: Vec::new(),
                subject: (cluster.name.clone(), String::new()),
                baseline: Vec::new(),
            });
        }
        self
    }
}

#[test]
fn steps_open_in_order_and_clusters_go_by_name_within_the_budget() {
    let mut world = World::new("z abcde f", "maxUnavailable: 50%, minReadyDuration: 10s");
    assert_eq!(world.decide(), "z");
    assert_eq!(world.wait(20).decide(), "z", "its health is of the old content");
    assert_eq!(world.report("z", 1, true).wait(9).decide(), "z");
    assert_eq!(world.report("z", 1, false).report("z", 1, true).wait(9).decide(), "z");
    assert_eq!(world.wait(1).decide(), "ab");
    assert_eq!(world.report("b", 1, true).wait(10).decide(), "ac");
    assert_eq!(world.report("ac", 1, true).wait(10).decide(), "de");
    assert_eq!(world.report("de", 1, true).wait(10).decide(), "f");
    assert_eq!((world.status().step.as_str(), world.status().cycle), ("(rest)", 0));
    assert_eq!(world.report("f", 1, true).wait(10).decide(), "");
    let done = world.status().clone();
    assert_eq!((done.state, done.updated, done.cycle), (RolloutState::Complete, 7, 1));
    world.wait(1000).decide();
    assert_eq!(world.status(), &done);
}

#[test]
fn the_unhealthy_need_no_budget_and_the_absent_catch_up_but_a_step_needs_one_success() {
    let mut world = World::new("ab cde", "maxUnavailable: 1");
    assert_eq!(world.cut("ab").report("e", 0, false).wait(500).decide(), "");
    assert!(world.status().message.contains("skipped for now: a, b (a is not connected)"));
    assert_eq!(world.report("b", 0, true).decide(), "b");
    assert_eq!(world.report("b", 1, true).decide(), "ce");
    assert_eq!(world.cut("b").report("ce", 1, true).decide(), "d");
    world.report("d", 1, true).decide();
    assert_eq!(world.status().state, RolloutState::Complete);
    assert_eq!(world.report("a", 0, true).decide(), "a");
}

#[test]
fn a_halt_comes_one_failure_past_the_limit_and_lifts_on_recovery_a_retry_or_other_content() {
    let halted = || {
        let mut world = World::new("abc d", "maxUnavailable: 1, maxFailures: 1");
        world.decide();
        assert_eq!(world.report("a", 1, false).wait(59).decide(), "a");
        assert_eq!(world.wait(1).decide(), "ab");
        assert_eq!(world.cut("b").wait(60).decide(), "ab");
        assert_eq!((world.status().state, world.status().failed), (RolloutState::Halted, 2));
        assert_eq!(world.status().message, "a and 1 more have failed: it is ill");
        world
    };
    assert_eq!(halted().report("b", 1, true).decide(), "ac");
    assert_eq!(halted().edit(2).decide(), "ac");

    let mut world = halted();
    world.request = "now".into();
    assert_eq!((world.decide().as_str(), world.status().state), ("ab", RolloutState::Progressing));

    let mut world = halted();
    world.clusters.drain(..2);
    assert_eq!((world.decide().as_str(), world.status().state), ("", RolloutState::Halted));
}

#[test]
fn a_step_whose_clusters_have_all_failed_stops_the_rollout_within_the_limit_too() {
    let mut world = World::new("a b", "maxFailures: 5");
    world.decide();
    world.wait(60).decide();
    assert_eq!(world.status().state, RolloutState::Halted);
}

#[test]
fn a_rollback_stands_through_recovery_and_through_inputs_that_change_no_content() {
    let mut world = World::new("a b", "onFailure: Rollback");
    world.decide();
    world.wait(60).decide();
    assert_eq!(world.report("a", 1, true).edit(1).decide(), "");
    assert!(world.clusters.iter().all(|cluster| world.gate(cluster) == Gate::Revert));
    assert_eq!(world.report("a", 0, true).edit(2).decide(), "a");
    assert_eq!(world.status().cycle, 0, "agents must go on keeping what they had before both");
}

#[test]
fn a_target_that_is_not_known_neither_completes_a_rollout_nor_ends_a_failure() {
    let mut world = World::new("abc", "maxUnavailable: 1, onFailure: Rollback");
    world.decide();
    world.report("a", 1, true).each("abc", |cluster| cluster.is_rendered = false).decide();
    assert_eq!(world.each("abc", |cluster| cluster.is_rendered = true).decide(), "b");
    world.report("b", 1, true).each("abc", |cluster| cluster.is_rendered = false).decide();
    assert_eq!((world.status().state, world.status().cycle), (RolloutState::Progressing, 0));

    assert_eq!(world.each("abc", |cluster| cluster.is_rendered = true).decide(), "c");
    world.cut("c").wait(60).decide();
    world.report("ab", 0, true).each("c", |cluster| cluster.is_rendered = false).edit(1).decide();
    assert_eq!(world.status().state, RolloutState::RolledBack);
    world.request = "now".into();
    assert_eq!(world.decide(), "a");
}

#[test]
fn a_retry_judges_a_cluster_anew_that_could_not_go_back() {
    let mut world = World::new("ab", "maxUnavailable: 1, onFailure: Rollback");
    world.decide();
    world.report("a", 1, false).wait(60).decide();
    world.request = "now".into();
    assert_eq!((world.decide().as_str(), world.status().updated), ("a", 0));
    world.wait(60).decide();
    assert_eq!(world.status().state, RolloutState::RolledBack);
}

#[test]
fn a_link_that_breaks_late_in_a_long_soak_has_half_a_minute_to_return() {
    let mut world = World::new("a b", "minReadyDuration: 1h");
    world.decide();
    let lost_at = Some(world.report("a", 1, true).wait(2400).now);
    world.cut("a").each("a", |cluster| cluster.lost_at = lost_at).wait(29).decide();
    assert_eq!(world.status().failed, 0);
    world.wait(1).decide();
    assert_eq!(world.status().failed, 1);
}

#[test]
fn a_pause_admits_nobody_and_the_time_of_a_suspension_does_not_count() {
    let mut world = World::new("a b", "paused: true");
    assert_eq!(world.edit(2).edit(3).decide(), "");
    world.strategy.is_paused = false;
    assert_eq!(world.decide(), "a");
    world.stored = world.stored.as_ref().map(suspended);
    assert_eq!((world.wait(600).decide().as_str(), world.status().failed), ("a", 0));
}

/// A world whose canary has passed its check with the content 1, and has soaked.
fn past_the_canary() -> World {
    let mut world = World::new("a bc d", GUARDED_STEPS);
    assert_eq!(world.record().decide(), "a");
    assert_eq!(world.report("a", 1, true).wait(600).decide(), "a", "no measurement is no pass");
    assert_eq!(world.measure("a", true).measure("a", false).decide(), "a");
    assert_eq!(world.measure("a", true).decide(), "");
    world.wait(9).decide();
    assert_eq!((world.status().state, world.status().step.as_str()), (RolloutState::Progressing, "first"));
    assert_eq!((world.wait(1).decide().as_str(), world.status().state), ("", RolloutState::AwaitingApproval));
    world
}

#[test]
fn an_approval_is_for_one_revision_and_guards_the_later_steps_too() {
    assert_eq!(past_the_canary().approve(1).decide(), "b");
    assert_eq!(past_the_canary().cut("bc").wait(600).decide(), "");

    let mut world = past_the_canary();
    assert_eq!(world.edit(2).record().approve(1).decide(), "a");
    world.report("a", 2, true).decide();
    world.measure("a", true).measure("a", true).decide();
    assert_eq!(world.wait(10).decide(), "");
    assert_eq!(world.status().awaiting.as_ref().map(|awaiting| awaiting.revision), Some(2));

    world.each("c", |cluster| cluster.content = None).decide();
    let newcomers = world.status().newcomers.iter().map(|it| (it.cluster.as_str(), it.revision));
    assert_eq!(Vec::from_iter(newcomers), [("c", 1)]);
    assert_eq!(world.undo(1).decide(), "abcd", "an undo waits for no check and no step");
}

#[test]
fn a_failed_check_stands_although_the_cluster_is_healthy() {
    let mut world = World::new("a b", GUARDED_STEPS);
    world.record().approve(1).decide();
    world.report("a", 1, true).decide();
    world.measure("a", false).measure("a", false).decide();
    assert_eq!(world.status().message, "a has failed: check fast has failed: it is slow");
    assert_eq!((world.wait(600).decide().as_str(), world.status().state), ("a", RolloutState::Halted));
    world.request = "now".into();
    world.decide();
    assert_eq!((world.status().state, &world.on_trial[..]), (RolloutState::Progressing, &["a".into()][..]));
}

#[test]
fn a_spec_that_makes_no_sense_names_each_fault() {
    let window = |more: &str| format!("windows: [{{clusterSelectors: [], duration: 1h, {more}}}]");
    for (spec, fault) in [
        ("maxUnavailable: 101%".into(), "maxUnavailable: \"101%\" is neither"),
        ("maxUnavailable: '5'".into(), "maxUnavailable"),
        ("maxFailures: -1".into(), "maxFailures: -1"),
        ("progressDeadline: 0s".into(), "progressDeadline"),
        (STEPS.replace("second", "first"), "steps[1]: another step is named first"),
        (GUARDED_STEPS.replace("'true'", "'result <'"), "steps[0].checks[0].prometheus: passIf"),
        (GUARDED_STEPS.replace("url: 'http://p',", ""), "either url or service"),
        (window("schedule: '61 * * * *'"), "windows[0].schedule"),
        (window("schedule: '0 0 2 * * *'"), "five fields"),
        (window("schedule: ''"), "five fields"),
        (window("schedule: 'é * * * *'"), "five fields"),
        (window("schedule: '*/0 * * * *'"), "five fields"),
        (window("schedule: '0 0 30 2 *'"), "there is no such day"),
        (window("schedule: '@daily', timeZone: Oslo"), "timeZone: \"Oslo\""),
        (window("schedule: '@daily', timeZone: ../../etc/passwd"), "timeZone"),
        (window("schedule: '@daily', timeZone: Etc/Unknown"), "timeZone"),
        (window("schedule: '@daily'").replace("1h", "0s"), "never be open"),
    ] {
        let errors = compile(&spec).err().unwrap();
        assert!(errors.len() == 1 && errors[0].contains(fault), "{spec}: {errors:?}");
    }
}

#[test]
fn a_window_follows_its_time_zone_across_changes_of_the_clocks() {
    let spec =
        "windows: [{clusterSelectors: [{}], schedule: '30 2 * * *', duration: 1h, timeZone: Europe/Oslo},
                          {clusterSelectors: [{matchLabels: {a: b}}], schedule: '* * * * *', duration: 1h}]";
    let strategy = compile(spec).unwrap();
    let at = |time: &str| format!("2026-{time}:00Z").parse::<Timestamp>().unwrap();
    for (now, opening) in [
        ("03-28T01:29", Some("03-28T01:30")),
        ("03-28T01:30", None),
        ("03-28T02:29", None),
        // That night has no 02:30, so it opens when the clocks have jumped.
        ("03-28T02:30", Some("03-29T01:00")),
        ("03-29T01:59", None),
        ("03-29T02:00", Some("03-30T00:30")),
        // That night has two, and it opens at the first, for one real hour.
        ("10-25T00:29", Some("10-25T00:30")),
        ("10-25T01:29", None),
        ("10-25T01:30", Some("10-26T01:30")),
        ("10-25T02:10", Some("10-26T01:30")),
    ] {
        assert_eq!(strategy.closed_until(at(now))(&Labels::default()), opening.map(at), "at {now}");
    }
    assert_eq!(
        strategy.closed_until(at("06-01T12:00"))(&Labels::from_iter([("a".into(), "b".into())])),
        None
    );
}

#[derive(Clone, Debug)]
enum Event {
    Decide,
    /// The cluster takes what its gate allows, and reports.
    Report(usize, bool),
    Disconnect(usize),
    Edit(u32),
    EditOne(usize, u32),
    Wait(u64),
    Restart,
    Retry,
    Pause(bool),
    Record,
    /// Approves the revision that is this many before the newest.
    Approve(usize),
    /// Goes back to the revision that is this many before the newest.
    Undo(usize),
    Measure(usize, bool),
}

fn event() -> impl proptest::strategy::Strategy<Value = Event> {
    prop_oneof![
        12 => Just(Event::Decide),
        20 => (0..9usize, prop::bool::weighted(0.9)).prop_map(|(index, is_healthy)| Event::Report(index, is_healthy)),
        2 => (0..9usize).prop_map(Event::Disconnect),
        1 => (0..4u32).prop_map(Event::Edit),
        1 => (0..9usize, 0..4u32).prop_map(|(index, content)| Event::EditOne(index, content)),
        5 => prop::sample::select(vec![1, 5, 5, 30]).prop_map(Event::Wait),
        1 => Just(Event::Restart),
        1 => Just(Event::Retry),
        1 => prop::bool::weighted(0.2).prop_map(Event::Pause),
    ]
}

fn guarded_event() -> impl proptest::strategy::Strategy<Value = Event> {
    prop_oneof![
        44 => event(),
        4 => Just(Event::Record),
        1 => (0..2usize).prop_map(Event::Approve),
        1 => (1..12usize).prop_map(Event::Undo),
        10 => (0..2usize, prop::bool::weighted(0.9)).prop_map(|(index, passes)| Event::Measure(index, passes)),
    ]
}

impl World {
    fn undergo(&mut self, event: Event) {
        let name = |index: usize| self.clusters[index].name.to_string();
        match event {
            Event::Decide if self.strategy.steps[1].needs_approval => self.decide_and_check_the_guards(),
            Event::Decide => self.decide_and_check(),
            Event::Report(index, is_healthy) => {
                let cluster = &self.clusters[index];
                let content = match self.gate(cluster) {
                    Gate::Open => cluster.target,
                    Gate::Closed => cluster.content.unwrap_or(0),
                    Gate::Revert => 0,
                };
                self.report(&name(index), content, is_healthy);
            }
            Event::Disconnect(index) => drop(self.cut(&name(index))),
            Event::Edit(content) => drop(self.edit(content)),
            Event::EditOne(index, content) => {
                self.clusters[index].target = content;
                self.in_effect = None;
                self.is_undo = false;
            }
            Event::Record => drop(self.record()),
            Event::Approve(back) => drop(self.approve(self.history.len() as i64 - back as i64)),
            Event::Undo(back) if back < self.history.len() => drop(self.undo(self.history[back].number)),
            Event::Undo(_) => {}
            Event::Measure(index, passes) => drop(self.measure(&name(index), passes)),
            Event::Wait(seconds) => drop(self.wait(seconds)),
            Event::Restart => {
                for cluster in &mut self.clusters {
                    cluster.trial = None;
                    if !cluster.is_connected {
                        cluster.content = None;
                    }
                    cluster.healthy_since = cluster.healthy_since.map(|_| self.now);
                }
            }
            Event::Retry => self.request.push('!'),
            Event::Pause(is_paused) => self.strategy.is_paused = is_paused,
        }
        for cluster in &mut self.clusters {
            if cluster.healthy_since.is_some_and(|since| since + self.strategy.min_ready <= self.now) {
                cluster.proved.extend(cluster.content);
            }
        }
    }

    fn decide_and_check_the_guards(&mut self) {
        let was_open = Vec::from_iter(self.clusters.iter().map(|cluster| self.gate(cluster) == Gate::Open));
        self.decide();
        for (index, cluster) in self.clusters.iter().enumerate() {
            if cluster.step == 0
                || self.gate(cluster) != Gate::Open
                || cluster.content == Some(cluster.target)
            {
                continue;
            }
            let mut approved = self.history.iter().filter(|revision| revision.is_approved_for("second"));
            assert!(
                approved.any(|revision| self.targets[&revision.number][index] == cluster.target),
                "{} gets what nobody has approved",
                cluster.name
            );
            let mut canaries = self.clusters.iter().filter(|other| other.step == 0);
            assert!(
                was_open[index] || self.is_undo || canaries.any(|other| other.passed.contains(&other.target)),
                "{} gets what has passed no check",
                cluster.name
            );
        }
    }

    fn decide_and_check(&mut self) {
        let before = self.stored.clone().unwrap_or_default();
        let given = |status: &RolloutStatus, cluster: &Cluster| {
            let admission = admission_of(status, cluster.name.as_str());
            let admission = admission.filter(|admission| admission.phase != AdmissionPhase::Succeeded);
            admission.map(|admission| admission.content.clone())
        };
        self.decide();
        let after = self.status().clone();
        let now = self.now;
        let is_admitted = |cluster: &Cluster| {
            given(&after, cluster).is_some() && given(&after, cluster) != given(&before, cluster)
        };

        let admitted = self.clusters.iter().filter(|cluster| is_admitted(cluster));
        for cluster in admitted.filter(|cluster| cluster.content != Some(cluster.target)) {
            assert!(!self.strategy.is_paused && !after.state.has_failed());
            for step in 0..cluster.step {
                let mut earlier = self.clusters.iter().filter(|other| other.step == step);
                let has_failed = |other: &Cluster| {
                    admission_of(&after, other.name.as_str())
                        .is_some_and(|admission| admission.phase == AdmissionPhase::Failed)
                };
                let is_behind = |other: &&Cluster| {
                    other.content != Some(other.target) && !other.proved.contains(&other.target)
                };
                assert!(
                    earlier.clone().filter(is_behind).all(|other| !other.is_connected || has_failed(other)),
                    "{} is early",
                    cluster.name
                );
                assert!(
                    earlier.any(|other| other.proved.contains(&other.target)),
                    "step {step} has no success"
                );
            }
        }
        for cluster in &mut self.clusters {
            let has_proved_it = cluster
                .healthy_since
                .is_some_and(|since| since + self.strategy.min_ready <= now)
                && cluster.content.map(|content| fingerprint(digest(content), "")) == given(&before, cluster);
            let is_over = |since: &mut Timestamp| {
                has_proved_it
                    || *since + self.strategy.deadline <= now
                    || after.state == RolloutState::RolledBack
            };
            cluster.at_risk_since.take_if(is_over);
            if is_admitted(cluster)
                && (cluster.at_risk_since.is_some()
                    || cluster.healthy_since.is_some()
                        && cluster.content != Some(cluster.target)
                        && given(&before, cluster).is_none())
            {
                cluster.at_risk_since = Some(now);
            }
        }
        for step in 0..3 {
            let in_step = || self.clusters.iter().filter(|cluster| cluster.step == step);
            let at_risk = in_step().filter(|cluster| cluster.at_risk_since.is_some()).count();
            assert!(
                at_risk <= self.strategy.max_unavailable.of(in_step().count()).max(1),
                "step {step} is over its budget"
            );
        }
        let has_same_content = |admission: &Admission| {
            let cluster =
                self.clusters.iter().find(|cluster| cluster.name.as_str() == admission.cluster).unwrap();
            fingerprint(digest(cluster.target), "") == admission.content
        };
        if before.state == RolloutState::RolledBack
            && before.last_handled_reconcile_at == self.request
            && before.admissions.iter().all(has_same_content)
        {
            assert_eq!(after.state, RolloutState::RolledBack);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 400, ..Default::default() })]

    #[test]
    fn in_any_order_of_events_the_budget_and_the_steps_hold_and_a_good_revision_completes(
        budget in prop::sample::select(vec!["0", "1", "2", "50%", "100%"]),
        failures in 0..3,
        min_ready in prop::sample::select(vec![0, 5]),
        on_failure in prop::sample::select(vec!["Halt", "Rollback"]),
        events in prop::collection::vec(event(), 0..300),
    ) {
        let spec = format!("maxUnavailable: {budget}, maxFailures: {failures}, minReadyDuration: {min_ready}s, onFailure: {on_failure}");
        let mut world = World::new("gb aeh cdfi", &spec);
        events.into_iter().chain([Event::Pause(false), Event::Edit(9)]).for_each(|event| world.undergo(event));
        let round = (0..9).map(|index| Event::Report(index, true)).chain([Event::Wait(5), Event::Decide]);
        round.cycle().take(11 * 20).for_each(|event| world.undergo(event));
        prop_assert_eq!((world.status().state, world.status().updated), (RolloutState::Complete, 9));
    }

    #[test]
    fn in_any_order_of_events_nothing_gets_past_a_check_or_an_approval(
        on_failure in prop::sample::select(vec!["Halt", "Rollback"]),
        events in prop::collection::vec(guarded_event(), 0..300),
    ) {
        let mut world = World::new("ab ceh dfgi", &format!("{GUARDED_STEPS}, maxUnavailable: 50%, onFailure: {on_failure}"));
        let end = [Event::Pause(false), Event::Edit(9), Event::Record, Event::Approve(0)];
        events.into_iter().chain(end).for_each(|event| world.undergo(event));
        let measure = [Event::Decide, Event::Measure(0, true), Event::Measure(1, true), Event::Wait(5)];
        let round = (0..9).map(|index| Event::Report(index, true)).chain(measure);
        round.cycle().take(13 * 15).for_each(|event| world.undergo(event));
        prop_assert_eq!((world.status().state, world.status().updated), (RolloutState::Complete, 9));
    }
}
