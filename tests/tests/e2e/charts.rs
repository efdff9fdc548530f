//! A real `helm install` of each chart, and the main job through what it has rendered.

use std::{fs, path::Path, process::Command};

use spokesync_tests::{
    Api, Daemon, Lab, Repository, Web, eventually, isolated, kubernetes_path, product, repository, run,
};

use crate::kubelet::Kubelet;

const HUB: &str = "deployments/spokesync-system/spokesync-hub";
const STORE: &str = "statefulsets/spokesync-system/spokesync-hub-store";
const AGENT: &str = "daemonsets/spokesync-system/spokesync-agent";
const HUB_CHART: &str = "spokesync-hub deploy/charts/spokesync-hub --namespace spokesync-system";

/// Runs a line of shell that calls helm.
pub fn helm(kubeconfig: &Path, line: &str) -> Result<String, String> {
    let home = tempfile::tempdir().unwrap();
    let mut shell = isolated("/bin/sh".as_ref());
    shell
        .env("PATH", kubernetes_path("helm").parent().unwrap())
        .env("HOME", home.path())
        .env("KUBECONFIG", kubeconfig);
    run(shell.args(["-c", line]).current_dir(repository()))
}

fn restrict(api: &Api) {
    api.apply("{apiVersion: v1, kind: Namespace, metadata: {name: spokesync-system, labels: {pod-security.kubernetes.io/enforce: restricted}}}");
    api.apply(
        "{apiVersion: v1, kind: ServiceAccount, metadata: {name: default, namespace: spokesync-system}}",
    );
}

fn cli(hub: &Api, line: &str) -> Command {
    let mut command = product("spokesync");
    command.arg("--kubeconfig").arg(&hub.kubeconfig).args(line.split(' '));
    command
}

/// By the line that `token create` prints.
fn add_cluster(kubelet: &mut Kubelet<'_>, hub: &Api, cluster: &Api) -> Vec<Daemon> {
    restrict(cluster);
    let create = "token create --cluster oslo --label env=prod --hub spokesync-hub.spokesync-system.svc:7443 --image example.com:5000/spokesync:2";
    let said = String::from_utf8(cli(hub, create).output().unwrap().stderr).unwrap();
    helm(&cluster.kubeconfig, said.lines().last().unwrap()).unwrap();
    cluster
        .expect(AGENT, "spec: {template: {spec: {containers: [{image: 'example.com:5000/spokesync:2'}]}}}");
    kubelet.run(cluster, AGENT)
}

fn main_job(hub: &Api, cluster: &Api) {
    hub.apply(&fs::read_to_string(repository().join("examples/shop.yaml")).unwrap());
    hub.patch("bindingpolicies/shop-canary", "spec: {clusterSelectors: [{}]}");
    for policy in ["shop", "shop-canary"] {
        run(&mut cli(hub, &format!("wait bp/{policy} --timeout 60s"))).unwrap();
    }
    cluster.patch("configmaps/shop/settings", "data: {greeting: drifted}");
    cluster.expect("configmaps/shop/settings", "data: {greeting: hello}");
    cluster.patch_status("deployments/shop/canary", "{replicas: 1}");
    hub.expect("deployments/shop/canary", "status: {replicas: 1}");
    hub.delete("services/shop/web");
    cluster.expect_gone("services/shop/web");
}

