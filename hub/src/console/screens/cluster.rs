use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_api::{AgentInfo, ClusterInfo, ClusterReport, ObjectListing};
use spokesync_hub_core::view::{Cause, Cell, State};

use super::{
    Screen,
    parts::{ClusterRow, OwnerRef, Paged, ROWS},
};
use crate::console::{
    actions::{self, Verb},
    refusal::Refusal,
    visit::Visit,
};

/// One cluster: its facts, its labels and its owners.
#[derive(Deserialize, JsonSchema)]
pub struct Cluster {
    /// The cluster's name.
    cluster: String,
    /// The page of its owners.
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterPage {
    #[serde(flatten)]
    cluster: ClusterRow,
    /// This and the next four are absent for a user who may not list WorkloadClusters.
    kubernetes: Option<ClusterInfo>,
    agent: Option<AgentInfo>,
    /// The number of objects whose deletion is held.
    held_deletions: Option<i64>,
    blocked_removals: Option<ObjectListing>,
    left_in_place: Option<ObjectListing>,
    /// The worst first.
    owners: Paged<OwnerOnCluster>,
    actions: Vec<Verb>,
}

#[derive(Serialize, JsonSchema)]
struct OwnerOnCluster {
    #[serde(flatten)]
    owner: OwnerRef,
    state: State,
    cause: Option<Cause>,
    /// The number of the revision that the cluster runs, if it is known.
    revision: Option<i64>,
    /// The revisions of the Sources, charts and Packages that it runs.
    version: String,
    /// Whether the user may see its objects there.
    #[serde(rename = "mayLook")]
    may_look: bool,
}

impl Screen for Cluster {
    const PATH: &str = "/clusters/{cluster}";
    const TEMPLATE: &str = "cluster.html";
    const SECTION: &str = "Clusters";
    type Page = ClusterPage;

    async fn load(self, visit: &Visit) -> Result<ClusterPage, Refusal> {
        let cluster = visit.cluster(&self.cluster)?;
        let mut cells: Vec<&Cell> = visit.cells_on(cluster).collect();
        cells.sort_by_key(|cell| cell.state);
        let cells = Paged::of(cells, self.page, ROWS);

        let name = cluster.name.clone();
        let shown = Vec::from_iter(cells.items.iter().copied().cloned());
        let read = visit.ask(move |view| {
            (
                view.cluster_detail(&name),
                Vec::from_iter(shown.iter().map(|cell| view.revision_on(&name, cell))),
            )
        });
        let (detail, revisions) = read.await?;
        let detail = detail.filter(|_| visit.lists_clusters);
        let actions = match &detail {
            Some(detail) => {
                actions::offered(visit, |verb| actions::for_cluster(verb, &self.cluster, detail)).await?
            }
            None => Vec::new(),
        };
        let mut rows = Vec::new();
        for (cell, revision) in cells.items.iter().zip(revisions) {
            rows.push(OwnerOnCluster {
                owner: OwnerRef::by_id(visit, &cell.owner),
                state: cell.state,
                cause: cell.cause.as_deref().cloned(),
                revision,
                version: cell.version.to_string(),
                may_look: match visit.find_owner(&cell.owner) {
                    Some(owner) => visit.may_look_at(owner).await,
                    None => false,
                },
            });
        }
        let ClusterReport { cluster: kubernetes, agent, blocked_removals, left_in_place, .. } =
            detail.map(|detail| detail.report).unwrap_or_default();
        Ok(ClusterPage {
            cluster: ClusterRow::of(visit, cluster),
            kubernetes,
            agent,
            held_deletions: cluster.held.as_ref().filter(|_| visit.lists_clusters).map(|held| held.count),
            blocked_removals,
            left_in_place,
            owners: cells.with(rows),
            actions,
        })
    }
}
