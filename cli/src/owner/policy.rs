//! Reads the status of a policy, or of a hand-made Binding.

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use spokesync_api::{
    Binding, BindingPolicy, BindingStatus, Condition, Reason, RolloutState, RolloutStatus, Summary,
    names::ClusterName,
};
use spokesync_hub_core::view::View;
use spokesync_runtime::{Kube, Name, ResourceType};

use super::{
    object_state::ObjectState,
    problem::{Problem, group},
    status::{Basis, Goal, OwnerStatus, Progress, Target},
};
use crate::output::some_of;

/// The status of a policy or a hand-made Binding. It decodes from a BindingPolicy or from a Binding.
#[derive(Default, Deserialize)]
pub struct PolicyStatus {
    metadata: ObjectMeta,
    #[serde(default)]
    status: BindingStatus,
    /// The status of a policy's Binding. It is written later than the policy's own.
    #[serde(skip)]
    of_binding: Option<BindingStatus>,
    /// The status is known to be about earlier content.
    #[serde(skip)]
    is_outdated: bool,
}

/// One word for the state of a policy. The variants are ordered from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum PolicyState {
    Error,
    Halted,
    RolledBack,
    Failing,
    Suspended,
    Paused,
    RollingOut,
    Behind,
    NoClusters,
    NoObjects,
    Unhealthy,
    /// Everything has arrived, and some cluster is disconnected.
    HealthUnknown,
    Healthy,
}

impl PolicyStatus {
    /// Reads the policy of this name with its Binding, or the Binding alone if it is hand-made.
    pub async fn read(kube: &Kube, name: &str) -> anyhow::Result<Self> {
        let read = async |resource: ResourceType| {
            let found = kube.get(&resource, &Name::global(name)).await;
            let found = found.with_context(|| format!("cannot read {} {name}", resource.kind))?;
            anyhow::Ok(found.map(|found| found.decode::<Self>().unwrap_or_default()))
        };
        let binding = read(ResourceType::of::<Binding>()).await?.unwrap_or_default();
        Ok(match read(ResourceType::of::<BindingPolicy>()).await? {
            Some(policy) => Self { of_binding: Some(binding.status), ..policy },
            None => binding,
        })
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn summary(&self) -> Summary {
        self.status.summary.clone().unwrap_or_default()
    }

    fn binding(&self) -> &BindingStatus {
        self.of_binding.as_ref().unwrap_or(&self.status)
    }

    fn condition(&self, name: &str) -> Option<&Condition> {
        Condition::find(&self.status.conditions, name)
    }

    fn holds(&self, name: &str) -> bool {
        Condition::holds(&self.status.conditions, name)
    }

    pub fn state(&self) -> PolicyState {
        let summary = self.summary();
        let is_ready = self.holds("Ready");
        let is_suspended =
            self.condition("Ready").is_some_and(|ready| ready.reason == Reason::ReconcilePaused);
        match self.rollout().map(|rollout| rollout.state) {
            _ if self.metadata.generation != Some(self.status.observed_generation) => PolicyState::Behind,
            _ if !self.holds("Synced") => PolicyState::Error,
            Some(RolloutState::Halted) => PolicyState::Halted,
            Some(RolloutState::RolledBack) => PolicyState::RolledBack,
            Some(RolloutState::Paused) if !is_ready => PolicyState::Paused,
            _ if is_suspended => PolicyState::Suspended,
            _ if summary.failed > 0 => PolicyState::Failing,
            _ if summary.clusters == 0 => PolicyState::NoClusters,
            Some(RolloutState::Progressing) if !is_ready => PolicyState::RollingOut,
            _ if !is_ready => PolicyState::Behind,
            _ if summary.objects == 0 => PolicyState::NoObjects,
            _ if self.holds("Healthy") => PolicyState::Healthy,
            _ if summary.healthy + summary.disconnected < summary.clusters => PolicyState::Unhealthy,
            _ => PolicyState::HealthUnknown,
        }
    }

    /// The state of `object` on the cluster. If no object is given, it is the state of the first object that fails.
    pub fn object_state(
        &self,
        object: Option<&str>,
        cluster: &ClusterName,
        is_connected: bool,
    ) -> ObjectState {
        let status = if self.is_outdated { None } else { Some(self.binding()) };
        match (ObjectState::of(object, cluster, is_connected, status), self.setback()) {
            (ObjectState::Applied, _) => ObjectState::Applied,
            (_, Some(setback)) => ObjectState::Failed(setback),
            (state, None) => state,
        }
    }

    /// Why the target is not reached.
    fn obstacle(&self, target: Target) -> String {
        let status = &self.status;
        if status.summary.is_none() || is_reached(status, target) {
            let hint =
                status.errors.first().map_or("see whether it runs, with `spokesync status`", String::as_str);
            return format!("the hub has not reported on its current content; {hint}");
        }
        let failed_condition = |name| {
            let condition = self.condition(name).filter(|condition| condition.status != "True")?;
            Some(condition.message.clone())
        };
        if let Some(error) = failed_condition("Synced").or_else(|| self.setback()) {
            return error;
        }

        let summary = self.summary();
        // A problem that names no object is about a cluster that is disconnected.
        let (absences, failures): (Vec<_>, Vec<_>) =
            status.problems.iter().partition(|problem| problem.object.is_empty());
        let minds_absence = !target.tolerates_disconnected || summary.disconnected == summary.clusters;
        let mut parts = Vec::new();
        if !status.waiting_for.is_empty() {
            parts.push(format!("not confirmed by {}", some_of(&status.waiting_for)));
        }
        if minds_absence && !absences.is_empty() {
            let clusters = Vec::from_iter(absences.iter().map(|problem| &problem.cluster));
            parts.push(format!("disconnected: {}", some_of(&clusters)));
        }
        for problem in failures.iter().take(3) {
            parts.push(format!("{} on {}: {}", problem.object, problem.cluster, problem.message));
        }
        if !parts.is_empty() {
            return parts.join("; ");
        }
        let lacking = if target.goal == Goal::Healthy && summary.clusters > 0 { "Healthy" } else { "Ready" };
        failed_condition(lacking).unwrap_or_default()
    }
}

fn is_reached(status: &BindingStatus, target: Target) -> bool {
    let summary = status.summary.clone().unwrap_or_default();
    let holds = |name| Condition::holds(&status.conditions, name);
    let reaches_the_connected =
        holds("Synced") && summary.clusters > summary.disconnected && status.waiting_for.is_empty();
    match (target.goal, target.tolerates_disconnected) {
        (Goal::Ready, false) => holds("Ready"),
        (Goal::Healthy, false) => holds("Healthy"),
        (Goal::Ready, true) => reaches_the_connected,
        (Goal::Healthy, true) => {
            reaches_the_connected && summary.healthy + summary.disconnected >= summary.clusters
        }
    }
}

impl OwnerStatus for PolicyStatus {
    fn basis(&self) -> Basis {
        Basis::Content(self.binding().content_digest.clone())
    }

