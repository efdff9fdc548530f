//! From policies to Bindings, and each change taking effect by itself.

use spokesync_tests::eventually;

use crate::scenario::{CONFIG_MAPS, Scenario};

#[test]
fn an_object_is_delivered_edited_and_removed_with_one_write_each() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    let before = s.east.api.writes("configmaps");
    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    for site in s.both() {
        site.expect(
            "configmaps/NS/a",
            "{data: {key: one}, metadata: {labels: {spokesync.io/managed: 'true'}}}",
        );
    }
    s.hub.config_map("a", "two");
    for site in s.both() {
        site.expect_value("a", "two");
    }
    s.hub.patch("configmaps/NS/a", "data: {key: null, other: x}");
    for site in s.both() {
        site.expect("configmaps/NS/a", "data: {key: null, other: x}");
    }
    s.hub.delete("configmaps/NS/a");
    for site in s.both() {
        site.expect_gone("configmaps/NS/a");
    }

    s.settle();
    assert_eq!(s.east.api.writes("configmaps") - before, 4.0);
    s.west
        .expect("namespaces/NS", "metadata: {labels: {spokesync.io/managed: null}, deletionTimestamp: null}");
}

#[test]
fn labels_of_objects_namespaces_and_clusters_and_the_policy_itself_all_take_effect() {
    let s = Scenario::start();
    let object = "configmaps/NS/a";
    s.hub.config_map("a", "one");
    let selectors =
        "namespaceSelectors: [{matchLabels: {team: NS}}], objectSelectors: [{matchLabels: {ship: it}}]";
    s.policy("p", "east", &format!("{{resources: [configmaps], {selectors}}}"));
    s.hub.kubectl("label namespace NS team=NS");
    s.expect_ready("p", 0);

    s.hub.kubectl("--namespace NS label configmap a ship=it");
    s.east.expect_value("a", "one");
    s.hub.kubectl("label namespace NS team-");
    s.east.expect_gone(object);
    s.hub.kubectl("label namespace NS team=NS");
    s.east.expect_value("a", "one");

    s.hub.kubectl("label --overwrite wec west side=east");
    s.west.expect_value("a", "one");
    s.hub.kubectl("label wec east side-");
    s.east.expect_gone(object);

    s.hub.patch("bindingpolicies/p", "spec: {clusterSelectors: [{matchLabels: {spokesync.io/name: east}}]}");
    s.east.expect_value("a", "one");
    s.west.expect_gone(object);
    s.hub.kubectl("--namespace NS label configmap a ship-");
    s.east.expect_gone(object);
}

#[test]
fn each_policy_has_a_binding_that_cannot_be_edited_or_deleted_for_long() {
    let s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy(
        "p",
        "both",
        "{resources: [configmaps], namespaces: [NS], createOnly: true}, {objectNames: [NS]}",
    );
    let binding = "bindings.control.kubestellar.io/p";
    let resolved = "
        metadata: {ownerReferences: [{kind: BindingPolicy, name: p, controller: true, blockOwnerDeletion: false}]}
        spec:
          destinations: [{clusterId: east}, {clusterId: west}]
          workload:
            clusterScope: [{group: '', version: v1, resource: namespaces, name: NS, createOnly: null}]
            namespaceScope: [{group: '', resource: configmaps, namespace: NS, name: a, createOnly: true}]
        status: {summary: {upToDate: 2}}";
    s.hub.expect(binding, resolved);
    let delivered = s.west.expect_value("a", "one");

    s.hub.patch(binding, "spec: {destinations: [{clusterId: east}]}");
    s.hub.expect(binding, resolved);
    s.hub.delete(binding);
    s.hub.expect(binding, resolved);
    s.settle();
    assert_eq!(s.west.get("configmaps/NS/a"), delivered);

    s.hub.delete("bindingpolicies/p");
    s.hub.expect_gone(binding);
    s.west.expect_gone("configmaps/NS/a");
}

#[test]
fn a_kind_that_arrives_later_is_delivered_with_its_crd() {
    let s = Scenario::start();
    s.policy(
        "p",
        "both",
        "{apiGroup: NS.test}, {resources: [customresourcedefinitions], objectNames: [widgets.NS.test]}",
    );
    s.expect_ready("p", 0);
    s.hub.define_widgets(true);
    s.hub.object("NS.test/v1", "Widget", "w", "", "spec: {size: 9007199254740993}");
    for site in s.both() {
        site.expect("widgets.NS.test/NS/w", "spec: {size: 9007199254740993}");
    }
    s.expect_ready("p", 2);

    s.hub.delete("bindingpolicies/p");
    s.east.expect_gone("widgets.NS.test/NS/w");
    s.east.expect(
        "customresourcedefinitions/widgets.NS.test",
        "metadata: {labels: {spokesync.io/managed: left-holdsdata}, deletionTimestamp: null}",
    );
}

#[test]
fn policies_share_one_watch_per_kind_which_ends_with_the_last_of_them() {
    let s = Scenario::start();
    let expect_watched = |kinds: f64| {
        eventually(|| {
            let watched = s.hub_process.metric("spokesync_hub_watched_kinds");
            (watched == kinds).then_some(()).ok_or(format!("{watched} kinds are watched"))
        });
    };
    let idle = s.hub_process.metric("spokesync_hub_watched_kinds");
    for policy in ["p", "q"] {
        s.policy(policy, "both", "{resources: [roles], namespaces: [NS]}");
        s.expect_ready(policy, 0);
    }
    expect_watched(idle + 1.0);
    s.hub.kubectl("delete bp p q");
    expect_watched(idle);
}

#[test]
fn the_hubs_own_records_and_credentials_are_never_delivered() {
    let s = Scenario::start();
    s.hub.config_map("kube-root-ca.crt", "ca");
    let account = "annotations: {kubernetes.io/service-account.name: a}";
    s.hub.object("v1", "Secret", "token", account, "type: kubernetes.io/service-account-token");
    s.hub.object("v1", "Secret", "wanted", "", "stringData: {a: b}");
    s.policy("p", "east", &format!("{{namespaces: [NS, {}]}}", s.fleet.namespace));
    s.expect_ready("p", 1);
    s.east.expect("secrets/NS/wanted", "data: {a: Yg==}");
}
