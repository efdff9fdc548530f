//! The hub: resolves BindingPolicies into units, streams them to agents, and writes back status.
//!
//! `state` is the core, a state machine with no I/O, built from `resolve`, `customize`, `units`,
//! `deliver`, `tenancy`, `facade`, `enrolment`, `rollout`, `fleet`, `combine` and `status`. `shell` and `link` feed it and carry out what it decides. This crate is
//! internal to spokesync.

mod brake;
mod combine;
mod customize;
mod daemon;
mod debt;
mod deliver;
mod enrolment;
mod facade;
mod fleet;
mod jobs;
pub mod join;
mod link;
mod metrics;
mod resolve;
mod rollout;
mod shell;
#[doc(hidden)]
pub mod state;
mod status;
mod tenancy;
mod units;

pub use daemon::{Options, run};
#[doc(hidden)]
pub use {
    customize::manifest,
    deliver::{instance_key, joint_version},
    facade::read_status,
    resolve::{is_excluded_resource, managed_clusters},
    shell::{Preview, install},
    spokesync_render::render::{EXPAND_TEMPLATES, expand_templates},
    state::without_private_secrets,
};

/// The name of a Binding, and of the BindingPolicy that owns it.
type BindingName = std::sync::Arc<str>;

/// Runs a program that may render. A render is deep in its own calls when it parses a deeply nested file, so the
/// threads get more stack than is usual. Pages that are never touched cost nothing.
pub fn block_on(main: impl Future<Output = std::process::ExitCode>) -> std::process::ExitCode {
    match tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(16 << 20).build() {
        Ok(runtime) => runtime.block_on(main),
        Err(error) => {
            eprintln!("error: cannot start threads: {error}");
            std::process::ExitCode::FAILURE
        }
    }
}
