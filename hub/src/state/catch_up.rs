//! An object that one owner drops may be on its way to another, by a change that the hub has yet to see or to
//! render. So a removal gets its permit only after two waits, both of which begin after the agent has asked:
//! until the hub's watches have caught up with the API server, and until the Deliveries that were then being
//! fetched or rendered for that cluster have arrived or failed.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use spokesync_api::{ValuesKind, names::ClusterName};
use spokesync_proto::{GroupKind, wire::Removals};
use spokesync_runtime::Name;

use super::{Action, Control, Feed, Hub, Probe, Watched, WriteKey};
use crate::deliver::{Key, namespace_of};

/// A tenant can make its own fetches and renders slow, which must not stop a cluster's removals.
const TIME_FOR_TENANTS: Duration = Duration::from_secs(60);
/// A wait for takers that is longer than this shows in the cluster's status.
const USUAL_WAIT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Up to this many objects of one kind are looked at one by one. For more, the kind is listed.
const FEW: usize = 8;

/// The kinds in which a change can make an owner want something.
const OWNERS: [Control; 7] = [
    Control::Policies,
    Control::Bindings,
    Control::Sources,
    Control::Packages,
    Control::Deliveries,
    Control::Facades,
    Control::Grants,
];

#[derive(Default)]
pub struct CatchUp {
    /// The number of the last round that has ended well.
    passed: u64,
    /// Rounds are made until this one has passed, also without any removal: for the CRDs of Facades.
    wanted: u64,
    /// Until when none is made for that alone.
    pause: Option<Instant>,
    /// The serial that each cluster had asked for when the running round began.
    running: Option<BTreeMap<ClusterName, u64>>,
    /// The same of a round that has just ended. Its events have yet to reach the sites.
    ended: Option<BTreeMap<ClusterName, u64>>,
    awaiting_takers: BTreeMap<ClusterName, Takers>,
    /// Why the last round has failed.
    trouble: Option<String>,
}

struct Takers {
    serial: u64,
    deliveries: BTreeSet<Key>,
    tenants_until: Option<Instant>,
    unremarkable_until: Option<Instant>,
}

impl CatchUp {
    /// Returns the number of the first round that begins after now.
    pub fn request(&mut self) -> u64 {
        self.wanted = self.passed + 1 + u64::from(self.running.is_some());
        self.wanted
    }

    /// Why the cluster's removals wait for longer than is usual.
    pub fn delay(&self, cluster: &ClusterName) -> Option<String> {
        let overdue = self.awaiting_takers.get(cluster).filter(|takers| takers.unremarkable_until.is_none());
        let taker = overdue.and_then(|takers| takers.deliveries.first());
        taker
            .map(|key| {
                format!("the Delivery {key} is still being fetched or rendered, and may want the objects")
            })
            .or_else(|| self.trouble.clone())
    }

    pub fn has_passed(&self, round: u64) -> bool {
        self.passed >= round
    }

    /// Serials mean nothing on another stream.
    pub fn forget_stream(&mut self, cluster: &ClusterName) {
        for asked in self.running.iter_mut().chain(&mut self.ended) {
            asked.remove(cluster);
        }
        self.awaiting_takers.remove(cluster);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let of_takers = self
            .awaiting_takers
            .values()
            .flat_map(|takers| [takers.tenants_until, takers.unremarkable_until]);
        of_takers.chain([self.pause]).flatten().min()
    }
}

fn probes_of(watched: Watched, names: Option<BTreeSet<Name>>) -> Vec<Probe> {
    match names.filter(|names| names.len() <= FEW) {
        Some(names) => {
            names.into_iter().map(|name| Probe { watched: watched.clone(), only: Some(name) }).collect()
        }
        None => vec![Probe { watched, only: None }],
    }
}

/// By kind, what the agents are about to remove. `None` if they have not named it all.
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

impl Hub {
    /// Starts a round for the removals that have had none. Returns whether one has started.
    pub(super) fn catch_up_for_removals(&mut self) -> bool {
        let is_new =
            |(cluster, _): &(&ClusterName, &Removals)| !self.catch_up.awaiting_takers.contains_key(*cluster);
        let asks = BTreeMap::from_iter(self.brake.uncleared().filter(is_new));
        if asks.is_empty() || self.catch_up.running.is_some() {
            return false;
        }
        let probes = self.probes_for(&asks);
        let serials = asks.into_iter().map(|(cluster, asked)| (cluster.clone(), asked.serial)).collect();
        self.start_round(serials, probes);
        true
    }

    fn start_round(&mut self, serials: BTreeMap<ClusterName, u64>, mut probes: Vec<Probe>) {
        let definitions = self.facades.all.keys().map(|name| Watched::Feed(Feed::Definition(name.clone())));
        probes.extend(definitions.map(|watched| Probe { watched, only: None }));

        self.catch_up.running = Some(serials);
        self.actions.push(Action::CatchUp(probes));
    }

