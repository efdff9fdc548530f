//! Fetches a Source's files, and renders them into the unit that one cluster gets. Internal to spokesync.
//!
//! All that is fetched is untrusted. It is unpacked within limits into a folder that has no links, and is checked for
//! references to anything outside before a program sees it.

mod artifact;
mod budget;
pub mod fetch;
mod process;
mod references;
pub mod render;
mod sops;
mod tree;
pub mod variant;
mod versions;
mod workspace;
pub mod yaml;

use std::{collections::BTreeMap, sync::Arc};

pub use artifact::{Artifact, parent, prefix, resolve};
pub use process::program_version;
pub use sops::Keyring;
pub use tree::Limits;
pub use versions::Range;
pub use workspace::Workspace;

/// The data of a Secret or a ConfigMap, by key.
pub type Data = Arc<BTreeMap<String, Vec<u8>>>;

#[cfg(test)]
fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(future)
}
