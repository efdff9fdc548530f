//! How a program finds its API server.

use std::{env, net::IpAddr, path::PathBuf};

use anyhow::{Context, anyhow};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};

use crate::Kube;

/// Where a program keeps its own records, unless it is told otherwise.
pub const SYSTEM_NAMESPACE: &str = "spokesync-system";

/// How a program finds its API server, and its own namespace there.
#[derive(Clone, Debug, clap::Args)]
pub struct KubeArgs {
    /// Path of the kubeconfig [default: $KUBECONFIG, then ~/.kube/config, then the pod's service account]
    #[arg(long, env = "SPOKESYNC_KUBECONFIG", global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Context of the kubeconfig [default: its current context]
    #[arg(long, env = "SPOKESYNC_CONTEXT", global = true)]
    pub context: Option<String>,
    /// The namespace in which spokesync keeps its records
    #[arg(long, short, env = "SPOKESYNC_NAMESPACE", global = true, default_value = SYSTEM_NAMESPACE)]
    pub namespace: String,
}

impl KubeArgs {
    pub async fn connect(&self) -> anyhow::Result<Kube> {
        self.connect_advising("name a usable one with --kubeconfig and --context").await
    }

    pub async fn connect_advising(&self, next_step: &str) -> anyhow::Result<Kube> {
        let config = self
            .config()
            .await
            .map_err(|error| anyhow!("cannot load the kubeconfig: {}; {next_step}", first_line(&error)))?;
        Kube::new(config).map_err(|error| anyhow!("cannot use the kubeconfig: {error}; {next_step}"))
    }

    /// Loads the kubeconfig, or the pod's service account if there is no kubeconfig. A kubeconfig that exists but is
    /// broken is an error, because falling back to the service account would silently address another API server.
    async fn config(&self) -> anyhow::Result<Config> {
        let default_exists = || env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
        let kubeconfig = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path)?,
            None if env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty()) => Kubeconfig::read()?,
            None if default_exists() => Kubeconfig::read()?,
            None => return Config::incluster().ok().context("there is none, and this is not a pod"),
        };
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let names_a_proxy =
            kubeconfig.clusters.iter().flat_map(|c| &c.cluster).any(|c| c.proxy_url.is_some());
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await?;
        // As in kubectl, `HTTPS_PROXY` does not apply to loopback addresses, which is where k3s and kind listen.
        let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        if !names_a_proxy && (host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())) {
            config.proxy_url = None;
        }
        Ok(config)
    }
}

/// The first line of an error. The later lines of a YAML error quote the file, credentials included.
pub(crate) fn first_line(error: &anyhow::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}
