//! The hub's real core, over a simulated API server and git server.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::LazyLock,
};

use fastrand::Rng;
use serde_json::{Value, json};
use spokesync_api::names::{annotation, label};
use spokesync_hub_core::{
    Hub, Input,
    effects::{Action, CatchUpFor, FetchDone, LoadError, RenderDone, WatchChange},
    job::Job,
    model::{ControlKind, Kinds, Now, Recording, RevisionId, Settings, Step, WatchId, Watched, Write},
};
use spokesync_proto::{DesiredState, wire::Orders};
use spokesync_render::{
    Limits,
    fetch::{PostError, Snapshot},
    render::Renderer,
};
use spokesync_runtime::{
    ApiError, RawObject, ResourceType,
    discovery::Served,
    watch::{Query, WatchEvent},
};
use spokesync_tests::{block_on, kubernetes_path};

use super::{listing, raw};

pub static RENDERER: LazyLock<Renderer> = LazyLock::new(|| Renderer::with_helm(kubernetes_path("helm")));

pub const CRDS: &str = "customresourcedefinitions";

/// The objects, by resource and name. It outlives the hub's processes.
#[derive(Default)]
pub struct Store {
    pub objects: BTreeMap<(String, String), Value>,
    revision: u64,
}

struct Watch {
    watched: Watched,
    id: WatchId,
    query: Query,
    /// Each with the revision of the store that it is from.
    events: VecDeque<(u64, WatchEvent)>,
}

/// The watches that must reach this revision before the hub has caught up.
struct Round {
    purpose: CatchUpFor,
    probed: Vec<Watched>,
    revision: u64,
}

/// What the core waits for.
pub enum Call {
    Action(Action),
    Job(Job),
}

pub struct Process {
    pub core: Hub,
    watches: Vec<Watch>,
    /// This one delivers nothing at present.
    pub stalled: Option<String>,
    catching_up: Vec<Round>,
    /// They are answered in any order.
    pub calls: Vec<Call>,
    /// Fetches that have read the repository, and have yet to end; and failures to catch up.
    pub fetches: Vec<Input>,
    pub desired_states: BTreeMap<String, (DesiredState, Orders)>,
}

#[derive(Default)]
pub struct Side {
    pub store: Store,
    pub process: Option<Process>,
    /// Otherwise watches lag, but show all changes in the order in which they were made.
    pub watches_overtake: bool,
    /// The head of the one repository.
    pub head: Snapshot,
    pub git_is_down: bool,
    /// So many of the next attempts to catch up fail.
    pub failing_rounds: u32,
    /// What each Secret of a revision holds, by its name.
    pub recordings: BTreeMap<String, Vec<u8>>,
    pub receiver_is_down: bool,
    /// The notifications that have arrived, by their ID.
    pub heard: BTreeMap<i64, Value>,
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

fn covers(query: &Query, resource: &str, object: &Value) -> bool {
    let name = query.fields.strip_prefix("metadata.name=");
    query.resource.plural == resource
        && (query.namespace.is_empty() || object["metadata"]["namespace"] == *query.namespace)
        && (query.labels != label::REVISION_OF
            || object["metadata"]["labels"][label::REVISION_OF].is_string())
        && name.is_none_or(|name| object["metadata"]["name"] == name)
}

pub fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

fn has_finalizers(object: &Value) -> bool {
    object["metadata"]["finalizers"].as_array().is_some_and(|all| !all.is_empty())
}

impl Store {
    pub fn get(&self, resource: &str, name: &str) -> Option<&Value> {
        self.objects.get(&(resource.into(), name.into()))
    }
}

impl Process {
    fn follow(&mut self, store: &Store, watched: Watched, id: WatchId, query: Option<Query>) {
        self.watches.retain(|watch| watch.watched != watched);
        let Some(query) = query else { return };
        let objects = store.objects.iter().filter(|((resource, _), object)| covers(&query, resource, object));
        let events = listing(objects.map(|(_, object)| object), store.revision);
        let events = events.into_iter().map(|event| (store.revision, event)).collect();
        self.watches.push(Watch { watched, id, query, events });
    }

