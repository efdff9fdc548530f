//! One installation of spokesync in a lab, started as a user would start it.

use std::{net::SocketAddr, process::Command};

use crate::{Api, Daemon, Lab, free_address, product, run, search_path};

pub struct Fleet<'a> {
    pub lab: &'a Lab,
    /// The namespace of the hub and of each agent.
    pub namespace: String,
    /// Where the hub listens.
    pub address: SocketAddr,
}

impl<'a> Fleet<'a> {
    pub fn new(lab: &'a Lab, namespace: &str) -> Self {
        Self { lab, namespace: namespace.into(), address: free_address() }
    }

    fn command(&self, program: &str, api: &Api) -> Command {
        let mut command = product(program);
        command.arg("--kubeconfig").arg(&api.kubeconfig).args(["--context", "spokesync"]);
        command
            .env("SPOKESYNC_NAMESPACE", &self.namespace)
            .env("PATH", search_path())
            .env("TMPDIR", self.lab.folder());
        command
    }

    fn daemon(&self, program: &str, api: &Api) -> Command {
        let mut command = self.command(program, api);
        command.args(["--metrics-listen", "127.0.0.1:0", "--log-format", "json"]);
        command
    }

    /// Returns once it accepts agents.
    pub fn start_hub(&self, flags: &[&str]) -> Daemon {
        let hub = self.start_replica(self.address, flags);
        hub.wait_for_log("accepting agents");
        hub
    }

    pub fn start_replica(&self, address: SocketAddr, flags: &[&str]) -> Daemon {
        let mut command = self.daemon("spokesync-hub", &self.lab.hub);
        command.args(["--listen", &address.to_string()]).args(flags);
        self.lab.spawn("hub", command)
    }

    /// `spokesync`, with `line` split at spaces.
    pub fn cli_command(&self, line: &str) -> Command {
        let mut command = self.command("spokesync", &self.lab.hub);
        command.args(line.split_whitespace());
        command
    }

    pub fn cli(&self, line: &str) -> Result<String, String> {
        run(&mut self.cli_command(line))
    }

    pub fn token(&self, flags: &str) -> String {
        self.cli(&format!("token create {flags}")).unwrap().strip_suffix('\n').unwrap().into()
    }

    pub fn agent_command(&self, api: &Api, name: &str) -> Command {
        self.agent_dialling(&[self.address], api, name)
    }

    pub fn agent_dialling(&self, hubs: &[SocketAddr], api: &Api, name: &str) -> Command {
        let mut command = self.daemon("spokesync-agent", api);
        command.args(hubs.iter().map(|hub| format!("--hub={hub}"))).args(["--cluster", name]);
        command
    }

    pub fn start_agent(&self, api: &Api, flags: &[&str]) -> Daemon {
        let mut command = self.agent_command(api, &api.name);
        command.args(flags);
        self.lab.spawn(&format!("agent-{}", api.name), command)
    }

    /// Returns once the cluster is connected.
    pub fn join(&self, api: &Api, labels: &str) -> Daemon {
        let agent = self.start_agent(api, &["--token", &self.token(&format!("--label {labels}"))]);
        self.expect_connected(&api.name, true);
        agent
    }

    #[track_caller]
    pub fn expect_connected(&self, cluster: &str, connected: bool) {
        let status = if connected { "True" } else { "False" };
        let pattern =
            format!("status: {{conditions: [{{type: Connected, status: '{status}'}}, {{}}, {{}}]}}");
        self.lab.hub.expect(&format!("workloadclusters/{cluster}"), &pattern);
    }
}
