//! The agent's end of the link: joining, the stream, renewal and reconnecting.

pub mod dial;
mod identity;
mod join;
mod second;
mod stream;

use std::time::Duration;

pub use identity::{Identity, StoredIdentity, TokenSource};
pub use join::Membership;
pub use second::{Items, SecondLink};
use spokesync_api::names::ClusterName;
use spokesync_proto::HubAddress;
use spokesync_runtime::{Backoff, Kube, abbreviate, daemon::insist, error_line, stored::Store};
pub use stream::{LinkEvent, Uplink};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tonic::{Code, Status};

use self::{dial::DialError, identity::Passport};
use crate::metrics::METRICS;

const IDENTITY_SECRET: &str = "spokesync-agent-identity";

pub struct Link {
    kube: Kube,
    hubs: Vec<HubAddress>,
    cluster: ClusterName,
    tokens: TokenSource,
    store: Store,
    stored: StoredIdentity,
    /// The stored identity, once it is known to be this cluster's.
    passport: Option<Passport>,
    backoff: Backoff,
    renewals: Backoff,
    /// How long to wait before the next attempt.
    pause: Duration,
    complaints: Complaints,
}

/// Why an attempt failed. Each text names the cause and the next step.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Dial(#[from] DialError),
    /// The hub refuses the agent, and trying again will not help.
    #[error("{0}")]
    Refused(String),
    /// The hub does not accept the certificate, which may only have expired.
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Passing(String),
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        let message = abbreviate(status.message(), 500);
        match std::error::Error::source(&status) {
            Some(cause) => Self::Passing(format!("the link to the hub broke: {}", error_line(cause))),
            None if status.code() == Code::Unauthenticated => Self::Unauthenticated(message),
            None if status.code() == Code::PermissionDenied => {
                Self::Refused(format!("the hub refuses: {message}"))
            }
            None => Self::Passing(format!("the hub ended the call: {message}")),
        }
    }
}

/// Logs each fault once per outage, not once per attempt.
#[derive(Default)]
struct Complaints(Vec<String>);

impl Complaints {
    fn make(&mut self, fault: &impl ToString) {
        let text = fault.to_string();
        if !self.0.contains(&text) {
            tracing::warn!("{text}");
            self.0.insert(0, text);
            self.0.truncate(4);
        }
    }
}

impl Link {
    pub async fn load(
        kube: &Kube,
        namespace: &str,
        hubs: Vec<HubAddress>,
        cluster: ClusterName,
        tokens: TokenSource,
    ) -> Self {
        let stored =
            insist("read the agent's identity", || Store::open(kube, namespace, IDENTITY_SECRET)).await;
        Self::new(kube, stored, hubs, cluster, tokens)
    }

    pub fn new(
        kube: &Kube,
        (store, stored): (Store, Option<StoredIdentity>),
        hubs: Vec<HubAddress>,
        cluster: ClusterName,
        tokens: TokenSource,
    ) -> Self {
        Self {
            kube: kube.clone(),
            hubs,
            cluster,
            tokens,
            store,
            stored: stored.unwrap_or_default(),
            passport: None,
            backoff: Backoff::jittered(Duration::from_millis(250), Duration::from_secs(10)),
            renewals: Backoff::jittered(Duration::from_millis(250), Duration::from_secs(600)),
            pause: Duration::ZERO,
            complaints: Complaints::default(),
        }
    }

    /// Keeps a stream open. Returns when the hub has revoked the agent's identity, or the identity has been replaced.
    pub async fn serve(&mut self, events: mpsc::Sender<LinkEvent>) {
        sleep(self.pause).await;
        loop {
            let started = Instant::now();
            let mut fault = self.converse(&events).await;
            METRICS.connected.set(0);
            if started.elapsed() > Duration::from_secs(2) {
                self.backoff.reset();
            }
            self.pause = self.backoff.next_delay();
            // The address that has just failed may be that of a dead node, and slow to say so.
            self.hubs.rotate_left(1);
            if matches!(fault, Fault::Unauthenticated(_)) {
                fault = self.recover().await.err().unwrap_or(fault);
            }
            self.complaints.make(&fault);

            let revoked = matches!(fault, Fault::Refused(_));
            // Only a token from an operator makes the agent trust another hub.
            let stranded = revoked || matches!(fault, Fault::Dial(DialError::Untrusted(_)));
            if revoked {
                let _ = events.send(LinkEvent::Revoked).await;
                self.remember_revocation(true).await;
            }
            if stranded && self.rejoin().await || revoked {
                return;
            }
            sleep(self.pause).await;
        }
    }
}
