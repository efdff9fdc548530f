//! Checks cosign's signatures on an artifact in a registry, against given public keys. No transparency log is asked.
//!
//! cosign 3 stores a bundle that refers to the artifact. Earlier versions store a manifest under a tag that is made
//! from the artifact's digest.

use anyhow::{Context, ensure};
use aws_lc_rs::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use serde_json::Value;
use spokesync_api::Signature;
use spokesync_proto::Digest;

use super::{error::Unverified, oci::Repository};
use crate::{Data, yaml};

pub const KEY_ENDING: &str = ".pub";
/// The most signatures of each form that are looked at.
const MAX_SIGNATURES: usize = 50;
const BUNDLE: &str = "application/vnd.dev.sigstore.bundle";
const SIGNATURE_ANNOTATION: &str = "dev.cosignproject.cosign/signature";
/// The statement that `cosign sign` makes. Any other, such as the result of a scan, is no approval of the artifact.
const SIGNED: &str = "https://sigstore.dev/cosign/sign/v1";
const ALGORITHMS: [&dyn VerificationAlgorithm; 6] = [
    &signature::ECDSA_P256_SHA256_ASN1,
    &signature::ECDSA_P384_SHA256_ASN1,
    &signature::ECDSA_P384_SHA384_ASN1,
    &signature::ECDSA_P521_SHA512_ASN1,
    &signature::RSA_PKCS1_2048_8192_SHA256,
    &signature::ED25519,
];

/// The trusted keys, each with its name in the Secret.
struct Keys<'a>(Vec<(&'a str, SubjectPublicKeyInfoDer<'static>)>);

impl<'a> Keys<'a> {
    fn read(secret: &'a Data) -> anyhow::Result<Self> {
        let mut keys = Vec::new();
        for (name, bytes) in secret.iter().filter(|(name, _)| name.ends_with(KEY_ENDING)) {
            let key = SubjectPublicKeyInfoDer::from_pem_slice(yaml::text(name, bytes)?.as_bytes()).ok();
            keys.push((
                name.as_str(),
                key.with_context(|| format!("{name} in the Secret of verify is no public key in PEM"))?,
            ));
        }
        ensure!(!keys.is_empty(), "the Secret of verify has no key whose name ends in {KEY_ENDING}");
        Ok(Self(keys))
    }

    /// The key that has made this signature, which is in base64.
    fn signer(&self, message: &[u8], signature: &Value) -> Option<String> {
        let signature = BASE64_STANDARD.decode(signature.as_str()?).ok()?;
        let has_signed = |key: &[u8]| {
            ALGORITHMS
                .iter()
                .any(|algorithm| UnparsedPublicKey::new(*algorithm, key).verify(message, &signature).is_ok())
        };
        let (name, key) = self.0.iter().find(|(_, key)| has_signed(key))?;
        Some(format!("{name} (cosign key sha256:{})", Digest::of(key)))
    }

    fn signer_of_bundle(&self, bundle: &[u8], digest: &str) -> Option<String> {
        let envelope = serde_json::from_slice::<Value>(bundle).ok()?.get_mut("dsseEnvelope")?.take();
        let payload = BASE64_STANDARD.decode(envelope["payload"].as_str()?).ok()?;
        let statement: Value = serde_json::from_slice(&payload).ok()?;
        let is_the_artifact =
            |subject: &Value| subject["digest"]["sha256"].as_str() == digest.strip_prefix("sha256:");
        if statement["predicateType"] != SIGNED
            || !statement["subject"].as_array()?.iter().any(is_the_artifact)
        {
            return None;
        }
        let kind = envelope["payloadType"].as_str()?;
        let message =
            [format!("DSSEv1 {} {kind} {} ", kind.len(), payload.len()).as_bytes(), &payload].concat();
        first(&envelope["signatures"]).find_map(|signature| self.signer(&message, &signature["sig"]))
    }

