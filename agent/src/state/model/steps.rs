//! The steps that install, upgrade or uninstall a content: its waves, and its hooks in Helm's order.

use std::collections::BTreeMap;

use spokesync_proto::{Clause, ObjectKey, Unit};

use super::run::{Progress, Step, bit_of};
use crate::object::{Hook, install_order};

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
