//! One agent's stream.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use prost::Message;
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{
    clusters::{admit, agent_info},
    model::{AgentInfo, Report},
    queue::RateLimit,
};
use spokesync_proto::{
    Frames, HEARTBEAT_INTERVAL, LONGEST_LULL, OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION, SILENCE_LIMIT,
    Sender,
    tls::ClusterCertificate,
    wire::{AgentFrame, HubFrame, Read},
};
use spokesync_render::render::Reader;
use spokesync_runtime::{abbreviate, lease::LeaderTerm};
use tokio::{
    sync::watch,
    time::{Instant, Sleep, sleep, sleep_until, timeout},
};
use tonic::{Status, Streaming};

use super::{
    REVOKED, Service,
    bulk::{Bulk, Turn},
    reads::Reads,
};
use crate::{
    join::Authority,
    metrics::METRICS,
    shell::{EngineHandle, SessionId, StreamCommand},
};

/// `FRAME_COST` and `BYTE_COST` limit what the hub reads from one agent to 200 frames and 4 MB a second.
const FRAME_COST: Duration = Duration::from_millis(5);
const BYTE_COST: Duration = Duration::from_nanos(250);
/// About how long it takes to send an edit to one cluster. Agents delay their answers by this time for each cluster
/// that is being sent something, so that the hub finishes sending before it must read the answers.
const TELLING: Duration = Duration::from_micros(50);

pub struct Session {
    engine: EngineHandle,
    cluster: ClusterName,
    id: SessionId,
    commands: watch::Receiver<StreamCommand>,
    inbound: Streaming<AgentFrame>,
    sender: Sender,
    reads: Reads,
    /// The next read to send. It is sent only after the newest desired state, so that its answer reflects all that was
    /// sent before it.
    next_read: Option<Read>,
    /// The unsent frames of the current batch. The next batch is made only when these are sent, and from the newest
    /// desired state.
    outbound: Frames,
    /// How long the agent is to wait before it answers the current batch.
    lull: Duration,
    bulk: Bulk,
    turn: Turn,
    /// Whether the agent has yet to be told to renew its certificate.
    must_renew: bool,
    heard: Instant,
    spoke: Instant,
    certificate: ClusterCertificate,
    authority: watch::Receiver<Arc<Authority>>,
    lapses: Instant,
    /// A timer that fires no later than the earliest deadline. It is reset when it fires, and not with each frame.
    alarm: Pin<Box<Sleep>>,
    term: LeaderTerm,
    /// The rate limit on the agent's frames. An agent that reports faster is read more slowly, and then skips to its
    /// newest state.
    reading: RateLimit,
    /// Why the hub ended the stream, if it did.
    ending: Option<String>,
}

impl Session {
    pub async fn open(
        service: &Service,
        cluster: ClusterName,
        certificate: ClusterCertificate,
        mut inbound: Streaming<AgentFrame>,
    ) -> Result<Self, Status> {
        let first = timeout(SILENCE_LIMIT, inbound.message()).await.ok().transpose()?.flatten();
        let hello = first
            .and_then(|frame| frame.hello)
            .ok_or_else(|| Status::invalid_argument("a stream opens with Hello"))?;
        if !(OLDEST_PROTOCOL_VERSION..=PROTOCOL_VERSION).contains(&hello.protocol_version) {
            let older = if hello.protocol_version > PROTOCOL_VERSION { "the hub" } else { "the agent" };
            let message = format!(
                "the hub does not speak protocol version {}; upgrade {older} first",
                hello.protocol_version
            );
            return Err(Status::failed_precondition(message));
        }
        let clock_ahead_seconds = hello.unix_seconds.saturating_sub(Timestamp::now().as_second());
        let agent = AgentInfo {
            issuer: certificate.issuer.clone(),
            clock_ahead_seconds,
            certificate_expiry: Some(certificate.expiry_seconds()),
            ..agent_info(&hello)
        };
        let (reader, inquiries) = Reader::new();
        let opened = service.engine.open(cluster.clone(), certificate.clone(), agent, reader).await;
        let (id, commands) = opened.ok_or_else(shutting_down)?;
        if matches!(*commands.borrow(), StreamCommand::Revoked) {
            return Err(Status::permission_denied(REVOKED));
        }
        tracing::info!(%cluster, agent = abbreviate(&hello.agent_version, 40), "cluster connected");

        let now = Instant::now();
        let mut session = Self {
            engine: service.engine.clone(),
            cluster,
            id,
            commands,
            inbound,
            sender: Sender::new(&hello),
            reads: Reads::new(inquiries),
            next_read: None,
            outbound: Frames::default(),
            lull: Duration::ZERO,
            bulk: service.bulk.clone(),
            turn: Turn::default(),
            must_renew: false,
            heard: now,
            spoke: now,
            certificate,
            authority: service.authority.clone(),
            lapses: now,
            alarm: Box::pin(sleep_until(now)),
            term: service.term.clone(),
            reading: RateLimit::new(Duration::from_secs(2), now.into_std()),
            ending: None,
        };
        session.check_certificate();
        // Reports are checked against what the agent has been sent, so none is read before the first desired state.
        session.commands.changed().await.map_err(|_| shutting_down())?;
        session.obey(false).await?;
        Ok(session)
    }

    /// Waits for the next frame to send to the agent. An error ends the stream.
    pub async fn next_frame(&mut self) -> Result<HubFrame, Status> {
        let frame =
            self.wait_for_frame().await.inspect_err(|status| self.ending = Some(status.message().into()))?;
        // A hub that was frozen wakes with a desired state that another leader may have overtaken.
        if self.term.has_ended() {
            return Err(shutting_down());
        }
        self.spoke = Instant::now();
        Ok(frame)
    }

