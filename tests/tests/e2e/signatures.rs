//! Signatures that the real git, gpg, ssh-keygen and cosign have made.

use std::fs;

use serde_json::{Value, json};
use spokesync_tests::{Tls, run};

use crate::{
    gitops::{component, config_map},
    scenario::Scenario,
    servers::{DeadEnd, PgpKey, registry, system},
    sources::package,
};

fn signers(status: &Value) -> Vec<&str> {
    status["signatures"]
        .as_array()
        .unwrap()
        .iter()
        .map(|signature| signature["signer"].as_str().unwrap())
        .collect()
}

#[test]
fn only_commits_and_tags_that_a_trusted_key_has_signed_are_delivered() {
    let s = Scenario::start();
    let (repository, web) = s.repository(&[("a.yaml", &config_map("a", "unsigned"))]);
    let pgp = PgpKey::generate(&s);
    for key in ["ours", "other"] {
        run(&mut system("ssh-keygen", &s, &format!("-q -t ed25519 -f {key} -N "))).unwrap();
    }
    let git = |key: &str, line: &str| {
        let format = if key == pgp.fingerprint { "openpgp" } else { "ssh" };
        let signer = format!(
            "-c user.name=lab -c user.email=lab@example.com -c gpg.format={format} -c user.signingKey={key}"
        );
        run(system("git", &s, &format!("-C repo {signer} {line}")).env("HOME", s.folder())).unwrap();
    };
    let commit = |key: &str, value: &str| {
        repository.write(&[("a.yaml", &config_map("a", value))]);
        git(key, "commit --all --gpg-sign --message change");
        s.reconcile("sources", "git");
    };
    let source = |reference: &str, mode: &str| {
        let verify = format!("verify: {{secretRef: {{name: signers}}, mode: {mode}}}");
        s.source(
            "git",
            &format!(
                "git: {{url: '{}/repo', ref: {{{reference}}}}}, insecure: true, interval: 1h, {verify}",
                web.url
            ),
        );
    };
    let expect_refusal = |words: &str| s.expect_reason("sources", "git", "VerificationFailed", words);

    // What was fetched before the Source had `verify` does not count as verified.
    s.expect_reason("sources", "git", "Fetched", "");
    let ssh_key = fs::read_to_string(s.folder().join("ours.pub")).unwrap();
    s.secret("signers", json!({"ours.pub": ssh_key, "release.asc": pgp.public}));
    source("", "HEAD");
    expect_refusal("has no valid signature");
    s.delivery("d", &component("c", "{sourceRef: {name: git}, manifests: {}}", ""), "");
    s.expect_delivery("d", "VerificationFailed", "has no valid signature");
    s.settle();
    assert_eq!(s.east.get("configmaps/NS/a"), Value::Null);

    commit("../ours", "ssh");
    s.east.expect_value("a", "ssh");
    assert!(
        signers(&s.expect_reason("sources", "git", "Fetched", ""))[0]
            .starts_with("ours.pub (ED25519 key SHA256:")
    );
    commit("../other", "untrusted");
    expect_refusal("which is not trusted");
    s.settle();
    s.east.expect_value("a", "ssh");

    git(&pgp.fingerprint, "tag --sign v1 --message v1");
    repository.git("tag v2 v1");
    source("tag: v1", "TagAndHEAD");
    expect_refusal("which is not trusted");
    source("tag: v2", "Tag");
    expect_refusal("was signed under the name v1");
    source("tag: v1", "Tag");
    s.east.expect_value("a", "untrusted");
    let status = s.expect_reason("sources", "git", "Fetched", "");
    assert_eq!(signers(&status), [format!("release@example.com (PGP key {})", pgp.fingerprint)]);

    s.secret("signers", json!({"ours.pub": ssh_key, "release.asc": "not a key"}));
    expect_refusal("release.asc in the Secret of verify");
}

#[test]
fn only_artifacts_and_charts_that_a_trusted_cosign_key_has_signed_are_delivered() {
    let s = Scenario::start();
    let (_registry, address) = registry(&s, &Tls::new(false));
    let dead_end = DeadEnd::new(&s);
    let cosign = |line: &str| run(dead_end.command("cosign", &s, line).env("COSIGN_PASSWORD", "")).unwrap();
    for key in ["ours", "other"] {
        cosign(&format!("generate-key-pair --output-key-prefix {key}"));
    }
    let push = |version: &str| {
        package(&s, "web", version);
        s.tool("helm", &format!("push charts/web-{version}.tgz oci://{address}/charts --ca-file ca.crt --username user --password secret"));
    };
    let sign = |version: &str, key: &str, has_a_bundle: bool| {
        let offline =
            format!("--use-signing-config=false --tlog-upload=false --new-bundle-format={has_a_bundle}");
        let login = "--registry-cacert ca.crt --registry-username user --registry-password secret";
        cosign(&format!("sign --yes --key {key}.key {offline} {login} {address}/charts/web:{version}"));
        s.reconcile("deliveries", "d");
    };
    push("1.0.0");
    s.secret("login", json!({"username": "user", "password": "secret"}));
    s.secret("signers", json!({"ours.pub": fs::read_to_string(s.folder().join("ours.pub")).unwrap()}));
    let access = "secretRef: {name: login}, certSecretRef: {name: tls}, verify: {secretRef: {name: signers}}, interval: 1h";
    s.source("charts", &format!("helm: {{url: 'oci://{address}/charts'}}, {access}"));
    s.source(
        "artifact",
        &format!("oci: {{url: 'oci://{address}/charts/web', ref: {{semver: '*'}}}}, {access}"),
    );
    let components = [
        component("chart", "{sourceRef: {name: charts}, helm: {chart: web}}", ""),
        component("artifact", "{sourceRef: {name: artifact}, helm: {chart: web}}", "").replace("NS", "NS-2"),
    ];
    s.delivery("d", &components.join(", "), "");
    let expect_refusals = || {
        s.expect_reason("sources", "artifact", "VerificationFailed", "has no signature by a key");
        s.expect_delivery("d", "VerificationFailed", "has no signature by a key");
        s.settle();
    };
    let expect_version = |version: &str| {
        for namespace in ["NS", "NS-2"] {
            s.east.expect(&format!("configmaps/{namespace}/web"), &format!("data: {{key: v{version}}}"));
        }
    };
    expect_refusals();
    assert_eq!(s.east.get("configmaps/NS/web"), Value::Null);

    sign("1.0.0", "ours", true);
    expect_version("1.0.0");
    for source in ["charts", "artifact"] {
        let status = s.expect_reason("sources", source, "Fetched", "");
        assert!(signers(&status)[0].starts_with("ours.pub (cosign key sha256:"), "{status}");
    }
    push("2.0.0");
    sign("2.0.0", "other", true);
    expect_refusals();
    expect_version("1.0.0");
    let chart = "{apiVersion: v2, name: all, version: 1.0.0, dependencies: [{name: web, version: 2.0.0, repository: '@charts'}]}";
    let _git = s.repository(&[("all/Chart.yaml", chart)]);
    s.delivery(
        "all",
        &component("c", "{sourceRef: {name: git}, helm: {chart: all}}", "").replace("NS", "NS-3"),
        "",
    );
    s.expect_delivery("all", "RenderFailed", "has no signature by a key");
    sign("2.0.0", "ours", false);
    expect_version("2.0.0");
    s.east.expect("configmaps/NS-3/web", "data: {key: v2.0.0}");
}
