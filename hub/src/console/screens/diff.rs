use std::collections::BTreeSet;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_api::{Right, names::ClusterName};
use spokesync_hub_core::view::{OwnerDetail, OwnerEntry, State};
use spokesync_runtime::abbreviate;

use super::{
    Screen,
    parts::{OwnerRef, Sample},
};
use crate::{
    console::{refusal::Refusal, visit::Visit},
    preview::{Comparison, Forecast, Gravity},
};

/// The most clusters that one comparison renders for or asks.
const MAX_CLUSTERS: usize = 50;
const MAX_DIFF_BYTES: usize = 64 << 10;
const MAX_PAGE_BYTES: usize = 4 << 20;

/// What differs between two revisions of an owner (`from` and `to`), between two of its clusters (`base` and
/// `cluster`), or between what it wants and what its clusters have (neither). Secret values are masked. It needs the
/// right to create Inspections.
#[derive(Deserialize, JsonSchema)]
pub struct Diff {
    /// The owner's ID.
    owner: String,
    /// The number of the earlier revision.
    from: Option<i64>,
    /// The number of the later revision. The default is the newest.
    to: Option<i64>,
    /// The cluster that `cluster` is compared with.
    base: Option<String>,
    /// The only cluster to compare on. Without it, at most 50 are taken.
    cluster: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct DiffPage {
    owner: OwnerRef,
    /// What is compared.
    title: String,
    #[schemars(with = "String")]
    time: Timestamp,
    /// What the comparison leaves out, or could not do.
    notes: Vec<String>,
    /// Clusters with the same differences. The gravest come first.
    groups: Vec<DiffGroup>,
}

#[derive(Serialize, JsonSchema)]
struct DiffGroup {
    clusters: Sample<String>,
    changes: Vec<Difference>,
}

#[derive(Serialize, JsonSchema)]
struct Difference {
    /// The word that `spokesync diff` has for it, such as `gain`, `change` or `lose`.
    verb: &'static str,
    gravity: Gravity,
    object: String,
    note: Option<String>,
    /// A unified diff of the object as YAML.
    diff: String,
}

impl Diff {
    fn comparison(
        &self,
        visit: &Visit,
        owner: &OwnerEntry,
        detail: &OwnerDetail,
    ) -> Result<(Comparison, String), Refusal> {
        let side = |name: &str| {
            let cluster = visit.cluster(name)?;
            let cell = cluster
                .cell(&owner.id)
                .ok_or_else(|| Refusal::invalid(format!("it does not go to {name}")))?;
            Ok::<_, Refusal>((cluster.name.clone(), detail.revision_on(&cluster.name, cell)))
        };
        let cluster = self.cluster.as_deref().map(side).transpose()?;
        match (self.from, &self.base, cluster) {
            (None, None, _) if self.to.is_none() => {
                Ok((Comparison::Live, "What is wanted, against what is live".into()))
            }
            (Some(from), None, _) => {
                let to =
                    self.to.or(detail.history.revisions.first().map(|newest| newest.number)).unwrap_or(from);
                match [from, to].into_iter().find(|number| detail.history.get(*number).is_none()) {
                    Some(missing) => Err(Refusal::not_found(format!("revision {missing}"))),
                    None => Ok((
                        Comparison::Revisions([from, to]),
                        format!("From revision {from} to revision {to}"),
                    )),
                }
            }
            (None, Some(base), Some(cluster)) => {
                let sides = [side(base)?, cluster];
                if let Some((name, _)) =
                    sides.iter().find(|(_, it)| it.is_none() && detail.entry.revision.is_some())
                {
                    return Err(Refusal::conflict(format!("it is not known which revision {name} runs")));
                }
                let title = format!("How {} differs from {base}", sides[1].0);
                Ok((Comparison::Clusters(sides), title))
            }
            _ => Err(Refusal::invalid("give from and to, or base and cluster")),
        }
    }

