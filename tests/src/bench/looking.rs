//! What looking into clusters costs, and what it takes from delivery.

use std::{
    io::Write,
    process::{Child, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use spokesync_api::{InspectionTerms, Right};
use spokesync_cli::inspect::{Event, Session};
use spokesync_proto::wire::{ObjectQuestion, Question, item::Item, question::Subject};
use spokesync_runtime::watch::{Query, list_all};

use super::{
    agents::Agents,
    broadcast::Floor,
    in_turns,
    objects::{apply, config_map, core, create, namespace, policy, resource},
    observe::{Watcher, cpu_seconds, peak_mebibytes, resident_mebibytes, sample, wait_for_quiet},
    report::{Section, Target, median},
    size::Size,
};
use crate::{Daemon, Fleet, Lab, LogServer, block_on, eventually};

const CALLS: Size<usize> = Size::new(15, 1);
const SHOP: &str = "shop";
const OBJECTS: Size<usize> = Size::new(100, 3);
const READERS: Size<usize> = Size::new(50, 2);
const CLUSTERS: Size<usize> = Size::new(1000, 3);
/// How long idle CPU time is counted. After this, an agent has also closed its second connection.
const IDLE: Size<Duration> = Size::new(Duration::from_secs(20), Duration::from_millis(100));

pub fn measure(rounds: u32) -> Vec<Section> {
    vec![measure_one_cluster(rounds), measure_fan_out(rounds)]
}

/// The median time of `count` calls. The pause keeps them below the hub's limit on the rate of one cluster's answers.
fn time(count: usize, mut call: impl FnMut()) -> f64 {
    median(&sample(count, 100, |_| (call(), Instant::now()).1))
}

fn deliver_shop(lab: &Lab, objects: usize) {
    create(&lab.hub, [namespace(SHOP)]);
    create(&lab.hub, (0..objects).map(|index| config_map(SHOP, index, "")));
    create(&lab.hub, [policy(SHOP, json!({}), json!([core("configmaps", SHOP)]))]);
}

/// The container `steady` logs ten lines a second, and `flood` as much as is taken. Both end after some minutes' worth.
fn write_log(asked: &str, log: &mut dyn Write) -> std::io::Result<()> {
    let line = "x".repeat(99) + "\n";
    if asked.contains("/flood") {
        return (0..10_000).try_for_each(|_| log.write_all(line.repeat(300).as_bytes()));
    }
    (0..3000).try_for_each(|_| {
        sleep(Duration::from_millis(100));
        log.write_all(line.as_bytes()).and(log.flush())
    })
}

fn measure_one_cluster(rounds: u32) -> Section {
    let mut section = Section::new("Looking into a real cluster");
    let lab = Lab::start(&["east", "west"]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let hub = fleet.start_hub(&[]);
    let [east, west] = &lab.clusters[..] else { unreachable!() };
    let agent = fleet.join(east, "env=prod");
    let closed = fleet.start_agent(west, &["--token", &fleet.token(""), "--access=off"]);
    deliver_shop(&lab, OBJECTS.get());
    let owner = east.expect(&format!("configmaps/{SHOP}/c0"), "{}")["metadata"]["uid"].take();
    let containers = ["steady", "flood"].map(|name| json!({"name": name, "image": "i"}));
    create(
        east,
        [
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": SHOP, "name": "default"}}),
        ],
    );
    create(
        east,
        [json!({
            "apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": LogServer::NODE, "containers": containers},
            "metadata": {"namespace": SHOP, "name": "web", "ownerReferences": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "c0", "uid": owner}]},
        })],
    );
    let rig = Rig { fleet, logs: LogServer::start(east, write_log), daemons: [&hub, &agent] };
    wait_for_quiet(lab.apis(), 5.0);

    let idle = || {
        let before = [&hub, &agent, &closed].map(cpu_seconds);
        sleep(IDLE.get());
        let mut spent = [&hub, &agent, &closed].map(cpu_seconds);
        spent
            .iter_mut()
            .zip(before)
            .for_each(|(spent, before)| *spent = ((*spent - before) * 1000.0).round());
        (spent, [&hub, &agent, &closed].map(resident_mebibytes))
    };
    let (unused_cpu, unused) = idle();
    section.compare(
        "Idle agent, against `--access=off`: memory",
        "MiB",
        Target::Plus(1.0),
        (unused[1], unused[2]),
    );
    section.compare(
        "Idle agent, against `--access=off`: CPU in 20 s",
        "ms",
        Target::Plus(20.0),
        (unused_cpu[1], unused_cpu[2]),
    );
    for round in 0..rounds {
        rig.compare_gets(round, &mut section);
    }
    for round in 0..rounds {
        eprintln!("looking: round {} of {rounds}", round + 1);
        for (name, container) in [
            ("One edit beside 50 followed logs, against none", "steady"),
            ("One edit beside 50 stalled logs, against none", "flood"),
        ] {
            let beside_readers = || rig.with_readers(container, || rig.edit(&format!("{round} {container}")));
            let times = in_turns(round, beside_readers, || rig.edit(&format!("{round} before {container}")));
            section.compare(name, "ms", Target::Times(1.2), times);
        }
    }
    section.add("Peak memory with all that: hub", "MiB", Target::None, peak_mebibytes(&hub));
    section.add("Peak memory with all that: agent", "MiB", Target::None, peak_mebibytes(&agent));
    // The hub deletes the last Inspections after a minute.
    sleep(3 * IDLE.get());
    let (used_cpu, used) = idle();
    section.compare(
        "Idle again, against before: hub's CPU in 20 s",
        "ms",
        Target::Plus(20.0),
        (used_cpu[0], unused_cpu[0]),
    );
    section.compare(
        "Idle again, against before: agent's CPU in 20 s",
        "ms",
        Target::Plus(20.0),
        (used_cpu[1], unused_cpu[1]),
    );
    section.compare("Idle again, against before: hub's memory", "MiB", Target::None, (used[0], unused[0]));
    section.compare("Idle again, against before: agent's memory", "MiB", Target::None, (used[1], unused[1]));
    section
}

