//! Stages that feed later ones: `get` and `grpc`.

use std::{fs, net::SocketAddr};

use serde_json::json;
use spokesync_tests::{Daemon, Tls, free_address, product};

use crate::{
    gitops::{component, config_map, inline, showing},
    scenario::Scenario,
};

#[test]
fn a_get_is_followed_on_its_cluster_and_what_waits_for_it_keeps_its_objects() {
    let mut s = Scenario::start();
    let get = "{name: peer, get: {apiVersion: v1, kind: ConfigMap, name: 'of-{{ cluster.name }}', fields: {word: data.key}}}";
    let deliver = |s: &Scenario, first: &str| {
        let stages = [inline(&[&config_map(first, "one")]), get.into(), showing("late", "outputs.peer.word")];
        s.delivery("d", &component("c", &stages.join(","), ""), "");
    };
    deliver(&s, "early");
    s.east.expect_value("early", "one");
    let status = s.expect_delivery("d", "WaitingForValues", "there is no ConfigMap of-east");
    assert_eq!(status["complianceState"], "Pending");
    s.east.object("v1", "ConfigMap", "of-east", "", "data: {other: x}");
    s.expect_delivery("d", "WaitingForValues", "has no data.key");
    for word in ["hei", "hola"] {
        s.east.config_map("of-east", word);
        s.east.expect_value("late", word);
    }
    s.expect_compliant("d");

    s.restart_hub();
    s.restart_agent(0);
    s.settle();
    s.expect_deeds(&[]);

    s.east.delete("configmaps/NS/of-east");
    s.expect_delivery("d", "WaitingForValues", "");
    deliver(&s, "renamed");
    s.east.expect_value("renamed", "one");
    s.restart_hub();
    s.settle();
    s.expect_deeds(&["created renamed"]);
    s.east.delete("configmaps/NS/late");
    s.east.expect_value("late", "hola");
    s.east.config_map("of-east", "again");
    s.east.expect_value("late", "again");
    s.east.expect_gone("configmaps/NS/early");

    s.east.delete("configmaps/NS/of-east");
    s.expect_delivery("d", "WaitingForValues", "");
    s.hub.delete(&s.own("deliveries", "d"));
    ["late", "renamed"].iter().for_each(|name| s.east.expect_gone(&format!("configmaps/NS/{name}")));
}

#[test]
fn a_get_that_makes_no_sense_is_named_and_leaves_what_runs_alone() {
    let s = Scenario::start();
    s.secret("login", json!({"password": "hunter2-hunter2"}));
    let deliver = |get: &str, shown: &str| {
        let stages =
            format!("{{name: it, get: {{from: Hub, apiVersion: v1, {get}}}}}, {}", showing("a", shown));
        s.delivery("d", &component("c", &stages, ""), "");
    };
    let login = "kind: Secret, name: login, fields: {p: data.password}";
    deliver(login, "outputs.it.p | b64decode");
    s.east.expect_value("a", "hunter2-hunter2");
    assert!(s.fleet.cli("render delivery/d --cluster east").unwrap().contains("name: a"));
    for (get, shown, reason, words) in [
        ("kind: Secret, name: login, fields: {p: 'data.('}", "1", "InvalidSpec", "fields.p"),
        (
            "kind: Secret, name: login, namespace: NS, fields: {p: data}",
            "1",
            "RenderFailed",
            "only namespace",
        ),
        (
            "kind: Secret, name: spokesync-ca, fields: {p: data}",
            "1",
            "WaitingForValues",
            "there is no Secret",
        ),
        ("kind: Namespace, name: default, fields: {p: metadata}", "1", "RenderFailed", "namespace"),
        ("kind: Secret, name: ../x, fields: {p: data}", "1", "RenderFailed", "not the name of an object"),
        ("kind: Gear, name: g, fields: {p: spec}", "1", "WaitingForValues", "Gear is not served in v1"),
        (login, "outputs.it.p | b64decode | int", "RenderFailed", "inline:6"),
    ] {
        deliver(get, shown);
        let status = s.expect_delivery("d", reason, words).to_string();
        assert!(!status.contains("hunter2"), "{status}");
    }
    s.settle();
    s.expect_deeds(&["created a"]);
}

#[test]
fn a_value_that_comes_and_goes_runs_no_hook_of_an_earlier_stage_again() {
    let s = Scenario::start();
    let hook = "{apiVersion: v1, kind: ConfigMap, metadata: {name: hook, annotations: {helm.sh/hook: 'pre-install,pre-upgrade'}}}";
    let _git = s.repository(&[
        ("Chart.yaml", "{apiVersion: v2, name: c, version: 1.0.0}"),
        ("templates/hook.yaml", hook),
        ("templates/a.yaml", &config_map("a", "one")),
    ]);
    let stages =
        ["{sourceRef: {name: git}, helm: {chart: .}}", &read("peer"), &showing("late", "outputs.it.word")];
    s.delivery("d", &component("c", &stages.join(","), ""), "");
    s.east.expect_value("a", "one");
    for word in ["hei", "hola"] {
        s.east.config_map("peer", word);
        s.east.expect_value("late", word);
        s.expect_compliant("d");
        s.east.delete("configmaps/NS/peer");
        s.expect_delivery("d", "WaitingForValues", "");
    }
    s.settle();
    s.expect_deeds(&["created hook", "created a", "created late", "updated late"]);
}

