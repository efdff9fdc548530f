//! Notifiers. What there is to say is the difference between how the fleet stands and what a Notifier's status records
//! as said. One write moves that difference into the outbox, and only a stored outbox is sent. So a failover can
//! repeat a notification, with the same ID, and loses none.

mod news;
mod payload;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use spokesync_api::{Notifier, NotifierSpec, NotifierStatus, Reason, ValuesKind};
use spokesync_render::fetch::{Access, PostError};
use spokesync_runtime::{Backoff, WorkQueue, watch::WatchEvent};

use self::{news::Gathering, payload::Receiver};
use crate::{
    clusters::Clusters,
    effects::{Action, Effects, RequestId, Sending},
    model::{Key, Record, Settings, Status, Table, Write, WriteKey, namespace_of},
    queue::Urgency,
    sources::{ConfigName, Demand, Demands, Reader, SourceChanges, Sources},
    standing::Standings,
    tenants::Tenants,
};

/// How long changes gather before they are said, so that equal ones are said once.
const GATHER: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

type NotifierRecord = Record<NotifierSpec, NotifierStatus>;

pub struct Notifiers {
    settings: Arc<Settings>,
    records: Table<NotifierSpec, NotifierStatus>,
    states: BTreeMap<Key, NotifierState>,
    observed: BTreeSet<Key>,
    /// When each Notifier may next send. Each sends one notification at a time, so that they arrive in order.
    sends: WorkQueue<Key>,
}

struct NotifierState {
    uid: String,
    generation: i64,
    /// When to look at the fleet next, if something may have changed.
    look_at: Option<Instant>,
    /// The ID of the last notification that needs no further try. The stored outbox may still have it.
    done: i64,
    is_sending: bool,
    /// What came of this process's last try.
    outcome: Option<Result<(), String>>,
    backoff: Backoff,
}

/// The earlier parts of the pipeline, which Notifiers read.
#[derive(Clone, Copy)]
pub struct NotifierInputs<'a> {
    pub clusters: &'a Clusters,
    pub tenants: &'a Tenants,
    pub sources: &'a Sources,
    pub standings: Standings<'a>,
}

