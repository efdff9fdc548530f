//! The agent's core: a state machine that is handed events and the time, and hands back actions.
//!
//! An input only records what happened, and marks the affected objects as dirty. `poll` then plans each dirty object
//! afresh, so no result depends on the order in which the inputs came.

mod history;
mod ledger;
mod model;
mod objects;
mod reports;
mod requests;
mod rollout;
mod runs;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use spokesync_api::Reason;
use spokesync_proto::{Commit, Digest, GroupKind, ObjectKey, ProtocolError, Receiver, UnitChange, wire};
use spokesync_runtime::{special::may_run_an_operator, watch::WatchEvent};

use self::{
    history::History,
    ledger::Bookkeeping,
    model::{
        queue::{Blocker, Phase, Place, Queue},
        throttle::Throttle,
        tracked::{Failure, Fight, ObjectState, Tracked},
    },
    objects::{
        autoscalers::Autoscalers,
        diagnoses::Diagnoses,
        kinds::Kind,
        plan::{Step, rivalry},
        reloads::Reloads,
        remains::Remains,
        removals::Removals,
        reservations::Reservations,
        suspension::Suspension,
        takers::Takers,
        unverified::UnverifiedOffers,
    },
    reports::Reports,
    requests::{dry_runs::DryRuns, lookups::Lookups, reads::Reads},
    rollout::Staging,
    runs::Runs,
};
pub use self::{
    model::{
        io::{Action, Apply, Cause, Input, Operation, Outcome, Remove, Task, WatchId},
        prospect::{Proposal, Prospect},
        run::{Fallback, RunRecord, StoredProgress, Uninstall},
        stored::{Ledger, Setback, Stint},
        terms::is_confidential,
        tracked::ConfigId,
    },
    objects::{
        autoscalers::{autoscaler_query, autoscaler_target},
        kinds::resource_of,
    },
    requests::{
        inventory::{Entry, health_of},
        prospects::{Candidate, Outlook, Verdict},
    },
};
use crate::object::{Origin, Problem};

/// How long a starting agent waits for the hub before it works from its stored copy.
const HUB_HEAD_START: Duration = Duration::from_secs(5);

pub struct Settings {
    pub hub_id: String,
    /// An ID that is unique to this `Agent`.
    pub instance: String,
    /// The hub refused this cluster at their last contact, so the agent writes nothing until the hub sends a desired
    /// state.
    pub revoked: bool,
    /// The most operations that run at a time.
    pub concurrency: usize,
}

pub struct Agent {
    hub_id: String,
    instance: String,
    receiver: Receiver,
    /// The hub has sent its whole desired state. Before that, nothing is removed.
    has_desired_state: bool,
    /// The time from which the agent may work from its stored copy without the hub's desired state. It is `None` for a
    /// revoked agent.
    on_its_own_from: Option<Instant>,
    kinds: BTreeMap<GroupKind, Kind>,
    last_watch: WatchId,
    objects: BTreeMap<ObjectKey, Tracked>,
    /// The objects to plan afresh.
    dirty: BTreeSet<ObjectKey>,
    /// The content digest of each Job with a TTL that has been created, and is not to run again. See also `failure_of`.
    ran: BTreeSet<Digest>,
    runs: Runs,
    unverified: UnverifiedOffers,
    diagnoses: Diagnoses,
    lookups: Lookups,
    reads: Reads,
    staging: Staging,
    history: History,
    dry_runs: DryRuns,
    reloads: Reloads,
    autoscalers: Autoscalers,
    suspension: Suspension,
    removals: Removals,
    reservations: Reservations,
    takers: Takers,
    /// The value of `Ledger::bindings_left_at` that was stored when this process started.
    bindings_left_at: Option<u64>,
    remains: Remains,
    ledger: Bookkeeping,
    queue: Queue,
    throttle: Throttle,
    reports: Reports,
    actions: Vec<Action>,
}

