//! `import`: moves a fleet in from another tool.

mod argocd;
mod checkout;
mod comparison;
mod fields;
mod findings;
mod flux;
mod kubestellar;
mod merge;
mod naming;
mod origin;
mod plan;

use std::process::ExitCode;

use spokesync_runtime::KubeArgs;

use self::{origin::Origin, plan::Plan};

const EXIT_STATUSES: &str = "It prints objects for the hub, lists what they lack, and changes nothing. It exits with 0 \
    if all is carried over, 1 if something is not, and 2 for a failure.";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print Sources and Deliveries for Flux's Kustomizations and HelmReleases
    #[command(after_help = format!("{EXIT_STATUSES}\n\nExamples:\n  spokesync import flux -f . > fleet.yaml\n  \
        spokesync import flux --from-context oslo --from-context lima > fleet.yaml"))]
    Flux(Origin),
    /// Print Sources and Deliveries for Argo CD's Applications and ApplicationSets
    #[command(after_help = format!("{EXIT_STATUSES}\n\nExamples:\n  spokesync import argocd -f apps > fleet.yaml\n  \
        spokesync import argocd --from-context ops > fleet.yaml"))]
    Argocd(Origin),
    /// Copy policies, workload, clusters and properties. Nothing is changed at the source
    #[command(
        after_help = "Examples:\n  spokesync import kubestellar --wds wds1.kubeconfig --its its1.kubeconfig\n  \
                      spokesync import kubestellar --wds-context wds1 --its-context its1 --context hub"
    )]
    Kubestellar(kubestellar::KubeStellar),
}

impl Command {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<ExitCode> {
        let plan = |origin: &Origin| Plan::new(&args.namespace, origin.cluster_label.clone());
        match self {
            Self::Flux(origin) => flux::import(&origin, args, plan(&origin)).await?.print(),
            Self::Argocd(origin) => argocd::import(&origin, args, plan(&origin)).await?.print(),
            Self::Kubestellar(import) => import.run(args).await.map(|()| ExitCode::SUCCESS),
        }
    }
}
