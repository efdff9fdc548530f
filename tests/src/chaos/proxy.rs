//! A loopback TCP proxy that can be told to misbehave.

use std::{future::pending, net::SocketAddr, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{broadcast, watch},
    task::JoinSet,
};

use crate::{block_on, free_address};

#[derive(Clone, Copy, Debug)]
pub enum Break {
    Cut,
    /// The connection stays open at both ends, and carries nothing ever again.
    HalfOpen,
}

pub struct Proxy {
    pub address: SocketAddr,
    pub delay: watch::Sender<Duration>,
    breaks: broadcast::Sender<Break>,
    _task: JoinSet<()>,
}

impl Proxy {
    pub fn start(target: SocketAddr) -> Self {
        let (address, delay, breaks) = (free_address(), watch::Sender::default(), broadcast::Sender::new(4));
        let (delays, news, mut task) = (delay.subscribe(), breaks.clone(), JoinSet::new());
        block_on(async {
            let listener = TcpListener::bind(address).await.unwrap();
            task.spawn(async move {
                let mut connections = JoinSet::new();
                while let Ok((client, _)) = listener.accept().await {
                    connections.spawn(carry(client, target, delays.clone(), news.subscribe()));
                    while connections.try_join_next().is_some() {}
                }
            });
        });
        Self { address, delay, breaks, _task: task }
    }

    /// New connections work.
    pub fn break_connections(&self, how: Break) {
        let _ = self.breaks.send(how);
    }
}

async fn carry(
    mut client: TcpStream,
    target: SocketAddr,
    delay: watch::Receiver<Duration>,
    mut breaks: broadcast::Receiver<Break>,
) {
    let Ok(mut server) = TcpStream::connect(target).await else { return };
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let broken = tokio::select! {
        _ = pump(from_client, to_server, &delay) => None,
        _ = pump(from_server, to_client, &delay) => None,
        how = breaks.recv() => how.ok(),
    };
    if let Some(Break::HalfOpen) = broken {
        pending::<()>().await;
    }
}

async fn pump(
    mut from: impl AsyncReadExt + Unpin,
    mut to: impl AsyncWriteExt + Unpin,
    delay: &watch::Receiver<Duration>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    while let length @ 1.. = from.read(&mut buffer).await? {
        let delay = *delay.borrow();
        tokio::time::sleep(delay).await;
        to.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
