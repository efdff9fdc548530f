//! Brings a question to one agent, and its answer back. The answer passes through in chunks, unread.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, stream};
use prost::Message;
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{queue::RateLimit, requests::Target};
use spokesync_proto::{
    chunks::{self, Assembler},
    inspect::{MAX_ITEM_BYTES, MAX_QUESTION_BYTES},
    tls::ClusterCertificate,
    wire::{self, Chunk, Question, item::Item, question, read},
};
use spokesync_runtime::abbreviate;
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};
use tonic::Streaming;

use super::quotas::{Quotas, Share};
use crate::{metrics::METRICS, shell::EngineHandle};

/// How long an agent may take to come for a question.
const FETCH_DEADLINE: Duration = Duration::from_secs(15);
/// The size limit of an answer that does not follow.
const MAX_ANSWER_BYTES: usize = 256 << 20;
/// The limits of an answer that the hub reads itself.
const MAX_WHOLE_BYTES: usize = 16 << 20;
const MAX_WHOLE_ITEMS: usize = 100_000;
/// `CHUNK_COST` and `BYTE_COST` limit the logs from one cluster to 5,000 chunks and 4 MB a second, and its other answers
/// to as much again. That also limits what the agent spends on them.
const CHUNK_COST: Duration = Duration::from_micros(200);
const BYTE_COST: Duration = Duration::from_nanos(250);
const BURST: Duration = Duration::from_secs(1);

pub struct Relay {
    engine: EngineHandle,
    /// The questions that their agents have yet to fetch.
    waiting: Mutex<HashMap<u64, Waiting>>,
    quotas: Quotas,
    /// The rate limits of each cluster, for its logs and for the rest.
    paces: Mutex<HashMap<(ClusterName, bool), RateLimit>>,
}

struct Waiting {
    cluster: ClusterName,
    join_id: Option<String>,
    question: Bytes,
    fetched: oneshot::Sender<Call>,
}

/// An agent's call. Dropping it tells the agent to stop.
struct Call {
    chunks: Streaming<Chunk>,
    _wanted: oneshot::Sender<Infallible>,
}

pub struct Answer<'a> {
    relay: &'a Relay,
    call: Call,
    pace: (ClusterName, bool),
    /// How many more bytes may come.
    room: usize,
    _share: Share,
}

/// Takes a question out of `Relay::waiting` when nobody waits for its answer any more.
struct Awaited<'a>(&'a Relay, u64);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        lock(&self.0.waiting).remove(&self.1);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Relay {
    pub fn new(engine: EngineHandle) -> Self {
        Self { engine, waiting: Mutex::default(), quotas: Quotas::default(), paces: Mutex::default() }
    }

    pub fn engine(&self) -> &EngineHandle {
        &self.engine
    }

