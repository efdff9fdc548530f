//! Notifiers, with a receiver of CloudEvents and a real Gitea.

use std::fs;

use serde_json::{Value, json};
use spokesync_tests::{Repository, Web, eventually, matches};

use crate::{
    gitops::{component, config_map, inline},
    history::expect_revision,
    scenario::Scenario,
    servers::Gitea,
    tenants,
};

const READINESS: &str =
    "readiness: [{target: {kind: ConfigMap}, readyIf: 'true', failedIf: \"data.key == 'bad'\"}]";

/// Waits until the receiver has taken exactly these events, each with its subject. A repeat of an ID is dropped.
#[track_caller]
fn expect_heard(web: &Web, wanted: &[String]) {
    eventually(|| {
        let mut events =
            Vec::from_iter(web.posts().iter().map(|body| serde_json::from_str::<Value>(body).unwrap()));
        events.dedup();
        let line = |event: &Value| {
            format!("{} {}", event["type"].as_str().unwrap(), event["subject"].as_str().unwrap())
        };
        let heard = Vec::from_iter(events.iter().map(line));
        (heard == wanted).then_some(()).ok_or(format!("{events:#?}"))
    });
}

#[test]
fn a_failure_and_its_recovery_outlast_a_dead_receiver_and_a_restart() {
    let mut s = Scenario::start();
    let web = Web::start(&s.folder(), None, Some("Bearer sesame"));
    s.secret("hook", json!({"address": format!("{}/hook-password\n", web.url), "token": "sesame"}));
    let spec =
        "spec: {type: CloudEvents, secretRef: {name: hook}, insecure: true, events: [Failed, Recovered]}";
    s.put("spokesync.io/v1alpha1", "Notifier", "all", spec);
    s.expect_reason("notifiers", "all", "Listening", "");
    let deliver =
        |value| s.delivery("d", &component("c", &inline(&[&config_map("a", value)]), READINESS), "");

    deliver("bad");
    let status = s.expect_reason("notifiers", "all", "SendFailed", "404");
    assert!(!status.to_string().contains("password"), "{status}");
    deliver("good");
    s.expect_compliant("d");
    s.hub.expect(&s.own("notifiers", "all"), "status: {outbox: [{event: Failed}, {event: Recovered}]}");
    s.hub_process.kill();
    fs::write(s.folder().join("hook-password"), "").unwrap();
    s.hub_process = s.fleet.start_hub(&[]);
    let subject = format!("Delivery/{}/d", s.fleet.namespace);
    expect_heard(&web, &["Failed", "Recovered"].map(|event| format!("io.spokesync.{event} {subject}")));
    s.expect_reason("notifiers", "all", "Listening", "");
}

#[test]
fn a_tenants_notifier_cannot_reach_a_private_address() {
    let s = tenants::start(&[]);
    let web = Web::start(&s.folder(), None, None);
    s.hub.object("v1", "Secret", "hook", "", &format!("stringData: {{address: '{}/hook'}}", web.url));
    s.hub.object(
        "spokesync.io/v1alpha1",
        "Notifier",
        "all",
        "",
        "spec: {type: Slack, secretRef: {name: hook}, insecure: true}",
    );
    tenants::deliver(&s, "d", &component("c", &inline(&[&config_map("a", "bad")]), READINESS), "");
    s.hub.expect_reason("notifiers/NS/all", "SendFailed", "address");
    assert_eq!(web.log(), [""; 0]);
}

#[test]
fn gitea_shows_one_status_for_the_fleet_on_each_commit() {
    let s = Scenario::start();
    let gitea = Gitea::start(&s);
    let repository = Repository::create(s.folder().join("shop"));
    let push = |value: &str| {
        let commit = repository.commit(&[("a.yaml", &config_map("a", value))]);
        gitea.push(&repository);
        commit
    };
    let expect_status = |commit: &str, pattern: &str| {
        eventually(|| {
            let answer = gitea.call(&format!("repos/lab/shop/commits/{commit}/status"), None)?;
            matches(&answer["statuses"], &format!("[{{{pattern}}}]")).then_some(()).ok_or(answer.to_string())
        })
    };
    let token =
        gitea.call("users/lab/tokens", Some(json!({"name": "t", "scopes": ["write:repository"]}))).unwrap();
    s.secret("gitea", json!({"address": gitea.url().trim_end_matches(".git"), "token": token["sha1"]}));
    let spec = "spec: {type: CommitStatus, provider: Gitea, secretRef: {name: gitea}, insecure: true}";
    s.put("spokesync.io/v1alpha1", "Notifier", "all", spec);

    let first = push("one");
    s.source("git", &format!("git: {{url: '{}'}}, insecure: true, interval: 1h", gitea.url()));
    let spec = format!(
        "spec: {{clusterSelectors: [{{}}], components: [{}], rollout: {{steps: [
           {{name: canary, clusterSelectors: [{{matchLabels: {{side: east}}}}]}}, {{name: prod, clusterSelectors: [{{}}], approval: {{}}}}]}}}}",
        component("c", "{sourceRef: {name: git}, manifests: {}}", READINESS)
    );
    s.put("spokesync.io/v1alpha1", "Delivery", "d", &spec);
    expect_status(&first, "status: pending, description: '1 of 2, step prod awaits an approval'");
    s.fleet.cli("rollout approve delivery/d").unwrap();
    expect_revision(&s, &s.own("deliveries", "d"), 1);
    expect_status(&first, &format!("status: success, context: spokesync/Delivery/{}/d", s.fleet.namespace));

    let second = push("bad");
    s.reconcile("sources", "git");
    expect_status(&second, "status: failure, description: '~east'");
    expect_status(&first, "status: success");
}
