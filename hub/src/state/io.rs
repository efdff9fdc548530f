//! All that goes into and comes out of the hub's core.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use serde_json::Value;
use spokesync_api::{
    Binding, BindingPolicy, ClusterIdentity, CombinedStatus, Component, CustomTransform, Delivery, Facade,
    FleetReport, Package, Source, StatusCollector, TenantGrant, ValuesKind, WorkloadCluster,
    names::{ClusterName, PROPERTIES_NAMESPACE},
};
use spokesync_proto::{
    GroupKind, ObjectKey, Picture,
    wire::{Lookup, Orders, answer::Finding},
};
use spokesync_render::Data;
use spokesync_runtime::{
    ApiError, Event, Name, RawObject, ResourceType, View,
    survey::Survey,
    watch::{Query, WatchEvent},
};

use super::InstallJob;
use crate::{
    BindingName,
    deliver::{FetchDone, FetchJob, Key, RenderDone, RenderJob},
    fleet::{AgentFacts, Report},
    jobs::{Done, Job},
    join::former::FormerCluster,
    resolve::{Kinds, WatchChange, WatchId, managed_clusters},
};

/// The types of Secret that no Delivery can read. Some of them are also large, or many.
const PRIVATE_SECRETS: [&str; 9] = [
    "spokesync.io/agent-kinds",
    "spokesync.io/former-clusters",
    "spokesync.io/ca",
    "spokesync.io/join-token",
    "spokesync.io/agent-identity",
    "spokesync.io/agent-ledger",
    "spokesync.io/agent-chunk",
    "helm.sh/release.v1",
    "kubernetes.io/service-account-token",
];

/// Durations are measured on `instant`; `wall` only goes into timestamps.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub wall: Timestamp,
}

/// The kinds that steer the hub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Control {
    Policies,
    Bindings,
    Clusters,
    Transforms,
    Collectors,
    Combined,
    FleetReport,
    Sources,
    Packages,
    Deliveries,
    Facades,
    Grants,
    PropertyConfigMaps,
    PropertySecrets,
    ManagedClusters,
}

impl Control {
    /// All but those that a hub need not have.
    pub const ALWAYS: [Self; 14] = [
        Self::Policies,
        Self::Bindings,
        Self::Clusters,
        Self::Transforms,
        Self::Collectors,
        Self::Combined,
        Self::FleetReport,
        Self::Sources,
        Self::Packages,
        Self::Deliveries,
        Self::Facades,
        Self::Grants,
        Self::PropertyConfigMaps,
        Self::PropertySecrets,
    ];

    pub fn resource(self) -> ResourceType {
        self.query().resource
    }

    pub fn query(self) -> Query {
        let properties = |resource| Query { namespace: PROPERTIES_NAMESPACE.into(), ..Query::all(resource) };
        match self {
            Self::Policies => Query::all(ResourceType::of::<BindingPolicy>()),
            Self::Bindings => Query::all(ResourceType::of::<Binding>()),
            Self::Clusters => Query::all(ResourceType::of::<WorkloadCluster>()),
            Self::Transforms => Query::all(ResourceType::of::<CustomTransform>()),
            Self::Collectors => Query::all(ResourceType::of::<StatusCollector>()),
            Self::Combined => Query::all(ResourceType::of::<CombinedStatus>()),
            Self::FleetReport => Query::all(ResourceType::of::<FleetReport>()),
            Self::Sources => Query::all(ResourceType::of::<Source>()),
            Self::Packages => Query::all(ResourceType::of::<Package>()),
            Self::Deliveries => Query::all(ResourceType::of::<Delivery>()),
            Self::Facades => Query::all(ResourceType::of::<Facade>()),
            Self::Grants => Query::all(ResourceType::of::<TenantGrant>()),
            Self::PropertyConfigMaps => properties(ResourceType::of::<ConfigMap>()),
            Self::PropertySecrets => properties(ResourceType::of::<Secret>()),
            Self::ManagedClusters => Query { view: View::Metadata, ..Query::all(managed_clusters()) },
        }
    }
}

/// What is followed only while something needs it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Feed {
    ManagedClusters,
    Namespaces,
    /// Of this namespace.
    Configs(ValuesKind, String),
    /// These two are of the Facade of this name.
    Definition(Arc<str>),
    Instances(Arc<str>),
    ClusterApi,
}

impl Feed {
    pub fn namespaces() -> Query {
        Query { view: View::Metadata, ..Query::all(ResourceType::of::<Namespace>()) }
    }

    pub fn configs(kind: ValuesKind, namespace: &str) -> Query {
        let resource = if kind == ValuesKind::Secret {
            ResourceType::of::<Secret>()
        } else {
            ResourceType::of::<ConfigMap>()
        };
        without_private_secrets(Query { namespace: namespace.into(), ..Query::all(resource) })
    }
}

/// Names one of the hub's watches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Watched {
    Control(Control),
    Feed(Feed),
    Workload(GroupKind),
}

