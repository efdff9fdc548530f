//! Sign-in by OpenID Connect: the authorization code flow, with PKCE.
//!
//! The ID token comes straight from the provider's token endpoint, whose certificate TLS has checked. So its signature
//! need not be checked too (OpenID Connect Core, section 3.1.3.7).

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Certificate, Client, RequestBuilder, Url, header, redirect};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use spokesync_api::UserInfo;
use spokesync_proto::random_hex;
use spokesync_runtime::abbreviate;
use tokio::sync::OnceCell;

use super::sessions::Cookie;

/// Where the provider sends the browser back to.
pub const CALLBACK: &str = "/sign-in/callback";
const DEADLINE: Duration = Duration::from_secs(15);
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Clone, clap::Args)]
pub struct OidcOptions {
    /// The URL of the OpenID Connect provider with which users can sign in [default: none]
    #[arg(long = "oidc-issuer", env = "SPOKESYNC_OIDC_ISSUER", value_name = "URL", requires_all = ["client_id", "console_url"])]
    issuer: Option<String>,
    /// The console's client ID there. Its redirect URI is --console-url and /sign-in/callback
    #[arg(long = "oidc-client-id", env = "SPOKESYNC_OIDC_CLIENT_ID", value_name = "ID", requires = "issuer")]
    client_id: Option<String>,
    /// The client's secret, unless it is a public client. Pass it in the environment
    #[arg(
        long = "oidc-client-secret",
        env = "SPOKESYNC_OIDC_CLIENT_SECRET",
        value_name = "SECRET",
        hide_env_values = true
    )]
    client_secret: Option<String>,
    /// The CA certificates to trust for the provider, in PEM [default: the system's]
    #[arg(
        long = "oidc-ca",
        env = "SPOKESYNC_OIDC_CA",
        value_name = "PEM",
        allow_hyphen_values = true,
        hide_env_values = true
    )]
    ca: Option<String>,
    /// The scopes to ask for besides openid. Many providers name groups only with the scope groups
    #[arg(
        long = "oidc-scopes",
        env = "SPOKESYNC_OIDC_SCOPES",
        value_name = "SCOPES",
        value_delimiter = ',',
        default_value = "email,profile"
    )]
    scopes: Vec<String>,
    /// The claim of the ID token that is the user's name
    #[arg(
        long = "oidc-username-claim",
        env = "SPOKESYNC_OIDC_USERNAME_CLAIM",
        value_name = "CLAIM",
        default_value = "email"
    )]
    username_claim: String,
    /// What is put before that name, in RBAC
    #[arg(
        long = "oidc-username-prefix",
        env = "SPOKESYNC_OIDC_USERNAME_PREFIX",
        value_name = "TEXT",
        default_value = "oidc:"
    )]
    username_prefix: String,
    /// The claim that lists the user's groups
    #[arg(
        long = "oidc-groups-claim",
        env = "SPOKESYNC_OIDC_GROUPS_CLAIM",
        value_name = "CLAIM",
        default_value = "groups"
    )]
    groups_claim: String,
    /// What is put before each group's name, in RBAC
    #[arg(
        long = "oidc-groups-prefix",
        env = "SPOKESYNC_OIDC_GROUPS_PREFIX",
        value_name = "TEXT",
        default_value = "oidc:"
    )]
    groups_prefix: String,
}

#[derive(Clone)]
pub struct Oidc {
    options: OidcOptions,
    issuer: String,
    client_id: String,
    redirect_uri: String,
    client: Client,
    provider: Arc<OnceCell<Provider>>,
}

#[derive(Deserialize)]
struct Provider {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
}

/// A sign-in that is under way, which ties the provider's answer to the browser that has asked.
#[derive(Serialize, Deserialize)]
pub struct Attempt {
    state: String,
    nonce: String,
    verifier: String,
    /// The page that the user has asked for.
    pub next: String,
}

impl Cookie for Attempt {
    const NAME: &'static str = "attempt";
    const LIFETIME: Duration = Duration::from_mins(10);
}

fn trustworthy(url: &str) -> anyhow::Result<Url> {
    let url = Url::parse(url).with_context(|| format!("{url:?} is no URL"))?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    ensure!(
        url.scheme() == "https" || url.scheme() == "http" && is_loopback,
        "{url} must start with https://"
    );
    Ok(url)
}

