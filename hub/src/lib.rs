//! The hub's program: all the I/O around its core, which is the crate `spokesync-hub-core`.
//!
//! `shell` feeds the core from the API server and carries out what it decides. `link` serves agents, and `join` gives
//! them their certificates. `inspect` relays questions to clusters, and `preview` works out what a change would do.
//! `console` serves the web console, `webhook` receives pushes, and `built_in` runs the agent for the hub's own API
//! server. This crate is internal to spokesync.

mod built_in;
pub mod charts;
pub mod console;
mod daemon;
mod inspect;
pub mod join;
mod link;
mod metrics;
pub mod preview;
mod shell;
mod webhook;

pub use daemon::{Options, run};
pub use inspect::{EventRow, Node, events_about};
pub use preview::Preview;
pub use shell::install;
pub use spokesync_render::render::{EXPAND_TEMPLATES, expand_templates};

/// Runs the async main function of a program that may render. A render recurses deeply when it parses a deeply nested
/// file, so the threads get a larger stack than usual. Pages that are never touched cost nothing.
pub fn block_on(main: impl Future<Output = std::process::ExitCode>) -> std::process::ExitCode {
    match tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(16 << 20).build() {
        Ok(runtime) => runtime.block_on(main),
        Err(error) => {
            eprintln!("error: cannot start threads: {error}");
            std::process::ExitCode::FAILURE
        }
    }
}
