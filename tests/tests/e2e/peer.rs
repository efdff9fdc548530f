//! A client that speaks the protocol by hand.

use std::time::Duration;

use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use spokesync_agent::link::dial::{ClientPem, dial, tls_config};
use spokesync_proto::{
    Receiver, Token,
    tls::ClusterCertificate,
    wire::{AgentFrame, HubFrame, JoinRequest, link_client::LinkClient},
};
use spokesync_tests::block_on;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming, transport::Channel};

use crate::scenario::Scenario;

/// A cluster that exists only as a certificate.
pub struct Peer {
    pub key: KeyPair,
    pub certificate: String,
}

pub struct Stream {
    pub up: mpsc::Sender<AgentFrame>,
    down: Streaming<HubFrame>,
    pub receiver: Receiver,
}

pub fn connect(s: &Scenario, client: Option<ClientPem<'_>>) -> LinkClient<Channel> {
    let pin = s.fleet.token("").parse::<Token>().unwrap().ca_pin();
    block_on(dial(&[s.fleet.address.to_string().parse().unwrap()], tls_config(pin, client).unwrap())).unwrap()
}

pub fn csr(params: &CertificateParams, key: &KeyPair) -> Vec<u8> {
    params.serialize_request(key).unwrap().der().to_vec()
}

impl Peer {
    pub fn join(s: &Scenario, name: &str, asking_for: &CertificateParams) -> Self {
        let key = KeyPair::generate().unwrap();
        let token = s.fleet.token(&format!("--label side={name}"));
        let request = JoinRequest {
            token,
            cluster: name.into(),
            cluster_uid: name.into(),
            csr: csr(asking_for, &key).into(),
        };
        let certificate = block_on(connect(s, None).join(request)).unwrap().into_inner().certificate_pem;
        Self { key, certificate }
    }

    pub fn connect(&self, s: &Scenario) -> LinkClient<Channel> {
        connect(s, Some((&self.certificate, &self.key.serialize_pem())))
    }

    pub fn read(&self) -> ClusterCertificate {
        ClusterCertificate::parse(&CertificateDer::from_pem_slice(self.certificate.as_bytes()).unwrap())
            .unwrap()
    }
}

impl Stream {
    /// Opens a stream, and reads the first desired state.
    pub fn open(hub: LinkClient<Channel>, mut receiver: Receiver) -> Result<Self, Status> {
        let hello = AgentFrame { hello: Some(receiver.hello()), ..AgentFrame::default() };
        Self::open_with(hub, receiver, hello)
    }

    pub fn open_with(
        mut hub: LinkClient<Channel>,
        receiver: Receiver,
        hello: AgentFrame,
    ) -> Result<Self, Status> {
        let (up, frames) = mpsc::channel(4);
        up.try_send(hello).unwrap();
        let down = block_on(hub.sync(ReceiverStream::new(frames)))?.into_inner();
        let mut stream = Self { up, down, receiver };
        loop {
            let frame = stream.next_frame()?;
            if stream.receiver.accept(frame).unwrap().is_some() {
                return Ok(stream);
            }
        }
    }

    pub fn next_frame(&mut self) -> Result<HubFrame, Status> {
        let frame =
            block_on(async { tokio::time::timeout(Duration::from_secs(30), self.down.message()).await });
        frame.expect("a frame or a heartbeat").map(Option::unwrap)
    }
}
