//! The revisions of a policy, a Delivery or an instance, and the undo that goes back to one of them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{is_false, is_zero};

pub const DEFAULT_HISTORY_LIMIT: u32 = 10;

/// The fields of an owner's status that are about its revisions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// The last `spec.historyLimit` revisions, newest first. Edits that are less than two seconds apart are one
    /// revision. The revision that an undo has gone back to, and the last approved one, stay beyond the limit.
    #[serde(default, rename = "history", skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<Revision>,
    /// Present while clusters get an earlier revision in place of the newest, after `spokesync rollout undo`. The undo
    /// ends when the inputs differ from those of the newest revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undo: Option<Undo>,
    /// What came of the last value of the annotation `spokesync.io/undo`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_handled_undo: Option<HandledUndo>,
}

impl History {
    /// The names of the fields in a status.
    pub const FIELDS: [&str; 3] = ["history", "undo", "lastHandledUndo"];

    pub fn get(&self, number: i64) -> Option<&Revision> {
        self.revisions.iter().find(|revision| revision.number == number)
    }

    /// The revision that clusters are to have: the one that an undo has gone back to, or else the newest.
    pub fn in_effect(&self) -> Option<&Revision> {
        match &self.undo {
            Some(undo) => self.get(undo.to),
            None => self.revisions.first(),
        }
    }

    /// Whether both have the same undo in force, and have answered the same request for one.
    pub fn agrees_on_undo(&self, other: &Self) -> bool {
        self.undo == other.undo && self.last_handled_undo == other.last_handled_undo
    }

    /// Says that an undo is in force, if one is.
    pub fn undo_message(&self) -> Option<String> {
        let to = self.undo.as_ref()?.to;
        let newest = self.revisions.first()?.number;
        Some(format!("revision {newest} is undone, and clusters get revision {to} until the inputs change"))
    }
}

/// One state of all that the owner's content is made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    /// The revision's number. The first is 1.
    pub number: i64,
    /// When the hub saw the last edit that belongs to the revision.
    pub time: Time,
    /// A digest of the revision's inputs. It is salted, so it gives away nothing of a Secret.
    pub digest: String,
    /// What came of the revision. `Progressing`: it is on its way. `Delivered`: it has been ready on every cluster that
    /// could take it. `Failed`: it has failed on some cluster. `RolledBack`: its rollout was rolled back. `Undone`:
    /// someone went back from it. `Superseded`: the next revision came before it was delivered.
    pub result: RevisionResult,
    /// The Sources that the revision was rendered from, apart from chart repositories.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<SourceRevision>,
    /// The charts from chart repositories, at most 20, as `name version`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub charts: Vec<String>,
    /// The Packages, as `family version`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<String>,
    /// The number of selected clusters that have this revision now.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub clusters: i64,
    /// The names of the first five of those clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_names: Vec<String>,
    /// The steps of the rollout that were approved for this revision.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approvals: Vec<GivenApproval>,
    /// Present if templates make the content differ by cluster. The hub tells by it when a change to a cluster's labels
    /// is a new revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variation: Option<Variation>,
}

impl Revision {
    pub fn is_approved_for(&self, step: &str) -> bool {
        self.approvals.iter().any(|approval| approval.step == step && !approval.lapsed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RevisionResult {
    Progressing,
    Delivered,
    Failed,
    RolledBack,
    Undone,
    Superseded,
}

impl RevisionResult {
    /// Whether something speaks against delivering the revision again.
    pub fn is_bad(self) -> bool {
        matches!(self, Self::Failed | Self::RolledBack | Self::Undone)
    }
}

/// What one Source had when a revision was made.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct SourceRevision {
    /// The name of the Source.
    pub name: String,
    /// The Source's URL.
    pub url: String,
    /// The Source's revision, such as `main@sha1:` and a commit.
    pub revision: String,
    /// The first line of the commit's message. Only a git Source has it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub subject: String,
    /// The name of the commit's author. Only a git Source has it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub author: String,
}

/// The record that someone has approved one step for one revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GivenApproval {
    /// The name of the step.
    pub step: String,
    /// The user name of the approver, as the API server has authenticated it.
    pub approver: String,
    /// When the approval was given.
    pub time: Time,
    /// True if the approval no longer counts, because a cluster's labels changed during an undo.
    #[serde(default, skip_serializing_if = "is_false")]
    pub lapsed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Variation {
    /// A digest of the names of the clusters.
    pub clusters: String,
    /// A digest of what the templates come to on each of those clusters.
    pub choices: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Undo {
    /// The number of the revision that clusters get.
    pub to: i64,
    /// When the undo took effect.
    pub time: Time,
    /// The value of the annotation `spokesync.io/undo` that asked for it.
    pub request: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HandledUndo {
    /// The value of the annotation.
    pub request: String,
    /// Why the undo was refused. It is absent if the undo was carried out.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub refusal: String,
}

/// The value of the annotation `spokesync.io/undo`, as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UndoRequest {
    /// Any text that tells this request from the last, such as the time.
    pub at: String,
    /// The revision to go back to. Without it, the hub chooses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<i64>,
}
