//! The agent's core: a state machine that is handed events and the time, and hands back actions.
//!
//! Inputs only record what happened, and mark the objects that it bears on. `poll` then plans each
//! of those afresh, so no result depends on the order in which things were heard.

mod io;
mod kinds;
mod ledger;
mod plan;
mod queue;
mod reports;
mod tracked;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Instant,
};

pub use io::{Action, Apply, Cause, Input, Operation, Outcome, Remove, Task};
pub use ledger::Ledger;
use spokesync_proto::{GroupKind, ObjectKey, ProtocolError, Receiver, UnitChange, wire};

use self::{
    kinds::{Kind, WatchId},
    ledger::Bookkeeping,
    plan::{Step, held_by},
    queue::{Blocker, Phase, Place, Queue},
    reports::{Reports, Standing},
    tracked::{Failure, Tracked, Withdrawal},
};
use crate::object::{Live, Problem, forbids_pruning};

pub struct Agent {
    hub_id: String,
    receiver: Receiver,
    /// The hub has said all that it wants. Before that, the agent does nothing at all.
    has_picture: bool,
    kinds: BTreeMap<GroupKind, Kind>,
    last_watch: WatchId,
    objects: BTreeMap<ObjectKey, Tracked>,
    /// The objects to plan afresh.
    dirty: BTreeSet<ObjectKey>,
    ledger: Bookkeeping,
    ledger_outdated: bool,
    queue: Queue,
    reports: Reports,
    actions: Vec<Action>,
}

impl Agent {
    pub fn new(hub_id: String, ledger: Ledger) -> Self {
        let kinds = ledger.kinds.iter().map(|r| (GroupKind::new(&r.group, &r.kind), Kind::new(r.clone())));
        Self {
            hub_id,
            receiver: Receiver::remembering(ledger.units.iter().cloned()),
            has_picture: false,
            kinds: kinds.collect(),
            last_watch: WatchId::default(),
            objects: BTreeMap::new(),
            dirty: BTreeSet::new(),
            ledger: Bookkeeping::new(ledger),
            ledger_outdated: false,
            queue: Queue::default(),
            reports: Reports::default(),
            actions: Vec::new(),
        }
    }

    pub fn object_count(&self) -> usize {
        self.objects.len()
    }

    /// Returns the first frame of a new stream.
    pub fn open_stream(&mut self) -> wire::AgentFrame {
        self.reports.listening = false;
        self.reports.repeat_all();
        wire::AgentFrame { hello: Some(self.receiver.hello()), ..wire::AgentFrame::default() }
    }

    /// After an error the stream must be given up.
    pub fn receive(&mut self, frame: wire::HubFrame) -> Result<(), ProtocolError> {
        if let Some(commit) = self.receiver.accept(frame)? {
            commit.into_iter().for_each(|change| self.update_offers(change));
            (self.has_picture, self.reports.listening, self.ledger_outdated) = (true, true, true);
        }
        Ok(())
    }

    fn update_offers(&mut self, UnitChange { id, before }: UnitChange) {
        let (before, after) = (before.unwrap_or_default(), self.receiver.units().get(&id).cloned());
        match after {
            Some(_) => self.reports.repeat_unit(&id),
            None => self.reports.drop_unit(&id),
        }
        let after = after.unwrap_or_default();
        let hold_changed = (before.held, &before.reserved) != (after.held, &after.reserved);
        let (old, new) = (before.content.unwrap_or_default(), after.content.unwrap_or_default());
        if hold_changed {
            self.dirty.extend(self.queue.blocked_by(Blocker::Hub));
            // The hub drops statuses that it cannot place, as it may have done during the hold.
            new.clauses().for_each(|clause| self.reports.repeat_status(clause.key()));
        }
        for (key, clause) in new.changes_since(&old) {
            let tracked = self.objects.entry(key.clone()).or_default();
            tracked.failure = None;
            if let Some(earlier) = tracked.withdrawal.take() {
                self.reports.set_standing(&earlier.unit, key, Standing::Applied);
            }
            match clause {
                Some(clause) => {
                    tracked.offers.insert(id.clone(), clause.clone());
                    self.follow_kind_of(clause);
                }
                None => {
                    let last = tracked.offers.remove(&id).filter(|_| !tracked.is_wanted());
                    tracked.withdrawal = last.map(|last| Withdrawal {
                        unit: id.clone(),
                        forbids_pruning: forbids_pruning(&last.manifest),
                    });
                    self.reports.set_standing(&id, key, Standing::Applied);
                }
            }
            self.reports.repeat_status(key);
            self.dirty.insert(key.clone());
        }
    }

    pub fn handle(&mut self, input: Input, now: Instant) {
        match input {
            Input::Watched(kind, watch, event) => self.observe(&kind, watch, event),
            Input::Finished(key, outcome) => self.finish(key, outcome, now),
            Input::Stored(result) => {
                self.ledger.record(result);
                self.ledger_outdated = true;
                self.dirty.extend(self.queue.blocked_by(Blocker::Ledger));
            }
        }
    }

