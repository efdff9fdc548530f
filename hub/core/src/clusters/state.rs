//! What the hub knows of one cluster. What its agent has reported is kept only in memory, as an agent reports
//! everything again on each new stream.

use std::{
    collections::BTreeMap,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde_json::json;
use spokesync_api::{
    ClusterIdentity, Condition, Reason, WorkloadClusterSpec, WorkloadClusterStatus,
    names::{annotation, label},
};
use spokesync_proto::{
    Digest, UnitId,
    wire::{self, Api, Holding},
};
use spokesync_runtime::Labels;

use super::properties::Properties;
use crate::model::{AgentInfo, DeliveryId, Holdings, Record, Remains, Settings, UnitReport};

/// The type of the condition that shows whether a cluster's agent is connected.
pub const CONNECTED: &str = "Connected";
/// How long a cluster counts as having two agents after they last displaced each other.
const DUPLICATE_MEMORY: Duration = Duration::from_secs(120);
/// The most holdings that are kept for one cluster. An agent can report any number, and must not fill the hub's memory.
const MAX_HOLDINGS: usize = 50_000;

/// What the hub's own objects say of a cluster.
pub struct Description {
    /// The cluster's labels, including the ones that come from its ManagedCluster.
    pub labels: Labels,
    pub properties: Arc<Properties>,
    pub identity: Option<ClusterIdentity>,
    /// Whether the cluster's API server is the hub's own.
    pub is_hub: bool,
    /// Whether the hub runs the cluster's agent itself.
    pub is_built_in: bool,
    pub is_suspended: bool,
    /// The annotation that lists the labels copied from a ManagedCluster. It is kept so that the hub can remember it
    /// when the WorkloadCluster is deleted.
    pub lent_labels: Option<String>,
    /// The ID of the cluster's first join, if it has joined again since.
    pub first_join: String,
    /// The digest of everything in the WorkloadCluster that can affect a render.
    pub digest: Digest,
}

impl Description {
    pub fn new(
        record: &Record<WorkloadClusterSpec, WorkloadClusterStatus>,
        mut labels: Labels,
        properties: Properties,
        settings: &Settings,
    ) -> Self {
        let spec = record.spec.as_ref().ok();
        let identity = spec.and_then(|spec| spec.identity.clone());
        let has_hub_uid = identity
            .as_ref()
            .is_some_and(|identity| Some(&identity.cluster_uid) == settings.cluster_uid.as_ref());
        let is_built_in = spec.is_some_and(|spec| spec.built_in);
        let is_hub =
            labels.get(label::HUB_CLUSTER).is_some_and(|value| value == "true") || has_hub_uid || is_built_in;
        if is_hub {
            labels.insert(label::HUB_CLUSTER.into(), "true".into());
        }
        Self {
            // This digest ends up in stored status, as a part of `status.observedInputs`.
            digest: Digest::of(json!([labels, record.annotations, spec, record.deleting]).to_string()),
            labels,
            properties: properties.into(),
            identity,
            is_hub,
            is_built_in,
            is_suspended: spec.is_some_and(|spec| spec.suspend),
            lent_labels: record.annotations.get(annotation::LENT_LABELS).cloned(),
            first_join: record.annotations.get(annotation::FIRST_JOIN).cloned().unwrap_or_default(),
        }
    }

    pub fn join_id(&self) -> Option<&str> {
        self.identity.as_ref().map(|identity| identity.join_id.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// The cluster was connected to the hub's previous process, and has not had time to reconnect.
    Expected,
    Connected,
    Disconnected,
}

/// The kinds that a cluster serves.
pub struct ServedApis {
    pub digest: Digest,
    pub list: Arc<[Api]>,
}

/// The state of one cluster. It starts afresh when the cluster joins again.
pub struct ClusterState {
    pub description: Description,
    pub link: Link,
    /// The agent that opened the cluster's latest stream.
    pub agent: AgentInfo,
    /// The instance ID of the agent that `agent` has displaced.
    displaced: String,
    /// Until when the cluster counts as having two agents.
    pub duplicate_until: Option<Instant>,
    /// Whether the cluster is suspended by an annotation on its agent's namespace.
    pub suspended_at_home: bool,
    /// What the agent reports about the cluster, apart from the served kinds, which are in `apis`.
    pub facts: Option<Box<wire::Facts>>,
    pub apis: Option<ServedApis>,
    /// What the cluster has of Deliveries' units, or `None` until it has connected to this hub process.
    pub holdings: Option<Holdings>,
    /// The unwanted objects that are still on the cluster, or `None` until it has reported to this hub process.
    pub remains: Option<Box<Remains>>,
    pub connected_at: Option<Instant>,
    /// When the cluster's last stream ended or was replaced.
    pub lost_at: Option<Timestamp>,
    /// The latest report on each unit. Reports are kept when a stream ends, as a disconnected cluster still has what it
    /// confirmed.
    pub units: BTreeMap<UnitId, UnitReport>,
}

impl ClusterState {
    /// Creates the state of a cluster. A hub that is still starting goes by the status that an earlier process stored.
    pub(super) fn new(
        description: Description,
        generation: i64,
        stored: Option<&WorkloadClusterStatus>,
        is_warm: bool,
    ) -> Self {
        let conditions = stored.map_or(&[][..], |status| &status.conditions);
        let is_expected = !is_warm && Condition::holds(conditions, CONNECTED);
        let was_paused = stored.is_some_and(|status| status.observed_generation == generation)
            && Condition::find(conditions, "Ready")
                .is_some_and(|ready| ready.reason == Reason::ReconcilePaused);
        let issuer = stored.map(|status| status.issuer.clone()).unwrap_or_default();
        Self {
            suspended_at_home: is_expected && was_paused && !description.is_suspended,
            description,
            link: if is_expected { Link::Expected } else { Link::Disconnected },
            agent: AgentInfo { issuer, ..AgentInfo::default() },
            displaced: String::new(),
            duplicate_until: None,
            facts: None,
            apis: None,
            holdings: None,
            remains: None,
            connected_at: None,
            lost_at: None,
            units: BTreeMap::new(),
        }
    }

    pub fn labels(&self) -> &Labels {
        &self.description.labels
    }

    /// The ID of the cluster's current join, or `None` until an agent has joined.
    pub fn join_id(&self) -> Option<&str> {
        self.description.join_id()
    }

    pub fn is_connected(&self) -> bool {
        self.link == Link::Connected
    }

    /// Whether the cluster is suspended, either on the hub or by the annotation on its agent's namespace.
    pub fn is_suspended(&self) -> bool {
        self.description.is_suspended || self.suspended_at_home
    }

    pub fn holding(&self, unit: &UnitId) -> Option<&Holding> {
        self.holdings.as_ref()?.get(unit)
    }

    pub fn all_holdings(&self) -> impl Iterator<Item = (&UnitId, &Holding)> {
        self.holdings.iter().flatten()
    }

    pub fn holdings_of<'a>(
        &'a self,
        delivery: &'a DeliveryId,
    ) -> impl Iterator<Item = (&'a UnitId, &'a Holding)> {
        let from_first = self.holdings.iter().flat_map(|holdings| holdings.range(delivery.unit("")..));
        from_first
            .take_while(|(unit, _)| unit.as_component().is_some_and(|(owner, _)| owner == delivery.as_str()))
    }

    /// Records the agent of a new stream, and detects duplicate agents: an instance ID never returns after another has
    /// replaced it, unless both agents are running.
    pub(super) fn greet(&mut self, agent: AgentInfo, now: Instant) {
        if agent.instance != self.agent.instance {
            if mem::replace(&mut self.displaced, self.agent.instance.clone()) == agent.instance {
                self.duplicate_until = Some(now + DUPLICATE_MEMORY);
            }
            // What one agent confirmed says nothing about the cluster that the other agent runs on.
            if self.duplicate_until.is_some_and(|until| now < until) {
                self.units.clear();
            }
        }
        for report in self.units.values_mut() {
            report.is_fresh = false;
            report.healthy_since = None;
        }
        self.agent = agent;
        self.connected_at = Some(now);
    }

    pub(super) fn set_link(&mut self, link: Link, now: Timestamp) {
        if mem::replace(&mut self.link, link) == Link::Connected {
            self.lost_at = Some(now);
        }
    }

    /// Replaces all of the cluster's holdings, and returns the units whose holding has changed.
    pub(super) fn replace_holdings(&mut self, holdings: Holdings) -> Vec<UnitId> {
        let earlier = self.holdings.get_or_insert_default();
        let ended = earlier.keys().filter(|unit| !holdings.contains_key(*unit));
        let mut changes = Vec::from_iter(ended.map(|unit| (unit.clone(), None)));
        let changed = holdings.into_iter().filter(|(unit, holding)| earlier.get(unit) != Some(holding));
        changes.extend(changed.map(|(unit, holding)| (unit, Some(holding))));
        self.change_holdings(changes)
    }

    /// Sets or removes the holdings of single units, and returns those units.
    pub(super) fn change_holdings(&mut self, changes: Vec<(UnitId, Option<Holding>)>) -> Vec<UnitId> {
        let mut units = Vec::new();
        for (unit, holding) in changes {
            let holdings = self.holdings.get_or_insert_default();
            let has_room = holdings.len() < MAX_HOLDINGS || holdings.contains_key(&unit);
            match holding {
                Some(holding) if has_room => holdings.insert(unit.clone(), holding),
                _ => holdings.remove(&unit),
            };
            units.push(unit);
        }
        units
    }

    /// Records or retracts the report on a unit, and returns whether that changed anything.
    pub(super) fn record_unit(&mut self, id: &UnitId, report: Option<UnitReport>, now: Timestamp) -> bool {
        let Some(mut report) = report else { return self.units.remove(id).is_some() };
        let last = self.units.get(id);
        let healthy_before =
            last.filter(|last| last.digest == report.digest).and_then(|last| last.healthy_since);
        report.is_fresh = true;
        report.healthy_since = report.is_healthy().then(|| healthy_before.unwrap_or(now));
        let is_news = last != Some(&report);
        self.units.insert(id.clone(), report);
        is_news
    }
}
