//! The servers and programs that the scenarios of Sources run beside the lab.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::Path,
    process::Command,
};

use serde_json::{Value, json};
use spokesync_tests::{
    Daemon, Repository, Tls, Web, block_on, eventually, free_address, isolated, kubernetes_path, run,
    search_path,
};

use crate::scenario::Scenario;

/// The header for the user `user` with the password `secret`.
pub const BASIC: &str = "Basic dXNlcjpzZWNyZXQ=";

pub fn system(program: &str, s: &Scenario, line: &str) -> Command {
    let mut command = isolated(Path::new(program));
    command.env("PATH", search_path()).current_dir(s.folder()).args(line.split(' '));
    command
}

pub fn serve(s: &Scenario, program: &str, port: u16, line: &str) -> Daemon {
    let mut command = isolated(&kubernetes_path(program));
    command.env("PATH", search_path()).env("HOME", s.folder()).current_dir(s.folder()).args(line.split(' '));
    let mut server = s.fleet.lab.spawn(program, command);
    eventually(|| {
        server.assert_running();
        TcpStream::connect(("127.0.0.1", port)).map_err(|error| error.to_string())
    });
    server
}

pub fn send(request: reqwest::RequestBuilder) -> Result<reqwest::Response, String> {
    block_on(async { request.send().await?.error_for_status() }).map_err(|error| error.to_string())
}

/// Over TLS, for the user `user` with the password `secret`. Returns its address.
pub fn registry(s: &Scenario, tls: &Tls) -> (Daemon, String) {
    let address = free_address();
    let config = json!({
        "version": "0.1", "storage": {"inmemory": {}}, "auth": {"htpasswd": {"realm": "lab", "path": "users"}},
        "http": {"addr": address, "tls": {"certificate": "tls.crt", "key": "tls.key"}},
    });
    for (name, content) in [
        ("users", "user:$2b$04$G4q0qM8ugqda3XVEDMTlOeiD4eP1sTRvB0tjhgMylry9V2J3hFElC"),
        ("tls.crt", &tls.certificate),
        ("tls.key", &tls.key),
        ("ca.crt", &tls.authority),
        ("registry.yaml", &config.to_string()),
    ] {
        fs::write(s.folder().join(name), content).unwrap();
    }
    s.secret("tls", json!({"ca.crt": tls.authority}));
    (serve(s, "docker-registry", address.port(), "serve registry.yaml"), address.to_string())
}

/// A proxy that passes nothing on, for programs that might call a public service. Go's programs dial loopback without it.
pub struct DeadEnd(Web);

impl DeadEnd {
    pub fn new(s: &Scenario) -> Self {
        Self(Web::start(&s.folder().join("nothing"), None, None))
    }

    /// A program on the lab's `PATH`, in the scenario's folder. `line` is split at spaces.
    pub fn command(&self, program: &str, s: &Scenario, line: &str) -> Command {
        let mut command = system(program, s, line);
        command.env("HOME", s.folder()).envs(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, &self.0.url)));
        command
    }
}

/// A Gitea with the user `lab`, who has the empty repository `shop`.
pub struct Gitea {
    pub address: SocketAddr,
    _server: Daemon,
    _dead_end: DeadEnd,
}

impl Gitea {
    pub fn start(s: &Scenario) -> Self {
        let address = free_address();
        let settings = format!(
            "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true\n\
             [server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {}\nROOT_URL = http://{address}/\nDISABLE_SSH = true\nOFFLINE_MODE = true\n\
             [database]\nDB_TYPE = sqlite3\n[security]\nINSTALL_LOCK = true\nPASSWORD_HASH_ALGO = pbkdf2_v1\n\
             [webhook]\nALLOWED_HOST_LIST = loopback\n[cron.update_checker]\nENABLED = false\n[log]\nLEVEL = Warn\n",
            address.port()
        );
        fs::write(s.folder().join("gitea.ini"), settings).unwrap();
        let dead_end = DeadEnd::new(s);
        let command = |line: &str| {
            let folder = s.folder().display().to_string();
            dead_end.command(
                "gitea",
                s,
                &format!("--work-path {folder}/gitea --config {folder}/gitea.ini {line}"),
            )
        };
        run(&mut command("migrate")).unwrap();
        run(&mut command("admin user create --username lab --password lab-secret --email lab@example.com --must-change-password=false")).unwrap();
        let gitea =
            Self { address, _server: s.fleet.lab.spawn("gitea", command("web")), _dead_end: dead_end };
        eventually(|| gitea.call("user/repos", Some(json!({"name": "shop", "default_branch": "trunk"}))));
        gitea
    }

    pub fn url(&self) -> String {
        format!("http://{}/lab/shop.git", self.address)
    }

    pub fn push(&self, repository: &Repository) {
        repository.git(&format!("push {} trunk", self.url().replace("//", "//lab:lab-secret@")));
    }

    /// Calls the API: a POST if there is a body, and otherwise a GET.
    pub fn call(&self, path: &str, body: Option<Value>) -> Result<Value, String> {
        let url = format!("http://{}/api/v1/{path}", self.address);
        let request = match body {
            Some(body) => reqwest::Client::new()
                .post(url)
                .header("content-type", "application/json")
                .body(body.to_string()),
            None => reqwest::Client::new().get(url),
        };
        let answer = block_on(send(request.basic_auth("lab", Some("lab-secret")))?.bytes()).unwrap();
        Ok(serde_json::from_slice(&answer).unwrap())
    }
}

/// A new PGP key without a passphrase, in the scenario's `.gnupg`.
pub struct PgpKey {
    pub fingerprint: String,
    pub public: String,
    pub private: String,
    end_agent: Command,
}

impl PgpKey {
    pub fn generate(s: &Scenario) -> Self {
        let command = |program, line: &str| {
            let mut command = system(program, s, line);
            command.env("HOME", s.folder());
            command
        };
        let gpg = |line: &str| run(&mut command("gpg", &format!("--batch --passphrase= {line}"))).unwrap();
        let report =
            gpg("--status-fd=1 --quick-generate-key release@example.com future-default default never");
        let created = report.lines().find(|line| line.contains("KEY_CREATED")).unwrap();
        Self {
            fingerprint: created.split(' ').nth(3).unwrap().into(),
            public: gpg("--armor --export"),
            private: gpg("--armor --export-secret-keys"),
            end_agent: command("gpgconf", "--kill gpg-agent"),
        }
    }
}

impl Drop for PgpKey {
    fn drop(&mut self) {
        let _ = self.end_agent.output();
    }
}
