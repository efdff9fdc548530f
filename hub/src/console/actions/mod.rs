//! All that the console writes. A GET shows an action's plan. A POST makes the plan again, and carries it out only if it
//! is still the plan that was shown.

mod plan;

use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use spokesync_api::{Approval, ApprovalSpec, History, Steer, UndoRequest, names::annotation};
use spokesync_hub_core::model::ControlKind;
use spokesync_runtime::{ApiError, Event, Kube, Name, Patch, ResourceType};
use tokio::time::{sleep, timeout};

use self::plan::{Operation, Step};
pub use self::plan::{Plan, Verb, for_cluster, for_owner, for_source};
use super::{refusal::Refusal, visit::Visit};

/// How long the hub may take to answer an approval or an undo. A proxy usually waits a minute.
const PATIENCE: Duration = Duration::from_secs(45);
const WRITES_AT_A_TIME: usize = 8;

/// What an action would do. Name one of `owner`, `source` and `cluster`, or none to confirm all held deletions.
#[derive(Deserialize, JsonSchema)]
pub struct ActionRequest {
    action: Verb,
    /// The owner's ID.
    owner: Option<String>,
    /// A Source, as `namespace/name`.
    source: Option<String>,
    /// The cluster's name.
    cluster: Option<String>,
    /// For an undo: the revision to go back to. Without it, the hub chooses.
    to: Option<i64>,
    /// The `basis` of the plan that was shown.
    basis: Option<String>,
}

impl ActionRequest {
    async fn plan(&self, visit: &Visit) -> Result<Plan, Refusal> {
        let plan = match (&self.owner, &self.source, &self.cluster) {
            (Some(id), None, None) => {
                let owner = visit.owner(id)?;
                let detail = visit.owner_detail(owner).await?;
                plan::for_owner(self.action, self.to, &detail, visit.fleet().tally(&owner.id))
            }
            (None, Some(key), None) => {
                let mut sources = visit.suppliers().filter(|supplier| supplier.kind == ControlKind::Sources);
                let source = sources.find(|source| source.name.to_string() == *key);
                plan::for_source(
                    self.action,
                    source.ok_or_else(|| Refusal::not_found(format!("Source {key}")))?,
                )
            }
            (None, None, _) if !visit.lists_clusters => {
                return Err(Refusal::forbidden("this needs the right to list workloadclusters"));
            }
            (None, None, name) if self.action == Verb::Confirm => {
                let named = name.as_deref().map(|name| visit.cluster(name)).transpose()?;
                let all = || visit.clusters().map(|(_, cluster)| cluster).collect();
                plan::for_deletions(
                    visit.held_deletions(named.map_or_else(all, |cluster| vec![cluster])).await?,
                )
            }
            (None, None, Some(name)) => {
                let cluster = visit.cluster(name)?.name.clone();
                let detail = visit.ask(move |view| view.cluster_detail(&cluster)).await?;
                plan::for_cluster(
                    self.action,
                    name,
                    &detail.ok_or_else(|| Refusal::not_found(format!("cluster {name}")))?,
                )
            }
            _ => return Err(Refusal::invalid("name one owner, source or cluster")),
        };
        plan.map_err(Refusal::conflict)
    }
}

/// The plan, if the user may carry it out.
pub async fn propose(request: ActionRequest, visit: &Visit) -> Result<Plan, Refusal> {
    let plan = request.plan(visit).await?;
    let lacking =
        visit.console.rights.lacking(&visit.user, plan.permissions(&visit.console.namespace)).await?;
    lacking.first().map_or(Ok(plan), |permission| Err(visit.lacks(permission)))
}

/// The verbs that make sense now, by `plan_for`, and that the user has the rights for.
pub async fn offered(
    visit: &Visit,
    plan_for: impl Fn(Verb) -> Result<Plan, String>,
) -> Result<Vec<Verb>, Refusal> {
    let plans = Verb::ALL.into_iter().filter_map(|verb| Some((verb, plan_for(verb).ok()?)));
    let needs = Vec::from_iter(plans.map(|(verb, plan)| (verb, plan.permissions(&visit.console.namespace))));
    let all = needs.iter().flat_map(|(_, permissions)| permissions.clone()).collect();
    let lacking = visit.console.rights.lacking(&visit.user, all).await?;
    let allowed =
        needs.into_iter().filter(|(_, permissions)| permissions.iter().all(|it| !lacking.contains(it)));
    Ok(allowed.map(|(verb, _)| verb).collect())
}

