//! When the deletion brake is consulted, and what follows from its rulings.

use std::{collections::BTreeSet, time::Duration};

use spokesync_api::{
    UnitState,
    names::{ClusterName, annotation},
};

use super::{Action, Hub, WriteKey};
use crate::{
    brake::{Brake, Circumstances, GATHER, Ruling},
    fleet::Link,
};

/// How soon removals that could not be decided yet are looked at again.
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Review {
    #[default]
    Idle,
    Due(std::time::Instant),
    /// `Action::CheckInstallation` is under way.
    Checking,
}

impl Hub {
    pub(super) fn review_deletions(&mut self) {
        if self.review == Review::Idle {
            self.review = Review::Due(self.now.instant + GATHER);
        }
    }

    /// The end of a round of catching up leads to the check too.
    pub(super) fn start_review(&mut self) {
        if self.catch_up_for_removals() {
            self.review = Review::Idle;
        } else {
            self.check_installation();
        }
    }

    /// Deleting the CRD of policies deletes every policy. That is an uninstall, not a withdrawal,
    /// and a watch could tell the two apart too late.
    pub(super) fn check_installation(&mut self) {
        if self.review != Review::Checking {
            self.review = Review::Checking;
            self.actions.push(Action::CheckInstallation);
        }
    }

    pub(super) fn decide_deletions(&mut self) {
        self.review = Review::Idle;
        if !self.is_warm() {
            return;
        }
        let mut brake = std::mem::replace(&mut self.brake, Brake::new(0));
        let is_unheard = |name| brake.account(name).is_some_and(|account| !account.has_reported());
        let mut members = self.fleet.members.iter();
        let awaits_clusters =
            self.in_grace() && members.any(|(name, m)| m.link != Link::Disconnected && is_unheard(name));
        let (rulings, is_undecided) = brake.decide(&Facts { hub: self, awaits_clusters }, self.now.instant);
        self.brake = brake;
        if is_undecided || self.needs_catch_up() {
            self.review = Review::Due(self.now.instant + RETRY);
        }
        for (cluster, ruling) in rulings {
            match ruling {
                Ruling::Permitted { confirmed: true } => {
                    self.actions.push(Action::Audit(cluster.clone(), "deletions confirmed"))
                }
                Ruling::Held => self.actions.push(Action::Audit(cluster.clone(), "deletions held")),
                Ruling::Permitted { confirmed: false } | Ruling::Lifted => {}
            }
            self.pending.pictures.insert(cluster.clone());
            self.pacer.mark(WriteKey::Cluster(cluster), self.now.instant);
        }
    }
}

struct Facts<'a> {
    hub: &'a Hub,
    awaits_clusters: bool,
}

impl Circumstances for Facts<'_> {
    fn confirmed(&self, cluster: &ClusterName) -> Option<&str> {
        self.hub.clusters.get(cluster.as_str())?.annotations.get(annotation::CONFIRM).map(String::as_str)
    }

    fn loss_in_absence(&self, cluster: &ClusterName, objects: u64) -> Option<u64> {
        let Hub { resolver, units, .. } = self.hub;
        let mut wanted = BTreeSet::new();
        for name in resolver.bindings_to(cluster) {
            let placement =
                resolver.placement(name).filter(|_| units.get(name).is_some_and(|unit| !unit.loading))?;
            // Most clusters end here.
            if placement.objects.len() as u64 >= objects {
                return Some(0);
            }
            wanted.extend(placement.objects.keys());
        }
        // A component that has not been rendered for it may want any number.
        let lines =
            self.hub.deliveries.lines_of(cluster).filter(|line| line.outlook.state != UnitState::Deleting);
        let rendered: Option<usize> = lines.map(|line| line.digest.map(|_| line.objects)).sum();
        Some(objects.saturating_sub((wanted.len() + rendered?) as u64))
    }

    fn awaits_clusters(&self) -> bool {
        self.awaits_clusters
    }
}
