//! Each type of Source, against a real server and with its credentials.

use std::{fs, os::unix::fs::symlink};

use base64::{Engine, prelude::BASE64_STANDARD};
use object_store::{ObjectStore, ObjectStoreExt, azure::MicrosoftAzureBuilder};
use serde_json::{Value, json};
use spokesync_proto::Digest;
use spokesync_tests::{
    Repository, Tls, Web, block_on, eventually, free_address, isolated, kubernetes_path, run, search_path,
};

use crate::{
    buckets::S3,
    gitops::{component, config_map},
    scenario::Scenario,
    servers::{BASIC, registry, send, serve, system},
};

/// Delivers the manifests of the Source `files`.
fn deliver(s: &Scenario) {
    s.delivery("d", &component("c", "{sourceRef: {name: files}, manifests: {}}", ""), "");
}

#[track_caller]
fn expect_revision(s: &Scenario, revision: &str) -> Value {
    s.expect_reason("sources", "files", "Fetched", revision)
}

#[test]
fn git_over_https_follows_every_form_of_ref_and_downloads_only_what_is_new() {
    let s = Scenario::start();
    let tls = Tls::new(true);
    let repository = Repository::create(s.folder().join("shop"));
    let web = Web::start(&s.folder(), Some(&tls), Some(BASIC));
    let first =
        repository.commit(&[("a.yaml", &config_map("a", "one")), (".gitattributes", "a.yaml export-ignore")]);
    repository.git("tag --annotate v1.0.0 --message first");
    let second = repository.commit(&[("a.yaml", &config_map("a", "two"))]);
    for line in ["tag v1.1.0", "update-ref refs/pull/7/head HEAD", "branch old HEAD~1"] {
        repository.git(line);
    }
    let third = repository.commit(&[("a.yaml", &config_map("a", "three")), ("notes.yaml", "not: an object")]);

    s.secret("tls", json!({"ca.crt": tls.authority, "tls.crt": tls.certificate, "tls.key": tls.key}));
    let source = |reference: &str| {
        let access = "secretRef: {name: login}, certSecretRef: {name: tls}, ignore: notes.yaml, interval: 1h";
        s.source("files", &format!("git: {{url: '{}/shop', ref: {{{reference}}}}}, {access}", web.url));
    };
    source("");
    deliver(&s);
    s.expect_reason("sources", "files", "NotFound", "there is no Secret login");
    s.secret("login", json!({"username": "user", "password": "wrong"}));
    s.expect_reason("sources", "files", "FetchFailed", "refuses the one in secretRef");
    s.expect_delivery("d", "FetchFailed", "Source files");
    s.secret("login", json!({"username": "user", "password": "secret\n"}));
    s.east.expect_value("a", "three");

    let downloads = || web.log().iter().filter(|line| line.ends_with("pack")).count();
    let before = downloads();
    s.reconcile("sources", "files");
    assert_eq!((before, downloads()), (1, 1));
    for (reference, revision, value) in [
        ("branch: old".to_owned(), format!("old@sha1:{first}"), "one"),
        ("semver: 1.x".into(), format!("v1.1.0@sha1:{second}"), "two"),
        ("tag: v1.0.0".into(), format!("v1.0.0@sha1:{first}"), "one"),
        ("name: refs/pull/7/head".into(), format!("refs/pull/7/head@sha1:{second}"), "two"),
        (format!("commit: '{first}'"), format!("sha1:{first}"), "one"),
        (format!("commit: '{second}', branch: trunk"), format!("trunk@sha1:{second}"), "two"),
        (String::new(), format!("trunk@sha1:{third}"), "three"),
    ] {
        source(&reference);
        assert_eq!(expect_revision(&s, &revision)["artifact"]["revision"], revision);
        s.east.expect_value("a", value);
    }
    source(&format!("commit: '{third}', branch: old"));
    let status = s.expect_reason("sources", "files", "FetchFailed", "is not on branch old");
    assert_eq!(status["artifact"]["revision"], format!("trunk@sha1:{third}"));
    source("branch: '--upload-pack=touch'");
    s.expect_reason("sources", "files", "FetchFailed", "has no refs/heads/--upload-pack");
    s.settle();
    s.east.expect_value("a", "three");
}