/// Carries out the action with the hub's own rights, once the API server has said that the user may do the same.
pub async fn perform(request: ActionRequest, visit: &Visit) -> Result<Plan, Refusal> {
    let plan = request.plan(visit).await?;
    let reviews = stream::iter(plan.permissions(&visit.console.namespace)).map(|permission| async move {
        let is_allowed = visit.console.rights.review(&visit.user, &permission).await?;
        if is_allowed { Ok(()) } else { Err(visit.lacks(&permission)) }
    });
    reviews.buffered(WRITES_AT_A_TIME).try_collect::<()>().boxed().await?;
    if request.basis.as_ref() != Some(&plan.basis) {
        return Err(Refusal::conflict(
            "nothing was done, as things have changed since the plan was shown; look again",
        ));
    }
    let writes = stream::iter(plan.steps.clone()).map(|step| carry_out(step, visit));
    writes.buffered(WRITES_AT_A_TIME).try_collect::<()>().boxed().await?;
    Ok(plan)
}

async fn carry_out(step: Step, visit: &Visit) -> Result<(), Refusal> {
    let (kube, user) = (&visit.console.kube, visit.user.username.as_str());
    // Logged first, as the write may go through although its request ends.
    tracing::info!(user, kind = step.resource.kind, name = %step.name, deed = step.deed, "acting from the console");
    match &step.operation {
        Operation::Steer(steer) => step.steer(kube, steer).await?,
        Operation::Reconcile => step.steer(kube, &Steer::Reconcile(Timestamp::now().to_string())).await?,
        Operation::Undo(to) => undo(&step, *to, kube).await?,
        Operation::Approve(spec) => {
            let spec = ApprovalSpec { approver: user.into(), ..spec.clone() };
            approve(spec, step.home(&visit.console.namespace), kube).await?;
        }
    }
    let Step { resource, name, uid, deed, .. } = step;
    let message = format!("{user} {deed}");
    Event { resource, name, uid, is_warning: false, reason: "ConsoleAction".into(), message }
        .record(kube)
        .await;
    Ok(())
}

fn refused(error: ApiError) -> Refusal {
    if error.is_lasting() {
        Refusal::conflict(format!("the API server refuses: {error}"))
    } else {
        error.into()
    }
}

impl Step {
    async fn steer(&self, kube: &Kube, steer: &Steer) -> Result<(), Refusal> {
        let mut patch = steer.patch();
        // The API server refuses the patch if another object has taken the name.
        patch["metadata"]["uid"] = json!(self.uid);
        kube.patch(&self.resource, &self.name, Patch::Merge(patch)).await.map(drop).map_err(refused)
    }
}

/// Reads an object until `refusal_in` finds the hub's answer in its status. An empty answer is a success.
async fn answer(
    kube: &Kube,
    (resource, name): (&ResourceType, &Name),
    refusal_in: impl Fn(&serde_json::Value) -> Option<String>,
) -> Result<(), Refusal> {
    let wait = async {
        loop {
            let object = kube
                .get(resource, name)
                .await?
                .ok_or_else(|| Refusal::conflict(format!("{name} has gone")))?;
            match refusal_in(&object.decode::<serde_json::Value>().unwrap_or_default()["status"]) {
                Some(refusal) if refusal.is_empty() => return Ok(()),
                Some(refusal) => return Err(Refusal::conflict(refusal)),
                None => sleep(Duration::from_millis(200)).await,
            }
        }
    };
    timeout(PATIENCE, wait)
        .await
        .unwrap_or(Err(Refusal::unavailable("the hub has not answered in time; see the history")))
}

async fn undo(step: &Step, to: i64, kube: &Kube) -> Result<(), Refusal> {
    let request = json!(UndoRequest { at: Timestamp::now().to_string(), to: Some(to) }).to_string();
    step.steer(kube, &Steer::Undo(Some(request.clone()))).await?;
    let handled = |status: &serde_json::Value| {
        let handled = History::deserialize(status).ok()?.last_handled_undo?;
        (handled.request == request).then_some(handled.refusal)
    };
    let result = answer(kube, (&step.resource, &step.name), handled).await;
    if result.is_err() {
        // A request that stayed would undo whatever is newest when the hub gets to it.
        drop(step.steer(kube, &Steer::Undo(None)).await);
    }
    result
}

async fn approve(spec: ApprovalSpec, namespace: &str, kube: &Kube) -> Result<(), Refusal> {
    let approvals = ResourceType::of::<Approval>();
    let mut approval = spec.into_object();
    approval.metadata.annotations = Some([(annotation::RELAYED_BY.into(), "console".into())].into());
    let created = kube.create(&approvals, namespace, &approval).await.map_err(refused)?;
    let refusal = |status: &serde_json::Value| {
        status.is_object().then(|| status["refusal"].as_str().unwrap_or_default().to_owned())
    };
    answer(kube, (&approvals, &created.name), refusal).await
}
