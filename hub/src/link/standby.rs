//! A hub that does not lead passes TCP connections on to the one that does. TLS goes through untouched.

use std::{convert::Infallible, fs, io, net::SocketAddr, time::Duration};

use spokesync_proto::Digest;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::timeout,
};

use super::listener::next_socket;

const MAX_CONNECTIONS: usize = 32_768;
const CONNECT_DEADLINE: Duration = Duration::from_secs(3);

/// What a hub calls itself in the Lease, so that the others can reach it.
pub fn candidate(name: &str, address: SocketAddr) -> String {
    format!("{name}@{address}")
}

/// The same for two processes only if they listened on one address, in one network namespace of one
/// running kernel. The later could not have bound it before the earlier had ended, so it may carry on
/// under that one's Lease without waiting for it to expire.
pub fn seat(bound: SocketAddr, advertised: SocketAddr) -> io::Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let network = fs::read_link("/proc/self/ns/net")?;
    Ok(Digest::of(format!("{boot} {} {bound} {advertised}", network.display())).to_string())
}

/// A connection whose leader is gone is closed, and its agent dials again. One that comes while
/// there is no leader waits in the listener's queue, for whoever is next.
pub async fn forward(
    listener: &TcpListener,
    own: SocketAddr,
    mut leader: watch::Receiver<Option<String>>,
) -> Infallible {
    loop {
        let address =
            leader.borrow_and_update().as_ref().and_then(|name| name.rsplit_once('@')?.1.parse().ok());
        // A Lease with this very address is that of an earlier pod. An unspecified one would lead here too.
        let address =
            address.filter(|address: &SocketAddr| *address != own && !address.ip().is_unspecified());
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Ok(()) = leader.changed() => break,
                Some(_) = connections.join_next() => {}
                (socket, _) = next_socket(listener), if address.is_some() && connections.len() < MAX_CONNECTIONS => {
                    connections.spawn(pass_on(socket, address));
                }
            }
        }
    }
}

async fn pass_on(mut agent: TcpStream, leader: Option<SocketAddr>) -> Option<()> {
    // Closing at once would have agents back off just while the next leader is being chosen.
    let connect = async {
        loop {
            match TcpStream::connect(leader?).await {
                Ok(hub) => return Some(hub),
                Err(_) => tokio::time::sleep(Duration::from_millis(500)).await,
            }
        }
    };
    let mut hub = timeout(CONNECT_DEADLINE, connect).await.ok()??;
    hub.set_nodelay(true).ok()?;
    copy_bidirectional(&mut agent, &mut hub).await.ok().map(drop)
}
