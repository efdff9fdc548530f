//! What the scenarios of `import flux` and `import argocd` share.

use std::{fs, process::Command};

use serde_json::Value;
use spokesync_tests::{Repository, eventually, matches, product, search_path};
use tempfile::TempDir;

use crate::scenario::Scenario;

pub struct Import {
    pub code: i32,
    pub yaml: String,
    pub findings: String,
}

impl Import {
    /// Runs `spokesync import` in the scenario's folder.
    pub fn run(s: &Scenario, line: &str) -> Self {
        Self::of(s.fleet.cli_command(&format!("import {line}")).current_dir(s.folder()))
    }

    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [yaml, findings] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), yaml, findings }
    }

    /// The objects of this kind, in order.
    pub fn objects(&self, kind: &str) -> Vec<Value> {
        let objects: Vec<Value> = serde_saphyr::from_multiple(&self.yaml).unwrap();
        objects.into_iter().filter(|object| object["kind"] == kind).collect()
    }

    pub fn names(&self, kind: &str) -> Vec<String> {
        self.objects(kind).iter().map(|object| object["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    #[track_caller]
    pub fn expect(&self, code: i32, findings: &[&str]) {
        let has_all = findings.iter().all(|finding| self.findings.contains(finding));
        assert!(self.code == code && has_all, "exit {}\n{}\n{}", self.code, self.findings, self.yaml);
    }

    /// Checks that the spec of the Delivery `name` has all of `pattern`.
    #[track_caller]
    pub fn expect_spec(&self, name: &str, pattern: &str) {
        let deliveries = self.objects("Delivery");
        let delivery = deliveries.iter().find(|delivery| delivery["metadata"]["name"] == name);
        assert!(
            delivery.is_some_and(|delivery| matches(&delivery["spec"], pattern)),
            "{}\n{}",
            self.findings,
            self.yaml
        );
    }

    pub fn apply(&self, s: &Scenario) {
        let path = s.folder().join("fleet.yaml");
        fs::write(&path, &self.yaml).unwrap();
        s.hub.kubectl(&format!("apply --filename {}", path.display()));
    }
}

/// The URL that `Files` are said to have. Nothing dials it.
pub const URL: &str = "https://git.example.com/fleet.git";

/// A repository that is only imported, which needs no lab.
pub struct Files(TempDir);

impl Files {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn import(&self, line: &str, files: &[(&str, &str)]) -> Import {
        Repository::create(self.0.path().into()).commit(files);
        let mut command = product("spokesync");
        command.env("PATH", search_path()).current_dir(self.0.path());
        Import::of(command.arg("import").args(line.split(' ')).args(["--url", URL]))
    }
}

/// Has `east` serve these kinds, with any content.
pub fn define_kinds(s: &Scenario, group: &str, version: &str, kinds: &[(&str, &str)]) {
    for (kind, plural) in kinds {
        let spec = format!(
            "spec: {{group: {group}, scope: Namespaced, names: {{kind: {kind}, plural: {plural}}}, versions: [{{name: {version},
               served: true, storage: true, schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}]}}"
        );
        let name = format!("{plural}.{group}");
        s.east.object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &name, "", &spec);
        eventually(|| s.east.api.try_kubectl(&["get", &name], ""));
    }
}

/// Runs `spokesync import TOOL` against the cluster `east`.
pub fn import_from_east(s: &Scenario, tool: &str) -> Import {
    let mut command = product("spokesync");
    command.args(["import", tool, "--from-context", "east=spokesync", "--namespace", &s.fleet.namespace]);
    Import::of(command.arg("--kubeconfig").arg(&s.east.api.kubeconfig))
}
