//! A run installs, upgrades or uninstalls one unit of a Delivery. This module has its state, and how far it has come. A
//! Binding's unit has no run, because all of its objects are due at once.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use spokesync_proto::{
    Clause, Digest, ObjectKey, Unit,
    wire::{ContentTerms, Terms, terms::Drift},
};

use super::{
    steps::{Progress, Step, bit_of, runs_with_its_wave, steps_in, steps_of_waves, steps_out},
    terms::{essence, succeed},
};

/// The part of a run that is stored, and so outlasts a restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunRecord {
    pub terms: Terms,
    /// The unit's leftovers: the clauses that it has dropped. They stay here until all of their objects are gone.
    pub to_prune: Unit,
    pub stored: StoredProgress,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StoredProgress {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_been_ready: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub departure: Option<Uninstall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interrupted: Option<Progress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_pruned: Option<u32>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ready_package: String,
    /// See `Run::since`. It is stored only once there has been a later setback.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited: Option<Digest>,
}

/// How well the agent knows which objects a departing unit had.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Uninstall {
    /// The leftovers are all the objects that the unit had.
    Known,
    /// The leftovers come from a stored copy, which may lack some of the unit's objects.
    Uncertain,
}

pub struct Run {
    /// The terms that the hub last stated. Their `content` is that of the last `set`.
    pub terms: Terms,
    pub to_prune: Unit,
    pub has_been_ready: bool,
    /// The Package of the last content that was ready. Upgrades are planned from it.
    pub ready_package: String,
    pub progress: Progress,
    pub departure: Option<Uninstall>,
    /// The progress from before a departure. It is kept while the departure has done nothing yet, and so can be called
    /// off without a trace.
    interrupted: Option<Progress>,
    pub last_pruned: Option<u32>,
    /// The run's steps, or `None` while the content is a stored copy that is behind `progress`.
    steps: Option<Vec<Step>>,
    /// The `Step::Inherit`, until that step is done.
    inheriting: Option<Step>,
    /// The unit's content has hooks, even if only of earlier revisions, so `Progress::retries` must outlast a restart.
    keeps_hook_objects: bool,
    /// A digest of the last inheritance that is done.
    inherited: Option<Digest>,
    /// The leftovers that may still be on the cluster.
    pub remaining: BTreeSet<(Rank, ObjectKey)>,
    namespaces_of_hooks: BTreeSet<String>,
    /// The leftovers that belong to later stages, which wait for values. They stay on offer, so that they are repaired.
    pub carried: Unit,
    /// How many setbacks there had been when the unit's present change began, or `None` unless the unit is between two
    /// contents. See `Takers`.
    pub since: Option<u64>,
    pub step_began: Instant,
    pub has_timed_out: bool,
    /// Another owner has won one of the unit's objects.
    pub has_conflict: bool,
}

/// The order in which leftovers are removed, from the highest rank down: the waves in reverse, then the hooks, then the
/// Namespaces that held the hooks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    NamespaceOfHooks,
    Hook,
    Wave(u32),
}

impl Run {
    pub fn new(
        RunRecord { terms, to_prune, stored }: RunRecord,
        content: Option<&Unit>,
        now: Instant,
    ) -> Self {
        let StoredProgress {
            has_been_ready,
            progress,
            departure,
            interrupted,
            last_pruned,
            ready_package,
            since,
            inherited,
        } = stored;
        let fresh = Progress {
            digest: content.map(Unit::digest).unwrap_or_default(),
            is_upgrade: has_been_ready,
            ..Progress::default()
        };
        let progress = progress.unwrap_or(fresh);
        let steps = match departure {
            Some(_) => Some(steps_out(&to_prune)),
            None => content
                .filter(|content| content.digest() == progress.digest)
                .map(|content| steps_in(content, progress)),
        };
        let mut run = Self {
            terms,
            to_prune,
            has_been_ready,
            ready_package,
            progress,
            departure,
            interrupted,
            last_pruned,
            steps,
            remaining: BTreeSet::new(),
            inheriting: None,
            keeps_hook_objects: content.is_some_and(|content| content.clauses().any(Clause::is_hook)),
            inherited,
            namespaces_of_hooks: BTreeSet::new(),
            carried: Unit::default(),
            since,
            step_began: now,
            has_timed_out: false,
            has_conflict: false,
        };
        run.rank_leftovers();
        run.start_inheriting();
        run
    }