    async fn wait_for_frame(&mut self) -> Result<HubFrame, Status> {
        loop {
            if mem::take(&mut self.must_renew) {
                return Ok(HubFrame { renew: true, ..HubFrame::default() });
            }
            if let Some(frame) = self.outbound.next() {
                // Not even the rest of a batch goes to a revoked cluster.
                self.check_command()?;
                // Nothing is read while a batch goes out, so that time is not the agent's silence.
                self.heard = self.heard.max(self.spoke);
                let lull_millis = if frame.commit { self.lull.as_millis() as u32 } else { 0 };
                return Ok(HubFrame { lull_millis, ..frame });
            }
            if !self.turn.is_awaited()
                && self.commands.has_changed().is_ok_and(|has_changed| !has_changed)
                && let Some(read) = self.next_read.take()
            {
                self.check_command()?;
                return Ok(HubFrame { reads: vec![read], ..HubFrame::default() });
            }
            let pause = self.reading.delay(Instant::now().into_std());
            // The handlers are boxed, so that an idle stream does not keep room for them.
            tokio::select! {
                changed = self.commands.changed() => {
                    changed.map_err(|_| shutting_down())?;
                    Box::pin(self.obey(false)).await?;
                }
                () = self.turn.begin(), if self.turn.is_awaited() => Box::pin(self.obey(true)).await?,
                Some(read) = self.reads.next(), if self.next_read.is_none() => self.next_read = Some(read),
                Ok(()) = self.authority.changed() => self.check_certificate(),
                frame = self.inbound.message(), if pause.is_zero() => Box::pin(self.hear(frame?)).await?,
                () = async { sleep(pause).await }, if !pause.is_zero() => {}
                () = &mut self.alarm => {
                    if self.check_deadlines()? {
                        return Ok(HubFrame::default());
                    }
                }
            }
        }
    }

    /// Fails if the certificate has lapsed or the agent has gone silent, and otherwise resets the timer. Returns
    /// whether a heartbeat is due.
    fn check_deadlines(&mut self) -> Result<bool, Status> {
        let now = Instant::now();
        let silent_at = self.heard + SILENCE_LIMIT;
        if self.lapses <= now {
            return Err(Status::unauthenticated("the certificate has lapsed"));
        }
        if silent_at <= now {
            return Err(Status::deadline_exceeded("the agent went silent"));
        }
        let is_due = self.spoke + HEARTBEAT_INTERVAL <= now;
        let heartbeat = if is_due { now } else { self.spoke } + HEARTBEAT_INTERVAL;
        self.alarm.as_mut().reset(heartbeat.min(silent_at).min(self.lapses));
        Ok(is_due)
    }

    fn check_certificate(&mut self) {
        let authority = self.authority.borrow_and_update();
        let left = authority.lapse(&self.certificate).duration_since(SystemTime::now()).unwrap_or_default();
        self.lapses = Instant::now() + left;
        self.alarm.as_mut().reset(self.lapses.min(self.spoke + HEARTBEAT_INTERVAL));
        self.must_renew = authority.name() != self.certificate.issuer;
    }

    fn check_command(&self) -> Result<(), Status> {
        match *self.commands.borrow() {
            StreamCommand::Revoked => Err(Status::permission_denied(REVOKED)),
            StreamCommand::Replaced => Err(Status::aborted("a newer stream of this cluster has taken over")),
            StreamCommand::Wait | StreamCommand::Publish(..) => Ok(()),
        }
    }

    async fn obey(&mut self, has_turn: bool) -> Result<(), Status> {
        let command = self.commands.borrow_and_update().clone();
        let StreamCommand::Publish(desired, orders, audience) = command else { return self.check_command() };
        let update = self.sender.update(&desired, &orders);
        let bytes = update.frames.json_bytes();
        if !has_turn && Bulk::needs_turn(bytes) {
            // The batch is made anew when its turn comes, so that a change that is reverted meanwhile is never sent.
            self.sender.take_back(update);
            if !self.turn.is_awaited() {
                self.turn = self.bulk.turn(bytes);
            }
            return Ok(());
        }
        if self.turn.is_awaited() {
            self.turn = Turn::default();
        }
        // The agent's answer is what ends a turn, so the agent must not delay it for a batch that has a turn.
        self.lull =
            if has_turn { Duration::ZERO } else { TELLING.saturating_mul(audience as u32).min(LONGEST_LULL) };
        METRICS.objects_sent.inc_by(update.clauses as u64);
        self.outbound = update.frames;
        // Retract the reports on withdrawn units, so that an old report does not count if its unit is sent again.
        let units = update.withdrawn.into_iter().map(|id| (id, None)).collect();
        self.report(Report { units, ..Report::default() }).await;
        Ok(())
    }

    async fn hear(&mut self, frame: Option<AgentFrame>) -> Result<(), Status> {
        let mut frame = frame.ok_or_else(|| Status::cancelled("the agent closed the stream"))?;
        // The agent answers each batch with reports on its units.
        if !frame.units.is_empty() && !self.turn.is_awaited() {
            self.turn = Turn::default();
        }
        let now = Instant::now().into_std();
        self.reading.incur(FRAME_COST + BYTE_COST * frame.encoded_len() as u32, now);
        if !self.reading.delay(now).is_zero() {
            METRICS.limited.with_label_values(&["reports"]).inc();
        }
        for reading in mem::take(&mut frame.readings) {
            self.reads.answer(reading);
        }
        let report =
            admit(frame, &self.sender).map_err(|error| Status::invalid_argument(error.to_string()))?;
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
    Status::unavailable("this hub is shutting down, or no longer leads")
}
