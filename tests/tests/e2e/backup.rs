//! Moving a fleet to another API server: from a backup, and from KubeStellar.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::Value;
use spokesync_tests::{Api, Fleet, Lab, bench::writes, eventually, repository};

use crate::kubestellar::define_managed_clusters;

/// What the hub's API server adds to, in ways that must not become content.
const AWKWARD: &str = "
{apiVersion: v1, kind: Namespace, metadata: {name: default, labels: {team: a}}}
---
{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: gears.example.com, labels: {app: shop}}, spec: {
  group: example.com, scope: Namespaced, names: {kind: Gear, plural: gears},
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: open, namespace: default}, spec: {type: NodePort, ports: [{port: 80}]}}
---
{apiVersion: batch/v1, kind: Job, metadata: {name: once, namespace: default},
 spec: {suspend: true, template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}}
---
{apiVersion: control.kubestellar.io/v1alpha1, kind: BindingPolicy, metadata: {name: awkward}, spec: {
  clusterSelectors: [{matchLabels: {region: north}}], downsync: [{objectNames: [open, once, g], namespaceSelectors: [{matchLabels: {team: a}}]}]}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: files, namespace: spokesync-system},
 data: {a.yaml: '{apiVersion: v1, kind: ConfigMap, metadata: {name: rendered}, data: {word: \"${word}\"}}'}}
---
{apiVersion: v1, kind: Secret, metadata: {name: words, namespace: spokesync-system}, stringData: {word: hei}}
---
{apiVersion: spokesync.io/v1alpha1, kind: Source, metadata: {name: files, namespace: spokesync-system}, spec: {configMap: {name: files}}}
---
{apiVersion: spokesync.io/v1alpha1, kind: Package, metadata: {name: words, namespace: spokesync-system},
 spec: {family: words, version: 1.0.0, stages: [{sourceRef: {name: files}, manifests: {}, substitute: true}]}}
---
{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {name: d, namespace: spokesync-system}, spec: {clusterSelectors: [{}], components: [
  {name: c, valuesFrom: [{kind: Secret, name: words, key: '*'}], packageRef: {name: words}}]}}";

fn apply_examples(api: &Api, names: &[&str]) {
    for name in names {
        let text = fs::read_to_string(repository().join(format!("examples/{name}.yaml"))).unwrap();
        api.try_kubectl(&["apply", "--server-side", "--filename=-"], &text).unwrap();
    }
}

fn manage(api: &Api, labels: &str) {
    define_managed_clusters(api);
    api.apply(&format!("{{apiVersion: cluster.open-cluster-management.io/v1, kind: ManagedCluster, metadata: {{name: oslo, labels: {labels}}}}}"));
}

/// Each with its UID and resourceVersion.
fn delivered(api: &Api) -> String {
    let columns = "custom-columns=:.kind,:.metadata.name,:.metadata.uid,:.metadata.resourceVersion";
    api.kubectl(&format!("get ns,crd,cm,svc,deploy,job,gear --all-namespaces --selector spokesync.io/managed --no-headers --output {columns}"))
}

