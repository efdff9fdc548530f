//! Status that flows back from clusters: onto the hub's own objects, and through StatusCollectors into CombinedStatus.

mod aggregate;
pub mod combine;
mod combined;
mod combined_status;
mod returned;
mod returns;
mod statuses;

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use spokesync_api::names::ClusterName;
use spokesync_proto::ObjectKey;
use spokesync_runtime::{ApiError, Name, watch::WatchEvent};

use self::{
    combine::{CombineDone, CombineJob},
    combined::Combined,
    returns::Returns,
    statuses::{FeedbackInputs, ObjectStatuses},
};
use crate::{
    clusters::{ClusterChanges, ClusterEvent},
    effects::Effects,
    model::{BindingName, Write, WriteKey},
    placement::{Fleet, Placements},
    policies::{Policies, PolicyChanges, StatusRemarks, resolve::Resolver},
};

#[derive(Default)]
pub struct Feedback {
    statuses: ObjectStatuses,
    returns: Returns,
    combined: Combined,
}

impl Feedback {
    pub fn collector_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.combined.collector_names()
    }

    /// What is wrong with a StatusCollector's spec. Returns `None` for a collector that does not exist, or is being
    /// compiled.
    pub fn collector_errors(&self, name: &str) -> Option<Vec<String>> {
        self.combined.collector_errors(name)
    }

    /// What returned and combined status contribute to the Binding's status. Returns `None` while one of the Binding's
    /// collectors is being compiled.
    pub fn remarks(&self, binding: &BindingName, policies: &Policies) -> Option<StatusRemarks> {
        let workload = policies.resolver().workload(binding)?;
        let mut remarks = self.combined.remarks(binding, workload)?;
        remarks.errors.splice(..0, self.returns.errors(workload));
        Some(remarks)
    }

    pub fn observe_collectors(&mut self, event: WatchEvent, fx: &mut Effects) {
        self.combined.observe_collectors(event, fx);
    }

    pub fn observe_combined(&mut self, event: WatchEvent, fx: &mut Effects) {
        self.combined.observe(event, fx);
    }

    pub fn next_job(&mut self) -> Option<CombineJob> {
        self.combined.next_job(&self.statuses)
    }

    pub fn finish_job(&mut self, done: CombineDone) {
        self.combined.finish_job(done);
    }

    /// Ends the grace period after the hub's start, in which a status that an earlier hub process stored may be kept.
    pub fn end_grace(&mut self, fx: &mut Effects) {
        self.combined.resume_deferred(fx);
        self.returns.review_all(fx);
    }

    pub fn sync(
        &mut self,
        fleet: Fleet<'_>,
        cluster_changes: &ClusterChanges,
        (policies, changes): (&Policies, &PolicyChanges),
        fx: &mut Effects,
    ) {
        let reported =
            self.follow_clusters(cluster_changes, fleet.placements, policies.resolver(), fx.wall());
        let inputs = FeedbackInputs { fleet, policies, statuses: &self.statuses };
        for key in changes.expanded.iter().chain(&changes.observed) {
            self.returns.review(key, inputs, fx);
        }
        for (binding, change) in &changes.bindings {
            let mut objects = BTreeSet::from_iter(&change.objects);
            if (change.general || !change.moved.is_empty())
                && let Some(workload) = policies.resolver().workload(binding)
            {
                for (key, modulation) in &workload.objects {
                    if modulation.returns_status() || !modulation.status_collectors.is_empty() {
                        objects.insert(key);
                    }
                }
            }
            for key in objects {
                self.returns.review(key, inputs, fx);
                self.combined.update((key.clone(), binding.clone()), &change.moved, inputs, fx);
            }
        }
        for key in &changes.observed {
            self.combined.update_object(key, inputs, fx);
        }
        for (cluster, key) in &reported {
            self.returns.review(key, inputs, fx);
            self.combined.update_row(key, cluster);
        }
        if changes.records || changes.bindings.values().any(|change| change.general) {
            self.combined.resume_deferred(fx);
        }
        self.combined.follow_jobs(inputs, fx);
    }

    /// Records the object statuses that clusters have reported. Returns each cluster and object whose status has
    /// changed.
    fn follow_clusters(
        &mut self,
        changes: &ClusterChanges,
        placements: &Placements,
        resolver: &Resolver,
        now: Timestamp,
    ) -> Vec<(ClusterName, ObjectKey)> {
        let mut reported = Vec::new();
        for (cluster, event) in &changes.events {
            match event {
                ClusterEvent::Joined { .. } | ClusterEvent::Left => {
                    reported
                        .extend(self.statuses.forget(cluster).into_iter().map(|key| (cluster.clone(), key)));
                }
                // Drop the statuses of objects that are not selected for this cluster. If the agent withdrew one just
                // as its last stream broke, it would otherwise stay for ever.
                ClusterEvent::Connected => self.statuses.retain(cluster, |key| {
                    resolver
                        .uses_of(key)
                        .any(|(binding, _)| placements.of_binding(binding).selected.contains(cluster))
                }),
                ClusterEvent::Statuses(statuses) => {
                    for (key, status) in statuses {
                        if self.statuses.record(cluster, key, status.clone(), now) {
                            reported.push((cluster.clone(), key.clone()));
                        }
                    }
                }
                _ => {}
            }
        }
        reported
    }

    pub fn write_collector(&self, name: &str) -> Option<Write> {
        self.combined.write_collector(name)
    }

    pub fn write_combined(
        &mut self,
        name: &Name,
        fleet: Fleet<'_>,
        policies: &Policies,
        fx: &mut Effects,
    ) -> Option<Write> {
        self.combined.write(name, FeedbackInputs { fleet, policies, statuses: &self.statuses }, fx)
    }

    pub fn write_returned(
        &mut self,
        key: &ObjectKey,
        fleet: Fleet<'_>,
        policies: &Policies,
        fx: &mut Effects,
    ) -> Option<Write> {
        self.returns.write(key, FeedbackInputs { fleet, policies, statuses: &self.statuses }, fx)
    }

    /// Records the outcome of a write. On success, `result` is the object's new resourceVersion.
    pub fn finish_write(
        &mut self,
        key: &WriteKey,
        result: Result<String, ApiError>,
        fleet: Fleet<'_>,
        policies: &Policies,
        fx: &mut Effects,
    ) {
        let inputs = FeedbackInputs { fleet, policies, statuses: &self.statuses };
        match key {
            WriteKey::Combined(name) => self.combined.finish_write(name, result, inputs, fx),
            WriteKey::Workload(object) => self.returns.finish_write(object, result, inputs, fx),
            _ => {}
        }
    }
}
