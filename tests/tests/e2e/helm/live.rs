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

#[test]
fn a_field_that_must_make_way_does_not_hide_the_rest_of_a_takeover_nor_show_the_live_password() {
    let s = Scenario::start();
    let web = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}
spec:
  replicas: {{ .Values.replicas | default 1 }}
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: web, ports: [{name: http, containerPort: {{ .Values.port | default 80 }} }]}]}";
    let config = "{{- $password := .Values.password | default \"the-default-one\" }}
apiVersion: v1\nkind: Secret\nmetadata: {name: db}\nstringData: {password: {{ $password }} }\n---
apiVersion: v1\nkind: ConfigMap\nmetadata: {name: db}\ndata: {dsn: 'pg://u:{{ $password }}@db'}";
    let service = "apiVersion: v1\nkind: Service\nmetadata: {name: web}
spec: {ports: [{name: http, port: {{ .Values.port | default 80 }} }]}";
    let _served = chart(
        &s,
        &[("templates/web.yaml", web), ("templates/db.yaml", config), ("templates/svc.yaml", service)],
    );
    helm_upgrade(&s, &s.east, "replicas: 3, port: 9898, password: set-by-hand-once");
    s.propose(&component("c", STAGE, "wait: false"), "");
    let text = s.say("diff -f d.yaml --live --cluster east").out;
    for words in [
        "would be removed first",
        "-  replicas: 3",
        "+  replicas: 1",
        " port: 80",
        "+  dsn: pg://u:(masked, new)@db",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    assert!(!text.contains("set-by-hand-once") && !text.contains("the-default-one"), "{text}");
    deliver(&s, "");
    s.east.expect("deployments/NS/web", "spec: {replicas: 1}");
}

#[test]
fn a_value_from_a_secret_shows_nowhere_however_a_chart_spells_it_and_after_it_has_dropped_it() {
    const VALUE: &str = "S3cr&t/P@ssword";
    let s = Scenario::start();
    let _controllers = s.fleet.lab.run_controllers(s.east.api, "deployment");
    let web = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: web, env: [{name: A, value: '{{ .Values.pw }}'}, {name: B, value: '{{ .Values.pw | default 0 | toString | upper }}'}]}]}";
    let url = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: url}\ndata: {url: 'pg://u:{{ .Values.pw | urlquery }}@db'}";
    let _served = chart(&s, &[("templates/web.yaml", web), ("templates/url.yaml", url)]);
    s.secret("values", serde_json::json!({"values.yaml": format!("pw: '{VALUE}'")}));
    s.delivery("d", &component("c", STAGE, "wait: false, valuesFrom: [{kind: Secret, name: values}]"), "");
    s.expect_compliant("d");
    let about = "involvedObject: {apiVersion: apps/v1, kind: Deployment, name: web, namespace: NS}";
    s.east.object("v1", "Event", "e", "", &format!("{about}, message: 'bad {VALUE}'"));
    let expect_no_value = |line: &str, shown: &str| {
        let text = s.say(&format!("{line} --cluster east")).ok();
        assert!(text.contains(shown) && !text.to_lowercase().contains("s3cr"), "{line}: {text}");
    };
    expect_no_value("events -n NS", "bad (masked)");
    expect_no_value("get deploy,cm -n NS -o yaml", "maxSurge: 25%");
    expect_no_value("render delivery/d --live", "image: web");

    deliver(&s, "pw: plain");
    s.east.expect("deployments/NS/web", "status: {observedGeneration: 2}");
    assert!(s.east.kubectl("get replicasets -n NS -o yaml").contains(VALUE));
    expect_no_value("get replicasets -n NS -o yaml", "image: web");
}
