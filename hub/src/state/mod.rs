//! The hub's core: a state machine that is handed events and the time, and hands back actions.
//!
//! `handle` only records. `poll` then draws the consequences of all that was recorded, so changes
//! with one cause reach a cluster in one picture.

mod bindings;
mod catch_up;
mod clusters;
mod combined;
mod configs;
mod deletions;
mod deliveries;
mod enrolments;
mod events;
pub mod explain;
mod facades;
mod fleet_report;
mod foresight;
mod gather;
mod inputs;
mod inquiries;
mod instances;
mod inventory;
mod io;
mod orphans;
mod owners;
mod pacer;
mod packages;
mod pictures;
mod readings;
mod records;
mod reports;
mod returns;
mod rollouts;
mod rush;
mod sources;
mod tenants;
mod transforms;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    iter, mem,
    sync::Arc,
    time::{Duration, Instant},
};

pub use crate::{
    deliver::{FetchDone, RenderDone, RenderJob},
    fleet::{AgentFacts, Report},
    link::reports::{admit, agent_facts},
    resolve::{Kinds, WatchChange, WatchId},
};
pub use enrolments::InstallJob;
pub use io::{
    Action, Control, Feed, Fetch, Input, Now, Probe, Step, Watched, Write, WriteKey, without_private_secrets,
};
use ipnet::IpNet;
pub use readings::{ClusterReading, Readings};
use spokesync_api::{
    BindingPolicySpec, BindingSpec, BindingStatus, CustomTransformSpec, CustomTransformStatus, DeliverySpec,
    DeliveryStatus, PackageSpec, PackageStatus, RolloutStatus, SourceSpec, SourceStatus, StatusCollectorSpec,
    StatusCollectorStatus, WorkloadClusterSpec, WorkloadClusterStatus, names::ClusterName,
};
use spokesync_proto::{Digest, GroupKind, ObjectKey};
use spokesync_render::{Limits, render::Sandbox};
use spokesync_runtime::{Labels, survey::Packaging, watch::WatchEvent};

use self::{
    catch_up::CatchUp, combined::Combined, deletions::Review, enrolments::Enrolments, events::Events,
    facades::Facades, fleet_report::Overview, inventory::Inventory, pacer::Pacer, packages::Packages,
    records::Table, reports::Reports, returns::Return, rush::Rush, tenants::Tenants,
};
use crate::{
    BindingName,
    brake::Brake,
    combine::Combiner,
    customize::Customizer,
    deliver::{ConfigStores, Deliveries, Key, Renders, Supplies, Workbench},
    fleet::{Fleet, Link},
    jobs::{Done, Job},
    resolve::Resolver,
    rollout::Strategy,
    units::{BindingUnit, Terms},
};

/// How long after the hub's start a cluster that has not been heard is given to come back.
const RECONNECT_GRACE: Duration = Duration::from_secs(60);

/// The least time between two writes to an owner with a rollout, each of which is a batch of decisions.
const ROLLOUT_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Settings {
    pub namespace: String,
    pub hub_id: String,
    /// Of the cluster whose API server the hub uses.
    pub cluster_uid: Option<String>,
    /// Changes when the hub's CRDs are created anew.
    pub installation: String,
    pub deletion_brake: u64,
    pub packaging: Packaging,
    pub limits: Limits,
    /// The loopback and link-local addresses that tenants may reach all the same.
    pub tenant_networks: Arc<[IpNet]>,
    /// See `Recipe::sandbox`.
    pub sandbox: Option<Arc<Sandbox>>,
    /// Its writes are dropped, so it must wait for none.
    pub is_preview: bool,
}

pub struct Hub {
    settings: Settings,
    now: Now,
    phase: Phase,
    policies: Table<BindingPolicySpec, BindingStatus>,
    bindings: Table<BindingSpec, BindingStatus>,
    clusters: Table<WorkloadClusterSpec, WorkloadClusterStatus>,
    transforms: Table<CustomTransformSpec, CustomTransformStatus>,
    collectors: Table<StatusCollectorSpec, StatusCollectorStatus>,
    sources: Table<SourceSpec, SourceStatus>,
    delivery_records: Table<DeliverySpec, DeliveryStatus>,
    package_records: Table<PackageSpec, PackageStatus>,
    configs: ConfigStores,
    tenants: Tenants,
    facades: Facades,
    enrolments: Enrolments,
    /// The labels of the clusters whose API server is the hub's own, which the resolver must not know.
    hub_clusters: BTreeMap<ClusterName, Labels>,
    inventory: Inventory,

