//! What all parts share: the time, the phase of the hub's start, and the way to ask for writes and other actions.

mod action;

use std::{
    mem,
    time::{Duration, Instant},
};

use jiff::Timestamp;

pub use self::action::{
    Action, BodyCache, BodyRequest, CatchUpFor, DeployKey, FetchDone, FetchId, FetchJob, FormerCluster,
    InstallJob, Probe, RenderDone, RenderJob, WatchChange,
};
use crate::{
    model::{Now, WriteKey},
    queue::{Due, Size, Urgency, WriteQueue},
};

/// How long after the hub's start a cluster that has not been heard is given to come back.
const RECONNECT_GRACE: Duration = Duration::from_secs(60);

pub struct Effects {
    now: Now,
    phase: Phase,
    writes: WriteQueue,
    actions: Vec<Action>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The first lists are under way. Nothing is said to a cluster, and nothing is written.
    Loading,
    /// Stored status stands for clusters that have yet to come back.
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

    /// The hub knows all policies, clusters and objects, as far as they can be known.
    pub fn is_warm(&self) -> bool {
        self.phase != Phase::Loading
    }

    /// The hub has started so lately that status from an earlier process may be better than its own knowledge.
    pub fn in_grace(&self) -> bool {
        self.phase != Phase::Running
    }

    pub fn begin_grace(&mut self) {
        self.phase = Phase::Grace { until: self.now() + RECONNECT_GRACE };
    }

    /// Ends the grace if its time has come, and returns whether it did.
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

    /// Asks for a look at the object, which is written if it differs from what it should be.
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

    /// See `WriteQueue::give_way`.
    pub fn give_way(&mut self, key: WriteKey, due: Due, is_busy: impl FnOnce() -> bool) -> bool {
        self.writes.give_way(&key, due, is_busy, self.now.instant)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let grace = if let Phase::Grace { until } = self.phase { Some(until) } else { None };
        grace.into_iter().chain(self.writes.next_timer(self.now())).min()
    }
}
