//! What policies and Deliveries have in common once they are on a cluster.

use std::{collections::BTreeSet, time::Instant};

use spokesync_api::names::ClusterName;
use spokesync_proto::{Digest, Directive, Reserved, UnitId};

use super::{report::UnitReport, status::Status};

/// One unit of one owner on one cluster. It is made on demand, so nothing is stored per policy and cluster.
pub struct Assignment<'a> {
    pub unit: &'a UnitId,
    pub status: Status,
    pub objects: usize,
    /// The cluster's report, if that is about the content that it should have.
    pub report: Option<&'a UnitReport>,
    /// Where a component comes from. A Binding's unit has no origin.
    pub origin: Option<&'a Origin>,
    /// The revision that a rollback has taken it back to. It is empty if the cluster cannot say.
    pub reverted_to: Option<&'a str>,
    /// It may come right at any moment.
    pub is_under_way: bool,
    /// The cluster should have confirmed the current content, and has not.
    pub is_behind: bool,
}

/// What a cluster's report says of where a unit comes from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub source: String,
    pub path: String,
    pub revision: String,
    pub digest: String,
}

/// A unit's content on one cluster, and when the hub saw the edit that led to it.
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
    /// Some cluster may have lost objects.
    pub may_remove: bool,
}

impl AssignmentChanges {
    pub fn merged(mut self, other: &Self) -> Self {
        self.desired.extend(other.desired.iter().cloned());
        self.statuses.extend(other.statuses.iter().cloned());
        self.may_remove |= other.may_remove;
        self
    }
}

/// Tells a cluster to keep what it has of a unit, and reserves nothing more.
pub fn hold() -> Directive {
    Directive::hold(Reserved::default())
}
