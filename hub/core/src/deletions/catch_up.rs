//! An object that one owner drops may be on its way to another, by a change that the hub has yet to see or to
//! render. So a removal gets its permit only after two waits, both of which begin after the agent has asked:
//! until the hub's watches have caught up with the API server, and until the Deliveries that were then being
//! fetched or rendered for that cluster have arrived or failed.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use spokesync_api::names::ClusterName;
use spokesync_proto::{GroupKind, wire::Removals};
use spokesync_runtime::Name;

use super::brake::Brake;
use crate::{
    assignments::Assignments,
    effects::Probe,
    model::{ControlKind, DeliveryId, OptionalWatch, Settings, Watched},
};

/// How long removals wait for the Deliveries of tenants. A tenant can make its own fetches and renders slow, which must
/// not block a cluster's removals.
const TIME_FOR_TENANTS: Duration = Duration::from_secs(60);
/// A wait for takers that is longer than this shows in the cluster's status.
const USUAL_WAIT: Duration = Duration::from_secs(10);
/// The most objects of one kind that are checked one by one. For more, the whole kind is listed.
const FEW: usize = 8;

/// The serial of the removals that each cluster had asked for when a round began.
type Serials = BTreeMap<ClusterName, u64>;

#[derive(Default)]
pub struct CatchUp {
    /// The round that is under way. A round is one wait for the hub's watches to catch up.
    running: Option<Serials>,
    /// A round that has ended since the last poll. Its events have yet to reach the Deliveries.
    ended: Option<Serials>,
    awaiting_takers: BTreeMap<ClusterName, Takers>,
    /// Why the last round has failed.
    trouble: Option<String>,
}

/// The Deliveries that one cluster's removals, up to `serial`, are waiting for.
struct Takers {
    serial: u64,
    deliveries: BTreeSet<DeliveryId>,
    /// Until when the removals wait for the Deliveries of tenants. It is `None` after that time.
    tenants_until: Option<Instant>,
    /// Until when the wait is left out of the cluster's status. It is `None` after that time.
    unremarkable_until: Option<Instant>,
}

#[derive(Default)]
pub struct TakerProgress {
    pub has_ended_a_round: bool,
    /// Each cluster with the serial up to which no other owner can want the objects that it removes.
    pub cleared: Vec<(ClusterName, u64)>,
    /// The clusters for which the result of `CatchUp::delay` has changed.
    pub delayed: Vec<ClusterName>,
}

impl CatchUp {
    /// Why the cluster's removals wait for longer than is usual.
    pub fn delay(&self, cluster: &ClusterName) -> Option<String> {
        let overdue = self.awaiting_takers.get(cluster).filter(|takers| takers.unremarkable_until.is_none());
        match overdue.and_then(|takers| takers.deliveries.first()) {
            Some(id) => Some(format!(
                "the Delivery {id} is still being fetched or rendered, and may want the objects"
            )),
            None => self.trouble.clone(),
        }
    }

    /// Forgets a cluster's serials when its stream begins or ends, as they are valid only on one stream.
    pub fn forget_stream(&mut self, cluster: &ClusterName) {
        for serials in self.running.iter_mut().chain(&mut self.ended) {
            serials.remove(cluster);
        }
        self.awaiting_takers.remove(cluster);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.awaiting_takers
            .values()
            .flat_map(|takers| [takers.tenants_until, takers.unremarkable_until])
            .flatten()
            .min()
    }

