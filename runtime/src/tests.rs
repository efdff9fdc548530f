//! Tests of lists, watches and the Lease, against a mock server on loopback that is busy, or has gone back in time.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::mpsc,
    task::JoinSet,
    time::{Instant, timeout},
};

use crate::{
    Kube, Name, ResourceType, Revision,
    lease::Election,
    watch::{Query, WatchEvent, follow},
};

const LONG: Duration = Duration::from_secs(60);

/// Starts a mock API server. `answer` is given each request's method and path as one line, and its body.
async fn serve(answer: impl FnMut(String, Value) -> Response + Send + 'static) -> (Kube, JoinSet<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let answer = Arc::new(Mutex::new(answer));
    let url = format!("http://{}", listener.local_addr().unwrap());
    let handle = move |request: Request| async move {
        let line = format!("{} {}", request.method(), request.uri());
        let body = axum::body::to_bytes(request.into_body(), 1 << 20).await.unwrap();
        answer.lock().unwrap()(line, serde_json::from_slice(&body).unwrap_or_default())
    };
    let mut tasks = JoinSet::new();
    tasks.spawn(async { axum::serve(listener, Router::new().fallback(handle)).await.unwrap() });
    (Kube::new(kube::Config::new(url.parse().unwrap())).unwrap(), tasks)
}

fn lease(version: &str) -> Value {
    json!({"metadata": {"name": "l", "namespace": "n", "resourceVersion": version}})
}

fn list(version: &str) -> Response {
    json!({"metadata": {"resourceVersion": version}, "items": [lease(version)]}).to_string().into_response()
}

fn silence() -> Response {
    Body::from_stream(futures::stream::pending::<std::io::Result<String>>()).into_response()
}

/// Follows Leases, and returns the revisions of the first `count` lists.
async fn listed(kube: Kube, count: usize) -> Vec<Revision> {
    let (sender, mut events) = mpsc::channel(1);
    let collect = async {
        let mut revisions = Vec::new();
        while revisions.len() < count {
            if let Some(WatchEvent::Listed { revision, .. }) = events.recv().await {
                revisions.push(revision);
            }
        }
        revisions
    };
    tokio::select! {
        never = follow(kube, Query::all(ResourceType::of::<Lease>()), sender, |event| event) => match never {},
        revisions = timeout(LONG, collect) => revisions.unwrap(),
    }
}

#[tokio::test]
async fn a_watch_lists_again_when_the_server_has_gone_back_and_waits_as_long_as_it_is_told() {
    let mut is_restored = false;
    let mut refusals = vec![true, false];
    let mut not_before = Instant::now();
    let (kube, _server) = serve(move |line, _| {
        assert!(Instant::now() >= not_before, "{line} comes within the pause");
        let is_a_watch = line.contains("watch=true");
        is_restored |= is_a_watch;
        if refusals.pop_if(|of_a_watch| *of_a_watch == is_a_watch).is_some() {
            not_before = Instant::now() + Duration::from_secs(1);
            return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")], "later").into_response();
        }
        if is_a_watch { silence() } else { list(if is_restored { "10" } else { "1000" }) }
    })
    .await;
    assert_eq!(listed(kube, 2).await, ["1000", "10"].map(Revision::of));
}

#[tokio::test]
async fn a_candidate_does_not_trust_a_silent_watch() {
    let (kube, _server) = serve(|line, body| match line {
        _ if line.contains("watch=true") => silence(),
        _ if line.contains("/leases?") => list("1000"),
        _ if line.starts_with("GET") => lease("10").to_string().into_response(),
        _ if body["metadata"]["resourceVersion"] == "10" => body.to_string().into_response(),
        _ => StatusCode::CONFLICT.into_response(),
    })
    .await;
    let term = timeout(LONG, Election::new(&kube, Name::new("n", "l"), "me".into()).win()).await;
    assert!(!term.unwrap().has_ended());
}
