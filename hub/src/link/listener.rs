//! Accepts connections, and serves each in its own task: first the connection limits, then TLS, then HTTP/2.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use hyper::{Request, body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ServerConfig;
use spokesync_proto::{MAX_AGENT_FRAME_BYTES, tls::ClusterCertificate, wire::link_server::LinkServer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::Status;
use tower::ServiceExt;

use super::{
    Service,
    limits::{ConnectionLimits, LimitedStream},
};
use crate::metrics::METRICS;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// How much a stream may buffer ahead of its socket, which is also the memory that a stuck stream holds.
const SEND_BUFFER_BYTES: usize = 32 * 1024;

/// Who is at the other end of a connection. Each request carries it.
pub struct Origin {
    pub address: SocketAddr,
    /// The client certificate, which TLS verified when the connection was opened.
    pub certificate: Option<ClusterCertificate>,
}

/// Serves agents on the listener. Dropping the future ends every connection.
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
                    Box::pin(converse(connection, origin, service)).await.ok()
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
    // Connections are counted by join ID, so that a stolen certificate cannot use up the connections of a cluster that
    // has since joined anew.
    if let Some(certificate) = certificate.as_ref().filter(|certificate| service.is_current(certificate)) {
        within_limit(stream.recognise(limits, certificate.join_id.clone()))?;
    }
    Some((Box::new(connection), Arc::new(Origin { address, certificate })))
}

/// Serves gRPC on one connection. It uses hyper directly, because tonic's server has no setting for the send buffer.
async fn converse(
    connection: Box<TlsStream<LimitedStream>>,
    origin: Arc<Origin>,
    service: Arc<Service>,
) -> hyper::Result<()> {
    let link = LinkServer::from_arc(service).max_decoding_message_size(MAX_AGENT_FRAME_BYTES);
    let answer = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(origin.clone());
        let call = timeout(CALL_DEADLINE, link.clone().oneshot(request));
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
        .max_concurrent_streams(4)
        .initial_stream_window_size(256 * 1024)
        .initial_connection_window_size(512 * 1024)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .serve_connection(TokioIo::new(connection), answer)
        .await
}

fn within_limit<T>(admitted: Option<T>) -> Option<T> {
    if admitted.is_none() {
        METRICS.limited.with_label_values(&["connections"]).inc();
    }
    admitted
}
