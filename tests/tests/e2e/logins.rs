//! Signing in as a GitHub App. A file server stands in for GitHub's token endpoint.

use std::fs;

use aws_lc_rs::signature::{KeyPair, RSA_PKCS1_2048_8192_SHA256, RsaKeyPair, UnparsedPublicKey};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use rustls::pki_types::{PrivatePkcs1KeyDer, pem::PemObject};
use serde_json::{Value, json};
use spokesync_tests::{Repository, Tls, Web, run};

use crate::{scenario::Scenario, servers::system};

#[test]
fn a_github_app_signs_in_once_for_many_fetches_and_a_key_that_is_not_read_is_named() {
    let s = Scenario::hub_only(&[]);
    // GitHub hands out keys in PKCS #1.
    run(&mut system("ssh-keygen", &s, "-q -t rsa -b 2048 -m PEM -f app -N ")).unwrap();
    let key = fs::read_to_string(s.folder().join("app")).unwrap();
    let api = Repository { folder: s.folder().join("api") };
    api.write(&[
        ("users/shop/installation", r#"{"id": 7}"#),
        ("app/installations/7/access_tokens", r#"{"token": "ghs_1"}"#),
    ]);
    let tls = Tls::new(false);
    let github = Web::start(&api.folder, Some(&tls), None);
    let login = format!("Basic {}", BASE64_STANDARD.encode("x-access-token:ghs_1"));
    let web = Web::start(&s.folder(), Some(&tls), Some(&login));
    let commit = Repository::create(s.folder().join("repo")).commit(&[("a.yaml", "{}")]);
    let secret = |key: &str, owner: &str| {
        s.secret(
            "app",
            json!({
                "githubAppID": "42\n", "githubAppInstallationOwner": owner, "githubAppPrivateKey": key,
                "githubAppBaseURL": github.url, "ca.crt": tls.authority, "githubAppId": "42",
            }),
        );
    };
    secret("not a key", "shop");
    s.source("git", &format!("git: {{url: '{}/repo'}}, secretRef: {{name: app}}, interval: 1h", web.url));
    s.expect_reason("sources", "git", "FetchFailed", "githubAppPrivateKey must be an unencrypted RSA key");
    secret(&key, "nobody");
    s.expect_reason("sources", "git", "FetchFailed", "404");
    secret(&key, "shop");
    let status = s.expect_reason("sources", "git", "Fetched", &commit);
    assert_eq!(
        status["warnings"],
        json!(["UnusedKey: this Source does not read the key githubAppId of Secret app"])
    );

    let authorization = github.last_authorization();
    let (signed, signature) = authorization.strip_prefix("Bearer ").unwrap().rsplit_once('.').unwrap();
    let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap();
    let der = PrivatePkcs1KeyDer::from_pem_slice(key.as_bytes()).unwrap();
    let pair = RsaKeyPair::from_der(der.secret_pkcs1_der()).unwrap();
    UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, pair.public_key())
        .verify(signed.as_bytes(), &decode(signature))
        .unwrap();
    let claims: Value = serde_json::from_slice(&decode(signed.split_once('.').unwrap().1)).unwrap();
    assert_eq!(claims["iss"], "42");

    s.reconcile("sources", "git");
    assert_eq!(github.log().iter().filter(|line| line.contains("access_tokens")).count(), 1);
    assert!(!s.hub_process.log().contains("ghs_1"));
}
