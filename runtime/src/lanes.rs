//! Work queues side by side, so that no tenant's slow jobs hold up another's.

use std::{collections::BTreeMap, time::Instant};

use crate::work_queue::WorkQueue;

/// A work queue of keys `K` for each lane `L` that has work.
pub struct Lanes<L, K> {
    lane_of: fn(&K) -> L,
    queues: BTreeMap<L, WorkQueue<K>>,
}

impl<L: Ord, K: Clone + Ord> Lanes<L, K> {
    pub fn new(lane_of: fn(&K) -> L) -> Self {
        Self { lane_of, queues: BTreeMap::new() }
    }

    /// Sets the time at which the key is due, replacing any earlier setting. `width` is how many jobs of the key's lane
    /// run at a time.
    pub fn schedule(&mut self, key: &K, due: Instant, width: usize) {
        let queue = self.queues.entry((self.lane_of)(key)).or_insert_with(|| WorkQueue::new(width));
        queue.remove(key);
        queue.add_at(key, due);
    }

    pub fn cancel(&mut self, key: &K) {
        self.update(key, WorkQueue::remove);
    }

    pub fn finish(&mut self, key: &K) {
        self.update(key, WorkQueue::finish);
    }

    fn update(&mut self, key: &K, change: fn(&mut WorkQueue<K>, &K)) {
        let lane = &(self.lane_of)(key);
        let Some(queue) = self.queues.get_mut(lane) else { return };
        change(queue, key);
        if queue.is_idle() {
            self.queues.remove(lane);
        }
    }

    /// Takes out a key that is due. It counts as running until `finish`.
    pub fn start(&mut self, now: Instant) -> Option<K> {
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
