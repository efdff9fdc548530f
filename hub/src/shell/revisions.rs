//! Stores the recordings of revisions in Secrets in the hub's namespace, and reads them back. A recording is compressed,
//! and split if it is too large for one Secret. The first part is written last, so a recording is whole if that exists.

use std::io::{BufWriter, IntoInnerError, Read};

use anyhow::{Context, ensure};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::json;
use spokesync_api::names::{annotation, label};
use spokesync_hub_core::{
    effects::LoadError,
    model::{REVISION_SECRET, Recording, RevisionId},
};
use spokesync_runtime::{Kube, Name, ResourceType};
use tokio::task::spawn_blocking;

const PART_BYTES: usize = 900 * 1024;
const MAX_PARTS: usize = 8;
/// A little more than the largest unit.
const MAX_UNPACKED_BYTES: u64 = 300 << 20;

fn name_of_part(id: &RevisionId, index: usize) -> String {
    if index == 0 { id.secret() } else { format!("{}.{index}", id.secret()) }
}

fn pack(recording: &Recording) -> anyhow::Result<Vec<u8>> {
    let mut output = BufWriter::new(GzEncoder::new(Vec::new(), Compression::fast()));
    recording.encode(&mut output).ok().context("it cannot be encoded")?;
    let packed = output.into_inner().map_err(IntoInnerError::into_error)?.finish()?;
    ensure!(
        packed.len() <= MAX_PARTS * PART_BYTES,
        "it is larger than {} KiB when compressed",
        MAX_PARTS * 900
    );
    Ok(packed)
}

/// Returns whether the recording has failed to be stored for a cause that may pass.
pub async fn save(kube: &Kube, namespace: &str, id: &RevisionId, recording: Recording) -> bool {
    let warn = |error: String| {
        tracing::warn!(owner = %id.owner, revision = id.number, error, "cannot store a revision for an undo");
    };
    let packed = match spawn_blocking(move || pack(&recording)).await.map_err(Into::into).flatten() {
        Ok(packed) => packed,
        Err(error) => {
            warn(error.to_string());
            return false;
        }
    };
    let parts = Vec::from_iter(packed.chunks(PART_BYTES));
    for (index, part) in parts.iter().enumerate().rev() {
        let secret = json!({
            "metadata": {
                "name": name_of_part(id, index),
                "labels": {label::REVISION_OF: RevisionId::label_of(&id.owner)},
                "annotations": {annotation::OWNER: id.owner.to_string()},
            },
            "type": REVISION_SECRET,
            "immutable": true,
            "data": {"recording": ByteString(part.to_vec()), "parts": ByteString(parts.len().to_string().into())},
        });
        match kube.create(&ResourceType::of::<Secret>(), namespace, &secret).await {
            Err(error) if !error.is_conflict() => {
                warn(error.describe(true));
                return true;
            }
            _ => {}
        }
    }
    false
}

pub async fn load(kube: &Kube, namespace: &str, id: &RevisionId) -> Result<Recording, LoadError> {
    let damaged = || LoadError::Unusable(format!("its Secret {} is damaged", id.secret()));
    let mut packed = Vec::new();
    for index in 0..MAX_PARTS {
        let name = Name::new(namespace, &name_of_part(id, index));
        let secret = match kube.get(&ResourceType::of::<Secret>(), &name).await {
            Ok(Some(secret)) => secret,
            Ok(None) => {
                let cause = format!("its Secret {} was deleted, or could not be stored", name.name);
                return Err(LoadError::Unusable(cause));
            }
            Err(error) if error.is_lasting() => return Err(LoadError::Unusable(error.describe(true))),
            Err(_) => return Err(LoadError::Unanswered),
        };
        let mut data = secret.decode().ok().and_then(|secret: Secret| secret.data).ok_or_else(damaged)?;
        packed.extend(data.remove("recording").ok_or_else(damaged)?.0);
        if data.get("parts").is_some_and(|parts| parts.0 == (index + 1).to_string().as_bytes()) {
            break;
        }
    }
    let unpack = move || {
        let mut json = Vec::new();
        GzDecoder::new(&packed[..]).take(MAX_UNPACKED_BYTES).read_to_end(&mut json).ok()?;
        Recording::decode(&json)
    };
    spawn_blocking(unpack).await.ok().flatten().ok_or_else(damaged)
}