#[test]
fn git_polls_takes_submodules_keeps_its_login_to_itself_and_stays_where_it_is_suspended() {
    let mut s = Scenario::start();
    let own = Web::start(&s.folder(), None, Some("Bearer token"));
    let other = Web::start(&s.folder(), None, Some(""));
    let [top, near, far] = ["top", "near", "far"].map(|name| Repository::create(s.folder().join(name)));
    let mut modules = String::new();
    for (name, repository, url) in
        [("near", near, "../near".to_owned()), ("far", far, format!("{}/far", other.url))]
    {
        let commit = repository.commit(&[("x.yaml", &config_map(name, "one"))]);
        fs::create_dir(top.folder.join(name)).unwrap();
        top.git(&format!("update-index --add --cacheinfo 160000,{commit},{name}"));
        modules += &format!("[submodule \"{name}\"]\npath = {name}\nurl = {url}\n");
    }
    top.commit(&[(".gitmodules", &modules), ("a.yaml", &config_map("a", "one"))]);
    s.secret("login", json!({"bearerToken": "token"}));
    let spec = format!(
        "git: {{url: '{}/top', submodules: true}}, secretRef: {{name: login}}, interval: 5s",
        own.url
    );
    s.source("files", &spec);
    s.expect_reason("sources", "files", "FetchFailed", "needs insecure: true");
    s.source("files", &format!("{spec}, insecure: true"));
    deliver(&s);
    for name in ["near", "far"] {
        s.east.expect_value(name, "one");
    }
    let frozen = top.commit(&[("a.yaml", &config_map("a", "two"))]);
    s.east.expect_value("a", "two");
    expect_revision(&s, &frozen);

    s.source("files", &format!("{spec}, insecure: true, suspend: true"));
    s.expect_reason("sources", "files", "Suspended", "");
    symlink("/etc/hostname", top.folder.join("out.yaml")).unwrap();
    top.commit(&[("a.yaml", &config_map("a", "three"))]);
    s.restart_hub();
    s.delivery("d", &component("c", "{sourceRef: {name: files}, manifests: {}}", ""), "priority: 101");
    assert_eq!(
        s.expect_compliant("d")["components"][0]["revisions"][0]["revision"],
        format!("trunk@sha1:{frozen}")
    );
    s.source("files", &format!("{spec}, insecure: true"));
    s.expect_delivery("d", "RenderFailed", "out.yaml is a link that leads outside");
    s.east.expect_value("a", "two");
}

#[test]
fn git_over_ssh_makes_a_deploy_key_or_takes_one_and_checks_the_host() {
    let s = Scenario::start();
    let port = free_address().port();
    let folder = s.folder();
    let repository = Repository::create(s.folder().join("shop"));
    repository.commit(&[("a.yaml", &config_map("a", "one"))]);
    for line in ["-q -t ed25519 -f host -N ", "-q -t ed25519 -f own -N phrase"] {
        run(&mut system("ssh-keygen", &s, line)).unwrap();
    }
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    let dir = folder.display();
    let settings = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {dir}/host\nAuthorizedKeysFile {dir}/allowed\nStrictModes no\nPidFile none\nPerSourcePenalties no\n"
    );
    fs::write(folder.join("sshd.conf"), settings).unwrap();
    let _sshd = serve(&s, "sshd", port, &format!("-D -e -f {dir}/sshd.conf"));
    let user = run(&mut system("id", &s, "-un")).unwrap();
    let known = |key: &str| format!("[127.0.0.1]:{port} {}", read(key));

    s.secret("ssh", json!({"known_hosts": known("own.pub")}));
    s.source(
        "files",
        &format!(
            "git: {{url: 'ssh://{}@127.0.0.1:{port}{dir}/shop'}}, secretRef: {{name: ssh}}",
            user.trim()
        ),
    );
    deliver(&s);
    let key = s.expect_reason("sources", "files", "FetchFailed", "Host key verification failed")["publicKey"]
        .take();
    s.hub.expect(&s.own("secrets", "files-deploy-key"), "metadata: {ownerReferences: [{kind: Source}]}");
    s.secret("ssh", json!({"known_hosts": known("host.pub")}));
    s.expect_reason("sources", "files", "FetchFailed", "Permission denied");
    fs::write(folder.join("allowed"), key.as_str().unwrap()).unwrap();
    s.east.expect_value("a", "one");

    fs::write(folder.join("allowed"), read("own.pub")).unwrap();
    let commit = repository.commit(&[("a.yaml", &config_map("a", "two"))]);
    s.secret("ssh", json!({"known_hosts": known("host.pub"), "identity": read("own").trim().replace('\n', "\r\n"), "password": "phrase"}));
    assert_eq!(expect_revision(&s, &commit)["publicKey"], read("own.pub").trim());
}

