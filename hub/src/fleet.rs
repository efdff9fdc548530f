//! What the hub has heard from each cluster. None of it is stored: agents say it all again.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use jiff::Timestamp;
use spokesync_api::{Reason, names::ClusterName};
use spokesync_proto::{
    Digest, ObjectKey, UnitId,
    wire::{Api, ClusterReport, Facts, Holding, answer::Finding, unit_report::Reversion},
};

#[derive(Default)]
pub struct Fleet {
    pub members: HashMap<ClusterName, Member>,
    /// Most clusters of a fleet serve the same kinds, and share one list of them.
    api_lists: HashMap<Digest, Weak<[Api]>>,
}

pub struct Member {
    /// The join that all this was heard under.
    pub join_id: Option<String>,
    /// These two are from its record, for when that is deleted.
    pub cluster_uid: Option<String>,
    pub lent_labels: Option<String>,
    pub link: Link,
    /// Of its last stream.
    pub agent: AgentFacts,
    /// The instance of the agent before that.
    displaced: String,
    /// Until when it counts as having two agents.
    pub duplicate_until: Option<Instant>,
    pub suspended_at_home: bool,
    /// Without its APIs.
    pub facts: Option<Box<Facts>>,
    /// With a digest of them.
    pub apis: Option<(Digest, Arc<[Api]>)>,
    /// `None` until it has connected to this process.
    pub holdings: Option<Holdings>,
    /// `None` until it has reported to this process.
    pub remains: Option<Box<Remains>>,
    /// When it last connected, or some Binding gained or lost it.
    pub moved_at: Option<Instant>,
    /// When its last stream ended, or was replaced.
    pub lost_at: Option<Timestamp>,
    /// They outlast a stream: a cluster that is cut off still has what it confirmed.
    pub units: BTreeMap<UnitId, UnitReport>,
    pub statuses: BTreeMap<ObjectKey, ObjectStatus>,
}

#[derive(Clone, Debug, Default)]
pub struct AgentFacts {
    pub instance: String,
    /// Of its `Hello`. They pass to its `Member`.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// It was connected to the hub's previous process, and has had no time to come back.
    Expected,
    Connected,
    Disconnected,
}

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
    /// Since when all reports on that stream have had this digest, and have been well.
    pub well_since: Option<Timestamp>,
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

    pub fn reverted_to(&self) -> Option<&str> {
        (self.reversion == Reversion::Done).then_some(&self.reverted_to)
    }

    pub fn is_well(&self) -> bool {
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

/// What an agent said, once it is known to be that agent's to say. `None` takes a thing back.
#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub units: Vec<(UnitId, Option<UnitReport>)>,
    pub statuses: Vec<(ObjectKey, Option<ObjectStatus>)>,
    pub cluster: Option<ClusterReport>,
    pub remains: Option<Box<Remains>>,
    pub facts: Option<Box<Facts>>,
    /// All of them, from an agent of protocol version 3 or less.
    pub holdings: Option<Holdings>,
    pub changed_holdings: Vec<(UnitId, Option<Holding>)>,
    /// Each with the ID of its lookup, which is yet to be checked.
    pub answers: Vec<(Bytes, Finding)>,
}

impl Fleet {
    pub fn share(&mut self, apis: Vec<Api>) -> (Digest, Arc<[Api]>) {
        let encoded = Vec::from_iter(apis.iter().map(prost::Message::encode_to_vec));
        let digest = Digest::of_parts(encoded.iter().map(Vec::as_slice));
        if self.api_lists.len() == self.api_lists.capacity() {
            self.api_lists.retain(|_, list| list.strong_count() > 0);
        }
        let shared = self.api_lists.get(&digest).and_then(Weak::upgrade).unwrap_or_else(|| apis.into());
        self.api_lists.insert(digest, Arc::downgrade(&shared));
        (digest, shared)
    }
}

impl Member {
    pub fn holdings_of<'a>(&'a self, delivery: &'a str) -> impl Iterator<Item = (&'a UnitId, &'a Holding)> {
        let from =
            self.holdings.iter().flat_map(move |holdings| holdings.range(UnitId::component(delivery, "")..));
        from.take_while(move |(id, _)| id.as_component().is_some_and(|(owner, _)| owner == delivery))
    }

    pub fn new(join_id: Option<String>, link: Link) -> Self {
        let (agent, displaced, duplicate_until, moved_at, units, statuses) = Default::default();
        Self {
            join_id,
            cluster_uid: None,
            lent_labels: None,
            link,
            agent,
            displaced,
            duplicate_until,
            suspended_at_home: false,
            facts: None,
            apis: None,
            holdings: None,
            remains: None,
            moved_at,
            lost_at: None,
            units,
            statuses,
        }
    }

    /// An agent's instance never comes back after another, unless both are running.
    pub fn greet(&mut self, agent: AgentFacts, now: Instant) {
        if agent.instance != self.agent.instance {
            if mem::replace(&mut self.displaced, self.agent.instance.clone()) == agent.instance {
                self.duplicate_until = Some(now + Duration::from_secs(120));
            }
            // What one agent confirmed says nothing of another's cluster.
            if self.duplicate_until.is_some_and(|until| now < until) {
                self.units.clear();
            }
        }
        self.units.values_mut().for_each(|report| (report.is_fresh, report.well_since) = (false, None));
        (self.agent, self.moved_at) = (agent, Some(now));
    }

    /// Returns the units and objects of which the report says something new.
    pub fn record(&mut self, mut report: Report, now: Timestamp) -> (BTreeSet<UnitId>, BTreeSet<ObjectKey>) {
        for (key, status) in &mut report.statuses {
            let Some(status) = status else { continue };
            let (json, changed_at) =
                self.statuses.get(key).map(|known| (&known.json[..], known.changed_at)).unwrap_or_default();
            status.changed_at = if status.json == json { changed_at } else { Some(now) };
        }
        for (id, unit) in &mut report.units {
            let Some(unit) = unit else { continue };
            let since = self
                .units
                .get(id)
                .filter(|known| known.digest == unit.digest)
                .and_then(|known| known.well_since);
            (unit.is_fresh, unit.well_since) = (true, since.or(Some(now)).filter(|_| unit.is_well()));
        }
        self.facts = report.facts.or(self.facts.take());
        (merge(&mut self.units, report.units), merge(&mut self.statuses, report.statuses))
    }
}

fn merge<K: Clone + Ord, V: PartialEq>(known: &mut BTreeMap<K, V>, news: Vec<(K, Option<V>)>) -> BTreeSet<K> {
    let mut changed = BTreeSet::new();
    for (key, value) in news {
        if known.get(&key) != value.as_ref() {
            changed.insert(key.clone());
        }
        match value {
            Some(value) => known.insert(key, value),
            None => known.remove(&key),
        };
    }
    changed
}
