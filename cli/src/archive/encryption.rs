//! Backups that are encrypted to age keys. The `age` program reads and writes the same format.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    path::Path,
};

use age::{DecryptError, Decryptor, Encryptor, IdentityFile, pq, x25519};
use anyhow::{Context, bail, ensure};

use super::file::{self, Contents};

/// Every file of age starts with this.
pub const MAGIC: &[u8] = b"age-encryption.org/";

pub type Recipient = Box<dyn age::Recipient>;

/// Takes post-quantum keys and classic ones. Errors quote nothing, as the text may be a private key that was given by mistake.
#[expect(deprecated, reason = "`age-keygen` makes classic keys unless it is asked for others")]
pub fn parse_recipients(words: &[String]) -> anyhow::Result<Vec<Recipient>> {
    let parse = |word: &String| -> Option<Recipient> {
        match word.trim().parse::<pq::Recipient>() {
            Ok(key) => Some(Box::new(key)),
            Err(_) => Some(Box::new(word.trim().parse::<x25519::Recipient>().ok()?)),
        }
    };
    let recipients = words.iter().map(parse).collect::<Option<_>>();
    recipients.context("--age-recipient takes a public key that starts with age1, as `age-keygen` prints it")
}

/// Writes the backup, encrypted if there are recipients.
pub fn write(contents: &Contents, recipients: &[Recipient], output: impl Write) -> anyhow::Result<()> {
    if recipients.is_empty() {
        return Ok(file::write(contents, output)?);
    }
    let encryptor = Encryptor::with_recipients(recipients.iter().map(Box::as_ref))?;
    let mut encrypted = encryptor.wrap_output(output)?;
    file::write(contents, &mut encrypted)?;
    Ok(encrypted.finish()?.flush()?)
}

/// Reads a backup. `identities` names a file of private keys, which an encrypted backup needs.
pub fn read(input: impl Read, identities: Option<&Path>) -> anyhow::Result<Contents> {
    let mut input = BufReader::new(input);
    let is_encrypted = input.fill_buf()?.starts_with(MAGIC);
    let Some(path) = identities else {
        ensure!(!is_encrypted, "it is encrypted; name the file with its private key by --age-identity");
        return file::read(input);
    };
    ensure!(
        !path.to_string_lossy().contains("AGE-SECRET-KEY-"),
        "--age-identity takes the name of a file, and not the key itself"
    );
    ensure!(
        is_encrypted,
        "it is not in age's binary format; leave out --age-identity, or decrypt it with `age --decrypt` first"
    );
    let read_keys =
        || anyhow::Ok(IdentityFile::from_buffer(BufReader::new(File::open(path)?))?.into_identities()?);
    let keys = read_keys().with_context(|| format!("cannot read the keys in {}", path.display()))?;
    let decrypt = || {
        let decryptor = Decryptor::new_buffered(input)?;
        let mut decrypted = Vec::new();
        decryptor.decrypt(keys.iter().map(|key| key.as_ref() as _))?.read_to_end(&mut decrypted)?;
        Ok(decrypted)
    };
    match decrypt() {
        Ok(decrypted) => file::read(&decrypted[..]),
        Err(DecryptError::NoMatchingKeys) => {
            bail!("it is encrypted to none of the keys in {}", path.display())
        }
        Err(_) => bail!("it is cut short or damaged; use another copy of it"),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use age::secrecy::ExposeSecret;
    use serde_json::value::to_raw_value;
    use tempfile::NamedTempFile;

    use super::*;

    #[test]
    #[expect(deprecated, reason = "`age-keygen` makes classic keys unless it is asked for others")]
    fn an_encrypted_backup_that_is_cut_anywhere_is_called_so() {
        let key = x25519::Identity::generate();
        let key_file = NamedTempFile::new().unwrap();
        fs::write(&key_file, key.to_string().expose_secret()).unwrap();
        let contents = Contents {
            created: jiff::Timestamp::UNIX_EPOCH,
            authority: to_raw_value("ca").unwrap(),
            items: Vec::new(),
        };
        let mut whole = Vec::new();
        write(&contents, &[Box::new(key.to_public())], &mut whole).unwrap();

        assert_eq!(read(&whole[..], Some(key_file.path())).unwrap().authority.get(), r#""ca""#);
        for length in MAGIC.len()..whole.len() {
            let error = read(&whole[..length], Some(key_file.path())).err().unwrap();
            assert!(error.to_string().contains("cut short"), "{length}: {error}");
        }
    }
}
