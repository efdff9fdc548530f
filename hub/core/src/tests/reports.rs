//! Tests of when reports and Events are written.

use spokesync_api::{Reason, names::ClusterName};
use spokesync_proto::wire;
use spokesync_runtime::survey::Survey;

use super::*;
use crate::{
    model::{ObjectProblem, Report, UnitReport, Write, WriteKey},
    reports::Probed,
};

/// A hub whose status writes come back to it as watch events. Its clusters are connected, and are named by number.
struct Reporting {
    rig: Rig,
    stored: BTreeMap<String, Value>,
    /// The names of the objects whose status was written, in order.
    log: Vec<String>,
    events: Vec<String>,
}

fn connected(cluster: &str) -> Input {
    Input::Connected(cluster.parse().unwrap(), AgentInfo { issuer: "ca".into(), ..AgentInfo::default() })
}

impl Reporting {
    fn start(clusters: usize) -> Self {
        let mut this =
            Self { rig: Rig::start(&[]), stored: BTreeMap::new(), log: Vec::new(), events: Vec::new() };
        this.rig.feed(Input::Control(ControlKind::Clusters, WatchEvent::Deleted(raw(yaml(CLUSTER)))));
        for name in (0..clusters).map(|number| number.to_string()) {
            let cluster = yaml(&CLUSTER.replace("oslo", &format!("'{name}'")));
            this.store(ControlKind::Clusters, cluster);
            this.hear(connected(&name));
        }
        this.pass(5000);
        this
    }

    fn with_policy(clusters: usize) -> Self {
        let mut this = Self::start(clusters);
        this.rig.put(ControlKind::Policies, POLICY);
        this.stored.insert("p".into(), yaml(POLICY));
        this.rig.list("ConfigMap", &[config_map("a")]);
        this.log.clear();
        this.events.clear();
        this
    }

    fn hear(&mut self, input: Input) {
        self.rig.hub.handle(input, self.rig.now);
    }

    fn store(&mut self, control: ControlKind, object: Value) {
        self.stored.insert(object["metadata"]["name"].as_str().unwrap().into(), object.clone());
        self.hear(Input::Control(control, WatchEvent::Present(raw(object))));
    }

    fn pass(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds / 10 {
            self.rig.now.instant += Duration::from_millis(10);
            for action in self.rig.hub.poll(self.rig.now) {
                match action {
                    Action::Write(key, write) => self.carry_out(key, write),
                    Action::Announce(event) => self.events.push(format!("{} {}", event.name, event.reason)),
                    _ => {}
                }
            }
        }
    }

    fn carry_out(&mut self, key: WriteKey, Write { name, steps, .. }: Write) {
        let control = match key {
            WriteKey::Cluster(_) => Some(ControlKind::Clusters),
            WriteKey::Policy(_) => Some(ControlKind::Policies),
            WriteKey::FleetReport => Some(ControlKind::FleetReport),
            _ => None,
        };
        self.hear(Input::Written(key, Ok("1".into())));
        if let (Some(control), Some(Step::Status { status, .. })) = (control, steps.last()) {
            let new = json!({"metadata": {"name": name.name, "generation": 1}});
            let mut object = self.stored.remove(&name.name).unwrap_or(new);
            object["status"] = status.clone();
            self.store(control, object);
            self.log.push(name.name);
        }
    }

    fn confirm(&mut self, cluster: usize, failure: Option<&str>) {
        let cluster: ClusterName = cluster.to_string().parse().unwrap();
        let problem = |message: &str| ObjectProblem {
            object: GroupKind::new("", "ConfigMap").object("shop", "a"),
            reason: Reason::ApplyFailed,
            message: message.into(),
        };
        let report = UnitReport {
            digest: self.rig.unit_for(&cluster).digest(),
            applying: false,
            failed: failure.is_some().into(),
            unready: failure.is_some().into(),
            problems: failure.map(problem).into_iter().collect(),
            ..UnitReport::default()
        };
        let units = vec![(UnitId::binding("p"), Some(report))];
        self.hear(Input::Reported(cluster, Report { units, ..Report::default() }));
    }

    fn edit(&mut self, value: &str) {
        let mut object = config_map("a");
        object["data"] = json!({"key": value});
        object["metadata"]["resourceVersion"] = json!(value);
        self.rig.list("ConfigMap", &[object]);
    }

    fn take_cluster_writes(&mut self) -> Vec<usize> {
        self.log.drain(..).filter_map(|name| name.parse().ok()).collect()
    }

    fn unit(&self, cluster: &str) -> &Value {
        &self.stored[cluster]["status"]["units"][0]
    }
}

#[test]
fn progress_shows_only_once_it_has_lasted_ten_seconds() {
    let mut hub = Reporting::with_policy(1);
    hub.confirm(0, None);
    hub.pass(2000);
    assert_eq!(
        (&hub.unit("0")["state"], &hub.unit("0")["objects"]),
        (&json!("Ready"), &json!({"total": 1, "ready": 1}))
    );
    hub.log.clear();

    hub.edit("2");
    hub.pass(9900);
    hub.confirm(0, None);
    hub.pass(30_000);
    assert_eq!(hub.take_cluster_writes(), [0; 0]);

    hub.edit("3");
    hub.pass(11_100);
    assert_eq!(hub.unit("0")["state"], "Progressing");
    assert_eq!(hub.stored["0"]["status"]["complianceState"], "Pending");
    assert_eq!(hub.events, ["p Delivered"], "neither edit is an Event");
}

