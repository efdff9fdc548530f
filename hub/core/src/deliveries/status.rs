//! The status of a Delivery.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Map, Value};
use spokesync_api::{
    ClusterCompliance, Compliance, ComponentStatus, DeliveryStatus, DeliverySummary, Reason, RevisionCount,
    RolloutStatus, UnitState, Verdict,
    names::{CAVEAT, ClusterName},
};
use spokesync_render::render::Wait;
use spokesync_runtime::abbreviate;

use super::{
    compiled::CompiledDelivery,
    component::CompiledComponent,
    on_cluster::{ClusterDelivery, Selection},
    renders::Renders,
};
use crate::{
    model::{DeliveryId, Status},
    spec::InstanceFields,
};

const MAX_CLUSTERS: usize = 100;
const MAX_REVISIONS: usize = 10;
const MAX_WARNINGS: usize = 10;

pub struct DeliveryFacts<'a> {
    pub delivery: &'a CompiledDelivery,
    pub states: Vec<(&'a ClusterName, &'a ClusterDelivery)>,
    pub renders: &'a Renders,
    /// While this Delivery is being deleted, a Delivery that depends on it and so blocks the deletion.
    pub dependant: Option<&'a DeliveryId>,
    pub rollout: Option<&'a RolloutStatus>,
    /// See `History::undo_message`.
    pub undo: Option<String>,
}

/// How the Delivery stands on one cluster.
struct OnCluster<'a> {
    name: &'a ClusterName,
    compliance: Compliance,
    status: Status,
}

impl OnCluster<'_> {
    fn message(&self) -> String {
        format!("on {}, {}", self.name, self.status.message)
    }
}

pub(super) fn compliance(delivery: &CompiledDelivery, state: &ClusterDelivery) -> (Compliance, Status) {
    // The status of a component that waits for another says less than the status of that other component.
    let is_secondary = |status: &Status| {
        matches!(
            status.reason,
            Reason::DependencyNotReady | Reason::SiblingFailed | Reason::StoppedByConflict
        )
    };
    let active = state.components.iter().filter(|component| !delivery.suspends(&component.unit));
    let worst = active.min_by_key(|component| {
        let status = &component.status;
        (status.state == UnitState::Ready, is_secondary(status), status.state)
    });
    let worst = worst.map(|component| {
        let name = component.unit.as_component().map_or("", |(_, name)| name);
        component.status.about(name)
    });
    let suspended = |message| (Compliance::Suspended, Status::pending(Reason::Suspended, message));
    if state.is_suspended {
        return suspended("the cluster is suspended");
    }
    if delivery.spec.suspend {
        return suspended("the Delivery is suspended");
    }
    if worst.is_none() && !state.components.is_empty() {
        return suspended("all components are suspended");
    }
    if !state.is_connected {
        return (Compliance::Unknown, Status::pending(Reason::Disconnected, "its agent is not connected"));
    }
    match worst {
        Some(worst) if worst.state == UnitState::Ready => {
            let remark = state.statuses().find(|status| status.reason == Reason::RemovalWaits);
            (Compliance::Compliant, remark.cloned().unwrap_or(Status::ready(Reason::None, "")))
        }
        Some(worst) if worst.state == UnitState::Failed => (Compliance::NonCompliant, worst),
        worst => {
            (Compliance::Pending, worst.or(delivery.fault()).unwrap_or(Status::pending(Reason::Pending, "")))
        }
    }
}

