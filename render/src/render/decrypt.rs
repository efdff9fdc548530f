//! Decrypts the files that a stage is about to read.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, ensure};
use spokesync_api::LocalReference;
use spokesync_proto::Digest;
use tokio::{sync::OnceCell, task::block_in_place};

use super::{Work, transient, within_deadline};
use crate::{
    Artifact,
    sops::{Ciphertext, KeyHolder, KeyServerFailed, Plaintext},
};

/// The files that were encrypted, by path.
#[derive(Default)]
pub struct Decrypted(pub BTreeMap<String, Arc<Plaintext>>);

impl Decrypted {
    /// Reads a file of the artifact, or its plaintext.
    pub fn read(&self, artifact: &Artifact, path: &str) -> anyhow::Result<Vec<u8>> {
        match self.0.get(path) {
            Some(plaintext) => Ok(plaintext.content.clone()),
            None => artifact.read(path),
        }
    }
}

impl Work<'_> {
    /// Decrypts those of the files that are encrypted, if their Source has `decryption`. Their values are remembered
    /// for redaction.
    pub(super) async fn decrypt(
        &mut self,
        source: Option<&LocalReference>,
        artifact: &Artifact,
        paths: &[&str],
    ) -> anyhow::Result<Decrypted> {
        let mut decrypted = Decrypted::default();
        let Some(keyring) = source.and_then(|source| self.request.recipe.keyrings.get(&source.name)) else {
            return Ok(decrypted);
        };
        let keys = keyring.digest();
        let holder = OnceCell::new();
        for path in paths {
            let bytes = block_in_place(|| artifact.read(path))?;
            let Some(file) = Ciphertext::of(path, &bytes) else { continue };
            let decrypt = within_deadline("sops", async {
                ensure!(keyring.keys.is_some(), "there is no Secret {}", keyring.secret);
                let holder = holder.get_or_try_init(|| KeyHolder::start(keyring)).await?;
                let plaintext = holder.decrypt(&file).await.map_err(|error| {
                    if error.is::<KeyServerFailed>() { transient(error.to_string()) } else { error }
                })?;
                let size = plaintext.content.len();
                Ok((plaintext, size))
            });
            let key = Digest::of_parts([keys.as_bytes(), path.as_bytes(), file.as_bytes()]);
            let plaintext = self.renderer.plaintexts.get(key, Box::pin(decrypt)).await;
            let plaintext = plaintext.with_context(|| format!("cannot decrypt {path}"))?;
            for secret in &plaintext.secrets {
                self.values.remember_secret(&secret.as_str().into());
            }
            decrypted.0.insert(path.to_string(), plaintext);
        }
        Ok(decrypted)
    }
}
