//! End-to-end scenarios: real API servers, and the real hub and agent programs.
#![allow(clippy::panic, clippy::unwrap_used)]

mod api;
mod applying;
mod bad_input;
mod combined;
mod customizing;
mod health;
mod joining;
mod kubestellar;
mod link;
mod pruning;
mod restarts;
mod scenario;
mod selection;
mod status;
