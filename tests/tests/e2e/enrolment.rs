//! New clusters. Stand-in CRDs and a second API server play the part of Cluster API and its providers.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spokesync_tests::{Api, Fleet, Lab};

use crate::{
    kubelet::Kubelet,
    scenario::{Site, example},
};

const SYSTEM: &str = "spokesync-system";
const AGENT: &str = "daemonsets/spokesync-system/spokesync-agent";

fn define_cluster_api(hub: &Api) {
    let kinds = [
        ("", "Cluster", "clusters"),
        ("ipam.", "IPAddressClaim", "ipaddressclaims"),
        ("ipam.", "IPAddress", "ipaddresses"),
        ("controlplane.", "KubeadmControlPlane", "kubeadmcontrolplanes"),
    ];
    for (prefix, kind, plural) in kinds {
        let group = format!("{prefix}cluster.x-k8s.io");
        hub.apply(&format!(
            "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: {plural}.{group}}}, spec: {{
              group: {group}, scope: Namespaced, names: {{kind: {kind}, plural: {plural}}}, versions: [{{name: v1beta1, served: true,
              storage: true, schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}]}}}}"
        ));
    }
    hub.kubectl("wait --for=condition=Established crd --all");
}

/// As Cluster API writes it, with `user` merged in.
fn publish_kubeconfig(hub: &Api, namespace: &str, cluster: &Api, user: Value) {
    let mut config: Value = serde_json::from_slice(&fs::read(&cluster.kubeconfig).unwrap()).unwrap();
    let server = config["clusters"][0]["cluster"].as_object_mut().unwrap();
    let authority = fs::read(server.remove("certificate-authority").unwrap().as_str().unwrap()).unwrap();
    server.insert("certificate-authority-data".into(), BASE64_STANDARD.encode(authority).into());
    config["users"][0]["user"].as_object_mut().unwrap().extend(user.as_object().unwrap().clone());
    let metadata = json!({"name": "lima-kubeconfig", "namespace": namespace});
    hub.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"value": config.to_string()}}).to_string());
}

fn set_up_enrolment(fleet: &Fleet<'_>) {
    let metadata = format!("{{name: spokesync-enrolment, namespace: {SYSTEM}}}");
    fleet.lab.hub.apply(&format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {metadata}, data: {{values.yaml: 'hub: localhost:{}'}}}}",
        fleet.address.port()
    ));
}

/// Lets its agent's pod run.
fn run_agent(lab: &Lab) -> Vec<spokesync_tests::Daemon> {
    let cluster = &lab.clusters[0];
    cluster.expect(AGENT, "{}");
    cluster.kubectl("--namespace spokesync-system create serviceaccount default");
    Kubelet::new(lab).run(cluster, AGENT)
}

