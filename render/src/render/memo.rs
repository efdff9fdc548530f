use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
};

use spokesync_proto::Digest;
use tokio::sync::OnceCell;

const MAX_ENTRIES: usize = 256;
const MAX_BYTES: usize = 16 << 20;

/// A cache of recent results, each with its size. Callers with the same key wait for the first caller's result.
pub struct Memo<T>(Mutex<VecDeque<(Digest, Cell<T>)>>);

type Cell<T> = Arc<OnceCell<(Arc<T>, usize)>>;

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Memo<T> {
    /// Returns the cached result for `key`, or else runs `make`, which gives a result and its size. An error is not
    /// cached.
    pub async fn get(
        &self,
        key: Digest,
        make: impl Future<Output = anyhow::Result<(T, usize)>>,
    ) -> anyhow::Result<Arc<T>> {
        let make = || async { make.await.map(|(value, bytes)| (Arc::new(value), bytes)) };
        Ok(self.cell(key).get_or_try_init(make).await?.0.clone())
    }

    fn cell(&self, key: Digest) -> Cell<T> {
        let mut newest_first = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = newest_first
            .iter()
            .position(|(other, _)| *other == key)
            .and_then(|index| newest_first.remove(index));
        let cell = found.map(|(_, cell)| cell).unwrap_or_default();
        let mut bytes = 0;
        newest_first.truncate(MAX_ENTRIES - 1);
        newest_first.retain(|(_, cell)| {
            bytes += cell.get().map_or(0, |(_, bytes)| *bytes);
            bytes <= MAX_BYTES
        });
        newest_first.push_front((key, cell.clone()));
        cell
    }
}
