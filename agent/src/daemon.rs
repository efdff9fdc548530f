//! The agent as a process: its flags, its lease, its start and its end.

use std::{net::SocketAddr, path::PathBuf};

use spokesync_api::names::ClusterName;
use spokesync_proto::{HubAddress, random_hex};
use spokesync_runtime::{
    Kube, KubeArgs, Name,
    daemon::{self, LogFormat, Readiness, insist},
    lease::{Election, candidate_name},
    survey::Packaging,
};

use crate::{
    link::{Link, Membership, TokenSource},
    metrics::{self, METRICS},
    shell::Engine,
    state::Settings,
};

/// Keeps one cluster in step with a spokesync hub.
#[derive(clap::Parser)]
#[command(name = "spokesync-agent", version)]
pub struct Options {
    /// The hub's address. May be repeated, or list several with commas; they are tried in turn
    #[arg(long = "hub", env = "SPOKESYNC_HUB", required = true, value_name = "HOST:PORT")]
    #[arg(value_delimiter = ',')]
    hubs: Vec<HubAddress>,
    /// This cluster's name on the hub
    #[arg(long, env = "SPOKESYNC_CLUSTER", value_name = "NAME")]
    cluster: ClusterName,
    /// A token from `spokesync token create`. Needed only to join
    #[arg(long, env = "SPOKESYNC_TOKEN", hide_env_values = true, conflicts_with = "token_file")]
    token: Option<String>,
    /// A file that holds the token. It is read whenever a token is needed
    #[arg(long, env = "SPOKESYNC_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The most objects that are written to the cluster at a time
    #[arg(long, env = "SPOKESYNC_CONCURRENCY", default_value_t = 16, value_name = "OBJECTS")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, env = "SPOKESYNC_METRICS_LISTEN", default_value = "0.0.0.0:9091", value_name = "ADDRESS")]
    metrics_listen: SocketAddr,
    /// How logs are written to stderr
    #[arg(long, env = "SPOKESYNC_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    #[command(flatten)]
    packaging: Packaging,
    #[command(flatten)]
    kube: KubeArgs,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let termination = daemon::termination()?;
    metrics::register();
    let kube = options.kube.connect().await?;
    let lease = Name::new(&options.kube.namespace, "spokesync-agent");
    let mut election = Election::new(&kube, lease, candidate_name(&random_hex()));

    let readiness = Readiness::default();
    let result = tokio::select! {
        () = termination => Ok(()),
        result = daemon::serve_probes(options.metrics_listen, readiness.clone(), || async { Vec::new() }) => result,
        result = serve(&options, &kube, &mut election, readiness) => result,
    };
    election.resign().await;
    result
}

async fn serve(
    options: &Options,
    kube: &Kube,
    election: &mut Election,
    readiness: Readiness,
) -> anyhow::Result<()> {
    insist("create the agent's namespace", || kube.ensure_namespace(&options.kube.namespace)).await;
    readiness.set_ready();
    loop {
        let kube = kube.during(election.win().await);
        METRICS.leading.set(1);
        // Dropping the `lead` future stops every write, and frees all of the leader's state.
        tokio::select! {
            () = election.keep() => {}
            result = lead(options, &kube) => return result,
        }
        METRICS.stand_by();
    }
}

/// Does the leader's work: joins the hub, then runs the engine and the link. It returns only with an error.
async fn lead(options: &Options, kube: &Kube) -> anyhow::Result<()> {
    let namespace = &options.kube.namespace;
    let tokens = TokenSource { word: options.token.clone(), file: options.token_file.clone() };
    let mut link = Link::load(kube, namespace, options.hubs.clone(), options.cluster.clone(), tokens).await;
    loop {
        // An engine lasts as long as the hub honours one identity.
        let Membership { hub_id, revoked } = link.ensure_joined().await?;
        let settings =
            Settings { hub_id, instance: random_hex(), revoked, concurrency: options.concurrency.into() };
        let (engine, events) = Engine::load(kube, namespace, settings, options.packaging.clone()).await;
        tokio::select! {
            result = engine.run() => return result,
            () = link.serve(events) => METRICS.objects.set(0),
        }
    }
}
