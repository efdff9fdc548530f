//! The pages by which a browser gets a session, and ends it.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::to_bytes,
    extract::{Request, State},
    http::{HeaderMap, StatusCode, Uri, header},
    response::{AppendHeaders, Html, IntoResponse, Redirect, Response},
    routing::{get, post},
};
use serde::{Deserialize, Serialize};
use spokesync_runtime::{abbreviate, error_line};
use tokio::time::timeout;

use super::{
    Console,
    access::{Attempt, CALLBACK, Link, Session},
    html::Frame,
    refusal::Refusal,
};

const PATH: &str = "/sign-in";
const MAX_FORM_BYTES: usize = 32 << 10;
const FORM_DEADLINE: Duration = Duration::from_secs(15);

type Shared = State<Arc<Console>>;

/// All that the queries and the form of these pages can have.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    next: String,
    token: String,
    namespace: String,
    code: String,
    state: String,
    error: String,
    error_description: String,
}

#[derive(Serialize)]
struct Page<'a> {
    has_oidc: bool,
    next: String,
    /// Whether the page is that of a one-time link.
    is_a_link: bool,
    error: Option<&'a str>,
}

pub fn routes() -> Router<Arc<Console>> {
    let form = async |State(console): Shared, uri: Uri| page(&console, &uri, None);
    Router::new()
        .route(PATH, get(form).post(by_token))
        // A GET uses up no link, as a chat program that shows a preview of the link makes one.
        .route(Link::PATH, get(form).post(by_link))
        .route("/sign-in/oidc", get(to_provider))
        .route(CALLBACK, get(from_provider))
        .route("/sign-out", post(sign_out))
}

/// Sends the browser to sign in, and from there to `next`.
pub fn redirect(next: &str) -> Response {
    let query = serde_urlencoded::to_string([("next", next)]).unwrap_or_default();
    Redirect::to(&format!("{PATH}?{query}")).into_response()
}

impl Fields {
    fn of(uri: &Uri) -> Self {
        serde_urlencoded::from_str(uri.query().unwrap_or_default()).unwrap_or_default()
    }

    /// The page to go on to. It is one of the console's, whatever a link says.
    fn next(&self) -> String {
        let next = &self.next;
        let is_plain = next.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\') && next.len() < 2000;
        if is_plain && next.starts_with('/') && !next.starts_with("//") { next.clone() } else { "/".into() }
    }
}

fn page(console: &Console, uri: &Uri, refusal: Option<Refusal>) -> Response {
    let page = Page {
        has_oidc: console.oidc.is_some(),
        next: Fields::of(uri).next(),
        is_a_link: uri.path() == Link::PATH && refusal.is_none(),
        error: refusal.as_ref().map(|refusal| refusal.message.as_str()),
    };
    let frame = Frame::new(uri, "", 0);
    match console.templates.render("sign-in.html", &frame, &page) {
        Ok(html) => (refusal.map_or(StatusCode::OK, |refusal| refusal.status), Html(html)).into_response(),
        Err(refusal) => console.templates.refusal(&frame, refusal),
    }
}

/// Ends an attempt to sign in. If it has succeeded, `outcome` has the user's name, the session and the next page.
fn conclude(
    console: &Console,
    uri: &Uri,
    by: &str,
    outcome: Result<(String, Session, String), Refusal>,
) -> Response {
    let admit = |(user, session, next): (String, Session, String)| {
        let cookies = [console.sessions.write(&session)?, console.sessions.clear::<Attempt>()];
        tracing::info!(user, by, "signed in to the console");
        Ok((AppendHeaders(cookies.map(|cookie| (header::SET_COOKIE, cookie))), Redirect::to(&next))
            .into_response())
    };
    outcome.and_then(admit).unwrap_or_else(|refusal: Refusal| {
        tracing::warn!(by, reason = refusal.message, "sign-in refused");
        page(console, uri, Some(refusal))
    })
}

async fn by_token(State(console): Shared, request: Request) -> Response {
    let uri = request.uri().clone();
    let outcome = async {
        let body = timeout(FORM_DEADLINE, to_bytes(request.into_body(), MAX_FORM_BYTES)).await;
        let form = body.ok().and_then(|body| serde_urlencoded::from_bytes::<Fields>(&body.ok()?).ok());
        let form = form.ok_or_else(|| Refusal::invalid("the form is too large, or has not arrived whole"))?;
        let token = form.token.trim();
        let user = console.sessions.user_of(token).await?;
        Ok((user.username.clone(), Session::Token(token.into()), Fields::of(&uri).next()))
    };
    conclude(&console, &uri, "token", outcome.await)
}

async fn by_link(State(console): Shared, uri: Uri) -> Response {
    let Fields { namespace, code, .. } = Fields::of(&uri);
    let user = Link { namespace, code }.redeem(&console.kube, &console.namespace).await;
    conclude(
        &console,
        &uri,
        "link",
        user.map(|user| (user.username.clone(), Session::User(user), "/".into())),
    )
}

async fn to_provider(State(console): Shared, uri: Uri) -> Response {
    let begin = async {
        let oidc = console.oidc.as_ref().ok_or_else(|| Refusal::not_found("provider"))?;
        let begun = oidc.begin(Fields::of(&uri).next()).await;
        let (url, attempt) = begun.map_err(|error| Refusal::unavailable(error_line(error.as_ref())))?;
        Ok(([(header::SET_COOKIE, console.sessions.write(&attempt)?)], Redirect::to(url.as_str()))
            .into_response())
    };
    begin.await.unwrap_or_else(|refusal| page(&console, &uri, Some(refusal)))
}

async fn from_provider(State(console): Shared, uri: Uri, headers: HeaderMap) -> Response {
    let outcome = async {
        let Fields { state, code, error, error_description, .. } = Fields::of(&uri);
        let (oidc, attempt) =
            console.oidc.as_ref().zip(console.sessions.read::<Attempt>(&headers)).ok_or_else(|| {
                let url = &console.url;
                Refusal::unauthenticated(format!(
                    "this browser has not begun to sign in at {url} in the last ten minutes"
                ))
            })?;
        if !error.is_empty() {
            let cause = abbreviate(format!("{error} {error_description}").trim_end(), 300);
            return Err(Refusal::unauthenticated(format!("the provider refuses: {cause}")));
        }
        let user = oidc.finish(&attempt, &state, &code).await;
        let user = user.map_err(|error| Refusal::unauthenticated(error_line(error.as_ref())))?;
        Ok((user.username.clone(), Session::User(user), attempt.next))
    };
    conclude(&console, &uri, "oidc", outcome.await)
}

async fn sign_out(State(console): Shared) -> Response {
    ([(header::SET_COOKIE, console.sessions.clear::<Session>())], Redirect::to(PATH)).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_link_leads_from_the_sign_in_to_another_site() {
        let next = |next: &str| Fields { next: next.into(), ..Fields::default() }.next();
        assert_eq!(next("/owners?q=a%20b"), "/owners?q=a%20b");
        for foreign in ["", "https://a", "//a", "/\\a", "/\t/a", "/a\r\nb: c", "javascript:a"] {
            assert_eq!(next(foreign), "/");
        }
    }
}