/// Its output is `it.word`.
fn read(name: &str) -> String {
    format!(
        "{{name: it, get: {{apiVersion: v1, kind: ConfigMap, name: {name}, fields: {{word: data.key}}}}}}"
    )
}

#[test]
fn a_rollback_stands_although_it_changes_what_a_get_reads_and_ends_a_wait() {
    let s = Scenario::start();
    let d = &s.own("deliveries", "d");
    let deliver = |word: &str, wanted: &str| {
        let first = inline(&[&config_map("first", word), &config_map(word, "")]);
        let stages = [first, read(wanted), showing("late", "outputs.it.word")].join(",");
        let readiness = "readiness: [{target: {name: late}, readyIf: \"data.key == 'good'\"}]";
        s.delivery("d", &component("c", &stages, readiness), "rollout: {onFailure: Rollback}");
    };
    deliver("good", "first");
    s.expect_compliant("d");
    s.hub.expect(d, "status: {rollout: {state: Complete}}");
    for (word, wanted, last) in [("bad", "first", "late"), ("stuck", "none", "first")] {
        deliver(word, wanted);
        s.east.expect_value(last, word);
        s.hub.patch(d, "spec: {rollout: {progressDeadline: 1s}}");
        s.expect_delivery("d", "RolledBack", "rolled back: east");
        s.hub.patch(d, "spec: {rollout: {progressDeadline: 1h}}");
        s.east.expect_gone(&format!("configmaps/NS/{word}"));
        s.settle();
        ["first", "late"].iter().for_each(|name| drop(s.east.expect_value(name, "good")));
        s.hub.expect(d, "status: {rollout: {state: RolledBack}}");
    }
}

fn start_expander(s: &Scenario, tls: &Tls, address: SocketAddr) -> Daemon {
    for (name, text) in [("ca.crt", &tls.authority), ("tls.crt", &tls.certificate), ("tls.key", &tls.key)] {
        fs::write(s.folder().join(name), text).unwrap();
    }
    let mut command = product("subnet-expander");
    command.arg(format!("--listen={address}")).arg("--tls").arg(s.folder());
    s.fleet.lab.spawn("expander", command)
}

#[test]
fn an_expander_gives_outputs_or_objects_or_waits_or_fails_and_may_die() {
    let s = Scenario::start();
    let tls = Tls::new(true);
    let address = free_address();
    let deliver = |pool: &str| {
        let call = |name: &str, more: &str| {
            format!(
                "{{name: {name}, grpc: {{expander: {name}, config: {{pool: {pool}, prefix: 16, {more}}}}}}}"
            )
        };
        let stages =
            [call("subnets", ""), showing("a", "outputs.subnets.cidr"), call("subnets-v2", "configMap: b")];
        s.delivery("d", &component("c", &stages.join(","), ""), "");
    };
    deliver("10.0.0.0/8");
    s.expect_delivery("d", "RenderFailed", "the hub has no Secret spokesync-expander-subnets");
    let mut expander = start_expander(&s, &tls, address);
    let configure = |authority: &str| {
        let keys =
            json!({"address": address, "ca.crt": authority, "tls.crt": tls.certificate, "tls.key": tls.key});
        s.secret("spokesync-expander-subnets-v2", keys.clone());
        s.secret("spokesync-expander-subnets", keys);
    };
    configure(&Tls::new(false).authority);
    s.expect_delivery("d", "ExpanderUnavailable", "certificate");
    configure(&tls.authority);
    s.expect_delivery("d", "WaitingForValues", "the cluster has no label number");
    s.hub.kubectl("label wec east number=3");
    s.east.expect_value("a", "10.3.0.0/16");
    s.east.expect("configmaps/NS/b", "data: {cidr: 10.3.0.0/16}");

    deliver("nonsense");
    s.expect_delivery("d", "RenderFailed", "config: pool");
    deliver("10.0.0.0/15");
    s.expect_delivery("d", "RenderFailed", "10.0.0.0/15 has no part 3");
    expander.kill();
    deliver("11.0.0.0/8");
    s.expect_delivery("d", "ExpanderUnavailable", "stage subnet");
    s.settle();
    s.expect_deeds(&["created a", "created b"]);
    let _expander = start_expander(&s, &tls, address);
    s.east.expect_value("a", "11.3.0.0/16");
    s.hub.expect(
        "fleetreports/fleet",
        "status: {components: [{}, {}, {}, {name: expander/subnets}, {name: expander/subnets-v2}]}",
    );
}
