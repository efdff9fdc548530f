//! The single task that owns the core. It feeds inputs to the core, carries out the core's actions, and owns every task
//! that those actions start.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use spokesync_api::names::ClusterName;
use spokesync_expression::lookup::follow_lookup;
use spokesync_hub_core::{
    Hub, Input,
    effects::{Action, FormerCluster, WatchChange},
    model::{ControlKind, Now, Settings, Watched},
    reports::Probed,
};
use spokesync_render::render::{Access, Reader, Renderer};
use spokesync_runtime::{Kube, survey::keep_surveying, watch::Query};
use tokio::{
    sync::{mpsc, watch},
    task::{AbortHandle, JoinSet},
};

use super::{
    calls, crds,
    enrol::install_agent,
    fetch_render,
    handle::{EngineHandle, LinkEvent, SessionId, StreamCommand},
    kinds::follow_kinds,
    lookups, measurements, probes,
    questions::{self, Questions},
    revisions,
    sweep::sweep,
    vouching::Claim,
    watches::Watches,
};
use crate::{
    join::{Authority, Identities, former, is_on_record},
    metrics::METRICS,
};

/// The capacity of the engine's channels. It is small because each event can hold an object of a megabyte. A full
/// channel slows its senders.
const QUEUE: usize = 32;

struct Session {
    id: SessionId,
    commands: watch::Sender<StreamCommand>,
    reader: Reader,
}

pub struct Engine {
    hub: Hub,
    kube: Kube,
    authority: watch::Receiver<Arc<Authority>>,
    inputs: (mpsc::Sender<Input>, mpsc::Receiver<Input>),
    link_events: mpsc::Receiver<LinkEvent>,
    questions: Questions,
    identities: watch::Sender<Identities>,
    built_in: watch::Sender<BTreeSet<ClusterName>>,
    warm: watch::Sender<bool>,
    sessions: HashMap<ClusterName, Session>,
    last_session: SessionId,
    closings: FuturesUnordered<BoxFuture<'static, (ClusterName, SessionId)>>,
    tasks: JoinSet<()>,
    installation: String,
    namespace: String,
    renderer: Arc<Renderer>,
    checks: JoinSet<anyhow::Result<String>>,
    watches: Watches,
    former_clusters: mpsc::Sender<FormerCluster>,
    lookups: HashMap<Bytes, AbortHandle>,
}

pub fn now() -> Now {
    Now { instant: Instant::now(), wall: Timestamp::now() }
}

impl Engine {
    pub fn new(
        kube: Kube,
        settings: Settings,
        authority: watch::Receiver<Arc<Authority>>,
    ) -> (Self, EngineHandle) {
        let (events, link_events) = mpsc::channel(QUEUE);
        let (asker, questions) = questions::channel();
        let inputs = mpsc::channel(QUEUE);
        let mut tasks = JoinSet::new();
        let (former_clusters, deleted) = mpsc::channel(former::MAX_CLUSTERS);
        tasks.spawn(former::keep(kube.clone(), settings.namespace.clone(), deleted));
        let engine = Self {
            installation: settings.installation.clone(),
            namespace: settings.namespace.clone(),
            renderer: Renderer::new(settings.limits).into(),
            checks: JoinSet::new(),
            hub: Hub::new(settings, now()),
            watches: Watches::new(kube.clone(), inputs.0.clone()),
            kube,
            authority,
            inputs,
            link_events,
            questions,
            identities: watch::Sender::default(),
            built_in: watch::Sender::default(),
            warm: watch::Sender::default(),
            sessions: HashMap::new(),
            last_session: SessionId(0),
            closings: FuturesUnordered::new(),
            tasks,
            former_clusters,
            lookups: HashMap::new(),
        };
        let handle = EngineHandle {
            events,
            asker,
            identities: engine.identities.subscribe(),
            built_in: engine.built_in.subscribe(),
            warm: engine.warm.subscribe(),
        };
        (engine, handle)
    }

