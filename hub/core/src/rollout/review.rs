//! From an owner's clusters and their reports to its next `status.rollout`.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use spokesync_api::{History, Reason, RolloutStatus, names::ClusterName};
use spokesync_proto::{Digest, UnitId, wire::unit_report::Reversion};

use super::{
    decider::{Candidate, DecisionInput, Eligibility},
    decision::{decide, undecided},
    gate::{admission_of, fingerprint, joint_digest},
    strategy::Strategy,
    trials::{Trial, Trials},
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
/// How many clusters with the old revision are asked for a check's baseline.
const BASELINE_CLUSTERS: usize = 3;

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
    /// The history that is written along with the rollout.
    pub history: &'a History,
    /// The number of the revision that the targets are made from, if that is in the history.
    pub in_effect: Option<i64>,
    pub is_undo: bool,
    /// The user as whom a check asks a cluster, or `None` if it may not ask that cluster.
    pub identity: &'a dyn Fn(&ClusterState) -> Option<String>,
}

pub struct RolloutDestination<'a> {
    pub name: &'a ClusterName,
    pub units: Vec<&'a UnitId>,
    pub target: Target,
    /// The target can change without an edit. See `Candidate::is_en_route`.
    pub is_en_route: bool,
    /// Any other reason why the owner's units cannot change on this cluster.
    pub obstacle: Option<&'static str>,
    /// The stored rollout lists the cluster as a newcomer, and `target` is that of its revision.
    pub is_a_newcomer: bool,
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
    pub fn review(
        &self,
        fleet: Fleet<'_>,
        salt: &str,
        trials: &mut Trials,
        fx: &mut Effects,
    ) -> Option<RolloutStatus> {
        let (status, pause) = self.decide(fleet, salt, trials, fx);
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
        trials: &mut Trials,
        fx: &Effects,
    ) -> (Option<RolloutStatus>, Option<Duration>) {
        let now = fx.wall();
        let strategy = if self.is_undo { &self.strategy.for_undo() } else { self.strategy };
        let closed_until = strategy.closed_until(now);
        let mut candidates = Vec::with_capacity(self.destinations.len());
        for destination in &self.destinations {
            let Some(cluster) = fleet.clusters.get(destination.name) else { continue };
            let arrived_at = fleet.arrived_at(&self.owner, destination.name);
            let is_new = arrived_at.is_some_and(|at| fx.now() < at + TIME_TO_REPORT);
            let candidate = Candidate {
                trial: trials.get(&self.owner, destination.name),
                ..destination.candidate(cluster, strategy, is_new, closed_until(cluster.labels()), salt)
            };
            // After a restart, a cluster that is about to come back must be neither skipped nor failed.
            let is_awaited = fx.in_grace() && candidate.eligibility == Eligibility::Unheard;
            if is_awaited || destination.target == Target::Pending && !destination.is_a_newcomer {
                return (self.stored.map(undecided), Some(RECHECK));
            }
            candidates.push(candidate);
        }
        let revision = self.revision.map(|revision| fingerprint(revision, salt));
        let input = DecisionInput {
            strategy,
            history: &self.history.revisions,
            in_effect: self.in_effect.and_then(|number| self.history.get(number)),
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
        let next_trials = self.trials(&decision.on_trial, &decision.status, &input, fleet);
        trials.replace(&self.owner, next_trials, fx.now());
        (Some(decision.status), pauses.into_iter().min())
    }

    /// The trials of the clusters that are named in `on_trial`.
    fn trials(
        &self,
        on_trial: &[String],
        status: &RolloutStatus,
        input: &DecisionInput<'_>,
        fleet: Fleet<'_>,
    ) -> Vec<Trial> {
        if on_trial.is_empty() {
            return Vec::new();
        }
        let askable = |name: &str| {
            let name: ClusterName = name.parse().ok()?;
            let identity = (self.identity)(fleet.clusters.get(&name)?)?;
            Some((name, identity))
        };
        let runs_the_old_revision = |cluster: &&Candidate<'_>| {
            cluster.healthy_since.is_some()
                && cluster.content != cluster.target
                && !cluster.lacks_content
                && admission_of(status, cluster.name).is_none()
        };
        let old = Vec::from_iter(input.clusters.iter().filter(runs_the_old_revision));
        // The clusters on trial take turns among the old ones, so that no Prometheus gets all the queries.
        let mut turns = old.iter().cycle();
        let trial = |name: &String| {
            let admission = admission_of(status, name)?;
            let index = input.clusters.binary_search_by_key(&name.as_str(), |cluster| cluster.name).ok()?;
            let baseline = turns.by_ref().take(old.len().min(BASELINE_CLUSTERS));
            Some(Trial {
                turn: (admission.content.clone(), admission.since.clone()),
                progress: admission.checks.clone(),
                causes: Default::default(),
                queries: input.strategy.steps[input.clusters[index].step].queries.clone(),
                subject: askable(name)?,
                baseline: baseline.filter_map(|cluster| askable(cluster.name)).collect(),
            })
        };
        on_trial.iter().filter_map(trial).collect()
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
        let is_empty = fresh.is_some() && content == Some(Digest::default());
        let is_done =
            !is_empty && content == self.target.digest() && healthy_since.is_some() && !self.is_en_route;
        // A newcomer waits for the rollout's own target, which is not worked out for it.
        let target = if self.is_a_newcomer { Some(Digest::of("newcomer")) } else { self.target.digest() };
        let failed_hook = |report: &&UnitReport| report.faults().any(|reason| *reason == Reason::HookFailed);
        Candidate {
            name: self.name.as_str(),
            is_a_newcomer: self.is_a_newcomer,
            lacks_content: if self.is_a_newcomer { !is_done } else { is_empty && content != target },
            has_failed_hook: fresh.into_iter().flatten().any(failed_hook),
            trial: None,
            step: strategy.step_of(cluster.labels()),
            lost_at: if left_healthy { cluster.lost_at } else { None },
            is_en_route: self.is_en_route,
            target: target.map(|target| fingerprint(target, salt)),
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
