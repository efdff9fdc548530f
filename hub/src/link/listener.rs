use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use futures::{Stream, stream};
use rustls::ServerConfig;
use spokesync_proto::tls::ClusterCertificate;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::gate::{Gate, Guest};
use crate::metrics::METRICS;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// The connections that complete a TLS handshake. One that stalls delays no other.
pub fn accept(
    listener: Arc<TcpListener>,
    config: watch::Receiver<Arc<ServerConfig>>,
    is_current: impl Fn(&ClusterCertificate) -> bool + Clone + Send + 'static,
) -> impl Stream<Item = Result<TlsStream<Guest>, Infallible>> {
    let gate = Gate::default();
    let greet = move |(socket, peer)| {
        handshake(gate.clone(), is_current.clone(), config.borrow().clone().into(), socket, peer)
    };
    // Each is a task, so that they use all cores. The gate is what bounds them.
    stream::unfold((listener, greet, JoinSet::new()), async |(listener, greet, mut handshakes)| {
        loop {
            tokio::select! {
                accepted = next_socket(&listener) => drop(handshakes.spawn(greet(accepted))),
                Some(ended) = handshakes.join_next() => {
                    if let Ok(Some(connection)) = ended {
                        return Some((Ok(*connection), (listener, greet, handshakes)));
                    }
                }
            }
        }
    })
}

pub async fn next_socket(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        // Otherwise the second of two small frames waits 40 ms for an acknowledgement.
        match listener
            .accept()
            .await
            .and_then(|(socket, peer)| socket.set_nodelay(true).map(|()| (socket, peer)))
        {
            Ok(accepted) => return accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn handshake(
    gate: Gate,
    is_current: impl Fn(&ClusterCertificate) -> bool,
    acceptor: TlsAcceptor,
    socket: TcpStream,
    peer: SocketAddr,
) -> Option<Box<TlsStream<Guest>>> {
    let guest = within_limit(gate.admit(socket, peer.ip()).await)?;
    let log = |error: &io::Error| {
        // Health checks and port scans connect and say nothing.
        if error.kind() == io::ErrorKind::InvalidData {
            tracing::warn!(%peer, %error, "TLS handshake refused");
        }
    };
    // Boxed, so that a connection which waits at the gate is small.
    let accepted = timeout(HANDSHAKE_DEADLINE, Box::pin(acceptor.accept(guest))).await;
    let mut connection = Box::new(accepted.ok()?.inspect_err(log).ok()?);
    let (guest, tls) = connection.get_mut();
    let certificate = tls.peer_certificates().and_then(|chain| ClusterCertificate::parse(chain.first()?));
    // By its join, so that a stolen certificate takes nothing from the cluster once that has joined anew.
    if let Some(certificate) = certificate.filter(is_current) {
        within_limit(guest.recognise(&gate, certificate.join_id))?;
    }
    Some(connection)
}

fn within_limit<T>(admitted: Option<T>) -> Option<T> {
    if admitted.is_none() {
        METRICS.limited.with_label_values(&["connections"]).inc();
    }
    admitted
}
