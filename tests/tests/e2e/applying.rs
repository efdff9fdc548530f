//! What the agent does with the objects that it is sent.

use serde_json::json;

use crate::scenario::{CONFIG_MAPS, Scenario};

#[test]
fn every_sort_of_drift_is_repaired_and_what_others_add_stays() {
    let s = Scenario::start();
    let object = "configmaps/NS/a";
    s.hub.config_map("a", "one");
    s.hub.deployment("web");
    s.policy("p", "east", "{resources: [configmaps, deployments], namespaces: [NS]}");
    s.expect_ready("p", 2);

    let intact = "{data: {key: one}, metadata: {labels: {spokesync.io/managed: 'true'}}}";
    for drift in ["data: {key: mine}", "data: null", "metadata: {labels: null}"] {
        s.east.patch(object, drift);
        s.east.expect(object, intact);
    }
    s.east.delete(object);
    s.east.expect(object, intact);
    s.east.kubectl("--namespace NS scale deployment web --replicas 9");
    s.east.expect("deployments/NS/web", "spec: {replicas: 2}");

    let bare = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a, namespace: NS, managedFields: [{}]}}";
    s.east.api.try_kubectl(&["replace", "--filename", "-"], &s.east.fill(&format!("---\n{bare}"))).unwrap();
    s.east.expect(object, intact);
    s.east.patch(object, "data: {added: here}");
    let added = s.east.get(object);
    s.settle();
    assert_eq!(s.east.get(object), added);

    // Through all of that, it stayed an object that spokesync created.
    s.hub.delete(object);
    s.east.expect_gone(object);
}

#[test]
fn create_only_creates_what_is_missing_and_touches_nothing_that_is_there() {
    let s = Scenario::start();
    let object = "configmaps/NS/a";
    s.west.kubectl("create namespace NS");
    s.west.config_map("a", "theirs");
    let theirs = s.west.get(object);
    s.hub.config_map("a", "one");
    s.policy("p", "both", "{resources: [configmaps], namespaces: [NS], createOnly: true}");
    s.east.expect_value("a", "one");
    // With two policies, one that says createOnly is enough.
    s.policy("q", "both", CONFIG_MAPS);

    s.east.patch(object, "data: {key: local}");
    s.hub.config_map("a", "two");
    s.settle();
    s.expect_ready("p", 1);
    s.east.expect_value("a", "local");
    s.east.delete(object);
    s.east.expect_value("a", "two");

    s.hub.delete(object);
    s.east.expect_gone(object);
    s.settle();
    assert_eq!(s.west.get(object), theirs);

    s.hub.config_map("a", "three");
    s.expect_ready("p", 1);
    s.west.delete(object);
    s.west.expect_value("a", "three");
}

#[test]
fn an_object_stays_untouched_while_any_policy_sends_it() {
    let s = Scenario::start();
    let object = "configmaps/NS/a";
    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    s.policy("q", "east", CONFIG_MAPS);
    s.expect_ready("q", 1);
    let delivered = s.east.get(object);

    s.hub.delete("bindingpolicies/p");
    s.west.expect_gone(object);
    s.settle();
    assert_eq!(s.east.get(object), delivered);
    s.hub.delete("bindingpolicies/q");
    s.east.expect_gone(object);
}

#[test]
fn an_object_that_moves_between_policies_is_not_recreated() {
    let s = Scenario::start();
    s.hub.object("v1", "ConfigMap", "a", "labels: {owner: p}", "");
    for policy in ["p", "q"] {
        s.policy(
            policy,
            "east",
            &format!("{{namespaces: [NS], objectSelectors: [{{matchLabels: {{owner: {policy}}}}}]}}"),
        );
    }
    s.expect_ready("q", 0);
    let uid = s.east.expect("configmaps/NS/a", "{}")["metadata"]["uid"].take();
    s.hub.kubectl("--namespace NS label --overwrite configmap a owner=q");
    s.east.expect("configmaps/NS/a", &format!("metadata: {{labels: {{owner: q}}, uid: {uid}}}"));
}