    /// The clusters to compare on. Those that stand worst come first, and those that are away last.
    fn clusters(&self, visit: &Visit, owner: &OwnerEntry, notes: &mut Vec<String>) -> BTreeSet<ClusterName> {
        let mut cells = Vec::from_iter(visit.cells_of(owner));
        if self.cluster.is_some() {
            cells.retain(|(it, _)| {
                [&self.cluster, &self.base].iter().any(|name| name.as_deref() == Some(it.name.as_str()))
            });
        }
        cells.sort_by_key(|(_, cell)| (cell.state == State::Away, cell.state));
        if cells.len() > MAX_CLUSTERS {
            let total = cells.len();
            notes.push(format!(
                "This covers {MAX_CLUSTERS} of its {total} clusters. `spokesync diff` covers all."
            ));
        }
        cells.into_iter().take(MAX_CLUSTERS).map(|(cluster, _)| cluster.name.clone()).collect()
    }
}

fn caveats(forecast: &Forecast) -> impl Iterator<Item = String> {
    let errors = forecast.errors.values().flatten().map(|error| format!("There is an error: {error}"));
    let unforeseen = forecast
        .unforeseen
        .values()
        .map(|stage| format!("More may differ after {stage}, which reads from a cluster."));
    let unanswered = forecast.unanswered.iter().map(|(reason, clusters)| {
        format!(
            "No answer from {}: {reason}.",
            Vec::from_iter(clusters.iter().map(ClusterName::as_str)).join(", ")
        )
    });
    errors.chain(unforeseen).chain(unanswered).chain(forecast.notes.iter().cloned())
}

impl Screen for Diff {
    const PATH: &str = "/diff";
    const TEMPLATE: &str = "diff.html";
    const SECTION: &str = "Owners";
    /// A comparison fetches and renders, so it is made only when someone asks.
    const REFRESH_SECONDS: u32 = 0;
    type Page = DiffPage;

    async fn load(self, visit: &Visit) -> Result<DiffPage, Refusal> {
        let owner = visit.owner(&self.owner)?;
        let home = visit.home(Right::Objects, Some(owner)).await?;
        let (comparison, title) = self.comparison(visit, owner, &visit.owner_detail(owner).await?)?;
        let mut notes = Vec::new();
        let clusters = self.clusters(visit, owner, &mut notes);
        if matches!(comparison, Comparison::Clusters(_)) {
            notes.push(
                "This compares what each cluster's revision gives with the labels that the cluster has now. It asks no \
                 cluster, so it shows no drift, and nothing that charts look up or generate. To see those, compare with live."
                    .into(),
            );
        }
        let mut reach = visit.reach(home, None).await?;
        reach.targets.retain(|name, _| clusters.contains(name));
        if reach.targets.is_empty() {
            return Err(Refusal::conflict(
                "it has no cluster in your reach, so there is nothing to compare on",
            ));
        }
        tracing::info!(user = visit.user.username, owner = %owner.id, title, "comparing from the console");
        let forecast = visit
            .console
            .previewer
            .compare(reach, owner.id.clone(), comparison)
            .await
            .map_err(Refusal::conflict)?;
        notes.extend(caveats(&forecast));

        let mut room = MAX_PAGE_BYTES;
        let mut groups = Vec::new();
        for group in forecast.groups {
            let changes = group.changes.into_iter().map(|change| {
                let (verb, gravity) = change.effect.verb();
                let diff = abbreviate(&change.diff, MAX_DIFF_BYTES.min(room));
                room = room.saturating_sub(diff.len());
                Difference { verb, gravity, object: change.object, note: change.note, diff }
            });
            let clusters = group.clusters.iter().map(ClusterName::to_string).collect();
            groups.push(DiffGroup { clusters, changes: changes.collect() });
        }
        Ok(DiffPage { owner: OwnerRef::of(owner), title, time: Timestamp::now(), notes, groups })
    }
}
