//! Answers the questions of people who look into the cluster from the hub. Each question is typed, and each call to the
//! API server is built here. Nothing is written.

mod logs;
mod objects;
mod sight;
mod tree;

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, bail, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use spokesync_proto::{
    Manifest,
    inspect::MAX_OPEN_QUESTIONS,
    wire::{self, Ceiling, Proposals, Question, item::Item, question::Subject},
};
use spokesync_runtime::{
    ApiError, Kube, Name, ResourceType,
    discovery::{Discovery, discover},
    identity,
};
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    task::JoinSet,
};

use self::sight::Masks;
use super::forecast::foresee;
use crate::{
    link::{Items, SecondLink},
    object::{Difference, KnownSecrets},
    state::{Agent, Proposal, Prospect},
};

/// How long connections and the discovery are kept after the last question, for the next.
const LINGER: Duration = Duration::from_secs(10);

/// A function that reads the core, in the engine's task.
pub type Glance = Box<dyn FnOnce(&Agent) + Send>;

pub struct Inspector {
    kube: Kube,
    hub_id: Arc<str>,
    pub ceiling: Ceiling,
    glances: mpsc::Sender<Glance>,
    answers: JoinSet<()>,
    /// What the answers share, and when it was last needed.
    shared: Option<(Arc<Shared>, Instant)>,
}

struct Shared {
    /// A client with the agent's own rights, and connections of its own.
    own: Kube,
    hub_id: Arc<str>,
    ceiling: Ceiling,
    glances: mpsc::Sender<Glance>,
    discovery: Mutex<Option<(Arc<Discovery>, Instant)>>,
}

/// One question that is being answered.
struct Context<'a> {
    shared: &'a Shared,
    /// A client with the rights of whoever asks.
    kube: Kube,
    items: &'a Items,
}

impl Inspector {
    pub fn new(kube: Kube, hub_id: &str, ceiling: Ceiling, glances: mpsc::Sender<Glance>) -> Self {
        Self { kube, hub_id: hub_id.into(), ceiling, glances, answers: JoinSet::new(), shared: None }
    }

    /// Starts to answer the question with this ID. The hub reports a question that is never fetched.
    pub fn start(&mut self, link: Arc<SecondLink>, id: u64) {
        if self.ceiling == Ceiling::Off || self.answers.len() >= 2 * MAX_OPEN_QUESTIONS {
            return;
        }
        let shared = match self.shared.take().map_or_else(|| self.share(), |(shared, _)| Ok(shared)) {
            Ok(shared) => self.shared.insert((shared, Instant::now())).0.clone(),
            Err(error) => return tracing::warn!(%error, "cannot make a client to answer a question with"),
        };
        self.answers.spawn(async move {
            let answer = async |question: Question, items: &Items| {
                let kube = shared.own.acting_as(&identity(&question.identity));
                Context { shared: &shared, kube, items }.answer(question).await
            };
            if let Err(error) = link.serve(id, answer).await {
                tracing::info!(error = %format_args!("{error:#}"), "cannot fetch a question from the hub");
            }
        });
    }

    fn share(&self) -> anyhow::Result<Arc<Shared>> {
        let Self { kube, hub_id, ceiling, glances, .. } = self;
        let (hub_id, glances) = (hub_id.clone(), glances.clone());
        Ok(Arc::new(Shared {
            own: kube.apart()?,
            hub_id,
            ceiling: *ceiling,
            glances,
            discovery: Mutex::default(),
        }))
    }

    /// Frees what the answers have needed, once there has been none for a while. The hub's heartbeats set the pace.
    pub fn tidy(&mut self, link: &SecondLink) {
        while self.answers.try_join_next().is_some() {}
        if self.answers.is_empty() && self.shared.take_if(|(_, needed)| needed.elapsed() > LINGER).is_some() {
            link.hang_up();
        }
    }
}