#[test]
fn the_cluster_template_claims_an_address_and_its_cluster_is_enrolled_and_gets_what_its_labels_select() {
    let lab = Lab::start(&["lima"]);
    let fleet = Fleet::new(&lab, SYSTEM);
    let lima = &lab.clusters[0];
    let hub = &Site { api: &lab.hub, namespace: SYSTEM.into() };
    let _hub = fleet.start_hub(&[]);
    define_cluster_api(hub.api);
    let _own = fleet.join(hub.api, "spokesync.io/hub=true");
    hub.api.apply(&[example("cluster-template"), example("credentials")].join("---\n"));
    hub.expect_reason("deliveries/NS/lima", "WaitingForValues", "status.addressRef.name");
    hub.object("ipam.cluster.x-k8s.io/v1beta1", "IPAddress", "ip-7", "", "spec: {address: 192.0.2.7}");
    hub.patch("ipaddressclaims/NS/lima", "status: {addressRef: {name: ip-7}}");
    hub.expect("clusters/NS/lima", "spec: {controlPlaneEndpoint: {host: 192.0.2.7}}");
    let files = "[{content: '~AuthenticationConfiguration'}, {content: '~level: Metadata'}]";
    hub.expect("kubeadmcontrolplanes/NS/lima", &format!("spec: {{kubeadmConfigSpec: {{files: {files}}}}}"));

    hub.expect_event("EnrolmentFailed", "ConfigMap spokesync-enrolment");
    set_up_enrolment(&fleet);
    hub.expect_event("EnrolmentFailed", "Secret lima-kubeconfig: it does not exist");
    publish_kubeconfig(hub.api, SYSTEM, lima, json!({}));
    let _agent = run_agent(&lab);
    lima.expect("secrets/kube-system/cloud", "{}");
    let record = "workloadclusters/NS.lima";
    hub.expect(record, "metadata: {labels: {env: prod, spokesync.io/owner-namespace: NS}}");
    hub.patch("clusters/NS/lima", "metadata: {labels: {tier: gold}}");
    hub.expect(record, "metadata: {labels: {tier: gold}}");
    hub.expect("secrets/team-a/cloud", "data: {token: Y2hhbmdlLW1l}");

    hub.delete("deliveries/NS/lima");
    ["clusters/NS/lima", "ipaddressclaims/NS/lima", record].iter().for_each(|object| hub.expect_gone(object));
}

#[test]
fn a_tenant_enrols_only_by_grant_and_within_reach_and_cannot_attract_others_deliveries() {
    let lab = Lab::start(&["lima"]);
    let fleet = Fleet::new(&lab, SYSTEM);
    let lima = &lab.clusters[0];
    let hub = &Site { api: &lab.hub, namespace: "team".into() };
    define_cluster_api(hub.api);
    let mut process = fleet.start_hub(&[]);
    set_up_enrolment(&fleet);
    hub.api.apply(&example("credentials"));
    hub.kubectl("create namespace NS");
    let metadata = "annotations: {spokesync.io/enroll: 'true'}, labels: {env: prod, spokesync.io/hub: 'true', tenant.spokesync.io/use: ci}";
    hub.object("cluster.x-k8s.io/v1beta1", "Cluster", "lima", metadata, "");
    hub.expect_event("EnrolmentFailed", "no TenantGrant with enroll");
    hub.expect_gone("workloadclusters/team.lima");

    let ran = lab.folder().join("ran");
    let exec = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/touch", "args": [ran]}});
    publish_kubeconfig(hub.api, "team", lima, exec);
    let grant = "spec: {namespaceSelectors: [{matchLabels: {kubernetes.io/metadata.name: NS}}], clusterSelectors: [], enroll: true}";
    hub.object("spokesync.io/v1alpha1", "TenantGrant", "g", "", grant);
    hub.expect_event("EnrolmentFailed", "it has exec, which is refused");
    publish_kubeconfig(hub.api, "team", lima, json!({}));
    hub.expect_event("EnrolmentFailed", "--tenant-source-allow");
    assert!(!ran.exists() && lima.get(AGENT).is_null());

    process.stop();
    let _hub = fleet.start_hub(&["--tenant-source-allow=127.0.0.1/32"]);
    let _agent = run_agent(&lab);
    fleet.expect_connected("team.lima", true);
    let labels = json!({"spokesync.io/name": "team.lima", "spokesync.io/owner-namespace": "team", "tenant.spokesync.io/use": "ci"});
    assert_eq!(hub.get("workloadclusters/team.lima")["metadata"]["labels"], labels);
    hub.expect_reason("deliveries/spokesync-system/credentials", "NoClustersSelected", "");

    publish_kubeconfig(hub.api, SYSTEM, lima, json!({}));
    let system = Site { api: hub.api, namespace: SYSTEM.into() };
    system.object(
        "cluster.x-k8s.io/v1beta1",
        "Cluster",
        "lima",
        "annotations: {spokesync.io/enroll: 'true'}",
        "",
    );
    system.expect_event("EnrolmentFailed", "it has joined already");
    lima.expect(AGENT, "metadata: {generation: 1}");
}
