//! Short-lived objects by which users ask something of the hub: Approvals and Inspections.

mod approvals;
mod inspections;
mod table;

pub use self::{
    approvals::Approvals,
    inspections::{Inspections, Reach, Target},
};
