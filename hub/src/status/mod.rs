//! What the hub writes to its own API server, each derived in one place from the current state.

mod aggregate;
pub mod binding_spec;
pub mod cluster;
pub mod combined;
pub mod conditions;
pub mod delivery;
pub mod headline;
pub mod outlook;
pub mod report;
pub mod returned;

use serde_json::Value;
use spokesync_proto::Digest;

/// Tells whether a `.status` needs writing, without keeping it. No status equals an empty one.
pub fn status_digest(status: Option<&Value>) -> Digest {
    let mut status = status.filter(|status| !status.is_null()).cloned().unwrap_or(serde_json::json!({}));
    status.sort_all_objects();
    Digest::of(status.to_string())
}
