use std::time::{Duration, Instant};

/// A rate limit. Each use costs time, and time that passes pays it off.
pub struct Debt {
    paid_at: Instant,
    /// How much may be owed before the next use has to wait.
    credit: Duration,
}

impl Debt {
    pub fn new(credit: Duration, now: Instant) -> Self {
        Self { paid_at: now, credit }
    }

    pub fn incur(&mut self, cost: Duration, now: Instant) {
        self.paid_at = self.paid_at.max(now) + cost;
    }

    pub fn is_paid(&self, now: Instant) -> bool {
        self.paid_at <= now
    }

    /// How long the next use must wait.
    pub fn delay(&self, now: Instant) -> Duration {
        self.paid_at.saturating_duration_since(now).saturating_sub(self.credit)
    }

    /// Incurs the cost, unless that would have to wait.
    pub fn affords(&mut self, cost: Duration, now: Instant) -> bool {
        self.delay(now).is_zero().then(|| self.incur(cost, now)).is_some()
    }
}
