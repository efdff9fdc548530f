//! Each scenario borrows a lab, and has a hub, agents and namespaces of its own there. In the texts that
//! it passes, `NS` stands for its workload namespace.

use std::sync::{
    Mutex,
    atomic::{AtomicU32, Ordering},
};

use serde_json::Value;
use spokesync_tests::{Api, Daemon, Fleet, Lab, eventually};

/// Starting a lab takes seconds, so one is started only when all others are in use.
static IDLE_LABS: Mutex<Vec<&'static Lab>> = Mutex::new(Vec::new());
static SCENARIOS: AtomicU32 = AtomicU32::new(0);

/// Selects every ConfigMap in the workload namespace.
pub const CONFIG_MAPS: &str = "{resources: [configmaps], namespaces: [NS]}";

pub fn example(name: &str) -> String {
    std::fs::read_to_string(spokesync_tests::repository().join(format!("examples/{name}.yaml"))).unwrap()
}

pub struct Scenario {
    pub hub: Site<'static>,
    pub east: Site<'static>,
    pub west: Site<'static>,
    pub fleet: Fleet<'static>,
    pub hub_process: Daemon,
    /// The agents of east and west.
    pub agents: Vec<Daemon>,
}

impl Scenario {
    /// A hub, and the clusters `east` and `west`, each with its name as the label `side`.
    pub fn start() -> Self {
        Self::with_flags(&[])
    }

    pub fn with_flags(flags: &[&str]) -> Self {
        let mut scenario = Self::hub_only(flags);
        let join = |api| scenario.fleet.join(api, &format!("side={}", api.name));
        scenario.agents = scenario.fleet.lab.clusters.iter().map(join).collect();
        scenario
    }

    pub fn hub_only(flags: &[&str]) -> Self {
        let idle = IDLE_LABS.lock().unwrap().pop();
        let lab = idle.unwrap_or_else(|| Box::leak(Box::new(Lab::start(&["east", "west"]))));
        let number = SCENARIOS.fetch_add(1, Ordering::Relaxed);
        // All have one length, as the columns of a golden table depend on it.
        let site = |api| Site { api, namespace: format!("work-{number:03}") };
        let fleet = Fleet::new(lab, &format!("system-{number}"));
        let hub = site(&lab.hub);
        let east = site(&lab.clusters[0]);
        let west = site(&lab.clusters[1]);
        hub.kubectl("create namespace NS");
        Self { hub, east, west, hub_process: fleet.start_hub(flags), fleet, agents: Vec::new() }
    }

    pub fn both(&self) -> [&Site<'static>; 2] {
        [&self.east, &self.west]
    }

    /// `side` is a cluster's name, or `both`.
    pub fn policy(&self, name: &str, side: &str, clauses: &str) {
        let selector =
            if side == "both" { "{}".into() } else { format!("{{matchLabels: {{side: {side}}}}}") };
        self.hub.control(
            "BindingPolicy",
            name,
            &format!("{{clusterSelectors: [{selector}], downsync: [{clauses}]}}"),
        );
    }

    /// Waits until a condition of the policy's current generation has all of `pattern`.
    #[track_caller]
    pub fn expect_condition(&self, policy: &str, kind: &str, pattern: &str) {
        eventually(|| {
            let policy = self.hub.get(&format!("bindingpolicies/{policy}"));
            let mut conditions = policy["status"]["conditions"].as_array().into_iter().flatten();
            let is_current = policy["status"]["observedGeneration"] == policy["metadata"]["generation"];
            let found =
                if is_current { conditions.find(|condition| condition["type"] == kind) } else { None };
            let holds = found.is_some_and(|found| spokesync_tests::matches(found, &self.hub.fill(pattern)));
            holds.then_some(()).ok_or_else(|| format!("{kind} should have {pattern}: {}", policy["status"]))
        });
    }

    #[track_caller]
    pub fn expect_ready(&self, policy: &str, objects: usize) {
        let ready = format!("status: {{summary: {{objects: {objects}}}}}");
        self.hub.expect(&format!("bindingpolicies/{policy}"), &ready);
        self.expect_condition(policy, "Ready", "status: 'True'");
    }

