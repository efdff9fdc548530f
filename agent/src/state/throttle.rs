//! How many operations may run at a time. An API server that answers 429 gets the pause that it asks
//! for and half the load, which then grows again by one operation per round.

use std::time::{Duration, Instant};

/// Whatever a server asks for, drift is not left for longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Throttle {
    ceiling: usize,
    window: usize,
    /// Since the window last changed.
    successes: usize,
    paused_until: Option<Instant>,
}

impl Throttle {
    pub fn new(ceiling: usize) -> Self {
        Self { ceiling, window: ceiling, successes: 0, paused_until: None }
    }

    pub fn window(&mut self, now: Instant) -> usize {
        self.paused_until.take_if(|until| *until <= now);
        if self.paused_until.is_some() { 0 } else { self.window }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.paused_until
    }

    pub fn succeeded(&mut self) {
        self.successes += 1;
        if self.successes >= self.window {
            (self.window, self.successes) = ((self.window + 1).min(self.ceiling), 0);
        }
    }

    pub fn overloaded(&mut self, pause: Duration, now: Instant) {
        // The operations that were running together meet one overload, not one each.
        if self.paused_until.is_none() {
            (self.window, self.successes) = (self.window.div_ceil(2), 0);
        }
        self.paused_until = self.paused_until.max(Some(now + pause.min(LONGEST_PAUSE)));
    }
}
