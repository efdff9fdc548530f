//! A Delivery's options for drift, replacement, dry runs and reloads.

use crate::{
    gitops::{component, config_map, inline, maps},
    scenario::Scenario,
};

const DEPLOYMENT: &str = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\nspec: {selector: {matchLabels: {app: a}}, template: \
                          {metadata: {labels: {app: a}}, spec: {containers: [{name: c, image: i, envFrom: [{configMapRef: {name: a}}, {secretRef: {name: local}}]}]}}}\n";

#[test]
fn drift_is_corrected_reported_or_left_and_a_suspension_stops_everything() {
    let mut s = Scenario::start();
    let objects = component("c", &maps("a b", "one"), "");
    let meddle =
        |s: &Scenario, name: &str| s.east.patch(&format!("configmaps/NS/{name}"), "data: {key: mine}");
    s.delivery("d", &objects, "drift: {ignore: [{target: {name: b}, paths: [/data/key]}]}");
    s.expect_compliant("d");
    for name in ["b", "a"] {
        meddle(&s, name);
    }
    s.east.expect_value("a", "one");
    s.delivery("d", &objects, "drift: {mode: Report, ignore: [{target: {name: b}, paths: [/data/key]}]}");
    s.expect_compliant("d");
    s.settle();
    s.east.delete("configmaps/NS/a");
    s.expect_delivery("d", "Drifted", "ConfigMap/NS/a: someone deletes it");
    s.hub.expect(
        "workloadclusters/east",
        "status: {complianceState: NonCompliant, units: [{objects: {drifted: 1}}]}",
    );
    s.expect_stored(1);
    s.restart_agent(0);
    s.hub.patch(&s.own("deliveries", "d"), "spec: {drift: {mode: Disabled}}");
    s.expect_compliant("d");
    s.settle();
    s.expect_deeds(&[]);
    s.east.expect_value("b", "mine");
    s.hub.patch(&s.own("deliveries", "d"), "spec: {drift: {mode: Correct}}");
    s.east.expect_value("a", "one");

    s.delivery("d", &component("c", &maps("a", "two"), ""), "suspend: true");
    assert_eq!(s.expect_delivery("d", "Suspended", "")["complianceState"], "Suspended");
    s.settle();
    meddle(&s, "a");
    s.hub.delete(&s.own("deliveries", "d"));
    s.expect_delivery("d", "Suspended", "once it is resumed");
    s.settle();
    s.hub.patch(&s.own("deliveries", "d"), "spec: {deletionPolicy: Orphan}");
    s.hub.expect_gone(&s.own("deliveries", "d"));
    for name in ["a", "b"] {
        s.east.expect(
            &format!("configmaps/NS/{name}"),
            "{data: {key: mine}, metadata: {labels: {spokesync.io/managed: left-orphaned}}}",
        );
    }
}

#[test]
fn a_dry_run_changes_nothing_and_options_decide_what_is_replaced_kept_or_left() {
    let s = Scenario::start();
    let sealed = |value: &str| inline(&[&format!("{}immutable: true\n", config_map("sealed", value))]);
    let all = |value: &str, force: bool| {
        let parts = [
            component("a", &sealed(value), &format!("force: {force}")),
            component("b", &maps("once", value), "createOnly: true"),
            component("c", &maps("kept", value), "prune: false"),
        ];
        parts.join(", ")
    };
    s.delivery("d", &all("one", false), "");
    s.expect_compliant("d");
    s.delivery("d", &all("two", false), "dryRun: true");
    s.expect_delivery("d", "ApplyFailed", "immutable");
    s.delivery("d", &all("two", true), "dryRun: true");
    s.expect_delivery("d", "DryRunPassed", "");
    s.settle();
    assert_eq!(s.deeds().len(), 3, "{:?}", s.deeds());
    s.delivery("d", &all("two", true), "");
    s.expect_compliant("d");
    for (name, value) in [("sealed", "two"), ("once", "one"), ("kept", "two")] {
        s.east.expect_value(name, value);
    }
    s.hub.delete(&s.own("deliveries", "d"));
    s.hub.expect_gone(&s.own("deliveries", "d"));
    s.settle();
    assert!(s.east.get("configmaps/NS/sealed").is_null() && s.deeds().contains(&"released kept".into()));
}

#[test]
fn a_workload_is_stamped_anew_when_a_config_map_or_secret_that_it_uses_changes() {
    let mut s = Scenario::start();
    let deliver = |s: &Scenario, value: &str| {
        s.delivery(
            "d",
            &component("c", &inline(&[DEPLOYMENT, &config_map("a", value)]), "wait: false"),
            "reloadOnConfigChange: true",
        )
    };
    let generation = |s: &Scenario, number: u32| {
        s.east.expect("deployments/NS/web", &format!("metadata: {{generation: {number}}}"))
    };
    deliver(&s, "one");
    s.expect_compliant("d");
    generation(&s, 1);
    deliver(&s, "two");
    generation(&s, 2);
    s.east.object("v1", "Secret", "local", "", "stringData: {a: b}");
    generation(&s, 3);
    s.east.patch("secrets/NS/local", "metadata: {labels: {no: change}}");
    s.restart_agent(0);
    s.settle();
    s.expect_deeds(&[]);
    generation(&s, 3);
}
