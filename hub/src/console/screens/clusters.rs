use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_hub_core::{
    model::Selector,
    view::{ClusterEntry, State},
};
use spokesync_render::render::parse_selector;

use super::{
    Screen,
    owner::group_id,
    parts::{ClusterRow, OwnerRef, Paged, ROWS, cluster_has},
    problems::{id_of, problems_on},
};
use crate::console::{census::Tally, refusal::Refusal, visit::Visit};

/// The clusters, the worst first.
#[derive(Deserialize, JsonSchema)]
pub struct Clusters {
    /// Text in the cluster's name, or one of its labels.
    q: Option<String>,
    /// A label selector, such as `env=prod,region!=eu`.
    selector: Option<String>,
    state: Option<State>,
    /// The ID of an owner. Only its clusters are listed, and each state is that of the owner there.
    owner: Option<String>,
    /// With `owner`: the `id` of one of that owner's groups.
    group: Option<String>,
    /// The `id` of a problem in the overview.
    cause: Option<String>,
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct ClustersPage {
    owner: Option<OwnerRef>,
    /// The clusters that match all but `state`.
    counts: Tally,
    clusters: Paged<ClusterRow>,
}

fn compile(text: Option<&str>) -> Result<Vec<Selector>, Refusal> {
    let invalid = |cause: String| Refusal::invalid(format!("the selector is not valid: {cause}"));
    let selector = text.map(parse_selector).transpose().map_err(|error| invalid(error.to_string()))?;
    let mut errors = Vec::new();
    let compiled = Selector::compile_all(selector.as_slice(), "selector", &mut errors);
    errors.pop().map_or(Ok(compiled), |error| Err(invalid(error)))
}

impl Screen for Clusters {
    const PATH: &str = "/clusters";
    const TEMPLATE: &str = "clusters.html";
    const SECTION: &str = "Clusters";
    type Page = ClustersPage;

    async fn load(self, visit: &Visit) -> Result<ClustersPage, Refusal> {
        let selectors = compile(self.selector.as_deref())?;
        let owner = self.owner.as_deref().map(|id| visit.owner(id)).transpose()?;
        let mut clusters: Vec<(State, &ClusterEntry)> = match (owner, &self.group) {
            (Some(owner), Some(group)) => {
                let detail = visit.owner_detail(owner).await?;
                let cells = visit
                    .cells_of(owner)
                    .filter(|(cluster, cell)| group_id(&detail, cluster, cell) == *group);
                cells.map(|(cluster, cell)| (cell.state, cluster)).collect()
            }
            (Some(owner), None) => {
                visit.cells_of(owner).map(|(cluster, cell)| (cell.state, cluster)).collect()
            }
            (None, _) => visit.clusters().map(|(_, cluster)| (visit.state_of(cluster), cluster)).collect(),
        };
        let text = self.q.map(|text| text.to_lowercase());
        clusters.retain(|(_, cluster)| {
            selectors.iter().all(|selector| selector.matches(visit.labels(cluster)))
                && text.as_ref().is_none_or(|text| cluster_has(visit, cluster, text))
                && self
                    .cause
                    .as_ref()
                    .is_none_or(|id| problems_on(visit, cluster).any(|(key, _)| id_of(key) == *id))
        });
        let counts = clusters.iter().map(|(state, _)| *state).collect();
        clusters.retain(|(state, _)| self.state.is_none_or(|wanted| wanted == *state));
        clusters.sort_by_key(|(state, _)| *state);
        let row = |(_, cluster): (State, &ClusterEntry)| {
            let mut row = ClusterRow::of(visit, cluster);
            if let Some(cell) =
                owner.and_then(|owner| cluster.cell(&owner.id)).filter(|it| it.state != State::Away)
            {
                row.state = cell.state;
                row.cause = cell.cause.as_deref().cloned();
            }
            row
        };
        let clusters = Paged::of(clusters, self.page, ROWS).map(row);
        Ok(ClustersPage { owner: owner.map(OwnerRef::of), counts, clusters })
    }
}
