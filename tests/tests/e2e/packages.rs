//! Packages, and upgrades through them.

use spokesync_tests::{Web, matches};

use crate::{
    gitops::{config_map, inline},
    scenario::Scenario,
};

/// Version 2 is ready once someone on the cluster says so.
const GATED: &str = "readiness: [{target: {name: db}, readyIf: \"data.key != 'v2' || 'open' in data\"}]";

fn package(s: &Scenario, name: &str, version: &str, stage: &str, more: &str) {
    let spec = format!("spec: {{family: db, version: {version}, stages: [{stage}], {more}}}");
    s.put("spokesync.io/v1alpha1", "Package", name, &spec);
}

/// The Package `vN`, whose ConfigMap `db` says so.
fn version(s: &Scenario, major: u32, more: &str) {
    let name = &format!("v{major}");
    package(s, name, &format!("{major}.0.0"), &inline(&[&config_map("db", name)]), more);
}

fn using(package: &str, more: &str) -> String {
    format!("{{name: c, targetNamespace: NS, packageRef: {{name: {package}}}, {more}}}")
}

#[test]
fn a_package_keeps_the_content_that_it_was_pinned_to_through_commits_restarts_and_deletion() {
    let mut s = Scenario::start();
    let (repository, web) = s.repository(&[("db/a.yaml", &config_map("a", "one"))]);
    let from = |path: &str| format!("{{name: files, sourceRef: {{name: git}}, manifests: {{path: {path}}}}}");
    package(&s, "v1", "1.0.0", &from("db"), "");
    package(&s, "v2", "2.0.0", &from("later"), "");
    let pinned = s.expect_reason("packages", "v1", "Pinned", "")["stages"].take();
    assert!(
        matches(&pinned, "[{name: files, revision: '~trunk@sha1:', digest: '~sha256:', valid: true}]"),
        "{pinned}"
    );
    let invalid =
        s.expect_reason("packages", "v2", "InvalidContent", "stage files: there is no later in the Source");
    assert!(matches(&invalid, "stages: [{valid: false, digest: null}]"), "{invalid}");
    // Other objects' status is written at its own pace, and may come first until then.
    spokesync_tests::eventually(|| {
        let status = s.fleet.cli("status")?;
        if status.starts_with("InvalidContent: package v2") { Ok(()) } else { Err(status) }
    });

    s.push(
        &repository,
        &[("db/a.yaml", &config_map("a", "moved")), ("later/a.yaml", &config_map("a", "two"))],
    );
    s.hub.expect(&s.own("packages", "v1"), "status: {availableUpgrades: [v2]}");
    s.restart_hub();
    s.delivery("d", &using("v1", ""), "");
    let status = s.expect_compliant("d");
    assert!(
        matches(&status, "components: [{availableUpgrades: [v2], revisions: [{revision: 1.0.0}]}]"),
        "{status}"
    );
    s.east.expect_value("a", "one");
    assert!(s.fleet.cli("render delivery/d --cluster east").unwrap().contains("key: one"));
    assert!(s.fleet.cli("explain delivery/d").unwrap().contains("Component c: Package v1"));
    assert!(s.fleet.cli("explain source/git").unwrap().contains("used by Package v1, Package v2"));

    drop(web);
    s.restart_hub();
    let lost = s.expect_reason("packages", "v1", "ArtifactUnavailable", "Source git");
    assert_eq!(lost["stages"][0]["digest"], pinned[0]["digest"]);
    s.expect_delivery("d", "ArtifactUnavailable", "Package v1");
    let web = Web::start(&s.folder(), None, None);
    s.source("git", &format!("git: {{url: '{}/repo'}}, insecure: true", web.url));
    s.expect_compliant("d");

    s.hub.delete(&s.own("packages", "v1"));
    s.expect_reason("packages", "v1", "InUse", "Delivery d names it");
    s.agents[0].stop();
    s.delivery("d", &using("v2", ""), "");
    s.expect_reason("packages", "v1", "InUse", "cluster east may have it");
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.hub.expect_gone(&s.own("packages", "v1"));
    s.east.expect_value("a", "two");
}