/// A watch that must have shown all that exists now, or `only` this object.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub watched: Watched,
    pub only: Option<Name>,
}

pub fn without_private_secrets(query: Query) -> Query {
    let private =
        PRIVATE_SECRETS.iter().filter(|_| query.resource.is_secret()).map(|name| format!("type!={name}"));
    let fields = Vec::from_iter(private.chain([query.fields.clone()]).filter(|field| !field.is_empty()));
    Query { fields: fields.join(","), ..query }
}

pub enum Input {
    Control(Control, WatchEvent),
    /// Answers `Action::Follow`.
    Followed(Feed, WatchEvent),
    /// Answers `Action::LookUp`, any number of times. With the resourceVersion of the object.
    LookedUp(Bytes, Finding, String),
    /// Answers `Action::CatchUp`.
    CaughtUp(Result<(), String>),
    /// Answers `Action::InstallAgent`.
    Installed(Key, Result<(), String>),
    /// Answers `Action::ProbeExpanders`.
    Expanders(Vec<Component>),
    Kinds(Kinds),
    /// Of the hub's own API server.
    Surveyed(Survey),
    Workload(GroupKind, WatchId, WatchEvent),
    /// Answers `Action::Fetch`.
    Fetched(GroupKind, WatchId, RawObject),
    /// Answers `Action::FindMarks`.
    MarksFound(GroupKind),
    /// Answers `Action::Write`, with the resourceVersion that it led to.
    Written(WriteKey, Result<String, ApiError>),
    /// Answers `Action::Run`.
    Done(Done),
    /// Answers `Action::FetchSource`.
    SourceFetched(FetchDone),
    /// Answers `Action::Render`.
    Rendered(RenderDone),
    /// Answers `Action::ProbePrograms`.
    Programs(Vec<Component>),
    /// Answers `Action::CheckInstallation`.
    StillInstalled,
    Connected(ClusterName, AgentFacts),
    Reported(ClusterName, Report),
    Disconnected(ClusterName),
}

pub enum Action {
    /// `None` stops it.
    Follow(Feed, Option<Query>),
    /// Likewise.
    LookUp(Bytes, Option<Lookup>),
    InstallAgent(Box<InstallJob>),
    /// Each with its name in the report.
    ProbeExpanders(Vec<(String, Data)>),
    Run(Job),
    FetchSource(Box<FetchJob>),
    Render(Box<RenderJob>),
    /// Find out which helm and kustomize there are.
    ProbePrograms,
    Watch(WatchChange),
    Fetch(Fetch),
    /// Look in these unwatched kinds for status that an earlier hub process returned.
    FindMarks(Vec<ResourceType>),
    /// Who holds this name now. A stream under any other identity must end.
    Enrol(ClusterName, Option<ClusterIdentity>),
    /// All that the hub now wants of a connected cluster.
    Publish(ClusterName, Picture, Orders),
    /// See that `Settings::installation` still holds, and stop the hub if not.
    CheckInstallation,
    /// Answer once these watches have delivered all that has happened until now.
    CatchUp(Vec<Probe>),
    Remember(FormerCluster),
    Audit(ClusterName, &'static str),
    Announce(Event),
    Warn(ObjectKey, &'static str),
    /// A cluster has confirmed a change, this long after the hub saw it.
    Delivered(Duration),
    Write(WriteKey, Write),
}

/// Read these objects, whose bodies were not kept.
#[derive(Debug)]
pub struct Fetch {
    pub kind: GroupKind,
    pub watch: WatchId,
    pub resource: ResourceType,
    pub names: HashSet<Name>,
    /// They are so large a part of their kind that a list is the cheaper way.
    pub by_list: bool,
}

/// An object that the hub writes to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteKey {
    Binding(BindingName),
    Policy(BindingName),
    Cluster(ClusterName),
    Transform(Arc<str>),
    Collector(Arc<str>),
    Combined(Name),
    FleetReport,
    Source(Key),
    Package(Key),
    /// Or an instance.
    Delivery(Key),
    Grant(Arc<str>),
    Facade(Arc<str>),
    /// The CRD of that Facade.
    Definition(Arc<str>),
    /// The WorkloadCluster of that Cluster.
    Enrolment(Key),
    /// The hub's Namespace of a tenant.
    Guard(String),
    Workload(ObjectKey),
}

/// Steps on one object. The first is made only on the state that it was decided on, and each
/// later one only on the result of the one before.
#[derive(Debug, PartialEq)]
pub struct Write {
    pub resource: ResourceType,
    pub name: Name,
    pub uid: String,
    pub resource_version: String,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Create(Value),
    /// A JSON merge patch.
    Merge(Value),
    /// Replaces `.status` whole.
    Status {
        status: Value,
        subresource: bool,
    },
    Delete,
}

impl Write {
    pub fn create(resource: ResourceType, name: Name, steps: Vec<Step>) -> Self {
        Self { resource, name, uid: String::new(), resource_version: String::new(), steps }
    }
}
