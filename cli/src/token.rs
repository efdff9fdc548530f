use std::{io::Write, time::Duration};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use spokesync_api::names::{ClusterName, is_label_key, is_label_value, label};
use spokesync_hub::join::{Grant, MAX_USES, create_token};
use spokesync_runtime::KubeArgs;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Make a token, and print it. It cannot be shown again
    #[command(after_help = "Example:\n  spokesync token create --cluster oslo --label env=prod > oslo.token")]
    Create(Create),
}

#[derive(Debug, clap::Args)]
pub struct Create {
    /// The one name that the token can claim [default: any name that is not in use]
    #[arg(long, env = "SPOKESYNC_CLUSTER", value_name = "NAME")]
    cluster: Option<ClusterName>,
    /// Move that name from the cluster that holds it to a new one, keeping its WorkloadCluster
    #[arg(long, env = "SPOKESYNC_REPLACE", requires = "cluster")]
    replace: bool,
    /// A label for the new WorkloadCluster. May be repeated, or list several with commas
    #[arg(long = "label", env = "SPOKESYNC_LABEL", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// How long the token lasts
    #[arg(long, env = "SPOKESYNC_TTL", default_value = "24h", value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// How many joins it allows
    #[arg(long, env = "SPOKESYNC_USES", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_USES)))]
    uses: u32,
}

fn parse_label(text: &str) -> anyhow::Result<(String, String)> {
    let (key, value) = text.split_once('=').context("a label is written KEY=VALUE")?;
    ensure!(is_label_key(key), "{key:?} is not a Kubernetes label key");
    ensure!(is_label_value(value), "{value:?} is not a Kubernetes label value");
    ensure!(key != label::CLUSTER_NAME, "the hub sets {key} itself");
    Ok((key.into(), value.into()))
}

impl Create {
    pub async fn run(self, kube: &KubeArgs) -> anyhow::Result<()> {
        ensure!(!self.ttl.is_zero(), "--ttl must be more than zero");
        let expires = Timestamp::now().checked_add(self.ttl).ok().context("--ttl is too long")?;
        let labels = self.labels.into_iter().collect();
        let grant = Grant { cluster: self.cluster, replace: self.replace, labels, expires, uses: self.uses };
        let token = create_token(&kube.connect().await?, &kube.namespace, grant).await?;
        writeln!(std::io::stdout(), "{}", token.reveal()).context("cannot print the token")
    }
}