impl Agent {
    pub fn new(settings: Settings, ledger: Ledger, now: Instant) -> Self {
        let kinds = ledger.kinds.iter().map(|r| (GroupKind::new(&r.group, &r.kind), Kind::new(r.clone())));
        let mut agent = Self {
            hub_id: settings.hub_id,
            instance: settings.instance,
            receiver: Receiver::remembering(ledger.units.clone()),
            has_desired_state: false,
            on_its_own_from: (!settings.revoked).then_some(now + HUB_HEAD_START),
            kinds: kinds.collect(),
            last_watch: WatchId::default(),
            objects: BTreeMap::new(),
            dirty: BTreeSet::new(),
            ran: ledger.ran.clone(),
            runs: Runs::default(),
            unverified: UnverifiedOffers::default(),
            diagnoses: Diagnoses::default(),
            lookups: Lookups::default(),
            reads: Reads::default(),
            staging: Staging::remembering(ledger.fallbacks.clone().into_iter().collect()),
            history: History::remembering(ledger.stints.clone()),
            dry_runs: DryRuns::new(),
            reloads: Reloads::default(),
            autoscalers: Autoscalers::default(),
            suspension: Suspension::new(ledger.suspended),
            removals: Removals::new(ledger.installation.clone()),
            reservations: Reservations::default(),
            takers: Takers::remembering(ledger.setbacks.clone(), ledger.setback_count),
            bindings_left_at: ledger.bindings_left_at,
            remains: Remains::default(),
            ledger: Bookkeeping::new(ledger.clone()),
            queue: Queue::default(),
            throttle: Throttle::new(settings.concurrency),
            reports: Reports::default(),
            actions: Vec::new(),
        };
        for (id, record) in ledger.runs {
            agent.restore_run(id, record, now);
        }
        for (id, _) in ledger.units {
            agent.update_unit(UnitChange { id, before: None }, now);
        }
        agent
    }

    pub fn object_count(&self) -> usize {
        self.objects.len()
    }

    pub fn queue_depth(&self) -> usize {
        self.queue.depth()
    }

    /// Returns the first frame of a new stream.
    pub fn open_stream(&mut self, now: Instant, unix_seconds: i64) -> wire::AgentFrame {
        self.history.set_clock(now, unix_seconds);
        self.reports.listening = false;
        let holdings =
            BTreeMap::from_iter(self.runs.all.keys().filter_map(|id| Some((id.clone(), self.holding(id)?))));
        self.reports.repeat_all(holdings.clone());
        self.lookups.repeat_all();
        self.reads = Reads::default();
        let hello = wire::Hello {
            instance: self.instance.clone(),
            unix_seconds,
            holdings: Some(wire::Holdings { units: holdings.into_values().collect() }),
            ..self.receiver.hello()
        };
        wire::AgentFrame { hello: Some(hello), ..wire::AgentFrame::default() }
    }

    /// Takes a frame from the hub. After an error the stream must be given up.
    pub fn receive(&mut self, mut frame: wire::HubFrame, now: Instant) -> Result<(), ProtocolError> {
        for read in mem::take(&mut frame.reads) {
            self.start_read(read);
        }
        if let Some(commit) = self.receiver.accept(frame)? {
            self.take_batch(commit, now);
            self.reports.listening = true;
            self.ledger.review();
            let wire::Orders { suspended, permit, .. } = *self.receiver.orders();
            self.suspend_for_hub(suspended);
            if self.removals.permit(permit, now) {
                self.dirty.extend(self.queue.blocked_by(Blocker::Permit));
            }
            self.reports.review_cluster();
        }
        Ok(())
    }

    fn take_batch(&mut self, commit: Commit, now: Instant) {
        let is_first = !mem::replace(&mut self.has_desired_state, true);
        let mut hold_changed = is_first;
        let setbacks = self.takers.setback_count();
        self.stage(&commit);
        self.record_stints(&commit, now);
        for change in commit {
            hold_changed |= self.update_unit(change, now);
        }
        if hold_changed {
            self.dirty.extend(self.queue.blocked_by(Blocker::Hub));
        }
        if is_first {
            for id in self.takers.forget_unmentioned() {
                self.ledger.review_unit(&id);
            }
        }
        if self.takers.end_batch() || is_first {
            self.dirty.extend(self.queue.blocked_by(Blocker::Revision));
            self.runs.touch_pruning();
        }
        if self.takers.setback_count() > setbacks {
            let between_contents = self.runs.all.iter().filter(|(_, run)| run.since.is_some());
            for (id, _) in between_contents {
                self.ledger.review_unit(id);
            }
        }
    }

