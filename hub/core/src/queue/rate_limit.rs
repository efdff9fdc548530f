use std::time::{Duration, Instant};

/// A token bucket whose tokens are time. Each use adds its cost to a debt, and the time that passes pays off the debt.
pub struct RateLimit {
    paid_at: Instant,
    /// How large the debt may grow before the next use has to wait.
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

    /// Incurs the cost if a use is allowed without waiting, and returns whether it was allowed.
    pub fn affords(&mut self, cost: Duration, now: Instant) -> bool {
        let is_allowed = self.delay(now).is_zero();
        if is_allowed {
            self.incur(cost, now);
        }
        is_allowed
    }
}
