//! Compressed data in Secrets. A chunk is named by its content and never changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Write},
};

use anyhow::{Context, ensure};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use prost::Message;
use serde::{Deserialize, Serialize};
use spokesync_proto::{Clause, Digest, Unit, wire};
use spokesync_runtime::{
    ApiError, Kube, ResourceType, View,
    stored::{Record, Store, StoreError},
    watch::{Query, list_each},
};
use tokio::sync::Mutex;

/// Once a unit's chunk is this large, it ends at the next clause whose key has a digest that marks an end. An edit then
/// rewrites only its own chunk, and seldom moves the ends of other chunks.
const MIN_CHUNK_BYTES: usize = 256 * 1024;
const MAX_CHUNK_BYTES: usize = 1024 * 1024;
/// The most bytes in one part. It leaves room for base64 in the megabyte that a Secret holds.
const PART_BYTES: usize = 700 * 1024;
/// Larger chunks are written one at a time, as a write takes several times its size in memory. The ledger's pages
/// are smaller.
const SMALL_BYTES: usize = 128 * 1024;

/// The part of a gzipped chunk that one Secret holds.
#[derive(Serialize, Deserialize)]
struct Part {
    parts: usize,
    bytes: ByteString,
}

impl Record for Part {
    const TYPE: &'static str = "spokesync.io/agent-chunk";
    const VERSION: u32 = 1;
}

/// How many Secrets a chunk is stored in.
pub type Parts = usize;

/// What a chunk holds.
pub enum Content {
    /// They are stored as length-delimited `Clause` messages.
    Clauses(Vec<Clause>),
    Json(Vec<u8>),
}

impl Content {
    fn size(&self) -> usize {
        match self {
            Self::Clauses(clauses) => clauses.iter().map(|clause| clause.manifest.json().len()).sum(),
            Self::Json(json) => json.len(),
        }
    }

    fn compress(self) -> io::Result<Vec<u8>> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        match self {
            Self::Clauses(clauses) => {
                for clause in clauses {
                    encoder.write_all(&clause.to_wire().encode_length_delimited_to_vec())?;
                }
            }
            Self::Json(json) => encoder.write_all(&json)?,
        }
        encoder.finish()
    }
}

pub struct Chunks {
    kube: Kube,
    pub namespace: String,
    large_write: Mutex<()>,
}

pub fn name(digest: Digest) -> String {
    format!("spokesync-agent-chunk-{:.32}", digest.to_string())
}

impl Chunks {
    pub fn new(kube: &Kube, namespace: &str) -> Self {
        Self { kube: kube.clone(), namespace: namespace.into(), large_write: Mutex::default() }
    }

    fn part(&self, chunk: &str, number: usize) -> Store {
        Store::new(&self.kube, &self.namespace, &format!("{chunk}-{number}"))
    }

    /// Reads and decompresses a chunk. The error is a `StoreError` only if a retry may succeed.
    pub async fn read(&self, name: &str) -> anyhow::Result<(Vec<u8>, Parts)> {
        let mut compressed = Vec::new();
        let mut parts = 1;
        let mut number = 0;
        while number < parts {
            let part: Part = match self.part(name, number).load().await {
                Err(error @ StoreError::Api(_)) => return Err(error.into()),
                loaded => loaded.ok().flatten().context("a part is missing or damaged")?,
            };
            compressed.extend(part.bytes.0);
            parts = part.parts;
            number += 1;
        }
        Ok((decompress(&compressed)?, parts))
    }

    pub async fn read_clauses(&self, name: &str) -> anyhow::Result<(Vec<Clause>, Parts)> {
        let (bytes, parts) = self.read(name).await?;
        let clauses = decode(&bytes)?;
        ensure!(name_of_clauses(&clauses) == name, "it has been changed");
        Ok((clauses, parts))
    }

