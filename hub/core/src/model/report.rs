//! What an agent reports, after `clusters::admit` has dropped whatever the agent is not entitled to report on.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use jiff::Timestamp;
use spokesync_api::Reason;
use spokesync_proto::{
    Digest, LookupResult, ObjectKey, UnitId,
    wire::{Ceiling, ClusterReport, Facts, Holding, unit_report::Reversion},
};

#[derive(Clone, Debug, Default)]
pub struct AgentInfo {
    pub instance: String,
    /// The holdings from the agent's `Hello`. They are moved into the `ClusterState` when the agent connects.
    pub holdings: Holdings,
    /// The units of Bindings that the agent had when it connected.
    pub bindings: BTreeSet<UnitId>,
    pub version: String,
    pub protocol_version: u32,
    pub ceiling: Ceiling,
    /// Where the agent has reached the hub.
    pub hub_address: Option<Box<str>>,
    /// The name of the CA that issued the agent's certificate.
    pub issuer: String,
    pub clock_ahead_seconds: i64,
    pub certificate_expiry: Option<i64>,
}

/// The objects that no unit wants but that are still on the cluster.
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

/// The units of Deliveries of which a cluster has something, each with what the agent says about it.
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
    /// See `SetUnit::revision`.
    pub revision: u64,
    /// The cluster is suspended, and has yet to take this content. `revision` is that of what it runs.
    pub is_deferred: bool,
    pub removing: bool,
    /// What a dry run has found that the content would do.
    pub forecast: Box<str>,
    /// Whether the report arrived on the cluster's current stream.
    pub is_fresh: bool,
    /// Since when every report on the current stream has had this digest and has been healthy.
    pub healthy_since: Option<Timestamp>,
}

impl UnitReport {
    /// The reasons of the problems that count against the unit's revision. Drift that is only reported and a failed
    /// removal are left out, as they say nothing about the revision.
    pub fn faults(&self) -> impl Iterator<Item = &Reason> {
        let reasons = self.problems.iter().map(|problem| &problem.reason);
        reasons.filter(|reason| !matches!(reason, Reason::Drifted | Reason::RemoveFailed))
    }

    /// Whether the unit is failing on the cluster. A unit that is merely being applied, or is held back by another
    /// owner, is not unhealthy, as it runs as well as before.
    pub fn is_unhealthy(&self) -> bool {
        !self.unhealthy.is_empty()
            || self
                .faults()
                .any(|reason| !matches!(reason, Reason::HeldBy | Reason::Conflict | Reason::Suspended))
    }

    /// Whether this is the first report to say that its content has been applied. A success that follows a failure of
    /// the same content does not count.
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
    /// The status as JSON. It is empty if the object is missing or has no status.
    pub json: Bytes,
    /// The object's generation on the cluster.
    pub generation: i64,
    /// The digest of the content that was last applied to the object on the cluster.
    pub applied: Option<Digest>,
    /// When the hub last saw `json` change.
    pub changed_at: Option<Timestamp>,
}

/// One message from an agent. A key paired with `None` retracts what was reported earlier for that key.
#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub units: Vec<(UnitId, Option<UnitReport>)>,
    pub statuses: Vec<(ObjectKey, Option<ObjectStatus>)>,
    pub cluster: Option<ClusterReport>,
    pub remains: Option<Box<Remains>>,
    pub facts: Option<Box<Facts>>,
    /// The complete set of holdings, as an agent of protocol version 3 sends it.
    pub holdings: Option<Holdings>,
    pub changed_holdings: Vec<(UnitId, Option<Holding>)>,
    /// The results of lookups, each with the ID of its lookup. The IDs have not been checked yet.
    pub answers: Vec<(Bytes, LookupResult)>,
}
