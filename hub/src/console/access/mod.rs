//! Who a user is, and what the hub's API server lets that user do.

mod expiring;
mod link;
mod oidc;
mod rights;
mod sessions;

pub use self::{
    expiring::Expiring,
    link::Link,
    oidc::{Attempt, CALLBACK, Oidc, OidcOptions},
    rights::{Permission, Rights},
    sessions::{Session, Sessions},
};
