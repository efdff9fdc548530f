//! What `make demo` does and prints: the main job from end to end.

use std::{process::Output, time::Instant};

use super::Demo;
use crate::{Api, Fleet, eventually, repository};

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
const APPROVAL: &str = "spec: {rollout: {steps: [{name: canary, clusterSelectors: [{matchLabels: {env: test}}]}, \
                        {name: prod, clusterSelectors: [{}], approval: {}}], progressDeadline: 1m}}";
const BROKEN: &str = "---
apiVersion: apps/v1
kind: Deployment
metadata: {name: broken}
spec:
  selector: {matchLabels: {app: broken}}
  template: {metadata: {labels: {app: broken}}, spec: {containers: [{name: web, image: no-such-image}]}}
";

impl Demo<'_> {
    #[track_caller]
    pub fn expect_no_problems(&self) {
        eventually(|| {
            let status = self.fleet.cli("status")?;
            if status.starts_with("No problems.") && !status.contains("Behind") {
                Ok(())
            } else {
                Err(status)
            }
        });
    }

    pub fn tell_story(&self) {
        let fleet = &self.fleet;
        let hub = &fleet.lab.hub;
        let [oslo, lima, pune] = &fleet.lab.clusters[..] else { panic!("the demo has three clusters") };

        heading("1. The hub has started, and each cluster's agent has joined with a token");
        show(hub, "get workloadclusters --label-columns env");

        heading(
            "2. Delivery: one policy sends the shop to production, another its canary to the test cluster",
        );
        println!("\nhub$ kubectl apply --filename examples/shop.yaml");
        hub.apply(&std::fs::read_to_string(repository().join("examples/shop.yaml")).unwrap());
        show(hub, "wait --for=condition=Ready bp/shop bp/shop-canary");
        show(hub, "get bp");
        [oslo, pune].iter().for_each(|api| show(api, "--namespace shop get configmaps,deployments,services"));

        heading("3. An edit on the hub");
        show(hub, r#"--namespace shop patch configmap settings --patch {"data":{"greeting":"hei"}}"#);
        timed("Seen on oslo and lima", || {
            [oslo, lima].map(|api| api.expect(SETTINGS, "data: {greeting: hei}"))
        });
        show(lima, "--namespace shop get configmap settings --output jsonpath={.data}");

        heading("4. Drift: someone changes a cluster by hand");
        show(oslo, r#"--namespace shop patch configmap settings --patch {"data":{"greeting":"oops"}}"#);
        timed("Seen repaired", || oslo.expect(SETTINGS, "data: {greeting: hei}"));
        show(oslo, "--namespace shop get configmap settings --output jsonpath={.data}");

        heading("5. Status: the hub runs no controllers, so all that it shows here comes from pune's");
        show(hub, "--namespace shop scale deployment canary --replicas 3");
        hub.expect("deployments/shop/canary", "status: {availableReplicas: 3, observedGeneration: 2}");
        show(hub, "--namespace shop get deployment canary --label-columns kubestellar.io/executing-count");
        show(pune, "--namespace shop get pods");

        heading("6. From git: the hub renders a template for each cluster");
        let git = self.create_repository("site");
        git.commit(&[("banner.j2", BANNER)]);
        let delivery = DELIVERY.replace("SERVER", &self.web.url);
        println!("\nhub$ kubectl apply --filename - <<EOF{delivery}EOF");
        hub.apply(&delivery);
        ask(fleet, "wait delivery/site");
        println!("\n$ git commit    # Welcome becomes Hello");
        git.commit(&[("banner.j2", &BANNER.replace("Welcome", "Hello"))]);
        ["reconcile delivery/site", "wait delivery/site"].iter().for_each(|line| ask(fleet, line));
        [oslo, pune].iter().for_each(|api| show(api, "get configmap banner --output jsonpath={.data}"));

        heading("7. A bad change is stopped at the canary, and rolled back");
        println!(
            "\nhub$ kubectl --namespace spokesync-system patch delivery site --type merge --patch '{ROLLOUT}'"
        );
        hub.patch("deliveries/spokesync-system/site", ROLLOUT);
        ask(fleet, "rollout status delivery/site");
        println!("\n$ git commit    # Hello becomes Oops, and a Deployment is added that never gets ready");
        git.commit(&[("banner.j2", &(BANNER.replace("Welcome", "Oops") + BROKEN))]);
        ask(fleet, "reconcile delivery/site");
        pune.expect("configmaps/default/banner", "data: {text: Oops to pune}");
        [pune, oslo].iter().for_each(|api| show(api, "get configmap banner --output jsonpath={.data}"));
        ask(fleet, "rollout status delivery/site");
        pune.expect_gone("deployments/default/broken");
        [pune, oslo].iter().for_each(|api| show(api, "get configmap banner --output jsonpath={.data}"));
        println!("\n$ git revert HEAD");
        git.git("revert --no-edit HEAD");
        ask(fleet, "reconcile source/site");
        ask(fleet, "wait delivery/site");

        heading("8. Production waits for an approval");
        let site = "deliveries/spokesync-system/site";
        println!(
            "\nhub$ kubectl --namespace spokesync-system patch delivery site --type merge --patch '{APPROVAL}'"
        );
        hub.patch(site, APPROVAL);
        let release = |greeting: &str| {
            println!("\n$ git commit --all --message {greeting}");
            git.write(&[("banner.j2", &BANNER.replace("Welcome", greeting))]);
            git.git(&format!("commit --all --message {greeting}"));
            ask(fleet, "reconcile source/site");
            pune.expect("configmaps/default/banner", &format!("data: {{text: {greeting} to pune}}"));
            hub.expect(site, "status: {rollout: {state: AwaitingApproval}}");
            ask(fleet, "rollout status delivery/site --watch=false");
            ask(fleet, "rollout approve delivery/site");
            ask(fleet, "wait delivery/site");
            oslo.expect("configmaps/default/banner", &format!("data: {{text: {greeting} to oslo}}"));
        };
        ["Hi", "Howdy"].into_iter().for_each(release);

        heading("9. An undo, which needs no commit");
        ["rollout undo delivery/site", "wait delivery/site"].iter().for_each(|line| ask(fleet, line));
        oslo.expect("configmaps/default/banner", "data: {text: Hi to oslo}");
        show(oslo, "get configmap banner --output jsonpath={.data}");
        ["history delivery/site", "history delivery/site --cluster oslo"]
            .iter()
            .for_each(|line| ask(fleet, line));

        println!("\nThe next commit ends the undo.");
        release("Greetings");
        hub.patch(site, ROLLOUT);

        heading("10. The command line explains");
        ask(fleet, "wait bindingpolicy/shop-canary --for healthy");
        ask(fleet, "explain deployment/canary -n shop --cluster oslo");
        self.expect_no_problems();
        ask(fleet, "status");
    }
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
