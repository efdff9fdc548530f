use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_api::{
    Admission, AdmissionPhase, ComponentStatus, Condition, Revision, RolloutSpec, RolloutStatus,
};
use spokesync_hub_core::view::{Cause, Cell, ClusterEntry, OwnerDetail, OwnerEntry, State};
use spokesync_proto::Digest;

use super::{
    Screen,
    parts::{OwnerRow, Paged, Sample},
};
use crate::console::{
    actions::{self, Verb},
    refusal::Refusal,
    visit::Visit,
};

const GROUPS: usize = 20;
const MAX_ADMISSIONS: usize = 20;

/// One owner: its clusters in groups by what they run, its rollout, and its history.
#[derive(Deserialize, JsonSchema)]
pub struct Owner {
    /// The owner's ID.
    owner: String,
    /// The page of its groups.
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OwnerPage {
    #[serde(flatten)]
    owner: OwnerRow,
    conditions: Vec<Condition>,
    /// A policy's errors on the hub.
    errors: Vec<String>,
    components: Vec<ComponentStatus>,
    /// The largest group, with which the others are compared.
    usual: Option<RunningGroup>,
    /// All other groups, the worst first.
    groups: Paged<RunningGroup>,
    /// Of its `admissions`, it has the first 20 that have failed or are under way.
    rollout: Option<RolloutStatus>,
    rollout_spec: Option<RolloutSpec>,
    /// The newest first.
    history: Vec<Revision>,
    /// Says that an undo is in force, if one is.
    undo: Option<String>,
    /// The revisions that an undo can go to.
    undo_targets: Vec<i64>,
    /// What can be done now, and the user may do.
    actions: Vec<Verb>,
    /// Whether the user may see its objects on clusters.
    may_look: bool,
    /// The same for its diffs, of which a suspended owner has none.
    may_compare: bool,
}

/// Clusters that run the same, and stand the same.
#[derive(Serialize, JsonSchema)]
struct RunningGroup {
    /// The parameter `group` of `/clusters` that lists them.
    id: String,
    /// The number of the revision that they run, if it is known.
    revision: Option<i64>,
    /// The revisions of the Sources, charts and Packages that they run.
    version: String,
    state: State,
    cause: Option<Cause>,
    clusters: Sample<String>,
    /// How many different contents they have. Templates and generated values make more than one.
    contents: usize,
}

type GroupKey<'a> = (State, Option<i64>, &'a str, Option<&'a Cause>);

fn group_key<'a>(owner: &OwnerDetail, cluster: &ClusterEntry, cell: &'a Cell) -> GroupKey<'a> {
    (cell.state, owner.revision_on(&cluster.name, cell), &cell.version, cell.cause.as_deref())
}

fn id_of(key: GroupKey<'_>) -> String {
    format!("{:.16}", Digest::of(format!("{key:?}")).to_string())
}

pub fn group_id(owner: &OwnerDetail, cluster: &ClusterEntry, cell: &Cell) -> String {
    id_of(group_key(owner, cluster, cell))
}

/// The largest group, and a page of the others.
fn groups(
    visit: &Visit,
    (owner, detail): (&OwnerEntry, &OwnerDetail),
    page: Option<usize>,
) -> (Option<RunningGroup>, Paged<RunningGroup>) {
    let mut all = BTreeMap::<_, (Sample<String>, HashSet<_>)>::new();
    for (cluster, cell) in visit.cells_of(owner) {
        let (clusters, contents) = all.entry(group_key(detail, cluster, cell)).or_default();
        clusters.add(|| cluster.name.to_string());
        contents.extend(cell.content);
    }
    let largest = all.iter().max_by_key(|(_, (clusters, _))| clusters.count).map(|(key, _)| *key);
    let usual = largest.and_then(|key| all.remove_entry(&key));
    let mut others = Vec::from_iter(all);
    others.sort_by_key(|((state, ..), (clusters, _))| (*state, Reverse(clusters.count)));
    let group = |(key, (clusters, contents)): (GroupKey<'_>, (_, HashSet<_>))| {
        let (state, revision, version, cause) = key;
        let (version, cause) = (version.into(), cause.cloned());
        RunningGroup { id: id_of(key), revision, version, state, cause, clusters, contents: contents.len() }
    };
    (usual.map(group), Paged::of(others, page, GROUPS).map(group))
}

fn notable(mut admissions: Vec<Admission>) -> Vec<Admission> {
    admissions
        .retain(|admission| admission.phase != AdmissionPhase::Succeeded || !admission.checks.is_empty());
    admissions.sort_by_key(|admission| admission.phase != AdmissionPhase::Failed);
    admissions.truncate(MAX_ADMISSIONS);
    admissions
}

impl Screen for Owner {
    const PATH: &str = "/owners/{*owner}";
    const TEMPLATE: &str = "owner.html";
    const SECTION: &str = "Owners";
    type Page = OwnerPage;

    async fn load(self, visit: &Visit) -> Result<OwnerPage, Refusal> {
        let owner = visit.owner(&self.owner)?;
        let detail = visit.owner_detail(owner).await?;
        let plan = |verb, to| actions::for_owner(verb, to, &detail, visit.fleet().tally(&owner.id));
        let numbers = detail.history.revisions.iter().map(|revision| revision.number);
        let mut undo_targets =
            Vec::from_iter(numbers.filter(|number| plan(Verb::Undo, Some(*number)).is_ok()));
        if let Some(any) = undo_targets.first().copied()
            && actions::offered(visit, |_| plan(Verb::Undo, Some(any))).await?.is_empty()
        {
            undo_targets.clear();
        }
        let actions = actions::offered(visit, |verb| plan(verb, None)).await?;
        let may_look = visit.may_look_at(owner).await;
        let may_compare = may_look && !detail.is_suspended;
        let (usual, groups) = groups(visit, (owner, &detail), self.page);
        let OwnerDetail { entry, conditions, errors, components, history, rollout, rollout_spec, .. } =
            detail;
        let rollout = rollout.filter(|_| rollout_spec.is_some());
        Ok(OwnerPage {
            owner: OwnerRow::of(visit, &entry),
            conditions,
            errors,
            components,
            usual,
            groups,
            rollout: rollout.map(|it| RolloutStatus {
                admissions: notable(it.admissions),
                newcomers: Vec::new(),
                ..it
            }),
            // An instance's rollout is that of its Facade.
            rollout_spec: rollout_spec.filter(|_| visit.sees_spec_of(owner)),
            history: history.revisions,
            undo: entry.undo,
            undo_targets,
            may_look,
            may_compare,
            actions,
        })
    }
}
