//! Revisions, and the undo that goes back to one.

use serde_json::{Value, json};
use spokesync_tests::eventually;

use crate::{
    gitops::{component, config_map, inline},
    scenario::{CONFIG_MAPS, Scenario},
};

const POLICY: &str = "bindingpolicies/p";

/// Waits until the owner's newest revision has this number and has been delivered, and returns the history.
#[track_caller]
pub fn expect_revision(s: &Scenario, owner: &str, number: u32) -> Value {
    eventually(|| {
        let history = s.hub.get(owner)["status"]["history"].take();
        let is_there = history[0]["number"] == number && history[0]["result"] == "Delivered";
        if is_there { Ok(history) } else { Err(format!("revision {number} is not delivered: {history}")) }
    })
}

fn revision_secrets(s: &Scenario) -> Vec<String> {
    let line = format!("--namespace {} get secrets -l spokesync.io/revision-of -o name", s.fleet.namespace);
    s.hub.kubectl(&line).lines().map(String::from).collect()
}

#[track_caller]
fn expect_secrets(s: &Scenario, count: usize) -> Vec<String> {
    eventually(|| {
        Some(revision_secrets(s)).filter(|all| all.len() == count).ok_or(format!("not {count} Secrets"))
    })
}

#[test]
fn an_undo_of_a_delivery_moves_no_other_user_of_its_source_and_holds_until_the_next_commit() {
    let mut s = Scenario::start();
    let d = &s.own("deliveries", "d");
    let (repository, _web) = s.repository(&[
        ("d/a.yaml", &config_map("a", "one")),
        (
            "d/login.yaml",
            "{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {word: '${word}'}}",
        ),
        ("other/b.yaml", &config_map("b", "one")),
    ]);
    s.secret("words", json!({"word": "first-password"}));
    let folder = |path: &str, more: &str| {
        component(
            "c",
            &format!("{{sourceRef: {{name: git}}, manifests: {{path: {path}}}, substitute: true}}"),
            more,
        )
    };
    s.delivery("d", &folder("d", "valuesFrom: [{kind: Secret, name: words, key: '*'}]"), "");
    s.delivery("other", &folder("other", ""), "");
    expect_revision(&s, d, 1);

    repository.write(&[
        ("d/a.yaml", &config_map("a", "two")),
        ("d/new.yaml", &config_map("new", "two")),
        ("other/b.yaml", &config_map("b", "two")),
    ]);
    repository.git("add --all");
    repository.git("commit --message=Raise");
    s.reconcile("sources", "git");
    let history = expect_revision(&s, d, 2);
    assert_eq!(
        (&history[0]["sources"][0]["subject"], &history[0]["clusterNames"]),
        (&json!("Raise"), &json!(["east"]))
    );
    s.secret("words", json!({"word": "second-password"}));
    expect_revision(&s, d, 3);

    let diff = s.fleet.cli_command("diff delivery/d --revision 1..3").output().unwrap();
    let diff = String::from_utf8([diff.stdout, diff.stderr].concat()).unwrap();
    assert!(diff.contains("key: one") && diff.contains("key: two") && diff.contains("login"), "{diff}");
    assert!(!(diff + &s.hub.get(d).to_string()).contains("-password"));

    s.fleet.cli("rollout undo delivery/d --to 1").unwrap();
    s.fleet.cli("wait delivery/d --timeout 1m").unwrap();
    assert_eq!(s.east.get("configmaps/NS/a")["data"]["key"], "one");
    // This is `first-password`.
    s.east.expect("secrets/NS/login", "data: {word: Zmlyc3QtcGFzc3dvcmQ=}");
    s.east.expect_gone("configmaps/NS/new");
    s.expect_delivery("d", "Compliant", "revision 3 is undone");

    // None of this is an edit of what the Delivery is made from.
    s.hub.patch(d, "metadata: {annotations: {incident: open}}");
    s.hub.delete(&s.own("secrets", "words"));
    s.hub.expect(d, "status: {observedInputs: {Secret/words: ''}}");
    s.secret("words", json!({"word": "second-password"}));
    s.restart_hub();
    s.restart_agent(0);
    s.settle();
    s.east.expect_value("a", "one");
    s.east.expect_value("b", "two");
    s.hub.expect(
        d,
        "{metadata: {generation: 1}, status: {history: [{result: Undone}, {result: Undone}, {clusters: 1}]}}",
    );
    let table = s.fleet.cli("history delivery/d").unwrap();
    assert!(table.starts_with("Undo in force") && table.contains("\"Raise\" by "), "{table}");
    let runs: Value =
        serde_json::from_str(&s.fleet.cli("history delivery/d --cluster east -o json").unwrap()).unwrap();
    let numbers = runs["runs"].as_array().unwrap().iter().map(|run| run["revision"]["number"].as_u64());
    assert_eq!(Vec::from_iter(numbers), [1, 3, 2, 1].map(Some));

    s.push(&repository, &[("d/a.yaml", &config_map("a", "three"))]);
    s.east.expect_value("a", "three");
    expect_revision(&s, d, 4);
    s.hub.expect(d, "status: {undo: null}");

    // The first three commits leave the repository.
    repository.git("checkout --orphan anew");
    repository.commit(&[("d/a.yaml", &config_map("a", "four"))]);
    for line in ["branch -M trunk", "reflog expire --expire=now --all", "gc --prune=now"] {
        repository.git(line);
    }
    s.restart_hub();
    expect_revision(&s, d, 5);
    let refusal = s.fleet.cli("rollout undo delivery/d --to 2").unwrap_err();
    assert!(refusal.contains("revision 2 can no longer be had: Source git"), "{refusal}");
    s.east.expect_value("a", "four");
}

