use std::time::{Duration, Instant};

/// A token bucket, counted in time. Each use costs some time, and time that passes pays for it.
pub struct RateLimit {
    paid_at: Instant,
    /// How much may be owed before the next use has to wait.
    burst: Duration,
}

impl RateLimit {
    pub fn new(burst: Duration, now: Instant) -> Self {
        Self { paid_at: now, burst }
    }

    pub fn incur(&mut self, cost: Duration, now: Instant) {
        self.paid_at = self.paid_at.max(now) + cost;
    }

    pub fn is_paid(&self, now: Instant) -> bool {
        self.paid_at <= now
    }

    /// How long the next use must wait.
    pub fn delay(&self, now: Instant) -> Duration {
        self.paid_at.saturating_duration_since(now).saturating_sub(self.burst)
    }

    /// Incurs the cost, unless that would have to wait.
    pub fn affords(&mut self, cost: Duration, now: Instant) -> bool {
        let is_allowed = self.delay(now).is_zero();
        if is_allowed {
            self.incur(cost, now);
        }
        is_allowed
    }
}
