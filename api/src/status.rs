use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{History, Reason, RolloutStatus};

/// How far the objects have been delivered to the clusters, and what stands in the way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BindingStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The conditions of the delivery. `Synced` is true if the hub has resolved the spec without errors. `Ready` is
    /// true if there is also at least one cluster, and every cluster has applied the current content of every object.
    /// `Healthy` is true if every object is also healthy there, by rules that follow kstatus.
    /// `StatusCollectorsAvailable` is true if every named StatusCollector exists and is valid.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The current errors on the hub, such as an invalid selector, a kind that cannot be listed or a template that
    /// fails. At most 50 are listed. Errors on clusters are in `problems`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
    /// The number of selected objects, and the number of clusters in each state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
    /// The first 20 current problems on clusters, such as an object that cannot be applied. A problem clears by itself
    /// once its cause is gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Problem>,
    /// The names of the first 20 connected clusters that have yet to confirm the current content.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_for: Vec<String>,
    /// A digest of the content and the clusters that this status describes. `spokesync wait` compares it with what is
    /// on the hub now, to tell whether the status is up to date. A BindingPolicy has it only if it has a rollout.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub content_digest: String,
    /// The progress of the rollout. It is present only on a BindingPolicy that has `spec.rollout`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutStatus>,
    /// Only a BindingPolicy has a history.
    #[serde(flatten)]
    pub history: History,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// The number of selected objects.
    pub objects: i64,
    /// The number of selected clusters.
    pub clusters: i64,
    /// The number of selected clusters that have confirmed the current content of every object.
    pub up_to_date: i64,
    /// The number of selected clusters that are up to date and connected, and on which every object is healthy.
    pub healthy: i64,
    /// The number of selected clusters that report a problem with some object, such as a failed apply.
    pub failed: i64,
    /// The number of selected clusters whose agent is not connected.
    pub disconnected: i64,
    /// The number of connected clusters, selected or not, that still have an object which is no longer wanted there.
    #[serde(default, skip_serializing_if = "crate::is_zero")]
    pub removing: i64,
    /// The counts `upToDate` and `clusters` as one string, such as `2/3`, which `kubectl get` shows.
    pub progress: String,
}

/// Something that is wrong on one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// The name of the WorkloadCluster that has the problem.
    pub cluster: String,
    /// The object that has the problem, as `Kind.group/namespace/name`. It is absent if the problem concerns the whole
    /// cluster.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub object: String,
    /// A CamelCase word for the kind of problem, such as `ApplyFailed`.
    pub reason: Reason,
    /// A human-readable explanation of the problem.
    pub message: String,
}

/// One aspect of an object's state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The name of the condition, such as `Ready`.
    pub r#type: String,
    /// Whether the condition holds: `True`, `False` or `Unknown`.
    pub status: String,
    /// When the condition's `status` last changed.
    pub last_transition_time: Time,
    /// A CamelCase word for why the condition has this status.
    pub reason: Reason,
    /// A human-readable explanation of the condition's status. It can be empty.
    pub message: String,
}

impl Condition {
    pub fn find<'a>(conditions: &'a [Self], r#type: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.r#type == r#type)
    }

    /// Returns whether `conditions` has a condition of this type with the status `True`.
    pub fn holds(conditions: &[Self], r#type: &str) -> bool {
        Self::find(conditions, r#type).is_some_and(|condition| condition.status == "True")
    }
}

/// A condition without its transition time, which is known only once it is compared with the stored condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub r#type: &'static str,
    /// Whether the condition is true. `None` stands for the status `Unknown`.
    pub holds: Option<bool>,
    pub reason: Reason,
    pub message: String,
}

impl Verdict {
    pub fn new(r#type: &'static str, holds: bool, reason: Reason, message: impl Into<String>) -> Self {
        Self { r#type, holds: Some(holds), reason, message: message.into() }
    }

    /// Makes the condition to store. It keeps the stored transition time unless the status has changed.
    pub fn into_condition(self, stored: &[Condition], now: Timestamp) -> Condition {
        let status = match self.holds {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let unchanged = stored.iter().find(|stored| stored.r#type == self.r#type && stored.status == status);
        Condition {
            r#type: self.r#type.into(),
            status: status.into(),
            last_transition_time: unchanged.map_or(Time(now), |stored| stored.last_transition_time.clone()),
            reason: self.reason,
            message: self.message,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let stored = [Verdict::new("Ready", false, Reason::Creating, "").into_condition(&[], at(1))];

        let new_reason = Verdict::new("Ready", false, Reason::Unavailable, "").into_condition(&stored, at(2));
        assert_eq!(new_reason.last_transition_time.0, at(1));
        let new_status = Verdict::new("Ready", true, Reason::Available, "").into_condition(&stored, at(3));
        assert_eq!(new_status.last_transition_time.0, at(3));
    }
}
