//! The plain types of the core: its inputs and actions, what it knows of an object and of a run, and what it stores.

pub mod io;
pub mod prospect;
pub mod queue;
pub mod run;
pub mod steps;
pub mod stored;
pub mod terms;
pub mod throttle;
pub mod tracked;
