//! A common view of the stored status of every kind of owner.

use std::collections::BTreeMap;

use spokesync_api::{
    AwaitedApproval, RolloutState, RolloutStatus,
    names::{ClusterName, LAST_STEP},
};
use spokesync_hub_core::view::View;

use super::problem::Problem;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Goal {
    /// The cluster has applied every object
    #[value(alias = "condition=ready")]
    Ready,
    /// Every object is also healthy on the cluster, as after a Deployment's rollout
    #[value(alias = "condition=healthy")]
    Healthy,
}

/// What `wait` waits for.
#[derive(Clone, Copy)]
pub struct Target {
    pub goal: Goal,
    pub tolerates_disconnected: bool,
}

/// The content or the inputs that a status was computed from.
#[derive(Clone, PartialEq)]
pub enum Basis {
    /// The digest of what a policy or a Binding offers.
    Content(String),
    /// The `observedInputs` of a Delivery or an instance.
    Inputs(BTreeMap<String, String>),
}

/// How far an owner is from a `Target`.
pub struct Progress {
    /// How many clusters have reached the goal.
    pub reached: i64,
    pub selected: i64,
    /// The number of clusters that still have an object that the owner has dropped.
    pub removing: i64,
    /// Why the target is not reached, or `None` if it is.
    pub obstacle: Option<String>,
    /// The text that is appended to the line that reports success.
    pub remark: String,
    pub selects_no_object: bool,
}

pub trait OwnerStatus {
    fn basis(&self) -> Basis;

    fn rollout(&self) -> Option<&RolloutStatus>;

    fn progress(&self, target: Target) -> Progress;

    /// The clusters that the status names. In a large fleet, the owner selects more clusters than its status names.
    fn listed_clusters(&self) -> Vec<&str>;

    /// The owner's state on a cluster that it selects.
    fn state_on(&self, cluster: &ClusterName, is_connected: bool) -> String;

    /// The remarks that apply to all of the owner's clusters, apart from remarks on its rollout.
    fn remarks(&self) -> Vec<String>;

    /// The problems that need a person's attention, apart from empty steps of the owner's rollout. `subject` names the
    /// owner. A message for which `is_shown_elsewhere` holds is left out.
    fn own_problems(&self, subject: &str, is_shown_elsewhere: &dyn Fn(&str) -> bool) -> Vec<Problem>;

    /// Marks the status as missing if `view` shows that it is about earlier content. A status that itself says whether
    /// it is current need not implement this.
    fn compare_with(&mut self, _view: View<'_>) {}

    /// If the rollout has failed, a message that says whether it has halted or was rolled back, and what to do about
    /// it.
    fn setback(&self) -> Option<String> {
        let RolloutStatus { state, message, .. } =
            self.rollout().filter(|rollout| rollout.state.has_failed())?;
        let fate = if *state == RolloutState::RolledBack { "was rolled back" } else { "has halted" };
        Some(format!("the rollout {fate} ({message}); mend it, or run `spokesync rollout retry`"))
    }

    /// All problems that need a person's attention. See `own_problems` for the arguments.
    fn problems(&self, subject: &str, is_shown_elsewhere: &dyn Fn(&str) -> bool) -> Vec<Problem> {
        let mut problems = self.own_problems(subject, is_shown_elsewhere);
        for step in self.rollout().into_iter().flat_map(empty_steps) {
            let message = format!("the step {step} of its rollout has no cluster, and so tests nothing");
            problems.push(Problem::new("Warning", subject, Vec::new(), &message));
        }
        if let Some(AwaitedApproval { revision, step }) = self.rollout().and_then(|it| it.awaiting.as_ref()) {
            let message = format!("revision {revision} waits at step {step} for `spokesync rollout approve`");
            problems.push(Problem::new("AwaitingApproval", subject, Vec::new(), &message));
        }
        problems
    }
}

/// The steps that select no cluster while others do. A mistyped selector would otherwise skip the canary unnoticed.
fn empty_steps(rollout: &RolloutStatus) -> Vec<&str> {
    if rollout.undecided || rollout.steps.iter().all(|step| step.clusters == 0) {
        return Vec::new();
    }
    let empty = rollout.steps.iter().filter(|step| step.clusters == 0 && step.name != LAST_STEP);
    empty.map(|step| step.name.as_str()).collect()
}
