//! The reads that renders have requested from one cluster's stream, which are tracked until the agent answers them.

use std::collections::HashMap;

use spokesync_proto::{
    MAX_OPEN_READS,
    wire::{Read, Reading, reading},
};
use spokesync_render::render::Inquiry;
use tokio::sync::{mpsc, oneshot};

pub struct Reads {
    inquiries: mpsc::Receiver<Inquiry>,
    open: HashMap<u64, oneshot::Sender<reading::Result>>,
}

impl Reads {
    pub fn new(inquiries: mpsc::Receiver<Inquiry>) -> Self {
        Self { inquiries, open: HashMap::new() }
    }

    /// The next read to send to the agent. Returns `None` while too many reads are open, or once the engine has dropped
    /// this stream.
    pub async fn next(&mut self) -> Option<Read> {
        self.open.retain(|_, reply| !reply.is_closed());
        if self.open.len() >= MAX_OPEN_READS {
            return None;
        }
        let (read, reply) = self.inquiries.recv().await?;
        // The ID is random because the agent may still answer a read of an earlier stream, and that answer must not be
        // mistaken for the answer to this read.
        let id = fastrand::u64(..);
        self.open.insert(id, reply);
        Some(Read { id, ..*read })
    }

    pub fn answer(&mut self, Reading { id, result }: Reading) {
        if let Some((reply, result)) = self.open.remove(&id).zip(result) {
            let _ = reply.send(result);
        }
    }
}
