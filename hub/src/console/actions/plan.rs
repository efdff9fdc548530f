//! What each action would do, in words and as writes. An error says why the action makes no sense now.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use spokesync_api::{
    Approval, ApprovalSpec, AwaitedApproval, Delivery, OwnerName, Revision, Steer, WorkloadCluster,
};
use spokesync_hub_core::view::{ClusterDetail, HeldOn, OwnerDetail, State, SupplierEntry};
use spokesync_proto::Digest;
use spokesync_runtime::{Name, ResourceType, count};

use crate::console::{access::Permission, census::Tally};

/// How many clusters the plan of a confirmation names.
const NAMED_CLUSTERS: usize = 20;

/// `pause` and `resume` are for a rollout, and `suspend` and `unsuspend` for a Delivery, a Source or a cluster.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Approve,
    Pause,
    Resume,
    Retry,
    Undo,
    Reconcile,
    Suspend,
    Unsuspend,
    Confirm,
}

impl Verb {
    pub const ALL: [Self; 9] = [
        Self::Approve,
        Self::Pause,
        Self::Resume,
        Self::Retry,
        Self::Undo,
        Self::Reconcile,
        Self::Suspend,
        Self::Unsuspend,
        Self::Confirm,
    ];
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// The action, as a question.
    title: String,
    /// What it will do, in sentences.
    effects: Vec<String>,
    /// The revision that clusters will get, for an approval or an undo.
    revision: Option<Revision>,
    /// The revision that they have now, to compare it with.
    compared_with: Option<i64>,
    /// Whether it deletes objects.
    is_grave: bool,
    /// Stands for all that the plan was made from. A POST must bring it.
    pub basis: String,
    /// The path of the page that shows the result.
    pub back: String,
    #[serde(skip)]
    pub(super) steps: Vec<Step>,
}

#[derive(Clone)]
pub(super) struct Step {
    pub resource: ResourceType,
    pub name: Name,
    pub uid: String,
    pub operation: Operation,
    /// What is recorded after the user's name, such as `paused the rollout`.
    pub deed: String,
}

#[derive(Clone, Debug)]
pub(super) enum Operation {
    Steer(Steer),
    Reconcile,
    Undo(i64),
    /// Its approver is yet to be filled in.
    Approve(ApprovalSpec),
}

impl Step {
    /// The namespace of an Approval for the object.
    pub fn home<'a>(&'a self, hub_namespace: &'a str) -> &'a str {
        if self.name.namespace.is_empty() { hub_namespace } else { &self.name.namespace }
    }
}

impl Plan {
    /// `state` is all else that the user has been shown, and whose change must void the plan.
    fn sealed(self, steps: Vec<Step>, state: serde_json::Value) -> Self {
        let writes = Vec::from_iter(steps.iter().map(|step| format!("{} {:?}", step.uid, step.operation)));
        Self { basis: Digest::of(json!([writes, state]).to_string()).to_string(), steps, ..self }
    }

    /// The rights that the user would need to do the same with the command line.
    pub fn permissions(&self, hub_namespace: &str) -> Vec<Permission> {
        let of_step = |step: &Step| match step.operation {
            Operation::Approve(_) => vec![
                Permission::on("approve", &step.resource, &step.name),
                Permission::in_namespace("create", &ResourceType::of::<Approval>(), step.home(hub_namespace)),
            ],
            _ => vec![Permission::on("patch", &step.resource, &step.name)],
        };
        self.steps.iter().flat_map(of_step).collect()
    }
}

/// What a verb does to one object: the plan's words, the write, and what is recorded.
struct Outline {
    title: String,
    effects: Vec<String>,
    operation: Operation,
    deed: String,
}

impl Outline {
    fn new(title: String, effects: &[&str], operation: Operation, deed: &str) -> Self {
        Self {
            title,
            effects: effects.iter().map(|&effect| effect.into()).collect(),
            operation,
            deed: deed.into(),
        }
    }

