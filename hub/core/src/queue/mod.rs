//! When work is done: the work queue, the queue of writes that is built on it, and a rate limit.

mod lanes;
mod pace;
mod rate_limit;
mod work;
mod writes;

pub use self::{
    lanes::Lanes,
    pace::{DEBOUNCE, DELIVERY_PATIENCE, Size, Urgency},
    rate_limit::RateLimit,
    work::WorkQueue,
    writes::{Due, WriteQueue},
};
