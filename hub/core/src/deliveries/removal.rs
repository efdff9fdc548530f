//! The removal of the units that a cluster has of a Delivery, and that the Delivery does not want there any more.

use std::{collections::BTreeSet, sync::Arc};

use spokesync_api::{Reason, RolloutState, UnitState};
use spokesync_proto::{
    DEPARTURE_PROTOCOL_VERSION, DesiredState, Directive, Unit, UnitId,
    wire::{Holding, Terms, staging::Gate},
};

use super::{
    context::ClusterContext,
    on_cluster::{ClusterDelivery, ComponentState},
};
use crate::{
    model::{Status, hold},
    rollout::{ClusterGate, fingerprint},
};

fn removing(holding: Option<&Holding>) -> Status {
    match holding.filter(|holding| holding.departing && !holding.obstacle.is_empty()) {
        Some(holding) => Status::new(UnitState::Deleting, Reason::RemovalBlocked, &holding.obstacle),
        None => Status::new(UnitState::Deleting, Reason::Removing, "its objects are being removed"),
    }
}

impl ClusterContext<'_> {
    /// The units that were on their way to the cluster, and that it has yet to report holding. They count only where
    /// withdrawing them at once would lose the deletion policy `Orphan`, or let a dependency be removed first.
    pub fn in_flight(&self) -> impl Iterator<Item = (&UnitId, &Arc<Directive>)> {
        let matters =
            self.delivery.orphans() || !self.delivery.needs.is_empty() && self.cluster.is_connected();
        let earlier = if matters { self.earlier } else { None };
        earlier.into_iter().flat_map(|earlier| &earlier.unconfirmed).filter(|(unit, _)| self.lacks(unit))
    }

    /// Whether the cluster has reported which units it holds, and this unit is not among them.
    fn lacks(&self, unit: &UnitId) -> bool {
        self.cluster.holdings.as_ref().is_some_and(|holdings| !holdings.contains_key(unit))
    }

    /// Works out `ClusterDelivery::unconfirmed` for the new state.
    pub fn unconfirmed(&self, state: &ClusterDelivery) -> DesiredState {
        let mut unconfirmed = DesiredState::new();
        for (unit, directive) in state.directives.iter().filter(|(unit, _)| self.lacks(unit)) {
            let installs = state.is_connected
                && directive.terms.as_ref().is_some_and(|terms| terms.content.is_some() && !terms.rehearsal)
                && directive.staging.is_none_or(|staging| staging.gate() == Gate::Open);
            let sent = if installs {
                Some(directive)
            } else {
                self.earlier.and_then(|earlier| earlier.unconfirmed.get(unit))
            };
            if let Some(sent) = sent {
                unconfirmed.insert(unit.clone(), sent.clone());
            }
        }
        unconfirmed
    }

    /// Removes the Delivery's units that are not among the components in `state`. A unit is withdrawn by leaving it out
    /// of the desired state, but only once the cluster has stored whether a withdrawal deletes its objects. `gate` is
    /// the cluster's rollout gate, if the cluster stays in a rollout.
    pub fn remove_the_rest(&self, state: &mut ClusterDelivery, gate: Option<ClusterGate<'_>>) {
        let delivery = self.delivery;
        let wanted = BTreeSet::from_iter(state.components.iter().map(|component| component.unit.clone()));
        for (unit, directive) in self.in_flight().filter(|(unit, _)| !wanted.contains(*unit)) {
            let content = directive.terms.as_ref().and_then(|terms| terms.content.clone());
            state.tell(unit.clone(), Directive::clone(directive).on(Terms { content, ..self.terms(false) }));
            state.components.push(ComponentState::new(unit.clone(), removing(None)));
            state.is_removing = true;
        }
        for (unit, holding) in
            self.cluster.holdings_of(&delivery.id).filter(|(unit, _)| !wanted.contains(*unit))
        {
            let is_left_alone = delivery.is_deleting && delivery.orphans();
            let status = if delivery.suspends(unit) && !holding.departing && !is_left_alone {
                state.tell(unit.clone(), hold().on(self.terms(true)));
                Some(Status::pending(Reason::Suspended, "it is removed once its component is resumed"))
            } else if let Some(gate) = gate
                && !delivery.orphans()
            {
                self.retire(state, unit, holding, gate)
            } else {
                Some(self.withdraw(state, unit, holding))
            };
            if let Some(status) = status {
                state.is_removing = true;
                state.components.push(ComponentState::new(unit.clone(), status));
            }
        }
    }

    fn withdraw(&self, state: &mut ClusterDelivery, unit: &UnitId, holding: &Holding) -> Status {
        if holding.departing || holding.orphans != self.delivery.orphans() {
            state.tell(unit.clone(), hold().on(self.terms(false)));
        }
        removing(Some(holding))
    }

    /// Removes a component by way of the rollout. The removal is part of a revision: it waits for the cluster's turn,
    /// and can be rolled back until the rollout is complete. Returns `None` once the component's objects have gone.
    fn retire(
        &self,
        state: &mut ClusterDelivery,
        unit: &UnitId,
        holding: &Holding,
        gate: ClusterGate<'_>,
    ) -> Option<Status> {
        let stored = self.gate.and_then(|gate| gate.stored.as_ref());
        let complete = stored.filter(|stored| stored.state == RolloutState::Complete);
        if !self.speaks(DEPARTURE_PROTOCOL_VERSION) {
            let revision = self.delivery.revision().map(|revision| fingerprint(revision, self.salt));
            if holding.departing || complete.is_some_and(|stored| Some(&stored.revision) == revision.as_ref())
            {
                return Some(self.withdraw(state, unit, holding));
            }
            state.tell(unit.clone(), hold().on(self.terms(false)));
            state.awaits_completion = true;
            let message = "this agent cannot roll a removal back, so it waits for the rollout's end";
            return Some(Status::pending(Reason::RolloutWaiting, message));
        }
        let report = self.cluster.units.get(unit);
        let confirmation = report.filter(|report| report.digest == Unit::default().digest());
        let has_gone = confirmation.is_some_and(|report| !report.removing) && !holding.departing;
        state.awaits_completion = true;
        if !has_gone || complete.is_none() {
            let directive = Directive { revision: self.revision_number(), ..Directive::set(Unit::default()) }
                .on(Terms { departs: true, ..self.terms(false) });
            state.tell(unit.clone(), Directive { staging: Some(gate.staging(confirmation)), ..directive });
            state.retiring.push(unit.clone());
        }
        if has_gone {
            return None;
        }
        Some(gate.status(report, confirmation.is_some()).unwrap_or_else(|| removing(Some(holding))))
    }
}
