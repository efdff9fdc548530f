use std::sync::LazyLock;

use prometheus::{Histogram, IntCounter, IntCounterVec, IntGauge, proto::MetricFamily};
use spokesync_hub_core::reports::{ClusterMetrics, FleetMetrics, OwnerMetrics};
use spokesync_runtime::metrics::{counter, counters, durations, gauge, reading, readings};

pub struct Metrics {
    pub leading: IntGauge,
    pub limited: IntCounterVec,
    pub connected_clusters: IntGauge,
    pub watched_kinds: IntGauge,
    pub objects_sent: IntCounter,
    pub joins: IntCounterVec,
    pub webhooks: IntCounterVec,
    pub delivery: Histogram,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    leading: gauge("spokesync_hub_leading", "1 if this process holds the lease."),
    limited: counters(
        "spokesync_hub_limited_total",
        "Times that a peer went past a limit: connections, joins, calls, reports or questions.",
        &["limit"],
    ),
    connected_clusters: gauge("spokesync_hub_connected_clusters", "Clusters with an open stream."),
    watched_kinds: gauge("spokesync_hub_watched_kinds", "Kinds that are watched for workload objects."),
    objects_sent: counter("spokesync_hub_objects_sent_total", "Objects sent to agents."),
    joins: counters(
        "spokesync_hub_joins_total",
        "Attempts to join. The result is joined, refused or failed.",
        &["result"],
    ),
    webhooks: counters(
        "spokesync_hub_webhooks_total",
        "Requests to the webhook port. The result is accepted, refused, limited or failed.",
        &["result"],
    ),
    delivery: durations(
        "spokesync_hub_delivery_duration_seconds",
        "The time from the hub's seeing a change until a cluster confirms it. For a Delivery it includes the render. Rollouts are left out, and so is a cluster that failed, reconnected or was newly selected in between.",
    ),
});

/// Makes the series exist before their first change, which `rate` would otherwise miss.
pub fn register() {
    for result in ["joined", "refused", "failed"] {
        drop(METRICS.joins.with_label_values(&[result]));
    }
    for result in ["accepted", "refused", "limited", "failed"] {
        drop(METRICS.webhooks.with_label_values(&[result]));
    }
    for limit in ["connections", "joins", "calls", "reports", "questions"] {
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
        owners,
    }: FleetMetrics,
) -> Vec<MetricFamily> {
    let per_cluster = |name: &str, help, value: fn(&ClusterMetrics) -> Option<i64>| {
        let values = clusters.iter().filter_map(|(name, cluster)| Some((name.as_str(), value(cluster)?)));
        reading(name, help, "cluster", values)
    };
    // Prometheus gives the label `namespace` to the hub's own pod.
    let per_owner = |name: &str, help, value: fn(&OwnerMetrics) -> Option<i64>| {
        let values =
            owners.iter().filter_map(|it| Some((it.labels.each_ref().map(String::as_str), value(it)?)));
        readings(name, help, ["kind", "owner_namespace", "name"], values)
    };
    let states = Vec::from_iter(owners.iter().map(|owner| format!("{:?}", owner.state)));
    let families = [
        readings(
            "spokesync_owner_state",
            "1 for each policy, Delivery and instance. The state is Delivered, Progressing, AwaitingApproval, Suspended, Failed or RolledBack.",
            ["kind", "owner_namespace", "name", "state"],
            owners.iter().zip(&states).map(
                |(OwnerMetrics { labels: [kind, namespace, name], .. }, state)| {
                    ([kind, namespace, name, state].map(String::as_str), 1)
                },
            ),
        ),
        per_owner("spokesync_owner_revision", "The number of the revision that the owner delivers.", |o| {
            o.revision
        }),
        per_owner("spokesync_owner_undone", "1 while an undo is in force.", |o| Some(o.is_undone.into())),
        per_owner("spokesync_owner_clusters", "The clusters that the owner selects.", |o| Some(o.clusters)),
        per_owner(
            "spokesync_owner_updated_clusters",
            "The owner's clusters that have what they should.",
            |o| Some(o.updated),
        ),
        per_owner("spokesync_owner_failed_clusters", "The owner's clusters on which it fails.", |o| {
            Some(o.failed)
        }),
        per_cluster("spokesync_cluster_connected", "1 if the cluster has a stream open.", |c| {
            Some(c.connected.into())
        }),
        per_cluster(
            "spokesync_cluster_units_behind",
            "Units whose current content the cluster has not confirmed, but for those that wait for their turn in a rollout.",
            |c| Some(c.units_behind),
        ),
        per_cluster(
            "spokesync_cluster_failed_objects",
            "Objects that the cluster cannot apply or remove.",
            |c| Some(c.failed_objects),
        ),
        per_cluster(
            "spokesync_cluster_held_deletions",
            "The cluster's objects that the deletion brake holds.",
            |c| Some(c.held_deletions),
        ),
        per_cluster(
            "spokesync_cluster_certificate_expiry_timestamp_seconds",
            "When the certificate of the cluster's last stream ends. It is absent until the cluster has connected to this process.",
            |c| c.certificate_expiry,
        ),
        reading(
            "spokesync_hub_bindings",
            "Bindings, of policies and hand-made. The state is ready, behind or unsynced.",
            "state",
            bindings.into_iter(),
        ),
        reading(
            "spokesync_hub_problems",
            "Failing objects, by reason. Up to ten are counted for each Binding or component on each cluster.",
            "reason",
            problems.into_iter(),
        ),
        reading(
            "spokesync_hub_queue_depth",
            "Work that is due or under way: writes to the API server, and reports and renders that wait for their turn.",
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
            "Sources. The state is ready or failing.",
            "state",
            sources.into_iter(),
        ),
        reading(
            "spokesync_hub_rollouts",
            "Policies and Deliveries with a rollout. The state is Progressing, AwaitingApproval, Paused, Halted, RolledBack or Complete.",
            "state",
            rollouts.into_iter(),
        ),
    ];
    families.into_iter().flatten().collect()
}
