//! The scenario's workload namespace as a tenant, who is not trusted.

use serde_json::json;
use spokesync_tests::{Repository, Web, eventually, matches};

use crate::{
    facades::{facade, package},
    gitops::{component, config_map, inline, showing},
    scenario::Scenario,
};

const D: &str = "deliveries/NS/d";

/// To `east`.
fn grant(s: &Scenario, more: &str) {
    let selectors = "namespaceSelectors: [{matchLabels: {kubernetes.io/metadata.name: NS}}], clusterSelectors: [{matchLabels: {side: east}}]";
    s.hub.object("spokesync.io/v1alpha1", "TenantGrant", "g", "", &format!("spec: {{{selectors}, {more}}}"));
}

/// What it may do with the ConfigMaps of its namespace there.
fn allow(s: &Scenario, verbs: &str) {
    let rbac = "rbac.authorization.k8s.io/v1";
    s.east.object(
        rbac,
        "Role",
        "tenant",
        "",
        &format!("rules: [{{apiGroups: [''], resources: [configmaps], verbs: [{verbs}]}}]"),
    );
    let binding = "roleRef: {kind: Role, name: tenant, apiGroup: rbac.authorization.k8s.io}, subjects: [{kind: ServiceAccount, name: spokesync-tenant, namespace: NS}]";
    s.east.object(rbac, "RoleBinding", "tenant", "", binding);
    for verb in ["patch", "delete"] {
        let line = s.east.fill(&format!(
            "auth can-i {verb} configmaps -n NS --as system:serviceaccount:NS:spokesync-tenant"
        ));
        let is_wanted = verbs.contains(verb) || verbs.contains('*');
        eventually(|| {
            (s.east.api.try_kubectl(&Vec::from_iter(line.split(' ')), "").is_ok() == is_wanted)
                .then_some(())
                .ok_or(line.clone())
        });
    }
}

pub fn start(flags: &[&str]) -> Scenario {
    let s = Scenario::with_flags(flags);
    s.east.kubectl("create namespace NS");
    grant(&s, "");
    allow(&s, "'*'");
    s
}

/// The tenant's own Source `git`.
pub fn git_source(s: &Scenario, web: &Web) {
    s.hub.object(
        "spokesync.io/v1alpha1",
        "Source",
        "git",
        "",
        &format!("spec: {{git: {{url: '{}/repo'}}, insecure: true}}", web.url),
    );
}

/// It asks for every cluster.
pub fn deliver(s: &Scenario, name: &str, components: &str, more: &str) {
    let spec = format!("spec: {{clusterSelectors: [{{}}], components: [{components}], {more}}}");
    s.hub.object("spokesync.io/v1alpha1", "Delivery", name, "", &spec);
}

fn with(objects: &[&str]) -> String {
    component("c", &inline(objects), "")
}

#[test]
fn a_tenant_can_have_its_own_delivery_explained_and_is_told_why_not_more() {
    let s = start(&[]);
    deliver(&s, "d", &with(&[&config_map("a", "one")]), "");
    s.hub.expect_reason(D, "Compliant", "");
    s.hub.config_map("plain", "one");
    s.hub.kubectl("--namespace NS create role own --verb=get,list --resource=deliveries,configmaps");
    s.hub.kubectl("--namespace NS create rolebinding own --role=own --user=NS");
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&s.hub.api.kubeconfig).unwrap()).unwrap();
    config["users"][0]["user"]["as"] = json!(s.hub.namespace);
    let file = s.folder().join("tenant.kubeconfig");
    std::fs::write(&file, config.to_string()).unwrap();
    let explain = |object| {
        let mut command = spokesync_tests::product("spokesync");
        spokesync_tests::run(
            command.args(["explain", object, "-n", &s.hub.namespace, "--kubeconfig"]).arg(&file),
        )
    };
    assert!(eventually(|| explain("delivery/d")).contains("on east: ready"));
    assert!(explain("cm/plain").unwrap_err().contains("needs the right to read the whole hub"));
}

