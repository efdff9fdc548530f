//! The rules for a single object: what the agent knows of it, what the agent sends to the API server for it, and what
//! may be done to it.

mod body;
mod clue;
pub mod configs;
mod difference;
mod drift;
mod health;
mod hook;
mod live;
mod mask;
mod options;
mod ownership;
mod problem;
pub mod refusal;
mod removal;
mod retention;

pub use body::{Stamps, apply_body, content, release_patch};
pub use clue::{Clue, Finding, label_selector};
pub use difference::Difference;
pub use hook::{Hook, install_order};
pub use live::{Live, Origin};
pub use mask::{KnownSecrets, MASKED, Mask};
pub use options::{Options, scale_target};
pub use ownership::{
    displaced_managers, helm_leftovers_patch, helm_succession_patch, sole_ownership_patch, version_patch,
};
pub use problem::Problem;
pub use removal::{Removal, holds_data, is_incidental};
pub use retention::Retention;
