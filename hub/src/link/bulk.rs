//! Limits how many large batches are in flight, by making them take turns. If they were sent to a whole fleet at once,
//! they would all sit in socket buffers and all arrive late, with the heartbeats stuck behind them.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, oneshot},
    task::JoinSet,
    time::sleep,
};

/// A batch up to this size, such as most edits, needs no turn.
const SMALL_BYTES: usize = 16 * 1024;
const BYTES_IN_FLIGHT: usize = 32 * 1024 * 1024;
/// The most that one batch counts towards `BYTES_IN_FLIGHT`. A larger batch is held back by its own connection's flow
/// control.
const LARGEST_SHARE: usize = 256 * 1024;
/// A turn ends after this at the latest, so that slow agents cannot keep the others waiting.
const LONGEST_TURN: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Bulk(Arc<Semaphore>);

impl Default for Bulk {
    fn default() -> Self {
        Self(Semaphore::new(BYTES_IN_FLIGHT).into())
    }
}

/// One batch's place in the queue, which then becomes its turn to be sent. Dropping it gives up the place or the turn.
#[derive(Default)]
pub struct Turn {
    /// Signals the start of the turn. It is `None` once the turn has begun.
    awaited: Option<oneshot::Receiver<()>>,
    /// The task that holds the turn's share of the semaphore. It is a separate task because a stuck stream is not
    /// polled, and so could not end its own turn.
    _holder: JoinSet<()>,
}

impl Bulk {
    pub fn needs_turn(bytes: usize) -> bool {
        bytes > SMALL_BYTES
    }

    pub fn turn(&self, bytes: usize) -> Turn {
        let room = self.0.clone();
        let (begin, awaited) = oneshot::channel();
        let mut holder = JoinSet::new();
        holder.spawn(async move {
            let _share = room.acquire_many(bytes.min(LARGEST_SHARE) as u32).await;
            let _ = begin.send(());
            sleep(LONGEST_TURN).await;
        });
        Turn { awaited: Some(awaited), _holder: holder }
    }
}

impl Turn {
    pub fn is_awaited(&self) -> bool {
        self.awaited.is_some()
    }

    pub async fn begin(&mut self) {
        if let Some(awaited) = &mut self.awaited {
            let _ = awaited.await;
            self.awaited = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_large_batch_waits_until_another_is_answered_or_has_had_its_time() {
        let bulk = Bulk::default();
        let start = Instant::now();
        let mut stuck = Vec::new();
        let take = async |bytes| {
            let mut turn = if Bulk::needs_turn(bytes) { bulk.turn(bytes) } else { Turn::default() };
            turn.begin().await;
            turn
        };
        for _ in 0..BYTES_IN_FLIGHT / LARGEST_SHARE {
            stuck.push(take(usize::MAX).await);
        }
        take(SMALL_BYTES).await;
        stuck.pop();
        stuck.push(take(LARGEST_SHARE).await);
        assert_eq!(start.elapsed(), Duration::ZERO);
        take(SMALL_BYTES + 1).await;
        assert_eq!(start.elapsed(), LONGEST_TURN);
    }
}