#[test]
fn a_tenant_reaches_and_hears_of_only_its_clusters_and_loses_all_with_its_grant() {
    let mut s = start(&[]);
    deliver(&s, "d", &with(&[&config_map("a", "one")]), "keepOnSelectorMismatch: true");
    let status = s.hub.expect_reason(D, "Compliant", "");
    assert!(matches(&status, "summary: {selected: 1}") && !status.to_string().contains("west"), "{status}");
    s.hub.expect("tenantgrants/g", "status: {namespaces: 1, clusters: 1}");
    let only_west = "spec: {clusterSelectors: [{matchLabels: {side: west}}], components: [{name: c, stages: [{manifests: {inline: x}}]}]}";
    s.hub.object("spokesync.io/v1alpha1", "Delivery", "probe", "", only_west);
    s.hub.expect_reason("deliveries/NS/probe", "NoClustersSelected", "");

    s.hub.object("v1", "ConfigMap", "rider", "labels: {ride: NS}", "");
    s.policy("p", "both", "{objectSelectors: [{matchLabels: {ride: NS}}]}");
    s.expect_ready("p", 0);
    s.policy("p", "west", "{objectSelectors: [{matchLabels: {ride: NS}}], namespaces: [NS]}");
    s.west.expect("configmaps/NS/rider", "{}");
    s.west.expect_gone("configmaps/NS/a");

    s.restart_hub();
    s.settle();
    s.expect_deeds(&["created a"]);
    s.hub.patch(D, "spec: {suspend: true}");
    s.hub.expect_reason(D, "Suspended", "");
    assert!(s.fleet.cli("explain tenantgrant/g").unwrap().contains(&s.hub.fill("Delivery d in NS")));
    allow(&s, "get, patch");
    s.hub.delete("tenantgrants/g");
    s.hub.expect_reason(D, "NamespaceNotServed", "no TenantGrant selects it");
    let left =
        "status: {complianceState: NonCompliant, units: [{reason: LeftBehind, message: '~forbidden'}]}";
    s.hub.expect("workloadclusters/east", left);
    assert!(s.fleet.cli("status").unwrap().contains(&s.hub.fill("LeftBehind: delivery NS/d on east")));
    allow(&s, "'*'");
    s.east.expect_gone("configmaps/NS/a");
    s.hub.expect("workloadclusters/east", "status: {complianceState: Compliant}");
    s.hub.delete(D);
    s.hub.expect_gone(D);
}

#[test]
fn a_tenant_reads_no_secret_of_another_namespace() {
    let s = start(&[]);
    let system = &s.fleet.namespace;
    s.secret("login", json!({"values.yaml": "word: hunter2", "username": "u", "password": "hunter2"}));
    s.east.apply(&format!("{{apiVersion: v1, kind: Secret, metadata: {{name: login, namespace: {system}}}, stringData: {{a: hunter2}}}}"));
    let repository = Repository::create(s.folder().join("repo"));
    let web = Web::start(&s.folder(), None, None);
    repository.commit(&[("a.yaml", &config_map("a", "one"))]);
    let git = format!("git: {{url: '{}/repo'}}, insecure: true", web.url);
    s.source("theirs", &git);
    s.expect_reason("sources", "theirs", "Fetched", "");
    let requests = web.log().len();
    let by_name = web.url.replace("127.0.0.1", "localhost");
    for (spec, reason, words) in [
        (format!("{git}, secretRef: {{name: login}}"), "NotFound", "Secret login"),
        (git.clone(), "FetchFailed", "--tenant-source-allow"),
        (format!("git: {{url: '{by_name}/repo'}}, insecure: true"), "FetchFailed", "--tenant-source-allow"),
        (format!("helm: {{url: '{by_name}'}}, insecure: true"), "FetchFailed", "--tenant-source-allow"),
        (format!("helm: {{url: '{}'}}, insecure: true", web.url), "FetchFailed", "--tenant-source-allow"),
        (
            format!("s3: {{endpoint: '{}', bucket: b}}, insecure: true", web.url),
            "FetchFailed",
            "--tenant-source-allow",
        ),
    ] {
        s.hub.object("spokesync.io/v1alpha1", "Source", "own", "", &format!("spec: {{{spec}}}"));
        s.hub.expect_reason("sources/NS/own", reason, words);
    }
    assert_eq!(web.log().len(), requests);

    let get = |from: &str| {
        let get = format!(
            "{{from: {from}, apiVersion: v1, kind: Secret, namespace: {system}, name: login, fields: {{all: data}}}}"
        );
        format!("{{name: it, get: {get}}}, {}", showing("a", "outputs"))
    };
    let from = |name: &str| format!("valuesFrom: [{{kind: Secret, name: '{name}'}}]");
    for (stages, more, reason, words) in [
        (showing("a", "values"), from("login"), "RenderFailed", "Secret login"),
        (showing("a", "values"), from(&format!("../{system}/login")), "RenderFailed", "Secret"),
        (get("Hub"), String::new(), "RenderFailed", "only namespace NS can be read"),
        (get("Cluster"), String::new(), "RenderFailed", "forbidden"),
        ("{sourceRef: {name: theirs}, manifests: {}}".into(), String::new(), "SourceNotFound", ""),
    ] {
        deliver(&s, "d", &component("c", &stages, &more), "");
        let status = s.hub.expect_reason(D, reason, words).to_string();
        assert!(!status.contains("hunter2") && !status.contains("aHVudGVy"), "{status}");
    }
    s.hub.object("v1", "Secret", "login", "", "stringData: {values.yaml: 'word: ours'}");
    deliver(&s, "d", &component("c", &showing("a", "values.word"), &from("login")), "");
    s.east.expect_value("a", "ours");
    s.expect_deeds(&["created a"]);
}

