//! One Delivery whose paths, versions and names differ by cluster.

use std::{fs, os::unix::fs::symlink};

use spokesync_tests::{Web, eventually};

use crate::{
    gitops::{component, config_map},
    scenario::Scenario,
};

fn deliver_to_both(s: &Scenario, component: &str, more: &str) {
    let spec = format!("spec: {{clusterSelectors: [{{}}], components: [{component}], {more}}}");
    s.put("spokesync.io/v1alpha1", "Delivery", "d", &spec);
}

/// Waits until `explain` has these words for the Delivery on a cluster.
#[track_caller]
fn expect_explained(s: &Scenario, cluster: &str, words: &str) {
    eventually(|| {
        let text =
            s.fleet.cli(&format!("explain delivery/d --cluster {cluster}")).unwrap_or_else(|error| error);
        text.contains(words).then_some(()).ok_or(text)
    });
}

#[test]
fn each_cluster_gets_its_own_folder_and_one_that_has_none_fails_alone() {
    let s = Scenario::start();
    let (repository, _web) = s.repository(&[
        ("base/kustomization.yaml", "resources: [common.yaml]"),
        ("base/common.yaml", &config_map("common", "one")),
        ("teams/red/kustomization.yaml", "resources: [../../base, a.yaml]"),
        ("teams/red/a.yaml", &config_map("a", "red")),
        ("teams/blue/a.yaml", &config_map("a", "blue")),
        ("private/a.yaml", &config_map("a", "private")),
    ]);
    s.hub.kubectl("annotate wec east team=red");
    let component = |path: &str| {
        format!(
            "{{name: c, targetNamespace: NS, stages: [{{sourceRef: {{name: git}}, kustomize: {{path: '{path}'}}}}]}}"
        )
    };
    deliver_to_both(&s, &component("teams/{{ cluster.annotations.team }}"), "");
    s.east.expect_value("a", "red");
    expect_explained(&s, "west", "cluster.annotations.team");
    s.hub.kubectl("annotate wec west team=blue");
    s.west.expect_value("a", "blue");
    s.expect_compliant("d");

    let builds_for = |files: &[(&str, &str)]| {
        let before = s.runs("kustomize");
        s.push(&repository, files);
        s.settle();
        s.runs("kustomize") - before
    };
    assert_eq!(builds_for(&[("README.md", "notes")]), 0.0);
    assert_eq!(builds_for(&[("base/common.yaml", &config_map("common", "two"))]), 1.0);
    s.east.expect_value("common", "two");

    for (team, cause) in [("../private", "lead elsewhere"), ("green", "teams/green"), ("", "a name is empty")]
    {
        s.hub.kubectl(&format!("annotate --overwrite wec west team={team}"));
        expect_explained(&s, "west", cause);
    }
    s.push(&repository, &[("teams/red/a.yaml", &config_map("a", "crimson"))]);
    s.east.expect_value("a", "crimson");
    s.settle();
    s.west.expect_value("a", "blue");

    deliver_to_both(&s, &component("{% for a in cluster.name %}{% endfor %}"), "");
    s.expect_delivery("d", "InvalidSpec", "the only statement");
}

