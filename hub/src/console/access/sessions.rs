//! Tells who sends a request, by a bearer token or by a cookie. A cookie holds its whole session, encrypted with a key
//! that comes from the CA's. So a session outlives a restart and a change of leader, and the hub stores none.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use axum::http::{HeaderMap, header};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use flate2::{
    Compression,
    read::{DeflateDecoder, DeflateEncoder},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use spokesync_api::UserInfo;
use spokesync_proto::Digest;
use spokesync_runtime::{Kube, ResourceType};
use tokio::sync::{Semaphore, watch};

use super::expiring::Expiring;
use crate::{console::refusal::Refusal, join::Authority};

/// How long a token's review is used again. So a token that is revoked ends its sessions within this time.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
/// Anyone can send a token, so this bounds what strangers can make the hub ask of its API server.
const REVIEWS_AT_A_TIME: usize = 4;
/// Browsers drop a larger cookie without a word.
const MAX_COOKIE_BYTES: usize = 4000;

/// A value that is kept in a cookie.
pub trait Cookie: Serialize + DeserializeOwned {
    const NAME: &'static str;
    const LIFETIME: Duration;
}

#[derive(Serialize, Deserialize)]
pub enum Session {
    /// A token for the hub's API server, which is reviewed again and again.
    Token(String),
    User(UserInfo),
}

impl Cookie for Session {
    const NAME: &'static str = "session";
    const LIFETIME: Duration = Duration::from_hours(12);
}

pub struct Sessions {
    kube: Kube,
    authority: watch::Receiver<Arc<Authority>>,
    /// Whether users reach the console over TLS.
    is_secure: bool,
    users: Expiring<Arc<UserInfo>>,
    reviews: Semaphore,
}

impl Sessions {
    pub fn new(kube: Kube, authority: watch::Receiver<Arc<Authority>>, is_secure: bool) -> Self {
        Self {
            kube,
            authority,
            is_secure,
            users: Expiring::default(),
            reviews: Semaphore::new(REVIEWS_AT_A_TIME),
        }
    }

    pub async fn identify(&self, headers: &HeaderMap) -> Result<Arc<UserInfo>, Refusal> {
        let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let bearer = authorization.and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        match bearer.map(|(_, token)| Session::Token(token.trim().into())).or_else(|| self.read(headers)) {
            Some(Session::Token(token)) => self.user_of(&token).await,
            Some(Session::User(user)) => Ok(user.into()),
            None => Err(Refusal::unauthenticated("sign in, or send a bearer token for the hub's API server")),
        }
    }

    pub async fn user_of(&self, token: &str) -> Result<Arc<UserInfo>, Refusal> {
        let key = Digest::of(token);
        if let Some(user) = self.users.get(key) {
            return Ok(user);
        }
        let refused = || {
            Refusal::unauthenticated("the hub's API server does not accept this token; it may have expired")
        };
        if token.is_empty() {
            return Err(refused());
        }
        let _turn = self.reviews.acquire().await;
        let reviews = ResourceType::new("authentication.k8s.io", "v1", "TokenReview", "tokenreviews");
        let question =
            json!({"apiVersion": reviews.api_version(), "kind": reviews.kind, "spec": {"token": token}});
        let review = self.kube.create(&reviews, "", &question).await?.decode::<Value>().unwrap_or_default();
        let user = UserInfo::deserialize(&review["status"]["user"]).ok();
        let user = Arc::new(user.filter(|_| review["status"]["authenticated"] == true).ok_or_else(refused)?);
        self.users.put(key, user.clone(), TRUSTED_FOR);
        Ok(user)
    }

    /// Cookies are not kept apart by port, so the name tells hubs apart.
    fn name<C: Cookie>(&self) -> String {
        let prefix = if self.is_secure { "__Host-" } else { "" };
        format!("{prefix}spokesync-{}-{:.8}", C::NAME, self.authority.borrow().hub_id())
    }

    fn key<C: Cookie>(&self) -> Option<RandomizedNonceKey> {
        let key = self.authority.borrow().derive_key(&format!("console cookie {}", C::NAME));
        RandomizedNonceKey::new(&AES_256_GCM, key.as_ref()).ok()
    }

    /// The header `Set-Cookie` that stores the value.
    pub fn write<C: Cookie>(&self, value: &C) -> Result<String, Refusal> {
        let seal = || {
            let json = serde_json::to_vec(&(Timestamp::now() + C::LIFETIME, value)).ok()?;
            let mut bytes = Vec::new();
            std::io::copy(&mut DeflateEncoder::new(&json[..], Compression::best()), &mut bytes).ok()?;
            let nonce = self.key::<C>()?.seal_in_place_append_tag(Aad::empty(), &mut bytes).ok()?;
            Some(BASE64_URL_SAFE_NO_PAD.encode([&nonce.as_ref()[..], &bytes].concat()))
        };
        let sealed = seal().ok_or_else(|| Refusal::internal("cannot encrypt a cookie"))?;
        if sealed.len() > MAX_COOKIE_BYTES {
            return Err(Refusal::invalid(
                "your token or your list of groups is too large for a cookie of 4 kB",
            ));
        }
        Ok(self.set_cookie::<C>(&sealed, C::LIFETIME))
    }

    /// The header `Set-Cookie` that removes the cookie.
    pub fn clear<C: Cookie>(&self) -> String {
        self.set_cookie::<C>("", Duration::ZERO)
    }

    fn set_cookie<C: Cookie>(&self, value: &str, lifetime: Duration) -> String {
        let secure = if self.is_secure { "; Secure" } else { "" };
        format!(
            "{}={value}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}",
            self.name::<C>(),
            lifetime.as_secs()
        )
    }

    /// The cookie's value, if this hub has written it and it has not expired.
    pub fn read<C: Cookie>(&self, headers: &HeaderMap) -> Option<C> {
        let name = self.name::<C>() + "=";
        // Other programs on the host may have set cookies that are not ASCII.
        let mut cookies =
            headers.get_all(header::COOKIE).iter().flat_map(|it| it.as_bytes().split(|byte| *byte == b';'));
        let sealed = cookies.find_map(|cookie| cookie.trim_ascii().strip_prefix(name.as_bytes()))?;
        let mut bytes = BASE64_URL_SAFE_NO_PAD.decode(sealed).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let opened = self.key::<C>()?.open_in_place(Nonce::from(&*nonce), Aad::empty(), rest).ok()?;
        let (end, value): (Timestamp, C) = serde_json::from_reader(DeflateDecoder::new(&opened[..])).ok()?;
        (Timestamp::now() < end).then_some(value)
    }
}
