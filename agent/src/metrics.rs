use std::sync::LazyLock;

use prometheus::{IntCounterVec, IntGauge};
use spokesync_runtime::metrics::{counters, gauge};

const RESULTS: [&str; 8] =
    ["created", "updated", "repaired", "adopted", "deleted", "released", "disowned", "failed"];

pub struct Metrics {
    pub leading: IntGauge,
    pub connected: IntGauge,
    pub objects: IntGauge,
    pub queue: IntGauge,
    pub certificate_expiry: IntGauge,
    pub operations: IntCounterVec,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    leading: gauge("spokesync_agent_leading", "1 if this process holds the lease."),
    connected: gauge("spokesync_agent_connected", "1 if this process has a stream open to the hub."),
    objects: gauge("spokesync_agent_objects", "Objects that are wanted here, or are yet to be removed."),
    queue: gauge("spokesync_agent_queue_depth", "Objects whose write is under way or has yet to start."),
    certificate_expiry: gauge(
        "spokesync_agent_certificate_expiry_timestamp_seconds",
        "When the cluster's certificate ends; 0 on a standby.",
    ),
    operations: counters(
        "spokesync_agent_operations_total",
        "Writes to delivered objects. The result is created, updated, repaired (drift), adopted, deleted, released, disowned (from OCM) or failed.",
        &["result"],
    ),
});

impl Metrics {
    pub fn stand_by(&self) {
        for gauge in [&self.leading, &self.connected, &self.objects, &self.queue, &self.certificate_expiry] {
            gauge.set(0);
        }
    }
}

/// Makes the series exist before their first change, which `rate` would otherwise miss.
pub fn register() {
    RESULTS.iter().for_each(|result| drop(METRICS.operations.with_label_values(&[result])));
}