    fn signer_of_payload(&self, payload: &[u8], signature: &Value, digest: &str) -> Option<String> {
        let claim: Value = serde_json::from_slice(payload).ok()?;
        if claim["critical"]["image"]["docker-manifest-digest"] != digest {
            return None;
        }
        self.signer(payload, signature)
    }
}

fn first(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten().take(MAX_SIGNATURES)
}

fn digest_of(descriptor: &Value) -> &str {
    descriptor["digest"].as_str().unwrap_or_default()
}

/// Finds a signature by one of the keys on the manifest with this digest. `subject` is what messages call it.
pub async fn verify(
    repository: &mut Repository,
    digest: &str,
    subject: String,
    keys: &Data,
) -> anyhow::Result<Signature> {
    let keys = Keys::read(keys).map_err(|error| Unverified(format!("{error:#}")))?;
    match find_signer(repository, digest, &keys)
        .await
        .with_context(|| format!("the signatures of {subject}"))?
    {
        Some(signer) => Ok(Signature { subject, signer }),
        None => {
            Err(Unverified(format!("{subject} has no signature by a key in the Secret of verify")).into())
        }
    }
}

async fn find_signer(
    repository: &mut Repository,
    digest: &str,
    keys: &Keys<'_>,
) -> anyhow::Result<Option<String>> {
    let tag = digest.replace(':', "-");
    // A registry without the referrers API keeps the same list under a tag.
    let referrers = match repository.document("referrers", digest).await? {
        Value::Null => repository.document("manifests", &tag).await?,
        referrers => referrers,
    };
    for referrer in first(&referrers["manifests"]) {
        let manifest = repository.document("manifests", digest_of(referrer)).await?;
        let layer = &manifest["layers"][0];
        if layer["mediaType"].as_str().is_some_and(|kind| kind.starts_with(BUNDLE))
            && let Some(signer) =
                keys.signer_of_bundle(&repository.small_blob(digest_of(layer)).await?, digest)
        {
            return Ok(Some(signer));
        }
    }
    let manifest = repository.document("manifests", &format!("{tag}.sig")).await?;
    for layer in first(&manifest["layers"]) {
        let payload = repository.small_blob(digest_of(layer)).await?;
        if let Some(signer) =
            keys.signer_of_payload(&payload, &layer["annotations"][SIGNATURE_ANNOTATION], digest)
        {
            return Ok(Some(signer));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::{
        encoding::AsDer,
        rand::SystemRandom,
        signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair},
    };
    use serde_json::json;

    use super::*;

    #[test]
    fn a_good_signature_counts_only_if_it_approves_this_very_artifact() {
        let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).unwrap();
        let keys = Keys(vec![("a.pub", pair.public_key().as_der().unwrap().as_ref().to_vec().into())]);
        let sign = |message: &str| {
            json!(BASE64_STANDARD.encode(pair.sign(&SystemRandom::new(), message.as_bytes()).unwrap()))
        };

        let payload = json!({"critical": {"image": {"docker-manifest-digest": "sha256:aa"}}}).to_string();
        let counts = |digest| keys.signer_of_payload(payload.as_bytes(), &sign(&payload), digest).is_some();
        assert_eq!(["sha256:aa", "sha256:bb"].map(counts), [true, false]);
        assert_eq!(keys.signer_of_payload(payload.as_bytes(), &sign("other"), "sha256:aa"), None);

        let counts = |(kind, digest)| {
            let statement =
                json!({"predicateType": kind, "subject": [{"digest": {"sha256": "aa"}}]}).to_string();
            let signature = sign(&format!("DSSEv1 1 t {} {statement}", statement.len()));
            let envelope = json!({"payload": BASE64_STANDARD.encode(statement), "payloadType": "t", "signatures": [{"sig": signature}]});
            keys.signer_of_bundle(json!({"dsseEnvelope": envelope}).to_string().as_bytes(), digest).is_some()
        };
        let cases = [(SIGNED, "sha256:aa"), (SIGNED, "sha256:bb"), ("https://a.test/scan", "sha256:aa")];
        assert_eq!(cases.map(counts), [true, false, false]);
    }
}
