//! The fleet in numbers, worked out when Prometheus asks.

use std::collections::HashMap;

use spokesync_api::{Compliance, Reason, RolloutState, names::ClusterName};

use super::{inputs::ReportInputs, notices::Notices};
use crate::{model::ControlKind, queue::WriteQueue};

/// What agents are known to report. Any other word would let one of them add series without end.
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

/// How many things have each value of a label. All values are there, also those with a count of zero.
pub type Counts = HashMap<&'static str, i64>;

pub struct FleetMetrics {
    pub clusters: HashMap<ClusterName, ClusterMetrics>,
    /// Each is in one state: `unsynced`, `behind` or `ready`.
    pub bindings: Counts,
    /// By reason.
    pub problems: Counts,
    pub waiting_writes: usize,
    pub waiting_reports: usize,
    pub waiting_renders: usize,
    /// By `complianceState`.
    pub deliveries: Counts,
    /// Each is `ready` or `failing`.
    pub sources: Counts,
    /// By `status.rollout.state`.
    pub rollouts: Counts,
}

#[derive(Default)]
pub struct ClusterMetrics {
    pub connected: bool,
    pub units_behind: i64,
    pub failed_objects: i64,
    pub held_deletions: i64,
    /// `None` until it has connected to this process.
    pub certificate_expiry: Option<i64>,
}

fn counts(
    labels: impl IntoIterator<Item = &'static str>,
    things: impl Iterator<Item = &'static str>,
) -> Counts {
    let mut counts = Counts::from_iter(labels.into_iter().map(|label| (label, 0)));
    things.for_each(|label| *counts.entry(label).or_default() += 1);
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
                    problems.push(
                        REASONS
                            .iter()
                            .find(|known| **known == problem.reason)
                            .map_or(OTHER_REASON, Reason::as_str),
                    );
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
            COMPLIANCES.iter().find(|(_, own)| *own == state).map(|(name, _)| *name)
        });
        let sources = notices
            .of_kind(ControlKind::Sources)
            .map(|noted| if noted.problem.is_some() { "failing" } else { "ready" });
        let rollouts = parts.assignments.gates().filter_map(|gate| Some(gate.stored.as_ref()?.state.name()));
        Self {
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
