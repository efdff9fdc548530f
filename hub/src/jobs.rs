//! Work on users' expressions. The core hands it out as jobs, which run on threads of their own,
//! so none delays what has no expressions. Each is bounded, and those that wait take turns.

use std::{
    collections::{HashSet, VecDeque},
    hash::Hash,
    time::{Duration, Instant},
};

pub use spokesync_expression::{EVALUATION_DEADLINE, contained};

use crate::{combine, customize};

/// The parsers recurse, and a stack that overflows ends the process. Pages that are never touched
/// cost nothing.
pub const STACK_BYTES: usize = 64 * 1024 * 1024;
/// A job does no more than this many clusters, and starts on no further one after `TIME_SLICE`.
pub const CLUSTERS_PER_JOB: usize = 256;
const TIME_SLICE: Duration = Duration::from_millis(50);
const JOBS_PER_LANE: usize = 2;

pub enum Job {
    Render(customize::Job),
    Combine(combine::Job),
}

pub enum Done {
    Rendered(customize::Done),
    Combined(combine::Done),
}

impl Job {
    /// Needs a stack of `STACK_BYTES`.
    pub fn run(self) -> Done {
        match self {
            Self::Render(job) => Done::Rendered(job.run()),
            Self::Combine(job) => Done::Combined(job.run()),
        }
    }
}

/// The first item, and as many more as the time slice allows.
pub fn sliced<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let started = Instant::now();
    let in_time = move |(index, _): &(usize, T)| *index == 0 || started.elapsed() < TIME_SLICE;
    items.into_iter().enumerate().take_while(in_time).map(|(_, item)| item)
}

/// A lane of jobs, which take turns. A key waits at most once, and runs at most once at a time.
pub struct Turns<K> {
    line: VecDeque<K>,
    waiting: HashSet<K>,
    running: HashSet<K>,
    width: usize,
}

impl<K> Default for Turns<K> {
    fn default() -> Self {
        Self::new(JOBS_PER_LANE)
    }
}

impl<K> Turns<K> {
    /// `width` is how many run at a time.
    pub fn new(width: usize) -> Self {
        Self { line: VecDeque::new(), waiting: HashSet::new(), running: HashSet::new(), width }
    }

    pub fn set_width(&mut self, width: usize) {
        self.width = width;
    }

    pub fn has_waiting(&self) -> bool {
        !self.line.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.line.is_empty() && self.running.is_empty()
    }
}

impl<K: Clone + Eq + Hash> Turns<K> {
    pub fn request(&mut self, key: &K) {
        if self.waiting.insert(key.clone()) && !self.running.contains(key) {
            self.line.push_back(key.clone());
        }
    }

    /// Starts the next job. `make` gives none for a key that has nothing left to do.
    pub fn start<J>(&mut self, mut make: impl FnMut(&K) -> Option<J>) -> Option<J> {
        while self.running.len() < self.width {
            let key = self.line.pop_front()?;
            self.waiting.remove(&key);
            if let Some(job) = make(&key) {
                self.running.insert(key);
                return Some(job);
            }
        }
        None
    }

    /// The key goes to the back of the line, in case there is more to do.
    pub fn finish(&mut self, key: &K) {
        self.running.remove(key);
        self.waiting.insert(key.clone());
        self.line.push_back(key.clone());
    }
}

#[cfg(test)]
pub fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
    std::thread::scope(|scope| builder.spawn_scoped(scope, work).unwrap().join().unwrap())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_with_endless_work_does_not_starve_the_others() {
        let mut turns = Turns::default();
        ["slow", "slower", "slow", "quick"].iter().for_each(|key| turns.request(key));
        let start = |turns: &mut Turns<_>| turns.start(|key| Some(*key));
        assert_eq!([(); 3].map(|()| start(&mut turns)), [Some("slow"), Some("slower"), None]);
        turns.request(&"slow");
        turns.finish(&"slow");
        assert_eq!(start(&mut turns), Some("quick"));
    }
}
