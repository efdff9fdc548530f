//! The examples of what a platform team does with the kinds.

use std::{path::Path, process::Command};

use object_store::ObjectStoreExt;
use spokesync_tests::{
    Fleet, Lab, Repository, Web, block_on, eventually, isolated, kubernetes_path, repository, run,
};

use crate::{
    buckets::S3,
    kubelet::Kubelet,
    scenario::{Scenario, example},
};

#[test]
fn roles_credentials_and_regional_settings_reach_the_fleet() {
    let s = Scenario::start();
    for name in ["rbac", "credentials", "regions"] {
        s.hub.apply(
            &example(name).replace("spokesync-system", &s.fleet.namespace).replace("kube-system", "NS"),
        );
    }
    s.hub.kubectl("label wec east env=prod region=eu");
    s.hub.kubectl("label wec west env=prod region=us");
    s.east.expect("configmaps/NS/mirror", "data: {host: mirror.eu.example.com}");
    s.west.expect("configmaps/NS/mirror", "data: {host: mirror.us.example.com}");
    s.east.expect("secrets/NS/cloud", "data: {token: Y2hhbmdlLW1l}");
    s.hub.patch(&s.own("secrets", "cloud"), "data: {token: bmV3}");
    for site in s.both() {
        site.expect("secrets/NS/cloud", "data: {token: bmV3}");
        site.expect("clusterrolebindings/fleet-view", "subjects: [{name: developers}, {name: auditors}]");
        eventually(|| {
            site.api.try_kubectl(&["auth", "can-i", "delete", "secrets", "--as=a", "--as-group=on-call"], "")
        });
    }
    s.hub.delete(&s.own("deliveries", "access"));
    s.both().iter().for_each(|site| site.expect_gone("clusterrolebindings/fleet-cluster-admin"));
}

fn with_login<'a>(command: &'a mut Command, s3: &S3) -> &'a mut Command {
    command.envs([
        ("AWS_ACCESS_KEY_ID", "user"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
        ("AWS_ALLOW_HTTP", "true"),
    ]);
    command.env("AWS_ENDPOINT_URL", &s3.endpoint)
}

/// Runs the Job of `examples/backup.yaml`, with a new key that it writes to `key`. Returns the backup's URL.
fn back_up_by_the_example(lab: &Lab, s3: &S3, key: &Path) -> String {
    let age = |program: &str| isolated(&kubernetes_path(program));
    run(age("age-keygen").arg("--output").arg(key)).unwrap();
    let recipient = run(age("age-keygen").arg("-y").arg(key)).unwrap();
    let secret = format!("{}\n  AWS_ALLOW_HTTP: 'true'", s3.endpoint);
    let manifests = example("backup")
        .replace("AGE-PUBLIC-KEY", recipient.trim())
        .replace("https://s3.example.com", &secret);
    lab.hub.apply(&manifests.replace("ACCESS-KEY", "user").replace("SECRET-KEY", "secret"));
    lab.hub.kubectl("--namespace spokesync-system create job nightly --from cronjob/spokesync-backup");
    let mut job = Kubelet::new(lab).run(&lab.hub, "jobs/spokesync-system/nightly").remove(0);
    assert!(job.wait_for_exit().success(), "{}", job.log());

    let fleet = Fleet::new(lab, "spokesync-system");
    let backup = |flags: &str| {
        run(with_login(&mut fleet.cli_command(&format!("backup s3://backups/fleet {flags}")), s3))
    };
    let nightly = backup("--list").unwrap();
    let path = nightly.trim().strip_prefix("s3://backups/").unwrap();
    let stored = block_on(async { s3.bucket.get(&path.into()).await?.bytes().await }).unwrap();
    let copy = lab.folder().join("nightly.age");
    std::fs::write(&copy, stored).unwrap();
    let decrypted = age("age").args(["--decrypt", "--identity"]).args([key, &copy]).output().unwrap();
    assert!(decrypted.status.success() && decrypted.stdout.starts_with(b"\x1f\x8b"));

    let hub = path.rsplit('-').next().unwrap();
    for old in [format!("fleet/20200101T000000Z-{hub}"), "fleet/20200101T000000Z-otherhub.backup.age".into()]
    {
        block_on(s3.bucket.put(&old.into(), "old".into())).unwrap();
    }
    assert!(backup("").unwrap_err().contains("only when encrypted"));
    let newest = backup(&format!("--keep 1 --age-recipient {recipient}")).unwrap();
    assert_eq!(
        backup("--list").unwrap(),
        format!("{newest}s3://backups/fleet/20200101T000000Z-otherhub.backup.age\n")
    );
    newest.trim().into()
}