async fn call<T: DeserializeOwned>(request: RequestBuilder) -> anyhow::Result<T> {
    let mut response = request.send().await?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= MAX_ANSWER_BYTES, "its answer is larger than 1 MiB");
    }
    if !response.status().is_success() {
        let error = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let cause =
            error["error_description"].as_str().or(error["error"].as_str()).unwrap_or("no cause is given");
        bail!("it answers {}: {}", response.status(), abbreviate(cause, 300));
    }
    // The parser's message could quote a token.
    serde_json::from_slice(&body).ok().context("its answer is not that of an OpenID Connect provider")
}

impl Oidc {
    /// Returns `None` if no provider is named.
    pub fn new(options: &OidcOptions, console_url: &str) -> anyhow::Result<Option<Self>> {
        let (Some(issuer), Some(client_id)) = (options.issuer.clone(), options.client_id.clone()) else {
            return Ok(None);
        };
        trustworthy(&issuer).context("cannot use --oidc-issuer")?;
        let mut client = Client::builder().timeout(DEADLINE).redirect(redirect::Policy::none());
        if let Some(pem) = &options.ca {
            let certificates =
                Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|all| !all.is_empty());
            client = client.tls_certs_only(certificates.context("--oidc-ca has no certificate in PEM")?);
        }
        Ok(Some(Self {
            options: options.clone(),
            issuer,
            client_id,
            redirect_uri: format!("{console_url}{CALLBACK}"),
            client: client.build()?,
            provider: Arc::default(),
        }))
    }

    async fn provider(&self) -> anyhow::Result<&Provider> {
        let issuer = self.issuer.trim_end_matches('/');
        let discover = || async {
            let provider: Provider =
                call(self.client.get(format!("{issuer}/.well-known/openid-configuration"))).await?;
            ensure!(provider.issuer.trim_end_matches('/') == issuer, "it calls itself {}", provider.issuer);
            Ok(provider)
        };
        self.provider
            .get_or_try_init(discover)
            .await
            .with_context(|| format!("cannot learn how to sign in at {issuer}"))
    }

    /// Where to send the browser, and what it must bring back.
    pub async fn begin(&self, next: String) -> anyhow::Result<(Url, Attempt)> {
        let attempt = Attempt {
            state: random_hex(),
            nonce: random_hex(),
            verifier: random_hex() + &random_hex(),
            next,
        };
        let mut url = trustworthy(&self.provider().await?.authorization_endpoint)?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.client_id),
            ("redirect_uri", &self.redirect_uri),
            ("scope", format!("openid {}", self.options.scopes.join(" ")).trim_end()),
            ("state", &attempt.state),
            ("nonce", &attempt.nonce),
            ("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, attempt.verifier.as_bytes()))),
            ("code_challenge_method", "S256"),
        ]);
        Ok((url, attempt))
    }

    /// Exchanges the code that the browser has brought back.
    pub async fn finish(&self, attempt: &Attempt, state: &str, code: &str) -> anyhow::Result<UserInfo> {
        #[derive(Deserialize)]
        struct Tokens {
            id_token: String,
        }
        ensure!(state == attempt.state, "the answer is for another attempt to sign in");
        let provider = self.provider().await?;
        let mut form = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &self.redirect_uri),
            ("code_verifier", &attempt.verifier),
        ];
        let mut request = self.client.post(trustworthy(&provider.token_endpoint)?);
        match &self.options.client_secret {
            Some(secret) => {
                // RFC 6749 has both parts encoded. Some providers do not decode them, so what is safe stays as it is.
                const UNSAFE: &percent_encoding::AsciiSet =
                    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
                let [id, secret] =
                    [&self.client_id, secret].map(|it| utf8_percent_encode(it.trim(), UNSAFE).to_string());
                request = request.basic_auth(id, Some(secret));
            }
            None => form.push(("client_id", &self.client_id)),
        }
        let request = request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let Tokens { id_token } = call(request.body(serde_urlencoded::to_string(form)?))
            .await
            .context("the provider gives no ID token")?;
        let payload = id_token.split('.').nth(1).and_then(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
        let claims = payload
            .and_then(|json| serde_json::from_slice(&json).ok())
            .context("the ID token is malformed")?;
        self.user_in(&claims, &provider.issuer, &attempt.nonce, Timestamp::now())
    }

    fn user_in(&self, claims: &Value, issuer: &str, nonce: &str, now: Timestamp) -> anyhow::Result<UserInfo> {
        let OidcOptions { username_claim, username_prefix, groups_claim, groups_prefix, .. } = &self.options;
        ensure!(claims["iss"] == issuer, "the ID token is from another issuer");
        let is_ours = texts(&claims["aud"]).any(|audience| audience == self.client_id)
            && claims["azp"].as_str().is_none_or(|party| party == self.client_id);
        ensure!(is_ours, "the ID token is for another client");
        ensure!(claims["nonce"] == nonce, "the ID token is for another attempt to sign in");
        ensure!(
            claims["exp"].as_f64().is_some_and(|end| (now.as_second() as f64) < end),
            "the ID token has expired"
        );
        let name = claims[username_claim].as_str().filter(|name| !name.is_empty()).with_context(|| {
            format!("the ID token has no claim {username_claim}; see --oidc-username-claim and --oidc-scopes")
        })?;
        let is_unverified = claims["email_verified"] == false || claims["email_verified"] == "false";
        ensure!(
            username_claim != "email" || !is_unverified,
            "the provider has not verified your email address"
        );

        // Kubernetes gives such names rights of their own, and `system:masters` all.
        let is_reserved = |name: &str| name.starts_with("system:");
        let username = format!("{username_prefix}{name}");
        ensure!(!is_reserved(&username), "a user's name cannot start with system:");
        let groups = texts(&claims[groups_claim]).map(|group| format!("{groups_prefix}{group}"));
        let groups = groups.filter(|group| !is_reserved(group)).chain(["system:authenticated".into()]);
        Ok(UserInfo { username, groups: groups.collect(), ..UserInfo::default() })
    }
}

