//! Staged rollouts: the gate that decides when a cluster is sent a unit's new content. The gate's only state is its
//! owner's `status.rollout`. The next status is a pure function of the stored status, and a cluster is sent only what
//! the stored status allows. So no restart can lose a decision that has been acted on.

mod approval;
mod decider;
mod decision;
mod gate;
mod review;
mod step;
mod strategy;
mod summary;
mod trials;
mod window;

#[cfg(test)]
mod tests;

pub use self::{
    decision::{suspended, undecided},
    gate::{ClusterGate, GateChange, RolloutGate, fingerprint, joint_digest, number_of},
    review::{RolloutDestination, RolloutInput, Target, request_decisions},
    step::{StepRules, covers},
    strategy::Strategy,
    trials::Trials,
};
