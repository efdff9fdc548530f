//! The floors of a large fleet: a bare tonic server that sends one frame to all its streams, and bare
//! TLS handshakes. As with the hub and its agents, each end is a process of its own. Each takes
//! commands as lines on stdin, and ends with it.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::SocketAddr,
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
    sync::Arc,
    time::Instant,
};

use futures::{StreamExt, stream, stream::BoxStream};
use rustls::{ClientConfig, ServerConfig};
use spokesync_agent::link::dial::{dial, tls_config};
use spokesync_hub::join::Authority;
use spokesync_proto::{
    Clause, DesiredState, Directive, GroupKind, Manifest, Sender, Unit,
    tls::HUB_NAME,
    wire::{
        AgentFrame, Credentials, HubFrame, JoinRequest, RenewRequest,
        link_server::{Link, LinkServer},
    },
};
use spokesync_runtime::{KubeArgs, daemon::listen};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::{mpsc, watch},
    task::JoinSet,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, server::TlsStream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, transport::Server};

use super::{
    agents::{CERTIFICATE_LIFETIME, new_key},
    objects::config_map,
    observe::{milliseconds, peak_mebibytes_of},
};
use crate::{Fleet, block_on, free_address};

const DIALS_AT_ONCE: usize = 64;

#[derive(clap::Subcommand)]
pub enum Role {
    #[command(hide = true)]
    FloorServer(Setup),
    #[command(hide = true)]
    FloorClients(Setup),
}

#[derive(clap::Args)]
pub struct Setup {
    /// With `namespace`, where the hub's CA is, so that the certificates are of the same sort.
    kubeconfig: PathBuf,
    namespace: String,
    streams: SocketAddr,
    handshakes: SocketAddr,
    connections: usize,
}

/// A process in one of the roles.
pub struct Floor {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Floor {
    pub fn start(fleet: &Fleet<'_>, connections: usize) -> Self {
        let kubeconfig = fleet.lab.hub.kubeconfig.clone();
        let namespace = fleet.namespace.clone();
        let setup =
            Setup { kubeconfig, namespace, streams: free_address(), handshakes: free_address(), connections };
        Self::spawn("floor-clients", &setup)
    }

    /// Returns when it is ready.
    fn spawn(role: &str, setup: &Setup) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(role).arg(&setup.kubeconfig).arg(&setup.namespace);
        command.args([
            setup.streams.to_string(),
            setup.handshakes.to_string(),
            setup.connections.to_string(),
        ]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut floor = Self { answers: BufReader::new(child.stdout.take().unwrap()), child };
        floor.answer();
        floor
    }

    fn tell(&mut self, command: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    fn answer(&mut self) -> String {
        (&mut self.answers).lines().next().expect("the floor's process has ended").unwrap()
    }

    /// Milliseconds until every stream has had one edit's frame.
    pub fn broadcast(&mut self) -> f64 {
        self.tell("broadcast");
        self.answer().parse().unwrap()
    }

    /// The peak memory of the bare server, in MiB.
    pub fn memory(&mut self) -> f64 {
        self.tell("memory");
        self.answer().parse().unwrap()
    }

    /// Milliseconds for as many mTLS handshakes as there are streams.
    pub fn handshakes(&mut self) -> f64 {
        self.tell("handshakes");
        self.answer().parse().unwrap()
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.child.wait();
    }
}

impl Role {
    pub fn play(self) {
        match self {
            Self::FloorServer(setup) => serve(&setup),
            Self::FloorClients(setup) => connect(&setup),
        }
    }
}

impl Setup {
    fn authority(&self) -> Authority {
        let args =
            KubeArgs { kubeconfig: Some(self.kubeconfig.clone()), context: None, namespace: String::new() };
        block_on(async { Authority::load(&args.connect().await.unwrap(), &self.namespace).await.unwrap() })
    }
}

fn commands() -> impl Iterator<Item = String> {
    println!("ready");
    io::stdin().lines().map_while(Result::ok)
}

struct Broadcaster(watch::Sender<HubFrame>);

#[tonic::async_trait]
impl Link for Broadcaster {
    type SyncStream = BoxStream<'static, Result<HubFrame, Status>>;

    async fn sync(&self, _: Request<Streaming<AgentFrame>>) -> Result<Response<Self::SyncStream>, Status> {
        let frames = stream::unfold(self.0.subscribe(), async |mut frames| {
            frames.changed().await.ok()?;
            let frame = frames.borrow_and_update().clone();
            Some((Ok(frame), frames))
        });
        Ok(Response::new(frames.boxed()))
    }

