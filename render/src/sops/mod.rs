//! Decrypts files with the `sops` program. Plaintext exists only in memory, and only for the files that a render reads.
//!
//! A file names the key servers that sops would dial. So the process that reads the file has no keys, and asks for
//! them at a gate (`gate.rs`). The gate passes what is allowed on to a second process, which has the keys
//! (`keyring.rs`) and never sees the file.

mod file;
mod gate;
mod keyring;

use std::{env, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail};
use spokesync_proto::sops::key_service_client::KeyServiceClient;
use tempfile::TempDir;
use tokio::process::Child;
use tonic::transport::Channel;

use self::gate::Gate;
pub use self::{
    file::{Ciphertext, Plaintext},
    keyring::Keyring,
};
use crate::{
    process::{Exit, Program},
    workspace::scratch,
    yaml::MAX_FILE_BYTES,
};

/// The exit statuses of sops.
const DAMAGED_VALUE: i32 = 25;
const MAC_MISMATCH: i32 = 51;
const NO_KEY: i32 = 128;

/// A key server has not answered, and may do so later.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct KeyServerFailed(String);

/// The process that has a keyring's keys. Dropping it ends the process.
pub struct KeyHolder {
    keyring: Keyring,
    client: KeyServiceClient<Channel>,
    _process: Child,
    _folder: TempDir,
}

impl KeyHolder {
    pub async fn start(keyring: &Keyring) -> anyhow::Result<Self> {
        let folder = scratch()?;
        let socket = folder.path().join("keys");
        let mut program = sops(folder.path())?;
        program.command.args(["keyservice", "--network=unix", "--address=keys"]);
        program
            .command
            .envs(keyring.lay_out(folder.path(), env::vars())?)
            .stderr(std::process::Stdio::null());
        let mut process = program.spawn()?;
        let client = loop {
            if let Ok(client) = KeyServiceClient::connect(format!("unix://{}", socket.display())).await {
                break client;
            }
            if let Some(status) = process.try_wait()? {
                bail!("sops keyservice: {status}");
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        };
        Ok(Self { keyring: keyring.clone(), client, _process: process, _folder: folder })
    }

    pub async fn decrypt(&self, file: &Ciphertext) -> anyhow::Result<Plaintext> {
        let parts = file.parts();
        if parts.len() == 1 {
            return self.decrypt_whole(file).await;
        }
        let mut plaintext = Plaintext::default();
        for part in parts {
            match Ciphertext::of("", part.as_bytes()) {
                Some(part) => {
                    plaintext.content.extend(b"---\n");
                    plaintext.append(self.decrypt_whole(&part).await?);
                }
                None => plaintext.content.extend(part.as_bytes()),
            }
        }
        Ok(plaintext)
    }

    /// No error has any words of sops, which can quote what it has decrypted.
    async fn decrypt_whole(&self, file: &Ciphertext) -> anyhow::Result<Plaintext> {
        let folder = scratch()?;
        let socket = folder.path().join("gate");
        let gate = Gate::new(self.keyring.clone(), self.client.clone());
        let serving =
            gate.serve(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        let mut program = sops(folder.path())?.reading(file.as_bytes());
        let format = file.format.name();
        program.command.args(["decrypt", "--input-type", format, "--output-type", format]);
        program.command.args([
            "--enable-local-keyservice=false",
            "--keyservice",
            &format!("unix://{}", socket.display()),
        ]);
        if self.keyring.ignores_mac {
            program.command.arg("--ignore-mac");
        }
        program.command.arg("/dev/stdin");
        let output = tokio::select! {
            output = program.output(MAX_FILE_BYTES as u64) => output,
            ended = serving => bail!("the gate to the keys has ended: {ended:?}"),
        };
        let content = output.map_err(|error| match error.downcast_ref::<Exit>().map(|exit| exit.code) {
            Some(Some(NO_KEY)) if gate.has_asked_a_server() => KeyServerFailed(gate.explain()).into(),
            Some(Some(NO_KEY)) => anyhow!(gate.explain()),
            Some(Some(MAC_MISMATCH)) => anyhow!(
                "its MAC does not match, so it was changed without sops; encrypt it again, or set spec.decryption.ignoreMAC"
            ),
            Some(Some(DAMAGED_VALUE)) => anyhow!("one of its values is damaged, was moved, or is not encrypted"),
            Some(_) => anyhow!("sops cannot read it as {format}; `sops decrypt` on your machine says why"),
            None => error,
        })?;
        Ok(Plaintext {
            secrets: file.secrets_in(&content),
            secret_lines: file.secret_lines_in(&content),
            content,
        })
    }
}

fn sops(folder: &Path) -> anyhow::Result<Program> {
    let mut program = Program::new("sops", folder)?;
    // Otherwise sops would look for a `.sops.yaml` in the folders above.
    program.command.env("HOME", folder).arg("--config=/dev/null");
    Ok(program)
}
