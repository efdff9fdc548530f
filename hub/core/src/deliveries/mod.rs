//! Deliveries and instances: from their specs to a render for each component and cluster, and back to their status.
//!
//! As with Bindings, whatever is not known to be wanted or unwanted is a hold: a Source that has not been fetched, a
//! render that has failed, a dependency that is not ready.

mod bystanders;
mod catalog;
mod compiled;
mod component;
mod context;
mod evaluate;
mod follow;
mod lookups;
mod observed;
mod offer;
mod on_cluster;
mod order;
mod provenance;
mod queries;
mod removal;
mod rendering;
mod renders;
mod revisions;
mod rush;
mod states;
mod status;
mod variants;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;
use spokesync_api::{Delivery, DeliverySpec, DeliveryStatus, UnitState, names::ClusterName};
use spokesync_proto::{LookupResult, UnitId};
use spokesync_runtime::{ResourceType, watch::WatchEvent};

use self::{
    bystanders::Bystanders, catalog::DeliveryCatalog, component::RenderInputs, context::ClusterContext,
    lookups::Lookups, renders::Renders, revisions::Detours, rush::Rush, states::ClusterDeliveries,
    variants::TemplateContext,
};
pub use self::{
    compiled::CompiledDelivery,
    on_cluster::{ClusterDelivery, ComponentState, Selection},
};
use crate::{
    clusters::ClusterChanges,
    effects::{Action, Effects, RenderDone},
    facades::{FacadeChanges, Facades},
    history::{Plan, Plans, ReplayChanges, Replays},
    model::{AssignmentChanges, DeliveryId, Match, Now, OwnerId, Record, Settings, Store, WriteKey},
    packages::{PackageChanges, Packages},
    placement::{Fleet, NewSelectors, PlacementChanges},
    queue::Urgency,
    rollout::{GateChange, RolloutGate},
    sources::{Demands, Reader, SourceChanges, Sources},
    spec::DeliveryInput,
    tenants::{Refusal, TenantChanges, Tenants},
};

pub struct Deliveries {
    settings: Arc<Settings>,
    records: Store<DeliveryId, Record<DeliverySpec, DeliveryStatus>>,
    catalog: DeliveryCatalog,
    /// The earlier revisions of the Deliveries whose plan names any.
    detours: BTreeMap<DeliveryId, Detours>,
    states: ClusterDeliveries,
    renders: Renders,
    lookups: Lookups,
    rush: Rush,
    bystanders: Bystanders,
    /// For each cluster, the units that were on their way there when their instances were lost with their CRD. The
    /// cluster has yet to report that it holds these units, so they would otherwise be withdrawn.
    lost: BTreeMap<ClusterName, BTreeSet<UnitId>>,
    /// The Deliveries whose stored status is from an earlier hub process, and may still be true.
    inherited: BTreeSet<DeliveryId>,
    outdated: Outdated,
}

/// What the next poll has to work out again. Each step adds work only for a later one.
#[derive(Default)]
struct Outdated {
    /// The Deliveries and instances whose record has changed.
    specs: BTreeSet<DeliveryId>,
    /// The Deliveries that have just been compiled, and so have yet to choose variants for their clusters.
    unvaried: BTreeSet<DeliveryId>,
    /// The Deliveries that may have a variant which is not compiled.
    variants: BTreeSet<DeliveryId>,
    /// The Deliveries whose Sources or values may have changed.
    sources: BTreeSet<DeliveryId>,
    /// The Deliveries for which anything else may have changed that all their clusters depend on.
    components: BTreeSet<DeliveryId>,
    /// The Deliveries whose clusters must be looked for again. A Delivery may concern a cluster that it neither selects
    /// nor has been evaluated for.
    reach: BTreeSet<DeliveryId>,
    /// The pairs of a Delivery and a cluster that must be evaluated again.
    pairs: BTreeSet<(DeliveryId, ClusterName)>,
}

/// The earlier parts of the pipeline, which Deliveries read.
#[derive(Clone, Copy)]
pub struct Upstream<'a> {
    pub fleet: Fleet<'a>,
    pub tenants: &'a Tenants,
    pub sources: &'a Sources,
    pub packages: &'a Packages,
    pub facades: &'a Facades,
    pub replays: &'a Replays,
}

