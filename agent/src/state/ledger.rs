//! What the agent must know after a restart, and when that is written.
//!
//! A new kind or unit is stored before any of its objects is applied, so that every object is pruned in the end. A
//! removal is stored before it is carried out, so that a restart brings no removed object back. Content may be stored
//! late, so that no edit waits for the store. The exceptions are content in a rollout and content with a chart.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter, mem,
    time::{Duration, Instant},
};

use imbl::OrdMap;
use spokesync_proto::{GroupKind, ObjectKey, Unit, UnitId};

use super::{
    Agent,
    model::{
        io::Action,
        queue::Blocker,
        run::{Fallback, RunRecord},
        stored::{Ledger, Stint, differing},
    },
};

/// How long changes to content gather before they are stored.
const LAG: Duration = Duration::from_secs(1);
/// The least time between two writes of content, unless a removal waits.
const SPACING: Duration = Duration::from_secs(10);

/// Sets or removes the unit's entry. An equal entry is left alone, so that the map goes on sharing it with its clones.
fn put<T: Clone + PartialEq>(entries: &mut OrdMap<UnitId, T>, id: &UnitId, entry: Option<T>) {
    if entries.get(id) != entry.as_ref() {
        match entry {
            Some(entry) => entries.insert(id.clone(), entry),
            None => entries.remove(id),
        };
    }
}

/// The stored ledger, the one write of it that may be under way, and what is to be written next.
#[derive(Default)]
pub struct Bookkeeping {
    stored: Ledger,
    writing: Option<Ledger>,
    next: Ledger,
    /// Content that `next` does not have yet, with the stints that lead up to it.
    lagging: BTreeMap<UnitId, (Option<Unit>, Option<Vec<Stint>>)>,
    /// The units whose entries in `next` may be out of date.
    outdated: BTreeSet<UnitId>,
    /// The part of `next` that belongs to no unit may be out of date.
    is_outdated: bool,
    /// Each object that a restart may find in some unit's stored content, with that unit.
    holders: BTreeSet<(ObjectKey, UnitId)>,
    pub error: Option<String>,
    /// Since when content has been waiting to be stored.
    behind_since: Option<Instant>,
    removal_waits: bool,
    /// Objects are being applied, and storing would compete with them for the API server.
    gives_way: bool,
    content_written: Option<Instant>,
}

impl Bookkeeping {
    pub fn new(stored: Ledger) -> Self {
        let mut bookkeeping = Self { next: stored.clone(), stored, ..Self::default() };
        bookkeeping.index_holders(&Ledger::default(), &bookkeeping.stored.clone());
        bookkeeping
    }

    pub fn review(&mut self) {
        self.is_outdated = true;
    }

    pub fn review_unit(&mut self, id: &UnitId) {
        self.outdated.insert(id.clone());
        self.is_outdated = true;
    }

    /// The ledgers that a restart might find: the stored ledger, and the one that is being written.
    fn possible(&self) -> impl Iterator<Item = &Ledger> {
        iter::once(&self.stored).chain(&self.writing)
    }

    /// Updates `holders` for the objects in which two ledgers differ. It is called when one of the two has just joined
    /// or left the `possible` ledgers.
    fn index_holders(&mut self, one: &Ledger, other: &Ledger) {
        for id in differing(&one.units, &other.units) {
            let possible = Vec::from_iter(self.possible().map(|ledger| ledger.content(id)));
            for (key, _) in one.content(id).changes_since(&other.content(id)) {
                let entry = (key.clone(), id.clone());
                if possible.iter().any(|content| content.get(key).is_some()) {
                    self.holders.insert(entry);
                } else {
                    self.holders.remove(&entry);
                }
            }
        }
    }

    pub fn may_have_kind(&self, kind: &GroupKind) -> bool {
        self.possible().any(|ledger| ledger.has_kind(kind))
    }

    pub fn surely_has(&self, kind: &GroupKind, unit: &UnitId) -> bool {
        self.possible().all(|ledger| ledger.has_kind(kind) && ledger.units.contains_key(unit))
    }

    pub fn surely_has_kind(&self, kind: &GroupKind) -> bool {
        self.possible().all(|ledger| ledger.has_kind(kind))
    }

    pub fn surely_has_staged(
        &self,
        unit: &UnitId,
        content: Option<&Option<Unit>>,
        fallback: &Fallback,
    ) -> bool {
        self.possible()
            .all(|ledger| ledger.units.get(unit) == content && ledger.fallbacks.get(unit) == Some(fallback))
    }

    pub fn stored_run(&self, unit: &UnitId) -> Option<&RunRecord> {
        self.stored.runs.get(unit)
    }

    /// Whether the object may be removed, because no stored content could bring it back. If it may not, the write that
    /// allows the removal is brought forward.
    pub fn clears_removal(&mut self, key: &ObjectKey, could_revive_it: impl Fn(&UnitId) -> bool) -> bool {
        let from_first = self.holders.range((key.clone(), UnitId::from(""))..);
        let is_stored = from_first.take_while(|(other, _)| other == key).any(|(_, id)| could_revive_it(id));
        self.removal_waits |= is_stored;
        !is_stored
    }

    pub fn next_timer(&self) -> Option<Instant> {
        if self.writing.is_some() {
            return None;
        }
        let lag = if self.gives_way && !self.removal_waits { SPACING } else { LAG };
        let due = self.behind_since? + lag;
        match self.content_written {
            Some(written) if !self.removal_waits => Some(due.max(written + SPACING)),
            _ => Some(due),
        }
    }

