//! What to do about each object: who offers it, whether to write it, and whether it may go.

pub mod autoscalers;
pub mod diagnoses;
pub mod expiring;
pub mod kinds;
pub mod offers;
pub mod plan;
pub mod reloads;
pub mod remains;
pub mod removals;
pub mod reservations;
pub mod suspension;
pub mod takers;
pub mod unverified;