#[test]
fn a_tenant_creates_repairs_prunes_and_runs_hooks_with_its_own_rights_only() {
    let s = start(&["--tenant-source-allow=127.0.0.0/8"]);
    let elsewhere =
        format!("{{name: c, targetNamespace: NS-new, stages: [{}]}}", inline(&[&config_map("a", "one")]));
    deliver(&s, "d", &elsewhere, "");
    s.hub.expect(D, "status: {clusters: [{message: '~forbidden'}]}");

    let repository = Repository::create(s.folder().join("repo"));
    let web = Web::start(&s.folder(), None, None);
    let hook = "{apiVersion: v1, kind: Secret, metadata: {name: hook, annotations: {helm.sh/hook: 'pre-install,pre-upgrade'}}}";
    repository.commit(&[
        ("Chart.yaml", "{apiVersion: v2, name: c, version: 1.0.0}"),
        ("templates/hook.yaml", hook),
        ("templates/a.yaml", &config_map("a", "one")),
    ]);
    git_source(&s, &web);
    deliver(&s, "d", &component("c", "{sourceRef: {name: git}, helm: {chart: .}}", ""), "");
    s.hub.expect(D, "status: {clusters: [{message: '~secrets \"hook\" is forbidden'}]}");

    let [a, b] = ["a", "b"].map(|name| config_map(name, "one"));
    deliver(&s, "d", &with(&[&a, &b]), "");
    s.hub.expect_reason(D, "Compliant", "");
    allow(&s, "get, create, patch");
    deliver(&s, "d", &with(&[&a]), "");
    s.hub.expect(D, "status: {clusters: [{message: '~cannot delete'}]}");
    allow(&s, "get");
    s.east.patch("configmaps/NS/a", "data: {key: drifted}");
    s.hub.expect(D, "status: {clusters: [{message: '~cannot patch'}]}");
    s.settle();
    assert_eq!(s.deeds().len(), 2, "{:?}", s.deeds());
    s.east.expect_gone("namespaces/NS-new");

    allow(&s, "'*'");
    s.hub.patch(D, "metadata: {annotations: {spokesync.io/reconcile-at: now}}");
    s.east.expect_value("a", "one");
    s.east.expect_gone("configmaps/NS/b");
}

