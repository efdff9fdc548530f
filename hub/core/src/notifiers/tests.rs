use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use spokesync_api::{
    History, Notification, NotificationEvent as Event, NotifierSpec, NotifierStatus, Reason,
};
use spokesync_render::fetch::{Access, Post};
use spokesync_runtime::{Labels, Name};

use super::{news::Gathering, payload::Receiver};
use crate::{
    clusters::ClusterRecord,
    model::testing::{raw, yaml},
    sources::repository_at,
    standing::{OwnerState, Standing},
};

const REPOSITORY: &str = "https://github.com/team/fleet";
const HOSTILE: &str = "<!channel> *bold* [link](https://example.org) \"}\n🙂";

fn spec(fields: &str) -> NotifierSpec {
    yaml(&format!("{{secretRef: {{name: hook}}, {fields}}}"))
}

fn history(result: &str, commit: &str, clusters: i64) -> History {
    let source = json!({"name": "fleet", "url": "ssh://git@github.com/team/fleet.git", "revision": format!("main@sha1:{commit}")});
    let revision = json!({
        "number": 7, "time": "2026-01-01T00:00:00Z", "digest": "d", "result": result, "clusters": clusters, "sources": [source],
    });
    serde_json::from_value(json!({"history": [revision]})).unwrap()
}

struct Listener {
    spec: NotifierSpec,
    namespace: Option<&'static str>,
    status: NotifierStatus,
    now: Timestamp,
}

impl Listener {
    fn new(fields: &str) -> Self {
        let status = NotifierStatus { reported: Some(Default::default()), ..NotifierStatus::default() };
        Self { spec: spec(fields), namespace: None, status, now: "2026-01-01T00:00:30Z".parse().unwrap() }
    }

    /// Looks at owners that have these names and causes, and are alike otherwise.
    fn look(
        &mut self,
        owners: &[(String, String)],
        state: OwnerState,
        history: &History,
        clusters: &[Value],
    ) {
        let labels = Labels::default();
        let standings = owners.iter().map(|(name, cause)| Standing {
            kind: "Delivery".into(),
            namespace: "shop",
            name,
            labels: &labels,
            state,
            reason: Reason::None,
            cause: cause.clone(),
            history,
            rollout: None,
            clusters: 500,
            updated: 500,
            failed: 0,
        });
        let clusters =
            Vec::from_iter(clusters.iter().map(|cluster| ClusterRecord::new(raw(cluster.clone()))));
        let gathering = Gathering {
            spec: &self.spec,
            namespace: self.namespace,
            repository: Some(repository_at(REPOSITORY)),
            is_complete: true,
            now: self.now,
        };
        gathering.update(&mut self.status, standings, clusters.iter());
    }

    fn receive(&mut self) -> Vec<(Option<Event>, i64)> {
        self.status.outbox.drain(..).map(|it| (it.event, it.count)).collect()
    }
}

fn owners(count: usize, cause: impl Fn(usize) -> String) -> Vec<(String, String)> {
    (0..count).map(|index| (format!("app-{index}"), cause(index))).collect()
}

#[test]
fn equal_failures_are_said_once_and_an_outage_loses_neither_them_nor_the_recovery() {
    let mut listener = Listener::new("type: Slack, events: [Failed, Recovered]");
    let all = owners(500, |_| "no quota".into());
    for _ in 0..3 {
        listener.look(&all, OwnerState::Failed, &history("Failed", "a", 0), &[]);
    }
    listener.look(&all, OwnerState::Progressing, &history("Progressing", "a", 0), &[]);
    listener.look(&all, OwnerState::Delivered, &history("Delivered", "a", 500), &[]);
    assert_eq!(listener.receive(), [(Some(Event::Failed), 500), (Some(Event::Recovered), 500)]);

    listener.look(
        &owners(500, |index| index.to_string()),
        OwnerState::Failed,
        &history("Failed", "a", 0),
        &[],
    );
    assert_eq!(Vec::from_iter(listener.receive().iter().map(|(_, count)| *count)), [1, 1, 1, 1, 1, 495]);
}

#[test]
fn a_full_outbox_stays_bounded_and_the_last_word_is_true() {
    let mut listener = Listener::new("type: Slack, events: [Failed, Recovered]");
    let one = owners(1, |_| "no quota".into());
    for state in [OwnerState::Delivered, OwnerState::Failed].repeat(200) {
        listener.look(&one, state, &history("Failed", "a", 0), &[]);
    }
    let mut heard = listener.receive();
    assert!(heard.len() <= 100);
    listener.look(&one, OwnerState::Failed, &history("Failed", "a", 0), &[]);
    heard.extend(listener.receive());
    assert_eq!(heard.last(), Some(&(Some(Event::Failed), 1)));
}

