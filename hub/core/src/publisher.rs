//! Hands each connected cluster its desired state whenever that may have changed. A stream sends only what differs.

use std::{collections::BTreeSet, mem, sync::Arc};

use spokesync_api::names::ClusterName;
use spokesync_proto::wire::Orders;

use crate::{
    assignments::Assignments,
    clusters::ClusterChanges,
    deletions::{DeletionChanges, Deletions},
    effects::{Action, Effects},
    model::{AssignmentChanges, Settings},
};

pub struct Publisher {
    settings: Arc<Settings>,
    outdated: BTreeSet<ClusterName>,
}

impl Publisher {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, outdated: BTreeSet::new() }
    }

    pub fn sync(
        &mut self,
        (assignments, assignment_changes): (Assignments<'_>, &AssignmentChanges),
        cluster_changes: &ClusterChanges,
        (deletions, deletion_changes): (&Deletions, &DeletionChanges),
        fx: &mut Effects,
    ) {
        for changed in [
            &assignment_changes.desired,
            &cluster_changes.linked,
            &cluster_changes.described,
            &deletion_changes.ruled,
        ] {
            self.outdated.append(&mut changed.clone());
        }
        // An incomplete desired state would withdraw the units that are missing from it.
        if !fx.is_warm() {
            return;
        }
        let clusters = assignments.clusters();
        for name in mem::take(&mut self.outdated) {
            let Some(cluster) = clusters.get(&name).filter(|cluster| cluster.is_connected()) else {
                continue;
            };
            // A cluster that has joined again may lack some of its labels. The ID of its first join is part of
            // `installation`, so that the brake distrusts its removals as it does after the hub is reinstalled.
            let first_join = &cluster.description.first_join;
            let orders = Orders {
                suspended: cluster.description.is_suspended,
                permit: deletions.account(&name).map_or(0, |account| account.permit),
                installation: format!("{}{first_join}", self.settings.installation),
            };
            let desired = assignments.desired_state(&name);
            fx.act(Action::Publish(name, desired, orders));
        }
    }
}