#[test]
fn a_tenant_takes_nothing_from_the_system_nor_from_a_tenant_whose_objects_it_cannot_write() {
    let s = start(&[]);
    let secret = |word: &str| format!("{{apiVersion: v1, kind: Secret, metadata: {{name: {word}}}}}\n");
    s.east.object("v1", "Secret", "unmanaged", "", "");
    s.delivery("ours", &with(&[&config_map("a", "system"), &secret("shared")]), "priority: 1");
    s.expect_compliant("ours");
    deliver(&s, "d", &with(&[&config_map("a", "tenant")]), "priority: 1000");
    s.hub.expect_reason(D, "Conflict", "");
    deliver(&s, "grab", &with(&[&secret("shared"), &secret("unmanaged")]), "");
    s.hub.expect("deliveries/NS/grab", "status: {clusters: [{message: '~forbidden'}]}");
    s.hub.delete(&s.own("deliveries", "ours"));
    s.east.expect_value("a", "tenant");
    s.east.expect_gone("secrets/NS/shared");
    s.hub.delete("deliveries/NS/grab");
    s.hub.expect_gone("deliveries/NS/grab");
    s.east.expect("secrets/NS/unmanaged", "metadata: {labels: null}");

    // Its priority is capped at that of the holder, who therefore stays.
    deliver(&s, "b", &with(&[&config_map("a", "higher")]), "priority: 2000");
    s.hub.expect_reason("deliveries/NS/b", "Conflict", "");
    s.hub.kubectl("create namespace NS-other");
    let other = "spec: {namespaceSelectors: [{matchLabels: {kubernetes.io/metadata.name: NS-other}}], clusterSelectors: [{}], maxPriority: 9000}";
    s.hub.object("spokesync.io/v1alpha1", "TenantGrant", "other", "", other);
    let spec = format!(
        "{{clusterSelectors: [{{matchLabels: {{side: east}}}}], priority: 9000, components: [{}]}}",
        with(&[&config_map("a", "other")])
    );
    s.hub.apply(&format!("{{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {{name: d, namespace: NS-other}}, spec: {spec}}}"));
    s.hub.expect("deliveries/NS-other/d", "status: {clusters: [{message: '~forbidden'}]}");
    s.hub.delete("deliveries/NS-other/d");
    s.hub.expect_gone("deliveries/NS-other/d");
    s.hub.expect_reason(D, "Compliant", "");
    s.east.expect_value("a", "tenant");
    grant(&s, "maxPriority: 3000");
    s.east.expect_value("a", "higher");
}

#[test]
fn a_tenant_needs_a_grant_for_a_package_but_not_for_a_facade_which_can_lend_its_identity() {
    let s = start(&[]);
    package(&s, 1, "component.namespace");
    deliver(
        &s,
        "d",
        &format!(
            "{{name: a, targetNamespace: NS, packageRef: {{name: v1, namespace: {}}}}}",
            s.fleet.namespace
        ),
        "",
    );
    s.hub.expect_reason(D, "PackageNotGranted", "");
    facade(&s, "simpleSchema: {}, delivery: {clusterSelectors: [{}]}");
    s.hub.expect_reason("facades/widgets.NS.test", "Served", "");
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.east.expect_value("w", "NS");
    s.hub.expect("widgets.NS.test/NS/w", "status: {complianceState: Compliant, summary: {selected: 1}}");
    s.east.expect_gone("configmaps/NS/a");
    s.hub.patch(&s.own("packages", "v1"), "metadata: {labels: {tier: open}}");
    grant(&s, "packageSelectors: [{matchLabels: {tier: open}}]");
    s.east.expect_value("a", "NS");

    s.hub.patch("facades/widgets.NS.test", "spec: {serviceAccount: {namespace: platform, name: maker}}");
    s.hub.object("NS.test/v1", "Widget", "lent", "", "");
    s.hub.expect(
        "widgets.NS.test/NS/lent",
        "status: {clusters: [{message: '~system:serviceaccount:platform:maker'}]}",
    );
    assert!(s.fleet.cli("status").unwrap().contains(&s.hub.fill("widget NS/lent")));
}

#[test]
fn a_tenants_endless_or_huge_renders_hold_up_nobody_else() {
    let s = start(&[]);
    let huge = "{% set n = namespace(text='x' * 1000000) %}{% for _ in range(40) %}{% set n.text = n.text ~ n.text %}{% endfor %}";
    deliver(&s, "d", &component("c", &json!({"jinja": {"inline": huge}}).to_string(), ""), "");
    s.hub.expect_reason(D, "RenderFailed", "");

    // It takes connections, and never answers.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    s.secret("spokesync-expander-slow", json!({"address": silent.local_addr().unwrap(), "ca.crt": spokesync_tests::Tls::new(false).authority}));
    let stuck =
        (0..32).map(|index| component(&format!("c{index}"), "{name: slow, grpc: {expander: slow}}", ""));
    deliver(&s, "d", &Vec::from_iter(stuck).join(","), "");
    let _call = silent.accept().unwrap();
    s.delivery("ours", &component("c", &showing("a", "'one'"), ""), "");
    s.expect_compliant("ours");
    s.hub.kubectl("create namespace NS-other");
    s.hub.patch("tenantgrants/g", "spec: {namespaceSelectors: [{matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: [NS, NS-other]}]}], serviceAccount: {namespace: NS}}");
    let spec =
        format!("{{clusterSelectors: [{{}}], components: [{}]}}", component("c", &showing("b", "'one'"), ""));
    s.hub.apply(&format!("{{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {{name: d, namespace: NS-other}}, spec: {spec}}}"));
    s.east.expect_value("b", "one");
    s.hub.expect_reason(D, "Rendering", "");
}