#[test]
fn a_chart_takes_its_version_from_a_label_and_its_values_from_git_and_a_new_label_is_rolled_out() {
    let s = Scenario::start();
    let chart = s.folder().join("web");
    fs::create_dir_all(chart.join("templates")).unwrap();
    let value = "{{ .Release.Name }}-{{ .Chart.Version }}-{{ .Values.size }}";
    fs::write(chart.join("templates/a.yaml"), config_map("a", value)).unwrap();
    for version in ["1.0.0", "2.0.0"] {
        fs::write(chart.join("Chart.yaml"), format!("{{apiVersion: v2, name: web, version: {version}}}"))
            .unwrap();
        s.tool("helm", "package web --destination charts");
    }
    s.tool("helm", "repo index charts");
    let web = Web::start(&s.folder(), None, None);
    s.source("charts", &format!("helm: {{url: '{}/charts'}}, insecure: true", web.url));
    let (repository, _git) =
        s.repository(&[("values/all.yaml", "size: small"), ("values/west.yaml", "size: large")]);
    s.hub.kubectl("label wec east web=1.0.0");
    s.hub.kubectl("label wec west web=2.0.0");
    let component =
        "{name: c, targetNamespace: 'NS-{{ cluster.name }}', stages: [{sourceRef: {name: charts}, helm: {
        chart: web, version: '{{ cluster.labels.web }}', releaseName: 'web-{{ cluster.name }}', valuesFiles: [
          {path: values/all.yaml, sourceRef: {name: git}},
          {path: 'values/{{ cluster.name }}.yaml', sourceRef: {name: git}, optional: true}]}}]}";
    deliver_to_both(&s, component, "rollout: {maxUnavailable: 1}");
    let expect_east =
        |value: &str| s.east.expect("configmaps/NS-east/a", &format!("data: {{key: web-east-{value}}}"));
    expect_east("1.0.0-small");
    s.west.expect("configmaps/NS-west/a", "data: {key: web-west-2.0.0-large}");
    s.expect_compliant("d");

    s.push(&repository, &[("values/east.yaml", "size: medium")]);
    expect_east("1.0.0-medium");
    s.expect_compliant("d");

    s.fleet.cli("rollout pause delivery/d").unwrap();
    s.hub.kubectl("label --overwrite wec east web=2.0.0");
    s.settle();
    expect_east("1.0.0-medium");
    s.fleet.cli("rollout resume delivery/d").unwrap();
    expect_east("2.0.0-medium");

    // The repository drops the version that west has, and east goes on to a new one.
    fs::remove_file(s.folder().join("charts/web-2.0.0.tgz")).unwrap();
    fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: web, version: 2.1.0}").unwrap();
    s.tool("helm", "package web --destination charts");
    s.tool("helm", "repo index charts");
    s.hub.kubectl("label --overwrite wec east web=2.1.0");
    expect_east("2.1.0-medium");
    s.expect_delivery("d", "FetchFailed", "no version in the range \"2.0.0\"");
    s.expect_reason("sources", "charts", "Fetched", "");

    s.hub.kubectl("label --overwrite wec west web=3.0.0");
    expect_explained(&s, "west", "3.0.0");
    s.push(&repository, &[("values/all.yaml", "")]);
    expect_explained(&s, "east", "values/all.yaml");
    s.settle();
    expect_east("2.1.0-medium");
    s.west.expect("configmaps/NS-west/a", "data: {key: web-west-2.0.0-large}");
}

#[test]
fn a_linked_folder_and_the_settings_of_a_stage_build_what_kustomize_builds() {
    let s = Scenario::start();
    let pod =
        "{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {containers: [{name: c, image: 'web:1'}]}}";
    let component_file =
        "{apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component, resources: [a.yaml]}";
    let (repository, _web) = s.repository(&[
        (
            "profiles/small/kustomization.yaml",
            "{resources: [../base], namePrefix: old-, commonAnnotations: {from: small}}",
        ),
        ("profiles/base/kustomization.yaml", "resources: [a.yaml, p.yaml]"),
        ("profiles/base/a.yaml", &config_map("a", "profile")),
        ("profiles/base/p.yaml", pod),
        ("profiles/backup/kustomization.yaml", component_file),
        ("profiles/backup/a.yaml", &config_map("backup", "one")),
        ("clusters/base/kustomization.yaml", "resources: [a.yaml]"),
        ("clusters/base/a.yaml", &config_map("a", "wrong")),
        ("clusters/west/kustomization.yaml", "resources: [../east]"),
    ]);
    symlink("../profiles/small", repository.folder.join("clusters/east")).unwrap();
    s.push(&repository, &[]);
    s.east.kubectl("create namespace NS");
    s.east.kubectl("--namespace NS create serviceaccount default");
    let settings = "components: [../backup], namePrefix: new-, images: [{name: web, newTag: '2'}]";
    let stage = format!(
        "{{sourceRef: {{name: git}}, kustomize: {{path: 'clusters/{{{{ cluster.name }}}}', {settings}}}}}"
    );
    deliver_to_both(&s, &component("c", &stage, "wait: false"), "");
    s.east.expect_value("new-a", "profile");
    s.east.expect("configmaps/NS/new-backup", "metadata: {annotations: {from: small}}");
    s.east.expect("pods/NS/new-p", "spec: {containers: [{image: 'web:2'}]}");
    for (path, name) in [("profiles/base/a.yaml", "a"), ("profiles/backup/a.yaml", "backup")] {
        s.push(&repository, &[(path, &config_map(name, "two"))]);
        s.east.expect_value(&format!("new-{name}"), "two");
    }
    s.push(&repository, &[("clusters/backup/kustomization.yaml", &component_file.replace("a.yaml", ""))]);
    expect_explained(&s, "west", "leads out of a linked folder");
}
