//! The queries of those who look into clusters, and of a preview that borrows what the hub knows of them.

use std::sync::Arc;

use spokesync_api::{GetFrom, InspectionTerms, names::ClusterName};
use spokesync_proto::{
    LookupResult,
    wire::{Api, Facts, Lookup},
};
use spokesync_render::render::LookupRequest;
use spokesync_runtime::Name;

use super::View;
use crate::{
    model::{AgentInfo, Viewer},
    requests::Reach,
};

/// What a cluster's agent has told the hub, as far as a render depends on it.
pub struct Testimony {
    /// The agent, with its present holdings.
    pub agent: AgentInfo,
    /// The facts, without their `apis`.
    pub facts: Facts,
    pub apis: Arc<[Api]>,
}

impl View<'_> {
    pub fn reach(self, viewer: &Viewer, now: jiff::Timestamp) -> Result<Reach, String> {
        self.inspections.reach(viewer, self.clusters(), self.upstream.tenants, now)
    }

    /// What someone who may create Inspections in this namespace reaches with these terms.
    pub fn reach_from(self, namespace: &str, terms: &InspectionTerms) -> Result<Reach, String> {
        self.inspections.reach_of(Name::new(namespace, ""), terms, self.clusters(), self.upstream.tenants)
    }

    pub fn testimony(self, cluster: &ClusterName) -> Option<Testimony> {
        let cluster = self.clusters().get(cluster)?;
        Some(Testimony {
            agent: AgentInfo { holdings: cluster.holdings.clone()?, ..cluster.agent.clone() },
            facts: Facts::clone(cluster.facts.as_ref()?),
            apis: cluster.apis.as_ref()?.list.clone(),
        })
    }

    /// The cluster's answer to this lookup, if some Delivery has asked the same.
    pub fn known_answer(self, cluster: &ClusterName, lookup: Lookup) -> Option<LookupResult> {
        self.deliveries.lookups().result(cluster, &LookupRequest::new(GetFrom::Cluster, lookup)).cloned()
    }
}