#[test]
fn a_backup_restored_into_an_empty_api_server_changes_nothing_on_clusters() {
    let lab = Lab::start(&["oslo"]);
    let empty = Lab::start(&[]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let oslo = &lab.clusters[0];
    let mut hub = fleet.start_hub(&[]);
    let agent = fleet.join(oslo, "env=prod");
    manage(&lab.hub, "{region: north}");
    apply_examples(&lab.hub, &["shop", "templates", "transform", "binding"]);
    lab.hub.patch("bindings.control.kubestellar.io/notice", "spec: {destinations: [{clusterId: oslo}]}");
    lab.hub.apply(AWKWARD);
    let gear = "---\n{apiVersion: example.com/v1, kind: Gear, metadata: {name: g, namespace: default}}";
    eventually(|| lab.hub.try_kubectl(&["create", "--filename=-"], gear));
    let wait = |fleet: &Fleet<'_>| {
        for owner in ["bp/shop", "bp/site", "bp/lean", "bp/awkward", "bdg/notice", "delivery/d"] {
            fleet.cli(&format!("wait {owner} --timeout 60s")).unwrap();
        }
    };
    wait(&fleet);
    // The Delivery is backed up while an undo holds it on a revision that was approved.
    let d = "deliveries/spokesync-system/d";
    lab.hub.expect(d, "status: {history: [{result: Delivered}]}");
    lab.hub.patch(d, "spec: {rollout: {steps: [{name: all, clusterSelectors: [{}], approval: {}}]}}");
    for (word, revision) in [("hallo", 2), ("moi", 3)] {
        lab.hub.patch("secrets/spokesync-system/words", &format!("stringData: {{word: {word}}}"));
        lab.hub.expect(d, &format!("status: {{rollout: {{awaiting: {{revision: {revision}}}}}}}"));
        fleet.cli("rollout approve delivery/d").unwrap();
        oslo.expect("configmaps/default/rendered", &format!("data: {{word: {word}}}"));
    }
    fleet.cli("rollout undo delivery/d --to 2").unwrap();
    wait(&fleet);
    let history = fleet.cli("history delivery/d").unwrap();
    let before = delivered(oslo);
    assert_eq!(before.lines().count(), 12, "{before}");

    let file = lab.folder().join("fleet.backup");
    let cut = lab.folder().join("cut.backup");
    fleet.cli(&format!("backup {}", file.display())).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let restore = format!("restore {}", file.display());
    assert!(fleet.cli(&restore).unwrap_err().contains("a hub is running"));
    hub.stop();

    let restored = Fleet { address: fleet.address, ..Fleet::new(&empty, "spokesync-system") };
    fs::write(&cut, fs::read(&file).unwrap().split_last().unwrap().1).unwrap();
    assert!(restored.cli(&format!("restore {}", cut.display())).unwrap_err().contains("cut short"));
    assert!(empty.hub.get("namespaces/spokesync-system").is_null());
    // As when the chart was installed first: it has made a CA of its own.
    restored.start_replica(spokesync_tests::free_address(), &[]).wait_for_log("accepting agents");
    for _ in 0..2 {
        let output = restored.cli_command(&restore).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && said.lines().count() == 2, "{said}");
    }

    let hub = restored.start_hub(&[]);
    wait(&restored);
    assert_eq!(delivered(oslo), before);
    assert_eq!(restored.cli("history delivery/d").unwrap(), history);
    assert_eq!(hub.metric("spokesync_hub_objects_sent_total"), 0.0);
    assert_eq!(agent.log().matches("joined the hub").count(), 1);
    assert_eq!(empty.hub.get("workloadclusters/oslo")["status"]["heldDeletions"], Value::Null);
    empty.hub.expect("jobs/default/once", "spec: {suspend: true}");
    let edit = fs::read_to_string(repository().join("examples/shop.yaml")).unwrap().replace("hello", "again");
    empty.hub.try_kubectl(&["apply", "--server-side", "--filename=-"], &edit).unwrap();
    oslo.expect("configmaps/shop/settings", "data: {greeting: again}");
}

#[test]
fn a_backup_does_not_replace_the_ca_of_another_fleet() {
    let mut s = crate::scenario::Scenario::hub_only(&[]);
    let file = s.fleet.lab.folder().join("other.backup");
    s.fleet.cli(&format!("backup {}", file.display())).unwrap();
    s.hub_process.stop();
    s.hub.kubectl(&format!("--namespace {} delete secret spokesync-ca", s.fleet.namespace));
    s.hub_process = s.fleet.start_hub(&[]);
    s.agents.push(s.fleet.join(s.east.api, "env=prod"));
    s.hub_process.stop();
    assert!(s.fleet.cli(&format!("restore {}", file.display())).unwrap_err().contains("another fleet"));
}

const OF_KUBESTELLAR: &str = "
{apiVersion: v1, kind: Service, spec: {clusterIP: ADDRESS, ports: [{port: 80}]}, metadata: {name: fixed, namespace: shop, labels: {app: shop},
 annotations: {meta.helm.sh/release-name: r, meta.helm.sh/release-namespace: shop}}}
