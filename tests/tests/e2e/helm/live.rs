//! `diff --live` and `render --live` for charts.

use spokesync_tests::matches;

use super::{DEMANDED_PASSWORD, STAGE, chart, deliver, deployment, helm_upgrade, secret};
use crate::{gitops::component, looking::Said, scenario::Scenario};

/// On a machine that has no helm, git or kustomize.
fn without_programs(s: &Scenario, line: &str) -> Said {
    let mut command = s.fleet.cli_command(line);
    command.current_dir(s.folder()).env("PATH", "/nonexistent");
    Said::by(command)
}

#[test]
fn a_takeover_from_helm_is_foretold_with_the_clusters_own_password_and_without_helm() {
    let s = Scenario::start();
    let _served = chart(
        &s,
        &[("templates/db.yaml", DEMANDED_PASSWORD), ("templates/web.yaml", &deployment("db.yaml"))],
    );
    helm_upgrade(&s, &s.east, "debug: true");
    let password = s.east.get("secrets/NS/db")["data"]["password"].as_str().unwrap().to_owned();
    s.propose(&component("c", STAGE, "wait: false"), "");
    let said = without_programs(&s, "diff -f d.yaml --live --cluster east -o json");
    let changes = &said.json()["groups"][0]["changes"];
    assert!(
        matches(changes, "[{effect: adopt, diff: '~DEBUG'}, {effect: adopt, object: '~Secret'}]"),
        "{said:#?}"
    );
    assert!(
        !said.out.contains(&password) && !said.out.contains("sum:") && !said.out.contains("password:"),
        "{changes:#}"
    );

    let before = secret(&s, "db");
    deliver(&s, "");
    assert_eq!(secret(&s, "db"), before);
    s.east.expect("deployments/NS/web", "spec: {template: {spec: {containers: [{env: [{name: ALWAYS}]}]}}}");
    assert_eq!(without_programs(&s, "diff delivery/d --live").ok(), "No cluster would change.\n");
    let rendered = without_programs(&s, "render delivery/d --cluster east --live").ok();
    assert!(
        rendered.contains("kind: Secret") && rendered.contains("ALWAYS") && !rendered.contains(&password),
        "{rendered}"
    );
}
