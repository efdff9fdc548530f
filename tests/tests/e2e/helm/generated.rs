//! A generated value is made once for each cluster, stays, and follows the inputs that it is made from.

use std::collections::BTreeSet;

use serde_json::Value;
use spokesync_tests::matches;

use super::{
    DEMANDED_PASSWORD, STAGE, UNRELATED, chart, deliver, deployment, helm_upgrade, pods, secret, wait,
};
use crate::{gitops::component, scenario::Scenario};

const EVERY_FUNCTION: &str = r#"{{- $password := .Values.password | default (randAlphaNum 20) }}
{{- $ca := genCA "ca" 365 }}
{{- $tls := genSignedCert .Values.host nil (list .Values.host) 365 $ca }}
{{- $key := genPrivateKey "ecdsa" }}
apiVersion: v1
kind: Secret
metadata: {name: all}
stringData:
  password: {{ $password }}
  login: {{ htpasswd "admin" $password | quote }}
  hash: {{ $password | bcrypt | quote }}
  url: https://{{ randAlpha 12 | lower }}:x@{{ .Values.host }}/
  ca.crt: {{ $ca.Cert | quote }}
  tls.crt: {{ $tls.Cert | quote }}
  tls.key: {{ $tls.Key | quote }}
  own.key: {{ $key | quote }}
  own.crt: {{ (genSelfSignedCertWithKey "own" (list "10.0.0.1") nil 365 $key).Cert | quote }}
  id: {{ uuidv4 }}
  number: "{{ randInt 100000 999999 }}"
  bytes: {{ randBytes 12 | quote }}
  shuffled: {{ shuffle "abcdefghijklmnop" }}
  from.tpl: {{ tpl .Values.template . }}
  digest: {{ randAscii 20 | sha256sum }}
  time: "{{ now.UnixNano }}"
---
apiVersion: v1
kind: ConfigMap
metadata: {name: client}
data: {key: {{ $password }}}
"#;

fn start() -> (Scenario, impl Sized) {
    let s = Scenario::start();
    let git = chart(
        &s,
        &[
            ("values.yaml", "{host: old.example, template: 'x{{ randNumeric 12 }}'}"),
            ("templates/all.yaml", EVERY_FUNCTION),
            ("templates/web.yaml", &deployment("all.yaml")),
            ("templates/unrelated.yaml", UNRELATED),
        ],
    );
    (s, git)
}

fn changed_keys(before: &mut Value, after: Value) -> String {
    let changed = after.as_object().unwrap().iter().filter(|(key, value)| before[key] != **value);
    let changed = Vec::from_iter(BTreeSet::from_iter(changed.map(|(key, _)| key.as_str()))).join(" ");
    *before = after;
    changed
}

#[test]
fn a_generated_value_stays_and_follows_only_the_inputs_that_it_is_made_from() {
    let (mut s, _git) = start();
    deliver(&s, "v: 1");
    let mut data = secret(&s, "all");
    let first_pods = pods(&s);
    s.east.expect_value("client", data["password"].as_str().unwrap());

    s.expect_stored(1);
    s.restart_hub();
    wait(&s, "d");
    assert_eq!(s.runs("helm"), 1.0, "only for its version");
    s.restart_agent(0);
    deliver(&s, "v: 2");
    s.reconcile("deliveries", "d");
    wait(&s, "d");
    assert_eq!((changed_keys(&mut data, secret(&s, "all")), pods(&s)), (String::new(), first_pods.clone()));

    deliver(&s, "host: new.example");
    let user = |data: &Value| data["url"].as_str().unwrap().split('@').next().unwrap().to_owned();
    assert_eq!(user(&data), user(&secret(&s, "all")));
    assert_eq!(changed_keys(&mut data, secret(&s, "all")), "tls.crt tls.key url");
    assert_ne!(pods(&s), first_pods);
    deliver(&s, "host: new.example, password: chosen");
    assert_eq!(changed_keys(&mut data, secret(&s, "all")), "hash login password");

    s.fleet.cli("reconcile delivery/d --regenerate").unwrap();
    wait(&s, "d");
    let all_but_the_password = data.as_object().unwrap().len() - 1;
    assert_eq!(changed_keys(&mut data, secret(&s, "all")).split(' ').count(), all_but_the_password);
    deliver(&s, "host: new.example, password: chosen, v: 3");
    assert_eq!(changed_keys(&mut data, secret(&s, "all")), "");
}

