//! Limits how many operations run at a time. An API server that answers 429 gets half the load, which then grows again
//! by one operation per round. The pause that the server asks for holds for one kind only, as the answer may come from
//! one webhook or aggregated API.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use spokesync_proto::GroupKind;

/// The limit on the pause that a server can ask for, so that drift is not left unrepaired for longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Throttle {
    ceiling: usize,
    window: usize,
    /// How many operations have succeeded since the window last changed.
    successes: usize,
    /// The window is not halved again before this time. Operations that were running together have met one overload,
    /// not one each.
    halved_until: Option<Instant>,
    pauses: HashMap<GroupKind, Instant>,
}

impl Throttle {
    pub fn new(ceiling: usize) -> Self {
        Self { ceiling, window: ceiling, successes: 0, halved_until: None, pauses: HashMap::new() }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// The end of the kind's last pause, which may be in the past.
    pub fn paused_until(&self, kind: &GroupKind) -> Option<Instant> {
        self.pauses.get(kind).copied()
    }

    pub fn has_pause(&self, now: Instant) -> bool {
        self.pauses.values().any(|end| now < *end)
    }

    pub fn succeeded(&mut self) {
        self.successes += 1;
        if self.successes >= self.window {
            self.window = (self.window + 1).min(self.ceiling);
            self.successes = 0;
        }
    }

    /// Records that the server is overloaded, and returns the end of the pause. If the object has failed before, only
    /// the object pauses and not its kind. Otherwise a few objects that always fail would stop their kind for ever.
    pub fn overloaded(&mut self, kind: &GroupKind, is_retry: bool, pause: Duration, now: Instant) -> Instant {
        let end = now + pause.min(LONGEST_PAUSE);
        if self.halved_until.is_none_or(|until| until <= now) {
            self.window = self.window.div_ceil(2);
            self.successes = 0;
            self.halved_until = Some(end);
        }
        if !is_retry {
            self.pauses.insert(kind.clone(), self.paused_until(kind).map_or(end, |until| until.max(end)));
        }
        end
    }
}
