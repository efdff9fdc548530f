//! A Source's decryption keys, and which master keys a file may use.

use std::{path::Path, sync::LazyLock};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use regex::Regex;
use serde_json::Value;
use spokesync_proto::{Digest, sops::master_key::Kind};

use crate::{Data, process::write_private, yaml};

const AGE_ENDING: &str = ".agekey";
const PGP_ENDING: &str = ".asc";
const AWS_LOGIN: &str = "sops.aws-kms";
const AZURE_LOGIN: &str = "sops.azure-kv";
const GOOGLE_LOGIN: &str = "sops.gcp-kms";
const VAULT_TOKEN: &str = "sops.vault-token";
const VAULT_ADDRESS: &str = "sops.vault-address";
/// The starts of the names of the variables by which a cloud gives a pod its identity, and those of proxies.
const INHERITED: [&str; 8] =
    ["AWS_", "AZURE_", "GOOGLE_", "SSL_CERT_", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];

#[derive(Clone)]
pub struct Keyring {
    /// The name of the Secret with the keys.
    pub secret: String,
    /// The Secret's data, or `None` if there is no such Secret.
    pub keys: Option<Data>,
    pub ignores_mac: bool,
    /// A tenant may use no key service, as that would be reached from the hub, and perhaps with the hub's identity.
    pub is_a_tenants: bool,
}

impl Keyring {
    /// A digest of all that decides whether a file can be decrypted. It must not be shown, as it is not salted.
    pub fn digest(&self) -> Digest {
        let keys = self.keys.iter().flat_map(|keys| keys.iter());
        let flags = [self.keys.is_some(), self.ignores_mac, self.is_a_tenants].map(u8::from);
        let parts = keys.flat_map(|(name, value)| [name.as_bytes(), value]);
        Digest::of_parts(parts.chain([self.secret.as_bytes(), &flags]))
    }

    /// Whether decryption reads the Secret's key of this name.
    pub fn reads(name: &str, is_a_tenants: bool) -> bool {
        let is_a_login = [AWS_LOGIN, AZURE_LOGIN, GOOGLE_LOGIN, VAULT_TOKEN, VAULT_ADDRESS].contains(&name);
        name.ends_with(AGE_ENDING) || name.ends_with(PGP_ENDING) || is_a_login && !is_a_tenants
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(yaml::text(name, self.keys.as_ref()?.get(name)?).ok()?.trim().replace("\r\n", "\n"))
    }

    fn names_ending_in<'a>(&'a self, ending: &'a str) -> impl Iterator<Item = &'a String> {
        self.keys.iter().flat_map(|keys| keys.keys()).filter(move |name| name.ends_with(ending))
    }

    /// Checks that a file may use this master key. The error says why it may not.
    pub(super) fn permit(&self, key: &Kind) -> Result<(), String> {
        // Each pattern admits only the cloud's own hosts.
        static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
            [
                r"^arn:aws[-a-z]*:kms:[-a-z0-9]+:[0-9]+:(key|alias)/[-_/A-Za-z0-9]+$",
                r"^https://[-A-Za-z0-9]+\.(vault|managedhsm)\.(azure\.net|azure\.cn|usgovcloudapi\.net)/?$",
            ]
            .map(|pattern| Regex::new(pattern).expect("it is constant"))
        });
        let [aws_key, azure_vault] = &*PATTERNS;
        let is_our_vault = |address: &str| {
            self.text(VAULT_ADDRESS)
                .is_some_and(|own| own.trim_end_matches('/') == address.trim_end_matches('/'))
        };
        match key {
            Kind::Age(_) | Kind::Pgp(_) => Ok(()),
            _ if self.is_a_tenants => Err("a key service is for the hub's own namespace only".into()),
            Kind::Aws(key) if !aws_key.is_match(&key.arn) => Err("it is not the ARN of a key in AWS".into()),
            Kind::Azure(key) if !azure_vault.is_match(&key.vault_url) => {
                Err("it is not a vault in Azure".into())
            }
            Kind::Vault(key) if !is_our_vault(&key.address) => {
                Err(format!("the Secret does not have that address under {VAULT_ADDRESS}"))
            }
            Kind::Aws(_) | Kind::Azure(_) | Kind::Google(_) | Kind::Vault(_) => Ok(()),
        }
    }

    /// Writes to `home` the keys that sops takes only from a file, and returns the environment that gives it all keys.
    /// `own` is the environment of this process.
    pub(super) fn lay_out(
        &self,
        home: &Path,
        own: impl Iterator<Item = (String, String)>,
    ) -> anyhow::Result<Vec<(String, String)>> {
        let mut environment = Vec::new();
        let mut set = |name: &str, value: &str| environment.push((name.to_owned(), value.to_owned()));
        let mut age_keys = Vec::new();
        for name in self.names_ending_in(AGE_ENDING) {
            let text = self.text(name).unwrap_or_default();
            let keys = Vec::from_iter(
                text.lines().map(str::trim).filter(|line| line.starts_with("AGE-SECRET-KEY-")),
            );
            ensure!(!keys.is_empty(), "{name} in Secret {} has no private age key", self.secret);
            age_keys.push(keys.join("\n"));
        }
        set("SOPS_AGE_KEY", &age_keys.join("\n"));

        // sops reads this file itself, so neither gpg nor its agent has to run.
        let mut ring = Vec::new();
        for name in self.names_ending_in(PGP_ENDING) {
            let packets = self.text(name).and_then(|text| private_packets(&text));
            ring.extend(packets.with_context(|| {
                format!("{name} in Secret {} has no armored private PGP key", self.secret)
            })?);
        }
        write_private(&home.join("secring.gpg"), &ring, 0o600)?;
        set("GNUPGHOME", &home.to_string_lossy());
        if self.is_a_tenants {
            return Ok(environment);
        }

        let login = |name: &str| {
            let text = self.text(name).unwrap_or_default();
            yaml::texts(name, text.as_bytes(), &|_, _| true)
                .with_context(|| format!("Secret {}", self.secret))
        };
        let logins: [(Value, &[(&str, &str)]); 2] = [
            (
                login(AWS_LOGIN)?,
                &[
                    ("aws_access_key_id", "AWS_ACCESS_KEY_ID"),
                    ("aws_secret_access_key", "AWS_SECRET_ACCESS_KEY"),
                    ("aws_session_token", "AWS_SESSION_TOKEN"),
                ],
            ),
            (
                login(AZURE_LOGIN)?,
                &[
                    ("tenantId", "AZURE_TENANT_ID"),
                    ("clientId", "AZURE_CLIENT_ID"),
                    ("clientSecret", "AZURE_CLIENT_SECRET"),
                    ("authorityHost", "AZURE_AUTHORITY_HOST"),
                ],
            ),
        ];
        for (name, value) in own.filter(|(name, _)| INHERITED.iter().any(|start| name.starts_with(start))) {
            set(&name, &value);
        }
        for (login, fields) in logins {
            for (field, variable) in fields {
                if let Some(value) = login[field].as_str() {
                    set(variable, value);
                }
            }
        }
        for (name, variable) in [(GOOGLE_LOGIN, "GOOGLE_CREDENTIALS"), (VAULT_TOKEN, "VAULT_TOKEN")] {
            if let Some(value) = self.text(name) {
                set(variable, &value);
            }
        }
        Ok(environment)
    }
}

