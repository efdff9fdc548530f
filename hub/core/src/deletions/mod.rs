//! The permits that agents need for their removals. A removal is permitted once the hub's caches have caught up, the
//! hub is known to be still installed, and the deletion brake finds that not too much would be removed.

mod brake;
mod catch_up;

use std::{
    collections::BTreeSet,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use spokesync_api::names::{ClusterName, annotation};

pub use self::brake::Account;
use self::{
    brake::{Brake, Circumstances, GATHER, Ruling},
    catch_up::CatchUp,
};
use crate::{
    assignments::Assignments,
    clusters::{ClusterChanges, ClusterEvent, ClusterState, Clusters, Link},
    effects::{Action, CatchUpFor, Effects},
    model::{AssignmentChanges, Settings},
};

/// How soon removals that could not be decided yet are looked at again.
const RETRY: Duration = Duration::from_millis(250);

pub struct Deletions {
    settings: Arc<Settings>,
    brake: Brake,
    catch_up: CatchUp,
    review: Review,
    changes: DeletionChanges,
}

#[derive(Default)]
pub struct DeletionChanges {
    /// The clusters that have a new permit, or for which a hold on removals has begun, changed or ended.
    pub ruled: BTreeSet<ClusterName>,
    /// The clusters whose removals have begun or ceased to wait for longer than is usual.
    pub delayed: BTreeSet<ClusterName>,
}

#[derive(Clone, Copy, PartialEq)]
enum Review {
    Idle,
    Due(Instant),
    /// `Action::CheckInstallation` is under way.
    Checking,
    /// The hub is still installed, so the next poll decides.
    Checked,
}

impl Deletions {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            brake: Brake::new(settings.deletion_brake),
            settings,
            catch_up: CatchUp::default(),
            review: Review::Idle,
            changes: DeletionChanges::default(),
        }
    }

    pub fn account(&self, cluster: &ClusterName) -> Option<&Account> {
        self.brake.account(cluster)
    }

    /// Why the cluster's removals wait for longer than is usual.
    pub fn delay(&self, cluster: &ClusterName) -> Option<String> {
        self.catch_up.delay(cluster)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let review = if let Review::Due(at) = self.review { Some(at) } else { None };
        review.into_iter().chain(self.catch_up.next_timer()).min()
    }

    /// Asks the shell to check that the hub's CRDs are still installed. Deleting the CRD of policies deletes every
    /// policy. That is an uninstall, which must not withdraw workloads, and a watch might show the difference too late.
    pub fn check_installation(&mut self, fx: &mut Effects) {
        if self.review != Review::Checking {
            self.review = Review::Checking;
            fx.act(Action::CheckInstallation);
        }
    }

    pub fn confirm_installation(&mut self, fx: &Effects) {
        self.review = if fx.is_warm() { Review::Checked } else { Review::Idle };
    }

    pub fn finish_round(&mut self, result: Result<(), String>, now: Instant) {
        if result.is_err() {
            self.schedule_review(now);
        }
        self.changes.delayed.extend(self.catch_up.finish_round(result));
    }

    fn schedule_review(&mut self, now: Instant) {
        if self.review == Review::Idle {
            self.review = Review::Due(now + GATHER);
        }
    }

    pub fn sync(
        &mut self,
        (assignments, assignment_changes): (Assignments<'_>, &AssignmentChanges),
        cluster_changes: &ClusterChanges,
        fx: &mut Effects,
    ) -> DeletionChanges {
        let has_news = self.follow_clusters(assignments.clusters(), cluster_changes, fx.now());
        if self.review == Review::Checked {
            self.decide(assignments, fx);
        }
        if has_news
            || self.review == Review::Idle && assignment_changes.may_remove && self.brake.has_absentees()
        {
            self.schedule_review(fx.now());
        }
        if fx.is_warm() {
            let progress = self.catch_up.follow_takers(
                assignments,
                &assignment_changes.statuses,
                &self.settings,
                fx.now(),
            );
            self.changes.delayed.extend(progress.delayed);
            for (cluster, serial) in &progress.cleared {
                self.brake.clear(cluster, *serial);
            }
            if progress.has_ended_a_round || !progress.cleared.is_empty() {
                self.check_installation(fx);
            }
            if matches!(self.review, Review::Due(at) if at <= fx.now()) {
                self.start_review(assignments, fx);
            }
        }
        mem::take(&mut self.changes)
    }

    /// Passes the clusters' events on to the brake. Returns whether there is something new to decide.
    fn follow_clusters(&mut self, clusters: &Clusters, changes: &ClusterChanges, now: Instant) -> bool {
        let mut has_news = false;
        for (name, event) in &changes.events {
            match event {
                ClusterEvent::Joined { objects, held } => {
                    self.brake.open_account(name, *objects, held.clone())
                }
                ClusterEvent::Left => self.brake.close_account(name),
                ClusterEvent::Connected | ClusterEvent::Disconnected => self.brake.forget_stream(name),
                ClusterEvent::Counted(report) => {
                    has_news |= self.brake.record(name, report.clone(), now);
                    continue;
                }
                _ => continue,
            }
            self.catch_up.forget_stream(name);
        }
        let is_confirmed = |name: &ClusterName| {
            let held = self.brake.account(name).and_then(|account| account.held.as_ref());
            held.is_some_and(|held| clusters.annotation(name, annotation::CONFIRM) == Some(&held.id))
        };
        has_news || changes.observed.iter().any(is_confirmed)
    }

    /// Starts a round of catching up if some removals need one, and otherwise checks the installation at once. The end
    /// of a round leads to that check too.
    fn start_review(&mut self, assignments: Assignments<'_>, fx: &mut Effects) {
        match self.catch_up.start_round(&self.brake, assignments) {
            Some(probes) => {
                self.review = Review::Idle;
                fx.act(Action::CatchUp(CatchUpFor::Removals, probes));
            }
            None => self.check_installation(fx),
        }
    }

    fn decide(&mut self, assignments: Assignments<'_>, fx: &mut Effects) {
        let is_unheard = |(name, cluster): (&ClusterName, &ClusterState)| {
            cluster.link != Link::Disconnected
                && self.brake.account(name).is_some_and(|account| !account.has_reported())
        };
        let awaits_clusters = fx.in_grace() && assignments.clusters().iter().any(is_unheard);
        let (rulings, is_undecided) =
            self.brake.decide(&BrakeFacts { assignments, awaits_clusters }, fx.now());
        let needs_a_round = self.catch_up.uncovered(&self.brake).next().is_some();
        self.review =
            if is_undecided || needs_a_round { Review::Due(fx.now() + RETRY) } else { Review::Idle };
        for (cluster, ruling) in rulings {
            match ruling {
                Ruling::Permitted { confirmed: true } => {
                    fx.act(Action::Audit(cluster.clone(), "deletions confirmed"))
                }
                Ruling::Held => fx.act(Action::Audit(cluster.clone(), "deletions held")),
                Ruling::Permitted { confirmed: false } | Ruling::Lifted => {}
            }
            self.changes.ruled.insert(cluster);
        }
    }
}

struct BrakeFacts<'a> {
    assignments: Assignments<'a>,
    awaits_clusters: bool,
}

impl Circumstances for BrakeFacts<'_> {
    fn confirmed(&self, cluster: &ClusterName) -> Option<&str> {
        self.assignments.clusters().annotation(cluster, annotation::CONFIRM)
    }

    fn loss_in_absence(&self, cluster: &ClusterName, objects: u64) -> Option<u64> {
        self.assignments.least_loss(cluster, objects)
    }

    fn awaits_clusters(&self) -> bool {
        self.awaits_clusters
    }
}
