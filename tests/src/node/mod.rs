//! The main job with real images, pods and Services. The command line is that of the unpacked archive, and the charts
//! are those that it has built in.

mod guest;

use std::{
    env, fs,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use self::guest::{LAB_ADDRESS, SERVER_FLAGS, boot, kubeconfig_for_guest};
use crate::{
    Api, Lab, Repository, Web,
    demo::{self, Demo},
    eventually_within, free_address, isolated, repository, search_path,
};

/// The guest is emulated, and so many times slower than its host.
const PATIENCE: Duration = Duration::from_secs(420);
const HUB_POD: &str = "--namespace spokesync-system deployment/spokesync-hub";

/// A network plugin in miniature: the node has a network for as long as this runs.
const NETWORK: &str = r#"
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: network, namespace: default, labels: {app: network}}
spec:
  selector: {matchLabels: {app: network}}
  template:
    metadata: {labels: {app: network}}
    spec:
      hostNetwork: true
      tolerations: [{operator: Exists}]
      volumes: [{name: config, hostPath: {path: /etc/cni/net.d}}]
      containers:
        - name: install
          image: localhost/busybox:1
          volumeMounts: [{name: config, mountPath: /config}]
          env:
            - name: CONFIG
              value: >-
                {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
                "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}]}
          command: [sh, -c, 'trap "rm /config/*; exit" TERM; echo "$CONFIG" > /config/pods.conflist; sleep infinity & wait']
"#;

const CHART: [(&str, &str); 3] = [
    ("shop/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}"),
    ("shop/values.yaml", "image: localhost/busybox:1"),
    (
        "shop/templates/all.yaml",
        r#"
apiVersion: batch/v1
kind: Job
metadata: {name: migrate, annotations: {helm.sh/hook: "pre-install,pre-upgrade"}}
spec:
  template:
    spec:
      restartPolicy: Never
      containers: [{name: migrate, image: "localhost/busybox:1", command: [echo, "migrated to revision {{ .Release.Revision }}"]}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: {{ .Values.image }}
          imagePullPolicy: Never
          command: [httpd, -f, -p, "8080", -h, /etc]
          readinessProbe: {httpGet: {path: /hostname, port: 8080}, timeoutSeconds: 10}
"#,
    ),
];

/// Its pod says something, lives for a while, and fails.
const CRASHER: &str = r#"{apiVersion: apps/v1, kind: Deployment, metadata: {name: crasher, namespace: default, labels: {app: crasher}},
  spec: {selector: {matchLabels: {app: crasher}}, template: {metadata: {labels: {app: crasher}}, spec: {containers: [{
    name: main, image: "localhost/busybox:1", command: [sh, -c, "echo starting; sleep 20; echo cannot reach the database; exit 3"]}]}}}}"#;

struct Test<'a> {
    lab: &'a Lab,
    hub: &'a Api,
    cluster: &'a Api,
    /// The unpacked archive.
    programs: PathBuf,
    /// The URL under which pods reach the lab's git repositories.
    git_url: String,
    started: Instant,
}

pub fn run() {
    run_without_containers();

    let lab = Lab::start_with_flags(&["oslo"], SERVER_FLAGS);
    let served = lab.folder().join("served");
    fs::create_dir(&served).unwrap();
    let web = Web::start(&served, None, None);
    let test = Test {
        lab: &lab,
        hub: &lab.hub,
        cluster: &lab.clusters[0],
        programs: env::var_os("OTHER_PROGRAMS").expect("run this by `make node-test`").into(),
        git_url: web.url.replace("127.0.0.1", LAB_ADDRESS),
        started: Instant::now(),
    };
    test.say("Booting the node");
    let _guest = boot(&lab, test.cluster, &web, &served);
    let address = test.install_the_hub();
    test.join_without_a_network(&address);
    test.deliver_a_chart_and_roll_it_back();
    test.follow_a_crashing_pod();
    test.kill_the_hub();
    test.upgrade_the_agent(&address);
    test.say("All passed");
}