#[test]
fn an_undo_of_a_policy_obeys_the_brake_and_old_revisions_leave_with_their_secrets() {
    let s = Scenario::with_flags(&["--deletion-brake=1"]);
    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    expect_revision(&s, POLICY, 1);
    s.hub.apply(
        &["a", "b", "c"].map(|name| config_map(&format!("{name}, namespace: NS"), "two")).join("---\n"),
    );
    assert_eq!(expect_revision(&s, POLICY, 2)[0]["clusters"], 2);
    let diff = s.fleet.cli_command("diff bp/p --revision 1..2").output().unwrap();
    assert!(String::from_utf8_lossy(&diff.stdout).contains("key: one"), "{diff:?}");

    s.fleet.cli("rollout undo bp/p").unwrap();
    s.both().iter().for_each(|site| drop(site.expect_value("a", "one")));
    s.hub.expect("workloadclusters/east", "status: {heldDeletions: {count: 2}}");
    s.east.expect_value("b", "two");
    s.fleet.cli("rollout undo bp/p --to 2").unwrap();
    s.hub.expect("workloadclusters/east", "status: {heldDeletions: null}");
    s.east.expect_value("a", "two");

    let secrets = expect_secrets(&s, 2);
    s.hub.kubectl(&format!("--namespace {} delete {}", s.fleet.namespace, secrets[0]));
    assert!(s.fleet.cli("rollout undo bp/p").unwrap_err().contains("revision 1 can no longer be had"));
    s.hub.config_map("a", "three");
    expect_revision(&s, POLICY, 3);
    expect_secrets(&s, 2);
    s.hub.patch(POLICY, "spec: {historyLimit: 1}");
    expect_secrets(&s, 1);
    s.hub.delete(POLICY);
    expect_secrets(&s, 0);
}

#[test]
fn an_undo_goes_back_to_the_version_of_a_chart_and_a_parent_does_not_revert_it() {
    let s = Scenario::start();
    let web = spokesync_tests::Web::start(&s.folder(), None, None);
    let publish = |version: &str| {
        let chart = s.folder().join("shop");
        std::fs::create_dir_all(chart.join("templates")).unwrap();
        std::fs::write(
            chart.join("Chart.yaml"),
            format!("{{apiVersion: v2, name: shop, version: {version}}}"),
        )
        .unwrap();
        std::fs::write(chart.join("templates/a.yaml"), config_map("a", "v{{ .Chart.Version }}")).unwrap();
        s.tool("helm", "package shop --destination charts");
        s.tool("helm", "repo index charts");
    };
    publish("1.0.0");
    s.source("charts", &format!("helm: {{url: '{}/charts'}}, insecure: true, interval: 1h", web.url));
    let chart = component("c", "{sourceRef: {name: charts}, helm: {chart: shop, version: 1.x}}", "");
    s.delivery("d", &chart, "");
    let d = &s.own("deliveries", "d");
    expect_revision(&s, d, 1);
    publish("1.1.0");
    s.reconcile("sources", "charts");
    assert_eq!(expect_revision(&s, d, 2)[0]["charts"], json!(["shop 1.1.0"]));

    s.fleet.cli("rollout undo delivery/d").unwrap();
    s.east.expect_value("a", "v1.0.0");
    // A parent applies the same spec again.
    s.delivery("d", &chart, "");
    s.reconcile("deliveries", "d");
    s.settle();
    s.east.expect_value("a", "v1.0.0");

    s.delivery("d", &component("c", &inline(&[&config_map("a", "plain")]), ""), "");
    expect_revision(&s, d, 3);
    s.fleet.cli("rollout undo delivery/d --to 2").unwrap();
    s.east.expect_value("a", "v1.1.0");
}
