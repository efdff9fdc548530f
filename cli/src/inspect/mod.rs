//! The commands that look into clusters: `get`, `events`, `logs` and `tree`. All that a cluster sends is untrusted.

mod answers;
mod event_row;
mod events;
mod get;
mod logs;
mod objects;
mod rows;
mod session;
mod tree;

use anyhow::Context;
use spokesync_api::{InspectionTerms, Right, names::ClusterName};
use spokesync_proto::HubAddress;
use spokesync_render::render::parse_selector;
use spokesync_runtime::Kube;

pub use self::{
    answers::{Answers, Event},
    events::Events,
    get::Get,
    logs::Logs,
    session::Session,
    tree::Tree,
};
use crate::{names::Namespaces, output::no_effect};

/// How the hub is reached, and with whose reach.
#[derive(clap::Args)]
#[command(next_help_heading = "Looking into clusters")]
pub struct Route {
    /// The hub's port for agents [default: the addresses that agents dial]
    #[arg(long = "hub", env = "SPOKESYNC_HUB", value_name = "HOST:PORT", value_delimiter = ',')]
    hubs: Vec<HubAddress>,
    /// Look as the tenant of this namespace on the hub [default: the first in which you may, of the hub's namespace, that of -n and that of the context]
    #[arg(long, env = "SPOKESYNC_TENANT", value_name = "NAMESPACE")]
    tenant: Option<String>,
}

/// The clusters to look into.
#[derive(clap::Args)]
pub struct Scope {
    /// The cluster to look into
    #[arg(long, env = "SPOKESYNC_CLUSTER", value_name = "NAME", required_unless_present = "clusters")]
    cluster: Option<ClusterName>,
    /// Look into each cluster whose labels match, as in env=prod,region!=eu. '' matches all
    #[arg(long, value_name = "SELECTOR")]
    clusters: Option<String>,
    #[command(flatten)]
    route: Route,
}

/// The terms for `--cluster` and `--clusters`. With neither, they cover all clusters.
pub fn terms(cluster: Option<&ClusterName>, selector: Option<&str>) -> anyhow::Result<InspectionTerms> {
    let Some(selector) = selector else {
        let cluster = cluster.map(ClusterName::to_string).unwrap_or_default();
        return Ok(InspectionTerms { cluster, ..InspectionTerms::default() });
    };
    if cluster.is_some() {
        no_effect("--cluster", "--clusters is given");
    }
    let cluster_selector = Some(parse_selector(selector).context("cannot read --clusters")?);
    Ok(InspectionTerms { cluster_selector, ..InspectionTerms::default() })
}

impl Route {
    pub async fn open(
        &self,
        kube: &Kube,
        namespaces: &Namespaces,
        right: Right,
        terms: InspectionTerms,
    ) -> anyhow::Result<Session> {
        let homes = self.tenant.as_deref().map_or_else(|| namespaces.homes(kube), |tenant| vec![tenant]);
        Session::open(kube, &homes, right, terms, &self.hubs).await
    }
}

impl Scope {
    async fn open(&self, kube: &Kube, namespaces: &Namespaces, right: Right) -> anyhow::Result<Session> {
        let terms = terms(self.cluster.as_ref(), self.clusters.as_deref())?;
        self.route.open(kube, namespaces, right, terms).await
    }

    /// Whether the output must say which cluster each part is from.
    fn is_wide(&self) -> bool {
        self.clusters.is_some()
    }
}

/// The namespace on the clusters, or "" for all of them.
fn namespace_of(kube: &Kube, namespaces: &Namespaces, all_namespaces: bool) -> String {
    if all_namespaces { "" } else { namespaces.object.as_deref().unwrap_or(kube.default_namespace()) }.into()
}
