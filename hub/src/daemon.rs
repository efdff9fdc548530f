//! The hub as a process: its flags, its start and its end.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use spokesync_runtime::{
    KubeArgs,
    daemon::{self, LogFormat, Readiness, insist},
};

use crate::{
    join::{Authority, Registrar},
    link, metrics,
    shell::{self, Engine},
    state::Settings,
};

/// Keeps a fleet of Kubernetes clusters in step with the BindingPolicies of one API server.
#[derive(Debug, clap::Parser)]
#[command(name = "spokesync-hub", version)]
pub struct Options {
    /// Where agents connect
    #[arg(long, env = "SPOKESYNC_LISTEN", default_value = "0.0.0.0:7443", value_name = "ADDRESS")]
    listen: SocketAddr,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, env = "SPOKESYNC_METRICS_LISTEN", default_value = "0.0.0.0:9090", value_name = "ADDRESS")]
    metrics_listen: SocketAddr,
    /// How long a cluster's certificate lasts. Agents renew it after two thirds of that
    #[arg(long, env = "SPOKESYNC_CERT_LIFETIME", default_value = "720h", value_name = "DURATION", value_parser = cert_lifetime)]
    cert_lifetime: Duration,
    /// How logs are written to stderr
    #[arg(long, env = "SPOKESYNC_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    #[command(flatten)]
    kube: KubeArgs,
}

fn cert_lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_secs(5)..=Duration::from_hours(87_600);
    allowed.contains(&lifetime).then_some(lifetime).ok_or("it must be between 5s and 87600h".into())
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let termination = daemon::termination()?;
    let readiness = Readiness::default();
    metrics::register();
    tokio::select! {
        () = termination => Ok(()),
        result = daemon::serve_probes(options.metrics_listen, readiness.clone()) => result,
        result = serve(&options, readiness) => result,
    }
}

async fn serve(options: &Options, readiness: Readiness) -> anyhow::Result<()> {
    let kube = options.kube.connect().await?;
    let namespace = &options.kube.namespace;
    let listener = daemon::listen(options.listen, "--listen").await?;

    insist("install the CRDs and namespaces", || shell::install(&kube, namespace)).await;
    let authority = Arc::new(insist("load the CA", || Authority::load_or_create(&kube, namespace)).await);
    let cluster_uid = insist("read the Namespace kube-system", || kube.cluster_uid()).await;

    let settings = Settings {
        namespace: namespace.clone(),
        hub_id: authority.hub_id().into(),
        cluster_uid: cluster_uid.clone(),
    };
    let (engine, handle) = Engine::new(kube.clone(), settings);
    let registrar = Registrar {
        kube,
        namespace: namespace.clone(),
        hub_cluster_uid: cluster_uid,
        roster: handle.roster(),
        turn: Default::default(),
    };
    let link = async {
        // Until then the hub could not tell a revoked cluster from one that it has yet to list.
        handle.warm().await;
        tracing::info!(address = %listener.local_addr()?, "accepting agents");
        readiness.set_ready();
        link::serve(
            listener,
            link::Service { authority, registrar, engine: handle, cert_lifetime: options.cert_lifetime },
        )
        .await
    };
    tokio::select! {
        result = engine.run() => result,
        result = link => result,
    }
}
