//! A failure is named, stops nothing else, deletes nothing, and heals by itself.

use crate::scenario::{CONFIG_MAPS, Scenario};

#[test]
fn a_malformed_selector_freezes_its_policy_alone_even_over_restarts() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", 1);
    let delivered = s.east.get("configmaps/NS/a");

    s.policy(
        "p",
        "both",
        "{resources: [secrets], objectSelectors: [{matchExpressions: [{key: a, operator: In}]}]}",
    );
    let error = "~spec.downsync[0].objectSelectors[0].matchExpressions[0]: operator In needs values";
    s.expect_condition("p", "Synced", &format!("{{status: 'False', message: '{error}'}}"));
    s.hub.config_map("a", "two");
    s.settle();
    s.restart_hub();
    s.restart_agent(0);
    s.hub.kubectl("--namespace NS create role other --verb get --resource pods");
    s.policy("q", "both", "{resources: [roles], namespaces: [NS]}");
    s.expect_ready("q", 1);
    assert_eq!(s.east.get("configmaps/NS/a"), delivered);

    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", 1);
    s.east.expect_value("a", "two");
}

#[test]
fn an_object_that_a_cluster_refuses_is_named_without_quoting_a_secret() {
    let s = Scenario::start();
    s.west.kubectl("create namespace NS");
    s.west.object("v1", "ConfigMap", "locked", "", "immutable: true, data: {key: theirs}");
    s.west.object("v1", "Secret", "locked", "", "type: example.com/theirs");
    s.hub.object("v1", "Secret", "locked", "", "type: example.com/hunter2");
    for name in ["locked", "other"] {
        s.hub.config_map(name, "ours");
    }
    s.policy("p", "both", "{resources: [configmaps, secrets], namespaces: [NS]}");

    let refused = "status:
          summary: {upToDate: 1, failed: 1}
          problems:
            - {cluster: west, object: ConfigMap/NS/locked, reason: ApplyFailed, message: ~immutable}
            - {cluster: west, object: Secret/NS/locked, reason: ApplyFailed, message: ~at type}";
    let policy = s.hub.expect("bindingpolicies/p", refused);
    assert!(!policy.to_string().contains("hunter2") && !s.agents[1].log().contains("hunter2"));
    s.expect_condition("p", "Ready", "{status: 'False', message: '~ConfigMap/NS/locked on west'}");
    s.west.expect_value("other", "ours");
    s.west.expect_value("locked", "theirs");

    s.west.kubectl("--namespace NS delete configmap/locked secret/locked");
    s.expect_ready("p", 3);
    s.hub.expect("bindingpolicies/p", "status: {problems: null}");
}

#[test]
fn a_kind_that_a_cluster_lacks_is_named_until_its_crd_comes() {
    let s = Scenario::start();
    for site in [&s.hub, &s.east] {
        site.define_widgets(true);
    }
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.hub.config_map("a", "one");
    s.policy("p", "both", &format!("{CONFIG_MAPS}, {{apiGroup: NS.test}}"));
    let problem = "{cluster: west, object: Widget.NS.test/NS/w, reason: KindNotServed}";
    s.hub
        .expect("bindingpolicies/p", &format!("status: {{summary: {{upToDate: 1}}, problems: [{problem}]}}"));
    s.west.expect_value("a", "one");

    s.west.define_widgets(true);
    s.expect_ready("p", 2);
}

#[test]
fn an_object_held_by_a_finalizer_is_reported_and_then_created_again() {
    let s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 1);
    s.east.patch("configmaps/NS/a", "metadata: {finalizers: [example.com/wait]}");
    s.east.delete("configmaps/NS/a");
    s.hub.expect("bindingpolicies/p", "status: {problems: [{reason: Terminating}]}");
    s.east.patch("configmaps/NS/a", "metadata: {finalizers: null}");
    s.east.expect("configmaps/NS/a", "metadata: {deletionTimestamp: null}");
    s.expect_ready("p", 1);
}
