//! The agent: applies the units that the hub sends to one cluster, and reports back.
//!
//! `state` is the core, a state machine with no I/O; `object` holds its rules for a single object.
//! `shell` and `link` feed it and carry out what it decides. This crate is internal to spokesync.

mod daemon;
#[doc(hidden)]
pub mod link;
mod metrics;
#[doc(hidden)]
pub mod object;
mod shell;
#[doc(hidden)]
pub mod state;

pub use daemon::{Access, Assignment, DEFAULT_CONCURRENCY, Options, run, run_within};
