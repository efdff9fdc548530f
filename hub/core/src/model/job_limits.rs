//! The limits of the jobs that evaluate users' expressions. Jobs run on their own threads, so they never delay work
//! that involves no expressions.

use std::time::{Duration, Instant};

/// The stack size of a job's thread. It is large because the parsers recurse, and a stack overflow ends the process.
/// Pages that are never touched cost nothing.
pub const STACK_BYTES: usize = 64 * 1024 * 1024;
/// The most clusters that one job handles. A job also starts no further cluster after `TIME_SLICE`.
pub const CLUSTERS_PER_JOB: usize = 256;
const TIME_SLICE: Duration = Duration::from_millis(50);

/// Yields the first item, and as many more as the time slice allows.
pub fn sliced<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let started = Instant::now();
    let in_time = move |(index, _): &(usize, T)| *index == 0 || started.elapsed() < TIME_SLICE;
    items.into_iter().enumerate().take_while(in_time).map(|(_, item)| item)
}
