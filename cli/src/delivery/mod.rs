//! The commands on Sources and Deliveries.

pub mod explain;
pub mod render;
pub mod steer;
pub mod wait;

use spokesync_api::Condition;

use crate::until::UNREPORTED;

/// A name that none can have, so that a preview reads no workload.
pub const NO_POLICY: &str = "-";

/// The reason and the message of `Ready`.
fn readiness(conditions: &[Condition]) -> (&str, &str) {
    Condition::find(conditions, "Ready").map_or(("", UNREPORTED), |ready| (&ready.reason, &ready.message))
}
