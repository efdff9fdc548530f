//! The I/O around the core: watches, fetches and writes on the hub's API server.

mod calls;
mod crds;
mod engine;
mod enrol;
mod kinds;
mod preview;
mod watches;
mod workshop;

pub use crds::{install, installation};
pub use engine::{Engine, EngineHandle, Roster, SessionId, Word, is_enrolled};
pub use preview::Preview;