/// A claim that is one text, or a list of them.
fn texts(claim: &Value) -> impl Iterator<Item = &str> {
    claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice).iter().filter_map(Value::as_str)
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::json;

    use super::*;

    fn oidc(flags: &[&str]) -> anyhow::Result<Option<Oidc>> {
        #[derive(Parser)]
        struct Flags {
            #[arg(long, default_value = "https://console")]
            console_url: String,
            #[command(flatten)]
            oidc: OidcOptions,
        }
        let usual = ["hub", "--console-url=https://console", "--oidc-client-id=console"];
        let flags = Flags::parse_from(usual.iter().chain(flags));
        Oidc::new(&flags.oidc, &flags.console_url)
    }

    fn user(flags: &[&str], changes: Value) -> Result<UserInfo, String> {
        let mut claims = json!({"iss": "https://id", "aud": ["console"], "nonce": "n", "exp": 100, "email": "ada", "groups": ["ops"]});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let oidc = oidc(&[&["--oidc-issuer=https://id"], flags].concat()).unwrap().unwrap();
        oidc.user_in(&claims, "https://id", "n", Timestamp::from_second(99).unwrap())
            .map_err(|it| it.to_string())
    }

    #[test]
    fn a_token_counts_only_for_its_issuer_client_attempt_and_time() {
        let ada = user(&[], json!({"aud": "console"})).unwrap();
        assert_eq!((&*ada.username, &*ada.groups.join(" ")), ("oidc:ada", "oidc:ops system:authenticated"));
        for (changes, cause) in [
            (json!({"iss": "https://other"}), "another issuer"),
            (json!({"aud": ["other"]}), "another client"),
            (json!({"azp": "other"}), "another client"),
            (json!({"nonce": null}), "another attempt"),
            (json!({"exp": 99}), "expired"),
            (json!({"email": ""}), "no claim email"),
            (json!({"email_verified": false}), "not verified"),
        ] {
            assert!(user(&[], changes).unwrap_err().contains(cause), "{cause}");
        }
    }

    #[test]
    fn a_provider_cannot_give_the_names_that_kubernetes_reserves() {
        let bare = ["--oidc-username-prefix=", "--oidc-groups-prefix="];
        assert!(user(&bare, json!({"email": "system:admin"})).is_err());
        assert_eq!(
            user(&bare, json!({"groups": "system:masters"})).unwrap().groups,
            ["system:authenticated"]
        );
    }

    #[test]
    fn a_provider_is_reached_over_tls_or_on_loopback() {
        assert!(oidc(&["--oidc-issuer=http://id.example.com"]).is_err());
        assert!(oidc(&["--oidc-issuer=http://[::1]:3000"]).is_ok());
    }
}
