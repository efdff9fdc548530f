//! Simulated agents: the agent's own link and receiver, each on an mTLS connection of its own. They
//! keep their units in memory. Like a real agent, each reports a change as under way and then as applied, and asks for a
//! permit before it removes anything.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use jiff::Timestamp;
use rcgen::CertificateParams;
use serde_json::{Value, json};
use spokesync_agent::link::{Identity, Items, Link, LinkEvent, StoredIdentity, TokenSource, Uplink};
use spokesync_hub::join::{Authority, PublicKey};
use spokesync_proto::{
    Commit, KeptUnit, Receiver, UnitId,
    wire::{self, AgentFrame, HubFrame, change::Change, read::Subject, reading},
};
use spokesync_runtime::{stored::Store, survey::platform};
use tokio::{
    sync::{mpsc, watch},
    task::{AbortHandle, JoinSet},
    time::{sleep_until, timeout},
};

use super::{objects::create, observe::PATIENCE};
use crate::{Fleet, block_on};

pub const GROUPS: usize = 10;
pub const SHARDS: usize = 100;
pub const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(24);

/// Sums over all agents, since they started.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Streams on which the hub has completed its desired state.
    pub completed: usize,
    /// Objects that have come over the link, in batches that are complete.
    pub objects: usize,
    pub statuses_sent: usize,
    /// Statements that a unit is to run.
    pub confirmations: usize,
}

/// Each agent gives `value` as its status, the first at `start` and the last after `period`.
#[derive(Clone, Copy)]
struct Pulse {
    value: u32,
    start: Instant,
    period: Duration,
}

pub struct SimulatedCluster {
    pub name: String,
    pub labels: Value,
    pub trouble: Option<Trouble>,
}

/// What an agent reports of each object with a certain name.
#[derive(Clone, Copy)]
pub struct Trouble {
    pub object: &'static str,
    pub reason: &'static str,
    pub message: &'static str,
    /// If so, the object is unhealthy. Otherwise it has been refused.
    pub is_applied: bool,
}

pub struct Agents {
    tally: watch::Sender<Tally>,
    pulse: watch::Sender<Option<Pulse>>,
    handles: Vec<AbortHandle>,
    _tasks: JoinSet<()>,
}

pub fn new_key() -> (String, PublicKey) {
    let key = spokesync_proto::tls::new_key().unwrap();
    let request = CertificateParams::default().serialize_request(&key).unwrap();
    (key.serialize_pem(), PublicKey::from_csr(request.der()).unwrap())
}

impl Agents {
    pub fn name(index: usize) -> String {
        format!("cluster-{index:05}")
    }

    /// Each has a label `group` from 0 to 9, and a label `shard` from 0 to 99.
    pub fn start(fleet: &Fleet<'_>, count: usize) -> Self {
        let cluster = |index| SimulatedCluster {
            name: Self::name(index),
            labels: json!({"group": (index % GROUPS).to_string(), "shard": (index % SHARDS).to_string()}),
            trouble: None,
        };
        Self::enrol(fleet, (0..count).map(cluster).collect())
    }

