//! All that goes into and comes out of the agent's core, besides the frames of the link.

use std::sync::Arc;

use bytes::Bytes;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use spokesync_proto::{Clause, GroupKind, Manifest, ObjectKey, Unit, UnitId, wire};
use spokesync_runtime::{
    ApiError, Identity, RawObject, ResourceType,
    watch::{Query, WatchEvent},
};

use super::{stored::Ledger, tracked::ConfigId};
use crate::object::{Clue, Finding, Problem, Removal};

#[derive(Debug)]
pub enum Input {
    Watched(GroupKind, WatchId, WatchEvent),
    /// Answers `Action::Locate`: the version in which the kind is served, if it is.
    Located(GroupKind, Option<ResourceType>),
    /// Answers `Action::WatchAutoscalers`.
    Autoscaler(WatchEvent),
    /// About the agent's own Namespace.
    Home(WatchEvent),
    Surveyed(wire::Facts),
    /// Answers `Action::WatchConfig`.
    Config(ConfigId, WatchEvent),
    /// Answers `Action::LookUp`, any number of times.
    LookedUp(Bytes, wire::answer::Finding),
    /// Answers `Action::Diagnose`.
    Diagnosed(ObjectKey, Option<Finding>),
    /// Answers `Action::Read`.
    Read(wire::Reading),
    /// Answers `Action::Check`.
    Checked((UnitId, Clause, Identity), Result<(), ApiError>),
    /// Answers `Action::DryRun`.
    DryRunDone(UnitId, Vec<(ObjectKey, Problem)>),
    /// Answers `Action::Run`.
    Finished(ObjectKey, Outcome),
    /// Answers `Action::Store`: any number of failures, then success or `StoreGivenUp`.
    Stored(Result<(), String>),
    StoreGivenUp,
}

#[derive(Debug)]
pub enum Action {
    /// Replaces any watch that the kind has.
    Watch(GroupKind, WatchId, Query),
    StopWatching(GroupKind),
    Locate(GroupKind),
    WatchAutoscalers(Query),
    /// `None` ends the watch.
    WatchConfig(ConfigId, Option<Query>),
    /// Follows the object of a lookup. `None` ends that.
    LookUp(Bytes, Option<wire::Lookup>),
    Diagnose(ObjectKey, Clue, Identity),
    Read(u64, wire::ObjectQuery, Identity),
    /// A dry run, to learn whether a tenant may write the object.
    Check(UnitId, Clause, Identity),
    /// The cluster's kinds have changed.
    Survey,
    DryRun(UnitId, Unit, Identity, Vec<wire::Release>),
    Store(Ledger),
    Run(Operation),
}

#[derive(Debug)]
pub struct Operation {
    pub key: ObjectKey,
    pub resource: ResourceType,
    pub identity: Identity,
    pub task: Task,
    /// A refusal must not be quoted.
    pub is_confidential: bool,
}

#[derive(Debug)]
pub enum Task {
    Apply(Apply),
    Remove(Remove),
    /// Leave the object, in exactly this state, with these owners.
    Disown {
        resource_version: String,
        owners: Vec<OwnerReference>,
    },
}

#[derive(Debug)]
pub struct Apply {
    pub manifest: Arc<Manifest>,
    /// Whose content it is.
    pub unit: UnitId,
    pub cause: Cause,
    /// The UID of the object that is meant. Without it, the object is only created.
    pub uid: Option<String>,
    /// This agent created it or is about to, or it is to count as if it had.
    pub created: bool,
    /// JSON pointers to the fields that stay as they are.
    pub kept: Vec<String>,
    /// JSON pointers to more such fields, which stay only where the object has them.
    pub preserved: Vec<String>,
    /// The fields that Helm has written become ours first.
    pub succeeds_helm: bool,
    /// It may be deleted, if that is the only way to change it.
    pub replaceable: bool,
    /// No unit brings its Namespace, so a missing one is created bare.
    pub bare_namespace: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Missing,
    Changed,
    Drifted,
    /// It was there before, and is adopted.
    Foreign,
}

/// A removal that counts only for the object in exactly this state.
#[derive(Debug)]
pub struct Remove {
    pub uid: String,
    pub resource_version: String,
    pub how: Removal,
    /// Something waits until it has vanished, which a finalizer can put off.
    pub is_awaited: bool,
    /// It has an operator's finalizer.
    pub needs_an_operator: bool,
}

#[derive(Debug)]
pub enum Outcome {
    Applied(RawObject),
    Removed,
    Disowned(RawObject),
    /// Nothing was done, because the object is not as the operation presumed, but like this.
    Found(Option<RawObject>),
    Failed(ApiError),
}

/// Tells the events of a watch from those that an earlier one left in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WatchId(pub u64);
