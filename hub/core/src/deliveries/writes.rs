//! What is written to a Delivery or an instance next: its finalizer, or its status with its rollout.

use std::time::Instant;

use spokesync_api::{
    Compliance, Delivery, DeliveryStatus, Reason, RolloutStatus, UnitState,
    names::{ClusterName, DELIVERY_FINALIZER},
};

use super::{
    Deliveries, Upstream, compiled::CompiledDelivery, on_cluster::ClusterDelivery, status::DeliveryFacts,
};
use crate::{
    clusters::{ClusterState, Clusters, Link},
    effects::Effects,
    history::{Advanced, Review},
    model::{DeliveryId, OwnerId, Write, WriteKey},
    queue::{DELIVERY_PATIENCE, Due},
    rollout::{RolloutDestination, RolloutInput, Trials, suspended, undecided},
    spec::{DeliveryUpdate, InstanceFields, StoredDelivery},
};

impl Deliveries {
    pub fn next_update(
        &mut self,
        id: &DeliveryId,
        due: Due,
        upstream: Upstream<'_>,
        review: Review<'_>,
        fx: &mut Effects,
    ) -> Option<DeliveryUpdate> {
        let is_put_off = self.bystanders.puts_off_status(id);
        let Some(delivery) = self.catalog.get(id) else {
            self.bystanders.settle_status(id);
            return None;
        };
        let stored = self.stored(id, upstream.facades)?;
        // The finalizer is written by itself and at once, as no cluster is sent anything before it is stored.
        if stored.lacks_finalizer && upstream.tenants.serves(id.namespace()) {
            return Some(DeliveryUpdate::AddFinalizer);
        }
        // The evaluation of a bystander's clusters asks for the write again.
        if is_put_off {
            return None;
        }
        let now = fx.now();
        if fx.give_way(WriteKey::Delivery(id.clone()), due, || self.is_part_of_a_rush(delivery, due, now)) {
            return None;
        }
        let (update, is_inherited) = self.decide_update(delivery, stored, upstream, review, fx);
        self.bystanders.settle_status(id);
        if !is_inherited {
            self.inherited.remove(id);
        }
        Some(update)
    }

    /// The write that makes an update to a Delivery. The write for an instance is made by its Facade.
    pub fn write(&self, id: &DeliveryId, update: DeliveryUpdate) -> Option<Write> {
        let record = self.records.get(id)?;
        Some(record.write::<Delivery>(match update {
            DeliveryUpdate::AddFinalizer => record.add_finalizer(DELIVERY_FINALIZER),
            DeliveryUpdate::DropFinalizer => record.drop_finalizer(DELIVERY_FINALIZER),
            DeliveryUpdate::Status(status, _) => record.set_status(*status),
        }))
    }

    /// Whether a status write should be put off because of a rush. A write that would only say that the Delivery is
    /// under way gives way to the work of delivering it. A write that reports a failure is never put off, nor is one
    /// that stores a decision: a rollout's, or the end of a deletion.
    fn is_part_of_a_rush(&self, delivery: &CompiledDelivery, due: Due, now: Instant) -> bool {
        let statuses = || self.states.of(&delivery.id).flat_map(|(_, state)| state.statuses());
        let is_busy = match self.rush.began() {
            Some(began) => due.has_given_way || now < began + DELIVERY_PATIENCE,
            // Clusters are still applying a rush when the hub has finished with it.
            None => due.has_given_way && statuses().any(|status| status.reason == Reason::Applying),
        };
        is_busy
            && delivery.fault().is_none()
            && delivery.spec.rollout.is_none()
            && !delivery.spec.suspend
            && !delivery.is_deleting
            && statuses().all(|status| status.state != UnitState::Failed)
    }

