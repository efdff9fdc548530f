//! The whole fleet on one page, whose size does not depend on the number of clusters.

use std::cmp::Reverse;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_api::names::{is_label_key, label};
use spokesync_hub_core::view::{OwnerEntry, State};

use super::{
    Screen,
    deletions::HeldTotal,
    parts::{OwnerRow, Paged, owners_by_state},
    problems::{Problem, Waiting, problems, waiting},
};
use crate::console::{
    census::{ClusterGroup, Grouping, Tally},
    refusal::Refusal,
    visit::Visit,
};

const MAX_LABEL_KEYS: usize = 200;
const NOTICES: usize = 5;
const OWNERS: usize = 20;
/// The labels to group by if none is asked for, the best first.
const USUAL_KEYS: [&str; 4] = ["env", "environment", "region", "topology.kubernetes.io/region"];

/// What is wrong, what waits for a person, all clusters in groups, and how each owner stands in each group.
#[derive(Deserialize, JsonSchema)]
pub struct Overview {
    /// The label by which clusters are grouped. Without it, a usual one is chosen.
    by: Option<String>,
    /// Text that the kind, namespace or name of each owner in the matrix must have.
    owner: Option<String>,
    /// The page of the matrix.
    page: Option<usize>,
    /// The page of the problems.
    problems: Option<usize>,
    /// The page of what waits for a person.
    waiting: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OverviewPage {
    clusters: Tally,
    problems: Paged<Problem>,
    waiting: Paged<Waiting>,
    held_deletions: HeldTotal,
    /// The label by which clusters are grouped. It is empty if they are not.
    by: String,
    /// The labels that clusters have.
    label_keys: Vec<String>,
    groups: Vec<ClusterGroup>,
    /// The owners, the worst first.
    matrix: Paged<MatrixRow>,
    /// Whether the user may list WorkloadClusters. Otherwise only the clusters of the user's owners are counted.
    lists_clusters: bool,
}

#[derive(Serialize, JsonSchema)]
struct MatrixRow {
    owner: OwnerRow,
    /// The owner's clusters in each of the groups.
    cells: Vec<Tally>,
}

fn label_keys(visit: &Visit) -> Vec<String> {
    let keys = visit
        .fleet()
        .label_keys
        .iter()
        .filter(|(key, _)| visit.lists_clusters && *key != label::CLUSTER_NAME);
    let mut keys = Vec::from_iter(keys);
    keys.sort_by_key(|(key, count)| {
        (USUAL_KEYS.iter().position(|usual| usual == key).unwrap_or(usize::MAX), Reverse(**count))
    });
    keys.into_iter().take(MAX_LABEL_KEYS).map(|(key, _)| key.clone()).collect()
}

impl Screen for Overview {
    const PATH: &str = "/";
    const API_PATH: &str = "/overview";
    const TEMPLATE: &str = "fleet.html";
    const SECTION: &str = "Fleet";
    type Page = OverviewPage;

    async fn load(self, visit: &Visit) -> Result<OverviewPage, Refusal> {
        let label_keys = label_keys(visit);
        let by = match self.by.filter(|_| visit.lists_clusters) {
            Some(key) if !is_label_key(&key) => {
                return Err(Refusal::invalid(format!("{key:?} is no label key")));
            }
            key => key.or(label_keys.first().cloned()).unwrap_or_default(),
        };
        let grouping = visit.grouping(&by);
        let Grouping { groups, positions } = &*grouping;
        let row = |(_, owner): (State, &OwnerEntry)| {
            let mut tallies = vec![Tally::default(); groups.len()];
            for (slot, state) in
                visit.fleet().placement(&owner.id).iter().flat_map(|placement| &placement.cells)
            {
                tallies[positions[*slot]].add(*state);
            }
            MatrixRow { owner: OwnerRow::of(visit, owner), cells: tallies }
        };
        Ok(OverviewPage {
            clusters: groups.iter().map(|group| group.counts).sum(),
            problems: Paged::of(problems(visit), self.problems, NOTICES)
                .map(|problem| Problem::of(visit, problem)),
            waiting: Paged::of(waiting(visit), self.waiting, NOTICES),
            held_deletions: HeldTotal::of(visit),
            matrix: Paged::of(owners_by_state(visit, self.owner.as_deref()), self.page, OWNERS).map(row),
            by,
            label_keys,
            groups: groups.clone(),
            lists_clusters: visit.lists_clusters,
        })
    }
}
