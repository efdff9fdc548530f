//! BindingPolicies and Bindings: from the objects that they select to one unit each, and back to their status.

mod binding_spec;
mod compile;
pub mod customize;
mod departures;
mod orphaning;
mod queries;
mod replay;
pub mod resolve;
mod revisions;
mod status;
mod transforms;
mod unit;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use spokesync_api::{BindingPolicySpec, BindingSpec, BindingStatus, names::ClusterName};
use spokesync_proto::{GroupKind, ObjectKey, Unit};
use spokesync_runtime::{Name, RawObject, watch::WatchEvent};

pub use self::writes::{StatusInputs, StatusRemarks};
use self::{
    binding_spec::WantedSpec,
    compile::{CompiledBinding, Records},
    customize::{CustomizeDone, CustomizeJob, Customizer, Selections},
    departures::Departures,
    orphaning::OrphanedSelections,
    resolve::Resolver,
    transforms::Transforms,
    unit::{BindingMode, BindingUnit, UnitInputs},
};
use crate::{
    clusters::{ClusterChanges, ClusterState, Clusters},
    effects::{Action, BodyCache, BodyRequest, Effects},
    history::{ReplayChanges, Replays},
    model::{
        AssignmentChanges, BindingName, Kinds, Match, OwnerId, RevisionId, Settings, Table, WatchId, WriteKey,
    },
    placement::{Fleet, NewSelectors, PlacementChanges, Placements},
    queue::Urgency,
    rollout::{GateChange, RolloutGate, fingerprint, number_of},
    tenants::{TenantChanges, Tenants},
};

pub struct Policies {
    settings: Arc<Settings>,
    policies: Table<BindingPolicySpec, BindingStatus>,
    bindings: Table<BindingSpec, BindingStatus>,
    compiled: BTreeMap<BindingName, CompiledBinding>,
    orphaned: OrphanedSelections,
    transforms: Transforms,
    resolver: Resolver,
    /// The kinds that are watched for objects to select.
    watched: BTreeSet<GroupKind>,
    customizer: Customizer,
    units: BTreeMap<BindingName, BindingUnit>,
    /// The policies whose plan names an earlier revision.
    replaying: BTreeSet<BindingName>,
    departures: Departures,
    /// The Bindings that have changed since the hub started, so that their stored status is outdated.
    outdated: BTreeSet<BindingName>,
    /// The names whose policy or Binding has changed since the last poll.
    observed: BTreeSet<BindingName>,
    /// The Bindings whose `BindingOptions` have changed since the last poll. They are a subset of `observed`.
    reconfigured: BTreeSet<BindingName>,
}

#[derive(Default)]
pub struct PolicyChanges {
    pub assignments: AssignmentChanges,
    pub bindings: BTreeMap<BindingName, BindingChanges>,
    /// The objects that have changed in any way, status included, and that are selected or carry the labels that mark a
    /// returned status.
    pub observed: BTreeSet<ObjectKey>,
    /// Objects whose templates have been expanded anew for some cluster.
    pub expanded: BTreeSet<ObjectKey>,
    /// The record of some policy or Binding has changed.
    pub records: bool,
}

/// What has changed for one Binding in one poll.
#[derive(Default)]
pub struct BindingChanges {
    /// The objects that the Binding has gained or lost, or whose content has changed.
    pub objects: BTreeSet<ObjectKey>,
    /// The clusters that the Binding has gained or lost.
    pub moved: BTreeSet<ClusterName>,
    /// The clusters for which the template expansion of one of the Binding's objects has changed.
    pub expanded: BTreeSet<ClusterName>,
    /// The Binding's rule or options have changed, or how much is known of the kinds that the rule reaches.
    pub general: bool,
}

