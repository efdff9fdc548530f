//! One etcd with several API servers, and the care that no process outlives its lab.

use std::{
    fs,
    io::Write,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::json;

use crate::{
    Api, Daemon, eventually,
    programs::{isolated, kubernetes_path},
};

/// Waits for the end of its input, which comes however this process ends, SIGKILL included.
const REAPER: &str = r#"read group; cat >/dev/null; kill -KILL "-$group"; rm -rf "$0""#;

pub struct Lab {
    pub hub: Api,
    pub clusters: Vec<Api>,
    folder: PathBuf,
    /// Every process of the lab is in this group.
    group: i32,
    reaper: Child,
    _servers: Vec<Daemon>,
}

/// From below the range that outgoing connections draw on, so that it stays free over a restart.
pub fn free_address() -> SocketAddr {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 10_000 + (std::process::id() % 100 * 200 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 22_000;
    let addresses = (0..22_000).map(|_| SocketAddr::from((Ipv4Addr::LOCALHOST, next() as u16)));
    addresses.into_iter().find(|address| TcpListener::bind(address).is_ok()).expect("a free port")
}

impl Lab {
    /// Starts an API server for the hub, and one for each cluster.
    pub fn start(clusters: &[&str]) -> Self {
        let (mut etcd, api_server) = (isolated(&kubernetes_path("etcd")), kubernetes_path("kube-apiserver"));
        let folder = tempfile::Builder::new().prefix("spokesync-lab-").tempdir().unwrap().keep();
        let mut reaper = Command::new("sh");
        reaper.args(["-c", REAPER]).arg(&folder).process_group(0);
        let mut reaper =
            reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();

        let etcd_url = format!("http://{}", free_address());
        etcd.arg("--data-dir").arg(folder.join("etcd")).arg("--unsafe-no-fsync");
        etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
        etcd.args(["--listen-peer-urls", &format!("http://{}", free_address())]);
        // etcd 3.4 wants this on ARM.
        etcd.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        let mut servers = vec![Daemon::start(etcd, &folder, "etcd", 0)];
        let group = servers[0].id() as i32;
        writeln!(reaper.stdin.as_mut().unwrap(), "{group}").unwrap();

        let token = spokesync_proto::random_hex();
        fs::write(folder.join("tokens.csv"), format!("{token},admin,1,system:masters\n")).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        fs::write(folder.join("accounts.key"), key.serialize_pem() + &key.public_key_pem()).unwrap();
        let mut kubeconfigs = Vec::new();
        for (index, name) in ["hub"].iter().chain(clusters).enumerate() {
            let port = free_address().port();
            let mut command = isolated(&api_server);
            command.current_dir(&folder).args(api_server_flags(name, index, port, &etcd_url));
            servers.push(Daemon::start(command, &folder, &format!("kube-apiserver-{name}"), group));
            kubeconfigs.push((name, write_kubeconfig(&folder, name, port, &token)));
        }
        let mut apis = kubeconfigs.into_iter().zip(&mut servers[1..]).map(|((name, kubeconfig), server)| {
            eventually(|| {
                server.assert_running();
                Api::connect(name, &kubeconfig)
            })
        });
        let (hub, clusters) = (apis.next().unwrap(), apis.collect());
        Self { hub, clusters, folder, group, reaper, _servers: servers }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Starts a process that ends with the lab at the latest.
    pub fn spawn(&self, name: &str, command: Command) -> Daemon {
        Daemon::start(command, &self.folder, name, self.group)
    }

    /// Runs some of Kubernetes' own controllers, named as for `--controllers`.
    pub fn run_controllers(&self, api: &Api, controllers: &str) -> Daemon {
        let mut command = isolated(&kubernetes_path("kube-controller-manager"));
        command.arg("--kubeconfig").arg(&api.kubeconfig).args(["--controllers", controllers]);
        command.args(["--leader-elect=false", "--secure-port=0"]);
        self.spawn(&format!("kube-controller-manager-{}", api.name), command)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.reaper.wait();
    }
}

fn api_server_flags(name: &str, index: usize, port: u16, etcd_url: &str) -> [String; 13] {
    [
        format!("--etcd-servers={etcd_url}"),
        format!("--etcd-prefix=/{name}"),
        format!("--cert-dir={name}"),
        "--bind-address=127.0.0.1".into(),
        "--advertise-address=127.0.0.1".into(),
        format!("--secure-port={port}"),
        "--token-auth-file=tokens.csv".into(),
        "--authorization-mode=RBAC".into(),
        "--service-account-key-file=accounts.key".into(),
        "--service-account-signing-key-file=accounts.key".into(),
        "--service-account-issuer=https://kubernetes.default.svc".into(),
        format!("--service-cluster-ip-range=10.{}.0.0/16", 100 + index),
        "--endpoint-reconciler-type=none".into(),
    ]
}

fn write_kubeconfig(folder: &Path, name: &str, port: u16, token: &str) -> PathBuf {
    let (server, ca) = (format!("https://127.0.0.1:{port}"), folder.join(name).join("apiserver.crt"));
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": server, "certificate-authority": ca}}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": "admin"}}],
    });
    let path = folder.join(format!("{name}.kubeconfig"));
    fs::write(&path, kubeconfig.to_string()).unwrap();
    path
}
