//! Which pairs of a Delivery and a cluster must be evaluated again, after a change in an earlier part of the pipeline.

use std::mem;

use spokesync_api::names::ClusterName;
use spokesync_proto::UnitId;

use super::{Deliveries, Upstream, UpstreamChanges, bystanders::Reading};
use crate::{
    clusters::{ClusterChanges, ClusterEvent, ClusterState, Clusters},
    effects::Effects,
    model::{AssignmentChanges, DeliveryId, OwnerId, WriteKey, namespace_of},
    placement::Fleet,
    queue::Urgency,
    sources::Reader,
};

impl Deliveries {
    /// Compiles the components whose inputs have changed, and marks their clusters for evaluation.
    pub(super) fn refresh_components(
        &mut self,
        upstream: Upstream<'_>,
        assignments: &mut AssignmentChanges,
        fx: &mut Effects,
    ) {
        let mut changed = mem::take(&mut self.outdated.components);
        let refreshed = &changed | &mem::take(&mut self.outdated.sources);
        // Only one in each poll, so that no poll is long.
        changed.extend(self.bystanders.pop_due(fx.now()));
        for id in &refreshed | &changed {
            if self.bystanders.awaits_a_fetch(&id) {
                self.wake_waiters(&id, assignments);
            }
        }
        for id in refreshed {
            let is_changed = changed.contains(&id);
            let before = if is_changed { None } else { self.reading(&id) };
            if let Some(delivery) = self.catalog.get_mut(&id) {
                delivery.refresh(upstream.render_inputs(&self.settings));
            }
            self.update_detours(&id, upstream);
            if is_changed || !self.bystanders.admit(&id, before, self.reading(&id), fx.now()) {
                changed.insert(id);
            }
        }
        for id in changed {
            self.bystanders.release(&id);
            self.outdated.pairs.extend(self.states.of(&id).map(|(cluster, _)| (id.clone(), cluster.clone())));
            let urgency =
                if self.bystanders.owes_a_status(&id) { Urgency::Outcome } else { Urgency::Progress };
            fx.request_write(WriteKey::Delivery(id), urgency);
        }
    }

    /// Marks the removals and the dependants that may have waited for a bystander's fetch.
    fn wake_waiters(&mut self, id: &DeliveryId, assignments: &mut AssignmentChanges) {
        assignments.statuses.extend(self.states.of(id).map(|(cluster, _)| cluster.clone()));
        for dependant in self.catalog.dependants(id) {
            let waiting = self.states.of(dependant).filter(|(_, state)| state.lacks_a_dependency);
            self.outdated.pairs.extend(waiting.map(|(cluster, _)| (dependant.clone(), cluster.clone())));
        }
    }

    /// Returns `None` for a Delivery whose evaluation must not be put off. A preview waits for no timer.
    fn reading(&self, id: &DeliveryId) -> Option<Reading> {
        if self.settings.assumes_writes || self.detours.contains_key(id) {
            return None;
        }
        Reading::of(self.catalog.get(id)?)
    }

    pub(super) fn follow_inputs(
        &mut self,
        upstream: Upstream<'_>,
        changes: UpstreamChanges<'_>,
        fx: &mut Effects,
    ) {
        for reader in &changes.sources.readers {
            if let Reader::Delivery(id) = reader {
                self.outdated.sources.insert(id.clone());
            }
        }
        self.outdated
            .components
            .extend(changes.replays.courses.iter().filter_map(OwnerId::as_delivery).cloned());
        if changes.packages.any {
            self.outdated.components.extend(self.detours.keys().cloned());
        }
        let namespaces = &changes.sources.namespaces;
        if changes.tenants.is_empty() && namespaces.is_empty() && !changes.packages.any {
            return;
        }
        for delivery in self.catalog.iter() {
            let id = &delivery.id;
            let is_regranted = changes.tenants.concern(id.namespace());
            // A component may use any chart repository or keyring of the Delivery's namespace, or of its Package's
            // namespace.
            let mut homes =
                delivery.packages.iter().map(|package| namespace_of(package)).chain([id.namespace()]);
            if is_regranted
                || homes.any(|namespace| namespaces.contains(namespace))
                || changes.packages.any && !delivery.packages.is_empty()
            {
                self.outdated.components.insert(id.clone());
            }
            if is_regranted {
                self.outdated.reach.insert(id.clone());
                if self.stored(id, upstream.facades).is_some_and(|stored| stored.lacks_finalizer) {
                    fx.request_write(WriteKey::Delivery(id.clone()), Urgency::Decision);
                }
            }
        }
    }