    /// Sets up the `Step::Inherit`, if one is due. Returns the objects that the run has yet to inherit.
    pub fn start_inheriting(&mut self) -> Vec<Clause> {
        let clauses = self.content_terms().into_iter().flat_map(|content| &content.inheritance);
        let inheritance = Unit::from_iter(clauses.filter_map(|clause| Clause::from_wire(clause).ok()));
        let is_due = self.departure.is_none() && self.inherited != Some(inheritance.digest());
        let due = if is_due { Vec::from_iter(inheritance.clauses().cloned()) } else { Vec::new() };
        self.inheriting = (!due.is_empty()).then(|| Step::Inherit(due.clone()));
        due
    }

    pub fn is_inheriting(&self) -> bool {
        self.inheriting.is_some()
    }

    fn rank_leftovers(&mut self) {
        let hooks = self.to_prune.clauses().filter(|clause| clause.is_hook());
        self.namespaces_of_hooks = hooks.map(|hook| hook.key().namespace.to_string()).collect();
        self.remaining =
            self.to_prune.clauses().map(|clause| (self.rank(clause), clause.key().clone())).collect();
    }

    pub fn rank(&self, clause: &Clause) -> Rank {
        let key = clause.key();
        if key.kind.is_namespace() && self.namespaces_of_hooks.contains(&*key.name) {
            Rank::NamespaceOfHooks
        } else if clause.is_hook() {
            Rank::Hook
        } else {
            Rank::Wave(clause.wave())
        }
    }

    /// Whether the run has passed all steps of this wave, including its hooks.
    pub fn is_past(&self, wave: u32) -> bool {
        match self.step() {
            Some(Step::Wave(current) | Step::Open(current)) => *current > wave,
            Some(Step::Hook(clause)) => clause.wave() > wave,
            _ => self.has_no_steps_left(),
        }
    }

    /// Whether the step that removes the objects has begun.
    pub fn has_reached_clearing(&self) -> bool {
        self.reached().any(|step| *step == Step::Clear)
    }

    /// The steps that the run has passed, and the present step.
    fn reached(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().flatten().take(self.progress.passed.saturating_add(1))
    }

    /// The record to store for this run. It has only what cannot be found out again after a restart, because each
    /// change of the record costs a write.
    pub fn record(&self, setback_count: u64) -> RunRecord {
        let has_hooks =
            self.steps.as_ref().is_none_or(|steps| steps.iter().any(|step| matches!(step, Step::Hook(_))));
        let must_store_progress = has_hooks
            || self.is_inheriting()
            || self.keeps_hook_objects
            || self.progress.is_reverted
            || self.terms.suspended
            || self.terms.drift() != Drift::Correct;
        let stored = StoredProgress {
            has_been_ready: self.has_been_ready
                && self.content_terms().is_some_and(|content| content.has_chart),
            inherited: self.inherited,
            progress: must_store_progress.then_some(self.progress),
            departure: self.departure,
            interrupted: self.interrupted,
            last_pruned: self.last_pruned,
            ready_package: self.ready_package.clone(),
            since: self.since.filter(|since| *since < setback_count),
        };
        RunRecord { terms: essence(&self.terms), to_prune: self.to_prune.clone(), stored }
    }

    pub fn content_terms(&self) -> Option<&ContentTerms> {
        self.terms.content.as_ref()
    }

    pub fn set_terms(&mut self, terms: &Terms, now: Instant) {
        if (&terms.attempt, terms.suspended) != (&self.terms.attempt, self.terms.suspended) {
            self.step_began = now;
            self.has_timed_out = false;
        }
        if terms.attempt != self.terms.attempt && std::mem::take(&mut self.progress.hook_failed) {
            self.progress.retries = self.progress.retries.wrapping_add(1);
        }
        // A Delivery that is created again under the same name must not turn the earlier Delivery's `Orphan` policy
        // into a deletion.
        let orphans = terms.orphans || self.is_orphaning() && terms.content.is_none();
        let content = match (self.terms.content.take(), terms.content.clone()) {
            (earlier, None) => earlier,
            (earlier, Some(mut content)) => {
                // The hub forgets an inheritance once it has sent it, so an unfinished inheritance is carried over.
                if self.is_inheriting() && content.inheritance.is_empty() {
                    content.inheritance =
                        earlier.iter().flat_map(|earlier| earlier.inheritance.clone()).collect();
                }
                Some(succeed(earlier, content))
            }
        };
        self.terms = Terms { content, orphans, ..terms.clone() };
    }