    fn into_plan(
        self,
        (resource, name, uid): (&ResourceType, &Name, &str),
        back: String,
        state: serde_json::Value,
    ) -> Plan {
        let Self { title, effects, operation, deed } = self;
        let step = Step { resource: resource.clone(), name: name.clone(), uid: uid.into(), operation, deed };
        Plan { title, effects, back, ..Plan::default() }.sealed(vec![step], state)
    }
}

/// `to` is the revision that an undo is to go back to, and `tally` counts the owner's clusters.
pub fn for_owner(verb: Verb, to: Option<i64>, owner: &OwnerDetail, tally: Tally) -> Result<Plan, String> {
    let entry = &owner.entry;
    let title = format!("{} {}", entry.resource.kind, entry.name.name);
    let clusters = count(tally.total(), "cluster");
    let is_a_delivery = entry.resource == ResourceType::of::<Delivery>();
    let is_an_instance = entry.id.as_delivery().is_some() && !is_a_delivery;
    let rollout = owner.rollout.as_ref().filter(|_| owner.rollout_spec.is_some());
    let is_paused = owner.rollout_spec.as_ref().map(|spec| spec.paused).filter(|_| !is_an_instance);
    let sum = |of: fn(&spokesync_api::StepProgress) -> i64| {
        count(rollout.iter().flat_map(|rollout| &rollout.steps).map(of).sum::<i64>(), "cluster")
    };
    let mut revisions = (None, None);
    let outline = match verb {
        Verb::Approve => {
            let awaited = rollout.and_then(|rollout| rollout.awaiting.as_ref());
            let AwaitedApproval { step, revision: number } =
                awaited.ok_or(format!("{title} awaits no approval"))?;
            // An undecided rollout still names the revision that waited before an edit or an undo.
            let revision = owner.history.in_effect().filter(|it| it.number == *number).ok_or(format!(
                "revision {number} has been replaced, and the rollout has yet to go on with another"
            ))?;
            let others = owner.history.revisions.iter().filter(|it| it.number != *number && it.clusters > 0);
            revisions = (Some(revision), others.max_by_key(|it| it.clusters).map(|it| it.number));
            let mut steps = rollout.iter().flat_map(|rollout| &rollout.steps);
            let waiting = count(steps.find(|it| it.name == *step).map_or(0, |it| it.clusters), "cluster");
            let name = OwnerName {
                group: entry.resource.group.clone(),
                resource: entry.resource.plural.clone(),
                name: entry.name.name.clone(),
            };
            let digest = revision.digest.clone();
            Outline::new(
                format!("Approve revision {number} of {title} for the step {step}?"),
                &[
                    &format!(
                        "The step's {waiting} will get revision {number}, and so will later steps that need no approval."
                    ),
                    "The approval counts for this revision only. It is kept in the history, with your name.",
                ],
                Operation::Approve(ApprovalSpec {
                    owner: name,
                    revision: *number,
                    digest,
                    step: step.clone(),
                    approver: String::new(),
                }),
                &format!("approved revision {number} for the step {step}"),
            )
        }
        Verb::Pause if is_paused == Some(false) => Outline::new(
            format!("Pause the rollout of {title}?"),
            &[
                &format!(
                    "No further cluster will get a new revision. Waiting for their turn now: {}.",
                    sum(|it| it.waiting)
                ),
                "Clusters that are updating go on. Edits during the pause go out later as one revision.",
            ],
            Operation::Steer(Steer::Pause(true)),
            "paused the rollout",
        ),
        Verb::Resume if is_paused == Some(true) => Outline::new(
            format!("Resume the rollout of {title}?"),
            &[&format!(
                "The rollout will go on, with all edits since the pause. Waiting for their turn now: {}.",
                sum(|it| it.waiting)
            )],
            Operation::Steer(Steer::Pause(false)),
            "resumed the rollout",
        ),
        Verb::Pause | Verb::Resume if is_an_instance => {
            return Err("an instance's rollout is paused in its Facade".into());
        }
        Verb::Pause => return Err(format!("{title} has no rollout, or it is paused already")),
        Verb::Resume => return Err(format!("{title} has no rollout that is paused")),
        Verb::Retry if rollout.is_some_and(|rollout| rollout.failed > 0) => Outline::new(
            format!("Retry the rollout of {title}?"),
            &[&format!(
                "The same revision will be tried again on the {} where it has failed. If it succeeds there, the rollout goes on.",
                sum(|it| it.failed)
            )],
            Operation::Reconcile,
            "retried the rollout",
        ),
        Verb::Retry => return Err(format!("nothing has failed in a rollout of {title}")),
        Verb::Undo if owner.is_suspended || owner.is_a_dry_run => {
            return Err(format!("{title} has suspend or dryRun; remove that first"));
        }
        Verb::Undo => {
            let newest = owner.history.revisions.first().ok_or(format!("{title} has no history"))?;
            let target = owner.undo_target(to)?;
            let number = target.unwrap_or(newest.number);
            if entry.revision == Some(number) {
                return Err(format!("revision {number} is in effect already"));
            }
            revisions = (owner.history.get(number), entry.revision);
            let steps = owner.rollout_spec.iter().flat_map(|spec| &spec.steps);
            let mut gates = steps.filter(|step| step.approval.is_some());
            let unapproved = gates.find(|step| revisions.0.is_none_or(|it| !it.is_approved_for(&step.name)));
            let reach = match unapproved {
                Some(step) => format!(
                    "Only the clusters before the step {} will get revision {number} now. The others keep what they have \
                     until someone approves it for that step.",
                    step.name
                ),
                None if target.is_some() => format!("Its {clusters} will get revision {number} at once."),
                None => {
                    format!("Its {clusters} will get revision {number}, as a new revision would reach them.")
                }
            };
            let lasting = if target.is_some() {
                "The undo holds until its inputs change, as with the next commit."
            } else {
                "That ends the undo."
            };
            Outline::new(
                format!("{} {title} to revision {number}?", if target.is_some() { "Undo" } else { "Return" }),
                &[&reach, "Objects that this revision lacks are pruned.", lasting],
                Operation::Undo(number),
                &format!("went to revision {number}"),
            )
        }
        Verb::Reconcile if entry.id.as_delivery().is_some() && !owner.is_suspended => Outline::new(
            format!("Reconcile {title}?"),
            &[
                &format!(
                    "Its Sources will be fetched now, and it will be rendered again. Any change goes to its {clusters}."
                ),
                "What has failed is tried again, a rollout too.",
            ],
            Operation::Reconcile,
            "asked for a reconciliation",
        ),
        Verb::Reconcile => {
            return Err("only a Delivery or an instance that is not suspended can be reconciled".into());
        }
        Verb::Suspend if is_a_delivery && !owner.is_suspended => Outline::new(
            format!("Suspend {title}?"),
            &[&format!(
                "Its {clusters} will keep what they have. They get no change, and drift is not repaired, until it is resumed."
            )],
            Operation::Steer(Steer::Suspend(true)),
            "suspended it",
        ),
        Verb::Unsuspend if is_a_delivery && owner.is_suspended => Outline::new(
            format!("Resume {title}?"),
            &[&format!(
                "Its {clusters} will get all changes since it was suspended, and drift is repaired again."
            )],
            Operation::Steer(Steer::Suspend(false)),
            "resumed it",
        ),
        Verb::Suspend => return Err("only a Delivery that is not suspended can be suspended".into()),
        Verb::Unsuspend => return Err(format!("{title} is no Delivery that is suspended")),
        Verb::Confirm => return Err("deletions are confirmed for clusters".into()),
    };
    let newest = owner.history.revisions.first().map(|revision| &revision.digest);
    let state = json!([owner.generation, entry.revision, newest]);
    let plan =
        outline.into_plan((&entry.resource, &entry.name, &owner.uid), format!("/owners/{}", entry.id), state);
    Ok(Plan { revision: revisions.0.cloned(), compared_with: revisions.1, ..plan })
}

