//! What Deliveries, Packages and Facades share: the checks of a spec, and the common form of a Delivery and an instance
//! of a Facade.

mod check;
mod input;
mod stages;

pub use self::{
    check::{check, is_in_cycle, readiness_faults, stages_faults},
    input::{DeliveryInput, DeliveryUpdate, InstanceFields, InstanceTerms, StoredDelivery},
    stages::{chart_of, path_of, source_of, sources_of, values_sources_of},
};
