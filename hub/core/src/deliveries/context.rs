//! All the inputs for evaluating one Delivery on one cluster.

use std::collections::BTreeSet;

use spokesync_api::{UnitState, names::ClusterName};
use spokesync_proto::{UnitId, wire::Terms};
use spokesync_runtime::Labels;

use super::{
    compiled::CompiledDelivery,
    on_cluster::{ClusterDelivery, ComponentState},
};
use crate::{
    clusters::ClusterState,
    model::{DeliveryId, Match, Now, Status},
    packages::Packages,
    rollout::{RolloutGate, StepRules},
    tenants::TenantAccess,
};

pub struct ClusterContext<'a> {
    /// The Delivery, at the revision that the cluster is to get.
    pub delivery: &'a CompiledDelivery,
    /// Why the earlier revision that the cluster is to get is not at hand, if it is not.
    pub missing_replay: Option<Status>,
    /// See `CompiledDelivery::has_finalizer`.
    pub has_finalizer: bool,
    pub gate: Option<&'a RolloutGate>,
    /// The cluster's step in the rollout.
    pub step: Option<&'a StepRules>,
    pub name: &'a ClusterName,
    pub cluster: &'a ClusterState,
    pub annotations: &'a Labels,
    /// Whether the Delivery's selectors match the cluster.
    pub matched: Match,
    pub access: TenantAccess<'a>,
    pub packages: &'a Packages,
    /// The result of the last evaluation.
    pub earlier: Option<&'a ClusterDelivery>,
    /// The name of a Delivery that this one depends on, and that is not ready on the cluster.
    pub unmet: Option<String>,
    /// While this Delivery is being deleted, a Delivery that depends on it and so blocks the deletion.
    pub dependant: Option<&'a DeliveryId>,
    /// The salt for digests that are shown, which keeps them from giving away anything of a Secret.
    pub salt: &'a str,
    pub now: Now,
}

impl ClusterContext<'_> {
    /// Whether the cluster's agent speaks at least this protocol version. A cluster that has yet to connect counts as
    /// having the newest agent.
    pub fn speaks(&self, protocol_version: u32) -> bool {
        self.cluster.holdings.is_none() || self.cluster.agent.protocol_version >= protocol_version
    }

    pub fn terms(&self, is_suspended: bool) -> Terms {
        self.delivery.terms(&self.access, is_suspended)
    }

    pub fn earlier_component(&self, unit: &UnitId) -> Option<&ComponentState> {
        self.earlier?.component(unit)
    }

    /// The Delivery's units that the cluster has reported, or that are on their way to the cluster.
    pub fn present_units(&self) -> BTreeSet<UnitId> {
        let mut units =
            BTreeSet::from_iter(self.cluster.holdings_of(&self.delivery.id).map(|(unit, _)| unit.clone()));
        if let Some(earlier) = self.earlier {
            let is_sent = |component: &&ComponentState| {
                earlier.directives.contains_key(&component.unit)
                    && component.status.state != UnitState::Deleting
            };
            units.extend(earlier.components.iter().filter(is_sent).map(|component| component.unit.clone()));
        }
        units
    }
}
