//! Stands between an agent and its hub, with the keys of both, and notes what they say.

use std::{net::SocketAddr, sync::Arc};

use rustls::{ClientConfig, ServerConfig, pki_types::ServerName};
use spokesync_proto::tls::HUB_NAME;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, split},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{block_on, free_address};

const HTTP2_PREFACE: usize = 24;
const DATA_FRAME: u8 = 0;

/// For one connection.
pub struct Tap {
    pub address: SocketAddr,
    task: JoinHandle<[Vec<u8>; 2]>,
}

impl Tap {
    pub fn start(hub: SocketAddr, as_hub: Arc<ServerConfig>, as_agent: Arc<ClientConfig>) -> Self {
        let address = free_address();
        let listener = block_on(TcpListener::bind(address)).unwrap();
        let carry = async move {
            let agent = TlsAcceptor::from(as_hub).accept(listener.accept().await.unwrap().0).await.unwrap();
            let name = ServerName::try_from(HUB_NAME).unwrap();
            let socket = TcpStream::connect(hub).await.unwrap();
            let hub = TlsConnector::from(as_agent).connect(name, socket).await.unwrap();
            let (from_agent, to_agent) = split(agent);
            let (from_hub, to_hub) = split(hub);
            let (up, down) = tokio::join!(copy(from_agent, to_hub), copy(from_hub, to_agent));
            [payload(&up[HTTP2_PREFACE..]), payload(&down)]
        };
        Self { address, task: block_on(async { Some(tokio::spawn(carry)) }).unwrap() }
    }

    /// Once the agent has hung up: the gRPC messages of the agent, and those of the hub.
    pub fn finish(self) -> [Vec<u8>; 2] {
        block_on(self.task).unwrap()
    }
}

async fn copy(mut from: impl AsyncReadExt + Unpin, mut to: impl AsyncWriteExt + Unpin) -> Vec<u8> {
    let mut all = Vec::new();
    let mut copied = 0;
    while let Ok(1..) = from.read_buf(&mut all).await {
        let _ = to.write_all(&all[copied..]).await;
        let _ = to.flush().await;
        copied = all.len();
    }
    let _ = to.shutdown().await;
    all
}

fn payload(mut frames: &[u8]) -> Vec<u8> {
    let mut data = Vec::new();
    while let [a, b, c, kind, _flags, _, _, _, _, rest @ ..] = frames {
        let (content, rest) = rest.split_at(u32::from_be_bytes([0, *a, *b, *c]) as usize);
        if *kind == DATA_FRAME {
            data.extend(content);
        }
        frames = rest;
    }
    data
}
