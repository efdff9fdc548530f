//! Renders a release's next revision from its past.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::bail;
use jiff::Timestamp;
use serde_json::Value;
use spokesync_api::{Reason, names::label};
use spokesync_proto::{
    Digest,
    wire::{Expiry, ReleaseQuery},
};
use tokio::task::block_in_place;

use super::{
    certificate::{Certificate, pem_blocks},
    fields::{decoded, title},
    generated::{Generated, Pool, State},
    output::{is_config, is_hook},
    pins::is_pod_annotation,
    program::parse,
    record::{Origin, Past, Record},
    session::Lens,
    settle::{Runner, Settled, Turn},
    takeover::{Takeover, is_marked_by_helm},
    too_old,
    view::Address,
};
use crate::{
    render::{Access, Failure, Renderer, clauses::Staged, reader::Forbidden},
    yaml::Object,
};

const MAX_RETAINED: usize = 1000;

/// The output of a chart that has looked nothing up and generated nothing. All clusters that are alike share it.
pub struct Pure {
    text: String,
    digest: Digest,
    witnesses: Vec<Address>,
    hooks: BTreeSet<String>,
    fleeting: BTreeSet<String>,
}

pub enum Objects {
    /// Output that clusters share. It is parsed only if no other cluster's render has made a unit of it.
    Shared(Arc<Pure>),
    Own(Staged),
}

impl Objects {
    /// Returns the objects as a stage's output. This blocks the thread.
    pub fn staged(&self, stage: &super::Prepared) -> anyhow::Result<Staged> {
        match self {
            Self::Shared(pure) => parse(&pure.text, stage),
            Self::Own(staged) => Ok(staged.clone()),
        }
    }
}

pub struct Revision {
    pub objects: Objects,
    pub is_upgrade: bool,
    pub record: Record,
    pub expiry: Option<Expiry>,
    pub confidential: Vec<String>,
    witnesses: Vec<Address>,
}

impl Revision {
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let pinned = self.record.pins.iter().filter(|pin| !is_pod_annotation(&pin.path));
        let pinned = BTreeSet::from_iter(pinned.map(|pin| title(&pin.object, &pin.path))).into_iter();
        let pinned = pinned.map(|field| {
            format!(
                "GeneratedValue: {field} is computed from a value that is not known, so it keeps what it had"
            )
        });
        self.record.guesses.iter().cloned().chain(pinned)
    }
}

/// Which generated values are replaced on purpose.
#[derive(Clone, Copy, PartialEq)]
enum Renewal {
    Nothing,
    DueCertificates,
    Everything,
}

pub struct Releaser<'a> {
    pub runner: Runner<'a>,
    pub renderer: &'a Renderer,
    /// The lens for the chart's lookups, which shows them the objects of earlier stages.
    pub lens: Lens,
    /// Computes the digest to compare with `Holding::install_inputs`. Only a release without a record needs it.
    pub install_inputs: &'a (dyn Fn() -> Option<Digest> + Sync),
}

