//! The values that a release has generated, and which call of a template function gets which value.
//!
//! A call first gets the value that the call at the same site got last time. That goes wrong when calls come and go, so
//! the result is checked against the fields in which each value has landed, and the render is repeated until both
//! agree.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use spokesync_proto::Digest;

use super::{
    fields::{Fields, Landing, Place, title},
    rewrite::{Product, signature},
};

const MAX_PLACES: usize = 8;
/// How many dormant values are kept. No call gets those at present, but a value is used again when the feature that had
/// it is turned back on.
const MAX_DORMANT: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId {
    /// The template that was being rendered.
    pub file: String,
    pub site: String,
    /// The call's index among the calls from the same site for the same template.
    pub nth: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Generated {
    pub function: String,
    pub arguments: Digest,
    /// The generated text. For a certificate, it is JSON that has the certificate and its key.
    pub value: String,
    /// The call that gets this value. `None` once that call has been given another value.
    pub call: Option<CallId>,
    /// The fields in which the value last landed. There are none if the chart only uses something computed from it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub places: Vec<Place>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dormant: bool,
    /// Whether the value is a CA that was found on the cluster without its key, and so can sign nothing more.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_its_key: bool,
    /// Whether the value is made anew for each revision, because it belongs to a Job that is meant to run with each. It
    /// is part of the Job's name, or is `now` in the Job's template.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_of_one_revision: bool,
    #[serde(skip)]
    pub state: State,
}

/// The state of a generated value within one render. It is not stored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Kept,
    Fresh,
    /// The value was taken from the cluster's objects.
    Recovered,
    /// The value must not be used again.
    Retired,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub id: CallId,
    pub function: String,
    pub arguments: Vec<Value>,
    /// The index in the pool of the value that the call got.
    pub value: usize,
}

#[derive(Clone, Default)]
pub struct Pool {
    pub values: Vec<Generated>,
    by_call: HashMap<CallId, usize>,
}

pub fn digest_of(arguments: &[Value]) -> Digest {
    let mut arguments = Value::from(arguments);
    arguments.sort_all_objects();
    Digest::of(arguments.to_string())
}

impl Generated {
    pub fn product(&self) -> Option<Product> {
        signature(&self.function).map(|(_, product)| product)
    }

    pub fn follows_an_input(&self) -> bool {
        matches!(self.product(), Some(Product::Derived | Product::Certificate))
    }

    /// Returns the texts that can land in an object: a certificate and its key, or else the value itself.
    pub fn texts(&self) -> Vec<String> {
        if self.product() != Some(Product::Certificate) {
            return vec![self.value.clone()];
        }
        let pair: Value = serde_json::from_str(&self.value).unwrap_or_default();
        ["Cert", "Key"].map(|part| pair[part].as_str().unwrap_or_default().to_owned()).into()
    }

    fn fits(&self, function: &str, arguments: &[Value]) -> bool {
        self.function == function && self.arguments == digest_of(arguments)
    }

    /// Whether any of `landings` is at a field path where this value has landed before, in whichever object.
    fn shares_a_key_with(&self, landings: &[Landing]) -> bool {
        landings.iter().any(|new| self.places.iter().any(|old| old.path == new.place.path))
    }
}

/// What one run of helm has shown.
pub struct Evidence<'a> {
    pub calls: &'a [Call],
    /// For each call.
    pub landings: &'a [Vec<Landing>],
    pub objects: &'a BTreeMap<String, Fields>,
    /// The templates that have produced a Secret or a ConfigMap. What other templates compute from a value is taken for
    /// a checksum.
    pub files_of_configs: &'a BTreeSet<String>,
    /// Whether the kept values are from another version of the chart.
    pub is_another_chart: bool,
}

#[derive(Default)]
pub struct Verdict {
    /// Whether some call got the wrong value, so that helm must run again.
    pub must_run_again: bool,
    /// Whether values that land in no field have been discarded, because they could not be told apart.
    pub has_given_up: bool,
    pub guesses: Vec<String>,
}

impl Pool {
    pub fn new(values: Vec<Generated>) -> Self {
        let by_call = values
            .iter()
            .enumerate()
            .filter_map(|(index, value)| Some((value.call.clone()?, index)))
            .collect();
        Self { values, by_call }
    }

