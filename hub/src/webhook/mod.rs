//! Receives the push webhooks of git servers and registries. A good request only annotates its Source, so any replica
//! can take it, and nothing in its body is believed.

mod hook;
mod proof;

use std::{
    collections::HashMap,
    convert::Infallible,
    net::IpAddr,
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use spokesync_api::{Source, names::webhook_path};
use spokesync_runtime::{
    Kube, RawObject, ResourceType,
    watch::{Query, WatchEvent, follow},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::timeout,
};

use self::{hook::Hook, proof::Proof};
use crate::{link::next_socket, metrics::METRICS};

/// GitHub sends no larger body. A body is hashed as it comes, and is not kept.
const MAX_BODY_BYTES: usize = 25 << 20;
const MAX_HEAD_BYTES: usize = 32 << 10;
const MAX_CONNECTIONS: usize = 512;
/// How long a connection may last. It carries one request.
const DEADLINE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
enum Verdict {
    Accepted,
    /// It is the same for a wrong signature and an unknown path, so that a stranger cannot learn which Sources exist.
    Refused,
    NotAPost,
    TooLarge,
    TooMany,
    Unavailable,
}

impl Verdict {
    /// The label for the metric, the status, and the text of the answer.
    fn parts(self) -> (&'static str, StatusCode, &'static str) {
        match self {
            Self::Accepted => ("accepted", StatusCode::OK, "the Source will be fetched"),
            Self::Refused => (
                "refused",
                StatusCode::FORBIDDEN,
                "no Source has this webhook, or the signature or token is wrong",
            ),
            Self::NotAPost => ("refused", StatusCode::METHOD_NOT_ALLOWED, "a webhook is sent by POST"),
            Self::TooLarge => ("limited", StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than 25 MiB"),
            Self::TooMany => {
                ("limited", StatusCode::TOO_MANY_REQUESTS, "too many requests; send it again later")
            }
            Self::Unavailable => {
                ("failed", StatusCode::SERVICE_UNAVAILABLE, "the hub cannot reach its API server")
            }
        }
    }
}

struct Receiver {
    kube: Kube,
    /// The webhook of each Source that has one, by its path. They come from a watch, so that a request to any other
    /// path costs no call to the API server.
    hooks: RwLock<HashMap<String, Arc<Hook>>>,
}

pub async fn serve(kube: Kube, listener: &TcpListener) -> Infallible {
    let receiver = Arc::new(Receiver { kube: kube.clone(), hooks: RwLock::default() });
    let (sender, mut events) = mpsc::channel(32);
    let mut watch =
        std::pin::pin!(follow(kube, Query::all(ResourceType::of::<Source>()), sender, |event| event));
    let mut connections = JoinSet::new();
    // Until the first list, senders wait in the listener's backlog.
    let mut is_listed = false;
    loop {
        tokio::select! {
            never = &mut watch => match never {},
            Some(event) = events.recv() => {
                is_listed |= matches!(event, WatchEvent::Listed { .. });
                receiver.observe(event);
            }
            Some(_) = connections.join_next() => {}
            (socket, peer) = next_socket(listener), if is_listed && connections.len() < MAX_CONNECTIONS => {
                connections.spawn(timeout(DEADLINE, receiver.clone().converse(socket, peer.ip())));
            }
        }
    }
}

/// The name of the Secret with the Source's token, if the Source has a webhook and the hub serves its namespace.
fn secret_of(source: &RawObject) -> Option<String> {
    let Source { spec, status, .. } = source.decode().ok()?;
    if status?.webhook_path.is_empty() { None } else { Some(spec.webhook?.secret_ref.name) }
}

impl Receiver {
    fn observe(&self, event: WatchEvent) {
        let mut hooks = self.hooks.write().unwrap_or_else(PoisonError::into_inner);
        match event {
            WatchEvent::Present(source) => {
                let path = webhook_path(&source.name.namespace, &source.name.name);
                match secret_of(&source) {
                    Some(secret) if hooks.get(&path).is_some_and(|hook| hook.secret == secret) => {}
                    Some(secret) => drop(hooks.insert(path, Hook::new(source.name, secret).into())),
                    None => drop(hooks.remove(&path)),
                }
            }
            WatchEvent::Deleted(source) => {
                drop(hooks.remove(&webhook_path(&source.name.namespace, &source.name.name)))
            }
            WatchEvent::Listed { names, .. } => hooks.retain(|_, hook| names.contains(&hook.source)),
            WatchEvent::Failed(_) | WatchEvent::Resumed => {}
        }
    }

    async fn converse(self: Arc<Self>, socket: TcpStream, peer: IpAddr) {
        let answer = service_fn(async |request| {
            let (result, status, text) = self.judge(request, peer).await.parts();
            METRICS.webhooks.with_label_values(&[result]).inc();
            Response::builder().status(status).body(format!("{text}\n"))
        });
        // A sender may hang up before the answer, and its push must count all the same.
        let mut server = http1::Builder::new();
        server.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD_BYTES);
        // A broken connection is for its sender to report.
        let _ = server.serve_connection(TokioIo::new(socket), answer).await;
    }

    async fn judge(&self, request: Request<Incoming>, peer: IpAddr) -> Verdict {
        let (head, body) = request.into_parts();
        if head.method != Method::POST {
            return Verdict::NotAPost;
        }
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Verdict::TooLarge;
        }
        let path = head.uri.path().trim_end_matches('/');
        let Some(hook) = self.hooks.read().unwrap_or_else(PoisonError::into_inner).get(path).cloned() else {
            return Verdict::Refused;
        };
        if hook.bars(peer) {
            return Verdict::TooMany;
        }
        let unavailable = |error| {
            tracing::warn!(source = %hook.source, %error, "cannot act on a webhook");
            Verdict::Unavailable
        };
        let mut proof = match hook.token(&self.kube).await {
            Ok(token) => Proof::begin(&head, &token),
            Err(error) => return unavailable(error),
        };
        let mut body = Limited::new(body, MAX_BODY_BYTES);
        while let Some(frame) = body.frame().await {
            match (frame, &mut proof) {
                (Err(error), _) if error.is::<LengthLimitError>() => return Verdict::TooLarge,
                (Err(_), _) => return Verdict::Refused,
                (Ok(frame), Some(proof)) => proof.read(frame.data_ref().map_or(&[], |data| data)),
                (Ok(_), None) => {}
            }
        }
        if !proof.is_some_and(Proof::holds) {
            hook.note_bad_request(peer);
            return Verdict::Refused;
        }
        match hook.request_fetch(&self.kube).await {
            Ok(true) => Verdict::Accepted,
            Ok(false) => Verdict::TooMany,
            Err(error) => unavailable(error),
        }
    }
}