#[test]
fn what_helm_has_generated_is_taken_over_without_a_restart_and_still_follows_its_inputs() {
    let (s, _git) = start();
    helm_upgrade(&s, &s.east, "");
    let mut data = secret(&s, "all");
    let first_pods = pods(&s);
    deliver(&s, "");
    assert_eq!((changed_keys(&mut data, secret(&s, "all")), pods(&s)), (String::new(), first_pods.clone()));
    let status = s.expect_compliant("d");
    assert!(matches(&status, "components: [{warnings: ['~all data.digest', '~all data.time']}]"), "{status}");
    deliver(&s, "v: 2");
    assert_eq!((changed_keys(&mut data, secret(&s, "all")), pods(&s)), (String::new(), first_pods.clone()));

    // The CA's key was never stored, so another host needs another CA.
    deliver(&s, "host: new.example, password: chosen");
    assert_eq!(changed_keys(&mut data, secret(&s, "all")), "ca.crt hash login password tls.crt tls.key url");
    assert_ne!(pods(&s), first_pods);
}

#[test]
fn an_edit_that_comes_with_a_takeover_is_not_dropped() {
    let (s, _git) = start();
    helm_upgrade(&s, &s.east, "password: old");
    let mut data = secret(&s, "all");
    let first_pods = pods(&s);
    deliver(&s, "password: new, host: new.example");
    assert_eq!(changed_keys(&mut data, secret(&s, "all")), "ca.crt hash login password tls.crt tls.key url");
    assert_ne!(pods(&s), first_pods);
}

#[test]
fn a_call_in_the_default_values_is_kept_and_a_takeover_drops_no_edit_that_looks_like_a_checksum() {
    let s = Scenario::start();
    let template = "{apiVersion: v1, kind: Secret, metadata: {name: db}, stringData: {key: {{ tpl .Values.password . }} }}";
    let web = deployment("db.yaml")
        .replace("        sum:", "        commit: {{ sha1sum .Values.commit | quote }}\n        sum:");
    let values = r#"password: "{{ printf \"pw-%s\" (randAlphaNum 16) }}""#;
    let _git =
        chart(&s, &[("values.yaml", values), ("templates/db.yaml", template), ("templates/web.yaml", &web)]);
    helm_upgrade(&s, &s.east, "commit: old");
    let data = secret(&s, "db");
    let mut annotations = pods(&s)["metadata"]["annotations"].take();
    deliver(&s, "commit: new");
    assert_eq!(secret(&s, "db"), data);
    assert_eq!(changed_keys(&mut annotations, pods(&s)["metadata"]["annotations"].take()), "commit");
}

#[test]
fn values_neither_swap_nor_become_equal_when_calls_come_and_go() {
    let s = Scenario::start();
    let template = |before: &str, length: u32| {
        format!(
            r#"apiVersion: v1
kind: Secret
metadata: {{name: users}}
stringData:
  {before}
  {{{{- range .Values.users }}}}
  {{{{ . }}}}: {{{{ randAlphaNum {length} | quote }}}}
  {{{{ . }}}}.digest: {{{{ randAlphaNum 9 | sha256sum | quote }}}}
  {{{{- end }}}}
  file: |
    {{{{- range .Values.users }}}}
    {{{{ . }}}} = {{{{ randAlphaNum 16 }}}}
    {{{{- end }}}}
"#
        )
    };
    let (repository, _web) = chart(&s, &[("templates/users.yaml", &template("", 16))]);
    let mut known = std::collections::BTreeMap::new();
    let mut check = || {
        let data = secret(&s, "users");
        // Nothing is left of a digest once its key has gone.
        known.retain(|name: &String, _| !name.ends_with(".digest") || data[name].is_string());
        let lines = data["file"].as_str().unwrap().lines().filter_map(|line| line.split_once('='));
        let keys = data.as_object().unwrap().iter().filter(|(key, _)| *key != "file");
        for (name, value) in keys.map(|(key, value)| (key.as_str(), value.as_str().unwrap())).chain(lines) {
            assert_eq!(known.entry(name.to_owned()).or_insert(value.to_owned()), value, "{name}");
        }
        assert_eq!(BTreeSet::from_iter(known.values()).len(), known.len(), "{known:?}");
    };
    for users in ["b, c", "a, b, c", "c, b, a", "c, d, a", "c", "c, e", "b, c"] {
        deliver(&s, &format!("users: [{users}]"));
        check();
    }
    s.push(
        &repository,
        &[("chart/templates/users.yaml", &template("admin: {{ randAlphaNum 32 | quote }}", 32))],
    );
    s.east.expect("secrets/NS/users", "data: {admin: '~'}");
    check();
}

