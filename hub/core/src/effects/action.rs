//! What the core asks the shell to do, and the results that come back.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};
use spokesync_api::{ClusterIdentity, Right, ValuesKind, names::ClusterName};
use spokesync_expression::check::PassIf;
use spokesync_proto::{
    DesiredState, Digest, GroupKind, ObjectKey,
    wire::{Lookup, MetricQuery, Orders},
};
use spokesync_render::{
    Data,
    fetch::{Fetch, FetchError, Post, Reach, Snapshot},
    render::{Configs, Failure, Rendered, Request},
};
use spokesync_runtime::{Event, Labels, Name, ResourceType, watch::Query};

use crate::model::{
    DeliveryId, Key, OptionalWatch, OwnerId, Recording, RevisionId, WatchId, Watched, Write, WriteKey,
};

pub enum Action {
    /// Starts a watch, or stops it if there is no query.
    Follow(OptionalWatch, Option<Query>),
    Watch(WatchChange),
    ReadBodies(BodyRequest),
    /// Starts watching the object on the hub that a `get` stage reads, or stops if there is no lookup.
    LookUp(Bytes, Option<Lookup>),
    /// Asks for an answer once these watches have delivered every change made so far.
    CatchUp(CatchUpFor, Vec<Probe>),
    /// Searches these unwatched kinds for objects to which an earlier hub process returned status.
    FindMarks(Vec<ResourceType>),
    /// Checks that `Settings::installation` is still current, and stops the hub if it is not.
    CheckInstallation,
    Fetch(Box<FetchJob>),
    Render(Box<RenderJob>),
    /// Stores a revision's recording in Secrets.
    SaveRevision(RevisionId, Recording),
    LoadRevision(RevisionId),
    /// Finds out whether the API server has checked the approver of an Approval that was created at this time.
    Vouch(RequestId, Option<Time>),
    /// Signs the certificate for an Inspection.
    Certify(CertifyJob),
    Measure(Box<MeasureJob>),
    Notify(Sending, Box<Post>),
    InstallAgent(Box<InstallJob>),
    /// Deletes the load balancers, and perhaps the volumes, of an enrolled cluster that is about to be deleted.
    Sweep(Box<SweepJob>),
    /// Finds out which versions of helm and kustomize are installed.
    ProbePrograms,
    /// Finds out whether these expanders answer. Each is given as its name in the FleetReport and its settings.
    ProbeExpanders(Vec<(String, Data)>),
    /// Sets the identity that holds this cluster name. A stream under any other identity must end.
    SetIdentity(ClusterName, Option<ClusterIdentity>),
    /// Sets whether the hub runs this cluster's agent itself.
    SetBuiltIn(ClusterName, bool),
    /// Hands a connected cluster its complete desired state.
    Publish(ClusterName, DesiredState, Orders),
    /// Stores the labels of a deleted WorkloadCluster, in case its cluster joins again.
    Remember(FormerCluster),
    Write(WriteKey, Write),
    Announce(Event),
    Audit(ClusterName, &'static str),
    Warn(ObjectKey, &'static str),
    /// Records that a cluster has confirmed a change, this long after the hub saw the change.
    Delivered(Duration),
}

/// A change to the watches of the kinds that policies select.
#[derive(Debug, PartialEq)]
pub enum WatchChange {
    /// Starts a watch of the kind, in place of any existing one.
    Start {
        kind: GroupKind,
        id: WatchId,
        resource: ResourceType,
    },
    Stop(GroupKind),
}

/// A request to read objects whose bodies were not cached when their watch delivered them.
#[derive(Debug)]
pub struct BodyRequest {
    pub cache: BodyCache,
    pub resource: ResourceType,
    pub names: HashSet<Name>,
    /// Whether the objects are so large a share of their kind that one list is cheaper than a get for each.
    pub by_list: bool,
}

/// The cache that a body is read for.
#[derive(Clone, Debug)]
pub enum BodyCache {
    Workload(GroupKind, WatchId),
    /// The ConfigMaps or the Secrets of this namespace.
    Configs(ValuesKind, String),
}

/// Why the core waits for its watches to catch up with the API server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CatchUpFor {
    /// The core must be sure that no other owner wants what a cluster is about to remove.
    Removals,
    /// The core must tell an instance that was itself deleted from an instance that goes because its CRD is deleted.
    Instances,
}

/// A watch that must catch up with the API server: for all its objects, or just for the object named by `only`.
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

/// Identifies a fetch, so that its result can be told from the result of any other fetch.
#[derive(Clone, Debug)]
pub struct FetchId {
    pub key: Key,
    /// The digest of the request. The key alone is not enough, as the Source may be recreated during the fetch.
    pub request: Digest,
    pub purpose: FetchPurpose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FetchPurpose {
    /// The Source's current revision.
    Source,
    /// The revision that a Package is pinned to.
    Package,
    /// The revision that an owner's history has recorded.
    Replay,
}

pub enum LoadError {
    /// The API server cannot be reached, so nothing is known of the revision.
    Unanswered,
    Unusable(String),
}

/// Identifies an Approval or an Inspection.
#[derive(Clone)]
pub struct RequestId {
    pub key: Key,
    pub uid: String,
}

pub struct CertifyJob {
    pub id: RequestId,
    pub right: Right,
    /// The certificate signing request.
    pub request: Vec<u8>,
}

pub struct Certified {
    /// The certificate in PEM.
    pub certificate: String,
    /// The digests of its public key, and of the CA's certificate.
    pub public_key: Digest,
    pub ca: Digest,
}

/// Identifies one notification of one Notifier.
#[derive(Clone)]
pub struct Sending {
    pub notifier: RequestId,
    pub id: i64,
}

/// Identifies one check on one cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Measurement {
    pub owner: OwnerId,
    pub cluster: ClusterName,
    pub check: String,
}

pub struct MeasureJob {
    pub id: Measurement,
    /// The `content` and the `since` of the cluster's admission.
    pub turn: (String, Time),
    pub subject: Probing,
    /// The same query on clusters that still run the old revision.
    pub baseline: Vec<Probing>,
    pub pass_if: Arc<PassIf>,
}

/// One query to one cluster.
pub struct Probing {
    pub cluster: ClusterName,
    pub identity: String,
    pub query: MetricQuery,
}

pub struct MeasureDone {
    pub id: Measurement,
    pub turn: (String, Time),
    /// Whether the measurement has passed, or why not. It is `None` if a cluster's link broke meanwhile.
    pub result: Option<Result<(), String>>,
}

pub struct FetchJob {
    pub id: FetchId,
    pub fetch: Fetch,
    pub deploy_key: Option<DeployKey>,
    pub wants_public_key: bool,
}

/// The Secret with a Source's SSH key. The shell creates the Secret if it does not exist.
#[derive(Clone)]
pub struct DeployKey {
    pub secret: Name,
    pub source: String,
    pub source_uid: String,
}

pub struct FetchDone {
    pub id: FetchId,
    pub result: Result<Snapshot, FetchError>,
    pub public_key: Option<String>,
}

pub struct RenderJob {
    pub delivery: DeliveryId,
    pub id: Digest,
    pub request: Request,
    /// The cluster that the render is for, if the render may have to read from that cluster.
    pub cluster: Option<ClusterName>,
}

pub struct RenderDone {
    pub delivery: DeliveryId,
    pub id: Digest,
    pub result: Result<Rendered, Failure>,
}

#[derive(Clone, PartialEq)]
pub struct SweepJob {
    pub key: Key,
    /// The name of the Cluster of Cluster API.
    pub origin: Name,
    /// The UID of the cluster that has joined. Nothing is deleted if the kubeconfig leads to any other.
    pub cluster_uid: String,
    pub reach: Reach,
    pub removes_volumes: bool,
    /// Cluster API has begun to delete the control plane, so an API server that does not answer will not come back.
    pub is_too_late_to_wait: bool,
}

#[derive(Clone, Debug)]
pub enum SweepResult {
    Clean,
    /// Something has been deleted, and is still there.
    Waiting(String),
    Failed(String),
    /// No later sweep can succeed either.
    Impossible(String),
}

pub struct InstallJob {
    pub key: Key,
    /// The name of the Cluster API Cluster that is being enrolled.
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

/// What the hub remembers of a deleted WorkloadCluster, in case its cluster joins again. It is stored in this form.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FormerCluster {
    pub name: ClusterName,
    pub cluster_uid: String,
    pub labels: Labels,
    /// The WorkloadCluster's annotation `spokesync.io/lent-labels`.
    pub lent: Option<String>,
}
