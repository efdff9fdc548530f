//! The hub's certificate authority.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use aws_lc_rs::hmac;
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, UnixTime, pem::PemObject},
    server::{NoServerSessionStorage, WebPkiClientVerifier, danger::ClientCertVerifier},
};
use serde::{Deserialize, Serialize};
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{
    effects::{Certified, CertifyJob},
    model::{Viewer, namespace_of},
};
use spokesync_proto::{
    Digest, random_hex,
    tls::{BACKDATING, ClusterCertificate, HUB_NAME, crypto_provider, issuer_name, new_key},
    wire::Credentials,
};
use spokesync_runtime::{
    Kube, RawObject,
    stored::{self, Record, Store},
};
use time::OffsetDateTime;

const VIEWER_LIFETIME: Duration = Duration::from_mins(2);
pub const SECRET: &str = "spokesync-ca";
const CA_LIFETIME: Duration = Duration::from_hours(20 * 365 * 24);
/// For this long after its certificate has lapsed, an agent can renew it by proving its key.
const RETURN_WINDOW: Duration = Duration::from_hours(180 * 24);
/// The most replaced CAs that are kept. Each makes the hub's certificate chain one link longer, and TLS libraries
/// follow no more than six links.
const MAX_PREDECESSORS: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredAuthority {
    hub_id: String,
    certificate: String,
    key: String,
    /// The CAs that this CA has replaced, the newest first.
    predecessors: Vec<Predecessor>,
}

/// A CA that has been replaced. Its key is not kept.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Predecessor {
    certificate: String,
    /// The certificate of the next CA, cross-signed by this CA. With it, an agent that trusts only this CA can verify
    /// the hub.
    bridge: String,
    /// The end of the overlap period, during which this CA's certificates and tokens are still accepted.
    until: Timestamp,
}

impl Record for StoredAuthority {
    const TYPE: &'static str = "spokesync.io/ca";
    const VERSION: u32 = 1;
}

pub struct Authority {
    stored: StoredAuthority,
    /// The current CA, followed by its predecessors.
    generations: Vec<Generation>,
    bridges: Vec<CertificateDer<'static>>,
    issuer: Issuer<'static, KeyPair>,
    clients: Arc<dyn ClientCertVerifier>,
}

struct Generation {
    name: String,
    certificate: CertificateDer<'static>,
    until: Timestamp,
}

/// A public key whose holder has proved that it has the private key.
pub struct PublicKey(rcgen::PublicKey);

impl PublicKey {
    /// Takes the public key from a certificate signing request and ignores the rest, as a request can ask for any name
    /// or capability, even that of a CA.
    pub fn from_csr(der: &[u8]) -> Option<Self> {
        CertificateSigningRequestParams::from_der(&der.into()).ok().map(|request| Self(request.public_key))
    }

    pub fn digest(&self) -> Digest {
        Digest::of(self.0.subject_public_key_info())
    }
}

impl Authority {
    /// Loads the stored CA. It fails if no hub has run in the namespace.
    pub async fn load(kube: &Kube, namespace: &str) -> anyhow::Result<Self> {
        Self::open(open_store(kube, namespace).await?.1)
    }

    /// Loads the stored CA, or creates one if there is none. A stored CA that is unusable is an error, as a new CA
    /// would lock out the whole fleet.
    pub async fn load_or_create(kube: &Kube, namespace: &str) -> anyhow::Result<Self> {
        let (mut store, stored) = Store::open(kube, namespace, SECRET).await?;
        if let Some(stored) = stored {
            return Self::open(stored);
        }
        let stored = generate(random_hex(), None)?.0;
        store.save(&stored).await?;
        tracing::info!(secret = SECRET, "created the CA");
        Self::open(stored)
    }

    pub fn from_secret(secret: &RawObject) -> anyhow::Result<Self> {
        Self::open(stored::read(secret)?)
    }

    /// Makes this the CA in `namespace`, in place of any other.
    pub async fn store(&self, kube: &Kube, namespace: &str) -> anyhow::Result<()> {
        Ok(Store::new(kube, namespace, SECRET).overwrite(&self.stored).await?)
    }

