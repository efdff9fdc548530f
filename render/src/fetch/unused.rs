//! Finds the keys in a Source's Secrets that nothing reads. Such a key is mistyped, or asks for something that does not
//! happen.

use spokesync_api::{LocalReference, SourceSpec, names::WEBHOOK_TOKEN};

use super::{Access, cosign, github, ssh::IDENTITY};
use crate::{Data, sops::Keyring};

/// The keys of `secretRef` that are read, given which keys it has.
fn login_keys(spec: &SourceSpec, data: &Data) -> Vec<&'static str> {
    let access = Access { secret: data.clone(), ..Access::default() };
    let has = |key| access.text(key).is_some();
    let is_in_a_registry =
        spec.oci.is_some() || spec.helm.as_ref().is_some_and(|helm| helm.url.starts_with("oci://"));
    let mut keys = match spec {
        SourceSpec { config_map: Some(_), .. } => return Vec::new(),
        // `flux create secret git` also stores the public key.
        SourceSpec { git: Some(git), .. } if git.is_ssh() => {
            return vec![IDENTITY, "identity.pub", "known_hosts", "password"];
        }
        SourceSpec { git: Some(_), .. } if github::is_an_app(&access) => github::KEYS.to_vec(),
        SourceSpec { s3: Some(_), .. } => vec!["accesskey", "secretkey"],
        SourceSpec { azure_blob: Some(_), .. } if has("accountKey") => vec!["accountKey"],
        SourceSpec { azure_blob: Some(_), .. } if has("sasKey") => vec!["sasKey"],
        SourceSpec { azure_blob: Some(_), .. } => {
            vec![
                "tenantId",
                "clientId",
                "clientSecret",
                "clientCertificate",
                "clientCertificateSendChain",
                "authorityHost",
            ]
        }
        _ if is_in_a_registry && has(".dockerconfigjson") => vec![".dockerconfigjson"],
        _ if has("bearerToken") => vec!["bearerToken"],
        _ => vec!["username", "password"],
    };
    keys.extend(["ca.crt", "caFile"]);
    keys
}

/// The keys of the Secret `name`, which has this data, that the Source reads for none of its purposes.
pub fn unused_keys<'a>(spec: &SourceSpec, name: &str, data: &'a Data, is_a_tenants: bool) -> Vec<&'a str> {
    let is_named = |reference: Option<&LocalReference>| reference.is_some_and(|secret| secret.name == name);
    let login = if is_named(spec.secret_ref.as_ref()) { login_keys(spec, data) } else { Vec::new() };
    let is_read = |key: &str| {
        login.contains(&key)
            || is_named(spec.cert_secret_ref.as_ref()) && ["ca.crt", "tls.crt", "tls.key"].contains(&key)
            || is_named(spec.verify.as_ref().map(|verify| &verify.secret_ref))
                && (spec.git.is_some() || key.ends_with(cosign::KEY_ENDING))
            || is_named(spec.decryption.as_ref().map(|decryption| &decryption.secret_ref))
                && Keyring::reads(key, is_a_tenants)
            || is_named(spec.webhook.as_ref().map(|webhook| &webhook.secret_ref)) && key == WEBHOOK_TOKEN
    };
    data.keys().map(String::as_str).filter(|key| !is_read(key)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::access::tests::with, *};

    #[test]
    fn a_key_is_unused_if_no_purpose_of_its_secret_reads_it() {
        let own = json!({"secretRef": {"name": "s"}});
        let https = json!({"url": "https://a.test/r"});
        for (spec, keys, unused) in [
            (json!({"git": https, "secretRef": {"name": "s"}}), "username passwort token", "passwort token"),
            (json!({"git": https, "secretRef": {"name": "s"}, "webhook": own}), "username token", ""),
            (json!({"git": https, "secretRef": {"name": "s"}}), "bearerToken username", "username"),
            (json!({"git": https, "secretRef": {"name": "s"}}), "githubAppID identity", "identity"),
            (
                json!({"git": {"url": "git@a.test:r"}, "secretRef": {"name": "s"}}),
                "identity username",
                "username",
            ),
            (
                json!({"git": https, "decryption": own}),
                "a.agekey keys.txt sops.aws-kms",
                "keys.txt sops.aws-kms",
            ),
            (json!({"oci": {"url": "oci://a.test/r"}, "verify": own}), "cosign.key cosign.pub", "cosign.key"),
        ] {
            let data = with(&Vec::from_iter(keys.split(' ').map(|key| (key, "x")))).secret;
            assert_eq!(
                unused_keys(&serde_json::from_value(spec).unwrap(), "s", &data, true).join(" "),
                unused
            );
        }
    }
}