    pub async fn write(&self, name: &str, content: Content) -> Result<Parts, StoreError> {
        let _turn = if content.size() > SMALL_BYTES { Some(self.large_write.lock().await) } else { None };
        let compressing = tokio::task::spawn_blocking(move || content.compress()).await;
        let compressed = compressing.map_err(ApiError::unanswered)?.map_err(ApiError::unanswered)?;
        let parts = compressed.chunks(PART_BYTES);
        for (number, bytes) in parts.clone().enumerate() {
            self.part(name, number)
                .overwrite(&Part { parts: parts.len(), bytes: ByteString(bytes.into()) })
                .await?;
        }
        Ok(parts.len())
    }

    pub async fn delete(&self, name: &str, parts: Parts) -> Result<(), ApiError> {
        for number in 0..parts {
            self.part(name, number).delete().await?;
        }
        Ok(())
    }

    /// Lists all stored chunks, whole or not.
    pub async fn list(&self) -> Result<BTreeMap<String, Parts>, ApiError> {
        let query = Query {
            namespace: self.namespace.clone(),
            fields: format!("type={}", Part::TYPE),
            view: View::Metadata,
            ..Query::all(ResourceType::of::<Secret>())
        };
        let mut found = BTreeSet::new();
        list_each(&self.kube, &query, |secret| {
            if let Some((chunk, number)) = secret.name.name.rsplit_once('-')
                && let Ok(number) = number.parse::<u8>()
            {
                found.insert((chunk.to_owned(), number));
            }
        })
        .await?;
        Ok(found.into_iter().map(|(chunk, last)| (chunk, usize::from(last) + 1)).collect())
    }
}

fn decompress(compressed: &[u8]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    GzDecoder::new(compressed).read_to_end(&mut bytes).map(|_| bytes)
}

/// Splits a unit into chunks, each with its name.
pub fn split(unit: &Unit) -> Vec<(String, Vec<Clause>)> {
    let mut chunks = Vec::new();
    let mut open = Vec::new();
    let mut bytes = 0;
    for clause in unit.clauses() {
        bytes += clause.manifest.json().len();
        open.push(clause.clone());
        let is_an_end = || Digest::of(clause.key().to_string()).as_bytes()[0] < 4;
        if bytes >= MAX_CHUNK_BYTES || bytes >= MIN_CHUNK_BYTES && is_an_end() {
            chunks.push(std::mem::take(&mut open));
            bytes = 0;
        }
    }
    if !open.is_empty() {
        chunks.push(open);
    }
    chunks.into_iter().map(|clauses| (name_of_clauses(&clauses), clauses)).collect()
}

fn name_of_clauses(clauses: &[Clause]) -> String {
    let digests: Vec<_> = clauses.iter().map(Clause::digest).collect();
    name(Digest::of_parts(digests.iter().map(Digest::as_bytes)))
}

fn decode(mut bytes: &[u8]) -> anyhow::Result<Vec<Clause>> {
    let mut clauses = Vec::new();
    while !bytes.is_empty() {
        clauses.push(Clause::from_wire(&wire::Clause::decode_length_delimited(&mut bytes)?)?);
    }
    Ok(clauses)
}

#[cfg(test)]
mod tests {
    use spokesync_proto::{GroupKind, Manifest};

    use super::*;

    fn clause(index: usize, content: &str) -> Clause {
        let key = GroupKind::new("", "ConfigMap").object("shop", &index.to_string());
        let manifest =
            Manifest::new(key, "v1", "configmaps", serde_json::json!([index, content.repeat(1000)]));
        Clause { create_only: index == 7, ..Clause::new(manifest) }
    }

    #[test]
    fn a_unit_is_read_back_as_it_was_and_an_edit_rewrites_one_chunk() {
        let mut unit: Unit = (0..3000).map(|index| clause(index, "a")).collect();
        let stored = split(&unit).into_iter().map(|(_, chunk)| Content::Clauses(chunk).compress().unwrap());
        let read = stored.flat_map(|bytes| decode(&decompress(&bytes).unwrap()).unwrap());
        assert_eq!(Unit::from_iter(read), unit);

        let names = |unit: &Unit| BTreeSet::from_iter(split(unit).into_iter().map(|(name, _)| name));
        let before = names(&unit);
        unit.put(clause(1500, "bb"));
        assert_eq!((before.len() > 5, names(&unit).difference(&before).count()), (true, 1));
    }
}
