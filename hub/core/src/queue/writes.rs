//! The work queue for all of the hub's writes. It holds only keys: what to write is derived when a key's turn comes.
//!
//! The first change to an object is written soon, and the writes of a burst are spaced ever further apart. So the
//! newest state is always written in the end, and a busy object cannot crowd out the others. The numbers are in
//! `pace.rs`.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use spokesync_proto::Digest;
use spokesync_runtime::{ApiError, Backoff, WorkQueue};

use super::{
    pace::{
        MAX_WRITES_IN_FLIGHT, Pace, REPORT_BURST, REPORT_COST, Size, Urgency, least_gap, retries, spacing,
    },
    rate_limit::RateLimit,
};
use crate::model::{Write, WriteKey, is_refusal};

pub struct WriteQueue {
    /// The state of each key that is waiting, is being written, or was written recently.
    entries: BTreeMap<WriteKey, Entry>,
    /// The keys that are not due yet, ordered by the time at which they will be.
    delayed: WorkQueue<WriteKey>,
    /// The keys that are due, the most urgent first, and those that are being written.
    ready: WorkQueue<WriteKey>,
    /// The times at which keys must be reconciled even without a change. A write to a key does not clear its alarm.
    alarms: WorkQueue<WriteKey>,
    /// The clusters whose changed report is waiting for `report_budget`.
    reports: WorkQueue<WriteKey>,
    /// The rate limit on writes that change nothing but a cluster's report.
    report_budget: RateLimit,
    /// When each key's burst ends, after which its entry can be dropped.
    expiries: WorkQueue<WriteKey>,
}

/// The requests to write a key, merged into one, since the key was last taken from the queue.
#[derive(Clone, Copy)]
pub struct Due {
    pub urgency: Urgency,
    /// Whether the rate limit on reports has allowed a write that changes nothing but a cluster's report.
    pub has_budget: bool,
    /// Whether `WriteQueue::give_way` has already postponed this write.
    pub has_given_way: bool,
    pace: Pace,
    first_change: Instant,
    last_edit: Option<Instant>,
}

struct Entry {
    due: Option<Due>,
    /// The write that is under way.
    attempt: Option<Attempt>,
    spacing: Backoff,
    spaced_until: Instant,
    /// When the `least_gap` that follows the last write ends.
    gap_until: Instant,
    /// When the current burst ends. A later change starts a new burst.
    quiet_at: Instant,
    retries: Backoff,
    refusal: Option<Refusal>,
}

struct Attempt {
    due: Due,
    least_gap: Duration,
    /// The digest of the write. It is computed only after a refusal, as a write can be large.
    content: Option<Digest>,
}

/// The API server's refusal of a key's last write. An identical write is not sent again before `retry_at`, however
/// often it is requested.
struct Refusal {
    content: Option<Digest>,
    retry_at: Instant,
}

impl Entry {
    fn not_before(&self) -> Instant {
        if self.due.is_some_and(|due| !due.urgency.keeps_gaps()) {
            self.spaced_until
        } else {
            self.spaced_until.max(self.gap_until)
        }
    }
}

impl WriteQueue {
    pub fn new(now: Instant) -> Self {
        Self {
            entries: BTreeMap::new(),
            delayed: WorkQueue::default(),
            ready: WorkQueue::new(MAX_WRITES_IN_FLIGHT),
            alarms: WorkQueue::default(),
            reports: WorkQueue::default(),
            report_budget: RateLimit::new(REPORT_BURST, now),
            expiries: WorkQueue::default(),
        }
    }

    /// Queues the key, because something has changed that its object may have to show.
    pub fn changed(&mut self, key: &WriteKey, urgency: Urgency, size: Size, now: Instant) {
        let pace = Pace::of(key, urgency, size);
        let last_edit = (urgency == Urgency::Outcome).then_some(now);
        self.enqueue(key, Due { pace, last_edit, ..Due::new(urgency, now) }, now + pace.delay, now);
    }

    /// Queues the key for the time `at`, when the passing of time alone may change what its object shows. Only the
    /// earliest of several alarms is kept, so each reconciliation must set the next alarm again.
    pub fn wake_at(&mut self, key: &WriteKey, at: Instant) {
        self.alarms.add_at(key, at);
    }

    /// Queues a cluster whose report differs from the stored one, to be written when the rate limit on reports allows.
    pub fn await_budget(&mut self, key: &WriteKey, urgency: Urgency, now: Instant) {
        self.reports.add_at(key, now + urgency.handicap());
    }

    /// Undoes `await_budget`, because the cluster's report equals the stored one after all.
    pub fn leave_budget(&mut self, key: &WriteKey) {
        self.reports.remove(key);
    }

    fn enqueue(&mut self, key: &WriteKey, due: Due, at: Instant, now: Instant) {
        let entry = self.entries.entry(key.clone()).or_insert_with(|| Entry {
            due: None,
            attempt: None,
            spacing: spacing(key),
            spaced_until: now,
            gap_until: now,
            quiet_at: now,
            retries: retries(),
            refusal: None,
        });
        entry.due = Some(entry.due.map_or(due, |earlier| earlier.merged(due)));
        self.delayed.add_at(key, at.max(entry.not_before()));
    }

