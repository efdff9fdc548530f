use std::sync::LazyLock;

use prometheus::{Histogram, IntCounter, IntCounterVec, IntGauge, proto::MetricFamily};
use spokesync_hub_core::reports::{ClusterMetrics, FleetMetrics};
use spokesync_runtime::metrics::{counter, counters, durations, gauge, reading};

pub struct Metrics {
    pub leading: IntGauge,
    pub limited: IntCounterVec,
    pub connected_clusters: IntGauge,
    pub watched_kinds: IntGauge,
    pub objects_sent: IntCounter,
    pub joins: IntCounterVec,
    pub delivery: Histogram,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    leading: gauge("spokesync_hub_leading", "1 if this process holds the lease."),
    limited: counters("spokesync_hub_limited_total", "Times that a peer went past a limit.", &["limit"]),
    connected_clusters: gauge("spokesync_hub_connected_clusters", "Clusters with an open stream."),
    watched_kinds: gauge("spokesync_hub_watched_kinds", "Kinds that are watched for workload objects."),
    objects_sent: counter("spokesync_hub_objects_sent_total", "Objects sent to agents."),
    joins: counters("spokesync_hub_joins_total", "Attempts to join.", &["result"]),
    delivery: durations(
        "spokesync_hub_delivery_duration_seconds",
        "From a change on the hub until a cluster has confirmed it.",
    ),
});

/// Makes the series exist before their first change, which `rate` would otherwise miss.
pub fn register() {
    for result in ["joined", "refused", "failed"] {
        drop(METRICS.joins.with_label_values(&[result]));
    }
    for limit in ["connections", "joins", "calls", "reports"] {
        drop(METRICS.limited.with_label_values(&[limit]));
    }
}

/// Converts the fleet's metrics, which only the leader has, to Prometheus metric families.
pub fn of_the_fleet(
    FleetMetrics {
        clusters,
        bindings,
        problems,
        waiting_writes,
        waiting_reports,
        waiting_renders,
        deliveries,
        sources,
        rollouts,
    }: FleetMetrics,
) -> Vec<MetricFamily> {
    let per_cluster = |name: &str, help, value: fn(&ClusterMetrics) -> Option<i64>| {
        let values = clusters.iter().filter_map(|(name, cluster)| Some((name.as_str(), value(cluster)?)));
        reading(&format!("spokesync_cluster_{name}"), help, "cluster", values)
    };
    let families = [
        per_cluster("connected", "1 if the cluster has a stream open.", |c| Some(c.connected.into())),
        per_cluster(
            "units_behind",
            "Units whose current content it should have, and has not confirmed.",
            |c| Some(c.units_behind),
        ),
        per_cluster("failed_objects", "Objects that it cannot apply or remove.", |c| Some(c.failed_objects)),
        per_cluster("held_deletions", "Its objects that the deletion brake holds.", |c| {
            Some(c.held_deletions)
        }),
        per_cluster(
            "certificate_expiry_timestamp_seconds",
            "When the certificate of its last stream ends.",
            |c| c.certificate_expiry,
        ),
        reading(
            "spokesync_hub_bindings",
            "Bindings, of policies and hand-made.",
            "state",
            bindings.into_iter(),
        ),
        reading(
            "spokesync_hub_problems",
            "Failing objects that clusters name.",
            "reason",
            problems.into_iter(),
        ),
        reading(
            "spokesync_hub_queue_depth",
            "Work that is due or under way.",
            "queue",
            [
                ("writes", waiting_writes as i64),
                ("reports", waiting_reports as i64),
                ("renders", waiting_renders as i64),
            ]
            .into_iter(),
        ),
        reading(
            "spokesync_hub_deliveries",
            "Deliveries, by complianceState.",
            "state",
            deliveries.into_iter(),
        ),
        reading(
            "spokesync_hub_sources",
            "Sources, by whether their last fetch failed.",
            "state",
            sources.into_iter(),
        ),
        reading(
            "spokesync_hub_rollouts",
            "Policies and Deliveries with a rollout, by its state.",
            "state",
            rollouts.into_iter(),
        ),
    ];
    families.into_iter().flatten().collect()
}
