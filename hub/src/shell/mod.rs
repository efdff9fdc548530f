//! The I/O around the core: watches, fetches and writes on the hub's API server.

pub mod calls;
mod crds;
mod engine;
mod enrol;
pub mod fetch_render;
mod handle;
pub mod kinds;
pub mod lookups;
mod measurements;
mod probes;
mod questions;
pub mod revisions;
mod sweep;
pub mod vouching;
mod watches;

pub use crds::{install, installation};
pub use engine::{Engine, now};
pub use handle::{EngineHandle, SessionId, StreamCommand};
