//! What a cluster keeps of a release for the hub, and what came before the revision that is being rendered.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use spokesync_proto::{
    Clause, Digest, Manifest, ObjectKey, Unit,
    wire::{self, Api, Handling, ReleaseState},
};

use super::{generated::Generated, pins::Pin, takeover::Estate, view::Address};

/// The record of a release. It is stored in agents' ledgers, so fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub revision: u32,
    /// The digest of the chart's files.
    pub chart: Digest,
    /// The digest of the chart and its values.
    pub inputs: Digest,
    /// The digest of the rendered objects.
    pub output: Digest,
    /// The last `reconcile` request that has been acted on.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub attempt: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub regenerated_at: Option<jiff::Timestamp>,
    /// The time from which the first certificate can be renewed. See `Expiry::due`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_due: Option<i64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Generated>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pins: Vec<Pin>,
    /// The objects that the chart has looked up and not found. The revision itself may have created them since.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub absent: BTreeSet<String>,
    /// The objects of earlier revisions that stay until the release is uninstalled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retained: Vec<Address>,
    /// The hooks that under Helm would be deleted after their time to live, and so are not retained.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub fleeting: BTreeSet<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub guesses: Vec<String>,
    /// The objects from a hub that kept no records, by the digest of their JSON. The entries last until the next
    /// revision.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub migrated: BTreeMap<Digest, Migrated>,
}

/// How a hub that kept no records has sent an object with random parts. If the object is rendered the same, it is sent
/// the same way, so that it is not written again and no hook runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Migrated {
    stable_digest: Digest,
    preserved: Vec<String>,
}

impl Record {
    pub fn migrate(&self, unit: &mut Unit) {
        let as_sent_before = |clause: &Clause| {
            let Migrated { stable_digest, preserved } = self.migrated.get(&clause.manifest.digest())?.clone();
            let handling = Handling {
                stable_digest: stable_digest.to_wire(),
                preserved,
                ..Handling::clone(clause.handling.as_ref()?)
            };
            let manifest = Manifest::clone(&clause.manifest).with_digest(stable_digest).into();
            Some(Clause { manifest, handling: Some(handling.into()), ..clause.clone() })
        };
        if !self.migrated.is_empty() {
            let original = unit.clone();
            for clause in original.clauses().filter_map(as_sent_before) {
                unit.put(clause);
            }
        }
    }
}

#[derive(Default)]
pub struct Past {
    pub record: Record,
    pub origin: Origin,
    pub is_installed: bool,
    /// The unit that had the release before this unit.
    pub predecessor: String,
    pub objects: BTreeSet<ObjectKey>,
    pub hooks: Vec<Address>,
}

#[derive(Default)]
pub enum Origin {
    #[default]
    New,
    /// This unit has the release. `was_upgrade` is whether its last revision was rendered as an upgrade.
    Own {
        was_upgrade: bool,
    },
    OtherUnit,
    /// This unit has the release from a hub that kept no records, and the release is to stay as it is.
    Unrecorded {
        is_upgrade: bool,
    },
    /// The release's objects are on the cluster, with no record that can be used.
    Abandoned,
    Helm(Estate),
}

impl Past {
    /// Reads a release's past from the agent's answer. Returns `None` if no unit has the release. If the asking unit
    /// has it without a record, `unrecorded` gives the origin and whether it is installed.
    pub fn of(
        state: ReleaseState,
        unit: &str,
        unrecorded: impl FnOnce() -> (Origin, bool),
    ) -> anyhow::Result<Option<Self>> {
        let mut past = match state.release {
            None if state.unit.is_empty() => return Ok(None),
            None => {
                let (origin, is_installed) = unrecorded();
                Self { origin, is_installed, ..Self::default() }
            }
            Some(release) if release.record.is_empty() => Self {
                record: Record { revision: 1, ..Record::default() },
                origin: Origin::Abandoned,
                is_installed: release.is_installed,
                predecessor: state.unit,
                ..Self::default()
            },
            Some(release) => {
                let is_own = state.unit == unit && !release.is_dropped;
                Self {
                    // The parser's error is dropped, as it could quote the record.
                    record: serde_json::from_slice(&release.record)
                        .ok()
                        .context("the cluster's record of the release cannot be read")?,
                    origin: if is_own {
                        Origin::Own { was_upgrade: release.is_upgrade }
                    } else {
                        Origin::OtherUnit
                    },
                    is_installed: release.is_installed,
                    predecessor: if is_own { release.predecessor } else { state.unit },
                    ..Self::default()
                }
            }
        };
        for wire::Clause { key, version, resource, handling, json, .. } in state.objects {
            let Handling { hook, stable_digest, preserved, .. } = handling.unwrap_or_default();
            if matches!(past.origin, Origin::Unrecorded { .. })
                && let Some(stable_digest) = Digest::from_wire(&stable_digest)
            {
                past.record.migrated.insert(Digest::of(json), Migrated { stable_digest, preserved });
            }
            let key = ObjectKey::from_wire(key.as_ref())?;
            if hook {
                let (group, kind) = key.kind.parts();
                let api = Api {
                    group: group.into(),
                    version,
                    kind: kind.into(),
                    resource,
                    namespaced: !key.namespace.is_empty(),
                };
                past.hooks.push(Address {
                    api,
                    namespace: key.namespace.to_string(),
                    name: key.name.to_string(),
                });
            }
            past.objects.insert(key);
        }
        Ok(Some(past))
    }

    /// Whether the release runs with generated values that are not on record.
    pub fn is_adopted(&self) -> bool {
        matches!(self.origin, Origin::Unrecorded { .. } | Origin::Abandoned | Origin::Helm(_))
    }
}