/// The archive's hub and agent, as plain processes.
fn run_without_containers() {
    let lab = demo::start_lab();
    let demo = Demo::start(&lab);
    demo.tell_story();
    demo.expect_no_problems();
}

impl Test<'_> {
    fn say(&self, step: &str) {
        println!("\n[{:>4} s] {step}", self.started.elapsed().as_secs());
    }

    /// A shell outside the checkout, with the archive's programs, helm and kubectl.
    fn command(&self, api: &Api, line: &str) -> Command {
        let path =
            env::join_paths([self.programs.clone()].into_iter().chain(env::split_paths(&search_path())));
        let mut shell = isolated("/bin/sh".as_ref());
        shell.env("PATH", path.unwrap()).env("HOME", self.lab.folder()).env("KUBECONFIG", &api.kubeconfig);
        shell.current_dir(self.lab.folder()).args(["-ec", line]);
        shell
    }

    #[track_caller]
    fn shell(&self, api: &Api, line: &str) -> String {
        crate::run(&mut self.command(api, line)).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    /// Repeats a line of shell until it succeeds, and its output has `text`.
    #[track_caller]
    fn expect(&self, api: &Api, line: &str, text: &str) {
        eventually_within(PATIENCE, Duration::from_secs(2), || {
            let output =
                crate::run(&mut self.command(api, line)).map_err(|error| format!("{line}: {error}"))?;
            if output.contains(text) { Ok(()) } else { Err(format!("{line} should say {text:?}: {output}")) }
        });
    }

    #[track_caller]
    fn expect_network(&self, has_one: bool) {
        let line = "kubectl get node localhost --output 'jsonpath={.status.conditions[?(@.type==\"Ready\")].message}'";
        self.expect(
            self.cluster,
            line,
            if has_one { "kubelet is posting ready status" } else { "NetworkReady=false" },
        );
    }

    #[track_caller]
    fn wait_for(&self, owner: &str) {
        print!(
            "{}",
            self.shell(
                self.hub,
                &format!("kubectl spokesync wait {owner} --timeout {}s", PATIENCE.as_secs())
            )
        );
    }

    /// Returns the address of the hub's Service.
    fn install_the_hub(&self) -> String {
        self.expect_network(false);
        self.cluster.apply(NETWORK);
        self.expect_network(true);

        self.say("Installing the hub, under a user ID such as OpenShift assigns");
        fs::write(self.lab.folder().join("kubeconfig"), kubeconfig_for_guest(self.hub).to_string()).unwrap();
        self.shell(
            self.cluster,
            r#"kubectl create namespace spokesync-system
            kubectl --namespace spokesync-system create secret generic hub --from-file kubeconfig
            helm install spokesync-hub "$(spokesync chart hub)" --namespace spokesync-system --set mode=kubeconfig \
                --set kubeconfig.existingSecret=hub,replicas=1,runAsUser=1000680000,image.repository=localhost/spokesync \
                --set-string image.tag=1"#,
        );
        self.expect(self.cluster, &format!("kubectl logs {HUB_POD}"), "accepting agents");
        let keygen = "ssh-keygen -t ed25519 -N '' -f /var/cache/spokesync/key";
        self.shell(self.cluster, &format!("kubectl exec {HUB_POD} -- {keygen}"));
        let service = self.cluster.get("services/spokesync-system/spokesync-hub");
        format!("{}:7443", service["spec"]["clusterIP"].as_str().unwrap())
    }

    fn join_without_a_network(&self, hub_address: &str) {
        self.say("Taking the node's network plugin away, and installing the agent");
        self.cluster.delete("daemonsets/default/network");
        self.expect_network(false);
        let create = format!(
            "spokesync token create --cluster oslo --hub {hub_address} --image localhost/spokesync-agent:1"
        );
        let printed = self.shell(self.hub, &format!("{create} 2>&1"));
        self.shell(self.cluster, &format!("{} --set hostNetwork=true", printed.lines().last().unwrap()));
        self.expect(self.hub, "spokesync status", "1 of 1 connected");

        self.say("Delivering the network plugin by a policy");
        self.expect_network(false);
        self.hub.apply(NETWORK);
        self.hub.apply(
            "{apiVersion: control.kubestellar.io/v1alpha1, kind: BindingPolicy, metadata: {name: network},
              spec: {clusterSelectors: [{}], downsync: [{objectSelectors: [{matchLabels: {app: network}}]}]}}",
        );
        self.wait_for("bindingpolicy/network --for healthy");
        self.expect_network(true);
    }

    fn add_source(&self, name: &str) {
        self.hub.apply(&format!(
            "{{apiVersion: spokesync.io/v1alpha1, kind: Source, metadata: {{name: {name}, namespace: spokesync-system}},
              spec: {{git: {{url: '{}/{name}'}}, insecure: true, timeout: 5m}}}}",
            self.git_url
        ));
    }

    fn deliver_a_chart_and_roll_it_back(&self) {
        self.say("Delivering a chart with a hook");
        let git = Repository::create(self.lab.folder().join("served/shop"));
        git.commit(&CHART);
        self.add_source("shop");
        self.hub.apply(
            "{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {name: shop, namespace: spokesync-system},
              spec: {clusterSelectors: [{}], rollout: {onFailure: Rollback},
                     components: [{name: shop, targetNamespace: shop, stages: [{sourceRef: {name: shop}, helm: {chart: shop}}]}]}}",
        );
        self.wait_for("delivery/shop");
        self.shell(self.hub, "spokesync rollout status delivery/shop --timeout 5m");
        assert_eq!(
            self.shell(self.cluster, "kubectl --namespace shop logs job/migrate"),
            "migrated to revision 1\n"
        );
        let running = "kubectl --namespace shop get pods --selector app=web --output name";
        let pod = self.shell(self.cluster, running);

        self.say("Committing a bad image");
        self.hub.patch("deliveries/spokesync-system/shop", "spec: {rollout: {progressDeadline: 75s}}");
        git.commit(&[("shop/values.yaml", "image: localhost/busybox:missing")]);
        self.shell(self.hub, "spokesync reconcile source/shop");
        self.expect(self.hub, "spokesync rollout status delivery/shop --watch=false", "RolledBack");
        let verdict = self.shell(self.hub, "spokesync rollout status delivery/shop --watch=false");
        print!("{verdict}");
        assert!(verdict.contains("ErrImageNeverPull"));
        self.expect(self.cluster, &format!("test \"$({running})\" = {}", pod.trim()), "");
        let restored = "spec: {template: {spec: {containers: [{image: 'localhost/busybox:1'}]}}}";
        self.cluster.expect("deployments/shop/web", restored);

        git.commit(&[CHART[1]]);
        self.hub.patch("deliveries/spokesync-system/shop", "spec: {rollout: {progressDeadline: 15m}}");
        self.shell(self.hub, "spokesync reconcile source/shop");
        self.wait_for("delivery/shop");
    }

    fn follow_a_crashing_pod(&self) {
        self.say("Following the log of a pod that crashes");
        // The hub's Service leads nowhere from outside the guest, so its port is forwarded, as a user would.
        let hub = free_address();
        let forward = format!("exec kubectl port-forward {HUB_POD} {}:7443", hub.port());
        let _forward = self.lab.spawn("port-forward", self.command(self.cluster, &forward));
        self.hub.apply(CRASHER);
        self.hub.apply(
            "{apiVersion: control.kubestellar.io/v1alpha1, kind: BindingPolicy, metadata: {name: crasher},
              spec: {clusterSelectors: [{}], downsync: [{objectSelectors: [{matchLabels: {app: crasher}}]}]}}",
        );
        let look = |line: &str| format!("spokesync {line} --cluster oslo --hub {hub}");
        // The log is followed only once it is seen to lack its last line.
        let logs = look("logs deployment/crasher");
        let follow = format!("test \"$({logs})\" = starting; {logs} --follow");
        self.expect(self.hub, &follow, "starting\ncannot reach the database\n");
        self.expect(self.hub, &look("tree policy/crasher"), "CrashLoopBackOff");
        print!("{}", self.shell(self.hub, &look("tree policy/crasher")));
        self.expect(self.hub, &format!("{logs} --previous"), "cannot reach the database");
        self.expect(self.hub, &look("events --types Warning"), "Back-off restarting failed container");
        self.hub.delete("bindingpolicies/crasher");
    }

    fn kill_the_hub(&self) {
        let inside = |script: &str| format!("kubectl exec {HUB_POD} -- sh -c '{script}'");
        self.say("Looking for zombies after failed fetches");
        self.add_source("missing");
        self.expect(self.hub, "spokesync status", "FetchFailed");
        self.hub.delete("sources/spokesync-system/missing");
        self.expect(self.cluster, &inside("! grep -s \") Z\" /proc/[0-9]*/stat"), "");

        self.say("Killing the hub's process");
        let workspaces = inside("ls -d /var/cache/spokesync/spokesync-workspace-*");
        let earlier = self.shell(self.cluster, &workspaces);
        // The exec may end with the container, and so its own result says nothing.
        let kill = inside("kill -KILL $(grep -lx spokesync-hub /proc/[0-9]*/comm | cut -d/ -f3)");
        let _ = crate::run(&mut self.command(self.cluster, &kill));
        let is_replaced = format!(
            "now=$({workspaces}); test $(echo \"$now\" | wc -l) = 1; test \"$now\" != {}",
            earlier.trim()
        );
        self.expect(self.cluster, &is_replaced, "");

        self.say("Killing the hub's pod");
        let workload = "kubectl get pods --all-namespaces --selector 'app in (web, network)' --output name";
        let before = self.shell(self.cluster, workload);
        self.shell(
            self.cluster,
            "kubectl --namespace spokesync-system delete pods --selector app.kubernetes.io/name=spokesync-hub --force --grace-period 0",
        );
        self.expect(self.cluster, &format!("kubectl logs {HUB_POD}"), "cluster connected");
        self.hub.patch("daemonsets/default/network", "metadata: {annotations: {after: restart}}");
        self.wait_for("bindingpolicy/network --for healthy");
        self.cluster.expect("daemonsets/default/network", "metadata: {annotations: {after: restart}}");
        self.wait_for("delivery/shop");
        assert_eq!(self.shell(self.cluster, workload), before);
    }

    /// Applies `examples/agents.yaml`, which also moves the agent from the node's network to that of the pods.
    fn upgrade_the_agent(&self, hub_address: &str) {
        self.say("Upgrading the agent by a Delivery");
        let git = Repository::create(self.lab.folder().join("served/spokesync"));
        crate::run(Command::new("cp").arg("-R").arg(repository().join("deploy")).arg(&git.folder)).unwrap();
        git.commit(&[]);
        git.git("tag v0.2.0");
        let example = fs::read_to_string(self.programs.join("examples/agents.yaml")).unwrap();
        self.hub.apply(
            &example
                .replace("https://git.example.com", &self.git_url)
                .replace("  git:", "  insecure: true\n  timeout: 5m\n  git:")
                .replace("hub.example.com:7443", hub_address)
                .replace(
                    "registry.example.com/spokesync-agent, tag: 0.2.0",
                    "localhost/spokesync-agent, tag: '2'",
                ),
        );
        self.wait_for("delivery/agents");
        let image = "kubectl get workloadcluster oslo --output 'jsonpath={.status.components[*].image}'";
        self.expect(self.hub, image, "localhost/spokesync-agent:2");
        self.expect(self.hub, "spokesync status", "No problems");
    }
}
