//! The status of a Package.

use jiff::Timestamp;
use spokesync_api::{Condition, PackageStatus, Reason, UnitState};
use spokesync_proto::{UnitId, wire::Holding};

use super::{package::Package, pins::PackageRecord, upgrade_path::version_label};
use crate::{
    clusters::{Clusters, Link},
    model::{DeliveryId, Status},
};

pub struct PackageFacts<'a> {
    pub package: Option<&'a Package>,
    /// Why the hub does not serve the Package's namespace, if it does not.
    pub unserved: Option<Status>,
    /// While the Package is being deleted, a description of the user that blocks the deletion.
    pub user: Option<String>,
    /// The Packages that this one can be upgraded to, or `None` while they are not known.
    pub upgrades: Option<Vec<String>>,
}

impl PackageFacts<'_> {
    /// Works out the Package's status, or returns `None` while the stored status is to stay.
    pub fn status(self, record: &PackageRecord, now: Timestamp) -> Option<PackageStatus> {
        let stored = record.status.clone().unwrap_or_default();
        let status = match (self.unserved.or_else(|| self.package?.obstacle.clone()), self.user) {
            (Some(obstacle), _) => obstacle,
            (None, Some(user)) => {
                Status::ready(Reason::InUse, format!("it is deleted once it is unused; {user}"))
            }
            (None, None) => Status::ready(Reason::Pinned, "its content is fixed"),
        };
        // A fetch that only repeats an earlier one, as after a restart, does not change the status until it has ended.
        if status.state == UnitState::Pending && Condition::holds(&stored.conditions, "Ready") {
            return None;
        }
        let is_stalled = matches!(
            status.reason,
            Reason::InvalidSpec | Reason::DuplicateVersion | Reason::NamespaceNotServed
        );
        let stages = self.package.map(|package| &package.stages).filter(|stages| !stages.is_empty());
        Some(PackageStatus {
            observed_generation: record.generation,
            last_handled_reconcile_at: record.reconcile_at(),
            conditions: status.conditions(is_stalled, &stored.conditions, now),
            stages: stages.cloned().unwrap_or(stored.stages),
            available_upgrades: self.upgrades.unwrap_or(stored.available_upgrades),
        })
    }
}

/// A message that says which cluster may have the Package, if any may. Agents know a Package only by its family and
/// version.
pub fn holder_of(package: &Package, namespace: &str, is_system: bool, clusters: &Clusters) -> Option<String> {
    if package.obstacle.as_ref().is_some_and(|obstacle| obstacle.reason == Reason::DuplicateVersion) {
        return None;
    }
    let version = version_label(&package.spec);
    let is_of_the_package = |(unit, holding): (&UnitId, &Holding)| {
        (holding.package == version || holding.ready_package == version)
            && (is_system || DeliveryId::of_unit(unit).is_some_and(|owner| owner.namespace() == namespace))
    };
    let (name, _) = clusters.iter().find(|(_, cluster)| {
        cluster.link == Link::Expected || cluster.all_holdings().any(is_of_the_package)
    })?;
    // The message must not give a cluster's name away to a tenant.
    Some(if is_system { format!("cluster {name} may have it") } else { "a cluster may have it".into() })
}