    pub(super) fn follow_clusters(
        &mut self,
        clusters: &Clusters,
        changes: &ClusterChanges,
        fx: &mut Effects,
    ) {
        for (name, event) in &changes.events {
            match event {
                ClusterEvent::Joined { .. } => self.lookups.forget_answers(name),
                ClusterEvent::Answered(id, result) => {
                    self.outdated.pairs.append(&mut self.lookups.record(Some(name), id, result.clone()));
                }
                ClusterEvent::Connected => {
                    for (id, state) in self.states.on(name) {
                        for render in state.renders() {
                            self.renders.resume(id, render);
                        }
                    }
                }
                _ => {}
            }
        }
        for name in changes.for_renders() {
            let evaluated = self.states.on(name).map(|(id, _)| id);
            let held = clusters.get(name).into_iter().flat_map(ClusterState::all_holdings);
            let held = held.filter_map(|(unit, _)| Some(&self.catalog.owner_of(unit)?.id));
            let concerned = evaluated.chain(held).chain(self.catalog.deleting());
            self.outdated.pairs.extend(concerned.map(|id| (id.clone(), name.clone())));
        }
        // A Delivery's status says which state of its clusters it is about.
        for (id, _) in changes.described.iter().flat_map(|name| self.states.on(name)) {
            fx.request_write(WriteKey::Delivery(id.clone()), Urgency::Progress);
        }
        for (name, unit) in &changes.units {
            if let Some(delivery) = self.catalog.owner_of(unit) {
                self.outdated.pairs.insert((delivery.id.clone(), name.clone()));
            }
        }
    }

    /// Marks a Delivery for evaluation on the clusters that it selects, that hold one of its units, or that its
    /// deletion may have to wait for.
    pub(super) fn find_clusters(&mut self, id: &DeliveryId, fleet: Fleet<'_>) {
        let Some(delivery) = self.catalog.get(id) else { return };
        let concerned = fleet.clusters.iter().filter(|(_, cluster)| match &cluster.holdings {
            Some(_) => cluster.holdings_of(id).next().is_some(),
            None => delivery.is_deleting,
        });
        let selected = &fleet.placements.of(&OwnerId::Delivery(id.clone())).selected;
        let clusters = concerned.map(|(name, _)| name).chain(selected);
        self.outdated.pairs.extend(clusters.map(|cluster| (id.clone(), cluster.clone())));
    }

    /// Reacts to a change in how much is known of Facades' instances. Returns the clusters on which that change decides
    /// whether a unit is held.
    pub(super) fn follow_instance_kinds(&mut self, upstream: Upstream<'_>) -> Vec<ClusterName> {
        let mut clusters = Vec::from_iter(self.lost.keys().cloned());
        self.lost.retain(|_, units| {
            units.retain(|unit| {
                DeliveryId::of_unit(unit).is_some_and(|id| upstream.facades.has_lost_kind_of(&id))
            });
            !units.is_empty()
        });
        let belongs_to_an_instance =
            |unit: &UnitId| DeliveryId::of_unit(unit).is_some_and(|id| id.instance_kind().is_some());
        for (name, cluster) in upstream.fleet.clusters.iter() {
            if cluster.all_holdings().any(|(unit, _)| belongs_to_an_instance(unit)) {
                clusters.push(name.clone());
            }
        }
        clusters
    }
}