    /// Runs the engine. Returns only if the hub is being uninstalled, or one of its tasks has panicked.
    pub async fn run(mut self) -> anyhow::Result<()> {
        for control in ControlKind::ALL.iter().copied() {
            let wrap = move |event| Input::Control(control, event);
            self.watches.start(&mut self.tasks, Watched::Control(control), control.query(), wrap);
        }
        self.tasks.spawn(follow_kinds(self.kube.clone(), self.inputs.0.clone()).map(drop));
        let surveyed = |survey| Input::Probed(Probed::Server(survey));
        self.tasks.spawn(keep_surveying(self.kube.clone(), self.inputs.0.clone(), surveyed).map(drop));
        loop {
            let timer = self.hub.next_timer();
            let mut question = None;
            tokio::select! {
                Some(input) = self.inputs.1.recv() => self.hub.handle(input, now()),
                Some(event) = self.link_events.recv() => self.handle_links(event),
                Some(asked) = self.questions.next() => question = Some(asked),
                Some((cluster, id)) = self.closings.next() => self.close(cluster, id),
                Some(installation) = self.checks.join_next() => {
                    ensure!(installation?? == self.installation, crds::uninstalled("its CRDs were created anew"));
                    self.hub.handle(Input::StillInstalled, now());
                }
                Some(ended) = self.tasks.join_next() => {
                    ended.or_else(|error| if error.is_cancelled() { Ok(()) } else { Err(error) }).context("a task failed")?;
                }
                () = tokio::time::sleep_until(timer.unwrap_or_else(Instant::now).into()), if timer.is_some() => {}
            }
            // Handle the inputs that have queued up meanwhile, so that one poll covers them all.
            for _ in 0..QUEUE {
                let Ok(input) = self.inputs.1.try_recv() else { break };
                self.hub.handle(input, now());
            }
            let actions = self.hub.poll(now());
            while let Some(job) = self.hub.next_job() {
                self.answer(calls::run(job).map(Input::Done));
            }
            let audience = actions.iter().filter(|action| matches!(action, Action::Publish(..))).count();
            for action in actions {
                self.perform(action, audience);
            }
            self.warm.send_if_modified(|warm| std::mem::replace(warm, self.hub.is_warm()) != *warm);
            METRICS.connected_clusters.set(self.sessions.len() as i64);
            METRICS.watched_kinds.set(self.watches.workload_count() as i64);
            // A question comes last, so that all that was due to clusters has gone out.
            if let Some(question) = question {
                self.questions.answer(question, self.hub.view());
            }
        }
    }

    /// Handles `first` and the link events that have queued up behind it. It must run before any other input in an
    /// iteration of the loop, as an input can revoke a session, and `sessions` shows that only after the poll.
    fn handle_links(&mut self, first: LinkEvent) {
        self.handle_link(first);
        for _ in 0..QUEUE {
            let Ok(event) = self.link_events.try_recv() else { break };
            self.handle_link(event);
        }
    }