    /// Adapts the progress when later stages have come or gone together with a value that they need. The waves before
    /// those stages do not start again.
    pub fn carry_on(&mut self, earlier: &Unit, content: &Unit, now: Instant) {
        let changes = content
            .changes_since(earlier)
            .flat_map(|(key, clause)| clause.into_iter().chain(earlier.get(key)));
        let is_under_way = self.departure.is_none()
            && !self.progress.is_reverted
            && self.progress.digest == earlier.digest();
        if !is_under_way {
            return;
        }
        let Some(first_change) = changes.map(Clause::wave).min() else { return };
        let kept = Unit::from_iter(content.clauses().filter(|clause| clause.wave() < first_change).cloned());
        let before = self.progress;
        let digest = content.digest();
        self.progress = if before.passed < steps_of_waves(&kept, before).len() {
            Progress { digest, began_with: before.began_with.or(Some(before.digest)), ..before }
        } else {
            self.start(digest, now);
            Progress { passed: steps_of_waves(&kept, self.progress).len(), ..self.progress }
        };
    }

    /// Points the run at the content that the hub has set.
    pub fn aim_at(&mut self, content: &Unit, is_reverted: bool, now: Instant) {
        let has_begun_to_leave = self.departure.take().is_some() && self.interrupted.is_none();
        if let Some(progress) = self.interrupted.take() {
            self.progress = progress;
            self.step_began = now;
            self.has_timed_out = false;
        }
        if has_begun_to_leave || content.digest() != self.progress.digest {
            self.start(content.digest(), now);
            self.progress.is_reverted = is_reverted;
        }
        self.steps = Some(steps_in(content, self.progress));
        self.keeps_hook_objects = content.clauses().any(Clause::is_hook);
    }

    pub fn depart(&mut self, departure: Uninstall, now: Instant) {
        self.interrupted = Some(self.progress);
        self.inheriting = None;
        self.start(self.to_prune.digest().combine(Digest::of("departure"), u128::wrapping_add), now);
        self.departure = Some(departure);
        self.steps = Some(steps_out(&self.to_prune));
        self.rank_leftovers();
        // The hub withdraws nothing that is suspended, though this agent may have missed the resumption.
        self.terms.suspended = false;
        self.terms.awaited_sources = Vec::new();
    }

