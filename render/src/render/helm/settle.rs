//! Runs helm until each generated value is the right one.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail};
use spokesync_api::{CrdPolicy, NamespaceMode};
use spokesync_proto::wire::Api;
use tokio::task::block_in_place;

use super::{
    Prepared,
    fields::{Field, Fields, Landing, each_field, landings, title},
    generated::{Evidence, Pool, State},
    output::{Output, Placement, is_config, is_hook},
    pins::{Pin, is_checksum},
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
    async fn try_run(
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

    /// Returns pins that give pods their later checksums from the start. A chart that looks up its own Secret computes
    /// another checksum once that Secret exists, which would restart the pods at the first upgrade.
    pub async fn pin_later_checksums(&mut self, settled: &Settled, turn: Turn, lens: &Lens) -> Vec<Pin> {
        let Settled { output, trace, .. } = settled;
        let is_missed = |(_, address, _): &(_, &Address, _)| {
            trace.lookups.get(&address.key()).is_some_and(|(_, has_found)| !has_found)
        };
        let coming = BTreeMap::from_iter(
            output.objects().filter(is_missed).map(|(_, address, object)| (address.key(), object.clone())),
        );
        let now = if coming.is_empty() { BTreeMap::new() } else { block_in_place(|| output.fields()) };
        if !each_field(&now).any(|(_, path, field)| is_checksum(path, field)) {
            return Vec::new();
        }
        let mut lens = lens.clone();
        lens.own.extend(coming.keys().cloned());
        lens.coming.extend(coming);
        let later =
            self.try_run(turn, &lens, |_| false).await.map(|output| output.fields()).unwrap_or_default();
        let pin = |(object, path, field): (&String, &String, _)| {
            let later = later.get(object)?.get(path).filter(|later| is_checksum(path, later))?;
            if is_checksum(path, field) && later.layers != field.layers {
                Some(Pin::whole(object, path, field, later))
            } else {
                None
            }
        };
        each_field(&now).filter_map(pin).collect()
    }

    /// Pins the live content of each field that is computed from a newly generated value, as the live content cannot
    /// have been computed from that value. `is_adopted` is whether none of the release's values are on record.
    pub async fn pin_what_runs(
        &mut self,
        settled: &mut Settled,
        turn: Turn,
        lens: &Lens,
        is_adopted: bool,
    ) -> anyhow::Result<Vec<Pin>> {
        let Settled { output, trace, landings, fresh, has_given_up, .. } = settled;
        let is_unknown = |index: &&usize| {
            let value = &self.pool.values[trace.calls[**index].value];
            // A value that is derived from an input is new because that input has changed.
            (landings[**index].is_empty() || value.function == "encryptAES")
                && !value.is_of_one_revision
                && (is_adopted || !value.follows_an_input())
        };
        let unknown = Vec::from_iter(fresh.iter().filter(is_unknown).copied());
        let is_doubtful = is_adopted || *has_given_up;
        if unknown.is_empty() && !is_doubtful {
            return Ok(Vec::new());
        }
        let now = block_in_place(|| output.fields());
        if !is_doubtful {
            let live = output.live(&mut self.view, output.secrets().map(|(key, ..)| key).collect()).await?;
            let would_change_a_secret = data_of(&live).any(|(object, path, text)| {
                now[object].get(path).is_some_and(|field| field.layers[0] != *text)
            });
            if !would_change_a_secret {
                return Ok(Vec::new());
            }
        }
        let mut pins = Vec::new();
        let mut computed = BTreeSet::new();
        if !unknown.is_empty() {
            let is_unknown = |value| unknown.iter().any(|index| trace.calls[*index].value == value);
            let other = self.try_run(turn, lens, is_unknown).await?.fields();
            let follows = |index: &usize| {
                !unknown.contains(index) && self.pool.values[trace.calls[*index].value].follows_an_input()
            };
            let followers = BTreeSet::from_iter(
                (0..landings.len())
                    .filter(follows)
                    .flat_map(|index| &landings[index])
                    .map(|Landing { place, .. }| (&place.object, &place.path)),
            );
            let differing = Vec::from_iter(each_field(&now).filter_map(|(object, path, field)| {
                let other =
                    other.get(object)?.get(path).filter(|other| other.layers[0] != field.layers[0])?;
                (!followers.contains(&(object, path))).then_some((object, path, field, other))
            }));
            let live =
                output.live(&mut self.view, differing.iter().map(|(object, ..)| *object).collect()).await?;
            for (object, path, field, other) in differing {
                let Some(live) = live.get(object).and_then(|fields| fields.get(path)) else { continue };
                if is_checksum(path, field) {
                    computed.insert((object, path));
                    continue;
                }
                let word_pins = Pin::of_words(object, path, [field, other, live]).with_context(|| {
                    format!("{} has a generated part that cannot be told from an edit; deliver it unchanged first, or use `spokesync reconcile --regenerate`", title(object, path))
                });
                pins.extend(if object.starts_with("Secret/") {
                    word_pins?
                } else {
                    word_pins.unwrap_or_default()
                });
            }
        }
        let mut pins = output.pin(pins);
        if is_adopted && each_field(&now).any(|(_, path, field)| is_checksum(path, field)) {
            // The live checksum may be from a render in which lookups found nothing. A checksum that comes out the same
            // in such a render depends only on the inputs, and is not pinned.
            let blind =
                Lens { hidden: trace.lookups.keys().map(ToString::to_string).collect(), ..lens.clone() };
            let blind = self.try_run(Turn { is_upgrade: false, ..turn }, &blind, |_| true).await;
            let blind = blind.map(|output| output.fields()).unwrap_or_default();
            for (object, path, field) in each_field(&now).filter(|(_, path, field)| is_checksum(path, field))
            {
                let blind_field = blind.get(object).and_then(|fields| fields.get(path));
                if blind_field.is_some_and(|other| other.layers[0] != field.layers[0]) {
                    computed.insert((object, path));
                }
            }
        }
        let checksums =
            Vec::from_iter(each_field(&now).filter(|(object, path, _)| computed.contains(&(object, path))));
        if !checksums.is_empty() && self.has_its_configs(output).await? {
            let live =
                output.live(&mut self.view, checksums.iter().map(|(object, ..)| *object).collect()).await?;
            let pin = |(object, path, field): (&String, &String, &Field)| {
                let live = live.get(object)?.get(path).filter(|live| live.layers[0] != field.layers[0])?;
                Some(Pin::whole(object, path, field, live))
            };
            pins.extend(output.pin(checksums.into_iter().filter_map(pin).collect()));
        }
        Ok(pins)
    }

    /// Whether the cluster already has the data of all the output's Secrets and ConfigMaps, so that no pod needs a
    /// restart for them.
    async fn has_its_configs(&mut self, output: &Output) -> anyhow::Result<bool> {
        let configs = Vec::from_iter(
            output.objects().filter(|(_, address, object)| is_config(&address.key()) && !is_hook(object)),
        );
        self.view.load(configs.iter().map(|(_, address, _)| (*address).clone()).collect()).await?;
        for (_, address, object) in configs {
            let Some(live) = self.view.one(address) else { return Ok(false) };
            for map in ["data", "binaryData"] {
                for (key, value) in object[map].as_object().into_iter().flatten() {
                    if live[map][key].as_str().unwrap_or_default() != value.as_str().unwrap_or_default() {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }
}

/// Returns the object, path and text of each data field of the Secrets among `objects`.
fn data_of(objects: &BTreeMap<String, Fields>) -> impl Iterator<Item = (&String, &String, &String)> {
    let data = each_field(objects)
        .filter(|(object, path, _)| object.starts_with("Secret/") && path.starts_with("/data/"));
    data.map(|(object, path, field)| (object, path, &field.layers[0]))
}
