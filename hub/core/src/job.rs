//! Work on users' expressions. The core hands it out as jobs, which the shell runs on threads of their own.

use crate::{
    feedback::combine::{CombineDone, CombineJob},
    model::RevisionId,
    policies::customize::{CustomizeDone, CustomizeJob},
};

pub enum Job {
    /// Customizes an object as it is now, or as it was in this revision.
    Customize(Option<RevisionId>, CustomizeJob),
    Combine(CombineJob),
}

pub enum Done {
    Customized(Option<RevisionId>, CustomizeDone),
    Combined(CombineDone),
}

impl Job {
    /// Runs the job. The calling thread needs a stack of `STACK_BYTES`.
    pub fn run(self) -> Done {
        match self {
            Self::Customize(revision, job) => Done::Customized(revision, job.run()),
            Self::Combine(job) => Done::Combined(job.run()),
        }
    }

    /// Whether the job only computes a CombinedStatus, and so affects no delivered content and no error.
    pub fn only_collects(&self) -> bool {
        matches!(self, Self::Combine(CombineJob::Evaluate { .. }))
    }
}
