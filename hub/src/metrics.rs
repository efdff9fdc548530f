use std::sync::LazyLock;

use prometheus::{IntCounter, IntCounterVec, IntGauge};
use spokesync_runtime::metrics::{counter, counters, gauge};

pub struct Metrics {
    pub leading: IntGauge,
    pub limited: IntCounterVec,
    pub connected_clusters: IntGauge,
    pub watched_kinds: IntGauge,
    pub objects_sent: IntCounter,
    pub joins: IntCounterVec,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    leading: gauge("spokesync_hub_leading", "1 if this process holds the lease."),
    limited: counters("spokesync_hub_limited_total", "Times that a peer went past a limit.", &["limit"]),
    connected_clusters: gauge("spokesync_hub_connected_clusters", "Clusters with an open stream."),
    watched_kinds: gauge("spokesync_hub_watched_kinds", "Kinds that are watched for workload objects."),
    objects_sent: counter("spokesync_hub_objects_sent_total", "Objects sent to agents."),
    joins: counters("spokesync_hub_joins_total", "Attempts to join.", &["result"]),
});

/// Makes the series exist before their first change.
pub fn register() {
    LazyLock::force(&METRICS);
}
