//! The one task that owns the core. It feeds the core, carries out the core's actions, and owns every task that the
//! actions start. So dropping the engine stops all writing.

use std::{
    collections::HashMap,
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use bytes::Bytes;
use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use spokesync_expression::lookup::{follow_lookup, read_once};
use spokesync_proto::{
    GroupKind,
    wire::{AgentFrame, Answer, Ceiling, Reading, reading},
};
use spokesync_runtime::{
    Backoff, Kube, Name, ResourceType,
    daemon::insist,
    discovery::discover,
    survey::Packaging,
    watch::{Query, follow},
};
use tokio::{
    sync::{Mutex, Notify, mpsc},
    task::{AbortHandle, JoinSet},
    time::{sleep, sleep_until},
};

use super::{
    facts::follow_facts,
    inspect::{Glance, Inspector},
    prometheus, reader,
    store::{LedgerStore, is_full},
    writer::Writer,
};
use crate::{
    link::{LinkEvent, Uplink},
    metrics::METRICS,
    state::{Action, Agent, ConfigId, Input, Ledger, Settings},
};

/// The capacity of the queue of inputs. It is small, because each event can hold an object of a megabyte. A full queue
/// slows its senders.
const QUEUE: usize = 32;

pub struct Engine {
    agent: Agent,
    kube: Kube,
    writer: Writer,
    store: Arc<Mutex<LedgerStore>>,
    inputs: (mpsc::Sender<Input>, mpsc::Receiver<Input>),
    link_events: mpsc::Receiver<LinkEvent>,
    uplink: Option<Uplink>,
    inspector: Inspector,
    glances: mpsc::Receiver<Glance>,
    tasks: JoinSet<()>,
    watches: HashMap<GroupKind, AbortHandle>,
    config_watches: HashMap<ConfigId, AbortHandle>,
    lookups: HashMap<Bytes, AbortHandle>,
    nudge: Arc<Notify>,
}

impl Engine {
    pub async fn load(
        kube: &Kube,
        namespace: &str,
        settings: Settings,
        ceiling: Ceiling,
        packaging: Packaging,
    ) -> (Self, mpsc::Sender<LinkEvent>) {
        let hub_id = settings.hub_id.clone();
        let (store, ledger) =
            insist("read the agent's ledger", || LedgerStore::open(kube, namespace, &hub_id)).await;
        let (events, link_events) = mpsc::channel(1);
        let (glancer, glances) = mpsc::channel(1);
        let mut engine = Self {
            inspector: Inspector::new(kube.clone(), &hub_id, ceiling, glancer),
            glances,
            agent: Agent::new(settings, ledger, Instant::now()),
            kube: kube.clone(),
            writer: Writer::new(kube.clone(), &hub_id),
            store: Arc::new(Mutex::new(store)),
            inputs: mpsc::channel(QUEUE),
            link_events,
            uplink: None,
            tasks: JoinSet::new(),
            watches: HashMap::new(),
            config_watches: HashMap::new(),
            lookups: HashMap::new(),
            nudge: Arc::default(),
        };
        let home = Query::one(ResourceType::of::<Namespace>(), &Name::global(namespace));
        engine.tasks.spawn(follow(kube.clone(), home, engine.inputs.0.clone(), Input::Home).map(drop));
        let inputs = engine.inputs.0.clone();
        let facts = follow_facts(kube.clone(), namespace.into(), packaging, engine.nudge.clone(), inputs);
        engine.tasks.spawn(facts.map(drop));
        (engine, events)
    }

    /// Runs the engine. It returns only if one of its tasks has panicked.
    pub async fn run(mut self) -> anyhow::Result<()> {
        loop {
            let timer = self.agent.next_timer();
            tokio::select! {
                Some(input) = self.inputs.1.recv() => self.agent.handle(input, Instant::now()),
                Some(event) = self.link_events.recv() => match event {
                    LinkEvent::Opened(uplink) => {
                        let mut frame = self.agent.open_stream(Instant::now(), Timestamp::now().as_second());
                        if let Some(hello) = &mut frame.hello {
                            hello.ceiling = self.inspector.ceiling.into();
                            hello.hub_address = uplink.second.hub().to_string();
                        }
                        // A new channel has room for this first frame.
                        let _ = uplink.frames.try_send(frame);
                        self.uplink = Some(uplink);
                    }
                    LinkEvent::Frame(frame) => {
                        if let Some(uplink) = &self.uplink {
                            self.inspector.tidy(&uplink.second);
                        }
                        if self.uplink.is_some()
                            && let Err(error) = self.agent.receive(frame, Instant::now())
                        {
                            tracing::warn!(%error, "giving up the stream, as the hub broke the protocol");
                            self.uplink = None;
                        }
                    }
                    LinkEvent::Revoked => {
                        drop(self);
                        return pending().await;
                    }
                },
                Some(glance) = self.glances.recv() => {
                    glance(&self.agent);
                    continue;
                }
                permit = room(self.uplink.as_ref()), if self.agent.has_reports() => {
                    if let Some(frame) = self.agent.take_report() {
                        permit.send(frame);
                    }
                }
                Some(ended) = self.tasks.join_next() => {
                    if let Err(error) = ended
                        && !error.is_cancelled()
                    {
                        return Err(error).context("a task failed");
                    }
                }
                () = sleep_until(timer.unwrap_or_else(Instant::now).into()), if timer.is_some() => {}
            }
            // What has queued up meanwhile is dealt with in one go.
            for _ in 0..QUEUE {
                let Ok(input) = self.inputs.1.try_recv() else { break };
                self.agent.handle(input, Instant::now());
            }
            for action in self.agent.poll(Instant::now()) {
                self.perform(action);
            }
            METRICS.objects.set(self.agent.object_count() as i64);
            METRICS.queue.set(self.agent.queue_depth() as i64);
        }
    }

    fn perform(&mut self, action: Action) {
        let inputs = self.inputs.0.clone();
        match action {
            Action::Watch(kind, id, query) => {
                let subject = kind.clone();
                let wrap = move |event| Input::Watched(subject.clone(), id, event);
                let task = self.tasks.spawn(follow(self.kube.clone(), query, inputs, wrap).map(drop));
                if let Some(older) = self.watches.insert(kind, task) {
                    older.abort();
                }
            }
            Action::StopWatching(kind) => {
                if let Some(task) = self.watches.remove(&kind) {
                    task.abort();
                }
            }
            Action::WatchAutoscalers(query) => {
                self.tasks.spawn(follow(self.kube.clone(), query, inputs, Input::Autoscaler).map(drop));
            }
            Action::WatchConfig(key, query) => {
                if let Some(task) = self.config_watches.remove(&key) {
                    task.abort();
                }
                if let Some(query) = query {
                    let kube = self.kube.acting_as(&key.1);
                    let subject = key.clone();
                    let wrap = move |event| Input::Config(subject.clone(), event);
                    let task = self.tasks.spawn(follow(kube, query, inputs, wrap).map(drop));
                    self.config_watches.insert(key, task);
                }
            }
            Action::LookUp(id, None) => {
                if let Some(task) = self.lookups.remove(&id) {
                    task.abort();
                }
            }
            Action::LookUp(id, Some(lookup)) => {
                let subject = id.clone();
                let wrap = move |finding, _| Input::LookedUp(subject.clone(), finding);
                let task =
                    self.tasks.spawn(follow_lookup(self.kube.clone(), lookup, Ok, inputs, wrap).map(drop));
                self.lookups.insert(id, task);
            }
            Action::Diagnose(key, clue, identity) => {
                let kube = self.kube.acting_as(&identity);
                self.tasks.spawn(async move {
                    let finding = reader::follow_clue(&kube, &key.namespace, &clue).await;
                    let _ = inputs.send(Input::Diagnosed(key, finding)).await;
                });
            }
            Action::Read(id, query, identity) => {
                let kube = self.kube.acting_as(&identity);
                self.tasks.spawn(async move {
                    let reading = Reading { id, result: Some(reader::read(&kube, query).await) };
                    let _ = inputs.send(Input::Read(reading)).await;
                });
            }
            Action::Measure(id, query, identity) => {
                let kube = self.kube.clone();
                self.tasks.spawn(async move {
                    let result = Some(prometheus::measure(&kube, &identity, query).await);
                    let _ = inputs.send(Input::Read(Reading { id, result })).await;
                });
            }
            Action::LookUpOnce(id, lookup, identity) => {
                let kube = self.kube.acting_as(&identity);
                self.tasks.spawn(async move {
                    let finding = Some(read_once(&kube, &lookup, Ok, |_| None).await);
                    let result = Some(reading::Result::Answer(Answer { id: lookup.id, finding }));
                    let _ = inputs.send(Input::Read(Reading { id, result })).await;
                });
            }
            Action::Answer(question) => {
                if let Some(uplink) = &self.uplink {
                    self.inspector.start(uplink.second.clone(), question);
                }
            }
            Action::Check(id, clause, identity) => {
                let writer = self.writer.acting_as(&identity);
                self.tasks.spawn(async move {
                    let result = writer.check(&clause).await;
                    let _ = inputs.send(Input::Checked((id, clause, identity), result)).await;
                });
            }
            Action::Survey => self.nudge.notify_one(),
            Action::DryRun(id, proposals) => {
                let writer = self.writer.clone();
                let outlook = self.agent.outlook(&proposals);
                self.tasks.spawn(async move {
                    let _ = inputs.send(Input::DryRunDone(id, writer.dry_run(outlook).await)).await;
                });
            }
            Action::Locate(kind) => drop(self.tasks.spawn(locate(self.kube.clone(), kind, inputs))),
            Action::Store(ledger) => drop(self.tasks.spawn(store(self.store.clone(), ledger, inputs))),
            Action::Run(operation) => {
                let writer = self.writer.acting_as(&operation.identity);
                self.tasks.spawn(async move {
                    let outcome = writer.run(&operation).await;
                    let _ = inputs.send(Input::Finished(operation.key, outcome)).await;
                });
            }
        }
    }
}

/// Waits until there is a stream that can take a frame.
async fn room(uplink: Option<&Uplink>) -> mpsc::OwnedPermit<AgentFrame> {
    let Some(uplink) = uplink else { return pending().await };
    match uplink.frames.clone().reserve_owned().await {
        Ok(permit) => permit,
        Err(_) => pending().await,
    }
}

/// Tells the core in which version the cluster serves the kind, if in any. It sends nothing if discovery cannot tell.
async fn locate(kube: Kube, kind: GroupKind, inputs: mpsc::Sender<Input>) {
    let Ok(discovery) = discover(&kube).await else { return };
    let mut resources = discovery.resources.into_iter().map(|served| served.resource);
    let served = resources.find(|resource| (resource.group.as_str(), resource.kind.as_str()) == kind.parts());
    if served.is_some() || !discovery.silent_groups.contains(kind.group()) {
        let _ = inputs.send(Input::Located(kind, served)).await;
    }
}

async fn store(store: Arc<Mutex<LedgerStore>>, ledger: Ledger, inputs: mpsc::Sender<Input>) {
    let mut backoff = Backoff::jittered(Duration::from_millis(250), Duration::from_secs(10));
    let mut locked = store.lock().await;
    while let Err(error) = locked.save(&ledger).await {
        tracing::warn!(%error, "cannot write the agent's ledger; retrying");
        let _ = inputs.send(Input::Stored(Err(error.to_string()))).await;
        sleep(backoff.next_delay()).await;
        if is_full(&error) && locked.discard_outdated(&ledger).await.is_ok() {
            sleep(Duration::from_secs(5)).await;
            return drop(inputs.send(Input::StoreGivenUp).await);
        }
    }
    drop(locked);
    let _ = inputs.send(Input::Stored(Ok(()))).await;
    // Outdated chunks are deleted a few at a time, so that the next write need not wait for all of them.
    while store.lock().await.tidy().await {}
}