impl Releaser<'_> {
    pub async fn run(&mut self) -> anyhow::Result<(Past, Revision)> {
        let request = self.runner.request;
        let stage = self.runner.stage;
        let reader = match &request.access {
            Access::None => return Ok((Past::default(), self.suppose().await?)),
            Access::TooOld => return Ok((Past::default(), self.without_a_record().await?)),
            Access::Through(reader) => reader,
        };
        let query = ReleaseQuery {
            unit: request.unit.clone(),
            namespace: stage.namespace.clone(),
            name: stage.name.clone(),
            chart: stage.chart_id.clone(),
        };
        let state = reader.release(&request.identity, query).await?;
        let unrecorded = || {
            (
                Origin::Unrecorded { is_upgrade: self.is_an_unrecorded_upgrade() },
                request.holding.has_been_ready,
            )
        };
        let takeover = Takeover { stage, reader, identity: &request.identity, apis: &request.apis };
        let (past, refusal) = match Past::of(state, &request.unit, unrecorded)? {
            None => match takeover.find(&stage.namespace, &mut self.runner.view).await {
                // No right to Secrets is needed for as long as no object shows that there is something to take over.
                Err(error) if error.is::<Forbidden>() => (None, Some(error)),
                found => (found?, None),
            },
            past => (past, None),
        };
        if let Some(past) = past {
            let revision = self.next(&past).await?;
            return Ok((past, revision));
        }
        let install = self.next(&Past::default()).await?;
        match self.trace_back(&install.witnesses, &takeover, refusal).await? {
            Some(past) => self.next(&past).await.map(|revision| (past, revision)),
            None => Ok((Past::default(), install)),
        }
    }

    /// Finds the past of a release whose record is not in the usual places, if the live `witnesses` show that the
    /// release exists.
    async fn trace_back(
        &mut self,
        witnesses: &[Address],
        takeover: &Takeover<'_>,
        refusal: Option<anyhow::Error>,
    ) -> anyhow::Result<Option<Past>> {
        let Runner { view, stage, .. } = &mut self.runner;
        match view.load(witnesses.to_vec()).await {
            Err(error) if !error.is::<Forbidden>() => return Err(error),
            _ => {}
        }
        let is_helms =
            |address: &Address| view.one(address).is_some_and(|live| is_marked_by_helm(live, stage));
        let is_left = |live: &Value| {
            live["metadata"]["labels"][label::MANAGED].as_str().is_some_and(|word| word.starts_with("left-"))
        };
        let is_abandoned = |address: &Address| is_helms(address) || view.one(address).is_some_and(is_left);
        let abandoned = (!witnesses.is_empty() && witnesses.iter().all(is_abandoned)).then(|| Past {
            record: Record { revision: 1, ..Record::default() },
            origin: Origin::Abandoned,
            is_installed: true,
            ..Past::default()
        });
        if !witnesses.iter().any(is_helms) {
            return Ok(abandoned);
        }
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        match takeover.find("", view).await {
            Err(error) if error.is::<Forbidden>() => Ok(abandoned),
            elsewhere => Ok(elsewhere?.or(abandoned)),
        }
    }

    fn is_an_unrecorded_upgrade(&self) -> bool {
        let holding = &self.runner.request.holding;
        holding.has_been_ready && Digest::from_wire(&holding.install_inputs) != (self.install_inputs)()
    }

    /// Renders an install on an empty cluster. The generated values are remembered, so that they do not show as a
    /// difference between two renders.
    async fn suppose(&mut self) -> anyhow::Result<Revision> {
        let stage = self.runner.stage;
        let id = Digest::of_parts([&stage.namespace, &stage.name, &stage.chart_id].map(String::as_bytes));
        let mut supposed = self.renderer.supposed_releases.lock().await;
        let past = Past { record: supposed.get(&id).cloned().unwrap_or_default(), ..Past::default() };
        let same = Some(BTreeSet::new());
        let revision =
            self.render(&past, Turn { revision: 1, is_upgrade: false }, Renewal::Nothing, same).await?;
        supposed.insert(id, revision.record.clone());
        Ok(revision)
    }

    /// Renders the chart for an agent that can neither keep a record nor answer a lookup.
    async fn without_a_record(&mut self) -> anyhow::Result<Revision> {
        let turn = Turn { revision: 1, is_upgrade: self.is_an_unrecorded_upgrade() };
        let pure = self
            .share(turn)
            .await?
            .0
            .ok_or_else(|| too_old("the chart looks something up or generates a value"))?;
        let second = self.share(Turn { revision: 2, ..turn }).await?.0;
        if second.is_none_or(|second| second.digest != pure.digest) {
            bail!(too_old("the chart counts revisions"));
        }
        if turn.is_upgrade && !self.runner.request.holding.install_inputs.is_empty() {
            let install = self.share(Turn { is_upgrade: false, ..turn }).await?.0;
            if install.is_none_or(|install| !install.hooks.is_subset(&pure.hooks)) {
                bail!(too_old("a hook of the install must outlast this upgrade"));
            }
        }
        Ok(self.of_pure(pure, turn, Record::default()))
    }

    async fn next(&mut self, past: &Past) -> anyhow::Result<Revision> {
        let Runner { request, stage, .. } = &self.runner;
        let record = &past.record;
        let is_reconciled = request.attempt != record.attempt;
        let turn = Turn { revision: record.revision.saturating_add(1), is_upgrade: past.is_installed };
        let (turn, renewal) = match past.origin {
            Origin::Unrecorded { is_upgrade } => (Turn { revision: 1, is_upgrade }, Renewal::Nothing),
            // Only this unit's own release is regenerated. A `regenerate-at` annotation that was there before the
            // release came counts as handled.
            Origin::Own { .. } if request.regenerate_at > record.regenerated_at => {
                (turn, Renewal::Everything)
            }
            Origin::Own { .. }
                if is_reconciled
                    && record.certificate_due.is_some_and(|due| due <= Timestamp::now().as_second()) =>
            {
                (turn, Renewal::DueCertificates)
            }
            Origin::Own { was_upgrade }
                if record.inputs == stage.inputs && (past.is_installed || !was_upgrade) =>
            {
                // Something else has changed, such as another stage or the cluster's kinds. That is no upgrade, unless
                // the chart comes out differently for it.
                let absent = if is_reconciled { BTreeSet::new() } else { record.absent.clone() };
                let same = Turn { revision: record.revision, is_upgrade: was_upgrade };
                match self.render(past, same, Renewal::Nothing, Some(absent)).await {
                    Ok(mut again) if again.record.output == record.output => {
                        again.record.retained.clone_from(&record.retained);
                        again.record.guesses.clone_from(&record.guesses);
                        return Ok(again);
                    }
                    // Only the chart's own refusal is a reason to try an upgrade.
                    Err(error)
                        if error
                            .downcast_ref::<Failure>()
                            .is_some_and(|failure| failure.reason != Reason::RenderFailed) =>
                    {
                        return Err(error);
                    }
                    _ => (turn, Renewal::Nothing),
                }
            }
            _ => (turn, Renewal::Nothing),
        };
        self.render(past, turn, renewal, None).await
    }

    /// Returns the shared output if the chart is pure. Otherwise returns this cluster's output as the second value, if
    /// helm had to run to find that out.
    async fn share(&mut self, turn: Turn) -> anyhow::Result<(Option<Arc<Pure>>, Option<Settled>)> {
        let Runner { stage, request, .. } = self.runner;
        let revision = if stage.habits.reads_the_revision { turn.revision } else { 0 };
        let key = Digest::of_parts([
            stage.inputs.as_bytes(),
            request.platform().as_bytes(),
            &revision.to_be_bytes(),
            &[turn.is_upgrade.into()],
        ]);
        let mut impure = None;
        let make = async {
            let settled = Box::pin(self.runner.settle(turn, &self.lens)).await?;
            if !settled.is_pure() {
                impure = Some(settled);
                return Ok((None, 0));
            }
            let Settled { text, output, .. } = settled;
            let hooks = output
                .objects()
                .filter(|(.., object)| is_hook(object))
                .map(|(key, ..)| key.clone())
                .collect();
            let bytes = text.len();
            let digest = block_in_place(|| output.digest());
            let pure =
                Pure { text, digest, witnesses: output.witnesses(), hooks, fleeting: output.fleeting() };
            Ok((Some(Arc::new(pure)), bytes))
        };
        let pure = Option::clone(&*self.renderer.outputs.get(key, make).await?);
        Ok((pure, impure))
    }

    fn of_pure(&self, pure: Arc<Pure>, turn: Turn, record: Record) -> Revision {
        let record = Record { output: pure.digest, fleeting: pure.fleeting.clone(), ..record };
        Revision {
            witnesses: pure.witnesses.clone(),
            objects: Objects::Shared(pure),
            is_upgrade: turn.is_upgrade,
            record,
            expiry: None,
            confidential: Vec::new(),
        }
    }

    /// Renders one revision. With `absent`, it repeats the last revision, and hides those objects from the chart's
    /// lookups.
    async fn render(
        &mut self,
        past: &Past,
        turn: Turn,
        renewal: Renewal,
        absent: Option<BTreeSet<String>>,
    ) -> anyhow::Result<Revision> {
        let Runner { stage, request, .. } = self.runner;
        let earlier_stages = self.lens.clone();
        self.runner.pool = Pool::new(past.record.values.clone());
        self.runner.is_another_chart = past.record.chart != stage.chart.files.digest;
        self.runner.recovers = renewal != Renewal::Everything;
        self.lens.own.clone_from(&past.objects);
        self.lens.hidden = absent.clone().unwrap_or_default();
        if absent.is_none() {
            self.runner.pool.retire(|value| value.is_of_one_revision);
        }
        let unsent = request
            .unsent
            .iter()
            .filter(|release| release.name == stage.name && release.chart == stage.chart_id);
        let mut unsent = unsent.filter_map(|release| serde_json::from_slice::<Record>(&release.record).ok());
        self.runner.pool.offer(unsent.next().map(|record| record.values).unwrap_or_default());
        let stays = |hook: &&Address| !past.record.fleeting.contains(&hook.key().to_string());
        let record = Record {
            revision: turn.revision,
            chart: stage.chart.files.digest,
            inputs: stage.inputs,
            attempt: request.attempt.clone(),
            regenerated_at: request.regenerate_at.max(past.record.regenerated_at),
            pins: if renewal == Renewal::Everything { Vec::new() } else { past.record.pins.clone() },
            retained: past.hooks.iter().filter(stays).take(MAX_RETAINED).cloned().collect(),
            migrated: if turn.revision == 1 { past.record.migrated.clone() } else { Default::default() },
            ..Record::default()
        };
        let revision = Box::pin(self.render_with(past, turn, renewal, record)).await;
        self.lens = earlier_stages;
        revision
    }

    async fn render_with(
        &mut self,
        past: &Past,
        turn: Turn,
        renewal: Renewal,
        mut record: Record,
    ) -> anyhow::Result<Revision> {
        let renewed =
            if renewal == Renewal::Nothing { Vec::new() } else { self.renew(turn, renewal).await? };
        let mut settled = match self.share(turn).await? {
            (Some(pure), _) => {
                self.runner.pool.commit(&[], &[]);
                let values = self.runner.pool.clone().into_kept();
                return Ok(self.of_pure(pure, turn, Record { values, pins: Vec::new(), ..record }));
            }
            (None, Some(settled)) => settled,
            (None, None) => self.runner.settle(turn, &self.lens).await?,
        };
        let is_a_repetition =
            turn.revision == past.record.revision && matches!(past.origin, Origin::Own { .. });
        if !is_a_repetition {
            let later = self.runner.pin_later_checksums(&settled, turn, &self.lens).await;
            record.pins.splice(0..0, later);
        }
        record.pins = settled.output.pin(record.pins);
        if renewal != Renewal::Everything {
            record
                .pins
                .extend(self.runner.pin_what_runs(&mut settled, turn, &self.lens, past.is_adopted()).await?);
        }
        let Settled { mut output, trace, guesses, .. } = settled;
        let mut dropped = Vec::new();
        let mut secrets = Vec::new();
        for (key, (address, has_found)) in trace.lookups {
            if is_config(&key) {
                for object in self.runner.view.all(&address) {
                    let data = object["data"]
                        .as_object()
                        .into_iter()
                        .flatten()
                        .filter_map(|(_, text)| text.as_str());
                    secrets.extend(
                        data.map(|text| Vec::from_iter(decoded(text).into_iter().chain([text.into()]))),
                    );
                }
            }
            if !has_found {
                record.absent.insert(key.to_string());
            } else if past.objects.contains(&key) && !output.addresses.contains_key(&key.to_string()) {
                if let Some((_, secret)) = renewed.iter().find(|(renewed_key, _)| *renewed_key == key) {
                    output.staged.objects.push(secret.clone());
                }
                if !record.retained.contains(&address) {
                    dropped.push(address);
                }
            }
        }
        record.retained.extend(self.runner.made_only_if_missing(dropped, turn, &self.lens).await);
        let generated = trace.calls.iter().map(|call| &self.runner.pool.values[call.value]);
        secrets.extend(generated.filter(|value| !value.is_of_one_revision).map(Generated::texts));
        for texts in &mut secrets {
            *texts =
                Vec::from_iter(BTreeSet::from_iter(texts.iter().flat_map(|text| {
                    spokesync_runtime::escaped_forms(text).into_iter().chain([text.clone()])
                })));
        }
        let confidential = block_in_place(|| output.holders(&secrets));
        record.fleeting = output.fleeting();
        let expiry = output.expiry(&self.runner.stage.values);
        record.certificate_due = expiry.as_ref().map(|expiry| expiry.due);
        record.output = block_in_place(|| output.digest());
        record.values = self.runner.pool.clone().into_kept();
        record.guesses = guesses;
        let witnesses = output.witnesses();
        Ok(Revision {
            objects: Objects::Own(output.staged),
            is_upgrade: turn.is_upgrade,
            record,
            expiry,
            witnesses,
            confidential,
        })
    }

    /// Generates new content for the release's Secrets, and returns those Secrets. A chart that looks up its own
    /// Secrets would go on using what is in them. So it is first rendered as an install with the Secrets hidden, and
    /// later runs are shown the Secrets from that render.
    async fn renew(
        &mut self,
        turn: Turn,
        renewal: Renewal,
    ) -> anyhow::Result<Vec<(spokesync_proto::ObjectKey, Object)>> {
        let now = Timestamp::now().as_second();
        let is_due =
            |text: &str| Certificate::parse(text).is_some_and(|certificate| certificate.due() <= now);
        self.runner.pool.retire(|value| {
            value.state == State::Kept
                && (renewal == Renewal::Everything || value.texts().iter().any(|text| is_due(text)))
        });
        self.runner.renews_until = Some(now);
        let own_secrets = self.lens.own.iter().filter(|key| key.kind.is_secret());
        let lens = Lens { hidden: own_secrets.map(ToString::to_string).collect(), ..self.lens.clone() };
        let output = self.runner.settle(Turn { is_upgrade: false, ..turn }, &lens).await?.output;
        let mut renewed = Vec::new();
        for (key, address, secret) in
            Vec::from_iter(output.secrets().filter(|(key, ..)| lens.hidden.contains(*key)))
        {
            let mut secret = secret.clone();
            if renewal == Renewal::DueCertificates {
                self.runner.view.load(vec![address.clone()]).await?;
                let live = self.runner.view.one(address).map_or(&Value::Null, |live| &live["data"]);
                for (name, value) in
                    secret.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten()
                {
                    let has_pem =
                        value.as_str().and_then(decoded).is_some_and(|text| !pem_blocks(&text).is_empty());
                    if !has_pem && let Some(kept) = live.get(name) {
                        *value = kept.clone();
                    }
                }
            }
            self.lens.coming.insert(address.key(), secret.clone());
            renewed.push((address.key(), Object { place: key.clone(), object: secret }));
        }
        Ok(renewed)
    }
}
