//! The hub's real core, over a simulated API server.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};
use spokesync_hub::state::{
    Action, Control, Hub, Input, Kinds, Now, Settings, Step, WatchChange, WatchId, Write,
};
use spokesync_proto::{GroupKind, Picture, wire::Orders};
use spokesync_runtime::{ApiError, RawObject, ResourceType, discovery::Served, watch::WatchEvent};

use super::{listing, raw};

/// The objects, by resource and name. It outlives the hub's processes.
#[derive(Default)]
pub struct Store {
    pub objects: BTreeMap<(String, String), Value>,
    revision: u64,
}

pub struct Process {
    pub core: Hub,
    /// One queue for all watches: the simulation has them lag, but not overtake each other.
    pub inbox: VecDeque<Input>,
    /// They are answered in any order.
    pub calls: Vec<Action>,
    pub pictures: BTreeMap<String, (Picture, Orders)>,
    watches: BTreeMap<String, (GroupKind, WatchId)>,
}

#[derive(Default)]
pub struct Side {
    pub store: Store,
    pub process: Option<Process>,
}

fn merge(target: &mut Value, patch: Value) {
    let Value::Object(members) = patch else { return *target = patch };
    if !target.is_object() {
        *target = json!({});
    }
    for (name, member) in members {
        match member {
            Value::Null => drop(target.as_object_mut().unwrap().remove(&name)),
            member => merge(&mut target[&name], member),
        }
    }
}

impl Store {
    pub fn get(&self, resource: &str, name: &str) -> Option<&Value> {
        self.objects.get(&(resource.into(), name.into()))
    }

    fn list(&self, resource: &str) -> Vec<WatchEvent> {
        let objects = self.objects.iter().filter(|((of, _), _)| of == resource);
        listing(objects.map(|(_, object)| object), self.revision)
    }
}

impl Side {
    pub fn start(&mut self, deletion_brake: u64, now: Now) {
        let settings = Settings {
            namespace: "system".into(),
            hub_id: "hub".into(),
            cluster_uid: None,
            installation: "1".into(),
            deletion_brake,
            ..Settings::default()
        };
        let served = [("Namespace", "namespaces", false), ("ConfigMap", "configmaps", true)].map(
            |(kind, plural, namespaced)| Served {
                resource: ResourceType::new("", "v1", kind, plural),
                namespaced,
                watchable: true,
                status_subresource: false,
            },
        );
        let mut inbox = VecDeque::from([Input::Kinds(Kinds { served: served.into(), ..Kinds::default() })]);
        for control in Control::ALWAYS {
            let query = control.query();
            let events =
                self.store.list(if query.namespace.is_empty() { &query.resource.plural } else { "nothing" });
            inbox.extend(events.into_iter().map(|event| Input::Control(control, event)));
        }
        let (calls, pictures, watches) = Default::default();
        self.process = Some(Process { core: Hub::new(settings, now), inbox, calls, pictures, watches });
    }

    /// A merge patch, which also creates; `None` deletes.
    pub fn write(&mut self, resource: &str, name: &str, patch: Option<Value>) {
        let (key, store) = ((resource.to_owned(), name.to_owned()), &mut self.store);
        store.revision += 1;
        let event = match (store.objects.remove(&key), patch) {
            (None, None) => return,
            (Some(old), None) => WatchEvent::Deleted(raw(&old)),
            (old, Some(patch)) => {
                let mut object = old
                    .clone()
                    .unwrap_or(json!({"metadata": {"name": name, "uid": store.revision.to_string()}}));
                merge(&mut object, patch);
                let generation = object["metadata"]["generation"].as_u64().unwrap_or(0);
                object["metadata"]["generation"] =
                    json!(generation + u64::from(old.is_none_or(|old| old["spec"] != object["spec"])));
                object["metadata"]["resourceVersion"] = json!(store.revision.to_string());
                WatchEvent::Present(raw(store.objects.entry(key).or_insert(object)))
            }
        };
        let Some(process) = &mut self.process else { return };
        let control = match resource {
            "bindingpolicies" => Some(Control::Policies),
            "bindings" => Some(Control::Bindings),
            "workloadclusters" => Some(Control::Clusters),
            _ => None,
        };
        match (control, process.watches.get(resource)) {
            (Some(control), _) => process.inbox.push_back(Input::Control(control, event)),
            (None, Some((kind, id))) => process.inbox.push_back(Input::Workload(kind.clone(), *id, event)),
            (None, None) => {}
        }
    }

    pub fn poll(&mut self, now: Now) {
        let Some(process) = &mut self.process else { return };
        for action in process.core.poll(now) {
            match action {
                Action::Watch(WatchChange::Start { kind, id, resource }) => {
                    let events = self.store.list(&resource.plural).into_iter();
                    process.inbox.extend(events.map(|event| Input::Workload(kind.clone(), id, event)));
                    process.watches.insert(resource.plural, (kind, id));
                }
                Action::Watch(WatchChange::Stop(stopped)) => {
                    process.watches.retain(|_, (kind, _)| *kind != stopped)
                }
                Action::Publish(cluster, picture, orders) => {
                    drop(process.pictures.insert(cluster.to_string(), (picture, orders)))
                }
                call => process.calls.push(call),
            }
        }
    }

    pub fn answer(&mut self, call: Action) -> Vec<Input> {
        match call {
            Action::Write(key, write) => vec![Input::Written(key, self.carry_out(write))],
            Action::CheckInstallation => vec![Input::StillInstalled],
            Action::Fetch(fetch) => {
                let objects =
                    self.store.objects.iter().filter(|((resource, _), _)| *resource == fetch.resource.plural);
                let asked = objects
                    .map(|(_, object)| raw(object))
                    .filter(|object: &RawObject| fetch.names.contains(&object.name));
                asked.map(|object| Input::Fetched(fetch.kind.clone(), fetch.watch, object)).collect()
            }
            Action::Run(job) => vec![Input::Done(job.run())],
            _ => Vec::new(),
        }
    }

    fn carry_out(
        &mut self,
        Write { resource, name, resource_version, steps, .. }: Write,
    ) -> Result<String, ApiError> {
        let (resource, name) = (&resource.plural, &name.name);
        let version = |store: &Store| {
            store.get(resource, name).map(|object| raw(object).resource_version).unwrap_or_default()
        };
        if version(&self.store) != resource_version {
            return Err(ApiError::refused(409, "conflict"));
        }
        for step in steps {
            let patch = match step {
                Step::Create(patch) | Step::Merge(patch) => Some(patch),
                Step::Status { status, .. } => {
                    self.store
                        .objects
                        .get_mut(&(resource.clone(), name.clone()))
                        .map(|object| object["status"].take());
                    Some(json!({"status": status}))
                }
                Step::Delete => None,
            };
            self.write(resource, name, patch);
        }
        Ok(version(&self.store))
    }
}
