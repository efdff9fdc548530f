//! The hub takes its own objects from git, and `diff` shows what a branch of that repository would do.

use serde_json::Value;
use spokesync_tests::{Repository, Web};

use crate::{commands::Transcript, gitops::config_map, scenario::Scenario};

/// A Delivery of the folder `apps/NAME` to all clusters.
fn delivery(s: &Scenario, name: &str, more: &str) -> String {
    s.hub.fill(&format!(
        "{{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {{name: {name}}}, spec: {{clusterSelectors: [{{}}], {more}
          components: [{{name: c, targetNamespace: NS, stages: [{{sourceRef: {{name: root}}, manifests: {{path: apps/{name}}}}}]}}]}}}}"
    ))
}

/// A repository with the Deliveries `a` and `b`, which the hub follows.
fn bootstrapped(s: &Scenario) -> (Repository, Web) {
    let repository = Repository::create(s.folder().join("repo"));
    let web = Web::start(&s.folder(), None, None);
    repository.commit(&[
        ("hub/a.yaml", &delivery(s, "a", "")),
        ("hub/b.yaml", &delivery(s, "b", "")),
        (
            "hub/kept.yaml",
            &delivery(s, "kept", "").replace(
                "{name: kept}",
                "{name: kept, labels: {kustomize.toolkit.fluxcd.io/prune: disabled}}",
            ),
        ),
        ("apps/kept/a.yaml", &config_map("kept", "one")),
        ("apps/a/a.yaml", &config_map("a", "one")),
        ("apps/b/b.yaml", &config_map("b", "one")),
    ]);
    let bootstrap =
        |path: &str| s.fleet.cli(&format!("bootstrap --url {}/repo --insecure --path {path}", web.url));
    let error = bootstrap("typo").unwrap_err();
    assert!(error.contains("typo"), "{error}");
    bootstrap("hub").unwrap();
    for site in s.both() {
        site.expect_value("a", "one");
        site.expect_value("b", "one");
    }
    (repository, web)
}

#[test]
fn the_root_needs_no_agent_and_prunes_while_a_cluster_is_away() {
    let mut s = Scenario::start();
    let (repository, web) = bootstrapped(&s);
    // A selector for all clusters does not mean the hub.
    assert_eq!(s.hub.get("configmaps/NS/a"), Value::Null);

    s.agents[1].stop();
    s.fleet.expect_connected("west", false);
    s.restart_hub();
    repository.commit(&[
        ("hub/b.yaml", ""),
        ("hub/c.yaml", &delivery(&s, "c", "")),
        ("apps/c/c.yaml", &config_map("c", "one")),
    ]);
    s.reconcile("sources", "root");
    s.east.expect_value("c", "one");
    s.east.expect_gone("configmaps/NS/b");
    s.expect_compliant("root");

    // The Delivery `b` waits for west, and that does not hold up the next change.
    repository.commit(&[("hub/c.yaml", "")]);
    s.reconcile("sources", "root");
    s.east.expect_gone("configmaps/NS/c");
    s.expect_compliant("root");

    // What the root stands on is not pruned, and neither is a cluster.
    let object = |kind: &str, name: &str, rest: &str| {
        format!(
            "{{apiVersion: spokesync.io/v1alpha1, kind: {kind}, metadata: {{name: {name}, labels: {{in: git}}}}, {rest}}}\n"
        )
    };
    let source = format!("spec: {{git: {{url: '{}/repo'}}, insecure: true}}", web.url);
    let own = [object("Source", "root", &source), object("WorkloadCluster", "east", "spec: {}")];
    repository.commit(&[("hub/own.yaml", &own.join("---\n"))]);
    s.reconcile("sources", "root");
    s.hub.expect("workloadclusters/east", "metadata: {labels: {in: git}}");
    repository.commit(&[("hub/own.yaml", "")]);
    s.reconcile("sources", "root");
    s.hub.expect("workloadclusters/east", "metadata: {labels: {spokesync.io/managed: left-holdsdata}}");
    s.hub.expect(&s.own("sources", "root"), "metadata: {labels: {spokesync.io/managed: left-marked}}");

    s.agents[1] = s.fleet.start_agent(s.west.api, &[]);
    s.west.expect_gone("configmaps/NS/b");
    s.hub.delete(&s.own("deliveries", "root"));
    s.hub.expect_gone(&s.own("deliveries", "root"));
    s.expect_compliant("a");
}

#[test]
fn diff_shows_what_a_branch_would_do_to_the_fleet() {
    let s = Scenario::start();
    let (repository, _web) = bootstrapped(&s);
    for (branch, files) in [
        ("protected", vec![("hub/kept.yaml", String::new())]),
        ("notes", vec![("README.md", "notes".into())]),
        (
            "next",
            vec![
                ("apps/a/a.yaml", config_map("a", "```@all")),
                ("hub/b.yaml", String::new()),
                ("hub/c.yaml", delivery(&s, "c", "")),
                ("apps/c/c.yaml", config_map("c", "one")),
            ],
        ),
        (
            "broken",
            vec![("apps/a/a.yaml", "kind: [".into()), ("hub/b.yaml", delivery(&s, "b", "priority: high,"))],
        ),
    ] {
        repository.git(&format!("switch --create {branch} trunk"));
        repository.commit(&Vec::from_iter(files.iter().map(|(path, text)| (*path, text.as_str()))));
    }
    repository.git("switch trunk");

    let mut transcript = Transcript::default();
    for line in [
        "root=notes",
        "root=protected",
        "root=next",
        "root=next -o markdown",
        "root=broken -o markdown",
        "root=typo",
        "rot=next",
        "root",
    ] {
        transcript.run(&s, &format!("diff --source {line}"));
    }
    transcript.replace(&s.fleet.namespace, "SYSTEM");
    transcript.check("diff-branch");
    s.settle();
    s.east.expect_value("b", "one");
}
