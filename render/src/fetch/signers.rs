//! The keys that may sign a git Source's commits and tags. git checks the signatures, with gpg and ssh-keygen.

use std::{fs, os::unix::fs::DirBuilderExt, path::Path};

use anyhow::{Context, ensure};

use crate::{
    Data,
    process::{Program, write_private},
    yaml,
};

/// The file and the folder in which git finds the keys, relative to its own folder.
pub const ALLOWED_SIGNERS: &str = "allowed_signers";
pub const GNUPG_HOME: &str = "gnupg";

/// Writes the keys into `folder`. Without a trust model gpg accepts all keys that it has, and it has no others.
pub async fn lay_out(keys: &Data, folder: &Path) -> anyhow::Result<()> {
    let gnupg = folder.join(GNUPG_HOME);
    fs::DirBuilder::new().mode(0o700).create(&gnupg)?;
    // gpg must start no agent, and ask no key server.
    fs::write(gnupg.join("gpg.conf"), "batch\nno-autostart\ndisable-dirmngr\ntrust-model always\n")?;
    ensure!(!keys.is_empty(), "the Secret of verify has no keys");
    let mut signers = String::new();
    for (name, bytes) in keys.iter() {
        let text = yaml::text(name, bytes)?;
        let unreadable =
            || format!("{name} in the Secret of verify has no armored PGP key, and no public SSH key");
        if text.contains("-----BEGIN PGP PUBLIC KEY BLOCK-----") {
            let mut gpg = Program::new("gpg", folder)?.reading(text.as_bytes());
            gpg.command.env("GNUPGHOME", &gnupg).arg("--import");
            gpg.output(1 << 20).await.with_context(unreadable)?;
        } else {
            signers += &allowed_signers(name, &text).with_context(unreadable)?;
        }
    }
    write_private(&folder.join(ALLOWED_SIGNERS), signers.as_bytes(), 0o600)
}

/// Turns SSH keys into lines of an allowed-signers file. A line in that form stays as it is, and a bare key gets `name`
/// as its principal. Returns `None` if some line is neither.
fn allowed_signers(name: &str, text: &str) -> Option<String> {
    let is_a_key_type = |word: &str| ["ssh-", "ecdsa-", "sk-"].iter().any(|start| word.starts_with(start));
    let mut signers = String::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let words = Vec::from_iter(line.split_whitespace());
        let key_at =
            words.windows(2).position(|pair| is_a_key_type(pair[0]) && pair[1].starts_with("AAAA"))?;
        signers += &if key_at == 0 { format!("{name} {line}\n") } else { format!("{line}\n") };
    }
    (!signers.is_empty()).then_some(signers)
}

/// The signer, from what `git verify-commit --raw` prints about a good signature.
pub fn signer(report: &str) -> Option<String> {
    let after = |start: &str| report.lines().find_map(|line| line.strip_prefix(start));
    if let Some(rest) = after("Good \"git\" signature for ") {
        let (principal, key) = rest.rsplit_once(" with ")?;
        return Some(format!("{principal} ({key})"));
    }
    let (_, owner) = after("[GNUPG:] GOODSIG ")?.split_once(' ')?;
    let fingerprint = after("[GNUPG:] VALIDSIG ")?.rsplit(' ').next()?;
    Some(format!("{owner} (PGP key {fingerprint})"))
}

/// What is wrong with a signature, from what `git verify-commit --raw` prints about it.
pub fn objection(report: &str) -> String {
    let word_after = |start: &str| report.split_once(start)?.1.split_whitespace().next();
    if let Some(key) = word_after("[GNUPG:] NO_PUBKEY ").or(word_after(" key SHA256:")) {
        format!("is signed with the key {key:.64}, which is not trusted")
    } else if report.contains("[GNUPG:] EXPKEYSIG") || report.contains("[GNUPG:] REVKEYSIG") {
        "is signed with a key that has expired or was revoked".into()
    } else if report.contains("cannot run") {
        format!("cannot be checked: {report:.200}")
    } else {
        "has no valid signature".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ssh_keys_are_read_from_a_key_file_or_an_allowed_signers_file() {
        let read = |text| allowed_signers("team.pub", text);
        assert_eq!(
            read("# ours\r\nssh-ed25519 AAAAC3 laptop\r\n").unwrap(),
            "team.pub ssh-ed25519 AAAAC3 laptop\n"
        );
        let line = "ssh-bot@a.test valid-before=20300101 ssh-ed25519 AAAAC3\n";
        assert_eq!(read(line).unwrap(), line);
        assert_eq!([read(""), read("-----BEGIN OPENSSH PRIVATE KEY-----")], [None, None]);
    }
}