    async fn join(&self, _: Request<JoinRequest>) -> Result<Response<Credentials>, Status> {
        Err(Status::unimplemented("the floor only broadcasts"))
    }

    async fn renew(&self, _: Request<RenewRequest>) -> Result<Response<Credentials>, Status> {
        Err(Status::unimplemented("the floor only broadcasts"))
    }
}

fn frame_of_one_edit() -> HubFrame {
    let key = GroupKind::new("", "ConfigMap").object("everywhere", "c0");
    let manifest = Arc::new(Manifest::new(key, "v1", "configmaps", config_map("everywhere", 0, "edit 0")));
    let unit = Unit::from_iter([Clause::new(manifest)]);
    let desired = DesiredState::from([("Binding/everywhere".into(), Directive::set(unit).into())]);
    Sender::new(&Default::default()).update(&desired, &Default::default()).frames.next().unwrap()
}

fn accept(
    address: SocketAddr,
    tls: Arc<ServerConfig>,
    tasks: &mut JoinSet<()>,
) -> ReceiverStream<TlsStream<TcpStream>> {
    let listener = listen(address, "").unwrap();
    let (accepted, connections) = mpsc::channel(DIALS_AT_ONCE);
    tasks.spawn(async move {
        let mut handshakes = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let handshake = TlsAcceptor::from(tls.clone()).accept(socket);
            let accepted = accepted.clone();
            handshakes.spawn(async move { drop(accepted.send(handshake.await.unwrap()).await) });
            while handshakes.try_join_next().is_some() {}
        }
    });
    connections.into()
}

fn serve(setup: &Setup) {
    let tls = setup.authority().server_config(CERTIFICATE_LIFETIME).unwrap();
    let frames = watch::Sender::default();
    let mut tasks = JoinSet::new();
    block_on(async {
        let streams = accept(setup.streams, tls.clone(), &mut tasks).map(io::Result::Ok);
        let server = Server::builder().add_service(LinkServer::new(Broadcaster(frames.clone())));
        tasks.spawn(async { server.serve_with_incoming(streams).await.unwrap() });
        // In TLS 1.3 a client is done before the server is, so the server says when it is.
        let greet = async |mut connection: TlsStream<_>| connection.write_u8(0).await.unwrap();
        let handshakes = accept(setup.handshakes, tls, &mut tasks);
        tasks.spawn(handshakes.for_each(greet));
    });
    let frame = frame_of_one_edit();
    commands().for_each(|_| drop(frames.send_replace(frame.clone())));
}

fn connect(setup: &Setup) {
    let authority = setup.authority();
    let (key, public_key) = new_key();
    let credentials =
        authority.certify(&"floor".parse().unwrap(), "floor", &public_key, CERTIFICATE_LIFETIME);
    let tls = tls_config(authority.pin(), Some((&credentials.unwrap().certificate_pem, &key))).unwrap();
    let mut server = Floor::spawn("floor-server", setup);

    let received = watch::Sender::new(0);
    let mut tasks = JoinSet::new();
    let hubs = [setup.streams.to_string().parse().unwrap()];
    let open =
        async |_| dial(&hubs, tls.clone()).await.unwrap().sync(stream::pending()).await.unwrap().into_inner();
    block_on(stream::iter(0..setup.connections).map(open).buffer_unordered(DIALS_AT_ONCE).for_each(
        |frames| {
            let received = received.clone();
            tasks.spawn(frames.for_each(move |_| {
                received.send_modify(|count| *count += 1);
                std::future::ready(())
            }));
            std::future::ready(())
        },
    ));

    for command in commands() {
        if command == "memory" {
            println!("{}", peak_mebibytes_of(server.child.id()));
            continue;
        }
        let start = Instant::now();
        if command == "broadcast" {
            received.send_replace(0);
            server.tell(&command);
            block_on(received.subscribe().wait_for(|count| *count >= setup.connections)).unwrap();
        } else {
            let spawn = |_| tokio::spawn(shake_hands(setup.handshakes, tls.clone()));
            let handshakes = stream::iter(0..setup.connections).map(spawn).buffer_unordered(DIALS_AT_ONCE);
            block_on(handshakes.for_each(async |ended| ended.unwrap()));
        }
        println!("{}", milliseconds(start, Instant::now()));
    }
}

async fn shake_hands(address: SocketAddr, tls: Arc<ClientConfig>) {
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let mut connection = TlsConnector::from(tls).connect(HUB_NAME.try_into().unwrap(), socket).await.unwrap();
    connection.read_u8().await.unwrap();
}
