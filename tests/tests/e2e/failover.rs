//! Several hubs, of which one leads.

use spokesync_runtime::{Kube, Name, lease::Election};
use spokesync_tests::{Api, Break, Daemon, Proxy, block_on, free_address};

use crate::scenario::{CONFIG_MAPS, Scenario};

#[test]
fn a_leader_outlasts_a_balancer_that_forgets_its_connections() {
    let mut s = Scenario::hub_only(&[]);
    let api = s.east.api;
    let file = s.folder().join("balanced.kubeconfig");
    let server = format!("127.0.0.1:{}", api.kube.server().1);
    let balancer = Proxy::start(server.parse().unwrap());
    let text =
        std::fs::read_to_string(&api.kubeconfig).unwrap().replace(&server, &balancer.address.to_string());
    std::fs::write(&file, text).unwrap();
    s.agents.push(s.fleet.join(&Api::connect("east", &file).unwrap(), "side=east"));
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 1);

    balancer.break_connections(Break::HalfOpen);
    s.east.patch("configmaps/NS/a", "data: {key: drifted}");
    s.east.expect_value("a", "one");
    let log = s.agents[0].log();
    assert!(log.contains("opening new ones") && !log.contains("lost the lease"), "{log}");
}

#[test]
fn agents_reach_the_leader_through_any_replica_and_a_takeover_repeats_nothing() {
    let mut s = Scenario::hub_only(&[]);
    let addresses = [free_address(), free_address()];
    let mut standbys = addresses.map(|address| s.fleet.start_replica(address, &[]));
    for standby in &standbys {
        standby.wait_for_log("standing by");
        assert!(standby.probe("/readyz").starts_with("HTTP/1.0 200"));
    }
    let mut command = s.fleet.agent_dialling(&addresses, s.east.api, "east");
    command.args(["--token", &s.fleet.token("--label side=east")]);
    s.agents.push(s.fleet.lab.spawn("agent", command));
    s.hub.config_map("constant", "one");
    s.hub.config_map("edited", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 2);
    let writes = s.east.api.writes("configmaps");
    let leader_of = |replicas: &[Daemon; 2]| {
        spokesync_tests::eventually(|| {
            replicas.iter().position(|hub| hub.log().contains("accepting agents")).ok_or("no leader".into())
        })
    };
    let edit_through = |s: &Scenario, hub: &Daemon, value: &str| {
        spokesync_tests::eventually(|| {
            (hub.metric("spokesync_hub_connected_clusters") == 1.0).then_some(()).ok_or("no agent".into())
        });
        let sent = hub.metric("spokesync_hub_objects_sent_total");
        s.hub.config_map("edited", value);
        s.east.expect_value("edited", value);
        sent
    };

    s.hub_process.stop();
    let first = leader_of(&standbys);
    assert_eq!(edit_through(&s, &standbys[first], "two"), 0.0);

    // A leader that is frozen loses its lease, and on waking passes connections on like any other.
    standbys[first].signal("STOP");
    standbys[1 - first].wait_for_log("accepting agents");
    standbys[first].signal("CONT");
    standbys[first].wait_for_log("lost the lease");
    assert_eq!(edit_through(&s, &standbys[1 - first], "three"), 0.0);

    standbys[1 - first].kill();
    edit_through(&s, &standbys[first], "four");
    assert_eq!(s.east.api.writes("configmaps") - writes, 3.0);
}

#[test]
fn two_agents_with_one_identity_are_reported() {
    let s = Scenario::hub_only(&[]);
    let _original = s.fleet.join(s.east.api, "side=east");
    let mut identity = s.east.get(&format!("secrets/{}/spokesync-agent-identity", s.fleet.namespace));
    identity["metadata"] =
        serde_json::json!({"name": "spokesync-agent-identity", "namespace": s.fleet.namespace});
    s.west.kubectl(&format!("create namespace {}", s.fleet.namespace));
    s.west.api.try_kubectl(&["create", "--filename", "-"], &identity.to_string()).unwrap();
    let _clone = s.fleet.lab.spawn("clone", s.fleet.agent_command(s.west.api, "east"));
    s.hub.expect(
        "workloadclusters/east",
        "status: {conditions: [{}, {status: 'False', reason: DuplicateIdentity}, {}]}",
    );
}

#[test]
fn a_leader_that_does_not_renew_stops_writing_before_another_starts() {
    let s = Scenario::hub_only(&[]);
    let kube = &s.east.api.kube;
    let lease = Name::new("default", &s.east.namespace);
    let write = |kube: &Kube, name: &str| block_on(kube.ensure_namespace(&s.east.fill(name)));
    let old = kube.during(block_on(Election::new(kube, lease.clone(), "old".into()).win()));
    assert!(write(&old, "NS-early").is_ok());

    let new = kube.during(block_on(Election::new(kube, lease, "new".into()).win()));
    assert!(write(&old, "NS-late").is_err() && write(&new, "NS-late").is_ok());
}
