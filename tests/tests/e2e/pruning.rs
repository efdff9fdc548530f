//! Only what is provably ours is deleted.

use crate::scenario::{CONFIG_MAPS, Scenario};

const RELEASED: &str = "metadata: {labels: {spokesync.io/managed: '~left-'}, deletionTimestamp: null}";

#[test]
fn an_object_that_was_there_is_adopted_and_later_left_in_place() {
    let s = Scenario::start();
    s.west.kubectl("create namespace NS");
    s.west.config_map("a", "theirs");
    let uid = s.west.get("configmaps/NS/a")["metadata"]["uid"].take();
    s.hub.config_map("a", "ours");
    s.policy("p", "both", CONFIG_MAPS);
    s.west.expect("configmaps/NS/a", &format!("{{metadata: {{uid: {uid}}}, data: {{key: ours}}}}"));
    s.west.expect_event("Adopted", "configmap/a");

    s.hub.delete("bindingpolicies/p");
    s.east.expect_gone("configmaps/NS/a");
    s.west.expect("configmaps/NS/a", RELEASED);
    s.west.expect_event("Released", "did not create it");
}

#[test]
fn a_copy_of_one_of_our_objects_is_not_ours() {
    let s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    let mut copy = s.east.expect_value("a", "one");
    for field in ["uid", "resourceVersion"] {
        copy["metadata"][field].take();
    }
    let mut create = |name: &str| {
        copy["metadata"]["name"] = name.into();
        s.east.api.try_kubectl(&["create", "--filename", "-"], &copy.to_string()).unwrap();
        copy["metadata"]["managedFields"].take();
        (format!("configmaps/NS/{name}"), s.east.get(&format!("configmaps/NS/{name}")))
    };
    let copies = [create("with-managed-fields"), create("without")];

    s.hub.delete("bindingpolicies/p");
    s.east.expect_gone("configmaps/NS/a");
    s.settle();
    for (object, as_created) in copies {
        assert_eq!(s.east.get(&object), as_created);
    }
}

#[test]
fn claims_are_kept_and_the_prune_annotation_decides_otherwise() {
    let s = Scenario::start();
    let claim = "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}";
    s.hub.object("v1", "PersistentVolumeClaim", "kept", "", claim);
    s.hub.object(
        "v1",
        "PersistentVolumeClaim",
        "scratch",
        "annotations: {spokesync.io/prune: enabled}",
        claim,
    );
    s.hub.object("v1", "ConfigMap", "precious", "annotations: {spokesync.io/prune: disabled}", "");
    s.policy("p", "east", "{resources: [persistentvolumeclaims, configmaps], namespaces: [NS]}");
    s.expect_ready("p", 3);

    s.hub.delete("bindingpolicies/p");
    s.east.expect("persistentvolumeclaims/NS/kept", RELEASED);
    s.east.expect("configmaps/NS/precious", RELEASED);
    // No controller is there to take its finalizer off.
    s.east.expect("persistentvolumeclaims/NS/scratch", "metadata: {deletionTimestamp: '~Z'}");
}

#[test]
fn a_namespace_is_deleted_only_if_nothing_of_others_is_in_it() {
    let s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "both", &format!("{CONFIG_MAPS}, {{resources: [namespaces], objectNames: [NS]}}"));
    s.expect_ready("p", 2);
    s.east.kubectl("--namespace NS create serviceaccount default");
    s.west.kubectl("--namespace NS create secret generic theirs");

    s.hub.delete("bindingpolicies/p");
    s.east.expect("namespaces/NS", "status: {phase: Terminating}");
    s.west.expect(
        "namespaces/NS",
        "{metadata: {labels: {spokesync.io/managed: left-occupied}}, status: {phase: Active}}",
    );
    s.west.expect_gone("configmaps/NS/a");
    s.west.expect_event("Released", "it still holds Secret/NS/theirs");
}

#[test]
fn a_crd_that_may_be_pruned_stays_while_others_use_it() {
    let s = Scenario::start();
    let crd = "customresourcedefinitions/widgets.NS.test";
    s.hub.define_widgets(true);
    s.hub.patch(crd, "metadata: {annotations: {spokesync.io/prune: enabled}}");
    s.hub.object("NS.test/v1", "Widget", "ours", "", "");
    s.policy(
        "p",
        "both",
        "{apiGroup: NS.test}, {resources: [customresourcedefinitions], objectNames: [widgets.NS.test]}",
    );
    s.expect_ready("p", 2);
    s.west.object("NS.test/v1", "Widget", "theirs", "", "");

    s.hub.delete("bindingpolicies/p");
    s.east.expect_gone(crd);
    s.west.expect(crd, RELEASED);
    s.west.expect_gone("widgets.NS.test/NS/ours");
}

#[test]
fn forbidding_pruning_also_protects_an_object_that_is_never_updated() {
    let s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "east", "{resources: [configmaps], namespaces: [NS], createOnly: true}");
    s.expect_ready("p", 1);
    s.hub.kubectl("--namespace NS annotate configmap a spokesync.io/prune=disabled");
    s.settle();
    s.hub.delete("bindingpolicies/p");
    s.east.expect("configmaps/NS/a", RELEASED);
}
