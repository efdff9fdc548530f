//! End-to-end scenarios: real API servers, and the real hub and agent programs.
#![allow(clippy::panic, clippy::unwrap_used)]

mod api;
mod applying;
mod bad_input;
mod brake;
mod certificates;
mod chaos;
mod combined;
mod customizing;
mod failover;
mod health;
mod joining;
mod kubestellar;
mod limits;
mod link;
mod peer;
mod pruning;
mod restarts;
mod scale;
mod scenario;
mod selection;
mod sharing;
mod simulation;
mod status;
