use std::fmt;

use k8s_openapi::apimachinery::pkg::{apis::meta::v1::Time, util::intstr::IntOrString};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::{DNS_LABEL, LabelSelector, Period, is_false, selector::checked_selectors};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutSpec {
    /// Each opens when those before it are done. A cluster belongs to the first that selects it, and all
    /// others form a last step.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub steps: Vec<RolloutStep>,
    /// How many clusters of a step may be updating: a count, or a share that is rounded down. At least 1.
    #[serde(default = "a_quarter")]
    #[schemars(schema_with = "count_or_share")]
    pub max_unavailable: IntOrString,
    /// How many clusters may fail: a count, or a share of all. One more stops the rollout.
    #[serde(default)]
    #[schemars(schema_with = "count_or_share")]
    pub max_failures: IntOrString,
    /// How long a cluster must stay connected and healthy to count as updated.
    #[serde(default)]
    pub min_ready_duration: Period,
    /// A cluster that is not connected and healthy this long after its turn has failed.
    #[serde(default = "Period::minutes::<15>")]
    pub progress_deadline: Period,
    /// `Halt` gives the revision to no further cluster. `Rollback` also returns those that have it to what
    /// they ran before.
    #[serde(default)]
    pub on_failure: FailurePolicy,
    /// A cluster that some of these select takes a new revision only while one of those is open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub windows: Vec<RolloutWindow>,
    /// No further cluster gets its turn. Edits made meanwhile go out as one revision.
    #[serde(default, skip_serializing_if = "is_false")]
    pub paused: bool,
}

fn a_quarter() -> IntOrString {
    IntOrString::String("25%".into())
}

fn count_or_share(_: &mut SchemaGenerator) -> Schema {
    schemars::json_schema!({
        "x-kubernetes-int-or-string": true, "pattern": "^(100|[1-9]?[0-9])%$", "minimum": 0, "maximum": 1_000_000,
    })
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStep {
    /// A DNS label.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub name: String,
    /// It has the clusters that any of these matches.
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailurePolicy {
    #[default]
    Halt,
    Rollback,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutWindow {
    /// It is for the clusters that any of these matches.
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// When it opens, in the five fields of cron, such as `0 2 * * SAT`.
    #[schemars(length(max = 256))]
    pub schedule: String,
    /// How long it stays open.
    pub duration: Period,
    /// An IANA name, such as `Europe/Oslo`.
    #[serde(default = "utc")]
    #[schemars(length(max = 64))]
    pub time_zone: String,
}

fn utc() -> String {
    "UTC".into()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStatus {
    /// A digest of all that the clusters' content is made from.
    pub revision: String,
    /// The first step that is not done. Absent if all are.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub step: String,
    /// `Progressing`, `Paused`, `Halted`, `RolledBack` or `Complete`.
    pub state: RolloutState,
    /// What it waits for, or why it has stopped.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Clusters that have the revision, and are no longer being judged.
    pub updated: i64,
    /// Clusters that were not healthy in time.
    pub failed: i64,
    /// In their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepProgress>,
    /// The hub has yet to learn what some cluster has or should have, so all this may be outdated.
    #[serde(default, skip_serializing_if = "is_false")]
    pub undecided: bool,
    /// The value of the annotation `spokesync.io/reconcile-at` that this is about.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// Grows when a rollout completes. Until then, agents keep what they ran before it.
    pub cycle: i64,
    /// The clusters that are updating or have failed, and one of each step that has succeeded. A cluster is
    /// sent new content only once it is listed here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub admissions: Vec<Admission>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RolloutState {
    #[default]
    Progressing,
    Paused,
    Halted,
    RolledBack,
    Complete,
}

impl RolloutState {
    pub const ALL: [Self; 5] =
        [Self::Progressing, Self::Paused, Self::Halted, Self::RolledBack, Self::Complete];

    pub fn name(self) -> &'static str {
        match self {
            Self::Progressing => "Progressing",
            Self::Paused => "Paused",
            Self::Halted => "Halted",
            Self::RolledBack => "RolledBack",
            Self::Complete => "Complete",
        }
    }

    pub fn has_failed(self) -> bool {
        matches!(self, Self::Halted | Self::RolledBack)
    }
}

impl fmt::Display for RolloutState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StepProgress {
    /// The step's, or `(rest)`.
    pub name: String,
    /// All that belong to it, and so the sum of the other counts.
    pub clusters: i64,
    /// They have the revision.
    pub updated: i64,
    /// They have had their turn, and have yet to prove healthy.
    pub updating: i64,
    /// They were not healthy in time.
    pub failed: i64,
    /// They wait for their turn.
    pub waiting: i64,
    /// They cannot take the revision at present, and catch up later.
    pub skipped: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Admission {
    /// The name of the WorkloadCluster.
    pub cluster: String,
    /// A digest of the content that it may have.
    pub content: String,
    /// When it got its turn.
    pub since: Time,
    /// `Updating`, `Repairing` (it was unhealthy before, and uses no budget), `Failed` or `Succeeded`.
    pub phase: AdmissionPhase,
    /// Why it has failed. Only the first few have one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AdmissionPhase {
    Updating,
    Repairing,
    Failed,
    Succeeded,
}
