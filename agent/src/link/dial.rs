//! Opens a connection to the hub: TCP, perhaps through a proxy, then TLS against the hub's own CA.

use std::{error::Error, future::ready, io, sync::Arc, time::Duration};

use http::Uri;
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::Matcher,
    },
    rt::TokioIo,
};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use spokesync_proto::{
    Digest, HubAddress, MAX_FRAME_BYTES,
    tls::{HUB_NAME, crypto_provider},
    wire::link_client::LinkClient,
};
use spokesync_runtime::error_line;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;
use tonic::transport::{Channel, Endpoint};
use tower::{ServiceExt, service_fn};

const DIAL_DEADLINE: Duration = Duration::from_secs(10);

type AnyError = Box<dyn Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot reach the hub at {0}; check --hub, and that the hub is running")]
    Unreachable(String),
    #[error(
        "the server at {0} does not have the expected CA, so it is another hub or none; check --hub, or give \
         the agent a token that this hub made"
    )]
    Untrusted(String),
}

/// A certificate and its key, both PEM.
pub type ClientPem<'a> = (&'a str, &'a str);

/// A TLS configuration that trusts the CA whose certificate has the digest `ca_pin`, and no other CA.
pub fn tls_config(ca_pin: Digest, client: Option<ClientPem<'_>>) -> anyhow::Result<Arc<ClientConfig>> {
    let provider = crypto_provider();
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedCa { ca_pin, provider }));
    let mut config = match client {
        None => builder.with_no_client_auth(),
        Some((certificate, key)) => builder.with_client_auth_cert(
            vec![CertificateDer::from_pem_slice(certificate.as_bytes())?],
            PrivateKeyDer::from_pem_slice(key.as_bytes())?,
        )?,
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}

/// The same configuration, for another of the hub's services.
pub fn speaking(tls: &ClientConfig, protocol: &[u8]) -> Arc<ClientConfig> {
    let mut config = tls.clone();
    config.alpn_protocols = vec![protocol.into()];
    config.into()
}

pub async fn dial(hubs: &[HubAddress], tls: Arc<ClientConfig>) -> Result<LinkClient<Channel>, DialError> {
    Ok(link_client(connect_to_any(hubs, tls).await?.0))
}

pub(super) fn link_client(channel: Channel) -> LinkClient<Channel> {
    LinkClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES)
}

/// Tries the addresses in turn, and connects to the first at which the hub answers.
pub async fn connect_to_any(
    hubs: &[HubAddress],
    tls: Arc<ClientConfig>,
) -> Result<(Channel, &HubAddress), DialError> {
    let mut causes = Vec::new();
    let mut all_untrusted = true;
    for hub in hubs {
        let error = match timeout(DIAL_DEADLINE, connect(hub, tls.clone())).await {
            Ok(Ok(channel)) => return Ok((channel, hub)),
            Ok(Err(error)) => error,
            Err(_) => "no answer within 10 s".into(),
        };
        let tls_error = error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
        all_untrusted &= tls_error == Some(&rustls::Error::from(CertificateError::UnknownIssuer));
        causes.push(format!("{hub} ({})", error_line(error.as_ref())));
    }
    if all_untrusted {
        Err(DialError::Untrusted(hubs.iter().map(HubAddress::to_string).collect::<Vec<_>>().join(", ")))
    } else {
        Err(DialError::Unreachable(causes.join(" or ")))
    }
}

async fn connect(hub: &HubAddress, tls: Arc<ClientConfig>) -> Result<Channel, AnyError> {
    let stream =
        TlsConnector::from(tls).connect(ServerName::try_from(HUB_NAME)?, open_socket(hub).await?).await?;
    // The channel gets this one connection. Dialling again is the caller's job, with its backoff.
    let mut stream = Some(TokioIo::new(stream));
    let connector = service_fn(move |_: Uri| ready(stream.take().ok_or("the connection has ended")));
    let endpoint = Endpoint::from_shared(format!("http://{HUB_NAME}"))?
        // With the default window, a distant hub would send 64 KiB per round trip.
        .initial_stream_window_size(2 << 20)
        .initial_connection_window_size(2 << 20);
    Ok(endpoint.connect_with_connector(connector).await?)
}

async fn open_socket(hub: &HubAddress) -> Result<TcpStream, AnyError> {
    let target: Uri = format!("https://{hub}").parse()?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let proxy = if hub.is_own { None } else { Matcher::from_env().intercept(&target) };
    let Some(proxy) = proxy else {
        return Ok(tcp.oneshot(target).await?.into_inner());
    };
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    let socket = tunnel.oneshot(target).await;
    Ok(socket.map_err(|error| format!("through HTTPS_PROXY: {}", error_line(&error)))?.into_inner())
}

/// Finds the pinned CA in the chain that the hub sends, and verifies the hub against that CA alone. After a rotation,
/// the chain leads to the pinned CA through the new CA, which the pinned CA has signed.
#[derive(Debug)]
struct PinnedCa {
    ca_pin: Digest,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let ca =
            chain.iter().find(|ca| Digest::of(ca) == self.ca_pin).ok_or(CertificateError::UnknownIssuer)?;
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone())?;
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone()).build();
        verifier
            .map_err(|_| CertificateError::UnknownIssuer)?
            .verify_server_cert(leaf, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, leaf, signature, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
