//! The status of a WorkloadCluster.

use jiff::Timestamp;
use spokesync_api::{Reason, Verdict, WorkloadClusterStatus, names::ClusterName};

use crate::{
    clusters::{CONNECTED, ClusterState, Link},
    deletions::Account,
};

pub struct ClusterFacts<'a> {
    pub name: &'a ClusterName,
    pub cluster: &'a ClusterState,
    pub account: &'a Account,
    pub is_duplicate: bool,
    /// Why the hub cannot yet be sure that nobody wants what is to be removed.
    pub lag: Option<String>,
    /// How its enrolment stands, if the hub is to install its agent.
    pub enrolment: Option<&'a String>,
}

impl ClusterFacts<'_> {
    /// The rest, such as the report, is as stored.
    pub fn status(&self, stored: Option<&WorkloadClusterStatus>, now: Timestamp) -> WorkloadClusterStatus {
        let stored_conditions = stored.map_or(&[][..], |status| &status.conditions);
        let connected = self.connected();
        let ready = self.ready(&connected);
        WorkloadClusterStatus {
            conditions: [connected, ready, self.deletions_held()]
                .map(|v| v.into_condition(stored_conditions, now))
                .into(),
            held_deletions: self.account.held.clone(),
            // While it is connected, this would cost a write per cluster for each new object.
            objects: self
                .account
                .objects
                .filter(|_| self.cluster.link != Link::Connected)
                .and_then(|n| n.try_into().ok()),
            issuer: self.cluster.agent.issuer.clone(),
            ..stored.cloned().unwrap_or_default()
        }
    }

    fn connected(&self) -> Verdict {
        let name = self.name;
        let minutes = self.cluster.agent.clock_ahead_seconds / 60;
        match (self.cluster.link, self.cluster.join_id()) {
            (Link::Connected, _) if minutes != 0 => {
                let side = if minutes > 0 { "ahead of" } else { "behind" };
                let message = format!("its clock is about {} min {side} the hub's", minutes.unsigned_abs());
                Verdict::new(CONNECTED, true, Reason::ClockSkew, message)
            }
            (Link::Connected, _) => Verdict::new(CONNECTED, true, Reason::StreamOpen, ""),
            (_, Some(_)) => Verdict::new(
                CONNECTED,
                false,
                Reason::StreamClosed,
                "its agent has no stream open to the hub",
            ),
            (_, None) => {
                let message = format!(
                    "no agent has joined; make its token with `spokesync token create --cluster {name}`"
                );
                Verdict::new(CONNECTED, false, Reason::NotJoined, self.enrolment.cloned().unwrap_or(message))
            }
        }
    }

    fn ready(&self, connected: &Verdict) -> Verdict {
        let (reason, message) = if self.is_duplicate {
            (
                Reason::DuplicateIdentity,
                "two agents keep displacing each other; one may run on a copy of this cluster's disk",
            )
        } else if self.cluster.description.is_suspended {
            (Reason::ReconcilePaused, "it has spec.suspend")
        } else if connected.holds != Some(true) {
            (Reason::Disconnected, "its agent is not connected")
        } else if self.cluster.suspended_at_home {
            (Reason::ReconcilePaused, "its agent's namespace is annotated spokesync.io/suspend")
        } else {
            return Verdict::new("Ready", true, Reason::Available, "");
        };
        Verdict::new("Ready", false, reason, message)
    }

    fn deletions_held(&self) -> Verdict {
        let Some(held) = &self.account.held else {
            return match self.lag.as_ref().filter(|_| self.account.is_uncleared()) {
                Some(lag) => Verdict::new(
                    "DeletionsHeld",
                    true,
                    Reason::CatchingUp,
                    format!("removals wait, as {lag}"),
                ),
                None => Verdict::new("DeletionsHeld", false, Reason::NoneHeld, ""),
            };
        };
        let sample = if held.sample.is_empty() {
            String::new()
        } else {
            format!(", such as {}", held.sample[..held.sample.len().min(3)].join(", "))
        };
        let origin = if self.account.is_suspect() {
            ", from before it joined again or the hub was installed anew"
        } else {
            ""
        };
        let message = format!(
            "{} objects would be removed{sample}{origin}; restore what selected them, or run `spokesync confirm {}`",
            held.count, self.name
        );
        Verdict::new("DeletionsHeld", true, Reason::AwaitingConfirmation, message)
    }
}
