use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Reason, RolloutStatus};

/// How far delivery has come, and what stands in its way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BindingStatus {
    /// The generation of this object that the status describes.
    pub observed_generation: i64,
    /// `Synced`: the spec was resolved in full. `Ready`: every destination has confirmed the current
    /// content of every object. `Healthy`: every object is also current there, by the kstatus rules.
    /// `StatusCollectorsAvailable`: every named collector can be used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// What is wrong on the hub at present.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
    /// Counts of objects and clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
    /// The first 20 things that are wrong on clusters at present.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Problem>,
    /// The first 20 connected clusters that have yet to confirm the current content.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_for: Vec<String>,
    /// Only on a Binding, and on a policy with a rollout. It stands for the content and the clusters that this
    /// status is about, which `spokesync wait` compares with what is on the hub now.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub content_digest: String,
    /// Only on a policy: how far its `spec.rollout` has come.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// Selected objects.
    pub objects: i64,
    /// Selected clusters.
    pub clusters: i64,
    /// Clusters that have confirmed the current content of every object.
    pub up_to_date: i64,
    /// Those of them that are connected, and on which every object is current.
    pub healthy: i64,
    /// Clusters on which some object cannot be applied.
    pub failed: i64,
    /// Clusters whose agent is not connected.
    pub disconnected: i64,
    /// Connected clusters, selected or not, that still have some object which is no longer wanted there.
    #[serde(default, skip_serializing_if = "crate::is_zero")]
    pub removing: i64,
    /// `upToDate` and `clusters` as one text, such as `2/3`, for `kubectl get`.
    pub progress: String,
}

/// Something that is wrong on one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// The name of the WorkloadCluster.
    pub cluster: String,
    /// The object, as `Kind.group/namespace/name`. Absent if the problem is the whole cluster's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub object: String,
    /// One word for the sort of problem.
    pub reason: Reason,
    /// The cause, for people.
    pub message: String,
}

/// One aspect of an object's state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect.
    pub r#type: String,
    /// `True`, `False` or `Unknown`.
    pub status: String,
    /// When `status` last changed.
    pub last_transition_time: Time,
    /// One word for why it has this status.
    pub reason: Reason,
    /// The details, for people.
    pub message: String,
}

impl Condition {
    pub fn find<'a>(conditions: &'a [Self], r#type: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.r#type == r#type)
    }

    /// Whether this type is among them, and `True`.
    pub fn holds(conditions: &[Self], r#type: &str) -> bool {
        Self::find(conditions, r#type).is_some_and(|condition| condition.status == "True")
    }
}

/// A condition as it is decided, before it is known whether that is a transition.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub r#type: &'static str,
    /// `None` is `Unknown`.
    pub holds: Option<bool>,
    pub reason: Reason,
    pub message: String,
}

impl Verdict {
    pub fn new(r#type: &'static str, holds: bool, reason: Reason, message: impl Into<String>) -> Self {
        Self { r#type, holds: Some(holds), reason, message: message.into() }
    }

    /// Keeps the stored transition time unless the status changes.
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