---
{apiVersion: v1, kind: Service, metadata: {name: clashing, namespace: shop, labels: {app: shop}}, spec: {type: NodePort, ports: [{port: 80, nodePort: 30007}]}}
---
{apiVersion: v1, kind: Secret, type: helm.sh/release.v1, metadata: {name: sh.helm.release.v1.r.v1, namespace: shop, labels: {owner: helm, name: r}}}
---
{apiVersion: v1, kind: Secret, type: helm.sh/release.v1, metadata: {name: sh.helm.release.v1.other.v1, namespace: shop, labels: {owner: helm, name: other}}}
---
{apiVersion: control.kubestellar.io/v1alpha1, kind: Binding, metadata: {name: shop}, spec: {destinations: [{clusterId: oslo}], workload: {namespaceScope: [
  {group: '', version: v1, resource: services, namespace: shop, name: fixed, resourceVersion: '1'},
  {group: '', version: v1, resource: secrets, namespace: shop, name: token, resourceVersion: '1'}]}}}";

#[test]
fn a_kubestellar_fleet_is_copied_and_its_clusters_can_then_join() {
    let lab = Lab::start(&["wds", "its", "oslo"]);
    let [wds, its, oslo] = &lab.clusters[..] else { unreachable!() };
    for kind in ["bindingpolicies", "bindings", "customtransforms"] {
        let crd = repository().join(format!("deploy/crds/{kind}.control.kubestellar.io.yaml"));
        wds.try_kubectl(&["create", "--filename", crd.to_str().unwrap()], "").unwrap();
        eventually(|| wds.try_kubectl(&["get", &format!("{kind}.control.kubestellar.io")], ""));
    }
    [wds, its].iter().for_each(|api| drop(api.kubectl("create namespace customization-properties")));
    apply_examples(wds, &["shop", "templates", "transform"]);
    wds.kubectl("--namespace shop create configmap unselected");
    wds.patch("bindingpolicies/shop", "metadata: {finalizers: [bindingpolicy.kubestellar.io/kscontroller]}");
    its.kubectl("--namespace customization-properties create configmap oslo --from-literal tier=platinum");
    manage(its, "{env: prod}");
    let first = wds.get("services/default/kubernetes")["spec"]["clusterIP"].take();
    wds.apply(&OF_KUBESTELLAR.replace("ADDRESS", &format!("{}0", first.as_str().unwrap())));

    let fleet = Fleet::new(&lab, "spokesync-system");
    let _hub = fleet.start_hub(&[]);
    let import = |wds: &Api| {
        fleet.cli(&format!(
            "import kubestellar --wds {} --its {}",
            wds.kubeconfig.display(),
            its.kubeconfig.display()
        ))
    };
    assert!(import(&lab.hub).unwrap_err().contains("it is the new hub itself"));
    let before = [wds, its].map(writes);
    lab.hub.apply("{apiVersion: v1, kind: Service, metadata: {name: taken, namespace: default}, spec: {type: NodePort, ports: [{port: 80, nodePort: 30007}]}}");
    let said = import(wds).unwrap_err();
    assert!(said.contains("Service shop/clashing") && said.contains("1 object cannot be created"), "{said}");
    lab.hub.expect("bindingpolicies/shop", "{}");
    lab.hub.expect("secrets/shop/sh.helm.release.v1.r.v1", "type: helm.sh/release.v1");
    assert!(lab.hub.get("secrets/shop/sh.helm.release.v1.other.v1").is_null());
    assert_ne!(
        lab.hub.get("services/shop/fixed")["spec"]["clusterIP"],
        wds.get("services/shop/fixed")["spec"]["clusterIP"]
    );
    lab.hub.delete("services/default/taken");
    let differences = eventually(|| import(wds));
    let wanted =
        ["shop: only the source selects secrets shop/token", "shop: only this hub selects services shop/web"];
    assert!(wanted.iter().all(|line| differences.contains(line)), "{differences}");
    assert!(!differences.contains("shop/fixed") && !differences.contains("cluster oslo"), "{differences}");
    assert_eq!([wds, its].map(writes), before);
    lab.hub.expect("bindingpolicies/shop", "metadata: {finalizers: null}");
    assert!(lab.hub.get("configmaps/shop/unselected").is_null());

    let _agent = fleet.start_agent(oslo, &["--token", &fleet.token("--cluster oslo")]);
    oslo.expect("deployments/shop/web", "{}");
    oslo.expect("deployments/default/lean", "spec: {replicas: 1}");
    oslo.expect("configmaps/default/site", "data: {tier: platinum, url: 'https://oslo.prod.example.com'}");
}
