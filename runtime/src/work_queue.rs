//! The work queue that all jobs, fetches, renders, installs, timers and writes wait in.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

/// How many jobs of one kind run at a time, unless their queue says otherwise.
const USUAL_WIDTH: usize = 2;

/// Keys that wait for their turn. A key waits at most once, and runs at most once at a time. Keys come out in the
/// order of their due times, and otherwise in the order in which they were added.
pub struct WorkQueue<K> {
    waiting: BTreeMap<K, Place>,
    /// The waiting keys that are not running.
    line: BTreeMap<Place, K>,
    running: BTreeSet<K>,
    width: usize,
    last_serial: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// When the key is due. `None` means at once.
    due: Option<Instant>,
    serial: u64,
}

impl<K> Default for WorkQueue<K> {
    fn default() -> Self {
        Self::new(USUAL_WIDTH)
    }
}

impl<K> WorkQueue<K> {
    /// Makes an empty queue. `width` is how many keys run at a time.
    pub fn new(width: usize) -> Self {
        Self {
            waiting: BTreeMap::new(),
            line: BTreeMap::new(),
            running: BTreeSet::new(),
            width,
            last_serial: 0,
        }
    }

    pub fn set_width(&mut self, width: usize) {
        self.width = width;
    }

    /// How many keys wait, due or not, and are not running.
    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn is_idle(&self) -> bool {
        self.line.is_empty() && self.running.is_empty()
    }

    /// When the next key is due. It is `None` while the queue is full, because only the end of a job can then start
    /// another.
    pub fn next_timer(&self) -> Option<Instant> {
        self.first()?.due
    }

    fn first(&self) -> Option<&Place> {
        if self.running.len() < self.width { self.line.keys().next() } else { None }
    }
}

impl<K: Clone + Ord> WorkQueue<K> {
    pub fn add(&mut self, key: &K) {
        self.insert(key, None);
    }

    /// Adds a key that is due at the given time. If the key is already waiting, the earlier time counts.
    pub fn add_at(&mut self, key: &K, due: Instant) {
        self.insert(key, Some(due));
    }

    fn insert(&mut self, key: &K, due: Option<Instant>) {
        if self.waiting.get(key).is_some_and(|place| place.due <= due) {
            return;
        }
        self.remove(key);
        self.last_serial += 1;
        let place = Place { due, serial: self.last_serial };
        self.waiting.insert(key.clone(), place);
        if !self.running.contains(key) {
            self.line.insert(place, key.clone());
        }
    }

    /// Stops the key from waiting. If the key's job is running, the job goes on.
    pub fn remove(&mut self, key: &K) {
        if let Some(place) = self.waiting.remove(key) {
            self.line.remove(&place);
        }
    }

    pub fn is_waiting(&self, key: &K) -> bool {
        self.waiting.contains_key(key)
    }

    /// Takes out the first key, whether or not it is due.
    pub fn pop(&mut self) -> Option<K> {
        self.first()?;
        let (_, key) = self.line.pop_first()?;
        self.waiting.remove(&key);
        Some(key)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        if self.first()?.due <= Some(now) { self.pop() } else { None }
    }

    /// Counts the key as running until `finish`.
    pub fn begin(&mut self, key: K) {
        if let Some(place) = self.waiting.get(&key) {
            self.line.remove(place);
        }
        self.running.insert(key);
    }

    /// Starts the next job. `make` returns `None` for a key that has nothing left to do.
    pub fn start<J>(&mut self, mut make: impl FnMut(&K) -> Option<J>) -> Option<J> {
        loop {
            let key = self.pop()?;
            if let Some(job) = make(&key) {
                self.begin(key);
                return Some(job);
            }
        }
    }

    pub fn finish(&mut self, key: &K) {
        self.running.remove(key);
        if let Some(place) = self.waiting.get(key) {
            self.line.insert(*place, key.clone());
        }
    }

    /// Ends the key's job, and sends the key to the back of the line in case it has more to do.
    pub fn finish_and_requeue(&mut self, key: &K) {
        self.remove(key);
        self.finish(key);
        self.add(key);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_key_with_endless_work_does_not_starve_the_others() {
        let mut queue = WorkQueue::default();
        ["slow", "slower", "slow", "quick"].iter().for_each(|key| queue.add(key));
        let start = |queue: &mut WorkQueue<_>| queue.start(|key| Some(*key));
        assert_eq!([(); 3].map(|()| start(&mut queue)), [Some("slow"), Some("slower"), None]);
        queue.add(&"slow");
        queue.finish_and_requeue(&"slow");
        assert_eq!(start(&mut queue), Some("quick"));
    }

    #[test]
    fn the_earlier_time_counts_and_a_running_key_waits_for_its_end() {
        let now = Instant::now();
        let later = now + Duration::from_secs(1);
        let mut queue = WorkQueue::default();
        queue.add_at(&"a", later);
        assert_eq!((queue.pop_due(now), queue.next_timer()), (None, Some(later)));
        queue.add_at(&"a", now);
        queue.add_at(&"a", later);
        assert_eq!(queue.pop_due(now), Some("a"));

        queue.begin("a");
        queue.add_at(&"a", now);
        assert_eq!((queue.pop_due(later), queue.next_timer()), (None, None));
        queue.finish(&"a");
        assert_eq!(queue.pop_due(now), Some("a"));
        assert!(queue.is_idle());
    }
}
