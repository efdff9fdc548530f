//! The deletion brake: which clusters get a permit for the removals that their agents ask about.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use spokesync_api::{HeldDeletions, names::ClusterName};
use spokesync_proto::wire::{ClusterReport, Removals};

/// No removal is permitted sooner, so that those with one cause are judged together.
pub const GATHER: Duration = Duration::from_secs(1);
/// For this long, removals that were permitted count towards the next.
const MEMORY: Duration = Duration::from_secs(60);

pub struct Brake {
    /// 0 turns it off.
    limit: u64,
    accounts: BTreeMap<ClusterName, Account>,
}

#[derive(Default)]
pub struct Account {
    /// The removals that the agent has asked for on the open stream.
    asked: Option<Removals>,
    /// Its numbers mean nothing on another stream.
    pub permit: u64,
    /// Up to this serial, the hub has made sure that no other owner is about to want the objects.
    cleared: u64,
    /// The serial that is gathering, and when it may be permitted.
    ripening: Option<(u64, Instant)>,
    /// How many objects its agent last managed.
    pub objects: Option<u64>,
    pub held: Option<HeldDeletions>,
    recent: VecDeque<(Instant, u64)>,
}

/// What the brake must be told besides the agents' reports.
pub trait Circumstances {
    /// The `id` that an operator has confirmed for this cluster.
    fn confirmed(&self, cluster: &ClusterName) -> Option<&str>;
    /// For a cluster that is cut off: at least how many of its `objects` are no longer wanted.
    fn loss_in_absence(&self, cluster: &ClusterName, objects: u64) -> Option<u64>;
    /// The hub has just started, and some cluster has yet to say what it would lose.
    fn awaits_clusters(&self) -> bool;
}

#[derive(Debug, PartialEq)]
pub enum Ruling {
    Permitted {
        confirmed: bool,
    },
    Held,
    /// It is no longer held, and has nothing to remove.
    Lifted,
}

struct Case {
    pending: u64,
    /// With the recent ones.
    loss: u64,
    is_emptying: bool,
    /// It is held already, and only an operator or the return of all that it would lose ends that:
    /// not a timer, an estimate, or the other clusters' being confirmed.
    stays_held: bool,
}

impl Account {
    pub fn has_reported(&self) -> bool {
        self.asked.is_some()
    }

    /// What it asks to remove was sent before it joined again, or by an earlier installation of the hub.
    pub fn is_suspect(&self) -> bool {
        self.asked.as_ref().is_some_and(|asked| asked.from_other_installation)
    }

    pub fn is_uncleared(&self) -> bool {
        self.asked.as_ref().is_some_and(|asked| asked.count > 0 && asked.serial > self.cleared)
    }

    fn case(&mut self, loss_in_absence: Option<u64>, now: Instant) -> Case {
        self.recent.retain(|(at, _)| now < *at + MEMORY);
        let recent: u64 = self.recent.iter().map(|(_, count)| count).fold(0, |sum, n| sum.saturating_add(*n));
        // A report that crossed a permit still counts what that has covered.
        let asked =
            self.asked.as_ref().map(|asked| asked.count.min(asked.serial.saturating_sub(self.permit)));
        let held = self.held.as_ref().map(|held| held.count.unsigned_abs());
        let pending = asked.or(held).or(loss_in_absence).unwrap_or(0);
        let loss = pending.saturating_add(recent);
        let whole = self.objects.unwrap_or(0).saturating_add(recent);
        let is_partial = self.asked.as_ref().is_some_and(|asked| asked.partial);
        Case {
            pending,
            loss,
            is_emptying: loss > whole / 2,
            stays_held: held.is_some() && (is_partial || pending > 0),
        }
    }
}

impl Brake {
    pub fn new(limit: u64) -> Self {
        Self { limit, accounts: BTreeMap::new() }
    }

    pub fn account(&self, cluster: &ClusterName) -> Option<&Account> {
        self.accounts.get(cluster)
    }

