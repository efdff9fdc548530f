//! What is written to a WorkloadCluster, and when its report is written. A report that differs from the stored one
//! waits for the write queue's rate limit, where failures go first. A write that is due for another reason includes the
//! report.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use spokesync_api::{
    ClusterReport, WorkloadCluster, WorkloadClusterStatus,
    names::{ClusterName, annotation},
};
use spokesync_proto::UnitId;
use spokesync_runtime::WorkQueue;

use super::{
    cluster_report::{ReportFacts, UnitFacts, differ_in_failures},
    cluster_status::ClusterFacts,
    inputs::ReportInputs,
};
use crate::{
    clusters::Link,
    effects::Effects,
    model::{Step, Write, WriteKey},
    queue::{DEBOUNCE, Due, Urgency},
};

/// The most reports that one poll compares with the stored ones, so that a large fleet does not hold up delivery.
const REVIEWS_AT_A_TIME: usize = 200;
/// Progress is left out of a report until it has lasted this long.
const BRIEF: Duration = Duration::from_secs(10);
/// The largest fleet whose reports list ready units. In a larger fleet, that would store a line and cost a write for
/// each policy and cluster.
const SMALL_FLEET: usize = 500;

#[derive(Default)]
pub struct ClusterWrites {
    /// The clusters whose report may differ from the stored one, by when they are to be compared.
    reviews: WorkQueue<ClusterName>,
    /// Since when each unit has been seen to be under way.
    under_way: HashMap<ClusterName, BTreeMap<UnitId, Instant>>,
    is_large_fleet: bool,
}

impl ClusterWrites {
    pub fn next_timer(&self) -> Option<Instant> {
        self.reviews.next_timer()
    }

    /// Compares the reports that are due with the stored ones, and queues those that differ. `stale` names the clusters
    /// whose report may have changed, which are compared after a debounce.
    pub fn sync<'a>(
        &mut self,
        stale: impl Iterator<Item = &'a ClusterName>,
        parts: ReportInputs<'_>,
        fx: &mut Effects,
    ) {
        let clusters = parts.fleet.clusters;
        let due = fx.now() + DEBOUNCE;
        for name in stale {
            self.reviews.add_at(name, due);
        }
        let is_large_fleet = clusters.count() > SMALL_FLEET;
        if mem::replace(&mut self.is_large_fleet, is_large_fleet) != is_large_fleet {
            for name in clusters.names() {
                self.reviews.add_at(name, due);
            }
        }
        if !fx.is_warm() {
            return;
        }
        for _ in 0..REVIEWS_AT_A_TIME {
            let Some(name) = self.reviews.pop_due(fx.now()) else { break };
            let stored = clusters.record(&name).and_then(|record| record.status.as_ref());
            let report = self.report(&name, parts, fx);
            let key = WriteKey::Cluster(name);
            let now = fx.now();
            match (report, stored) {
                (Some(report), Some(stored)) if report != stored.report => {
                    let urgency = if differ_in_failures(&report, &stored.report) {
                        Urgency::Failure
                    } else {
                        Urgency::Progress
                    };
                    fx.writes_mut().await_budget(&key, urgency, now);
                }
                _ => fx.writes_mut().leave_budget(&key),
            }
        }
    }

    /// Computes a cluster's report. Returns `None` while the hub is still waiting for the cluster to reconnect after
    /// the hub's start.
    fn report(&mut self, name: &ClusterName, parts: ReportInputs<'_>, fx: &Effects) -> Option<ClusterReport> {
        let earlier = self.under_way.remove(name).unwrap_or_default();
        let clusters = parts.fleet.clusters;
        let cluster = clusters.get(name).filter(|cluster| cluster.link != Link::Expected)?;
        let mut under_way = BTreeMap::new();
        let mut units = Vec::new();
        for assignment in parts.assignments.on(name) {
            let mut is_fresh = false;
            if assignment.is_under_way {
                let since = earlier.get(assignment.unit).copied().unwrap_or(fx.now());
                under_way.insert(assignment.unit.clone(), since);
                is_fresh = fx.now() < since + BRIEF;
                if is_fresh {
                    self.reviews.add_at(name, since + BRIEF);
                }
            }
            units.push(UnitFacts { assignment, is_fresh });
        }
        if !under_way.is_empty() {
            self.under_way.insert(name.clone(), under_way);
        }
        let facts = ReportFacts {
            cluster,
            has_held_deletions: parts.deletions.account(name)?.held.is_some(),
            lists_ready_units: !self.is_large_fleet,
            units,
        };
        let none = ClusterReport::default();
        let stored = clusters.record(name)?.status.as_ref().map_or(&none, |status| &status.report);
        Some(facts.report(stored, |kind| parts.assignments.api_version(kind), fx.wall()))
    }

    pub fn write(
        &mut self,
        name: &ClusterName,
        due: Due,
        parts: ReportInputs<'_>,
        fx: &mut Effects,
    ) -> Option<Write> {
        let clusters = parts.fleet.clusters;
        let record = clusters.record(name)?;
        let cluster = clusters.get(name)?;
        let account = parts.deletions.account(name)?;
        let mut steps = clusters.label_steps(name);
        if account.held.is_none() && record.annotations.contains_key(annotation::CONFIRM) {
            steps.push(Step::Merge(json!({"metadata": {"annotations": {annotation::CONFIRM: null}}})));
        }
        if cluster.link == Link::Expected {
            return Some(record.write::<WorkloadCluster>(steps));
        }

        let duplicate_until = cluster.duplicate_until.filter(|until| *until > fx.now());
        if let Some(until) = duplicate_until {
            fx.writes_mut().wake_at(&WriteKey::Cluster(name.clone()), until);
        }
        let facts = ClusterFacts {
            name,
            cluster,
            account,
            is_duplicate: duplicate_until.is_some(),
            enrolment: parts.enrolments.news_of(name),
            lag: parts.deletions.delay(name),
        };
        let mut status = WorkloadClusterStatus {
            observed_generation: record.generation,
            last_handled_reconcile_at: record.reconcile_at(),
            ..facts.status(record.status.as_ref(), fx.wall())
        };
        if due.has_budget || record.status.as_ref() != Some(&status) {
            let report = self.report(name, parts, fx)?;
            if report != status.report {
                status.report = report;
                status.last_report_time = Some(Time(fx.wall()));
            }
            steps.extend(record.set_status(status));
        }
        Some(record.write::<WorkloadCluster>(steps))
    }
}
