//! What the hub watches. A kind that configures the hub appears in only two places: the table here, and the part that
//! handles the kind.

use std::{hash::Hash, sync::Arc};

use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use spokesync_api::{
    Approval, Binding, BindingPolicy, ChangeInspection, CombinedStatus, CustomTransform, Delivery, Facade,
    FleetReport, Inspection, LogInspection, Notifier, Package, SignIn, Source, StatusCollector, TenantGrant,
    ValuesKind, WorkloadCluster, names::PROPERTIES_NAMESPACE,
};
use spokesync_proto::{GroupKind, wire::ResourcePattern};
use spokesync_runtime::{RawObject, ResourceType, View, discovery::Served, watch::Query};

use super::{notice::Synopsis, recording::REVISION_SECRET};

macro_rules! control_kinds {
    ($($kind:ident => $row:expr,)*) => {
        /// A kind whose objects configure the hub. The hub always watches it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum ControlKind {
            $($kind,)*
        }

        impl ControlKind {
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            pub fn row(self) -> KindRow {
                match self {
                    $(Self::$kind => $row,)*
                }
            }
        }
    };
}

// The FleetReport lists the kinds in this order.
control_kinds! {
    Policies => KindRow::of::<BindingPolicy>().vital().taker().summarized(Synopsis::of_policy),
    Bindings => KindRow::of::<Binding>().vital().taker().summarized(Synopsis::of_binding),
    Clusters => KindRow::of::<WorkloadCluster>().vital().summarized(Synopsis::of_cluster),
    Transforms => KindRow::of::<CustomTransform>().summarized(Synopsis::by_errors),
    Collectors => KindRow::of::<StatusCollector>().summarized(Synopsis::by_errors),
    Combined => KindRow::of::<CombinedStatus>(),
    FleetReport => KindRow::of::<FleetReport>().dispensable(),
    Sources => KindRow::of::<Source>().taker().summarized(Synopsis::by_conditions),
    Deliveries => KindRow::of::<Delivery>().vital().taker().summarized(Synopsis::of_delivery),
    Packages => KindRow::of::<Package>().taker().summarized(Synopsis::by_conditions),
    Facades => KindRow::of::<Facade>().vital().taker().summarized(Synopsis::by_conditions),
    Grants => KindRow::of::<TenantGrant>().vital().taker().summarized(Synopsis::by_conditions),
    Notifiers => KindRow::of::<Notifier>().dispensable().summarized(Synopsis::by_conditions),
    Approvals => KindRow::of::<Approval>().dispensable(),
    Inspections => KindRow::of::<Inspection>().dispensable(),
    LogInspections => KindRow::of::<LogInspection>().dispensable(),
    ChangeInspections => KindRow::of::<ChangeInspection>().dispensable(),
    SignIns => KindRow::of::<SignIn>().dispensable(),
    PropertyConfigMaps => KindRow::of::<ConfigMap>().within(PROPERTIES_NAMESPACE).dispensable(),
    PropertySecrets => KindRow::of::<Secret>().within(PROPERTIES_NAMESPACE).dispensable(),
}

pub struct KindRow {
    resource: fn() -> ResourceType,
    /// The namespace to watch, or the empty string for all namespaces.
    namespace: &'static str,
    /// Whether the hub waits for the first list of this kind before it decides anything.
    pub is_awaited: bool,
    /// Whether the loss of this kind's CRD means that spokesync is being uninstalled.
    pub is_vital: bool,
    /// Whether a change to an object of this kind can make an owner want an object that another owner has dropped.
    pub is_a_taker: bool,
    /// Extracts from an object what Events and the FleetReport say about it.
    pub summarize: Option<fn(&RawObject) -> Option<Synopsis>>,
}

impl KindRow {
    fn of<K: kube::Resource<DynamicType = ()>>() -> Self {
        Self {
            resource: ResourceType::of::<K>,
            namespace: "",
            is_awaited: true,
            is_vital: false,
            is_a_taker: false,
            summarize: None,
        }
    }

    fn within(self, namespace: &'static str) -> Self {
        Self { namespace, ..self }
    }

    fn dispensable(self) -> Self {
        Self { is_awaited: false, ..self }
    }

    fn vital(self) -> Self {
        Self { is_vital: true, ..self }
    }

    fn taker(self) -> Self {
        Self { is_a_taker: true, ..self }
    }

    fn summarized(self, summarize: fn(&RawObject) -> Option<Synopsis>) -> Self {
        Self { summarize: Some(summarize), ..self }
    }
}

impl ControlKind {
    pub fn of(resource: &ResourceType) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.resource() == *resource)
    }

    pub fn resource(self) -> ResourceType {
        (self.row().resource)()
    }

    pub fn query(self) -> Query {
        Query { namespace: self.row().namespace.into(), ..Query::all(self.resource()) }
    }
}

/// The types of Secret that no Delivery can read. Secrets of some of these types are also large or numerous.
const PRIVATE_SECRETS: [&str; 10] = [
    REVISION_SECRET,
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

/// A watch that runs only while something needs it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum OptionalWatch {
    ManagedClusters,
    Namespaces,
    /// The ConfigMaps or the Secrets of one namespace.
    Configs(ValuesKind, String),
    /// The CRD of the Facade with this name.
    Crd(Arc<str>),
    /// The instances of the Facade with this name.
    Instances(Arc<str>),
    ClusterApi,
    /// The metadata of the Secrets that hold revisions.
    Revisions,
}

impl OptionalWatch {
    pub fn namespaces() -> Query {
        metadata_of(ResourceType::of::<Namespace>())
    }

    pub fn configs(kind: ValuesKind, namespace: &str) -> Query {
        let resource = match kind {
            ValuesKind::Secret => ResourceType::of::<Secret>(),
            ValuesKind::ConfigMap => ResourceType::of::<ConfigMap>(),
        };
        without_private_secrets(Query { namespace: namespace.into(), ..Query::all(resource) })
    }
}

pub fn metadata_of(resource: ResourceType) -> Query {
    Query { view: View::Metadata, ..Query::all(resource) }
}

pub fn without_private_secrets(query: Query) -> Query {
    if !query.resource.is_secret() {
        return query;
    }
    let mut fields = Vec::from(PRIVATE_SECRETS.map(|name| format!("type!={name}")));
    if !query.fields.is_empty() {
        fields.push(query.fields.clone());
    }
    Query { fields: fields.join(","), ..query }
}

/// Names one of the hub's watches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Watched {
    Control(ControlKind),
    Optional(OptionalWatch),
    Workload(GroupKind),
}

/// Identifies one watch of a workload kind, so that its events can be told from those that an earlier watch of the kind
/// left in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WatchId(pub u64);

/// The kinds that policies can select.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kinds {
    pub served: Vec<Served>,
    /// Resources that are registered but not served at present. They may well have objects.
    pub unknown: Vec<ResourcePattern>,
    /// Whether the hub's API server has the ManagedCluster CRD of Open Cluster Management (OCM).
    pub has_managed_clusters: bool,
}

/// The ManagedCluster resource, which is OCM's record of a cluster. The hub reads it and never delivers it.
pub fn managed_clusters() -> ResourceType {
    ResourceType::new("cluster.open-cluster-management.io", "v1", "ManagedCluster", "managedclusters")
}
