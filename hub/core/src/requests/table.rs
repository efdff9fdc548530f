//! What all kinds of request have in common. Each is taken up once, is answered in its status, and is deleted a while
//! later.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use serde::{Serialize, de::DeserializeOwned};
use spokesync_runtime::watch::WatchEvent;

use crate::{
    effects::Effects,
    model::{Key, Record, Step, Table, Write, WriteKey},
    queue::Urgency,
};

/// How long an answer stays for its reader, as a rule.
const LIFETIME: Duration = Duration::from_secs(60);

/// The requests of one kind. `Work` is what the hub keeps in memory of a request that it has taken up.
pub struct Requests<Spec, Answer, Work> {
    records: Table<Spec, Answer>,
    /// The work on each request that has no stored answer, with the request's UID.
    work: BTreeMap<Key, (String, Work)>,
    answered_at: BTreeMap<Key, Instant>,
    observed: BTreeSet<Key>,
    write_key: fn(Key) -> WriteKey,
    lifetime: Duration,
}

impl<Spec, Answer, Work> Requests<Spec, Answer, Work>
where
    Spec: DeserializeOwned + Default,
    Answer: DeserializeOwned + Serialize + PartialEq,
{
    pub fn new(write_key: fn(Key) -> WriteKey) -> Self {
        Self {
            records: Table::default(),
            work: BTreeMap::new(),
            answered_at: BTreeMap::new(),
            observed: BTreeSet::new(),
            write_key,
            lifetime: LIFETIME,
        }
    }

    pub fn lasting(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    pub fn observe(&mut self, event: WatchEvent) {
        self.observed.extend(self.records.update(event));
    }

    /// Calls `take_up` for each new request.
    pub fn sync(
        &mut self,
        fx: &mut Effects,
        mut take_up: impl FnMut(&Key, &Record<Spec, Answer>, &mut Effects) -> Work,
    ) {
        for key in mem::take(&mut self.observed) {
            let work = self.work.remove(&key);
            self.answered_at.remove(&key);
            let Some(record) = self.records.get(&key) else { continue };
            if record.status.is_some() {
                self.answered_at.insert(key.clone(), fx.now());
            } else {
                let work = work.filter(|(uid, _)| *uid == record.uid);
                let work = work.unwrap_or_else(|| (record.uid.clone(), take_up(&key, record, fx)));
                self.work.insert(key.clone(), work);
            }
            self.review(&key, fx);
        }
    }

    pub fn review(&self, key: &Key, fx: &mut Effects) {
        fx.request_write((self.write_key)(key.clone()), Urgency::Outcome);
    }

    /// The requests that have no stored answer.
    pub fn open(&self) -> impl Iterator<Item = (&Key, &Record<Spec, Answer>, &Work)> {
        self.work.iter().filter_map(|(key, (_, work))| Some((key, self.records.get(key)?, work)))
    }

    /// The requests that have a stored answer.
    pub fn answered(&self) -> impl Iterator<Item = (&Key, &Record<Spec, Answer>, &Answer)> {
        self.records.iter().filter_map(|(key, record)| Some((key, record, record.status.as_ref()?)))
    }

    pub fn work_mut(&mut self, key: &Key, uid: &str) -> Option<&mut Work> {
        self.work.get_mut(key).filter(|(known, _)| known == uid).map(|(_, work)| work)
    }

    /// Stores the answer once `answer` has one, and later deletes the request.
    pub fn write<K: kube::Resource<DynamicType = ()>>(
        &self,
        key: &Key,
        answer: impl FnOnce(&Record<Spec, Answer>, &Work) -> Option<Answer>,
        fx: &mut Effects,
    ) -> Option<Write> {
        let record = self.records.get(key)?;
        let Some(end) = self.answered_at.get(key).map(|at| *at + self.lifetime) else {
            let (_, work) = self.work.get(key)?;
            return Some(record.write::<K>(record.set_status(answer(record, work)?)));
        };
        if fx.now() < end {
            fx.writes_mut().wake_at(&(self.write_key)(key.clone()), end);
            return None;
        }
        Some(record.write::<K>([Step::Delete]))
    }
}