    pub fn handle(&mut self, input: Input, now: Instant) {
        match input {
            Input::Watched(kind, watch, event) => self.observe(&kind, watch, event),
            Input::Located(kind, served) => self.located(&kind, served),
            Input::Autoscaler(event) => self.observe_autoscaler(event),
            Input::Home(event) => self.observe_home(event),
            Input::Surveyed(facts) => self.reports.set_facts(facts),
            Input::Config(config, event) => self.observe_config(&config, &event),
            Input::LookedUp(id, finding) => self.lookups.record(id, finding),
            Input::Diagnosed(key, finding) => self.record_diagnosis(key, finding, now),
            Input::Read(reading) => self.reads.record(reading),
            Input::Checked(check, result) => self.record_check(check, result, now),
            Input::DryRunDone(unit, prospects) => self.record_dry_run(&unit, prospects),
            Input::Finished(key, outcome) => self.finish(key, outcome, now),
            Input::StoreGivenUp => self.give_up_store(),
            Input::Stored(result) => self.record_store(result),
        }
    }

    fn finish(&mut self, key: ObjectKey, outcome: Outcome, now: Instant) {
        self.queue.finish(&key);
        if !matches!(outcome, Outcome::Failed(_)) {
            self.throttle.succeeded();
        }
        let is_confidential = self.is_confidential(&key);
        let Some(tracked) = self.objects.get_mut(&key) else { return };
        tracked.may_have_been_created =
            tracked.live.is_none() && matches!(&outcome, Outcome::Failed(error) if error.code().is_none());
        match outcome {
            Outcome::Applied(object) => {
                let live = tracked.read(&key, &object, &self.hub_id);
                if live.stamp.is_none() {
                    // Applying the object again at once would only loop.
                    let message =
                        "the cluster dropped spokesync's annotations from it; check its admission webhooks";
                    tracked.failed(Problem::new(Reason::ApplyFailed, message), now);
                    tracked.answered(object.revision(), live);
                } else {
                    let config = (key.clone(), live.applied_as.clone());
                    tracked.applied(object.revision(), live);
                    self.foundation_applied(&key, now);
                    self.observe_config(&config, &WatchEvent::Present(object));
                }
            }
            Outcome::Found(Some(object)) => {
                let live = tracked.read(&key, &object, &self.hub_id);
                let is_marked =
                    live.origin == Origin::Foreign && (live.suspended || live.excluded_by.is_some());
                tracked.answered(object.revision(), live);
                if is_marked {
                    self.watch_whole(&key.kind);
                }
                self.pause_blocked_hook(&key, now);
            }
            Outcome::Disowned(object) => {
                let message = "OCM's work agent keeps making itself its owner; stop that agent";
                Failure::repeat(&mut tracked.disowning, Problem::new(Reason::OwnedByOCM, message), now);
                tracked.failure = None;
                tracked.answered(object.revision(), tracked.read(&key, &object, &self.hub_id));
            }
            Outcome::Found(None) => tracked.found_missing(),
            Outcome::Removed => tracked.removed(),
            Outcome::Failed(error) => {
                let is_retry = tracked.failure.is_some();
                tracked.failed(Problem::refused(&error, is_confidential), now);
                if let (Some(pause), Some(failure)) = (error.retry_after(), &mut tracked.failure) {
                    failure.retry_at =
                        failure.retry_at.max(self.throttle.overloaded(&key.kind, is_retry, pause, now));
                }
            }
        }
        self.dirty.insert(key);
    }

