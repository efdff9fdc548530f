//! One Delivery on one cluster: the directive for each of its units there, and the status of each.

use std::{sync::Arc, time::Instant};

use spokesync_api::{Reason, UnitState};
use spokesync_proto::{DesiredState, Digest, Directive, UnitId};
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
    /// The content that may have been sent, for each unit that the cluster has yet to report holding.
    pub unconfirmed: DesiredState,
    /// Whether the Deliveries that depend on this one may start on the cluster.
    pub is_ready: bool,
    pub is_connected: bool,
    pub is_suspended: bool,
    /// Whether the cluster was told, on its last stream, that withdrawing a unit deletes its objects. The cluster may
    /// have stored that without reporting it.
    pub was_told_to_delete: bool,
    /// Whether the Delivery's finalizer must wait for this cluster.
    pub holds_finalizer: bool,
    /// Whether some component is being fetched or rendered. Its render may want an object that another owner has
    /// dropped.
    pub is_being_rendered: bool,
    /// Whether the cluster still has some object that the Delivery does not want there any more.
    pub is_removing: bool,
    /// The units of removed components, which go when the rollout comes to the cluster.
    pub retiring: Vec<UnitId>,
    /// Whether some unit is to be withdrawn when the rollout is complete.
    pub awaits_completion: bool,
    /// When a generated certificate next falls due or expires, in Unix seconds.
    pub next_expiry: Option<i64>,
    pub target: Target,
    pub lacks_a_dependency: bool,
    /// Whether `target` can change through what the cluster does: some component is at an intermediate Package on its
    /// upgrade path, or has a `get` stage.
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
    /// The digest of the rendered content.
    pub digest: Option<Digest>,
    pub objects: usize,
    /// The last revision that the cluster has confirmed to this hub process.
    pub running_revision: Option<String>,
    pub render: Option<RenderKey>,
    /// When the inputs of the render last changed, or `None` if the component has had to wait for a dependency since.
    pub changed_at: Option<Instant>,
    pub timing: Timing,
    /// The lookups that the `get` stages asked for in the last successful render.
    pub gets: Vec<Arc<LookupRequest>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RenderKey {
    /// The digest of all the inputs that the hub gives the render.
    pub inputs: Digest,
    /// The ID of the render. Besides the inputs, it depends on what the cluster held when the render began.
    pub render: Digest,
}

/// Whether what a chart's render has read from its cluster can still be relied on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timing {
    Timely,
    /// The component waits for a dependency or for its turn in a rollout, and is rendered again after that.
    Early,
    /// An early render has been repeated. This happens only once for the same inputs, as a chart that rendered
    /// differently each time would never arrive.
    Repeated,
}

impl ClusterDelivery {
    /// Returns a state without directives, which withdraws all of the Delivery's units.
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

    /// Returns a state that holds the units which the cluster has of the Delivery, and shows in no status. Returns
    /// `None` if the cluster has none.
    pub fn silent_hold(delivery: &DeliveryId, cluster: &ClusterState) -> Option<Self> {
        let directives = DesiredState::from_iter(
            cluster.holdings_of(delivery).map(|(unit, _)| (unit.clone(), hold().into())),
        );
        (!directives.is_empty()).then(|| Self { directives, ..Self::new(Selection::Leaving, cluster) })
    }

    pub fn tell(&mut self, unit: UnitId, directive: Directive) {
        self.directives.insert(unit, directive.into());
    }

    /// Replaces each directive with the copy that `other` has of it. Returns whether `other` has them all.
    pub fn share_directives_with(&mut self, other: &Self) -> bool {
        let mut has_all = true;
        for (own, theirs) in
            [(&mut self.directives, &other.directives), (&mut self.unconfirmed, &other.unconfirmed)]
        {
            for (unit, directive) in own {
                match theirs
                    .get(unit)
                    .filter(|copy| *copy == directive && copy.revision == directive.revision)
                {
                    Some(copy) => *directive = copy.clone(),
                    None => has_all = false,
                }
            }
        }
        has_all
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
