//! The order of stages, components and Deliveries, on the way in and out.

use spokesync_tests::matches;

use crate::{
    gitops::{component, maps},
    scenario::Scenario,
};

/// A ConfigMap named `gate` is ready once someone on the cluster has given it the key `open`.
const GATE: &str = "readiness: [{target: {name: gate}, readyIf: \"data.open == 'yes'\", failedIf: \"data.open == 'never'\"}]";

#[track_caller]
fn open(s: &Scenario, answer: &str) {
    s.east.expect("configmaps/NS/gate", "{}");
    s.east.patch("configmaps/NS/gate", &format!("data: {{open: '{answer}'}}"));
}

#[test]
fn stages_go_in_order_pruning_waits_for_readiness_and_removal_goes_in_reverse() {
    let mut s = Scenario::start();
    let stages = |last: &str| {
        component(
            "c",
            &format!("{}, {}", maps("gate", last), maps(last, "one")),
            &format!("{GATE}, timeout: 2s"),
        )
    };
    s.delivery("d", &stages("old"), "");
    s.expect_delivery("d", "Timeout", "ConfigMap/NS/gate: readyIf does not hold: no such key: open");
    open(&s, "never");
    s.expect_delivery("d", "Unhealthy", "failedIf holds");
    s.expect_deeds(&["created gate"]);
    open(&s, "yes");
    s.expect_compliant("d");
    s.east.expect_value("old", "one");

    open(&s, "no");
    s.delivery("d", &stages("new"), "");
    s.east.expect_value("gate", "new");
    s.hub.expect("workloadclusters/east", "status: {units: [{reason: Timeout}]}");
    s.restart_agent(0);
    s.settle();
    s.expect_deeds(&[]);
    open(&s, "yes");
    s.east.expect_gone("configmaps/NS/old");
    s.hub.expect(
        "workloadclusters/east",
        "status: {units: [{state: Ready, objects: {total: 2, ready: 2, lastPruned: 1}}]}",
    );

    s.east.patch("configmaps/NS/new", "metadata: {finalizers: [example.com/hold]}");
    s.hub.delete(&s.own("deliveries", "d"));
    s.expect_delivery("d", "Deleting", "waits for example.com/hold");
    s.east.expect_value("gate", "new");
    s.east.patch("configmaps/NS/new", "metadata: {finalizers: null}");
    s.hub.expect_gone(&s.own("deliveries", "d"));
    s.expect_deeds(&["created new", "deleted old", "deleted new", "deleted gate"]);
}

#[test]
fn dependants_start_after_their_dependencies_and_go_before_them() {
    let s = Scenario::start();
    s.delivery("app", &component("c", &maps("app", "one"), ""), "dependsOn: [{name: base}]");
    s.expect_delivery("app", "DependencyNotReady", "Delivery base, which does not exist, is not ready");
    let base = [
        component("first", &maps("gate", "one"), GATE),
        component("second", &maps("second", "one"), "dependsOn: [first]"),
    ]
    .join(", ");
    s.delivery("base", &base, "dependsOn: [{name: app}]");
    let status = s.expect_delivery("app", "DependencyCycle", "");
    assert!(matches(&status, "conditions: [{}, {type: Stalled, status: 'True'}]"), "{status}");
    s.delivery("base", &base, "");
    open(&s, "yes");
    s.expect_compliant("app");

    s.delivery("base", &base.replace("[first]", "[frist]"), "");
    s.expect_delivery("base", "InvalidSpec", "it depends on frist");
    s.delivery("base", &base, "");
    s.expect_compliant("base");
    s.hub.delete(&s.own("deliveries", "base"));
    s.expect_delivery("base", "Deleting", "Delivery app depends on it");
    s.hub.delete(&s.own("deliveries", "app"));
    s.hub.expect_gone(&s.own("deliveries", "base"));
    s.expect_deeds(&[
        "created gate",
        "created second",
        "created app",
        "deleted app",
        "deleted second",
        "deleted gate",
    ]);
}

#[test]
fn a_failed_component_stops_its_siblings_or_with_continue_on_error_only_its_dependants() {
    let s = Scenario::start();
    let components = [
        component("broken", "{jinja: {inline: '{{ nothing }}'}}", ""),
        component("sibling", &maps("sibling", "one"), ""),
        component("dependant", &maps("dependant", "one"), "dependsOn: [broken]"),
    ]
    .join(", ");
    s.delivery("d", &components, "");
    s.expect_delivery("d", "RenderFailed", "inline:1");
    s.settle();
    assert!(s.east.get("configmaps/NS/sibling").is_null());
    s.delivery("d", &components, "continueOnError: true");
    s.east.expect_value("sibling", "one");
    s.settle();
    s.expect_deeds(&["created sibling"]);
}

#[test]
fn an_object_that_a_dependant_shares_goes_with_its_dependency() {
    let s = Scenario::start();
    let components = [
        component("db", &maps("db shared", "one"), ""),
        component("app", &maps("app shared", "one"), "dependsOn: [db]"),
    ];
    s.delivery("d", &components.join(", "), "");
    s.expect_compliant("d");
    s.hub.delete(&s.own("deliveries", "d"));
    s.hub.expect_gone(&s.own("deliveries", "d"));
    let deleted = Vec::from_iter(s.deeds().into_iter().filter(|deed| deed.starts_with("deleted")));
    assert_eq!((deleted.len(), deleted[0].as_str()), (3, "deleted app"), "{deleted:?}");
}
