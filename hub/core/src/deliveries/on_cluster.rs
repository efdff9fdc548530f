//! One Delivery on one cluster: what the hub says of each of its units there, and how they stand.

use std::{sync::Arc, time::Instant};

use spokesync_api::{Reason, UnitState};
use spokesync_proto::{DesiredState, Digest, UnitId};
use spokesync_render::render::LookupRequest;

use crate::{
    clusters::ClusterState,
    model::{Assignment, DeliveryId, Origin, Status, UnitReport, hold},
    rollout::Target,
};

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterDelivery {
    pub selection: Selection,
    pub components: Vec<ComponentState>,
    pub directives: DesiredState,
    /// The content that may have been sent for each unit which the cluster has yet to say that it has.
    pub unconfirmed: DesiredState,
    /// What depends on the Delivery may start there.
    pub is_ready: bool,
    pub is_connected: bool,
    pub is_suspended: bool,
    /// On its last stream, the cluster was told that a withdrawal deletes. It may have stored that and not said so.
    pub was_told_to_delete: bool,
    /// The Delivery's finalizer must wait for this cluster.
    pub holds_finalizer: bool,
    /// Some component is being fetched or rendered, and may then want what another owner has dropped.
    pub is_being_rendered: bool,
    /// The cluster still has some object that the Delivery no longer wants there.
    pub is_removing: bool,
    /// The units of removed components, which go when the rollout comes to the cluster.
    pub retiring: Vec<UnitId>,
    /// Some unit is withdrawn when the rollout is complete.
    pub awaits_completion: bool,
    /// When a generated certificate next falls due or expires, in Unix seconds.
    pub next_expiry: Option<i64>,
    pub target: Target,
    pub lacks_a_dependency: bool,
    /// Its target can change by what the cluster does: some component is at a Package on the way to the one that it
    /// names, or has a `get`.
    pub is_en_route: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection {
    Selected,
    /// The cluster is not selected, and keeps what it has.
    Retained,
    Leaving,
}

/// One unit on one cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct ComponentState {
    pub unit: UnitId,
    pub status: Status,
    pub origin: Origin,
    /// The digest of its render.
    pub digest: Option<Digest>,
    pub objects: usize,
    /// The last revision that the cluster has confirmed to this process.
    pub running_revision: Option<String>,
    pub render: Option<RenderKey>,
    /// When the inputs of its render last changed, unless it has had to wait for a dependency since.
    pub changed_at: Option<Instant>,
    pub timing: Timing,
    /// What the `get` stages of its last successful render asked for.
    pub gets: Vec<Arc<LookupRequest>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RenderKey {
    /// The digest of all that the hub gives the render.
    pub inputs: Digest,
    /// Names the render itself, which also depends on what the cluster had when it began.
    pub render: Digest,
}

/// Whether what a chart's render has read from its cluster can still be relied on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timing {
    Timely,
    /// It waits for a dependency or for its turn in a rollout, and is made again after that.
    Early,
    /// That is done only once for the same inputs, as a chart that came out differently each time would never arrive.
    Repeated,
}

impl ClusterDelivery {
    /// It says nothing, and so withdraws all.
    pub fn new(selection: Selection, cluster: &ClusterState) -> Self {
        Self {
            selection,
            components: Vec::new(),
            directives: DesiredState::new(),
            unconfirmed: DesiredState::new(),
            is_ready: false,
            is_connected: cluster.is_connected(),
            is_suspended: false,
            was_told_to_delete: false,
            holds_finalizer: false,
            is_being_rendered: false,
            is_removing: false,
            retiring: Vec::new(),
            awaits_completion: false,
            next_expiry: None,
            target: Target::Failed,
            is_en_route: false,
            lacks_a_dependency: false,
        }
    }

    /// It keeps what the cluster has of the Delivery, and shows in no status.
    pub fn silent_hold(delivery: &DeliveryId, cluster: &ClusterState) -> Option<Self> {
        let directives =
            DesiredState::from_iter(cluster.holdings_of(delivery).map(|(unit, _)| (unit.clone(), hold())));
        (!directives.is_empty()).then(|| Self { directives, ..Self::new(Selection::Leaving, cluster) })
    }

    pub fn is_selected(&self) -> bool {
        self.selection == Selection::Selected
    }

    pub fn component(&self, unit: &UnitId) -> Option<&ComponentState> {
        self.components.iter().find(|component| component.unit == *unit)
    }

    pub fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.components.iter().map(|component| &component.status)
    }

    pub fn gets(&self) -> impl Iterator<Item = &Arc<LookupRequest>> {
        self.components.iter().flat_map(|component| &component.gets)
    }

    pub fn renders(&self) -> impl Iterator<Item = Digest> {
        self.components.iter().filter_map(|component| Some(component.render?.render))
    }
}

impl ComponentState {
    pub fn new(unit: UnitId, status: Status) -> Self {
        Self {
            unit,
            status,
            origin: Origin::default(),
            digest: None,
            objects: 0,
            running_revision: None,
            render: None,
            changed_at: None,
            timing: Timing::Timely,
            gets: Vec::new(),
        }
    }

    pub fn assignment<'a>(&'a self, cluster: &'a ClusterState) -> Assignment<'a> {
        let last = cluster.units.get(&self.unit);
        let is_at_rest = self.status.state == UnitState::Ready
            || matches!(
                self.status.reason,
                Reason::Suspended | Reason::RolloutWaiting | Reason::DryRunPassed
            );
        Assignment {
            unit: &self.unit,
            status: self.status.clone(),
            objects: self.objects,
            report: last.filter(|report| Some(report.digest) == self.digest),
            origin: Some(&self.origin),
            reverted_to: last.and_then(UnitReport::reverted_to),
            is_under_way: self.status.is_under_way(),
            is_behind: !is_at_rest,
        }
    }
}
