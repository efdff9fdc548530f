//! The gate between units and the link. All that it remembers is its owner's `status.rollout`. The next status is a
//! pure function of the stored one, and a cluster is sent only what the stored one allows. So no restart can lose a
//! decision that has been acted on.

mod decider;
mod decision;
mod gate;
mod review;
mod strategy;
mod summary;
mod window;

#[cfg(test)]
mod tests;

pub use self::{
    decision::{suspended, undecided},
    gate::{ClusterGate, GateChange, RolloutGate, fingerprint, joint_digest},
    review::{RolloutDestination, RolloutInput, Target, request_decisions},
    strategy::Strategy,
};
