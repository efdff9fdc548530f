//! The rounds in which the hub catches up on the Facades' CRDs. Deleting a CRD deletes all its objects, and the watch
//! on the objects can show that before the watch on the CRD does. So the deletion of an instance counts only after a
//! round that began after the hub saw the deletion.

use std::time::{Duration, Instant};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Rounds {
    /// The number of the last round that has succeeded.
    passed: u64,
    /// The number of the last round that has been requested. Rounds are started until it has passed.
    wanted: u64,
    is_running: bool,
    paused_until: Option<Instant>,
}

impl Rounds {
    /// Requests a round that has yet to begin, and returns its number.
    pub fn request(&mut self) -> u64 {
        let round = self.passed + 1 + u64::from(self.is_running);
        self.wanted = self.wanted.max(round);
        round
    }

    pub fn has_passed(&self, round: u64) -> bool {
        self.passed >= round
    }

    /// Returns whether a round is to begin now.
    pub fn start(&mut self, now: Instant) -> bool {
        self.paused_until.take_if(|until| *until <= now);
        let begins = self.passed < self.wanted && !self.is_running && self.paused_until.is_none();
        self.is_running |= begins;
        begins
    }

    pub fn finish(&mut self, has_passed: bool, now: Instant) {
        self.is_running = false;
        if has_passed {
            self.passed += 1;
        } else {
            self.paused_until = Some(now + PAUSE_AFTER_FAILURE);
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.paused_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_made_during_a_round_that_fails_is_served_despite_a_later_one() {
        let mut rounds = Rounds::default();
        let now = Instant::now();
        rounds.request();
        assert!(rounds.start(now));
        let during = rounds.request();
        rounds.finish(false, now);
        rounds.request();
        while rounds.start(now + PAUSE_AFTER_FAILURE) {
            rounds.finish(true, now);
        }
        assert!(rounds.has_passed(during));
    }
}