pub fn for_source(verb: Verb, source: &SupplierEntry) -> Result<Plan, String> {
    let title = format!("Source {}", source.name.name);
    let outline = match (verb, source.state == State::Suspended) {
        (Verb::Reconcile, false) => Outline::new(
            format!("Fetch {title} now?"),
            &[
                "If it has changed, all that use it will be rendered again, and their clusters get the result.",
            ],
            Operation::Reconcile,
            "asked for a fetch",
        ),
        (Verb::Suspend, false) => Outline::new(
            format!("Suspend {title}?"),
            &["It will stay at its present revision, and all that use it go on with that."],
            Operation::Steer(Steer::Suspend(true)),
            "suspended it",
        ),
        (Verb::Unsuspend, true) => Outline::new(
            format!("Resume {title}?"),
            &["It will be fetched again, and all changes since it was suspended go to clusters."],
            Operation::Steer(Steer::Suspend(false)),
            "resumed it",
        ),
        _ => return Err(format!("that cannot be done with {title} as it stands")),
    };
    let object = (&source.kind.resource(), &source.name, source.uid.as_str());
    Ok(outline.into_plan(object, "/sources".into(), json!(source.generation)))
}

pub fn for_cluster(verb: Verb, name: &str, cluster: &ClusterDetail) -> Result<Plan, String> {
    let outline = match (verb, cluster.is_suspended) {
        (Verb::Suspend, false) => Outline::new(
            format!("Suspend the cluster {name}?"),
            &[
                "Its agent will write nothing: no change, no repair of drift and no deletion. What runs there keeps running.",
            ],
            Operation::Steer(Steer::Suspend(true)),
            "suspended it",
        ),
        (Verb::Unsuspend, true) => Outline::new(
            format!("Resume the cluster {name}?"),
            &["It will get all changes and deletions since it was suspended, and drift is repaired again."],
            Operation::Steer(Steer::Suspend(false)),
            "resumed it",
        ),
        _ => return Err(format!("that cannot be done with the cluster {name} as it stands")),
    };
    let object = (&ResourceType::of::<WorkloadCluster>(), &Name::global(name), cluster.uid.as_str());
    Ok(outline.into_plan(object, format!("/clusters/{name}"), json!(cluster.generation)))
}

