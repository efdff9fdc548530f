//! The fleet of `make demo`, which the manual's tutorials run against.

mod pods;
mod simulated;
mod story;

use std::{fs, os::unix::fs::symlink};

use serde_json::{Value, json};

pub use self::pods::BAD_IMAGE;
use self::pods::PodMarker;
use crate::{Api, Daemon, Fleet, Lab, Repository, Web, product};

const CLUSTERS: [(&str, &str); 3] = [("oslo", "env=prod"), ("lima", "env=prod"), ("pune", "env=test")];
const CONTROLLERS: &str = "deployment,replicaset,job,namespace,serviceaccount,garbagecollector";

pub struct Demo<'a> {
    pub fleet: Fleet<'a>,
    /// The hub, and then the agents.
    pub daemons: Vec<Daemon>,
    /// Serves the git repositories.
    web: Web,
    _controllers: Vec<(Daemon, PodMarker)>,
}

pub fn start_lab() -> Lab {
    Lab::start(&CLUSTERS.map(|(name, _)| name))
}

impl<'a> Demo<'a> {
    pub fn start(lab: &'a Lab) -> Self {
        let controllers =
            lab.clusters.iter().map(|api| (lab.run_controllers(api, CONTROLLERS), PodMarker::start(api)));
        let controllers = controllers.collect();
        let fleet = Fleet::new(lab, "spokesync-system");
        let mut daemons = vec![fleet.start_hub(&["--console-listen=127.0.0.1:0"])];
        daemons.extend(lab.clusters.iter().zip(CLUSTERS).map(|(api, (_, labels))| fleet.join(api, labels)));
        Self {
            fleet,
            daemons,
            web: Web::start(&lab.folder().join("git"), None, None),
            _controllers: controllers,
        }
    }

    /// A link that signs its user in to the console, once.
    pub fn console_link(&self) -> String {
        self.fleet.cli("console").unwrap().trim().into()
    }

    fn create_repository(&self, name: &str) -> Repository {
        Repository::create(self.fleet.lab.folder().join("git").join(name))
    }

    /// Prepares what a user needs to work with this fleet, and returns the lines of shell that set it up.
    pub fn environment(&self) -> String {
        let lab = self.fleet.lab;
        let programs = lab.folder().join("bin");
        fs::create_dir(&programs).unwrap();
        symlink(Api::kubectl_path(), programs.join("kubectl")).unwrap();
        symlink(product("spokesync").get_program(), programs.join("spokesync")).unwrap();

        let kubeconfig = lab.folder().join("demo.kubeconfig");
        fs::write(&kubeconfig, joint_kubeconfig(lab).to_string()).unwrap();
        let repository = self.create_repository("hello");
        repository.git("config user.name demo");
        repository.git("config user.email demo@example.com");
        repository.git("config commit.gpgsign false");

        let quote = |path: &std::path::Path| shlex::try_quote(path.to_str().unwrap()).unwrap().into_owned();
        format!(
            "export PATH={}:\"$PATH\"\nexport KUBECONFIG={}\nunset SPOKESYNC_KUBECONFIG SPOKESYNC_CONTEXT SPOKESYNC_NAMESPACE\n\
             export DEMO_REPO={}\nexport DEMO_REPO_URL={}/hello\n",
            quote(&programs),
            quote(&kubeconfig),
            quote(&repository.folder),
            self.web.url,
        )
    }
}

/// A kubeconfig with a context for each API server, by its name. The hub's is the current one.
fn joint_kubeconfig(lab: &Lab) -> Value {
    let read = |api: &Api| serde_json::from_slice::<Value>(&fs::read(&api.kubeconfig).unwrap()).unwrap();
    let context = |api: &Api| json!({"name": api.name, "context": {"cluster": api.name, "user": "admin"}});
    let mut config = read(&lab.hub);
    config["clusters"] = lab.apis().map(|api| read(api)["clusters"][0].take()).collect();
    config["contexts"] = lab.apis().map(context).collect();
    config["current-context"] = json!(lab.hub.name);
    config
}
