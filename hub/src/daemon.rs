//! The hub as a process: its flags, its lease, its start and its end.

use std::{
    net::{AddrParseError, IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use spokesync_agent::Access;
use spokesync_api::names::HUB_LEASE;
use spokesync_hub_core::model::Settings;
use spokesync_proto::random_hex;
use spokesync_render::{Limits, Workspace, render::Sandbox};
use spokesync_runtime::{
    Kube, KubeArgs, Name,
    daemon::{self, LogFormat, Readiness, insist},
    lease::{Election, LeaderTerm, candidate_name},
    survey::Packaging,
};
use tokio::{
    net::{TcpListener, UdpSocket},
    sync::watch,
    time::timeout,
};

use crate::{
    built_in::BuiltInAgent,
    console::{self, Console},
    inspect::Relay,
    join::{Authority, Keeper, Registrar},
    link::{self, standby},
    metrics::{self, METRICS},
    preview::Previewer,
    shell::{self, Engine, EngineHandle},
    webhook,
};

/// Keeps a fleet of Kubernetes clusters in step with the policies and Deliveries of one API server.
#[derive(clap::Parser)]
#[command(name = "spokesync-hub", version)]
pub struct Options {
    /// Where agents connect
    #[arg(long, env = "SPOKESYNC_LISTEN", default_value = "0.0.0.0:7443", value_name = "ADDRESS")]
    listen: SocketAddr,
    /// Where other replicas of the hub reach this one [default: --listen, with this machine's address on its way
    /// to the API server]
    #[arg(long, env = "SPOKESYNC_ADVERTISE", value_name = "IP[:PORT]", value_parser = advertised)]
    advertise: Option<(IpAddr, Option<u16>)>,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, env = "SPOKESYNC_METRICS_LISTEN", default_value = "0.0.0.0:9090", value_name = "ADDRESS")]
    metrics_listen: SocketAddr,
    /// Where the push webhooks of Sources are received, over plain HTTP [default: nowhere]
    #[arg(long, env = "SPOKESYNC_WEBHOOK_LISTEN", value_name = "ADDRESS")]
    webhook_listen: Option<SocketAddr>,
    /// How long a cluster's certificate lasts. Agents renew it after two thirds of that
    #[arg(long, env = "SPOKESYNC_CERT_LIFETIME", default_value = "720h", value_name = "DURATION", value_parser = cert_lifetime)]
    cert_lifetime: Duration,
    /// Hold deletions when clusters that lose more than half their objects would together lose more than this
    /// many. 0 turns it off
    #[arg(long, env = "SPOKESYNC_DELETION_BRAKE", default_value_t = 200, value_name = "OBJECTS")]
    deletion_brake: u64,
    /// The most that one fetch of a Source may download
    #[arg(long, env = "SPOKESYNC_MAX_DOWNLOAD", default_value_t = 100, value_name = "MiB")]
    max_download: u32,
    /// The most that a Source or a chart may unpack to
    #[arg(long, env = "SPOKESYNC_MAX_UNPACKED", default_value_t = 500, value_name = "MiB")]
    max_unpacked: u32,
    /// The most files, folders and links that a Source or a chart may have
    #[arg(long, env = "SPOKESYNC_MAX_ENTRIES", default_value_t = 100_000, value_name = "ENTRIES")]
    max_entries: u32,
    /// Loopback or link-local addresses that tenants' Sources and Clusters may name all the same. May be repeated
    #[arg(long, env = "SPOKESYNC_TENANT_SOURCE_ALLOW", value_name = "CIDR", value_delimiter = ',')]
    tenant_source_allow: Vec<IpNet>,
    /// The most that anyone can see of the hub's own cluster through the built-in agent
    #[arg(long, env = "SPOKESYNC_BUILT_IN_ACCESS", default_value = "managed", value_name = "ACCESS")]
    built_in_access: Access,
    /// How logs are written to stderr
    #[arg(long, env = "SPOKESYNC_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    #[command(flatten)]
    packaging: Packaging,
    #[command(flatten)]
    kube: KubeArgs,
    #[command(flatten)]
    console: console::Options,
}

