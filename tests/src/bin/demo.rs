//! `make demo`: a hub and three clusters on this machine, and the main job from end to end.

use std::{
    io::{IsTerminal, stdin, stdout},
    process::Output,
    time::Instant,
};

use spokesync_tests::{Api, Fleet, Lab, Repository, Web, repository};

const CLUSTERS: [(&str, &str); 3] = [("oslo", "env=prod"), ("lima", "env=prod"), ("pune", "env=test")];
const CONTROLLERS: &str = "deployment,replicaset,namespace,serviceaccount,garbagecollector";
const SETTINGS: &str = "configmaps/shop/settings";
const BANNER: &str = "apiVersion: v1
kind: ConfigMap
metadata: {name: banner}
data:
  text: Welcome to {{ cluster.name }}
";
const DELIVERY: &str = "
apiVersion: spokesync.io/v1alpha1
kind: Source
metadata: {name: site, namespace: spokesync-system}
spec: {git: {url: 'SERVER/site'}, insecure: true}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: site, namespace: spokesync-system}
spec:
  clusterSelectors: [{}]
  components:
    - name: banner
      stages: [{sourceRef: {name: site}, jinja: {path: banner.j2}}]
";
const ROLLOUT: &str = "spec: {rollout: {steps: [{name: canary, clusterSelectors: [{matchLabels: {env: test}}]}], \
                       progressDeadline: 5s, onFailure: Rollback}}";
const BROKEN: &str = "---
apiVersion: apps/v1
kind: Deployment
metadata: {name: broken}
spec:
  selector: {matchLabels: {app: broken}}
  template: {metadata: {labels: {app: broken}}, spec: {containers: [{name: web, image: no-such-image}]}}
";

