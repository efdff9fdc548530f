//! What a chart sees of its cluster, and how its release passes from one owner to the next.

use super::{
    DEMANDED_PASSWORD, STAGE, UNRELATED, chart, deliver, deployment, helm, helm_upgrade, hook, offer, pods,
    secret, wait,
};
use crate::{
    gitops::{component, config_map, inline},
    rendering::{WIDGETS, finish},
    scenario::Scenario,
    tenants,
};

fn hooks() -> String {
    ["pre-install", "pre-upgrade", "pre-delete"].map(|event| hook(event, event, "")).concat()
}

fn hooks_that_ran(s: &Scenario) -> Vec<String> {
    s.deeds().iter().filter_map(|deed| deed.strip_prefix("created pre-")).map(String::from).collect()
}

#[test]
fn a_release_of_helms_is_upgraded_and_its_record_can_do_no_more_harm() {
    let s = Scenario::start();
    let job = "{apiVersion: batch/v1, kind: Job, metadata: {name: migrate, annotations: {helm.sh/hook: post-upgrade}},
                spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}}";
    let optional = format!(
        "{{{{ if .Values.debug }}}}\n{}---\n{}{{{{ end }}}}",
        config_map("debug", "x"),
        config_map("kept, annotations: {helm.sh/resource-policy: keep}", "x")
    );
    let _git = chart(
        &s,
        &[
            ("templates/db.yaml", DEMANDED_PASSWORD),
            ("templates/web.yaml", &deployment("db.yaml")),
            ("templates/optional.yaml", &optional),
            ("templates/hooks.yaml", &hooks()),
            ("templates/job.yaml", job),
            ("templates/revision.yaml", &config_map("revision", "r{{ .Release.Revision }}")),
        ],
    );
    helm_upgrade(&s, &s.east, "debug: true");
    std::thread::scope(|scope| {
        scope.spawn(|| finish(&s, "migrate", true));
        helm_upgrade(&s, &s.east, "debug: true");
    });
    let password = secret(&s, "db");

    offer(&s, "d", "");
    finish(&s, "migrate", true);
    wait(&s, "d");
    assert_eq!((secret(&s, "db"), hooks_that_ran(&s)), (password, vec!["upgrade".into()]));
    s.east.expect_value("revision", "r3");
    s.east.expect_gone("configmaps/NS/debug");
    assert_eq!(pods(&s)["spec"]["containers"][0]["env"].as_array().unwrap().len(), 1);
    assert!(helm(&s, &s.east, "uninstall shop --ignore-not-found", "").contains("uninstalled"));
    assert_eq!(helm(&s, &s.east, "list --short", ""), "");
    s.east.expect("secrets/NS/db", "metadata: {annotations: {spokesync.io/created-as: '~'}}");
    assert!(!s.deeds().contains(&"created db".into()));

    s.hub.delete(&s.own("deliveries", "d"));
    s.hub.expect_gone(&s.own("deliveries", "d"));
    assert_eq!(
        s.east.kubectl("--namespace NS get configmaps,secrets,deployments,jobs --output=name"),
        "configmap/kept\n"
    );
}

#[test]
fn a_release_of_fluxs_is_found_where_its_record_is_and_its_helm_release_is_suspended() {
    let mut s = Scenario::start();
    let labelled = config_map(
        "a, labels: {helm.toolkit.fluxcd.io/name: shop, helm.toolkit.fluxcd.io/namespace: NS-flux}",
        "r{{ .Release.Revision }}",
    );
    let _git = chart(&s, &[("templates/a.yaml", &labelled), ("templates/hooks.yaml", &hooks())]);
    helm_upgrade(&s, &s.east, "");
    s.east.kubectl("create namespace NS-flux");
    let record = "secrets/NS/sh.helm.release.v1.shop.v1";
    let mut moved = s.east.get(record);
    moved["metadata"] = serde_json::json!({"name": moved["metadata"]["name"], "namespace": s.east.fill("NS-flux"), "labels": moved["metadata"]["labels"]});
    s.east.api.apply(&moved.to_string());
    s.east.delete(record);
    let crd = WIDGETS
        .replace("NS.test", "helm.toolkit.fluxcd.io")
        .replace("widgets", "helmreleases")
        .replace("Widget", "HelmRelease");
    s.east.apply(&crd.replace("name: v1,", "name: v2,"));
    let release = "---\n{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {name: shop, namespace: NS-flux}, spec: {targetNamespace: NS, releaseName: shop}}";
    spokesync_tests::eventually(|| s.east.api.try_kubectl(&["apply", "--filename=-"], &s.east.fill(release)));
    s.restart_agent(0);
    s.settle();

    deliver(&s, "");
    s.east.expect_value("a", "r2");
    assert_eq!(hooks_that_ran(&s), ["upgrade"]);
    s.east.expect(
        "helmreleases/NS-flux/shop",
        "{metadata: {deletionTimestamp: null}, spec: {suspend: true, releaseName: shop}}",
    );
    s.east.expect("secrets/NS-flux/sh.helm.release.v1.shop.v1", "metadata: {labels: {owner: spokesync}}");
}

