//! The fleet in numbers, worked out when Prometheus asks.

use std::{collections::HashMap, time::Duration};

use spokesync_api::{Compliance, Reason, RolloutState, UnitState, names::ClusterName};
use spokesync_proto::UnitId;

use super::{Control, Hub};
use crate::{
    deliver::Key,
    fleet::{Link, UnitReport},
    status::outlook::Outlook,
};

/// What agents are known to report. Any other word would let one of them add series without end.
const REASONS: [&str; 12] = [
    "ApplyFailed",
    "RemoveFailed",
    "KindNotServed",
    "WatchFailed",
    "Terminating",
    "Conflict",
    "Contested",
    "Suspended",
    "StatusTooLarge",
    "HeldBy",
    "OwnedByOCM",
    "StoreFailed",
];

const COMPLIANCES: [(&str, Compliance); 5] = [
    ("Compliant", Compliance::Compliant),
    ("NonCompliant", Compliance::NonCompliant),
    ("Pending", Compliance::Pending),
    ("Suspended", Compliance::Suspended),
    ("Unknown", Compliance::Unknown),
];

pub struct Readings {
    pub clusters: HashMap<ClusterName, ClusterReading>,
    /// Each is in one state: `unsynced`, `behind` or `ready`.
    pub bindings: HashMap<&'static str, i64>,
    pub problems: HashMap<&'static str, i64>,
    pub waiting_writes: usize,
    pub waiting_reports: usize,
    pub waiting_renders: usize,
    /// By `complianceState`.
    pub deliveries: HashMap<&'static str, i64>,
    /// `ready` or `failing`.
    pub sources: HashMap<&'static str, i64>,
    /// By `status.rollout.state`.
    pub rollouts: HashMap<&'static str, i64>,
}

#[derive(Default)]
pub struct ClusterReading {
    pub connected: bool,
    pub units_behind: i64,
    pub failed_objects: i64,
    pub held_deletions: i64,
    /// `None` until it has connected to this process.
    pub certificate_expiry: Option<i64>,
}

impl Hub {
    /// `None` until the hub knows the whole fleet.
    pub fn readings(&self) -> Option<Readings> {
        let clusters = self.fleet.members.iter().map(|(name, member)| {
            let held = self.brake.account(name).and_then(|account| account.held.as_ref());
            let reading = ClusterReading {
                connected: member.link == Link::Connected,
                held_deletions: held.map_or(0, |held| held.count),
                certificate_expiry: member.agent.certificate_expiry,
                ..ClusterReading::default()
            };
            (name.clone(), reading)
        });
        let deliveries = Vec::from_iter(
            self.deliveries.plans.keys().filter_map(|key| self.stored(key)?.status?.compliance_state),
        )
        .into_iter();
        let is_failing = |key: &&Key| {
            self.headline(Control::Sources, key)
                .is_some_and(|(.., headline)| headline.is_some_and(|headline| headline.is_warning))
        };
        let failing_sources = self.sources.keys().filter(is_failing).count();
        let in_state =
            |state| self.clearances.values().flatten().filter(|rollout| rollout.state == state).count();
        let mut readings = Readings {
            rollouts: RolloutState::ALL.map(|state| (state.name(), in_state(state) as i64)).into(),
            clusters: clusters.collect(),
            bindings: ["unsynced", "behind", "ready"].map(|state| (state, 0)).into(),
            problems: REASONS.into_iter().chain(["Other"]).map(|reason| (reason, 0)).collect(),
            waiting_writes: self.pacer.backlog(self.now.instant),
            waiting_reports: self.reports.backlog(),
            waiting_renders: self.bench.renders.backlog(),
            deliveries: COMPLIANCES
                .map(|(name, state)| (name, deliveries.clone().filter(|own| *own == state).count() as i64))
                .into(),
            sources: [
                ("ready", (self.sources.keys().count() - failing_sources) as i64),
                ("failing", failing_sources as i64),
            ]
            .into(),
        };
        for (name, unit) in &self.units {
            let Some(placement) = self.resolver.placement(name) else { continue };
            let mut state = "ready";
            for destination in self.destination_facts(placement, unit).filter(|d| !d.is_up_to_date()) {
                state = "behind";
                if destination.in_rollout.iter().any(|outlook| outlook.reason == Reason::RolloutWaiting) {
                    continue;
                }
                let cluster = readings.clusters.entry(destination.name.clone()).or_default();
                cluster.units_behind += 1;
                cluster.failed_objects += destination.report.map_or(0, |report| report.failed.into());
                for problem in destination.report.into_iter().flat_map(|report| &report.problems) {
                    let reason = REASONS.into_iter().find(|known| *known == problem.reason.as_str());
                    *readings.problems.entry(reason.unwrap_or("Other")).or_default() += 1;
                }
            }
            *readings
                .bindings
                .entry(if self.errors(name).is_empty() { state } else { "unsynced" })
                .or_default() += 1;
        }
        for (name, cluster) in &mut readings.clusters {
            let is_behind = |outlook: &Outlook| {
                outlook.state != UnitState::Ready
                    && !matches!(
                        outlook.reason,
                        Reason::Suspended | Reason::RolloutWaiting | Reason::DryRunPassed
                    )
            };
            for line in self.deliveries.lines_of(name).filter(|line| is_behind(&line.outlook)) {
                cluster.units_behind += 1;
                cluster.failed_objects += self
                    .fleet
                    .members
                    .get(name)
                    .and_then(|member| member.units.get(&line.id))
                    .map_or(0, |report| report.failed.into());
            }
        }
        self.is_warm().then_some(readings)
    }

    /// How long a change took, if this report is the first to confirm it. A cluster that came or
    /// failed in between, or waited for a rollout, says nothing about the speed of delivery.
    pub(super) fn delivery_time(
        &self,
        cluster: &ClusterName,
        id: &UnitId,
        report: &UnitReport,
    ) -> Option<Duration> {
        let name = id.as_binding().filter(|name| !self.strategies.contains_key(*name))?;
        let (unit, member) = (self.units.get(name)?, self.fleet.members.get(cluster)?);
        let changed =
            unit.changed_at.filter(|changed| member.moved_at.is_some_and(|moved| moved <= *changed))?;
        let confirms = !report.applying
            && report.failed == 0
            && unit.directive(cluster).unit.as_ref()?.digest() == report.digest;
        let was_under_way =
            |last: &UnitReport| last.digest != report.digest || last.applying && last.failed == 0;
        (confirms && member.units.get(id).is_none_or(was_under_way)).then(|| self.now.instant - changed)
    }
}
