//! How a cluster gets its name and its certificate.

mod admission;
mod authority;
mod registrar;
mod tokens;

pub(crate) use authority::{Authority, PublicKey};
pub(crate) use registrar::{JoinError, Registrar};
pub use tokens::{Grant, MAX_USES, create_token};
