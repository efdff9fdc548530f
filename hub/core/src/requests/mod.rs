//! Short-lived objects by which users ask something of the hub: Approvals, Inspections and SignIns.

mod approvals;
mod inspections;
mod sign_ins;
mod table;

pub use self::{
    approvals::Approvals,
    inspections::{Inspections, Reach, Target},
    sign_ins::SignIns,
};
