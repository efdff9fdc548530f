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
    /// The state of the cluster's enrolment, if the hub is to install its agent.
    pub enrolment: Option<&'a String>,
}

impl ClusterFacts<'_> {
    /// Computes the conditions, the deletion brake's fields and the issuer. All other fields, such as the report, keep
    /// their stored values.
    pub fn status(&self, stored: Option<&WorkloadClusterStatus>, now: Timestamp) -> WorkloadClusterStatus {
        let stored_conditions = stored.map_or(&[][..], |status| &status.conditions);
        let connected = self.connected();
        let ready = self.ready(&connected);
        // The count is not stored while the cluster is connected, as each new object would cost a write per cluster.
        let objects = match self.account.objects {
            Some(count) if self.cluster.link != Link::Connected => i64::try_from(count).ok(),
            _ => None,
        };
        WorkloadClusterStatus {
            conditions: [connected, ready, self.deletions_held()]
                .map(|v| v.into_condition(stored_conditions, now))
                .into(),
            held_deletions: self.account.held.clone(),
            objects,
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
            if self.account.is_uncleared()
                && let Some(lag) = &self.lag
            {
                let message = format!("removals wait, as {lag}");
                return Verdict::new("DeletionsHeld", true, Reason::CatchingUp, message);
            }
            return Verdict::new("DeletionsHeld", false, Reason::NoneHeld, "");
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