struct Rig<'a> {
    fleet: Fleet<'a>,
    logs: LogServer<'a>,
    /// The hub, and the agent of `east`.
    daemons: [&'a Daemon; 2],
}

impl Rig<'_> {
    fn compare_gets(&self, round: u32, section: &mut Section) {
        let east = &self.fleet.lab.clusters[0];
        let line = format!("get configmaps -n {SHOP} -o json");
        let ours = || time(CALLS.get(), || drop(self.fleet.cli(&format!("{line} --cluster east")).unwrap()));
        let times = in_turns(round, ours, || time(CALLS.get(), || drop(east.kubectl(&line))));
        section.compare(
            "`spokesync get` of 100 objects, against kubectl on the cluster",
            "ms",
            Target::Times(2.0),
            times,
        );

        let terms = InspectionTerms { cluster: east.name.clone(), ..InspectionTerms::default() };
        let homes = [self.fleet.namespace.as_str()];
        let session =
            block_on(Session::open(&self.fleet.lab.hub.kube, &homes, Right::Objects, terms, &[])).unwrap();
        let objects = ObjectQuestion {
            types: vec!["configmaps".into()],
            namespace: SHOP.into(),
            ..ObjectQuestion::default()
        };
        let question = Question { subject: Some(Subject::Objects(objects)), ..Question::default() };
        let ask = async || {
            let mut answers = session.ask(question.clone()).await.unwrap();
            let mut found = 0;
            while let Some(event) = answers.next().await {
                found += usize::from(matches!(event, Event::Item(_, Item::Object(_))));
            }
            found
        };
        let query = Query { namespace: SHOP.into(), ..Query::all(resource("v1", "ConfigMap")) };
        let times = in_turns(
            round,
            || time(2 * CALLS.get(), || assert_eq!(block_on(ask()), OBJECTS.get())),
            || {
                time(2 * CALLS.get(), || {
                    assert_eq!(block_on(list_all(&east.kube, &query)).unwrap().len(), OBJECTS.get())
                })
            },
        );
        section.compare(
            "The same list on open connections, against a direct call",
            "ms",
            Target::Times(2.0),
            times,
        );
    }

    /// The median time from an edit on the hub to its arrival on `east`.
    fn edit(&self, mark: &str) -> f64 {
        let lab = self.fleet.lab;
        let mut watcher = Watcher::start(&lab.clusters[0], resource("v1", "ConfigMap"), SHOP);
        median(&sample(OBJECTS.get(), 20, |index| {
            block_on(apply(&lab.hub, &config_map(SHOP, index, mark)));
            watcher.sees(mark)
        }))
    }

    /// Runs `work` while commands follow the container's log. Nobody reads what those of `flood` print.
    fn with_readers<T>(&self, container: &str, work: impl FnOnce() -> T) -> T {
        let line = format!("logs web -n {SHOP} -c {container} --cluster east -f");
        let output = || if container == "flood" { Stdio::piped() } else { Stdio::null() };
        let start = |_| self.fleet.cli_command(&line).stdout(output()).spawn().unwrap();
        let readers: Vec<Child> = (0..READERS.get()).map(start).collect();
        self.expect_readers(READERS.get());
        // A reader has stalled only when all buffers on the way are full.
        let busy_seconds = || self.daemons.map(cpu_seconds).iter().sum::<f64>();
        for _ in (0..Size::new(100, 0).get()).take_while(|_| container == "flood") {
            let before = busy_seconds();
            sleep(Duration::from_secs(2));
            if busy_seconds() - before < 0.015 {
                break;
            }
        }
        let result = work();
        assert_eq!(self.logs.readers(), READERS.get());
        for mut reader in readers {
            reader.kill().unwrap();
            reader.wait().unwrap();
        }
        self.expect_readers(0);
        result
    }

    fn expect_readers(&self, wanted: usize) {
        eventually(|| {
            (self.logs.readers() == wanted)
                .then_some(())
                .ok_or(format!("{} logs are read", self.logs.readers()))
        });
    }
}

fn measure_fan_out(rounds: u32) -> Section {
    let mut section = Section::new("Looking into 1,000 simulated clusters");
    let lab = Lab::start(&[]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let hub = fleet.start_hub(&[]);
    let agents = Agents::start(&fleet, CLUSTERS.get());
    deliver_shop(&lab, 1);
    agents.until(|tally| tally.objects >= CLUSTERS.get());
    wait_for_quiet([&lab.hub], 2.0);
    let before = peak_mebibytes(&hub);
    let mut floor = Floor::start(&fleet, CLUSTERS.get());
    for round in 0..rounds {
        let mut listed = String::new();
        let get = || {
            time(1, || listed = fleet.cli(&format!("get configmaps -n {SHOP} --clusters= -o json")).unwrap())
        };
        let times = in_turns(round, get, || floor.handshakes());
        assert_eq!(
            serde_json::from_str::<Value>(&listed).unwrap()["items"].as_array().unwrap().len(),
            CLUSTERS.get()
        );
        section.compare("One object from each, against as many bare handshakes", "ms", Target::None, times);
    }
    section.compare("Hub's peak memory, against before", "MiB", Target::None, (peak_mebibytes(&hub), before));
    section
}