fn advertised(text: &str) -> Result<(IpAddr, Option<u16>), AddrParseError> {
    let with_port = text.parse().map(|address: SocketAddr| (address.ip(), Some(address.port())));
    with_port.or_else(|_| Ok((text.parse()?, None)))
}

fn cert_lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_secs(5)..=Duration::from_hours(87_600);
    if allowed.contains(&lifetime) { Ok(lifetime) } else { Err("it must be between 5s and 87600h".into()) }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let termination = daemon::termination()?;
    metrics::register();
    daemon::raise_file_limit()?;
    // A hub that serves only policies needs no room for files, so it goes on without any.
    let _workspace = Workspace::claim()
        .inspect_err(|error| tracing::warn!(%error, "cannot use the temporary folder; set TMPDIR"));
    let kube = options.kube.connect().await?;
    let listener = daemon::listen(options.listen, "--listen")?;
    let address = own_address(&options, &kube, listener.local_addr()?).await;
    let console = console::Site::open(&options.console, address.ip())?;
    let seat = standby::seat(listener.local_addr()?, address).unwrap_or_else(|_| random_hex());
    let candidate =
        standby::candidate(&candidate_name(&seat), address, console.as_ref().map(|it| it.address));
    let mut election = Election::new(&kube, Name::new(&options.kube.namespace, HUB_LEASE), candidate);

    let readiness = Readiness::default();
    let (engine, current) = watch::channel(None::<EngineHandle>);
    let readings = move || {
        let engine = current.borrow().clone();
        async {
            let Some(engine) = engine else { return Vec::new() };
            engine.ask(|view| view.metrics()).await.flatten().map(metrics::of_the_fleet).unwrap_or_default()
        }
    };
    let webhooks = serve_webhooks(kube.clone(), options.webhook_listen);
    let process = Process { options: &options, kube, listener, address, console, seat, engine };
    let result = tokio::select! {
        () = termination => Ok(()),
        result = daemon::serve_probes(options.metrics_listen, readiness.clone(), readings) => result,
        result = webhooks => result,
        result = process.serve(&mut election, readiness) => result,
    };
    election.resign().await;
    result
}

/// Returns only with an error.
async fn serve_webhooks(kube: Kube, address: Option<SocketAddr>) -> anyhow::Result<()> {
    let Some(address) = address else { return std::future::pending().await };
    let listener = daemon::listen(address, "--webhook-listen")?;
    tracing::info!(address = %listener.local_addr()?, "receiving webhooks");
    match webhook::serve(kube, &listener).await {}
}

/// The address at which the other replicas reach this replica.
async fn own_address(options: &Options, kube: &Kube, bound: SocketAddr) -> SocketAddr {
    let towards_api_server = async {
        // This only asks the kernel for a route; nothing is sent.
        let socket = UdpSocket::bind(SocketAddr::new(bound.ip(), 0)).await.ok()?;
        timeout(Duration::from_secs(5), socket.connect(kube.server())).await.ok()?.ok()?;
        Some(SocketAddr::new(socket.local_addr().ok()?.ip(), bound.port()))
    };
    match options.advertise {
        Some((ip, port)) => SocketAddr::new(ip, port.unwrap_or(bound.port())),
        None if bound.ip().is_unspecified() => towards_api_server.await.unwrap_or_else(|| {
            tracing::warn!(
                "cannot tell this machine's address, so other replicas cannot pass agents on; set --advertise"
            );
            bound
        }),
        None => bound,
    }
}

struct Process<'a> {
    options: &'a Options,
    kube: Kube,
    listener: TcpListener,
    address: SocketAddr,
    console: Option<console::Site>,
    seat: String,
    /// The engine of this process's latest term as the leader. The engine answers only while that term lasts.
    engine: watch::Sender<Option<EngineHandle>>,
}

