//! The command `explain`, with a module for each sort of thing that it explains.

mod cluster;
mod content;
mod object;
mod owner;
mod sent;
mod supplier;

use std::{collections::BTreeMap, fmt};

use spokesync_api::{WorkloadCluster, names::ClusterName};
use spokesync_hub::Preview;
use spokesync_runtime::{Kube, KubeArgs, RawObject, ResourceType, count};

use crate::{
    clusters::{self, Row},
    lease::warn_without_hub,
    names::{Missing, Namespaces, Reference, check_cluster},
    output::{Output, no_effect, plain, some_of},
    owner::Owner,
};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  spokesync explain deployment/web -n shop --cluster oslo\n  spokesync explain cluster/oslo"
)]
pub struct Explain {
    /// An object on the hub or in a Delivery, a policy, a cluster, a Delivery, an instance, or something that they use
    #[arg(value_name = "KIND/NAME")]
    object: Reference,
    /// Explain it for this cluster only
    #[arg(long, env = "SPOKESYNC_CLUSTER", value_name = "NAME")]
    cluster: Option<ClusterName>,
    #[command(flatten)]
    output: Output,
}

/// The inputs that every explanation needs.
struct Inquiry<'a> {
    kube: &'a Kube,
    namespaces: &'a Namespaces,
    cluster: Option<ClusterName>,
}

type Rows = BTreeMap<String, Row>;

impl Inquiry<'_> {
    /// Loads a preview of the hub, and checks that `--cluster` names a known cluster. If `only` names a policy, no
    /// other policy is read.
    async fn preview(&self, only: Option<&str>) -> anyhow::Result<Preview> {
        let preview = Preview::load(self.kube, &self.namespaces.hub, only).await?;
        if let Some(cluster) = &self.cluster {
            check_cluster(preview.view(), cluster)?;
        }
        Ok(preview)
    }

    async fn rows(&self) -> anyhow::Result<Rows> {
        let clusters = clusters::list(self.kube, "").await?;
        Ok(clusters.into_iter().map(|(name, cluster)| (name, Row::new(cluster))).collect())
    }

    fn is_about(&self, cluster: &ClusterName) -> bool {
        self.cluster.as_ref().is_none_or(|only| only == cluster)
    }
}

impl Explain {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let inquiry = Inquiry { kube: &kube, namespaces, cluster: self.cluster.clone() };
        match self.object.find(&kube, namespaces).await {
            Ok((resource, object)) => self.of_stored(&inquiry, &resource, &object).await?,
            Err(error) => {
                let Some(missing) = error.downcast_ref::<Missing>() else { return Err(error) };
                let answer = sent::Answer::of_missing(&inquiry, &self.object, missing).await?;
                self.output.print(&answer.ok_or(error)?)?;
            }
        }
        warn_without_hub(&kube, &namespaces.hub).await;
        Ok(())
    }

    async fn of_stored(
        &self,
        inquiry: &Inquiry<'_>,
        resource: &ResourceType,
        object: &RawObject,
    ) -> anyhow::Result<()> {
        let output = &self.output;
        let is_a_cluster = *resource == ResourceType::of::<WorkloadCluster>();
        if self.cluster.is_some() && (is_a_cluster || supplier::is_one(resource)) {
            no_effect("--cluster", &format!("a {} goes to no cluster", resource.kind));
        }
        if is_a_cluster {
            output.print(&cluster::Answer::new(inquiry, object).await?)
        } else if supplier::is_one(resource) {
            output.print(&supplier::Answer::new(inquiry, resource, object).await?)
        } else if let Some(owner) = Owner::recognize(inquiry.kube, resource, &object.name).await? {
            output.print(&owner::Answer::new(inquiry, &owner, object).await?)
        } else {
            output.print(&object::Answer::new(inquiry, resource, object).await?)
        }
    }
}

/// Writes one line for each distinct state, with the clusters that are in it.
fn write_states(f: &mut fmt::Formatter<'_>, states: &BTreeMap<ClusterName, String>) -> fmt::Result {
    let mut by_state = BTreeMap::<_, Vec<_>>::new();
    for (cluster, state) in states {
        by_state.entry(state).or_default().push(cluster);
    }
    by_state
        .iter()
        .try_for_each(|(state, clusters)| writeln!(f, "  on {}: {}", some_of(clusters), plain(state)))
}

/// A phrase such as `goes to 3 clusters`. `reached` is the number of clusters reached. If a cluster was `asked` about,
/// `reached` counts only that cluster.
fn destination(asked: Option<&ClusterName>, reached: usize) -> String {
    match (asked, reached) {
        (Some(cluster), 0) => format!("does not go to {cluster}"),
        (Some(cluster), _) => format!("goes to {cluster}"),
        (None, 0) => "goes to no cluster".into(),
        (None, clusters) => format!("goes to {}", count(clusters, "cluster")),
    }
}