#[test]
fn each_cluster_allocates_for_itself_what_the_hub_allocated() {
    let s = Scenario::start();
    let ports = "ports: [{name: a, port: 1}, {name: b, port: 2, nodePort: 30011}]";
    s.hub.object(
        "v1",
        "Service",
        "web",
        "finalizers: [example.com/hub]",
        &format!("spec: {{type: NodePort, {ports}}}"),
    );
    s.hub.object("v1", "Service", "headless", "", "spec: {clusterIP: None, ports: [{port: 1}]}");
    s.hub.job("j");
    s.policy("p", "east", "{resources: [services, jobs], namespaces: [NS]}");
    s.expect_ready("p", 3);

    s.east.expect(
        "services/NS/web",
        "{metadata: {finalizers: null}, spec: {clusterIP: '~10.101.', ports: [{}, {nodePort: 30011}]}}",
    );
    s.east.expect("services/NS/headless", "spec: {clusterIP: None}");
    let job = s.east.expect("jobs/NS/j", "spec: {suspend: false}");
    assert_eq!(
        job["spec"]["selector"]["matchLabels"]["batch.kubernetes.io/controller-uid"],
        job["metadata"]["uid"]
    );

    s.hub.kubectl("--namespace NS label service/web job/j edited=again");
    for object in ["services/NS/web", "jobs/NS/j"] {
        s.east.expect(object, "metadata: {labels: {edited: again}}");
    }
}

#[test]
fn every_string_and_name_arrives_byte_for_byte() {
    let s = Scenario::start();
    for site in s.both() {
        site.define_widgets(true);
    }
    s.hub.define_widgets(true);
    let every: String =
        ('\0'..='\u{3000}').chain('\u{fdd0}'..='\u{10010}').chain(['😀', char::MAX]).collect();
    let spec = json!({
        "every": every, "spaced": " a \u{2028} b \u{85} c \r\n\t", "slash": "\\/ \\u0041 \"", "yaml": ["yes", "0644", "~", "*a"],
        "<<": {"merged": "no"}, "k".repeat(2000): 1, "": "empty key", "numbers": [i64::MAX, i64::MIN, 0.1, 1e100],
    });
    let namespace = &s.hub.namespace;
    let hub = &s.hub.api.kube;
    let widgets = spokesync_runtime::ResourceType::new(&s.hub.fill("NS.test"), "v1", "Widget", "widgets");
    let widget = json!({"apiVersion": widgets.api_version(), "kind": "Widget", "metadata": {"name": "w"}, "spec": spec});
    spokesync_tests::block_on(hub.create(&widgets, namespace, &widget)).unwrap();
    s.hub.object("rbac.authorization.k8s.io/v1", "Role", "'system:a b?c#é'", "", "");
    s.policy("p", "both", "{resources: [widgets, roles], namespaces: [NS]}");
    s.expect_ready("p", 2);

    assert!(s.west.get("widgets.NS.test/NS/w")["spec"] == spec);
    s.west.expect("roles/NS/system:a b?c#é", "{}");
}

#[test]
fn a_unit_larger_than_any_frame_arrives_whole() {
    let s = Scenario::start();
    let config_maps = spokesync_runtime::ResourceType::new("", "v1", "ConfigMap", "configmaps");
    for index in 0..60 {
        let size = if index < 6 { 1_000_000 } else { 10 };
        let object = json!({"metadata": {"name": format!("c{index}")}, "data": {"key": "x".repeat(size)}});
        spokesync_tests::block_on(s.hub.api.kube.create(&config_maps, &s.hub.namespace, &object)).unwrap();
    }
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 60);
    assert_eq!(s.east.kubectl("--namespace NS get configmaps --no-headers").lines().count(), 60);
    s.hub.kubectl("--namespace NS delete configmaps --all --wait=false");
    s.east.expect_gone("configmaps/NS/c5");
}
