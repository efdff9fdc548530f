use std::{collections::BTreeMap, time::Instant};

use super::work::WorkQueue;
use crate::model::{Key, namespace_of};

/// A work queue for each namespace, so that no tenant's slow servers hold up another's.
#[derive(Default)]
pub struct Lanes {
    queues: BTreeMap<String, WorkQueue<Key>>,
}

impl Lanes {
    /// Replaces the time at which the key is due. `width` is how many jobs of its namespace run at a time.
    pub fn schedule(&mut self, key: &Key, due: Instant, width: usize) {
        let queue = self.queues.entry(namespace_of(key).into()).or_insert_with(|| WorkQueue::new(width));
        queue.remove(key);
        queue.add_at(key, due);
    }

    pub fn cancel(&mut self, key: &Key) {
        self.update(key, WorkQueue::remove);
    }

    pub fn finish(&mut self, key: &Key) {
        self.update(key, WorkQueue::finish);
    }

    fn update(&mut self, key: &Key, change: fn(&mut WorkQueue<Key>, &Key)) {
        let Some(queue) = self.queues.get_mut(namespace_of(key)) else { return };
        change(queue, key);
        if queue.is_idle() {
            self.queues.remove(namespace_of(key));
        }
    }

    /// Takes out a key that is due. It counts as running until `finish`.
    pub fn start(&mut self, now: Instant) -> Option<Key> {
        self.queues.values_mut().find_map(|queue| {
            let key = queue.pop_due(now)?;
            queue.begin(key.clone());
            Some(key)
        })
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.queues.values().filter_map(WorkQueue::next_timer).min()
    }
}
