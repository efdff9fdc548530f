//! How a cluster gets its name and its certificate.

mod admission;
mod authority;
mod keeper;
mod registrar;
mod tokens;

pub use authority::{Authority, PublicKey};
pub(crate) use keeper::Keeper;
pub(crate) use registrar::{JoinError, Registrar};
pub use tokens::{Grant, MAX_USES, create_token};