    /// Replaces the stored CA. A running hub follows by itself.
    pub async fn rotate(kube: &Kube, namespace: &str, until: Timestamp) -> anyhow::Result<Self> {
        let (mut store, old) = open_store(kube, namespace).await?;
        let old = Self::open(old)?;
        let (mut new, bridge) = generate(old.stored.hub_id, Some(&old.issuer))?;
        new.predecessors.push(Predecessor { certificate: old.stored.certificate, bridge, until });
        // A rotation may be the response to a leak, so no earlier overlap period may end later than this rotation's.
        let earlier = old.stored.predecessors.into_iter().take(MAX_PREDECESSORS - 1);
        new.predecessors
            .extend(earlier.map(|earlier| Predecessor { until: earlier.until.min(until), ..earlier }));
        store.save(&new).await?;
        Self::open(new)
    }

    fn open(stored: StoredAuthority) -> anyhow::Result<Self> {
        let open = || {
            let der = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes());
            let earlier = stored.predecessors.iter().map(|earlier| (&earlier.certificate, earlier.until));
            let mut generations = Vec::new();
            let mut roots = RootCertStore::empty();
            for (pem, until) in [(&stored.certificate, Timestamp::MAX)].into_iter().chain(earlier) {
                let certificate = der(pem)?;
                roots.add(certificate.clone())?;
                generations.push(Generation {
                    name: issuer_name(&certificate).context("it has no name")?,
                    certificate,
                    until,
                });
            }
            let issuer =
                Issuer::from_ca_cert_der(&der(&stored.certificate)?, KeyPair::from_pem(&stored.key)?)?;
            let bridges =
                stored.predecessors.iter().map(|earlier| der(&earlier.bridge)).collect::<Result<_, _>>()?;
            // `Join` comes without a certificate; every other call checks that there is one.
            let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider());
            let clients = clients.allow_unauthenticated().build()?;
            anyhow::Ok(Self { stored: stored.clone(), generations, bridges, issuer, clients })
        };
        open().with_context(|| format!("Secret {SECRET} is damaged; restore it from a backup"))
    }

    pub fn hub_id(&self) -> &str {
        &self.stored.hub_id
    }

    /// A secret key for one purpose. All replicas derive the same, and it changes when the CA is rotated.
    pub fn derive_key(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.stored.key.as_bytes()), purpose.as_bytes())
    }

    pub fn name(&self) -> &str {
        &self.generations[0].name
    }

    /// When the CA before this one stops, or stopped, being accepted.
    pub fn overlap_end(&self) -> Option<Timestamp> {
        self.generations.get(1).map(|generation| generation.until)
    }

    /// The digest of the CA's certificate. A token carries it, so that an agent can verify the hub before it sends
    /// anything.
    pub fn pin(&self) -> Digest {
        Digest::of(&self.generations[0].certificate)
    }

    /// Whether a token that was made under the CA with this pin is still good.
    pub(super) fn honours(&self, pin: &str, now: Timestamp) -> bool {
        self.generations.iter().any(|ca| Digest::of(&ca.certificate).to_string() == pin && now < ca.until)
    }

    /// When a certificate that TLS has verified lapses: at its expiry, or the end of its CA's overlap.
    pub fn lapse(&self, certificate: &ClusterCertificate) -> SystemTime {
        let ca = self.generations.iter().find(|ca| ca.name == certificate.issuer);
        ca.map_or(SystemTime::UNIX_EPOCH, |ca| certificate.not_after.min(ca.until.into()))
    }

    /// Verifies a certificate that may have lapsed. Returns it if this hub issued it, and it lapsed no more than
    /// `RETURN_WINDOW` ago.
    pub fn verify_lapsed(&self, pem: &str) -> Option<ClusterCertificate> {
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
        let certificate = ClusterCertificate::parse(&der)?;
        let when_valid =
            UnixTime::since_unix_epoch(certificate.not_after.duration_since(SystemTime::UNIX_EPOCH).ok()?);
        self.clients.verify_client_cert(&der, &[], when_valid).ok()?;
        (SystemTime::now() < self.lapse(&certificate) + RETURN_WINDOW).then_some(certificate)
    }

    pub fn certify(
        &self,
        cluster: &ClusterName,
        join_id: &str,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<Credentials, rcgen::Error> {
        let certificate_pem = self.sign_client(cluster.as_str(), join_id, key, lifetime)?;
        Ok(Credentials {
            certificate_pem,
            ca_pem: self.stored.certificate.clone(),
            hub_id: self.hub_id().into(),
        })
    }

    /// Signs the certificate for an Inspection. It need last only until its holder has connected.
    pub fn certify_viewer(
        &self,
        CertifyJob { id, right, request }: &CertifyJob,
    ) -> Result<Certified, String> {
        let key =
            PublicKey::from_csr(request).ok_or("spec.request is not a certificate signing request in DER")?;
        let certificate =
            self.sign_client(&Viewer::common_name(*right), namespace_of(&id.key), &key, VIEWER_LIFETIME);
        let certificate = certificate.map_err(|error| format!("cannot sign a certificate: {error}"))?;
        Ok(Certified { certificate, public_key: key.digest(), ca: self.pin() })
    }

    fn sign_client(
        &self,
        name: &str,
        unit: &str,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<String, rcgen::Error> {
        let mut params = params(name, lifetime);
        params.distinguished_name.push(DnType::OrganizationalUnitName, unit);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(&key.0, &self.issuer)?.pem())
    }

    /// Builds the hub's TLS configuration, with a fresh server key that exists only in memory.
    pub fn server_config(&self, lifetime: Duration) -> anyhow::Result<Arc<ServerConfig>> {
        let key = new_key()?;
        // An agent's clock may be ahead as well as behind.
        let mut params = params(HUB_NAME, lifetime + BACKDATING);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(HUB_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The chain includes the CAs' certificates, as a joining agent knows only the digest of one of them.
        let mut chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        chain.extend(self.bridges.iter().chain(self.generations.iter().map(|ca| &ca.certificate)).cloned());
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(self.clients.clone())
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"h2".into(), spokesync_proto::inspect::ALPN.into()];
        // A resumed session would let in a certificate that has expired since.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

async fn open_store(kube: &Kube, namespace: &str) -> anyhow::Result<(Store, StoredAuthority)> {
    let (store, stored) = Store::open(kube, namespace, SECRET).await.context("cannot read the hub's CA")?;
    let stored = stored.with_context(|| {
        format!("no hub has run in namespace {namespace}; start spokesync-hub, or check --kubeconfig and --namespace")
    })?;
    Ok((store, stored))
}

/// Generates a new CA. Also returns its certificate as cross-signed by `predecessor`, or an empty string if there is no
/// predecessor.
fn generate(
    hub_id: String,
    predecessor: Option<&Issuer<'_, KeyPair>>,
) -> Result<(StoredAuthority, String), rcgen::Error> {
    let key = new_key()?;
    let mut params = params(&format!("spokesync CA {:.12}", random_hex()), CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let bridge = predecessor.map(|issuer| params.signed_by(&key, issuer)).transpose()?;
    let certificate = params.self_signed(&key)?.pem();
    let stored = StoredAuthority { hub_id, certificate, key: key.serialize_pem(), predecessors: Vec::new() };
    Ok((stored, bridge.map(|bridge| bridge.pem()).unwrap_or_default()))
}

fn params(common_name: &str, lifetime: Duration) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // The default serial number is derived from the key, and so would repeat with each renewal.
    params.serial_number = Some(SerialNumber::from_slice(&random_hex().as_bytes()[..20]));
    params.not_before = now - BACKDATING;
    params.not_after = now + lifetime;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lapsed_certificate_counts_for_180_days_and_only_if_it_is_this_hubs() {
        let [ours, other] =
            [(); 2].map(|()| Authority::open(generate("hub".into(), None).unwrap().0).unwrap());
        let lapsed = |ca: &Authority, days: u32| {
            let mut params = params("oslo", Duration::ZERO);
            params.distinguished_name.push(DnType::OrganizationalUnitName, "join");
            params.not_after -= Duration::from_hours(24) * days;
            params.not_before = params.not_after - BACKDATING;
            params.signed_by(&KeyPair::generate().unwrap(), &ca.issuer).unwrap().pem()
        };
        assert!(ours.verify_lapsed(&lapsed(&ours, 179)).is_some());
        assert!(ours.verify_lapsed(&lapsed(&ours, 181)).is_none());
        assert!(ours.verify_lapsed(&lapsed(&other, 1)).is_none());
    }
}