    fn start(&mut self, digest: Digest, now: Instant) {
        let (upgrades, installs): (Vec<_>, Vec<_>) = (self.releases().filter(|release| !release.is_dropped))
            .partition(|release| release.is_upgrade || release.is_installed);
        // The hooks of a release's former unit may still be on the cluster, and that unit also counted `retries` from
        // zero.
        let record = Digest::of_parts(upgrades.iter().map(|release| &release.record[..]));
        let offset = record.as_bytes().first_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes));
        self.progress = Progress {
            digest,
            is_upgrade: self.has_been_ready || !upgrades.is_empty(),
            installs: installs.iter().fold(0, |bits, release| bits | bit_of(release.wave)),
            // A content can come back while the hooks of its earlier run are still on the cluster.
            retries: self.progress.retries.wrapping_add(offset | 1),
            ..Progress::default()
        };
        self.step_began = now;
        self.has_timed_out = false;
    }

    /// Records that a rollback has brought back the content of this fallback.
    pub fn return_to(&mut self, Fallback { package, revision, is_partial, .. }: &Fallback) {
        self.ready_package.clone_from(package);
        if let Some(content) = &mut self.terms.content {
            content.package.clone_from(package);
            content.revision.clone_from(revision);
            content.partial = *is_partial;
        }
    }

    /// Works out `carried` for this content, and returns its previous value.
    pub fn carry(&mut self, content: &Unit) -> Unit {
        let mut carried = Unit::default();
        if self.is_partial() && self.departure.is_none() {
            let last_wave = content.clauses().map(Clause::wave).max();
            let later =
                self.to_prune.clauses().filter(|clause| !clause.is_hook() && Some(clause.wave()) > last_wave);
            carried = later.cloned().collect();
        }
        std::mem::replace(&mut self.carried, carried)
    }

    /// Records the content's Package as ready, if the run is complete. Returns whether `ready_package` has changed.
    pub fn note_ready_package(&mut self) -> bool {
        if self.is_complete()
            && self.departure.is_none()
            && let Some(content) = &self.terms.content
            && content.package != self.ready_package
        {
            self.ready_package.clone_from(&content.package);
            return true;
        }
        false
    }

    pub fn drop_clause(&mut self, clause: &Clause) {
        self.remaining.insert((self.rank(clause), clause.key().clone()));
        self.to_prune.put(clause.clone());
    }

    pub fn take_back(&mut self, key: &ObjectKey) {
        if let Some(clause) = self.to_prune.get(key) {
            self.remaining.remove(&(self.rank(clause), key.clone()));
            self.to_prune.remove(key);
        }
    }

    pub fn step(&self) -> Option<&Step> {
        self.inheriting.as_ref().or_else(|| self.steps.as_ref()?.get(self.progress.passed))
    }

    /// The hooks that the present step runs or deletes, or the objects that it inherits.
    pub fn hooks(&self) -> &[Clause] {
        if self.is_orphaning() || self.progress.skips_hooks {
            return &[];
        }
        match self.step() {
            Some(Step::Hook(clause)) => std::slice::from_ref(clause),
            Some(Step::Sweep(clauses) | Step::Inherit(clauses)) => clauses,
            _ => &[],
        }
    }

    /// Whether the present step is the last hook that runs with its wave.
    pub fn ends_a_wave(&self) -> bool {
        let next = self.steps.as_ref().and_then(|steps| steps.get(self.progress.passed.saturating_add(1)));
        self.step().is_some_and(runs_with_its_wave) && !next.is_some_and(runs_with_its_wave)
    }

    pub fn delete_hooks(&self) -> impl Iterator<Item = &Clause> {
        let steps: &[Step] = match &self.steps {
            Some(steps) if self.departure.is_some() => steps.as_slice(),
            _ => &[],
        };
        steps.iter().filter_map(|step| if let Step::Hook(clause) = step { Some(clause) } else { None })
    }

    pub fn pass(&mut self, now: Instant) {
        if let Some(Step::Inherit(clauses)) = self.inheriting.take() {
            self.inherited = Some(Unit::from_iter(clauses).digest());
            return;
        }
        if self.step() == Some(&Step::Clear) && !self.is_orphaning() {
            self.has_been_ready = false;
            self.note_uninstalled();
        }
        self.interrupted = None;
        self.progress.passed += 1;
        self.progress.began_with = None;
        self.progress.hook_failed = false;
        self.step_began = now;
        self.has_timed_out = false;
    }

    /// Whether the run has done all that its content asks, even if that content lacks some stages.
    pub fn has_no_steps_left(&self) -> bool {
        !self.is_inheriting() && self.steps.as_ref().is_some_and(|steps| self.progress.passed >= steps.len())
    }

    pub fn is_complete(&self) -> bool {
        self.has_no_steps_left() && (self.departure.is_some() || !self.is_partial())
    }

    /// Whether the content is incomplete, because some stage waits for values.
    pub fn is_partial(&self) -> bool {
        self.content_terms().is_some_and(|content| content.partial)
    }

    pub fn is_open(&self, wave: u32) -> bool {
        !(self.is_inheriting() || self.has_conflict && self.terms.stops_on_conflict)
            && self.reached().any(|step| matches!(step, Step::Wave(open) | Step::Open(open) if *open == wave))
    }

    pub fn is_orphaning(&self) -> bool {
        self.departure.is_some() && self.terms.orphans
    }

    /// When the present step will have taken too long.
    pub fn deadline(&self) -> Option<Instant> {
        let timeout = Duration::from_secs(self.content_terms()?.timeout_seconds.into());
        (self.step().is_some() && !self.has_timed_out && !self.terms.suspended)
            .then(|| self.step_began + timeout)
    }

    /// A digest that identifies this run of the hook whose turn it is, so that an object from an earlier run is not
    /// mistaken for the present one.
    pub fn hook_digest(&self, clause: &Clause) -> Digest {
        let Progress { digest, passed, retries, began_with, .. } = self.progress;
        let digest = began_with.unwrap_or(digest);
        let position = [passed as u64, retries.into()].map(u64::to_be_bytes).concat();
        Digest::of_parts([clause.manifest.digest().as_bytes(), digest.as_bytes(), &position])
    }
}

/// What a rollback goes back to: what the unit had when it was last healthy, or else when the rollout's cycle began.
#[derive(Clone, Debug, PartialEq)]
pub struct Fallback {
    pub cycle: i64,
    /// The last turn that the cluster has taken since. It is `None` if that is not known, or has been rolled back.
    pub turn: Option<spokesync_proto::wire::Turn>,
    /// The earlier content, or `None` if there is nothing to go back to.
    pub content: Option<Unit>,
    /// See `Run::ready_package`.
    pub package: String,
    /// See `ContentTerms::revision`.
    pub revision: String,
    pub is_partial: bool,
    /// The `Stint::revision` of the earlier content.
    pub stint: u64,
}
