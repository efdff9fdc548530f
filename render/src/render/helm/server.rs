//! The API server that one run of helm is shown, on loopback: a version, discovery, and the objects that it looks up.

use std::{
    convert::Infallible,
    future::{IntoFuture, pending},
    net::Ipv4Addr,
};

use anyhow::Context;
use axum::{
    Router,
    http::{StatusCode, Uri, header},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use spokesync_proto::{random_hex, wire::Api};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};

use super::{
    discovery::{self, AGGREGATED, api_version},
    session::Session,
    view::Address,
};
use crate::render::reader::lookup_failure;

/// The API group through which `kept.tpl` asks its questions. Discovery does not list it, so that `.Capabilities` does
/// not show it.
const OWN_GROUP: &str = "render.spokesync.io";
const MAX_QUESTION_BYTES: usize = 8 << 20;

/// Kinds that every cluster serves. An agent does not report them, as they cannot be listed.
const UNLISTED: [(&str, &str); 7] = [
    ("", "Binding"),
    ("authentication.k8s.io", "SelfSubjectReview"),
    ("authentication.k8s.io", "TokenReview"),
    ("authorization.k8s.io", "LocalSubjectAccessReview"),
    ("authorization.k8s.io", "SelfSubjectAccessReview"),
    ("authorization.k8s.io", "SelfSubjectRulesReview"),
    ("authorization.k8s.io", "SubjectAccessReview"),
];

/// What `kept.tpl` asks.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Question {
    Enter(String),
    Call { function: String, site: String, arguments: Vec<Value> },
    Made(String),
    Rewrite(String),
}

pub struct Server<'a> {
    listener: Option<TcpListener>,
    /// A random prefix that every path must have, as other processes can connect to loopback too.
    secret: String,
    pub url: String,
    version: &'a str,
    apis: Vec<Api>,
    /// The parts of a question that have arrived so far. A long question takes several requests.
    question: String,
    /// Whether helm has asked which kinds the cluster serves.
    pub has_told_kinds: bool,
}

impl<'a> Server<'a> {
    pub async fn bind(version: &'a str, mut apis: Vec<Api>) -> anyhow::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let secret = format!("/{}/", random_hex());
        let url = format!("http://{}{secret}", listener.local_addr()?);
        let unlisted = UNLISTED.into_iter().chain([(OWN_GROUP, "Question")]);
        apis.extend(unlisted.map(|(group, kind)| Api {
            group: group.into(),
            version: "v1".into(),
            kind: kind.into(),
            resource: kind.to_lowercase() + "s",
            namespaced: false,
        }));
        Ok(Self {
            listener: Some(listener),
            secret,
            url,
            version,
            apis,
            question: String::new(),
            has_told_kinds: false,
        })
    }

    /// Answers helm's requests. It returns only with an error that must end the run.
    pub async fn serve(&mut self, session: &mut Session<'_, '_>) -> anyhow::Result<Infallible> {
        let (sender, mut requests) = mpsc::channel::<(String, oneshot::Sender<Option<Value>>)>(1);
        let secret = self.secret.clone();
        let forward = move |uri: Uri| async move {
            let path = uri.path().strip_prefix(&secret);
            let exchange = async {
                let (reply, answer) = oneshot::channel();
                sender.send((path?.to_owned(), reply)).await.ok()?;
                answer.await.ok()
            };
            let (code, body) = match exchange.await {
                Some(Some(body)) => (StatusCode::OK, body),
                Some(None) => (
                    StatusCode::NOT_FOUND,
                    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure",
                    "reason": "NotFound", "code": 404, "message": "the server could not find the requested resource"}),
                ),
                None => (StatusCode::FORBIDDEN, json!({})),
            };
            let media_type =
                if matches!(path, Some("api" | "apis")) { AGGREGATED } else { "application/json" };
            (code, [(header::CONTENT_TYPE, media_type)], body.to_string())
        };
        let http = axum::serve(
            self.listener.take().context("it has served already")?,
            Router::new().fallback(forward),
        );
        let respond = async {
            while let Some((path, reply)) = requests.recv().await {
                let _ = reply.send(self.respond(&path, session).await?);
            }
            pending().await
        };
        tokio::select! {
            Err(error) = http.into_future() => Err(error.into()),
            result = respond => result,
        }
    }

    async fn respond(&mut self, path: &str, session: &mut Session<'_, '_>) -> anyhow::Result<Option<Value>> {
        let segments =
            Vec::from_iter(path.split('/').map(|segment| percent_decode_str(segment).decode_utf8_lossy()));
        let (group, version, rest) = match Vec::from_iter(segments.iter().map(AsRef::as_ref))[..] {
            ["version"] => return Ok(Some(self.version())),
            [root @ ("api" | "apis")] => {
                self.has_told_kinds = true;
                let is_below = |api: &&Api| api.group.is_empty() == (root == "api") && api.group != OWN_GROUP;
                return Ok(Some(discovery::aggregated(self.apis.iter().filter(is_below))));
            }
            ["api", version, ref rest @ ..] => ("", version, rest.to_vec()),
            ["apis", group, version, ref rest @ ..] => (group, version, rest.to_vec()),
            _ => return Ok(None),
        };
        let apis =
            Vec::from_iter(self.apis.iter().filter(|api| api.group == group && api.version == version));
        if apis.is_empty() {
            return Ok(None);
        }
        let is_silent = apis.iter().all(|api| api.kind.is_empty());
        let (namespace, resource, name) = match rest[..] {
            [] => return Ok(Some(discovery::resources(group, version, &apis))),
            _ if is_silent => anyhow::bail!(lookup_failure(format!("{group}/{version} does not answer"))),
            ["questions", part] if group == OWN_GROUP => return self.take_part(part, session).map(Some),
            ["namespaces", namespace, resource] => (namespace, resource, ""),
            ["namespaces", namespace, resource, name] => (namespace, resource, name),
            [resource] => ("", resource, ""),
            [resource, name] => ("", resource, name),
            _ => return Ok(None),
        };
        let is_meant = |api: &&Api| {
            api.resource == resource && (name.is_empty() || api.namespaced != namespace.is_empty())
        };
        let Some(api) = apis.into_iter().find(is_meant).cloned() else { return Ok(None) };
        let kind = format!("{}List", api.kind);
        let mut found =
            session.look_up(Address { api, namespace: namespace.into(), name: name.into() }).await?;
        if !name.is_empty() {
            return Ok(found.pop());
        }
        Ok(Some(
            json!({"apiVersion": api_version(group, version), "kind": kind, "metadata": {}, "items": found}),
        ))
    }

    fn take_part(&mut self, part: &str, session: &mut Session<'_, '_>) -> anyhow::Result<Value> {
        self.question += part;
        anyhow::ensure!(
            self.question.len() <= MAX_QUESTION_BYTES,
            "a text for tpl or a generating function is too long"
        );
        let mut answer = json!({"apiVersion": api_version(OWN_GROUP, "v1"), "kind": "Question"});
        if self.question.ends_with('!') {
            let text = std::mem::take(&mut self.question).replace('_', "/");
            let question = serde_json::from_slice(&BASE64_STANDARD.decode(text.trim_end_matches('!'))?);
            // The parser's error is dropped, as it could quote the question.
            let question =
                question.ok().context("a generating function got arguments that it cannot take")?;
            if let Some(value) = session.answer(question)? {
                answer["value"] = value.into();
            }
        }
        Ok(answer)
    }

    fn version(&self) -> Value {
        let mut numbers = self.version.trim_start_matches('v').split('.');
        json!({"major": numbers.next(), "minor": numbers.next(), "gitVersion": self.version})
    }
}