    fn handle_link(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Open { cluster, certificate, agent, reader, reply } => {
                self.last_session.0 += 1;
                let id = self.last_session;
                let is_known = is_on_record(&self.identities.borrow(), &certificate);
                let (commands, listener) =
                    watch::channel(if is_known { StreamCommand::Wait } else { StreamCommand::Revoked });
                if reply.send((id, listener)).is_err() || !is_known {
                    return;
                }
                let closing = commands.clone();
                let name = cluster.clone();
                self.closings.push(async move { closing.closed().map(|()| (name, id)).await }.boxed());
                if let Some(older) = self.sessions.insert(cluster.clone(), Session { id, commands, reader }) {
                    older.commands.send_replace(StreamCommand::Replaced);
                }
                self.hub.handle(Input::Connected(cluster, agent), now());
            }
            LinkEvent::Report(cluster, id, report) if self.is_current(&cluster, id) => {
                self.hub.handle(Input::Reported(cluster, report), now());
            }
            LinkEvent::Report(..) => {}
            LinkEvent::Reader(cluster, reply) => drop(reply.send(self.reader(&cluster))),
        }
    }

    fn is_current(&self, cluster: &ClusterName, id: SessionId) -> bool {
        self.sessions.get(cluster).is_some_and(|session| session.id == id)
    }

    fn close(&mut self, cluster: ClusterName, id: SessionId) {
        if self.is_current(&cluster, id) {
            self.sessions.remove(&cluster);
            self.hub.handle(Input::Disconnected(cluster), now());
        }
    }

    fn reader(&self, cluster: &ClusterName) -> Reader {
        self.sessions.get(cluster).map(|session| session.reader.clone()).unwrap_or_default()
    }

    /// Starts a task whose result is the core's next input.
    fn answer(&mut self, work: impl Future<Output = Input> + Send + 'static) {
        let inputs = self.inputs.0.clone();
        self.tasks.spawn(async move { drop(inputs.send(work.await).await) });
    }

    /// Carries out one action. `audience` is the number of clusters to which this poll publishes a desired state.
    fn perform(&mut self, action: Action, audience: usize) {
        let kube = self.kube.clone();
        let inputs = self.inputs.0.clone();
        match action {
            Action::Follow(watch, None) => self.watches.stop(&Watched::Optional(watch)),
            Action::Follow(watch, Some(query)) => {
                let watched = Watched::Optional(watch.clone());
                self.watches.start(&mut self.tasks, watched, query, move |event| {
                    Input::Followed(watch.clone(), event)
                });
            }
            Action::Watch(WatchChange::Start { kind, id, resource }) => {
                let watched = Watched::Workload(kind.clone());
                let wrap = move |event| Input::Workload(kind.clone(), id, event);
                self.watches.start(&mut self.tasks, watched, Query::all(resource), wrap);
            }
            Action::Watch(WatchChange::Stop(kind)) => self.watches.stop(&Watched::Workload(kind)),
            Action::ReadBodies(request) => {
                self.tasks.spawn(async move { calls::read_bodies(&kube, request, &inputs).await });
            }
            Action::LookUp(id, lookup) => {
                if let Some(earlier) = self.lookups.remove(&id) {
                    earlier.abort();
                }
                let Some(lookup) = lookup else { return };
                let subject = id.clone();
                let wrap = move |result, version| Input::LookedUp(subject.clone(), result, version);
                let follow = follow_lookup(kube, lookup, lookups::confine, inputs, wrap);
                self.lookups.insert(id, self.tasks.spawn(follow.map(drop)));
            }
            Action::CatchUp(purpose, probes) => {
                self.tasks.spawn(self.watches.catch_up(purpose, probes));
            }
            Action::FindMarks(resources) => {
                self.tasks.spawn(async move { calls::find_marks(&kube, resources, &inputs).await });
            }
            Action::CheckInstallation => {
                self.checks.spawn(async move { crds::installation(&kube).await });
            }
            Action::Fetch(job) => {
                self.answer(async move { Input::Fetched(fetch_render::fetch(&kube, *job).await) })
            }
            Action::Render(mut job) => {
                if let (Access::Through(reader), Some(cluster)) = (&mut job.request.access, &job.cluster) {
                    *reader = self.reader(cluster);
                }
                let renderer = self.renderer.clone();
                self.answer(
                    async move { Input::Rendered(fetch_render::render(&renderer, *job).await.into()) },
                );
            }
            Action::SaveRevision(id, recording) => {
                let namespace = self.namespace.clone();
                self.answer(async move {
                    let may_succeed_later = revisions::save(&kube, &namespace, &id, recording).await;
                    Input::RevisionSaved { id, may_succeed_later }
                });
            }
            Action::LoadRevision(id) => {
                let namespace = self.namespace.clone();
                self.answer(async move {
                    let result = revisions::load(&kube, &namespace, &id).await;
                    Input::RevisionLoaded(id, result)
                });
            }
            Action::Vouch(id, created) => {
                let namespace = self.namespace.clone();
                self.answer(async move {
                    Input::Vouched(id, Claim::Approval.vouch(&kube, &namespace, created).await)
                });
            }
            Action::Certify(job) => {
                let authority = self.authority.borrow().clone();
                self.answer(async move {
                    let result = authority.certify_viewer(&job);
                    Input::Certified(job, result)
                });
            }
            Action::Measure(job) => {
                let probings = std::iter::once(&job.subject).chain(&job.baseline);
                let readers = probings.map(|probing| self.reader(&probing.cluster)).collect();
                self.answer(measurements::measure(*job, readers).map(Input::Measured));
            }
            Action::Notify(sending, post) => {
                self.answer(post.send().map(|result| Input::Notified(sending, result)))
            }
            Action::InstallAgent(job) => {
                let renderer = self.renderer.clone();
                let namespace = self.namespace.clone();
                self.answer(async move {
                    let result = install_agent(&kube, &renderer, &namespace, &job).await;
                    Input::Installed(job.key, result.map_err(|error| format!("{error:#}")))
                });
            }
            Action::Sweep(job) => self.answer(async move {
                let result = sweep(&kube, &job).await;
                Input::Swept(job, result)
            }),
            Action::ProbePrograms => self.answer(probes::programs().map(Probed::Programs).map(Input::Probed)),
            Action::ProbeExpanders(expanders) => {
                self.answer(probes::expanders(expanders).map(Probed::Expanders).map(Input::Probed));
            }
            Action::SetIdentity(cluster, identity) => {
                if let Some(session) = self.sessions.remove(&cluster) {
                    session.commands.send_replace(StreamCommand::Revoked);
                }
                self.identities.send_modify(|identities| match identity {
                    Some(identity) => drop(identities.insert(cluster, identity)),
                    None => drop(identities.remove(&cluster)),
                });
            }
            Action::SetBuiltIn(cluster, is_built_in) => self.built_in.send_modify(|clusters| {
                if is_built_in {
                    clusters.insert(cluster);
                } else {
                    clusters.remove(&cluster);
                }
            }),
            Action::Publish(cluster, desired, orders) => {
                if let Some(session) = self.sessions.get(&cluster) {
                    session.commands.send_replace(StreamCommand::Publish(desired.into(), orders, audience));
                }
            }
            // If the channel is full, this cluster would soon be crowded out of the stored record anyway.
            Action::Remember(cluster) => drop(self.former_clusters.try_send(cluster)),
            Action::Write(key, write) => {
                self.answer(async move { Input::Written(key, calls::write(&kube, write).await) })
            }
            Action::Announce(event) => {
                self.tasks.spawn(async move { event.record(&kube).await });
            }
            Action::Audit(cluster, message) => tracing::warn!(%cluster, "{message}"),
            Action::Warn(object, message) => tracing::warn!(%object, "{message}"),
            Action::Delivered(time) => METRICS.delivery.observe(time.as_secs_f64()),
        }
    }
}
