//! What the hub knows of one cluster. What its agent has said is not stored: agents say it all again.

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

/// The type of the condition that shows the link.
pub const CONNECTED: &str = "Connected";
/// How long a cluster counts as having two agents after they last displaced each other.
const DUPLICATE_MEMORY: Duration = Duration::from_secs(120);
/// Holdings are an agent's word, and must not fill the hub's memory.
const MAX_HOLDINGS: usize = 50_000;

/// What the hub's own objects say of a cluster.
pub struct Description {
    /// With those that a ManagedCluster lends.
    pub labels: Labels,
    pub properties: Arc<Properties>,
    pub identity: Option<ClusterIdentity>,
    /// Its API server is the hub's own.
    pub is_hub: bool,
    pub is_suspended: bool,
    /// The annotation that names the lent labels, for when the record is deleted.
    pub lent_labels: Option<String>,
    /// The digest of all in the record that can bear on a render.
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
        let is_hub = labels.get(label::HUB_CLUSTER).is_some_and(|value| value == "true")
            || identity.as_ref().is_some_and(|own| Some(&own.cluster_uid) == settings.cluster_uid.as_ref());
        if is_hub {
            labels.insert(label::HUB_CLUSTER.into(), "true".into());
        }
        Self {
            // It goes into stored status, by `status.observedInputs`.
            digest: Digest::of(json!([labels, record.annotations, spec, record.deleting]).to_string()),
            labels,
            properties: properties.into(),
            identity,
            is_hub,
            is_suspended: spec.is_some_and(|spec| spec.suspend),
            lent_labels: record.annotations.get(annotation::LENT_LABELS).cloned(),
        }
    }

    pub fn join_id(&self) -> Option<&str> {
        self.identity.as_ref().map(|identity| identity.join_id.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// It was connected to the hub's previous process, and has had no time to come back.
    Expected,
    Connected,
    Disconnected,
}

/// The kinds that a cluster serves.
pub struct ServedApis {
    pub digest: Digest,
    pub list: Arc<[Api]>,
}

/// One cluster under one join.
pub struct ClusterState {
    pub description: Description,
    pub link: Link,
    /// The agent of its last stream.
    pub agent: AgentInfo,
    /// The instance of the agent before that.
    displaced: String,
    /// Until when it counts as having two agents.
    pub duplicate_until: Option<Instant>,
    /// Its agent's namespace is annotated to suspend it.
    pub suspended_at_home: bool,
    /// What its agent says of it, apart from `apis`.
    pub facts: Option<Box<wire::Facts>>,
    pub apis: Option<ServedApis>,
    /// `None` until it has connected to this process.
    pub holdings: Option<Holdings>,
    /// `None` until it has reported to this process.
    pub remains: Option<Box<Remains>>,
    pub connected_at: Option<Instant>,
    /// When its last stream ended, or was replaced.
    pub lost_at: Option<Timestamp>,
    /// The reports outlast a stream: a cluster that is cut off still has what it confirmed.
    pub units: BTreeMap<UnitId, UnitReport>,
}

impl ClusterState {
    /// A hub that is not yet warm goes by the status that an earlier process has stored.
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

    /// `None` until an agent has joined.
    pub fn join_id(&self) -> Option<&str> {
        self.description.join_id()
    }

    pub fn is_connected(&self) -> bool {
        self.link == Link::Connected
    }

    /// It is suspended on the hub or at home.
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

    /// An agent's instance never comes back after another, unless both are running.
    pub(super) fn greet(&mut self, agent: AgentInfo, now: Instant) {
        if agent.instance != self.agent.instance {
            if mem::replace(&mut self.displaced, self.agent.instance.clone()) == agent.instance {
                self.duplicate_until = Some(now + DUPLICATE_MEMORY);
            }
            // What one agent confirmed says nothing of another's cluster.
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

    /// Returns the units that have changed.
    pub(super) fn replace_holdings(&mut self, holdings: Holdings) -> Vec<UnitId> {
        let earlier = self.holdings.get_or_insert_default();
        let ended = earlier.keys().filter(|unit| !holdings.contains_key(*unit));
        let mut changes = Vec::from_iter(ended.map(|unit| (unit.clone(), None)));
        let changed = holdings.into_iter().filter(|(unit, holding)| earlier.get(unit) != Some(holding));
        changes.extend(changed.map(|(unit, holding)| (unit, Some(holding))));
        self.change_holdings(changes)
    }

    /// Returns the units that have changed.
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

    /// Returns whether the report says something new.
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
