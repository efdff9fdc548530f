//! Decrypts the files that a stage is about to read.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Number, Value};
use spokesync_api::LocalReference;
use spokesync_proto::Digest;
use tokio::{sync::OnceCell, task::block_in_place};

use super::{Work, transient, within_deadline};
use crate::{
    Artifact,
    sops::{Ciphertext, KeyHolder, KeyServerFailed, Keyring, Plaintext},
    yaml::Object,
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
        let holder = OnceCell::new();
        for path in paths {
            let bytes = block_in_place(|| artifact.read(path))?;
            if let Some(file) = Ciphertext::of(path, &bytes) {
                let plaintext = self.open(keyring, &holder, &file).await;
                decrypted
                    .0
                    .insert(path.to_string(), plaintext.with_context(|| format!("cannot decrypt {path}"))?);
            }
        }
        Ok(decrypted)
    }

    /// Decrypts the entries of Secrets that are encrypted files, as `kubectl create secret --from-file` makes them.
    pub(super) async fn decrypt_entries(
        &mut self,
        source: Option<&LocalReference>,
        objects: &mut [Object],
    ) -> anyhow::Result<()> {
        let Some(keyring) = source.and_then(|source| self.request.recipe.keyrings.get(&source.name)) else {
            return Ok(());
        };
        let holder = OnceCell::new();
        for Object { place, object } in
            objects.iter_mut().filter(|manifest| manifest.object["kind"] == "Secret")
        {
            for (name, entry) in object.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten() {
                let encoded = entry.as_str().unwrap_or_default().replace('\n', "");
                let bytes = BASE64_STANDARD.decode(encoded).unwrap_or_default();
                if let Some(file) = Ciphertext::of(name, &bytes) {
                    let plaintext = self.open(keyring, &holder, &file).await;
                    let plaintext = plaintext.with_context(|| format!("{place}: cannot decrypt {name}"))?;
                    *entry = BASE64_STANDARD.encode(&plaintext.content).into();
                }
            }
        }
        Ok(())
    }

    /// `holder` is started by the first file that is not in the cache.
    async fn open(
        &mut self,
        keyring: &Keyring,
        holder: &OnceCell<KeyHolder>,
        file: &Ciphertext,
    ) -> anyhow::Result<Arc<Plaintext>> {
        let decrypt = within_deadline("sops", async {
            ensure!(keyring.keys.is_some(), "there is no Secret {}", keyring.secret);
            let holder = holder.get_or_try_init(|| KeyHolder::start(keyring)).await?;
            let plaintext = holder.decrypt(file).await.map_err(|error| {
                if error.is::<KeyServerFailed>() { transient(error.to_string()) } else { error }
            })?;
            let size = plaintext.content.len();
            Ok((plaintext, size))
        });
        let key = Digest::of_parts([keyring.digest().as_bytes(), file.digest().as_bytes()]);
        let plaintext = self.renderer.plaintexts.get(key, Box::pin(decrypt)).await?;
        for secret in &plaintext.secrets {
            self.values.remember_secret(&secret.as_str().into());
            self.values.remember_secret(&secret.parse::<Number>().ok().into());
        }
        self.values.secrets.add(&plaintext.secret_lines.as_slice().into());
        Ok(plaintext)
    }
}
