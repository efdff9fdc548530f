//! Leader election on a Lease.
//!
//! Every write names the resourceVersion that it was decided on, so two candidates cannot both win. Times are compared
//! on this process's monotonic clock only: a candidate waits for `LEASE_DURATION` from when it *saw* the last renewal,
//! and a leader stops `RENEW_DEADLINE` after it *sent* its last successful renewal. The gap between the two covers
//! writes still in flight.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use crate::{
    ApiError, Kube, Name, RawObject, ResourceType,
    watch::{Query, WatchEvent, follow},
};

pub const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A call that has had no answer for this long is repeated on a new connection.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Election {
    kube: Kube,
    name: Name,
    candidate: String,
    /// The Lease as last seen; `None` if there is none.
    lease: Option<Lease>,
    /// When the last successful claim was sent.
    renewed: watch::Sender<Instant>,
    leader: watch::Sender<Option<String>>,
}

/// The time for which a leader may act.
#[derive(Clone)]
pub struct LeaderTerm(watch::Receiver<Instant>);

impl LeaderTerm {
    pub fn has_ended(&self) -> bool {
        self.0.borrow().elapsed() >= RENEW_DEADLINE
    }
}

impl Election {
    /// Prepares an election. No other running process may have the name `candidate`, because a Lease that is held in
    /// that name is taken over at once.
    pub fn new(kube: &Kube, name: Name, candidate: String) -> Self {
        let renewed = watch::Sender::new(Instant::now());
        Self { kube: kube.clone(), name, candidate, lease: None, renewed, leader: watch::Sender::default() }
    }

    /// Watches the name of the other candidate that leads while this candidate waits in `win`.
    pub fn leader(&self) -> watch::Receiver<Option<String>> {
        self.leader.subscribe()
    }

    /// Waits until this process leads.
    pub async fn win(&mut self) -> LeaderTerm {
        let query = Query::one(ResourceType::of::<Lease>(), &self.name);
        let (sender, events) = mpsc::channel(1);
        tokio::select! {
            never = follow(self.kube.clone(), query, sender, |event| event) => match never {},
            () = self.campaign(events) => tracing::info!(candidate = self.candidate, "leading"),
        }
        self.leader.send_replace(None);
        // Each term has its own channel, so that a later term does not revive the clients of an earlier term.
        let renewed = *self.renewed.borrow();
        self.renewed = watch::Sender::new(renewed);
        LeaderTerm(self.renewed.subscribe())
    }

    async fn campaign(&mut self, mut events: mpsc::Receiver<WatchEvent>) {
        let mut free_at = None;
        self.lease = None;
        loop {
            tokio::select! {
                Some(event) = events.recv() => free_at = self.observe(event).or(free_at),
                () = sleep_until(free_at.unwrap_or_else(Instant::now)), if free_at.is_some() => {
                    // A later answer would leave too little of the term.
                    let deadline = RENEW_DEADLINE - RENEW_INTERVAL;
                    match timeout(deadline, self.claim()).await.map_err(ApiError::unanswered).flatten() {
                        Ok(()) => return,
                        Err(error) if error.is_conflict() => {}
                        Err(error) => tracing::warn!(%error, "cannot take the lease; retrying"),
                    }
                    // The Lease is read again, because the watch may have missed a change.
                    let found = self.read().await.ok().and_then(|lease| self.consider(lease));
                    let retry_at = Instant::now() + RETRY_INTERVAL;
                    free_at = found.max(Some(retry_at));
                }
            }
        }
    }

    /// Returns the time at which the Lease may be taken, if `event` changes that time.
    fn observe(&mut self, event: WatchEvent) -> Option<Instant> {
        let seen = match event {
            WatchEvent::Present(object) => Some(object.decode::<Lease>().ok()?),
            WatchEvent::Deleted(_) => None,
            WatchEvent::Listed { names, .. } if names.is_empty() => None,
            _ => return None,
        };
        self.consider(seen)
    }