#[test]
fn reports_share_a_budget_in_which_a_failure_goes_first() {
    let mut hub = Reporting::with_policy(400);
    for cluster in 0..400 {
        hub.confirm(cluster, None);
    }
    hub.pass(2000);
    let early = hub.take_cluster_writes();
    assert!((50..=62).contains(&early.len()), "{} in a second", early.len());

    // This cluster's report has just been written, so without the failure it would be the last in the queue.
    hub.confirm(early[0], Some("denied"));
    hub.pass(1100);
    assert_eq!(hub.unit(&early[0].to_string())["problems"][0]["message"], "denied");
    hub.pass(7000);
    assert_eq!(early.len() + hub.take_cluster_writes().len(), 401);
    hub.pass(60_000);
    assert_eq!(hub.take_cluster_writes(), [0; 0]);
}

#[test]
fn a_large_fleet_counts_what_is_ready_so_that_a_new_object_costs_it_no_write() {
    let mut hub = Reporting::with_policy(501);
    let settle = |hub: &mut Reporting| {
        for cluster in 0..501 {
            hub.confirm(cluster, (cluster == 7).then_some("denied"));
        }
        hub.pass(15_000);
    };
    settle(&mut hub);
    let stats = &hub.stored["0"]["status"]["reconcilers"][0]["stats"];
    assert_eq!(
        (hub.unit("0"), &stats["running"], &hub.unit("7")["state"]),
        (&Value::Null, &json!(1), &json!("Failed"))
    );
    hub.log.clear();
    hub.rig.list("ConfigMap", &[config_map("a"), config_map("b")]);
    settle(&mut hub);
    assert_eq!(hub.take_cluster_writes(), [7]);
}

#[test]
fn a_hub_that_starts_leaves_reports_as_they_are_and_announces_nothing() {
    let mut hub = Reporting::with_policy(1);
    let facts = || {
        let facts = wire::Facts { server_version: "v1.33.1".into(), ..wire::Facts::default() };
        Input::Reported("0".parse().unwrap(), Report { facts: Some(facts.into()), ..Report::default() })
    };
    hub.hear(facts());
    hub.confirm(0, Some("denied"));
    hub.pass(2000);
    assert_eq!(hub.events, ["p ApplyFailed"]);

    hub.rig = Rig::start(&[hub.stored["p"].clone()]);
    hub.log = Vec::new();
    hub.events = Vec::new();
    hub.store(ControlKind::Clusters, hub.stored["0"].clone());
    hub.rig.list("ConfigMap", &[config_map("a")]);
    hub.pass(20_000);
    hub.hear(connected("0"));
    hub.pass(5000);
    hub.hear(facts());
    hub.confirm(0, Some("denied"));
    hub.pass(30_000);
    assert_eq!((hub.take_cluster_writes(), hub.events), (vec![], vec![]));
}

#[test]
fn the_fleet_report_is_written_at_most_every_thirty_seconds() {
    let mut hub = Reporting::start(2);
    hub.pass(60_000);
    hub.hear(Input::Probed(Probed::Server(Survey {
        server_version: "v1.34.0".into(),
        platform: String::new(),
        nodes: None,
    })));
    hub.pass(1000);
    let connected = |hub: &Reporting| hub.stored["fleet"]["status"]["clusters"]["connected"].clone();
    hub.hear(Input::Disconnected("1".parse().unwrap()));
    hub.pass(29_990);
    assert_eq!(connected(&hub), 2);
    hub.pass(20);
    assert_eq!(connected(&hub), 1);
    assert_eq!(hub.stored["fleet"]["status"]["conditions"][0]["message"], "WorkloadCluster 1: Disconnected");
    hub.log.clear();
    hub.pass(100_000);
    assert!(hub.log.is_empty());
}

#[test]
fn a_fleet_that_drops_out_makes_only_so_many_events() {
    let mut hub = Reporting::start(400);
    hub.events.clear();
    hub.log.clear();
    for number in 0..400 {
        hub.hear(Input::Disconnected(number.to_string().parse().unwrap()));
    }
    hub.pass(1000);
    assert_eq!(hub.take_cluster_writes().len(), 400, "a condition never waits for the budget");
    assert!((100..=106).contains(&hub.events.len()), "{}", hub.events.len());
}

#[test]
fn a_cluster_that_comes_back_is_not_compliant_before_it_has_confirmed() {
    let mut hub = Reporting::with_policy(1);
    let compliance = |hub: &Reporting| hub.stored["0"]["status"]["complianceState"].clone();
    hub.hear(Input::Disconnected("0".parse().unwrap()));
    hub.pass(2000);
    hub.hear(connected("0"));
    hub.pass(3000);
    assert_eq!(compliance(&hub), "Pending");
    hub.confirm(0, None);
    hub.pass(3000);
    assert_eq!(compliance(&hub), "Compliant");

    let mut unreadable = config_map("deep");
    for _ in 0..130 {
        unreadable["data"] = json!([unreadable["data"].take()]);
    }
    hub.rig.list("ConfigMap", &[config_map("a"), unreadable]);
    hub.pass(3000);
    assert_eq!((compliance(&hub), &hub.unit("0")["reason"]), (json!("NonCompliant"), &json!("NotSynced")));
}

#[test]
fn a_failure_is_announced_however_many_clusters_are_away() {
    let mut hub = Reporting::with_policy(30);
    for number in (0..30).filter(|number| *number != 9) {
        hub.hear(Input::Disconnected(number.to_string().parse().unwrap()));
    }
    hub.confirm(9, Some("denied"));
    hub.pass(1000);
    assert!(hub.events.contains(&"p ApplyFailed".into()));
}
