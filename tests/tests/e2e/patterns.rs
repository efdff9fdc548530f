//! The examples of what a platform team does with the kinds.

use std::process::Command;

use spokesync_tests::{Fleet, Lab, Repository, Web, eventually, repository, run};

use crate::{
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

#[test]
fn a_tenants_instance_runs_and_the_scheduled_backup_brings_it_back_untouched() {
    let lab = Lab::start(&["oslo"]);
    let empty = Lab::start(&[]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let oslo = &lab.clusters[0];
    let mut hub = fleet.start_hub(&[]);
    let _agent = fleet.join(oslo, "env=prod");
    lab.hub.apply(&["platform", "credentials", "backup"].map(example).join("---\n"));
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
    let volume = lab.folder().join("claim-spokesync-backup");
    std::fs::create_dir(&volume).unwrap();
    lab.hub.kubectl("--namespace spokesync-system create job nightly --from cronjob/spokesync-backup");
    let mut job = Kubelet::new(&lab).run(&lab.hub, "jobs/spokesync-system/nightly").remove(0);
    assert!(job.wait_for_exit().success(), "{}", job.log());
    hub.stop();

    let restored = Fleet { address: fleet.address, ..Fleet::new(&empty, "spokesync-system") };
    restored.cli(&format!("restore {}", volume.join("fleet.backup").display())).unwrap();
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
    let install =
        format!("helm install spokesync-hub deploy/charts/spokesync-hub --namespace {}", s.fleet.namespace);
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
        "spec: {template: {spec: {containers: [{image: 'registry.example.com/spokesync:0.1.0'}]}}}",
    );
    assert_eq!(upgraded["metadata"]["uid"], uid);

    s.hub.delete("fleetreports/fleet");
    let sources = "{kind: Source, stats: {running: 1, totalSize: '~Ki'}}";
    s.hub.expect(
        "fleetreports/fleet",
        &format!("status: {{reconcilers: [{{}}, {{}}, {{}}, {{}}, {sources}, {{}}, {{}}, {{}}, {{}}]}}"),
    );
}
