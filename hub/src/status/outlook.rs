//! How one unit stands on one cluster.

use spokesync_api::{RolloutState, RolloutStatus, UnitState};
use spokesync_runtime::abbreviate;

use crate::fleet::{ObjectProblem, UnitReport};

pub const SUSPENDED: &str = "Suspended";
/// Of a unit that a connected cluster has yet to confirm.
pub const APPLYING: &str = "Applying";
/// These two are of a unit that is ready.
pub const CERTIFICATE_EXPIRES: &str = "CertificateExpires";
pub const REMOVAL_WAITS: &str = "RemovalWaits";

#[derive(Clone, Debug, PartialEq)]
pub struct Outlook {
    pub state: UnitState,
    pub reason: String,
    pub message: String,
}

impl Outlook {
    pub fn new(state: UnitState, reason: &str, message: impl Into<String>) -> Self {
        Self { state, reason: reason.into(), message: message.into() }
    }

    pub fn pending(reason: &str, message: impl Into<String>) -> Self {
        Self::new(UnitState::Pending, reason, message)
    }

    pub fn failed(reason: &str, message: impl Into<String>) -> Self {
        Self::new(UnitState::Failed, reason, message)
    }

    /// It waits only for the hub's own work, which ends by itself.
    pub fn is_brief(&self) -> bool {
        self.state == UnitState::Pending
            && ["Loading", "Fetching", "Rendering", crate::deliver::READING].contains(&&*self.reason)
    }

    /// Of an owner whose rollout has failed.
    pub fn of_stopped_rollout(RolloutStatus { state, step, message, .. }: &RolloutStatus) -> Option<Self> {
        let (reason, how) = match state {
            RolloutState::Halted => ("RolloutHalted", "has halted"),
            RolloutState::RolledBack => ("RolledBack", "was rolled back"),
            _ => return None,
        };
        Some(Self::failed(reason, format!("the rollout {how} at step {step}: {message}")))
    }

    /// Of a unit that the cluster has been sent. `report` is its report on that very content.
    pub fn of_report(report: Option<&UnitReport>, is_connected: bool) -> Self {
        let about =
            |problem: &ObjectProblem| format!("{}: {}", problem.object, abbreviate(&problem.message, 300));
        let unconfirmed = || match is_connected {
            true => Self::new(UnitState::Progressing, APPLYING, "the cluster has yet to confirm it"),
            false => Self::pending("Disconnected", "the cluster has not confirmed the current content"),
        };
        let Some(report) = report else { return unconfirmed() };
        let failure = report.problems.iter().find(|problem| problem.reason != SUSPENDED);
        match (failure, report.problems.first(), report.unhealthy.first()) {
            (Some(failure), ..) => Self::failed(&failure.reason, about(failure)),
            (_, Some(suspended), _) => Self::pending(SUSPENDED, about(suspended)),
            (.., ailing) if report.timed_out => Self::failed(
                "Timeout",
                ailing.map_or("it was not applied in time".into(), |ailing| {
                    format!("not ready in time: {}", about(ailing))
                }),
            ),
            (.., Some(ailing)) => Self::new(UnitState::Progressing, &ailing.reason, about(ailing)),
            _ if report.applying || report.failed > 0 => unconfirmed(),
            _ => Self::new(UnitState::Ready, "", ""),
        }
    }
}
