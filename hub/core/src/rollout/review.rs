//! From an owner's clusters and their reports to its next `status.rollout`.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use spokesync_api::{RolloutStatus, names::ClusterName};
use spokesync_proto::{Digest, UnitId, wire::unit_report::Reversion};

use super::{
    decider::{Candidate, DecisionInput, Eligibility},
    decision::{decide, undecided},
    gate::{fingerprint, joint_digest},
    strategy::Strategy,
};
use crate::{
    clusters::{ClusterChanges, ClusterState, Link},
    effects::Effects,
    model::{OwnerId, Status, UnitReport, WriteKey},
    placement::{Fleet, Placements},
    queue::{Size, Urgency},
};

/// How long a cluster that has just connected, or has just been selected, may take to report what it has.
const TIME_TO_REPORT: Duration = Duration::from_secs(30);
/// How soon a rollout is decided again while it waits for a cluster's first report, or for a render.
const RECHECK: Duration = Duration::from_secs(1);
/// The longest wait for a decision that depends on the time. Timers count elapsed time, but the decision reads the wall
/// clock, which can be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(300);

/// An owner with a rollout.
pub struct RolloutInput<'a> {
    pub owner: OwnerId,
    pub strategy: &'a Strategy,
    pub stored: Option<&'a RolloutStatus>,
    /// The value of the owner's `reconcile-at` annotation. A new value asks for a retry.
    pub request: String,
    /// The digest of all that the owner's content is made from. It is `None` while some of that cannot be had.
    pub revision: Option<Digest>,
    /// The owner's clusters, in the order of their names.
    pub destinations: Vec<RolloutDestination<'a>>,
}

pub struct RolloutDestination<'a> {
    pub name: &'a ClusterName,
    pub units: Vec<&'a UnitId>,
    pub target: Target,
    /// The target can change without an edit. See `Candidate::is_en_route`.
    pub is_en_route: bool,
    /// Any other reason why the owner's units cannot change on this cluster.
    pub obstacle: Option<&'static str>,
}

/// All that an owner wants on one cluster, as a rollout sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Known(Digest),
    /// The content is being fetched or rendered.
    Pending,
    /// The content cannot be rendered until the cluster has reported its facts.
    AwaitsFacts,
    Failed,
}

impl Target {
    pub fn digest(self) -> Option<Digest> {
        if let Self::Known(digest) = self { Some(digest) } else { None }
    }
}

/// Asks for a new decision on each rollout that the clusters' changes may let go on. `has_rollout` says whether an
/// owner has a rollout.
pub fn request_decisions(
    changes: &ClusterChanges,
    placements: &Placements,
    has_rollout: impl Fn(&OwnerId) -> bool,
    fx: &mut Effects,
) {
    let clusters = changes.described.iter().chain(&changes.linked).chain(&changes.reconfigured);
    let on_clusters = clusters.flat_map(|cluster| placements.on(cluster).cloned());
    let reported = changes.units.iter().filter_map(|(_, unit)| OwnerId::of_unit(unit));
    for owner in BTreeSet::from_iter(on_clusters.chain(reported).filter(has_rollout)) {
        let size = Size { reporters: placements.of(&owner).selected.len(), ..Size::default() };
        fx.request_sized_write(WriteKey::of_owner(&owner), Urgency::Rollout, size);
    }
}

