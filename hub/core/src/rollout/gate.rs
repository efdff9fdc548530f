//! What an owner's stored rollout allows each of its clusters.

use spokesync_api::{Admission, AdmissionPhase, Reason, RolloutState, RolloutStatus, names::ClusterName};
use spokesync_proto::{
    Digest,
    wire::{Staging, Turn, staging::Gate, unit_report::Reversion},
};

use crate::model::{Status, UnitReport};

/// The short digest by which a status names a content. It is salted, so that it cannot be used to confirm a guess at a
/// Secret.
pub fn fingerprint(digest: Digest, salt: &str) -> String {
    format!("{:.16}", Digest::of_parts([digest.as_bytes(), salt.as_bytes()]).to_string())
}

/// A fingerprint as a number, or zero if there is none.
pub fn number_of(fingerprint: &str) -> u64 {
    u64::from_str_radix(fingerprint, 16).unwrap_or_default()
}

/// One digest for all the units that one owner has on one cluster.
pub fn joint_digest(units: impl IntoIterator<Item = Digest>) -> Digest {
    units.into_iter().fold(Digest::default(), |sum, unit| sum.combine(unit, u128::wrapping_add))
}

/// What an owner's stored status allows.
pub struct RolloutGate {
    /// The owner's stored `status.rollout`, or `None` before the first decision.
    pub stored: Option<RolloutStatus>,
    pub salt: String,
}

/// The clusters that a change of an owner's gate may affect.
pub enum GateChange {
    Clusters(Vec<ClusterName>),
    All,
}

/// What an owner's stored status allows one cluster.
#[derive(Clone, Copy)]
pub struct ClusterGate<'a> {
    stored: Option<&'a RolloutStatus>,
    /// The cluster's admission, if that is for the content that the cluster should have.
    admission: Option<&'a Admission>,
    gate: Gate,
    turn: Option<Turn>,
}

impl RolloutGate {
    /// The gate for one cluster. `target` is the content that the cluster should have, or `None` while that is not
    /// known.
    pub fn for_cluster(&self, cluster: &ClusterName, target: Option<Digest>) -> ClusterGate<'_> {
        let stored = self.stored.as_ref();
        let target = target.map(|target| fingerprint(target, &self.salt));
        let any_admission = stored.and_then(|stored| admission_of(stored, cluster.as_str()));
        let admission = any_admission.filter(|admission| Some(&admission.content) == target.as_ref());
        let gate = match admission {
            _ if stored.is_some_and(|stored| stored.state == RolloutState::RolledBack) => Gate::Revert,
            // A cluster that has succeeded is treated like the other finished clusters, which have no stored admission.
            Some(admission) if admission.phase != AdmissionPhase::Succeeded => Gate::Open,
            _ => Gate::Closed,
        };
        // In a rollback, only the clusters that have failed still have an admission.
        let content = any_admission.map(|admission| &admission.content).or(target.as_ref());
        // A failed cluster may have missed its last turn, and still run one that never proved healthy. With no turn
        // named, it goes back whichever it took.
        let has_nothing_proven = gate == Gate::Revert
            && any_admission
                .is_some_and(|it| it.phase == AdmissionPhase::Failed && it.healthy_content.is_empty());
        let turn = stored.filter(|_| gate != Gate::Closed && !has_nothing_proven).map(|stored| Turn {
            content: content.map_or(0, |content| number_of(content)),
            revision: number_of(&stored.revision),
        });
        ClusterGate { stored, admission, gate, turn }
    }

    /// Replaces an owner's gate. An owner without a rollout has none.
    pub fn replace(gate: &mut Option<Self>, new: Option<Self>) -> GateChange {
        let change = match (&*gate, &new) {
            (None, None) => GateChange::Clusters(Vec::new()),
            (Some(old), Some(new)) => differences(old.stored.as_ref(), new.stored.as_ref()),
            _ => GateChange::All,
        };
        *gate = new;
        change
    }
}

/// Finds a cluster's admission by binary search. Admissions are stored in the order of their clusters' names.
pub(super) fn admission_of<'a>(status: &'a RolloutStatus, cluster: &str) -> Option<&'a Admission> {
    let index =
        status.admissions.binary_search_by(|admission| admission.cluster.as_str().cmp(cluster)).ok()?;
    status.admissions.get(index)
}

