//! Steady edits to Deliveries, their repository and their Packages. An object's name says what may happen to it.
//!
//! | Name | Is |
//! |---|---|
//! | `first`, `second` | the two stages of `base`. Their counters rise with each commit to its folder |
//! | `hook-before`, `hook-after` | its hooks |
//! | `main` | in `app`, which has another Source, depends on `base`, and has a rollout |
//! | `rover-N` | in the folder of one of those two, in turns |
//! | `passing-git-N` | committed once, removed once |
//! | `neighbour` | in a folder that is often broken |
//! | `orphan-N` | in a Delivery with `Orphan`, which is created once and deleted once |
//! | `passing-box-N` | of a Facade's instance, likewise |
//! | `packaged` | of a Package whose versions may not be skipped |
//! | `tenants` | of a tenant's Delivery |

use std::{collections::BTreeMap, fs};

use fastrand::Rng;
use serde_json::{Value, json};

use super::workload::NAMESPACE;
use crate::{Lab, Repository, Web, eventually};

const SYSTEM: &str = "spokesync-system";
const ROVERS: usize = 3;

pub struct Author<'a> {
    lab: &'a Lab,
    random: Rng,
    repository: Repository,
    _web: Web,
    counter: u64,
    is_broken: bool,
    rovers: [&'static str; ROVERS],
    /// One of each sort, by the sort.
    passing: BTreeMap<&'static str, String>,
    /// With its counter.
    wanted: BTreeMap<String, u64>,
    /// When each object was given up, in the format of the audit logs.
    pub withdrawn: BTreeMap<String, String>,
}

