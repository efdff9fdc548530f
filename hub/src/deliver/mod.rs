//! From Sources and Deliveries to units. As with Bindings, whatever is not known to be wanted or unwanted is
//! a hold: a Source that has not been fetched, a render that has failed, a dependency that is not ready.

mod check;
mod configs;
mod drafting;
mod key;
mod lookups;
mod offering;
mod order;
mod package;
mod part;
mod plan;
mod removal;
mod renders;
mod route;
mod site;
mod situation;
mod supply;

use std::collections::{BTreeMap, BTreeSet, HashMap};

pub use check::{check, is_in_cycle};
pub use configs::{ConfigStore, ConfigStores, joint_version};
pub use drafting::Workbench;
pub use key::{Key, instance_key, key, kind_of, name_of, namespace_of, title};
pub use lookups::Lookups;
pub use package::{Offer, Package};
pub use part::{Part, Surroundings, url_of};
pub use plan::{Brief, InstanceTerms, Plan};
pub use renders::{RenderDone, RenderJob, Renders};
pub use route::{Release, label, not_granted};
pub use site::{Line, Origin, Presence, Site, Target};
pub use situation::Situation;
use spokesync_api::{Reason, names::ClusterName};
use spokesync_proto::{UnitId, wire::Holding};
pub use supply::{FetchDone, FetchJob, Supplies, Supply, Wishes};

use crate::{fleet::Member, status::outlook::Outlook};

/// Each Delivery's plan, and its sites.
#[derive(Default)]
pub struct Deliveries {
    pub plans: BTreeMap<Key, Plan>,
    sites: HashMap<ClusterName, BTreeMap<Key, Site>>,
    clusters: HashMap<Key, BTreeSet<ClusterName>>,
    /// By `Site::next_expiry`.
    expiries: BTreeSet<(i64, Key, ClusterName)>,
}

impl Deliveries {
    pub fn site(&self, delivery: &str, cluster: &ClusterName) -> Option<&Site> {
        self.sites.get(cluster)?.get(delivery)
    }

    pub fn sites_of<'a>(&'a self, delivery: &'a str) -> impl Iterator<Item = (&'a ClusterName, &'a Site)> {
        self.clusters
            .get(delivery)
            .into_iter()
            .flatten()
            .filter_map(move |cluster| Some((cluster, self.site(delivery, cluster)?)))
    }

    pub fn sites_on(&self, cluster: &ClusterName) -> impl Iterator<Item = (&Key, &Site)> + use<'_> {
        self.sites.get(cluster).into_iter().flatten()
    }

    pub fn lines_of(&self, cluster: &ClusterName) -> impl Iterator<Item = &Line> + use<'_> {
        self.sites_on(cluster).flat_map(|(_, site)| &site.lines)
    }

    /// The units that stay on the cluster although their owner has gone or has lost its grant. `is_lost` tells
    /// the instances that went with their CRD.
    pub fn left_behind(
        &self,
        cluster: &ClusterName,
        member: &Member,
        is_lost: impl Fn(&str) -> bool,
    ) -> Vec<Line> {
        let line = |(id, holding): (&UnitId, &Holding)| {
            let (key, _) = id.as_component().filter(|(key, _)| self.site(key, cluster).is_none())?;
            let message = if holding.departing && !holding.obstacle.is_empty() {
                format!("it is withdrawn, but cannot be removed: {}", holding.obstacle)
            } else if !holding.departing && is_lost(key) {
                "it was lost with its CRD, and its objects keep running; see its Facade".into()
            } else {
                return None;
            };
            Some(Line::new(id.clone(), Outlook::failed(Reason::LeftBehind, message)))
        };
        member.holdings.iter().flatten().filter_map(line).collect()
    }

    pub fn next_expiry(&self) -> Option<i64> {
        self.expiries.first().map(|(time, ..)| *time)
    }

    /// The sites whose `next_expiry` has come.
    pub fn take_expired(&mut self, now: i64) -> impl Iterator<Item = (Key, ClusterName)> {
        std::iter::from_fn(move || {
            self.next_expiry().filter(|time| *time <= now)?;
            self.expiries.pop_first().map(|(_, delivery, cluster)| (delivery, cluster))
        })
    }

    /// Returns the one that was there.
    pub fn put_site(&mut self, delivery: &Key, cluster: &ClusterName, site: Option<Site>) -> Option<Site> {
        let entry = |site: Option<&Site>| Some((site?.next_expiry?, delivery.clone(), cluster.clone()));
        if let Some(earlier) = entry(self.site(delivery, cluster)) {
            self.expiries.remove(&earlier);
        }
        self.expiries.extend(entry(site.as_ref()));
        if let Some(site) = site {
            self.clusters.entry(delivery.clone()).or_default().insert(cluster.clone());
            return self.sites.entry(cluster.clone()).or_default().insert(delivery.clone(), site);
        }
        let earlier = self.sites.get_mut(cluster)?.remove(delivery)?;
        if self.sites.get(cluster).is_some_and(BTreeMap::is_empty) {
            self.sites.remove(cluster);
        }
        if self
            .clusters
            .get_mut(delivery)
            .is_some_and(|clusters| clusters.remove(cluster) && clusters.is_empty())
        {
            self.clusters.remove(delivery);
        }
        Some(earlier)
    }
}
