//! Either side can end at any time, and nothing is lost or done twice.

use spokesync_tests::eventually;

use crate::{
    gitops::{component, config_map, inline},
    scenario::{CONFIG_MAPS, Scenario},
};

/// The arguments of kubectl that select the Secrets in which the agent keeps its copy.
fn chunks(s: &Scenario) -> String {
    format!("--namespace {} secrets --field-selector type=spokesync.io/agent-chunk", s.fleet.namespace)
}

#[test]
fn restarting_the_hub_or_an_agent_sends_deletes_and_rewrites_nothing() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    s.hub.deployment("web");
    s.hub.object("v1", "Service", "web", "", "spec: {ports: [{port: 80}]}");
    s.hub.object("v1", "Secret", "s", "", "stringData: {a: b}");
    s.hub.define_widgets(true);
    s.hub.object("NS.test/v1", "Widget", "w", "", "spec: {list: [{a: 1}], map: {a: {}}, none: []}");
    let kinds = "configmaps, deployments, services, secrets, widgets";
    let foundations = "{objectNames: [NS, widgets.NS.test]}";
    s.policy(
        "p",
        "east",
        &format!(
            "{foundations}, {{resources: [{kinds}], namespaces: [NS], wantSingletonReportedState: true}}"
        ),
    );
    s.expect_ready("p", 7);
    s.east.patch_status("deployments/NS/web", "{replicas: 2}");
    s.hub.expect("deployments/NS/web", "status: {replicas: 2}");
    s.settle();

    let on_hub = ["deployments/NS/web", "bindingpolicies/p", "bindings.control.kubestellar.io/p"];
    // The rest of its status follows the marker that `settle` sends.
    let link = |s: &Scenario| s.hub.get("workloadclusters/east")["status"]["conditions"].take();
    let resources =
        ["configmaps", "deployments", "services", "widgets", "namespaces", "customresourcedefinitions"];
    let writes = |s: &Scenario| resources.map(|resource| s.east.api.writes(resource));
    let secret = s.east.get("secrets/NS/s");
    let stored = on_hub.map(|object| s.hub.get(object));
    let written = writes(&s);
    let linked = link(&s);

    s.hub_process.kill();
    s.hub_process = s.fleet.start_hub(&[]);
    s.settle();
    assert_eq!(s.hub_process.metric("spokesync_hub_objects_sent_total"), 2.0, "only the markers");
    assert_eq!(on_hub.map(|object| s.hub.get(object)), stored);
    assert_eq!(link(&s), linked);

    s.restart_agent(0);
    s.settle();
    assert_eq!(s.hub_process.metric("spokesync_hub_objects_sent_total"), 4.0, "only the markers");
    s.expect_ready("p", 7);
    assert_eq!((writes(&s), s.east.get("secrets/NS/s")), (written, secret));
    assert_eq!(s.hub.get(on_hub[0]), stored[0]);
}

#[test]
fn what_happened_while_both_were_down_is_caught_up() {
    let mut s = Scenario::start();
    for name in ["drifts", "goes"] {
        s.hub.config_map(name, "one");
    }
    s.hub.deployment("web");
    s.policy("p", "east", CONFIG_MAPS);
    s.policy("q", "east", "{resources: [deployments], namespaces: [NS], wantSingletonReportedState: true}");
    s.expect_ready("p", 2);
    s.hub.expect("deployments/NS/web", "metadata: {labels: {kubestellar.io/executing-count: '1'}}");
    s.expect_ready("q", 1);

    s.agents[0].stop();
    s.hub_process.stop();
    s.hub.delete("configmaps/NS/goes");
    s.hub.delete("bindingpolicies/q");
    s.east.patch("configmaps/NS/drifts", "data: {key: local}");
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.hub_process = s.fleet.start_hub(&[]);

    s.east.expect_value("drifts", "one");
    s.east.expect_gone("configmaps/NS/goes");
    s.east.expect_gone("deployments/NS/web");
    s.hub.expect("deployments/NS/web", "metadata: {labels: null}");
}

#[test]
fn a_cluster_runs_on_without_its_hub_even_after_its_agent_restarts() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    // Too random to fit into one Secret.
    let mut random = fastrand::Rng::with_seed(1);
    let large: String = (0..1_040_000).map(|_| random.char('#'..='~')).collect();
    let config_maps = spokesync_runtime::ResourceType::new("", "v1", "ConfigMap", "configmaps");
    let object = serde_json::json!({"metadata": {"name": "large"}, "data": {"key": large}});
    spokesync_tests::block_on(s.hub.api.kube.create(&config_maps, &s.hub.namespace, &object)).unwrap();
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 2);
    s.expect_stored(1);
    s.hub_process.stop();
    s.agents[0].wait_for_log("cannot reach the hub");
    s.east.patch("configmaps/NS/a", "data: {key: local}");
    s.east.expect_value("a", "one");

    s.agents[0].stop();
    s.east.patch("configmaps/NS/a", "data: {key: local}");
    s.east.delete("configmaps/NS/large");
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.east.expect_value("a", "one");
    assert!(s.east.expect("configmaps/NS/large", "{}")["data"]["key"] == large);

    // A copy that has been lost stops nothing, and no chunk is left behind.
    s.agents[0].stop();
    let chunks = chunks(&s);
    assert_eq!(s.east.kubectl(&format!("delete {chunks}")).lines().count(), 2);
    s.hub_process = s.fleet.start_hub(&[]);
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.hub.delete("configmaps/NS/large");
    s.east.expect_gone("configmaps/NS/large");
    s.hub.delete("bindingpolicies/p");
    s.east.expect_gone("configmaps/NS/a");
    assert_eq!(s.east.kubectl(&format!("get {chunks}")), "");
}

