//! Whether a Delivery is delivered to a cluster, frozen there, or removed from it.

use spokesync_api::{Reason, UnitState};
use spokesync_proto::Directive;

use super::{
    context::ClusterContext,
    lookups::Lookups,
    on_cluster::{ClusterDelivery, ComponentState, Selection},
    renders::Renders,
};
use crate::{
    clusters::Link,
    model::{Match, Status, hold},
    rollout::{RolloutGate, Target},
};

impl ClusterContext<'_> {
    /// Works out the state of the Delivery on the cluster. Returns `None` if the Delivery has nothing to do with the
    /// cluster.
    pub fn evaluate(&self, renders: &mut Renders, lookups: &mut Lookups) -> Option<ClusterDelivery> {
        let delivery = self.delivery;
        let freeze = self.freeze();
        let is_withheld = self.matched == Match::Withheld;
        let is_kept = delivery.spec.keep_on_selector_mismatch || delivery.spec.dry_run || is_withheld;
        let selection = if delivery.is_deleting && freeze.is_none() {
            Selection::Leaving
        } else if self.matched == Match::Yes {
            Selection::Selected
        } else if is_kept || freeze.is_some() {
            Selection::Retained
        } else {
            Selection::Leaving
        };
        let mut state = ClusterDelivery {
            is_suspended: self.cluster.is_suspended(),
            holds_finalizer: self.holds_finalizer(),
            lacks_a_dependency: self.unmet.is_some(),
            ..ClusterDelivery::new(selection, self.cluster)
        };
        match (selection, freeze) {
            (Selection::Leaving, _) => self.remove_the_rest(&mut state, None),
            (_, Some(status)) => self.keep(&mut state, &status),
            (Selection::Retained, None) if is_withheld => {
                let message = "a tenant has enrolled the cluster, and clusterSelectors does not ask for such; it keeps what it has";
                self.keep(&mut state, &Status::ready(Reason::TenantsCluster, message));
            }
            (Selection::Retained, None) => {
                self.keep(
                    &mut state,
                    &Status::ready(Reason::Retained, "it is no longer selected, and keeps what it has"),
                );
            }
            (Selection::Selected, None) if let Some(obstacle) = &self.missing_replay => {
                self.keep(&mut state, obstacle);
                if state.components.is_empty() {
                    let units = delivery.components.iter().map(|component| component.unit.clone());
                    state.components.extend(units.map(|unit| ComponentState::new(unit, obstacle.clone())));
                }
                if obstacle.is_brief() {
                    state.is_being_rendered = true;
                    state.target = Target::Pending;
                }
            }
            (Selection::Selected, None) => self.deliver(&mut state, renders, lookups),
        }
        state.unconfirmed = self.unconfirmed(&state);
        state.holds_finalizer |= delivery.is_deleting && self.in_flight().next().is_some();
        state.was_told_to_delete = if state.is_connected {
            state
                .directives
                .values()
                .any(|directive| directive.terms.as_ref().is_some_and(|terms| !terms.orphans))
        } else {
            self.was_told_to_delete()
        };
        (state.is_selected() || !state.components.is_empty() || state.holds_finalizer).then_some(state)
    }

    /// Why the Delivery may not change anything on any cluster, if it is frozen.
    fn freeze(&self) -> Option<Status> {
        let delivery = self.delivery;
        if delivery.is_unreadable {
            delivery.fault()
        } else if delivery.is_paused() {
            Some(Status::pending(Reason::Suspended, "the Delivery is suspended"))
        } else if let Some(dependant) = self.dependant {
            let message = format!("{} depends on it", dependant.title());
            Some(Status::new(UnitState::Deleting, Reason::DependantsExist, message))
        } else if delivery.is_deleting {
            None
        } else {
            delivery.fault()
        }
    }

    fn was_told_to_delete(&self) -> bool {
        self.earlier.is_some_and(|earlier| earlier.was_told_to_delete)
    }

    /// Whether the Delivery's finalizer must wait for this cluster. A disconnected cluster removes its units when it
    /// returns, so it is waited for only if it may have yet to learn that their objects are to be orphaned.
    fn holds_finalizer(&self) -> bool {
        if !self.delivery.is_deleting {
            return false;
        }
        let mut holdings = self.cluster.holdings_of(&self.delivery.id);
        match (self.cluster.link, &self.cluster.holdings) {
            (Link::Connected, _) => holdings.next().is_some(),
            (Link::Expected, _) => true,
            (Link::Disconnected, _) if !self.delivery.orphans() => false,
            (Link::Disconnected, Some(_)) => {
                holdings.any(|(_, holding)| !holding.orphans || self.was_told_to_delete())
            }
            (Link::Disconnected, None) => self.cluster.join_id().is_some(),
        }
    }

    /// Tells the cluster to keep all that it has of the Delivery.
    fn keep(&self, state: &mut ClusterDelivery, status: &Status) {
        let delivery = self.delivery;
        // A rollout that is frozen half-way goes on keeping other owners away from its objects.
        let is_half_way =
            |gate: &RolloutGate| gate.stored.as_ref().is_some_and(|stored| !stored.step.is_empty());
        let staging = match self.gate {
            Some(gate) if state.is_selected() && is_half_way(gate) => {
                Some(gate.for_cluster(self.name, None).staging(None))
            }
            _ => None,
        };
        let keeps_its_terms = delivery.is_unreadable
            || delivery.fault().is_some() && !delivery.spec.suspend
            || delivery.spec.dry_run;
        for unit in self.present_units() {
            let directive =
                if keeps_its_terms { hold() } else { hold().on(self.terms(delivery.suspends(&unit))) };
            state.tell(unit.clone(), Directive { staging, ..directive });
            let earlier = self.earlier_component(&unit).cloned();
            let earlier = earlier.unwrap_or_else(|| ComponentState::new(unit, status.clone()));
            state.components.push(ComponentState {
                status: status.clone(),
                render: None,
                changed_at: None,
                gets: Vec::new(),
                ..earlier
            });
        }
        // Any component of a suspended Delivery may want an object that another owner drops meanwhile, even a component
        // that the cluster has yet to get.
        if delivery.spec.suspend && !keeps_its_terms && !delivery.is_deleting && state.is_selected() {
            for component in delivery.components_for(self.name) {
                let terms = delivery.awaiting(component, true, self.terms(true));
                state.tell(component.unit.clone(), Directive { staging, ..hold().on(terms) });
            }
        }
        // A suspended dependency that runs well blocks nothing.
        let runs_well = |component: &ComponentState| {
            Status::of_report(self.cluster.units.get(&component.unit), true).state == UnitState::Ready
        };
        state.is_ready = status.reason == Reason::Suspended
            && !state.components.is_empty()
            && state.components.iter().all(runs_well);
    }
}
