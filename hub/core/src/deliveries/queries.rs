//! The queries that later parts of the pipeline make about Deliveries and instances.

use spokesync_api::{
    Reason, UnitState,
    names::{ClusterName, DELIVERY_FINALIZER},
};
use spokesync_proto::{DesiredState, UnitId, wire::Holding};

use super::{
    Deliveries, Upstream,
    compiled::CompiledDelivery,
    lookups::Lookups,
    on_cluster::{ClusterDelivery, ComponentState},
    renders::Renders,
    states::ClusterDeliveries,
    status::compliance,
};
use crate::{
    clusters::ClusterState,
    facades::Facades,
    model::{Assignment, DeliveryId, Edit, Status, UnitReport, hold},
    spec::StoredDelivery,
};

impl Deliveries {
    pub fn get(&self, id: &DeliveryId) -> Option<&CompiledDelivery> {
        self.catalog.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &CompiledDelivery> {
        self.catalog.iter()
    }

    pub fn states(&self) -> &ClusterDeliveries {
        &self.states
    }

    pub fn lookups(&self) -> &Lookups {
        &self.lookups
    }

    pub fn renders(&self) -> &Renders {
        &self.renders
    }

    pub fn stored<'a>(&'a self, id: &DeliveryId, facades: &'a Facades) -> Option<StoredDelivery<'a>> {
        let Some(record) = self.records.get(id) else { return facades.stored(id) };
        let has_finalizer = record.has_finalizer(DELIVERY_FINALIZER);
        Some(StoredDelivery {
            uid: &record.uid,
            generation: record.generation,
            request: record.reconcile_at(),
            undo_request: record.undo_request(),
            labels: &record.labels,
            status: record.status.as_ref(),
            keeps_history: true,
            has_finalizer,
            lacks_finalizer: !has_finalizer && !record.deleting,
            goes_with_its_crd: false,
        })
    }

    /// How the Delivery stands on one cluster, as its status would list it.
    pub fn status_on(&self, id: &DeliveryId, cluster: &ClusterName) -> Option<Status> {
        Some(compliance(self.get(id)?, self.states.get(id, cluster)?).1)
    }

    /// The title of a Delivery that names the Package, and may use it.
    pub fn user_of(&self, package: &str, upstream: Upstream<'_>) -> Option<String> {
        let uses_it = |delivery: &&CompiledDelivery| {
            delivery.packages.contains(package)
                && upstream.tenants.serves(delivery.id.namespace())
                && delivery.may_use(package, upstream.render_inputs(&self.settings))
        };
        self.iter().find(uses_it).map(|delivery| delivery.id.title())
    }

    pub(super) fn is_lost_with_its_crd(&self, id: &DeliveryId, facades: &Facades) -> bool {
        self.catalog.get(id).is_none() && facades.has_lost_kind_of(id)
    }

    fn components_on(&self, cluster: &ClusterName) -> impl Iterator<Item = &ComponentState> + use<'_> {
        self.states.on(cluster).flat_map(|(_, state)| &state.components)
    }

    pub fn assignments_on<'a>(
        &'a self,
        name: &'a ClusterName,
        cluster: &'a ClusterState,
        facades: &'a Facades,
    ) -> impl Iterator<Item = Assignment<'a>> {
        let left_behind = cluster.all_holdings().filter_map(move |(unit, holding)| {
            let cause = self.why_left_behind(unit, holding, name, facades)?;
            Some(Assignment {
                status: Status::failed(Reason::LeftBehind, cause),
                unit,
                objects: 0,
                report: None,
                origin: None,
                reverted_to: cluster.units.get(unit).and_then(UnitReport::reverted_to),
                is_under_way: false,
                is_behind: false,
            })
        });
        self.components_on(name).map(|component| component.assignment(cluster)).chain(left_behind)
    }

    /// Why a unit stays on the cluster although its owner has gone or has lost its grant, if it does.
    fn why_left_behind(
        &self,
        unit: &UnitId,
        holding: &Holding,
        cluster: &ClusterName,
        facades: &Facades,
    ) -> Option<String> {
        let id = DeliveryId::of_unit(unit)?;
        if self.states.get(&id, cluster).is_some() {
            None
        } else if holding.departing && !holding.obstacle.is_empty() {
            Some(format!("it is withdrawn, but cannot be removed: {}", holding.obstacle))
        } else if !holding.departing && self.is_lost_with_its_crd(&id, facades) {
            Some("it was lost with its CRD, and its objects keep running; see its Facade".into())
        } else {
            None
        }
    }

    pub fn desired_state(
        &self,
        name: &ClusterName,
        cluster: &ClusterState,
        facades: &Facades,
    ) -> DesiredState {
        let directives = self.states.on(name).flat_map(|(_, state)| &state.directives);
        let mut desired =
            DesiredState::from_iter(directives.map(|(unit, directive)| (unit.clone(), directive.clone())));
        let is_unseen = |unit: &&UnitId| {
            self.catalog.owner_of(unit).is_none()
                && DeliveryId::of_unit(unit).is_some_and(|id| facades.may_have_unseen(&id))
        };
        let holdings = (!facades.sees_all_instances()).then(|| cluster.all_holdings());
        let unseen = holdings.into_iter().flatten().map(|(unit, _)| unit).filter(is_unseen);
        for unit in unseen.chain(self.lost.get(name).into_iter().flatten()) {
            desired.entry(unit.clone()).or_insert_with(|| hold().into());
        }
        desired
    }

    /// The Deliveries that are being fetched or rendered for the cluster.
    pub fn under_way_on(&self, cluster: &ClusterName) -> impl Iterator<Item = &DeliveryId> + use<'_> {
        let is_under_way = |(id, state): &(&DeliveryId, &ClusterDelivery)| {
            state.is_being_rendered || state.is_selected() && self.bystanders.awaits_a_fetch(id)
        };
        self.states.on(cluster).filter(is_under_way).map(|(id, _)| id)
    }

    /// How many objects the Deliveries want on the cluster. Returns `None` while some component has not been rendered
    /// for it, and so may want any number.
    pub fn wanted_objects(&self, cluster: &ClusterName) -> Option<usize> {
        let staying =
            self.components_on(cluster).filter(|component| component.status.state != UnitState::Deleting);
        staying.map(|component| component.digest.map(|_| component.objects)).sum()
    }

    pub fn last_edit(&self, id: &DeliveryId, unit: &UnitId, cluster: &ClusterName) -> Option<Edit> {
        let component = self.states.get(id, cluster)?.component(unit)?;
        Some(Edit { digest: component.digest?, seen_at: component.changed_at? })
    }
}