#[test]
fn a_release_is_upgraded_when_it_passes_to_another_component_or_comes_back_from_orphan() {
    let s = Scenario::start();
    let password =
        "{apiVersion: v1, kind: Secret, metadata: {name: db}, stringData: {password: x{{ randAlpha 20 }} }}";
    let (_repository, web) =
        chart(&s, &[("templates/db.yaml", password), ("templates/hooks.yaml", &hooks())]);
    deliver(&s, "");
    let first = secret(&s, "db");

    // The new version has no delete hook of that name, so only the release shows that nothing is uninstalled.
    s.source("other", &format!("git: {{url: '{}/repo'}}, insecure: true, ignore: hooks.yaml", web.url));
    s.delivery("d", &component("renamed", &STAGE.replace("git", "other"), ""), "");
    wait(&s, "d");
    s.delivery("d", &component("c", STAGE, ""), "deletionPolicy: Orphan");
    wait(&s, "d");
    assert_eq!(hooks_that_ran(&s), ["install", "upgrade"]);

    s.hub.delete(&s.own("deliveries", "d"));
    s.hub.expect_gone(&s.own("deliveries", "d"));
    s.east.delete("configmaps/NS/pre-upgrade");
    offer(&s, "e", "");
    wait(&s, "e");
    assert_eq!(
        (secret(&s, "db"), hooks_that_ran(&s)),
        (first, ["install", "upgrade", "upgrade"].map(String::from).into())
    );
}

#[test]
fn two_charts_under_one_name_are_two_releases() {
    let s = Scenario::start();
    let (repository, _web) = chart(&s, &[("templates/a.yaml", UNRELATED)]);
    let other = [
        ("other/Chart.yaml", "{apiVersion: v2, name: other, version: 1.0.0}"),
        ("other/templates/h.yaml", &hooks()),
        ("other/templates/b.yaml", &config_map("b", "x")),
    ];
    s.push(&repository, &other);
    deliver(&s, "");
    s.delivery("e", &component("c", &STAGE.replace("chart: chart", "chart: other"), ""), "");
    wait(&s, "e");
    s.hub.delete(&s.own("deliveries", "e"));
    s.hub.expect_gone(&s.own("deliveries", "e"));
    assert_eq!(hooks_that_ran(&s), ["install", "delete"]);
}

const COPY: &str = r#"{{- $found := lookup "v1" "Secret" .Release.Namespace "source" | dig "data" "key" "" | b64dec | required "there is no source" }}
{{- if .Values.fail }}{{ fail $found }}{{ end }}
{apiVersion: v1, kind: ConfigMap, metadata: {name: copy}, data: {key: {{ $found }} }}"#;

