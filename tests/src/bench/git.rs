//! The git repository from which the benchmark's Deliveries come, and the programs that render it.

use std::{process::Command, thread, time::Instant};

use serde_json::{Value, json};

use super::{
    objects::{NAMESPACE, config_map, create, own},
    observe::milliseconds,
};
use crate::{Daemon, Lab, Repository, Web, isolated, kubernetes_path, run};

pub const OBJECTS_IN_A_FOLDER: usize = 4;

#[derive(Clone, Copy)]
pub enum Renderer {
    Kustomize,
    Helm,
}

impl Renderer {
    fn program(self) -> &'static str {
        match self {
            Self::Kustomize => "kustomize",
            Self::Helm => "helm",
        }
    }

    /// The files of the folder with this number. Its ConfigMaps are in the namespace `ours`.
    pub fn folder(self, number: usize, mark: &str) -> [(String, String); 2] {
        let object =
            |index| format!("---\n{}\n", config_map("ours", number * OBJECTS_IN_A_FOLDER + index, mark));
        let objects = (0..OBJECTS_IN_A_FOLDER).map(object).collect();
        let files = match self {
            Self::Kustomize => {
                [("objects.yaml", objects), ("kustomization.yaml", "resources: [objects.yaml]".into())]
            }
            Self::Helm => [
                ("templates/objects.yaml", objects),
                ("Chart.yaml", format!("{{apiVersion: v2, name: d{number}, version: 1.0.0}}")),
            ],
        };
        files.map(|(path, text)| (format!("d{number}/{path}"), text))
    }

    /// The Delivery of that folder.
    pub fn delivery(self, number: usize) -> Value {
        let name = format!("d{number}");
        let stage = match self {
            Self::Kustomize => json!({"kustomize": {"path": name}}),
            Self::Helm => json!({"helm": {"chart": name, "releaseName": name}}),
        };
        delivery(&name, stage)
    }

    /// The command that renders a folder without spokesync.
    pub fn command(self, repository: &Repository, folder: &str) -> Command {
        let mut command = isolated(&kubernetes_path(self.program()));
        let verb = match self {
            Self::Kustomize => "build",
            Self::Helm => "template",
        };
        command.arg(verb).arg(repository.folder.join(folder));
        command
    }

    /// How often the hub has run the program, but for the run that asks for its version.
    pub fn runs(self, hub: &Daemon) -> f64 {
        hub.metric(&format!("spokesync_hub_program_runs_total{{program=\"{}\"}}", self.program())) - 1.0
    }
}

/// To all clusters, from the Source `git`.
pub fn delivery(name: &str, mut stage: Value) -> Value {
    stage["sourceRef"] = json!({"name": "git"});
    own("Delivery", name, json!({"clusterSelectors": [{}], "components": [{"name": "c", "stages": [stage]}]}))
}

pub fn commit(repository: &Repository, files: &[(String, String)]) {
    repository.commit(&Vec::from_iter(files.iter().map(|(path, text)| (path.as_str(), text.as_str()))));
}

/// Makes the Source `git`, and returns when the hub has fetched the files.
pub fn publish(lab: &Lab, files: &[(String, String)]) -> (Repository, Web) {
    let folder = lab.folder().join("git");
    let repository = Repository::create(folder.join("repo"));
    let web = Web::start(&folder, None, None);
    commit(&repository, files);
    let spec = json!({"git": {"url": format!("{}/repo", web.url)}, "insecure": true, "interval": "1h"});
    create(&lab.hub, [own("Source", "git", spec)]);
    lab.hub.expect(&format!("sources/{NAMESPACE}/git"), "status: {artifact: {}}");
    (repository, web)
}

/// As many at a time as there are cores.
pub fn time_runs(count: usize, command: impl Fn(usize) -> Command + Sync) -> f64 {
    let lanes = thread::available_parallelism().unwrap().get();
    let started = Instant::now();
    thread::scope(|scope| {
        for lane in 0..lanes {
            let command = &command;
            scope.spawn(move || {
                (lane..count).step_by(lanes).for_each(|index| drop(run(&mut command(index)).unwrap()))
            });
        }
    });
    milliseconds(started, Instant::now())
}
