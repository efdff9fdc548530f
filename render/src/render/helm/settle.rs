//! Runs helm until each generated value is the right one.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::bail;
use spokesync_api::{CrdPolicy, NamespaceMode};
use spokesync_proto::wire::Api;
use tokio::task::block_in_place;

use super::{
    Prepared,
    fields::{Landing, data_of, landings},
    generated::{Evidence, Pool, State},
    output::{Output, Placement, is_config},
    program::{Invocation, parse},
    recovery::Recovery,
    session::{Lens, NeedsNewCa, Position, Session, Trace},
    view::{Address, View},
};
use crate::{
    budget,
    render::{Access, Failure, Request, transient},
};

/// The limit on runs of helm. Each link of a chain of values, such as a password and its hash, can take one run.
const MAX_RUNS: usize = 8;
/// The length of the shortest text that is taken for a digest. Shorter texts can be equal by chance.
const SHORTEST_DIGEST: usize = 8;

/// The revision and the upgrade flag that templates see in `.Release`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Turn {
    pub revision: u32,
    pub is_upgrade: bool,
}

pub struct Runner<'a> {
    pub stage: &'a Prepared,
    pub request: &'a Request,
    pub view: View<'a>,
    /// What the cluster serves once it has the chart's CRDs.
    pub apis: Vec<Api>,
    pub pool: Pool,
    /// Whether the pool's values are from another version of the chart.
    pub is_another_chart: bool,
    /// Whether a newly generated value is replaced with the value that the cluster has in the same field, if any.
    pub recovers: bool,
    /// A certificate that is due by this time is not taken from the cluster. See `Recovery::renews_until`.
    pub renews_until: Option<i64>,
}

pub struct Settled {
    pub text: String,
    pub output: Output,
    pub trace: Trace,
    /// For each call, the fields in which its value has landed.
    pub landings: Vec<Vec<Landing>>,
    /// The calls whose values have just been made.
    pub fresh: Vec<usize>,
    /// Whether values were discarded because they could not be told apart. See `Verdict`.
    pub has_given_up: bool,
    pub guesses: Vec<String>,
}

impl Settled {
    /// Whether the chart has generated nothing and looked nothing up, so that all clusters that are alike get the same
    /// output.
    pub fn is_pure(&self) -> bool {
        self.trace.calls.is_empty() && self.trace.lookups.is_empty()
    }
}

