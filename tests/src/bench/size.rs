//! Each size and pause of the benchmark has a second value, for a tiny run that only shows that a part works.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_TINY: AtomicBool = AtomicBool::new(false);

pub fn make_tiny() {
    IS_TINY.store(true, Ordering::Relaxed);
}

pub struct Size<T> {
    full: T,
    tiny: T,
}

impl<T: Copy> Size<T> {
    pub const fn new(full: T, tiny: T) -> Self {
        Self { full, tiny }
    }

    pub fn get(&self) -> T {
        if IS_TINY.load(Ordering::Relaxed) { self.tiny } else { self.full }
    }
}
