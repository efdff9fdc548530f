//! What the agent stores. `ledger.rs` decides when.

use std::collections::BTreeSet;

use imbl::{OrdMap, ordmap::DiffItem};
use serde::{Deserialize, Serialize};
use spokesync_proto::{Digest, GroupKind, Unit, UnitId};
use spokesync_runtime::ResourceType;

use super::run::{Fallback, RunRecord};

/// All that the agent stores. Clones share their structure, so a copy and a comparison cost only as much as has
/// changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    pub kinds: BTreeSet<ResourceType>,
    /// The content of each unit, or `None` if the content has been lost.
    pub units: OrdMap<UnitId, Option<Unit>>,
    /// The hub has suspended this cluster.
    pub suspended: bool,
    /// The hub installation that last accounted for every stored unit. A different one may not know them all.
    pub installation: String,
    /// See `Agent::ran`.
    pub ran: BTreeSet<Digest>,
    /// The record of each run. Unlike content, these records are always stored without delay.
    pub runs: OrdMap<UnitId, RunRecord>,
    pub fallbacks: OrdMap<UnitId, Fallback>,
    pub setbacks: OrdMap<UnitId, Setback>,
    pub stints: OrdMap<UnitId, Vec<Stint>>,
    pub setback_count: u64,
    /// The earliest `Withdrawal::since` of the removals that some setback holds.
    pub bindings_left_at: Option<u64>,
}

pub fn differing<'a, T: PartialEq>(
    one: &'a OrdMap<UnitId, T>,
    other: &'a OrdMap<UnitId, T>,
) -> impl Iterator<Item = &'a UnitId> {
    one.diff(other).map(|item| match item {
        DiffItem::Add(id, _) | DiffItem::Remove(id, _) | DiffItem::Update { new: (id, _), .. } => id,
    })
}

impl Ledger {
    pub fn has_kind(&self, kind: &GroupKind) -> bool {
        self.kinds.iter().any(|known| (known.group.as_str(), known.kind.as_str()) == kind.parts())
    }

    pub fn content(&self, id: &UnitId) -> Unit {
        self.units.get(id).cloned().flatten().unwrap_or_default()
    }

    /// The units in which the two ledgers differ. A unit may come more than once.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a UnitId> {
        differing(&self.units, &other.units)
            .chain(differing(&self.runs, &other.runs))
            .chain(differing(&self.fallbacks, &other.fallbacks))
            .chain(differing(&self.setbacks, &other.setbacks))
            .chain(differing(&self.stints, &other.stints))
    }

    /// All the content that the ledger has of this unit: its current content, its fallback and its leftovers.
    pub fn contents_of(&self, id: &UnitId) -> impl Iterator<Item = &Unit> + use<'_> {
        let fallback = self.fallbacks.get(id).and_then(|fallback| fallback.content.as_ref());
        let to_prune = self.runs.get(id).map(|run| &run.to_prune);
        self.units.get(id).and_then(Option::as_ref).into_iter().chain(fallback).chain(to_prune)
    }

    /// The units that have some object in this ledger which they lack in `next`.
    pub fn units_that_lose_objects(&self, next: &Self) -> Vec<UnitId> {
        let loses = |id: &&UnitId| {
            next.content(id).changes_since(&self.content(id)).any(|(_, clause)| clause.is_none())
        };
        differing(&self.units, &next.units).filter(loses).cloned().collect()
    }
}

/// Records that a unit's next content is held up with no end in sight. See `Takers`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setback {
    pub number: u64,
    /// See `Terms::footprint`. While it stays the same, no change has touched the unit.
    pub footprint: Digest,
}

/// The record that a unit began to run one revision.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stint {
    /// See `SetUnit::revision`.
    pub revision: u64,
    /// The time in Unix seconds.
    pub since: i64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rollback: bool,
    /// Its content has come during a suspension, so it has yet to begin. Only a unit's last stint can be deferred.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_deferred: bool,
}
