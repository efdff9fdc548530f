//! The gate between units and the link. All that it remembers is its owner's `status.rollout`: the next
//! one is a pure function of the stored one, and a cluster is sent only what the stored one allows. So no
//! restart can lose a decision that has been acted on.

mod gate;
mod strategy;
mod summary;
mod window;

#[cfg(test)]
mod tests;

pub use gate::{Candidate, Occasion, Turn, decide, suspended, undecided};
use spokesync_api::{Admission, AdmissionPhase, Reason, RolloutState, RolloutStatus, names::ClusterName};
use spokesync_proto::{
    Digest,
    wire::{Staging, staging::Gate, unit_report::Reversion},
};
pub use strategy::Strategy;

use crate::{fleet::UnitReport, status::outlook::Outlook};

/// Stands for a content in status. The salt keeps it from confirming a guess at a Secret.
pub fn fingerprint(digest: Digest, salt: &str) -> String {
    format!("{:.16}", Digest::of_parts([digest.as_bytes(), salt.as_bytes()]).to_string())
}

/// Of all the units that one owner has on one cluster.
pub fn joint_digest(units: impl IntoIterator<Item = Digest>) -> Digest {
    units.into_iter().fold(Digest::default(), |sum, unit| sum.combine(unit, u128::wrapping_add))
}

/// What an owner's stored status allows.
#[derive(Clone, Copy)]
pub struct Clearance<'a> {
    /// `None` before the first decision.
    pub stored: Option<&'a RolloutStatus>,
    pub salt: &'a str,
}

/// What that means for one cluster.
#[derive(Clone, Copy)]
pub struct Passage<'a> {
    stored: Option<&'a RolloutStatus>,
    /// For the content that it should have.
    admission: Option<&'a Admission>,
    gate: Gate,
}

impl<'a> Clearance<'a> {
    /// `target` is `None` while the cluster's content is not known.
    pub fn passage(self, cluster: &ClusterName, target: Option<Digest>) -> Passage<'a> {
        let admission =
            self.stored.and_then(|stored| admission_of(stored, cluster.as_str())).filter(|admission| {
                target.is_some_and(|target| admission.content == fingerprint(target, self.salt))
            });
        let gate = match admission {
            _ if self.stored.is_some_and(|stored| stored.state == RolloutState::RolledBack) => Gate::Revert,
            // One that has succeeded is like all the others that are done, of which nothing is stored.
            Some(admission) if admission.phase != AdmissionPhase::Succeeded => Gate::Open,
            _ => Gate::Closed,
        };
        Passage { stored: self.stored, admission, gate }
    }
}

/// They are stored in the order of their clusters' names.
fn admission_of<'a>(status: &'a RolloutStatus, cluster: &str) -> Option<&'a Admission> {
    status.admissions.get(status.admissions.binary_search_by(|own| own.cluster.as_str().cmp(cluster)).ok()?)
}

impl Passage<'_> {
    pub fn is_open(self) -> bool {
        self.gate == Gate::Open
    }

    /// `confirmation` is the cluster's report on the unit, if that is about the content that it should have.
    pub fn staging(self, confirmation: Option<&UnitReport>) -> Staging {
        // After a rollback the stream no longer knows what the agent has, but such a report does.
        let has_kept_it =
            confirmation.is_some_and(|report| report.is_fresh && report.reversion != Reversion::NotAsked);
        let gate = if self.gate == Gate::Closed && has_kept_it { Gate::Open } else { self.gate };
        Staging { gate: gate.into(), cycle: self.stored.map_or(0, |stored| stored.cycle) }
    }

    /// How a unit stands, if that is the rollout's doing. `has_target` is whether `report` is about the content
    /// that the cluster should have.
    pub fn outlook(self, report: Option<&UnitReport>, has_target: bool) -> Option<Outlook> {
        let failure = self.admission.filter(|admission| admission.phase == AdmissionPhase::Failed);
        let waiting = |why: &str| Some(Outlook::pending(Reason::RolloutWaiting, why));
        let state = self.stored.map(|stored| stored.state).unwrap_or_default();
        match (self.gate, report.map(|report| report.reversion).unwrap_or_default()) {
            (Gate::Revert, Reversion::Done) => Some(Outlook::failed(
                Reason::RolledBack,
                "the rollout has failed, and it is back on what it ran before",
            )),
            (Gate::Revert, Reversion::Impossible) => Some(Outlook::failed(
                Reason::NoEarlierUnit,
                "the rollout has failed, but it has nothing to go back to, and keeps what it has",
            )),
            (Gate::Open, _)
                if failure.is_some() && report.is_none_or(|report| !has_target || !report.is_well()) =>
            {
                let cause = Outlook::of_report(report.filter(|_| has_target), true).message;
                Some(Outlook::failed(
                    Reason::ProgressDeadlineExceeded,
                    format!("it was not healthy in time: {cause}"),
                ))
            }
            (Gate::Open, _) => None,
            _ if has_target => None,
            _ if state.has_failed() => waiting("the rollout has stopped, and it keeps what it has"),
            _ if state == RolloutState::Paused => waiting("the rollout is paused, and it keeps what it has"),
            _ => waiting("it keeps what it has until its turn in the rollout"),
        }
    }
}

/// The clusters for which the two statuses may allow something else; `None` if that can be any.
pub fn differences<'a>(
    one: Option<&'a RolloutStatus>,
    other: Option<&'a RolloutStatus>,
) -> Option<Vec<ClusterName>> {
    let general = |status: &RolloutStatus| (status.cycle, status.state.has_failed().then_some(status.state));
    let only_in = |own: &'a RolloutStatus, other: &'a RolloutStatus| {
        own.admissions
            .iter()
            .filter(move |admission| admission_of(other, &admission.cluster) != Some(admission))
    };
    match (one, other) {
        (None, None) => Some(Vec::new()),
        (Some(one), Some(other)) if general(one) == general(other) => Some(
            only_in(one, other)
                .chain(only_in(other, one))
                .filter_map(|own| own.cluster.parse().ok())
                .collect(),
        ),
        _ => None,
    }
}
