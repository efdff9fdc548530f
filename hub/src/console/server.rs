//! HTTP: connections, the routes, the guards that every request passes, and the two forms of each screen.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{RawPathParams, Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header, request::Parts},
    middleware::{self, Next},
    response::{IntoResponse, Redirect, Response},
    routing::{get, post},
};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use spokesync_proto::Digest;
use tokio::{net::TcpListener, task::JoinSet};
use tower::ServiceExt;

use super::{
    Console,
    actions::{self, ActionRequest},
    html::{ASSETS, Frame},
    openapi,
    refusal::Refusal,
    screens::{API_ROOT, Catalogue, Screen, list_screens},
    sign_in,
    visit::Visit,
};
use crate::link::next_socket;

const MAX_CONNECTIONS: usize = 2048;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long a connection may take to send a request's head, or stay idle.
const HEAD_DEADLINE: Duration = Duration::from_secs(30);
/// How long a connection is kept at most. It bounds what a reader that stalls can hold, and outlasts any preview.
const LONGEST_CONNECTION: Duration = Duration::from_mins(30);

const GUARDS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// Dropping the future ends every connection.
pub async fn serve(listener: &TcpListener, console: Arc<Console>) -> Infallible {
    let routes = routes(console);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            (socket, _) = next_socket(listener), if connections.len() < MAX_CONNECTIONS => {
                let routes = routes.clone();
                let answer = service_fn(move |request| routes.clone().oneshot(request));
                let mut server = http1::Builder::new();
                server.timer(TokioTimer::new()).header_read_timeout(HEAD_DEADLINE).max_buf_size(MAX_HEAD_BYTES);
                let connection = server.serve_connection(TokioIo::new(socket), answer);
                connections.spawn(async move {
                    let mut connection = std::pin::pin!(connection);
                    if tokio::time::timeout(LONGEST_CONNECTION / 2, &mut connection).await.is_err() {
                        connection.as_mut().graceful_shutdown();
                        drop(tokio::time::timeout(LONGEST_CONNECTION / 2, connection).await);
                    }
                });
            }
        }
    }
}

impl Catalogue for Router<Arc<Console>> {
    fn with<S: Screen>(self) -> Self {
        self.route(S::PATH, get(show::<S>)).route(&format!("{API_ROOT}{}", S::API_PATH), get(show::<S>))
    }
}

fn routes(console: Arc<Console>) -> Router {
    let mut routes = list_screens(sign_in::routes());
    for path in [ActionRequest::PATH.into(), format!("{API_ROOT}{}", ActionRequest::API_PATH)] {
        routes = routes.route(&path, post(act));
    }
    for (path, content_type, content) in ASSETS {
        routes = routes.route(path, get(async move || ([(header::CONTENT_TYPE, content_type)], content)));
    }
    let missing = async |State(console): State<Arc<Console>>, request: Parts| {
        refuse(&console, &request, &Frame::default(), Refusal::not_found("page at this address"))
    };
    routes
        .route(
            &format!("{API_ROOT}/openapi.json"),
            get(async || as_json(StatusCode::OK, &openapi::describe())),
        )
        .fallback(missing)
        .layer(middleware::from_fn_with_state(console.clone(), guard))
        .with_state(console)
}

/// Whether a request that changes something may have been made by another site's page. Browsers say where a request
/// comes from. They add a cookie to any request by themselves, but never a bearer token.
fn may_be_forged(headers: &HeaderMap, console_url: &str) -> bool {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => site != "same-origin",
        (None, Some(origin)) => {
            let host = origin.split_once("://").map(|(_, host)| host);
            origin != console_url && (host.is_none() || host != text("host"))
        }
        (None, None) => headers.contains_key(header::COOKIE),
    }
}

