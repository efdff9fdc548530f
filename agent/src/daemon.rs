//! The agent as a process: its flags, its lease, its start and its end.

use std::{net::SocketAddr, path::PathBuf};

use spokesync_api::names::ClusterName;
use spokesync_proto::{HubAddress, random_hex, wire::Ceiling};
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

pub const DEFAULT_CONCURRENCY: u16 = 16;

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
    #[arg(long, env = "SPOKESYNC_CONCURRENCY", default_value_t = DEFAULT_CONCURRENCY, value_name = "OBJECTS")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    /// The most that anyone can see of this cluster from the hub
    #[arg(long, env = "SPOKESYNC_ACCESS", default_value = "managed")]
    access: Access,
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

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Access {
    /// Nothing
    Off,
    /// What spokesync has delivered, its descendants, and their Events and logs
    Managed,
    /// All that the agent may read, but for the values of Secrets
    Read,
}

impl From<Access> for Ceiling {
    fn from(access: Access) -> Self {
        match access {
            Access::Off => Self::Off,
            Access::Managed => Self::Managed,
            Access::Read => Self::Read,
        }
    }
}

/// Which cluster an agent is for, and how it reaches its hub.
pub struct Assignment {
    pub namespace: String,
    pub hubs: Vec<HubAddress>,
    pub cluster: ClusterName,
    pub tokens: TokenSource,
    pub concurrency: u16,
    pub access: Access,
    pub packaging: Packaging,
}

fn election(kube: &Kube, namespace: &str, unique: &str) -> Election {
    Election::new(kube, Name::new(namespace, "spokesync-agent"), candidate_name(unique))
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let termination = daemon::termination()?;
    metrics::register();
    let kube = options.kube.connect().await?;
    let assignment = Assignment {
        namespace: options.kube.namespace,
        hubs: options.hubs,
        cluster: options.cluster,
        tokens: TokenSource { word: options.token, file: options.token_file },
        concurrency: options.concurrency,
        access: options.access,
        packaging: options.packaging,
    };
    let mut election = election(&kube, &assignment.namespace, &random_hex());

    let readiness = Readiness::default();
    let result = tokio::select! {
        () = termination => Ok(()),
        result = daemon::serve_probes(options.metrics_listen, readiness.clone(), || async { Vec::new() }) => result,
        result = serve(&assignment, &kube, &mut election, readiness) => result,
    };
    election.resign().await;
    result
}

/// Runs an agent within another program, until the future is dropped. It returns only with an error. `unique` is as for
/// `candidate_name`.
pub async fn run_within(kube: &Kube, assignment: &Assignment, unique: &str) -> anyhow::Result<()> {
    serve(assignment, kube, &mut election(kube, &assignment.namespace, unique), Readiness::default()).await
}

async fn serve(
    assignment: &Assignment,
    kube: &Kube,
    election: &mut Election,
    readiness: Readiness,
) -> anyhow::Result<()> {
    insist("create the agent's namespace", || kube.ensure_namespace(&assignment.namespace)).await;
    readiness.set_ready();
    loop {
        let kube = kube.during(election.win().await);
        METRICS.leading.set(1);
        // Dropping the `lead` future stops every write, and frees all of the leader's state.
        tokio::select! {
            () = election.keep() => {}
            result = lead(assignment, &kube) => return result,
        }
        METRICS.stand_by();
    }
}

/// Does the leader's work: joins the hub, then runs the engine and the link. It returns only with an error.
async fn lead(assignment: &Assignment, kube: &Kube) -> anyhow::Result<()> {
    let Assignment { namespace, hubs, cluster, tokens, concurrency, access, packaging } = assignment;
    let mut link = Link::load(kube, namespace, hubs.clone(), cluster.clone(), tokens.clone()).await;
    loop {
        // An engine lasts as long as the hub honours one identity.
        let Membership { hub_id, revoked } = link.ensure_joined().await?;
        let settings =
            Settings { hub_id, instance: random_hex(), revoked, concurrency: usize::from(*concurrency) };
        let (engine, events) =
            Engine::load(kube, namespace, settings, (*access).into(), packaging.clone()).await;
        tokio::select! {
            result = engine.run() => return result,
            () = link.serve(events) => METRICS.objects.set(0),
        }
    }
}