    /// Returns once both agents have dealt with all that happened before, fetches and renders included. To show that
    /// something does not happen, look after this.
    pub fn settle(&self) {
        // The hub permits a removal only when the fetches and renders that are under way have ended.
        self.send_and_remove_a_marker();
        if !self.hub.kubectl("get deliveries,facades --all-namespaces --output=name").is_empty() {
            self.send_and_remove_a_marker();
        }
    }

    /// Returns when the agents have dealt with all that the hub had sent, as removals come last.
    fn send_and_remove_a_marker(&self) {
        let marker = "serviceaccounts/NS/marker";
        self.hub.kubectl("--namespace NS create serviceaccount marker");
        self.policy(
            "marker",
            "both",
            "{resources: [serviceaccounts], namespaces: [NS], objectNames: [marker]}",
        );
        self.expect_ready("marker", 1);
        self.hub.kubectl("--namespace NS delete --wait=false serviceaccount/marker bp/marker");
        self.both().iter().for_each(|site| site.expect_gone(marker));
    }

    /// Applies a file of `examples/` on the hub, in the scenario's namespace, with `east` as its `oslo`.
    pub fn example(&self, name: &str) {
        self.hub.kubectl("label wec east west env=prod");
        let text = example(name).replace("spokesync-system", &self.fleet.namespace);
        self.hub.apply(&text.replace("default", "NS").replace("oslo", "east"));
    }

    /// `kind` is `ConfigMap` or `Secret`.
    pub fn properties(&self, kind: &str, cluster: &str, content: &str) {
        let metadata = format!("{{name: {cluster}, namespace: customization-properties}}");
        self.hub.apply(&format!("{{apiVersion: v1, kind: {kind}, metadata: {metadata}, {content}}}"));
    }

    pub fn restart_agent(&mut self, index: usize) {
        self.agents[index].stop();
        self.agents[index] = self.fleet.start_agent(self.both()[index].api, &[]);
    }

    /// Waits until the agent on `east` has stored at least this many chunks.
    pub fn expect_stored(&self, chunks: usize) {
        eventually(|| {
            let ledger = self.ledger();
            (ledger.matches("chunk").count() >= chunks).then_some(()).ok_or(ledger)
        });
    }

    /// The index of the ledger that the agent on east has stored.
    pub fn ledger(&self) -> String {
        self.east.kubectl(&format!(
            "--namespace {} get secret spokesync-agent-ledger --output go-template={{{{range.data}}}}{{{{.|base64decode}}}}{{{{end}}}}",
            self.fleet.namespace
        ))
    }

    pub fn restart_hub(&mut self) {
        self.hub_process.stop();
        self.hub_process = self.fleet.start_hub(&[]);
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        self.agents.iter_mut().chain([&mut self.hub_process]).for_each(Daemon::kill);
        // No hub is left to take their finalizers off.
        let kubectl = |line: &str| self.hub.api.try_kubectl(&Vec::from_iter(line.split_whitespace()), "");
        let listed = kubectl("get deliveries,packages,facades --all-namespaces --output=json");
        let unfinalize = r#"patch --filename=- --type=merge --patch={"metadata":{"finalizers":null}}"#;
        if let Some(listed) = listed.ok().filter(|listed| listed.contains("finalizers")) {
            let _ = self.hub.api.try_kubectl(&Vec::from_iter(unfinalize.split(' ')), &listed);
        }
        let _ = kubectl(
            "delete --all --all-namespaces --wait=false deliveries,packages,sources,facades,tenantgrants,notifiers,approvals,signins",
        );
        let _ = kubectl(
            "delete --all --wait=false bp,bdg,ct,statuscollectors,wec,configmaps,secrets -ncustomization-properties",
        );
        // What a failed scenario has left behind must not fail the next.
        if !std::thread::panicking() {
            IDLE_LABS.lock().unwrap().push(self.fleet.lab);
        }
    }
}

