//! The state of one object on one cluster, from what the hub has stored.

use std::fmt;

use spokesync_api::{BindingStatus, Finding, Reason, UnitStatus, names::ClusterName};
use spokesync_proto::{GroupKind, ObjectKey};

pub fn problem_of<'a>(unit: &'a UnitStatus, key: &ObjectKey) -> Option<&'a Finding> {
    unit.problems.iter().find(|Finding { subject, .. }| {
        let group = subject.api_version.rsplit_once('/').map_or("", |(group, _)| group);
        GroupKind::new(group, &subject.kind).object(&subject.namespace, &subject.name) == *key
    })
}

/// The state of an object on a cluster. The variants are ordered from worst to best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectState {
    Failed(String),
    Frozen,
    Unreported,
    Disconnected,
    Unconfirmed,
    Unnamed,
    Ailing(String),
    Applied,
}

impl ObjectState {
    /// Derives the state from a Binding's status. That status counts all the Binding's clusters, but names only the
    /// first few that are behind.
    pub fn of(
        object: Option<&str>,
        cluster: &ClusterName,
        is_connected: bool,
        status: Option<&BindingStatus>,
    ) -> Self {
        let Some((status, summary)) = status.and_then(|status| Some((status, status.summary.as_ref()?)))
        else {
            return Self::Unreported;
        };
        let mut failures = status.problems.iter().filter(|problem| !problem.object.is_empty());
        let failure = failures.find(|problem| {
            problem.cluster == cluster.as_str() && object.is_none_or(|key| problem.object == key)
        });
        let cut_off = status
            .problems
            .iter()
            .filter(|problem| problem.object.is_empty())
            .map(|problem| &problem.cluster);
        let behind = Vec::from_iter(status.waiting_for.iter().chain(cut_off));
        let is_behind = behind.iter().any(|name| *name == cluster.as_str());
        match failure {
            Some(problem) if object.is_some() => {
                Self::Failed(format!("{}: {}", problem.reason, problem.message))
            }
            Some(problem) => {
                Self::Failed(format!("{} of {}: {}", problem.reason, problem.object, problem.message))
            }
            None if !is_behind && summary.up_to_date + behind.len() as i64 >= summary.clusters => {
                Self::Applied
            }
            None if !is_connected => Self::Disconnected,
            None if is_behind => Self::Unconfirmed,
            None => Self::Unnamed,
        }
    }

    /// Adds detail from the cluster's report. A report can lag, so it only refines what the Binding's status says.
    pub fn refined_by(self, finding: Option<&Finding>) -> Self {
        match (self, finding.map(|finding| (&finding.reason, &finding.message))) {
            (Self::Applied, Some((Reason::NotCurrent, message))) => {
                Self::Ailing(format!("applied, but not current: {message}"))
            }
            (Self::Unconfirmed | Self::Unnamed, Some((reason, message))) if *reason != Reason::NotCurrent => {
                Self::Failed(format!("{reason}: {message}"))
            }
            (state, _) => state,
        }
    }
}

impl fmt::Display for ObjectState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failed(problem) | Self::Ailing(problem) => problem,
            Self::Frozen => "as it was before its policy froze",
            Self::Unreported => "not known, as the hub has yet to report on the current content",
            Self::Disconnected => "not known, as the cluster is not connected",
            Self::Unconfirmed => {
                "not confirmed, as some object of its policy is still being applied there, or fails"
            }
            Self::Unnamed => "not known, as more clusters are behind than its policy names",
            Self::Applied => "applied",
        })
    }
}