impl Process<'_> {
    /// Installs the CRDs and the CA, and then alternates between standing by and leading. Returns only with an error.
    async fn serve(&self, election: &mut Election, readiness: Readiness) -> anyhow::Result<()> {
        let kube = &self.kube;
        let namespace = &self.options.kube.namespace;
        insist("install the CRDs and namespaces", || shell::install(kube, namespace)).await;
        insist("load the CA", || Authority::load_or_create(kube, namespace)).await;
        readiness.set_ready();
        loop {
            let leader = election.leader();
            let forward_console = async {
                let Some(site) = &self.console else { return std::future::pending().await };
                standby::forward(&site.listener, site.address, leader.clone(), standby::console_of).await
            };
            let term = tokio::select! {
                term = election.win() => term,
                never = standby::forward(&self.listener, self.address, leader.clone(), standby::link_of) => match never {},
                never = forward_console => match never {},
            };
            METRICS.leading.set(1);
            // Dropping `lead` stops every write, and ends every stream.
            tokio::select! {
                () = election.keep() => {}
                result = self.lead(term) => return result,
            }
            for gauge in [&METRICS.leading, &METRICS.connected_clusters, &METRICS.watched_kinds] {
                gauge.set(0);
            }
        }
    }

    /// Runs the engine and serves agents for one term as the leader. Returns only with an error.
    async fn lead(&self, term: LeaderTerm) -> anyhow::Result<()> {
        let kube = self.kube.during(term.clone());
        let namespace = &self.options.kube.namespace;
        let authority = insist("load the CA", || Authority::load_or_create(&kube, namespace)).await;
        let cluster_uid = insist("read the Namespace kube-system", || kube.cluster_uid()).await;
        let settings = Settings {
            namespace: namespace.clone(),
            address: self.address.to_string(),
            console_url: self.console.as_ref().map(|site| site.url.clone()),
            hub_id: authority.hub_id().into(),
            cluster_uid: cluster_uid.clone(),
            installation: shell::installation(&kube).await?,
            deletion_brake: self.options.deletion_brake,
            packaging: self.options.packaging.clone(),
            limits: Limits {
                download_bytes: u64::from(self.options.max_download) << 20,
                unpacked_bytes: u64::from(self.options.max_unpacked) << 20,
                entries: self.options.max_entries as usize,
            },
            tenant_networks: self.options.tenant_source_allow.clone().into(),
            sandbox: Some(Sandbox::of_this_program()?.into()),
            assumes_writes: false,
        };
        let keeper = Keeper::new(authority, self.options.cert_lifetime)?;
        let (engine, handle) = Engine::new(kube.clone(), settings.clone(), keeper.authority.subscribe());
        let relay = Arc::new(Relay::new(handle.clone()));
        let previewer = Arc::new(Previewer::new(kube.clone(), settings, relay.clone()));
        let parts = (keeper.authority.subscribe(), relay.clone(), previewer.clone());
        let console = async {
            let Some(site) = &self.console else { return std::future::pending().await };
            Console::serve(site, &kube, namespace, parts).await
        };
        self.engine.send_replace(Some(handle.clone()));
        let registrar = Registrar {
            kube: kube.clone(),
            namespace: namespace.clone(),
            hub_cluster_uid: cluster_uid,
            identities: handle.identities(),
            turn: Default::default(),
        };
        let agent = BuiltInAgent {
            kube: &kube,
            namespace,
            listener: self.listener.local_addr()?,
            seat: &self.seat,
            access: self.options.built_in_access,
            engine: handle.clone(),
        };
        let link = async {
            // Before its caches are warm, the hub could not tell a revoked cluster from a cluster that it has yet to
            // list.
            handle.warm().await;
            tracing::info!(address = %self.listener.local_addr()?, "accepting agents");
            let service = link::Service {
                authority: keeper.authority.subscribe(),
                registrar,
                engine: handle,
                cert_lifetime: self.options.cert_lifetime,
                term,
                refusals: Default::default(),
                calls: Default::default(),
                bulk: Default::default(),
                relay,
                previewer,
            };
            match link::serve(&self.listener, keeper.tls.subscribe(), service).await {}
        };
        tokio::select! {
            result = engine.run() => result,
            result = link => result,
            result = console => result,
            never = agent.keep_running() => match never {},
            Err(error) = keeper.run(&kube, namespace) => Err(error),
        }
    }
}
