//! The link between hub and agent: its wire format, and what both ends must agree on.
//!
//! The `.proto` file is the stable interface; this Rust crate is internal to spokesync.

mod address;
pub mod chunks;
mod codec;
mod digest;
mod frames;
pub mod inspect;
mod key;
mod receiver;
mod sender;
pub mod tls;
mod token;
mod unit;

#[cfg(test)]
mod tests;

use std::time::Duration;

pub use address::HubAddress;
pub use digest::{Digest, random_hex};
pub use frames::Frames;
pub use key::{GroupKind, ObjectKey};
pub use receiver::{Commit, KeptUnit, Receiver, UnitChange};
pub use sender::{Sender, Update};
pub use token::{InvalidToken, Token};
pub use unit::{Clause, DesiredState, Directive, Manifest, Reserved, Unit, UnitId};
pub use wire::answer::Finding as LookupResult;

/// The generated messages, client and server.
pub mod wire {
    #![allow(clippy::all)]
    tonic::include_proto!("spokesync.link.v1");
}

/// The generated messages of the services that `grpc` stages call.
pub mod expander {
    #![allow(clippy::all)]
    tonic::include_proto!("spokesync.expander.v1");
}

/// The generated messages of SOPS's key service, which has no package.
pub mod sops {
    #![allow(clippy::all)]
    tonic::include_proto!("_");
}

pub const PROTOCOL_VERSION: u32 = 4;
/// The protocol version of the first release. The hub refuses an agent that speaks an older version.
pub const OLDEST_PROTOCOL_VERSION: u32 = 3;
/// The first protocol version that has `Terms::departs`, and in which a tenant's reservation binds no other owner.
pub const DEPARTURE_PROTOCOL_VERSION: u32 = 4;
/// The first protocol version in which an agent answers a `Read`, serves `Inspect`, and keeps Helm releases.
pub const RELEASE_PROTOCOL_VERSION: u32 = 4;

/// How often a heartbeat is sent. Heartbeats are messages, not HTTP/2 pings, so that they travel the whole path that
/// the data must travel.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
/// A stream that is silent for this long is given up.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(25);
/// The longest time for which the hub can ask an agent to delay a report.
pub const LONGEST_LULL: Duration = Duration::from_secs(1);

/// The largest frame that an agent accepts. The hub's frames are far smaller.
pub const MAX_FRAME_BYTES: usize = 1024 * 1024;
/// The largest object that an agent accepts. It leaves room for the largest object that an API server returns.
pub const MAX_OBJECT_BYTES: usize = 16 * 1024 * 1024;

/// An agent adds nothing more to a frame once it holds this many bytes.
pub const AGENT_FRAME_BYTES: usize = 256 * 1024;
/// The largest frame that the hub accepts. It leaves room for the `Hello` of an agent that has 10,000 units with the
/// longest possible names.
pub const MAX_AGENT_FRAME_BYTES: usize = 8 * 1024 * 1024;
pub const MAX_STATUS_BYTES: usize = 256 * 1024;
/// The largest total size of the objects in one `Reading`.
pub const MAX_READING_BYTES: usize = 6 * 1024 * 1024;
/// The most series that the answer to a `MetricQuery` may have.
pub const MAX_SAMPLES: usize = 1000;
/// How many `Read`s of one stream may await their answer.
pub const MAX_OPEN_READS: usize = 16;
/// How many of the objects that await a permit are named in `Removals::sample`.
pub const REMOVAL_SAMPLE: usize = 50;
/// How many units are named in `Removals::shares`, as having dropped objects that await a permit.
pub const REMOVAL_SHARES: usize = 10;

/// A peer sent something that the protocol does not allow. The stream ends, and nothing of the
/// batch under way takes effect.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("malformed {0}")]
    Malformed(&'static str),
    #[error("a status is larger than {MAX_STATUS_BYTES} bytes")]
    StatusTooLarge,
    #[error("an object is larger than {MAX_OBJECT_BYTES} bytes")]
    ObjectTooLarge,
    #[error("it is larger than {0} MiB")]
    TooLarge(usize),
    #[error("a detail of a unit came without a statement that allows it")]
    StrayDetail,
    #[error("unit {0} does not have the digest that the hub stated")]
    DigestMismatch(UnitId),
}