    /// The removals that still need a round of catching up. It is empty while a round is running.
    pub fn uncovered<'a>(&self, brake: &'a Brake) -> impl Iterator<Item = (&'a ClusterName, &'a Removals)> {
        brake
            .uncleared()
            .filter(|(cluster, _)| self.running.is_none() && !self.awaiting_takers.contains_key(*cluster))
    }

    /// Starts a round if some removals need one, and returns the watches that must catch up in it.
    pub fn start_round(&mut self, brake: &Brake, assignments: Assignments<'_>) -> Option<Vec<Probe>> {
        let asks = BTreeMap::from_iter(self.uncovered(brake));
        if asks.is_empty() {
            return None;
        }
        self.running =
            Some(asks.iter().map(|(cluster, asked)| (ClusterName::clone(cluster), asked.serial)).collect());

        let takers = ControlKind::ALL.iter().filter(|kind| kind.row().is_a_taker);
        let mut probes = Vec::from_iter(takers.map(|kind| Probe::whole(Watched::Control(*kind))));
        let clusters = BTreeSet::from_iter(asks.keys().map(|cluster| Name::global(cluster.as_str())));
        probes.extend(probes_of(Watched::Control(ControlKind::Clusters), Some(clusters.clone())));
        probes.extend(probes_of(Watched::Optional(OptionalWatch::ManagedClusters), Some(clusters)));
        let named = named_objects(asks.values().copied());
        for watched in assignments.watches_behind(asks.keys().copied()) {
            let names = match (&watched, &named) {
                (Watched::Workload(kind), Some(named)) => Some(named.get(kind).cloned().unwrap_or_default()),
                _ => None,
            };
            probes.extend(probes_of(watched, names));
        }
        Some(probes)
    }

    /// Ends the running round. Returns the clusters for which the result of `delay` has changed.
    pub fn finish_round(&mut self, result: Result<(), String>) -> Vec<ClusterName> {
        let Some(serials) = self.running.take() else { return Vec::new() };
        let trouble = result.err();
        let delayed = if self.trouble == trouble { Vec::new() } else { serials.keys().cloned().collect() };
        self.trouble = trouble;
        if self.trouble.is_none() {
            self.ended.get_or_insert_default().extend(serials);
        }
        delayed
    }

    /// Advances the second wait, which is for Deliveries. `changed` names the clusters for which the fetch or render of
    /// some Delivery may have ended.
    pub fn follow_takers(
        &mut self,
        assignments: Assignments<'_>,
        changed: &BTreeSet<ClusterName>,
        settings: &Settings,
        now: Instant,
    ) -> TakerProgress {
        let mut progress =
            TakerProgress { has_ended_a_round: self.ended.is_some(), ..TakerProgress::default() };
        for (cluster, serial) in self.ended.take().unwrap_or_default() {
            let takers = Takers {
                serial,
                deliveries: assignments.takers(&cluster).cloned().collect(),
                tenants_until: Some(now + TIME_FOR_TENANTS),
                unremarkable_until: Some(now + USUAL_WAIT),
            };
            self.awaiting_takers.insert(cluster, takers);
        }
        self.awaiting_takers.retain(|cluster, takers| {
            if changed.contains(cluster) {
                let under_way = BTreeSet::from_iter(assignments.takers(cluster));
                takers.deliveries.retain(|id| under_way.contains(id));
            }
            if takers.tenants_until.take_if(|until| *until <= now).is_some() {
                takers.deliveries.retain(|id| settings.is_system(id.namespace()));
            }
            let is_overdue_now = takers.unremarkable_until.take_if(|until| *until <= now).is_some();
            let has_ended = takers.deliveries.is_empty();
            if is_overdue_now || has_ended && takers.unremarkable_until.is_none() {
                progress.delayed.push(cluster.clone());
            }
            if has_ended {
                progress.cleared.push((cluster.clone(), takers.serial));
            }
            !has_ended
        });
        progress
    }
}

/// The probes for one watch. `names` are the only objects that matter, or `None` if any object may matter.
fn probes_of(watched: Watched, names: Option<BTreeSet<Name>>) -> Vec<Probe> {
    match names.filter(|names| names.len() <= FEW) {
        Some(names) => {
            names.into_iter().map(|name| Probe { watched: watched.clone(), only: Some(name) }).collect()
        }
        None => vec![Probe::whole(watched)],
    }
}

/// The objects that the agents are about to remove, by kind. Returns `None` if the agents' samples do not name every
/// object.
fn named_objects<'a>(
    asks: impl Iterator<Item = &'a Removals>,
) -> Option<BTreeMap<GroupKind, BTreeSet<Name>>> {
    let mut named = BTreeMap::<_, BTreeSet<_>>::new();
    for Removals { count, sample, .. } in asks {
        if *count > sample.len() as u64 {
            return None;
        }
        for object in sample {
            let (kind, rest) = object.split_once('/')?;
            let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
            let (namespace, name) = rest.split_once('/').unwrap_or(("", rest));
            named.entry(GroupKind::new(group, kind)).or_default().insert(Name::new(namespace, name));
            if !namespace.is_empty() {
                named.entry(GroupKind::namespace()).or_default().insert(Name::global(namespace));
            }
        }
    }
    Some(named)
}