    resolver: Resolver,
    watched: BTreeSet<GroupKind>,
    compiled_transforms: BTreeMap<Arc<str>, transforms::Compiled>,
    customizer: Customizer,
    terms: BTreeMap<BindingName, Terms>,
    units: BTreeMap<BindingName, BindingUnit>,
    holds: BTreeMap<BindingName, pictures::Hold>,
    /// The clusters that each Binding has lost, until they have removed what it had sent.
    leaving: BTreeMap<BindingName, BTreeSet<ClusterName>>,
    bequests: BTreeMap<BindingName, orphans::Bequest>,
    /// Bindings that have changed since the hub started, so that their stored status is outdated.
    outdated: BTreeSet<BindingName>,
    supplies: Supplies,
    packages: Packages,
    deliveries: Deliveries,
    bench: Workbench,
    rush: Rush,
    /// Of each cluster, what its Deliveries last saw of its record.
    descriptions: HashMap<ClusterName, Digest>,
    /// Deliveries whose stored status is from an earlier hub process, and may still be true.
    catching_up: BTreeSet<Key>,
    /// Of the policies that are valid, and have a rollout.
    strategies: BTreeMap<BindingName, Strategy>,
    /// Of each owner with a rollout, the stored status that its clusters have been told by.
    clearances: BTreeMap<WriteKey, Option<RolloutStatus>>,
    fleet: Fleet,
    returns: BTreeMap<ObjectKey, Return>,
    brake: Brake,
    review: Review,
    catch_up: CatchUp,
    combiner: Combiner,
    combined: Combined,
    reports: Reports,
    overview: Overview,
    events: Events,

    pending: Pending,
    backlogs: BTreeMap<BindingName, gather::Backlog>,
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
    transforms: bool,
    plans: BTreeSet<Key>,
    sources: BTreeSet<Key>,
    /// Deliveries whose Sources or values may have changed.
    recipes: BTreeSet<Key>,
    sites: BTreeSet<(Key, ClusterName)>,
}

impl Hub {
    pub fn new(settings: Settings, now: Now) -> Self {
        Self {
            resolver: Resolver::new(&settings.namespace),
            brake: Brake::new(settings.deletion_brake),
            bench: Workbench { renders: Renders::new(&settings.namespace), ..Workbench::default() },
            review: Review::Idle,
            catch_up: CatchUp::default(),
            settings,
            now,
            phase: Phase::Loading,
            policies: Table::default(),
            bindings: Table::default(),
            clusters: Table::default(),
            transforms: Table::default(),
            collectors: Table::default(),
            sources: Table::default(),
            delivery_records: Table::default(),
            package_records: Table::default(),
            packages: Packages::default(),
            configs: ConfigStores::default(),
            tenants: Tenants::default(),
            facades: Facades::default(),
            enrolments: Enrolments::default(),
            hub_clusters: BTreeMap::new(),
            supplies: Supplies::default(),
            deliveries: Deliveries::default(),
            rush: Rush::default(),
            descriptions: HashMap::new(),
            catching_up: BTreeSet::new(),
            inventory: Inventory::default(),
            watched: BTreeSet::new(),
            compiled_transforms: BTreeMap::new(),
            customizer: Customizer::default(),
            terms: BTreeMap::new(),
            units: BTreeMap::new(),
            holds: BTreeMap::new(),
            leaving: BTreeMap::new(),
            bequests: BTreeMap::new(),
            outdated: BTreeSet::new(),
            strategies: BTreeMap::new(),
            clearances: BTreeMap::new(),
            fleet: Fleet::default(),
            returns: BTreeMap::new(),
            combiner: Combiner::default(),
            combined: Combined::default(),
            reports: Reports::new(now.instant),
            overview: Overview::default(),
            events: Events::new(now.instant),
            pending: Pending::default(),
            backlogs: BTreeMap::new(),
            pacer: Pacer::new(WriteKey::first_gap),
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
            Input::Control(control, event) => self.observe(control, event),
            Input::Followed(feed, event) => match feed {
                Feed::ManagedClusters => self.observe(Control::ManagedClusters, event),
                Feed::Namespaces => self.observe_namespaces(event),
                Feed::Configs(kind, namespace) => self.observe_config(kind, &namespace, event),
                Feed::Definition(name) => self.observe_definition(&name, event),
                Feed::Instances(name) => self.observe_instances(&name, event),
                Feed::ClusterApi => self.observe_cluster_api(event),
            },
            Input::LookedUp(id, finding, version) => self.record_own_answer(&id, finding, version),
            Input::CaughtUp(result) => self.record_catch_up(result),
            Input::Installed(key, result) => self.record_install(&key, result),
            Input::Expanders(expanders) => self.record_expanders(expanders),
            Input::Kinds(kinds) => {
                self.follow_managed_clusters(kinds.has_managed_clusters);
                self.resolver.set_kinds(kinds);
                self.follow_cluster_api();
            }
            Input::Surveyed(survey) => {
                self.overview.survey = Some(survey);
                self.mark_fleet_report();
            }
            Input::Done(Done::Rendered(done)) => self.customizer.finish(done),
            Input::Done(Done::Combined(done)) => self.combiner.finish(done),
            Input::Workload(kind, watch, event) => self.resolver.observe(&kind, watch, event),
            Input::Fetched(kind, watch, object) => self.resolver.offer_body(&kind, watch, &object),
            Input::MarksFound(kind) => self.resolver.note_marks(&kind),
            Input::Written(key, result) => {
                self.pacer.finished(&key, result.is_ok(), now.instant);
                match &key {
                    WriteKey::Workload(object) => self.record_return(object, result),
                    WriteKey::Combined(name) => self.record_combined(name, result),
                    WriteKey::Definition(name) => self.record_definition(name, result),
                    WriteKey::Delivery(key) => {
                        result.err().iter().for_each(|error| self.record_refused_status(key, error))
                    }
                    // Its report needs another turn.
                    WriteKey::Cluster(name) if result.is_err() => self.reports.mark(name, now.instant),
                    _ => {}
                }
            }
            Input::SourceFetched(done) => self.record_fetch(done),
            Input::Rendered(done) => self.record_render(done),
            Input::Programs(programs) => {
                self.overview.programs = Some(programs);
                self.mark_fleet_report();
            }
            Input::StillInstalled => self.decide_deletions(),
            Input::Connected(cluster, mut agent) => {
                self.replace_holdings(&cluster, mem::take(&mut agent.holdings));
                self.fleet
                    .members
                    .entry(cluster.clone())
                    .and_modify(|member| member.greet(agent, now.instant));
                self.set_link(&cluster, Link::Connected);
                self.resume_renders(&cluster);
            }
            Input::Disconnected(cluster) => self.set_link(&cluster, Link::Disconnected),
            Input::Reported(cluster, report) => self.record_report(&cluster, report),
        }
    }

