//! Accepts connections, and serves each in its own task: first the connection limits, then TLS, then HTTP/2.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use hyper::{Request, Response, body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ServerConfig;
use spokesync_hub_core::model::Viewer;
use spokesync_proto::{
    MAX_AGENT_FRAME_BYTES,
    chunks::MAX_CHUNK_BYTES,
    inspect::{self, LONGEST_FOLLOW, MAX_OPEN_QUESTIONS},
    tls::ClusterCertificate,
    wire::{inspect_server::InspectServer, link_server::LinkServer},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::{Status, body::Body};
use tower::ServiceExt;

use super::{
    Origin, Service,
    limits::{ConnectionLimits, Known, LimitedStream},
};
use crate::metrics::METRICS;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// How much a stream may buffer ahead of its socket, which is also the memory that a stuck stream holds.
const SEND_BUFFER_BYTES: usize = 32 * 1024;

/// How many calls one connection may have open, and how many bytes of each call and of all the hub buffers.
struct Room {
    calls: u32,
    call_bytes: u32,
    bytes: u32,
}

const FOR_A_STREAM: Room = Room { calls: 4, call_bytes: 256 << 10, bytes: 512 << 10 };
const FOR_A_VIEWER: Room = Room { calls: 4, call_bytes: 128 << 10, bytes: 512 << 10 };
/// Every answer has room of its own, so that those whose readers have stalled hold up no other.
const FOR_ANSWERS: Room = Room {
    calls: MAX_OPEN_QUESTIONS as u32,
    call_bytes: 128 << 10,
    bytes: MAX_OPEN_QUESTIONS as u32 * (128 << 10),
};

/// Serves agents and viewers on the listener. Dropping the future ends every connection.
pub async fn serve(
    listener: &TcpListener,
    tls: watch::Receiver<Arc<ServerConfig>>,
    service: Service,
) -> Infallible {
    // These limits are what bounds the number of tasks in `connections`.
    let limits = ConnectionLimits::default();
    let service = Arc::new(service);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            (socket, address) = next_socket(listener) => {
                let limits = limits.clone();
                let service = service.clone();
                let acceptor = tls.borrow().clone().into();
                connections.spawn(async move {
                    let stream = within_limit(limits.admit(socket, address.ip()).await)?;
                    // Boxed, so that a connection takes only the memory of the stage that it is in.
                    let (connection, origin) = Box::pin(handshake(stream, address, acceptor, &limits, &service)).await?;
                    if connection.get_ref().1.alpn_protocol() == Some(inspect::ALPN) {
                        Box::pin(serve_inspect(connection, origin, service)).await
                    } else {
                        let link = LinkServer::from_arc(service).max_decoding_message_size(MAX_AGENT_FRAME_BYTES);
                        Box::pin(converse(connection, origin, link, FOR_A_STREAM)).await
                    }
                });
            }
            Some(_) = connections.join_next() => {}
        }
    }
}

pub async fn next_socket(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        let accepted = listener.accept().await;
        // Without `TCP_NODELAY`, the second of two small frames waits 40 ms for an acknowledgement.
        match accepted.and_then(|(socket, peer)| socket.set_nodelay(true).map(|()| (socket, peer))) {
            Ok(accepted) => return accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn handshake(
    stream: LimitedStream,
    address: SocketAddr,
    acceptor: TlsAcceptor,
    limits: &ConnectionLimits,
    service: &Service,
) -> Option<(Box<TlsStream<LimitedStream>>, Arc<Origin>)> {
    let log = |error: &io::Error| {
        // Health checks and port scans connect and say nothing.
        if error.kind() == io::ErrorKind::InvalidData {
            tracing::warn!(peer = %address, %error, "TLS handshake refused");
        }
    };
    let mut connection =
        timeout(HANDSHAKE_DEADLINE, acceptor.accept(stream)).await.ok()?.inspect_err(log).ok()?;
    let (stream, tls) = connection.get_mut();
    let certificate = tls.peer_certificates().and_then(|chain| ClusterCertificate::parse(chain.first()?));
    let inspects = tls.alpn_protocol() == Some(inspect::ALPN);
    let known = certificate.as_ref().and_then(|certificate| match Viewer::of(certificate) {
        Some(viewer) => inspects.then_some(Known::Viewers(viewer.namespace)),
        None if !service.is_current(certificate) => None,
        None if inspects => Some(Known::Answering(certificate.join_id.clone())),
        None => Some(Known::Cluster(certificate.join_id.clone())),
    });
    if let Some(known) = known {
        within_limit(stream.recognise(limits, known))?;
    }
    Some((Box::new(connection), Arc::new(Origin { address, certificate })))
}

async fn serve_inspect(
    connection: Box<TlsStream<LimitedStream>>,
    origin: Arc<Origin>,
    service: Arc<Service>,
) -> Option<()> {
    let inspect = InspectServer::from_arc(service).max_decoding_message_size(MAX_CHUNK_BYTES);
    if origin.certificate.as_ref().and_then(Viewer::of).is_none() {
        return converse(connection, origin, inspect, FOR_ANSWERS).await;
    }
    // A viewer whose right has ended must not keep one of its namespace's connections for ever.
    timeout(LONGEST_FOLLOW + CALL_DEADLINE, converse(connection, origin, inspect, FOR_A_VIEWER)).await.ok()?
}

/// Serves gRPC on one connection. It uses hyper directly, because tonic's server has no setting for the send buffer.
async fn converse<S>(
    connection: Box<TlsStream<LimitedStream>>,
    origin: Arc<Origin>,
    grpc: S,
    room: Room,
) -> Option<()>
where
    S: tower::Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
{
    let answer = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(origin.clone());
        let call = timeout(CALL_DEADLINE, grpc.clone().oneshot(request));
        async {
            call.await.unwrap_or_else(|_| Ok(Status::deadline_exceeded("the call took too long").into_http()))
        }
    });
    http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        // Heartbeats detect a silent stream. Pings detect a dead connection that has no stream, or whose stream is
        // stuck in a write.
        .keep_alive_interval(Duration::from_secs(15))
        .keep_alive_timeout(Duration::from_secs(15))
        .max_concurrent_streams(room.calls)
        .initial_stream_window_size(room.call_bytes)
        .initial_connection_window_size(room.bytes)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .serve_connection(TokioIo::new(connection), answer)
        .await
        .ok()
}

fn within_limit<T>(admitted: Option<T>) -> Option<T> {
    if admitted.is_none() {
        METRICS.limited.with_label_values(&["connections"]).inc();
    }
    admitted
}
