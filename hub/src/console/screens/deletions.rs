//! The deletions that the brake holds.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_api::WorkloadCluster;
use spokesync_hub_core::view::HeldOn;
use spokesync_proto::{GroupKind, wire::question::Subject};
use spokesync_runtime::{Name, ResourceType};

use super::{
    Screen,
    live::nodes,
    parts::{Paged, ROWS},
};
use crate::{
    console::{access::Permission, refusal::Refusal, visit::Visit},
    inspect::Node,
};

const OBJECTS: usize = 500;

#[derive(Default, Serialize, JsonSchema)]
pub struct HeldTotal {
    clusters: usize,
    objects: i64,
}

impl HeldTotal {
    pub fn of(visit: &Visit) -> Self {
        let held = visit
            .unready_clusters()
            .filter(|_| visit.lists_clusters)
            .filter_map(|cluster| cluster.held.as_ref());
        held.fold(Self::default(), |sum, held| Self {
            clusters: sum.clusters + 1,
            objects: sum.objects.saturating_add(held.count),
        })
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Held {
    cluster: String,
    /// The number of objects that it would lose.
    count: i64,
    /// False while the cluster has yet to say which objects those are. They cannot be confirmed until then.
    is_listed: bool,
    causes: Vec<HeldCause>,
}

#[derive(Serialize, JsonSchema)]
struct HeldCause {
    /// The change that has made an owner drop the objects.
    cause: String,
    count: i64,
}

impl From<HeldOn> for Held {
    fn from(HeldOn { cluster, held, causes, .. }: HeldOn) -> Self {
        let causes = causes.into_iter().map(|(cause, count)| HeldCause { cause, count }).collect();
        Self { cluster: cluster.to_string(), count: held.count, is_listed: !held.id.is_empty(), causes }
    }
}

/// Checks the right to see held deletions, and returns whether the user may confirm them, on one cluster or on all.
async fn may_confirm(visit: &Visit, cluster: &str) -> Result<bool, Refusal> {
    let clusters = ResourceType::of::<WorkloadCluster>();
    if !visit.lists_clusters {
        return Err(visit.lacks(&Permission::in_namespace("list", &clusters, "")));
    }
    visit.may(&Permission::on("patch", &clusters, &Name::global(cluster))).await
}

/// The clusters on which deletions wait for a confirmation, with the causes.
#[derive(Deserialize, JsonSchema)]
pub struct Deletions {
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeletionsPage {
    total: HeldTotal,
    clusters: Paged<Held>,
    may_confirm: bool,
}

impl Screen for Deletions {
    const PATH: &str = "/deletions";
    const TEMPLATE: &str = "deletions.html";
    const SECTION: &str = "Deletions";
    type Page = DeletionsPage;

    async fn load(self, visit: &Visit) -> Result<DeletionsPage, Refusal> {
        let may_confirm = may_confirm(visit, "").await?;
        let clusters = visit.unready_clusters().filter(|cluster| cluster.held.is_some());
        let clusters = Paged::of(clusters.collect(), self.page, ROWS);
        let held = visit.held_deletions(clusters.items.clone()).await?;
        let clusters = clusters.with(held.into_iter().map(Held::from).collect());
        Ok(DeletionsPage { total: HeldTotal::of(visit), clusters, may_confirm })
    }
}

/// All objects whose deletion is held on one cluster. The cluster's agent is asked for the list.
#[derive(Deserialize, JsonSchema)]
pub struct Removals {
    /// The cluster's name.
    cluster: String,
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RemovalsPage {
    cluster: String,
    /// Null if nothing is held there.
    held: Option<Held>,
    /// Why the agent has not given the whole list, if it has not. The objects are then only the first 50.
    failure: Option<String>,
    objects: Paged<Removal>,
    may_confirm: bool,
}

#[derive(Serialize, JsonSchema)]
struct Removal {
    /// As `Kind.group/namespace/name`.
    object: String,
    /// The policy or the component that has dropped it, if that is known.
    unit: String,
}

impl From<Node> for Removal {
    fn from(Node { group, kind, namespace, name, component, .. }: Node) -> Self {
        Self { object: GroupKind::new(&group, &kind).object(&namespace, &name).to_string(), unit: component }
    }
}

impl Screen for Removals {
    const PATH: &str = "/deletions/{cluster}";
    const TEMPLATE: &str = "removals.html";
    const SECTION: &str = "Deletions";
    const REFRESH_SECONDS: u32 = 5;
    type Page = RemovalsPage;

    async fn load(self, visit: &Visit) -> Result<RemovalsPage, Refusal> {
        let may_confirm = may_confirm(visit, &self.cluster).await?;
        let cluster = visit.cluster(&self.cluster)?;
        let held = visit.held_deletions(vec![cluster]).await?.pop();
        let (mut objects, mut failure) = (Vec::new(), None);
        if let Some(HeldOn { held, .. }) = &held {
            // The answer has only names, like the sample in the cluster's status. So it needs no right to look.
            match visit.look(visit.console.namespace.clone(), &cluster.name, Subject::Removals(true)).await? {
                Ok(items) => objects.extend(nodes(items).map(Removal::from)),
                Err(cause) => {
                    failure = Some(cause);
                    objects.extend(
                        held.sample.iter().map(|it| Removal { object: it.clone(), unit: String::new() }),
                    );
                }
            }
        }
        let objects = Paged::of(objects, self.page, OBJECTS);
        Ok(RemovalsPage { cluster: self.cluster, held: held.map(Held::from), failure, objects, may_confirm })
    }
}