impl RolloutInput<'_> {
    /// Returns what `status.rollout` is to be, and sets a timer for when the passing of time alone may change that.
    pub fn review(&self, fleet: Fleet<'_>, salt: &str, fx: &mut Effects) -> Option<RolloutStatus> {
        let (status, pause) = self.decide(fleet, salt, fx);
        if let Some(pause) = pause {
            let at = fx.now() + pause.min(LONGEST_SLEEP);
            fx.writes_mut().wake_at(&WriteKey::of_owner(&self.owner), at);
        }
        status
    }

    fn decide(
        &self,
        fleet: Fleet<'_>,
        salt: &str,
        fx: &Effects,
    ) -> (Option<RolloutStatus>, Option<Duration>) {
        let now = fx.wall();
        let closed_until = self.strategy.closed_until(now);
        let mut candidates = Vec::with_capacity(self.destinations.len());
        for destination in &self.destinations {
            let Some(cluster) = fleet.clusters.get(destination.name) else { continue };
            let arrived_at = fleet.arrived_at(&self.owner, destination.name);
            let is_new = arrived_at.is_some_and(|at| fx.now() < at + TIME_TO_REPORT);
            let candidate =
                destination.candidate(cluster, self.strategy, is_new, closed_until(cluster.labels()), salt);
            // After a restart, a cluster that is about to come back must be neither skipped nor failed.
            let is_awaited = fx.in_grace() && candidate.eligibility == Eligibility::Unheard;
            if is_awaited || destination.target == Target::Pending {
                return (self.stored.map(undecided), Some(RECHECK));
            }
            candidates.push(candidate);
        }
        let revision = self.revision.map(|revision| fingerprint(revision, salt));
        let input = DecisionInput {
            strategy: self.strategy,
            revision: revision.as_deref(),
            request: &self.request,
            clusters: &candidates,
            now,
        };
        let decision = decide(self.stored, &input);
        let mut pauses = Vec::from_iter(decision.review_at.map(|at| at.duration_since(now).unsigned_abs()));
        if candidates.iter().any(|candidate| candidate.eligibility == Eligibility::Unheard) {
            pauses.push(RECHECK);
        }
        (Some(decision.status), pauses.into_iter().min())
    }
}

impl<'a> RolloutDestination<'a> {
    /// Describes the cluster for the decision. `is_new` says that the cluster has only just connected, or has only just
    /// been selected.
    fn candidate(
        &self,
        cluster: &ClusterState,
        strategy: &Strategy,
        is_new: bool,
        closed_until: Option<Timestamp>,
        salt: &str,
    ) -> Candidate<'a> {
        let is_connected = cluster.is_connected();
        // `reports`, `fresh`, `content` and `healthy_since` are each `None` unless they cover all of the units.
        let reports: Option<Vec<&UnitReport>> =
            self.units.iter().map(|unit| cluster.units.get(*unit)).collect();
        let fresh =
            reports.as_ref().filter(|reports| is_connected && reports.iter().all(|report| report.is_fresh));
        let content =
            reports.as_ref().map(|reports| joint_digest(reports.iter().map(|report| report.digest)));
        let healthy_since: Option<Vec<_>> =
            fresh.and_then(|reports| reports.iter().map(|report| report.healthy_since).collect());
        let ailing = fresh.into_iter().flatten().copied().find(|report| !report.is_healthy());

        let is_about_to_report =
            is_connected && is_new && (fresh.is_none() || self.target == Target::AwaitsFacts);
        let eligibility = if cluster.link == Link::Expected || is_about_to_report {
            Eligibility::Unheard
        } else if let Some(why) = self.absence(cluster) {
            Eligibility::Away(why)
        } else if let Some(opening) = closed_until
            // A cluster that has nothing yet has nothing to disturb.
            && content != Some(Digest::default())
        {
            Eligibility::ClosedUntil(opening)
        } else if ailing.is_some_and(UnitReport::is_unhealthy) {
            Eligibility::Unhealthy
        } else {
            Eligibility::Ready
        };
        let last_reports = || reports.iter().flatten();
        let left_healthy = fresh.is_none() && last_reports().all(|report| report.is_healthy());
        Candidate {
            name: self.name.as_str(),
            step: strategy.step_of(cluster.labels()),
            lost_at: if left_healthy { cluster.lost_at } else { None },
            is_en_route: self.is_en_route,
            target: self.target.digest().map(|target| fingerprint(target, salt)),
            content: content.map(|content| fingerprint(content, salt)),
            healthy_since: healthy_since.map(|times| times.into_iter().max().unwrap_or_default()),
            unhealthy_reason: match ailing {
                Some(report) => Status::of_report(Some(report), true).message,
                None if is_connected => "it has not confirmed the revision".into(),
                None => "it is not connected".into(),
            },
            eligibility,
            reversion: last_reports().map(|report| report.reversion).max().unwrap_or(Reversion::NotAsked),
        }
    }

    /// Why the cluster cannot take its turn, if it cannot.
    fn absence(&self, cluster: &ClusterState) -> Option<&'static str> {
        if !cluster.is_connected() {
            Some("is not connected")
        } else if cluster.is_suspended() {
            Some("is suspended")
        } else if self.target.digest().is_none() {
            Some("has no content, for an error on the hub")
        } else {
            self.obstacle
        }
    }
}
