//! What the hub, agents and the command line agree on for looking into clusters.

use std::time::Duration;

use crate::wire::{Question, question::Subject};

/// The ALPN protocol of a connection that serves `Inspect`. It is HTTP/2 under another name.
pub const ALPN: &[u8] = b"spokesync-inspect";
/// The header in which an agent says which question it has come for.
pub const QUESTION_HEADER: &str = "question";
/// The most questions that the hub has open with one agent.
pub const MAX_OPEN_QUESTIONS: usize = 128;
/// The size limit of a question, which only a dry run comes near.
pub const MAX_QUESTION_BYTES: usize = 64 << 20;
/// The size limit of a request for a preview, and of its result.
pub const MAX_PREVIEW_BYTES: usize = 64 << 20;
/// The size limit of one item of an answer.
pub const MAX_ITEM_BYTES: usize = 8 << 20;
/// How long a question that follows may stay open.
pub const LONGEST_FOLLOW: Duration = Duration::from_hours(1);
/// How long any other question may.
const LONGEST_READ: Duration = Duration::from_mins(5);

impl Question {
    pub fn follows(&self) -> bool {
        match &self.subject {
            Some(Subject::Objects(objects)) => objects.follow,
            Some(Subject::Logs(logs)) => logs.follow,
            _ => false,
        }
    }

    /// What a log calls the question.
    pub fn summary(&self) -> String {
        match &self.subject {
            Some(Subject::Objects(it)) => {
                format!("get {} {} -n {}", it.types.join(","), it.names.join(" "), it.namespace)
            }
            Some(Subject::Logs(it)) => format!("logs {}/{} -n {}", it.r#type, it.name, it.namespace),
            Some(Subject::Tree(owner) | Subject::Runs(owner)) => format!("about {owner}"),
            Some(Subject::DryRun(_)) => "dry run".into(),
            Some(Subject::Removals(_)) => "held deletions".into(),
            None => String::new(),
        }
    }

    pub fn time_limit(&self) -> Duration {
        if self.follows() { LONGEST_FOLLOW } else { LONGEST_READ }
    }
}