    fn probes_for(&self, asks: &BTreeMap<&ClusterName, &Removals>) -> Vec<Probe> {
        let mut whole = Vec::from(OWNERS.map(Watched::Control));
        whole.push(Watched::Feed(Feed::Namespaces));
        whole.extend(self.facades.all.keys().map(|name| Watched::Feed(Feed::Instances(name.clone()))));
        let sites = asks.keys().flat_map(|cluster| self.deliveries.sites_on(cluster));
        for namespace in BTreeSet::from_iter(sites.map(|(key, _)| namespace_of(key))) {
            let feeds =
                [ValuesKind::ConfigMap, ValuesKind::Secret].map(|kind| Feed::Configs(kind, namespace.into()));
            whole.extend(feeds.map(Watched::Feed));
        }
        let mut probes = Vec::from_iter(whole.into_iter().map(|watched| Probe { watched, only: None }));

        let clusters = BTreeSet::from_iter(asks.keys().map(|cluster| Name::global(cluster.as_str())));
        probes.extend(probes_of(Watched::Control(Control::Clusters), Some(clusters.clone())));
        probes.extend(probes_of(Watched::Feed(Feed::ManagedClusters), Some(clusters)));
        let named = named_objects(asks.values().copied());
        for kind in &self.watched {
            let names = named.as_ref().map(|named| named.get(kind).cloned().unwrap_or_default());
            probes.extend(probes_of(Watched::Workload(kind.clone()), names));
        }
        probes
    }

    pub(super) fn record_catch_up(&mut self, result: Result<(), String>) {
        let Some(asked) = self.catch_up.running.take() else { return };
        let trouble = result.err();
        if self.catch_up.trouble != trouble {
            for cluster in asked.keys() {
                self.pacer.mark(WriteKey::Cluster(cluster.clone()), self.now.instant);
            }
        }
        self.catch_up.trouble = trouble;
        if self.catch_up.trouble.is_some() {
            self.catch_up.pause = Some(self.now.instant + PAUSE_AFTER_FAILURE);
            return self.review_deletions();
        }
        self.catch_up.passed += 1;
        self.catch_up.ended.get_or_insert_default().extend(asked);
        self.mark_deleted_instances();
    }

    /// The Delivery is no longer being fetched or rendered for the cluster.
    pub(super) fn taker_has_arrived(&mut self, delivery: &Key, cluster: &ClusterName) {
        if let Some(takers) = self.catch_up.awaiting_takers.get_mut(cluster) {
            takers.deliveries.remove(delivery);
        }
    }

    /// Comes after the sites have been brought up to date.
    pub(super) fn tend_catch_up(&mut self) {
        let (now, ended) = (self.now.instant, self.catch_up.ended.take());
        let mut has_news = ended.is_some();
        for (cluster, serial) in ended.unwrap_or_default() {
            let under_way = self.deliveries.sites_on(&cluster).filter(|(_, site)| site.is_being_rendered);
            let deliveries = under_way.map(|(key, _)| key.clone()).collect();
            let takers = Takers {
                serial,
                deliveries,
                tenants_until: Some(now + TIME_FOR_TENANTS),
                unremarkable_until: Some(now + USUAL_WAIT),
            };
            self.catch_up.awaiting_takers.insert(cluster, takers);
        }
        for (cluster, mut takers) in mem::take(&mut self.catch_up.awaiting_takers) {
            if takers.tenants_until.take_if(|until| *until <= now).is_some() {
                takers.deliveries.retain(|key| self.is_system(namespace_of(key)));
            }
            let is_overdue_now = takers.unremarkable_until.take_if(|until| *until <= now).is_some();
            if is_overdue_now || takers.unremarkable_until.is_none() && takers.deliveries.is_empty() {
                self.pacer.mark(WriteKey::Cluster(cluster.clone()), now);
            }
            if takers.deliveries.is_empty() {
                self.brake.clear(&cluster, takers.serial);
                has_news = true;
            } else {
                self.catch_up.awaiting_takers.insert(cluster, takers);
            }
        }
        if has_news {
            self.check_installation();
        }
        self.catch_up.pause.take_if(|until| *until <= now);
        let CatchUp { passed, wanted, pause, running, .. } = &self.catch_up;
        if passed < wanted && pause.is_none() && running.is_none() {
            self.start_round(BTreeMap::new(), Vec::new());
        }
    }

    /// Some cluster has asked for removals that no round has covered or is covering.
    pub(super) fn needs_catch_up(&self) -> bool {
        let CatchUp { running, awaiting_takers, .. } = &self.catch_up;
        running.is_none() && self.brake.uncleared().any(|(cluster, _)| !awaiting_takers.contains_key(cluster))
    }
}