    fn rollout(&self) -> Option<&RolloutStatus> {
        self.status.rollout.as_ref()
    }

    /// The target is reached only if the policy and its Binding both say so. After an edit and its revert, the Binding
    /// may not have shown either change.
    fn progress(&self, target: Target) -> Progress {
        let summary = self.summary();
        let reached = if target.goal == Goal::Ready { summary.up_to_date } else { summary.healthy };
        let is_done = is_reached(&self.status, target) && is_reached(self.binding(), target);
        let removing_by_binding = self.binding().summary.as_ref().map_or(0, |summary| summary.removing);
        let mut remark =
            self.status.history.undo_message().map(|undo| format!(", but {undo}")).unwrap_or_default();
        if reached < summary.clusters {
            remark += "; the rest are disconnected";
        }
        Progress {
            reached,
            selected: summary.clusters,
            removing: summary.removing.max(removing_by_binding),
            obstacle: if is_done { None } else { Some(self.obstacle(target)) },
            remark,
            selects_no_object: summary.objects == 0,
        }
    }

    fn listed_clusters(&self) -> Vec<&str> {
        let status = self.binding();
        let troubled = status.problems.iter().map(|problem| &problem.cluster);
        troubled.chain(&status.waiting_for).map(String::as_str).collect()
    }

    fn state_on(&self, cluster: &ClusterName, is_connected: bool) -> String {
        self.object_state(None, cluster, is_connected).to_string()
    }

    fn remarks(&self) -> Vec<String> {
        if self.is_outdated {
            return Vec::new();
        }
        let status = self.binding();
        let mut remarks = status.errors.clone();
        remarks.extend(self.status.history.undo_message());
        if Condition::holds(&status.conditions, "Ready")
            && let Some(health) = Condition::find(&status.conditions, "Healthy")
            && health.status == "False"
        {
            remarks.push(health.message.clone());
        }
        remarks
    }

    fn own_problems(&self, subject: &str, _: &dyn Fn(&str) -> bool) -> Vec<Problem> {
        let state = self.state();
        let of_all = |reason: &str, message: &str| Problem::new(reason, subject, Vec::new(), message);
        let severity = if state == PolicyState::Error { "NotSynced" } else { "Warning" };
        let mut problems = Vec::from_iter(self.status.errors.iter().map(|error| of_all(severity, error)));
        if let Some(collectors) = self.condition("StatusCollectorsAvailable")
            && collectors.status == "False"
        {
            problems.push(of_all(severity, &collectors.message));
        }
        let message_of = |name| self.condition(name).map(|condition| condition.message.as_str());
        problems.extend(self.status.history.undo_message().map(|undo| of_all("Warning", &undo)));
        let cause = match state {
            PolicyState::Halted | PolicyState::RolledBack => message_of("Ready"),
            PolicyState::Unhealthy => message_of("Healthy"),
            PolicyState::NoClusters => Some("it selects no cluster; see `spokesync clusters`"),
            PolicyState::NoObjects => {
                Some("it selects no object; `spokesync explain` says why one is missed")
            }
            _ => None,
        };
        if let Some(cause) = cause {
            problems.push(of_all(&format!("{state:?}"), cause));
        }
        // A problem that names no object is about a disconnected cluster, which `status` shows on a separate line.
        let failures = self.status.problems.iter().filter(|problem| !problem.object.is_empty());
        let failures = group(
            failures.map(|problem| ((&problem.reason, &problem.object, &problem.message), &problem.cluster)),
        );
        for ((reason, object, message), clusters) in failures {
            problems.push(Problem::new(reason, &format!("{object} of {subject}"), clusters, message));
        }
        problems
    }

    fn compare_with(&mut self, view: View<'_>) {
        self.is_outdated = view.content_digest(self.name()).as_ref() != Some(&self.binding().content_digest);
    }
}
