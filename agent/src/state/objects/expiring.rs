//! What is remembered of Jobs that their `ttlSecondsAfterFinished` removes.

use spokesync_proto::Digest;

use crate::{object::Live, state::Agent};

/// The digest that is put into `Agent::ran` when the Job with this content has failed.
pub fn failure_of(content: Digest) -> Digest {
    Digest::of_parts([content.as_bytes(), &b"failed"[..]])
}

impl Agent {
    pub(crate) fn note_run(&mut self, content: Digest, has_failed: bool) {
        if self.ran.insert(content) | (has_failed && self.ran.insert(failure_of(content))) {
            self.ledger.review();
        }
    }

    /// Handles the deletion of a Job. A Job that is deleted before it has ended does not count as having run.
    pub(crate) fn job_deleted(&mut self, job: &Live) {
        let Some(content) = job.stamp.filter(|content| self.ran.contains(content)) else { return };
        match job.outcome {
            Some(has_succeeded) => self.note_run(content, !has_succeeded),
            None => {
                self.ran.remove(&content);
                self.ledger.review();
            }
        }
    }
}