    fn finish(&mut self, key: ObjectKey, outcome: Outcome, now: Instant) {
        self.queue.finish(&key);
        let Some(tracked) = self.objects.get_mut(&key) else { return };
        match outcome {
            Outcome::Applied(object) => {
                let live = Live::read(&key, &object, &self.hub_id);
                if live.stamp.is_none() {
                    // Applying it again at once would only loop.
                    let message =
                        "the cluster dropped spokesync's annotations from it; check its admission webhooks";
                    tracked.failed(Problem::new("ApplyFailed", message), now);
                    tracked.answered(object.revision(), live);
                } else {
                    tracked.applied(object.revision(), live);
                    self.foundation_applied(&key, now);
                }
            }
            Outcome::Found(Some(object)) => {
                tracked.answered(object.revision(), Live::read(&key, &object, &self.hub_id))
            }
            Outcome::Disowned(object) => {
                let message = "OCM's work agent keeps making itself its owner; stop that agent";
                Failure::repeat(&mut tracked.disowning, Problem::new("OwnedByOCM", message), now);
                tracked.failure = None;
                tracked.answered(object.revision(), Live::read(&key, &object, &self.hub_id));
            }
            Outcome::Found(None) => tracked.found_missing(),
            Outcome::Removed => tracked.removed(),
            Outcome::Failed(error) => tracked.failed(Problem::refused(&key.kind, &error), now),
        }
        self.dirty.insert(key);
    }

    /// What failed for want of this Namespace or CRD is tried again at once.
    fn foundation_applied(&mut self, key: &ObjectKey, now: Instant) {
        if key.kind.is_crd() {
            self.crd_applied(key);
        } else if key.kind.is_namespace() {
            for (_, inside) in self.queue.retries().filter(|(_, inside)| inside.namespace == key.name) {
                let failure = self.objects.get_mut(inside).and_then(|tracked| tracked.failure.as_mut());
                failure.into_iter().for_each(|failure| failure.retry_at = now);
                self.dirty.insert(inside.clone());
            }
        }
    }

    pub fn poll(&mut self, now: Instant) -> Vec<Action> {
        if !self.has_picture {
            return Vec::new();
        }
        self.dirty.extend(self.queue.retries().take_while(|(at, _)| *at <= now).map(|(_, key)| key.clone()));
        if !self.dirty.is_empty() {
            self.plan_dirty(now);
            self.dirty.extend(self.queue.blocked_by(Blocker::Contents));
            self.plan_dirty(now);
        }
        self.tend_kinds(now);
        self.update_ledger();
        self.start_operations(now);
        mem::take(&mut self.actions)
    }

    /// When `poll` must be called again, if no input comes first.
    pub fn next_timer(&self) -> Option<Instant> {
        let retry = self.queue.retries().next().map(|(at, _)| at);
        self.kinds.values().filter_map(Kind::expiry).chain(retry).min()
    }

    fn plan_dirty(&mut self, now: Instant) {
        while let Some(key) = self.dirty.pop_first() {
            self.settle(&key, now);
            if key.kind.is_namespace() && !self.namespace_is_coming(&key.name) {
                self.dirty.extend(self.queue.blocked_by(Blocker::Namespace(key.name)));
            }
        }
    }

    /// Plans an object, and files it with the queue and the reports. Returns what it would run.
    fn settle(&mut self, key: &ObjectKey, now: Instant) -> Option<Operation> {
        let (step, standing) = self.plan(key, now);
        if let Some(tracked) = self.objects.get(key) {
            let chosen = tracked.choice().map(|clause| clause.manifest.digest());
            let is_left_alone = tracked.is_create_only() && tracked.live.is_some();
            for (unit, clause) in &tracked.offers {
                let digest = clause.manifest.digest();
                let rival = tracked.offers.iter().find(|(_, other)| other.manifest.digest() != digest);
                let rival = rival.filter(|_| chosen != Some(digest) && !is_left_alone);
                let standing =
                    rival.map_or_else(|| standing.clone(), |(rival, _)| Standing::Failed(held_by(rival)));
                self.reports.set_standing(unit, key, standing);
            }
            if let Some(withdrawal) = &tracked.withdrawal {
                self.reports.set_standing(&withdrawal.unit, key, standing);
            }
            self.reports.review_status(key, tracked.offers.values().any(|clause| clause.want_status));
        }
        let (place, operation) = match step {
            Step::Rest => (None, None),
            Step::Wait(blocker) => (Some(Place::Blocked(blocker)), None),
            Step::Run(operation) => (Some(Place::Ready(Phase::of(&operation))), Some(operation)),
            Step::Forget => {
                self.objects.remove(key);
                (None, None)
            }
        };
        self.queue.place(key, place);
        operation
    }

    fn update_ledger(&mut self) {
        if !mem::take(&mut self.ledger_outdated) {
            return;
        }
        // Nothing is applied before its kind is listed, so a kind that the cluster lacks stays out.
        let kinds =
            self.kinds.iter().filter(|(name, kind)| kind.listed || self.ledger.certain.has_kind(name));
        let units = self.receiver.units().iter();
        let units =
            units.filter(|(_, unit)| unit.content.as_ref().is_none_or(|c| c.clauses().next().is_some()));
        let wanted = Ledger {
            kinds: kinds.map(|(_, kind)| kind.resource.clone()).collect(),
            units: units.map(|(id, _)| id.clone()).collect(),
        };
        self.actions.extend(self.ledger.request(wanted).map(Action::Store));
    }

    fn start_operations(&mut self, now: Instant) {
        let loading = self.kinds.values().any(Kind::is_loading)
            || self.ledger.is_writing() && self.ledger.error.is_none();
        while let Some(key) = self.queue.next(loading) {
            let Some(operation) = self.settle(&key, now) else { continue };
            let Some(tracked) = self.objects.get_mut(&key) else { continue };
            tracked.begin();
            self.queue.start(&key, tracked.failure.is_none().then(|| Phase::of(&operation)));
            self.actions.push(Action::Run(operation));
        }
    }
}