impl DeliveryFacts<'_> {
    /// Counts the clusters for the summary, and returns the clusters that the status lists, the worst first.
    fn survey(&self) -> (DeliverySummary, Vec<OnCluster<'_>>) {
        let mut summary = DeliverySummary::default();
        let mut listed = Vec::new();
        for (name, state) in &self.states {
            let (compliance, status) = compliance(self.delivery, state);
            match (state.selection, compliance) {
                (Selection::Leaving, _) => {}
                (Selection::Retained, _) => summary.retained += 1,
                (_, Compliance::Compliant) => summary.compliant += 1,
                (_, Compliance::NonCompliant) => summary.non_compliant += 1,
                (_, Compliance::Pending) => summary.pending += 1,
                (_, Compliance::Suspended) => summary.suspended += 1,
                (_, Compliance::Unknown) => summary.unknown += 1,
            }
            summary.selected += i64::from(state.is_selected());
            summary.removing += i64::from(state.is_connected && state.is_removing);
            let is_listed =
                if self.delivery.is_deleting { state.holds_finalizer } else { state.is_selected() };
            if is_listed {
                listed.push(OnCluster { name, compliance, status });
            }
        }
        listed.sort_by_key(|cluster| (cluster.compliance.rank(), cluster.status.reason.is_none()));
        (summary, listed)
    }

    /// The Delivery's status, without `observedGeneration`, `observedInputs` and `lastHandledReconcileAt`.
    pub fn status(&self, stored: &DeliveryStatus, now: Timestamp) -> DeliveryStatus {
        let (summary, clusters) = self.survey();
        let (compliance, mut status) = self.total(&summary, clusters.first());
        let caveats = if compliance == Compliance::Compliant {
            self.caveats()
        } else {
            self.undo.clone().unwrap_or_default()
        };
        let mut caveat = None;
        if !caveats.is_empty() {
            let joint = if compliance == Compliance::Compliant { ", but " } else { "; " };
            status.message += &format!("{joint}{caveats}");
            caveat = Some(
                Verdict::new(CAVEAT, true, Reason::MayDiffer, caveats)
                    .into_condition(&stored.conditions, now),
            );
        }
        let is_stalled = self.delivery.fault().is_some_and(|fault| fault.state == UnitState::Failed)
            || self.stopped_rollout().is_some();
        let mut conditions = status.conditions(is_stalled, &stored.conditions, now);
        conditions.extend(caveat);

        let earlier =
            BTreeMap::from_iter(stored.clusters.iter().map(|cluster| (cluster.name.as_str(), cluster)));
        let listed = |OnCluster { name, compliance, status }| ClusterCompliance {
            name: name.to_string(),
            compliance_state: compliance,
            reason: status.reason,
            message: abbreviate(&status.message, 600),
            last_transition_time: match earlier.get(name.as_str()) {
                Some(earlier) if earlier.compliance_state == compliance => {
                    earlier.last_transition_time.clone()
                }
                _ => Time(now),
            },
        };
        DeliveryStatus {
            conditions,
            compliance_state: Some(compliance),
            summary,
            components: self.delivery.components.iter().map(|component| self.component(component)).collect(),
            clusters: clusters.into_iter().take(MAX_CLUSTERS).map(listed).collect(),
            rollout: self.rollout.cloned(),
            ..DeliveryStatus::default()
        }
    }

    pub fn instance_fields(&self) -> InstanceFields {
        let renders = self.states.iter().flat_map(|(_, state)| state.renders());
        let errors = renders.filter_map(|render| self.renders.rendered(render)?.status.error.as_ref());
        InstanceFields { values: self.field_values(), error: errors.min().cloned() }
    }

    /// The values of an instance's `statusFrom` fields, or `None` while they are not known. An instance has these
    /// fields only while it selects exactly one cluster.
    fn field_values(&self) -> Option<Map<String, Value>> {
        let mut selected = self.states.iter().filter(|(_, state)| state.is_selected());
        let (Some((_, state)), None) = (selected.next(), selected.next()) else { return Some(Map::new()) };
        let rendered = self.renders.rendered(state.components.first()?.render?.render)?;
        if let Some((_, Wait::Unread)) = rendered.wait { None } else { Some(rendered.status.values.clone()) }
    }

    /// The status of the rollout, if it has stopped. A rollout that is undecided may be about to start again, and so
    /// does not count as stopped.
    fn stopped_rollout(&self) -> Option<Status> {
        self.rollout.filter(|rollout| !rollout.undecided).and_then(Status::of_stopped_rollout)
    }

    /// Why compliant clusters may still differ from what is in the repository, or the empty string if there is no such
    /// reason.
    fn caveats(&self) -> String {
        let mut caveats = Vec::from_iter(self.undo.clone());
        let is_withheld =
            |state: &ClusterDelivery| state.statuses().any(|status| status.reason == Reason::TenantsCluster);
        if let Some((cluster, _)) = self.states.iter().find(|(_, state)| is_withheld(state)) {
            caveats
                .push(format!("a tenant has enrolled {cluster}, which gets no change and keeps what it has"));
        }
        if let Some(component) = self.delivery.spec.components.iter().find(|component| component.suspend) {
            caveats.push(format!("component {} is suspended", component.name));
        }
        if let Some(name) =
            self.delivery.components.iter().find_map(|component| component.suspended_source.as_ref())
        {
            caveats.push(format!("Source {name} is suspended"));
        }
        let selected = self.states.iter().filter(|(_, state)| state.is_selected());
        let mut statuses =
            selected.flat_map(|(name, state)| state.statuses().map(move |status| (name, status)));
        if let Some((cluster, remark)) = statuses
            .find(|(_, status)| matches!(status.reason, Reason::RemovalWaits | Reason::CertificateExpires))
        {
            caveats.push(format!("on {cluster}, {}", abbreviate(&remark.message, 600)));
        }
        caveats.join("; ")
    }

    /// A failure that applies to every cluster, whether or not any cluster is connected to show it.
    fn failure(&self) -> Option<Status> {
        let mut troubles = self
            .delivery
            .active_components()
            .filter_map(|component| component.recipe.as_ref().err().or(component.fetch_trouble.as_ref()));
        self.delivery
            .fault()
            .or_else(|| troubles.find(|status| status.state == UnitState::Failed).cloned())
            .or_else(|| self.stopped_rollout())
    }

    fn total(&self, summary: &DeliverySummary, worst: Option<&OnCluster<'_>>) -> (Compliance, Status) {
        let delivery = self.delivery;
        let progress = format!("{} of {} clusters are compliant", summary.compliant, summary.selected);
        match (self.failure(), worst) {
            (Some(failure), _) if delivery.is_unreadable => (Compliance::NonCompliant, failure),
            _ if delivery.is_paused() => {
                let message = if delivery.is_deleting {
                    "it is deleted once it is resumed, or has deletionPolicy Orphan"
                } else {
                    "it has spec.suspend"
                };
                (Compliance::Suspended, Status::pending(Reason::Suspended, message))
            }
            _ if delivery.is_deleting => {
                let dependant = self.dependant.map(|id| format!("{} depends on it", id.title()));
                let cause = dependant.or(worst.map(OnCluster::message)).unwrap_or_default();
                (Compliance::Pending, Status::new(UnitState::Deleting, Reason::Deleting, cause))
            }
            (Some(failure), _) => (Compliance::NonCompliant, failure),
            (None, None) => {
                (Compliance::Pending, Status::pending(Reason::NoClustersSelected, "it selects no cluster"))
            }
            (None, Some(OnCluster { compliance: Compliance::Compliant | Compliance::Suspended, .. }))
                if summary.compliant > 0 =>
            {
                (Compliance::Compliant, Status::ready(Reason::Compliant, progress))
            }
            (None, Some(worst)) => {
                let compliance = if worst.compliance == Compliance::Suspended {
                    Compliance::Pending
                } else {
                    worst.compliance
                };
                (
                    compliance,
                    Status { message: format!("{progress}; {}", worst.message()), ..worst.status.clone() },
                )
            }
        }
    }

    fn component(&self, component: &CompiledComponent) -> ComponentStatus {
        let mut ready_clusters = 0;
        let mut revisions = BTreeMap::<_, i64>::new();
        let mut renders = BTreeSet::new();
        for (_, state) in &self.states {
            let Some(on_cluster) = state.component(&component.unit) else { continue };
            ready_clusters += i64::from(state.is_selected() && on_cluster.status.state == UnitState::Ready);
            if let Some(revision) = &on_cluster.running_revision
                && !revision.is_empty()
            {
                *revisions.entry(revision).or_default() += 1;
            }
            renders.extend(on_cluster.render.map(|key| key.render));
        }
        let results = renders.into_iter().filter_map(|render| self.renders.rendered(render));
        let warnings = results.flat_map(|rendered| &rendered.warnings);
        let upgrades = component.upgrade_path.iter().flat_map(|path| path.available_upgrades.clone());
        let revisions = revisions
            .into_iter()
            .map(|(revision, clusters)| RevisionCount { revision: revision.clone(), clusters });
        ComponentStatus {
            name: component.unit.as_component().map_or("", |(_, name)| name).into(),
            ready_clusters,
            available_upgrades: upgrades.collect(),
            revisions: revisions.take(MAX_REVISIONS).collect(),
            warnings: BTreeSet::from_iter(warnings).into_iter().take(MAX_WARNINGS).cloned().collect(),
        }
    }
}
