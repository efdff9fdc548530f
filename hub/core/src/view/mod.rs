//! All read-only queries about the fleet. The command line queries a core of its own. In the hub,
//! `hub/src/shell/questions.rs` limits the time that queries may take.

mod census;
mod deliveries;
mod inspections;
mod owners;
mod policies;
mod renders;
mod search;
mod suppliers;

use spokesync_api::{ClusterInfo, names::ClusterName};
use spokesync_proto::{DesiredState, UnitId};

pub use self::{
    census::{Cause, Cell, ClusterDetail, ClusterEntry, HeldOn, State},
    inspections::Testimony,
    owners::{OwnerDetail, OwnerEntry},
    policies::{Explanation, Owner, key_of},
    renders::PreviewRender,
    search::Sent,
    suppliers::{Consumer, SupplierEntry},
};
use crate::{
    assignments::Assignments,
    clusters::Clusters,
    deliveries::{Deliveries, Upstream},
    effects::Effects,
    feedback::Feedback,
    model::{OwnerId, Settings},
    placement::Placement,
    policies::Policies,
    reports::{FleetMetrics, ReportInputs, Reports},
    requests::Inspections,
};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) upstream: Upstream<'a>,
    pub(crate) policies: &'a Policies,
    pub(crate) deliveries: &'a Deliveries,
    pub(crate) assignments: Assignments<'a>,
    pub(crate) inspections: &'a Inspections,
    pub(crate) feedback: &'a Feedback,
    pub(crate) reports: &'a Reports,
    pub(crate) report_inputs: ReportInputs<'a>,
    pub(crate) fx: &'a Effects,
}

impl<'a> View<'a> {
    fn clusters(self) -> &'a Clusters {
        self.upstream.fleet.clusters
    }

    fn placement(self, owner: &OwnerId) -> &'a Placement {
        self.upstream.fleet.placements.of(owner)
    }

    /// The fleet's metrics, or `None` until the hub has loaded the whole fleet.
    pub fn metrics(self) -> Option<FleetMetrics> {
        self.fx.is_warm().then(|| self.reports.metrics(self.report_inputs, self.fx.writes()))
    }

    pub fn cluster_names(self) -> impl Iterator<Item = &'a ClusterName> {
        self.clusters().names()
    }

    /// The clusters whose API server is the hub's own.
    pub fn hub_clusters(self) -> impl Iterator<Item = &'a ClusterName> {
        self.clusters().iter().filter(|(_, cluster)| cluster.description.is_hub).map(|(name, _)| name)
    }

    /// The clusters whose agent has not reported which kinds they serve, each with the `ClusterInfo` of its stored
    /// report.
    pub fn unheard_clusters(self) -> impl Iterator<Item = (&'a ClusterName, Option<&'a ClusterInfo>)> {
        let unheard = self.clusters().iter().filter(|(_, cluster)| cluster.facts.is_none());
        unheard.map(move |(name, _)| {
            let status = self.clusters().record(name).and_then(|record| record.status.as_ref());
            (name, status.and_then(|status| status.report.cluster.as_ref()))
        })
    }

    /// All policies, hand-made Bindings, Deliveries and instances.
    pub fn owners(self) -> impl Iterator<Item = OwnerId> {
        let bindings = self.policies.names().cloned().map(OwnerId::Binding);
        bindings.chain(self.deliveries.iter().map(|delivery| OwnerId::Delivery(delivery.id.clone())))
    }

    /// How messages name an owner, as in `BindingPolicy shop` or `Delivery shop in team-a`.
    pub fn title(self, owner: &OwnerId) -> String {
        match owner {
            OwnerId::Binding(name) => format!("{} {name}", self.owner_kind(name)),
            OwnerId::Delivery(id) if self.settings.is_system(id.namespace()) => id.title(),
            OwnerId::Delivery(id) => format!("{} in {}", id.title(), id.namespace()),
        }
    }

    /// The clusters that the owner selects.
    pub fn destinations(self, owner: &OwnerId) -> impl Iterator<Item = &'a ClusterName> + use<'a> {
        self.placement(owner).selected.iter()
    }

    /// Why the owner does not select the cluster, or `None` if it does.
    pub fn cluster_miss(self, owner: &OwnerId, cluster: &ClusterName) -> Option<String> {
        match owner {
            OwnerId::Binding(name) => self.policy_miss(name, cluster),
            OwnerId::Delivery(id) => self.delivery_miss(id, cluster),
        }
    }

    pub fn desired_state(self, cluster: &ClusterName) -> DesiredState {
        self.assignments.desired_state(cluster)
    }

    /// Why the hub ignores the objects of this namespace, or `None` if it serves the namespace.
    pub fn why_unserved(self, namespace: &str) -> Option<String> {
        self.upstream.tenants.unserved(namespace).map(|status| status.message)
    }

    /// Explains which change made a unit drop objects that the cluster still has from it.
    pub fn why_dropped(self, unit: &UnitId, cluster: &ClusterName) -> String {
        let Some(owner) = OwnerId::of_unit(unit) else { return format!("the hub does not know {unit}") };
        let title = self.title(&owner);
        let spec = match &owner {
            OwnerId::Binding(name) if self.policies.unit(name).is_none() => {
                return format!("the policy or Binding {name} is no longer on the hub");
            }
            OwnerId::Binding(_) => None,
            OwnerId::Delivery(id) => match self.deliveries.get(id) {
                Some(delivery) if !delivery.is_deleting => Some(&delivery.spec),
                _ => return format!("{title} was deleted"),
            },
        };
        if let Some(miss) = self.cluster_miss(&owner, cluster) {
            return format!("{title} no longer selects this cluster: {miss}");
        }
        match spec.zip(unit.as_component()) {
            None => format!("{title} no longer selects them, or they are no longer on the hub"),
            Some((spec, (_, component))) if spec.components.iter().all(|listed| listed.name != component) => {
                format!("{title} no longer has the component {component}")
            }
            Some((_, (_, component))) => format!(
                "the component {component} of {title} no longer renders them, after a change to it, its Source or its values"
            ),
        }
    }
}
