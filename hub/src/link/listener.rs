use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// Beyond these, connections wait in the kernel's queue.
const MAX_HANDSHAKES: usize = 512;

/// The connections that complete a TLS handshake. One that stalls delays no other.
pub fn accept(
    listener: TcpListener,
    config: ServerConfig,
) -> impl Stream<Item = Result<TlsStream<TcpStream>, Infallible>> {
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let sockets = stream::unfold(listener, async |listener| Some((next_socket(&listener).await, listener)));
    let handshakes = sockets.map(move |(socket, peer)| handshake(acceptor.clone(), socket, peer));
    handshakes.buffer_unordered(MAX_HANDSHAKES).filter_map(async |connection| connection.map(Ok))
}

async fn next_socket(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn handshake(
    acceptor: TlsAcceptor,
    socket: TcpStream,
    peer: SocketAddr,
) -> Option<TlsStream<TcpStream>> {
    // Otherwise the second of two small frames waits 40 ms for an acknowledgement.
    socket.set_nodelay(true).ok()?;
    let result = timeout(HANDSHAKE_DEADLINE, acceptor.accept(socket)).await.ok()?;
    let log = |error: &std::io::Error| {
        // Health checks and port scans connect and say nothing.
        if error.kind() == std::io::ErrorKind::InvalidData {
            tracing::warn!(%peer, %error, "TLS handshake refused");
        }
    };
    result.inspect_err(log).ok()
}
