//! What the core asks the shell to do, and the results that come back.

use std::{collections::HashSet, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use spokesync_api::{ClusterIdentity, ValuesKind, names::ClusterName};
use spokesync_proto::{
    DesiredState, Digest, GroupKind, ObjectKey,
    wire::{Lookup, Orders},
};
use spokesync_render::{
    Data,
    fetch::{Fetch, Reach, Snapshot},
    render::{Configs, Failure, Rendered, Request},
};
use spokesync_runtime::{Event, Labels, Name, ResourceType, watch::Query};

use crate::model::{DeliveryId, Key, OptionalWatch, WatchId, Watched, Write, WriteKey};

pub enum Action {
    /// Starts a watch, or stops it if there is no query.
    Follow(OptionalWatch, Option<Query>),
    Watch(WatchChange),
    ReadBodies(BodyRequest),
    /// Starts following the hub's own object that a `get` stage reads, or stops if there is no lookup.
    LookUp(Bytes, Option<Lookup>),
    /// Answer once these watches have delivered all that has happened until now.
    CatchUp(CatchUpFor, Vec<Probe>),
    /// Look in these unwatched kinds for status that an earlier hub process returned.
    FindMarks(Vec<ResourceType>),
    /// See that `Settings::installation` still holds, and stop the hub if not.
    CheckInstallation,
    Fetch(Box<FetchJob>),
    Render(Box<RenderJob>),
    InstallAgent(Box<InstallJob>),
    /// Find out which helm and kustomize there are.
    ProbePrograms,
    /// Find out whether these expanders answer. Each is given by its name in the report, and its settings.
    ProbeExpanders(Vec<(String, Data)>),
    /// Says who holds this name now. A stream under any other identity must end.
    SetIdentity(ClusterName, Option<ClusterIdentity>),
    /// All that the hub now wants of a connected cluster.
    Publish(ClusterName, DesiredState, Orders),
    Remember(FormerCluster),
    Write(WriteKey, Write),
    Announce(Event),
    Audit(ClusterName, &'static str),
    Warn(ObjectKey, &'static str),
    /// A cluster has confirmed a change, this long after the hub saw it.
    Delivered(Duration),
}

/// A change to the watches of the kinds that policies select.
#[derive(Debug, PartialEq)]
pub enum WatchChange {
    /// Replaces any watch that the kind has.
    Start {
        kind: GroupKind,
        id: WatchId,
        resource: ResourceType,
    },
    Stop(GroupKind),
}

/// Read these objects, whose bodies were not kept when their watch showed them.
#[derive(Debug)]
pub struct BodyRequest {
    pub cache: BodyCache,
    pub resource: ResourceType,
    pub names: HashSet<Name>,
    /// They are so large a part of their kind that a list is the cheaper way.
    pub by_list: bool,
}

/// The cache that a body is read for.
#[derive(Clone, Debug)]
pub enum BodyCache {
    Workload(GroupKind, WatchId),
    /// The ConfigMaps or the Secrets of this namespace.
    Configs(ValuesKind, String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CatchUpFor {
    /// To be sure that no other owner wants what a cluster is about to remove.
    Removals,
    /// To tell an instance that was deleted from one that goes with its CRD.
    Instances,
}

/// A watch that must have shown all that exists now, or `only` this object.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub watched: Watched,
    pub only: Option<Name>,
}

impl Probe {
    pub fn whole(watched: Watched) -> Self {
        Self { watched, only: None }
    }
}

/// Tells the result of a fetch from that of any other.
#[derive(Clone, Debug)]
pub struct FetchId {
    pub key: Key,
    /// The digest of what is asked, as the Source may be made anew meanwhile.
    pub request: Digest,
    /// It fetches the revision that a Package is pinned to, and not what the Source names now.
    pub is_pinned: bool,
}

pub struct FetchJob {
    pub id: FetchId,
    pub fetch: Fetch,
    pub deploy_key: Option<DeployKey>,
    pub wants_public_key: bool,
}

/// The Secret with a Source's SSH key, which may have to be made.
#[derive(Clone)]
pub struct DeployKey {
    pub secret: Name,
    pub source: String,
    pub source_uid: String,
}

pub struct FetchDone {
    pub id: FetchId,
    pub result: Result<Snapshot, String>,
    pub public_key: Option<String>,
}

pub struct RenderJob {
    pub delivery: DeliveryId,
    pub id: Digest,
    pub request: Request,
    /// The cluster that the render is for, if it may have to read from that.
    pub cluster: Option<ClusterName>,
}

pub struct RenderDone {
    pub delivery: DeliveryId,
    pub id: Digest,
    pub result: Result<Rendered, Failure>,
}

pub struct InstallJob {
    pub key: Key,
    /// The name of the Cluster of Cluster API.
    pub origin: Name,
    pub cluster: ClusterName,
    pub reach: Reach,
    /// The UIDs of the clusters that have joined.
    pub joined: HashSet<String>,
    /// ConfigMaps and Secrets of the hub's namespace, with the agents' values among them.
    pub configs: Configs,
    pub image: String,
    pub token_lifetime: Duration,
}

/// What is kept of a deleted WorkloadCluster, for when its cluster joins again. This is a stored form.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FormerCluster {
    pub name: ClusterName,
    pub cluster_uid: String,
    pub labels: Labels,
    /// Its annotation `spokesync.io/lent-labels`.
    pub lent: Option<String>,
}