#[test]
fn clusters_are_news_after_a_minute_and_a_tenant_hears_only_of_its_namespace() {
    let away = json!({"type": "Connected", "status": "False", "reason": "StreamClosed", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let cluster =
        |index| json!({"metadata": {"name": format!("c{index}")}, "status": {"conditions": [away]}});
    let clusters = Vec::from_iter((0..500).map(cluster));
    let mut listener = Listener::new("type: Slack");
    listener.look(&[], OwnerState::Failed, &History::default(), &clusters);
    assert_eq!(listener.receive(), []);
    listener.now += Duration::from_secs(30);
    listener.look(&[], OwnerState::Failed, &History::default(), &clusters);
    assert_eq!(listener.receive(), [(Some(Event::ClusterDisconnected), 500)]);

    let mut tenant =
        Listener { namespace: Some("another"), now: listener.now, ..Listener::new("type: Slack") };
    tenant.look(&owners(1, |_| "no quota".into()), OwnerState::Failed, &History::default(), &clusters);
    assert_eq!(tenant.receive(), []);
}

#[test]
fn a_commit_gets_a_few_statuses_whatever_the_fleet_and_none_is_left_pending() {
    let mut listener = Listener::new("type: CommitStatus");
    let one = owners(1, |_| String::new());
    let mut said = Vec::new();
    let mut look = |state, history| {
        listener.look(&one, state, &history, &[]);
        let line = |it: Notification| format!("{} {}", it.commit.unwrap().sha, it.message);
        said.extend(listener.status.outbox.drain(..).map(line));
    };
    for clusters in 0..300 {
        look(OwnerState::Progressing, history("Progressing", "a", clusters));
    }
    look(OwnerState::Delivered, history("Delivered", "b", 500));
    assert_eq!(
        said,
        ["a 0 of 500", "a 125 of 500", "a 250 of 500", "a superseded by b", "b 500 of 500, delivered"]
    );
}

fn post(fields: &str, address: &str, message: &str) -> Result<Post, String> {
    let secret = [("address", address), ("token", "secret\n")];
    let secret = secret.map(|(key, value)| (key.to_owned(), value.as_bytes().to_vec()));
    let access = Access { secret: std::collections::BTreeMap::from(secret).into(), ..Access::default() };
    let notification = json!({
        "id": 3, "time": "2026-01-01T00:00:00Z", "event": "Failed", "subjects": ["Delivery/shop/app"], "count": 1,
        "message": message, "commit": {"sha": "abc", "phase": "Failed"},
    });
    let name = Name::new("shop", "all");
    Ok(Receiver::new(&name, "uid", &spec(fields), access)?
        .post(&serde_json::from_value(notification).unwrap()))
}

#[test]
fn text_from_clusters_goes_only_where_it_stays_text_and_within_each_limit() {
    let body = |fields, message: &str| -> Value {
        serde_json::from_str(&post(fields, REPOSITORY, message).unwrap().body).unwrap()
    };
    let slack = body("type: Slack", HOSTILE);
    assert_eq!(slack["text"], "Failed: Delivery/shop/app");
    assert_eq!(slack["blocks"][1]["text"], json!({"type": "plain_text", "text": HOSTILE, "emoji": false}));
    let run = &body("type: Teams", HOSTILE)["attachments"][0]["content"]["body"][1]["inlines"][0];
    assert_eq!((&run["type"], &run["text"]), (&json!("TextRun"), &json!(HOSTILE)));
    let event = body("type: CloudEvents", HOSTILE);
    assert_eq!((&event["id"], &event["data"]["message"]), (&json!("uid-3"), &json!(HOSTILE)));

    let long = "é🙂".repeat(4000);
    let length = |text: &Value| text.as_str().unwrap().chars().count();
    assert_eq!(length(&body("type: Slack", &long)["blocks"][1]["text"]["text"]), 3000);
    assert_eq!(body("type: CommitStatus", &long)["description"], "é".repeat(139) + "…");
}

#[test]
fn the_web_address_of_a_repository_leads_to_the_api_of_its_host() {
    for (provider, address, api) in [
        ("null", "https://github.com/a/b.git\n", "https://api.github.com/repos/a/b"),
        ("GitHub", "https://git.example.org/a/b/", "https://git.example.org/api/v3/repos/a/b"),
        ("null", "https://gitlab.com/a/b/c", "https://gitlab.com/api/v4/projects/a%2Fb%2Fc"),
        ("Gitea", "https://example.org/git/a/b", "https://example.org/git/api/v1/repos/a/b"),
    ] {
        let post = post(&format!("type: CommitStatus, provider: {provider}"), address, "").unwrap();
        assert_eq!(post.url, format!("{api}/statuses/abc"));
        assert_eq!(post.authorization.as_deref(), Some("Bearer secret"));
    }
    for (fields, address, fault) in [
        ("type: CommitStatus", "https://example.org/a/b", "set provider"),
        ("type: CommitStatus", "https://github.com/a", "web address"),
        ("type: Slack", "http://example.org", "insecure"),
        ("type: Slack, insecure: true", "file:///etc/passwd", "must start with"),
    ] {
        assert!(post(fields, address, "").is_err_and(|error| error.contains(fault)), "{address}");
    }
}
