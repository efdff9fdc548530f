//! The agent's identity towards its hub. It is stored in a Secret, and the private key goes nowhere else.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use rcgen::{CertificateParams, KeyPair};
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::{Deserialize, Serialize};
use spokesync_proto::{
    Digest, Token,
    tls::{BACKDATING, ClusterCertificate},
    wire::Credentials,
};
use spokesync_runtime::stored::Record;
use tokio::io::AsyncReadExt;

use super::dial;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredIdentity {
    pub identity: Option<Identity>,
    /// The key of a join under way. It is stored first, so that a join whose answer was lost can be
    /// repeated although the token is spent.
    pub joining_key: Option<String>,
    /// The hub refused `identity` at the last contact.
    pub revoked: bool,
}

impl Record for StoredIdentity {
    const TYPE: &'static str = "spokesync.io/agent-identity";
    const VERSION: u32 = 1;
}

/// The credentials that the agent has got by joining. Keys and certificates are PEM.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub key: String,
    pub certificate: String,
    pub ca: String,
    pub hub_id: String,
    /// The hash of the token with which this identity was obtained. That token is never tried again.
    pub token_hash: String,
}

impl Identity {
    pub fn new(key: String, token_hash: String, credentials: Credentials) -> Self {
        let Credentials { certificate_pem, ca_pem, hub_id } = credentials;
        Self { key, certificate: certificate_pem, ca: ca_pem, hub_id, token_hash }
    }

    pub fn open(&self) -> anyhow::Result<Passport> {
        let certificate = CertificateDer::from_pem_slice(self.certificate.as_bytes())?;
        let ca_pin = Digest::of(CertificateDer::from_pem_slice(self.ca.as_bytes())?);
        Ok(Passport {
            certificate: ClusterCertificate::parse(&certificate).context("it names no cluster")?,
            tls: dial::tls_config(ca_pin, Some((&self.certificate, &self.key)))?,
            anonymous_tls: dial::tls_config(ca_pin, None)?,
            identity: self.clone(),
        })
    }
}

/// An identity that has been found usable.
#[derive(Clone)]
pub struct Passport {
    pub identity: Identity,
    pub certificate: ClusterCertificate,
    pub tls: Arc<ClientConfig>,
    pub anonymous_tls: Arc<ClientConfig>,
}

impl Passport {
    /// The time left until two thirds of the certificate's life have passed.
    pub fn time_to_renewal(&self) -> Duration {
        let ClusterCertificate { not_before, not_after, .. } = self.certificate;
        let lifetime = not_after.duration_since(not_before + BACKDATING).unwrap_or_default();
        (not_after - lifetime / 3).duration_since(SystemTime::now()).unwrap_or_default()
    }
}

pub fn certificate_request(key_pem: &str) -> Result<bytes::Bytes, rcgen::Error> {
    let request = CertificateParams::default().serialize_request(&KeyPair::from_pem(key_pem)?)?;
    Ok(request.der().to_vec().into())
}

#[derive(Clone, Default)]
pub struct TokenSource {
    pub word: Option<String>,
    pub file: Option<PathBuf>,
}

impl TokenSource {
    /// Reads the token. An empty token counts as no token, because that is what a template leaves of a value that was
    /// not set.
    pub async fn read(&self) -> anyhow::Result<Option<Token>> {
        let text = match &self.file {
            None => self.word.clone().unwrap_or_default(),
            Some(path) => {
                let mut bytes = Vec::new();
                let read =
                    async { tokio::fs::File::open(path).await?.take(4096).read_to_end(&mut bytes).await };
                read.await
                    .map_err(|error| anyhow::anyhow!("cannot read {path:?}: {error}; check --token-file"))?;
                // Windows PowerShell's `>` writes UTF-16.
                encoding_rs::UTF_8.decode(&bytes).0.into_owned()
            }
        };
        let word = text.trim();
        if word.is_empty() {
            return Ok(None);
        }
        Ok(Some(word.parse::<Token>()?))
    }
}
