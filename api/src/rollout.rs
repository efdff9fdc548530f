use std::fmt;

use k8s_openapi::apimachinery::pkg::{apis::meta::v1::Time, util::intstr::IntOrString};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::{Check, CheckProgress, DNS_LABEL, LabelSelector, Period, is_false, selector::checked_selectors};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutSpec {
    /// Groups of clusters that get a change one group after another, at most 64. A step starts when the steps before it
    /// are done. A cluster belongs to the first step that selects it, and all remaining clusters form a last step named
    /// `(rest)`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub steps: Vec<RolloutStep>,
    /// How many clusters of a step may be updating at the same time: a count, or a percentage of the step's clusters
    /// that is rounded down. The result is kept between 1 and 1,000. The default is `25%`.
    #[serde(default = "a_quarter")]
    #[schemars(schema_with = "count_or_share")]
    pub max_unavailable: IntOrString,
    /// How many clusters may fail before the rollout stops: a count, or a percentage of all selected clusters that is
    /// rounded down. At most 1,000 failures are tolerated, and the default is 0. The rollout also stops when all the
    /// clusters that a step could update have failed.
    #[serde(default)]
    #[schemars(schema_with = "count_or_share")]
    pub max_failures: IntOrString,
    /// How long a cluster must stay connected and healthy with the new revision to count as updated, such as `1m`. The
    /// default is `0s`. A broken connection can take 25 seconds to notice, so choose more than that to catch a revision
    /// that cuts a cluster off.
    #[serde(default)]
    pub min_ready_duration: Period,
    /// How long a cluster has, from the start of its turn, to be connected and healthy with the new revision. After
    /// that it counts as failed. It must be more than zero, and the default is `15m`.
    #[serde(default = "Period::minutes::<15>")]
    pub progress_deadline: Period,
    /// What happens when too many clusters have failed. `Halt`, the default, gives the revision to no further cluster,
    /// and the clusters that have it keep it. `Rollback` also returns each of those clusters to the last revision that
    /// was healthy there.
    #[serde(default)]
    pub on_failure: FailurePolicy,
    /// Maintenance windows, at most 64. A cluster that is selected by any window starts a new revision only while one
    /// of its windows is open. Other clusters, first deliveries and rollbacks do not wait for a window.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub windows: Vec<RolloutWindow>,
    /// If true, no further cluster gets the new revision. Edits made during the pause go out later as one revision.
    /// `spokesync rollout pause` and `spokesync rollout resume` set and clear this field.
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

/// A group of clusters that get a change in the same step of a rollout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStep {
    /// The step's name, which status shows. It must be a DNS label, and unique among the steps.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub name: String,
    /// Label selectors for the step's clusters. A cluster belongs to this step if any selector matches its
    /// WorkloadCluster and no earlier step selects it.
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// With `{}`, no cluster of this step or a later one gets a revision until someone has approved that revision for
    /// this step, with `spokesync rollout approve`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<StepApproval>,
    /// How long the next step waits after this one is done, such as `1h`. The time starts again if one of this step's
    /// clusters turns unhealthy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soak: Option<Period>,
    /// Checks that each of the step's clusters must pass with the new revision, at most 5. A cluster that fails one
    /// counts against `maxFailures`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 5), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepApproval {}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailurePolicy {
    #[default]
    Halt,
    Rollback,
}

