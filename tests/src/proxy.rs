//! A loopback TCP proxy that can be told to misbehave.

use std::{future::pending, net::SocketAddr, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{broadcast, mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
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
    /// In each direction.
    pub delay: watch::Sender<Duration>,
    breaks: broadcast::Sender<Break>,
    _task: JoinSet<()>,
}

impl Proxy {
    pub fn start(target: SocketAddr) -> Self {
        let address = free_address();
        let delay = watch::Sender::default();
        let breaks = broadcast::Sender::new(4);
        let delays = delay.subscribe();
        let news = breaks.clone();
        let mut task = JoinSet::new();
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
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    let broken = tokio::select! {
        _ = pump(from_client, to_server, &delay) => None,
        _ = pump(from_server, to_client, &delay) => None,
        how = breaks.recv() => how.ok(),
    };
    if let Some(Break::HalfOpen) = broken {
        pending::<()>().await;
    }
}

/// As on a long wire, what follows does not wait for what is under way.
async fn pump(
    mut from: impl AsyncReadExt + Unpin,
    mut to: impl AsyncWriteExt + Unpin,
    delay: &watch::Receiver<Duration>,
) -> std::io::Result<()> {
    let (wire, mut arrivals) = mpsc::channel(4096);
    let read = async move {
        let mut buffer = vec![0; 64 * 1024];
        while let length @ 1.. = from.read(&mut buffer).await? {
            let due = Instant::now() + *delay.borrow();
            let _ = wire.send((due, buffer[..length].to_vec())).await;
        }
        Ok(())
    };
    let write = async {
        while let Some((due, bytes)) = arrivals.recv().await {
            sleep_until(due).await;
            to.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::try_join!(read, write).map(drop)
}