impl Runner<'_> {
    pub fn placement(&self) -> Placement<'_> {
        let is_forced = self.request.recipe.component.namespace_mode == NamespaceMode::Inherit;
        Placement { apis: &self.apis, namespace: &self.stage.namespace, is_forced }
    }

    /// Adds the kinds of the chart's CRDs to `apis`, unless CRDs are skipped. Returns whether any kind is new.
    pub fn add_kinds(&mut self, kinds: impl IntoIterator<Item = Api>) -> bool {
        let before = self.apis.len();
        if self.stage.helm.crds != CrdPolicy::Skip {
            for api in kinds {
                if !self.apis.contains(&api) {
                    self.apis.push(api);
                }
            }
        }
        self.apis.len() > before
    }

    async fn run(&mut self, turn: Turn, lens: &Lens) -> anyhow::Result<(String, Output, Trace)> {
        let Self { stage, request, view, apis, pool, .. } = self;
        let mut invocation = Invocation {
            stage,
            kubernetes_version: &request.kubernetes_version,
            apis,
            is_upgrade: turn.is_upgrade,
            is_traced: stage.habits.needs_rewriting || stage.habits.reads_the_revision,
        };
        let mut session = Session {
            stage,
            view,
            lens,
            pool,
            revision: turn.revision,
            is_for_an_old_agent: matches!(request.access, Access::TooOld),
            trace: Trace::default(),
            position: Position::default(),
        };
        let text = match Box::pin(invocation.run(&mut session)).await? {
            Ok(text) => text,
            Err(error) if error.is::<Failure>() => return Err(error),
            Err(mut error) => {
                // Run again without the rewriting, as the original chart gives the message that Helm would.
                if std::mem::take(&mut invocation.is_traced) {
                    error = Box::pin(invocation.run(&mut session)).await?.err().unwrap_or(error);
                }
                // The chart may need an object or a kind that another owner has yet to deliver.
                let has_missed = session.trace.lookups.values().any(|(_, has_found)| !has_found)
                    || error.to_string().contains("unable to get apiresource");
                return Err(if has_missed { transient(format!("{error:#}")) } else { error });
            }
        };
        let trace = session.trace;
        budget::rewind(self.view.budget);
        let staged = block_in_place(|| parse(&text, self.stage))?;
        Ok((text, Output::new(staged, self.placement()), trace))
    }

    /// Runs helm for a comparison, with new values in place of those whose index `retires` accepts. The pool is left
    /// unchanged.
    pub(super) async fn try_run(
        &mut self,
        turn: Turn,
        lens: &Lens,
        retires: impl Fn(usize) -> bool,
    ) -> anyhow::Result<Output> {
        let pool = self.pool.clone();
        for (_, value) in self.pool.values.iter_mut().enumerate().filter(|(index, _)| retires(*index)) {
            value.state = State::Retired;
        }
        let result = self.run(turn, lens).await;
        self.pool = pool;
        result.map(|(_, output, _)| output)
    }

    /// `dropped` has objects that the chart's lookups have found, and that the chart does not render. Returns those
    /// that it would render if they were missing, as the chart does not mean them to be deleted.
    pub async fn made_only_if_missing(
        &mut self,
        mut dropped: Vec<Address>,
        turn: Turn,
        lens: &Lens,
    ) -> Vec<Address> {
        if !dropped.is_empty() {
            let mut lens = lens.clone();
            lens.hidden.extend(dropped.iter().map(|address| address.key().to_string()));
            // If the chart fails without these objects, it needs them, and all are kept.
            if let Ok(output) = self.try_run(turn, &lens, |_| false).await {
                dropped.retain(|address| output.addresses.contains_key(&address.key().to_string()));
            }
        }
        dropped
    }

    pub async fn settle(&mut self, turn: Turn, lens: &Lens) -> anyhow::Result<Settled> {
        let mut has_given_up = false;
        for _ in 0..MAX_RUNS {
            let (text, output, trace) = match self.run(turn, lens).await {
                Err(error) if error.is::<NeedsNewCa>() => continue,
                result => result?,
            };
            // Only the output shows which subcharts are enabled, and so which of their CRDs count.
            if self.add_kinds(output.kinds_of_its_crds()) {
                continue;
            }
            let objects =
                if trace.calls.is_empty() { BTreeMap::new() } else { block_in_place(|| output.fields()) };
            let texts = Vec::from_iter(trace.calls.iter().map(|call| self.pool.values[call.value].texts()));
            let landings = block_in_place(|| landings(&texts, &objects));
            let evidence = Evidence {
                calls: &trace.calls,
                landings: &landings,
                objects: &objects,
                files_of_configs: &output.files(is_config),
                is_another_chart: self.is_another_chart,
            };
            let verdict = block_in_place(|| self.pool.check(&evidence));
            has_given_up |= verdict.has_given_up;
            if verdict.must_run_again {
                continue;
            }
            if self.recovers && self.give_up_swapped(&output, &evidence).await? {
                has_given_up = true;
                continue;
            }
            let is_fresh = |index: &usize| self.pool.values[trace.calls[*index].value].state == State::Fresh;
            let fresh = Vec::from_iter((0..trace.calls.len()).filter(is_fresh));
            if self.recovers && !fresh.is_empty() {
                let holders = BTreeSet::from_iter(
                    fresh.iter().flat_map(|index| &landings[*index]).map(|landing| &landing.place.object),
                );
                let live = output.live(&mut self.view, holders).await?;
                let recovery = Recovery { evidence: &evidence, live: &live, renews_until: self.renews_until };
                if block_in_place(|| recovery.run(&mut self.pool)) {
                    continue;
                }
            }
            self.pool.commit(&trace.calls, &landings);
            let jobs = output.files(|key| key.kind.parts() == ("batch", "Job"));
            for (call, landings) in trace.calls.iter().zip(&landings) {
                let names_a_job = |Landing { place, .. }: &Landing| {
                    place.object.starts_with("Job.batch/") && place.path == "/metadata/name"
                };
                let is_in_a_secret = |landing: &Landing| {
                    output
                        .addresses
                        .get(&landing.place.object)
                        .is_some_and(|(address, _)| address.api.kind == "Secret")
                };
                self.pool.values[call.value].is_of_one_revision = landings.iter().any(names_a_job)
                    && !landings.iter().any(is_in_a_secret)
                    || call.function == "now" && jobs.contains(&call.id.file);
            }
            return Ok(Settled {
                text,
                output,
                trace,
                landings,
                fresh,
                has_given_up,
                guesses: verdict.guesses,
            });
        }
        bail!("what it generates is still changing after {MAX_RUNS} runs of helm")
    }

    /// Discards values that seem to have been swapped, and returns whether it did. Values that land in no field are
    /// matched by the order of their calls alone. If one key of a Secret gets what another key has on the cluster, that
    /// order has changed.
    async fn give_up_swapped(&mut self, output: &Output, evidence: &Evidence<'_>) -> anyhow::Result<bool> {
        let is_in_a_loop = |index: &usize| {
            let call = &evidence.calls[*index];
            evidence.landings[*index].is_empty()
                && evidence.files_of_configs.contains(&call.id.file)
                && self.pool.values[call.value].state == State::Kept
                && evidence.calls.iter().any(|other| {
                    other.id.nth > 0 && (&other.id.file, &other.id.site) == (&call.id.file, &call.id.site)
                })
        };
        let suspects = Vec::from_iter((0..evidence.calls.len()).filter(is_in_a_loop));
        if suspects.is_empty() {
            return Ok(false);
        }
        let live = output.live(&mut self.view, output.secrets().map(|(key, ..)| key).collect()).await?;
        let texts = BTreeSet::from_iter(data_of(&live).map(|(.., text)| text));
        let has_swapped = data_of(evidence.objects).any(|(object, path, text)| {
            let live_field = live.get(object).and_then(|fields| fields.get(path));
            live_field.is_some_and(|field| field.layers[0] != *text)
                && text.len() >= SHORTEST_DIGEST
                && texts.contains(text)
        });
        if has_swapped {
            for index in suspects {
                self.pool.values[evidence.calls[index].value].state = State::Retired;
            }
        }
        Ok(has_swapped)
    }
}