/// Fills a bucket, and follows it with the Source `files`, which has the prefix `app/p`.
fn follow_bucket(s: &Scenario, store: &impl ObjectStore) {
    let put = |key: &str, content: &str| {
        eventually(|| {
            block_on(store.put(&key.into(), content.to_owned().into())).map_err(|error| error.to_string())
        });
    };
    put("app/prod/a.yaml", &config_map("a", "one"));
    put("app/prod/.sourceignore", "draft*");
    put("app/prod/draft.yaml", "{");
    put("app/test/b.yaml", "{");
    s.delivery("d", &component("c", "{sourceRef: {name: files}, manifests: {path: app/prod}}", ""), "");
    s.reconcile("sources", "files");
    s.east.expect_value("a", "one");
    put("app/prod/a.yaml", &config_map("a", "two"));
    s.reconcile("deliveries", "d");
    s.east.expect_value("a", "two");
}

#[test]
fn an_s3_bucket_is_read_with_its_keys() {
    let s = Scenario::start();
    let s3 = S3::start(s.fleet.lab, "shop");
    let endpoint = &s3.endpoint;

    s.secret("login", json!({"accesskey": "user", "secretkey": "wrong"}));
    s.source("files", &format!("s3: {{endpoint: '{endpoint}', bucket: shop, prefix: app/p}}, insecure: true, secretRef: {{name: login}}"));
    s.expect_reason("sources", "files", "FetchFailed", "SignatureDoesNotMatch");
    s.secret("login", json!({"accesskey": "user", "secretkey": "secret"}));
    follow_bucket(&s, &s3.bucket);
}

#[test]
fn an_azure_container_is_read_with_a_key_or_a_signature() {
    let (s, port, key) =
        (Scenario::start(), free_address().port(), BASE64_STANDARD.encode("the account's key"));
    let mut azurite = isolated(&kubernetes_path("azurite-blob"));
    azurite.env("PATH", search_path()).env("AZURITE_ACCOUNTS", format!("lab:{key}")).current_dir(s.folder());
    azurite.args(format!("--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --skipApiVersionCheck").split(' '));
    let _server = s.fleet.lab.spawn("azurite", azurite);
    let endpoint = format!("http://127.0.0.1:{port}/lab");
    let signature = "sv=2021-08-06&ss=b&srt=sco&sp=rwlc&se=2099-01-01T00%3A00%3A00Z";
    let signed = aws_lc_rs::hmac::sign(
        &aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, b"the account's key"),
        b"lab\nrwlc\nb\nsco\n\n2099-01-01T00:00:00Z\n\n\n2021-08-06\n\n",
    );
    let signature = format!(
        "{signature}&sig={}",
        BASE64_STANDARD.encode(signed).replace('+', "%2B").replace('/', "%2F").replace('=', "%3D")
    );
    eventually(|| {
        send(reqwest::Client::new().put(format!("{endpoint}/shop?restype=container&{signature}")).body(""))
    });
    let store = MicrosoftAzureBuilder::new()
        .with_endpoint(endpoint.clone())
        .with_allow_http(true)
        .with_account("lab");
    let store = store.with_container_name("shop").with_access_key(&key).build().unwrap();

    s.secret("key", json!({"accountKey": key}));
    let source = |secret: &str| {
        s.source("files", &format!("azureBlob: {{endpoint: '{endpoint}', container: shop, prefix: app/p}}, insecure: true, secretRef: {{name: {secret}}}"));
    };
    source("key");
    follow_bucket(&s, &store);
    s.secret("sas", json!({"sasKey": format!("?{}", signature.replace("sig=", "sig=hunter2"))}));
    source("sas");
    let status = s.expect_reason("sources", "files", "FetchFailed", "403");
    assert!(!status.to_string().contains("hunter2"), "{status}");
    s.secret("sas", json!({"sasKey": format!("?{signature}")}));
    expect_revision(&s, "sha256:");
}

