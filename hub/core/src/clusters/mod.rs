//! WorkloadClusters: what describes each, the state of its link, and what its agent has reported.

mod admit;
mod inventory;
mod properties;
mod state;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use indexmap::IndexMap;
use serde_json::json;
use spokesync_api::{
    ClusterIdentity, HeldDeletions, ValuesKind, WorkloadClusterSpec, WorkloadClusterStatus,
    names::{ClusterName, label},
};
use spokesync_proto::{
    Digest, LookupResult, ObjectKey, UnitId,
    wire::{self, Api, unit_report::Reversion},
};
use spokesync_runtime::watch::WatchEvent;

pub use self::{
    admit::{admit, admit_finding, agent_info},
    properties::{Properties, Values},
    state::{CONNECTED, ClusterState, Link},
};
use self::{
    inventory::Inventory,
    state::{Description, ServedApis},
};
use crate::{
    effects::{Action, Effects, FormerCluster},
    model::{
        AgentInfo, ChangedNames, Kinds, ObjectStatus, OptionalWatch, Record, Report, Settings, Step, Table,
        managed_clusters, metadata_of,
    },
};

pub type ClusterRecord = Record<WorkloadClusterSpec, WorkloadClusterStatus>;

pub struct Clusters {
    settings: Arc<Settings>,
    records: Table<WorkloadClusterSpec, WorkloadClusterStatus>,
    inventory: Inventory,
    /// The state of each cluster whose WorkloadCluster exists and is not being deleted, sorted by name. It is a hash
    /// map because each status looks up all of its owner's clusters.
    states: IndexMap<ClusterName, Box<ClusterState>>,
    /// The lists of served kinds, by digest. Most clusters of a fleet serve the same kinds, and so share one list.
    api_lists: HashMap<Digest, Weak<[Api]>>,
    changes: ClusterChanges,
}

#[derive(Default)]
pub struct ClusterChanges {
    /// The clusters whose WorkloadCluster has changed in any way, even if only through the hub's own write.
    pub observed: BTreeSet<ClusterName>,
    /// The clusters that were added or removed, or whose labels, annotations or spec have changed.
    pub described: BTreeSet<ClusterName>,
    /// The clusters that were added or removed, or that selectors may match differently than before.
    pub relabelled: BTreeSet<ClusterName>,
    /// The clusters whose properties, which templates read, have changed.
    pub properties: BTreeSet<ClusterName>,
    /// The clusters that have joined anew, or whose stream began or ended.
    pub linked: BTreeSet<ClusterName>,
    /// The clusters whose agent has reported which kinds they serve, or that it was suspended or resumed.
    pub reconfigured: BTreeSet<ClusterName>,
    /// The clusters whose agent has reported something that appears in the WorkloadCluster's report.
    pub reported: BTreeSet<ClusterName>,
    /// The clusters whose agent has reported a rollback, or the end of a rollback.
    pub reverted: BTreeSet<ClusterName>,
    /// Each cluster and unit for which the cluster's report or its holding has changed.
    pub units: BTreeSet<(ClusterName, UnitId)>,
    /// The events that other parts keep track of, in the order in which they happened.
    pub events: Vec<(ClusterName, ClusterEvent)>,
}

impl ClusterChanges {
    /// The clusters of which something has changed that a render can depend on.
    pub fn for_renders(&self) -> impl Iterator<Item = &ClusterName> {
        self.described.iter().chain(&self.linked).chain(&self.reconfigured)
    }

    /// Whether the fleet's holdings may have changed, because a cluster holds something else or has ceased to count.
    pub fn bear_on_holdings(&self) -> bool {
        !self.units.is_empty() || !self.linked.is_empty() || !self.relabelled.is_empty()
    }
}

pub enum ClusterEvent {
    /// The hub sees the cluster under this join ID for the first time, so whatever it heard earlier is void. The fields
    /// are what an earlier hub process stored for the deletion brake.
    Joined {
        objects: Option<u64>,
        held: Option<HeldDeletions>,
    },
    Left,
    Connected,
    Disconnected,
    /// The agent has said how many objects it manages, and which it asks to remove.
    Counted(wire::ClusterReport),
    Statuses(Vec<(ObjectKey, Option<ObjectStatus>)>),
    /// The result of the lookup with this ID. The ID has not been checked yet.
    Answered(Bytes, LookupResult),
    /// The agent has said for the first time that it has applied this content of a unit.
    Applied(UnitId, Digest),
}