async fn guard(State(console): State<Arc<Console>>, request: Request, next: Next) -> Response {
    let is_a_read = [Method::GET, Method::HEAD].contains(request.method());
    let mut response = if !is_a_read && may_be_forged(request.headers(), &console.url) {
        let refusal = Refusal::forbidden("this request does not come from one of the console's own pages");
        refuse(&console, &request.into_parts().0, &Frame::default(), refusal)
    } else {
        next.run(request).await
    };
    for (name, value) in GUARDS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn wants_json(request: &Parts) -> bool {
    request.uri.path().starts_with(API_ROOT)
}

fn as_json(status: StatusCode, value: &impl Serialize) -> Response {
    match serde_json::to_vec(value) {
        Ok(json) => (status, [(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

fn refuse(
    console: &Console,
    request: &Parts,
    frame: &Frame,
    Refusal { status, message }: Refusal,
) -> Response {
    if wants_json(request) {
        let mut response = as_json(status, &json!({"error": message}));
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    } else if status == StatusCode::UNAUTHORIZED {
        sign_in::redirect(request.uri.path_and_query().map_or("/", |target| target.as_str()))
    } else {
        console.templates.refusal(frame, Refusal { status, message })
    }
}

/// Reads a screen's parameters from the path and the query. One that is empty counts as absent, as a form sends all.
fn parameters<T: DeserializeOwned>(path: &RawPathParams, frame: &Frame) -> Result<T, Refusal> {
    let query = frame.query.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let all =
        serde_urlencoded::to_string(Vec::from_iter(path.iter().chain(query))).map_err(Refusal::invalid)?;
    serde_urlencoded::from_str(&all)
        .map_err(|error| Refusal::invalid(format!("this address is not valid: {error}")))
}

async fn begin(console: &Arc<Console>, request: &Parts, frame: &mut Frame) -> Result<Visit, Refusal> {
    let user = console.sessions.identify(&request.headers).await?;
    frame.user.clone_from(&user.username);
    Visit::new(console.clone(), user).await
}

async fn show<S: Screen>(
    State(console): State<Arc<Console>>,
    path: RawPathParams,
    request: Parts,
) -> Response {
    let mut frame = Frame::new(&request.uri, S::SECTION, S::REFRESH_SECONDS);
    let answer = async {
        let visit = begin(&console, &request, &mut frame).await?;
        let age = visit.age();
        let page = parameters::<S>(&path, &frame)?.load(&visit).await?;
        let (content_type, body) = if wants_json(&request) {
            ("application/json", serde_json::to_string(&page).map_err(Refusal::internal)?)
        } else {
            ("text/html; charset=utf-8", console.templates.render(S::TEMPLATE, &frame, &page)?)
        };
        // The tag is weak, so that a proxy which compresses the page keeps it.
        let tag = format!("W/\"{}\"", Digest::of(&body));
        let is_unchanged = request.headers.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag);
        let headers = [
            ("etag", tag),
            ("spokesync-age", age.as_secs().to_string()),
            ("content-type", content_type.into()),
        ];
        Ok(if is_unchanged {
            (StatusCode::NOT_MODIFIED, headers).into_response()
        } else {
            (headers, body).into_response()
        })
    };
    match answer.await {
        Ok(response) => response,
        Err(refusal) => refuse(&console, &request, &frame, refusal),
    }
}

async fn act(State(console): State<Arc<Console>>, path: RawPathParams, request: Parts) -> Response {
    let mut frame = Frame::new(&request.uri, "", 0);
    let done = async {
        let visit = begin(&console, &request, &mut frame).await?;
        actions::perform(parameters(&path, &frame)?, &visit).await
    };
    match done.await {
        Ok(plan) if wants_json(&request) => as_json(StatusCode::OK, &plan),
        Ok(plan) => Redirect::to(&format!("{}#done", plan.back)).into_response(),
        Err(refusal) => refuse(&console, &request, &frame, refusal),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_consoles_own_pages_and_clients_without_cookies_may_post() {
        let is_refused = |headers: &[(&'static str, &'static str)]| {
            let all = headers.iter().chain(&[("host", "hub:80")]);
            let all = all.map(|(name, value)| (name.parse().unwrap(), HeaderValue::from_static(value)));
            may_be_forged(&HeaderMap::from_iter(all), "https://fleet")
        };
        assert!(!is_refused(&[("sec-fetch-site", "same-origin"), ("cookie", "a")]));
        assert!(!is_refused(&[("origin", "http://hub:80")]) && !is_refused(&[("origin", "https://fleet")]));
        assert!(!is_refused(&[("authorization", "Bearer a")]));
        assert!(is_refused(&[("sec-fetch-site", "same-site"), ("origin", "https://fleet")]));
        assert!(is_refused(&[("origin", "http://hub:81")]) && is_refused(&[("origin", "null")]));
        assert!(is_refused(&[("cookie", "a")]));
    }
}
