//! The revisions that a Package is pinned to, and how they are fetched again after a restart.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    ArtifactStatus, Condition, PackageSpec, PackageStatus, Reason, StageStatus, UnitState, names::annotation,
};

use super::upgrade_path::version_label;
use crate::{
    model::{Key, Record, key},
    sources::KnownSource,
};

pub type PackageRecord = Record<PackageSpec, PackageStatus>;

/// The Package's stored stages, or none unless some stage has been pinned. A backup has no status, so it keeps the
/// stages in an annotation.
pub fn stored_pins(record: &PackageRecord) -> Vec<StageStatus> {
    let stages = record.status.as_ref().map_or(&[][..], |status| &status.stages);
    if stages.iter().any(|stage| !stage.digest.is_empty()) {
        return stages.to_vec();
    }
    // The annotation may have been copied to a Package of another version, so only the entry for this version counts.
    let restored = || {
        let mut pins: BTreeMap<String, _> =
            serde_json::from_str(record.annotations.get(annotation::PINS)?).ok()?;
        pins.remove(&version_label(record.spec.as_ref().ok()?))
    };
    restored().unwrap_or_default()
}

/// For each namespace, family and version, the name of the Package that counts if there are duplicates.
pub fn eldest_of_each_version<'a>(
    records: impl Iterator<Item = &'a PackageRecord>,
) -> BTreeMap<Key, &'a str> {
    // A restore resets all creation times, and they are in whole seconds, so the Package that is in use wins a tie.
    let seniority = |record: &&'a PackageRecord| {
        let is_ready =
            record.status.as_ref().is_some_and(|status| Condition::holds(&status.conditions, "Ready"));
        (stored_pins(record).is_empty(), &record.created, !is_ready, &record.name.name)
    };
    let mut eldest = BTreeMap::new();
    for record in records {
        let Ok(spec) = &record.spec else { continue };
        let first = eldest.entry(key(&record.name.namespace, &version_label(spec))).or_insert(record);
        *first = std::cmp::min_by_key(*first, record, seniority);
    }
    eldest.into_iter().map(|(version, record)| (version, record.name.name.as_str())).collect()
}

/// Whether the Source has moved on or fails, so that the pinned revision needs a fetch of its own.
pub fn needs_own_fetch(source: &KnownSource<'_>, pin: &StageStatus, has_begun: bool) -> bool {
    // A chart is asked for by its exact version, so the Source's own fetch gets the pinned revision.
    if source.spec.helm.is_some() {
        return false;
    }
    match source.fetch.result() {
        Ok(snapshot) => {
            snapshot.artifact.as_ref().is_none_or(|files| format!("sha256:{}", files.digest) != pin.digest)
        }
        Err(obstacle) => {
            obstacle.state == UnitState::Failed || obstacle.reason == Reason::Suspended || has_begun
        }
    }
}

/// The pin as the artifact of a suspended Source. A pinned revision is fetched as if a Source were suspended on it.
pub fn pinned_artifact(pin: &StageStatus, now: Timestamp) -> ArtifactStatus {
    ArtifactStatus {
        revision: pin.revision.clone(),
        digest: pin.digest.clone(),
        size: 0,
        last_update_time: Time(now),
    }
}