impl Clusters {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            records: Table::default(),
            inventory: Inventory::default(),
            states: IndexMap::new(),
            api_lists: HashMap::new(),
            changes: ClusterChanges::default(),
        }
    }

    pub fn take_changes(&mut self) -> ClusterChanges {
        mem::take(&mut self.changes)
    }

    pub fn is_loaded(&self) -> bool {
        self.inventory.is_loaded()
    }

    pub fn get(&self, name: &ClusterName) -> Option<&ClusterState> {
        self.states.get(name).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ClusterName, &ClusterState)> {
        self.states.iter().map(|(name, state)| (name, state.as_ref()))
    }

    pub fn names(&self) -> impl Iterator<Item = &ClusterName> {
        self.states.keys()
    }

    pub fn count(&self) -> usize {
        self.states.len()
    }

    pub fn is_connected(&self, name: &ClusterName) -> bool {
        self.get(name).is_some_and(ClusterState::is_connected)
    }

    pub fn record(&self, name: &ClusterName) -> Option<&ClusterRecord> {
        self.records.get(name.as_str())
    }

    /// All WorkloadClusters, including the ones that are being deleted.
    pub fn records(&self) -> impl Iterator<Item = &ClusterRecord> {
        self.records.values()
    }

    pub fn annotation(&self, name: &ClusterName, key: &str) -> Option<&str> {
        self.record(name)?.annotations.get(key).map(String::as_str)
    }

    /// The steps that give a WorkloadCluster the labels which the hub maintains.
    pub fn label_steps(&self, name: &ClusterName) -> Vec<Step> {
        let (Some(record), Some(state)) = (self.record(name), self.get(name)) else { return Vec::new() };
        let mut missing = BTreeMap::from([(label::CLUSTER_NAME, name.as_str())]);
        if state.description.is_hub {
            missing.insert(label::HUB_CLUSTER, "true");
        }
        missing.retain(|key, value| record.labels.get(*key).is_none_or(|stored| stored != value));
        let mut steps = Vec::new();
        if !missing.is_empty() {
            steps.push(Step::Merge(json!({"metadata": {"labels": missing}})));
        }
        steps.extend(self.inventory.lent_labels_patch(name, record).map(Step::Merge));
        steps
    }

    pub fn observe(&mut self, event: WatchEvent, fx: &mut Effects) {
        for name in self.records.update(event) {
            self.update(&name, fx);
        }
    }

    pub fn observe_managed_clusters(&mut self, event: WatchEvent, fx: &mut Effects) {
        for name in self.inventory.observe_managed_clusters(event) {
            self.update(&name, fx);
        }
    }

    pub fn observe_properties(&mut self, kind: ValuesKind, event: WatchEvent, fx: &mut Effects) {
        match self.inventory.observe_properties(kind, event) {
            ChangedNames::Some(names) => {
                for name in &names {
                    self.update(name, fx);
                }
            }
            ChangedNames::Any => self.update_all(fx),
        }
    }

    pub fn set_kinds(&mut self, kinds: &Kinds, fx: &mut Effects) {
        if self.inventory.follow_managed_clusters(kinds.has_managed_clusters) {
            let query = kinds.has_managed_clusters.then(|| metadata_of(managed_clusters()));
            fx.act(Action::Follow(OptionalWatch::ManagedClusters, query));
            self.update_all(fx);
        }
    }

    fn update_all(&mut self, fx: &mut Effects) {
        for name in Vec::from_iter(self.records.keys().cloned()) {
            self.update(&name, fx);
        }
    }

    /// Recomputes the description of the cluster with this name, after one of the objects that describe it has changed.
    fn update(&mut self, name: &str, fx: &mut Effects) {
        // The schema refuses any other name.
        let Ok(name) = name.parse::<ClusterName>() else { return };
        // Reuse the stored name, so that all parts share one allocation.
        let name = self.states.get_key_value(&name).map_or(name, |(known, _)| known.clone());
        self.changes.observed.insert(name.clone());
        let Some(record) = self.records.get(name.as_str()).filter(|record| !record.deleting) else {
            return self.remove(name, fx);
        };
        let (labels, properties) = self.inventory.describe(&name, record);
        let mut description = Description::new(record, labels, properties, &self.settings);

        let earlier = self.states.get(&name).map(|state| &state.description);
        if earlier.is_none_or(|earlier| earlier.digest != description.digest) {
            self.changes.described.insert(name.clone());
        }
        let was_built_in = earlier.is_some_and(|earlier| earlier.is_built_in);
        if was_built_in != description.is_built_in {
            fx.act(Action::SetBuiltIn(name.clone(), description.is_built_in));
        }
        if earlier.is_none_or(|earlier| earlier.labels != description.labels)
            || was_built_in != description.is_built_in
        {
            self.changes.relabelled.insert(name.clone());
        }
        if let Some(earlier) = earlier
            && earlier.properties == description.properties
        {
            description.properties = earlier.properties.clone();
        } else {
            self.changes.properties.insert(name.clone());
        }
        if let Some(state) = self.states.get_mut(&name)
            && state.join_id() == description.join_id()
        {
            state.description = description;
            return;
        }

        let stored = record.status.as_ref();
        let objects = stored.and_then(|status| status.objects).map(i64::unsigned_abs);
        let held = stored.and_then(|status| status.held_deletions.clone());
        self.changes.events.push((name.clone(), ClusterEvent::Joined { objects, held }));
        self.changes.linked.insert(name.clone());
        fx.act(Action::SetIdentity(name.clone(), description.identity.clone()));
        let state = ClusterState::new(description, record.generation, stored, fx.is_warm());
        self.states.insert_sorted(name, state.into());
    }

    fn remove(&mut self, name: ClusterName, fx: &mut Effects) {
        self.inventory.forget(&name);
        let Some(state) = self.states.shift_remove(&name) else { return };
        for changed in
            [&mut self.changes.described, &mut self.changes.relabelled, &mut self.changes.properties]
        {
            changed.insert(name.clone());
        }
        self.changes.events.push((name.clone(), ClusterEvent::Left));
        let Description { identity, labels, lent_labels: lent, is_built_in, .. } = state.description;
        if is_built_in {
            fx.act(Action::SetBuiltIn(name.clone(), false));
        }
        if let Some(ClusterIdentity { cluster_uid, .. }) = identity {
            fx.act(Action::Remember(FormerCluster { name: name.clone(), cluster_uid, labels, lent }));
        }
        fx.act(Action::SetIdentity(name, None));
    }

    pub fn connect(&mut self, name: &ClusterName, mut agent: AgentInfo, fx: &Effects) {
        let Some(state) = self.states.get_mut(name) else { return };
        for unit in state.replace_holdings(mem::take(&mut agent.holdings)) {
            self.changes.units.insert((name.clone(), unit));
        }
        state.greet(agent, fx.now());
        state.set_link(Link::Connected, fx.wall());
        self.changes.linked.insert(name.clone());
        self.changes.events.push((name.clone(), ClusterEvent::Connected));
    }

    pub fn disconnect(&mut self, name: &ClusterName, fx: &Effects) {
        let Some(state) = self.states.get_mut(name) else { return };
        state.set_link(Link::Disconnected, fx.wall());
        self.changes.linked.insert(name.clone());
        self.changes.events.push((name.clone(), ClusterEvent::Disconnected));
    }

    /// Marks as disconnected the clusters that were connected to an earlier hub process and have not reconnected.
    pub fn end_grace(&mut self, fx: &Effects) {
        let expected = self.iter().filter(|(_, state)| state.link == Link::Expected);
        for name in Vec::from_iter(expected.map(|(name, _)| name.clone())) {
            self.disconnect(&name, fx);
        }
    }

    pub fn hear(&mut self, name: &ClusterName, mut report: Report, fx: &Effects) {
        let apis = report.facts.as_mut().map(|facts| self.share(mem::take(&mut facts.apis)));
        let Some(state) = self.states.get_mut(name) else { return };
        let changes = &mut self.changes;
        let mut events = Vec::new();

        let mut units = report.holdings.map(|holdings| state.replace_holdings(holdings)).unwrap_or_default();
        units.extend(state.change_holdings(report.changed_holdings));
        for (id, unit) in report.units {
            let last = state.units.get(&id);
            if unit.iter().chain(last).any(|report| report.reversion != Reversion::NotAsked) {
                changes.reverted.insert(name.clone());
            }
            if let Some(unit) = unit.as_ref().filter(|unit| unit.completes(last)) {
                events.push(ClusterEvent::Applied(id.clone(), unit.digest));
            }
            if state.record_unit(&id, unit, fx.wall()) {
                units.push(id);
            }
        }
        let has_other_remains = report.remains.is_some() && report.remains != state.remains;
        if !units.is_empty() || apis.is_some() || has_other_remains {
            changes.reported.insert(name.clone());
        }
        changes.units.extend(units.into_iter().map(|unit| (name.clone(), unit)));
        if has_other_remains {
            state.remains = report.remains;
        }
        if apis.is_some() {
            state.apis = apis;
            state.facts = report.facts;
            changes.reconfigured.insert(name.clone());
        }
        if let Some(summary) = report.cluster {
            if mem::replace(&mut state.suspended_at_home, summary.suspended) != summary.suspended {
                changes.reconfigured.insert(name.clone());
            }
            events.push(ClusterEvent::Counted(summary));
        }
        if !report.statuses.is_empty() {
            events.push(ClusterEvent::Statuses(report.statuses));
        }
        events.extend(report.answers.into_iter().map(|(id, result)| ClusterEvent::Answered(id, result)));
        changes.events.extend(events.into_iter().map(|event| (name.clone(), event)));
    }

    fn share(&mut self, apis: Vec<Api>) -> ServedApis {
        let encoded = Vec::from_iter(apis.iter().map(prost::Message::encode_to_vec));
        let digest = Digest::of_parts(encoded.iter().map(Vec::as_slice));
        if self.api_lists.len() == self.api_lists.capacity() {
            self.api_lists.retain(|_, list| list.strong_count() > 0);
        }
        let list = self.api_lists.get(&digest).and_then(Weak::upgrade).unwrap_or_else(|| apis.into());
        self.api_lists.insert(digest, Arc::downgrade(&list));
        ServedApis { digest, list }
    }
}
