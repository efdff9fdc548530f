use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_hub_core::view::State;

use super::{
    Screen,
    parts::{OwnerRow, Paged, ROWS, owners_by_state},
};
use crate::console::{census::Tally, refusal::Refusal, visit::Visit};

/// The policies, Deliveries and instances, the worst first.
#[derive(Deserialize, JsonSchema)]
pub struct Owners {
    /// Text in the owner's kind, namespace or name.
    q: Option<String>,
    state: Option<State>,
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct OwnersPage {
    /// The owners that match `q`.
    counts: Tally,
    owners: Paged<OwnerRow>,
}

impl Screen for Owners {
    const PATH: &str = "/owners";
    const TEMPLATE: &str = "owners.html";
    const SECTION: &str = "Owners";
    type Page = OwnersPage;

    async fn load(self, visit: &Visit) -> Result<OwnersPage, Refusal> {
        let mut owners = owners_by_state(visit, self.q.as_deref());
        let counts = owners.iter().map(|(state, _)| *state).collect();
        owners.retain(|(state, _)| self.state.is_none_or(|wanted| wanted == *state));
        Ok(OwnersPage {
            counts,
            owners: Paged::of(owners, self.page, ROWS).map(|(_, it)| OwnerRow::of(visit, it)),
        })
    }
}
