//! The names, keys and certificates that identify the two ends of the link.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::KeyPair;
use rustls::{crypto::CryptoProvider, pki_types::CertificateDer};
use x509_parser::{prelude::*, x509::AttributeTypeAndValue};

use crate::Digest;

/// The name in the hub's certificate. It is fixed, and agents trust only the hub's own CA, so the
/// hub can be reached under any address.
pub const HUB_NAME: &str = "hub.spokesync.internal";

/// Certificates are valid from this long before they are made, for the sake of slow clocks.
pub const BACKDATING: Duration = Duration::from_secs(3600);

pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Generates a P-256 key. With `rcgen`'s default, P-384, a fleet's handshakes take three times as long.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// The common name of a certificate's issuer.
pub fn issuer_name(der: &CertificateDer<'_>) -> Option<String> {
    let (_, certificate) = X509Certificate::from_der(der).ok()?;
    certificate.issuer().iter_common_name().next()?.as_str().ok().map(String::from)
}

/// The contents of a cluster's certificate. Parsing it verifies nothing, as TLS has already verified it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterCertificate {
    /// The subject's common name.
    pub cluster: String,
    /// The subject's organizational unit.
    pub join_id: String,
    /// The common name of the CA that issued the certificate.
    pub issuer: String,
    /// The SHA-256 of the SubjectPublicKeyInfo.
    pub public_key: Digest,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl ClusterCertificate {
    /// When the certificate expires, in Unix seconds.
    pub fn expiry_seconds(&self) -> i64 {
        self.not_after.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
    }

    pub fn parse(der: &CertificateDer<'_>) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let subject = certificate.subject();
        let text = |attribute: Option<&AttributeTypeAndValue<'_>>| Some(attribute?.as_str().ok()?.to_owned());
        let time = |time: ASN1Time| {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(time.timestamp().try_into().ok()?))
        };
        Some(Self {
            cluster: text(subject.iter_common_name().next())?,
            join_id: text(subject.iter_organizational_unit().next())?,
            issuer: issuer_name(der)?,
            public_key: Digest::of(certificate.public_key().raw),
            not_before: time(certificate.validity().not_before)?,
            not_after: time(certificate.validity().not_after)?,
        })
    }
}