    /// Adds the values that an earlier render has made for this revision, so that they are used in place of new ones.
    pub fn offer(&mut self, values: Vec<Generated>) {
        for value in values.into_iter().filter(|value| !value.is_dormant) {
            if self.values.iter().all(|known| known.value != value.value)
                && let Some(id) = value.call.clone()
            {
                self.values.push(Generated { state: State::Fresh, ..value });
                self.assign(&id, Some(self.values.len() - 1));
            }
        }
    }

    pub fn find(&self, id: &CallId, function: &str, arguments: &[Value]) -> Option<usize> {
        let index = *self.by_call.get(id)?;
        let value = &self.values[index];
        (value.state != State::Retired && value.fits(function, arguments)).then_some(index)
    }

    pub fn add(&mut self, id: &CallId, function: &str, arguments: &[Value], value: String) -> usize {
        self.values.push(Generated {
            function: function.into(),
            arguments: digest_of(arguments),
            value,
            call: None,
            places: Vec::new(),
            is_dormant: false,
            lacks_its_key: false,
            is_of_one_revision: false,
            state: State::Fresh,
        });
        self.assign(id, Some(self.values.len() - 1));
        self.values.len() - 1
    }

    fn assign(&mut self, id: &CallId, index: Option<usize>) {
        self.by_call.remove(id);
        if let Some(index) = index {
            self.by_call.insert(id.clone(), index);
        }
    }

    pub fn retire(&mut self, is_due: impl Fn(&Generated) -> bool) {
        for value in &mut self.values {
            if is_due(value) {
                value.state = State::Retired;
            }
        }
    }

    /// Gives each call the kept value that belongs where it lands, and none that belongs elsewhere.
    pub fn check(&mut self, evidence: &Evidence<'_>) -> Verdict {
        let mut matching = Matching {
            pool: self,
            evidence,
            chosen: vec![None; evidence.calls.len()],
            taken: BTreeSet::new(),
        };
        let mut verdict = Verdict { guesses: matching.by_place(), ..Verdict::default() };
        let doubtful = matching.by_site();
        verdict.guesses.extend(matching.by_elimination());
        let chosen = matching.chosen;
        for index in doubtful {
            self.values[index].state = State::Retired;
            verdict.has_given_up = true;
        }
        for (call, chosen) in evidence.calls.iter().zip(chosen) {
            let is_new = matches!(self.values[call.value].state, State::Fresh | State::Recovered);
            if chosen.map_or(is_new, |chosen| chosen == call.value) {
                continue;
            }
            if let Some(value) = chosen.map(|chosen| &mut self.values[chosen]) {
                value.function.clone_from(&call.function);
                value.arguments = digest_of(&call.arguments);
            }
            self.assign(&call.id, chosen);
            verdict.must_run_again = true;
        }
        verdict
    }

    /// Takes the last run of helm as final. The values that it has used count as kept from then on.
    pub fn commit(&mut self, calls: &[Call], landings: &[Vec<Landing>]) {
        for value in &mut self.values {
            value.is_dormant = true;
        }
        let now_taken = BTreeSet::from_iter(landings.iter().flatten().map(|landing| &landing.place));
        for (call, landings) in calls.iter().zip(landings) {
            let value = &mut self.values[call.value];
            value.state = State::Kept;
            value.is_dormant = false;
            if !landings.is_empty() {
                // A key of a Secret identifies a value best, so places in Secrets come first.
                let mut places = Vec::from_iter(landings.iter().map(|landing| landing.place.clone()));
                places.sort_by_key(|place| (!place.object.starts_with("Secret/"), place.clone()));
                places.dedup();
                places.truncate(MAX_PLACES);
                value.places = places;
            }
        }
        for value in self.values.iter_mut().filter(|value| value.is_dormant) {
            if value.state != State::Kept || value.places.iter().any(|place| now_taken.contains(place)) {
                value.state = State::Retired;
            }
        }
        for value in &mut self.values {
            value.call = None;
        }
        for (id, index) in &self.by_call {
            // A value can have been assigned to several calls in turn. It stays with the call that has used it.
            let is_its_user = || calls.iter().any(|call| call.value == *index && call.id == *id);
            if self.values[*index].is_dormant || is_its_user() {
                self.values[*index].call = Some(id.clone());
            }
        }
        *self = Self::new(std::mem::take(&mut self.values));
    }

