//! How each cluster stands with each of its owners. The console keeps a copy of this, and asks again only about the
//! clusters that have changed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_api::{ClusterReport, Condition, HeldDeletions, Reason, UnitState, names::ClusterName};
use spokesync_proto::{Digest, UnitId};
use spokesync_runtime::Labels;

use super::View;
use crate::{
    clusters::{CONNECTED, ClusterState, Link},
    model::{Assignment, OwnerId, Status, UnitReport},
    rollout::joint_digest,
};

/// How a cluster, an owner, or an owner on a cluster stands. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum State {
    /// Something cannot be fetched, rendered or applied.
    Failed,
    /// All is applied, but some object is not healthy.
    Unhealthy,
    /// The cluster is not connected, so nothing is known of it now.
    Away,
    /// A change is on its way, or waits for something.
    Pending,
    Suspended,
    Ready,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Failed, Self::Unhealthy, Self::Away, Self::Pending, Self::Suspended, Self::Ready];
}

/// Why something is not ready.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Cause {
    /// A CamelCase word, as in a condition.
    pub reason: String,
    pub message: String,
}

impl Cause {
    pub fn new(reason: &Reason, message: impl Into<String>) -> Self {
        Self { reason: reason.to_string(), message: message.into() }
    }
}

pub struct ClusterEntry {
    pub name: ClusterName,
    pub labels: Labels,
    /// What is the matter with the cluster itself, whatever it runs.
    pub own: Option<(State, Cause)>,
    /// When a cluster that is away was last connected, if it ever was.
    pub last_seen: Option<Timestamp>,
    pub held: Option<HeldDeletions>,
    /// The cluster's owners, in the order of their IDs.
    pub cells: Vec<Cell>,
    /// The worst state among the cells.
    pub worst: State,
}

/// One owner on one cluster.
#[derive(Clone)]
pub struct Cell {
    pub owner: OwnerId,
    pub state: State,
    pub cause: Option<Box<Cause>>,
    /// The revisions of the Sources, charts and Packages that a Delivery runs there.
    pub version: Box<str>,
    /// The digest of what the cluster has confirmed. It is not salted, so it must not be shown.
    pub content: Option<Digest>,
    /// The revisions that the agent names, or `None` if it has all that it is to have.
    pub(super) lagging_with: Option<Box<[u64]>>,
}

impl ClusterEntry {
    pub fn state(&self) -> State {
        self.own.as_ref().map_or(self.worst, |(own, _)| self.worst.min(*own))
    }

    pub fn cell(&self, owner: &OwnerId) -> Option<&Cell> {
        self.cells.get(self.cells.binary_search_by(|cell| cell.owner.cmp(owner)).ok()?)
    }
}

/// What is stored about a cluster, beyond its entry.
pub struct ClusterDetail {
    pub uid: String,
    pub generation: i64,
    /// Whether the WorkloadCluster has `spec.suspend`.
    pub is_suspended: bool,
    pub report: ClusterReport,
}

/// The deletions that are held on one cluster.
pub struct HeldOn {
    pub cluster: ClusterName,
    /// The UID of its WorkloadCluster.
    pub uid: String,
    pub held: HeldDeletions,
    /// Which changes have led to them, each with its number of objects.
    pub causes: Vec<(String, i64)>,
}

fn state_of(status: &Status, assignments: &[Assignment<'_>]) -> State {
    let is_unhealthy = |it: &Assignment<'_>| it.report.is_some_and(|report| !report.unhealthy.is_empty());
    match status.state {
        UnitState::Failed => State::Failed,
        UnitState::Ready => State::Ready,
        _ if status.reason == Reason::Suspended => State::Suspended,
        _ if assignments.iter().any(is_unhealthy) => State::Unhealthy,
        _ => State::Pending,
    }
}

fn reports_of<'a>(owner: &OwnerId, cluster: &'a ClusterState) -> Vec<&'a UnitReport> {
    match owner {
        OwnerId::Binding(name) => Vec::from_iter(cluster.units.get(&UnitId::binding(name))),
        OwnerId::Delivery(id) => {
            let is_its = |unit: &UnitId| unit.as_component().is_some_and(|(owner, _)| owner == id.as_str());
            let units = cluster.units.range(id.unit("")..).take_while(|(unit, _)| is_its(unit));
            units.filter(|(unit, _)| unit.rehearsed().is_none()).map(|(_, report)| report).collect()
        }
    }
}

