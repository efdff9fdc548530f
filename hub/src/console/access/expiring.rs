use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use spokesync_proto::Digest;

const MAX_ENTRIES: usize = 100_000;

/// A bounded cache whose entries each last a given time.
pub struct Expiring<V>(Mutex<HashMap<Digest, (V, Instant)>>);

impl<V> Default for Expiring<V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V: Clone> Expiring<V> {
    pub fn get(&self, key: Digest) -> Option<V> {
        let entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.get(&key).filter(|(_, end)| Instant::now() < *end).map(|(value, _)| value.clone())
    }

    pub fn put(&self, key: Digest, value: V, lifetime: Duration) {
        let now = Instant::now();
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if entries.len() == entries.capacity() {
            entries.retain(|_, (_, end)| now < *end);
        }
        if entries.len() >= MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(key, (value, now + lifetime));
    }
}
