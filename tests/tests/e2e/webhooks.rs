//! Push webhooks, from a real Gitea and from senders that get it wrong.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use serde_json::json;
use spokesync_tests::{Daemon, Repository, block_on, eventually, free_address};

use crate::{
    gitops::{component, config_map},
    scenario::Scenario,
    servers::Gitea,
};

const LISTEN: &str = "--webhook-listen=127.0.0.1:0";

fn address_of(hub: &Daemon) -> String {
    hub.wait_for_log("receiving webhooks")["address"].as_str().unwrap().into()
}

/// Makes the Source `git` with the token `sesame`, delivers it, and returns the path of its webhook.
fn follow(s: &Scenario, url: &str) -> String {
    s.secret("hook", json!({"token": "sesame\n"}));
    s.source(
        "git",
        &format!(
            "git: {{url: '{url}'}}, insecure: true, interval: 1h, webhook: {{secretRef: {{name: hook}}}}"
        ),
    );
    s.delivery("d", &component("c", "{sourceRef: {name: git}, manifests: {}}", ""), "");
    s.east.expect_value("a", "one");
    s.expect_reason("sources", "git", "Fetched", "")["webhookPath"].as_str().unwrap().into()
}

#[test]
fn a_push_to_gitea_is_delivered_through_a_replica_that_does_not_lead() {
    let s = Scenario::start();
    let standby = s.fleet.start_replica(free_address(), &[LISTEN]);
    let gitea = Gitea::start(&s);
    let repository = Repository::create(s.folder().join("shop"));
    let push = |value: &str| {
        repository.commit(&[("a.yaml", &config_map("a", value))]);
        gitea.push(&repository);
    };
    push("one");
    let path = follow(&s, &gitea.url());
    let config = json!({"url": format!("http://{}{path}", address_of(&standby)), "content_type": "json", "secret": "sesame"});
    let hook = json!({"type": "gitea", "active": true, "events": ["push"], "config": config});
    gitea.call("repos/lab/shop/hooks", Some(hook)).unwrap();
    push("two");
    s.east.expect_value("a", "two");
    assert!(standby.metric("spokesync_hub_webhooks_total{result=\"accepted\"}") >= 1.0);
}

#[test]
fn a_bad_request_changes_nothing_and_a_push_during_a_fetch_is_not_lost() {
    let s = Scenario::with_flags(&[LISTEN]);
    let (repository, web) = s.repository(&[("a.yaml", &config_map("a", "one"))]);
    let path = follow(&s, &format!("{}/repo", web.url));
    let address = address_of(&s.hub_process);
    let post = |path: &str, header: &str, value: &str| {
        let request = reqwest::Client::new().post(format!("http://{address}{path}")).header(header, value);
        block_on(async { request.body(r#"{"after": "not a commit"}"#).send().await })
            .unwrap()
            .status()
            .as_u16()
    };
    let announce = || post(&path, "X-Gitlab-Token", "sesame");
    eventually(|| (announce() == 200).then_some(()).ok_or("the webhook is not served".into()));

    // The first fetch has learnt the branch's commit, and is still downloading when the second push comes.
    s.reconcile("sources", "git");
    web.slow_down(Duration::from_secs(1));
    let requests = web.log().len();
    repository.commit(&[("a.yaml", &config_map("a", "two"))]);
    assert_eq!(announce(), 200);
    eventually(|| (web.log().len() >= requests + 2).then_some(()).ok_or("no fetch has begun".into()));
    repository.commit(&[("a.yaml", &config_map("a", "three"))]);
    assert_eq!(announce(), 200);
    web.slow_down(Duration::ZERO);
    s.east.expect_value("a", "three");

    let requested = || s.hub.get(&s.own("sources", "git"))["metadata"]["annotations"].take();
    let before = requested();
    assert_eq!(post(&path, "X-Gitlab-Token", "guess"), 403);
    assert_eq!(post(&path, "X-Hub-Signature-256", &format!("sha256={}", "0".repeat(64))), 403);
    assert_eq!(post(&format!("{path}-other"), "X-Gitlab-Token", "sesame"), 403);
    let mut socket = TcpStream::connect(&address).unwrap();
    write!(socket, "POST {path} HTTP/1.1\r\nX-Gitlab-Token: sesame\r\nContent-Length: 30000000\r\n\r\n")
        .unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 413"), "{answer}");
    assert!((0..200).any(|_| post(&path, "X-Gitlab-Token", "guess") == 429));
    assert_eq!(requested(), before);

    s.secret("hook", json!({"token": "", "secret": "sesame"}));
    s.hub.expect(
        &s.own("sources", "git"),
        "status: {warnings: [
        'NoToken: there is no Secret hook with a key token, so the webhook refuses all',
        'UnusedKey: this Source does not read the key secret of Secret hook']}",
    );
}
