//! One etcd with several API servers, and the care that no process outlives its lab.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering},
    },
};

use serde_json::json;

use crate::{
    Api, Daemon,
    etcd::Contents,
    eventually,
    programs::{isolated, kubernetes_path},
};

/// Waits for the end of its input, which comes however this process ends, SIGKILL included.
const REAPER: &str = r#"read group; cat >/dev/null; kill -KILL "-$group"; rm -rf "$0""#;

/// Each has a context of its name. Audit logs tell them apart.
const USERS: [&str; 2] = ["admin", "spokesync"];
/// Records each write to a ConfigMap in the namespace `audited`, and who has asked for logs.
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitManagedFields: true
rules:
  - level: RequestResponse
    namespaces: [audited]
    verbs: [create, update, patch, delete, deletecollection]
    resources: [{resources: [configmaps]}]
  - level: Request
    verbs: [create]
    resources: [{group: spokesync.io, resources: [loginspections]}]
";

pub struct Lab {
    pub hub: Api,
    pub clusters: Vec<Api>,
    folder: PathBuf,
    /// Every process of the lab is in this group.
    group: i32,
    reaper: Child,
    etcd_url: String,
    server: Server,
    ports: Vec<u16>,
    _etcd: Daemon,
    /// The hub's first.
    servers: Mutex<Vec<Daemon>>,
}

/// The API servers' program, and the flags that it gets beside the usual ones.
#[derive(Clone, Copy)]
struct Server {
    program: &'static str,
    flags: &'static [&'static str],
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
        Self::start_with("kube-apiserver", clusters)
    }

    /// `server` is the name of the API servers' program.
    pub fn start_with(server: &'static str, clusters: &[&str]) -> Self {
        Self::start_on(server, clusters, &Contents::default())
    }

    pub(crate) fn start_with_flags(clusters: &[&str], flags: &'static [&'static str]) -> Self {
        Self::launch(Server { program: "kube-apiserver", flags }, clusters, &Contents::default())
    }

    /// As after a restore of etcd: objects keep their UIDs and their `managedFields`.
    pub(crate) fn start_on(program: &'static str, clusters: &[&str], contents: &Contents) -> Self {
        Self::launch(Server { program, flags: &[] }, clusters, contents)
    }

    fn launch(server: Server, clusters: &[&str], contents: &Contents) -> Self {
        let mut etcd = isolated(&kubernetes_path("etcd"));
        let folder = tempfile::Builder::new().prefix("spokesync-lab-").tempdir().unwrap().keep();
        let mut reaper = Command::new("sh");
        reaper.args(["-c", REAPER]).arg(&folder).process_group(0);
        let mut reaper =
            reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();

        let etcd_url = format!("http://{}", free_address());
        etcd.arg("--data-dir").arg(folder.join("etcd")).arg("--unsafe-no-fsync");
        etcd.arg("--quota-backend-bytes=8000000000");
        etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
        etcd.args(["--listen-peer-urls", &format!("http://{}", free_address())]);
        // etcd 3.4 wants this on ARM.
        etcd.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        let etcd = Daemon::start(etcd, &folder, "etcd", 0);
        let group = etcd.id() as i32;
        writeln!(reaper.stdin.as_mut().unwrap(), "{group}").unwrap();

        contents.write_to(&etcd_url);

        let token = spokesync_proto::random_hex();
        let users = USERS.map(|user| format!("{user}-{token},{user},{user},system:masters\n"));
        fs::write(folder.join("tokens.csv"), users.concat()).unwrap();
        fs::write(folder.join("audit.yaml"), AUDIT_POLICY).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        fs::write(folder.join("accounts.key"), key.serialize_pem() + &key.public_key_pem()).unwrap();
        let names: Vec<_> = ["hub"].iter().chain(clusters).collect();
        let ports: Vec<_> = names.iter().map(|_| free_address().port()).collect();
        let start = |index: usize| {
            start_server(server, &folder, group, &etcd_url, (index, names[index], ports[index]))
        };
        let mut servers: Vec<_> = (0..names.len()).map(start).collect();
        let mut apis = names.iter().zip(&ports).zip(&mut servers).map(|((name, port), server)| {
            let kubeconfig = write_kubeconfig(&folder, name, *port, &token);
            eventually(|| {
                server.assert_running();
                Api::connect(name, &kubeconfig)
            })
        });
        let hub = apis.next().unwrap();
        let clusters = apis.collect();
        Self {
            hub,
            clusters,
            folder,
            group,
            reaper,
            etcd_url,
            server,
            ports,
            _etcd: etcd,
            servers: Mutex::new(servers),
        }
    }

    /// The hub's first.
    pub fn apis(&self) -> impl Iterator<Item = &Api> {
        [&self.hub].into_iter().chain(&self.clusters)
    }

    /// Kills an API server, and returns when it is ready again.
    pub fn restart_server(&self, api: &Api) {
        let index = self.apis().position(|other| other.name == api.name).unwrap();
        let server = &mut self.servers.lock().unwrap()[index];
        server.kill();
        *server = start_server(
            self.server,
            &self.folder,
            self.group,
            &self.etcd_url,
            (index, &api.name, self.ports[index]),
        );
        eventually(|| Api::connect(&api.name, &api.kubeconfig));
    }

    /// The lines of an API server's audit log.
    pub fn audit_log(&self, api: &Api) -> impl Iterator<Item = String> {
        let file = fs::File::open(self.folder.join(format!("{}.audit", api.name))).unwrap();
        BufReader::new(file).lines().map(Result::unwrap)
    }

    pub(crate) fn contents(&self) -> Contents {
        Contents::read_from(&self.etcd_url)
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

fn start_server(
    Server { program, flags }: Server,
    folder: &Path,
    group: i32,
    etcd_url: &str,
    (index, name, port): (usize, &str, u16),
) -> Daemon {
    let mut command = isolated(&kubernetes_path(program));
    command.current_dir(folder).args([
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
        "--audit-policy-file=audit.yaml".into(),
        format!("--audit-log-path={name}.audit"),
        "--audit-log-maxsize=100000".into(),
    ]);
    command.args(flags);
    Daemon::start(command, folder, &format!("kube-apiserver-{name}"), group)
}

fn write_kubeconfig(folder: &Path, name: &str, port: u16, token: &str) -> PathBuf {
    let server = format!("https://127.0.0.1:{port}");
    let ca = folder.join(name).join("apiserver.crt");
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": USERS[0],
        "clusters": [{"name": name, "cluster": {"server": server, "certificate-authority": ca}}],
        "users": USERS.map(|user| json!({"name": user, "user": {"token": format!("{user}-{token}")}})),
        "contexts": USERS.map(|user| json!({"name": user, "context": {"cluster": name, "user": user}})),
    });
    let path = folder.join(format!("{name}.kubeconfig"));
    fs::write(&path, kubeconfig.to_string()).unwrap();
    path
}
