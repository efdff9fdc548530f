//! Files that the real `sops` has encrypted.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use spokesync_tests::{Repository, Web, eventually, run};

use crate::{
    gitops::{component, config_map},
    scenario::Scenario,
    servers::{DeadEnd, PgpKey, system},
    tenants,
};

/// Returns the private key file and the public key.
pub fn age_key(s: &Scenario) -> (String, String) {
    let private = run(&mut system("age-keygen", s, "--")).unwrap();
    let public = private.split_once("public key: ").unwrap().1.lines().next().unwrap().to_owned();
    (private, public)
}

/// `name` gives the format, and `flags` the keys.
pub fn encrypted(s: &Scenario, flags: &str, name: &str, content: &str) -> String {
    fs::write(s.folder().join(name), content).unwrap();
    run(DeadEnd::new(s).command("sops", s, &format!("encrypt {flags} {name}")).env("VAULT_TOKEN", "token"))
        .unwrap()
}

fn secret(password: &str) -> String {
    format!("apiVersion: v1\nkind: Secret\nmetadata:\n  name: login\nstringData:\n  password: {password}\n")
}

#[track_caller]
fn expect_password(s: &Scenario, secret: &str, password: &str) {
    let pattern = format!("data: {{password: '{}'}}", BASE64_STANDARD.encode(password));
    s.east.expect(&format!("secrets/NS/{secret}"), &pattern);
}

#[test]
fn manifests_generators_and_values_are_decrypted_and_the_plaintext_shows_nowhere_on_the_hub() {
    let s = Scenario::start();
    let (private, public) = age_key(&s);
    let pgp = PgpKey::generate(&s);
    let age = format!("--age {public}");
    let only_data = format!("{age} --encrypted-regex ^(data|stringData)$");
    let login = encrypted(&s, &only_data, "a.yaml", &secret("hunter2-a"));
    let values = |password: &str| encrypted(&s, &age, "a.yaml", &format!("password: {password}\nport: 80"));
    let entry = BASE64_STANDARD.encode(encrypted(&s, &age, "key.bin", "hunter2-h"));
    let joined = [
        format!(
            "{{apiVersion: v1, kind: Secret, metadata: {{name: entry}}, data: {{password: '{entry}'}}}}\n"
        ),
        encrypted(&s, &only_data, "a.yaml", &secret("hunter2-i").replace("login", "first")),
        encrypted(&s, &only_data, "a.yaml", &secret("hunter2-j").replace("login", "second")),
    ];
    let settings = |password: &str, format: &str| {
        let text = if format == "json" {
            json!({"password": password}).to_string()
        } else {
            format!("# was {password}\na: b\n")
        };
        encrypted(&s, &age, &format!("a.{format}"), &text)
    };
    let generators = "generatorOptions: {disableNameSuffixHash: true}\nconfigMapGenerator: [{name: app, files: [app.json, app.yaml]}]\nsecretGenerator:\n\
        - {name: from-env, envs: [a.env]}\n- {name: from-file, files: [password=key.encrypted]}";
    let service =
        "{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {ports: [{port: {{ .Values.port }}}]}}";
    let (repository, web) = s.repository(&[
        ("plain/login.yaml", &format!("\u{feff}{}", login.replace('\n', "\r\n"))),
        ("plain/joined.yaml", &joined.join("---\n")),
        ("built/app.json", &settings("hunter2&f", "json")),
        ("built/app.yaml", &settings("hunter2-g", "yaml")),
        ("built/kustomization.yaml", generators),
        (
            "built/a.env",
            &encrypted(&s, &format!("--pgp {}", pgp.fingerprint), "a.env", "password=hunter2-b\n"),
        ),
        ("built/key.encrypted", &encrypted(&s, &age, "key.bin", "hunter2-c")),
        ("chart/Chart.yaml", "{apiVersion: v2, name: web, version: 1.0.0}"),
        ("chart/secrets.yaml", &values("hunter2-d")),
        ("chart/templates/a.yaml", &config_map("dsn", "pg://shop:{{ .Values.password }}@db")),
        ("chart/templates/b.yaml", service),
    ]);
    let components = [
        component("plain", "{sourceRef: {name: git}, manifests: {path: plain}}", ""),
        component("built", "{sourceRef: {name: git}, kustomize: {path: built}}", ""),
        component("chart", "{sourceRef: {name: git}, helm: {chart: chart, valuesFiles: [secrets.yaml]}}", ""),
    ];
    s.delivery("d", &components.join(", "), "");
    s.expect_delivery("d", "RenderFailed", "decryption");

    let source = |more: &str| {
        let decryption = format!("decryption: {{secretRef: {{name: keys}}, {more}}}");
        s.source(
            "git",
            &format!("git: {{url: '{}/repo'}}, insecure: true, interval: 1h, {decryption}", web.url),
        );
    };
    source("");
    s.expect_delivery("d", "RenderFailed", "there is no Secret keys");
    let keys = json!({"team.agekey": private, "team.asc": pgp.private});
    s.secret("keys", keys.clone());
    for (secret, password) in [
        ("login", "hunter2-a"),
        ("entry", "hunter2-h"),
        ("first", "hunter2-i"),
        ("second", "hunter2-j"),
        ("from-env", "hunter2-b"),
        ("from-file", "hunter2-c"),
    ] {
        expect_password(&s, secret, password);
    }
    s.east.expect_value("dsn", "'pg://shop:hunter2-d@db'");
    s.expect_compliant("d");

    repository.git("switch --create next");
    repository.commit(&[
        ("chart/secrets.yaml", &values("hunter2-e")),
        ("built/app.json", &settings("hunter2<k", "json")),
        ("built/app.yaml", &settings("hunter2-l", "yaml")),
    ]);
    repository.git("switch trunk");
    let diff = s.fleet.cli_command("diff --source git=next").output().unwrap();
    let diff = String::from_utf8([diff.stdout, diff.stderr].concat()).unwrap();
    assert!(diff.contains("+  key: (masked, new)") && !diff.contains("hunter2"), "{diff}");

    // The cluster's refusal quotes the value.
    let bad_port = encrypted(&s, &age, "a.yaml", "password: hunter2-d\nport: 7654321");
    s.push(&repository, &[("chart/secrets.yaml", &bad_port)]);
    let status = s.expect_delivery("d", "ApplyFailed", "").to_string();
    let reports = s.hub.kubectl("get wec east --output=json");
    assert!(!status.contains("7654321") && !reports.contains("7654321"), "{status}\n{reports}");
    s.push(&repository, &[("chart/secrets.yaml", &values("hunter2-d"))]);

    s.push(&repository, &[("plain/login.yaml", &login.replace("name: login", "name: edited"))]);
    s.expect_delivery("d", "RenderFailed", "its MAC does not match");
    source("ignoreMAC: true");
    expect_password(&s, "edited", "hunter2-a");

    s.secret("keys", json!({"team.agekey": age_key(&s).0, "team.asc": pgp.private}));
    s.expect_delivery("d", "RenderFailed", &format!("it is encrypted for {public}"));
    s.settle();
    expect_password(&s, "from-file", "hunter2-c");

    let on_the_hub =
        s.hub.kubectl(&format!("get deliveries,sources,events -n {} --output=json", s.fleet.namespace));
    for text in [on_the_hub, s.hub_process.log(), s.agents[0].log()] {
        assert!(!text.contains("hunter2") && !text.contains("7654321"), "{text}");
    }
    // The hub keeps its artifacts in folders of this name.
    let line = "--recursive --files-with-matches --devices=skip --no-messages hunter2-[a-l]";
    let entries = fs::read_dir(s.fleet.lab.folder()).unwrap().map(|entry| entry.unwrap().path());
    let folders = Vec::from_iter(
        entries.filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("spokesync")),
    );
    assert!(!folders.is_empty());
    assert_eq!(system("grep", &s, line).args(folders).output().unwrap().stdout, b"");
}