/// An API server, with `NS` filled in.
pub struct Site<'a> {
    pub api: &'a Api,
    pub namespace: String,
}

impl Site<'_> {
    pub fn fill(&self, text: &str) -> String {
        text.replace("NS", &self.namespace)
    }

    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        self.api.kubectl(&self.fill(line))
    }

    #[track_caller]
    pub fn apply(&self, yaml: &str) {
        self.api.apply(&self.fill(yaml));
    }

    /// `metadata` and `rest` are further members, in YAML's flow style.
    #[track_caller]
    pub fn object(&self, api_version: &str, kind: &str, name: &str, metadata: &str, rest: &str) {
        let metadata = format!("{{name: {name}, namespace: NS, {metadata}}}");
        self.apply(&format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {metadata}, {rest}}}"));
    }

    #[track_caller]
    pub fn control(&self, kind: &str, name: &str, spec: &str) {
        self.object("control.kubestellar.io/v1alpha1", kind, name, "", &format!("spec: {spec}"));
    }

    #[track_caller]
    pub fn config_map(&self, name: &str, value: &str) {
        self.object("v1", "ConfigMap", name, "", &format!("data: {{key: {value}}}"));
    }

    #[track_caller]
    pub fn deployment(&self, name: &str) {
        let pod = "{metadata: {labels: {app: a}}, spec: {containers: [{name: c, image: i, ports: [{containerPort: 80}]}]}}";
        let spec = format!("spec: {{replicas: 2, selector: {{matchLabels: {{app: a}}}}, template: {pod}}}");
        self.object("apps/v1", "Deployment", name, "", &spec);
    }

    #[track_caller]
    pub fn job(&self, name: &str) {
        let pod = "{spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}";
        self.object(
            "batch/v1",
            "Job",
            name,
            "labels: {app: a}",
            &format!("spec: {{suspend: true, template: {pod}}}"),
        );
    }

    /// Defines the kind `Widget`, in a group of the scenario's own.
    #[track_caller]
    pub fn define_widgets(&self, status_subresource: bool) {
        let subresources = if status_subresource { "{status: {}}" } else { "{}" };
        let spec = format!(
            "spec: {{group: NS.test, scope: Namespaced, names: {{kind: Widget, plural: widgets}}, versions: [{{
               name: v1, served: true, storage: true, subresources: {subresources},
               schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}]}}"
        );
        self.object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "widgets.NS.test", "", &spec);
        eventually(|| self.api.try_kubectl(&["get", &self.fill("widgets.NS.test")], ""));
    }

    #[track_caller]
    pub fn patch(&self, object: &str, patch: &str) {
        self.api.patch(&self.fill(object), &self.fill(patch));
    }

    #[track_caller]
    pub fn patch_status(&self, object: &str, status: &str) {
        self.api.patch_status(&self.fill(object), status);
    }

    #[track_caller]
    pub fn delete(&self, object: &str) {
        self.api.delete(&self.fill(object));
    }

    pub fn get(&self, object: &str) -> Value {
        self.api.get(&self.fill(object))
    }

    #[track_caller]
    pub fn expect(&self, object: &str, pattern: &str) -> Value {
        self.api.expect(&self.fill(object), &self.fill(pattern))
    }

    /// Waits for a ConfigMap that `config_map` made.
    #[track_caller]
    pub fn expect_value(&self, name: &str, value: &str) -> Value {
        self.expect(&format!("configmaps/NS/{name}"), &format!("data: {{key: {value}}}"))
    }

    #[track_caller]
    pub fn expect_gone(&self, object: &str) {
        self.api.expect_gone(&self.fill(object));
    }

    #[track_caller]
    pub fn expect_event(&self, reason: &str, message: &str) {
        eventually(|| {
            let events =
                self.kubectl(&format!("get events --all-namespaces --field-selector reason={reason}"));
            let mut lines = events.lines().filter(|line| line.contains(&self.namespace));
            lines.any(|line| line.contains(&self.fill(message))).then_some(()).ok_or(events.clone())
        });
    }
}
