//! Stands in for a kubelet: runs the containers of a pod template as local processes, with their own
//! arguments, environment, mounted Secrets and ServiceAccount token. Each pod has a loopback address.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU8, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spokesync_runtime::KubeArgs;
use spokesync_tests::{
    Api, Daemon, Lab, block_on, eventually, isolated, kubernetes_path, product, search_path,
};

pub struct Kubelet<'a> {
    lab: &'a Lab,
    /// From a Service's `name.namespace.svc:port` to the first pod behind it.
    routes: Vec<(String, String)>,
}

struct Pod<'a> {
    api: &'a Api,
    namespace: &'a str,
    spec: &'a Value,
    ip: String,
    folder: PathBuf,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn rewrite(text: &str, pairs: &[(String, String)]) -> String {
    pairs.iter().fold(text.into(), |text, (from, to)| text.replace(from, to))
}

impl<'a> Kubelet<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Self { lab, routes: Vec::new() }
    }

    /// With each Service's name replaced by its pod's address.
    pub fn resolve(&self, text: &str) -> String {
        rewrite(text, &self.routes)
    }

    /// Starts one pod of a Deployment, DaemonSet or StatefulSet, and returns when it is ready.
    pub fn run(&mut self, api: &Api, workload: &str) -> Vec<Daemon> {
        static PODS: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let ip = Ipv4Addr::new(127, high | 1, low, PODS.fetch_add(1, Ordering::Relaxed)).to_string();
        let workload = api.get(workload);
        let namespace = text(&workload["metadata"]["namespace"]);
        let mut template = workload["spec"]["template"].clone();
        for claim in items(&workload["spec"]["volumeClaimTemplates"]).map(|claim| &claim["metadata"]["name"])
        {
            template["spec"]["volumes"]
                .as_array_mut()
                .unwrap()
                .push(json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}}));
        }
        // So that the namespace's Pod Security level has its say.
        let admission = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "namespace": namespace}, "spec": template["spec"]});
        api.try_kubectl(&["create", "--dry-run=server", "--filename=-"], &admission.to_string()).unwrap();

        let pod = Pod { api, namespace, spec: &template["spec"], folder: self.lab.folder().join(&ip), ip };
        fs::create_dir(&pod.folder).unwrap();
        let services: Value = serde_json::from_str(
            &api.kubectl(&format!("get services --namespace {namespace} --output json")),
        )
        .unwrap();
        for service in items(&services["items"])
            .filter(|service| service["spec"]["selector"] == template["metadata"]["labels"])
        {
            for port in items(&service["spec"]["ports"]) {
                let name = format!("{}.{namespace}.svc:{}", text(&service["metadata"]["name"]), port["port"]);
                self.routes.push((name, pod.address(&port["targetPort"])));
            }
        }
        for container in items(&pod.spec["initContainers"]) {
            // An init container here only writes addresses down, so it is given the Services' names as they are.
            let mut process = Self::new(self.lab).start(&pod, container);
            assert!(process.wait_for_exit().success(), "{}", process.log());
        }
        items(&pod.spec["containers"]).map(|container| self.start(&pod, container)).collect()
    }

    fn start(&self, pod: &Pod<'_>, container: &Value) -> Daemon {
        let program = text(&container["command"][0]);
        let mut command = if program.starts_with("spokesync") {
            product(program)
        } else {
            isolated(&kubernetes_path(program))
        };
        let mut rewrites =
            Vec::from(["127.0.0.1", "0.0.0.0"].map(|address| (address.to_owned(), pod.ip.clone())));
        for mount in items(&container["volumeMounts"]) {
            let volume = items(&pod.spec["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap();
            rewrites.push((text(&mount["mountPath"]).into(), self.mount(pod, volume).display().to_string()));
        }
        for source in items(&container["envFrom"]) {
            command.envs(pod.secret(text(&source["secretRef"]["name"])));
        }
        for variable in items(&container["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                None => rewrite(text(&variable["value"]), &rewrites),
                Some("status.podIP") => pod.ip.clone(),
                Some("spec.nodeName") => format!("{}-node", pod.api.name),
                Some(other) => panic!("this kubelet does not know {other}"),
            };
            command.env(text(&variable["name"]), &value);
            rewrites.push((format!("$({})", text(&variable["name"])), value));
        }
        if pod.spec["automountServiceAccountToken"] != false {
            command.env("KUBECONFIG", pod.account_kubeconfig());
        }
        command.env("PATH", search_path());
        // etcd 3.4 wants this on ARM.
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        command.args(
            items(&container["args"]).map(|argument| self.resolve(&rewrite(text(argument), &rewrites))),
        );
        let mut daemon = self.lab.spawn(text(&container["name"]), command);
        for probe in
            ["startupProbe", "readinessProbe", "livenessProbe"].iter().filter_map(|name| container.get(name))
        {
            eventually(|| {
                daemon.assert_running();
                pod.probe(&probe["httpGet"])
            });
        }
        daemon
    }

    fn mount(&self, pod: &Pod<'_>, volume: &Value) -> PathBuf {
        if volume["emptyDir"].is_object() {
            return pod.folder.clone();
        }
        let Some(secret) = volume["secret"]["secretName"].as_str() else {
            return self
                .lab
                .folder()
                .join(format!("claim-{}", text(&volume["persistentVolumeClaim"]["claimName"])));
        };
        let folder = pod.folder.join(secret);
        if fs::create_dir(&folder).is_ok() {
            for (key, content) in pod.secret(secret) {
                fs::write(folder.join(key), self.resolve(&content)).unwrap();
            }
        }
        folder
    }
}

impl Pod<'_> {
    fn secret(&self, name: &str) -> Vec<(String, String)> {
        let secret = self.api.get(&format!("secrets/{}/{name}", self.namespace));
        let decode = |value| String::from_utf8(BASE64_STANDARD.decode(text(value)).unwrap()).unwrap();
        secret["data"].as_object().unwrap().iter().map(|(key, value)| (key.clone(), decode(value))).collect()
    }

    fn ports(&self) -> impl Iterator<Item = &Value> {
        items(&self.spec["containers"]).flat_map(|container| items(&container["ports"]))
    }

    fn address(&self, port_name: &Value) -> String {
        format!(
            "{}:{}",
            self.ip,
            self.ports().find(|port| port["name"] == *port_name).unwrap()["containerPort"]
        )
    }

    /// A real pod finds the token under `/var/run`, where a test cannot write.
    fn account_kubeconfig(&self) -> PathBuf {
        let token = self.api.kubectl(&format!(
            "--namespace {} create token {}",
            self.namespace,
            text(&self.spec["serviceAccountName"])
        ));
        let admin: Value = serde_json::from_slice(&fs::read(&self.api.kubeconfig).unwrap()).unwrap();
        write_kubeconfig(
            &self.folder.join("account"),
            &admin["clusters"][0]["cluster"],
            json!({"token": token.trim()}),
        )
    }

    fn probe(&self, get: &Value) -> Result<(), String> {
        let server = format!("{}://{}", text(&get["scheme"]).to_lowercase(), self.address(&get["port"]));
        let cluster = json!({"server": server, "insecure-skip-tls-verify": true});
        let kubeconfig = Some(write_kubeconfig(&self.folder.join("probe"), &cluster, json!({})));
        let kube =
            block_on(KubeArgs { kubeconfig, context: None, namespace: String::new() }.connect()).unwrap();
        block_on(kube.read(text(&get["path"]), "*/*")).map(drop).map_err(|error| format!("{server}: {error}"))
    }
}

fn write_kubeconfig(path: &Path, cluster: &Value, user: Value) -> PathBuf {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "it", "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}], "users": [{"name": "it", "user": user}],
    });
    fs::write(path, kubeconfig.to_string()).unwrap();
    path.into()
}