/// What the earlier parts of the pipeline have changed in this poll.
#[derive(Clone, Copy)]
pub struct UpstreamChanges<'a> {
    pub clusters: &'a ClusterChanges,
    pub tenants: &'a TenantChanges,
    pub placements: &'a PlacementChanges,
    pub sources: &'a SourceChanges,
    pub packages: &'a PackageChanges,
    pub facades: &'a FacadeChanges,
    pub replays: &'a ReplayChanges,
}

/// What the Deliveries that have just been compiled ask of the earlier parts of the pipeline.
#[derive(Default)]
pub struct CompiledSpecs {
    pub selectors: NewSelectors,
    pub demands: Demands,
    pub plans: Plans,
}

impl<'a> Upstream<'a> {
    fn render_inputs(self, settings: &'a Settings) -> RenderInputs<'a> {
        RenderInputs {
            settings,
            tenants: self.tenants,
            sources: self.sources,
            packages: self.packages,
            replay: None,
        }
    }
}

impl Deliveries {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            renders: Renders::new(&settings.namespace),
            settings,
            records: Store::default(),
            catalog: DeliveryCatalog::default(),
            detours: BTreeMap::new(),
            states: ClusterDeliveries::default(),
            lookups: Lookups::default(),
            rush: Rush::default(),
            bystanders: Bystanders::default(),
            lost: BTreeMap::new(),
            inherited: BTreeSet::new(),
            outdated: Outdated::default(),
        }
    }

    pub fn observe(&mut self, event: WatchEvent) {
        self.outdated.specs.extend(self.records.observe(event, DeliveryId::new, Record::new));
    }

    pub fn finish_render(&mut self, done: RenderDone, now: Instant) {
        let id = done.delivery.clone();
        for cluster in self.renders.finish(done, now) {
            self.outdated.pairs.insert((id.clone(), cluster));
        }
    }

    /// Records the result of a `get` stage that has read an object on the hub. `version` is that object's
    /// resourceVersion.
    pub fn finish_lookup(&mut self, id: &[u8], result: LookupResult, version: String, fx: &mut Effects) {
        self.outdated.pairs.append(&mut self.lookups.record(None, id, result));
        for (delivery, _) in self.lookups.note_version(id, version) {
            fx.request_write(WriteKey::Delivery(delivery), Urgency::Progress);
        }
    }

    /// Ends the grace period after the hub's start: each status that an earlier hub process has stored is worked out
    /// again.
    pub fn end_grace(&mut self, fx: &mut Effects) {
        for id in mem::take(&mut self.inherited) {
            fx.request_write(WriteKey::Delivery(id), Urgency::Progress);
        }
    }

    pub fn next_timer(&self, fx: &Effects) -> Option<Instant> {
        // An expiry is a time on the wall clock, which can drift from the monotonic clock. So its timer is never set
        // more than an hour ahead.
        let seconds = self.states.next_expiry().map(|time| time.saturating_sub(fx.wall().as_second()));
        let expiry =
            seconds.map(|seconds| fx.now() + Duration::from_secs(seconds.clamp(0, 3600).unsigned_abs()));
        let timers =
            [expiry, self.renders.next_timer(), self.rush.next_timer(), self.bystanders.next_timer()];
        timers.into_iter().flatten().min()
    }

    /// Compiles the Deliveries and instances whose record has changed.
    pub fn compile(
        &mut self,
        (facades, facade_changes): (&Facades, &FacadeChanges),
        fx: &mut Effects,
    ) -> CompiledSpecs {
        let mut specs = CompiledSpecs::default();
        let mut has_other_dependencies = false;
        self.outdated.specs.extend(facade_changes.instances.iter().cloned());
        for id in mem::take(&mut self.outdated.specs) {
            fx.request_write(WriteKey::Delivery(id.clone()), Urgency::Progress);
            let input = self.input(&id, facades);
            // Most changes to a record are the hub's own writes, which leave the input as it was.
            let is_unchanged = input
                .as_ref()
                .zip(self.catalog.get(&id))
                .is_some_and(|(input, compiled)| compiled.is_of(input));
            if !is_unchanged {
                let delivery = input.map(|input| CompiledDelivery::new(&id, input, &self.settings.namespace));
                let selector = delivery.as_ref().map(CompiledDelivery::selector);
                specs.selectors.push((OwnerId::Delivery(id.clone()), selector));
                let demand = delivery.as_ref().map(|delivery| delivery.demand(&self.settings.namespace));
                specs.demands.push((Reader::Delivery(id.clone()), demand.unwrap_or_default()));
                has_other_dependencies |= self.replace(&id, delivery, fx.in_grace());
            }
            self.follow_record(&id, facades, fx);
            let plan = self.stored(&id, facades).map(|stored| match stored.status {
                Some(status) => Plan::new(&status.history, status.rollout.as_ref(), stored.undo_request),
                None => Plan::default(),
            });
            specs.plans.push((OwnerId::Delivery(id), plan));
        }
        if has_other_dependencies {
            self.outdated.components.extend(self.catalog.find_cycles());
        }
        specs
    }

    fn input(&self, id: &DeliveryId, facades: &Facades) -> Option<DeliveryInput> {
        let Some(record) = self.records.get(id) else { return facades.input(id) };
        Some(DeliveryInput {
            owner: record.as_owner(&ResourceType::of::<Delivery>(), json!(record.spec.as_ref().ok())),
            spec: record.spec.clone(),
            is_deleting: record.deleting,
            instance: None,
        })
    }

    /// Replaces a compiled Delivery, or removes it if `delivery` is `None`. Returns whether the dependencies between
    /// Deliveries may have changed.
    fn replace(&mut self, id: &DeliveryId, delivery: Option<CompiledDelivery>, in_grace: bool) -> bool {
        let earlier = self.catalog.replace(id, delivery);
        let needs =
            Vec::from_iter(earlier.iter().chain(self.catalog.get(id)).flat_map(|delivery| &delivery.needs));
        // A dependency that is being deleted may have been waiting for this Delivery to go.
        let deleting = needs
            .iter()
            .filter(|need| self.catalog.get(need).is_some_and(|dependency| dependency.is_deleting));
        self.outdated.components.extend(deleting.map(|need| DeliveryId::clone(need)));
        // The status of a dependant says whether this Delivery exists.
        if earlier.is_some() != self.catalog.get(id).is_some() {
            self.outdated.components.extend(self.catalog.dependants(id).cloned());
        }
        if earlier.is_none() && in_grace {
            self.inherited.insert(id.clone());
        } else {
            self.inherited.remove(id);
        }
        if self.catalog.get(id).is_some_and(CompiledDelivery::has_variants) {
            self.outdated.unvaried.insert(id.clone());
        }
        self.outdated.components.insert(id.clone());
        self.outdated.reach.insert(id.clone());
        !needs.is_empty()
    }

    /// Takes in the fields of a Delivery's record that the hub itself writes: the finalizer and the rollout.
    fn follow_record(&mut self, id: &DeliveryId, facades: &Facades, fx: &mut Effects) {
        let Some(stored) = self.stored(id, facades) else { return };
        if stored.lacks_finalizer {
            fx.request_write(WriteKey::Delivery(id.clone()), Urgency::Decision);
        }
        let has_finalizer = stored.has_finalizer || self.settings.assumes_writes;
        let stored_rollout = stored.status.and_then(|status| status.rollout.clone());
        let Some(delivery) = self.catalog.get_mut(id) else { return };
        let has_gate = delivery.spec.rollout.is_some() && !delivery.spec.dry_run;
        let gate =
            has_gate.then(|| RolloutGate { stored: stored_rollout, salt: self.settings.hub_id.clone() });
        let mut change = RolloutGate::replace(&mut delivery.gate, gate);
        if mem::replace(&mut delivery.has_finalizer, has_finalizer) != has_finalizer {
            change = GateChange::All;
        }
        let is_affected =
            |state: &ClusterDelivery| state.awaits_completion || matches!(change, GateChange::All);
        let affected = self.states.of(id).filter(|(_, state)| is_affected(state)).map(|(cluster, _)| cluster);
        self.outdated.pairs.extend(affected.map(|cluster| (id.clone(), cluster.clone())));
        if let GateChange::Clusters(clusters) = change {
            self.outdated.pairs.extend(clusters.into_iter().map(|cluster| (id.clone(), cluster)));
        }
    }

    /// Expands the templates in components for the clusters that are newly selected or have changed. Returns the
    /// demands of the Deliveries that may need other charts as a result.
    pub fn choose_variants(
        &mut self,
        fleet: Fleet<'_>,
        cluster_changes: &ClusterChanges,
        placement_changes: &PlacementChanges,
    ) -> Demands {
        let has_variants =
            |id: &&DeliveryId| self.catalog.get(id).is_some_and(CompiledDelivery::has_variants);
        let mut pairs = BTreeSet::new();
        for id in mem::take(&mut self.outdated.unvaried) {
            let selected = &fleet.placements.of(&OwnerId::Delivery(id.clone())).selected;
            pairs.extend(selected.iter().map(|cluster| (cluster, id.clone())));
        }
        for (owner, moved) in &placement_changes.moved {
            if let Some(id) = owner.as_delivery().filter(has_variants) {
                pairs.extend(moved.iter().map(|cluster| (cluster, id.clone())));
            }
        }
        for cluster in cluster_changes.for_renders() {
            let selecting = fleet.placements.on(cluster).filter_map(OwnerId::as_delivery);
            pairs.extend(selecting.filter(has_variants).map(|id| (cluster, id.clone())));
        }

        let mut needing = BTreeSet::new();
        for (name, id) in pairs {
            let Some(delivery) = self.catalog.get_mut(&id) else { continue };
            let is_selected = fleet.placements.of(&OwnerId::Delivery(id.clone())).selected.contains(name);
            let context = if is_selected { TemplateContext::of(name, fleet.clusters) } else { None };
            if delivery.choose_variants(name, context.as_ref()) {
                needing.insert(id.clone());
            }
            self.outdated.variants.insert(id);
        }
        let demand = |id: DeliveryId| {
            let demand = self.catalog.get(&id)?.demand(&self.settings.namespace);
            Some((Reader::Delivery(id), demand))
        };
        needing.into_iter().filter_map(demand).collect()
    }

    pub fn sync(
        &mut self,
        upstream: Upstream<'_>,
        changes: UpstreamChanges<'_>,
        fx: &mut Effects,
    ) -> AssignmentChanges {
        let mut assignments = AssignmentChanges::default();
        self.follow_inputs(upstream, changes, fx);
        self.follow_clusters(upstream.fleet.clusters, changes.clusters, fx);
        for (owner, moved) in &changes.placements.moved {
            if let OwnerId::Delivery(id) = owner {
                self.outdated.pairs.extend(moved.iter().map(|cluster| (id.clone(), cluster.clone())));
            }
        }
        self.refresh_components(upstream, &mut assignments, fx);
        for id in mem::take(&mut self.outdated.variants) {
            if let Some(delivery) = self.catalog.get_mut(&id) {
                delivery.compile_variants(upstream.render_inputs(&self.settings));
            }
        }
        for id in mem::take(&mut self.outdated.reach) {
            self.find_clusters(&id, upstream.fleet);
        }
        while let Some(pair) = self.states.pop_expired(fx.wall().as_second()) {
            self.outdated.pairs.insert(pair);
        }
        while let Some((id, cluster)) = self.outdated.pairs.pop_first() {
            if self.update(&id, &cluster, upstream, fx) {
                assignments.statuses.insert(cluster);
            }
        }

        while let Some(job) = self.renders.next_job(fx.now()) {
            fx.act(Action::Render(job.into()));
        }
        for (id, lookup) in self.lookups.take_changes() {
            fx.act(Action::LookUp(id, lookup));
        }
        assignments.desired = self.rush.take_batch(self.renders.waiting_deliveries(), fx.now());
        if changes.facades.kinds {
            assignments.desired.extend(self.follow_instance_kinds(upstream));
        }
        assignments
    }

    /// Evaluates one Delivery for one cluster, and returns whether anything has changed.
    fn update(
        &mut self,
        id: &DeliveryId,
        cluster: &ClusterName,
        upstream: Upstream<'_>,
        fx: &mut Effects,
    ) -> bool {
        let state = self.evaluate(id, cluster, upstream, Now { instant: fx.now(), wall: fx.wall() });
        if state.as_ref() == self.states.get(id, cluster) {
            return false;
        }
        let earlier = self.states.replace(id, cluster, state);
        let earlier = earlier.as_deref();
        let state = self.states.get(id, cluster);
        if let Some(earlier) = earlier
            && self.is_lost_with_its_crd(id, upstream.facades)
        {
            self.lost.entry(cluster.clone()).or_default().extend(earlier.unconfirmed.keys().cloned());
        }

        let renders = BTreeSet::from_iter(state.into_iter().flat_map(ClusterDelivery::renders));
        for render in earlier.into_iter().flat_map(ClusterDelivery::renders) {
            if !renders.contains(&render) {
                self.renders.release(render, cluster);
            }
        }
        let asked_before = Vec::from_iter(earlier.into_iter().flat_map(ClusterDelivery::gets));
        let asked = Vec::from_iter(state.into_iter().flat_map(ClusterDelivery::gets));
        if asked_before != asked {
            let asker = (id.clone(), cluster.clone());
            for get in asked_before.iter().filter(|get| !asked.contains(get)) {
                self.lookups.release(&asker, get);
            }
            // Another Delivery or cluster may have asked for the same lookup, so its answer may be known already.
            self.outdated.pairs.insert(asker);
        }
        if earlier.map(|earlier| &earlier.directives) != state.map(|state| &state.directives) {
            self.rush.tell(id, cluster, fx.now());
        }
        if earlier.is_some_and(|earlier| earlier.is_ready) != state.is_some_and(|state| state.is_ready) {
            let dependants =
                self.catalog.dependants(id).filter(|dependant| self.states.get(dependant, cluster).is_some());
            self.outdated.pairs.extend(dependants.map(|dependant| (dependant.clone(), cluster.clone())));
        }
        let urgency = match state {
            None | Some(ClusterDelivery { is_ready: true, .. }) => Urgency::Outcome,
            Some(state) if state.statuses().any(|status| status.state == UnitState::Failed) => {
                Urgency::Failure
            }
            Some(_) => Urgency::Progress,
        };
        fx.request_write(WriteKey::Delivery(id.clone()), urgency);
        true
    }

    /// Works out the state of one Delivery on one cluster. There is none for a cluster that the Delivery's namespace is
    /// not granted: its units there are withdrawn, and no status names the cluster.
    fn evaluate(
        &mut self,
        id: &DeliveryId,
        name: &ClusterName,
        upstream: Upstream<'_>,
        now: Now,
    ) -> Option<ClusterDelivery> {
        self.vary_replay(id, name, upstream);
        let Fleet { clusters, placements } = upstream.fleet;
        let delivery = self.catalog.get(id)?;
        let cluster = clusters.get(name)?;
        let access = match upstream.tenants.access(id.namespace(), cluster.labels()) {
            Ok(access) => access,
            Err(Refusal::InDoubt) if !delivery.is_deleting => {
                return ClusterDelivery::silent_hold(id, cluster);
            }
            Err(_) => return None,
        };
        let unmet = delivery.needs.iter().find(|need| {
            self.bystanders.awaits_a_fetch(need)
                || self.states.get(need, name).is_none_or(|state| !state.is_ready)
        });
        let unmet = unmet.map(|need| {
            // A tenant must not learn which Deliveries exist in the hub's namespace.
            let is_missing = need.namespace() == id.namespace() && self.catalog.get(need).is_none();
            format!("{}{}", need.name(), if is_missing { ", which does not exist," } else { "" })
        });
        let matched = placements.of(&OwnerId::Delivery(id.clone())).matched(name);
        let is_delivered = matched == Match::Yes
            && delivery.fault().is_none()
            && !delivery.is_deleting
            && !delivery.spec.dry_run;
        let detours = if is_delivered { self.detours.get(id) } else { None };
        let replay = detours.and_then(|detours| Some(detours.replay(detours.course.of(name)?.number)));
        let is_a_newcomer = detours.is_some_and(|detours| detours.course.is_a_newcomer(name));
        let strategy = delivery.strategy.as_ref();
        let context = ClusterContext {
            delivery: replay.clone().and_then(Result::ok).unwrap_or(delivery),
            missing_replay: replay.and_then(Result::err),
            has_finalizer: delivery.has_finalizer,
            gate: if is_a_newcomer { None } else { delivery.gate.as_ref() },
            step: strategy.map(|strategy| &strategy.steps[strategy.step_of(cluster.labels())]),
            name,
            cluster,
            annotations: &clusters.record(name)?.annotations,
            matched,
            access,
            packages: upstream.packages,
            earlier: self.states.get(id, name),
            unmet,
            dependant: self.catalog.blocking_dependant(delivery),
            salt: &self.settings.hub_id,
            now,
        };
        context.evaluate(&mut self.renders, &mut self.lookups)
    }
}
