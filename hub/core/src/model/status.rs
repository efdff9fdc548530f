//! The state of a unit on a cluster, a Source, a Package or a Facade, with its reason and message.

use jiff::Timestamp;
use spokesync_api::{Condition, Reason, RolloutState, RolloutStatus, UnitState, Verdict};
use spokesync_runtime::abbreviate;

use super::report::{ObjectProblem, UnitReport};

#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    pub state: UnitState,
    pub reason: Reason,
    pub message: String,
    /// Whether the cluster does not serve a required API, which a dependency may be about to install.
    pub lacks_an_api: bool,
}

impl Status {
    pub fn new(state: UnitState, reason: Reason, message: impl Into<String>) -> Self {
        Self { state, lacks_an_api: reason == Reason::KindNotServed, reason, message: message.into() }
    }

    pub fn ready(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(UnitState::Ready, reason, message)
    }

    pub fn pending(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(UnitState::Pending, reason, message)
    }

    pub fn failed(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(UnitState::Failed, reason, message)
    }

    /// Whether the status is pending only on the hub's own work, which ends without anyone's help.
    pub fn is_brief(&self) -> bool {
        self.state == UnitState::Pending
            && matches!(self.reason, Reason::Loading | Reason::Fetching | Reason::Rendering | Reason::Reading)
    }

    /// Whether work is still in progress: the status is neither ready, nor failed, nor suspended.
    pub fn is_under_way(&self) -> bool {
        !matches!(self.state, UnitState::Ready | UnitState::Failed) && self.reason != Reason::Suspended
    }

    /// Returns the same status, with `subject` as a prefix of its message.
    pub fn about(&self, subject: impl std::fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self.clone() }
    }

    /// Builds the conditions that kstatus reads: always `Ready`, and also `Reconciling` or `Stalled` if either is true.
    pub fn conditions(&self, is_stalled: bool, stored: &[Condition], now: Timestamp) -> Vec<Condition> {
        let message = abbreviate(&self.message, 1200);
        let condition = |name, holds| {
            Verdict::new(name, holds, self.reason.clone(), &message).into_condition(stored, now)
        };
        let is_ready = self.state == UnitState::Ready;
        let mut conditions = vec![condition("Ready", is_ready)];
        if !is_ready && !matches!(self.reason, Reason::Suspended | Reason::DryRunPassed) {
            conditions.push(condition(if is_stalled { "Stalled" } else { "Reconciling" }, true));
        }
        conditions
    }

    /// The status of an owner whose rollout has failed.
    pub fn of_stopped_rollout(RolloutStatus { state, step, message, .. }: &RolloutStatus) -> Option<Self> {
        let (reason, how) = match state {
            RolloutState::Halted => (Reason::RolloutHalted, "has halted"),
            RolloutState::RolledBack => (Reason::RolledBack, "was rolled back"),
            _ => return None,
        };
        Some(Self::failed(reason, format!("the rollout {how} at step {step}: {message}")))
    }

    /// The status of a unit that has been sent to a cluster. `report` is the cluster's report on exactly that content.
    pub fn of_report(report: Option<&UnitReport>, is_connected: bool) -> Self {
        let about =
            |problem: &ObjectProblem| format!("{}: {}", problem.object, abbreviate(&problem.message, 300));
        let unconfirmed = || {
            if is_connected {
                Self::new(UnitState::Progressing, Reason::Applying, "the cluster has yet to confirm it")
            } else {
                Self::pending(Reason::Disconnected, "the cluster has not confirmed the current content")
            }
        };
        let Some(report) = report else { return unconfirmed() };
        let failure = report.problems.iter().find(|problem| problem.reason != Reason::Suspended);
        if let Some(failure) = failure {
            Self::failed(failure.reason.clone(), about(failure))
        } else if let Some(suspended) = report.problems.first() {
            Self::pending(Reason::Suspended, about(suspended))
        } else if report.timed_out {
            let message = match report.unhealthy.first() {
                Some(unhealthy) => format!("not ready in time: {}", about(unhealthy)),
                None => "it was not applied in time".to_owned(),
            };
            Self::failed(Reason::Timeout, message)
        } else if let Some(unhealthy) = report.unhealthy.first() {
            Self::new(UnitState::Progressing, unhealthy.reason.clone(), about(unhealthy))
        } else if report.applying || report.failed > 0 {
            unconfirmed()
        } else {
            Self::new(UnitState::Ready, Reason::None, "")
        }
    }
}
