//! What the agent must know after a restart, and when it is written.
//!
//! A new kind or unit is stored before anything of it is applied, so that all is pruned in the end.
//! A removal is stored before it is acted on, so that nothing is revived. Content may lag, so that
//! no edit waits for it, except in a rollout.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter, mem,
    time::{Duration, Instant},
};

use spokesync_proto::{Digest, GroupKind, ObjectKey, Unit, UnitId};
use spokesync_runtime::ResourceType;

use super::{Action, Agent, Fallback, run::RunRecord};

/// How long changes to content gather before they are stored.
const LAG: Duration = Duration::from_secs(1);
/// The least time between two writes of content, unless a removal waits.
const SPACING: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    pub kinds: BTreeSet<ResourceType>,
    /// `None` for content that has been lost.
    pub units: BTreeMap<UnitId, Option<Unit>>,
    /// By the hub.
    pub suspended: bool,
    /// Of the hub, when it last wanted all that is here.
    pub installation: String,
    /// See `Agent::ran`.
    pub ran: BTreeSet<Digest>,
    /// Unlike content, these two never lag.
    pub runs: BTreeMap<UnitId, RunRecord>,
    pub fallbacks: BTreeMap<UnitId, Fallback>,
}

impl Ledger {
    pub fn has_kind(&self, kind: &GroupKind) -> bool {
        self.kinds.iter().any(|known| (known.group.as_str(), known.kind.as_str()) == kind.parts())
    }
}

/// The stored ledger, and the one write of it that may be under way.
pub struct Bookkeeping {
    stored: Ledger,
    writing: Option<Ledger>,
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
        Self {
            stored,
            writing: None,
            error: None,
            behind_since: None,
            removal_waits: false,
            gives_way: false,
            content_written: None,
        }
    }

    /// A restart would find one of these.
    fn possible(&self) -> impl Iterator<Item = &Ledger> {
        iter::once(&self.stored).chain(&self.writing)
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

    /// Whether an object may be removed. If not, the write that allows it is brought forward.
    pub fn clears_removal(&mut self, key: &ObjectKey, could_revive_it: impl Fn(&UnitId) -> bool) -> bool {
        let mut units = self.possible().flat_map(|ledger| &ledger.units);
        let is_stored =
            units.any(|(id, unit)| unit.iter().any(|unit| unit.get(key).is_some()) && could_revive_it(id));
        drop(units);
        self.removal_waits |= is_stored;
        !is_stored
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let spaced = self.content_written.filter(|_| !self.removal_waits).map(|at| at + SPACING);
        let lag = if self.gives_way && !self.removal_waits { SPACING } else { LAG };
        self.behind_since
            .filter(|_| self.writing.is_none())
            .map(|since| spaced.unwrap_or(since).max(since + lag))
    }

    /// Returns the ledger to write, if a write should start.
    fn request(&mut self, mut wanted: Ledger, now: Instant) -> Option<Ledger> {
        if self.next_timer().is_some_and(|at| at <= now) {
            (self.behind_since, self.removal_waits, self.content_written) = (None, false, Some(now));
        } else {
            let mut is_behind = false;
            for (id, content) in wanted.units.iter_mut().filter(|(id, _)| !wanted.fallbacks.contains_key(id))
            {
                let stored = self.stored.units.get(id).cloned().unwrap_or(Some(Unit::default()));
                is_behind |= mem::replace(content, stored) != *content;
            }
            self.behind_since = is_behind.then(|| self.behind_since.unwrap_or(now));
        }
        (wanted != self.stored).then(|| self.writing.insert(wanted).clone())
    }

    /// The write will never succeed, but that of a smaller ledger may.
    pub fn give_up(&mut self) {
        self.writing = None;
    }

    pub fn record(&mut self, result: Result<(), String>) {
        self.error = result.err();
        if let Some(written) = self.writing.take_if(|_| self.error.is_none()) {
            self.stored = written;
        }
    }
}

impl Agent {
    pub(super) fn update_ledger(&mut self, now: Instant) {
        self.ledger.gives_way = self.queue.is_busy();
        // The end of a write leads here again.
        if self.ledger.writing.is_some()
            || !mem::take(&mut self.ledger_outdated) && self.ledger.next_timer().is_none_or(|at| at > now)
        {
            return;
        }
        // Nothing is applied before its kind is listed, so a kind that the cluster lacks stays out.
        let kinds = self.kinds.iter().filter(|(name, kind)| kind.listed || self.ledger.may_have_kind(name));
        // What is only remembered as empty may have had objects that were never stored.
        let units = self.receiver.units().iter().filter(|(id, _)| !self.rehearsals.contains_key(id));
        // An empty one with a run has to be withdrawn all the same.
        let has_run = |id| {
            self.runs.all.get(id).is_some_and(|run| run.content_terms().is_some() && run.departure.is_none())
        };
        let units = units.filter(|(id, unit)| {
            unit.remembered
                || has_run(*id)
                || self.staging.fallbacks.contains_key(id)
                || unit.content.as_ref().is_some_and(|c| c.bytes() > 0)
        });
        let wanted = Ledger {
            kinds: kinds.map(|(_, kind)| kind.resource.clone()).collect(),
            units: units.map(|(id, unit)| (id.clone(), unit.content.clone())).collect(),
            suspended: self.suspension.by_hub,
            installation: self.removals.installation.clone(),
            ran: self.ran.clone(),
            runs: self.substantial_runs().map(|(id, run)| (id.clone(), run.record())).collect(),
            fallbacks: self.staging.fallbacks.clone(),
        };
        self.actions.extend(self.ledger.request(wanted, now).map(Action::Store));
    }
}
