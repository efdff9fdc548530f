use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, LocalReference, is_false, is_zero};

/// Where notifications go, and which ones.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "Notifier",
    namespaced,
    status = "NotifierStatus",
    doc = "A Notifier tells a chat, a webhook or a git host of failures, recoveries and rollouts. In the hub's namespace it sees the whole fleet, and in a tenant's only that namespace.",
    printcolumn = r#"{"name":"Type","type":"string","jsonPath":".spec.type"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct NotifierSpec {
    /// The kind of receiver. `CloudEvents` posts a structured CloudEvent. `Slack` posts to an incoming webhook, and
    /// `Teams` to the webhook of a workflow. `CommitStatus` sets a status on the commit that an owner delivers.
    pub r#type: NotifierType,
    /// For `CommitStatus`: the software of the git host. It can be left out for `github.com` and `gitlab.com`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider: Option<GitProvider>,
    /// The Secret with the receiver's URL in `address`. For `CommitStatus` that is the repository's web address. The
    /// optional `token` is sent as a bearer token, and `ca.crt` is trusted besides the system's CAs.
    pub secret_ref: LocalReference,
    /// If true, `address` may be plain HTTP.
    #[serde(default, skip_serializing_if = "is_false")]
    pub insecure: bool,
    /// The owners to report on, at most 64 filters of which any must match. The default is all that the Notifier sees.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub owners: Vec<OwnerFilter>,
    /// The events to report. The default is all, but with `owners` it leaves out the two about clusters. `CommitStatus`
    /// ignores this field.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub events: Vec<NotificationEvent>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum NotifierType {
    #[default]
    CloudEvents,
    Slack,
    Teams,
    CommitStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GitProvider {
    GitHub,
    GitLab,
    Gitea,
}

/// Matches the owners that have all of the fields that are set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerFilter {
    /// The owner's kind: `BindingPolicy`, `Delivery`, or the kind of a Facade.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kind: String,
    /// The owner's namespace.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The owner's name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// Labels that the owner must have.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum NotificationEvent {
    Failed,
    RolledBack,
    ApprovalNeeded,
    DeletionsHeld,
    ClusterDisconnected,
    Recovered,
    Delivered,
}

/// Whether notifications arrive, and the record by which none is lost or repeated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NotifierStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The Notifier's conditions. `Ready` is false if its Secret cannot be used, or the last notification did not
    /// arrive.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The number of notifications that have been made.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub serial: i64,
    /// The notifications that have yet to arrive, oldest first and at most 100.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outbox: Vec<Notification>,
    /// What has been said of each owner and cluster. It is absent until the Notifier has first looked at the fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reported: Option<BTreeMap<String, Reported>>,
}

/// One message, about one or more owners or clusters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Notification {
    /// The notification's number. It stays the same when the notification is sent again.
    pub id: i64,
    /// When the notification was made.
    pub time: Time,
    /// What has happened. A commit status has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub event: Option<NotificationEvent>,
    /// The first 20 owners or clusters that it is about, such as `Delivery/team-a/shop`.
    pub subjects: Vec<String>,
    /// The number of owners or clusters that it is about.
    pub count: i64,
    /// The cause, or the progress.
    pub message: String,
    /// The commit and its state, for a commit status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<CommitState>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CommitState {
    /// The commit's hash.
    pub sha: String,
    /// How the commit's delivery stands.
    pub phase: CommitPhase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CommitPhase {
    Pending,
    Succeeded,
    Failed,
    Superseded,
}

/// What a Notifier has said of one owner or cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Reported {
    /// The failure that was reported, and has not been followed by a recovery.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub failure: String,
    /// The revision and the step for which an approval was asked, or the progress in the last commit status.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub stage: String,
    /// The last revision that was delivered.
    #[serde(skip_serializing_if = "is_zero")]
    pub delivered: i64,
    /// The revision that an undo has gone back to.
    #[serde(skip_serializing_if = "is_zero")]
    pub undo: i64,
    /// The last commit status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<CommitState>,
}
