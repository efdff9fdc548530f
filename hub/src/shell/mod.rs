//! The I/O around the core: watches, fetches and writes on the hub's API server.

mod calls;
mod engine;
mod install;
mod installer;
mod kinds;
mod preview;
mod workshop;

pub use engine::{Engine, EngineHandle, Roster, SessionId, Word, is_enrolled};
pub use install::{install, installation};
pub use preview::Preview;