    /// Puts a question to one cluster. `tenant` is the namespace of the asker, unless that is the hub's. The error says
    /// why there is no answer.
    pub async fn ask(
        &self,
        tenant: Option<&str>,
        (cluster, target): (&ClusterName, &Target),
        question: Question,
    ) -> Result<Answer<'_>, String> {
        if let Some(obstacle) = target.obstacle {
            return Err(obstacle.into());
        }
        if question.encoded_len() > MAX_QUESTION_BYTES {
            return Err(format!("the question is larger than {} MiB", MAX_QUESTION_BYTES >> 20));
        }
        let Some(share) = self.quotas.take(tenant, cluster) else {
            METRICS.limited.with_label_values(&["questions"]).inc();
            return Err("too many reads are open; try again when some have ended".into());
        };
        let pace = (cluster.clone(), matches!(question.subject, Some(question::Subject::Logs(_))));
        let room = if question.follows() { usize::MAX } else { MAX_ANSWER_BYTES };
        let question =
            Question { identity: target.identity.clone(), ..question }.encode_length_delimited_to_vec();
        let (fetched, call) = oneshot::channel();
        let awaited = Awaited(self, fastrand::u64(..));
        let join_id = target.join_id.clone();
        let waiting = Waiting { cluster: cluster.clone(), join_id, question: question.into(), fetched };
        lock(&self.waiting).insert(awaited.1, waiting);
        let fetch = async {
            let is_told =
                self.engine.reader(cluster.clone()).await.tell(read::Subject::Question(awaited.1)).await;
            if is_told { call.await.ok() } else { None }
        };
        match timeout(FETCH_DEADLINE, fetch).await {
            Ok(Some(call)) => Ok(Answer { relay: self, call, pace, room, _share: share }),
            Ok(None) => Err("it is not connected".into()),
            Err(_) => {
                Err("its agent has not opened a second connection in time; the agent's log may say why"
                    .into())
            }
        }
    }

    /// Takes an agent's call for a question. Returns the chunks of the question, which stay open for as long as the answer
    /// is wanted. Returns `None` if no such question waits for this cluster.
    pub fn serve(
        &self,
        certificate: &ClusterCertificate,
        id: u64,
        chunks: Streaming<Chunk>,
    ) -> Option<impl Stream<Item = Chunk> + use<>> {
        let mut waiting = lock(&self.waiting);
        let Waiting { cluster, join_id, .. } = waiting.get(&id)?;
        if cluster.as_str() != certificate.cluster || join_id.as_ref() != Some(&certificate.join_id) {
            return None;
        }
        let Waiting { question, fetched, .. } = waiting.remove(&id)?;
        let (wanted, unwanted) = oneshot::channel();
        fetched.send(Call { chunks, _wanted: wanted }).ok()?;
        let the_end = unwanted.into_stream().filter_map(async |_| None);
        Some(stream::iter(chunks::split(question)).chain(the_end))
    }

    /// Counts a chunk against a cluster's rate limit, and returns how long its reader must pause.
    fn incur(&self, pace: &(ClusterName, bool), bytes: usize) -> Duration {
        let now = Instant::now();
        let mut paces = lock(&self.paces);
        if paces.len() == paces.capacity() {
            paces.retain(|_, limit| !limit.is_paid(now));
        }
        let limit = paces.entry(pace.clone()).or_insert_with(|| RateLimit::new(BURST, now));
        limit.incur(CHUNK_COST + BYTE_COST * bytes as u32, now);
        limit.delay(now)
    }
}

impl Answer<'_> {
    /// The next chunk. When there is none, the error says why, for the case that the answer was not complete.
    pub async fn next(&mut self) -> Result<Bytes, String> {
        let chunk = self.call.chunks.message().await.map_err(|_| "the connection to its agent broke")?;
        let Chunk { data } = chunk.ok_or("its agent has stopped answering")?;
        let too_large = || format!("the answer is larger than {} MiB; ask for less", MAX_ANSWER_BYTES >> 20);
        self.room = self.room.checked_sub(data.len()).ok_or_else(too_large)?;
        let pause = self.relay.incur(&self.pace, data.len());
        if !pause.is_zero() {
            sleep(pause).await;
        }
        Ok(data)
    }

    /// Reads the answer to its end. Returns its items, and its size in bytes.
    pub async fn whole(mut self) -> Result<(Vec<Item>, usize), String> {
        let mut assembler = Assembler::new(MAX_ITEM_BYTES);
        let (mut items, mut bytes) = (Vec::new(), 0);
        while bytes <= MAX_WHOLE_BYTES && items.len() <= MAX_WHOLE_ITEMS {
            match assembler.pop::<wire::Item>().map_err(|error| error.to_string())?.map(|it| it.item) {
                Some(Some(Item::End(_))) => return Ok((items, bytes)),
                Some(Some(Item::Failure(reason))) => return Err(abbreviate(&reason, 1000)),
                Some(item) => items.extend(item),
                None => {
                    let data = self.next().await?;
                    bytes += data.len();
                    assembler.push(&data);
                }
            }
        }
        Err(format!("its answer is larger than {} MiB or {MAX_WHOLE_ITEMS} items", MAX_WHOLE_BYTES >> 20))
    }
}
