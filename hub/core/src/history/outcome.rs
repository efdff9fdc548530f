//! Which clusters have which revision, and what has come of the revision that is in effect.

use spokesync_api::{
    History, Reason, RevisionResult, RolloutState, RolloutStatus, UnitState, names::ClusterName,
};

use super::plan::Course;
use crate::{
    clusters::{ClusterState, Link},
    model::Assignment,
    rollout::number_of,
};

const NAMED_CLUSTERS: usize = 5;

/// How an owner stands on one of its clusters.
pub struct ClusterStanding<'a> {
    pub(super) name: &'a ClusterName,
    /// The cluster has confirmed all that it is to have.
    pub(super) has_target: bool,
    /// The revision with which each unit's content came, as the agent names it.
    pub(super) reported: Vec<u64>,
    pub(super) state: UnitState,
    /// The cluster is disconnected or suspended, so no revision waits for it.
    pub(super) is_away: bool,
    /// The hub is about to know more of the cluster.
    pub(super) is_unclear: bool,
}

impl<'a> ClusterStanding<'a> {
    pub fn new<'b>(
        name: &'a ClusterName,
        cluster: &ClusterState,
        assignments: impl Iterator<Item = Assignment<'b>>,
        in_grace: bool,
    ) -> Self {
        let mut standing = Self {
            name,
            has_target: true,
            reported: Vec::new(),
            state: UnitState::Ready,
            is_away: !cluster.is_connected() || cluster.is_suspended(),
            is_unclear: cluster.link == Link::Expected,
        };
        for Assignment { unit, status, report, .. } in assignments {
            let last = cluster.units.get(unit);
            standing.reported.extend(last.map(|report| report.revision));
            standing.has_target &= report.is_some_and(|report| !report.is_deferred);
            let is_brief = status.is_brief() || status.reason == Reason::Held;
            standing.is_unclear |= !standing.is_away && (is_brief || in_grace && last.is_none());
            standing.state = match (standing.state, status.state) {
                (UnitState::Failed, _) | (_, UnitState::Failed) => UnitState::Failed,
                (so_far, UnitState::Ready) => so_far,
                _ => UnitState::Progressing,
            };
        }
        standing.has_target &= !standing.reported.is_empty();
        standing
    }
}

/// The revision that a cluster has which lacks its target, by the revisions that its agent has `reported`.
pub fn revision_on(history: &History, in_effect: i64, reported: &[u64]) -> Option<i64> {
    // A unit keeps the name of the revision that last changed it, so the newest name counts. Of two revisions with one
    // digest, a cluster that lacks its target has the other.
    let named = history.revisions.iter().filter(|revision| reported.contains(&number_of(&revision.digest)));
    let mut numbers = named.map(|revision| revision.number);
    numbers.clone().find(|number| *number != in_effect).or_else(|| numbers.next())
}

/// Updates the clusters of each revision, and the result of the revision that `clusters` are about. That is the one in
/// effect, and its number is `number`.
pub fn conclude(
    history: &mut History,
    number: i64,
    course: &Course,
    rollout: Option<&RolloutStatus>,
    clusters: &[ClusterStanding<'_>],
) {
    if clusters.iter().any(|cluster| cluster.is_unclear) {
        return;
    }
    for revision in &mut history.revisions {
        revision.clusters = 0;
        revision.cluster_names.clear();
    }
    for cluster in clusters {
        let has = if cluster.has_target {
            Some(course.of(cluster.name).map_or(number, |detour| detour.number))
        } else {
            revision_on(history, number, &cluster.reported)
        };
        if let Some(revision) = history.revisions.iter_mut().find(|revision| Some(revision.number) == has) {
            revision.clusters += 1;
            if revision.cluster_names.len() < NAMED_CLUSTERS {
                revision.cluster_names.push(cluster.name.to_string());
            }
        }
    }

    let is_changing_course = history.in_effect().is_none_or(|revision| revision.number != number);
    if is_changing_course || rollout.is_some_and(|rollout| rollout.undecided) {
        return;
    }
    let Some(revision) = history.revisions.iter_mut().find(|revision| revision.number == number) else {
        return;
    };
    let present = || clusters.iter().filter(|cluster| !cluster.is_away);
    let is_everywhere = present().next().is_some()
        && present().all(|cluster| cluster.state == UnitState::Ready && !course.is_a_newcomer(cluster.name));
    revision.result = match rollout.map(|rollout| rollout.state) {
        // What goes wrong later, as on a cluster that joins, does not change what the revision has done.
        _ if revision.result == RevisionResult::Delivered => RevisionResult::Delivered,
        Some(RolloutState::RolledBack) => RevisionResult::RolledBack,
        Some(RolloutState::Halted) => RevisionResult::Failed,
        None | Some(RolloutState::Complete) if is_everywhere => RevisionResult::Delivered,
        _ if present().any(|cluster| cluster.state == UnitState::Failed) => RevisionResult::Failed,
        _ => RevisionResult::Progressing,
    };
}
