//! The hub's certificate authority.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject},
    server::{NoServerSessionStorage, WebPkiClientVerifier},
};
use serde::{Deserialize, Serialize};
use spokesync_api::names::ClusterName;
use spokesync_proto::{
    Digest, random_hex,
    tls::{BACKDATING, HUB_NAME, crypto_provider},
    wire::Credentials,
};
use spokesync_runtime::{
    Kube,
    stored::{Record, Store},
};
use time::OffsetDateTime;

const SECRET: &str = "spokesync-ca";
const CA_LIFETIME: Duration = Duration::from_hours(20 * 365 * 24);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredAuthority {
    hub_id: String,
    certificate: String,
    key: String,
}

impl Record for StoredAuthority {
    const TYPE: &'static str = "spokesync.io/ca";
    const VERSION: u32 = 1;
}

pub struct Authority {
    hub_id: String,
    pem: String,
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

/// A key whose holder has proved that it has it.
pub struct PublicKey(rcgen::PublicKey);

impl PublicKey {
    /// Takes the key and nothing else: a request may ask for any name or power, that of a CA too.
    pub fn from_csr(der: &[u8]) -> Option<Self> {
        CertificateSigningRequestParams::from_der(&der.into()).ok().map(|request| Self(request.public_key))
    }

    pub fn digest(&self) -> Digest {
        Digest::of(self.0.subject_public_key_info())
    }
}

impl Authority {
    pub async fn load(kube: &Kube, namespace: &str) -> anyhow::Result<Option<Self>> {
        Store::new(kube, namespace, SECRET).load().await?.map(Self::open).transpose()
    }

    /// A CA that is there but unusable is an error, as a new one would lock the whole fleet out.
    pub async fn load_or_create(kube: &Kube, namespace: &str) -> anyhow::Result<Self> {
        if let Some(authority) = Self::load(kube, namespace).await? {
            return Ok(authority);
        }
        let stored = generate()?;
        Store::new(kube, namespace, SECRET).save(&stored).await?;
        tracing::info!(secret = SECRET, "created the CA");
        Self::open(stored)
    }

    fn open(stored: StoredAuthority) -> anyhow::Result<Self> {
        let damaged = || format!("Secret {SECRET} is damaged; restore it from a backup");
        let certificate =
            CertificateDer::from_pem_slice(stored.certificate.as_bytes()).with_context(damaged)?;
        let key = KeyPair::from_pem(&stored.key).with_context(damaged)?;
        let issuer = Issuer::from_ca_cert_der(&certificate, key).with_context(damaged)?;
        Ok(Self { hub_id: stored.hub_id, pem: stored.certificate, certificate, issuer })
    }

    pub fn hub_id(&self) -> &str {
        &self.hub_id
    }

    /// What a token carries, so that an agent knows the hub before it says anything.
    pub fn pin(&self) -> Digest {
        Digest::of(&self.certificate)
    }

    pub fn certify(
        &self,
        cluster: &ClusterName,
        join_id: &str,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<Credentials, rcgen::Error> {
        let mut params = params(cluster.as_str(), lifetime);
        params.distinguished_name.push(DnType::OrganizationalUnitName, join_id);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let certificate_pem = params.signed_by(&key.0, &self.issuer)?.pem();
        Ok(Credentials { certificate_pem, ca_pem: self.pem.clone(), hub_id: self.hub_id.clone() })
    }

    pub fn server_config(&self) -> anyhow::Result<ServerConfig> {
        // This key exists only in memory, beside the CA's own, so a shorter life would protect nothing.
        let key = KeyPair::generate()?;
        let mut params = params(HUB_NAME, CA_LIFETIME);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(HUB_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // With the CA, which a joining agent knows only by its digest.
        let chain = vec![params.signed_by(&key, &self.issuer)?.into(), self.certificate.clone()];

        let mut roots = RootCertStore::empty();
        roots.add(self.certificate.clone())?;
        // `Join` comes without a certificate; every other call checks that there is one.
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider())
            .allow_unauthenticated();
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients.build()?)
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"h2".into()];
        // A resumed session would let in a certificate that has expired since.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

fn generate() -> Result<StoredAuthority, rcgen::Error> {
    let (hub_id, key) = (random_hex(), KeyPair::generate()?);
    let mut params = params(&format!("spokesync CA {hub_id}"), CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(StoredAuthority { hub_id, certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
}

fn params(common_name: &str, lifetime: Duration) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // The default derives from the key, and so would repeat with each renewal.
    params.serial_number = Some(SerialNumber::from_slice(&random_hex().as_bytes()[..20]));
    (params.not_before, params.not_after) = (now - BACKDATING, now + lifetime);
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params
}
