//! The I/O around the core: watches and writes on the cluster's API server.

mod applier;
mod chunks;
mod engine;
mod facts;
mod forecast;
mod inspect;
mod occupants;
mod pages;
mod prometheus;
mod reader;
mod store;
mod writer;

pub use engine::Engine;
