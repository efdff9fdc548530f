//! What several screens show in the same way.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;
use spokesync_api::{RolloutState, names::label};
use spokesync_hub_core::{
    model::OwnerId,
    standing::OwnerState,
    view::{Cause, ClusterEntry, OwnerEntry, State},
};
use spokesync_runtime::Labels;

use crate::console::{census::Tally, visit::Visit};

/// How many names stand for a longer list.
const NAMED: usize = 3;
pub const ROWS: usize = 50;

/// One page of a list.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PageOf{T}")]
pub struct Paged<T> {
    pub items: Vec<T>,
    /// The number of items on all pages.
    pub total: usize,
    /// The number of this page. The first is 1.
    page: usize,
    pages: usize,
}

impl<T> Paged<T> {
    /// A page past the end gives the last, as a list can shrink under an open page.
    pub fn of(all: Vec<T>, page: Option<usize>, size: usize) -> Self {
        let total = all.len();
        let pages = total.div_ceil(size).max(1);
        let page = page.unwrap_or(1).clamp(1, pages);
        Self { items: all.into_iter().skip((page - 1) * size).take(size).collect(), total, page, pages }
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Paged<U> {
        let Self { items, total, page, pages } = self;
        Paged { items: items.into_iter().map(convert).collect(), total, page, pages }
    }

    pub fn with<U>(&self, items: Vec<U>) -> Paged<U> {
        Paged { items, total: self.total, page: self.page, pages: self.pages }
    }
}

/// A number of things, and the first few of them.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "SampleOf{T}")]
pub struct Sample<T> {
    pub count: usize,
    pub first: Vec<T>,
}

impl<T> Default for Sample<T> {
    fn default() -> Self {
        Self { count: 0, first: Vec::new() }
    }
}

impl<T> Sample<T> {
    pub fn add(&mut self, item: impl FnOnce() -> T) {
        self.count += 1;
        if self.first.len() < NAMED {
            self.first.push(item());
        }
    }
}

impl<T> FromIterator<T> for Sample<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut sample = Self::default();
        items.into_iter().for_each(|item| sample.add(|| item));
        sample
    }
}

/// A policy, a Binding that no policy has made, a Delivery, or an instance of a Facade.
#[derive(Serialize, JsonSchema)]
pub struct OwnerRef {
    /// `Binding/NAME` for a policy, `Delivery/NAMESPACE/NAME`, or `Delivery/NAMESPACE/KIND.GROUP:NAME` for an instance.
    id: String,
    kind: String,
    /// Empty for a policy.
    namespace: String,
    name: String,
}

impl OwnerRef {
    pub fn of(OwnerEntry { id, resource, name, .. }: &OwnerEntry) -> Self {
        Self {
            id: id.to_string(),
            kind: resource.kind.clone(),
            namespace: name.namespace.clone(),
            name: name.name.clone(),
        }
    }

    /// Also for an owner that has gone.
    pub fn by_id(visit: &Visit, id: &OwnerId) -> Self {
        let gone = || {
            let (namespace, name) = match id {
                OwnerId::Binding(name) => ("", &**name),
                OwnerId::Delivery(id) => (id.namespace(), id.name()),
            };
            Self {
                id: id.to_string(),
                kind: "Deleted owner".into(),
                namespace: namespace.into(),
                name: name.into(),
            }
        };
        visit.find_owner(id).map_or_else(gone, Self::of)
    }
}

#[derive(Serialize, JsonSchema)]
pub struct OwnerRow {
    #[serde(flatten)]
    owner: OwnerRef,
    state: State,
    /// The state in more words, such as `Awaiting approval`.
    status: &'static str,
    cause: Option<Cause>,
    /// The number of the revision that is in effect.
    revision: Option<i64>,
    clusters: Tally,
}

impl OwnerRow {
    pub fn of(visit: &Visit, owner: &OwnerEntry) -> Self {
        let (state, clusters) = (visit.fleet().state_of(owner), visit.fleet().tally(&owner.id));
        let status = match (owner.rollout.as_ref().map(|(state, _)| state), state) {
            _ if owner.state == OwnerState::Suspended => "Suspended",
            (Some(RolloutState::RolledBack), _) => "Rolled back",
            (Some(RolloutState::Halted), _) => "Halted",
            (_, State::Failed) => "Failed",
            (Some(RolloutState::AwaitingApproval), _) => "Awaiting approval",
            (Some(RolloutState::Paused), _) => "Paused",
            (_, State::Unhealthy) => "Unhealthy",
            _ if clusters.total() == 0 => "No clusters",
            _ if owner.selects_no_object => "No objects",
            (_, State::Away) => "Away",
            (_, State::Suspended) => "Suspended",
            (Some(_), _) => "Rolling out",
            (None, State::Pending) => "Pending",
            (None, State::Ready) => "Ready",
        };
        let cause = owner.cause.clone();
        Self { owner: OwnerRef::of(owner), state, status, cause, revision: owner.revision, clusters }
    }
}

/// The user's owners, the worst first. `text` must be in an owner's kind, namespace or name.
pub fn owners_by_state<'a>(visit: &'a Visit, text: Option<&str>) -> Vec<(State, &'a OwnerEntry)> {
    let text = text.map(str::to_lowercase);
    let is_meant = |owner: &&OwnerEntry| {
        text.as_ref().is_none_or(|text| {
            format!("{}/{}", owner.resource.kind, owner.name).to_lowercase().contains(text)
        })
    };
    let mut owners =
        Vec::from_iter(visit.owners().filter(is_meant).map(|it| (visit.fleet().state_of(it), it)));
    owners.sort_by_key(|(state, owner)| (*state, &owner.name.name));
    owners
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterRow {
    name: String,
    pub state: State,
    pub cause: Option<Cause>,
    /// When a cluster that is away was last connected.
    #[schemars(with = "Option<String>")]
    last_seen: Option<Timestamp>,
    /// Empty for a user who may not list WorkloadClusters.
    labels: Labels,
}

impl ClusterRow {
    pub fn of(visit: &Visit, cluster: &ClusterEntry) -> Self {
        let state = visit.state_of(cluster);
        let own = visit.own_state(cluster).filter(|(own, _)| *own == state).map(|(_, cause)| cause);
        let of_cell = || visit.cells_on(cluster).find(|cell| cell.state == state)?.cause.as_deref();
        let mut labels = visit.labels(cluster).clone();
        labels.remove(label::CLUSTER_NAME);
        let cause = own.or_else(of_cell).cloned();
        Self { name: cluster.name.to_string(), state, cause, last_seen: cluster.last_seen, labels }
    }
}

/// Whether the text, in lower case, is in the cluster's name or is one of its labels, as `value` or as `key=value`.
pub fn cluster_has(visit: &Visit, cluster: &ClusterEntry, text: &str) -> bool {
    let is_meant = |(key, value): (&String, &String)| match text.split_once('=') {
        Some((wanted_key, wanted)) => {
            key.eq_ignore_ascii_case(wanted_key) && value.eq_ignore_ascii_case(wanted)
        }
        None => value.eq_ignore_ascii_case(text),
    };
    cluster.name.as_str().contains(text) || visit.labels(cluster).iter().any(is_meant)
}
