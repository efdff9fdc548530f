//! Questions to the core's read-only view, and the share of the engine's time that they get.

use std::time::Instant;

use spokesync_hub_core::view::View;
use tokio::sync::{mpsc, oneshot};

/// The most questions that can be queued. A full queue slows the callers.
const WAITING_QUESTIONS: usize = 16;
/// After each question, the engine pauses questions for this many times as long as that question took. So questions
/// take at most a fifth of the engine's time, however many are asked.
const REST_FACTOR: u32 = 4;

pub type Question = Box<dyn FnOnce(View<'_>) + Send>;

#[derive(Clone)]
pub struct Asker(mpsc::Sender<Question>);

pub struct Questions {
    waiting: mpsc::Receiver<Question>,
    rests_until: Instant,
}

pub fn channel() -> (Asker, Questions) {
    let (sender, waiting) = mpsc::channel(WAITING_QUESTIONS);
    (Asker(sender), Questions { waiting, rests_until: Instant::now() })
}

impl Asker {
    /// Runs `question` in the engine's task. Returns `None` if the hub is shutting down.
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(View<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        let question: Question = Box::new(move |view| {
            // Skip the question if its caller has stopped waiting.
            if !reply.is_closed() {
                drop(reply.send(question(view)));
            }
        });
        self.0.send(question).await.ok()?;
        answer.await.ok()
    }
}

impl Questions {
    /// Waits for the next question that may be answered. It is cancel-safe: dropping the future loses no question.
    pub async fn next(&mut self) -> Option<Question> {
        if Instant::now() < self.rests_until {
            tokio::time::sleep_until(self.rests_until.into()).await;
        }
        self.waiting.recv().await
    }

    pub fn answer(&mut self, question: Question, view: View<'_>) {
        let began = Instant::now();
        question(view);
        self.rests_until = Instant::now() + began.elapsed() * REST_FACTOR;
    }
}
