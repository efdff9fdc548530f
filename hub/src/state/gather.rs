//! How long changes gather before the hub writes about them. Both the price of a write and the time
//! that a fleet takes to answer grow with a Binding's size, so this does too. Delivery never waits.

use std::time::Duration;

use super::{Hub, WriteKey};
use crate::BindingName;

/// A delivery that is confirmed within this time never shows as `Ready=False`, and its status
/// writes do not compete with it. It is less than `kubectl wait` takes to start.
const PROMPT: Duration = Duration::from_millis(25);
/// For reports from all destinations to come in.
const PER_REPORT: Duration = Duration::from_micros(100);
/// For a Binding's lists to be stored: about ten times what that costs the API server.
const PER_LISTED_OBJECT: Duration = Duration::from_micros(1000);
const PER_LISTED_CLUSTER: Duration = Duration::from_micros(200);
const LONGEST: Duration = Duration::from_secs(5);

fn times(each: Duration, count: usize) -> Duration {
    each.saturating_mul(count.try_into().unwrap_or(u32::MAX)).min(LONGEST)
}

impl Hub {
    /// What the Binding wants has changed, so its owner must soon stop claiming that all is ready.
    pub(super) fn mark_status(&mut self, binding: &BindingName) {
        self.mark_owner_after(binding, Duration::ZERO);
    }

    /// Something has changed of which more is likely to follow from other clusters.
    pub(super) fn mark_progress(&mut self, binding: &BindingName) {
        self.mark_owner_after(binding, self.time_for_reports(binding));
    }

    pub(super) fn time_for_reports(&self, binding: &BindingName) -> Duration {
        times(
            PER_REPORT,
            self.resolver.placement(binding).map_or(0, |placement| placement.destinations.len()),
        )
    }

    /// The owner is the policy, or a Binding that has none.
    fn mark_owner_after(&mut self, binding: &BindingName, wait: Duration) {
        let derived = self.resolver.placement(binding).filter(|_| self.policies.get(binding).is_some());
        let wait_for_lists = derived.map(|placement| {
            times(PER_LISTED_OBJECT, placement.objects.len())
                .max(times(PER_LISTED_CLUSTER, placement.destinations.len()))
        });
        let soon = self.now.instant + PROMPT;
        self.pacer.mark(WriteKey::Binding(binding.clone()), soon + wait_for_lists.unwrap_or(wait));
        self.pacer.mark(WriteKey::Policy(binding.clone()), soon + wait);
    }
}