#[test]
fn an_oci_artifact_is_followed_by_tag_range_or_digest_within_the_limits() {
    let s = Scenario::with_flags(&["--max-unpacked=1"]);
    let tls = Tls::new(false);
    let (_registry, address) = registry(&s, &tls);
    let client = reqwest::Client::builder()
        .tls_certs_only(reqwest::Certificate::from_pem(tls.authority.as_bytes()))
        .build()
        .unwrap();
    let upload = |content: Vec<u8>, media_type: &str| {
        let started = send(
            client.post(format!("https://{address}/v2/shop/blobs/uploads/")).header("authorization", BASIC),
        )
        .unwrap();
        let descriptor = json!({"mediaType": media_type, "digest": format!("sha256:{}", Digest::of(&content)), "size": content.len()});
        let url = format!(
            "{}&digest={}",
            started.headers()["location"].to_str().unwrap(),
            descriptor["digest"].as_str().unwrap()
        );
        send(client.put(url).header("authorization", BASIC).body(content)).map(|_| descriptor).unwrap()
    };
    let push = |tag: &str, content: &str| {
        fs::write(s.folder().join("a.yaml"), content).unwrap();
        run(&mut system("tar", &s, "-czf layer.tgz a.yaml")).unwrap();
        let layers = [
            upload(b"notes".into(), "text/plain"),
            upload(fs::read(s.folder().join("layer.tgz")).unwrap(), "application/x.manifests"),
        ];
        let manifest = json!({"schemaVersion": 2, "config": upload(b"{}".into(), "application/vnd.oci.image.config.v1+json"), "layers": layers}).to_string();
        let request =
            client.put(format!("https://{address}/v2/shop/manifests/{tag}")).header("authorization", BASIC);
        send(
            request
                .header("content-type", "application/vnd.oci.image.manifest.v1+json")
                .body(manifest.clone()),
        )
        .unwrap();
        format!("sha256:{}", Digest::of(manifest))
    };
    let [one, two, latest] = [("1.0.0", "one"), ("1.1.0_7", "two"), ("latest", "three")]
        .map(|(tag, value)| push(tag, &config_map("a", value)));
    push("bomb", &" ".repeat(2 << 20));

    s.secret("login", json!({".dockerconfigjson": json!({"auths": {&address: {"username": "user", "password": "secret"}}}).to_string()}));
    let source = |reference: &str, more: &str| {
        s.source("files", &format!("oci: {{url: 'oci://{address}/shop', mediaType: application/x.manifests, ref: {{{reference}}}}}, {more}"));
    };
    source("", "secretRef: {name: login}");
    s.expect_reason("sources", "files", "FetchFailed", "certificate");
    source("", "certSecretRef: {name: tls}");
    s.expect_reason("sources", "files", "FetchFailed", "401");
    deliver(&s);
    let access = "secretRef: {name: login}, certSecretRef: {name: tls}";
    for (reference, revision, value) in [
        (String::new(), format!("latest@{latest}"), "three"),
        ("semver: '^1', tag: latest".into(), format!("1.1.0_7@{two}"), "two"),
        (format!("digest: '{one}', semver: '^1'"), one, "one"),
    ] {
        source(&reference, access);
        assert_eq!(expect_revision(&s, &revision)["artifact"]["revision"], revision);
        s.east.expect_value("a", value);
    }
    source("tag: bomb", access);
    s.expect_reason("sources", "files", "FetchFailed", "unpacks to more than 1 MiB");
}

pub fn package(s: &Scenario, name: &str, version: &str) {
    let templates = s.folder().join(name).join("templates");
    fs::create_dir_all(&templates).unwrap();
    fs::write(
        templates.join("../Chart.yaml"),
        format!("{{apiVersion: v2, name: {name}, version: {version}}}"),
    )
    .unwrap();
    fs::write(templates.join("a.yaml"), config_map(name, "v{{ .Chart.Version }}")).unwrap();
    s.tool("helm", &format!("package {name} --destination charts"));
    s.tool("helm", "repo index charts");
}