    fn next_input(&mut self, may_overtake: bool, random: &mut Rng) -> Option<Input> {
        let has_ended = |Round { probed, revision, .. }: &Round| {
            let mut watches = self.watches.iter().filter(|watch| probed.contains(&watch.watched));
            watches.all(|watch| watch.events.front().is_none_or(|(own, _)| own > revision))
        };
        if let Some(index) = self.catching_up.iter().position(has_ended) {
            trace!("the hub has caught up");
            return Some(Input::CaughtUp(self.catching_up.remove(index).purpose, Ok(())));
        }
        let is_stalled = |watch: &Watch| self.stalled.as_ref() == Some(&watch.query.resource.plural);
        let ready = self.watches.iter_mut().filter(|watch| !watch.events.is_empty() && !is_stalled(watch));
        let watch =
            ready.min_by_key(|watch| if may_overtake { random.u64(..) } else { watch.events[0].0 })?;
        let (revision, event) = watch.events.pop_front()?;
        trace!("the hub sees {} at {revision}", watch.query.resource.plural);
        Some(match &watch.watched {
            Watched::Control(control) => Input::Control(*control, event),
            Watched::Optional(feed) => Input::Followed(feed.clone(), event),
            Watched::Workload(kind) => Input::Workload(kind.clone(), watch.id, event),
        })
    }
}

impl Side {
    /// Makes these files, each a path and its text, the head of the repository.
    pub fn commit(&mut self, number: u64, files: impl IntoIterator<Item = (String, String)>) {
        let files = BTreeMap::from_iter(files.into_iter().map(|(path, text)| (path, text.into_bytes())));
        self.head = Snapshot::of_files(&files.into(), "", Limits::default()).unwrap();
        self.head.revision = format!("main@sha1:{number}");
    }
    pub fn start(&mut self, deletion_brake: u64, now: Now) {
        let settings = Settings {
            namespace: "system".into(),
            hub_id: "hub".into(),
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
        let mut process = Process {
            core: Hub::new(settings, now),
            watches: Vec::new(),
            stalled: None,
            catching_up: Vec::new(),
            calls: Vec::new(),
            fetches: Vec::new(),
            desired_states: BTreeMap::new(),
        };
        process.core.handle(Input::Kinds(Kinds { served: served.into(), ..Kinds::default() }), now);
        for &control in ControlKind::ALL {
            process.follow(&self.store, Watched::Control(control), WatchId::default(), Some(control.query()));
        }
        self.process = Some(process);
    }

    /// A merge patch, which also creates; `None` deletes. `name` may have a namespace and a slash before it.
    pub fn write(&mut self, resource: &str, name: &str, patch: Option<Value>) {
        let key = (resource.to_owned(), name.to_owned());
        let store = &mut self.store;
        let old = store.objects.remove(&key);
        if old.is_none() && patch.is_none() {
            return;
        }
        store.revision += 1;
        trace!("write {}: {resource} {name} {}", store.revision, json!(patch));
        let (namespace, name) =
            name.split_once('/').map_or((None, name), |(namespace, name)| (Some(namespace), name));
        let mut object = old.clone().unwrap_or(json!({}));
        if old.is_none() {
            merge(
                &mut object,
                json!({"metadata": {"namespace": namespace, "name": name, "uid": store.revision.to_string()}}),
            );
        }
        merge(
            &mut object,
            patch.unwrap_or(json!({"metadata": {"deletionTimestamp": "2020-01-01T00:00:00Z"}})),
        );
        let generation = object["metadata"]["generation"].as_u64().unwrap_or(0);
        object["metadata"]["generation"] =
            json!(generation + u64::from(old.is_none_or(|old| old["spec"] != object["spec"])));
        object["metadata"]["resourceVersion"] = json!(store.revision.to_string());
        let is_gone = is_deleting(&object) && !has_finalizers(&object);
        let watches = self.process.iter_mut().flat_map(|process| &mut process.watches);
        for watch in watches.filter(|watch| covers(&watch.query, resource, &object)) {
            let event =
                if is_gone { WatchEvent::Deleted(raw(&object)) } else { WatchEvent::Present(raw(&object)) };
            watch.events.push_back((store.revision, event));
        }
        if !is_gone {
            store.objects.insert(key, object);
        }
        self.finish_deleting_crds();
    }

    /// As the API server does: it deletes all objects of the kind, and the CRD goes when they have.
    pub fn delete_crd(&mut self, name: &str) {
        self.write(CRDS, name, Some(json!({"metadata": {"finalizers": ["cleanup"]}})));
        self.write(CRDS, name, None);
        let plural = name.split('.').next().unwrap();
        for (resource, name) in
            Vec::from_iter(self.store.objects.keys().filter(|(of, _)| of == plural).cloned())
        {
            self.write(&resource, &name, None);
        }
    }

    fn finish_deleting_crds(&mut self) {
        let is_empty =
            |name: &str| self.store.objects.keys().all(|(of, _)| Some(of.as_str()) != name.split('.').next());
        let mut crds = self.store.objects.iter().filter(|((of, _), _)| of == CRDS);
        if let Some(((_, name), _)) = crds.find(|((_, name), crd)| is_deleting(crd) && is_empty(name)) {
            self.write(CRDS, &name.clone(), Some(json!({"metadata": {"finalizers": null}})));
        }
    }

    /// Hands over a few events. Returns `None` if there are none.
    pub fn deliver_events(&mut self, random: &mut Rng, now: Now) -> Option<()> {
        let process = self.process.as_mut()?;
        let mut delivered = None;
        for _ in 0..random.usize(1..8) {
            let Some(input) = process.next_input(self.watches_overtake, random) else { break };
            process.core.handle(input, now);
            delivered = Some(());
        }
        delivered.inspect(|()| self.poll(now))
    }

    pub fn poll(&mut self, now: Now) {
        let Some(process) = &mut self.process else { return };
        for action in process.core.poll(now) {
            match action {
                Action::Watch(WatchChange::Start { kind, id, resource }) => {
                    process.follow(&self.store, Watched::Workload(kind), id, Some(Query::all(resource)))
                }
                Action::Watch(WatchChange::Stop(kind)) => {
                    process.follow(&self.store, Watched::Workload(kind), WatchId::default(), None)
                }
                Action::Follow(feed, query) => {
                    process.follow(&self.store, Watched::Optional(feed), WatchId::default(), query)
                }
                Action::CatchUp(purpose, _) if self.failing_rounds > 0 => {
                    self.failing_rounds -= 1;
                    process.fetches.push(Input::CaughtUp(purpose, Err("the API server is busy".into())));
                }
                Action::CatchUp(purpose, probes) => {
                    let probed = probes.into_iter().map(|probe| probe.watched).collect();
                    process.catching_up.push(Round { purpose, probed, revision: self.store.revision });
                }
                Action::Fetch(job) => {
                    trace!(
                        "fetch {} reads {}, git is down: {}",
                        job.id.key, self.head.revision, self.git_is_down
                    );
                    let result =
                        if self.git_is_down { Err("git is down".into()) } else { Ok(self.head.clone()) };
                    process.fetches.push(Input::Fetched(FetchDone { id: job.id, result, public_key: None }));
                }
                Action::Publish(cluster, desired, orders) => {
                    drop(process.desired_states.insert(cluster.to_string(), (desired, orders)))
                }
                action => process.calls.push(Call::Action(action)),
            }
        }
        process.calls.extend(std::iter::from_fn(|| process.core.next_job()).map(Call::Job));
    }

    pub fn answer(&mut self, call: Call) -> Vec<Input> {
        let action = match call {
            Call::Action(action) => action,
            Call::Job(job) => return vec![Input::Done(job.run())],
        };
        match action {
            Action::Write(key, write) => vec![Input::Written(key, self.carry_out(write))],
            Action::CheckInstallation => vec![Input::StillInstalled],
            Action::ReadBodies(fetch) => {
                let objects =
                    self.store.objects.iter().filter(|((resource, _), _)| *resource == fetch.resource.plural);
                let asked = objects
                    .map(|(_, object)| raw(object))
                    .filter(|object: &RawObject| fetch.names.contains(&object.name));
                asked.map(|object| Input::Body(fetch.cache.clone(), object)).collect()
            }
            Action::Render(job) => {
                let result = block_on(RENDERER.render(&job.request));
                vec![Input::Rendered(RenderDone { delivery: job.delivery, id: job.id, result }.into())]
            }
            Action::SaveRevision(id, recording) => {
                let metadata = json!({
                    "labels": {label::REVISION_OF: RevisionId::label_of(&id.owner)},
                    "annotations": {annotation::OWNER: id.owner.to_string()},
                });
                self.write(
                    "secrets",
                    &format!("system/{}", id.secret()),
                    Some(json!({"metadata": metadata})),
                );
                let mut encoded = Vec::new();
                recording.encode(&mut encoded).unwrap();
                self.recordings.insert(id.secret(), encoded);
                vec![Input::RevisionSaved { id, may_succeed_later: false }]
            }
            Action::LoadRevision(id) => {
                let secret = self.store.get("secrets", &format!("system/{}", id.secret()));
                let recording = secret.map(|_| Recording::decode(&self.recordings[&id.secret()]).unwrap());
                vec![Input::RevisionLoaded(id, recording.ok_or(LoadError::Unusable("it is gone".into())))]
            }
            Action::Vouch(id, _) => {
                let result = if id.key.contains("forged") { Err("it is forged".into()) } else { Ok(()) };
                vec![Input::Vouched(id, result)]
            }
            Action::Notify(sending, _) if self.receiver_is_down => {
                let error = PostError { message: "it is down".into(), code: Some(503), retry_after: None };
                vec![Input::Notified(sending, Err(error))]
            }
            Action::Notify(sending, post) => {
                let event: Value = serde_json::from_str(&post.body).unwrap();
                trace!("the receiver hears {event}");
                assert_eq!(
                    *self.heard.entry(sending.id).or_insert(event.clone()),
                    event,
                    "an ID is used again"
                );
                vec![Input::Notified(sending, Ok(()))]
            }
            _ => Vec::new(),
        }
    }

    fn carry_out(
        &mut self,
        Write { resource, name, resource_version, steps, .. }: Write,
    ) -> Result<String, ApiError> {
        let resource = &resource.plural;
        let name = &name.to_string();
        let version = |store: &Store| {
            store.get(resource, name).map(|object| raw(object).resource_version).unwrap_or_default()
        };
        if version(&self.store) != resource_version {
            return Err(ApiError::refused(409, "conflict"));
        }
        for step in steps {
            let patch = match step {
                Step::Create(mut crd) if resource == CRDS => {
                    crd["status"] = json!({"conditions": [{"type": "Established", "status": "True"}]});
                    Some(crd)
                }
                Step::Create(patch) | Step::Merge(patch) => Some(patch),
                Step::Status { status, .. } => {
                    let object = self.store.objects.get_mut(&(resource.clone(), name.clone()));
                    object.ok_or_else(|| ApiError::refused(404, "gone"))?["status"].take();
                    Some(json!({"status": status}))
                }
                Step::Delete => None,
            };
            self.write(resource, name, patch);
        }
        Ok(version(&self.store))
    }
}
