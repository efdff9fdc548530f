//! What the hub asks of the cluster besides units: lookups, reads, dry runs, and the inventory of an owner.

pub mod dry_runs;
pub mod inventory;
pub mod lookups;
pub mod prospects;
pub mod reads;
