//! What all parts of the core share: its inputs and actions, what it knows of an object and of a run, what it stores,
//! and the queue of operations with its throttle.

pub mod io;
pub mod prospect;
pub mod queue;
pub mod run;
pub mod steps;
pub mod stored;
pub mod terms;
pub mod throttle;
pub mod tracked;
