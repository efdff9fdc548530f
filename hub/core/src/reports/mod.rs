//! What the hub says of the fleet as a whole: each cluster's status and report, Events, the FleetReport and metrics.

mod cluster_report;
mod cluster_status;
mod cluster_writes;
mod fleet_report;
mod inputs;
mod metrics;
mod notices;

use std::{collections::HashMap, sync::Arc, time::Instant};

use jiff::Timestamp;
use spokesync_api::names::ClusterName;
use spokesync_runtime::watch::WatchEvent;

use self::{cluster_writes::ClusterWrites, fleet_report::FleetReportState, notices::Notices};
pub use self::{
    fleet_report::Probed,
    inputs::ReportInputs,
    metrics::{ClusterMetrics, FleetMetrics, OwnerMetrics},
};
use crate::{
    clusters::{ClusterChanges, ClusterEvent},
    deletions::DeletionChanges,
    effects::{Action, Effects},
    enrolment::EnrolmentChanges,
    facades::FacadeChanges,
    model::{AssignmentChanges, ControlKind, Settings, Write, WriteKey},
    queue::{Due, Urgency, WriteQueue},
    sources::SourceChanges,
};

pub struct Reports {
    settings: Arc<Settings>,
    clusters: ClusterWrites,
    notices: Notices,
    fleet: FleetReportState,
    /// Counts the polls in which the report of some cluster may have changed.
    serial: u64,
    /// The `serial` at which each cluster's report last may have changed.
    cluster_serials: HashMap<ClusterName, u64>,
}

/// What the parts before this one have changed in this poll.
#[derive(Clone, Copy)]
pub struct ReportedChanges<'a> {
    pub clusters: &'a ClusterChanges,
    pub sources: &'a SourceChanges,
    pub facades: &'a FacadeChanges,
    pub assignments: &'a AssignmentChanges,
    pub deletions: &'a DeletionChanges,
    pub enrolments: &'a EnrolmentChanges,
}

impl Reports {
    pub fn new(settings: Arc<Settings>, now: Instant) -> Self {
        Self {
            settings,
            clusters: ClusterWrites::default(),
            notices: Notices::new(now),
            fleet: FleetReportState::default(),
            serial: 0,
            cluster_serials: HashMap::new(),
        }
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn cluster_serials(&self) -> &HashMap<ClusterName, u64> {
        &self.cluster_serials
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.clusters.next_timer().into_iter().chain(self.fleet.next_timer()).min()
    }

    /// Updates the notices from a watch event. It is called for each event of each control kind, before the part that
    /// owns the kind gets the event.
    pub fn notice(&mut self, kind: ControlKind, event: &WatchEvent, fx: &mut Effects) {
        if self.notices.observe(kind, event, fx) {
            self.fleet.request_write(fx);
        }
    }

    pub fn observe_fleet_report(&mut self, event: WatchEvent, fx: &mut Effects) {
        self.fleet.observe(event, fx);
    }

    /// Takes what the shell has found out for the FleetReport.
    pub fn learn(&mut self, finding: Probed, fx: &mut Effects) {
        self.fleet.learn(finding, fx);
    }

    pub fn sync(&mut self, parts: ReportInputs<'_>, changes: ReportedChanges<'_>, fx: &mut Effects) {
        for id in &changes.facades.instances {
            self.notices.observe_instance(id, parts.facades, fx);
        }
        if changes.facades.kinds || !changes.facades.instances.is_empty() {
            self.fleet.request_write(fx);
        }
        self.fleet.probe(parts, changes.sources.expanders, fx);

        for (cluster, event) in &changes.clusters.events {
            if let ClusterEvent::Applied(unit, content) = event
                && let Some(edited_at) = parts.assignments.edited_at(unit, cluster, *content)
            {
                fx.act(Action::Delivered(fx.now() - edited_at));
            }
        }

        let ClusterChanges { observed, linked, reconfigured, reported, .. } = changes.clusters;
        for cluster in &changes.deletions.ruled {
            fx.request_write(WriteKey::Cluster(cluster.clone()), Urgency::Decision);
        }
        for cluster in
            [observed, linked, reconfigured, &changes.deletions.delayed, &changes.enrolments.clusters]
                .into_iter()
                .flatten()
        {
            fx.request_write(WriteKey::Cluster(cluster.clone()), Urgency::Outcome);
        }
        let AssignmentChanges { desired, statuses, .. } = changes.assignments;
        let stale = [observed, linked, reported, desired, statuses, &changes.deletions.ruled];
        self.clusters.sync(stale.into_iter().flatten(), parts, fx);

        self.serial += u64::from(stale.iter().any(|names| !names.is_empty()) || !reconfigured.is_empty());
        for name in observed {
            match parts.fleet.clusters.get(name) {
                Some(_) => self.cluster_serials.insert(name.clone(), self.serial),
                None => self.cluster_serials.remove(name),
            };
        }
        for name in stale.into_iter().chain([reconfigured]).flatten() {
            if let Some(serial) = self.cluster_serials.get_mut(name) {
                *serial = self.serial;
            }
        }
    }

    pub fn write_cluster(
        &mut self,
        name: &ClusterName,
        due: Due,
        parts: ReportInputs<'_>,
        fx: &mut Effects,
    ) -> Option<Write> {
        self.clusters.write(name, due, parts, fx)
    }

    pub fn write_fleet_report(&self, parts: ReportInputs<'_>, now: Timestamp) -> Option<Write> {
        self.fleet.write(&self.notices, parts, &self.settings, now)
    }

    pub fn metrics(&self, parts: ReportInputs<'_>, writes: &WriteQueue) -> FleetMetrics {
        FleetMetrics::new(parts, &self.notices, writes)
    }
}