    fn observe(&mut self, control: Control, event: WatchEvent) {
        let is_vital = matches!(
            control,
            Control::Policies
                | Control::Bindings
                | Control::Clusters
                | Control::Deliveries
                | Control::Facades
                | Control::Grants
        );
        if is_vital && matches!(&event, WatchEvent::Failed(error) if error.is_not_found()) {
            self.check_installation();
        }
        match control {
            Control::Policies => self.follow(control, |hub| hub.policies.update(event), Self::update_rule),
            Control::Bindings => self.follow(control, |hub| hub.bindings.update(event), Self::update_rule),
            Control::Clusters => {
                self.follow(control, |hub| hub.clusters.update(event), |hub, name| hub.update_cluster(name))
            }
            Control::Transforms => {
                self.follow(control, |hub| hub.transforms.update(event), Self::update_transform)
            }
            Control::Collectors => self.follow(
                control,
                |hub| hub.collectors.update(event),
                |hub, name| hub.update_collector(name),
            ),
            Control::FleetReport => self.follow(control, |hub| hub.overview.stored.update(event), |_, _| {}),
            Control::Sources => self.follow(
                control,
                |hub| hub.sources.update(event),
                |hub, key| hub.pending.sources.extend([key.clone()]),
            ),
            Control::Deliveries => self.follow(
                control,
                |hub| hub.delivery_records.update(event),
                |hub, key| hub.pending.plans.extend([key.clone()]),
            ),
            Control::Packages => {
                self.follow(control, |hub| hub.package_records.update(event), Self::observe_package)
            }
            Control::Facades => {
                self.follow(control, |hub| hub.facades.records.update(event), Self::observe_facade)
            }
            Control::Grants => {
                self.follow(control, |hub| hub.tenants.records.update(event), Self::observe_grant)
            }
            Control::Combined => self.observe_combined(event),
            Control::ManagedClusters => {
                let changed = self.inventory.managed_clusters.as_mut().map(|table| table.update(event));
                changed.iter().flatten().for_each(|name| self.update_cluster(name));
            }
            Control::PropertyConfigMaps | Control::PropertySecrets => {
                match self.inventory.observe_properties(control == Control::PropertySecrets, event) {
                    Some(changed) => changed.iter().for_each(|name| self.update_cluster(name)),
                    None => self.update_all_clusters(),
                }
            }
        }
    }

    /// `record` returns the names of the objects that have changed.
    fn follow(
        &mut self,
        control: Control,
        record: impl FnOnce(&mut Self) -> Vec<Arc<str>>,
        update: fn(&mut Self, &Arc<str>),
    ) {
        for name in record(self) {
            update(self, &name);
            self.announce(control, &name);
        }
        self.mark_fleet_report();
    }

