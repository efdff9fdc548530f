//! The I/O around the core: watches, fetches and writes on the hub's API server.

mod approvers;
mod asking;
mod calls;
mod crds;
mod engine;
mod enrol;
mod fetch_render;
mod kinds;
mod preview;
mod questions;
mod revisions;
mod sweep;
mod watches;

pub use crds::{install, installation};
pub use engine::{Engine, EngineHandle, SessionId, StreamCommand};
pub use preview::Preview;
