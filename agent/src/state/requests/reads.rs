//! Reads: questions that the hub asks once. An answer is of use only on the stream on which the question came.

use std::collections::{BTreeSet, VecDeque};

use spokesync_proto::{
    MAX_OPEN_READS,
    wire::{Read, Reading, read::Subject, reading},
};
use spokesync_runtime::identity;

use crate::state::{Agent, model::io::Action};

#[derive(Default)]
pub struct Reads {
    open: BTreeSet<u64>,
    answers: VecDeque<Reading>,
}

impl Reads {
    pub fn record(&mut self, reading: Reading) {
        if self.open.remove(&reading.id) {
            self.answers.push_back(reading);
        }
    }

    pub fn has_news(&self) -> bool {
        !self.answers.is_empty()
    }

    pub fn next_answer(&mut self) -> Option<Reading> {
        self.answers.pop_front()
    }
}

impl Agent {
    pub(crate) fn start_read(&mut self, Read { id, identity: user, subject }: Read) {
        if let Some(Subject::Question(question)) = subject {
            return self.actions.push(Action::Answer(question));
        }
        // The hub repeats a read that it has given up waiting for, so it may exceed its own limit by a little.
        if self.reads.open.len() + self.reads.answers.len() >= 4 * MAX_OPEN_READS {
            return;
        }
        self.reads.open.insert(id);
        let result = match subject {
            Some(Subject::Objects(query)) => {
                return self.actions.push(Action::Read(id, query, identity(&user)));
            }
            Some(Subject::Release(query)) => reading::Result::Release(self.release_state(&query, &user)),
            Some(Subject::Metric(query)) => {
                return self.actions.push(Action::Measure(id, query, identity(&user)));
            }
            Some(Subject::Lookup(lookup)) => {
                return self.actions.push(Action::LookUpOnce(id, lookup, identity(&user)));
            }
            Some(Subject::Question(_)) | None => {
                reading::Result::Failure("this agent is too old to answer that; upgrade it".into())
            }
        };
        self.reads.record(Reading { id, result: Some(result) });
    }
}
