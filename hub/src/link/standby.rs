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

/// The identity that a hub uses in the Lease. It includes the hub's addresses, so that the other replicas can reach it.
pub fn candidate(name: &str, link: SocketAddr, console: Option<SocketAddr>) -> String {
    let console = console.map(|address| format!("+{address}")).unwrap_or_default();
    format!("{name}{console}@{link}")
}

/// Where the candidate serves agents.
pub fn link_of(candidate: &str) -> Option<SocketAddr> {
    candidate.rsplit_once('@')?.1.parse().ok()
}

/// Where the candidate serves its console.
pub fn console_of(candidate: &str) -> Option<SocketAddr> {
    candidate.rsplit_once('@')?.0.rsplit_once('+')?.1.parse().ok()
}

/// An ID that two processes share only if they listened on the same address, in the same network namespace of the same
/// running kernel. The later process could not have bound the address before the earlier one ended, so it may take over
/// the earlier one's Lease without waiting for it to expire.
pub fn seat(bound: SocketAddr, advertised: SocketAddr) -> io::Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let network = fs::read_link("/proc/self/ns/net")?;
    Ok(Digest::of(format!("{boot} {} {bound} {advertised}", network.display())).to_string())
}

/// Forwards incoming connections to the leader. When the leader changes, the forwarded connections are closed, and
/// their agents dial again. A connection that arrives while there is no leader waits in the listener's backlog for the
/// next leader.
pub async fn forward(
    listener: &TcpListener,
    own_address: SocketAddr,
    mut leader: watch::Receiver<Option<String>>,
    address_of: fn(&str) -> Option<SocketAddr>,
) -> Infallible {
    loop {
        let address = leader.borrow_and_update().as_deref().and_then(address_of);
        // A Lease with this process's own address was left by an earlier pod. An unspecified address would also lead
        // back to this process.
        let address =
            address.filter(|address: &SocketAddr| *address != own_address && !address.ip().is_unspecified());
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
