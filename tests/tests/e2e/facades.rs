//! Packages that are offered as kinds. Their instances are in the hub's own namespace here; `tenants` has the rest.

use spokesync_tests::{eventually, matches};

use crate::{gitops::showing, scenario::Scenario};

const FACADE: &str = "facades/widgets.NS.test";
const CRD: &str = "customresourcedefinitions/widgets.NS.test";
const TO_EAST: &str =
    "delivery: {clusterSelectors: [{matchLabels: {side: east}}]}, component: {targetNamespace: NS}";

/// The Package `vN`. It gives a ConfigMap with the instance's name.
pub fn package(s: &Scenario, major: u32, expression: &str) {
    let stage = showing("{{ component.name }}", expression);
    s.put(
        "spokesync.io/v1alpha1",
        "Package",
        &format!("v{major}"),
        &format!("spec: {{family: w, version: {major}.0.0, stages: [{stage}]}}"),
    );
}

/// Creates a Facade with the kind `Widget`.
pub fn facade(s: &Scenario, more: &str) {
    let spec = format!(
        "spec: {{group: NS.test, version: v1, names: {{kind: Widget, plural: widgets}}, packageRef: {{name: v1}}, {more}}}"
    );
    s.hub.object("spokesync.io/v1alpha1", "Facade", "widgets.NS.test", "", &spec);
}

fn try_widget(s: &Scenario, name: &str, spec: &str) -> Result<String, String> {
    let metadata = format!("{{name: {name}, namespace: {}}}", s.fleet.namespace);
    let text = format!("---\n{{apiVersion: NS.test/v1, kind: Widget, metadata: {metadata}, spec: {spec}}}");
    s.hub.api.try_kubectl(&["apply", "--filename=-"], &s.hub.fill(&text))
}

/// Returns what it is called.
fn widget(s: &Scenario, name: &str, spec: &str) -> String {
    eventually(|| try_widget(s, name, spec));
    s.own("widgets.NS.test", name)
}

