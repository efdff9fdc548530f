//! What a preview that runs inside the hub can ask of the real clusters: their facts, lookups, and dry runs.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{StreamExt, stream};
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{
    clusters::admit_finding,
    model::DeliveryId,
    requests::{Reach, Target},
    view::Testimony,
};
use spokesync_proto::{
    Clause, DesiredState, Directive, LookupResult, ObjectKey, UnitId,
    inspect::MAX_PREVIEW_BYTES,
    wire::{Lookup, Proposal, Proposals, Prospect, Question, item::Item, prospect, question, read, reading},
};
use spokesync_render::render::{Reader, SecretFinder};
use spokesync_runtime::abbreviate;

use super::forecast::{Effect, Forecast, ObjectChange, groups, text_diff};
use crate::inspect::Relay;

/// How many clusters make their dry runs at a time. Each has a copy of its proposals in the hub's memory.
const DRY_RUNS_AT_A_TIME: usize = 8;
/// An agent sends only the fields that change, so all of their path is wanted.
const CONTEXT_LINES: usize = 6;

pub struct Live {
    relay: Arc<Relay>,
    reach: Reach,
    /// The viewer's namespace, unless that is the hub's.
    pub tenant: Option<String>,
    /// The Delivery whose objects are needed even where a cluster has them already.
    rebuilt: Option<DeliveryId>,
    /// The IDs of the lookups that have been answered.
    answered: HashSet<Bytes>,
}

/// What one cluster has found in its dry run.
#[derive(Default)]
struct Findings {
    changes: Vec<ObjectChange>,
    notes: Vec<String>,
    bytes: usize,
}

/// The units that differ between two desired states.
fn proposals(before: &DesiredState, after: &DesiredState) -> Vec<Proposal> {
    let essence = |directive: &Directive| {
        let terms =
            directive.terms.as_deref().map(|it| (it.priority, it.drift, it.reloads, it.identity.clone()));
        (directive.digest(), directive.owns, terms)
    };
    let proposal = |id: &UnitId, directive: &Directive| Proposal {
        unit: id.to_string(),
        terms: directive.terms.as_deref().cloned(),
        owns: directive.owns,
        ..Proposal::default()
    };
    let changed =
        after.iter().filter(|(id, new)| before.get(*id).is_none_or(|old| essence(old) != essence(new)));
    let sets = changed.filter_map(|(id, new)| {
        let is_partial = new.terms.iter().flat_map(|terms| &terms.content).any(|content| content.partial);
        Some(Proposal {
            clauses: new.unit.as_ref()?.clauses().map(Clause::to_wire).collect(),
            keeps_dropped: is_partial || !new.reserved.is_empty(),
            ..proposal(id, new)
        })
    });
    let withdrawn = before.iter().filter(|(id, _)| !after.contains_key(*id) && id.rehearsed().is_none());
    sets.chain(withdrawn.map(|(id, old)| Proposal { is_withdrawn: true, ..proposal(id, old) })).collect()
}

fn change_of(prospect: &Prospect, secrets: &SecretFinder) -> anyhow::Result<ObjectChange> {
    let effect = match prospect.effect() {
        prospect::Effect::Refuse => Effect::Refuse,
        prospect::Effect::Conflict => Effect::Conflict,
        prospect::Effect::Delete => Effect::Lose,
        prospect::Effect::Replace => Effect::Replace,
        prospect::Effect::Overwrite => Effect::Overwrite,
        prospect::Effect::Adopt => Effect::Adopt,
        prospect::Effect::Change => Effect::Change,
        prospect::Effect::Leave => Effect::Leave,
        prospect::Effect::Drift => Effect::Drift,
        prospect::Effect::Create => Effect::Gain,
        prospect::Effect::Hook => Effect::Hook,
    };
    let note = match abbreviate(&prospect.note, 1200) {
        note if note.is_empty() => None,
        note if effect == Effect::Refuse && secrets.are_in(&note) => {
            Some("the message is withheld, as it quotes a secret value".into())
        }
        note => Some(note),
    };
    let mut diff = String::new();
    if !prospect.before.is_empty() {
        let versions = [serde_json::from_slice(&prospect.before)?, serde_json::from_slice(&prospect.after)?];
        diff = text_diff(versions, secrets, CONTEXT_LINES);
    }
    Ok(ObjectChange {
        effect,
        object: ObjectKey::from_wire(prospect.object.as_ref())?.to_string(),
        note,
        diff,
    })
}

impl Live {
    pub fn new(relay: Arc<Relay>, reach: Reach, rebuilt: Option<DeliveryId>) -> Self {
        let tenant = reach.tenant().map(String::from);
        Self { relay, reach, tenant, rebuilt, answered: HashSet::new() }
    }

    pub fn reaches(&self, cluster: &ClusterName) -> bool {
        self.reach.targets.contains_key(cluster)
    }

    fn can_ask(&self, cluster: &ClusterName) -> bool {
        self.reach.targets.get(cluster).is_some_and(|target| target.obstacle.is_none())
    }

