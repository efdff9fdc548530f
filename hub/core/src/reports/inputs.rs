use crate::{
    assignments::Assignments, deletions::Deletions, deliveries::Deliveries, enrolment::Enrolments,
    facades::Facades, placement::Fleet, policies::Policies, sources::Sources,
};

/// The parts that reports are derived from, which are nearly all.
#[derive(Clone, Copy)]
pub struct ReportInputs<'a> {
    pub fleet: Fleet<'a>,
    pub sources: &'a Sources,
    pub facades: &'a Facades,
    pub policies: &'a Policies,
    pub deliveries: &'a Deliveries,
    pub assignments: Assignments<'a>,
    pub deletions: &'a Deletions,
    pub enrolments: &'a Enrolments,
}
