//! What the hub asks of the cluster besides units: lookups, reads and dry runs.

pub mod dry_runs;
pub mod lookups;
pub mod reads;
