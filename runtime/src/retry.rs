//! Backoff for retries. This is the only user of the `backoff` crate, so that replacing the crate is a change to one
//! file.

use std::time::Duration;

use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff as _};

/// Delays that double from `first` to `longest`, and never give up.
#[derive(Debug)]
pub struct Backoff(ExponentialBackoff);

impl Backoff {
    /// A backoff in which each delay, including the first, varies by up to half, so that a fleet does not retry in
    /// step.
    pub fn jittered(first: Duration, longest: Duration) -> Self {
        Self::new(first, longest, 0.5)
    }

    /// A backoff without jitter, for the hub's and the agent's cores, which must behave the same on every run of a
    /// test.
    pub fn exact(first: Duration, longest: Duration) -> Self {
        Self::new(first, longest, 0.0)
    }

    fn new(first: Duration, longest: Duration, jitter: f64) -> Self {
        let backoff = ExponentialBackoffBuilder::new()
            .with_initial_interval(first)
            .with_max_interval(longest)
            .with_multiplier(2.0)
            .with_randomization_factor(jitter)
            .with_max_elapsed_time(None)
            .build();
        Self(backoff)
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.0.next_backoff().unwrap_or(self.0.max_interval);
        // The crate adds a random nanosecond even without jitter.
        Duration::from_millis(delay.as_millis() as u64)
    }

    pub fn reset(&mut self) {
        self.0.reset();
    }
}
