//! All that decides what one Delivery is to one cluster.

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
    model::{DeliveryId, Match, Now},
    packages::Packages,
    tenants::TenantAccess,
};

pub struct ClusterContext<'a> {
    pub delivery: &'a CompiledDelivery,
    pub name: &'a ClusterName,
    pub cluster: &'a ClusterState,
    pub annotations: &'a Labels,
    /// What the Delivery's selectors make of the cluster.
    pub matched: Match,
    pub access: TenantAccess<'a>,
    pub packages: &'a Packages,
    /// The result of the last evaluation.
    pub earlier: Option<&'a ClusterDelivery>,
    /// Names a Delivery that this one depends on, and that is not ready there.
    pub unmet: Option<String>,
    /// What depends on this Delivery, while that is being deleted.
    pub dependant: Option<&'a DeliveryId>,
    /// Keeps a digest from giving away anything of a Secret.
    pub salt: &'a str,
    pub now: Now,
}

impl ClusterContext<'_> {
    /// A cluster that has yet to connect counts as having the newest agent.
    pub fn speaks(&self, protocol_version: u32) -> bool {
        self.cluster.holdings.is_none() || self.cluster.agent.protocol_version >= protocol_version
    }

    pub fn terms(&self, is_suspended: bool) -> Terms {
        self.delivery.terms(&self.access, is_suspended)
    }

    pub fn earlier_component(&self, unit: &UnitId) -> Option<&ComponentState> {
        self.earlier?.component(unit)
    }

    /// The units that the cluster has reported, and those that are on their way there.
    pub fn present_units(&self) -> BTreeSet<UnitId> {
        let mut units =
            BTreeSet::from_iter(self.cluster.holdings_of(&self.delivery.id).map(|(unit, _)| unit.clone()));
        if let Some(earlier) = self.earlier {
            let is_sent = |own: &&ComponentState| {
                earlier.directives.contains_key(&own.unit) && own.status.state != UnitState::Deleting
            };
            units.extend(earlier.components.iter().filter(is_sent).map(|component| component.unit.clone()));
        }
        units
    }
}
