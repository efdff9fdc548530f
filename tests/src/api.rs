//! One API server, as its user sees it. Writes go through kubectl. Reads, which are repeated until
//! something is so, go straight to the server.
//!
//! An object is named `<resource>/<namespace>/<name>` or `<resource>/<name>`, as in
//! `deployments.apps/shop/web`; the group may be left out.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Mutex,
};

use serde_json::Value;
use spokesync_runtime::{Kube, KubeArgs, Name, ResourceType, discovery::discover};

use crate::{
    block_on,
    daemon::sum_of_series,
    eventually,
    programs::{isolated, kubernetes_path},
};

pub struct Api {
    pub name: String,
    pub kubeconfig: PathBuf,
    pub kube: Kube,
    resources: Mutex<Vec<ResourceType>>,
}

fn split(object: &str) -> (&str, Name) {
    let (resource, rest) = object.split_once('/').unwrap();
    let (namespace, name) = rest.split_once('/').unwrap_or(("", rest));
    (resource, Name::new(namespace, name))
}

impl Api {
    /// Fails until the server is ready.
    pub fn connect(name: &str, kubeconfig: &Path) -> Result<Self, String> {
        let args = KubeArgs { kubeconfig: Some(kubeconfig.into()), context: None, namespace: String::new() };
        let kube = block_on(args.connect()).map_err(|error| error.to_string())?;
        for path in ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system"] {
            block_on(kube.read(path, "*/*")).map_err(|error| format!("{name}{path}: {error}"))?;
        }
        Ok(Self { name: name.into(), kubeconfig: kubeconfig.into(), kube, resources: Mutex::default() })
    }

    pub fn kubectl_path() -> PathBuf {
        kubernetes_path("kubectl")
    }

    /// Its stdout, or its stderr if it fails.
    pub fn try_kubectl(&self, args: &[&str], input: &str) -> Result<String, String> {
        let mut command = isolated(&Self::kubectl_path());
        command.env("KUBECONFIG", &self.kubeconfig).env("HOME", self.kubeconfig.parent().unwrap()).args(args);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    fn run(&self, args: &[&str], input: &str) -> String {
        match self.try_kubectl(args, input) {
            Ok(output) => output,
            Err(error) => panic!("kubectl {args:?} on {}: {error}", self.name),
        }
    }

    /// `line` is split at spaces.
    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        self.run(&line.split_whitespace().collect::<Vec<_>>(), "")
    }

    /// Runs a verb, with its arguments, on one object.
    #[track_caller]
    pub fn on(&self, object: &str, verb: &str, more: &[&str]) -> String {
        let (resource, Name { namespace, name }) = split(object);
        self.run(&[&[verb, resource, &name, "--namespace", &namespace], more].concat(), "")
    }

    #[track_caller]
    pub fn apply(&self, yaml: &str) {
        // kubectl would take a text that starts with a brace for JSON.
        self.run(&["apply", "--filename", "-"], &format!("---\n{yaml}"));
    }

    /// A merge patch, in YAML or JSON.
    #[track_caller]
    pub fn patch(&self, object: &str, patch: &str) {
        self.on(object, "patch", &["--type=merge", "--patch", &as_json(patch)]);
    }

    #[track_caller]
    pub fn patch_status(&self, object: &str, status: &str) {
        let patch = as_json(&format!("status: {status}"));
        self.on(object, "patch", &["--type=merge", "--subresource=status", "--patch", &patch]);
    }

    #[track_caller]
    pub fn delete(&self, object: &str) {
        self.on(object, "delete", &["--wait=false"]);
    }

    /// Null if there is no such object.
    pub fn get(&self, object: &str) -> Value {
        let (resource, name) = split(object);
        let find = |all: &[ResourceType]| {
            all.iter().find(|r| r.plural == resource || r.to_string() == resource).cloned()
        };
        let mut known = self.resources.lock().unwrap();
        if find(&known).is_none() {
            *known =
                block_on(discover(&self.kube)).unwrap().resources.into_iter().map(|s| s.resource).collect();
        }
        let found = find(&known).and_then(|resource| block_on(self.kube.get(&resource, &name)).unwrap());
        found.map(|object| object.decode().unwrap()).unwrap_or_default()
    }

    /// Waits until the object has all of `pattern`, and returns it. See `matches`.
    #[track_caller]
    pub fn expect(&self, object: &str, pattern: &str) -> Value {
        eventually(|| {
            let mut found = self.get(object);
            if matches(&found, pattern) {
                return Ok(found);
            }
            found.pointer_mut("/metadata/managedFields").map(Value::take);
            Err(format!("{object} on {} should have {pattern}, but is {found}", self.name))
        })
    }

    #[track_caller]
    pub fn expect_gone(&self, object: &str) {
        self.expect(object, "null");
    }

    /// How many writes to this resource the server itself has counted.
    pub fn writes(&self, resource: &str) -> f64 {
        self.writes_to(|written| written == resource)
    }

    /// How many of those writes were server-side applies.
    pub fn applies(&self, resource: &str) -> f64 {
        let metrics = block_on(self.kube.read("/metrics", "*/*")).unwrap();
        sum_of_series(&String::from_utf8_lossy(&metrics), |series| {
            series.starts_with("apiserver_request_total{")
                && series.contains(&format!(",resource=\"{resource}\""))
                && series.contains("verb=\"APPLY\"")
        })
    }

    pub fn writes_to(&self, counts: impl Fn(&str) -> bool) -> f64 {
        let metrics = block_on(self.kube.read("/metrics", "*/*")).unwrap();
        sum_of_series(&String::from_utf8_lossy(&metrics), |series| {
            series.starts_with("apiserver_request_total{")
                && series
                    .split_once(",resource=\"")
                    .and_then(|(_, rest)| rest.split('"').next())
                    .is_some_and(&counts)
                && !["GET", "LIST", "WATCH"].iter().any(|verb| series.contains(&format!("verb=\"{verb}\"")))
        })
    }
}

fn as_json(yaml: &str) -> String {
    serde_saphyr::from_str::<Value>(yaml).unwrap().to_string()
}

/// Whether `found` has all of `pattern`, which is YAML. A map may have more members, and null stands
/// for a missing one. A list must have the same length. A string that starts with `~` need only be
/// part of the one that is found.
pub fn matches(found: &Value, pattern: &str) -> bool {
    contains(found, &serde_saphyr::from_str(pattern).unwrap())
}

fn contains(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(_), Value::Object(members)) => {
            members.iter().all(|(key, value)| contains(&found[key], value))
        }
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len()
                && found.iter().zip(wanted).all(|(found, wanted)| contains(found, wanted))
        }
        (Value::String(found), Value::String(wanted)) if wanted.starts_with('~') => {
            found.contains(&wanted[1..])
        }
        _ => found == wanted,
    }
}
