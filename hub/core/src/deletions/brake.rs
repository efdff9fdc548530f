//! The deletion brake, which decides which clusters get a permit for the removals that their agents ask for.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use spokesync_api::{HeldDeletions, names::ClusterName};
use spokesync_proto::wire::{ClusterReport, Removals};

/// How long a removal is debounced before it is permitted, so that removals with one cause are judged together.
pub const GATHER: Duration = Duration::from_secs(1);
/// How long permitted removals still count towards the limit when later removals are judged.
const MEMORY: Duration = Duration::from_secs(60);

pub struct Brake {
    /// The most objects that clusters which lose more than half of theirs may lose together. 0 turns the brake off.
    limit: u64,
    accounts: BTreeMap<ClusterName, Account>,
}

/// What the brake knows about one cluster.
#[derive(Default)]
pub struct Account {
    /// The removals that the agent has asked for on the open stream.
    asked: Option<Removals>,
    /// The serial up to which removals are permitted. Serials are valid only on the stream that they came from.
    pub permit: u64,
    /// Up to this serial, the hub has made sure that no other owner is about to want the objects.
    cleared: u64,
    /// The serial of the removals that are being debounced, and when they may be permitted.
    ripening: Option<(u64, Instant)>,
    /// How many objects the cluster's agent managed when it last reported.
    pub objects: Option<u64>,
    pub held: Option<HeldDeletions>,
    /// When removals were permitted within the last `MEMORY`, and how many. Confirmed removals are left out.
    recent: VecDeque<(Instant, u64)>,
}

/// What the brake must be told besides the agents' reports.
pub trait Circumstances {
    /// The `id` that an operator has confirmed for this cluster.
    fn confirmed(&self, cluster: &ClusterName) -> Option<&str>;
    /// A lower bound on how many of its `objects` a disconnected cluster would lose.
    fn loss_in_absence(&self, cluster: &ClusterName, objects: u64) -> Option<u64>;
    /// Whether the hub has just started, and some cluster has yet to report what it would lose.
    fn awaits_clusters(&self) -> bool;
}

#[derive(Debug, PartialEq)]
pub enum Ruling {
    Permitted {
        confirmed: bool,
    },
    Held,
    /// The cluster's hold has ended, because the cluster has nothing left to remove.
    Lifted,
}

/// The figures by which one cluster is judged in one decision.
struct Case {
    pending: u64,
    /// The pending removals plus the recently permitted ones.
    loss: u64,
    /// Whether the cluster loses more than half of its objects.
    is_emptying: bool,
    /// Whether an existing hold continues. A hold ends only when an operator confirms it, or when all that the cluster
    /// would lose is wanted again. No timer, estimate, or confirmation for another cluster ends it.
    stays_held: bool,
}

impl Account {
    pub fn has_reported(&self) -> bool {
        self.asked.is_some()
    }

    /// Whether the objects that the cluster asks to remove were sent before it joined again, or by an earlier
    /// installation of the hub.
    pub fn is_suspect(&self) -> bool {
        self.asked.as_ref().is_some_and(|asked| asked.from_other_installation)
    }

    pub fn is_uncleared(&self) -> bool {
        self.asked.as_ref().is_some_and(|asked| asked.count > 0 && asked.serial > self.cleared)
    }

    fn case(&mut self, loss_in_absence: Option<u64>, now: Instant) -> Case {
        self.recent.retain(|(at, _)| now < *at + MEMORY);
        let recent: u64 = self.recent.iter().map(|(_, count)| count).fold(0, |sum, n| sum.saturating_add(*n));
        // A report that was sent before the latest permit arrived still counts the removals that this permit covers.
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

    /// Starts tracking a cluster. `objects` and `held` are what an earlier hub process stored in its status.
    pub fn open_account(&mut self, cluster: &ClusterName, objects: Option<u64>, held: Option<HeldDeletions>) {
        self.accounts.insert(cluster.clone(), Account { objects, held, ..Account::default() });
    }

    pub fn close_account(&mut self, cluster: &ClusterName) {
        self.accounts.remove(cluster);
    }

    /// Resets what is valid only for one stream. Call it when a stream of the cluster begins or ends.
    pub fn forget_stream(&mut self, cluster: &ClusterName) {
        if let Some(account) = self.accounts.get_mut(cluster) {
            account.asked = None;
            account.permit = 0;
            account.cleared = 0;
            account.ripening = None;
        }
    }

    /// The requested removals for which the hub has yet to make sure that no other owner wants the objects.
    pub fn uncleared(&self) -> impl Iterator<Item = (&ClusterName, &Removals)> {
        let accounts = self.accounts.iter().filter(|(_, account)| account.is_uncleared());
        accounts.filter_map(|(cluster, account)| Some((cluster, account.asked.as_ref()?)))
    }

    pub fn clear(&mut self, cluster: &ClusterName, serial: u64) {
        if let Some(account) = self.accounts.get_mut(cluster) {
            account.cleared = serial;
        }
    }

    /// Records a cluster's report of its objects and removals. Returns whether there is something new to decide.
    pub fn record(&mut self, cluster: &ClusterName, report: ClusterReport, now: Instant) -> bool {
        let Some(account) = self.accounts.get_mut(cluster) else { return false };
        let asked = report.removals.unwrap_or_default();
        let is_news = account.asked.as_ref() != Some(&asked) && (asked.count > 0 || account.held.is_some());
        let is_asking = asked.count > 0 && asked.serial > account.permit;
        account.ripening = is_asking.then(|| account.ripening.unwrap_or((asked.serial, now + GATHER)));
        // Objects that are added along with a removal, as when a selector changes, must not make the removal look
        // small.
        account.objects = match account.objects {
            Some(before) if is_asking => Some(report.objects.min(before)),
            _ => Some(report.objects),
        };
        account.asked = Some(asked);
        is_news
    }

    /// Whether some cluster has objects to lose, and is disconnected or has not yet reported on its open stream.
    pub fn has_absentees(&self) -> bool {
        self.accounts.values().any(|account| account.asked.is_none() && account.objects > Some(0))
    }

    /// Decides which removals to permit and which to hold. Returns the rulings that have changed, and whether some
    /// removals must be decided again later.
    pub fn decide(&mut self, facts: &impl Circumstances, now: Instant) -> (Vec<(ClusterName, Ruling)>, bool) {
        let case = |(name, account): (&ClusterName, &mut Account)| {
            let loss_in_absence = match account.objects {
                Some(objects) if account.asked.is_none() => facts.loss_in_absence(name, objects),
                _ => None,
            };
            account.case(loss_in_absence, now)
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
                // A confirmation covers one exact set of objects, so it takes effect only once the whole set is
                // cleared.
                let permit = if confirmed {
                    Some(asked.serial)
                } else {
                    ripe.map(|serial| serial.min(account.cleared))
                };
                is_undecided |= !confirmed && ripe != Some(asked.serial) && !account.is_uncleared();
                let Some(permit) = permit else { continue };
                let is_grantable = permit <= account.cleared && (permit > account.permit || confirmed);
                if !is_grantable {
                    continue;
                }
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
        /// Makes a brake with the clusters `a`, `b` and `c`, and a limit of 200.
        fn new() -> Self {
            let mut brake = Brake::new(200);
            for name in ["a", "b", "c"] {
                brake.open_account(&name.parse().unwrap(), None, None);
            }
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
        for name in ["b", "c"] {
            rig.brake.forget_stream(&name.parse().unwrap());
        }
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
