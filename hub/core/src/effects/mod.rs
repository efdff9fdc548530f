//! What all parts share: the time, the phase of the hub's start, and the way to ask for writes and other actions.

mod action;

use std::{
    mem,
    time::{Duration, Instant},
};

use jiff::Timestamp;

pub use self::action::{
    Action, BodyCache, BodyRequest, CatchUpFor, Certified, CertifyJob, DeployKey, FetchDone, FetchId,
    FetchJob, FetchPurpose, FormerCluster, InstallJob, LoadError, MeasureDone, MeasureJob, Measurement,
    Probe, Probing, RenderDone, RenderJob, RequestId, Sending, SweepJob, SweepResult, WatchChange,
};
use crate::{
    model::{Now, WriteKey},
    queue::{Due, Size, Urgency, WriteQueue},
};

/// How long after its start the hub waits for clusters to reconnect, before it counts them as disconnected.
const RECONNECT_GRACE: Duration = Duration::from_secs(60);

pub struct Effects {
    now: Now,
    phase: Phase,
    writes: WriteQueue,
    actions: Vec<Action>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The first lists are under way. The hub sends nothing to clusters, and writes nothing.
    Loading,
    /// The grace period, in which the hub trusts the stored status of clusters that have not reconnected yet.
    Grace {
        until: Instant,
    },
    Running,
}

impl Effects {
    pub fn new(now: Now) -> Self {
        Self { now, phase: Phase::Loading, writes: WriteQueue::new(now.instant), actions: Vec::new() }
    }

    pub fn set_time(&mut self, now: Now) {
        self.now = now;
    }

    pub fn now(&self) -> Instant {
        self.now.instant
    }

    pub fn wall(&self) -> Timestamp {
        self.now.wall
    }

    /// Whether the caches are warm: the hub has loaded all policies, clusters and objects that it can read.
    pub fn is_warm(&self) -> bool {
        self.phase != Phase::Loading
    }

    /// Whether the hub started so recently that the status stored by an earlier process may be more accurate than what
    /// this process knows.
    pub fn in_grace(&self) -> bool {
        self.phase != Phase::Running
    }

    pub fn begin_grace(&mut self) {
        self.phase = Phase::Grace { until: self.now() + RECONNECT_GRACE };
    }

    /// Ends the grace period if its time is up, and returns whether it did.
    pub fn end_grace(&mut self) -> bool {
        let is_over = matches!(self.phase, Phase::Grace { until } if until <= self.now());
        if is_over {
            self.phase = Phase::Running;
        }
        is_over
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        mem::take(&mut self.actions)
    }

    /// Queues the object for reconciliation. It is written only if it then differs from what it should be.
    pub fn request_write(&mut self, key: WriteKey, urgency: Urgency) {
        self.request_sized_write(key, urgency, Size::default());
    }

    pub fn request_sized_write(&mut self, key: WriteKey, urgency: Urgency, size: Size) {
        self.writes.changed(&key, urgency, size, self.now.instant);
    }

    pub fn writes(&self) -> &WriteQueue {
        &self.writes
    }

    pub fn writes_mut(&mut self) -> &mut WriteQueue {
        &mut self.writes
    }

    /// Postpones a write in favor of other work, and returns whether it did. See `WriteQueue::give_way`.
    pub fn give_way(&mut self, key: WriteKey, due: Due, is_busy: impl FnOnce() -> bool) -> bool {
        self.writes.give_way(&key, due, is_busy, self.now.instant)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let grace = if let Phase::Grace { until } = self.phase { Some(until) } else { None };
        grace.into_iter().chain(self.writes.next_timer(self.now())).min()
    }
}