fn main() -> std::io::Result<()> {
    std::env::set_current_dir(repository())?;
    println!("Starting four real Kubernetes API servers: a hub, and the clusters oslo, lima and pune.");
    println!("There are no nodes, so no pods run: they are created, and stay Pending.");
    let lab = Lab::start(&CLUSTERS.map(|(name, _)| name));
    let _controllers: Vec<_> = lab.clusters.iter().map(|api| lab.run_controllers(api, CONTROLLERS)).collect();
    let hub = &lab.hub;
    let oslo = &lab.clusters[0];
    let lima = &lab.clusters[1];
    let pune = &lab.clusters[2];

    heading("1. The hub starts, and each cluster's agent joins with a token");
    let fleet = Fleet::new(&lab, "spokesync-system");
    let _hub = fleet.start_hub(&[]);
    let _agents: Vec<_> =
        lab.clusters.iter().zip(CLUSTERS).map(|(api, (_, env))| fleet.join(api, env)).collect();
    show(hub, "get workloadclusters --label-columns env");

    heading("2. Delivery: one policy sends the shop to production, another its canary to the test cluster");
    show(hub, "apply --filename examples/shop.yaml");
    show(hub, "wait --for=condition=Ready bp/shop bp/shop-canary");
    show(hub, "get bp");
    [oslo, pune].iter().for_each(|api| show(api, "--namespace shop get configmaps,deployments,services"));

    heading("3. An edit on the hub");
    show(hub, r#"--namespace shop patch configmap settings --patch {"data":{"greeting":"hei"}}"#);
    timed("Seen on oslo and lima", || [oslo, lima].map(|api| api.expect(SETTINGS, "data: {greeting: hei}")));
    show(lima, "--namespace shop get configmap settings --output jsonpath={.data}");

    heading("4. Drift: someone changes a cluster by hand");
    show(oslo, r#"--namespace shop patch configmap settings --patch {"data":{"greeting":"oops"}}"#);
    timed("Seen repaired", || oslo.expect(SETTINGS, "data: {greeting: hei}"));
    show(oslo, "--namespace shop get configmap settings --output jsonpath={.data}");

    heading("5. Status: the hub runs no controllers, so all that it shows here comes from pune's");
    show(hub, "--namespace shop scale deployment canary --replicas 3");
    hub.expect("deployments/shop/canary", "status: {updatedReplicas: 3, observedGeneration: 2}");
    show(hub, "--namespace shop get deployment canary --label-columns kubestellar.io/executing-count");
    show(pune, "--namespace shop get pods");

    heading("6. From git: the hub renders a template for each cluster");
    let git = Repository::create(lab.folder().join("git/site"));
    git.commit(&[("banner.j2", BANNER)]);
    let web = Web::start(&lab.folder().join("git"), None, None);
    let delivery = DELIVERY.replace("SERVER", &web.url);
    println!("\nhub$ kubectl apply --filename - <<EOF{delivery}EOF");
    hub.apply(&delivery);
    ask(&fleet, "wait delivery/site");
    println!("\n$ git commit    # Welcome becomes Hello");
    git.commit(&[("banner.j2", &BANNER.replace("Welcome", "Hello"))]);
    ["reconcile delivery/site", "wait delivery/site"].iter().for_each(|line| ask(&fleet, line));
    [oslo, pune].iter().for_each(|api| show(api, "get configmap banner --output jsonpath={.data}"));

    heading("7. A bad change is stopped at the canary, and rolled back");
    println!(
        "\nhub$ kubectl --namespace spokesync-system patch delivery site --type merge --patch '{ROLLOUT}'"
    );
    hub.patch("deliveries/spokesync-system/site", ROLLOUT);
    ask(&fleet, "rollout status delivery/site");
    println!("\n$ git commit    # Hello becomes Oops, and a Deployment is added that never gets ready");
    git.commit(&[("banner.j2", &(BANNER.replace("Welcome", "Oops") + BROKEN))]);
    ask(&fleet, "reconcile delivery/site");
    pune.expect("configmaps/default/banner", "data: {text: Oops to pune}");
    [pune, oslo].iter().for_each(|api| show(api, "get configmap banner --output jsonpath={.data}"));
    ask(&fleet, "rollout status delivery/site");
    pune.expect_gone("deployments/default/broken");
    [pune, oslo].iter().for_each(|api| show(api, "get configmap banner --output jsonpath={.data}"));

    heading("8. The command line explains");
    for line in
        ["wait bindingpolicy/shop-canary", "explain deployment/canary -n shop --cluster oslo", "status"]
    {
        ask(&fleet, line);
    }

    if stdin().is_terminal() && stdout().is_terminal() {
        heading("The fleet stays up. In another terminal, try:");
        for api in [hub, oslo, lima, pune] {
            println!("alias {}='{:?} --kubeconfig {:?}'", api.name, Api::kubectl_path(), api.kubeconfig);
        }
        let cli = fleet.cli_command("");
        println!("alias spokesync='{:?} --kubeconfig {:?}'", cli.get_program(), hub.kubeconfig);
        println!("hub label wec pune env=prod --overwrite; pune -n shop get deployments");
        println!("oslo -n shop delete service web; oslo -n shop get services");
        println!("spokesync status --watch");
        println!("spokesync diff -f examples/templates.yaml");
        println!("git -C {:?} log", git.folder);
        println!("\nThe logs are in {}. Press Enter to stop and remove it all.", lab.folder().display());
        stdin().read_line(&mut String::new())?;
    }
    Ok(())
}

fn heading(text: &str) {
    println!("\n== {text}");
}

fn show(api: &Api, line: &str) {
    let quoted =
        line.split(' ').map(|word| if word.contains('{') { format!("'{word}'") } else { word.into() });
    println!("\n{}$ kubectl {}", api.name, quoted.collect::<Vec<_>>().join(" "));
    println!("{}", api.kubectl(line).trim_end());
}

fn ask(fleet: &Fleet<'_>, line: &str) {
    let printed = |output: Output| if output.stdout.is_empty() { output.stderr } else { output.stdout };
    let text = fleet.cli_command(line).output().map_or_else(|error| error.to_string().into(), printed);
    println!("\n$ spokesync {line}\n{}", String::from_utf8_lossy(&text).trim_end());
}

fn timed<T>(what: &str, wait: impl FnOnce() -> T) {
    let started = Instant::now();
    wait();
    println!("{what} {} ms after kubectl returned.", started.elapsed().as_millis());
}
