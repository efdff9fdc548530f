//! When to write. A first change goes out at once and a burst is spaced out ever further, so the
//! newest state always lands and a busy object cannot crowd out the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use spokesync_runtime::Backoff;

const MAX_IN_FLIGHT: usize = 16;

/// A set of keys that may need writing. It holds no values: they are derived when their turn comes.
pub struct Pacer<K> {
    slots: BTreeMap<K, Slot>,
    timers: BTreeSet<(Instant, K)>,
    in_flight: usize,
    /// Between the first two writes of a burst. Each later gap is twice the last, up to a second.
    first_gap: fn(&K) -> Duration,
}

struct Slot {
    phase: Phase,
    /// `None` before its first write.
    not_before: Option<Instant>,
    /// After this, a change no longer belongs to the burst.
    quiet_at: Instant,
    spacing: Backoff,
    least_gap: Duration,
    retry: Backoff,
}

#[derive(Clone, Copy)]
enum Phase {
    Due(Instant),
    /// With the earliest time for the next write, if there has been a change meanwhile.
    Writing {
        again: Option<Instant>,
    },
    Resting,
}

impl Slot {
    fn timer(&self) -> Option<Instant> {
        match self.phase {
            Phase::Due(at) => Some(at),
            Phase::Resting => Some(self.quiet_at),
            Phase::Writing { .. } => None,
        }
    }
}

impl<K: Clone + Ord> Pacer<K> {
    pub fn new(first_gap: fn(&K) -> Duration) -> Self {
        Self { slots: BTreeMap::new(), timers: BTreeSet::new(), in_flight: 0, first_gap }
    }

    /// Asks for `key` to be looked at, at `earliest` or as soon after as its pace allows.
    pub fn mark(&mut self, key: K, earliest: Instant) {
        if self.slots.get(&key).is_some_and(|slot| matches!(slot.phase, Phase::Due(due) if due <= earliest)) {
            return;
        }
        self.slots.entry(key.clone()).or_insert_with(|| Slot {
            phase: Phase::Resting,
            not_before: None,
            quiet_at: earliest,
            spacing: Backoff::exact((self.first_gap)(&key), Duration::from_secs(1)),
            least_gap: Duration::ZERO,
            retry: Backoff::exact(Duration::from_millis(250), Duration::from_secs(30)),
        });
        self.update(&key, |slot| {
            let at = slot.not_before.map_or(earliest, |not_before| not_before.max(earliest));
            slot.phase = match slot.phase {
                Phase::Due(due) => Phase::Due(due.min(at)),
                Phase::Writing { again } => {
                    Phase::Writing { again: Some(again.map_or(at, |again| again.min(at))) }
                }
                Phase::Resting => Phase::Due(at),
            };
        });
    }

    /// The next key to look at. If that leads to a write, call `started`.
    pub fn pop(&mut self, now: Instant) -> Option<K> {
        while self.next_timer().is_some_and(|at| at <= now) {
            let (_, key) = self.timers.pop_first()?;
            if let Some(Phase::Due(_)) = self.slots.get(&key).map(|slot| slot.phase) {
                self.update(&key, |slot| slot.phase = Phase::Resting);
                return Some(key);
            }
            self.slots.remove(&key);
        }
        None
    }

    /// The next write of this key comes no sooner than `least_gap` after this one's end.
    pub fn started(&mut self, key: &K, least_gap: Duration) {
        self.in_flight += 1;
        self.update(key, |slot| (slot.phase, slot.least_gap) = (Phase::Writing { again: None }, least_gap));
    }

    pub fn finished(&mut self, key: &K, succeeded: bool, now: Instant) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.update(key, |slot| {
            let gap = slot.spacing.next_delay().max(slot.least_gap);
            (slot.not_before, slot.quiet_at) = (Some(now + gap), now + 2 * gap);
            if succeeded {
                slot.retry.reset();
            }
            slot.phase = match slot.phase {
                Phase::Writing { again: Some(at) } => Phase::Due(at.max(now + gap)),
                _ if succeeded => Phase::Resting,
                _ => Phase::Due(now + slot.retry.next_delay().max(slot.least_gap)),
            };
        });
    }

    /// How many keys are overdue, or being written.
    pub fn backlog(&self, now: Instant) -> usize {
        self.in_flight
            + self.slots.values().filter(|slot| matches!(slot.phase, Phase::Due(at) if at <= now)).count()
    }

    /// When `pop` next has something to do, unless a write finishes first.
    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at).filter(|_| self.in_flight < MAX_IN_FLIGHT)
    }

    fn update(&mut self, key: &K, change: impl FnOnce(&mut Slot)) {
        let Some(slot) = self.slots.get_mut(key) else { return };
        if let Some(at) = slot.timer() {
            self.timers.remove(&(at, key.clone()));
        }
        change(slot);
        self.timers.extend(slot.timer().map(|at| (at, key.clone())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which one key is written, if each write takes no time.
    fn writes(changes: impl Fn(u64) -> bool, succeeds: bool, until: u64) -> Vec<u64> {
        let (start, mut pacer) = (Instant::now(), Pacer::new(|_| Duration::from_millis(50)));
        let mut is_written = |&ms: &u64| {
            let now = start + Duration::from_millis(ms);
            if changes(ms) {
                pacer.mark((), now);
            }
            let due = pacer.pop(now).is_some();
            if due {
                pacer.started(&(), Duration::ZERO);
                pacer.finished(&(), succeeds, now);
            }
            due
        };
        (0..until).filter(&mut is_written).collect()
    }

    #[test]
    fn a_burst_is_spaced_out_and_its_last_change_lands() {
        assert_eq!(writes(|ms| ms < 3000, true, 9000), [0, 50, 150, 350, 750, 1550, 2550, 3550]);
    }

    #[test]
    fn changes_that_are_far_apart_go_out_at_once() {
        assert_eq!(writes(|ms| ms % 200 == 0, true, 700), [0, 200, 400, 600]);
    }

    #[test]
    fn an_urgent_change_overtakes_one_that_can_wait() {
        let (now, mut pacer) = (Instant::now(), Pacer::new(|_| Duration::from_millis(50)));
        pacer.mark((), now + Duration::from_secs(1));
        pacer.mark((), now);
        assert_eq!(pacer.pop(now), Some(()));
    }

    #[test]
    fn a_failed_write_is_retried_with_backoff() {
        assert_eq!(writes(|ms| ms == 0, false, 4000), [0, 250, 750, 1750, 3750]);
    }

    #[test]
    fn a_change_during_a_write_is_not_lost_and_writes_are_bounded() {
        let (now, mut pacer) = (Instant::now(), Pacer::new(|_| Duration::from_millis(50)));
        (0..100).for_each(|key| pacer.mark(key, now));
        while let Some(key) = pacer.pop(now) {
            pacer.started(&key, Duration::ZERO);
        }
        assert_eq!(pacer.in_flight, MAX_IN_FLIGHT);

        pacer.mark(0, now);
        pacer.finished(&0, true, now);
        let later = now + Duration::from_secs(1);
        assert_eq!(std::iter::from_fn(|| pacer.pop(later)).last(), Some(0));
    }
}
