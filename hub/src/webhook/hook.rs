//! The webhook of one Source: its token, its limits, and the request for a fetch.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;
use spokesync_api::{
    Source,
    names::{WEBHOOK_TOKEN, annotation},
};
use spokesync_hub_core::queue::RateLimit;
use spokesync_runtime::{ApiError, Kube, Name, Patch, ResourceType};
use tokio::sync::Semaphore;

/// The least time between two calls to the API server of the same sort, for one Source.
const PACE: Duration = Duration::from_secs(1);
/// The most good requests that wait for their turn.
const MAX_WAITING: usize = 32;
/// An address may send this many bad requests at once, and then one a second.
const BAD_REQUESTS: u32 = 20;
const MAX_OFFENDERS: usize = 256;

/// When the token was read, and the result.
type TokenReading = (Instant, Result<Vec<u8>, ApiError>);

pub struct Hook {
    pub source: Name,
    pub secret: String,
    token: tokio::sync::Mutex<Option<TokenReading>>,
    /// When the last request for a fetch that succeeded was begun.
    requested_at: tokio::sync::Mutex<Option<Instant>>,
    waiting: Semaphore,
    offenders: Mutex<HashMap<IpAddr, RateLimit>>,
}

impl Hook {
    pub fn new(source: Name, secret: String) -> Self {
        Self {
            source,
            secret,
            token: Default::default(),
            requested_at: Default::default(),
            waiting: Semaphore::new(MAX_WAITING),
            offenders: Mutex::default(),
        }
    }

    /// The token without the space around it. It is empty if there is none.
    pub async fn token(&self, kube: &Kube) -> Result<Vec<u8>, ApiError> {
        let mut cached = self.token.lock().await;
        if let Some((read_at, token)) = &*cached
            && read_at.elapsed() < PACE
        {
            return token.clone();
        }
        let secret =
            kube.get(&ResourceType::of::<Secret>(), &Name::new(&self.source.namespace, &self.secret)).await;
        let token = secret.map(|secret| {
            let data = secret.and_then(|secret| secret.decode::<Secret>().ok()?.data).unwrap_or_default();
            let text =
                data.get(WEBHOOK_TOKEN).and_then(|token| spokesync_render::yaml::text("", &token.0).ok());
            text.unwrap_or_default().trim().into()
        });
        *cached = Some((Instant::now(), token.clone()));
        token
    }

    fn offenders(&self) -> MutexGuard<'_, HashMap<IpAddr, RateLimit>> {
        self.offenders.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether an address has sent so many bad requests that it must wait. That keeps it from guessing the token.
    pub fn bars(&self, peer: IpAddr) -> bool {
        self.offenders().get(&peer).is_some_and(|limit| !limit.delay(Instant::now()).is_zero())
    }

    pub fn note_bad_request(&self, peer: IpAddr) {
        let now = Instant::now();
        let mut offenders = self.offenders();
        offenders.retain(|_, limit| !limit.is_paid(now));
        if offenders.len() < MAX_OFFENDERS || offenders.contains_key(&peer) {
            offenders
                .entry(peer)
                .or_insert_with(|| RateLimit::new(PACE * BAD_REQUESTS, now))
                .incur(PACE, now);
        }
    }

    /// Has the leader begin a fetch after this moment, by the annotation that `spokesync reconcile` sets. Requests that
    /// wait together share one write. Returns `Ok(false)` if too many are waiting.
    pub async fn request_fetch(&self, kube: &Kube) -> Result<bool, ApiError> {
        let arrived_at = Instant::now();
        let Ok(_place) = self.waiting.try_acquire() else { return Ok(false) };
        let mut requested_at = self.requested_at.lock().await;
        if let Some(last) = *requested_at {
            if last > arrived_at {
                return Ok(true);
            }
            tokio::time::sleep_until((last + PACE).into()).await;
        }
        let now = Instant::now();
        let patch =
            json!({"metadata": {"annotations": {annotation::RECONCILE_AT: Timestamp::now().to_string()}}});
        kube.patch(&ResourceType::of::<Source>(), &self.source, Patch::Merge(patch)).await?;
        *requested_at = Some(now);
        Ok(true)
    }
}
