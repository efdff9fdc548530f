//! A single view of the units of both policies and Deliveries. The later parts of the pipeline read this view, so their
//! code is written once for both.

use std::{collections::BTreeSet, time::Instant};

use spokesync_api::{ValuesKind, names::ClusterName};
use spokesync_proto::{DesiredState, Digest, GroupKind, UnitId};

use crate::{
    clusters::Clusters,
    deliveries::Deliveries,
    facades::Facades,
    model::{Assignment, DeliveryId, OptionalWatch, OwnerId, Watched},
    placement::Fleet,
    policies::Policies,
    rollout::RolloutGate,
};

#[derive(Clone, Copy)]
pub struct Assignments<'a> {
    fleet: Fleet<'a>,
    facades: &'a Facades,
    policies: &'a Policies,
    deliveries: &'a Deliveries,
}

impl<'a> Assignments<'a> {
    pub fn new(
        fleet: Fleet<'a>,
        facades: &'a Facades,
        policies: &'a Policies,
        deliveries: &'a Deliveries,
    ) -> Self {
        Self { fleet, facades, policies, deliveries }
    }

    pub fn clusters(self) -> &'a Clusters {
        self.fleet.clusters
    }

    /// The state of each unit on the cluster.
    pub fn on(self, name: &'a ClusterName) -> impl Iterator<Item = Assignment<'a>> {
        self.fleet.clusters.get(name).into_iter().flat_map(move |cluster| {
            let of_policies = self.policies.assignments_on(name, cluster, self.fleet);
            of_policies.chain(self.deliveries.assignments_on(name, cluster, self.facades))
        })
    }

    /// The cluster's complete desired state.
    pub fn desired_state(self, name: &ClusterName) -> DesiredState {
        let Some(cluster) = self.fleet.clusters.get(name) else { return DesiredState::new() };
        let mut desired = self.policies.desired_state(name, cluster, self.fleet);
        desired.append(&mut self.deliveries.desired_state(name, cluster, self.facades));
        desired
    }

    /// The gate of an owner's rollout, or `None` for an owner without a rollout.
    pub fn gate(self, owner: &OwnerId) -> Option<&'a RolloutGate> {
        match owner {
            OwnerId::Binding(name) => self.policies.gate(name),
            OwnerId::Delivery(id) => self.deliveries.get(id)?.gate.as_ref(),
        }
    }

    pub fn gates(self) -> impl Iterator<Item = &'a RolloutGate> {
        let of_policies = self.policies.names().filter_map(|name| self.policies.gate(name));
        of_policies.chain(self.deliveries.iter().filter_map(|delivery| delivery.gate.as_ref()))
    }

    /// A lower bound on how many objects a cluster would lose, given the number of `objects` that it has. Returns
    /// `None` while the hub does not know how many objects are wanted there.
    pub fn least_loss(self, cluster: &ClusterName, objects: u64) -> Option<u64> {
        let objects = usize::try_from(objects).unwrap_or(usize::MAX);
        let of_policies = self.policies.wanted_objects(cluster, objects, self.fleet.placements)?;
        if of_policies >= objects {
            return Some(0);
        }
        Some(objects.saturating_sub(of_policies + self.deliveries.wanted_objects(cluster)?) as u64)
    }

    /// The owners whose content for the cluster is still being prepared, and may turn out to include an object that
    /// another owner has dropped. A policy is never among them, as it reserves everything while its content is
    /// prepared.
    pub fn takers(self, cluster: &ClusterName) -> impl Iterator<Item = &'a DeliveryId> + use<'a> {
        self.deliveries.under_way_on(cluster)
    }

    /// The watches, besides those of the control kinds, in which a change can make an owner want something on these
    /// clusters.
    pub fn watches_behind<'c>(self, clusters: impl Iterator<Item = &'c ClusterName>) -> Vec<Watched> {
        let mut watches = vec![OptionalWatch::Namespaces];
        for facade in self.facades.iter() {
            watches.extend([
                OptionalWatch::Instances(facade.name.clone()),
                OptionalWatch::Crd(facade.name.clone()),
            ]);
        }
        let deliveries = clusters.flat_map(|cluster| self.deliveries.states().on(cluster));
        for namespace in BTreeSet::from_iter(deliveries.map(|(id, _)| id.namespace())) {
            let kinds = [ValuesKind::ConfigMap, ValuesKind::Secret];
            watches.extend(kinds.map(|kind| OptionalWatch::Configs(kind, namespace.into())));
        }
        let workloads = self.policies.watched_kinds().cloned().map(Watched::Workload);
        watches.into_iter().map(Watched::Optional).chain(workloads).collect()
    }

    /// When the hub saw the edit that led to this content of a unit. Returns `None` if the owner has a rollout, or if
    /// it selected the cluster only after the edit, as the time since the edit then says nothing about the speed of
    /// delivery.
    pub fn edited_at(self, unit: &UnitId, cluster: &ClusterName, content: Digest) -> Option<Instant> {
        let owner = OwnerId::of_unit(unit).filter(|owner| self.gate(owner).is_none())?;
        let edit = match &owner {
            OwnerId::Binding(name) => self.policies.last_edit(name, cluster)?,
            OwnerId::Delivery(id) => self.deliveries.last_edit(id, unit, cluster)?,
        };
        (edit.digest == content && self.fleet.arrived_at(&owner, cluster)? <= edit.seen_at)
            .then_some(edit.seen_at)
    }

    /// The `apiVersion` in which the hub serves a kind, or only its group if it does not.
    pub fn api_version(self, kind: &GroupKind) -> String {
        let known = self.policies.resolver().catalog().kinds.get(kind);
        known.map_or_else(|| kind.group().into(), |known| known.served.resource.api_version())
    }
}
