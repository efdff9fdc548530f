//! One agent's stream.

use std::{collections::VecDeque, time::SystemTime};

use spokesync_api::names::ClusterName;
use spokesync_proto::{
    HEARTBEAT_INTERVAL, PROTOCOL_VERSION, SILENCE_LIMIT, Sender,
    tls::ClusterCertificate,
    wire::{AgentFrame, HubFrame},
};
use spokesync_runtime::abbreviate;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tonic::{Status, Streaming};

use super::{REVOKED, reports};
use crate::{
    fleet::Report,
    metrics::METRICS,
    shell::{EngineHandle, SessionId, Word},
};

pub struct Session {
    engine: EngineHandle,
    cluster: ClusterName,
    id: SessionId,
    words: watch::Receiver<Word>,
    inbound: Streaming<AgentFrame>,
    sender: Sender,
    /// The rest of one batch. The next is made only when this is out, from the newest picture.
    outbound: VecDeque<HubFrame>,
    heard: Instant,
    spoke: Instant,
    expires: Instant,
    /// Why the hub ended the stream, if it did.
    ending: Option<String>,
}

impl Session {
    pub async fn open(
        engine: EngineHandle,
        cluster: ClusterName,
        certificate: ClusterCertificate,
        mut inbound: Streaming<AgentFrame>,
    ) -> Result<Self, Status> {
        let first = timeout(SILENCE_LIMIT, inbound.message()).await.ok().transpose()?.flatten();
        let hello = first
            .and_then(|frame| frame.hello)
            .ok_or_else(|| Status::invalid_argument("a stream opens with Hello"))?;
        if !(1..=PROTOCOL_VERSION).contains(&hello.protocol_version) {
            let message = format!(
                "the hub does not speak protocol version {}; upgrade the hub first",
                hello.protocol_version
            );
            return Err(Status::failed_precondition(message));
        }
        let opened = engine.open(cluster.clone(), certificate.join_id).await;
        let (id, words) = opened.ok_or_else(shutting_down)?;
        if matches!(*words.borrow(), Word::Revoked) {
            tracing::warn!(%cluster, "stream refused: the certificate is revoked");
            return Err(Status::permission_denied(REVOKED));
        }
        tracing::info!(%cluster, agent = abbreviate(&hello.agent_version, 40), "cluster connected");

        let now = Instant::now();
        let expires = now + certificate.not_after.duration_since(SystemTime::now()).unwrap_or_default();
        let sender = Sender::new(&hello);
        let mut session = Self {
            engine,
            cluster,
            id,
            words,
            inbound,
            sender,
            outbound: VecDeque::new(),
            heard: now,
            spoke: now,
            expires,
            ending: None,
        };
        // Reports are judged by what the agent has been told, so none is read before that.
        session.words.changed().await.map_err(|_| shutting_down())?;
        session.obey().await?;
        Ok(session)
    }

    /// An error ends the stream.
    pub async fn next_frame(&mut self) -> Result<HubFrame, Status> {
        let frame =
            self.wait_for_frame().await.inspect_err(|status| self.ending = Some(status.message().into()))?;
        self.spoke = Instant::now();
        Ok(frame)
    }

    async fn wait_for_frame(&mut self) -> Result<HubFrame, Status> {
        loop {
            if let Some(frame) = self.outbound.pop_front() {
                // Not even the rest of a batch goes to a revoked cluster.
                self.check_word()?;
                // Nothing is read while a batch goes out, so that time is not the agent's silence.
                self.heard = self.heard.max(self.spoke);
                return Ok(frame);
            }
            tokio::select! {
                changed = self.words.changed() => {
                    changed.map_err(|_| shutting_down())?;
                    self.obey().await?;
                }
                frame = self.inbound.message() => self.hear(frame?).await?,
                () = sleep_until(self.spoke + HEARTBEAT_INTERVAL) => return Ok(HubFrame::default()),
                () = sleep_until(self.heard + SILENCE_LIMIT) => return Err(Status::deadline_exceeded("the agent went silent")),
                () = sleep_until(self.expires) => return Err(Status::unauthenticated("the certificate has expired")),
            }
        }
    }

    fn check_word(&self) -> Result<(), Status> {
        match *self.words.borrow() {
            Word::Revoked => Err(Status::permission_denied(REVOKED)),
            Word::Replaced => Err(Status::aborted("a newer stream of this cluster has taken over")),
            Word::Wait | Word::Picture(_) => Ok(()),
        }
    }

    async fn obey(&mut self) -> Result<(), Status> {
        let word = self.words.borrow_and_update().clone();
        let Word::Picture(picture) = word else { return self.check_word() };
        let update = self.sender.update(&picture);
        METRICS.objects_sent.inc_by(update.clauses as u64);
        self.outbound.extend(update.frames);
        // A report on a withdrawn unit must not vouch for it if it comes back.
        self.report(Report {
            units: update.withdrawn.into_iter().map(|id| (id, None)).collect(),
            ..Report::default()
        })
        .await;
        Ok(())
    }

    async fn hear(&mut self, frame: Option<AgentFrame>) -> Result<(), Status> {
        let frame = frame.ok_or_else(|| Status::cancelled("the agent closed the stream"))?;
        let report = reports::admit(frame, &self.sender)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        self.report(report).await;
        self.heard = Instant::now();
        Ok(())
    }

    async fn report(&mut self, report: Report) {
        if report != Report::default() {
            self.engine.report(self.cluster.clone(), self.id, report).await;
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let reason = self.ending.as_deref().unwrap_or("the connection ended");
        tracing::info!(cluster = %self.cluster, reason, "cluster disconnected");
    }
}

fn shutting_down() -> Status {
    Status::unavailable("the hub is shutting down")
}
