//! A cluster with one real node: a QEMU guest that `tests/node/build` has made, and the control plane around it.

use std::{fs, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use crate::{Api, Daemon, Lab, Web, eventually, isolated, kubernetes_path, repository, search_path};

/// The address by which the guest reaches the lab's loopback.
pub const LAB_ADDRESS: &str = "10.0.2.2";
pub const SERVER_FLAGS: &[&str] =
    &["--advertise-address=10.0.2.2", "--kubelet-preferred-address-types=Hostname"];
const CONTROLLERS: &str = "daemonset,deployment,endpointslice,garbagecollector,job,namespace,nodelifecycle,replicaset,\
                           root-ca-cert-publisher,serviceaccount";

/// The kubeconfig of an API server, as the guest and its pods can use it.
pub fn kubeconfig_for_guest(api: &Api) -> Value {
    let text = fs::read_to_string(&api.kubeconfig).unwrap().replace("127.0.0.1", LAB_ADDRESS);
    let mut config: Value = serde_json::from_str(&text).unwrap();
    let cluster = config["clusters"][0]["cluster"].as_object_mut().unwrap();
    let authority = fs::read(cluster.remove("certificate-authority").unwrap().as_str().unwrap()).unwrap();
    cluster.insert("certificate-authority-data".into(), BASE64_STANDARD.encode(authority).into());
    config
}

/// Starts the guest, the scheduler and the controllers. `web` serves the folder `served`.
pub fn boot(lab: &Lab, api: &Api, web: &Web, served: &Path) -> Vec<Daemon> {
    let kubeconfig = kubeconfig_for_guest(api);
    fs::write(served.join("kubeconfig"), kubeconfig.to_string()).unwrap();
    let port = kubeconfig["clusters"][0]["cluster"]["server"].as_str().unwrap().rsplit(':').next().unwrap();
    eventually(|| {
        let slice = format!(
            "---\n{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4,
              metadata: {{name: lab, namespace: default, labels: {{kubernetes.io/service-name: kubernetes}}}},
              endpoints: [{{addresses: [{LAB_ADDRESS}]}}], ports: [{{name: https, port: {port}}}]}}"
        );
        api.try_kubectl(&["apply", "--filename=-"], &slice)
    });

    let control_plane = |program: &str| {
        let mut command = isolated(&kubernetes_path(program));
        command.arg("--kubeconfig").arg(&api.kubeconfig).args(["--leader-elect=false", "--secure-port=0"]);
        command
    };
    let mut controllers = control_plane("kube-controller-manager");
    controllers.args(["--controllers", CONTROLLERS, "--node-monitor-grace-period=5m", "--root-ca-file"]);
    controllers.arg(lab.folder().join(&api.name).join("apiserver.crt"));

    let url = web.url.replace("127.0.0.1", LAB_ADDRESS);
    let mut qemu = isolated(Path::new("qemu-system-x86_64"));
    qemu.env("PATH", search_path()).current_dir(repository().join(".lab/node"));
    qemu.args(
        "-accel tcg -smp 2 -m 4096 -nographic -no-reboot -snapshot -kernel kernel -initrd initrd".split(' '),
    );
    qemu.args(["-drive", "file=disk,format=raw,if=virtio", "-device", "virtio-rng-pci"]);
    qemu.args(["-nic", "user,model=virtio-net-pci,ipv6=off,hostfwd=tcp:127.0.0.1:10250-:10250", "-append"]);
    qemu.arg(format!(
        "root=/dev/vda rw init=/init console=ttyS0 quiet panic=-1 mitigations=off net.ifnames=0 kubeconfig_url={url}/kubeconfig"
    ));
    vec![
        lab.spawn("kube-controller-manager", controllers),
        lab.spawn("kube-scheduler", control_plane("kube-scheduler")),
        lab.spawn("guest", qemu),
    ]
}
