//! The status of a Source.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{ArtifactStatus, Reason, SourceSpec, SourceStatus, UnitState, names::webhook_path};
use spokesync_render::fetch::Snapshot;

use super::fetch_state::FetchState;
use crate::model::{Record, Status};

/// The most signatures that are listed. A chart repository has one for each chart.
const MAX_SIGNATURES: usize = 20;

/// Works out a Source's status, or returns `None` while the stored status is to stay. `unserved` is why the hub does
/// not serve the Source's namespace, if it does not. `warnings` is `None` while they are not known.
pub fn source_status(
    record: &Record<SourceSpec, SourceStatus>,
    fetch: Option<&FetchState>,
    unserved: Option<Status>,
    warnings: Option<Vec<String>>,
    now: Timestamp,
) -> Option<SourceStatus> {
    let stored = record.status.clone().unwrap_or_default();
    let unreadable = record.spec.as_ref().err().map(|error| Status::failed(Reason::InvalidSpec, error));
    let fault = unserved.or(unreadable);
    let snapshot = fetch.and_then(FetchState::snapshot);
    let status = match fault.clone().or_else(|| fetch?.trouble()) {
        Some(trouble) => trouble,
        None if record.spec.as_ref().is_ok_and(|spec| spec.suspend) => {
            Status::ready(Reason::Suspended, "it stays on its artifact")
        }
        None => Status::ready(Reason::Fetched, snapshot.map_or("", |snapshot| &snapshot.revision)),
    };
    // A fetch that only repeats the last one, as after a restart, does not change the status until it has ended.
    let is_fetching = status.state == UnitState::Pending && status.reason != Reason::Suspended;
    if is_fetching
        && fetch.is_none_or(FetchState::is_awaited)
        && stored.observed_generation == record.generation
    {
        return None;
    }
    let has_webhook = fault.is_none() && record.spec.as_ref().is_ok_and(|spec| spec.webhook.is_some());
    let signatures = snapshot.into_iter().flat_map(Snapshot::signatures);
    Some(SourceStatus {
        signatures: signatures.take(MAX_SIGNATURES).cloned().collect(),
        webhook_path: if has_webhook {
            webhook_path(&record.name.namespace, &record.name.name)
        } else {
            String::new()
        },
        warnings: warnings.unwrap_or(stored.warnings),
        observed_generation: record.generation,
        last_handled_reconcile_at: if is_fetching {
            stored.last_handled_reconcile_at
        } else {
            record.reconcile_at()
        },
        conditions: status.conditions(fault.is_some(), &stored.conditions, now),
        artifact: match snapshot {
            Some(snapshot) => artifact_status(snapshot, stored.artifact, now),
            None => stored.artifact,
        },
        public_key: fetch.and_then(FetchState::public_key).unwrap_or_default().into(),
    })
}

fn artifact_status(
    snapshot: &Snapshot,
    stored: Option<ArtifactStatus>,
    now: Timestamp,
) -> Option<ArtifactStatus> {
    let files = snapshot.artifact.as_ref()?;
    let digest = format!("sha256:{}", files.digest);
    if stored.as_ref().is_some_and(|stored| stored.revision == snapshot.revision && stored.digest == digest) {
        return stored;
    }
    let revision = snapshot.revision.clone();
    Some(ArtifactStatus { revision, digest, size: files.size as i64, last_update_time: Time(now) })
}