pub fn for_deletions(mut clusters: Vec<HeldOn>) -> Result<Plan, String> {
    // A cluster that is away has yet to say which objects it would lose.
    clusters.retain(|cluster| !cluster.held.id.is_empty());
    if clusters.is_empty() {
        return Err("there is nothing to confirm".into());
    }
    let total = clusters.iter().fold(0, |sum: i64, cluster| sum.saturating_add(cluster.held.count));
    let describe = |HeldOn { cluster, held, causes, .. }: &HeldOn| {
        let causes = String::from_iter(causes.iter().map(|(cause, _)| format!("; {cause}")));
        format!("{cluster} will lose {}{causes}.", count(held.count, "object"))
    };
    let mut effects = Vec::from_iter(clusters.iter().take(NAMED_CLUSTERS).map(describe));
    if let more @ 1.. = clusters.len().saturating_sub(NAMED_CLUSTERS) {
        effects.push(format!("So will {}.", count(more, "more cluster")));
    }
    effects.push("This cannot be undone. A cluster whose list changes meanwhile stays held.".into());
    let title = format!("Delete {} from {}?", count(total, "object"), count(clusters.len(), "cluster"));
    let step = |HeldOn { cluster, uid, held, .. }| Step {
        resource: ResourceType::of::<WorkloadCluster>(),
        name: Name::global(cluster.as_str()),
        uid,
        deed: format!("confirmed the deletion of {}", count(held.count, "object")),
        operation: Operation::Steer(Steer::Confirm(held.id)),
    };
    let plan = Plan { title, effects, is_grave: true, back: "/deletions".into(), ..Plan::default() };
    Ok(plan.sealed(clusters.into_iter().map(step).collect(), json!(null)))
}