    /// All that steers the hub has been read once. Until then, it concludes nothing.
    fn has_controls(&self) -> bool {
        let tables = [self.policies.is_listed(), self.bindings.is_listed(), self.clusters.is_listed()];
        let more = [self.transforms.is_listed(), self.collectors.is_listed(), self.combined.is_listed()];
        let more = more.into_iter().chain([
            self.sources.is_listed(),
            self.package_records.is_listed(),
            self.delivery_records.is_listed(),
            self.facades.records.is_listed(),
            self.tenants.is_loaded(),
        ]);
        self.is_warm() || tables.into_iter().chain(more).all(|listed| listed) && self.inventory.is_loaded()
    }

    pub fn poll(&mut self, now: Now) -> Vec<Action> {
        self.now = now;
        if self.has_controls() {
            let watches = self.resolver.plan_watches(&mut self.watched);
            self.actions.extend(watches.into_iter().map(Action::Watch));
            self.update_units();
            self.update_combinations();
            let renders = iter::from_fn(|| self.customizer.next_job()).map(Job::Render);
            let rows = iter::from_fn(|| self.combiner.next_job(&self.fleet)).map(Job::Combine);
            self.actions.extend(renders.chain(rows).map(Action::Run));
            self.advance_phase();
            self.update_deliveries();
        }
        if self.is_warm() {
            self.tend_catch_up();
            if matches!(self.review, Review::Due(at) if at <= now.instant) {
                self.start_review();
            }
            self.publish();
            self.tend_reports();
            self.probe_expanders();
            self.start_writes();
        }
        mem::take(&mut self.actions)
    }

    /// When `poll` must be called again, if no input comes first.
    pub fn next_timer(&self) -> Option<Instant> {
        let grace = match self.phase {
            Phase::Loading => return None,
            Phase::Grace { until } => Some(until),
            Phase::Running => None,
        };
        let review = if let Review::Due(at) = self.review { Some(at) } else { None };
        [
            grace,
            review,
            self.catch_up.next_timer(),
            self.pacer.next_timer(),
            self.supplies.next_timer(),
            self.bench.renders.next_timer(),
            self.next_expiry(),
            self.overview.next_probe,
            self.rush.next_batch,
            self.reports.next_timer(self.now.instant),
        ]
        .into_iter()
        .flatten()
        .min()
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
                self.pending.recipes.append(&mut self.catching_up);
                self.give_up_on_expected_clusters();
                self.mark_deferred();
                self.units.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.mark_status(name));
                self.returns.keys().cloned().collect::<Vec<_>>().iter().for_each(|key| self.mark_return(key));
            }
            _ => {}
        }
    }

    fn start_writes(&mut self) {
        while let Some(key) = self.pacer.pop(self.now.instant) {
            if let WriteKey::Binding(name) | WriteKey::Policy(name) = &key {
                self.check_for_changes(name);
            }
            let write = match &key {
                WriteKey::Binding(name) if self.postpone_binding(name) => None,
                WriteKey::Binding(name) => self.binding_write(name),
                WriteKey::Policy(name) => self.policy_write(name),
                WriteKey::Cluster(name) => self.cluster_write(name),
                WriteKey::Transform(name) => self.transform_write(name),
                WriteKey::Collector(name) => self.collector_write(name),
                WriteKey::Combined(name) => self.combined_write(name),
                WriteKey::Source(key) => self.source_write(key),
                WriteKey::Package(key) => self.package_write(key),
                WriteKey::Delivery(key) if self.lacks_finalizer(key) => self.finalizer_write(key),
                WriteKey::Delivery(key) if self.postpone_delivery(key) => None,
                WriteKey::Delivery(key) => self.delivery_write(key),
                WriteKey::Grant(name) => self.grant_write(name),
                WriteKey::Facade(name) => self.facade_write(name),
                WriteKey::Definition(name) => self.definition_write(name),
                WriteKey::Enrolment(key) => self.enrolment_write(key),
                WriteKey::Guard(namespace) => self.guard_write(namespace),
                WriteKey::FleetReport => self.fleet_report_write(),
                WriteKey::Workload(object) => self.return_write(object),
            };
            if let Some(write) = write.filter(|write| !write.steps.is_empty()) {
                let is_a_finalizer = matches!(&key, WriteKey::Delivery(key) if self.lacks_finalizer(key));
                self.pacer.started(
                    &key,
                    if self.has_rollout(&key) && !is_a_finalizer { ROLLOUT_GAP } else { Duration::ZERO },
                );
                self.actions.push(Action::Write(key, write));
            }
        }
    }
}
