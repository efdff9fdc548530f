//! How the hub reads from a cluster, as for a chart's render. The answers live no longer than the work that asked.

use std::time::Duration;

use anyhow::{anyhow, bail};
use serde_json::Value;
use spokesync_api::Reason;
use spokesync_proto::{
    MAX_OPEN_READS,
    wire::{self, ObjectQuery, ReleaseQuery, ReleaseState, read::Subject, reading},
};
use tokio::sync::{mpsc, oneshot};

use super::Failure;
use crate::budget::Metered;

const DEADLINE: Duration = Duration::from_secs(30);

/// A read whose `id` is not set yet, and the channel for its answer. The read is boxed because each stream's queue
/// takes the room of 32 inquiries even while it is empty.
pub type Inquiry = (Box<wire::Read>, oneshot::Sender<reading::Result>);

/// Sends reads to one cluster, over one stream. The default reader acts like a cluster that is disconnected.
#[derive(Clone, Default)]
pub struct Reader(Option<mpsc::Sender<Inquiry>>);

#[derive(Debug, thiserror::Error)]
#[error("it is forbidden")]
pub struct Forbidden;

/// Why a read has no answer.
#[derive(Debug, thiserror::Error)]
pub enum Silence {
    #[error("the cluster is not connected")]
    Disconnected,
    #[error("the cluster does not answer")]
    Late,
}

pub fn lookup_failure(message: String) -> Failure {
    Failure { reason: Reason::LookupFailed, message, is_transient: true }
}

impl Reader {
    pub fn new() -> (Self, mpsc::Receiver<Inquiry>) {
        let (sender, receiver) = mpsc::channel(MAX_OPEN_READS);
        (Self(Some(sender)), receiver)
    }

    /// Sends one read, and waits for its answer.
    pub async fn read(&self, identity: &str, subject: Subject) -> Result<reading::Result, Silence> {
        let (reply, answer) = oneshot::channel();
        let read = wire::Read { id: 0, identity: identity.into(), subject: Some(subject) };
        let exchange = async {
            self.0.as_ref()?.send((read.into(), reply)).await.ok()?;
            answer.await.ok()
        };
        tokio::time::timeout(DEADLINE, exchange)
            .await
            .map_err(|_| Silence::Late)?
            .ok_or(Silence::Disconnected)
    }

    /// Sends a read that has no answer. Returns whether the cluster's stream has taken it.
    pub async fn tell(&self, subject: Subject) -> bool {
        let Some(inquiries) = &self.0 else { return false };
        let read = wire::Read { subject: Some(subject), ..wire::Read::default() };
        inquiries.send((read.into(), oneshot::channel().0)).await.is_ok()
    }

    async fn ask(&self, identity: &str, subject: Subject) -> anyhow::Result<reading::Result> {
        let message = match self.read(identity, subject).await {
            Ok(result) => return Ok(result),
            Err(Silence::Disconnected) => "the chart is rendered once the cluster is connected",
            Err(Silence::Late) => "the cluster does not answer what the chart needs to know",
        };
        bail!(Failure { reason: Reason::Unreachable, message: message.into(), is_transient: true })
    }

    pub(super) async fn objects(&self, identity: &str, query: ObjectQuery) -> anyhow::Result<Vec<Value>> {
        let kind = query.api.as_ref().map_or("", |api| &api.kind);
        let subject = format!("{kind} {}/{}", query.namespace, query.name);
        let refusal = |cause: &str| {
            lookup_failure(format!("cannot read {}: {cause:.600}", subject.trim_end_matches([' ', '/'])))
        };
        match self.ask(identity, Subject::Objects(query)).await? {
            reading::Result::Objects(json) => {
                let objects: Vec<Metered> = serde_json::from_slice(&json)?;
                Ok(objects.into_iter().map(|Metered(object)| object).filter(Value::is_object).collect())
            }
            reading::Result::Forbidden(cause) => Err(anyhow!(Forbidden).context(refusal(&cause))),
            reading::Result::Failure(cause) => bail!(refusal(&cause)),
            _ => bail!(refusal("the answer is to another question")),
        }
    }

    pub(super) async fn release(&self, identity: &str, query: ReleaseQuery) -> anyhow::Result<ReleaseState> {
        match self.ask(identity, Subject::Release(query)).await? {
            reading::Result::Release(state) => Ok(state),
            _ => bail!(lookup_failure("the agent does not say which releases it has".into())),
        }
    }
}