impl Context<'_> {
    async fn answer(&self, question: Question) -> anyhow::Result<()> {
        match question.subject {
            Some(Subject::Objects(question)) => objects::answer(self, question).await,
            Some(Subject::Logs(question)) => logs::answer(self, question).await,
            Some(Subject::Tree(owner)) => tree::answer(self, owner).await,
            Some(Subject::DryRun(proposals)) => self.dry_run(proposals).await,
            Some(Subject::Runs(owner)) => {
                for stint in self.glance(move |agent| agent.stints(&owner)).await? {
                    self.items.send(Item::Stint(stint)).await;
                }
                Ok(())
            }
            Some(Subject::Removals(_)) => {
                for node in self.glance(Agent::awaiting_removal).await? {
                    self.items.send(Item::Node(node)).await;
                }
                Ok(())
            }
            None => bail!("this agent is too old to answer that; upgrade it"),
        }
    }

    async fn glance<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Agent) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        let (reply, answer) = oneshot::channel();
        let is_sent = self.shared.glances.send(Box::new(|agent| drop(reply.send(read(agent))))).await.is_ok();
        ensure!(is_sent, "the agent is stopping");
        answer.await.context("the agent is stopping")
    }

    /// The kinds that the cluster serves, as they were a few seconds ago at most.
    async fn discovery(&self) -> Result<Arc<Discovery>, ApiError> {
        let mut known = self.shared.discovery.lock().await;
        if let Some((discovery, _)) = known.as_ref().filter(|(_, read)| read.elapsed() < LINGER) {
            return Ok(discovery.clone());
        }
        Ok(known.insert((discover(&self.shared.own).await?.into(), Instant::now())).0.clone())
    }

    /// Like `discovery`, but reads the kinds anew unless `suffices` accepts them, as a CRD may be only a moment old.
    async fn discovery_that(
        &self,
        suffices: impl Fn(&Discovery) -> bool,
    ) -> Result<Arc<Discovery>, ApiError> {
        let discovery = self.discovery().await?;
        if suffices(&discovery) {
            return Ok(discovery);
        }
        self.shared.discovery.lock().await.take();
        self.discovery().await
    }

    /// The secret values that the proposals bring, and those in the Secrets that they would take over.
    async fn secrets_of(&self, proposals: &[Proposal]) -> anyhow::Result<KnownSecrets> {
        let contents = proposals.iter().filter_map(Proposal::content_terms);
        let values = contents.flat_map(|content| content.secret_values.clone()).collect();
        let mut secrets = Vec::new();
        for clause in proposals.iter().flat_map(Proposal::clauses).filter(|it| it.key().kind.is_secret()) {
            let name = Name::new(&clause.key().namespace, &clause.key().name);
            let live = match self.shared.own.get(&ResourceType::of::<Secret>(), &name).await {
                // The Secret's own dry run will say so.
                Err(error) if error.is_lasting() => None,
                live => live?,
            };
            let live = live.map(|live| live.decode()).transpose()?;
            secrets
                .extend(live.map(|live| Manifest::new(clause.key().clone(), "v1", "secrets", live).into()));
            secrets.push(clause.manifest.clone());
        }
        Ok(KnownSecrets { secrets, values })
    }

    async fn dry_run(&self, Proposals { units }: Proposals) -> anyhow::Result<()> {
        let proposals: Vec<_> = units.into_iter().map(Proposal::from_wire).collect::<Result<_, _>>()?;
        let mut masks = Masks::with(self.secrets_of(&proposals).await?);
        let (outlook, is_suspended) =
            self.glance(move |agent| (agent.outlook(&proposals), agent.is_suspended())).await?;
        if is_suspended {
            self.items
                .send(Item::Note("it is suspended, so nothing changes until it is resumed".into()))
                .await;
        }
        let mut prospects = pin!(foresee(&self.shared.own, &self.shared.hub_id, outlook).await);
        while let Some(Prospect { key, effect, note, difference, is_confidential }) = prospects.next().await {
            let mask = masks.of(self, &key.namespace).await?;
            let mut prospect = wire::Prospect {
                object: Some(key.to_wire()),
                effect: effect.into(),
                note: mask.text(&note),
                ..wire::Prospect::default()
            };
            if let Some(Difference { mut before, mut after }) = difference {
                mask.versions(&key.kind, [&mut before, &mut after], is_confidential);
                prospect.before = before.to_string().into();
                prospect.after = after.to_string().into();
            }
            self.items.send(Item::Prospect(prospect)).await;
        }
        Ok(())
    }
}