    /// With what an earlier hub process has stored.
    pub fn open_account(&mut self, cluster: &ClusterName, objects: Option<u64>, held: Option<HeldDeletions>) {
        self.accounts.insert(cluster.clone(), Account { objects, held, ..Account::default() });
    }

    pub fn close_account(&mut self, cluster: &ClusterName) {
        self.accounts.remove(cluster);
    }

    /// A stream began or ended.
    pub fn forget_stream(&mut self, cluster: &ClusterName) {
        if let Some(account) = self.accounts.get_mut(cluster) {
            account.asked = None;
            account.permit = 0;
            account.cleared = 0;
            account.ripening = None;
        }
    }

    /// The removals that are asked for, and that the hub has yet to catch up for.
    pub fn uncleared(&self) -> impl Iterator<Item = (&ClusterName, &Removals)> {
        let accounts = self.accounts.iter().filter(|(_, account)| account.is_uncleared());
        accounts.filter_map(|(cluster, account)| Some((cluster, account.asked.as_ref()?)))
    }

    pub fn clear(&mut self, cluster: &ClusterName, serial: u64) {
        if let Some(account) = self.accounts.get_mut(cluster) {
            account.cleared = serial;
        }
    }

    /// Returns whether there is something to decide.
    pub fn record(&mut self, cluster: &ClusterName, report: ClusterReport, now: Instant) -> bool {
        let Some(account) = self.accounts.get_mut(cluster) else { return false };
        let asked = report.removals.unwrap_or_default();
        let is_news = account.asked.as_ref() != Some(&asked) && (asked.count > 0 || account.held.is_some());
        let is_asking = asked.count > 0 && asked.serial > account.permit;
        account.ripening = is_asking.then(|| account.ripening.unwrap_or((asked.serial, now + GATHER)));
        // What comes with a removal, as when a selector is changed, must not make that look small.
        let before = account.objects.filter(|_| is_asking).unwrap_or(u64::MAX);
        account.asked = Some(asked);
        account.objects = Some(report.objects.min(before));
        is_news
    }

    /// Some cluster that has not reported on its open stream, if any, has objects to lose.
    pub fn has_absentees(&self) -> bool {
        self.accounts.values().any(|account| account.asked.is_none() && account.objects > Some(0))
    }