fn object(name: &str, counter: impl ToString, annotations: Value) -> String {
    let metadata = json!({"name": name, "annotations": annotations});
    let data = json!({"counter": counter.to_string()});
    format!("{}\n", json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
}

fn inline(name: &str, counter: u64) -> Value {
    json!([{"manifests": {"inline": object(name, counter, json!({}))}}])
}

fn delivering(stages: Value) -> Value {
    json!({"clusterSelectors": [{}], "components": [{"name": "c", "targetNamespace": NAMESPACE, "stages": stages}]})
}

fn folder(source: &str, path: &str) -> Value {
    json!({"sourceRef": {"name": source}, "manifests": {"path": path}})
}

impl<'a> Author<'a> {
    pub fn start(lab: &'a Lab, random: Rng) -> Self {
        let served = lab.folder().join("git");
        let repository = Repository::create(served.join("repo"));
        let web = Web::start(&served, None, None);
        let source = json!({"git": {"url": format!("{}/repo", web.url)}, "insecure": true, "interval": "5s"});
        let (passing, wanted, withdrawn) = Default::default();
        let rovers = ["base/2"; ROVERS];
        let mut author = Self {
            lab,
            random,
            repository,
            _web: web,
            counter: 0,
            is_broken: false,
            rovers,
            passing,
            wanted,
            withdrawn,
        };
        author.edit_base();
        author.write("app", "main", 0);
        author.write("odd", "neighbour", 0);
        (0..ROVERS).for_each(|rover| author.write("base/2", &format!("rover-{rover}"), 0));
        author.repository.commit(&[]);

        author.put("Source", SYSTEM, "one", source.clone());
        author.put("Source", SYSTEM, "two", source);
        author.put(
            "Delivery",
            SYSTEM,
            "base",
            delivering(json!([folder("one", "base/1"), folder("one", "base/2")])),
        );
        author.put("Delivery", SYSTEM, "odd", delivering(json!([folder("one", "odd")])));
        let mut app = delivering(json!([folder("two", "app")]));
        let canary =
            json!({"name": "canary", "clusterSelectors": [{"matchLabels": {"spokesync.io/name": "east"}}]});
        app["dependsOn"] = json!([{"name": "base"}]);
        app["rollout"] = json!({"steps": [canary], "minReadyDuration": "0s", "progressDeadline": "1h"});
        author.put("Delivery", SYSTEM, "app", app);
        author.upgrade_package();
        author.offer_boxes();
        author.admit_a_tenant();
        author
    }

    fn offer_boxes(&self) {
        let stages = json!([{"jinja": {"inline": object("{{ component.name }}", 0, json!({}))}}]);
        self.put("Package", SYSTEM, "box", json!({"family": "box", "version": "1.0.0", "stages": stages}));
        let facade = json!({
            "group": "example.org", "version": "v1", "names": {"kind": "Box", "plural": "boxes"},
            "simpleSchema": {"spec": {"size": "integer"}}, "packageRef": {"name": "box"},
            "delivery": {"clusterSelectors": [{}]}, "component": {"targetNamespace": NAMESPACE},
        });
        self.put("Facade", "", "boxes.example.org", facade);
    }

    fn admit_a_tenant(&mut self) {
        for api in &self.lab.clusters {
            api.kubectl(&format!(
                "--namespace {NAMESPACE} create role tenant --verb=* --resource=configmaps"
            ));
            api.kubectl(&format!("--namespace {NAMESPACE} create rolebinding tenant --role=tenant --serviceaccount=team:spokesync-tenant"));
        }
        self.lab.hub.kubectl("create namespace team");
        let namespaces = json!([{"matchLabels": {"kubernetes.io/metadata.name": "team"}}]);
        self.put(
            "TenantGrant",
            "",
            "team",
            json!({"namespaceSelectors": namespaces, "clusterSelectors": [{}]}),
        );
        self.edit_as_the_tenant();
    }

    /// It is repeated while the API server is down, so that what is wanted is never in doubt.
    fn put(&self, kind: &str, namespace: &str, name: &str, spec: Value) {
        let api_version = if kind == "Box" { "example.org/v1" } else { "spokesync.io/v1alpha1" };
        let metadata = json!({"namespace": namespace, "name": name});
        let object =
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}).to_string();
        eventually(|| self.lab.hub.try_kubectl(&["apply", "--filename=-"], &object));
    }

    fn delete(&self, resource: &str, name: &str) {
        let args = ["delete", resource, name, "--namespace", SYSTEM, "--wait=false", "--ignore-not-found"];
        eventually(|| self.lab.hub.try_kubectl(&args, ""));
    }

    fn write(&mut self, folder: &str, name: &str, counter: u64) {
        self.repository.write(&[(&format!("{folder}/{name}.yaml"), &object(name, counter, json!({})))]);
        self.wanted.insert(name.into(), counter);
    }

    fn withdraw(&mut self, name: &str) {
        self.wanted.remove(name);
        self.withdrawn.insert(name.into(), format!("{:.6}", jiff::Timestamp::now()));
    }

    fn edit_base(&mut self) {
        for (folder, name, hook, phase) in
            [("base/1", "first", "hook-before", "PreSync"), ("base/2", "second", "hook-after", "PostSync")]
        {
            self.write(folder, name, self.counter);
            let text = object(hook, self.counter, json!({"argocd.argoproj.io/hook": phase}));
            self.repository.write(&[(&format!("{folder}/hook.yaml"), &text)]);
            self.wanted.insert(hook.into(), self.counter);
        }
    }

    fn edit_as_the_tenant(&mut self) {
        self.put("Delivery", "team", "own", delivering(inline("tenants", self.counter)));
        self.wanted.insert("tenants".into(), self.counter);
    }

    /// By two versions, so that each cluster has a hop to make.
    fn upgrade_package(&mut self) {
        let last = self.wanted.get("packaged").map_or(1, |version| version + 2);
        for version in last.saturating_sub(1).max(1)..=last {
            let own = format!("{version}.0.0");
            let earlier = format!(">={}.0.0", version - 1);
            let spec = json!({"family": "f", "version": own, "upgradesFrom": earlier, "stages": inline("packaged", version)});
            self.put("Package", SYSTEM, &format!("v{version}"), spec);
        }
        let component =
            json!({"name": "c", "targetNamespace": NAMESPACE, "packageRef": {"name": format!("v{last}")}});
        self.put(
            "Delivery",
            SYSTEM,
            "stepwise",
            json!({"clusterSelectors": [{}], "components": [component]}),
        );
        self.wanted.insert("packaged".into(), last);
    }

    fn move_a_rover(&mut self) {
        let rover = self.random.usize(..ROVERS);
        let name = format!("rover-{rover}");
        let from = self.rovers[rover];
        self.rovers[rover] = if from == "app" { "base/2" } else { "app" };
        self.repository.write(&[(&format!("{from}/{name}.yaml"), "")]);
        self.write(self.rovers[rover], &name, 0);
        self.edit_base();
    }

    fn set_broken(&mut self, is_broken: bool) {
        if std::mem::replace(&mut self.is_broken, is_broken) != is_broken {
            self.repository.write(&[("odd/broken.yaml", if is_broken { "kind: [" } else { "" })]);
        }
    }

    /// Creates an object of this sort, or gives up the one that there is.
    fn toggle(&mut self, sort: &'static str) {
        if let Some(name) = self.passing.remove(sort) {
            match sort {
                "orphan" => self.delete("delivery", &name),
                "passing-box" => {
                    self.withdraw(&name);
                    self.delete("box", &name);
                }
                _ => {
                    self.withdraw(&name);
                    self.repository.write(&[(&format!("app/{name}.yaml"), "")]);
                }
            }
            return;
        }
        let name = format!("{sort}-{}", self.counter);
        match sort {
            "orphan" => {
                let mut spec = delivering(inline(&name, 0));
                spec["deletionPolicy"] = json!("Orphan");
                self.put("Delivery", SYSTEM, &name, spec);
            }
            "passing-box" => {
                self.put("Box", SYSTEM, &name, json!({}));
                self.wanted.insert(name.clone(), 0);
            }
            _ => self.write("app", &name, 0),
        }
        self.passing.insert(sort, name);
    }

    /// The server finds no repository while its `HEAD` is away.
    fn interrupt_git(&mut self) {
        let [head, away] = ["HEAD", "AWAY"].map(|name| self.repository.folder.join(".git").join(name));
        fs::rename(&head, &away).unwrap();
        std::thread::sleep(std::time::Duration::from_secs(self.random.u64(3..10)));
        fs::rename(away, head).unwrap();
    }

    /// One change. Returns whether it was an outage of git instead.
    pub fn step(&mut self) -> bool {
        self.counter += 1;
        match self.random.u32(..24) {
            0..3 => self.edit_base(),
            3..5 => self.write("app", "main", self.counter),
            5..9 => self.move_a_rover(),
            9 => self.set_broken(!self.is_broken),
            10..13 => self.toggle("passing-git"),
            13..16 => self.toggle("passing-box"),
            16..19 => self.toggle("orphan"),
            19..21 => self.edit_as_the_tenant(),
            21..23 => self.upgrade_package(),
            _ => {
                self.interrupt_git();
                return true;
            }
        }
        self.repository.commit(&[]);
        false
    }

    /// Mends what is broken. Returns what each cluster is then to have, as `workload::contents` gives it.
    pub fn finish(&mut self) -> impl Iterator<Item = (String, Value)> {
        self.set_broken(false);
        self.repository.commit(&[]);
        self.wanted
            .iter()
            .map(|(name, counter)| (name.clone(), json!([{"counter": counter.to_string()}, null])))
    }
}
