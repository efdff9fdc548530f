//! Looking into clusters: `get`, `events`, `logs`, `tree` and `diff --live`, and who may see what.

mod dry_runs;
mod logs;
mod objects;
mod rights;
mod tree;

use std::{fs, io::Write, process::Command, thread::sleep, time::Duration};

use serde_json::{Value, json};
use spokesync_tests::{Daemon, LogServer, eventually, product};

use crate::{
    gitops::{component, inline},
    scenario::{Scenario, Site},
};

pub const PASSWORD: &str = "correct-horse-battery";

/// What a command has printed, and how it has ended.
#[derive(Debug)]
pub struct Said {
    pub out: String,
    pub err: String,
    pub code: i32,
}

impl Said {
    pub fn by(mut command: Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { out, err, code: output.status.code().unwrap() }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.out
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:#?}"))
    }

    #[track_caller]
    pub fn fails_with(&self, words: &str) {
        assert!(self.code != 0 && self.err.contains(words), "it should fail with {words:?}: {self:#?}");
    }
}

/// Someone on the hub who has only the rights that a test grants.
struct User<'a> {
    s: &'a Scenario,
    name: String,
}

impl Scenario {
    pub fn say(&self, line: &str) -> Said {
        let mut command = self.fleet.cli_command(&self.hub.fill(line));
        command.current_dir(self.folder());
        Said::by(command)
    }

    fn follow(&self, line: &str) -> Daemon {
        self.fleet.lab.spawn("follower", self.fleet.cli_command(&self.hub.fill(line)))
    }

    fn user(&self, name: &str) -> User<'_> {
        let name = format!("{name}-{}", self.hub.namespace);
        let mut config: Value = serde_json::from_slice(&fs::read(&self.hub.api.kubeconfig).unwrap()).unwrap();
        config["users"][0]["user"]["as"] = json!(name);
        fs::write(self.folder().join(&name), config.to_string()).unwrap();
        User { s: self, name }
    }

    fn restart_east_with(&mut self, flag: &str) {
        self.agents[0].stop();
        self.fleet.expect_connected("east", false);
        self.agents[0] = self.fleet.start_agent(self.east.api, &[flag]);
        self.fleet.expect_connected("east", true);
    }
}

impl User<'_> {
    /// Lets the user do all with these resources in a namespace of the hub.
    fn allow(&self, namespace: &str, resources: &str) {
        let (hub, user) = (&self.s.hub, &self.name);
        let role = format!("{user}-{}", resources.replace(',', "-"));
        hub.kubectl(&format!(
            "-n {namespace} create role {role} --verb=create,get,list,watch,patch --resource={resources}"
        ));
        hub.kubectl(&format!("-n {namespace} create rolebinding {role} --role={role} --user={user}"));
        let first = resources.split(',').next().unwrap();
        let line = hub.fill(&format!("auth can-i create {first} -n {namespace} --as {user}"));
        eventually(|| hub.api.try_kubectl(&Vec::from_iter(line.split(' ')), ""));
    }

    fn command(&self, line: &str) -> Command {
        let mut command = product("spokesync");
        command.current_dir(self.s.folder()).env("SPOKESYNC_NAMESPACE", &self.s.fleet.namespace);
        command.args(self.s.hub.fill(line).split(' ')).args(["--kubeconfig", &self.name]);
        command
    }

    fn say(&self, line: &str) -> Said {
        Said::by(self.command(line))
    }
}

/// Waits until a command that follows has printed this.
#[track_caller]
fn expect_printed(follower: &Daemon, text: &str) {
    eventually(|| Some(follower.log()).filter(|log| !log.contains(text)).map_or(Ok(()), Err));
}

fn deployment(name: &str, more: &str) -> String {
    let pod = format!(
        "{{metadata: {{labels: {{app: {name}}}}}, spec: {{nodeName: {}, containers: [{{name: main, image: i}}, {{name: side, image: i}}]}}}}",
        LogServer::NODE
    );
    format!(
        "{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: {name}}}, spec: {{selector: {{matchLabels: {{app: {name}}}}}, template: {pod}, {more}}}}}\n"
    )
}

/// Delivers the Deployment `web` and the Secret `db` to `east`, and returns when it has two pods. The pod `stranger`
/// beside them is not spokesync's.
pub fn deliver_shop(s: &Scenario) {
    let _controllers = s.fleet.lab.run_controllers(s.east.api, "deployment,replicaset,serviceaccount");
    let secret = format!(
        "{{apiVersion: v1, kind: Secret, metadata: {{name: db}}, stringData: {{password: {PASSWORD}}}}}"
    );
    let web = component("web", &inline(&[&deployment("web", "replicas: 2")]), "wait: false");
    s.delivery("d", &[web, component("db", &inline(&[&secret]), "")].join(","), "");
    eventually(|| {
        Some(pods(&s.east)).filter(|pods| pods.len() != 2).map_or(Ok(()), |pods| Err(pods.join(" ")))
    });
    s.expect_compliant("d");
    let spec = format!("spec: {{nodeName: {}, containers: [{{name: main, image: i}}]}}", LogServer::NODE);
    s.east.object("v1", "Pod", "stranger", "labels: {app: other}", &spec);
}

fn pods(site: &Site<'_>) -> Vec<String> {
    let names = site.kubectl("-n NS get pods -l app=web -o name");
    names.lines().map(|name| name.trim_start_matches("pod/").into()).collect()
}

/// Each log starts with what was asked for. One that is followed then ticks for a few minutes.
pub fn serve_logs(s: &Scenario) -> LogServer<'static> {
    LogServer::start(s.east.api, |asked: &str, log: &mut dyn Write| {
        writeln!(
            log,
            "asked for {}\n\x1b[31mlogin\x1b[0m with {}\x1b[2J",
            asked.split_once('/').unwrap().1,
            PASSWORD.replace('-', "\x1b[1m-")
        )?;
        for tick in (0..3000).take_while(|_| asked.contains("follow=true")) {
            writeln!(log, "tick {tick}")?;
            log.flush()?;
            sleep(Duration::from_millis(100));
        }
        Ok(())
    })
}

#[track_caller]
fn expect_readers(logs: &LogServer<'_>, wanted: usize) {
    eventually(|| {
        (logs.readers() == wanted).then_some(()).ok_or(format!("{} logs are read", logs.readers()))
    });
}
