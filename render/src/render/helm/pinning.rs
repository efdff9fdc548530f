//! Finds the fields to pin, by further runs of helm. `pins.rs` has what a pin is.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use tokio::task::block_in_place;

use super::{
    fields::{Field, Landing, data_of, each_field, title},
    output::{Output, is_config, is_hook},
    pins::{Pin, is_checksum},
    session::Lens,
    settle::{Runner, Settled, Turn},
    view::Address,
};

impl Runner<'_> {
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
