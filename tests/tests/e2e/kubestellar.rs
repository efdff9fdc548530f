//! What a user of KubeStellar brings along.

use crate::scenario::{CONFIG_MAPS, Scenario};

const BINDING: &str = "bindings.control.kubestellar.io/notice";

#[test]
fn a_hand_made_binding_is_delivered_as_written_until_a_policy_takes_it_over() {
    let s = Scenario::start();
    s.example("binding");
    s.east.expect("configmaps/NS/notice", "{}");
    let skipped =
        "status: {errors: ['~cluster lima is skipped'], conditions: [{status: 'False'}, {}, {}, {}]}";
    s.hub.expect(BINDING, skipped);

    s.hub.deployment("web");
    s.hub.control("StatusCollector", "c", "{combinedFields: [{name: count, type: COUNT}]}");
    let reference = |group: &str, resource: &str, name: &str, more: &str| {
        format!(
            "{{group: '{group}', version: v1, resource: {resource}, namespace: NS, name: {name}, resourceVersion: '1', {more}}}"
        )
    };
    let references = [
        reference("", "configmaps", "later", "createOnly: true"),
        reference("", "events", "never", ""),
        reference("apps", "deployments", "web", "wantSingletonReportedState: true, statusCollectors: [c]"),
    ];
    s.hub.patch(
        BINDING,
        &format!(
            "spec: {{destinations: [{{clusterId: east}}], workload: {{namespaceScope: [{}]}}}}",
            references.join(", ")
        ),
    );
    let written = s.hub.expect(
        BINDING,
        "status: {errors: ['~configmaps NS/later is skipped', '~events NS/never is skipped']}",
    );
    s.east.expect_gone("configmaps/NS/notice");
    s.east.expect("deployments/NS/web", "{}");
    s.east.patch_status("deployments/NS/web", "{replicas: 2}");
    let web = s.hub.expect("deployments/NS/web", "status: {replicas: 2}");
    let [web_uid, uid] = [&web, &written].map(|object| object["metadata"]["uid"].as_str().unwrap());
    s.hub.expect(&format!("combinedstatuses/NS/{web_uid}.{uid}"), "results: [{name: c}]");
    s.hub.config_map("later", "one");
    s.east.expect_value("later", "one");
    assert_eq!(s.hub.expect(BINDING, "status: {errors: [~never]}")["spec"], written["spec"]);

    s.policy("notice", "both", CONFIG_MAPS);
    s.hub.expect(BINDING, "{metadata: {ownerReferences: [{name: notice}]}, spec: {destinations: [{}, {}]}}");
    s.east.expect_gone("deployments/NS/web");
    s.expect_ready("notice", 2);
}

/// Returns the CRD's name.
pub fn define_managed_clusters(api: &spokesync_tests::Api) -> &'static str {
    let crd = "managedclusters.cluster.open-cluster-management.io";
    api.apply(&format!(
        "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: {crd}}}, spec: {{
          group: cluster.open-cluster-management.io, scope: Cluster, names: {{kind: ManagedCluster, plural: managedclusters}},
          versions: [{{name: v1, served: true, storage: true, schema: {{openAPIV3Schema: {{type: object}}}}}}]}}}}"
    ));
    spokesync_tests::eventually(|| api.try_kubectl(&["get", crd], ""));
    crd
}

#[test]
fn a_managed_cluster_lends_its_labels_and_annotations() {
    let mut s = Scenario::start();
    let crd = define_managed_clusters(s.hub.api);
    for name in ["east", "north"] {
        let metadata = "labels: {region: nordic, side: overridden}, annotations: {owner: ops}";
        s.hub.object("cluster.open-cluster-management.io/v1", "ManagedCluster", name, metadata, "");
    }
    let opt_in = "annotations: {control.kubestellar.io/expand-templates: 'true'}";
    s.hub.object("v1", "ConfigMap", "a", opt_in, "data: {key: '{{ .side }}-{{ .owner }}'}");
    s.hub.control(
        "BindingPolicy",
        "p",
        &format!("{{clusterSelectors: [{{matchLabels: {{region: nordic}}}}], downsync: [{CONFIG_MAPS}]}}"),
    );
    let delivered = s.east.expect_value("a", "east-ops");
    s.hub.expect("bindingpolicies/p", "status: {summary: {progress: 1/1}}");

    s.restart_hub();
    s.settle();
    assert_eq!(s.east.get("configmaps/NS/a"), delivered);
    s.hub.kubectl("label managedcluster east region-");
    s.east.expect_gone("configmaps/NS/a");
    s.hub.kubectl(&format!("delete crd {crd}"));
    s.settle();
}