    /// Returns the update, and whether it leaves standing the status of an earlier hub process.
    fn decide_update(
        &self,
        delivery: &CompiledDelivery,
        stored: StoredDelivery<'_>,
        upstream: Upstream<'_>,
        mut review: Review<'_>,
        fx: &mut Effects,
    ) -> (DeliveryUpdate, bool) {
        let clusters = upstream.fleet.clusters;
        let advanced = self.advance_history(delivery, &stored, clusters, &mut review, fx);
        let rollout = self.next_rollout(delivery, &stored, &advanced, upstream, review.trials, fx);
        let history = self.conclude_history(delivery, advanced, rollout.as_ref(), clusters, fx);
        let facts = DeliveryFacts {
            delivery,
            states: self.states.of(&delivery.id).collect(),
            renders: &self.renders,
            dependant: self.catalog.blocking_dependant(delivery),
            rollout: rollout.as_ref(),
            undo: history.undo_message(),
        };
        let unserved = upstream.tenants.unserved(delivery.id.namespace());
        let is_held = facts.dependant.is_some()
            || delivery.is_paused()
            || facts.states.iter().any(|(_, state)| state.holds_finalizer);
        if stored.goes_with_its_crd || delivery.is_deleting && (!is_held || unserved.is_some()) {
            return (DeliveryUpdate::DropFinalizer, false);
        }

        let earlier = stored.status.cloned().unwrap_or_default();
        let status = if let Some(unserved) = unserved {
            DeliveryStatus {
                conditions: unserved.conditions(true, &earlier.conditions, fx.wall()),
                compliance_state: Some(Compliance::NonCompliant),
                // The rollout is kept, or else a revision that has failed would get another try when the grant returns.
                rollout: earlier.rollout,
                history: earlier.history,
                ..DeliveryStatus::default()
            }
        } else {
            let may_stand = fx.in_grace()
                && self.inherited.contains(&delivery.id)
                && earlier.observed_generation == stored.generation
                && earlier.last_handled_reconcile_at == stored.request
                && earlier.history.agrees_on_undo(&history)
                && (earlier.rollout == rollout || rollout.iter().any(|rollout| rollout.undecided));
            if may_stand && is_catching_up(&facts, clusters) {
                let status = DeliveryStatus { history, ..earlier };
                return (DeliveryUpdate::Status(status.into(), InstanceFields::default()), true);
            }
            DeliveryStatus {
                history,
                observed_inputs: self.observed_inputs(delivery, clusters),
                ..facts.status(&earlier, fx.wall())
            }
        };
        let status = DeliveryStatus {
            observed_generation: stored.generation,
            last_handled_reconcile_at: stored.request,
            ..status
        };
        let fields =
            if delivery.instance.is_some() { facts.instance_fields() } else { InstanceFields::default() };
        (DeliveryUpdate::Status(status.into(), fields), false)
    }

    fn next_rollout(
        &self,
        delivery: &CompiledDelivery,
        record: &StoredDelivery<'_>,
        advanced: &Advanced,
        upstream: Upstream<'_>,
        trials: &mut Trials,
        fx: &mut Effects,
    ) -> Option<RolloutStatus> {
        let stored = record.status.and_then(|status| status.rollout.as_ref());
        if delivery.spec.rollout.is_none() && !delivery.is_unreadable {
            return None;
        } else if delivery.fault().is_some()
            || delivery.spec.dry_run
            || delivery.is_deleting
            || advanced.changes_course
        {
            return stored.map(undecided);
        } else if delivery.spec.suspend {
            return stored.map(suspended);
        }
        let course = self.course(&delivery.id);
        let replay = |number| self.detours.get(&delivery.id)?.replay(number).ok();
        let active_units = |cluster| {
            let replay = course.of(cluster).and_then(|detour| replay(detour.number));
            replay.unwrap_or(delivery).active_components().map(|component| &component.unit)
        };
        // The checks of an instance are its Facade's, and so not a tenant's.
        let identity = |cluster: &ClusterState| {
            let access = upstream.tenants.access(delivery.id.namespace(), cluster.labels()).ok()?;
            Some(if delivery.instance.is_some() { String::new() } else { delivery.identity(&access) })
        };
        let selected = self.states.of(&delivery.id).filter(|(_, state)| state.is_selected());
        let destinations = selected.map(|(name, state)| RolloutDestination {
            name,
            units: active_units(name).chain(&state.retiring).collect(),
            is_a_newcomer: course.is_a_newcomer(name),
            target: state.target,
            is_en_route: state.is_en_route,
            obstacle: state.lacks_a_dependency.then_some("waits for a Delivery that this one depends on"),
        });
        let input = RolloutInput {
            owner: OwnerId::Delivery(delivery.id.clone()),
            strategy: delivery.strategy.as_ref()?,
            stored,
            request: record.request.clone(),
            revision: course.undo.map_or(Some(delivery), replay).and_then(CompiledDelivery::revision),
            history: &advanced.history,
            in_effect: advanced.in_effect,
            is_undo: course.undo.is_some(),
            identity: &identity,
            destinations: destinations.collect(),
        };
        input.review(upstream.fleet, &self.settings.hub_id, trials, fx)
    }
}

/// Whether a hub that has just started has yet to fetch, render or hear from clusters all that the Delivery's stored
/// status is based on.
fn is_catching_up(facts: &DeliveryFacts<'_>, clusters: &Clusters) -> bool {
    let is_unheard = |(name, state): &(&ClusterName, &ClusterDelivery)| {
        clusters.get(name).is_some_and(|cluster| cluster.link != Link::Disconnected)
            && state.statuses().any(|status| status.is_brief() || status.reason == Reason::Applying)
    };
    let delivery = facts.delivery;
    // Only a cluster itself knows which units it keeps, so any cluster that has yet to reconnect may have some.
    let may_be_kept =
        delivery.spec.suspend || delivery.spec.keep_on_selector_mismatch || delivery.fault().is_some();
    facts.states.iter().any(is_unheard)
        || may_be_kept && clusters.iter().any(|(_, cluster)| cluster.link == Link::Expected)
}