#[test]
fn charts_come_from_an_index_or_a_registry_and_dependencies_by_their_lock() {
    let s = Scenario::start();
    let tls = Tls::new(false);
    let (registry, address) = registry(&s, &tls);
    let web = Web::start(&s.folder(), Some(&tls), Some(BASIC));
    for (name, version) in
        [("web", "1.0.0"), ("web", "2.0.0"), ("db", "1.0.0"), ("db", "1.1.0"), ("cache", "1.0.0")]
    {
        package(&s, name, version);
    }
    let push = |file: &str| {
        s.tool("helm", &format!("push charts/{file}.tgz oci://{address}/charts --ca-file ca.crt --username user --password secret"))
    };
    push("cache-1.0.0");
    push("db-1.1.0");
    s.secret("login", json!({"username": "user", "password": "secret"}));
    let access = "secretRef: {name: login}, certSecretRef: {name: tls}, interval: 1h";
    s.source("index", &format!("helm: {{url: '{}/charts'}}, {access}", web.url));
    s.source("registry", &format!("helm: {{url: 'oci://{address}/charts'}}, {access}"));
    let dependency = |version| {
        format!("dependencies: [{{name: db, version: '{version}', repository: '{}/charts/'}}]\n", web.url)
    };
    let _git = s.repository(&[
        ("app/Chart.yaml", &format!("apiVersion: v2\nname: app\nversion: 1.0.0\n{}", dependency("1.x"))),
        ("app/Chart.lock", &dependency("1.0.0")),
    ]);
    let components = [
        component("web", "{sourceRef: {name: index}, helm: {chart: web, version: 1.x}}", ""),
        component("cache", "{sourceRef: {name: registry}, helm: {chart: cache}}", ""),
        component("app", "{sourceRef: {name: git}, helm: {chart: app}}", ""),
        component("exact", "{sourceRef: {name: registry}, helm: {chart: db, version: 1.1.0}}", "")
            .replace("NS", "NS-2"),
    ];
    s.delivery("d", &components.join(", "), "");
    for name in ["web", "cache", "db"] {
        s.east.expect_value(name, "v1.0.0");
    }
    assert_eq!(
        s.expect_compliant("d")["components"][0]["revisions"],
        json!([{"revision": "1.0.0", "clusters": 1}])
    );

    let asked = registry.log();
    assert!(asked.contains("charts/cache/tags/list") && !asked.contains("charts/db/tags/list"), "{asked}");

    let requests = web.log().len();
    let runs = s.runs("helm");
    s.reconcile("sources", "index");
    assert_eq!(web.log()[requests..], ["/charts/index.yaml 304"]);
    s.settle();
    assert_eq!(s.runs("helm"), runs);
    package(&s, "web", "1.2.0");
    package(&s, "cache", "1.0.1+7");
    push("cache-1.0.1+7");
    s.reconcile("deliveries", "d");
    s.east.expect_value("web", "v1.2.0");
    s.east.expect_value("cache", "v1.0.1+7");

    package(&s, "web", "1.3.0");
    fs::copy(s.folder().join("charts/web-2.0.0.tgz"), s.folder().join("charts/web-1.3.0.tgz")).unwrap();
    s.reconcile("deliveries", "d");
    s.expect_delivery("d", "FetchFailed", "does not have the digest that the index gives");
    s.east.expect_value("web", "v1.2.0");
}

#[test]
fn a_config_map_is_watched_and_other_namespaces_and_malformed_specs_are_refused() {
    let s = Scenario::start();
    let files = |value: &str| {
        s.put(
            "v1",
            "ConfigMap",
            "files",
            &format!(
                "data: {}",
                json!({"a.YML": format!("\u{feff}{}", config_map("a", value).replace('\n', "\r\n"))})
            ),
        )
    };
    files("one");
    s.source("files", "configMap: {name: files}, interval: 1h");
    deliver(&s);
    s.east.expect_value("a", "one");
    files("two");
    s.east.expect_value("a", "two");
    s.hub.delete(&s.own("sources", "files"));
    s.expect_delivery("d", "SourceNotFound", "there is no Source files");
    s.settle();
    s.east.expect_value("a", "two");

    let stage = "components: [{name: c, stages: [{manifests: {inline: x}}]}], clusterSelectors: [{}]";
    s.hub.object("spokesync.io/v1alpha1", "Delivery", "d", "", &format!("spec: {{{stage}}}"));
    s.hub.object("spokesync.io/v1alpha1", "Source", "s", "", "spec: {configMap: {name: files}}");
    for object in ["deliveries/NS/d", "sources/NS/s"] {
        s.hub.expect(object, "status: {conditions: [{reason: NamespaceNotServed}, {type: Stalled}]}");
    }
    for (kind, spec, cause) in [
        ("Source", "{}", "exactly one of git"),
        ("Source", "{configMap: {name: a}, interval: 1s}", "at least 5s"),
        ("Source", "{git: {url: 'file:///etc'}}", "should match"),
        (
            "Delivery",
            "{clusterSelectors: [], components: [{name: c, stages: [{}]}]}",
            "exactly one of manifests",
        ),
    ] {
        let object = format!(
            "---\n{{apiVersion: spokesync.io/v1alpha1, kind: {kind}, metadata: {{name: bad}}, spec: {spec}}}"
        );
        let error = s.hub.api.try_kubectl(&["create", "--dry-run=server", "-f", "-"], &object).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_server_that_never_answers_fails_the_fetch_at_its_timeout() {
    let s = Scenario::hub_only(&[]);
    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/repo", mute.local_addr().unwrap());
    for kind in ["git", "helm"] {
        s.source(kind, &format!("{kind}: {{url: '{url}'}}, insecure: true, timeout: 1s"));
        s.expect_reason("sources", kind, "FetchFailed", "longer than spec.timeout, 1 s");
    }
}
