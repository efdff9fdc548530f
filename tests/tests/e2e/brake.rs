//! The deletion brake, and hubs that have lost their memory.

use crate::scenario::{CONFIG_MAPS, Scenario};

const BRAKE: [&str; 2] = ["--deletion-brake", "5"];

fn delivered(flags: &[&str]) -> Scenario {
    let s = Scenario::with_flags(flags);
    for name in ["a", "b", "c", "d"] {
        s.hub.config_map(name, "one");
    }
    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", 4);
    s
}

#[track_caller]
fn expect_held(s: &Scenario, cluster: &str, held: &str) {
    let status = if held == "null" { "False" } else { "True" };
    let pattern = format!(
        "status: {{heldDeletions: {held}, conditions: [{{}}, {{}}, {{type: DeletionsHeld, status: '{status}'}}]}}"
    );
    s.hub.expect(&format!("workloadclusters/{cluster}"), &pattern);
}

#[test]
fn a_large_deletion_waits_over_restarts_until_it_is_confirmed_or_undone() {
    let mut s = delivered(&BRAKE);
    let untouched = s.west.get("configmaps/NS/a");
    s.hub.delete("bindingpolicies/p");
    expect_held(&s, "east", "{count: 4, sample: [ConfigMap/NS/a, ~b, ~c, ~d]}");
    expect_held(&s, "west", "{count: 4}");

    s.hub_process.stop();
    s.restart_agent(0);
    s.hub_process = s.fleet.start_hub(&BRAKE);
    s.hub.kubectl("--namespace NS create serviceaccount other");
    s.policy("q", "both", "{resources: [serviceaccounts], namespaces: [NS]}");
    s.expect_ready("q", 1);
    assert!(s.fleet.cli("confirm east").unwrap_err().contains("Remove 4 objects?"));
    assert!(s.fleet.cli("confirm north --yes").unwrap_err().contains("there is no cluster north"));
    assert!(s.east.get("configmaps/NS/a").is_object());

    let said = s.fleet.cli("confirm east --yes").unwrap();
    let cause = "4 objects would go because the policy or Binding p is no longer on the hub";
    assert!(said.contains(&s.hub.fill("ConfigMap/NS/d")) && said.contains(cause), "{said}");
    s.east.expect_gone("configmaps/NS/d");
    s.hub_process.wait_for_log("deletions confirmed");
    expect_held(&s, "east", "null");
    expect_held(&s, "west", "{count: 4}");

    s.policy("p", "both", CONFIG_MAPS);
    expect_held(&s, "west", "null");
    s.expect_ready("p", 4);
    assert_eq!(s.west.get("configmaps/NS/a"), untouched);
}

#[test]
fn a_cluster_that_is_away_counts_and_is_held_when_it_returns() {
    let mut s = delivered(&BRAKE);
    s.agents[1].stop();
    s.hub.expect("workloadclusters/west", "status: {objects: 4}");
    s.hub.delete("bindingpolicies/p");
    expect_held(&s, "west", "{count: 4, id: null}");
    expect_held(&s, "east", "{count: 4}");
    s.fleet.cli("confirm --all --yes").unwrap();
    s.east.expect_gone("configmaps/NS/a");

    s.agents[1] = s.fleet.start_agent(s.west.api, &[]);
    expect_held(&s, "west", "{count: 4, id: '~'}");
    s.fleet.cli("confirm --all --yes").unwrap();
    s.west.expect_gone("configmaps/NS/a");
}

#[test]
fn deleting_the_crd_of_policies_withdraws_nothing() {
    let mut s = delivered(&[]);
    let untouched = s.east.get("configmaps/NS/a");
    s.hub.kubectl("delete crd bindingpolicies.control.kubestellar.io");
    assert_eq!(s.hub_process.wait_for_exit().code(), Some(1));
    s.hub_process.wait_for_log("was deleted, so the hub stops");

    // Far below the brake's limit, but this hub may simply not know the policy.
    s.hub_process = s.fleet.start_hub(&[]);
    expect_held(&s, "east", "{count: 4}");
    s.policy("p", "both", CONFIG_MAPS);
    expect_held(&s, "east", "null");
    assert_eq!(s.east.get("configmaps/NS/a"), untouched);
    s.settle();
}

#[test]
fn an_agent_refuses_a_hub_that_has_been_replaced_and_runs_on() {
    let mut s = delivered(&[]);
    s.hub_process.stop();
    s.hub.kubectl(&format!("--namespace {} delete secret/spokesync-ca bp/p bdg/p", s.fleet.namespace));
    s.hub_process = s.fleet.start_hub(&[]);
    s.agents[0].wait_for_log("does not have the expected CA");
    s.east.delete("configmaps/NS/a");
    s.east.expect_value("a", "one");
}

#[test]
fn a_dead_aggregated_api_stops_nothing_else_and_nothing_of_it_is_pruned() {
    let s = Scenario::start();
    [&s.hub, &s.east].iter().for_each(|site| site.define_widgets(true));
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.hub.config_map("a", "one");
    s.policy("p", "east", &format!("{CONFIG_MAPS}, {{apiGroup: NS.test}}"));
    s.expect_ready("p", 2);

    // The group is now served by a Service that does not exist.
    let unmanaged = "metadata: {labels: {kube-aggregator.kubernetes.io/automanaged: null}}";
    s.hub.patch(
        "apiservices/v1.NS.test",
        &format!("{{{unmanaged}, spec: {{service: {{namespace: NS, name: dead}}}}}}"),
    );
    s.expect_condition("p", "Synced", "{status: 'False', message: ~none of}");
    s.hub.delete("configmaps/NS/a");
    s.east.expect_gone("configmaps/NS/a");
    s.settle();
    assert!(s.east.get("widgets.NS.test/NS/w").is_object());

    s.policy("unrelated", "both", CONFIG_MAPS);
    s.expect_ready("unrelated", 0);
    s.hub.delete("apiservices/v1.NS.test");
    s.expect_ready("p", 1);
}