    /// Returns the values to store in the release's record.
    pub fn into_kept(self) -> Vec<Generated> {
        let mut kept = Vec::from_iter(self.values.into_iter().filter(|value| value.state == State::Kept));
        kept.retain(|value| value.call.is_some() || !value.places.is_empty());
        let mut excess = kept.iter().filter(|value| value.is_dormant).count().saturating_sub(MAX_DORMANT);
        kept.retain(|value| {
            let goes = value.is_dormant && excess > 0;
            excess -= usize::from(goes);
            !goes
        });
        kept
    }
}

/// Counts the letters and digits in the common ending of the texts before two places.
fn likeness(one: &Place, other: &Place) -> usize {
    let equal = one.before.chars().rev().zip(other.before.chars().rev()).take_while(|(a, b)| a == b);
    equal.filter(|(c, _)| c.is_alphanumeric()).count()
}

struct Matching<'a> {
    pool: &'a Pool,
    evidence: &'a Evidence<'a>,
    /// For each call.
    chosen: Vec<Option<usize>>,
    taken: BTreeSet<usize>,
}

impl Matching<'_> {
    /// Gives the value to the call, if both are still free. Returns whether they were.
    fn choose(&mut self, call: usize, value: usize) -> bool {
        let is_free = self.chosen[call].is_none() && self.taken.insert(value);
        if is_free {
            self.chosen[call] = Some(value);
        }
        is_free
    }

    fn free_values(&self) -> impl Iterator<Item = (usize, &Generated)> {
        let values = self.pool.values.iter().enumerate();
        values.filter(|(index, value)| value.state == State::Kept && !self.taken.contains(index))
    }

    fn open_calls(&self) -> impl Iterator<Item = (usize, &Call)> {
        self.evidence.calls.iter().enumerate().filter(|(index, _)| self.chosen[*index].is_none())
    }

    /// Whether a kept value may be given to a call. In another version of the chart, any random text suits a call for
    /// random text: an author who asks for longer passwords does not mean to change those that are in use.
    fn suits(&self, value: &Generated, call: &Call) -> bool {
        let are_texts = value.product() == Some(Product::Text)
            && self.pool.values[call.value].product() == Some(Product::Text);
        value.fits(&call.function, &call.arguments) || are_texts && self.evidence.is_another_chart
    }

    /// Gives calls the kept values that last landed in the same fields. Returns a warning for each field in which that
    /// was a guess.
    fn by_place(&mut self) -> Vec<String> {
        let ids = self
            .evidence
            .calls
            .iter()
            .map(|call| &call.id)
            .chain(self.pool.values.iter().flat_map(|value| &value.call));
        let looped = BTreeSet::from_iter(ids.filter(|id| id.nth > 0).map(|id| &id.site));
        let mut by_field = HashMap::<_, Vec<_>>::new();
        for (index, value) in self.free_values() {
            for place in &value.places {
                by_field.entry((&place.object, &place.path)).or_default().push((index, value, place));
            }
        }
        let mut pairs = Vec::new();
        for (index, call) in self.open_calls() {
            for Landing { place: new, .. } in &self.evidence.landings[index] {
                for (candidate, value, old) in by_field.get(&(&new.object, &new.path)).into_iter().flatten() {
                    let has_its_site = value.call.as_ref().is_some_and(|id| id.site == call.id.site);
                    let is_the_same = old.before == new.before;
                    let likeness = likeness(old, new);
                    let is_alone = by_field[&(&new.object, &new.path)].len() == 1;
                    // In a loop, all calls have the same site, and only the start of the line tells their values apart.
                    let has_its_line = old.before.rsplit('\n').next() == new.before.rsplit('\n').next();
                    let is_one_of_many = looped.contains(&call.id.site);
                    let letters =
                        |place: &Place| place.before.chars().filter(|c| c.is_alphanumeric()).count();
                    let is_sure =
                        has_its_line && (!is_one_of_many || likeness == letters(old).min(letters(new)));
                    let may_be_it = is_sure
                        || !value.is_dormant
                            && (has_its_line || !is_one_of_many && (is_alone || has_its_site));
                    if self.suits(value, call) && may_be_it {
                        let rank = (
                            is_the_same,
                            likeness,
                            !value.is_dormant,
                            *candidate == call.value,
                            has_its_site,
                        );
                        let guess = (!is_sure && has_its_site).then_some(new);
                        pairs.push((std::cmp::Reverse(rank), index, *candidate, guess));
                    }
                }
            }
        }
        pairs.sort();
        let mut guesses = BTreeSet::new();
        for (_, call, value, guess) in pairs {
            let is_chosen = self.choose(call, value);
            if is_chosen && let Some(place) = guess {
                guesses.insert(title(&place.object, &place.path));
            }
        }
        let warn = |field| {
            format!("GeneratedValue: {field} has kept its value, although the text before that has changed")
        };
        guesses.into_iter().map(warn).collect()
    }

    /// Matches by call site, which is all that there is to go by where a value lands in no field. Returns the values
    /// for which the site is not enough.
    fn by_site(&mut self) -> Vec<usize> {
        let mut counts = HashMap::<_, (usize, usize)>::new();
        for value in self.pool.values.iter().filter(|value| value.state == State::Kept && !value.is_dormant) {
            if let Some(id) = &value.call {
                counts.entry((&id.file, &id.site)).or_default().0 += 1;
            }
        }
        for call in self.evidence.calls {
            counts.entry((&call.id.file, &call.id.site)).or_default().1 += 1;
        }
        let mut pairs = Vec::new();
        let mut doubtful = Vec::new();
        for (index, call) in self.open_calls() {
            let value = &self.pool.values[call.value];
            let (before, after) = counts[&(&call.id.file, &call.id.site)];
            match (value.state, value.places.is_empty()) {
                (State::Kept, true)
                    if before > 0
                        && before != after
                        && self.evidence.files_of_configs.contains(&call.id.file) =>
                {
                    doubtful.push(call.value)
                }
                (State::Kept, true) => pairs.push((index, call.value)),
                (State::Kept, false) if self.evidence.landings[index].is_empty() => {
                    pairs.push((index, call.value))
                }
                _ => {}
            }
        }
        for (call, value) in pairs {
            self.choose(call, value);
        }
        self.taken.extend(&doubtful);
        doubtful
    }

    /// Gives a value whose field has gone to the only call that can be its successor. Returns a warning for each such
    /// move.
    fn by_elimination(&mut self) -> Vec<String> {
        let Evidence { calls, landings, objects, is_another_chart, .. } = self.evidence;
        let has_gone =
            |place: &Place| objects.get(&place.object).is_none_or(|fields| !fields.contains_key(&place.path));
        let may_succeed = |value: &Generated, index: usize, call: &Call| {
            let Some(id) = &value.call else { return false };
            if value.is_dormant || !value.fits(&call.function, &call.arguments) {
                return false;
            }
            let is_the_only_one = || {
                calls.iter().filter(|other| other.id.file == id.file && other.id.site == id.site).count() == 1
            };
            value.places.is_empty() == landings[index].is_empty()
                && value.places.iter().all(has_gone)
                && (*id == call.id && is_the_only_one()
                    || *is_another_chart
                        && (id.file == call.id.file
                            || id.site == call.id.site
                            || value.shares_a_key_with(&landings[index])))
        };
        let mut pairs = Vec::new();
        for (index, call) in self.open_calls() {
            let candidates = self.free_values().filter(|(_, value)| may_succeed(value, index, call));
            pairs.extend(candidates.map(|(value, _)| (index, value)));
        }
        // Where several pairs are possible, those that keep the path of the field are tried first.
        let has_its_key =
            |(call, value): &(usize, usize)| self.pool.values[*value].shares_a_key_with(&landings[*call]);
        let of_one_key = Vec::from_iter(pairs.iter().copied().filter(has_its_key));
        let mut guesses = Vec::new();
        for mut pairs in [of_one_key, pairs] {
            pairs.retain(|(call, value)| self.chosen[*call].is_none() && !self.taken.contains(value));
            let is_unique = |pair: &&(usize, usize)| {
                pairs.iter().filter(|other| other.0 == pair.0 || other.1 == pair.1).count() == 1
            };
            for &(call, value) in pairs.iter().filter(is_unique) {
                self.choose(call, value);
                if let Some(new) = landings[call].first()
                    && let Some(old) = self.pool.values[value].places.first()
                {
                    let new = title(&new.place.object, &new.place.path);
                    let old = title(&old.object, &old.path);
                    guesses.push(format!("GeneratedValue: {new} has got the value that {old} had"));
                }
            }
        }
        guesses
    }
}