#[test]
fn kubestellars_crds_and_finalizers_are_taken_over() {
    let mut s = Scenario::start();
    s.hub_process.stop();
    let older = r#"[{"op":"remove","path":"/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/summary"}]"#;
    s.hub.kubectl(&format!("patch crd bindingpolicies.control.kubestellar.io --field-manager kubestellar --type json --patch {older}"));
    s.hub.config_map("a", "one");
    s.policy("notice", "east", CONFIG_MAPS);
    s.hub.patch(
        "bindingpolicies/notice",
        "metadata: {finalizers: [bindingpolicy.kubestellar.io/kscontroller]}",
    );
    let finalizer = "finalizers: [transport.kubestellar.io/object-cleanup]";
    s.hub.object(
        "control.kubestellar.io/v1alpha1",
        "Binding",
        "notice",
        finalizer,
        "spec: {destinations: [{clusterId: old}]}",
    );
    let theirs = s.hub.get(BINDING);

    s.hub_process = s.fleet.start_hub(&[]);
    s.hub.expect(
        "bindingpolicies/notice",
        "status: {summary: {upToDate: 1}, errors: [\"~still KubeStellar's\"]}",
    );
    s.settle();
    assert_eq!(s.hub.get(BINDING), theirs);

    s.hub.delete(BINDING);
    s.hub.expect(BINDING, "{metadata: {finalizers: null}, spec: {destinations: [{clusterId: east}]}}");
    s.hub.expect("bindingpolicies/notice", "status: {errors: null}");
    s.hub.kubectl("delete bp notice --timeout 60s");
    s.east.expect_gone("configmaps/NS/a");
}

#[test]
fn what_ocm_applied_is_adopted_and_loses_that_owner() {
    let s = Scenario::start();
    let owners = "ownerReferences: [
        {apiVersion: work.open-cluster-management.io/v1, kind: AppliedManifestWork, name: w, uid: '1'},
        {apiVersion: v1, kind: Node, name: other, uid: '2'}]";
    s.east.kubectl("create namespace NS");
    let uids = ["applied", "created"].map(|name| {
        s.hub.config_map(name, "ours");
        s.east.object("v1", "ConfigMap", name, owners, "data: {key: theirs}");
        s.east.get(&format!("configmaps/NS/{name}"))["metadata"]["uid"].take()
    });
    s.policy(
        "p",
        "east",
        &format!("{CONFIG_MAPS}, {{namespaces: [NS], objectNames: [created], createOnly: true}}"),
    );
    s.expect_ready("p", 2);
    for ((name, value), uid) in [("applied", "ours"), ("created", "theirs")].iter().zip(uids) {
        let metadata = format!("{{uid: {uid}, ownerReferences: [{{kind: Node}}]}}");
        s.east.expect(
            &format!("configmaps/NS/{name}"),
            &format!("{{metadata: {metadata}, data: {{key: {value}}}}}"),
        );
    }
}

#[test]
fn labels_outlast_ocm_and_a_second_join() {
    let mut s = Scenario::start();
    let crd = define_managed_clusters(s.hub.api);
    s.hub.object(
        "cluster.open-cluster-management.io/v1",
        "ManagedCluster",
        "east",
        "labels: {lent: 'yes'}",
        "",
    );
    s.hub.kubectl("label wec east own=yes");
    s.hub.config_map("a", "one");
    let clusters = "[{matchLabels: {lent: 'yes', own: 'yes'}}]";
    s.hub.control(
        "BindingPolicy",
        "p",
        &format!("{{clusterSelectors: {clusters}, downsync: [{CONFIG_MAPS}]}}"),
    );
    let delivered = s.east.expect_value("a", "one");
    let listed = s.fleet.cli("clusters --selector lent=yes").unwrap();
    assert!(listed.contains("lent=yes") && !listed.contains("west"), "{listed}");

    s.hub.kubectl(&format!("delete crd {crd}"));
    s.settle();
    s.restart_hub();
    s.settle();
    assert_eq!(s.east.get("configmaps/NS/a"), delivered);

    s.agents[0].stop();
    s.hub.kubectl("delete wec east");
    s.hub.expect(&s.own("secrets", "spokesync-former-clusters"), "{}");
    s.agents[0] = s.fleet.start_agent(s.east.api, &["--token", &s.fleet.token("--cluster east")]);
    s.fleet.expect_connected("east", true);
    s.expect_ready("p", 1);
    s.hub.expect("bindingpolicies/p", "status: {summary: {progress: 1/1}}");
    assert_eq!(s.east.get("configmaps/NS/a"), delivered);
}