    /// Retries at once the objects that failed because this Namespace or CRD was missing.
    fn foundation_applied(&mut self, key: &ObjectKey, now: Instant) {
        if key.kind.is_crd() {
            self.crd_applied(key);
        } else if key.kind.is_namespace() {
            for (_, inside) in self.queue.retries().filter(|(_, inside)| inside.namespace == key.name) {
                if let Some(tracked) = self.objects.get_mut(inside)
                    && let Some(failure) = &mut tracked.failure
                {
                    failure.retry_at = now;
                }
                self.dirty.insert(inside.clone());
            }
        }
    }

    pub fn poll(&mut self, now: Instant) -> Vec<Action> {
        self.dirty.extend(self.queue.retries().take_while(|(at, _)| *at <= now).map(|(_, key)| key.clone()));
        while !self.dirty.is_empty() || self.advance_runs(now) {
            self.plan_dirty(now);
            self.dirty.extend(self.queue.blocked_by(Blocker::Contents));
            self.plan_dirty(now);
            self.reports.review_cluster();
        }
        self.begin_deferred_stints(now);
        self.tend_kinds(now);
        self.update_installation();
        self.update_ledger(now);
        self.start_checks(now);
        self.start_operations(now);
        self.start_diagnoses(now);
        mem::take(&mut self.actions)
    }

    /// When `poll` must be called again, if no input comes first.
    pub fn next_timer(&self) -> Option<Instant> {
        let retry = self.queue.retries().next().map(|(at, _)| at);
        let others = [
            retry,
            self.ledger.next_timer(),
            self.runs.timer,
            self.unverified.next_timer(),
            self.diagnoses.next_timer(),
        ];
        self.kinds.values().map(Kind::expiry).chain(others).flatten().min()
    }

    fn plan_dirty(&mut self, now: Instant) {
        while let Some(key) = self.dirty.pop_first() {
            self.weigh_unverified_offers(&key, now);
            self.settle(&key, now);
            self.dirty.extend(self.reloads.users(&key));
            if key.kind.is_namespace() && !self.namespace_is_coming(&key.name, &None) {
                self.dirty.extend(self.queue.blocked_by(Blocker::Namespace(key.name)));
            }
        }
    }

    /// Plans an object, and updates its place in the work queue and its state in the reports. Returns the operation
    /// that is due for it, if any.
    fn settle(&mut self, key: &ObjectKey, now: Instant) -> Option<Operation> {
        let (mut step, state) = self.plan(key, now);
        let state = self.diagnosed(key, state, now);
        if matches!(step, Step::Run(_))
            && let Some(end) = self.throttle.paused_until(&key.kind)
            && now < end
        {
            step = Step::Wait(Blocker::Until(end));
        }
        self.note_remains(key, &step, &state);
        self.runs.touched.extend(self.runs.leftover_of.get(key).into_iter().flatten().cloned());
        if let Some(tracked) = self.objects.get(key) {
            for (unit, offer) in &tracked.offers {
                let run = self.runs.all.get(unit);
                let is_awaited = run.and_then(|run| run.content_terms()).is_none_or(|content| content.waits)
                    || key.kind.is_crd()
                    || offer.clause.is_hook();
                let state = match (rivalry(tracked, offer), state.clone()) {
                    (Some(problem), _) => ObjectState::Failed(problem),
                    // A policy's Ready condition is only about applying. Its Healthy condition covers the health of the
                    // objects.
                    (None, ObjectState::Failed(problem))
                        if problem.reason == Reason::Unhealthy && run.is_none() =>
                    {
                        ObjectState::Ailing(problem)
                    }
                    (None, ObjectState::Failed(problem))
                        if problem.reason == Reason::Unhealthy && !is_awaited && offer.rule.is_none() =>
                    {
                        ObjectState::Applied
                    }
                    (None, ObjectState::Ailing(_)) if !is_awaited => ObjectState::Applied,
                    (None, state) => state,
                };
                if run.is_some() {
                    self.runs.touched.insert(unit.clone());
                }
                self.reports.set_state(unit, key, state);
            }
            if let Some(withdrawal) = &tracked.withdrawal {
                self.reports.set_state(&withdrawal.unit, key, state);
            }
            self.reports.review_status(key, tracked.wants_status());
        }
        let (place, operation) = match step {
            Step::Rest => (None, None),
            Step::Wait(blocker) => (Some(Place::Blocked(blocker)), None),
            Step::Run(operation) => (Some(Place::Ready(Phase::of(&operation))), Some(operation)),
            Step::Forget if self.unverified.has_any(key) => (None, None),
            Step::Forget => {
                self.objects.remove(key);
                (None, None)
            }
        };
        self.queue.place(key, place);
        operation
    }