#[test]
fn each_cluster_has_its_own_values_and_a_chart_that_looks_up_its_password_can_get_a_new_one() {
    let s = Scenario::start();
    let guarded = r#"{{- if not (lookup "v1" "Secret" .Release.Namespace "once") }}
{apiVersion: v1, kind: Secret, metadata: {name: once}, stringData: {key: x{{ randAlpha 9 }}}}
{{- end }}"#;
    let _git = chart(
        &s,
        &[
            ("templates/db.yaml", DEMANDED_PASSWORD),
            ("templates/once.yaml", guarded),
            ("templates/a.yaml", UNRELATED),
        ],
    );
    let revise = |values: &str| {
        let component = component("c", STAGE, &format!("values: {{{values}}}"));
        s.put(
            "spokesync.io/v1alpha1",
            "Delivery",
            "d",
            &format!("spec: {{clusterSelectors: [{{}}], components: [{component}]}}"),
        );
        wait(&s, "d");
    };
    let data = || ["db", "once"].map(|name| secret(&s, name));
    revise("v: 1");
    let first = data();
    assert_ne!(s.east.get("secrets/NS/db")["data"], s.west.get("secrets/NS/db")["data"]);
    for values in ["v: 2", "v: 3"] {
        revise(values);
        assert_eq!(data(), first);
    }
    s.fleet.cli("reconcile delivery/d --regenerate").unwrap();
    wait(&s, "d");
    let second = data();
    assert!(first.iter().zip(&second).all(|(old, new)| old != new), "{first:?}");
    revise("v: 4");
    assert_eq!(data(), second);
    s.hub.delete(&s.own("deliveries", "d"));
    s.east.expect_gone("secrets/NS/once");
}

#[test]
fn a_certificate_that_expires_is_shown_and_is_renewed_without_the_password_beside_it() {
    let s = Scenario::start();
    let template = r#"{{- $stored := lookup "v1" "Secret" .Release.Namespace "tls" | dig "data" dict }}
apiVersion: v1
kind: Secret
metadata: {name: tls}
data:
  password: {{ $stored.password | default (randAlphaNum 20 | b64enc) }}
  crt: {{ $stored.crt | default ((genSelfSignedCert "a" nil nil (int .Values.days)).Cert | b64enc) }}
"#;
    let _git = chart(&s, &[("templates/tls.yaml", template)]);
    super::offer(&s, "d", "days: 0");
    s.expect_delivery("d", "CertificateExpired", "Secret/NS/tls data.crt");
    let mut data = secret(&s, "tls");
    super::offer(&s, "d", "days: 30");
    s.expect_delivery("d", "CertificateExpired", "spokesync reconcile");
    s.fleet.cli("reconcile delivery/d").unwrap();
    s.expect_compliant("d");
    assert_eq!(changed_keys(&mut data, secret(&s, "tls")), "crt");
}

#[test]
fn a_job_with_a_generated_name_runs_for_each_revision() {
    let s = Scenario::start();
    let job = "{apiVersion: batch/v1, kind: Job, metadata: {name: job-{{ randAlpha 5 | lower }} },
                spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: 'i:{{ .Values.v }}'}]}}}}";
    let _git = chart(&s, &[("templates/job.yaml", job)]);
    let jobs = |values| {
        deliver(&s, values);
        s.east.kubectl("--namespace NS get jobs --output=name")
    };
    let first = jobs("v: 1");
    s.reconcile("deliveries", "d");
    assert_eq!(jobs("v: 1"), first);
    assert!(!jobs("v: 2").contains(&first));
}