    /// Takes the next key to reconcile. If the key turns out to need a write, call `start`.
    pub fn pop(&mut self, now: Instant) -> Option<(WriteKey, Due)> {
        self.run_timers(now);
        loop {
            let key = self.ready.pop()?;
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            // The key became due while an earlier write was under way, and must keep its distance from that write.
            if now < entry.not_before() {
                self.delayed.add_at(&key, entry.not_before());
                continue;
            }
            let Some(due) = entry.due.take() else { continue };
            self.delayed.remove(&key);
            self.expiries.add_at(&key, entry.quiet_at);
            return Some((key, due));
        }
    }

    fn run_timers(&mut self, now: Instant) {
        while let Some(key) = self.alarms.pop_due(now) {
            self.enqueue(&key, Due::new(Urgency::Rollout, now), now, now);
        }
        while self.reports.waiting() > 0
            && self.report_budget.affords(REPORT_COST, now)
            && let Some(key) = self.reports.pop()
        {
            self.enqueue(&key, Due { has_budget: true, ..Due::new(Urgency::Progress, now) }, now, now);
        }
        while let Some(key) = self.delayed.pop_due(now) {
            if let Some(due) = self.entries.get(&key).and_then(|entry| entry.due) {
                self.ready.add_at(&key, now + due.urgency.handicap());
            }
        }
        while let Some(key) = self.expiries.pop_due(now) {
            match self.entries.get(&key) {
                Some(Entry { due: None, attempt: None, quiet_at, .. }) if now < *quiet_at => {
                    self.expiries.add_at(&key, *quiet_at);
                }
                Some(Entry { due: None, attempt: None, .. }) => drop(self.entries.remove(&key)),
                _ => {}
            }
        }
    }

    /// Postpones a key that has just been popped, if `is_busy` returns true or edits are still arriving. A key is not
    /// postponed beyond its `Pace::patience`. Returns whether the key was postponed.
    pub fn give_way(
        &mut self,
        key: &WriteKey,
        due: Due,
        is_busy: impl FnOnce() -> bool,
        now: Instant,
    ) -> bool {
        let limit = due.first_change + due.pace.patience;
        let is_being_edited = due.last_edit.is_some_and(|at| now < at + due.pace.quiet);
        let gives_way = now < limit && (is_being_edited || is_busy());
        if gives_way {
            self.enqueue(key, Due { has_given_way: true, ..due }, limit.min(now + due.pace.recheck), now);
        }
        gives_way
    }

    /// Returns whether the write may be sent. If so, call `finish` when it has ended.
    pub fn start(
        &mut self,
        key: &WriteKey,
        due: Due,
        write: &Write,
        has_rollout: bool,
        now: Instant,
    ) -> bool {
        let Some(entry) = self.entries.get_mut(key) else { return false };
        let content = entry.refusal.as_ref().map(|_| Digest::of(format!("{write:?}")));
        if let Some(Refusal { content: refused, retry_at }) = entry.refusal
            && refused == content
            && now < retry_at
        {
            self.enqueue(key, due, retry_at, now);
            return false;
        }
        let least_gap = least_gap(key, due.urgency, has_rollout);
        // Any write to a WorkloadCluster includes its pending report, so a retry of that write must include it too.
        let has_budget = due.has_budget || self.reports.is_waiting(key);
        self.reports.remove(key);
        entry.attempt = Some(Attempt { due: Due { has_budget, ..due }, least_gap, content });
        self.ready.begin(key.clone());
        true
    }

    pub fn finish(&mut self, key: &WriteKey, error: Option<&ApiError>, now: Instant) {
        self.ready.finish(key);
        let Some(entry) = self.entries.get_mut(key) else { return };
        let Some(attempt) = entry.attempt.take() else { return };
        let spacing = entry.spacing.next_delay();
        entry.spaced_until = now + spacing;
        entry.gap_until = now + attempt.least_gap;
        entry.quiet_at = now + 2 * spacing.max(attempt.least_gap);
        entry.refusal = None;
        self.expiries.add_at(key, entry.quiet_at);
        let Some(error) = error else { return entry.retries.reset() };

        let retry_at = now + entry.retries.next_delay();
        if is_refusal(error) {
            entry.refusal = Some(Refusal { content: attempt.content, retry_at });
        }
        self.enqueue(key, Due { has_given_way: false, ..attempt.due }, retry_at, now);
    }

    /// How many keys are due, or being written.
    pub fn backlog(&self) -> usize {
        self.ready.waiting() + self.ready.running()
    }

    /// How many clusters' reports are waiting for the rate limit.
    pub fn waiting_reports(&self) -> usize {
        self.reports.waiting()
    }

    /// When `pop` next has something to do, unless a write finishes first.
    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let budget = (self.reports.waiting() > 0).then(|| now + self.report_budget.delay(now));
        let timers =
            [self.delayed.next_timer(), self.alarms.next_timer(), self.expiries.next_timer(), budget];
        timers.into_iter().flatten().min()
    }
}

impl Due {
    fn new(urgency: Urgency, now: Instant) -> Self {
        Self {
            urgency,
            has_budget: false,
            has_given_way: false,
            pace: Pace::default(),
            first_change: now,
            last_edit: None,
        }
    }

    fn merged(self, later: Self) -> Self {
        Self {
            urgency: self.urgency.min(later.urgency),
            has_budget: self.has_budget || later.has_budget,
            has_given_way: self.has_given_way || later.has_given_way,
            pace: later.pace,
            first_change: self.first_change.min(later.first_change),
            last_edit: self.last_edit.max(later.last_edit),
        }
    }
}

#[cfg(test)]
mod tests;
