//! Search over clusters, owners and objects, and the answer to "why is it not there?".

mod objects;
mod why;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_hub_core::view::{OwnerEntry, State};
use spokesync_proto::ObjectKey;

use self::objects::{Pattern, find_on_hub, find_sent};
pub use self::why::Why;
use super::{
    Screen,
    parts::{ClusterRow, OwnerRef, OwnerRow, Paged, ROWS, Sample, cluster_has, owners_by_state},
};
use crate::console::{refusal::Refusal, visit::Visit};

/// How many clusters and owners are shown. Their own screens have the rest.
const SHOWN: usize = 10;
/// A search goes through all objects, so its page asks again only now and then.
const REFRESH_SECONDS: u32 = 30;

/// The clusters, owners and objects that a text names.
#[derive(Deserialize, JsonSchema)]
pub struct Search {
    /// Text in a name, or a cluster's label. An object can also be given as `KIND/NAME` or `KIND/NAMESPACE/NAME`.
    q: Option<String>,
    /// A cluster's name. Each owner that is found then says why it does not go there.
    cluster: Option<String>,
    /// The page of the objects.
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct SearchPage {
    clusters: Paged<ClusterRow>,
    owners: Paged<FoundOwner>,
    objects: Paged<FoundObject>,
    /// Why the search may have missed objects.
    gaps: Sample<Gap>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct FoundOwner {
    #[serde(flatten)]
    owner: OwnerRow,
    /// With `cluster`: how it stands there, or why it does not go there.
    on_cluster: Option<why::OnCluster>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct FoundObject {
    group: String,
    kind: String,
    namespace: String,
    name: String,
    /// Whether the hub's API server has it, where a policy can select it.
    is_on_hub: bool,
    /// The Deliveries and instances that render it.
    senders: Sample<OwnerRef>,
}

/// An owner whose objects could not be searched.
#[derive(Serialize, JsonSchema)]
struct Gap {
    owner: OwnerRef,
    cause: String,
}

impl Screen for Search {
    const PATH: &str = "/search";
    const TEMPLATE: &str = "search.html";
    const SECTION: &str = "";
    const REFRESH_SECONDS: u32 = REFRESH_SECONDS;
    type Page = SearchPage;

    async fn load(self, visit: &Visit) -> Result<SearchPage, Refusal> {
        let cluster = self.cluster.as_deref().map(|name| visit.cluster(name)).transpose()?;
        let (mut clusters, mut owners, mut gaps) = (Vec::new(), Vec::new(), Sample::default());
        let mut objects = BTreeMap::<ObjectKey, (bool, Vec<&OwnerEntry>)>::new();
        if let Some(text) = self.q.map(|text| text.to_lowercase()) {
            clusters.extend(visit.clusters().map(|(_, it)| it).filter(|it| cluster_has(visit, it, &text)));
            owners = owners_by_state(visit, Some(&text));
            let pattern = Pattern::typed(visit, &text).await?;
            for key in find_on_hub(visit, &pattern).await? {
                objects.entry(key).or_default().0 = true;
            }
            let found = find_sent(visit, &pattern).await?;
            for (owner, key, _) in found.sent {
                objects.entry(key).or_default().1.push(owner);
            }
            gaps = found.gaps;
        }
        let owners: Paged<(State, &OwnerEntry)> = Paged::of(owners, None, SHOWN);
        let mut rows = Vec::new();
        for (_, owner) in &owners.items {
            let on_cluster = match cluster {
                Some(cluster) => Some(why::OnCluster::of(visit, owner, cluster).await?),
                None => None,
            };
            rows.push(FoundOwner { owner: OwnerRow::of(visit, owner), on_cluster });
        }
        let object = |(key, (is_on_hub, senders)): (ObjectKey, (bool, Vec<&OwnerEntry>))| FoundObject {
            group: key.kind.group().into(),
            kind: key.kind.kind().into(),
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            is_on_hub,
            senders: senders.into_iter().map(OwnerRef::of).collect(),
        };
        Ok(SearchPage {
            clusters: Paged::of(clusters, None, SHOWN).map(|cluster| ClusterRow::of(visit, cluster)),
            owners: owners.with(rows),
            objects: Paged::of(objects.into_iter().collect(), self.page, ROWS).map(object),
            gaps,
        })
    }
}