    fn consider(&mut self, seen: Option<Lease>) -> Option<Instant> {
        if seen.is_some() && seen == self.lease {
            return None;
        }
        let previous = std::mem::replace(&mut self.lease, seen);
        // If the Lease was deleted, its last holder still counts as the leader, because it has yet to notice.
        let leader =
            self.lease.as_ref().or(previous.as_ref()).and_then(holder).filter(|name| *name != self.candidate);
        if let Some(leader) = leader.filter(|leader| previous.as_ref().and_then(holder) != Some(leader)) {
            tracing::info!(leader, "standing by");
        }
        self.leader
            .send_if_modified(|known| std::mem::replace(known, leader.map(Into::into)).as_deref() != leader);
        let wait = if leader.is_some() { LEASE_DURATION } else { Duration::ZERO };
        Some(Instant::now() + wait)
    }

    /// Renews the Lease, and returns when this process must stop acting as the leader.
    pub async fn keep(&mut self) {
        loop {
            let renewed = *self.renewed.borrow();
            sleep_until(renewed + RENEW_INTERVAL).await;
            if !timeout_at(renewed + RENEW_DEADLINE, self.renew()).await.unwrap_or(false) {
                return tracing::warn!("lost the lease; standing by");
            }
        }
    }

    /// Retries the renewal until it succeeds (`true`), or until another candidate leads (`false`).
    async fn renew(&mut self) -> bool {
        while let Err(error) = self.claim().await {
            tracing::warn!(%error, "cannot renew the lease; retrying");
            // An earlier renewal may have succeeded although its answer was lost.
            if self.reload().await.is_ok() && self.lease.is_some() && !self.leads() {
                return false;
            }
            sleep(RETRY_INTERVAL).await;
        }
        true
    }

    /// Releases the Lease, so that a standby can take over at once. The caller must have stopped acting as the leader.
    pub async fn resign(&mut self) {
        if self.lease.is_none() {
            return;
        }
        let resign = async {
            self.reload().await?;
            if self.leads() { self.write(LeaseSpec::default()).await } else { Ok(()) }
        };
        if let Err(error) =
            timeout(Duration::from_secs(2), resign).await.map_err(ApiError::unanswered).flatten()
        {
            tracing::warn!(%error, "cannot release the lease; it will expire");
        }
    }

    fn leads(&self) -> bool {
        self.lease.as_ref().and_then(holder) == Some(&self.candidate)
    }

    async fn claim(&mut self) -> Result<(), ApiError> {
        let sent = Instant::now();
        let now = MicroTime(Timestamp::now());
        let acquired = match &self.lease {
            Some(lease) if self.leads() => lease.spec.clone().and_then(|spec| spec.acquire_time),
            _ => None,
        };
        self.write(LeaseSpec {
            holder_identity: Some(self.candidate.clone()),
            lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
            acquire_time: acquired.or(Some(now.clone())),
            renew_time: Some(now),
            ..LeaseSpec::default()
        })
        .await?;
        self.renewed.send_replace(sent);
        Ok(())
    }

    async fn write(&mut self, spec: LeaseSpec) -> Result<(), ApiError> {
        let leases = ResourceType::of::<Lease>();
        let mut lease = Lease { spec: Some(spec), ..self.lease.clone().unwrap_or_default() };
        lease.metadata.name = Some(self.name.name.clone());
        let leases = &leases;
        let name = &self.name;
        let lease = &lease;
        let exists = self.lease.is_some();
        let write = |kube: Kube| async move {
            if exists {
                kube.replace(leases, name, lease).await
            } else {
                kube.create(leases, &name.namespace, lease).await
            }
        };
        let written = self.kube.hedged(PATIENCE, write).await?;
        self.lease = Some(written.decode().map_err(ApiError::unreadable)?);
        Ok(())
    }

    async fn reload(&mut self) -> Result<(), ApiError> {
        self.lease = self.read().await?;
        Ok(())
    }

    async fn read(&self) -> Result<Option<Lease>, ApiError> {
        let name = &self.name;
        let get = |kube: Kube| async move { kube.get(&ResourceType::of::<Lease>(), name).await };
        let found = self.kube.hedged(PATIENCE, get).await?;
        found.as_ref().map(RawObject::decode).transpose().map_err(ApiError::unreadable)
    }
}

/// Makes a candidate's name for this process. `unique` is a hexadecimal text that no other running process has.
pub fn candidate_name(unique: &str) -> String {
    format!(
        "{}-{}",
        std::env::var("HOSTNAME").as_deref().unwrap_or("spokesync"),
        unique.get(..12).unwrap_or(unique)
    )
}

pub fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
