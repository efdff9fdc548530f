//! What is wrong in the fleet, with equal problems said once, and what waits for a person.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;
use spokesync_api::{Reason, RolloutState};
use spokesync_hub_core::{
    model::{ControlKind, OwnerId},
    view::{Cause, ClusterEntry, State, SupplierEntry},
};
use spokesync_proto::Digest;
use spokesync_runtime::Name;

use super::parts::{OwnerRef, Sample};
use crate::console::visit::Visit;

#[derive(Serialize, JsonSchema)]
pub struct Problem {
    /// The parameter `cause` of `/clusters` that lists its clusters.
    id: String,
    state: State,
    #[serde(flatten)]
    cause: Cause,
    clusters: Sample<String>,
    owners: Sample<OwnerRef>,
    /// Sources, Packages and Facades.
    suppliers: Sample<SupplierRef>,
}

#[derive(Serialize, JsonSchema)]
pub struct SupplierRef {
    kind: String,
    namespace: String,
    name: String,
}

impl SupplierRef {
    pub fn new(kind: ControlKind, name: &Name) -> Self {
        Self { kind: kind.resource().kind, namespace: name.namespace.clone(), name: name.name.clone() }
    }
}

/// All that have one problem.
#[derive(Default)]
pub struct Affected<'a> {
    clusters: Vec<&'a ClusterEntry>,
    owners: BTreeSet<&'a OwnerId>,
    suppliers: Vec<&'a SupplierEntry>,
}

/// A problem's state, reason and message.
pub type Key<'a> = (State, &'a str, &'a str);

fn key(state: State, cause: &Cause) -> Key<'_> {
    // The advice for a cluster that has not joined has the cluster's name in it.
    let is_unjoined = cause.reason == Reason::NotJoined.as_str();
    (state, &cause.reason, if is_unjoined { "no agent has joined" } else { &cause.message })
}

pub fn id_of((_, reason, message): Key<'_>) -> String {
    format!("{:.16}", Digest::of_parts([reason.as_bytes(), message.as_bytes()]).to_string())
}

/// The problems of one cluster, each with the owner that has it there.
pub fn problems_on<'a>(
    visit: &'a Visit,
    cluster: &'a ClusterEntry,
) -> impl Iterator<Item = (Key<'a>, Option<&'a OwnerId>)> {
    let own = visit.own_state(cluster).filter(|(state, _)| *state <= State::Away);
    let cells = (cluster.worst <= State::Unhealthy).then(|| visit.cells_on(cluster)).into_iter().flatten();
    let of_cells = cells.filter(|cell| cell.state <= State::Unhealthy).filter_map(|cell| {
        let cause = cell.cause.as_deref()?;
        // Such a cell only points at its owner's error.
        let is_the_owners = cause.reason == Reason::NotSynced.as_str();
        let of_owner = is_the_owners.then(|| visit.find_owner(&cell.owner)?.cause.as_ref()).flatten();
        Some((key(cell.state, of_owner.unwrap_or(cause)), Some(&cell.owner)))
    });
    own.map(|(state, cause)| (key(*state, cause), None)).into_iter().chain(of_cells)
}

/// All problems, the worst and the widest first.
pub fn problems(visit: &Visit) -> Vec<(Key<'_>, Affected<'_>)> {
    let mut all = BTreeMap::<_, Affected<'_>>::new();
    let mut explained = BTreeSet::new();
    for cluster in visit.unready_clusters() {
        for (key, owner) in problems_on(visit, cluster) {
            let affected = all.entry(key).or_default();
            if affected.clusters.last().is_none_or(|last| last.name != cluster.name) {
                affected.clusters.push(cluster);
            }
            affected.owners.extend(owner);
            explained.extend(owner.map(|owner| (owner, key.1)));
        }
    }
    for owner in visit.owners() {
        if owner.selects_no_object {
            let key = (
                State::Pending,
                "NoObjects",
                "it selects no object; search for one to learn why it is missed",
            );
            all.entry(key).or_default().owners.insert(&owner.id);
        }
        let has_stopped = owner.rollout.as_ref().is_some_and(|(state, _)| state.has_failed());
        if let Some(cause) = &owner.cause
            && (has_stopped || !explained.contains(&(&owner.id, cause.reason.as_str())))
        {
            all.entry(key(State::Failed, cause)).or_default().owners.insert(&owner.id);
        }
    }
    for supplier in visit.suppliers().filter(|supplier| supplier.state == State::Failed) {
        if let Some(cause) = &supplier.cause {
            all.entry(key(State::Failed, cause)).or_default().suppliers.push(supplier);
        }
    }
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|((state, ..), it)| (*state, std::cmp::Reverse(it.clusters.len() + it.owners.len())));
    all
}

impl Problem {
    pub fn of(visit: &Visit, (key, affected): (Key<'_>, Affected<'_>)) -> Self {
        let (state, reason, message) = key;
        let mut problem = Self {
            id: id_of(key),
            state,
            cause: Cause { reason: reason.into(), message: message.into() },
            clusters: Sample::default(),
            owners: Sample::default(),
            suppliers: Sample::default(),
        };
        affected.clusters.iter().for_each(|cluster| problem.clusters.add(|| cluster.name.to_string()));
        affected.owners.iter().for_each(|owner| problem.owners.add(|| OwnerRef::by_id(visit, owner)));
        affected
            .suppliers
            .iter()
            .for_each(|it| problem.suppliers.add(|| SupplierRef::new(it.kind, &it.name)));
        problem
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub enum Need {
    Approval,
    /// A rollout is paused.
    Resumption,
    /// An undo is in force.
    Fix,
}

#[derive(Serialize, JsonSchema)]
pub struct Waiting {
    need: Need,
    owner: OwnerRef,
    message: String,
}

/// The owners that wait for a person, approvals first.
pub fn waiting(visit: &Visit) -> Vec<Waiting> {
    let mut waiting = Vec::new();
    for owner in visit.owners() {
        let need = match (&owner.rollout, &owner.undo) {
            (Some((RolloutState::AwaitingApproval, message)), _) => (Need::Approval, message.as_str()),
            (Some((RolloutState::Paused, _)), _) if visit.fleet().state_of(owner) != State::Suspended => {
                (Need::Resumption, "its rollout is paused")
            }
            (_, Some(message)) => (Need::Fix, message.as_str()),
            _ => continue,
        };
        waiting.push(Waiting { need: need.0, owner: OwnerRef::of(owner), message: need.1.into() });
    }
    waiting.sort_by_key(|waiting| waiting.need);
    waiting
}
