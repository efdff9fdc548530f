//! When the hub writes to its API server: the one queue of writes, its numbers, and a rate limit.

mod pace;
mod rate_limit;
mod writes;

pub use self::{
    pace::{DEBOUNCE, DELIVERY_PATIENCE, Size, Urgency},
    rate_limit::RateLimit,
    writes::{Due, WriteQueue},
};