    /// What the cluster's agent has told the hub, if the cluster can be asked.
    pub async fn testimony(&self, cluster: &ClusterName) -> Option<Testimony> {
        let name = Some(cluster.clone()).filter(|name| self.can_ask(name))?;
        let mut testimony = self.relay.engine().ask(move |view| view.testimony(&name)).await??;
        for (unit, holding) in &mut testimony.agent.holdings {
            if DeliveryId::of_unit(unit) == self.rebuilt {
                holding.rendition = None;
            }
        }
        Some(testimony)
    }

    pub async fn reader(&self, cluster: &ClusterName) -> Option<Reader> {
        if self.can_ask(cluster) { Some(self.relay.engine().reader(cluster.clone()).await) } else { None }
    }

    /// Answers the lookups of a desired state that have no answer yet.
    pub async fn look_up(
        &mut self,
        cluster: &ClusterName,
        desired: &DesiredState,
    ) -> Vec<(Bytes, LookupResult)> {
        let mut answers = Vec::new();
        for lookup in desired.values().flat_map(|directive| &directive.terms).flat_map(|terms| &terms.lookups)
        {
            if self.can_ask(cluster) && self.answered.insert(lookup.id.clone()) {
                let answer = self.answer(cluster, lookup).await;
                answers.push((
                    lookup.id.clone(),
                    answer.unwrap_or_else(|error| LookupResult::Error(error.to_string())),
                ));
            }
        }
        answers
    }

    async fn answer(&self, cluster: &ClusterName, lookup: &Lookup) -> anyhow::Result<LookupResult> {
        let engine = self.relay.engine();
        let (name, same) = (cluster.clone(), lookup.clone());
        if let Some(known) = engine.ask(move |view| view.known_answer(&name, same)).await.flatten() {
            return Ok(known);
        }
        let reader = engine.reader(cluster.clone()).await;
        let finding = match reader.read(&lookup.identity, read::Subject::Lookup(lookup.clone())).await? {
            reading::Result::Answer(answer) => answer.finding,
            _ => None,
        };
        Ok(admit_finding(finding)?)
    }

    /// Has each cluster in reach whose desired state differs make a dry run of the difference.
    pub async fn dry_run(
        &self,
        before: &BTreeMap<ClusterName, DesiredState>,
        after: &BTreeMap<ClusterName, DesiredState>,
        secrets: &SecretFinder,
    ) -> anyhow::Result<Forecast> {
        let nothing = DesiredState::new();
        let ask = async |(cluster, target): (&ClusterName, &Target)| {
            let units = proposals(before.get(cluster).unwrap_or(&nothing), after.get(cluster)?);
            if units.is_empty() {
                return None;
            }
            Some((cluster.clone(), self.dry_run_on((cluster, target), units, secrets).await))
        };
        let mut answers = stream::iter(&self.reach.targets).map(ask).buffer_unordered(DRY_RUNS_AT_A_TIME);
        let mut alike = BTreeMap::<_, BTreeSet<_>>::new();
        let mut forecast = Forecast::default();
        let mut bytes = 0;
        while let Some(answer) = answers.next().await {
            match answer {
                None => {}
                Some((cluster, Err(reason))) => {
                    forecast
                        .unanswered
                        .entry(abbreviate(&format!("{reason:#}"), 1000))
                        .or_default()
                        .push(cluster);
                }
                Some((cluster, Ok(findings))) => {
                    forecast.notes.extend(findings.notes.iter().map(|note| format!("{cluster}: {note}")));
                    bytes += if alike.contains_key(&findings.changes) { 0 } else { findings.bytes };
                    ensure!(bytes <= MAX_PREVIEW_BYTES / 2, "the result is too large; ask fewer clusters");
                    alike.entry(findings.changes).or_default().insert(cluster);
                }
            }
        }
        forecast.unanswered.values_mut().for_each(|clusters| clusters.sort());
        forecast.notes.sort();
        Ok(Forecast { groups: groups(alike), ..forecast })
    }

    async fn dry_run_on(
        &self,
        cluster: (&ClusterName, &Target),
        units: Vec<Proposal>,
        secrets: &SecretFinder,
    ) -> anyhow::Result<Findings> {
        let subject = Some(question::Subject::DryRun(Proposals { units }));
        let is_one_of_many = self.reach.targets.len() > DRY_RUNS_AT_A_TIME;
        let question = Question { subject, is_one_of_many, ..Question::default() };
        let answer =
            self.relay.ask(self.tenant.as_deref(), cluster, question).await.map_err(anyhow::Error::msg)?;
        let (items, bytes) = answer.whole().await.map_err(anyhow::Error::msg)?;
        let mut findings = Findings { bytes, ..Findings::default() };
        for item in items {
            match item {
                Item::Prospect(prospect) => {
                    findings.changes.push(change_of(&prospect, secrets).context("its answer is malformed")?);
                }
                Item::Note(note) if findings.notes.is_empty() => findings.notes.push(abbreviate(&note, 300)),
                _ => {}
            }
        }
        findings.changes.sort();
        Ok(findings)
    }
}
