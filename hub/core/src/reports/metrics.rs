//! The fleet's metrics, which are computed on each Prometheus scrape.

use std::collections::HashMap;

use spokesync_api::{Compliance, Reason, RolloutState, names::ClusterName};

use super::{inputs::ReportInputs, notices::Notices};
use crate::{
    model::ControlKind,
    queue::WriteQueue,
    standing::{OwnerState, Standing, Standings},
};

/// The reasons that are used as label values. Any other reason counts as `Other`, or an agent could add time series
/// without limit.
static REASONS: [Reason; 12] = [
    Reason::ApplyFailed,
    Reason::RemoveFailed,
    Reason::KindNotServed,
    Reason::WatchFailed,
    Reason::Terminating,
    Reason::Conflict,
    Reason::Contested,
    Reason::Suspended,
    Reason::StatusTooLarge,
    Reason::HeldBy,
    Reason::OwnedByOCM,
    Reason::StoreFailed,
];
const OTHER_REASON: &str = "Other";

const COMPLIANCES: [(&str, Compliance); 5] = [
    ("Compliant", Compliance::Compliant),
    ("NonCompliant", Compliance::NonCompliant),
    ("Pending", Compliance::Pending),
    ("Suspended", Compliance::Suspended),
    ("Unknown", Compliance::Unknown),
];

/// The count for each value of a label. Every value is present, even if its count is zero.
pub type Counts = HashMap<&'static str, i64>;

pub struct FleetMetrics {
    pub clusters: HashMap<ClusterName, ClusterMetrics>,
    /// The number of Bindings in each state: `unsynced`, `behind` or `ready`.
    pub bindings: Counts,
    /// The number of problems that clusters report, by reason.
    pub problems: Counts,
    pub waiting_writes: usize,
    pub waiting_reports: usize,
    pub waiting_renders: usize,
    /// The number of Deliveries, by `complianceState`.
    pub deliveries: Counts,
    /// The number of Sources in each state: `ready` or `failing`.
    pub sources: Counts,
    /// The number of rollouts, by `status.rollout.state`.
    pub rollouts: Counts,
    pub owners: Vec<OwnerMetrics>,
}

pub struct OwnerMetrics {
    /// The owner's kind, namespace and name.
    pub labels: [String; 3],
    pub state: OwnerState,
    /// The number of the revision in effect, if the owner has a history.
    pub revision: Option<i64>,
    pub is_undone: bool,
    pub clusters: i64,
    pub updated: i64,
    pub failed: i64,
}

impl OwnerMetrics {
    fn new(owner: Standing<'_>) -> Self {
        let Standing { kind, namespace, name, state, history, clusters, updated, failed, .. } = owner;
        Self {
            labels: [kind, namespace.into(), name.into()],
            state,
            revision: history.in_effect().map(|revision| revision.number),
            is_undone: history.undo.is_some(),
            clusters,
            updated,
            failed,
        }
    }
}

#[derive(Default)]
pub struct ClusterMetrics {
    pub connected: bool,
    pub units_behind: i64,
    pub failed_objects: i64,
    pub held_deletions: i64,
    /// When the agent's certificate expires, in Unix seconds, or `None` until the cluster has connected to this
    /// process.
    pub certificate_expiry: Option<i64>,
}

fn counts(
    labels: impl IntoIterator<Item = &'static str>,
    things: impl Iterator<Item = &'static str>,
) -> Counts {
    let mut counts = Counts::from_iter(labels.into_iter().map(|label| (label, 0)));
    for label in things {
        *counts.entry(label).or_default() += 1;
    }
    counts
}

impl FleetMetrics {
    pub(super) fn new(parts: ReportInputs<'_>, notices: &Notices, writes: &WriteQueue) -> Self {
        let mut clusters = HashMap::new();
        let mut problems = Vec::new();
        for (name, cluster) in parts.fleet.clusters.iter() {
            let held = parts.deletions.account(name).and_then(|account| account.held.as_ref());
            let mut metrics = ClusterMetrics {
                connected: cluster.is_connected(),
                held_deletions: held.map_or(0, |held| held.count),
                certificate_expiry: cluster.agent.certificate_expiry,
                ..ClusterMetrics::default()
            };
            for assignment in parts.assignments.on(name).filter(|assignment| assignment.is_behind) {
                metrics.units_behind += 1;
                let Some(report) = cluster.units.get(assignment.unit) else { continue };
                metrics.failed_objects += i64::from(report.failed);
                for problem in &report.problems {
                    let known = REASONS.iter().find(|known| **known == problem.reason);
                    problems.push(known.map_or(OTHER_REASON, Reason::as_str));
                }
            }
            clusters.insert(name.clone(), metrics);
        }

        let bindings = parts.policies.names().map(|name| {
            if !parts.policies.errors(name, parts.fleet.placements).is_empty() {
                "unsynced"
            } else if parts
                .policies
                .destinations(name, parts.fleet)
                .all(|destination| destination.is_up_to_date())
            {
                "ready"
            } else {
                "behind"
            }
        });
        let deliveries = parts.deliveries.iter().filter_map(|delivery| {
            let state = parts.deliveries.stored(&delivery.id, parts.facades)?.status?.compliance_state?;
            COMPLIANCES.iter().find(|(_, compliance)| *compliance == state).map(|(name, _)| *name)
        });
        let sources = notices
            .of_kind(ControlKind::Sources)
            .map(|noted| if noted.problem.is_some() { "failing" } else { "ready" });
        let rollouts = parts.assignments.gates().filter_map(|gate| Some(gate.stored.as_ref()?.state.name()));
        let standings =
            Standings { facades: parts.facades, policies: parts.policies, deliveries: parts.deliveries };
        Self {
            owners: standings.all().map(OwnerMetrics::new).collect(),
            clusters,
            bindings: counts(["unsynced", "behind", "ready"], bindings),
            problems: counts(REASONS.iter().map(Reason::as_str).chain([OTHER_REASON]), problems.into_iter()),
            waiting_writes: writes.backlog(),
            waiting_reports: writes.waiting_reports(),
            waiting_renders: parts.deliveries.renders().backlog(),
            deliveries: counts(COMPLIANCES.map(|(name, _)| name), deliveries),
            sources: counts(["ready", "failing"], sources),
            rollouts: counts(RolloutState::ALL.map(|state| state.name()), rollouts),
        }
    }
}