/// By `examples/agents.yaml`, which then loses its objects in each way that it can.
fn upgrade_the_agent(lab: &Lab) {
    let hub = &lab.hub;
    let cluster = &lab.clusters[0];
    let copy = Repository::create(lab.folder().join("git/spokesync"));
    let web = Web::start(&lab.folder().join("git"), None, None);
    run(Command::new("cp").arg("-RL").arg(repository().join("deploy")).arg(&copy.folder)).unwrap();
    copy.commit(&[]);
    copy.git("tag v0.2.0");
    let kept = [
        AGENT,
        "secrets/spokesync-system/spokesync-agent-identity",
        "secrets/spokesync-system/spokesync-agent-token",
        "serviceaccounts/spokesync-system/spokesync-agent",
    ];
    let uids = || {
        kept.map(|object| {
            cluster.expect(object, "metadata: {deletionTimestamp: null}")["metadata"]["uid"].take()
        })
    };
    let before = uids();

    let example = fs::read_to_string(repository().join("examples/agents.yaml")).unwrap();
    hub.apply(
        &example.replace("https://git.example.com", &web.url).replace("  git:", "  insecure: true\n  git:"),
    );
    let image =
        "spec: {template: {spec: {containers: [{image: 'registry.example.com/spokesync-agent:0.2.0'}]}}}";
    let generation = cluster.expect(AGENT, image)["metadata"]["generation"].take();
    let counts = [
        "currentNumberScheduled",
        "desiredNumberScheduled",
        "numberAvailable",
        "numberReady",
        "updatedNumberScheduled",
    ];
    let counts = counts.map(|count| format!("{count}: 1")).join(", ");
    cluster.patch_status(AGENT, &format!("{{observedGeneration: {generation}, {counts}}}"));
    run(&mut cli(hub, "wait delivery/agents --timeout 60s")).unwrap();

    copy.commit(&[("deploy/charts/spokesync-agent/templates/rbac.yaml", "")]);
    copy.git("tag --force v0.2.0");
    run(&mut cli(hub, "reconcile delivery/agents")).unwrap();
    cluster.expect(kept[3], "metadata: {annotations: {spokesync.io/digest: null}}");
    hub.delete("deliveries/spokesync-system/agents");
    hub.expect_gone("deliveries/spokesync-system/agents");
    assert_eq!(uids(), before);
    cluster.kubectl("--namespace spokesync-system label secret --selector owner=spokesync,name=spokesync-agent --overwrite owner=helm");
}

#[test]
fn the_charts_do_the_main_job_on_the_hosts_api_with_kubernetes_1_29_and_leave_workloads_behind() {
    let lab = Lab::start_with("kube-apiserver-1.29", &["oslo"]);
    let host = &lab.hub;
    let oslo = &lab.clusters[0];
    let mut kubelet = Kubelet::new(&lab);
    restrict(host);
    helm(
        &host.kubeconfig,
        &format!("helm install {HUB_CHART} --set mode=host,service.type=NodePort,service.nodePort=30443"),
    )
    .unwrap();
    host.expect(HUB, "spec: {replicas: 2}");
    // Agents dial the first, which passes them on when it does not lead.
    let hubs = [(); 2].map(|()| kubelet.run(host, HUB));
    let agents = [add_cluster(&mut kubelet, host, oslo), kubelet.run(oslo, AGENT)];
    main_job(host, oslo);
    upgrade_the_agent(&lab);
    for daemon in hubs.iter().chain(&agents).flatten() {
        assert!(!daemon.log().contains("forbidden"), "{}", daemon.log());
    }

    let _collectors = [host, oslo].map(|api| lab.run_controllers(api, "garbagecollector"));
    helm(
        &host.kubeconfig,
        "helm uninstall spokesync-hub --namespace spokesync-system --cascade foreground --wait",
    )
    .unwrap();
    helm(
        &oslo.kubeconfig,
        "helm uninstall spokesync-agent --namespace spokesync-system --cascade foreground --wait",
    )
    .unwrap();
    for (api, object) in [
        (oslo, "deployments/shop/web"),
        (host, "bindingpolicies/shop"),
        (host, "secrets/spokesync-system/spokesync-ca"),
    ] {
        api.expect(object, "metadata: {deletionTimestamp: null}");
    }
}

