//! The hub's core: a state machine that is handed events and the time, and hands back actions.
//!
//! `handle` only records. `poll` then draws the consequences of all that was recorded, so changes
//! with one cause reach a cluster in one picture.

mod bindings;
mod clusters;
mod io;
mod pacer;
mod records;
mod returns;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

pub use io::{Action, Control, Fetch, Input, Now, Step, Write, WriteKey};
use spokesync_api::{
    BindingPolicySpec, BindingSpec, BindingStatus, WorkloadClusterSpec, WorkloadClusterStatus,
    names::ClusterName,
};
use spokesync_proto::{Directive, GroupKind, ObjectKey, Picture, Reserved, UnitId};
use spokesync_runtime::Name;

use self::{pacer::Pacer, records::Table, returns::Return};
use crate::{
    BindingName,
    fleet::{Fleet, Link},
    resolve::Resolver,
    units::BindingUnit,
};

/// How long after the hub's start a cluster that has not been heard is given to come back.
const RECONNECT_GRACE: Duration = Duration::from_secs(60);
/// A delivery that is confirmed within this time never shows as `Ready=False`, and its status
/// writes do not compete with it. It is less than `kubectl wait` takes to start.
const STATUS_GATHER: Duration = Duration::from_millis(25);

pub struct Settings {
    pub namespace: String,
    pub hub_id: String,
    /// Of the cluster whose API server the hub uses.
    pub cluster_uid: Option<String>,
}

pub struct Hub {
    settings: Settings,
    now: Now,
    phase: Phase,
    policies: Table<BindingPolicySpec, BindingStatus>,
    bindings: Table<BindingSpec, BindingStatus>,
    clusters: Table<WorkloadClusterSpec, WorkloadClusterStatus>,

    resolver: Resolver,
    watched: BTreeSet<GroupKind>,
    units: BTreeMap<BindingName, BindingUnit>,
    /// Bindings whose unit is held on whichever cluster has it.
    frozen: BTreeSet<BindingName>,
    /// Bindings that have changed since the hub started, so that their stored status is outdated.
    outdated: BTreeSet<BindingName>,
    fleet: Fleet,
    returns: BTreeMap<ObjectKey, Return>,

    pending: Pending,
    pacer: Pacer<WriteKey>,
    actions: Vec<Action>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The first lists are under way. Nothing is said to a cluster, and nothing is written.
    Loading,
    /// Stored status stands for clusters that have yet to come back.
    Grace {
        until: Instant,
    },
    Running,
}

/// What `poll` has to follow up.
#[derive(Default)]
struct Pending {
    units: BTreeSet<BindingName>,
    pictures: BTreeSet<ClusterName>,
    all_pictures: bool,
}

impl Hub {
    pub fn new(settings: Settings, now: Now) -> Self {
        Self {
            resolver: Resolver::new(&settings.namespace),
            settings,
            now,
            phase: Phase::Loading,
            policies: Table::default(),
            bindings: Table::default(),
            clusters: Table::default(),
            watched: BTreeSet::new(),
            units: BTreeMap::new(),
            frozen: BTreeSet::new(),
            outdated: BTreeSet::new(),
            fleet: Fleet::default(),
            returns: BTreeMap::new(),
            pending: Pending::default(),
            pacer: Pacer::default(),
            actions: Vec::new(),
        }
    }

    /// The hub knows all policies, clusters and objects, as far as they can be known.
    pub fn is_warm(&self) -> bool {
        self.phase != Phase::Loading
    }

    pub fn handle(&mut self, input: Input, now: Now) {
        self.now = now;
        match input {
            Input::Control(Control::Policies, event) => {
                self.policies.observe(event).iter().for_each(|name| self.update_rule(name));
            }
            Input::Control(Control::Bindings, event) => {
                self.bindings.observe(event).iter().for_each(|name| self.update_rule(name));
            }
            Input::Control(Control::Clusters, event) => {
                self.clusters.observe(event).iter().for_each(|name| self.update_cluster(name));
            }
            Input::Kinds(kinds) => self.resolver.set_kinds(kinds),
            Input::Workload(kind, watch, event) => self.resolver.observe(&kind, watch, event),
            Input::Fetched(kind, watch, object) => self.resolver.offer_body(&kind, watch, &object),
            Input::MarksFound(kind) => self.resolver.note_marks(&kind),
            Input::Written(key, result) => {
                self.pacer.finished(&key, result.is_ok(), now.instant);
                if let WriteKey::Workload(object) = &key {
                    self.record_return(object, result);
                }
            }
            Input::Connected(cluster) => self.set_link(&cluster, Link::Connected),
            Input::Disconnected(cluster) => self.set_link(&cluster, Link::Disconnected),
            Input::Reported(cluster, report) => self.record_report(&cluster, report),
        }
    }

    pub fn poll(&mut self, now: Now) -> Vec<Action> {
        self.now = now;
        if self.policies.is_listed() && self.bindings.is_listed() && self.clusters.is_listed() {
            let watches = self.resolver.plan_watches(&mut self.watched);
            self.actions.extend(watches.into_iter().map(Action::Watch));
            self.update_units();
            self.advance_phase();
        }
        if self.is_warm() {
            self.publish();
            self.start_writes();
        }
        mem::take(&mut self.actions)
    }

