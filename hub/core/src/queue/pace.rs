//! All the numbers that pace the hub's writes to its API server. None of them delays delivery to clusters.

use std::time::Duration;

use spokesync_runtime::Backoff;

use crate::model::WriteKey;

pub const MAX_WRITES_IN_FLIGHT: usize = 16;
/// The short delay before the status of an edit is written. A change that clusters confirm within this time never shows
/// as `Ready=False`, and its status writes do not compete with its delivery. The delay is shorter than the time that
/// `kubectl wait` takes to start.
const PROMPT: Duration = Duration::from_millis(25);
/// How long progress is debounced. A state that lasts less than this is never written.
pub const DEBOUNCE: Duration = Duration::from_secs(1);
/// How much each destination cluster adds to the time until all destinations have reported.
const PER_REPORT: Duration = Duration::from_micros(100);
/// The same after the hub's start, when all clusters reconnect at once, and a report may wait behind the whole fleet.
const PER_RECONNECTION: Duration = Duration::from_micros(500);
/// The delay that each listed object, and each listed cluster, adds to the write of a Binding, which is always stored
/// whole. Both are about ten times what such an entry costs the API server.
const PER_LISTED_OBJECT: Duration = Duration::from_micros(1000);
const PER_LISTED_CLUSTER: Duration = Duration::from_micros(200);
const LONGEST_DELAY: Duration = Duration::from_secs(4);
/// While edits keep arriving or clusters are applying, the write of a Binding is postponed for up to this many times
/// the delay that its lists add.
const BINDING_PATIENCE: u32 = 10;
const LONGEST_BINDING_PATIENCE: Duration = Duration::from_secs(15);
/// How long the write of a Delivery's progress may be postponed while many Deliveries are rendered at once.
pub const DELIVERY_PATIENCE: Duration = Duration::from_secs(30);
/// The cost of writing one cluster's report. One policy can change the reports of the whole fleet, so all reports share
/// a rate limit of 50 writes a second.
pub const REPORT_COST: Duration = Duration::from_millis(20);
pub const REPORT_BURST: Duration = Duration::from_millis(200);

/// Why an object needs a write, the most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Delivery or an operator is waiting for the write, as for a finalizer, a Namespace's guard label or a held
    /// deletion.
    Decision,
    /// A rollout may be able to proceed. Clusters' reports are debounced first, as each decision looks at all of them.
    Rollout,
    Failure,
    /// Something was edited, or has been delivered.
    Outcome,
    /// Work is in progress, so more changes like this one are likely to follow.
    Progress,
}

/// How many objects and clusters a write is about. The cost of the write, and the time that the fleet takes to answer,
/// grow with these numbers.
#[derive(Clone, Copy, Default)]
pub struct Size {
    /// The objects and clusters that a policy's Binding lists. A hand-made Binding's lists are not the hub's to write.
    pub listed_objects: usize,
    pub listed_clusters: usize,
    /// The clusters whose reports are expected.
    pub reporters: usize,
    /// The clusters that may be reconnecting after the hub's start.
    pub reconnecting: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// How long after the change the write is due.
    pub delay: Duration,
    /// How long after the first change the write may still be postponed in favor of other work.
    pub patience: Duration,
    /// The write is postponed until there has been no edit for this long.
    pub quiet: Duration,
    /// How often a postponed write is reconsidered.
    pub recheck: Duration,
}

impl Pace {
    pub fn of(key: &WriteKey, urgency: Urgency, size: Size) -> Self {
        use Urgency::{Decision, Failure, Outcome, Progress, Rollout};

        let times = |each: Duration, count: usize| {
            each.saturating_mul(count.try_into().unwrap_or(u32::MAX)).min(LONGEST_DELAY)
        };
        let for_reports = times(PER_REPORT, size.reporters).max(times(PER_RECONNECTION, size.reconnecting));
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
    /// Whether a write of this urgency waits for `least_gap`. A write that someone is waiting for does not.
    pub fn keeps_gaps(self) -> bool {
        self != Self::Decision
    }

    /// The penalty that orders the queue when more writes are due than can run: a write counts as if it had become due
    /// this much later. So an urgent write overtakes the others, and yet no write starves.
    pub fn handicap(self) -> Duration {
        Duration::from_secs(match self {
            Self::Decision | Self::Rollout => 0,
            Self::Failure => 50,
            Self::Outcome => 59,
            Self::Progress => 60,
        })
    }
}

/// The backoff that spaces out the writes of one burst. Each gap is twice the one before, up to a second.
pub fn spacing(key: &WriteKey) -> Backoff {
    let first = match key {
        // A CombinedStatus changes with the report of each of its clusters, so there is seldom a final change that is
        // worth hurrying for.
        WriteKey::Combined(_) => Duration::from_secs(1),
        _ => Duration::from_millis(50),
    };
    Backoff::exact(first, Duration::from_secs(1))
}

/// The least time from this write to the next one to the same object.
pub fn least_gap(key: &WriteKey, urgency: Urgency, has_rollout: bool) -> Duration {
    match key {
        // Summarizing a large fleet takes milliseconds, and nobody waits for the FleetReport.
        WriteKey::FleetReport => Duration::from_secs(30),
        // Each write to an owner with a rollout stores a batch of the rollout's decisions.
        _ if has_rollout && urgency.keeps_gaps() => Duration::from_secs(1),
        _ => Duration::ZERO,
    }
}

pub fn retries() -> Backoff {
    Backoff::exact(Duration::from_millis(250), Duration::from_secs(30))
}