    /// Returns what has changed, and whether some removals must be decided again later.
    pub fn decide(&mut self, facts: &impl Circumstances, now: Instant) -> (Vec<(ClusterName, Ruling)>, bool) {
        let case = |(name, account): (&ClusterName, &mut Account)| {
            let absent = if account.asked.is_none() { account.objects } else { None };
            account.case(absent.and_then(|objects| facts.loss_in_absence(name, objects)), now)
        };
        let cases: Vec<_> = self.accounts.iter_mut().map(case).collect();
        let emptying = cases.iter().filter(|case| case.is_emptying || case.stays_held);
        let is_too_much = emptying.fold(0, |sum: u64, case| sum.saturating_add(case.loss)) > self.limit;
        let is_on = self.limit > 0;
        let awaits_clusters = facts.awaits_clusters();

        let mut rulings = Vec::new();
        let mut is_undecided = false;
        for ((name, account), case) in self.accounts.iter_mut().zip(cases) {
            let asked = if case.pending > 0 { account.asked.as_ref() } else { None };
            let confirmed = asked.is_some_and(|asked| facts.confirmed(name) == Some(&asked.id));
            let is_suspect = asked.is_some_and(|asked| asked.from_other_installation);
            let is_excessive = case.pending > 0 && case.is_emptying && is_too_much;
            if is_on && !confirmed && (case.stays_held || is_suspect || is_excessive) {
                let count = case.pending.try_into().unwrap_or(i64::MAX);
                let named = asked.map(|asked| HeldDeletions {
                    count,
                    id: asked.id.clone(),
                    sample: asked.sample.clone(),
                    units: asked
                        .shares
                        .iter()
                        .map(|share| (share.unit.clone(), share.count.into()))
                        .collect(),
                });
                let held = named
                    .or(account.held.clone())
                    .unwrap_or(HeldDeletions { count, ..HeldDeletions::default() });
                if account.held.replace(held) != account.held {
                    rulings.push((name.clone(), Ruling::Held));
                }
            } else if let Some(asked) = asked {
                let must_wait = is_on && case.is_emptying && awaits_clusters;
                let ripe =
                    account.ripening.filter(|(_, at)| *at <= now && !must_wait).map(|(serial, _)| serial);
                // A confirmation is for one set of objects, and so waits until all of that is cleared.
                let permit = if confirmed {
                    Some(asked.serial)
                } else {
                    ripe.map(|serial| serial.min(account.cleared))
                };
                is_undecided |= !confirmed && ripe != Some(asked.serial) && !account.is_uncleared();
                let Some(permit) = permit
                    .filter(|permit| *permit <= account.cleared && (*permit > account.permit || confirmed))
                else {
                    continue;
                };
                let count = case.pending.min(permit.saturating_sub(account.permit));
                if !confirmed {
                    account.recent.push_back((now, count));
                }
                if confirmed || ripe == Some(permit) {
                    account.ripening = (permit < asked.serial).then_some((asked.serial, now + GATHER));
                }
                account.permit = permit;
                account.held = None;
                rulings.push((name.clone(), Ruling::Permitted { confirmed }));
            } else if account.held.take().is_some() {
                rulings.push((name.clone(), Ruling::Lifted));
            }
        }
        (rulings, is_undecided)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Facts {
        confirmed: Option<&'static str>,
        loss_in_absence: u64,
        awaits_clusters: bool,
    }

    impl Circumstances for Facts {
        fn confirmed(&self, _: &ClusterName) -> Option<&str> {
            self.confirmed
        }

        fn loss_in_absence(&self, _: &ClusterName, _: u64) -> Option<u64> {
            Some(self.loss_in_absence)
        }

        fn awaits_clusters(&self) -> bool {
            self.awaits_clusters
        }
    }

    struct Rig {
        brake: Brake,
        facts: Facts,
        now: Instant,
    }

    impl Rig {
        /// The clusters `a`, `b` and `c`, and a limit of 200.
        fn new() -> Self {
            let mut brake = Brake::new(200);
            ["a", "b", "c"].iter().for_each(|name| brake.open_account(&name.parse().unwrap(), None, None));
            Self { brake, facts: Facts::default(), now: Instant::now() }
        }

        fn ask_with(&mut self, cluster: &str, objects: u64, removals: Removals) {
            let cluster = cluster.parse().unwrap();
            let serial = self.brake.accounts[&cluster].permit + removals.count;
            let id = format!("{cluster}{}", removals.count);
            self.brake.record(
                &cluster,
                ClusterReport {
                    objects,
                    removals: Some(Removals { serial, id, ..removals }),
                    ..ClusterReport::default()
                },
                self.now,
            );
            self.brake.clear(&cluster, serial);
        }

        fn ask(&mut self, clusters: &str, count: u64, objects: u64) -> String {
            for cluster in clusters.split_whitespace() {
                self.ask_with(cluster, objects, Removals { count, ..Removals::default() });
            }
            self.decide()
        }

        fn decide(&mut self) -> String {
            self.now += GATHER;
            let word = |ruling| match ruling {
                Ruling::Permitted { .. } => "go",
                Ruling::Held => "held",
                Ruling::Lifted => "lifted",
            };
            let rulings = self.brake.decide(&self.facts, self.now).0.into_iter();
            Vec::from_iter(rulings.map(|(name, ruling)| format!("{name} {}", word(ruling)))).join(", ")
        }
    }

    #[test]
    fn only_clusters_that_lose_more_than_half_count_and_only_they_are_held() {
        assert_eq!(Rig::new().ask("a b", 100, 100), "a go, b go");
        assert_eq!(Rig::new().ask("a b c", 5000, 10_000), "a go, b go, c go");
        let mut rig = Rig::new();
        rig.ask_with("c", 100, Removals { count: 50, ..Removals::default() });
        assert_eq!(rig.ask("a b", 101, 201), "a held, b held, c go");
        assert_eq!(
            Rig { brake: Brake { limit: 0, ..Rig::new().brake }, ..Rig::new() }.ask("a", 999, 999),
            "a go"
        );
    }

    #[test]
    fn each_removal_gathers_for_a_second_however_others_are_timed() {
        let mut rig = Rig::new();
        let a = "a".parse().unwrap();
        rig.ask_with("a", 100, Removals { count: 1, ..Removals::default() });
        rig.now += GATHER / 2;
        rig.ask_with("a", 100, Removals { count: 3, ..Removals::default() });
        assert_eq!(rig.brake.decide(&rig.facts, rig.now), (Vec::new(), true));
        for permit in [1, 3] {
            assert_eq!((&*rig.decide(), rig.brake.account(&a).unwrap().permit), ("a go", permit));
        }
    }

    #[test]
    fn the_last_minute_counts_and_no_timer_ends_a_hold() {
        let mut rig = Rig::new();
        assert_eq!([rig.ask("a", 200, 500), rig.ask("a", 100, 300)], ["a go", "a held"]);
        rig.now += MEMORY * 100;
        assert_eq!(rig.decide(), "");

        let mut rig = Rig::new();
        rig.ask("a", 200, 500);
        rig.now += MEMORY;
        assert_eq!(rig.ask("a", 100, 300), "a go");
    }

    #[test]
    fn confirming_releases_exactly_that_set_and_restoring_lifts_the_hold() {
        let mut rig = Rig::new();
        rig.ask("a b c", 100, 150);
        rig.facts.confirmed = Some("a100");
        assert_eq!(rig.ask("a", 101, 150), "a held");
        assert_eq!(rig.ask("a", 100, 150), "a go");
        assert_eq!(rig.ask("b", 0, 150), "b lifted");
        rig.ask_with("c", 150, Removals { partial: true, ..Removals::default() });
        assert_eq!(rig.decide(), "", "an agent that cannot tell lifts nothing");
        assert_eq!([rig.ask("c", 1, 150), rig.ask("c", 0, 150)], ["c held", "c lifted"]);
    }

    #[test]
    fn additions_hide_no_loss_and_lift_no_hold() {
        let mut rig = Rig::new();
        assert_eq!([rig.ask("a", 0, 300), rig.ask("a", 300, 900)], ["", "a held"]);
        rig.brake.forget_stream(&"a".parse().unwrap());
        assert_eq!(rig.decide(), "");
    }

    #[test]
    fn clusters_that_are_cut_off_count_and_stay_held_when_they_return() {
        let mut rig = Rig::new();
        rig.ask("a b c", 0, 100);
        ["b", "c"].iter().for_each(|name| rig.brake.forget_stream(&name.parse().unwrap()));
        rig.facts.loss_in_absence = 100;
        assert_eq!(rig.ask("a", 100, 100), "a held, b held, c held");
        rig.facts.confirmed = Some("a100");
        assert_eq!([rig.decide(), rig.ask("b", 100, 100)], ["a go", "b held"]);
        assert_eq!(rig.brake.accounts["b"].held.as_ref().unwrap().id, "b100");
    }

    #[test]
    fn a_hub_that_has_just_started_hears_all_first_and_a_new_one_is_not_trusted_at_all() {
        let mut rig = Rig::new();
        rig.facts.awaits_clusters = true;
        assert_eq!(
            [rig.ask("a", 150, 150), rig.ask("b", 1, 150), rig.ask("c", 150, 150)],
            ["", "b go", "a held, c held"]
        );
        rig.ask_with("b", 149, Removals { count: 1, from_other_installation: true, ..Removals::default() });
        assert_eq!(rig.decide(), "b held");
    }
}
