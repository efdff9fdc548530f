use std::sync::LazyLock;

use prometheus::{IntCounterVec, IntGauge};
use spokesync_runtime::metrics::{counters, gauge};

pub struct Metrics {
    pub leading: IntGauge,
    pub connected: IntGauge,
    pub objects: IntGauge,
    pub operations: IntCounterVec,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    leading: gauge("spokesync_agent_leading", "1 if this process holds the lease."),
    connected: gauge("spokesync_agent_connected", "1 if this process has a stream open to the hub."),
    objects: gauge("spokesync_agent_objects", "Objects that are wanted here, or are yet to be removed."),
    operations: counters("spokesync_agent_operations_total", "Writes to workload objects.", &["result"]),
});

pub fn register() {
    LazyLock::force(&METRICS);
}
