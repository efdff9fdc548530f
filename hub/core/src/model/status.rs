//! How something stands, and why: a unit on a cluster, a Source, a Package or a Facade.

use jiff::Timestamp;
use spokesync_api::{Condition, Reason, RolloutState, RolloutStatus, UnitState, Verdict};
use spokesync_runtime::abbreviate;

use super::report::{ObjectProblem, UnitReport};

#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    pub state: UnitState,
    pub reason: Reason,
    pub message: String,
    /// The cluster does not serve an API that is needed, which a dependency may be about to install.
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

    /// It waits only for the hub's own work, which ends by itself.
    pub fn is_brief(&self) -> bool {
        self.state == UnitState::Pending
            && matches!(self.reason, Reason::Loading | Reason::Fetching | Reason::Rendering | Reason::Reading)
    }

    /// It is neither an end nor a pause.
    pub fn is_under_way(&self) -> bool {
        !matches!(self.state, UnitState::Ready | UnitState::Failed) && self.reason != Reason::Suspended
    }

    /// The same status, with its message said of `subject`.
    pub fn about(&self, subject: impl std::fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self.clone() }
    }

    /// `Ready`, and `Reconciling` or `Stalled` if that holds, as kstatus reads them.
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

    /// The status of a unit that the cluster has been sent. `report` is its report on that very content.
    pub fn of_report(report: Option<&UnitReport>, is_connected: bool) -> Self {
        let about =
            |problem: &ObjectProblem| format!("{}: {}", problem.object, abbreviate(&problem.message, 300));
        let unconfirmed = || match is_connected {
            true => Self::new(UnitState::Progressing, Reason::Applying, "the cluster has yet to confirm it"),
            false => Self::pending(Reason::Disconnected, "the cluster has not confirmed the current content"),
        };
        let Some(report) = report else { return unconfirmed() };
        let failure = report.problems.iter().find(|problem| problem.reason != Reason::Suspended);
        match (failure, report.problems.first(), report.unhealthy.first()) {
            (Some(failure), ..) => Self::failed(failure.reason.clone(), about(failure)),
            (_, Some(suspended), _) => Self::pending(Reason::Suspended, about(suspended)),
            (.., ailing) if report.timed_out => Self::failed(
                Reason::Timeout,
                ailing.map_or("it was not applied in time".into(), |ailing| {
                    format!("not ready in time: {}", about(ailing))
                }),
            ),
            (.., Some(ailing)) => Self::new(UnitState::Progressing, ailing.reason.clone(), about(ailing)),
            _ if report.applying || report.failed > 0 => unconfirmed(),
            _ => Self::new(UnitState::Ready, Reason::None, ""),
        }
    }
}