#[test]
fn a_lookup_sees_what_came_before_it_is_read_again_only_when_asked_and_is_never_quoted() {
    let mut s = Scenario::start();
    let _git = chart(&s, &[("templates/copy.yaml", COPY)]);
    let source =
        inline(&["{apiVersion: v1, kind: Secret, metadata: {name: source}, stringData: {key: first}}\n"]);
    let revise = |s: &Scenario, values: &str| {
        let components = [
            component("base", &source, "createOnly: true"),
            component("c", STAGE, &format!("dependsOn: [base], values: {{{values}}}")),
        ];
        s.delivery("d", &components.join(", "), "");
    };
    revise(&s, "");
    s.east.expect_value("copy", "first");
    s.east.patch("secrets/NS/source", "stringData: {key: second}");
    s.expect_stored(2);
    s.restart_hub();
    wait(&s, "d");
    s.east.expect_value("copy", "first");
    s.reconcile("deliveries", "d");
    s.east.expect_value("copy", "second");

    s.agents[0].stop();
    s.east.patch("secrets/NS/source", "stringData: {key: hunter2}");
    revise(&s, "fail: true");
    s.hub.expect(
        "workloadclusters/east",
        "status: {units: [{message: '~once the cluster is connected'}, {}]}",
    );
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    let status = s.expect_delivery("d", "RenderFailed", "templates/copy.yaml:2");
    assert!(!format!("{status}{}{}", s.hub_process.log(), s.agents[0].log()).contains("hunter2"), "{status}");

    s.hub.delete(&s.own("deliveries", "d"));
    s.east.expect_gone("secrets/NS/source");
    s.delivery("e", &component("c", &format!("{source}, {STAGE}"), ""), "");
    s.east.expect_value("copy", "first");
}

#[test]
fn a_tenants_chart_looks_up_only_what_the_tenant_may_read_and_gets_no_record_of_anothers() {
    let s = tenants::start(&["--tenant-source-allow=127.0.0.0/8"]);
    let generated = "{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Values.name }} }, data: {key: x{{ randAlpha 20 }} }}";
    let (_repository, web) = chart(
        &s,
        &[
            ("templates/a.yaml", generated),
            ("templates/b.yaml", &format!("{{{{ if .Values.copy }}}}{COPY}{{{{ end }}}}")),
        ],
    );
    deliver(&s, "name: systems");
    s.east.object("v1", "Secret", "source", "", "stringData: {key: hidden}");
    tenants::git_source(&s, &web);
    let revise = |values: &str| {
        tenants::deliver(&s, "t", &component("c", STAGE, &format!("values: {{{values}}}")), "")
    };
    revise("name: tenants");
    s.hub.expect_reason("deliveries/NS/t", "Compliant", "");
    let [systems, tenants] =
        ["systems", "tenants"].map(|name| s.east.get(&format!("configmaps/NS/{name}"))["data"].take());
    assert_ne!(systems, tenants);
    // Nor does another owner get the tenant's.
    s.hub.delete(&s.own("deliveries", "d"));
    s.hub.expect_gone(&s.own("deliveries", "d"));
    offer(&s, "e", "name: successor");
    assert_ne!(s.east.expect("configmaps/NS/successor", "{}")["data"], tenants);
    revise("name: tenants, copy: true");
    s.hub.expect_reason("deliveries/NS/t", "LookupFailed", "cannot read Secret NS/source");
    assert_eq!(s.east.get("configmaps/NS/tenants")["data"], tenants);
}

