//! How long changes gather before the hub writes about them. Both the price of a write and the time
//! that a fleet takes to answer grow with a Binding's size, so this does too. Delivery never waits.

use std::time::{Duration, Instant};

use super::{Hub, WriteKey};
use crate::BindingName;

/// A delivery that is confirmed within this time never shows as `Ready=False`, and its status
/// writes do not compete with it. It is less than `kubectl wait` takes to start.
const PROMPT: Duration = Duration::from_millis(25);
/// For reports from all destinations to come in.
const PER_REPORT: Duration = Duration::from_micros(100);
/// A Binding is stored whole, and these are about ten times what that costs the API server.
const PER_LISTED_OBJECT: Duration = Duration::from_micros(1000);
const PER_LISTED_CLUSTER: Duration = Duration::from_micros(200);
const LONGEST_GATHER: Duration = Duration::from_secs(4);
/// While edits go on, or clusters are applying, a Binding gives way to them for this many gathers.
const PATIENCE: u32 = 10;
const LONGEST_PATIENCE: Duration = Duration::from_secs(15);

/// The changes that a policy's Binding does not show yet.
pub struct Backlog {
    first: Instant,
    last: Instant,
}

fn times(each: Duration, count: usize) -> Duration {
    each.saturating_mul(count.try_into().unwrap_or(u32::MAX)).min(LONGEST_GATHER)
}

impl Hub {
    /// What the Binding wants has changed, so its owner must soon stop claiming that all is ready.
    pub(super) fn mark_status(&mut self, binding: &BindingName) {
        let now = self.now.instant;
        self.backlogs.entry(binding.clone()).or_insert(Backlog { first: now, last: now }).last = now;
        self.mark_owner_after(binding, Duration::ZERO);
    }

    /// Something has changed of which more is likely to follow from other clusters.
    pub(super) fn mark_progress(&mut self, binding: &BindingName) {
        self.mark_owner_after(binding, self.time_for_reports(binding));
    }

    pub(super) fn time_for_reports(&self, binding: &BindingName) -> Duration {
        let destinations =
            self.resolver.placement(binding).map_or(0, |placement| placement.destinations.len());
        // After a restart, all clusters queue for the hub together.
        times(PER_REPORT, if self.in_grace() { self.fleet.members.len() } else { destinations })
    }

    /// `None` for a Binding that has no policy, and whose own status is therefore what users wait on.
    fn time_for_lists(&self, binding: &BindingName) -> Option<Duration> {
        let placement = self.resolver.placement(binding).filter(|_| self.policies.get(binding).is_some())?;
        Some(
            times(PER_LISTED_OBJECT, placement.objects.len())
                .max(times(PER_LISTED_CLUSTER, placement.destinations.len())),
        )
    }

    fn mark_owner_after(&mut self, binding: &BindingName, wait: Duration) {
        let soon = self.now.instant + PROMPT;
        let for_lists = self.time_for_lists(binding).unwrap_or_default();
        self.pacer.mark(WriteKey::Binding(binding.clone()), soon + wait.max(for_lists));
        self.pacer.mark(WriteKey::Policy(binding.clone()), soon + wait);
    }

    /// Returns whether the Binding's write, which is due, has been put off.
    pub(super) fn postpone_binding(&mut self, binding: &BindingName) -> bool {
        let now = self.now.instant;
        let until =
            self.backlogs.get(binding).zip(self.time_for_lists(binding)).and_then(|(backlog, gather)| {
                let is_busy = || now < backlog.last + gather || self.is_being_applied(binding);
                let limit = backlog.first + (gather * PATIENCE).min(LONGEST_PATIENCE);
                (now < limit && is_busy()).then(|| limit.min(now + gather / 4))
            });
        match until {
            Some(until) => self.pacer.mark(WriteKey::Binding(binding.clone()), until),
            None => drop(self.backlogs.remove(binding)),
        }
        until.is_some()
    }
}

impl WriteKey {
    pub(super) fn first_gap(&self) -> Duration {
        match self {
            // It changes with the reports of all its clusters, so there is seldom a last one to hurry for.
            Self::Combined(_) => Duration::from_secs(1),
            _ => Duration::from_millis(50),
        }
    }
}
