//! Copies a KubeStellar installation into the hub.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use spokesync_api::BindingPolicy;
use spokesync_hub::{Preview, join::Authority};
use spokesync_runtime::{Kube, KubeArgs, ResourceType};

use super::comparison;
use crate::{
    archive::{self, OnFailure},
    output::plain,
};

#[derive(clap::Args)]
pub struct KubeStellar {
    /// The kubeconfig of the Workload Description Space, which has the policies and the workload [default: the hub's]
    #[arg(long, env = "SPOKESYNC_WDS", value_name = "KUBECONFIG", required_unless_present = "wds_context")]
    wds: Option<PathBuf>,
    /// The context to use in the --wds kubeconfig [default: its current context]
    #[arg(long, env = "SPOKESYNC_WDS_CONTEXT", value_name = "CONTEXT")]
    wds_context: Option<String>,
    /// The kubeconfig of the Inventory and Transport Space, which has the clusters and their properties [default: the hub's]
    #[arg(long, env = "SPOKESYNC_ITS", value_name = "KUBECONFIG", required_unless_present = "its_context")]
    its: Option<PathBuf>,
    /// The context to use in the --its kubeconfig [default: its current context]
    #[arg(long, env = "SPOKESYNC_ITS_CONTEXT", value_name = "CONTEXT")]
    its_context: Option<String>,
}

async fn source(kubeconfig: Option<PathBuf>, context: Option<String>, hub: &Kube) -> anyhow::Result<Kube> {
    let kube = KubeArgs { kubeconfig, context, namespace: String::new() }
        .connect_advising("check its path, or name a context with --wds-context or --its-context")
        .await?;
    let uid = kube.cluster_uid().await?;
    ensure!(
        uid.is_none() || uid != hub.cluster_uid().await?,
        "it is the new hub itself; name that with --kubeconfig"
    );
    Ok(kube)
}

impl KubeStellar {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let hub = args.connect().await?;
        Authority::load(&hub, &args.namespace).await?;
        let [wds, its] = [self.wds, self.its].map(|path| path.or(args.kubeconfig.clone()));
        let wds = source(wds, self.wds_context, &hub).await.context("cannot use --wds")?;
        let its = source(its, self.its_context, &hub).await.context("cannot use --its")?;

        let has_policies = archive::is_installed(&wds, &ResourceType::of::<BindingPolicy>()).await;
        ensure!(has_policies.context("cannot use --wds")?, "--wds has no BindingPolicies, so it is no WDS");
        let mut items = archive::clusters_of_ocm(&its).await.context("cannot use --its")?;
        ensure!(!items.is_empty(), "--its has no ManagedClusters, so it is no ITS");
        items.extend(
            archive::properties(&its, ResourceType::of::<ConfigMap>()).await.context("cannot use --its")?,
        );
        items.extend(archive::workload(&wds, &args.namespace).await.context("cannot use --wds")?);
        for item in &mut items {
            if let Some(name) = item.drop_cluster_ip()? {
                eprintln!(
                    "Service {name} comes without its clusterIP, which KubeStellar did not deliver either."
                );
            }
        }
        // No cluster has joined, so none can lose an object that is missing here.
        let planted = archive::plant(&hub, &items, OnFailure::GoOn).await;

        let copy = Preview::load(&hub, &args.namespace, None).await?;
        let view = copy.view();
        for owner in view.owners() {
            for error in view.errors(&owner) {
                eprintln!("{} needs attention: {}", view.title(&owner), plain(&error));
            }
        }
        eprintln!(
            "Nothing is delivered to a cluster until it joins, with `spokesync token create --cluster NAME`."
        );
        comparison::print(&wds, view).await.and(planted)
    }
}
