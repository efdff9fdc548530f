//! Signs in to GitHub as an installation of a GitHub App.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use reqwest::{Method, header};
use serde::Deserialize;
use serde_json::json;
use spokesync_proto::Digest;

use super::{
    Access,
    http::{self, Http},
    jwt,
};

const APP_ID: &str = "githubAppID";
const INSTALLATION_ID: &str = "githubAppInstallationID";
const INSTALLATION_OWNER: &str = "githubAppInstallationOwner";
const PRIVATE_KEY: &str = "githubAppPrivateKey";
const BASE_URL: &str = "githubAppBaseURL";
pub const KEYS: [&str; 5] = [APP_ID, INSTALLATION_ID, INSTALLATION_OWNER, PRIVATE_KEY, BASE_URL];
/// How long a token is used. GitHub's tokens last an hour.
const REUSE: Duration = Duration::from_mins(45);

/// An installation's token.
#[derive(Clone)]
pub struct AppToken {
    token: String,
    /// A digest of the keys that the token was made with.
    origin: Digest,
    made_at: Instant,
}

impl fmt::Debug for AppToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AppToken")
    }
}

pub fn is_an_app(access: &Access) -> bool {
    KEYS.iter().any(|key| access.secret.contains_key(*key))
}

fn origin(access: &Access) -> Digest {
    Digest::of(json!(KEYS.map(|key| access.text(key))).to_string())
}

impl AppToken {
    pub async fn request(access: &Access) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Installation {
            id: u64,
        }
        #[derive(Deserialize)]
        struct Grant {
            token: String,
        }
        let base = access.text(BASE_URL).unwrap_or("https://api.github.com".into());
        let base = access.url(&format!("{}/", base.trim().trim_end_matches('/'))).context(BASE_URL)?;
        let now = jiff::Timestamp::now().as_second();
        // The start is backdated, as GitHub refuses a token from the future.
        let claims = json!({"iss": access.require(APP_ID)?.trim(), "iat": now - 60, "exp": now + 480});
        let proof = jwt::sign(&access.require(PRIVATE_KEY)?, &json!({"alg": "RS256", "typ": "JWT"}), &claims);
        let proof = proof.with_context(|| format!("{PRIVATE_KEY} must be an unencrypted RSA key in PEM"))?;
        let mut http = Http::new(&base, access)?;
        http.authorization = Some(format!("Bearer {proof}"));
        let headers = [(header::ACCEPT, "application/vnd.github+json"), (header::CONTENT_LENGTH, "0")];

        let id: u64 = match (access.text(INSTALLATION_ID), access.text(INSTALLATION_OWNER)) {
            (Some(id), None) => {
                id.trim().parse().ok().with_context(|| format!("{INSTALLATION_ID} is not a number"))?
            }
            (None, Some(owner)) => {
                let owner = owner.trim();
                let is_a_name = owner.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
                ensure!(is_a_name, "{INSTALLATION_OWNER} is not the name of an account");
                let path = |kind| base.join(&format!("{kind}/{owner}/installation"));
                let mut response = http.send(Method::GET, &path("orgs")?, &headers).await?;
                if response.status() == reqwest::StatusCode::NOT_FOUND {
                    response = http.send(Method::GET, &path("users")?, &headers).await?;
                }
                http::json::<Installation>(response).await?.0.id
            }
            _ => bail!("the Secret of secretRef needs either {INSTALLATION_ID} or {INSTALLATION_OWNER}"),
        };
        let url = base.join(&format!("app/installations/{id}/access_tokens"))?;
        let (Grant { token }, _) = http::json(http.send(Method::POST, &url, &headers).await?).await?;
        Ok(Self { token, origin: origin(access), made_at: Instant::now() })
    }

    pub fn is_fresh_for(&self, access: &Access) -> bool {
        self.origin == origin(access) && self.made_at.elapsed() < REUSE
    }

    /// Returns `access` with the token as its login.
    pub fn sign_in(&self, access: &Access) -> Access {
        let mut access = access.clone();
        let secret = Arc::make_mut(&mut access.secret);
        secret.remove("bearerToken");
        secret.insert("username".into(), "x-access-token".into());
        secret.insert("password".into(), self.token.clone().into());
        access
    }
}