impl Policies {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            resolver: Resolver::new(&settings.namespace),
            settings,
            policies: Table::default(),
            bindings: Table::default(),
            compiled: BTreeMap::new(),
            orphaned: OrphanedSelections::default(),
            transforms: Transforms::default(),
            watched: BTreeSet::new(),
            customizer: Customizer::default(),
            units: BTreeMap::new(),
            replaying: BTreeSet::new(),
            departures: Departures::default(),
            outdated: BTreeSet::new(),
            observed: BTreeSet::new(),
            reconfigured: BTreeSet::new(),
        }
    }

    pub fn observe_policies(&mut self, event: WatchEvent, clusters: &Clusters) {
        for name in self.policies.update(event) {
            self.recompile(name, clusters);
        }
    }

    pub fn observe_bindings(&mut self, event: WatchEvent, clusters: &Clusters) {
        for name in self.bindings.update(event) {
            self.recompile(name, clusters);
        }
    }

    pub fn observe_transforms(&mut self, event: WatchEvent, fx: &mut Effects) {
        self.transforms.observe(event, fx);
    }

    pub fn observe_workload(&mut self, kind: &GroupKind, watch: WatchId, event: WatchEvent) {
        self.resolver.observe(kind, watch, event);
    }

    pub fn offer_body(&mut self, kind: &GroupKind, watch: WatchId, object: &RawObject) {
        self.resolver.offer_body(kind, watch, object);
    }

    pub fn set_kinds(&mut self, kinds: Kinds) {
        self.resolver.set_kinds(kinds);
    }

    /// Keeps the kind watched because one of its objects holds a status that was returned from a cluster. That status
    /// must be cleared even if no policy is left to select the object.
    pub fn keep_watching(&mut self, kind: &GroupKind) {
        self.resolver.note_marks(kind);
    }

    /// The next job, with its revision if it is for an earlier one.
    pub fn next_job(&mut self) -> Option<(Option<RevisionId>, CustomizeJob)> {
        for name in &self.replaying {
            let Some(unit) = self.units.get_mut(name) else { continue };
            for replay in unit.replays.values_mut().flatten() {
                if let Some(job) = replay.customizer.next_job() {
                    return Some((Some(replay.id.clone()), job));
                }
            }
        }
        Some((None, self.customizer.next_job()?))
    }

    pub fn finish_job(&mut self, revision: Option<RevisionId>, done: CustomizeDone) {
        let Some(revision) = revision else { return self.customizer.finish(done) };
        if let Some(unit) = revision.owner.as_binding().and_then(|name| self.units.get_mut(name))
            && let Some(Ok(replay)) = unit.replays.get_mut(&revision.number)
        {
            replay.customizer.finish(done);
        }
    }

    fn recompile(&mut self, name: BindingName, clusters: &Clusters) {
        let records = Records { policy: self.policies.get(&name), binding: self.bindings.get(&name) };
        let is_orphaned = records.policy.is_none() && self.orphaned.is_announced(&name);
        let last_selection = if is_orphaned { self.last_selection(&name, clusters) } else { None };
        self.orphaned.update(&name, records, last_selection);

        let (rule, compiled) = records.compile(self.orphaned.due(&name)).unzip();
        self.resolver.set_rule(&name, rule);
        let old_options = self.compiled.remove(&name).map(|old| old.options);
        if old_options.as_ref() != compiled.as_ref().map(|new| &new.options) {
            self.reconfigured.insert(name.clone());
        }
        if let Some(compiled) = compiled {
            self.compiled.insert(name.clone(), compiled);
        }
        self.observed.insert(name);
    }

    /// What a policy selects at the moment when it is deleted. Its clusters are matched here, because its selectors may
    /// have changed since the last poll. A selection that may be incomplete is marked as truncated, and so stays
    /// frozen.
    fn last_selection(&self, name: &BindingName, clusters: &Clusters) -> Option<WantedSpec> {
        let workload = self.resolver.workload(name)?;
        let owner = OwnerId::Binding(name.clone());
        let selects = |(name, cluster): &(&ClusterName, &ClusterState)| {
            workload.rule.clusters().matches(&owner, name, cluster, &self.settings.namespace) == Match::Yes
        };
        let destinations = clusters.iter().filter(selects).map(|(name, _)| name.clone()).collect();
        let mut wanted = self.wanted_spec(name, &destinations)?;
        let gaps = self.resolver.gaps(workload);
        wanted.truncated |= gaps.loading || !gaps.errors.is_empty();
        Some(wanted)
    }

    /// The selectors of the policies and Bindings that have changed since the last poll.
    pub fn selectors(&self) -> NewSelectors {
        let selector = |name| self.resolver.workload(name).map(|workload| workload.rule.clusters().clone());
        self.observed.iter().map(|name| (OwnerId::Binding(name.clone()), selector(name))).collect()
    }

    /// Asks for a search of the unwatched kinds for objects that are marked as holding a returned status. It is called
    /// when the hub has become warm, because an earlier hub process may have returned status to kinds that nothing
    /// selects any more.
    pub fn find_marks(&self, fx: &mut Effects) {
        let unwatched = self.resolver.catalog().kinds.values().filter(|kind| kind.watch.is_none());
        fx.act(Action::FindMarks(unwatched.map(|kind| kind.served.resource.clone()).collect()));
    }

    /// Ends the grace period after the hub's start, in which a status that an earlier hub process stored may be kept.
    /// Every Binding's status is derived again.
    pub fn end_grace(&mut self, fleet: Fleet<'_>, fx: &mut Effects) {
        self.outdated.clear();
        for name in self.units.keys() {
            self.request_status(name, Urgency::Outcome, fleet, fx);
        }
    }

    pub fn sync(
        &mut self,
        fleet: Fleet<'_>,
        cluster_changes: &ClusterChanges,
        placement_changes: &PlacementChanges,
        (tenants, tenant_changes): (&Tenants, &TenantChanges),
        replays: (&Replays, &ReplayChanges),
        fx: &mut Effects,
    ) -> PolicyChanges {
        for namespace in &tenant_changes.namespaces {
            self.resolver.set_tenant(namespace, tenants.is_tenant(namespace), fx.wall().as_second());
        }
        for change in self.resolver.plan_watches(&mut self.watched) {
            fx.act(Action::Watch(change));
        }
        for name in &cluster_changes.properties {
            let properties = fleet.clusters.get(name).map(|cluster| cluster.description.properties.clone());
            self.customizer.set_properties(name, properties);
        }
        let mut changes = self.resolve_and_customize(fleet.placements, placement_changes, fx);
        for (name, change) in &changes.bindings {
            changes.assignments.may_remove |=
                change.general || !change.objects.is_empty() || !change.moved.is_empty();
            self.update_unit(name, change, fleet, &mut changes.assignments, fx);
            self.request_status(name, Urgency::Outcome, fleet, fx);
        }
        self.follow_replays(
            replays,
            (fleet, cluster_changes),
            &changes.bindings,
            &mut changes.assignments,
            fx,
        );
        for name in mem::take(&mut self.observed) {
            changes.records = true;
            changes.assignments.desired.extend(self.update_gate(&name, fleet));
            // Usually the watch has only reported the hub's own write, so this is not urgent. A rule that did change
            // was handled above.
            self.request_status(&name, Urgency::Progress, fleet, fx);
        }
        self.follow_clusters(cluster_changes, fleet, &mut changes.assignments, fx);
        changes
    }

    fn resolve_and_customize(
        &mut self,
        placements: &Placements,
        moves: &PlacementChanges,
        fx: &mut Effects,
    ) -> PolicyChanges {
        let resolved = self.resolver.take_changes();
        self.read_bodies(resolved.bodies_needed, fx);
        for namespace in resolved.unstored_guards {
            fx.request_write(WriteKey::Guard(namespace), Urgency::Decision);
        }
        let selections = Selections { resolver: &self.resolver, placements };
        if let Some(removals) = self.transforms.sync(fx) {
            self.customizer.set_removals(removals, selections);
        }
        let mut bindings = BTreeMap::<_, BindingChanges>::new();
        for name in mem::take(&mut self.reconfigured).into_iter().chain(resolved.bindings) {
            bindings.entry(name).or_default().general = true;
        }
        for (name, objects) in resolved.objects {
            for key in &objects {
                self.customizer.update_object(key, selections);
            }
            bindings.entry(name).or_default().objects = objects;
        }
        for (owner, moved) in &moves.moved {
            if let OwnerId::Binding(name) = owner {
                self.customizer.update_clusters(moved, selections);
                bindings.entry(name.clone()).or_default().moved = moved.clone();
            }
        }

        let customized = self.customizer.take_changes();
        for key in &customized.forms {
            for (name, _) in self.resolver.uses_of(key) {
                bindings.entry(name.clone()).or_default().objects.insert(key.clone());
            }
        }
        for (key, clusters) in &customized.expansions {
            for (name, _) in self.resolver.uses_of(key) {
                bindings.entry(name.clone()).or_default().expanded.extend(clusters.iter().cloned());
            }
        }
        let expanded = customized.expansions.into_keys().collect();
        PolicyChanges { bindings, observed: resolved.observed, expanded, ..PolicyChanges::default() }
    }

    fn read_bodies(&self, keys: BTreeSet<ObjectKey>, fx: &mut Effects) {
        for keys in Vec::from_iter(keys).chunk_by(|one, other| one.kind == other.kind) {
            let kind = &keys[0].kind;
            let Some(view) = self.resolver.catalog().kinds.get(kind) else { continue };
            let Some(watch) = &view.watch else { continue };
            fx.act(Action::ReadBodies(BodyRequest {
                cache: BodyCache::Workload(kind.clone(), watch.id),
                resource: view.served.resource.clone(),
                names: keys.iter().map(|key| Name::new(&key.namespace, &key.name)).collect(),
                by_list: keys.len() > 16 && keys.len() > view.objects.len() / 10,
            }));
        }
    }

    fn update_unit(
        &mut self,
        name: &BindingName,
        changes: &BindingChanges,
        fleet: Fleet<'_>,
        assignments: &mut AssignmentChanges,
        fx: &Effects,
    ) {
        assignments.desired.extend(changes.moved.iter().cloned());
        let (Some(workload), Some(compiled)) = (self.resolver.workload(name), self.compiled.get(name)) else {
            self.units.remove(name);
            assignments.desired.extend(self.departures.release(name, fleet.clusters));
            assignments.desired.extend(self.departures.forget_binding(name));
            return;
        };
        let placement = fleet.placements.of_binding(name);
        let inputs =
            UnitInputs { workload, placement, resolver: &self.resolver, customizer: &self.customizer };
        let unit = self.units.entry(name.clone()).or_insert_with(|| BindingUnit::new(name));
        let is_edited = changes.general || !changes.objects.is_empty() || !changes.expanded.is_empty();
        // Changes that arrive while the unit is loading count as part of the edit that started the loading.
        if fx.is_warm() && is_edited && (!unit.loading || unit.changed_at.is_none()) {
            unit.changed_at = Some(fx.now());
        }
        for key in &changes.objects {
            unit.update_object(key, &inputs);
        }
        unit.update_clusters(changes.moved.iter().chain(&changes.expanded));
        if changes.general {
            unit.update_all_clusters();
        }
        let shortfall = |unit: &BindingUnit| [true, false].map(|is_offered| unit.falls_short(is_offered));
        let before = shortfall(unit);
        assignments.desired.append(&mut unit.conclude(&inputs, &compiled.options));
        let revision = unit.inputs_digest().map(|digest| fingerprint(digest, &self.settings.hub_id));
        unit.set_revision(revision.map_or(0, |revision| number_of(&revision)));
        if shortfall(unit) != before {
            assignments.statuses.extend(placement.selected.iter().cloned());
        }

        if unit.on_hold {
            let lost = changes.moved.difference(&placement.selected).cloned();
            self.departures.hold(name, lost, compiled.options.mode == BindingMode::Unusable, fx.is_warm());
        } else {
            assignments.desired.extend(self.departures.release(name, fleet.clusters));
        }
        for cluster in &changes.moved {
            let has_unit =
                fleet.clusters.get(cluster).is_some_and(|state| state.units.contains_key(&unit.id));
            self.departures.set_leaving(name, cluster, has_unit && placement.matched(cluster) == Match::No);
        }
    }

    /// Updates the unit's gate from the policy's stored `status.rollout`. Returns the clusters for which the gate may
    /// have changed.
    fn update_gate(&mut self, name: &BindingName, fleet: Fleet<'_>) -> Vec<ClusterName> {
        let gate = self.records(name).gate(&self.settings.hub_id);
        match self.units.get_mut(name).map(|unit| RolloutGate::replace(&mut unit.gate, gate)) {
            Some(GateChange::All) => fleet.placements.of_binding(name).selected.iter().cloned().collect(),
            Some(GateChange::Clusters(clusters)) => clusters,
            None => Vec::new(),
        }
    }

    fn follow_clusters(
        &mut self,
        changes: &ClusterChanges,
        fleet: Fleet<'_>,
        assignments: &mut AssignmentChanges,
        fx: &mut Effects,
    ) {
        let mut progressed = BTreeSet::new();
        for name in changes.relabelled.iter().filter(|name| fleet.clusters.get(name).is_none()) {
            progressed.extend(self.departures.leaving_from(name).cloned());
            self.departures.forget_cluster(name);
        }
        for name in &changes.linked {
            // The agent may have units of Bindings that lost the cluster under another hub process.
            let connected = fleet.clusters.get(name).filter(|cluster| cluster.is_connected());
            for unit in connected.iter().flat_map(|cluster| &cluster.agent.bindings) {
                if let Some(binding) = unit.as_binding()
                    && let Some((binding, _)) = self.units.get_key_value(binding)
                    && fleet.placements.of_binding(binding).matched(name) == Match::No
                {
                    self.departures.set_leaving(binding, name, true);
                }
            }
            progressed.extend(
                fleet.placements.bindings_on(name).chain(self.departures.leaving_from(name)).cloned(),
            );
        }
        for (name, unit) in &changes.units {
            let Some(binding) = unit.as_binding() else { continue };
            let Some((binding, _)) = self.units.get_key_value(binding) else { continue };
            let report = fleet.clusters.get(name).and_then(|cluster| cluster.units.get(unit));
            let has_left =
                report.is_none_or(|report| report.digest == Unit::default().digest() && !report.removing);
            if has_left && self.departures.set_leaving(binding, name, false) {
                assignments.desired.insert(name.clone());
            }
            progressed.insert(binding.clone());
        }
        // A report of a rollback can change the gate that the cluster is sent. See `ClusterGate::staging`.
        assignments.desired.extend(changes.reverted.iter().cloned());
        for name in &progressed {
            self.request_status(name, Urgency::Progress, fleet, fx);
        }
    }
}