#[test]
fn a_tenants_instance_runs_and_the_scheduled_backup_brings_it_back_untouched() {
    let lab = Lab::start(&["oslo"]);
    let empty = Lab::start(&[]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let oslo = &lab.clusters[0];
    let mut hub = fleet.start_hub(&[]);
    let _agent = fleet.join(oslo, "env=prod");
    lab.hub.apply(&["platform", "credentials"].map(example).join("---\n"));
    lab.hub.kubectl("wait --for=condition=Ready facade/websites.platform.example.com");
    lab.hub.apply(&example("tenant"));
    let wait = |fleet: &Fleet<'_>| {
        for owner in ["website/blog --namespace team-a", "delivery/credentials", "delivery/team-a"] {
            fleet.cli(&format!("wait {owner} --timeout 60s")).unwrap();
        }
    };
    wait(&fleet);
    let ip = oslo.get("services/team-a/blog")["spec"]["clusterIP"].as_str().unwrap().to_owned();
    oslo.expect("configmaps/team-a/blog", &format!("data: {{title: Our blog, address: '{ip}:80'}}"));
    let status = format!("status: {{ip: {ip}, complianceState: Compliant}}");
    lab.hub.expect("websites/team-a/blog", &status);
    let shown = fleet.cli("render website/blog --namespace team-a --cluster oslo").unwrap();
    assert!(shown.contains("kind: Service") && !shown.contains("kind: ConfigMap"), "{shown}");
    let diff = |text: String| {
        std::fs::write(lab.folder().join("edit.yaml"), text).unwrap();
        let output =
            fleet.cli_command(&format!("diff -f {}/edit.yaml", lab.folder().display())).output().unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };
    assert_eq!(diff(example("tenant")), (Some(0), "No cluster would change.\n".into()));
    for (edit, words) in [
        (example("tenant").replace("Our blog", "News"), "may change or lose objects after stage service"),
        (example("tenant").replace("title:", "clusterSelectors: []\n  title:"), "may change or lose objects"),
        (example("platform").replace("default=80", "default=80 colour=red"), "simpleSchema.spec.port"),
        (
            example("platform")
                .replace("{{ values.port }}", "{{ values.other }}")
                .replace("website-1.0.0", "website-2.0.0")
                .replace("version: 1.0.0", "version: 2.0.0")
                .replace("      port: integer", "      other: integer | default=81\n      port: integer"),
            "port: 81",
        ),
    ] {
        let (code, text) = diff(edit);
        assert!(code == Some(1) && text.contains(words), "{text}");
    }
    let delivered = || {
        oslo.kubectl("get svc,cm,secret,role --all-namespaces --selector spokesync.io/managed --output yaml")
    };
    let before = delivered();

    let git = Repository::create(lab.folder().join("git/repo"));
    let frozen = git.commit(&[("a", "one")]);
    let web = Web::start(&lab.folder().join("git"), None, None);
    let source = "sources/spokesync-system/git";
    let at = format!("status: {{artifact: {{revision: '~{frozen}'}}}}");
    let head =
        "apiVersion: spokesync.io/v1alpha1\nkind: Source\nmetadata: {name: git, namespace: spokesync-system}";
    lab.hub.apply(&format!("{head}\nspec: {{git: {{url: '{}/repo'}}, insecure: true}}", web.url));
    lab.hub.expect(source, &at);
    fleet.cli("suspend source/git").unwrap();
    lab.hub.expect(source, "status: {conditions: [{reason: Suspended}]}");
    git.commit(&[("a", "two")]);

    // They go on serving, and so belong in a backup.
    lab.hub.delete("facades/websites.platform.example.com");
    lab.hub.delete("packages/spokesync-system/website-1.0.0");
    let s3 = S3::start(&lab, "backups");
    let key = lab.folder().join("backup.key");
    let backup = back_up_by_the_example(&lab, &s3, &key);
    let over_the_key = fleet.cli(&format!("backup {}", key.display()));
    assert!(over_the_key.unwrap_err().contains("it exists, and is not a backup"));
    hub.stop();

    let restored = Fleet { address: fleet.address, ..Fleet::new(&empty, "spokesync-system") };
    let restore =
        |flags: &str| run(with_login(&mut restored.cli_command(&format!("restore {backup} {flags}")), &s3));
    assert!(restore("").unwrap_err().contains("--age-identity"));
    restore(&format!("--age-identity {}", key.display())).unwrap();
    let _hub = restored.start_hub(&[]);
    wait(&restored);
    empty.hub.expect("websites/team-a/blog", &status);
    empty.hub.expect(source, &at);
    assert_eq!(delivered(), before);
}

