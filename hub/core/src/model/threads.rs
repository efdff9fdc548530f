//! The limits of the jobs that evaluate users' expressions. They run on threads of their own, so none delays what has
//! no expressions.

use std::time::{Duration, Instant};

/// The parsers recurse, and a stack that overflows ends the process. Pages that are never touched cost nothing.
pub const STACK_BYTES: usize = 64 * 1024 * 1024;
/// A job does no more than this many clusters, and starts on no further one after `TIME_SLICE`.
pub const CLUSTERS_PER_JOB: usize = 256;
const TIME_SLICE: Duration = Duration::from_millis(50);

/// Yields the first item, and as many more as the time slice allows.
pub fn sliced<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let started = Instant::now();
    let in_time = move |(index, _): &(usize, T)| *index == 0 || started.elapsed() < TIME_SLICE;
    items.into_iter().enumerate().take_while(in_time).map(|(_, item)| item)
}
