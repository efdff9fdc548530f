//! Work on users' expressions. The core hands it out as jobs, which the shell runs on threads of their own.

use crate::{
    feedback::combine::{CombineDone, CombineJob},
    policies::customize::{CustomizeDone, CustomizeJob},
};

pub enum Job {
    Customize(CustomizeJob),
    Combine(CombineJob),
}

pub enum Done {
    Customized(CustomizeDone),
    Combined(CombineDone),
}

impl Job {
    /// Needs a stack of `STACK_BYTES`.
    pub fn run(self) -> Done {
        match self {
            Self::Customize(job) => Done::Customized(job.run()),
            Self::Combine(job) => Done::Combined(job.run()),
        }
    }

    /// It only works out a CombinedStatus, and so bears on no content and no error.
    pub fn only_collects(&self) -> bool {
        matches!(self, Self::Combine(CombineJob::Evaluate { .. }))
    }
}