#[test]
fn the_charts_rights_let_the_hub_have_users_vouched_for_and_serve_its_console() {
    let lab = Lab::start(&[]);
    restrict(&lab.hub);
    let install =
        format!("helm install {HUB_CHART} --set mode=host,console.enabled=true,console.ingress.enabled=true");
    assert!(helm(&lab.hub.kubeconfig, &install).unwrap_err().contains("needs console.url"));
    let oidc = "console.oidc.issuer=https://127.0.0.1:1,console.oidc.clientID=c,console.oidc.groupsPrefix=";
    helm(&lab.hub.kubeconfig, &format!("{install},console.url=https://fleet.test:8443/,{oidc}")).unwrap();
    let ingress = "spec: {tls: [{hosts: [fleet.test]}], rules: [{host: fleet.test}]}";
    lab.hub.expect("ingresses/spokesync-system/spokesync-hub-console", ingress);
    let hub = Kubelet::new(&lab).run(&lab.hub, HUB);
    let address = hub[0].wait_for_log("serving the console")["address"].take();
    assert!(run(&mut cli(&lab.hub, "console")).unwrap().starts_with("https://fleet.test:8443/sign-in/link?"));
    let token = lab.hub.kubectl("--namespace spokesync-system create token spokesync-hub");
    let overview = format!("http://{}/api/v1/overview", address.as_str().unwrap());
    crate::servers::send(reqwest::Client::new().get(overview).bearer_auth(token.trim())).unwrap();
    lab.hub.expect(
        "validatingadmissionpolicybindings/approvals.spokesync.io",
        "spec: {validationActions: [Deny]}",
    );
}

#[test]
fn the_charts_do_the_main_job_through_a_given_kubeconfig_and_with_narrow_rights() {
    let lab = Lab::start(&["oslo"]);
    let oslo = &lab.clusters[0];
    let mut kubelet = Kubelet::new(&lab);
    // The cluster that hosts the hub is then a cluster like any other.
    restrict(oslo);
    let install = format!("helm install {HUB_CHART} --set mode=kubeconfig");
    assert!(helm(&oslo.kubeconfig, &install).unwrap_err().contains("needs kubeconfig.existingSecret"));
    helm(&oslo.kubeconfig, &format!("{install},kubeconfig.existingSecret=given")).unwrap();
    oslo.kubectl(&format!(
        "--namespace spokesync-system create secret generic given --from-file kubeconfig={}",
        lab.hub.kubeconfig.display()
    ));
    let _hub = kubelet.run(oslo, HUB);

    let token = run(&mut cli(&lab.hub, "token create --label env=prod")).unwrap();
    oslo.kubectl(&format!(
        "--namespace spokesync-system create secret generic own --from-literal token={token}"
    ));
    let rules = r#"[{"apiGroups": ["", "apps"], "resources": ["namespaces", "configmaps", "services", "deployments"],
                     "verbs": ["get", "list", "watch", "create", "patch", "delete"]}]"#;
    let values = "hub=spokesync-hub.spokesync-system.svc:7443,existingSecret=own,clusterFromNodeName=true";
    let chart = "spokesync-agent deploy/charts/spokesync-agent --namespace spokesync-system";
    helm(&oslo.kubeconfig, &format!("helm install {chart} --set {values} --set-json 'rbac.rules={rules}'"))
        .unwrap();
    let agent = kubelet.run(oslo, AGENT);
    main_job(&lab.hub, oslo);
    let report =
        "status: {cluster: {nodes: 0}, agent: {managedBy: helm}, components: [{image: '~spokesync:'}]}";
    lab.hub.expect("workloadclusters/oslo-node", report);
    assert!(!agent[0].log().contains("forbidden"), "{}", agent[0].log());
    let account = "--as=system:serviceaccount:spokesync-system:spokesync-agent";
    assert!(
        oslo.try_kubectl(&["get", "secrets", "--namespace=shop", account], "")
            .unwrap_err()
            .contains("forbidden")
    );
}