#[test]
fn the_hub_takes_over_its_own_chart_and_reports_the_size_of_its_sources() {
    let mut s = Scenario::hub_only(&[]);
    s.agents.push(s.fleet.join(s.hub.api, "spokesync.io/hub=true"));
    let install = format!(
        "helm install spokesync-hub deploy/charts/spokesync-hub --set mode=host --namespace {}",
        s.fleet.namespace
    );
    crate::charts::helm(&s.hub.api.kubeconfig, &install).unwrap();
    let deployment = &s.own("deployments", "spokesync-hub");
    let uid = s.hub.get(deployment)["metadata"]["uid"].take();
    let copy = Repository::create(s.folder().join("repo"));
    let web = Web::start(&s.folder(), None, None);
    run(Command::new("cp").arg("-RL").arg(repository().join("deploy")).arg(&copy.folder)).unwrap();
    copy.commit(&[]);
    s.source("spokesync", &format!("git: {{url: '{}/repo'}}, insecure: true", web.url));
    s.hub.apply(&example("hub").replace("spokesync-system", &s.fleet.namespace));
    let upgraded = s.hub.expect(
        deployment,
        "spec: {template: {spec: {containers: [{image: 'registry.example.com/spokesync:0.2.0'}]}}}",
    );
    assert_eq!(upgraded["metadata"]["uid"], uid);

    s.hub.delete("fleetreports/fleet");
    let sources = "{kind: Source, stats: {running: 1, totalSize: '~Ki'}}";
    s.hub.expect(
        "fleetreports/fleet",
        &format!(
            "status: {{reconcilers: [{{}}, {{}}, {{}}, {{}}, {sources}, {{}}, {{}}, {{}}, {{}}, {{}}]}}"
        ),
    );
}

#[test]
fn a_delivery_of_the_hubs_chart_leaves_the_stores_kubeconfig_alone() {
    let mut s = Scenario::hub_only(&[]);
    s.agents.push(s.fleet.join(s.east.api, "side=east"));
    let copy = Repository::create(s.folder().join("repo"));
    let web = Web::start(&s.folder(), None, None);
    run(Command::new("cp").arg("-R").arg(repository().join("deploy")).arg(&copy.folder)).unwrap();
    copy.commit(&[]);
    s.source("spokesync", &format!("git: {{url: '{}/repo'}}, insecure: true", web.url));
    let stage = "{sourceRef: {name: spokesync}, helm: {chart: deploy/charts/spokesync-hub}}";
    s.delivery("d", &crate::gitops::component("hub", stage, "values: {mode: store}"), "");
    let admin = "secrets/NS/hub-admin";
    s.east.expect(admin, "{}");

    let mut prepare = spokesync_tests::product("spokesync");
    prepare.arg("store-keys").arg("--kubeconfig").arg(&s.east.api.kubeconfig).arg("--folder").arg(s.folder());
    let flags = "--namespace NS --keys-secret hub-store --admin-secret hub-admin --service a:1 --local b:1";
    run(prepare.args(s.east.fill(flags).split(' '))).unwrap();
    let kubeconfig = s.east.get(admin)["data"]["kubeconfig"].take();
    assert!(kubeconfig.is_string());
    // Drift has the agent apply the Secret again.
    s.east.patch(admin, "metadata: {labels: {spokesync.io/managed: null}}");
    let repaired = s.east.expect(admin, "metadata: {labels: {spokesync.io/managed: 'true'}}");
    assert_eq!(repaired["data"]["kubeconfig"], kubeconfig);
}
