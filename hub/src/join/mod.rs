//! How a cluster gets its name and its certificate.

mod admission;
mod authority;
pub(crate) mod former;
mod identities;
mod keeper;
mod registrar;
mod tokens;

pub use authority::{Authority, PublicKey, SECRET as CA_SECRET};
pub(crate) use identities::{Identities, is_on_record};
pub(crate) use keeper::Keeper;
pub(crate) use registrar::{JoinError, Registrar};
pub(crate) use tokens::replace_token;
pub use tokens::{Grant, MAX_USES, TokenRecord, create_token, list_tokens, token_id};
