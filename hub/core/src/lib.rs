//! The hub's core: a state machine with no I/O. It is handed inputs and the time, and hands back actions.
//!
//! It is a pipeline of parts. Each part keeps its state private, reads only the parts before it, and says what
//! has changed as a value. The modules below stand in that order, and a test keeps it so. `hub.rs` wires them.

// What all parts share.
pub mod model;

pub mod queue;

pub mod effects;

// What the hub knows about the fleet, and which clusters each owner selects.
pub mod clusters;

pub mod tenants;

pub mod placement;

pub mod rollout;

// What Deliveries are made from.
pub mod spec;

pub mod sources;

pub mod packages;

pub mod facades;

// What users ask for, and which revisions an owner has had.
pub mod requests;

pub mod history;

// The two ways to make units, and the view in which they meet.
pub mod policies;

pub mod deliveries;

pub mod assignments;

// What follows from the owners' units and status.
pub mod standing;

pub mod deletions;

pub mod publisher;

pub mod feedback;

pub mod enrolment;

pub mod reports;

pub mod notifiers;

pub mod view;

// The interface that the shell drives.
pub mod job;

pub mod hub;

#[cfg(test)]
mod tests;

pub use hub::{Hub, Input};
