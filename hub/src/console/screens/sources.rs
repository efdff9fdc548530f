use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_hub_core::{
    model::ControlKind,
    view::{Cause, Consumer, State, SupplierEntry},
};

use super::{
    Screen,
    parts::{OwnerRef, Paged, ROWS},
    problems::SupplierRef,
};
use crate::console::{
    actions::{self, Verb},
    refusal::Refusal,
    visit::Visit,
};

/// How many users of each are named, unless it is the only one that is listed.
const NAMED_USERS: usize = 5;
const MAX_USERS: usize = 1000;

/// The Sources, Packages and Facades, the worst first, with their errors and users.
#[derive(Deserialize, JsonSchema)]
pub struct Sources {
    /// `Source`, `Package` or `Facade`.
    kind: Option<String>,
    /// Text in its namespace, name or URL.
    q: Option<String>,
    /// Its exact namespace and name, as `namespace/name`. A Facade has only a name.
    name: Option<String>,
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Supplier {
    #[serde(flatten)]
    supplier: SupplierRef,
    state: State,
    cause: Option<Cause>,
    /// A Source's URL, a Package's family, or the kind that a Facade serves.
    subject: String,
    /// A Source's revision, a Package's version, or a Facade's Package.
    version: String,
    /// When a Source last changed.
    #[schemars(with = "Option<String>")]
    updated: Option<Timestamp>,
    warnings: Vec<String>,
    /// How many owners use it.
    owner_count: usize,
    /// The first five of those, or 1,000 if it is the only one that is listed.
    owners: Vec<OwnerRef>,
    /// The Packages and Facades that use it.
    suppliers: Vec<SupplierRef>,
    actions: Vec<Verb>,
}

impl Supplier {
    fn new(visit: &Visit, entry: &SupplierEntry, consumers: Vec<Consumer>, named: usize) -> Self {
        let (mut owners, mut suppliers) = (Vec::new(), Vec::new());
        for consumer in consumers {
            match consumer {
                Consumer::Owner(id) => owners.extend(visit.find_owner(&id)),
                Consumer::Supplier(kind, name) if visit.sees_supplier(kind, &name) => {
                    suppliers.push(SupplierRef::new(kind, &name));
                }
                Consumer::Supplier(..) => {}
            }
        }
        let SupplierEntry { kind, name, state, cause, subject, version, updated, warnings, .. } =
            entry.clone();
        Self {
            supplier: SupplierRef::new(kind, &name),
            state,
            cause,
            subject,
            version,
            updated,
            warnings,
            owner_count: owners.len(),
            owners: owners.into_iter().take(named).map(OwnerRef::of).collect(),
            suppliers,
            actions: Vec::new(),
        }
    }
}

impl Screen for Sources {
    const PATH: &str = "/sources";
    const TEMPLATE: &str = "sources.html";
    const SECTION: &str = "Sources";
    const REFRESH_SECONDS: u32 = 5;
    type Page = Paged<Supplier>;

    async fn load(self, visit: &Visit) -> Result<Paged<Supplier>, Refusal> {
        let text = self.q.map(|text| text.to_lowercase());
        let mut entries: Vec<&SupplierEntry> = visit.suppliers().collect();
        entries.retain(|it| {
            self.kind.as_ref().is_none_or(|kind| it.kind.resource().kind == *kind)
                && self.name.as_ref().is_none_or(|name| it.name.to_string() == *name)
                && text
                    .as_ref()
                    .is_none_or(|text| format!("{} {}", it.name, it.subject).to_lowercase().contains(text))
        });
        entries.sort_by_key(|entry| entry.state);
        let entries = Paged::of(entries, self.page, ROWS);
        let named = if entries.total == 1 { MAX_USERS } else { NAMED_USERS };

        let keys = Vec::from_iter(entries.items.iter().map(|entry| (entry.kind, entry.name.clone())));
        let consumers = visit
            .ask(move |view| Vec::from_iter(keys.iter().map(|(kind, name)| view.consumers(*kind, name))));
        let mut rows = Vec::new();
        for (entry, consumers) in entries.items.iter().zip(consumers.await?) {
            let mut row = Supplier::new(visit, entry, consumers, named);
            if entry.kind == ControlKind::Sources {
                row.actions = actions::offered(visit, |verb| actions::for_source(verb, entry)).await?;
            }
            rows.push(row);
        }
        Ok(entries.with(rows))
    }
}
