//! Revisions: recording them, and delivering an earlier one again.
//!
//! An owner's `status.history` names its revisions, and a Secret holds what each was made from. As with a rollout, only
//! the stored status decides what a cluster gets, so no restart can lose an undo or an approval.

mod archive;
mod choices;
mod outcome;
mod plan;
mod recorder;
mod replays;
mod undo;

#[cfg(test)]
mod tests;

pub use self::{
    outcome::{ClusterStanding, conclude, revision_on},
    plan::{Course, Detour, Plan, Plans, undo_target},
    recorder::{Advanced, Inputs, Owner, Recorder, Review, has_approvals},
    replays::{Replay, ReplayChanges, Replays, unavailable},
};
