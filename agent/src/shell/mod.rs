//! The I/O around the core: watches and writes on the cluster's API server.

mod chunks;
mod engine;
mod facts;
mod occupants;
mod store;
mod writer;

pub use engine::Engine;
