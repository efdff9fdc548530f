//! What other tasks can tell and ask the engine, and what it tells a cluster's stream.

use std::{collections::BTreeSet, sync::Arc};

use spokesync_api::names::ClusterName;
use spokesync_hub_core::{
    model::{AgentInfo, Report},
    view::View,
};
use spokesync_proto::{DesiredState, tls::ClusterCertificate, wire::Orders};
use spokesync_render::render::Reader;
use tokio::sync::{mpsc, oneshot, watch};

use super::questions::Asker;
use crate::join::Identities;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId(pub(super) u64);

/// The engine's latest command to a stream. A stream that is behind skips the earlier commands.
#[derive(Clone)]
pub enum StreamCommand {
    Wait,
    /// A new desired state, with the number of clusters that are being sent a desired state at the same time.
    Publish(Arc<DesiredState>, Orders, usize),
    /// A newer stream of the same cluster has taken over.
    Replaced,
    Revoked,
}

pub(super) enum LinkEvent {
    Open {
        cluster: ClusterName,
        certificate: ClusterCertificate,
        agent: AgentInfo,
        reader: Reader,
        reply: oneshot::Sender<(SessionId, watch::Receiver<StreamCommand>)>,
    },
    Report(ClusterName, SessionId, Report),
    Reader(ClusterName, oneshot::Sender<Reader>),
}

/// How the rest of the hub reaches the engine.
#[derive(Clone)]
pub struct EngineHandle {
    pub(super) events: mpsc::Sender<LinkEvent>,
    pub(super) asker: Asker,
    pub(super) identities: watch::Receiver<Identities>,
    pub(super) built_in: watch::Receiver<BTreeSet<ClusterName>>,
    pub(super) warm: watch::Receiver<bool>,
}

impl EngineHandle {
    pub fn identities(&self) -> watch::Receiver<Identities> {
        self.identities.clone()
    }

    /// The clusters whose agent the hub is to run itself.
    pub fn built_in_clusters(&self) -> watch::Receiver<BTreeSet<ClusterName>> {
        self.built_in.clone()
    }

    pub async fn warm(&self) {
        let _ = self.warm.clone().wait_for(|warm| *warm).await;
    }

    /// Opens a session for a cluster, which lasts until the returned receiver is dropped. Returns `None` if the hub is
    /// shutting down.
    pub async fn open(
        &self,
        cluster: ClusterName,
        certificate: ClusterCertificate,
        agent: AgentInfo,
        reader: Reader,
    ) -> Option<(SessionId, watch::Receiver<StreamCommand>)> {
        let (reply, answer) = oneshot::channel();
        self.events.send(LinkEvent::Open { cluster, certificate, agent, reader, reply }).await.ok()?;
        answer.await.ok()
    }

    /// Runs a read-only query on the core. See `Asker::ask`.
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(View<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        self.asker.ask(question).await
    }

    /// The way to read from a cluster. For one that is not connected, each read fails at once.
    pub async fn reader(&self, cluster: ClusterName) -> Reader {
        let (reply, reader) = oneshot::channel();
        let _ = self.events.send(LinkEvent::Reader(cluster, reply)).await;
        reader.await.unwrap_or_default()
    }

    pub async fn report(&self, cluster: ClusterName, session: SessionId, report: Report) {
        let _ = self.events.send(LinkEvent::Report(cluster, session, report)).await;
    }
}
