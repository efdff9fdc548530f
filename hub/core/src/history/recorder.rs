//! The next `status.history` of an owner: a new revision, an approval, or an undo.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    DEFAULT_HISTORY_LIMIT, History, Revision, RevisionResult, RolloutSpec, SourceRevision, Variation,
};
use spokesync_proto::Digest;
use spokesync_runtime::watch::WatchEvent;

use super::{
    archive::Archive,
    choices::{Choices, SeenChoices},
    plan::{Course, pending},
    replays::{ReplayChanges, Replays},
    undo::answer,
};
use crate::{
    effects::Effects,
    facades::Facades,
    model::{OwnerId, Recording, RevisionId, Settings, Status, Write, WriteKey},
    requests::Approvals,
    rollout::{Trials, fingerprint},
};

/// How long the inputs must stay the same to become a revision.
const QUIET: Duration = Duration::from_secs(2);
/// Inputs that never rest become a revision after this long.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_APPROVALS: usize = 64;

/// What an owner's content is made from at present.
#[derive(Clone, Default)]
pub struct Inputs {
    pub digest: Digest,
    /// It is empty unless the content differs by cluster.
    pub choices: Choices,
    pub sources: Vec<SourceRevision>,
    pub charts: Vec<String>,
    pub packages: Vec<String>,
}

pub fn has_approvals(rollout: Option<&RolloutSpec>) -> bool {
    rollout.iter().flat_map(|rollout| &rollout.steps).any(|step| step.approval.is_some())
}

/// An owner whose status is about to be written.
pub struct Owner<'a> {
    pub id: OwnerId,
    pub stored: &'a History,
    /// The value of the `undo` annotation.
    pub request: Option<&'a str>,
    pub history_limit: Option<u32>,
    pub has_approvals: bool,
    /// The inputs, or `None` while some of them are not known.
    pub inputs: Option<Inputs>,
    /// The course that the owner's clusters are on.
    pub course: &'a Course,
    /// Captures the inputs. It is called only if they are known.
    pub record: &'a dyn Fn() -> Option<Recording>,
    /// Whether the earlier revision with this number can be delivered.
    pub can_replay: &'a dyn Fn(i64) -> Result<(), Status>,
}

pub struct Advanced {
    pub history: History,
    /// The revision that the clusters' targets are made from, or `None` if that is not in the history.
    pub in_effect: Option<i64>,
    /// Whether this write begins an undo, or ends one on request. The targets are then about to change.
    pub changes_course: bool,
}

/// The parts that keep state between two writes of an owner's status.
pub struct Review<'a> {
    pub recorder: &'a mut Recorder,
    pub trials: &'a mut Trials,
    pub approvals: &'a Approvals,
}

/// Inputs that are not a revision yet.
#[derive(Clone)]
struct Edits {
    state: (Digest, Option<Variation>),
    first: Instant,
    last: Instant,
    time: Timestamp,
    /// A write has been about to store these inputs as a revision, so the next edit belongs to another.
    has_ended: bool,
}

pub struct Recorder {
    settings: Arc<Settings>,
    edits: BTreeMap<OwnerId, Edits>,
    seen: BTreeMap<OwnerId, SeenChoices>,
    archive: Archive,
}