impl Notifiers {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            records: Table::default(),
            states: BTreeMap::new(),
            observed: BTreeSet::new(),
            sends: WorkQueue::default(),
        }
    }

    pub fn observe(&mut self, event: WatchEvent) {
        self.observed.extend(self.records.update(event));
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.sends.next_timer()
    }

    /// The Secrets that the Notifiers which have changed need.
    pub fn demands(&self) -> Demands {
        let demand = |key: &Key| {
            let spec = self.records.get(key).and_then(|record| record.spec.as_ref().ok());
            let secret =
                spec.map(|it| ConfigName::new(namespace_of(key), ValuesKind::Secret, &it.secret_ref.name));
            (
                Reader::Notifier(key.clone()),
                Demand { configs: secret.into_iter().collect(), ..Demand::default() },
            )
        };
        self.observed.iter().map(demand).collect()
    }

    /// `has_fleet_changed` says that the record of some owner or cluster has changed, or some grant has.
    pub fn sync(
        &mut self,
        inputs: NotifierInputs<'_>,
        source_changes: &SourceChanges,
        has_fleet_changed: bool,
        fx: &mut Effects,
    ) {
        let mut retried = BTreeSet::new();
        for key in mem::take(&mut self.observed) {
            let earlier = self.states.remove(&key);
            let Some(record) = self.records.get(&key) else { continue };
            let mut state = earlier.filter(|state| state.uid == record.uid).unwrap_or(NotifierState {
                uid: record.uid.clone(),
                generation: 0,
                look_at: Some(fx.now()),
                done: 0,
                is_sending: false,
                outcome: None,
                backoff: Backoff::exact(Duration::from_secs(1), LONGEST_RETRY),
            });
            if mem::replace(&mut state.generation, record.generation) != record.generation {
                retried.insert(key.clone());
            }
            if !self.sends.is_waiting(&key) {
                self.sends.add_at(&key, fx.now());
            }
            fx.request_write(WriteKey::Notifier(key.clone()), Urgency::Outcome);
            self.states.insert(key, state);
        }
        for reader in &source_changes.readers {
            if let Reader::Notifier(key) = reader {
                retried.insert(key.clone());
                fx.request_write(WriteKey::Notifier(key.clone()), Urgency::Outcome);
            }
        }
        if has_fleet_changed || !retried.is_empty() {
            for (key, state) in &mut self.states {
                if retried.contains(key) {
                    self.sends.add_at(key, fx.now());
                }
                // An alarm overtakes other writes. The first look needs that most, as it takes all that is delivered by
                // then for older than the Notifier.
                let at = *state.look_at.get_or_insert(fx.now() + GATHER);
                fx.writes_mut().wake_at(&WriteKey::Notifier(key.clone()), at);
            }
        }
        while fx.is_warm()
            && let Some(key) = self.sends.pop_due(fx.now())
        {
            self.send_next(&key, inputs, fx);
        }
    }

    fn receiver<'a>(
        &self,
        record: &'a NotifierRecord,
        inputs: NotifierInputs<'_>,
    ) -> Result<Receiver<'a>, Status> {
        let namespace = &record.name.namespace;
        if let Some(unserved) = inputs.tenants.unserved(namespace) {
            return Err(unserved);
        }
        let spec = record.spec.as_ref().map_err(|error| Status::failed(Reason::InvalidSpec, error))?;
        let access = Access {
            secret: inputs.sources.configs(namespace).require(ValuesKind::Secret, &spec.secret_ref.name)?,
            certificates: Default::default(),
            insecure: spec.insecure,
            reach: self.settings.reach(namespace),
        };
        Receiver::new(&record.name, &record.uid, spec, access)
            .map_err(|it| Status::failed(Reason::InvalidSpec, it))
    }

    fn send_next(&mut self, key: &Key, inputs: NotifierInputs<'_>, fx: &mut Effects) {
        let Some(record) = self.records.get(key) else { return };
        let Ok(receiver) = self.receiver(record, inputs) else { return };
        let Some(state) = self.states.get_mut(key).filter(|state| !state.is_sending) else { return };
        let mut outbox = record.status.iter().flat_map(|status| &status.outbox);
        if let Some(next) = outbox.find(|notification| notification.id > state.done) {
            state.is_sending = true;
            let sending =
                Sending { notifier: RequestId { key: key.clone(), uid: record.uid.clone() }, id: next.id };
            fx.act(Action::Notify(sending, receiver.post(next).into()));
        }
    }

    pub fn finish(
        &mut self,
        Sending { notifier, id }: Sending,
        result: Result<(), PostError>,
        fx: &mut Effects,
    ) {
        let Some(state) = self.states.get_mut(&notifier.key).filter(|state| state.uid == notifier.uid) else {
            return;
        };
        let spec = self.records.get(&notifier.key).and_then(|record| record.spec.as_ref().ok());
        let result = match result {
            Err(error) if spec.is_some_and(|spec| payload::is_a_repeat(spec, &error)) => Ok(()),
            result => result,
        };
        state.is_sending = false;
        let pause = match &result {
            // The receiver will never take this notification, and it must not hold up the others.
            Ok(()) | Err(PostError { code: Some(400 | 413 | 422), .. }) => {
                state.done = id;
                state.backoff.reset();
                Duration::ZERO
            }
            Err(error) => {
                state.backoff.next_delay().max(error.retry_after.unwrap_or_default()).min(LONGEST_RETRY)
            }
        };
        state.outcome = Some(result.map_err(|error| error.message));
        self.sends.remove(&notifier.key);
        self.sends.add_at(&notifier.key, fx.now() + pause);
        fx.request_write(WriteKey::Notifier(notifier.key), Urgency::Outcome);
    }

    pub fn write(&mut self, key: &Key, inputs: NotifierInputs<'_>, fx: &mut Effects) -> Option<Write> {
        let record = self.records.get(key)?;
        let receiver = self.receiver(record, inputs);
        let state = self.states.get_mut(key)?;
        let mut status = record.status.clone().unwrap_or_default();
        status.outbox.retain(|notification| notification.id > state.done);
        status.serial = status.serial.max(state.done);

        if state.look_at.is_some_and(|at| at <= fx.now()) {
            state.look_at = None;
            if let (Ok(spec), true) = (&record.spec, inputs.tenants.serves(&record.name.namespace)) {
                let gathering = Gathering {
                    spec,
                    namespace: Some(&*record.name.namespace).filter(|it| !self.settings.is_system(it)),
                    repository: receiver.as_ref().ok().and_then(Receiver::repository),
                    is_complete: inputs.standings.facades.iter().all(|facade| facade.knows_all_instances()),
                    now: fx.wall(),
                };
                let before = status.clone();
                let has_more =
                    gathering.update(&mut status, inputs.standings.all(), inputs.clusters.records());
                // This write may fail, so only a look that finds nothing new is the last.
                state.look_at = (has_more || status != before).then(|| fx.now() + GATHER);
            }
        }
        if let Some(at) = state.look_at {
            fx.writes_mut().wake_at(&WriteKey::Notifier(key.clone()), at);
        }

        let has_stored_conditions =
            status.observed_generation == record.generation && !status.conditions.is_empty();
        let condition = match (receiver, &state.outcome) {
            (Err(obstacle), _) if obstacle.is_brief() && has_stored_conditions => None,
            (Err(obstacle), _) => Some(obstacle),
            (Ok(_), Some(Err(error))) => Some(Status::failed(Reason::SendFailed, error)),
            // An earlier hub process may have failed to send these.
            (Ok(_), None) if has_stored_conditions && !status.outbox.is_empty() => None,
            (Ok(_), _) => Some(Status::ready(Reason::Listening, "notifications are sent as they arise")),
        };
        if let Some(condition) = condition {
            let is_stalled = condition.reason == Reason::InvalidSpec;
            status.conditions = condition.conditions(is_stalled, &status.conditions, fx.wall());
        }
        status.observed_generation = record.generation;
        Some(record.write::<Notifier>(record.set_status(status)))
    }
}
