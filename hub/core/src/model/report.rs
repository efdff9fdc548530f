//! What an agent says, once it is known to be that agent's to say.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use jiff::Timestamp;
use spokesync_api::Reason;
use spokesync_proto::{
    Digest, LookupResult, ObjectKey, UnitId,
    wire::{ClusterReport, Facts, Holding, unit_report::Reversion},
};

#[derive(Clone, Debug, Default)]
pub struct AgentInfo {
    pub instance: String,
    /// The holdings of its `Hello`. They pass to the `ClusterState`.
    pub holdings: Holdings,
    /// The units of Bindings that it had then.
    pub bindings: BTreeSet<UnitId>,
    pub version: String,
    pub protocol_version: u32,
    /// The name of its certificate's CA.
    pub issuer: String,
    pub clock_ahead_seconds: i64,
    pub certificate_expiry: Option<i64>,
}

/// What no unit wants, and is still on the cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Remains {
    pub blocked: Listing,
    pub left_in_place: Listing,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub count: u64,
    pub sample: Vec<ObjectProblem>,
}

pub type Holdings = BTreeMap<UnitId, Holding>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnitReport {
    pub digest: Digest,
    pub applying: bool,
    pub failed: u32,
    pub unready: u32,
    pub drifted: u32,
    pub last_pruned: u32,
    pub timed_out: bool,
    pub problems: Vec<ObjectProblem>,
    pub unhealthy: Vec<ObjectProblem>,
    pub reversion: Reversion,
    pub reverted_to: String,
    pub removing: bool,
    /// It has come over the present stream.
    pub is_fresh: bool,
    /// Since when all reports on that stream have had this digest, and have been healthy.
    pub healthy_since: Option<Timestamp>,
}

impl UnitReport {
    /// Drift that is only reported, and a removal that fails, say nothing of the revision.
    pub fn faults(&self) -> impl Iterator<Item = &Reason> {
        let reasons = self.problems.iter().map(|problem| &problem.reason);
        reasons.filter(|reason| !matches!(reason, Reason::Drifted | Reason::RemoveFailed))
    }

    /// One that is only applying, or held back by another owner, runs as well as before.
    pub fn is_unhealthy(&self) -> bool {
        !self.unhealthy.is_empty()
            || self
                .faults()
                .any(|reason| !matches!(reason, Reason::HeldBy | Reason::Conflict | Reason::Suspended))
    }

    /// Whether this is the first report to say that its content has been applied. One that follows a failure is not.
    pub fn completes(&self, last: Option<&Self>) -> bool {
        let was_under_way = |last: &Self| last.digest != self.digest || last.applying && last.failed == 0;
        !self.applying && self.failed == 0 && last.is_none_or(was_under_way)
    }

    pub fn reverted_to(&self) -> Option<&str> {
        (self.reversion == Reversion::Done).then_some(&self.reverted_to)
    }

    pub fn is_healthy(&self) -> bool {
        !self.applying && self.unhealthy.is_empty() && self.faults().next().is_none()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ObjectProblem {
    pub object: ObjectKey,
    pub reason: Reason,
    pub message: String,
}

/// The `.status` of one object on one cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectStatus {
    /// Empty if the object is missing or has no status.
    pub json: Bytes,
    /// The object's generation on the cluster.
    pub generation: i64,
    /// The content that it has there.
    pub applied: Option<Digest>,
    /// When the hub last saw `json` change.
    pub changed_at: Option<Timestamp>,
}

/// One message of an agent. A `None` beside a key takes back what was said of it.
#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub units: Vec<(UnitId, Option<UnitReport>)>,
    pub statuses: Vec<(ObjectKey, Option<ObjectStatus>)>,
    pub cluster: Option<ClusterReport>,
    pub remains: Option<Box<Remains>>,
    pub facts: Option<Box<Facts>>,
    /// All holdings, from an agent of protocol version 3.
    pub holdings: Option<Holdings>,
    pub changed_holdings: Vec<(UnitId, Option<Holding>)>,
    /// Each with the ID of its lookup, which is yet to be checked.
    pub answers: Vec<(Bytes, LookupResult)>,
}