impl Recorder {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            archive: Archive::new(&settings.namespace),
            settings,
            edits: BTreeMap::new(),
            seen: BTreeMap::new(),
        }
    }

    pub fn observe(&mut self, event: WatchEvent, fx: &mut Effects) {
        self.archive.observe(event, fx);
    }

    pub fn finish_save(&mut self, id: &RevisionId, may_succeed_later: bool, now: Instant) {
        self.archive.finish_save(id, may_succeed_later, now);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.archive.next_timer()
    }

    /// `have_kinds_changed` says that more may be known of which instances exist.
    pub fn sync(
        &mut self,
        (replays, changes): (&Replays, &ReplayChanges),
        have_kinds_changed: bool,
        fx: &mut Effects,
    ) {
        for owner in changes.gone.iter() {
            self.edits.remove(owner);
            self.seen.remove(owner);
        }
        if !self.settings.assumes_writes {
            self.archive.sync(replays, &changes.histories, have_kinds_changed, fx);
        }
    }

    pub fn write_secret(&self, name: &str, replays: &Replays, facades: &Facades) -> Option<Write> {
        self.archive.write(name, replays, facades)
    }

    pub fn advance(&mut self, owner: Owner<'_>, approvals: &Approvals, fx: &mut Effects) -> Advanced {
        let mut history = owner.stored.clone();
        // The course has no undo if the inputs have moved on.
        if owner.course.undo.is_none() {
            history.undo = None;
        }
        let request = pending(owner.stored, owner.request);
        let mut in_effect = owner.course.undo;
        // An approval is kept with its revision, so it needs at least that one.
        let limit =
            owner.history_limit.unwrap_or(DEFAULT_HISTORY_LIMIT).max(owner.has_approvals.into()) as usize;
        if let Some(number) = in_effect {
            self.follow_choices(&mut history, &owner, number);
        } else if limit > 0 {
            // A new Delivery's inputs are whole once they are known, and to wait would cost each one more write.
            let is_new = history.revisions.is_empty() && owner.id.as_delivery().is_some();
            in_effect = self.follow_inputs(&mut history, &owner, request.is_some() || is_new, fx);
        }
        for (approval, given) in approvals.vouched_for(&owner.id) {
            let named = history.revisions.iter_mut().find(|revision| revision.number == approval.revision);
            if let Some(revision) = named.filter(|revision| revision.digest == approval.digest)
                && !revision.is_approved_for(&approval.step)
            {
                let excess = (revision.approvals.len() + 1).saturating_sub(MAX_APPROVALS);
                revision.approvals.drain(..excess);
                revision.approvals.push(given);
            }
        }

        // A request is about the newest inputs, so those must be stored as a revision first.
        let newest = |history: &History| history.revisions.first().map(|revision| revision.number);
        let undo_before = history.undo.clone();
        if let Some(request) = request
            && newest(&history) == newest(owner.stored)
        {
            answer(&mut history, request, owner.can_replay, fx.wall());
        }
        trim(&mut history, limit);
        Advanced { changes_course: history.undo != undo_before, history, in_effect }
    }

    /// Whether some cluster's templates come to something else than they did under the newest revision.
    fn is_relabelled(
        &self,
        newest: &Revision,
        owner: &Owner<'_>,
        choices: &Choices,
        variation: Option<&Variation>,
    ) -> bool {
        choices.differ_from(variation, newest, self.seen.get(&owner.id), owner.has_approvals)
    }

    fn note_choices(&mut self, owner: &OwnerId, revision: i64, choices: &Choices) {
        if let Some(seen) = SeenChoices::after(self.seen.remove(owner), revision, choices) {
            self.seen.insert(owner.clone(), seen);
        }
    }

    /// A change of a cluster's labels must not end an undo, so it makes no revision during one. Nobody has approved
    /// what the revision in effect then comes to, so its approvals lapse.
    fn follow_choices(&mut self, history: &mut History, owner: &Owner<'_>, in_effect: i64) {
        let (Some(inputs), Some(newest)) = (&owner.inputs, history.revisions.first_mut()) else { return };
        let variation = inputs.choices.variation(&self.settings.hub_id);
        let is_relabelled = self.is_relabelled(newest, owner, &inputs.choices, variation.as_ref());
        newest.variation = variation;
        if !is_relabelled {
            return self.note_choices(&owner.id, newest.number, &inputs.choices);
        }
        let newest = newest.number;
        for revision in history.revisions.iter_mut().filter(|it| [newest, in_effect].contains(&it.number)) {
            revision.approvals.iter_mut().for_each(|approval| approval.lapsed = true);
        }
    }

    /// Adds a revision if the inputs have changed and come to rest. Returns the number of the revision that the inputs
    /// are, if they are one.
    fn follow_inputs(
        &mut self,
        history: &mut History,
        owner: &Owner<'_>,
        is_urgent: bool,
        fx: &mut Effects,
    ) -> Option<i64> {
        let inputs = owner.inputs.as_ref()?;
        let digest = fingerprint(inputs.digest, &self.settings.hub_id);
        let variation = inputs.choices.variation(&self.settings.hub_id);
        match history.revisions.first_mut() {
            Some(newest)
                if newest.digest == digest
                    && !self.is_relabelled(newest, owner, &inputs.choices, variation.as_ref()) =>
            {
                self.edits.remove(&owner.id);
                newest.variation = variation;
            }
            newest => {
                let time = self.await_rest(&owner.id, (inputs.digest, variation.clone()), is_urgent, fx)?;
                let number = newest.as_ref().map_or(1, |newest| newest.number.saturating_add(1));
                for earlier in
                    history.revisions.iter_mut().filter(|it| it.result == RevisionResult::Progressing)
                {
                    earlier.result = RevisionResult::Superseded;
                }
                let revision = Revision {
                    number,
                    time: Time(time),
                    digest,
                    result: RevisionResult::Progressing,
                    sources: inputs.sources.clone(),
                    charts: inputs.charts.clone(),
                    packages: inputs.packages.clone(),
                    clusters: 0,
                    cluster_names: Vec::new(),
                    approvals: Vec::new(),
                    variation,
                };
                history.revisions.insert(0, revision);
            }
        }
        let Revision { number, digest, .. } = history.revisions.first()?;
        let id = RevisionId { owner: owner.id.clone(), number: *number, digest: digest.clone() };
        self.archive.offer(id, owner.record);
        self.note_choices(&owner.id, *number, &inputs.choices);
        Some(*number)
    }

    /// Returns the time of the last edit once the inputs have come to rest. Until then it sets a timer.
    fn await_rest(
        &mut self,
        owner: &OwnerId,
        state: (Digest, Option<Variation>),
        is_urgent: bool,
        fx: &mut Effects,
    ) -> Option<Timestamp> {
        let now = fx.now();
        let fresh = Edits { state, first: now, last: now, time: fx.wall(), has_ended: false };
        let edits = self.edits.entry(owner.clone()).or_insert_with(|| fresh.clone());
        if edits.state != fresh.state {
            *edits = Edits { first: if edits.has_ended { now } else { edits.first }, ..fresh };
        }
        let due = (edits.last + QUIET).min(edits.first + PATIENCE);
        if is_urgent || due <= now {
            edits.has_ended = true;
            return Some(edits.time);
        }
        fx.writes_mut().wake_at(&WriteKey::of_owner(owner), due);
        None
    }
}

/// Drops the revisions past the limit, but for those that some cluster may have to be given.
fn trim(history: &mut History, limit: usize) {
    let mut needed = BTreeSet::new();
    if let Some(undo) = &history.undo {
        needed.extend(history.revisions.first().map(|newest| newest.number));
        needed.insert(undo.to);
    }
    let mut approved_steps = BTreeSet::new();
    for revision in history.revisions.iter().filter(|revision| limit > 0 && !revision.result.is_bad()) {
        for approval in revision.approvals.iter().filter(|approval| !approval.lapsed) {
            if approved_steps.insert(&approval.step) {
                needed.insert(revision.number);
            }
        }
    }
    needed.extend(history.revisions.iter().take(limit).map(|revision| revision.number));
    history.revisions.retain(|revision| needed.contains(&revision.number));
}
