//! The second connection to the hub, on which questions are answered. It is opened for the first question, so that it
//! costs nothing while nobody looks, and a stalled reader takes no room from the stream.

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use rustls::ClientConfig;
use spokesync_proto::{
    HubAddress,
    chunks::{self, Assembler, MAX_CHUNK_BYTES},
    inspect::{ALPN, MAX_QUESTION_BYTES, QUESTION_HEADER},
    wire::{self, Chunk, Question, inspect_client::InspectClient, item::Item},
};
use spokesync_runtime::abbreviate;
use tokio::{
    sync::{Mutex, mpsc},
    time::timeout,
};
use tonic::{Code, Request, Status, Streaming, transport::Channel};

use super::dial::{connect_to_any, speaking};

/// How many items may wait for room on the connection. Each can be an object of a megabyte.
const WAITING_ITEMS: usize = 8;
const CALL_DEADLINE: Duration = Duration::from_secs(5);
const QUESTION_DEADLINE: Duration = Duration::from_mins(2);

pub struct SecondLink {
    hub: HubAddress,
    tls: Arc<ClientConfig>,
    /// Each open call has a clone.
    client: Mutex<Option<Arc<InspectClient<Channel>>>>,
}

/// Where an answer goes. Sending waits while the reader is behind.
pub struct Items(mpsc::Sender<wire::Item>);

struct Call {
    items: Items,
    inbound: Streaming<Chunk>,
    _client: Arc<InspectClient<Channel>>,
}

impl Items {
    pub async fn send(&self, item: Item) {
        // Once the call has ended, `serve` is about to drop the answer.
        if self.0.send(wire::Item { item: Some(item) }).await.is_err() {
            pending().await
        }
    }
}

impl SecondLink {
    pub(super) fn new(hub: HubAddress, tls: Arc<ClientConfig>) -> Self {
        Self { hub, tls, client: Mutex::default() }
    }

    /// The address at which the agent has reached the hub.
    pub fn hub(&self) -> &HubAddress {
        &self.hub
    }

    /// Closes the connection, unless a call is using it.
    pub fn hang_up(&self) {
        if let Ok(mut client) = self.client.try_lock() {
            client.take_if(|client| Arc::strong_count(client) == 1);
        }
    }

    /// Fetches the question with this ID, and runs `answer` for as long as the hub wants it. An error of `answer` goes to
    /// the hub, and the error that is returned is about the connection.
    pub async fn serve(
        &self,
        id: u64,
        answer: impl AsyncFnOnce(Question, &Items) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut call = self.call(id).await?;
        let question = timeout(QUESTION_DEADLINE, read_question(&mut call.inbound)).await??;
        let is_one_of_many = question.is_one_of_many;
        let Call { items, mut inbound, _client } = call;
        // The hub ends the call in time too. This limit is for a connection that has died unnoticed.
        let time_limit = question.time_limit() + CALL_DEADLINE;
        let work = async move {
            let last = match answer(question, &items).await {
                Ok(()) => Item::End(true),
                Err(error) => Item::Failure(abbreviate(&format!("{error:#}"), 1000)),
            };
            items.send(last).await;
            drop(items);
            pending().await
        };
        tokio::select! {
            () = work => {}
            _ = timeout(time_limit, inbound.message()) => {}
        }
        drop(_client);
        if is_one_of_many {
            self.hang_up();
        }
        Ok(())
    }

    /// Makes the call on the open connection, or on a new one if that has broken.
    async fn call(&self, id: u64) -> anyhow::Result<Call> {
        let client = self.client().await?;
        match call_on(client.clone(), id).await {
            Err(status) if status.code() != Code::NotFound => {
                self.client.lock().await.take_if(|open| Arc::ptr_eq(open, &client));
                Ok(call_on(self.client().await?, id).await?)
            }
            result => Ok(result?),
        }
    }

    async fn client(&self) -> anyhow::Result<Arc<InspectClient<Channel>>> {
        let mut open = self.client.lock().await;
        if let Some(client) = &*open {
            return Ok(client.clone());
        }
        let (channel, _) = connect_to_any(std::slice::from_ref(&self.hub), speaking(&self.tls, ALPN)).await?;
        Ok(open.insert(InspectClient::new(channel).max_decoding_message_size(MAX_CHUNK_BYTES).into()).clone())
    }
}

async fn call_on(client: Arc<InspectClient<Channel>>, id: u64) -> Result<Call, Status> {
    let (items, mut waiting) = mpsc::channel(WAITING_ITEMS);
    let batches = stream::poll_fn(move |context| waiting.poll_recv(context)).ready_chunks(WAITING_ITEMS);
    let mut request = Request::new(batches.flat_map(|items| stream::iter(chunks::of(&items))));
    request.metadata_mut().insert(QUESTION_HEADER, id.into());
    let response = timeout(CALL_DEADLINE, InspectClient::clone(&client).serve(request)).await;
    let inbound = response.map_err(|_| Status::deadline_exceeded("the hub does not answer"))??.into_inner();
    Ok(Call { items: Items(items), inbound, _client: client })
}

async fn read_question(inbound: &mut Streaming<Chunk>) -> anyhow::Result<Question> {
    let mut assembler = Assembler::new(MAX_QUESTION_BYTES);
    while let Some(chunk) = inbound.message().await? {
        assembler.push(&chunk.data);
        if let Some(question) = assembler.pop().context("cannot read the question")? {
            return Ok(question);
        }
    }
    bail!("the hub has withdrawn the question")
}