    /// Records whether the object has yet to be removed, and what blocks its removal.
    fn note_remains(&mut self, key: &ObjectKey, step: &Step, state: &ObjectState) {
        let is_ours =
            |tracked: &&Tracked| tracked.live.as_ref().is_some_and(|live| live.origin != Origin::Foreign);
        let leaving = self
            .objects
            .get(key)
            .filter(|tracked| !tracked.is_wanted() && !matches!(step, Step::Forget))
            .filter(is_ours);
        let unit = leaving.and_then(Tracked::last_unit).cloned();
        let cause = match (leaving, state, step) {
            (Some(_), ObjectState::Failed(problem), _) => Some(problem.clone()),
            (Some(_), _, Step::Wait(blocker)) => self.lasting_wait(key, blocker),
            _ => None,
        };
        let live = leaving.and_then(|tracked| tracked.live.as_ref());
        let is_finalizing = live.is_some_and(|live| live.deleting && live.needs_an_operator(key));
        let is_a_workload = live.is_some_and(|live| !live.deleting) && may_run_an_operator(key.kind.parts());
        for id in self.remains.set_leaving(key, unit.clone()).iter().chain(&unit) {
            self.reports.review_unit(id);
        }
        let finalizing_unit = if is_finalizing { unit.as_ref() } else { None };
        let workload_unit = if is_a_workload { unit.as_ref() } else { None };
        let was_last_finalizing = self.remains.finalizing.set(key, finalizing_unit);
        let was_last_workload = self.remains.workloads.set(key, workload_unit);
        if was_last_finalizing || was_last_workload {
            self.dirty.extend(self.queue.blocked_by(Blocker::Finalizers));
        }
        if self.remains.set_blocked(key, cause) {
            for (id, _) in self.runs.leaving(key) {
                self.reports.review_holding(id);
            }
        }
    }

    fn is_wanted(&self, key: &ObjectKey) -> bool {
        self.objects.get(key).is_some_and(Tracked::is_wanted)
    }

    /// Whether some apply has yet to be tried only because its kind is paused.
    fn has_paused_applies(&self, now: Instant) -> bool {
        let is_untried =
            |key| self.objects.get(key).is_some_and(|t: &Tracked| t.is_wanted() && t.failure.is_none());
        self.throttle.has_pause(now)
            && self
                .queue
                .retries()
                .any(|(at, key)| self.throttle.paused_until(&key.kind) == Some(at) && is_untried(key))
    }

    fn start_operations(&mut self, now: Instant) {
        let loading = self.kinds.values().any(Kind::is_loading)
            || self.ledger.error.is_none()
                && self.queue.blocked_by(Blocker::Ledger).any(|key| self.is_wanted(&key));
        while let Some(key) = self.queue.next(loading || self.has_paused_applies(now), self.throttle.window())
        {
            let Some(operation) = self.settle(&key, now) else { continue };
            let Some(tracked) = self.objects.get_mut(&key) else { continue };
            tracked.begin();
            if let Task::Apply(Apply { cause, manifest, .. }) = &operation.task
                && matches!(cause, Cause::Drifted | Cause::Missing)
                && tracked.confirmed == Some(manifest.digest())
                && tracked.failure.is_none()
            {
                Fight::record(&mut tracked.fight, now);
            }
            self.queue.start(&key, tracked.failure.is_none().then(|| Phase::of(&operation)));
            self.actions.push(Action::Run(operation));
        }
    }
}