impl View<'_> {
    /// A number that grows whenever the entry of some cluster may have changed, or `None` until the hub has loaded the
    /// whole fleet.
    pub fn census_serial(self) -> Option<u64> {
        self.fx.is_warm().then(|| self.reports.serial())
    }

    /// Each cluster, with the `census_serial` of its last change.
    pub fn cluster_serials(self) -> Vec<(ClusterName, u64)> {
        self.reports.cluster_serials().iter().map(|(name, serial)| (name.clone(), *serial)).collect()
    }

    pub fn cluster_entry(self, name: &ClusterName) -> Option<ClusterEntry> {
        let cluster = self.clusters().get(name)?;
        let stored = self.clusters().record(name)?.status.as_ref();
        let conditions = stored.map_or(&[][..], |status| &status.conditions);
        let held = self.report_inputs.deletions.account(name).and_then(|account| account.held.clone());
        let own = own_state(cluster, conditions, held.as_ref());
        let has_connected = stored.is_some_and(|status| !status.issuer.is_empty());
        let closed = Condition::find(conditions, CONNECTED).filter(|it| has_connected && it.status != "True");
        let last_seen = cluster.lost_at.or(closed.map(|condition| condition.last_transition_time.0));

        let selecting = self.upstream.fleet.placements.on(name);
        let mut owners = BTreeMap::from_iter(selecting.map(|owner| (owner.clone(), Vec::new())));
        for assignment in self.assignments.on(name) {
            if let Some(owner) = OwnerId::of_unit(assignment.unit) {
                owners.entry(owner).or_default().push(assignment);
            }
        }
        let cells = Vec::from_iter(owners.into_iter().map(|(id, all)| self.cell(id, (name, cluster), &all)));
        Some(ClusterEntry {
            name: name.clone(),
            labels: cluster.labels().clone(),
            own,
            last_seen: last_seen.filter(|_| !cluster.is_connected()),
            held,
            worst: cells.iter().map(|cell| cell.state).min().unwrap_or(State::Ready),
            cells,
        })
    }

    fn cell(
        self,
        owner: OwnerId,
        (name, cluster): (&ClusterName, &ClusterState),
        assignments: &[Assignment<'_>],
    ) -> Cell {
        let of_delivery = owner.as_delivery().and_then(|id| self.deliveries.status_on(id, name));
        let worst = || assignments.iter().map(|it| &it.status).min_by_key(|status| status.state).cloned();
        let status = of_delivery.or_else(worst).unwrap_or(Status::pending(Reason::Loading, ""));
        let state = match (cluster.is_connected(), cluster.is_suspended()) {
            (false, _) => State::Away,
            (true, true) => State::Suspended,
            (true, false) => state_of(&status, assignments),
        };
        let has_cause = state != State::Away && !cluster.is_suspended() && !status.message.is_empty();

        let on_cluster = owner.as_delivery().and_then(|id| self.deliveries.states().get(id, name));
        let components = on_cluster.into_iter().flat_map(|state| &state.components);
        let mut versions = Vec::from_iter(components.filter_map(|it| it.running_revision.as_deref()));
        versions.retain(|version| !version.is_empty());
        versions.dedup();
        let is_wanted = |it: &&Assignment<'_>| {
            it.status.state != UnitState::Deleting && it.status.reason != Reason::Suspended
        };
        let mut wanted = assignments.iter().filter(is_wanted).peekable();
        let reports = reports_of(&owner, cluster);
        let has_target = wanted.peek().is_some()
            && wanted.all(|it| it.report.is_some())
            && reports.iter().all(|report| !report.is_deferred);
        Cell {
            owner,
            state,
            cause: has_cause.then(|| Cause::new(&status.reason, status.message).into()),
            version: versions.join(", ").into(),
            content: (!reports.is_empty()).then(|| joint_digest(reports.iter().map(|it| it.digest))),
            lagging_with: (!has_target).then(|| reports.iter().map(|it| it.revision).collect()),
        }
    }

    /// `sees` says whether a cause may tell more of an owner than its name.
    pub fn held_deletions(self, name: &ClusterName, sees: impl Fn(&OwnerId) -> bool) -> Option<HeldOn> {
        let held = self.report_inputs.deletions.account(name)?.held.clone()?;
        let cause = |unit: UnitId| match OwnerId::of_unit(&unit) {
            Some(owner) if !sees(&owner) => format!("{unit} no longer sends them"),
            _ => self.why_dropped(&unit, name),
        };
        let causes = held.units.iter().map(|(unit, count)| (cause(unit.as_str().into()), *count)).collect();
        Some(HeldOn { cluster: name.clone(), uid: self.clusters().record(name)?.uid.clone(), held, causes })
    }

    pub fn cluster_detail(self, name: &ClusterName) -> Option<ClusterDetail> {
        let record = self.clusters().record(name)?;
        Some(ClusterDetail {
            uid: record.uid.clone(),
            generation: record.generation,
            is_suspended: self.clusters().get(name)?.description.is_suspended,
            report: record.status.as_ref().map(|status| status.report.clone()).unwrap_or_default(),
        })
    }
}

fn own_state(
    cluster: &ClusterState,
    conditions: &[Condition],
    held: Option<&HeldDeletions>,
) -> Option<(State, Cause)> {
    let stored = |name, reason| Condition::find(conditions, name).filter(|it| it.reason == reason);
    let (state, reason, message) = if cluster.link == Link::Expected {
        (State::Away, Reason::Disconnected, "the hub has just started, and its agent has yet to reconnect")
    } else if cluster.join_id().is_none() {
        let advice = stored(CONNECTED, Reason::NotJoined).map(|condition| condition.message.as_str());
        (State::Away, Reason::NotJoined, advice.unwrap_or("no agent has joined"))
    } else if !cluster.is_connected() {
        (State::Away, Reason::Disconnected, "its agent is not connected")
    } else if let Some(duplicate) = stored("Ready", Reason::DuplicateIdentity) {
        (State::Failed, Reason::DuplicateIdentity, duplicate.message.as_str())
    } else if cluster.description.is_suspended {
        (State::Suspended, Reason::Suspended, "it has spec.suspend")
    } else if cluster.is_suspended() {
        (State::Suspended, Reason::Suspended, "its agent's namespace is annotated spokesync.io/suspend")
    } else {
        held?;
        (State::Pending, Reason::DeletionsHeld, "deletions on it wait for a confirmation")
    };
    Some((state, Cause::new(&reason, message)))
}
