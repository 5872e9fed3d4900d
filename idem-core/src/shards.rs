use parking_lot::{Mutex, MutexGuard};
use std::hash::Hash;

const COUNT: usize = 64;

/// State that is split by key, so that threads rarely meet on a lock.
pub(crate) struct Shards<T> {
    shards: Box<[Padded<T>]>,
    hasher: ahash::RandomState,
}

/// Keeps neighbouring locks off one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(Mutex<T>);

impl<T: Default> Default for Shards<T> {
    fn default() -> Self {
        let shards = (0..COUNT).map(|_| Padded::default()).collect();
        Self { shards, hasher: ahash::RandomState::new() }
    }
}

impl<T> Shards<T> {
    pub(crate) fn lock(&self, key: &impl Hash) -> MutexGuard<'_, T> {
        self.shards[self.hasher.hash_one(key) as usize % COUNT].0.lock()
    }

    /// Locks each shard from the `first` on, one at a time.
    pub(crate) fn each_from(&self, first: usize) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.shards.iter().skip(first).map(|shard| shard.0.lock())
    }
}