#[test]
fn a_file_reaches_a_key_server_only_if_the_hubs_own_secret_names_it() {
    let s = tenants::start(&["--tenant-source-allow=127.0.0.0/8"]);
    fs::create_dir_all(s.folder().join("v1/sops/encrypt")).unwrap();
    fs::write(s.folder().join("v1/sops/encrypt/k"), r#"{"data": {"ciphertext": "vault:v1:AA=="}}"#).unwrap();
    let vault = Web::start(&s.folder(), None, None);
    let flags = format!("--hc-vault-transit {}/v1/sops/keys/k", vault.url);
    Repository::create(s.folder().join("repo"))
        .commit(&[("a.yaml", &encrypted(&s, &flags, "a.yaml", &secret("a")))]);
    let web = Web::start(&s.folder(), None, None);
    let source = format!(
        "git: {{url: '{}/repo'}}, insecure: true, decryption: {{secretRef: {{name: keys}}}}",
        web.url
    );
    let stage = component("c", "{sourceRef: {name: git}, manifests: {}}", "");
    let keys = json!({"sops.vault-token": "token", "sops.vault-address": vault.url});
    let was_asked = || vault.log().iter().any(|line| line.contains("decrypt"));

    s.hub.object("v1", "Secret", "keys", "", &format!("stringData: {keys}"));
    s.hub.object("spokesync.io/v1alpha1", "Source", "git", "", &format!("spec: {{{source}}}"));
    tenants::deliver(&s, "d", &stage, "");
    s.hub.expect_reason("deliveries/NS/d", "RenderFailed", "for the hub's own namespace only");

    s.secret("keys", json!({"sops.vault-token": "token"}));
    s.source("git", &source);
    s.delivery("d", &stage, "");
    s.expect_delivery("d", "RenderFailed", "does not have that address under sops.vault-address");
    assert!(!was_asked());
    s.secret("keys", keys);
    eventually(|| was_asked().then_some(()).ok_or("the key server has not been asked".into()));
}