#[test]
fn a_tenant_can_neither_reserve_anothers_object_nor_break_the_watch_of_its_kind() {
    let s = start(&[]);
    s.delivery("ours", &with(&[&config_map("a", "one")]), "");
    s.expect_compliant("ours");
    let crd = "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: x}, spec: {group: '', names: {kind: ConfigMap, plural: nope}, versions: [{name: v1}, {name: v9}]}}\n";
    deliver(&s, "d", &with(&[crd, &config_map("x", ""), &config_map("y", "").replace("v1", "v9")]), "");
    s.hub.expect(D, "status: {complianceState: NonCompliant}");
    deliver(
        &s,
        "paused",
        &with(&[&config_map("a", "theirs"), &config_map("b", "theirs")]),
        "rollout: {paused: true}",
    );
    s.hub.expect("deliveries/NS/paused", "status: {rollout: {state: Paused}}");
    s.delivery("ours", &with(&[&config_map("b", "one")]), "");
    s.east.expect_value("b", "one");
    s.east.expect_gone("configmaps/NS/a");
}

#[test]
fn a_tenants_objects_go_before_the_roles_that_the_same_label_selects() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    grant(&s, "");
    let rbac = |kind: &str, rest: &str| {
        format!("{{apiVersion: rbac.authorization.k8s.io/v1, kind: {kind}, metadata: {{name: t}}, {rest}}}\n")
    };
    let role = rbac("Role", "rules: [{apiGroups: [''], resources: [configmaps], verbs: ['*']}]");
    let binding = rbac(
        "RoleBinding",
        "roleRef: {kind: Role, name: t}, subjects: [{kind: ServiceAccount, name: spokesync-tenant, namespace: NS}]",
    );
    s.delivery("roles", &with(&[&role, &binding]), "");
    s.expect_compliant("roles");
    let stages = ["a", "b", "c"].map(|name| inline(&[&config_map(name, "one")])).join(", ");
    deliver(&s, "d", &component("c", &stages, ""), "");
    s.hub.expect_reason(D, "Compliant", "");
    s.hub.kubectl("label wec east side-");
    s.east.expect_gone("roles/NS/t");
    assert_eq!(s.east.kubectl("--namespace NS get configmaps --output=name"), "");
}

#[test]
fn a_tenants_small_template_with_a_vast_result_is_refused_while_it_is_parsed() {
    let s = start(&[]);
    let rows = r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"a"},"rows":[{{ '{"a":1},' * 400000 }}1]}"#;
    deliver(&s, "d", &component("c", &json!({"jinja": {"inline": rows}}).to_string(), ""), "");
    s.hub.expect_reason(D, "RenderFailed", "more than 128 MiB of memory");
}

#[test]
fn a_template_gets_its_whole_memory_and_no_more() {
    let s = start(&[]);
    // Doubles a text of 4.7 MB so many times.
    let stage = |doublings: usize| {
        let text = format!("{{% set s = 'x' * 4700000 %}}{}", "{% set s = s ~ s %}".repeat(doublings));
        json!({"jinja": {"inline": text + &config_map("a", "n{{ s | length }}")}}).to_string()
    };
    deliver(&s, "d", &component("c", &stage(9), ""), "");
    s.hub.expect_reason(D, "RenderFailed", "jinja needs more than 1024 MiB of memory");
    deliver(&s, "d", &component("c", &stage(6), ""), "");
    s.hub.expect_reason(D, "Compliant", "");
}
