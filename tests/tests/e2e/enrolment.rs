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
        ("", "MachineDeployment", "machinedeployments"),
        ("bootstrap.", "KubeadmConfigTemplate", "kubeadmconfigtemplates"),
        ("infrastructure.", "DevCluster", "devclusters"),
        ("infrastructure.", "DevMachineTemplate", "devmachinetemplates"),
        ("controlplane.", "KubeadmControlPlane", "kubeadmcontrolplanes"),
    ];
    for (prefix, kind, plural) in kinds {
        let group = format!("{prefix}cluster.x-k8s.io");
        hub.apply(&format!(
            "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: {plural}.{group}}}, spec: {{
              group: {group}, scope: Namespaced, names: {{kind: {kind}, plural: {plural}}}, versions: [{{name: v1beta2, served: true,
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
fn the_cluster_of_the_template_is_enrolled_gets_what_its_labels_select_and_is_cleaned_up_before_it_goes() {
    let lab = Lab::start(&["lima"]);
    let fleet = Fleet::new(&lab, SYSTEM);
    let lima = &lab.clusters[0];
    let hub = &Site { api: &lab.hub, namespace: SYSTEM.into() };
    let _hub = fleet.start_hub(&[]);
    define_cluster_api(hub.api);
    let _own = fleet.join(hub.api, "spokesync.io/hub=true");
    hub.api.apply(&[example("cluster-template"), example("credentials")].join("---\n"));
    hub.expect("clusters/NS/lima", "spec: {infrastructureRef: {kind: DevCluster}}");
    hub.patch("clusters/NS/lima", "metadata: {finalizers: [cluster.cluster.x-k8s.io]}");
    let files = "[{content: '~AuthenticationConfiguration'}, {content: '~level: Metadata'}]";
    hub.expect("kubeadmcontrolplanes/NS/lima", &format!("spec: {{kubeadmConfigSpec: {{files: {files}}}}}"));

    hub.expect_event("EnrolmentFailed", "ConfigMap spokesync-enrolment");
    set_up_enrolment(&fleet);
    hub.expect_event("EnrolmentFailed", "Secret lima-kubeconfig: it does not exist");
    publish_kubeconfig(hub.api, SYSTEM, lima, json!({}));
    let _agent = run_agent(&lab);
    lima.expect(AGENT, "spec: {template: {spec: {hostNetwork: true}}}");
    lima.expect("secrets/kube-system/cloud", "{}");
    let record = "workloadclusters/NS.lima";
    hub.expect(record, "metadata: {labels: {env: prod, spokesync.io/owner-namespace: NS}}");
    hub.patch("clusters/NS/lima", "metadata: {labels: {tier: gold}}");
    hub.expect(record, "metadata: {labels: {tier: gold}}");
    hub.expect("secrets/team-a/cloud", "data: {token: Y2hhbmdlLW1l}");

    delete_the_cluster(&lab, hub);
    for object in ["clusters/NS/lima", "kubeadmcontrolplanes/NS/lima", record] {
        hub.expect_gone(object);
    }
}

/// Deletes the template's Delivery while its cluster has a load balancer, which the agent would bring back, and a volume.
fn delete_the_cluster(lab: &Lab, hub: &Site<'_>) {
    let lima = &lab.clusters[0];
    let _controllers = lab.run_controllers(lima, "resourcequota,pvc-protection");
    let service = "{apiVersion: v1, kind: Service, metadata: {name: front}, spec: {type: LoadBalancer, ports: [{port: 80}]}}";
    let component = format!(
        "{{name: front, targetNamespace: default, stages: [{{manifests: {{inline: '{service}'}}}}]}}"
    );
    let spec =
        format!("spec: {{clusterSelectors: [{{matchLabels: {{env: prod}}}}], components: [{component}]}}");
    hub.object("spokesync.io/v1alpha1", "Delivery", "front", "", &spec);
    let front = "services/default/front";
    lima.expect(front, "{}");
    lima.patch(front, "metadata: {finalizers: [service.kubernetes.io/load-balancer-cleanup]}");
    let claim = "persistentvolumeclaims/default/data";
    lima.apply("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}");

    hub.delete("deliveries/NS/lima");
    let waiting = "{spec: {paused: true}, metadata: {annotations: {spokesync.io/cleanup-message: '~Service default/front'}}}";
    hub.expect("clusters/NS/lima", waiting);
    lima.expect(front, "metadata: {deletionTimestamp: '~Z'}");
    lima.expect(claim, "metadata: {deletionTimestamp: null}");
    hub.patch("clusters/NS/lima", "metadata: {annotations: {spokesync.io/cleanup: Volumes}}");
    lima.expect_gone(claim);
    hub.expect("clusters/NS/lima", waiting);

    lima.expect("resourcequotas/default/spokesync-cleanup", "status: {hard: {services.loadbalancers: '0'}}");
    lima.patch(front, "metadata: {finalizers: null}");
    hub.expect(
        "clusters/NS/lima",
        "{spec: {paused: null}, metadata: {annotations: {spokesync.io/cleanup-state: Done}}}",
    );
    hub.expect_reason("deliveries/NS/front", "ApplyFailed", "spokesync-cleanup");
    assert!(lima.get(front).is_null() && !lima.get("services/default/kubernetes").is_null());
    // Cluster API needs the parts until it has taken the cluster down.
    hub.expect("kubeadmcontrolplanes/NS/lima", "metadata: {deletionTimestamp: null}");
    hub.patch("clusters/NS/lima", "metadata: {finalizers: null}");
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
    hub.object("cluster.x-k8s.io/v1beta2", "Cluster", "lima", metadata, "");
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
        "cluster.x-k8s.io/v1beta2",
        "Cluster",
        "lima",
        "annotations: {spokesync.io/enroll: 'true'}",
        "",
    );
    system.expect_event("EnrolmentFailed", "it has joined already");
    lima.expect(AGENT, "metadata: {generation: 1}");
}