    /// Puts a unit's content into the next ledger, at once or after the lag. `content` is `None` for a unit that is not
    /// to be stored at all. The unit's stints are stored along with its content.
    fn put_content(
        &mut self,
        id: &UnitId,
        content: Option<Option<Unit>>,
        stints: Option<Vec<Stint>>,
        may_lag: bool,
    ) {
        self.lagging.remove(id);
        let content = match content {
            Some(content) if may_lag => content,
            entry => {
                put(&mut self.next.stints, id, entry.as_ref().and(stints));
                return put(&mut self.next.units, id, entry);
            }
        };
        let written = self.next.units.get(id).cloned().unwrap_or(Some(Unit::default()));
        if written != content || self.next.stints.get(id) != stints.as_ref() {
            self.lagging.insert(id.clone(), (content, stints));
        }
        put(&mut self.next.units, id, Some(written));
    }

    /// Returns the ledger to write, if a write should start.
    fn request(&mut self, now: Instant) -> Option<Ledger> {
        if self.next_timer().is_some_and(|at| at <= now) {
            for (id, (content, stints)) in mem::take(&mut self.lagging) {
                put(&mut self.next.stints, &id, stints);
                self.next.units.insert(id, content);
            }
            self.removal_waits = false;
            self.content_written = Some(now);
        }
        self.behind_since = if self.lagging.is_empty() { None } else { self.behind_since.or(Some(now)) };
        if self.next == self.stored {
            return None;
        }
        let next = self.next.clone();
        self.writing = Some(next.clone());
        self.index_holders(&self.stored.clone(), &next);
        Some(next)
    }
}

impl Agent {
    pub(super) fn record_store(&mut self, result: Result<(), String>) {
        self.ledger.error = result.err();
        if self.ledger.error.is_none()
            && let Some(written) = self.ledger.writing.take()
        {
            self.replace_stored(written);
        }
        self.dirty.extend(self.queue.blocked_by(Blocker::Ledger));
    }

    /// Handles a write that has found no room. The store has discarded the stored copies that stood in the way of a
    /// removal, and a smaller ledger may fit.
    pub(super) fn give_up_store(&mut self) {
        let Some(refused) = self.ledger.writing.take() else { return };
        let mut left = self.ledger.stored.clone();
        for id in left.units_that_lose_objects(&refused) {
            left.units.insert(id, None);
        }
        self.replace_stored(left.clone());
        self.ledger.index_holders(&left, &refused);
        self.dirty.extend(self.queue.blocked_by(Blocker::Ledger));
    }

    fn replace_stored(&mut self, stored: Ledger) {
        let earlier = mem::replace(&mut self.ledger.stored, stored.clone());
        self.ledger.index_holders(&earlier, &stored);
        self.ledger.review();
        for id in differing(&earlier.runs, &stored.runs) {
            self.reports.review_holding(id);
        }
        if earlier.kinds != stored.kinds {
            self.runs.touch_pruning();
        }
    }

    pub(super) fn update_ledger(&mut self, now: Instant) {
        self.ledger.gives_way = self.queue.is_busy();
        // While a write is under way there is nothing to do, as this function is called again when the write ends.
        if self.ledger.writing.is_some()
            || !mem::take(&mut self.ledger.is_outdated) && self.ledger.next_timer().is_none_or(|at| at > now)
        {
            return;
        }
        for id in mem::take(&mut self.ledger.outdated) {
            self.update_entries(&id);
        }
        // Nothing is applied before its kind is listed, so a kind that the cluster lacks stays out.
        let kinds = self.kinds.iter().filter(|(name, kind)| kind.listed || self.ledger.may_have_kind(name));
        let kinds = kinds.map(|(_, kind)| kind.resource.clone()).collect();
        if self.has_desired_state && self.kinds.values().all(|kind| kind.listed) {
            let held = self.queue.blocked_by(Blocker::Revision);
            self.ledger.next.bindings_left_at = held.filter_map(|key| self.binding_left_at(&key)).min();
        }
        let next = &mut self.ledger.next;
        next.kinds = kinds;
        next.suspended = self.suspension.by_hub;
        next.installation.clone_from(&self.removals.installation);
        next.ran.clone_from(&self.ran);
        next.setback_count = self.takers.setback_count();
        if let Some(ledger) = self.ledger.request(now) {
            self.actions.push(Action::Store(ledger));
        }
    }

    fn update_entries(&mut self, id: &UnitId) {
        let run = self.substantial_run(id);
        let fallback = self.staging.fallbacks.get(id).cloned();
        // An empty unit with a run has to be withdrawn all the same.
        let has_run = run.is_some_and(|run| run.content_terms().is_some() && run.departure.is_none());
        // A unit whose stored copy is empty is kept too, because it may have had objects that were never stored.
        let unit = self.receiver.units().get(id).filter(|unit| {
            let has_objects = unit.content.as_ref().is_some_and(|content| content.bytes() > 0);
            !self.dry_runs.contains_key(id)
                && (unit.remembered || has_run || fallback.is_some() || has_objects)
        });
        let record = run.map(|run| run.record(self.takers.setback_count()));
        // A release's next revision is made from its record together with its content, so that content must not lag.
        let may_lag = fallback.is_none() && run.is_none_or(|run| run.releases().next().is_none());
        let stints = self.history.of(id).cloned();
        self.ledger.put_content(id, unit.map(|unit| unit.content.clone()), stints, may_lag);
        put(&mut self.ledger.next.runs, id, record);
        put(&mut self.ledger.next.fallbacks, id, fallback);
        put(&mut self.ledger.next.setbacks, id, self.takers.setback(id));
    }
}