#[test]
fn a_release_that_waits_for_a_rollout_is_not_uninstalled_meanwhile_and_reads_the_cluster_at_its_turn() {
    let s = Scenario::start();
    let _git = chart(
        &s,
        &[
            ("templates/db.yaml", DEMANDED_PASSWORD),
            ("templates/a.yaml", UNRELATED),
            ("templates/hooks.yaml", &hooks()),
        ],
    );
    deliver(&s, "v: 1");
    s.west.kubectl("create namespace NS");
    let revise = |values: &str| {
        // West comes first, and is never ready.
        let never = "readiness: [{target: {name: unrelated}, readyIf: \"!('stall' in metadata.labels)\"}]";
        let component = component("c", STAGE, &format!("{never}, values: {{{values}}}"));
        let rollout = "rollout: {steps: [{name: canary, clusterSelectors: [{matchLabels: {side: west}}]}], minReadyDuration: 0s}";
        s.put(
            "spokesync.io/v1alpha1",
            "Delivery",
            "e",
            &format!("spec: {{clusterSelectors: [{{}}], {rollout}, components: [{component}]}}"),
        );
    };
    s.west.object("v1", "ConfigMap", "unrelated", "labels: {stall: 'true'}", "");
    revise("v: 2");
    s.west.expect_value("unrelated", "'2'");
    s.hub.delete(&s.own("deliveries", "d"));
    s.settle();
    revise("v: 3");
    s.west.expect_value("unrelated", "'3'");
    s.settle();
    s.east.patch("secrets/NS/db", "metadata: {annotations: {spokesync.io/suspend: 'true'}}");
    s.east.patch("secrets/NS/db", "stringData: {password: rotated}");

    s.west.patch("configmaps/NS/unrelated", "metadata: {labels: {stall: null}}");
    s.east.expect_value("unrelated", "'3'");
    s.east.patch("secrets/NS/db", "metadata: {annotations: {spokesync.io/suspend: null}}");
    wait(&s, "e");
    assert_eq!(secret(&s, "db")["password"], "rotated");
    assert_eq!(hooks_that_ran(&s), ["install", "upgrade"]);
    assert!(!s.deeds().contains(&"deleted db".into()), "{:?}", s.deeds());
}

#[test]
fn an_upgrade_removes_what_is_turned_off_and_what_would_have_expired_and_no_refusal_quotes_a_secret() {
    let s = Scenario::start();
    let optional = r#"{{- $found := lookup "v1" "Secret" .Release.Namespace "optional" }}
{{- if .Values.auth }}{apiVersion: v1, kind: Secret, metadata: {name: optional}}{{ end }}"#;
    let job = "{apiVersion: batch/v1, kind: Job, metadata: {name: 'migrate-{{ .Release.Revision }}', annotations: {helm.sh/hook: 'post-install,post-upgrade'}},
                spec: {ttlSecondsAfterFinished: 1, template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}}";
    let label = r#"{{- $found := lookup "v1" "Secret" .Release.Namespace "source" | dig "data" "key" "" | b64dec }}
{apiVersion: v1, kind: ConfigMap, metadata: {name: labelled, labels: {key: {{ quote $found }} }}}"#;
    let _git = chart(
        &s,
        &[
            ("templates/optional.yaml", optional),
            ("templates/job.yaml", job),
            ("templates/label.yaml", label),
        ],
    );
    for (values, job) in [("auth: true", "migrate-1"), ("auth: false", "migrate-2")] {
        offer(&s, "d", values);
        finish(&s, job, true);
        wait(&s, "d");
    }
    assert_eq!(s.east.kubectl("--namespace NS get secrets,jobs --output=name"), "job.batch/migrate-2\n");

    s.east.object("v1", "Secret", "source", "", "stringData: {key: 'Hunter2!'}");
    s.reconcile("deliveries", "d");
    let status = s.expect_delivery("d", "ApplyFailed", "metadata.labels");
    assert!(!format!("{status}{}", s.agents[0].log()).contains("Hunter2"), "{status}");
}

#[test]
fn a_chart_is_installed_once_its_own_stage_is_done_and_again_only_after_an_uninstall() {
    let s = Scenario::start();
    let job = "{apiVersion: batch/v1, kind: Job, metadata: {name: farewell, annotations: {helm.sh/hook: post-delete}},
                spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}}";
    let _git = chart(
        &s,
        &[("templates/a.yaml", UNRELATED), ("templates/hooks.yaml", &hooks()), ("templates/job.yaml", job)],
    );
    let revise = |name: &str, values: &str| {
        s.delivery(
            "d",
            &component("c", &format!("{STAGE}, {}", inline(&[&config_map(name, "x")])), values),
            "",
        )
    };
    revise("Invalid", "");
    s.expect_delivery("d", "ApplyFailed", "Invalid");
    revise("valid", "values: {v: 2}");
    wait(&s, "d");
    s.hub.kubectl("label wec east side=away --overwrite");
    s.east.expect("jobs/NS/farewell", "{}");
    s.hub.kubectl("label wec east side=east --overwrite");
    s.east.expect("configmaps/NS/valid", "{}");
    assert_eq!(hooks_that_ran(&s), ["install", "upgrade", "delete", "install"]);
}
