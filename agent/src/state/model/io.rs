//! All that goes into and comes out of the agent's core, besides the frames of the link.

use std::sync::Arc;

use bytes::Bytes;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use spokesync_proto::{Clause, Digest, GroupKind, Manifest, ObjectKey, UnitId, wire};
use spokesync_runtime::{
    ApiError, Identity, RawObject, ResourceType,
    watch::{Query, WatchEvent},
};

use super::{
    prospect::{Proposal, Prospect},
    stored::Ledger,
    tracked::ConfigId,
};
use crate::object::{Clue, Finding, Removal};

#[derive(Debug)]
pub enum Input {
    Watched(GroupKind, WatchId, WatchEvent),
    /// Answers `Action::Locate`: the version in which the kind is served, if it is.
    Located(GroupKind, Option<ResourceType>),
    /// Answers `Action::WatchAutoscalers`.
    Autoscaler(WatchEvent),
    /// An event from the watch on the agent's own Namespace.
    Home(WatchEvent),
    Surveyed(wire::Facts),
    /// Answers `Action::WatchConfig`.
    Config(ConfigId, WatchEvent),
    /// Answers `Action::LookUp`, any number of times.
    LookedUp(Bytes, wire::answer::Finding),
    /// Answers `Action::Diagnose`.
    Diagnosed(ObjectKey, Option<Finding>),
    /// Answers `Action::Read`, `Action::Measure` or `Action::LookUpOnce`.
    Read(wire::Reading),
    /// Answers `Action::Check`.
    Checked((UnitId, Clause, Identity), Result<(), ApiError>),
    /// Answers `Action::DryRun`.
    DryRunDone(DryRunId, Vec<Prospect>),
    /// Answers `Action::Run`.
    Finished(ObjectKey, Outcome),
    /// Answers `Action::Store`: any number of failures, then success or `StoreGivenUp`.
    Stored(Result<(), String>),
    StoreGivenUp,
}

#[derive(Debug)]
pub enum Action {
    /// Starts a watch on the kind, in place of any watch that the kind has.
    Watch(GroupKind, WatchId, Query),
    StopWatching(GroupKind),
    Locate(GroupKind),
    WatchAutoscalers(Query),
    /// Starts a watch on one ConfigMap or Secret. `None` ends the watch.
    WatchConfig(ConfigId, Option<Query>),
    /// Follows the object that a lookup names. `None` ends the lookup with this ID.
    LookUp(Bytes, Option<wire::Lookup>),
    Diagnose(ObjectKey, Clue, Identity),
    Read(u64, wire::ObjectQuery, Identity),
    Measure(u64, wire::MetricQuery, Identity),
    LookUpOnce(u64, wire::Lookup, Identity),
    /// Answers the question with this ID, on the second connection.
    Answer(u64),
    /// A dry run, to learn whether a tenant may write the object.
    Check(UnitId, Clause, Identity),
    /// Has the cluster surveyed again soon, because the kinds that it serves have changed.
    Survey,
    DryRun(DryRunId, Vec<Proposal>),
    Store(Ledger),
    Run(Operation),
}

#[derive(Debug)]
pub struct Operation {
    pub key: ObjectKey,
    pub resource: ResourceType,
    pub identity: Identity,
    pub task: Task,
    /// If the API server refuses the operation, its message must not be quoted.
    pub is_confidential: bool,
}

#[derive(Debug)]
pub enum Task {
    Apply(Apply),
    Remove(Remove),
    /// Sets the object's owner references to `owners`, provided that it is still at this resourceVersion.
    Disown {
        resource_version: String,
        owners: Vec<OwnerReference>,
    },
}

#[derive(Debug)]
pub struct Apply {
    pub manifest: Arc<Manifest>,
    /// The unit whose content is applied.
    pub unit: UnitId,
    pub cause: Cause,
    /// The UID of the object to change. Without a UID, the apply can only create the object.
    pub uid: Option<String>,
    /// This agent has created the object or is about to, or the object is to count as if it had.
    pub created: bool,
    /// JSON pointers to the fields that stay as they are.
    pub kept: Vec<String>,
    /// JSON pointers to fields that stay as they are only where the live object has them.
    pub preserved: Vec<String>,
    /// The fields that Helm has written become ours before the apply.
    pub succeeds_helm: bool,
    /// The object may be deleted and created again, if that is the only way to change it.
    pub replaceable: bool,
    /// No unit delivers the object's Namespace, so a bare Namespace is created if it is missing.
    pub bare_namespace: bool,
}

impl Apply {
    /// JSON pointers to the fields that stay as they are in this live object.
    pub fn kept_in(&self, live: &serde_json::Value) -> Vec<String> {
        let present = self.preserved.iter().filter(|pointer| live.pointer(pointer).is_some());
        self.kept.iter().chain(present).cloned().collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Missing,
    Changed,
    Drifted,
    /// The object existed before, and is adopted.
    Foreign,
}

/// A removal that takes effect only if the object still has this UID and resourceVersion.
#[derive(Debug)]
pub struct Remove {
    pub uid: String,
    pub resource_version: String,
    pub how: Removal,
    /// Something waits until the object has vanished, which a finalizer can delay.
    pub is_awaited: bool,
    /// The object has an operator's finalizer.
    pub needs_an_operator: bool,
}

#[derive(Debug)]
pub enum Outcome {
    Applied(RawObject),
    Removed,
    Disowned(RawObject),
    /// The object is not as the operation presumed, so the operation was not carried out. This is the object as it was
    /// found, or `None` if it is missing.
    Found(Option<RawObject>),
    Failed(ApiError),
}

/// Identifies a watch, so that its events can be told from those that an earlier watch left in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WatchId(pub u64);

/// Tells one dry run of a unit from any other.
#[derive(Debug)]
pub struct DryRunId {
    pub unit: UnitId,
    /// The digest of the content, the attempt and the user.
    pub digest: Digest,
}