#[test]
fn the_ledger_stops_naming_a_lost_copy_that_the_hub_cannot_send_again() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.east.expect_value("a", "one");
    s.expect_stored(1);
    s.agents[0].stop();
    s.east.kubectl(&format!("delete {}", chunks(&s)));
    // A hub that starts with an invalid policy does not know that policy's content.
    s.policy("p", "east", "{resources: ['*']}");
    s.restart_hub();
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.settle();
    eventually(|| {
        let ledger = s.ledger();
        (!ledger.contains("chunk")).then_some(()).ok_or(ledger)
    });
    s.east.expect_value("a", "one");
}

#[test]
fn of_several_agents_on_a_cluster_one_acts_and_another_takes_over() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 1);
    let mut standbys = [(); 2].map(|()| s.fleet.start_agent(s.east.api, &[]));
    for standby in &standbys {
        standby.wait_for_log("standing by");
        assert!(standby.probe("/readyz").starts_with("HTTP/1.0 200"));
    }
    s.hub.config_map("a", "two");
    s.east.expect_value("a", "two");
    assert_eq!(standbys.each_ref().map(|standby| standby.metric("spokesync_agent_")), [0.0; 2]);

    s.agents[0].stop();
    s.hub.config_map("a", "three");
    s.east.expect_value("a", "three");
    let leading = standbys.each_ref().map(|standby| standby.metric("spokesync_agent_leading"));
    assert_eq!(leading.iter().sum::<f64>(), 1.0);

    let leader = usize::from(leading[1] == 1.0);
    standbys[leader].kill();
    s.hub.config_map("a", "four");
    s.east.expect_value("a", "four");
    let operations = || standbys[1 - leader].metric("spokesync_agent_operations_total");
    eventually(|| (operations() == 1.0).then_some(()).ok_or(format!("{} operations", operations())));
}

#[test]
fn a_ledger_in_pages_survives_a_restart_and_a_full_store_stops_nothing() {
    let mut s = Scenario::start();
    let long = "x".repeat(50);
    let name = |team: usize| format!("{long}-{long}-{long}-{team}");
    let count = |s: &Scenario, wanted: usize| {
        eventually(|| {
            let found = s.east.kubectl("--namespace NS get configmaps --output=name").lines().count();
            (found == wanted).then_some(()).ok_or(found.to_string())
        })
    };
    let deliver = |s: &Scenario, team: usize| {
        let part = |index| {
            component(
                &format!("{long}-{index}"),
                &inline(&[&config_map(&format!("m-{team}-{index}"), "one")]),
                "",
            )
        };
        s.delivery(&name(team), &Vec::from_iter((0..50).map(part)).join(", "), "");
    };
    for team in 0..4 {
        deliver(&s, team);
    }
    count(&s, 200);
    eventually(|| {
        let ledger = s.ledger();
        ledger.contains("\"pages\"").then_some(()).ok_or(ledger)
    });

    let quota = &s.own("resourcequotas", "full");
    s.east.kubectl(&format!("--namespace {} create quota full --hard=secrets=1", s.fleet.namespace));
    s.east.patch_status(quota, "{hard: {secrets: '1'}, used: {secrets: '1'}}");
    s.restart_agent(0);
    s.hub.delete(&s.own("deliveries", &name(0)));
    count(&s, 150);
    // Enough to fill a page, for which there is no room.
    for team in 4..7 {
        deliver(&s, team);
    }
    count(&s, 300);
    s.east.delete(quota);
    s.restart_agent(0);
    s.settle();
    count(&s, 300);
    s.expect_deeds(&[]);

    // Now not even the index can be written.
    let index = &s.own("secrets", "spokesync-agent-ledger");
    s.east.patch(index, "immutable: true");
    s.hub.delete(&s.own("deliveries", &name(1)));
    count(&s, 250);
    // The agent restarts on that outdated index.
    s.agents[0].stop();
    let mut outdated = s.east.expect(index, "immutable: true");
    outdated["immutable"] = false.into();
    s.east.api.try_kubectl(&["replace", "--force", "--filename=-"], &outdated.to_string()).unwrap();
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.settle();
    count(&s, 250);
    s.expect_deeds(&[]);
}