#[test]
fn a_chart_is_pinned_by_its_digest_and_a_package_that_makes_no_sense_says_why() {
    let mut s = Scenario::start();
    crate::sources::package(&s, "web", "1.0.0");
    let web = Web::start(&s.folder(), None, None);
    s.source("index", &format!("helm: {{url: '{}/charts'}}, insecure: true", web.url));
    let chart =
        |version: &str| format!("{{sourceRef: {{name: index}}, helm: {{chart: web, version: {version}}}}}");
    package(&s, "web", "1.0.0", &chart("1.0.0"), "values: {a: {b: 1}}");
    s.delivery("d", &using("web", ""), "");
    s.east.expect_value("web", "v1.0.0");
    for change in ["description: new", "values: {a: {b: 2}}"] {
        let patch =
            serde_saphyr::from_str::<serde_json::Value>(&format!("spec: {{{change}}}")).unwrap().to_string();
        let arguments =
            ["patch", "package/web", "--namespace", &s.fleet.namespace, "--type=merge", "--patch", &patch];
        assert!(s.hub.api.try_kubectl(&arguments, "").unwrap_err().contains("a Package cannot be changed"));
    }

    let plain = inline(&[&config_map("a", "one")]);
    for (index, (version, stage, more, reason, words)) in [
        ("1.0.0", plain.as_str(), "", "DuplicateVersion", "Package web is older"),
        ("'2.0'", &plain, "", "InvalidSpec", "version: \"2.0\""),
        ("3.0.0", &plain, "upgradesFrom: old", "InvalidSpec", "upgradesFrom"),
        ("4.0.0", &chart("1.x"), "", "InvalidSpec", "needs an exact version"),
        ("5.0.0", &chart("9.0.0"), "", "FetchFailed", "has no version"),
        ("6.0.0", "{jinja: {inline: '{% if'}}", "", "InvalidContent", "inline:1: syntax error"),
        ("7.0.0", "{sourceRef: {name: none}, kustomize: {}}", "", "SourceNotFound", "Source none"),
        (
            "8.0.0",
            &plain,
            "requiredAPIs: [v1/Pod, apps/v1, Certificate]",
            "InvalidSpec",
            "\"Certificate\" is not",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        package(&s, &format!("bad{index}"), version, stage, more);
        s.expect_reason("packages", &format!("bad{index}"), reason, words);
    }
    for (name, reason) in [("bad1", "InvalidSpec"), ("none", "PackageNotFound")] {
        s.delivery("d", &using(name, ""), "");
        s.expect_delivery("d", reason, &format!("Package {name}"));
    }

    // The same version, with other content.
    std::fs::write(s.folder().join("web/values.yaml"), "changed: true").unwrap();
    s.tool("helm", "package web --destination charts");
    s.tool("helm", "repo index charts");
    s.restart_hub();
    s.expect_reason("packages", "web", "ArtifactUnavailable", "it no longer has the content that 1.0.0 had");
    s.settle();
    s.expect_deeds(&["created web"]);
}

#[test]
fn each_cluster_is_upgraded_from_what_was_last_ready_there_one_ready_hop_at_a_time() {
    let mut s = Scenario::start();
    let deliver = |s: &Scenario, package: &str, more: &str| {
        let app = format!(
            "{{name: app, dependsOn: [c], targetNamespace: NS, stages: [{}]}}",
            inline(&[&config_map("app", package)])
        );
        s.delivery("d", &format!("{}, {app}", using(package, more)), "");
    };
    version(&s, 1, "");
    version(&s, 3, "upgradesFrom: 2.x");
    deliver(&s, "v1", "");
    s.expect_compliant("d");
    deliver(&s, "v3", "");
    s.expect_delivery("d", "NoUpgradePath", "it has db 1.0.0");

    version(&s, 2, &format!("upgradesFrom: 1.x, {GATED}"));
    s.east.expect_value("db", "v2");
    s.hub.patch(&s.own("deliveries", "d"), "spec: {clusterSelectors: [{}]}");
    s.west.expect_value("app", "v3");
    s.restart_agent(0);
    s.restart_hub();
    s.settle();
    let skew = "[{revisions: [{revision: 2.0.0, clusters: 1}, {revision: 3.0.0, clusters: 1}]}, {}]";
    s.hub.expect(
        &s.own("deliveries", "d"),
        &format!("status: {{complianceState: Pending, components: {skew}}}"),
    );
    s.expect_delivery("d", "NotCurrent", "at version 2.0.0, on its way to 3.0.0");
    s.east.expect_value("app", "v1");
    s.east.patch("configmaps/NS/db", "data: {open: x}");
    s.expect_compliant("d");
    s.expect_deeds(&["updated db", "updated app"]);

    version(&s, 4, "requiredAPIs: [example.com/v1/Gear]");
    deliver(&s, "v4", "");
    s.expect_delivery("d", "Incompatible", "Package v4 needs example.com/v1/Gear");
    version(&s, 5, "kubernetesVersion: '<1.20'");
    deliver(&s, "v5", "");
    s.expect_delivery("d", "Incompatible", "Package v5 needs Kubernetes <1.20");
    deliver(&s, "v2", "");
    s.expect_delivery("d", "NoUpgradePath", "it has db 3.0.0");
    s.east.expect_value("db", "v3");
    deliver(&s, "v2", "upgradePolicy: Direct");
    s.east.expect_value("db", "v2");
}

#[test]
fn an_upgrade_that_is_rolled_back_at_its_second_hop_stays_back_and_starts_again_from_the_first() {
    let s = Scenario::start();
    let d = &s.own("deliveries", "d");
    version(&s, 0, "");
    version(&s, 1, "upgradesFrom: 0.x");
    version(&s, 2, &format!("upgradesFrom: 1.x, {GATED}"));
    s.delivery("d", &using("v0", ""), "rollout: {onFailure: Rollback}");
    s.hub.expect(d, "status: {rollout: {state: Complete}}");
    s.delivery("d", &using("v2", ""), "rollout: {onFailure: Rollback}");
    s.east.expect_value("db", "v2");
    s.hub.patch(d, "spec: {rollout: {progressDeadline: 1s}}");
    s.expect_delivery("d", "RolledBack", "rolled back: east");
    s.hub.patch(d, "spec: {rollout: {progressDeadline: 1h}}");
    s.east.expect_value("db", "v0");
    s.settle();
    s.hub.expect(d, "status: {rollout: {state: RolledBack}, components: [{revisions: [{revision: 0.0.0}]}]}");
    assert_eq!(s.deeds().len(), 4, "{:?}", s.deeds());
    s.fleet.cli("rollout retry delivery/d").unwrap();
    s.east.expect_value("db", "v2");
    s.settle();
    assert_eq!(s.deeds().len(), 6, "{:?}", s.deeds());
}

#[test]
fn the_example_of_packages_layers_its_values_over_theirs() {
    let s = Scenario::start();
    s.example("packages");
    s.east.expect("configmaps/NS/greeter", "data: {text: 'hei, world'}");
}