    /// When `poll` must be called again, if no input comes first.
    pub fn next_timer(&self) -> Option<Instant> {
        match self.phase {
            Phase::Loading => None,
            Phase::Grace { until } => Some(self.pacer.next_timer().map_or(until, |at| at.min(until))),
            Phase::Running => self.pacer.next_timer(),
        }
    }

    fn in_grace(&self) -> bool {
        self.phase != Phase::Running
    }

    fn advance_phase(&mut self) {
        match self.phase {
            Phase::Loading if self.resolver.has_loaded() => {
                self.phase = Phase::Grace { until: self.now.instant + RECONNECT_GRACE };
                let unwatched = self.resolver.catalog().kinds.values().filter(|kind| kind.watch.is_none());
                self.actions
                    .push(Action::FindMarks(unwatched.map(|kind| kind.served.resource.clone()).collect()));
            }
            Phase::Grace { until } if until <= self.now.instant => {
                self.phase = Phase::Running;
                self.outdated.clear();
                self.give_up_on_expected_clusters();
                self.units.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.mark_status(name));
                self.returns.keys().cloned().collect::<Vec<_>>().iter().for_each(|key| self.mark_return(key));
            }
            _ => {}
        }
    }

    fn update_units(&mut self) {
        let mut changes = self.resolver.take_changes();
        self.fetch_bodies(changes.bodies_needed);
        changes.observed.iter().for_each(|key| self.mark_return(key));

        let mut names = mem::take(&mut self.pending.units);
        names.extend(
            changes.bindings.iter().chain(changes.objects.keys()).chain(changes.destinations.keys()).cloned(),
        );
        for name in names {
            let mut objects = changes.objects.remove(&name).unwrap_or_default();
            let moved = changes.destinations.remove(&name).unwrap_or_default();
            if let Some(placement) = self.resolver.placement(&name) {
                let unit = self.units.entry(name.clone()).or_default();
                objects.iter().for_each(|key| unit.update_object(key, placement, &self.resolver));
                if unit.conclude(placement, &self.resolver, self.frozen.contains(&name)) {
                    self.pending.pictures.extend(placement.destinations.iter().cloned());
                }
                if !moved.is_empty() {
                    let returning =
                        placement.objects.iter().filter(|(_, modulation)| modulation.returns_status());
                    objects.extend(returning.map(|(key, _)| key.clone()));
                }
            } else {
                self.units.remove(&name);
            }
            self.pending.pictures.extend(moved);
            objects.iter().for_each(|key| self.mark_return(key));
            self.mark_status(&name);
        }
    }

    fn fetch_bodies(&mut self, keys: BTreeSet<ObjectKey>) {
        let keys = Vec::from_iter(keys);
        for keys in keys.chunk_by(|a, b| a.kind == b.kind) {
            let kind = &keys[0].kind;
            let Some(view) = self.resolver.catalog().kinds.get(kind) else { continue };
            let Some(watch) = &view.watch else { continue };
            self.actions.push(Action::Fetch(Fetch {
                kind: kind.clone(),
                watch: watch.id,
                resource: view.served.resource.clone(),
                names: keys.iter().map(|key| Name::new(&key.namespace, &key.name)).collect(),
                by_list: keys.len() > 16 && keys.len() > view.objects.len() / 10,
            }));
        }
    }

    fn publish(&mut self) {
        let mut clusters = mem::take(&mut self.pending.pictures);
        if mem::take(&mut self.pending.all_pictures) {
            clusters.extend(self.fleet.members.keys().cloned());
        }
        for cluster in clusters {
            if self.fleet.members.get(&cluster).is_some_and(|member| member.link == Link::Connected) {
                let picture = self.picture(&cluster);
                self.actions.push(Action::Publish(cluster, picture));
            }
        }
    }

    fn picture(&self, cluster: &ClusterName) -> Picture {
        // Where a frozen Binding went is known only from its stored spec, which may have lagged.
        let frozen = self.frozen.iter().map(|name| (name, Directive::hold(Reserved::default())));
        let bound = self.resolver.bindings_to(cluster);
        let bound = bound.filter_map(|name| Some((name, self.units.get(name)?.directive.clone())));
        let mut picture = Picture::new();
        picture.extend(frozen.chain(bound).map(|(name, directive)| (UnitId::binding(name), directive)));
        picture
    }

    fn mark_status(&mut self, binding: &BindingName) {
        let at = self.now.instant + STATUS_GATHER;
        self.pacer.mark(WriteKey::Binding(binding.clone()), at);
        self.pacer.mark(WriteKey::Policy(binding.clone()), at);
    }

    fn start_writes(&mut self) {
        while let Some(key) = self.pacer.pop(self.now.instant) {
            let write = match &key {
                WriteKey::Binding(name) => self.binding_write(name),
                WriteKey::Policy(name) => self.policy_write(name),
                WriteKey::Cluster(name) => self.cluster_write(name),
                WriteKey::Workload(object) => self.return_write(object),
            };
            if let Some(write) = write.filter(|write| !write.steps.is_empty()) {
                self.pacer.started(&key);
                self.actions.push(Action::Write(key, write));
            }
        }
    }
}