/// The packets in the armored private keys of `text`, or `None` if it has none.
fn private_packets(text: &str) -> Option<Vec<u8>> {
    let mut packets = Vec::new();
    for block in text.split("-----BEGIN PGP PRIVATE KEY BLOCK-----").skip(1) {
        let (block, _) = block.split_once("-----END")?;
        // Headers have a colon, and the checksum starts with an equals sign.
        let lines = block.lines().map(str::trim).filter(|line| !line.contains(':') && !line.starts_with('='));
        packets.extend(BASE64_STANDARD.decode(String::from_iter(lines)).ok()?);
    }
    (!packets.is_empty()).then_some(packets)
}

#[cfg(test)]
mod tests {
    use spokesync_proto::sops::{Age, Aws, Azure, Google, Vault};

    use super::*;

    fn keyring(is_a_tenants: bool) -> Keyring {
        let keys = [(VAULT_ADDRESS, "https://vault.test/\n"), (AWS_LOGIN, "aws_access_key_id: 0123\n")];
        let keys = Data::new(keys.map(|(name, text)| (name.into(), text.into())).into());
        Keyring { secret: "keys".into(), keys: Some(keys), ignores_mac: false, is_a_tenants }
    }

    #[test]
    fn a_file_chooses_no_server_and_a_tenant_reaches_none() {
        let aws = |arn: &str| Kind::Aws(Aws { arn: arn.into(), ..Aws::default() });
        let azure = |url: &str| Kind::Azure(Azure { vault_url: url.into(), ..Azure::default() });
        let vault = |address: &str| Kind::Vault(Vault { address: address.into(), ..Vault::default() });
        for (key, is_allowed) in [
            (aws("arn:aws:kms:eu-north-1:123:key/ab-12"), true),
            (aws("arn:aws:kms:other.test/:123:key/ab-12"), false),
            (azure("https://team.vault.azure.net"), true),
            (azure("https://team.vault.azure.net.other.test"), false),
            (azure("https://other.test/team.vault.azure.net"), false),
            (vault("https://vault.test"), true),
            (vault("https://vault.test.other.test"), false),
            (Kind::Google(Google::default()), true),
        ] {
            assert_eq!(keyring(false).permit(&key).is_ok(), is_allowed, "{key:?}");
            assert!(keyring(true).permit(&key).is_err(), "{key:?}");
        }
        assert_eq!(keyring(true).permit(&Kind::Age(Age::default())), Ok(()));
    }

    #[test]
    fn only_the_hubs_namespace_gets_cloud_logins() {
        let names = |is_a_tenants| {
            let home = tempfile::tempdir().unwrap();
            let own = ["AWS_ROLE_ARN", "SPOKESYNC_TOKEN"].map(|name| (name.to_owned(), "own".to_owned()));
            let environment = keyring(is_a_tenants).lay_out(home.path(), own.into_iter()).unwrap();
            Vec::from_iter(environment.into_iter().skip(2).map(|(name, value)| format!("{name}={value}")))
        };
        assert_eq!(names(false), ["AWS_ROLE_ARN=own", "AWS_ACCESS_KEY_ID=0123"]);
        assert_eq!(names(true), [""; 0]);
    }
}