#[test]
fn the_charts_do_the_main_job_on_a_store_whose_keys_and_objects_survive_an_upgrade() {
    let lab = Lab::start(&["oslo"]);
    let host = &lab.hub;
    let oslo = &lab.clusters[0];
    let mut kubelet = Kubelet::new(&lab);
    restrict(host);
    helm(&host.kubeconfig, &format!("helm install {HUB_CHART} --set mode=store")).unwrap();
    let admin = || {
        host.kubectl("--namespace spokesync-system get secret spokesync-hub-admin --output go-template={{.data.kubeconfig|base64decode}}")
    };
    let pods = [STORE, HUB].map(|workload| kubelet.run(host, workload));
    let first_kubeconfig = admin();
    let connect = |kubelet: &Kubelet<'_>| {
        let path = lab.folder().join("store.kubeconfig");
        fs::write(&path, kubelet.resolve(&first_kubeconfig)).unwrap();
        eventually(|| Api::connect("store", &path))
    };
    let store = connect(&kubelet);
    let agent = add_cluster(&mut kubelet, &store, oslo);
    main_job(&store, oslo);
    assert!(host.get("namespaces/shop").is_null());
    // Neither a missing ServiceAccount nor a finalizer that nobody removes is in the way.
    store.kubectl("create namespace brief");
    store.kubectl("--namespace brief run pod --image i");
    store.apply("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: c, namespace: brief}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}");
    store.delete("namespaces/brief");
    store.expect_gone("namespaces/brief");

    drop((pods, agent));
    // The upgrade forgets the value `mode`, and must keep the store all the same.
    helm(&host.kubeconfig, &format!("helm upgrade {HUB_CHART} --set replicas=3")).unwrap();
    assert_eq!(admin(), first_kubeconfig);
    let mut kubelet = Kubelet::new(&lab);
    let _store = kubelet.run(host, STORE);
    assert_eq!(admin(), first_kubeconfig);
    connect(&kubelet).expect("bindingpolicies/shop", "{}");
}

#[test]
fn every_render_of_the_store_is_the_same_and_openshift_chooses_the_user() {
    let render = |flags: &str| {
        helm("/nonexistent".as_ref(), &format!("helm template {HUB_CHART} --set mode=store {flags}")).unwrap()
    };
    assert_eq!(render(""), render(""));
    assert_eq!(render("").matches("runAsUser: 65532").count(), 2);
    assert!(!render("--api-versions security.openshift.io/v1").contains("65532"));
}

#[test]
fn the_charts_that_are_built_in_are_those_in_deploy() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["hub", "agent"] {
        let archive =
            run(product("spokesync").args(["chart", name, "--destination"]).arg(folder.path())).unwrap();
        run(Command::new("tar").args(["-xf", archive.trim(), "-C"]).arg(folder.path())).unwrap();
        fs::remove_file(archive.trim()).unwrap();
    }
    let differences =
        Command::new("diff").arg("-r").args([folder.path(), &repository().join("deploy/charts")]).output();
    assert_eq!(String::from_utf8(differences.unwrap().stdout).unwrap(), "");
}

#[test]
fn every_argument_is_text_with_an_ipv6_address_too() {
    let line =
        "helm template hub deploy/charts/spokesync-hub --set mode=store --set-literal 'bindAddress=[::]'";
    let objects: Vec<serde_json::Value> =
        serde_saphyr::from_multiple(&helm(Path::new("/nonexistent"), line).unwrap()).unwrap();
    let containers =
        objects.iter().filter_map(|object| object["spec"]["template"]["spec"]["containers"].as_array());
    let arguments =
        Vec::from_iter(containers.flatten().flat_map(|container| container["args"].as_array().unwrap()));
    assert!(
        arguments.iter().all(|argument| argument.is_string())
            && arguments.contains(&&"--bind-address=::".into())
    );
}

#[test]
fn the_schemas_refuse_a_mistyped_or_missing_value() {
    let render = |chart, values| {
        helm("/nonexistent".as_ref(), &format!("helm template deploy/charts/spokesync-{chart} {values}"))
    };
    let refusals = [
        ("hub", "", "choose where policies and the objects to deliver are kept"),
        ("hub", "--set mode=own", "mode"),
        ("hub", "--set service.typ=NodePort", "typ"),
        ("agent", "--set cluster=oslo", "hub"),
        ("agent", "--set cluster=oslo,hub=https://hub:7443", "hub"),
        ("agent", "--set cluster=NAME,hub=hub:7443", "cluster"),
        ("agent", "--set hub=hub:7443", "set either cluster"),
    ];
    for (chart, values, named) in refusals {
        let error = render(chart, values).unwrap_err().replace("spokesync-hub", "");
        assert!(error.contains(named), "{error}");
    }
    assert!(
        render("agent", "--set-literal cluster=1 --set-literal 'hub=[::1]:7443,b:1'")
            .unwrap()
            .contains("--hub=[::1]:7443,b:1")
    );
}
