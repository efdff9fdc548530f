//! All the numbers that pace the hub's writes. Delivery waits for none of them.

use std::time::Duration;

use spokesync_runtime::Backoff;

use crate::model::WriteKey;

pub const MAX_WRITES_IN_FLIGHT: usize = 16;
/// A change that is confirmed within this time never shows as `Ready=False`, and its status writes do not compete
/// with it. It is less than `kubectl wait` takes to start.
const PROMPT: Duration = Duration::from_millis(25);
/// How long progress gathers. What lasts less than this is never written.
pub const DEBOUNCE: Duration = Duration::from_secs(1);
/// The time that each destination adds until all have reported.
const PER_REPORT: Duration = Duration::from_micros(100);
/// A Binding is stored whole. These are about ten times what each entry of its lists costs the API server.
const PER_LISTED_OBJECT: Duration = Duration::from_micros(1000);
const PER_LISTED_CLUSTER: Duration = Duration::from_micros(200);
const LONGEST_DELAY: Duration = Duration::from_secs(4);
/// While edits go on, or clusters are applying, a Binding gives way to them for this many of its delays.
const BINDING_PATIENCE: u32 = 10;
const LONGEST_BINDING_PATIENCE: Duration = Duration::from_secs(15);
/// How long a Delivery's progress gives way to a rush of renders.
pub const DELIVERY_PATIENCE: Duration = Duration::from_secs(30);
/// One policy can change the reports of the whole fleet, so they share a budget of 50 writes a second.
pub const REPORT_COST: Duration = Duration::from_millis(20);
pub const REPORT_BURST: Duration = Duration::from_millis(200);

/// Why an object needs a write, the most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Delivery or an operator waits for the write: a finalizer, a guard, a held deletion.
    Decision,
    /// A rollout may be able to go on. What clusters report gathers first, as each decision looks at all of them.
    Rollout,
    Failure,
    /// Something was edited, or has arrived.
    Outcome,
    /// More of the same is likely to follow.
    Progress,
}

/// How many objects and clusters a write is about. Its price, and the time that a fleet takes to answer, grow with that.
#[derive(Clone, Copy, Default)]
pub struct Size {
    /// The objects and clusters that a policy's Binding lists. A hand-made Binding's lists are not the hub's to write.
    pub listed_objects: usize,
    pub listed_clusters: usize,
    /// The clusters whose reports are expected.
    pub reporters: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// How long after the change the write is due.
    pub delay: Duration,
    /// How long after the first change the write stops giving way to other work.
    pub patience: Duration,
    /// It gives way until there has been no edit for this long.
    pub quiet: Duration,
    /// While it gives way, it is looked at this often.
    pub recheck: Duration,
}

impl Pace {
    pub fn of(key: &WriteKey, urgency: Urgency, size: Size) -> Self {
        use Urgency::{Decision, Failure, Outcome, Progress, Rollout};

        let times = |each: Duration, count: usize| {
            each.saturating_mul(count.try_into().unwrap_or(u32::MAX)).min(LONGEST_DELAY)
        };
        let for_reports = times(PER_REPORT, size.reporters);
        let for_lists = times(PER_LISTED_OBJECT, size.listed_objects)
            .max(times(PER_LISTED_CLUSTER, size.listed_clusters));
        let delay = match (key, urgency) {
            (_, Decision) => Duration::ZERO,
            (WriteKey::Policy(_), Failure | Outcome) => PROMPT,
            (WriteKey::Policy(_), Rollout | Progress) => PROMPT + for_reports,
            (WriteKey::Binding(_), Failure | Outcome) => PROMPT + for_lists,
            (WriteKey::Binding(_), Rollout | Progress) => PROMPT + for_lists.max(for_reports),
            (WriteKey::Combined(_), Progress) => for_reports,
            (WriteKey::Delivery(_), Outcome) => PROMPT,
            (WriteKey::Delivery(_), Failure) | (_, Rollout | Progress) => DEBOUNCE,
            (_, Failure | Outcome) => Duration::ZERO,
        };
        match key {
            WriteKey::Binding(_) => Self {
                delay,
                patience: (for_lists * BINDING_PATIENCE).min(LONGEST_BINDING_PATIENCE),
                quiet: for_lists,
                recheck: for_lists / 4,
            },
            WriteKey::Delivery(_) => {
                Self { delay, patience: DELIVERY_PATIENCE, quiet: Duration::ZERO, recheck: DEBOUNCE }
            }
            _ => Self { delay, ..Self::default() },
        }
    }
}

impl Urgency {
    /// Whether the write waits for `least_gap`. Nothing that someone waits for does.
    pub fn keeps_gaps(self) -> bool {
        self != Self::Decision
    }

    /// When more writes are due than can run, each counts as if it had come this much later. So an urgent write
    /// overtakes others, and yet none of them waits for ever.
    pub fn handicap(self) -> Duration {
        Duration::from_secs(match self {
            Self::Decision | Self::Rollout => 0,
            Self::Failure => 50,
            Self::Outcome => 59,
            Self::Progress => 60,
        })
    }
}

/// The gaps between the writes of one burst, which double.
pub fn spacing(key: &WriteKey) -> Backoff {
    let first = match key {
        // It changes with the reports of all its clusters, so there is seldom a last one to hurry for.
        WriteKey::Combined(_) => Duration::from_secs(1),
        _ => Duration::from_millis(50),
    };
    Backoff::exact(first, Duration::from_secs(1))
}

/// The least time from this write to the next one to the same object.
pub fn least_gap(key: &WriteKey, urgency: Urgency, has_rollout: bool) -> Duration {
    match key {
        // Summing up a large fleet takes milliseconds, and nobody waits for it.
        WriteKey::FleetReport => Duration::from_secs(30),
        // Each write is a batch of decisions.
        _ if has_rollout && urgency.keeps_gaps() => Duration::from_secs(1),
        _ => Duration::ZERO,
    }
}

pub fn retries() -> Backoff {
    Backoff::exact(Duration::from_millis(250), Duration::from_secs(30))
}
