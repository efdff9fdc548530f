//! The screens. Each is a type whose fields are the parameters of its URL, and whose doc comments describe the API.

mod cluster;
mod clusters;
mod deletions;
mod diff;
mod fleet;
mod live;
mod owner;
mod owners;
mod parts;
mod problems;
mod search;
mod sources;

use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    actions::{self, ActionRequest, Plan},
    refusal::Refusal,
    visit::Visit,
};

pub const API_ROOT: &str = "/api/v1";

pub trait Screen: DeserializeOwned + JsonSchema + Send + 'static {
    const PATH: &'static str;
    /// The path of the same data below `API_ROOT`.
    const API_PATH: &'static str = Self::PATH;
    const TEMPLATE: &'static str;
    /// The entry of the navigation that it belongs to.
    const SECTION: &'static str;
    /// How often an open page asks again, or 0 for never.
    const REFRESH_SECONDS: u32 = 2;
    type Page: Serialize + JsonSchema + Send;

    fn load(self, visit: &Visit) -> impl Future<Output = Result<Self::Page, Refusal>> + Send;
}

/// Something that has an entry for each screen.
pub trait Catalogue {
    fn with<S: Screen>(self) -> Self;
}

pub fn list_screens<C: Catalogue>(catalogue: C) -> C {
    catalogue
        .with::<fleet::Overview>()
        .with::<clusters::Clusters>()
        .with::<cluster::Cluster>()
        .with::<live::Tree>()
        .with::<live::Object>()
        .with::<live::Logs>()
        .with::<owners::Owners>()
        .with::<owner::Owner>()
        .with::<diff::Diff>()
        .with::<deletions::Deletions>()
        .with::<deletions::Removals>()
        .with::<sources::Sources>()
        .with::<search::Search>()
        .with::<search::Why>()
        .with::<ActionRequest>()
}

impl Screen for ActionRequest {
    const PATH: &str = "/action";
    const TEMPLATE: &str = "action.html";
    const SECTION: &str = "";
    /// A plan must not change under the eyes of someone who is about to agree to it.
    const REFRESH_SECONDS: u32 = 0;
    type Page = Plan;

    async fn load(self, visit: &Visit) -> Result<Plan, Refusal> {
        actions::propose(self, visit).await
    }
}