#[test]
fn a_facade_serves_its_kind_upgrades_it_and_lets_no_schema_change_harm_an_instance() {
    let mut s = Scenario::start();
    let with = |s: &Scenario, fields: &str| {
        let rest = "statusFrom: {place: 'cluster.name + string(values.size)'}, delivery: {clusterSelectors: [{}]}, component: {targetNamespace: NS}";
        facade(s, &format!("simpleSchema: {{spec: {{{fields}}}, status: {{place: string}}}}, {rest}"));
    };
    let size = "size: 'integer | default=10 minimum=1'";
    package(&s, 1, "'s' ~ values.size ~ widgets.kind");
    with(&s, size);
    s.hub.expect_reason(FACADE, "Served", "");
    let a = &widget(&s, "a", "{}");
    s.both().iter().for_each(|site| drop(site.expect_value("a", "s10Widget")));
    assert!(matches(&s.hub.expect_reason(a, "Compliant", ""), "{place: null, summary: {selected: 2}}"));
    assert!(try_widget(&s, "b", "{size: 0}").unwrap_err().contains("greater than or equal to 1"));
    widget(&s, "a", "{size: 2, clusterSelectors: [{matchLabels: {side: east}}]}");
    s.west.expect_gone("configmaps/NS/a");
    s.hub.expect(a, "status: {place: east2, complianceState: Compliant}");
    s.hub.expect(FACADE, "status: {instances: 1, readyInstances: 1}");
    assert!(s.hub.kubectl("get deliveries --all-namespaces").is_empty());

    for (fields, words) in [
        ("size: string", "spec.size would change from integer to string"),
        ("other: string", "spec.size would be removed"),
        (&format!("{size}, more: 'string | required=true'"), "spec.more would be required"),
    ] {
        with(&s, fields);
        s.hub.expect_reason(FACADE, "IncompatibleSchema", words);
    }
    with(&s, "size: 'integer | colour=red'");
    s.hub.expect_reason(FACADE, "InvalidSpec", "simpleSchema.spec.size");
    with(&s, &format!("{size}, more: 'string | pattern=('"));
    s.hub.expect_reason(FACADE, "InvalidSchema", "the API server refuses its CRD");
    package(&s, 3, "'harm'");
    s.hub.patch(FACADE, "spec: {packageRef: {name: v3}}");
    s.hub.expect_reason(a, "FacadeInvalid", "");
    s.hub.expect(CRD, "metadata: {generation: 1}");
    s.restart_hub();
    s.settle();
    s.expect_deeds(&["created a", "updated a"]);

    with(&s, &format!("{size}, colour: 'string | default=\"red\"'"));
    s.hub.expect(a, "spec: {colour: red}");
    package(&s, 2, "values.colour");
    s.hub.patch(FACADE, "spec: {packageRef: {name: v2}}");
    s.east.expect_value("a", "red");

    let cli =
        |line: &str| s.fleet.cli(&s.hub.fill(&format!("{line} --namespace {}", s.fleet.namespace))).unwrap();
    assert!(cli("wait widget.NS.test/a").contains("ready on 1 of 1"));
    assert!(cli("render widget.NS.test/a --cluster east").contains("key: red"));
    assert!(cli("explain widget.NS.test/a").contains("Package v2"));
    assert!(cli("reconcile widget.NS.test/a").contains("a is reconciled"));
    let edit = s.folder().join("edit.yaml");
    let edited = format!(
        "apiVersion: NS.test/v1\nkind: Widget\nmetadata: {{name: a, namespace: {}}}\nspec: {{colour: blue}}",
        s.fleet.namespace
    );
    std::fs::write(&edit, s.hub.fill(&edited)).unwrap();
    let diff = s.fleet.cli_command(&format!("diff -f {}", edit.display())).output().unwrap();
    assert!(
        diff.status.code() == Some(1) && String::from_utf8_lossy(&diff.stdout).contains("key: blue"),
        "{diff:?}"
    );
    assert!(cli("explain package/v2").contains("Package v2 is used by Widget a, Facade widgets."));
    assert!(cli("explain package/v1").contains("not in use.\n  Pinned"));
    assert!(cli("explain facade/widgets.NS.test").contains("used by Widget a"));
    assert!(cli("status").contains("widget a"));
    s.hub.expect(
        "workloadclusters/east",
        "status: {units: [{owner: {kind: Widget, name: a}, revision: 2.0.0}]}",
    );

    let long = &widget(&s, &"x".repeat(64), "{}");
    s.hub.expect_reason(long, "InvalidSpec", "at most 63 characters");
    s.hub.delete(long);
    s.hub.expect_gone(long);

    // Its own generation stays, and so does its status.
    s.hub_process.stop();
    s.hub.patch(FACADE, "spec: {packageRef: {name: v1}}");
    let line = format!("wait widget.NS.test/a --timeout 0s --namespace {}", s.fleet.namespace);
    assert!(s.fleet.cli(&s.hub.fill(&line)).unwrap_err().contains("has not reported on it as it is now"));
}

#[test]
fn a_deleted_facade_serves_its_instances_to_their_end_and_takes_no_new_one() {
    let mut s = Scenario::start();
    package(&s, 1, "values.word");
    facade(
        &s,
        &format!(
            "openAPIV3Schema: {{properties: {{spec: {{properties: {{word: {{type: string}}}}}}}}}}, {TO_EAST}"
        ),
    );
    let a = &widget(&s, "a", "{word: one}");
    s.hub.expect_reason(a, "Compliant", "");
    s.hub.delete(FACADE);
    s.hub.expect_reason(FACADE, "InstancesExist", "");
    s.restart_hub();
    let late = &widget(&s, "late", "{word: one}");
    s.hub.expect(late, "status: {conditions: [{reason: FacadeTerminating}, {type: Stalled}]}");
    widget(&s, "a", "{word: two}");
    s.east.expect_value("a", "two");
    s.hub.delete(a);
    s.hub.delete(late);
    [FACADE, CRD].iter().for_each(|object| s.hub.expect_gone(object));
    s.expect_deeds(&["created a", "updated a", "deleted a"]);
}

