//! When each Source is fetched.

use std::{collections::BTreeMap, time::Instant};

use spokesync_render::{Limits, fetch::Reach};
use spokesync_runtime::Lanes;

use super::fetch_state::{FetchDemand, FetchState};
use crate::{
    effects::{Action, Effects, FetchDone, FetchPurpose},
    model::{ConfigCache, Key, namespace_of},
};

const FETCHES_AT_A_TIME: usize = 8;
const FETCHES_OF_EACH_TENANT: usize = 2;

pub struct Fetches {
    limits: Limits,
    purpose: FetchPurpose,
    states: BTreeMap<Key, FetchState>,
    /// The schedule of fetches, with a lane for each namespace.
    lanes: Lanes<String, Key>,
}

impl Fetches {
    pub fn new(limits: Limits, purpose: FetchPurpose) -> Self {
        Self { limits, purpose, states: BTreeMap::new(), lanes: Lanes::new(|key| namespace_of(key).into()) }
    }

    pub fn get(&self, key: &str) -> Option<&FetchState> {
        self.states.get(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.states.keys()
    }

    pub fn remove(&mut self, key: &Key) {
        self.states.remove(key);
        self.lanes.cancel(key);
    }

    /// Sets what is asked of a Source, and schedules a fetch if that has changed. Returns whether it has, in which case
    /// the Source's readers must be told.
    pub fn update(
        &mut self,
        key: &Key,
        demand: &FetchDemand<'_>,
        configs: &ConfigCache,
        now: Instant,
    ) -> bool {
        let state = self.states.entry(key.clone()).or_insert_with(FetchState::new);
        let has_changed = state.ask(demand, configs, self.limits);
        if has_changed {
            self.schedule(key, Some(now));
        }
        has_changed
    }

    fn schedule(&mut self, key: &Key, due: Option<Instant>) {
        let state = self.states.get(key).filter(|state| state.can_be_fetched());
        match (state.and_then(FetchState::access), due) {
            (Some(access), Some(due)) => {
                let width =
                    if access.reach == Reach::Anywhere { FETCHES_AT_A_TIME } else { FETCHES_OF_EACH_TENANT };
                self.lanes.schedule(key, due, width);
            }
            _ => self.lanes.cancel(key),
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.lanes.next_timer()
    }

    pub fn start_jobs(&mut self, fx: &mut Effects) {
        while let Some(key) = self.lanes.start(fx.now()) {
            match self.states.get_mut(&key).and_then(|state| state.start(key.clone(), self.purpose)) {
                Some(job) => fx.act(Action::Fetch(job.into())),
                None => self.lanes.finish(&key),
            }
        }
    }

    /// Records the result of a fetch, and schedules the next. Returns the Sources whose readers must be told of a
    /// change.
    pub fn finish(&mut self, done: FetchDone, now: Instant) -> Vec<Key> {
        let key = done.id.key.clone();
        self.lanes.finish(&key);
        let Some(state) = self.states.get_mut(&key) else { return Vec::new() };
        let earlier_state = state.outward_state();
        let earlier_commit = state.commit().map(String::from);
        let pause = state.finish(done);
        let has_news = state.outward_state() != earlier_state;
        let has_moved = state.commit() != earlier_commit.as_deref();
        self.schedule(&key, pause.map(|pause| now + pause));

        let mut changed = if has_moved { self.fetch_siblings(&key, now) } else { Vec::new() };
        if has_news {
            changed.push(key);
        }
        changed
    }

    /// Marks the other Sources of the same repository as behind this Source's commit, schedules their fetches, and
    /// returns them. One commit can move an object from this Source's Deliveries to the Deliveries of any of them.
    fn fetch_siblings(&mut self, key: &Key, now: Instant) -> Vec<Key> {
        let Some(fetched) = self.states.get(key) else { return Vec::new() };
        let Some(commit) = fetched.commit().map(String::from) else { return Vec::new() };
        let siblings = self.states.iter().filter(|(_, state)| state.may_lack_commit_of(fetched));
        let siblings = Vec::from_iter(siblings.map(|(sibling, _)| sibling.clone()));
        for sibling in &siblings {
            self.states.entry(sibling.clone()).and_modify(|state| state.fall_behind(&commit));
            self.schedule(sibling, Some(now));
        }
        siblings
    }
}