    /// Enrols them as a join would. Returns when all are connected.
    pub fn enrol(fleet: &Fleet<'_>, clusters: Vec<SimulatedCluster>) -> Self {
        let count = clusters.len();
        let kube = &fleet.lab.hub.kube;
        let authority = block_on(Authority::load(kube, &fleet.namespace)).unwrap();
        let keys: Vec<_> = (0..count).map(|_| new_key()).collect();
        let record = |(index, (_, key)): (usize, &(String, PublicKey))| {
            let name = &clusters[index].name;
            let mut labels = clusters[index].labels.clone();
            labels["spokesync.io/name"] = json!(name);
            json!({
                "apiVersion": "spokesync.io/v1alpha1", "kind": "WorkloadCluster",
                "metadata": {"name": name, "labels": labels},
                "spec": {"identity": {"clusterUID": name, "joinID": name, "publicKeySHA256": key.digest().to_string()}},
            })
        };
        // The hub takes a cluster that it has yet to see for revoked. Once it has written a status for
        // the one that was created last, it has seen them all.
        create(&fleet.lab.hub, keys.iter().enumerate().skip(1).map(record));
        create(&fleet.lab.hub, [record((0, &keys[0]))]);
        fleet.lab.hub.expect(&format!("workloadclusters/{}", clusters[0].name), "status: {}");

        let tally = watch::Sender::default();
        let pulse = watch::Sender::default();
        let mut tasks = JoinSet::new();
        let mut handles = Vec::new();
        for (index, (key, public_key)) in keys.into_iter().enumerate() {
            let name = clusters[index].name.clone();
            let cluster = name.parse().unwrap();
            let credentials = authority.certify(&cluster, &name, &public_key, CERTIFICATE_LIFETIME).unwrap();
            let identity = Some(Identity::new(key, String::new(), credentials));
            let stored = (
                Store::new(kube, &fleet.namespace, &name),
                Some(StoredIdentity { identity, ..Default::default() }),
            );
            let hubs = vec![fleet.address.to_string().parse().unwrap()];
            let link = Link::new(kube, stored, hubs, cluster, TokenSource::default());
            let agent = Agent {
                name,
                place: index as f64 / count as f64,
                trouble: clusters[index].trouble,
                receiver: Receiver::default(),
                uplink: None,
                contents: BTreeMap::new(),
                is_complete: false,
                staged_objects: 0,
                removals: wire::Removals::default(),
                last_report: None,
                answers: JoinSet::new(),
                tally: tally.clone(),
            };
            block_on(async { handles.push(tasks.spawn(agent.run(link, pulse.subscribe()))) });
        }
        let agents = Self { tally, pulse, handles, _tasks: tasks };
        agents.until(|tally| tally.completed >= count);
        agents
    }

    pub fn stop(&self, index: usize) {
        self.handles[index].abort();
    }

    pub fn tally(&self) -> Tally {
        *self.tally.borrow()
    }

    pub fn until(&self, is_reached: impl Fn(&Tally) -> bool) -> Instant {
        let mut tally = self.tally.subscribe();
        block_on(async {
            drop(timeout(PATIENCE, tally.wait_for(is_reached)).await.expect("agents are behind"))
        });
        Instant::now()
    }

    /// Within `period`, each agent sets `status.pulse` of the objects whose status is wanted.
    pub fn pulse(&self, value: u32, period: Duration) {
        self.pulse.send_replace(Some(Pulse { value, start: Instant::now(), period }));
    }
}

struct Agent {
    name: String,
    /// Among all agents, from 0 to 1.
    place: f64,
    trouble: Option<Trouble>,
    receiver: Receiver,
    uplink: Option<Uplink>,
    /// The last terms that came with the content of each Delivery's unit.
    contents: BTreeMap<UnitId, Arc<wire::Terms>>,
    is_complete: bool,
    staged_objects: usize,
    removals: wire::Removals,
    last_report: Option<wire::ClusterReport>,
    answers: JoinSet<()>,
    tally: watch::Sender<Tally>,
}

impl Agent {
    async fn run(mut self, mut link: Link, mut pulses: watch::Receiver<Option<Pulse>>) {
        link.ensure_joined().await.unwrap();
        let (sender, mut events) = mpsc::channel(1);
        let engine = async {
            let mut next: Option<(Instant, u32)> = None;
            loop {
                tokio::select! {
                    Some(event) = events.recv() => self.handle(event).await,
                    Ok(()) = pulses.changed() => {
                        next = pulses.borrow().map(|pulse| (pulse.start + pulse.period.mul_f64(self.place), pulse.value));
                    }
                    () = async { sleep_until(next.unwrap().0.into()).await }, if next.is_some() => {
                        self.report_status(next.take().unwrap().1).await;
                    }
                }
            }
        };
        tokio::select! {
            () = link.serve(sender) => {}
            () = engine => {}
        }
    }

