//! When a cluster's report is written. One policy can change the reports of the whole fleet, so they
//! share a budget, and failures go first. A write that is due anyway takes the report along.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque},
    mem,
    time::{Duration, Instant},
};

use spokesync_api::{ClusterReport, names::ClusterName};
use spokesync_proto::{GroupKind, UnitId};

use super::{Hub, WriteKey};
use crate::{
    debt::Debt,
    fleet::Link,
    status::report::{Facts, UnitFacts, differ_in_failures},
};

/// 50 writes a second.
const WRITE_COST: Duration = Duration::from_millis(20);
/// Reports wait this long for more changes, and for the delivery that caused them.
const GATHER: Duration = Duration::from_secs(1);
/// So that looking at a large fleet holds up no delivery.
const REVIEWS_AT_A_TIME: usize = 200;
/// Progress is left out until it has lasted this long.
const BRIEF: Duration = Duration::from_secs(10);
/// In a larger fleet, listing what is ready would store a line, and cost a write, for each policy and cluster.
const SMALL_FLEET: usize = 500;

pub struct Reports {
    /// They may differ from what is stored.
    stale: HashSet<ClusterName>,
    review_at: Option<Instant>,
    reviewing: Vec<ClusterName>,
    /// Since when each unit has been seen to be under way.
    under_way: HashMap<ClusterName, BTreeMap<UnitId, Instant>>,
    /// When some of that is no longer brief.
    reminders: BTreeSet<(Instant, ClusterName)>,
    /// Reports that do differ: those with news of failures, and the others.
    lines: [Line; 2],
    /// Their next write has been paid for.
    granted: HashSet<ClusterName>,
    budget: Debt,
    is_small_fleet: bool,
}

/// First come, first served, and each cluster once.
#[derive(Default)]
struct Line {
    order: VecDeque<ClusterName>,
    members: HashSet<ClusterName>,
}

impl Line {
    fn join(&mut self, cluster: ClusterName) {
        if self.members.insert(cluster.clone()) {
            self.order.push_back(cluster);
        }
    }

    fn next(&mut self) -> Option<ClusterName> {
        self.members.take(&self.order.pop_front()?)
    }
}

impl Reports {
    pub fn new(now: Instant) -> Self {
        let (stale, review_at, reviewing, under_way, reminders, lines, granted) = Default::default();
        let budget = Debt::new(Duration::from_millis(200), now);
        Self {
            stale,
            review_at,
            reviewing,
            under_way,
            reminders,
            lines,
            granted,
            budget,
            is_small_fleet: true,
        }
    }

    pub fn mark(&mut self, cluster: &ClusterName, now: Instant) {
        self.stale.insert(cluster.clone());
        self.review_at.get_or_insert(now + GATHER);
    }

    pub fn forget(&mut self, cluster: &ClusterName) {
        self.under_way.remove(cluster);
        self.granted.remove(cluster);
    }

    pub fn take_grant(&mut self, cluster: &ClusterName) -> bool {
        self.granted.remove(cluster)
    }

    pub fn backlog(&self) -> usize {
        self.lines.iter().map(|line| line.order.len()).sum()
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let review = if self.reviewing.is_empty() { self.review_at } else { Some(now) };
        let turn = (self.backlog() > 0).then(|| now + self.budget.delay(now));
        [review, turn, self.reminders.first().map(|(at, _)| *at)].into_iter().flatten().min()
    }
}

impl Hub {
    pub(super) fn tend_reports(&mut self) {
        let (now, reports) = (self.now.instant, &mut self.reports);
        let is_small_fleet = self.fleet.members.len() <= SMALL_FLEET;
        if mem::replace(&mut reports.is_small_fleet, is_small_fleet) != is_small_fleet {
            self.fleet.members.keys().for_each(|cluster| reports.mark(cluster, now));
        }
        while reports.reminders.first().is_some_and(|(at, _)| *at <= now) {
            reports.reviewing.extend(reports.reminders.pop_first().map(|(_, cluster)| cluster));
        }
        if reports.reviewing.is_empty() && reports.review_at.take_if(|at| *at <= now).is_some() {
            reports.reviewing.extend(reports.stale.drain());
            // The order of a hash set would make a simulation unrepeatable.
            reports.reviewing.sort_unstable();
        }
        let rest = reports.reviewing.len().saturating_sub(REVIEWS_AT_A_TIME);
        for cluster in reports.reviewing.split_off(rest) {
            if let Some(has_failures) = self.report_news(&cluster) {
                self.reports.lines[usize::from(!has_failures)].join(cluster);
            }
        }
        for _ in 0..REVIEWS_AT_A_TIME {
            let has_budget = self.reports.budget.delay(now).is_zero();
            let Some(cluster) = self.reports.lines.iter_mut().filter(|_| has_budget).find_map(Line::next)
            else {
                break;
            };
            if self.report_news(&cluster).is_some() {
                self.reports.budget.incur(WRITE_COST, now);
                self.reports.granted.insert(cluster.clone());
                self.pacer.mark(WriteKey::Cluster(cluster), now);
            }
        }
    }

    /// `None` if its report is as stored. Otherwise, whether it differs in failures.
    fn report_news(&mut self, cluster: &ClusterName) -> Option<bool> {
        let report = self.report(cluster)?;
        let stored = &self.clusters.get(cluster.as_str())?.status.as_ref()?.report;
        (report != *stored).then(|| differ_in_failures(&report, stored))
    }

    /// `None` while the cluster has had no time to come back.
    pub(super) fn report(&mut self, cluster: &ClusterName) -> Option<ClusterReport> {
        let member = self.fleet.members.get(cluster).filter(|member| member.link != Link::Expected)?;
        let (now, earlier) = (self.now.instant, self.reports.under_way.remove(cluster).unwrap_or_default());
        let bindings = self.resolver.bindings_to(cluster).filter_map(|name| {
            let unit = self.units.get(name)?;
            let clearance =
                self.policies.get(name).and_then(|policy| policy.clearance(&self.settings.hub_id));
            Some(UnitFacts::of_binding(unit, &unit.destination_facts(cluster, member, clearance)))
        });
        let left_behind = self.deliveries.left_behind(cluster, member, |key| self.is_lost_with_its_crd(key));
        let lines = self.deliveries.lines_of(cluster).chain(&left_behind);
        let components = lines.map(|line| UnitFacts::of_component(line, member));
        let (mut units, mut under_way) = (Vec::from_iter(bindings.chain(components)), BTreeMap::new());
        for unit in units.iter_mut().filter(|unit| unit.is_under_way) {
            let since = earlier.get(unit.id).copied().unwrap_or(now);
            unit.is_fresh = now < since + BRIEF;
            self.reports.reminders.extend(unit.is_fresh.then(|| (since + BRIEF, cluster.clone())));
            under_way.insert(unit.id.clone(), since);
        }
        self.reports.under_way.extend((!under_way.is_empty()).then(|| (cluster.clone(), under_way)));
        let facts = Facts {
            member,
            suspended: self.is_suspended(cluster),
            has_held_deletions: self.brake.account(cluster)?.held.is_some(),
            lists_ready_units: self.fleet.members.len() <= SMALL_FLEET,
            units,
        };
        let api_version = |kind: &GroupKind| {
            let view = self.resolver.catalog().kinds.get(kind);
            view.map_or_else(|| kind.group().into(), |view| view.served.resource.api_version())
        };
        let (status, none) = (&self.clusters.get(cluster.as_str())?.status, ClusterReport::default());
        Some(facts.report(status.as_ref().map_or(&none, |status| &status.report), api_version, self.now.wall))
    }
}
