//! The one task that owns the core. It feeds it, carries out its actions, and owns every task that
//! those start.

use std::{collections::HashMap, sync::Arc, time::Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use spokesync_api::{ClusterIdentity, names::ClusterName};
use spokesync_expression::lookup::follow_lookup;
use spokesync_proto::{Picture, tls::ClusterCertificate, wire::Orders};
use spokesync_render::render::{Access, Reader, Renderer};
use spokesync_runtime::{Kube, survey::keep_surveying, watch::Query};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::{AbortHandle, JoinSet},
};

use super::{calls, crds, enrol::install_agent, kinds::follow_kinds, watches::Watches, workshop};
use crate::{
    fleet::{AgentFacts, Report},
    join::former::{self, FormerCluster},
    metrics::METRICS,
    resolve::WatchChange,
    state::{Action, Control, Hub, Input, Now, Readings, Settings, Watched},
};

/// Small, because each event can hold an object of a megabyte. A full queue slows its senders.
const QUEUE: usize = 32;

/// Who holds each cluster name.
pub type Roster = HashMap<ClusterName, ClusterIdentity>;

/// The key is compared too, so that a stolen CA key alone does not make anyone a cluster.
pub fn is_enrolled(roster: &Roster, certificate: &ClusterCertificate) -> bool {
    roster.get(certificate.cluster.as_str()).is_some_and(|known| {
        known.join_id == certificate.join_id && known.public_key_sha256 == certificate.public_key.to_string()
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId(u64);

/// The latest that the engine has to say to a stream. Earlier words are skipped.
#[derive(Clone)]
pub enum Word {
    Wait,
    /// With the number of clusters that are being told something at the same time.
    Picture(Arc<Picture>, Orders, usize),
    /// A newer stream of the same cluster has taken over.
    Replaced,
    Revoked,
}

enum LinkEvent {
    Open {
        cluster: ClusterName,
        certificate: ClusterCertificate,
        agent: AgentFacts,
        reader: Reader,
        reply: oneshot::Sender<(SessionId, watch::Receiver<Word>)>,
    },
    Report(ClusterName, SessionId, Report),
    Read(oneshot::Sender<Option<Readings>>),
}

/// How the link and the metrics reach the engine.
#[derive(Clone)]
pub struct EngineHandle {
    events: mpsc::Sender<LinkEvent>,
    roster: watch::Receiver<Roster>,
    warm: watch::Receiver<bool>,
}

impl EngineHandle {
    pub fn roster(&self) -> watch::Receiver<Roster> {
        self.roster.clone()
    }

    pub async fn warm(&self) {
        let _ = self.warm.clone().wait_for(|warm| *warm).await;
    }

    /// The session lasts until the receiver is dropped. `None` if the hub is shutting down.
    pub async fn open(
        &self,
        cluster: ClusterName,
        certificate: ClusterCertificate,
        agent: AgentFacts,
        reader: Reader,
    ) -> Option<(SessionId, watch::Receiver<Word>)> {
        let (reply, answer) = oneshot::channel();
        self.events.send(LinkEvent::Open { cluster, certificate, agent, reader, reply }).await.ok()?;
        answer.await.ok()
    }

    pub async fn readings(&self) -> Option<Readings> {
        let (reply, answer) = oneshot::channel();
        self.events.send(LinkEvent::Read(reply)).await.ok()?;
        answer.await.ok()?
    }

    pub async fn report(&self, cluster: ClusterName, session: SessionId, report: Report) {
        let _ = self.events.send(LinkEvent::Report(cluster, session, report)).await;
    }
}

struct Session {
    id: SessionId,
    words: watch::Sender<Word>,
    reader: Reader,
}

pub struct Engine {
    hub: Hub,
    kube: Kube,
    inputs: (mpsc::Sender<Input>, mpsc::Receiver<Input>),
    link_events: mpsc::Receiver<LinkEvent>,
    roster: watch::Sender<Roster>,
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
    pub fn new(kube: Kube, settings: Settings) -> (Self, EngineHandle) {
        let (events, link_events) = mpsc::channel(QUEUE);
        let (inputs, mut tasks) = (mpsc::channel(QUEUE), JoinSet::new());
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
            inputs,
            link_events,
            roster: watch::Sender::default(),
            warm: watch::Sender::default(),
            sessions: HashMap::new(),
            last_session: SessionId(0),
            closings: FuturesUnordered::new(),
            tasks,
            former_clusters,
            lookups: HashMap::new(),
        };
        let handle =
            EngineHandle { events, roster: engine.roster.subscribe(), warm: engine.warm.subscribe() };
        (engine, handle)
    }

    /// Returns only if the hub is being uninstalled, or one of its tasks has panicked.
    pub async fn run(mut self) -> anyhow::Result<()> {
        for control in Control::ALWAYS {
            let wrap = move |event| Input::Control(control, event);
            self.watches.start(&mut self.tasks, Watched::Control(control), control.query(), wrap);
        }
        self.tasks.spawn(follow_kinds(self.kube.clone(), self.inputs.0.clone()).map(drop));
        self.tasks.spawn(keep_surveying(self.kube.clone(), self.inputs.0.clone(), Input::Surveyed).map(drop));
        loop {
            let timer = self.hub.next_timer();
            tokio::select! {
                Some(input) = self.inputs.1.recv() => self.hub.handle(input, now()),
                Some(event) = self.link_events.recv() => self.handle_link(event),
                Some((cluster, id)) = self.closings.next() => self.close(cluster, id),
                Some(found) = self.checks.join_next() => {
                    ensure!(found?? == self.installation, crds::uninstalled("its CRDs were created anew"));
                    self.hub.handle(Input::StillInstalled, now());
                }
                Some(ended) = self.tasks.join_next() => {
                    ended.or_else(|error| if error.is_cancelled() { Ok(()) } else { Err(error) }).context("a task failed")?;
                }
                () = tokio::time::sleep_until(timer.unwrap_or_else(Instant::now).into()), if timer.is_some() => {}
            }
            // What has queued up meanwhile is dealt with in one go.
            for _ in 0..QUEUE {
                let Ok(input) = self.inputs.1.try_recv() else { break };
                self.hub.handle(input, now());
            }
            let actions = self.hub.poll(now());
            let audience = actions.iter().filter(|action| matches!(action, Action::Publish(..))).count();
            actions.into_iter().for_each(|action| self.perform(action, audience));
            self.warm.send_if_modified(|warm| std::mem::replace(warm, self.hub.is_warm()) != *warm);
            METRICS.connected_clusters.set(self.sessions.len() as i64);
            METRICS.watched_kinds.set(self.watches.workload_count() as i64);
        }
    }

    fn handle_link(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Open { cluster, certificate, agent, reader, reply } => {
                self.last_session.0 += 1;
                let id = self.last_session;
                let enrolled = is_enrolled(&self.roster.borrow(), &certificate);
                let (words, listener) = watch::channel(if enrolled { Word::Wait } else { Word::Revoked });
                if reply.send((id, listener)).is_err() || !enrolled {
                    return;
                }
                let (closing, name) = (words.clone(), cluster.clone());
                self.closings.push(async move { closing.closed().map(|()| (name, id)).await }.boxed());
                if let Some(older) = self.sessions.insert(cluster.clone(), Session { id, words, reader }) {
                    older.words.send_replace(Word::Replaced);
                }
                self.hub.handle(Input::Connected(cluster, agent), now());
            }
            LinkEvent::Report(cluster, id, report) if self.is_current(&cluster, id) => {
                self.hub.handle(Input::Reported(cluster, report), now());
            }
            LinkEvent::Report(..) => {}
            LinkEvent::Read(reply) => drop(reply.send(self.hub.readings())),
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

    fn perform(&mut self, action: Action, audience: usize) {
        let (kube, inputs) = (self.kube.clone(), self.inputs.0.clone());
        match action {
            Action::Follow(feed, None) => self.watches.stop(&Watched::Feed(feed)),
            Action::Follow(feed, Some(query)) => {
                let watched = Watched::Feed(feed.clone());
                self.watches.start(&mut self.tasks, watched, query, move |event| {
                    Input::Followed(feed.clone(), event)
                });
            }
            Action::CatchUp(probes) => drop(self.tasks.spawn(self.watches.catch_up(probes))),
            // With a full queue, this one would soon be crowded out of the record anyway.
            Action::Remember(cluster) => drop(self.former_clusters.try_send(cluster)),
            Action::LookUp(id, lookup) => {
                self.lookups.remove(&id).inspect(|task| task.abort());
                let subject = id.clone();
                let wrap = move |finding, version| Input::LookedUp(subject.clone(), finding, version);
                let follow = |lookup| follow_lookup(kube, lookup, workshop::confine, inputs, wrap).map(drop);
                self.lookups.extend(lookup.map(|lookup| (id, self.tasks.spawn(follow(lookup)))));
            }
            Action::InstallAgent(job) => {
                let (renderer, namespace) = (self.renderer.clone(), self.namespace.clone());
                self.tasks.spawn(async move {
                    let result = install_agent(&kube, &renderer, &namespace, &job).await;
                    drop(
                        inputs
                            .send(Input::Installed(job.key, result.map_err(|error| format!("{error:#}"))))
                            .await,
                    )
                });
            }
            Action::ProbeExpanders(expanders) => {
                self.tasks.spawn(async move {
                    drop(inputs.send(Input::Expanders(workshop::expanders(expanders).await)).await)
                });
            }
            Action::CheckInstallation => {
                drop(self.checks.spawn(async move { crds::installation(&kube).await }))
            }
            Action::Audit(cluster, message) => tracing::warn!(%cluster, "{message}"),
            Action::Announce(event) => drop(self.tasks.spawn(async move { event.record(&kube).await })),
            Action::Warn(object, message) => tracing::warn!(%object, "{message}"),
            Action::Delivered(time) => METRICS.delivery.observe(time.as_secs_f64()),
            Action::Run(job) => drop(
                self.tasks.spawn(async move { drop(inputs.send(Input::Done(calls::run(job).await)).await) }),
            ),
            Action::FetchSource(job) => {
                self.tasks.spawn(async move {
                    drop(inputs.send(Input::SourceFetched(workshop::fetch(&kube, *job).await)).await)
                });
            }
            Action::Render(mut job) => {
                let session = job.cluster.as_ref().and_then(|cluster| self.sessions.get(cluster));
                if let (Access::Through(reader), Some(session)) = (&mut job.request.access, session) {
                    *reader = session.reader.clone();
                }
                let renderer = self.renderer.clone();
                self.tasks.spawn(async move {
                    drop(inputs.send(Input::Rendered(workshop::render(&renderer, *job).await)).await)
                });
            }
            Action::ProbePrograms => {
                self.tasks.spawn(async move {
                    drop(inputs.send(Input::Programs(workshop::programs().await)).await)
                });
            }
            Action::Watch(WatchChange::Start { kind, id, resource }) => {
                let subject = kind.clone();
                let wrap = move |event| Input::Workload(subject.clone(), id, event);
                self.watches.start(&mut self.tasks, Watched::Workload(kind), Query::all(resource), wrap);
            }
            Action::Watch(WatchChange::Stop(kind)) => self.watches.stop(&Watched::Workload(kind)),
            Action::Fetch(fetch) => {
                drop(self.tasks.spawn(async move { calls::fetch(&kube, fetch, &inputs).await }))
            }
            Action::FindMarks(resources) => {
                self.tasks.spawn(async move { calls::find_marks(&kube, resources, &inputs).await });
            }
            Action::Write(key, write) => {
                self.tasks.spawn(async move {
                    drop(inputs.send(Input::Written(key, calls::write(&kube, write).await)).await)
                });
            }
            Action::Publish(cluster, picture, orders) => {
                self.sessions.get(&cluster).map(|session| {
                    session.words.send_replace(Word::Picture(picture.into(), orders, audience))
                });
            }
            Action::Enrol(cluster, identity) => {
                self.sessions.remove(&cluster).map(|session| session.words.send_replace(Word::Revoked));
                self.roster.send_modify(|roster| match identity {
                    Some(identity) => drop(roster.insert(cluster, identity)),
                    None => drop(roster.remove(&cluster)),
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use spokesync_proto::Digest;

    use super::*;

    #[test]
    fn a_certificate_needs_both_the_join_and_the_key_on_record() {
        let public_key_sha256 = Digest::of("key").to_string();
        let identity = ClusterIdentity { cluster_uid: "u".into(), join_id: "j".into(), public_key_sha256 };
        let roster = Roster::from([("oslo".parse().unwrap(), identity)]);
        let enrolled = |cluster: &str, join_id: &str, key: &str| {
            let (cluster, join_id, now) = (cluster.into(), join_id.into(), SystemTime::now());
            let (issuer, public_key) = (String::new(), Digest::of(key));
            is_enrolled(
                &roster,
                &ClusterCertificate { cluster, join_id, issuer, public_key, not_before: now, not_after: now },
            )
        };
        assert!(enrolled("oslo", "j", "key"));
        assert!(
            !enrolled("lima", "j", "key")
                && !enrolled("oslo", "old", "key")
                && !enrolled("oslo", "j", "other")
        );
    }
}
