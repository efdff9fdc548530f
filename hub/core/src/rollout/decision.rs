//! Computes the next status of a rollout from its stored status and the state of its clusters.

use jiff::Timestamp;
use spokesync_api::{AdmissionPhase as Phase, RolloutState, RolloutStatus};

use super::{
    decider::{Decider, DecisionInput},
    summary,
};

pub struct Decision {
    pub status: RolloutStatus,
    /// When the passing of time alone may next change the status.
    pub review_at: Option<Timestamp>,
    /// The names of the clusters whose checks are to be measured.
    pub on_trial: Vec<String>,
}

pub fn decide<'a>(stored: Option<&'a RolloutStatus>, input: &'a DecisionInput<'a>) -> Decision {
    let mut decider = Decider::new(input);
    let is_rolled_back = stored.is_some_and(|stored| decider.carry_over(stored));
    let stored_step = stored
        .filter(|stored| !stored.step.is_empty())
        .map(|stored| input.strategy.step_names().position(|name| name == stored.step).unwrap_or(0));
    let open_step = if is_rolled_back {
        stored_step.or(Some(0))
    } else {
        decider.judge();
        // While an error on the hub hides the revision, the stored step stays open. To skip all clusters would complete
        // the rollout, and agents would then drop the content that they keep for a rollback.
        match decider.open_step() {
            None if input.revision.is_none() => stored_step,
            open_step => open_step,
        }
    };
    let mut awaiting = None;
    let state = match open_step {
        _ if is_rolled_back => RolloutState::RolledBack,
        Some(step) if decider.must_stop(step) && input.strategy.rolls_back => RolloutState::RolledBack,
        Some(step) if decider.must_stop(step) => RolloutState::Halted,
        _ if input.strategy.is_paused => RolloutState::Paused,
        Some(step) => {
            let last = if input.strategy.is_undo { decider.steps.len() - 1 } else { step };
            for step in step..=last {
                decider.admit(step);
                awaiting = awaiting.or_else(|| decider.awaited_approval(step));
            }
            if awaiting.is_some() { RolloutState::AwaitingApproval } else { RolloutState::Progressing }
        }
        None => RolloutState::Complete,
    };
    if state == RolloutState::RolledBack {
        decider.admissions.retain(|_, admission| admission.phase == Phase::Failed);
    }
    let has_just_completed = open_step.is_none() && stored_step.is_some();
    let steps = decider.progress();
    let status = RolloutStatus {
        revision: input.revision.or(stored.map(|stored| &*stored.revision)).unwrap_or_default().into(),
        step: open_step.and_then(|step| input.strategy.step_names().nth(step)).unwrap_or_default().into(),
        state,
        message: summary::message(&decider, state, open_step, awaiting.as_ref()),
        awaiting,
        newcomers: decider.newcomers(),
        updated: steps.iter().map(|step| step.updated).sum(),
        failed: decider.failures().count() as i64,
        steps,
        undecided: false,
        last_handled_reconcile_at: input.request.into(),
        cycle: stored.map_or(0, |stored| stored.cycle).wrapping_add(has_just_completed.into()),
        admissions: decider.admissions.into_values().collect(),
    };
    let on_trial = if state == RolloutState::RolledBack { &[][..] } else { &decider.on_trial };
    let on_trial = on_trial.iter().map(|cluster| cluster.name.into()).collect();
    Decision { status, review_at: decider.review_at, on_trial }
}

/// The status while no decision can be made.
pub fn undecided(stored: &RolloutStatus) -> RolloutStatus {
    RolloutStatus { undecided: true, ..stored.clone() }
}

/// The status while the owner is suspended.
pub fn suspended(stored: &RolloutStatus) -> RolloutStatus {
    if stored.state.has_failed() {
        return undecided(stored);
    }
    RolloutStatus {
        state: RolloutState::Paused,
        message: "it has spec.suspend".into(),
        awaiting: None,
        ..undecided(stored)
    }
}
