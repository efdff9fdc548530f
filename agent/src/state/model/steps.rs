//! The steps that install, upgrade or uninstall a content: its waves, and its hooks in Helm's order.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use spokesync_proto::{Clause, Digest, ObjectKey, Unit, wire::ContentTerms};

use crate::object::{Hook, install_order};

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Stamps the objects that Helm has left. This step comes before all others, and does not count in
    /// `Progress::passed`.
    Inherit(Vec<Clause>),
    Wave(u32),
    /// Starts a wave without waiting for it, because some hooks run at the same time. The last of those hooks waits for
    /// the wave.
    Open(u32),
    Hook(Clause),
    /// Deletes those hooks of one event whose delete policy asks for it, once all hooks of the event have succeeded.
    Sweep(Vec<Clause>),
    /// Waits for the hub's permit, so that no delete hook runs for a removal that the hub's brake may yet hold.
    Permit,
    /// Removes all objects except the hooks.
    Clear,
}

/// How far a run has come through its steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// The digest of the content that the steps were made from.
    pub digest: Digest,
    pub is_upgrade: bool,
    /// One bit for each wave whose release is being installed. Such a wave runs its install hooks even if `is_upgrade`
    /// is set.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub installs: u64,
    /// How many steps are done.
    pub passed: usize,
    /// A counter that changes with each content, and with each retry of a failed hook, so that no two runs of a hook
    /// have the same digest.
    pub retries: u32,
    pub hook_failed: bool,
    /// A rollback has brought this content back, so no hooks run for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_reverted: bool,
    /// The unit departs but its objects stay, so its delete hooks do not run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skips_hooks: bool,
    /// The digest of the content with which the present step began, if the content has changed since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub began_with: Option<Digest>,
}

fn is_zero(bits: &u64) -> bool {
    *bits == 0
}

pub(super) fn bit_of(wave: u32) -> u64 {
    1u64.checked_shl(wave).unwrap_or(0)
}

impl Progress {
    /// Whether this progress is for the content that `terms` describe. It may not be, because a rollback brings back a
    /// content without its terms.
    pub fn digest_is_of(&self, terms: Option<&ContentTerms>) -> bool {
        terms
            .and_then(|terms| terms.rendition.as_ref())
            .is_some_and(|rendition| rendition.digest == self.digest.as_bytes())
    }
}

fn hooks_at<'a>(clauses: impl Iterator<Item = &'a Clause>, event: &str) -> Vec<(Hook, Clause)> {
    let hooks = clauses.flat_map(Clause::hooks).map(|clause| (Hook::of(&clause.manifest), clause));
    let mut hooks = Vec::from_iter(hooks.filter(|(hook, _)| hook.runs_at(event)));
    fn order((hook, clause): &(Hook, Clause)) -> impl Ord {
        let ObjectKey { name, kind, .. } = clause.key();
        (!hook.runs_at(Hook::WITH_ITS_WAVE), hook.weight, name, install_order(kind.kind()))
    }
    hooks.sort_by(|one, other| order(one).cmp(&order(other)));
    hooks
}

fn hook_steps<'a>(clauses: impl Iterator<Item = &'a Clause>, event: &str) -> Vec<Step> {
    let hooks = hooks_at(clauses, event);
    let mut steps = Vec::from_iter(hooks.iter().map(|(_, clause)| Step::Hook(clause.clone())));
    let mut spent = hooks.iter().filter(|(hook, _)| hook.is_deleted("hook-succeeded")).peekable();
    if spent.peek().is_some() {
        let due = spent.filter(|(hook, _)| !hook.is_deleted(Hook::AT_THE_END));
        steps.push(Step::Sweep(due.map(|(_, clause)| clause.clone()).collect()));
    }
    steps
}

pub(super) fn runs_with_its_wave(step: &Step) -> bool {
    matches!(step, Step::Hook(clause) if Hook::of(&clause.manifest).runs_at(Hook::WITH_ITS_WAVE))
}

/// The steps of all waves, with their hooks. `Progress::passed` is stored, so every release of spokesync must derive
/// the same number of steps from a content.
pub(super) fn steps_of_waves(
    content: &Unit,
    Progress { is_upgrade, installs, is_reverted, .. }: Progress,
) -> Vec<Step> {
    let mut hooks_by_wave = BTreeMap::<u32, Vec<&Clause>>::new();
    for clause in content.clauses() {
        // A wave without hooks gets an entry too.
        let hooks = hooks_by_wave.entry(clause.wave()).or_default();
        if !is_reverted && clause.hooks().next().is_some() {
            hooks.push(clause);
        }
    }
    let steps = |(wave, hooks): (u32, Vec<&Clause>)| {
        let is_upgrade = is_upgrade && installs & bit_of(wave) == 0;
        let events =
            if is_upgrade { ["pre-upgrade", "post-upgrade"] } else { ["pre-install", "post-install"] };
        let [before, after] = events.map(|event| hook_steps(hooks.iter().copied(), event));
        let wave_step =
            if after.first().is_some_and(runs_with_its_wave) { Step::Open(wave) } else { Step::Wave(wave) };
        [before, vec![wave_step], after].concat()
    };
    hooks_by_wave.into_iter().flat_map(steps).collect()
}

pub(super) fn steps_in(content: &Unit, progress: Progress) -> Vec<Step> {
    let mut steps = steps_of_waves(content, progress);
    let is_spent =
        |clause: &&Clause| clause.is_hook() && Hook::of(&clause.manifest).is_deleted(Hook::AT_THE_END);
    let spent = Vec::from_iter(content.clauses().filter(is_spent).cloned());
    if !spent.is_empty() && !progress.is_reverted {
        steps.push(Step::Sweep(spent));
    }
    steps
}

pub(super) fn steps_out(to_prune: &Unit) -> Vec<Step> {
    let [before, after] = ["pre-delete", "post-delete"].map(|event| hook_steps(to_prune.clauses(), event));
    [vec![Step::Permit], before, vec![Step::Clear], after].concat()
}