    async fn handle(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Opened(uplink) => {
                self.uplink = Some(uplink);
                self.is_complete = false;
                self.last_report = None;
                let instance = self.name.clone();
                let unix_seconds = Timestamp::now().as_second();
                let hello = Some(wire::Hello {
                    instance,
                    unix_seconds,
                    holdings: Some(wire::Holdings {
                        units: self.contents.iter().map(|(id, terms)| holding(id, terms)).collect(),
                    }),
                    ceiling: wire::Ceiling::Managed.into(),
                    ..self.receiver.hello()
                });
                self.send(AgentFrame { hello, ..Default::default() }).await;
            }
            LinkEvent::Frame(frame) => {
                self.staged_objects += objects_in(&frame);
                if !frame.reads.is_empty() {
                    let readings = frame.reads.iter().filter_map(|read| self.answer(read)).collect();
                    self.send(AgentFrame { readings, ..Default::default() }).await;
                }
                if let Some(commit) = self.receiver.accept(frame).unwrap() {
                    self.report(commit).await;
                }
            }
            LinkEvent::Revoked => panic!("{} is revoked", self.name),
        }
    }

    async fn report(&mut self, commit: Commit) {
        let is_first = !std::mem::replace(&mut self.is_complete, true);
        let units = self.receiver.units();
        let set = Vec::from_iter(
            commit.iter().filter_map(|change| units.get_key_value(&change.id)).filter(|(_, unit)| !unit.held),
        );
        let mut changed_holdings = Vec::new();
        for (id, unit) in &set {
            let Some(terms) = unit.terms.as_ref().filter(|terms| terms.content.is_some()) else { continue };
            let earlier = self.contents.insert(UnitId::clone(id), terms.clone());
            if earlier.is_none_or(|earlier| holding(id, &earlier) != holding(id, terms)) {
                changed_holdings.push(holding(id, terms));
            }
        }
        let has_ended = |id: &&UnitId| !units.contains_key(*id) && self.contents.remove(*id).is_some();
        let ended = commit.iter().map(|change| &change.id).filter(has_ended);
        let ended_holdings = ended.map(UnitId::to_string).collect();
        let has_news = self.staged_objects > 0;
        self.tally.send_modify(|tally| {
            tally.confirmations += set.len();
            tally.completed += usize::from(is_first);
            tally.objects += std::mem::take(&mut self.staged_objects);
        });
        let applied = commit.iter().filter_map(|change| {
            let KeptUnit { content, revision, .. } = units.get(&change.id)?;
            let (content, revision) = (content.as_ref()?, *revision);
            let digest = content.digest().to_wire();
            let mut report =
                wire::UnitReport { unit: change.id.to_string(), digest, revision, ..Default::default() };
            if let Some(Trouble { object, reason, message, is_applied }) = self.trouble
                && let Some(clause) = content.clauses().find(|clause| *clause.key().name == *object)
            {
                let object = Some(clause.key().to_wire());
                let problem = wire::Problem { object, reason: reason.into(), message: message.into() };
                if is_applied { &mut report.unhealthy } else { &mut report.problems }.push(problem);
                (report.unready, report.failed) = (1, u32::from(!is_applied));
            }
            Some(report)
        });
        let facts = is_first.then(|| wire::Facts {
            silent_apis: Vec::new(),
            server_version: "v1.34.0".into(),
            server_platform: platform(),
            nodes: Some(3),
            platform: platform(),
            image: "example.com/spokesync:1".into(),
            managed_by: "helm".into(),
            apis: Vec::from(["ConfigMap", "Secret"].map(|kind| wire::Api {
                group: String::new(),
                version: "v1".into(),
                kind: kind.into(),
                resource: kind.to_lowercase() + "s",
                namespaced: true,
            })),
        });
        let units = Vec::from_iter(applied);
        if has_news {
            let under_way = |done: &wire::UnitReport| wire::UnitReport { applying: true, ..done.clone() };
            self.send(AgentFrame { units: units.iter().map(under_way).collect(), ..Default::default() })
                .await;
        }
        let cluster = self.cluster_news(&commit);
        self.send(AgentFrame {
            units,
            facts,
            changed_holdings,
            ended_holdings,
            cluster,
            ..Default::default()
        })
        .await;
    }

    /// The cluster's report, if the commit has changed it. No object is in two units.
    fn cluster_news(&mut self, commit: &Commit) -> Option<wire::ClusterReport> {
        if self.receiver.orders().permit >= self.removals.serial {
            self.removals = wire::Removals { serial: self.removals.serial, ..Default::default() };
        }
        let size = |unit: Option<&KeptUnit>| {
            unit.and_then(|unit| unit.content.as_ref()).map_or(0, |it| it.object_count() as u64)
        };
        let units = self.receiver.units();
        let dropped: u64 =
            commit.iter().map(|it| size(it.before.as_ref()).saturating_sub(size(units.get(&it.id)))).sum();
        if dropped > 0 {
            self.removals.count += dropped;
            self.removals.serial += dropped;
            self.removals.id = self.removals.serial.to_string();
        }
        let report = wire::ClusterReport {
            objects: units.values().map(|unit| size(Some(unit))).sum::<u64>() + self.removals.count,
            removals: Some(self.removals.clone()),
            ..Default::default()
        };
        (self.last_report.replace(report.clone()).as_ref() != Some(&report)).then_some(report)
    }

    /// Its cluster has what it was sent, and nothing else.
    fn answer(&mut self, read: &wire::Read) -> Option<wire::Reading> {
        let result = match read.subject.as_ref().unwrap() {
            Subject::Release(query) => {
                let content = self.contents.get(query.unit.as_str()).and_then(|terms| terms.content.as_ref());
                let own =
                    content.and_then(|content| content.releases.first()).map(|release| wire::ReleaseState {
                        unit: query.unit.clone(),
                        release: Some(wire::Release { is_installed: true, ..release.clone() }),
                        objects: Vec::new(),
                    });
                reading::Result::Release(own.unwrap_or_default())
            }
            Subject::Metric(_) | Subject::Lookup(_) => reading::Result::Failure("it is simulated".into()),
            Subject::Question(id) => {
                self.list_objects(*id);
                return None;
            }
            Subject::Objects(query) => {
                let mut clauses = self
                    .receiver
                    .units()
                    .values()
                    .flat_map(|unit| &unit.content)
                    .flat_map(|unit| unit.clauses());
                let kind = &query.api.as_ref().unwrap().kind;
                let found = clauses
                    .find(|clause| *clause.key().name == query.name && clause.key().kind.kind() == kind);
                reading::Result::Objects(
                    [&b"["[..], found.map_or(&[][..], |clause| clause.manifest.json()), b"]"].concat().into(),
                )
            }
        };
        Some(wire::Reading { id: read.id, result: Some(result) })
    }

    /// Answers a question for objects with all that it was sent, on a second connection as a real agent does.
    fn list_objects(&mut self, question_id: u64) {
        let units = self.receiver.units().values().flat_map(|unit| &unit.content);
        let found = Vec::from_iter(units.flat_map(|unit| unit.clauses()).map(|clause| wire::Found {
            namespace: clause.key().namespace.to_string(),
            name: clause.key().name.to_string(),
            json: clause.manifest.json().to_vec().into(),
            ..Default::default()
        }));
        let answer = async move |question: wire::Question, items: &Items| {
            let lists_all = |it: &wire::ObjectQuestion| it.names.is_empty() && it.about_type.is_empty();
            let is_a_list =
                matches!(&question.subject, Some(wire::question::Subject::Objects(it)) if lists_all(it));
            ensure!(is_a_list, "it is simulated");
            for object in found {
                items.send(wire::item::Item::Object(object)).await;
            }
            Ok(())
        };
        let link = self.uplink.as_ref().unwrap().second.clone();
        while self.answers.try_join_next().is_some() {}
        self.answers.spawn(async move { link.serve(question_id, answer).await.unwrap() });
    }

    async fn report_status(&self, pulse: u32) {
        let clauses =
            self.receiver.units().values().flat_map(|unit| &unit.content).flat_map(|unit| unit.clauses());
        let statuses =
            Vec::from_iter(clauses.filter(|clause| clause.want_status).map(|clause| wire::StatusReport {
                object: Some(clause.key().to_wire()),
                json: json!({"pulse": pulse}).to_string().into(),
                generation: 1,
                applied_digest: clause.manifest.digest().to_wire(),
                retracted: false,
            }));
        self.send(AgentFrame { statuses, ..Default::default() }).await;
        self.tally.send_modify(|tally| tally.statuses_sent += 1);
    }

    async fn send(&self, frame: AgentFrame) {
        let _ = self.uplink.as_ref().unwrap().frames.send(frame).await;
    }
}

fn holding(id: &UnitId, terms: &wire::Terms) -> wire::Holding {
    let rendition = terms.content.as_ref().and_then(|content| content.rendition.clone());
    wire::Holding { unit: id.to_string(), has_been_ready: true, rendition, ..Default::default() }
}

fn objects_in(frame: &HubFrame) -> usize {
    frame.changes.iter().filter(|change| matches!(change.change, Some(Change::Put(_)))).count()
}
