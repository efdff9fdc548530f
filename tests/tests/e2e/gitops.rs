//! What the scenarios of Sources and Deliveries share.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::{Value, json};
use spokesync_tests::{Repository, Web, eventually, isolated, kubernetes_path, run};

use crate::scenario::{Scenario, Site};

/// A ConfigMap that names no namespace.
pub fn config_map(name: &str, value: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata: {{key: '{value}'}}\n")
}

pub fn inline(objects: &[&str]) -> String {
    json!({"manifests": {"inline": objects.join("---\n")}}).to_string()
}

/// A component in the scenario's namespace. `stages` and `more` are in YAML's flow style.
pub fn component(name: &str, stages: &str, more: &str) -> String {
    format!("{{name: {name}, targetNamespace: NS, stages: [{stages}], {more}}}")
}

impl Scenario {
    /// One of the scenario's own, in the lab's.
    pub fn folder(&self) -> PathBuf {
        let folder = self.fleet.lab.folder().join(&self.hub.namespace);
        std::fs::create_dir_all(&folder).unwrap();
        folder
    }

    /// Runs one of the lab's programs in that folder. `line` is split at spaces.
    #[track_caller]
    pub fn tool(&self, program: &str, line: &str) -> String {
        let mut command = isolated(&kubernetes_path(program));
        run(command
            .current_dir(self.folder())
            .env("HOME", self.folder())
            .args(self.hub.fill(line).split(' ')))
        .unwrap()
    }

    /// Names an object in the hub's own namespace.
    pub fn own(&self, resource: &str, name: &str) -> String {
        format!("{resource}/{}/{name}", self.fleet.namespace)
    }

    #[track_caller]
    pub fn put(&self, api_version: &str, kind: &str, name: &str, rest: &str) {
        self.hub.apply(&format!(
            "{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: {name}, namespace: {}}}, {rest}}}",
            self.fleet.namespace
        ));
    }

    #[track_caller]
    pub fn secret(&self, name: &str, keys: Value) {
        self.put(
            "v1",
            "Secret",
            name,
            &format!("stringData: {}", keys.to_string().replace("NS", "N\\u0053")),
        );
    }

    #[track_caller]
    pub fn source(&self, name: &str, spec: &str) {
        self.put("spokesync.io/v1alpha1", "Source", name, &format!("spec: {{{spec}}}"));
    }

    /// To `east`.
    #[track_caller]
    pub fn delivery(&self, name: &str, components: &str, more: &str) {
        let spec = format!(
            "spec: {{clusterSelectors: [{{matchLabels: {{side: east}}}}], components: [{components}], {more}}}"
        );
        self.put("spokesync.io/v1alpha1", "Delivery", name, &spec);
    }

    /// The Source `git`, over plain HTTP.
    pub fn repository(&self, files: &[(&str, &str)]) -> (Repository, Web) {
        let repository = Repository::create(self.folder().join("repo"));
        let web = Web::start(&self.folder(), None, None);
        repository.commit(files);
        self.source("git", &format!("git: {{url: '{}/repo'}}, insecure: true, interval: 1h", web.url));
        (repository, web)
    }

    /// Returns when the hub has dealt with the request.
    #[track_caller]
    pub fn reconcile(&self, resource: &str, name: &str) {
        static REQUESTS: AtomicU32 = AtomicU32::new(0);
        let object = self.own(resource, name);
        let request = REQUESTS.fetch_add(1, Ordering::Relaxed);
        self.hub.patch(
            &object,
            &format!("metadata: {{annotations: {{spokesync.io/reconcile-at: at-{request}}}}}"),
        );
        self.hub.expect(&object, &format!("status: {{lastHandledReconcileAt: at-{request}}}"));
    }

    /// Commits, and returns when the Source `git` has that.
    #[track_caller]
    pub fn push(&self, repository: &Repository, files: &[(&str, &str)]) -> String {
        let commit = repository.commit(files);
        self.reconcile("sources", "git");
        commit
    }

    #[track_caller]
    pub fn expect_reason(&self, resource: &str, name: &str, reason: &str, words: &str) -> Value {
        self.hub.expect_reason(&self.own(resource, name), reason, words)
    }

    #[track_caller]
    pub fn expect_delivery(&self, name: &str, reason: &str, words: &str) -> Value {
        self.expect_reason("deliveries", name, reason, words)
    }

    #[track_caller]
    pub fn expect_compliant(&self, name: &str) -> Value {
        self.expect_delivery(name, "Compliant", "")
    }

    /// What the agent on `east` has done so far, in order, such as `created a`.
    pub fn deeds(&self) -> Vec<String> {
        let log = self.agents[0].log();
        let lines = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|line| line["level"] == "INFO");
        let deed = |line: Value| {
            Some(format!("{} {}", line["message"].as_str()?, line["object"].as_str()?.rsplit('/').next()?))
        };
        lines.filter_map(deed).filter(|deed| !deed.ends_with(" marker")).collect()
    }

    /// An agent logs a deed only after the cluster shows it.
    #[track_caller]
    pub fn expect_deeds(&self, wanted: &[&str]) {
        eventually(|| {
            let deeds = self.deeds();
            (deeds == wanted).then_some(()).ok_or_else(|| format!("{deeds:?} should be {wanted:?}"))
        });
    }

    pub fn runs(&self, program: &str) -> f64 {
        self.hub_process.metric(&format!("spokesync_hub_program_runs_total{{program=\"{program}\"}}"))
    }
}

impl Site<'_> {
    /// Waits until `Ready`, of the current generation, has this reason, and has `words` in its message. Returns the status.
    #[track_caller]
    pub fn expect_reason(&self, name: &str, reason: &str, words: &str) -> Value {
        eventually(|| {
            let mut object = self.get(name);
            let ready = &object["status"]["conditions"][0];
            let is_current = object["status"]["observedGeneration"] == object["metadata"]["generation"];
            let holds = is_current
                && ready["reason"] == reason
                && ready["message"].as_str().is_some_and(|text| text.contains(&self.fill(words)));
            if holds {
                Ok(object["status"].take())
            } else {
                Err(format!("{name} should be {reason}, {words:?}: {}", object["status"]))
            }
        })
    }
}

/// A stage that gives a ConfigMap, whose `key` is what this Jinja expression comes to.
pub fn showing(name: &str, expression: &str) -> String {
    let head = format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}");
    json!({"jinja": {"inline": format!("{head}\ndata:\n  key: {{{{ ({expression}) | string | tojson }}}}\n")}}).to_string()
}

pub fn maps(names: &str, value: &str) -> String {
    let objects = Vec::from_iter(names.split(' ').map(|name| config_map(name, value)));
    inline(&Vec::from_iter(objects.iter().map(String::as_str)))
}