/// A recurring time during which some clusters may start a new revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutWindow {
    /// Label selectors for the clusters that this window applies to. It applies to a cluster if any selector matches
    /// its WorkloadCluster.
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// When the window opens, as a cron schedule of five fields such as `0 2 * * SAT`. The schedule is read in
    /// `timeZone`.
    #[schemars(length(max = 256))]
    pub schedule: String,
    /// How long the window stays open, such as `3h`. It must be more than zero. A cluster that has started its update
    /// finishes it even if the window closes.
    pub duration: Period,
    /// The time zone of `schedule`, as an IANA name such as `Europe/Oslo`. The default is `UTC`.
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
    /// Identifies the revision that is being rolled out. It is a digest of all the inputs from which the clusters'
    /// content is made.
    pub revision: String,
    /// The name of the current step, which is the first one that is not done. It is absent when all steps are done.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub step: String,
    /// The state of the rollout. `Progressing`: clusters are getting the revision. `AwaitingApproval`: the step in
    /// `awaiting` needs an approval. `Paused`: `spec.rollout.paused` is set, or the Delivery is suspended.
    /// `Halted`: too many clusters have failed, and no further cluster gets the
    /// revision. `RolledBack`: too many have failed, and clusters return to what they ran before. `Complete`: all steps
    /// are done, although skipped clusters may still have to catch up.
    pub state: RolloutState,
    /// What the rollout is waiting for, or why it has stopped.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The number of clusters that have the revision and count as updated. The rollout does not check their health
    /// again.
    pub updated: i64,
    /// The number of clusters that did not become healthy within `progressDeadline`, or have failed a check.
    pub failed: i64,
    /// The approval that the rollout waits for. It is present only in the state `AwaitingApproval`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaiting: Option<AwaitedApproval>,
    /// The clusters that had nothing when they were selected, and whose step is not approved for the revision. They are
    /// being given the last revision that was approved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub newcomers: Vec<Newcomer>,
    /// The progress of each step, in the order of the rollout.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepProgress>,
    /// True while the hub cannot advance the rollout, for example because it does not know yet what some cluster has or
    /// should have. The other fields of the rollout's status may then be outdated.
    #[serde(default, skip_serializing_if = "is_false")]
    pub undecided: bool,
    /// The last value of the annotation `spokesync.io/reconcile-at` that the rollout has handled. A new value, which
    /// `spokesync rollout retry` sets, retries the failed clusters.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// A counter that grows each time a rollout completes. Agents keep the content that a rollback would return to
    /// until it grows.
    pub cycle: i64,
    /// The hub's record of which clusters have had their turn. It lists the clusters that are updating or have failed,
    /// and one successful cluster of each step. A cluster is sent new content only after it is listed here, so a
    /// restart of the hub loses no decision.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub admissions: Vec<Admission>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AwaitedApproval {
    /// The name of the step that needs the approval.
    pub step: String,
    /// The number of the revision in `status.history`.
    pub revision: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Newcomer {
    /// The name of the cluster's WorkloadCluster.
    pub cluster: String,
    /// The number of the revision in `status.history` that the cluster gets.
    pub revision: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RolloutState {
    #[default]
    Progressing,
    AwaitingApproval,
    Paused,
    Halted,
    RolledBack,
    Complete,
}

impl RolloutState {
    pub const ALL: [Self; 6] = [
        Self::Progressing,
        Self::AwaitingApproval,
        Self::Paused,
        Self::Halted,
        Self::RolledBack,
        Self::Complete,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Progressing => "Progressing",
            Self::AwaitingApproval => "AwaitingApproval",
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

/// The progress of one step of a rollout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StepProgress {
    /// The step's name, or `(rest)` for the clusters that no step selects.
    pub name: String,
    /// The number of clusters in the step. It is the sum of the step's other counts.
    pub clusters: i64,
    /// The number of the step's clusters that have the revision and count as updated.
    pub updated: i64,
    /// The number of the step's clusters that have been given the revision and have yet to prove healthy.
    pub updating: i64,
    /// The number of the step's clusters that did not become healthy within `progressDeadline`.
    pub failed: i64,
    /// The number of the step's clusters that are waiting for their turn.
    pub waiting: i64,
    /// The number of the step's clusters that cannot take the revision at present, for example because they are
    /// disconnected, suspended or outside their windows. They catch up later.
    pub skipped: i64,
    /// When the step was done, if it has `soak`. The soak counts from this time.
    #[serde(default, rename = "finishedAt", skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
}

/// The record that one cluster has had its turn in a rollout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Admission {
    /// The name of the cluster's WorkloadCluster.
    pub cluster: String,
    /// A digest of the content that the cluster is allowed to receive.
    pub content: String,
    /// When the cluster's turn began. `progressDeadline` counts from this time.
    pub since: Time,
    /// How the cluster's update stands. `Updating`: it has yet to prove healthy. `Repairing`: the same, but it was
    /// already unhealthy before its turn, so it does not count against `maxUnavailable`. `Failed`: it did not become
    /// healthy within `progressDeadline`. `Succeeded`: it has proved healthy.
    pub phase: AdmissionPhase,
    /// A digest of the content with which the cluster was healthy when its turn began, if it was. A rollback returns the
    /// cluster to that content.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub healthy_content: String,
    /// Why the cluster has failed. It is recorded only for the first 10 failed clusters.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cause: String,
    /// The measurements of the step's Prometheus checks so far.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckProgress>,
    /// The name of the check that the cluster has failed, if it has.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub failed_check: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AdmissionPhase {
    Updating,
    Repairing,
    Failed,
    Succeeded,
}
