//! Stages, with the real helm and kustomize, which are also the oracle.

use serde_json::{Value, json};
use spokesync_tests::matches;

use crate::{
    gitops::{component, config_map},
    scenario::Scenario,
};

const CHART: &str = "{apiVersion: v2, name: shop, version: 1.0.0}";
const HELM: &str = "{sourceRef: {name: git}, helm: {chart: chart}}";
pub const WIDGETS: &str = "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: widgets.NS.test},
  spec: {group: NS.test, scope: Namespaced, names: {kind: Widget, plural: widgets}, versions: [{name: v1, served: true,
    storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}";

/// Every object that a program prints is on `east`, with all its fields.
#[track_caller]
fn expect_as_printed(s: &Scenario, output: &str, objects: usize) {
    let printed: Vec<Value> = serde_saphyr::from_multiple(output).unwrap();
    assert_eq!(printed.len(), objects);
    for object in printed {
        let [kind, name] = [&object["kind"], &object["metadata"]["name"]].map(|word| word.as_str().unwrap());
        s.east.expect(&format!("{}s/NS/{name}", kind.to_lowercase()), &object.to_string());
    }
}

#[test]
fn a_kustomization_is_built_as_kustomize_builds_it_and_a_bad_one_changes_nothing() {
    let mut s = Scenario::start();
    let overlay = s.hub.fill("namespace: NS\nresources: [../base]\nnamePrefix: p-\nconfigMapGenerator: [{name: g, files: [../shared.txt]}]\n");
    let (repository, _web) = s.repository(&[
        ("base/kustomization.yaml", "\u{feff}resources: [a.yaml]\r\nlabels: [{pairs: {app: shop}}]\r\n"),
        ("base/a.yaml", &config_map("a", "one")),
        ("prod/kustomization.yaml", &overlay),
        ("shared.txt", "text"),
        ("loose/b.YAML", &format!("\u{feff}# note\r\n---\r\n{}---\r\n", config_map("b", "one"))),
        ("loose/values.yaml", "replicas: 2"),
        ("loose/own/kustomization.yaml", "resources: [c.yaml]\nnameSuffix: -s"),
        ("loose/own/c.yaml", &config_map("c", "one")),
        ("loose/own/unlisted.yaml", &config_map("unlisted", "one")),
    ]);
    let patches = json!([
        {"patch": "{apiVersion: v1, kind: ConfigMap, metadata: {name: any}, data: {merged: '${CLUSTER_NAME}-${size}'}}", "target": {"group": "", "name": "b"}},
        {"patch": "[{op: replace, path: /data/key, value: two}]", "target": {"kind": "ConfigMap", "name": "c-s"}},
    ]);
    let loose = format!(
        "{{sourceRef: {{name: git}}, kustomize: {{path: loose}}, substitute: true, patches: {patches}}}"
    );
    s.delivery(
        "d",
        &component(
            "c",
            &format!("{{sourceRef: {{name: git}}, kustomize: {{path: ./prod/}}}}, {loose}"),
            "values: {size: 3}",
        ),
        "",
    );
    let status = s.expect_compliant("d");
    expect_as_printed(&s, &s.tool("kustomize", "build --load-restrictor LoadRestrictionsNone repo/prod"), 2);
    s.east.expect("configmaps/NS/b", "data: {key: one, merged: east-3}");
    s.east.expect_value("c-s", "two");
    assert!(matches(&status, "components: [{warnings: ['~loose/values.yaml:1']}]"), "{status}");
    assert_eq!(s.deeds().len(), 4);

    let revision = format!("trunk@sha1:{}", s.push(&repository, &[("README", "no object changes")]));
    s.hub.expect(
        &s.own("deliveries", "d"),
        &format!("status: {{components: [{{revisions: [{{revision: '{revision}'}}]}}]}}"),
    );
    s.hub.expect(
        "workloadclusters/east",
        &format!("status: {{units: [{{component: c, path: ./prod/, readyRevision: '{revision}'}}]}}"),
    );
    for (content, cause) in [
        (
            "resources: ['https://127.0.0.1:1/x']",
            "base/kustomization.yaml:1: https://127.0.0.1:1/x is remote",
        ),
        ("secretGenerator: [{name: s, literals: [password=hunter2, oops]}]", "literal sources …"),
        ("resources:\n  - a.yaml\n bad", "base/kustomization.yaml:3"),
        ("resources: [a.yaml, ../base/a.yaml]", "kustomize: accumulating resources"),
    ] {
        s.push(&repository, &[("base/kustomization.yaml", content), ("loose/b.YAML", "# gone")]);
        s.expect_delivery("d", "RenderFailed", cause);
    }
    s.restart_hub();
    s.settle();
    assert_eq!(s.deeds().len(), 4, "{:?}", s.deeds());
}

#[test]
fn a_chart_gets_its_values_in_order_and_its_crds_first_and_is_rendered_once_for_equal_clusters() {
    let s = Scenario::start();
    let template = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {{ .Release.Name }}\n  labels:\ndata:\n  values: {{ toJson .Values | quote }}\n  \
                    namespace: {{ .Release.Namespace }}\n  hasJobs: '{{ .Capabilities.APIVersions.Has \"batch/v1/Job\" }}'\n  version: {{ .Capabilities.KubeVersion }}\n";
    let (repository, _web) = s.repository(&[
        ("chart/Chart.yaml", CHART),
        ("chart/values.yaml", "{a: chart, b: chart, c: chart, d: chart, e: chart, dropped: chart, map: {kept: 1}}"),
        ("chart/prod.yaml", "{b: file, c: file, d: file, e: file}"),
        ("chart/values.schema.json", r#"{"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"word": {"pattern": "^[a-z]+$"}}}"#),
        ("chart/crds/widgets.yaml", &s.hub.fill(WIDGETS)),
        ("chart/templates/a.yaml", template),
        ("chart/templates/w.yaml", &s.hub.fill("apiVersion: NS.test/v1\nkind: Widget\nmetadata: {name: w}")),
        ("chart/templates/test.yaml", "apiVersion: v1\nkind: Pod\nmetadata: {name: t{{ randNumeric 5 }}, annotations: {helm.sh/hook: test}}"),
    ]);
    s.put("v1", "ConfigMap", "values", "data: {values.yaml: '{c: from, d: from, e: from, map: {more: 2}}'}");
    s.secret("word", json!({"word": "secret"}));
    let stage = "{sourceRef: {name: git}, helm: {chart: chart, releaseName: shop, valuesFiles: [prod.yaml]}}";
    let values = "valuesFrom: [{kind: ConfigMap, name: values}, {kind: Secret, name: word, key: '*'}],
                  valuesTemplate: '{d: {{ cluster.platform[:5] }}, e: template}', values: {e: values}";
    s.put(
        "spokesync.io/v1alpha1",
        "Delivery",
        "d",
        &format!("spec: {{clusterSelectors: [{{}}], components: [{}]}}", component("c", stage, values)),
    );
    let status = s.expect_compliant("d");
    assert!(matches(&status, "summary: {compliant: 2}"), "{status}");
    assert_eq!(s.deeds()[0], s.hub.fill("created widgets.NS.test"));
    let version =
        s.hub.expect("workloadclusters/east", "status: {cluster: {}}")["status"]["cluster"]["serverVersion"]
            .take();
    let line = "template shop repo/chart --namespace NS --show-only templates/a.yaml --values repo/chart/prod.yaml --api-versions batch/v1/Job \
                --set c=from,d=linux,e=values,map.more=2,word=secret --kube-version";
    expect_as_printed(
        &s,
        &s.tool("helm", &format!("{line} {}", version.as_str().unwrap())).replace("  labels:\n", ""),
        1,
    );
    s.east.expect("widgets.NS.test/NS/w", "{}");

    s.secret("word", json!({"word": "Hunter2"}));
    let status = s.expect_delivery("d", "RenderFailed", "does not match pattern");
    assert!(!status.to_string().contains("Hunter2") && !s.hub_process.log().contains("Hunter2"), "{status}");
    s.push(&repository, &[("chart/values.schema.json", r#"{"$ref": "file:///etc/passwd"}"#)]);
    s.expect_delivery("d", "RenderFailed", "values.schema.json: $ref names");
    s.push(
        &repository,
        &[
            ("chart/values.schema.json", ""),
            ("chart/Chart.yaml", &CHART.replace('}', ", kubeVersion: '<1.20'}")),
        ],
    );
    s.expect_delivery("d", "RenderFailed", "requires kubeVersion");
    s.push(
        &repository,
        &[("chart/Chart.yaml", CHART), ("chart/templates/w.yaml", "\n\n{{ .Values.no.such }}")],
    );
    s.expect_delivery("d", "RenderFailed", "templates/w.yaml:3");
    s.push(&repository, &[("chart/templates/w.yaml", r#"{{ repeat 2000000000 "x" | len }}"#)]);
    s.expect_delivery("d", "RenderFailed", "helm needs more than 1024 MiB of memory");
}

#[test]
fn helmignore_spares_packaged_subcharts_and_a_crd_is_no_hook() {
    let s = Scenario::start();
    let crd =
        s.hub.fill(&WIDGETS.replace("NS.test},", "NS.test, annotations: {helm.sh/hook: crd-install}},"));
    let (repository, _web) = s.repository(&[
        ("sub/Chart.yaml", &CHART.replace("shop", "sub")),
        ("sub/templates/rbac/a.yaml", &config_map("a", "one")),
        ("chart/Chart.yaml", CHART),
        ("chart/.helmignore", "rbac/\n"),
        ("chart/crds/widgets.yaml", &crd),
        ("chart/templates/rbac/b.yaml", &config_map("b", "one")),
    ]);
    s.tool("helm", "package repo/sub --destination repo/chart/charts");
    s.push(&repository, &[]);
    s.delivery("d", &component("c", HELM, ""), "");
    s.expect_compliant("d");
    s.expect_deeds(&[&s.hub.fill("created widgets.NS.test"), "created a"]);
}

fn hook(name: &str, kind: &str, annotations: &str) -> String {
    let spec = if kind == "Job" {
        "spec: {ttlSecondsAfterFinished: 0, template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}"
    } else {
        ""
    };
    let api_version = if kind == "Job" { "batch/v1" } else { "v1" };
    format!(
        "apiVersion: {api_version}\nkind: {kind}\nmetadata:\n  name: {name}\n  annotations: {{helm.sh/hook: {annotations}}}\n{spec}\n"
    )
}

/// As the Job controller would.
#[track_caller]
pub fn finish(s: &Scenario, job: &str, succeeds: bool) {
    let job = format!("jobs/NS/{job}");
    s.east.expect(&job, "{metadata: {deletionTimestamp: null}, spec: {ttlSecondsAfterFinished: null}, status: {conditions: null}}");
    let now = "'2020-01-01T00:00:00Z'";
    let types = if succeeds { ["SuccessCriteriaMet", "Complete"] } else { ["FailureTarget", "Failed"] };
    let conditions = types.map(|name| format!("{{type: {name}, status: 'True'}}")).join(", ");
    let end = if succeeds { format!(", completionTime: {now}") } else { String::new() };
    s.east.patch_status(&job, &format!("{{startTime: {now}, conditions: [{conditions}]{end}}}"));
}

#[test]
fn hooks_run_in_their_phase_once_for_each_revision() {
    let mut s = Scenario::start();
    let (repository, _web) = s.repository(&[
        ("chart/Chart.yaml", CHART),
        ("chart/templates/a.yaml", &config_map("a", "one")),
        (
            "chart/templates/1.yaml",
            &hook("setup", "Job", "pre-install, helm.sh/hook-delete-policy: hook-succeeded"),
        ),
        (
            "chart/templates/2.yaml",
            &hook(
                "tools",
                "ConfigMap",
                "pre-install, helm.sh/hook-weight: '-1', helm.sh/hook-delete-policy: hook-succeeded",
            ),
        ),
        ("chart/templates/3.yaml", &hook("migrate", "Job", "'post-install,pre-upgrade'")),
        ("chart/templates/4.yaml", &hook("drain", "Job", "pre-delete")),
        ("chart/templates/5.yaml", &hook("farewell", "ConfigMap", "post-delete")),
    ]);
    s.east.kubectl("create namespace NS");
    s.east.apply(
        &hook("setup", "Job", "pre-install")
            .replace("metadata:\n  name", "metadata:\n  namespace: NS\n  name"),
    );
    s.delivery("d", &component("c", HELM, ""), "");
    s.expect_delivery("d", "HookBlocked", "Job.batch/NS/setup");
    s.east.kubectl("--namespace NS delete job setup");
    s.expect_delivery("d", "HookRunning", "Job.batch/NS/setup");
    finish(&s, "setup", true);
    finish(&s, "migrate", true);
    s.expect_compliant("d");
    let mut deeds = s.deeds();
    deeds[2..4].sort();
    assert_eq!(
        deeds,
        ["created tools", "created setup", "deleted setup", "deleted tools", "created a", "created migrate"]
    );

    s.east.delete("jobs/NS/migrate");
    s.restart_agent(0);
    s.push(&repository, &[("README", "no object changes")]);
    s.settle();
    s.expect_deeds(&[]);

    s.push(&repository, &[("chart/templates/a.yaml", &config_map("a", "two"))]);
    finish(&s, "migrate", false);
    s.expect_delivery("d", "HookFailed", "Job.batch/NS/migrate");
    s.settle();
    s.expect_deeds(&["created migrate"]);
    s.reconcile("deliveries", "d");
    finish(&s, "migrate", true);
    s.east.expect_value("a", "two");

    s.hub.delete(&s.own("deliveries", "d"));
    s.expect_delivery("d", "Deleting", "on east");
    finish(&s, "drain", true);
    s.hub.expect_gone(&s.own("deliveries", "d"));
    let mut deeds = s.deeds();
    deeds[7..].sort();
    let upgrade = ["created migrate", "deleted migrate", "created migrate", "updated a"];
    assert_eq!(
        deeds,
        [
            &upgrade[..],
            &[
                "created drain",
                "deleted a",
                "created farewell",
                "deleted drain",
                "deleted farewell",
                "deleted migrate"
            ]
        ]
        .concat()
    );
}

#[test]
fn equal_inputs_are_rendered_once_and_a_slow_render_delays_no_policy() {
    let mut s = Scenario::start();
    let (repository, _web) =
        s.repository(&[("chart/Chart.yaml", CHART), ("chart/templates/a.yaml", &config_map("a", "one"))]);
    // The lab's clusters keep the CRDs of earlier scenarios, so only one cluster's inputs are sure to be equal.
    for name in ["d", "e", "f"] {
        s.delivery(name, &component("c", HELM, ""), "");
        s.expect_compliant(name);
    }
    assert_eq!(s.runs("helm"), 3.0, "for its version, one install, and one upgrade");

    s.push(
        &repository,
        &[("chart/templates/a.yaml", "{{ range until 99999 }}{{ range until 9999 }}{{ end }}{{ end }}")],
    );
    s.expect_delivery("d", "Rendering", "it is being rendered");
    s.hub.config_map("of-a-policy", "one");
    s.policy("p", "both", crate::scenario::CONFIG_MAPS);
    s.expect_ready("p", 1);
    s.expect_delivery("d", "Rendering", "it is being rendered");
    s.east.expect_value("a", "one");
    s.hub_process.stop();
}

#[test]
fn the_takeover_example_adopts_what_flux_and_helm_applied_and_deletes_only_the_release() {
    let s = Scenario::start();
    let secret =
        "apiVersion: v1\nkind: Secret\nmetadata: {name: cache}\nstringData: {password: p{{ randAlpha 20 }}}";
    let (repository, web) = s.repository(&[
        ("apps/web/web.yaml", &config_map("web", "one")),
        ("charts/cache/Chart.yaml", CHART),
        ("charts/cache/templates/s.yaml", secret),
    ]);
    s.east.kubectl("create namespace NS");
    let east = format!("--kubeconfig {} --namespace NS", s.east.api.kubeconfig.display());
    s.tool(
        "kubectl",
        &format!("{east} apply --server-side --field-manager kustomize-controller -f repo/apps/web"),
    );
    s.tool("helm", &format!("{east} install cache repo/charts/cache"));
    let objects = ["configmaps/NS/web", "secrets/NS/cache"];
    let state = || {
        objects
            .map(|object| s.east.get(object))
            .map(|object| json!([object["metadata"]["uid"], object["data"]["password"]]))
    };
    let before = state();

    s.hub.kubectl("label wec east env=prod");
    let example =
        std::fs::read_to_string(spokesync_tests::repository().join("examples/takeover.yaml")).unwrap();
    let example =
        example.replace("https://git.example.com/fleet", &format!("{}/repo\n  insecure: true", web.url));
    s.hub.apply(&example.replace("default", "NS").replace("spokesync-system", &s.fleet.namespace));
    s.expect_compliant("takeover");
    repository.commit(&[("apps/web/web.yaml", &config_map("web", "two"))]);
    s.reconcile("sources", "fleet");
    s.east.expect_value("web", "two");
    assert_eq!(state(), before);
    s.hub.delete(&s.own("deliveries", "takeover"));
    s.hub.expect_gone(&s.own("deliveries", "takeover"));
    s.east.expect_gone("secrets/NS/cache");
    s.east.expect_value("web", "two");
    assert!(s.deeds().contains(&"adopted cache".into()), "{:?}", s.deeds());
}

#[test]
fn a_charts_crds_and_hooks_can_be_left_out_and_a_failed_hook_goes_if_it_asks_to() {
    let s = Scenario::start();
    let crd = |category: &str| {
        s.hub.fill(&WIDGETS.replace("plural: widgets", &format!("plural: widgets, categories: [{category}]")))
    };
    let (repository, _web) = s.repository(&[
        ("chart/Chart.yaml", CHART),
        ("chart/crds/widgets.yaml", &crd("one")),
        ("chart/templates/a.yaml", &config_map("a", "one")),
        (
            "chart/templates/h.yaml",
            &hook("check", "Job", "pre-upgrade, helm.sh/hook-delete-policy: hook-failed"),
        ),
    ]);
    let deliver = |more: &str| {
        s.delivery(
            "d",
            &component("c", &HELM.replace("chart: chart", &format!("chart: chart, {more}")), ""),
            "",
        )
    };
    for more in ["crds: Skip, skipHooks: true", "crds: CreateOnly, skipHooks: true"] {
        deliver(more);
        s.expect_compliant("d");
    }
    s.push(
        &repository,
        &[("chart/crds/widgets.yaml", &crd("two")), ("chart/templates/a.yaml", &config_map("a", "two"))],
    );
    s.east.expect_value("a", "two");
    s.expect_deeds(&["created a", &s.hub.fill("created widgets.NS.test"), "updated a"]);

    deliver("crds: Apply");
    s.east.expect("customresourcedefinitions/widgets.NS.test", "spec: {names: {categories: [two]}}");
    finish(&s, "check", false);
    s.expect_delivery("d", "HookFailed", "Job.batch/NS/check");
    s.east.expect_gone("jobs/NS/check");
}

#[test]
fn a_kustomizations_replacements_see_the_target_namespace_as_under_flux() {
    let s = Scenario::start();
    let copy = "{source: {kind: ConfigMap, fieldPath: metadata.namespace}, targets: [{select: {kind: ConfigMap}, fieldPaths: [data.key]}]}";
    let _git = s.repository(&[
        ("base/a.yaml", &config_map("a", "unset")),
        ("base/kustomization.yaml", "resources: [a.yaml]"),
        ("apps/shop/copy.yaml", copy),
        (
            "apps/shop/kustomization.yaml",
            "{namespace: other, resources: [../../base], replacements: [{path: copy.yaml}]}",
        ),
    ]);
    s.delivery("d", &component("c", "{sourceRef: {name: git}, kustomize: {path: apps/shop}}", ""), "");
    s.east.expect_value("a", "NS");
}