#[test]
fn a_crd_that_was_there_before_is_served_as_it_is_and_outlives_its_facade() {
    let s = Scenario::start();
    package(&s, 1, "values.word");
    facade(&s, TO_EAST);
    s.hub.expect_reason(FACADE, "CRDNotFound", "");
    s.hub.delete(FACADE);
    s.hub.define_widgets(true);
    let a = &widget(&s, "a", "{word: one}");
    s.hub.patch_status(a, "{theirs: kept, conditions: [{type: Theirs}]}");
    facade(&s, &format!("simpleSchema: {{spec: {{word: string}}}}, {TO_EAST}"));
    s.hub.expect_reason(FACADE, "CRDExists", "");
    facade(&s, TO_EAST);
    s.east.expect_value("a", "one");
    s.hub.expect(
        a,
        "status: {theirs: kept, complianceState: Compliant, conditions: [{type: Ready}, {type: Theirs}]}",
    );
    s.hub.delete(FACADE);
    s.hub.delete(a);
    s.hub.expect_gone(FACADE);
    s.hub.expect(CRD, "metadata: {generation: 1, deletionTimestamp: null}");

    let reserved = "spec: {group: rbac.authorization.k8s.io, version: v1, names: {kind: Role, plural: roles}, packageRef: {name: v1}}";
    s.hub.object("spokesync.io/v1alpha1", "Facade", "roles.rbac.authorization.k8s.io", "", reserved);
    s.hub.expect_reason("facades/roles.rbac.authorization.k8s.io", "InvalidSpec", "belongs to Kubernetes");
    assert!(s.fleet.cli("status").unwrap().starts_with("InvalidSpec: facade roles"));
}

#[test]
fn the_failure_of_an_instance_that_can_have_no_status_shows_all_the_same() {
    let s = Scenario::start();
    package(&s, 1, "values.word");
    s.hub.define_widgets(false);
    facade(&s, TO_EAST);
    s.hub.expect_reason(FACADE, "ServedWithoutStatus", "");
    widget(&s, "a", "{}");
    s.hub.expect("workloadclusters/east", "status: {units: [{reason: RenderFailed}]}");
    assert!(s.fleet.cli("status").unwrap().contains("RenderFailed: widget "));
    let line = format!("wait widget.NS.test/a --namespace {}", s.fleet.namespace);
    assert!(s.fleet.cli(&s.hub.fill(&line)).unwrap_err().contains("no status subresource"));
}

#[test]
fn instances_go_to_the_hub_by_default_and_a_status_that_does_not_fit_hides_nothing_else() {
    let mut s = Scenario::start();
    s.agents.push(s.fleet.join(s.hub.api, "spokesync.io/hub=true"));
    package(&s, 1, "cluster.name");
    facade(&s, "simpleSchema: {status: {count: integer}}, statusFrom: {count: cluster.name}");
    let a = &widget(&s, "a", "{}");
    s.hub.expect(&s.own("configmaps", "a"), "data: {key: hub}");
    assert!(matches(&s.hub.expect_reason(a, "Compliant", ""), "{count: null, summary: {selected: 1}}"));
    s.hub.expect_reason(FACADE, "InvalidStatus", "status.count");
    s.hub.patch(FACADE, "spec: {statusFrom: {count: int(cluster.name)}}");
    s.hub.expect_reason(FACADE, "InvalidStatus", "statusFrom.count");
    s.hub.patch(FACADE, "spec: {statusFrom: {count: 'size('}}");
    s.hub.expect_reason(FACADE, "InvalidSpec", "statusFrom.count");
    s.hub.patch(FACADE, "spec: {statusFrom: {count: size(cluster.name)}, delivery: {rollout: {}}}");
    s.hub.expect(a, "status: {count: 3, rollout: {state: Complete}}");
    let line = format!("rollout status widget.NS.test/a --namespace {}", s.fleet.namespace);
    assert!(s.fleet.cli(&s.hub.fill(&line)).unwrap().starts_with("Complete"));
    s.hub.delete(a);
    s.hub.expect_gone(&s.own("configmaps", "a"));
}