impl ClusterGate<'_> {
    pub fn is_open(self) -> bool {
        self.gate == Gate::Open
    }

    /// The gate as it is sent to the cluster. `confirmation` is the cluster's report on the unit, if that is about the
    /// content that the cluster should have.
    pub fn staging(self, confirmation: Option<&UnitReport>) -> Staging {
        // After a rollback the stream does not know what the agent has. A fresh report that answers the rollback and
        // confirms the target shows that the agent has kept that content.
        let has_kept_it =
            confirmation.is_some_and(|report| report.is_fresh && report.reversion != Reversion::NotAsked);
        let gate = if self.gate == Gate::Closed && has_kept_it { Gate::Open } else { self.gate };
        Staging {
            gate: gate.into(),
            cycle: self.stored.map_or(0, |stored| stored.cycle),
            turn: self.turn,
            healthy_content: self.admission.map_or(0, |admission| number_of(&admission.healthy_content)),
        }
    }

    /// The unit's status on the cluster, if the rollout determines it. `has_target` is whether `report` is about the
    /// content that the cluster should have.
    pub fn status(self, report: Option<&UnitReport>, has_target: bool) -> Option<Status> {
        let failure = self.admission.filter(|admission| admission.phase == AdmissionPhase::Failed);
        let waiting = |why: &str| Some(Status::pending(Reason::RolloutWaiting, why));
        let state = self.stored.map(|stored| stored.state).unwrap_or_default();
        match (self.gate, report.map(|report| report.reversion).unwrap_or_default()) {
            (Gate::Revert, Reversion::Done) => Some(Status::failed(
                Reason::RolledBack,
                "the rollout has failed, and it is back on what it ran before",
            )),
            (Gate::Revert, Reversion::Impossible) => Some(Status::failed(
                Reason::NoEarlierUnit,
                "the rollout has failed, but it has nothing to go back to, and keeps what it has",
            )),
            (Gate::Open, _)
                if let Some(Admission { failed_check, cause, .. }) = failure
                    && !failed_check.is_empty() =>
            {
                let message =
                    if cause.is_empty() { &format!("check {failed_check} has failed") } else { cause };
                Some(Status::failed(Reason::CheckFailed, message))
            }
            (Gate::Open, _)
                if failure.is_some() && report.is_none_or(|report| !has_target || !report.is_healthy()) =>
            {
                let confirmation = if has_target { report } else { None };
                let cause = Status::of_report(confirmation, true).message;
                Some(Status::failed(
                    Reason::ProgressDeadlineExceeded,
                    format!("it was not healthy in time: {cause}"),
                ))
            }
            (Gate::Open, _) => None,
            _ if has_target => None,
            _ if state.has_failed() => waiting("the rollout has stopped, and it keeps what it has"),
            _ if state == RolloutState::Paused => waiting("the rollout is paused, and it keeps what it has"),
            _ if state == RolloutState::AwaitingApproval => {
                waiting("the rollout awaits an approval, and it keeps what it has")
            }
            _ => waiting("it keeps what it has until its turn in the rollout"),
        }
    }
}

fn differences(old: Option<&RolloutStatus>, new: Option<&RolloutStatus>) -> GateChange {
    let general = |status: &RolloutStatus| {
        let is_told = status.state.has_failed() || status.state == RolloutState::AwaitingApproval;
        (status.cycle, is_told.then_some(status.state))
    };
    let only_in = |status: &RolloutStatus, other: &RolloutStatus| -> Vec<ClusterName> {
        let admissions = status.admissions.iter();
        let differing =
            admissions.filter(|admission| admission_of(other, &admission.cluster) != Some(admission));
        differing.filter_map(|admission| admission.cluster.parse().ok()).collect()
    };
    match (old, new) {
        (None, None) => GateChange::Clusters(Vec::new()),
        (Some(old), Some(new)) if general(old) == general(new) => {
            GateChange::Clusters([only_in(old, new), only_in(new, old)].concat())
        }
        _ => GateChange::All,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_failed_cluster_goes_back_from_any_turn_unless_it_ran_proven_content_before() {
        let names_a_turn = |healthy_content: &str, cluster: &str| {
            let admission = json!({
                "cluster": "east", "content": "b8d2", "healthyContent": healthy_content, "phase": "Failed",
                "since": "2026-01-01T00:00:00Z",
            });
            let admissions = vec![serde_json::from_value(admission).unwrap()];
            let stored =
                RolloutStatus { state: RolloutState::RolledBack, admissions, ..RolloutStatus::default() };
            let gate = RolloutGate { stored: Some(stored), salt: String::new() };
            gate.for_cluster(&cluster.parse().unwrap(), None).staging(None).turn.is_some()
        };
        assert!(!names_a_turn("", "east"));
        assert!(names_a_turn("f5a8", "east"));
        assert!(names_a_turn("", "west"));
    }
}
