//! Keys for git over SSH, by OpenSSH's own programs.

use std::{fs, net::SocketAddr, path::Path, time::Duration};

use anyhow::Context;

use super::Access;
use crate::{
    process::{Program, write_private},
    workspace::scratch,
};

/// The key under which a Secret holds the private SSH key.
pub const IDENTITY: &str = "identity";
/// The ssh command for git. It is a constant because git hands it to a shell. It ignores the machine's own SSH settings
/// and keys.
const COMMAND: &str = "ssh -F /dev/null -i \"$HOME/identity\" -o IdentitiesOnly=yes -o PreferredAuthentications=publickey \
    -o \"UserKnownHostsFile=$HOME/known_hosts\" -o GlobalKnownHostsFile=/dev/null -o StrictHostKeyChecking=yes \
    -o UpdateHostKeys=no -o ConnectTimeout=15";
const PINNED: &str = " -o \"HostName=$ADDRESS\" -o \"HostKeyAlias=$KNOWN_AS\"";

/// Writes one key of the Secret to a file in `home`. OpenSSH takes only Unix line breaks, and needs one at the end.
fn write_lines(access: &Access, key: &str, home: &Path) -> anyhow::Result<()> {
    write_private(&home.join(key), (access.require(key)?.replace('\r', "") + "\n").as_bytes(), 0o600)
}

/// Writes the private key to `home`, and returns the environment in which OpenSSH gets its passphrase.
fn unlock(access: &Access, home: &Path) -> anyhow::Result<Vec<(String, String)>> {
    write_lines(access, IDENTITY, home)?;
    write_private(&home.join("askpass"), b"#!/bin/sh\nprintf '%s\\n' \"$PASSPHRASE\"\n", 0o700)?;
    Ok(vec![
        ("SSH_ASKPASS".into(), home.join("askpass").to_string_lossy().into()),
        ("SSH_ASKPASS_REQUIRE".into(), "force".into()),
        ("PASSPHRASE".into(), access.text("password").unwrap_or_default()),
    ])
}

/// Returns the environment in which git can use SSH. With `pinned`, ssh connects to that address, but still looks up
/// the server's key under the name `host`.
pub fn git_environment(
    access: &Access,
    home: &Path,
    host: &str,
    pinned: Option<SocketAddr>,
) -> anyhow::Result<Vec<(String, String)>> {
    write_lines(access, "known_hosts", home).context("SSH needs the server's key")?;
    let mut environment = unlock(access, home)?;
    let mut command = String::from(COMMAND);
    if let Some(address) = pinned {
        let host = host.trim_matches(['[', ']']);
        let known_as =
            if address.port() == 22 { host.into() } else { format!("[{host}]:{}", address.port()) };
        command += PINNED;
        environment.extend([("ADDRESS".into(), address.ip().to_string()), ("KNOWN_AS".into(), known_as)]);
    }
    environment.push(("GIT_SSH_COMMAND".into(), command));
    Ok(environment)
}

pub async fn public_key(access: &Access) -> anyhow::Result<String> {
    let home = scratch()?;
    let mut program = Program::new("ssh-keygen", home.path())?;
    program.command.envs(unlock(access, home.path())?).args(["-y", "-f", IDENTITY]);
    Ok(String::from_utf8(program.output(16 * 1024).await?)?.trim().into())
}

pub async fn new_deploy_key() -> anyhow::Result<Vec<u8>> {
    let home = scratch()?;
    let mut program = Program::new("ssh-keygen", home.path())?;
    program.command.args(["-q", "-t", "ed25519", "-N", "", "-C", "spokesync", "-f", IDENTITY]);
    tokio::time::timeout(Duration::from_secs(30), program.output(1024))
        .await
        .context("ssh-keygen hangs")??;
    Ok(fs::read(home.path().join(IDENTITY))?)
}
