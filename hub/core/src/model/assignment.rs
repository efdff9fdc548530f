//! What policies and Deliveries have in common once they are on a cluster.

use std::{collections::BTreeSet, time::Instant};

use spokesync_api::names::ClusterName;
use spokesync_proto::{Digest, Directive, Reserved, UnitId};

use super::{report::UnitReport, status::Status};

/// The state of one owner's unit on one cluster. It is computed on demand, so nothing is stored per policy and cluster.
pub struct Assignment<'a> {
    pub unit: &'a UnitId,
    pub status: Status,
    pub objects: usize,
    /// The cluster's report on the unit, if that report is about the content that the cluster should have.
    pub report: Option<&'a UnitReport>,
    /// Where a component comes from. A Binding's unit has no origin.
    pub origin: Option<&'a Origin>,
    /// The revision that a rollback has restored on the cluster. It is empty if the cluster cannot name the revision.
    pub reverted_to: Option<&'a str>,
    /// Whether the unit is still in progress, and so may become ready at any moment.
    pub is_under_way: bool,
    /// Whether the cluster should have confirmed the current content, and has not.
    pub is_behind: bool,
}

/// Where a unit comes from, as the cluster's report shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub source: String,
    pub path: String,
    pub revision: String,
    pub digest: String,
}

/// The digest of a unit's content on one cluster, and when the hub saw the edit that produced that content.
pub struct Edit {
    pub digest: Digest,
    pub seen_at: Instant,
}

/// What a poll has changed among the assignments.
#[derive(Default)]
pub struct AssignmentChanges {
    /// The clusters whose desired state may differ.
    pub desired: BTreeSet<ClusterName>,
    /// The clusters on which some unit may have another status.
    pub statuses: BTreeSet<ClusterName>,
    /// Whether some object may have left the desired state of some cluster.
    pub may_remove: bool,
}

impl AssignmentChanges {
    pub fn merged(mut self, other: &Self) -> Self {
        self.desired.append(&mut other.desired.clone());
        self.statuses.append(&mut other.statuses.clone());
        self.may_remove |= other.may_remove;
        self
    }
}

/// The directive that tells a cluster to keep what it has of a unit, without reserving any other objects.
pub fn hold() -> Directive {
    Directive::hold(Reserved::default())
}
