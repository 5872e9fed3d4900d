//! A map that is split by key, so that threads rarely meet on a lock. One hash of a key finds both
//! its shard and its entry, and is kept so that a growing shard reads no key again.

use hashbrown::HashTable;
use parking_lot::{Mutex, MutexGuard};
use std::hash::Hash;

const COUNT: usize = 64;

pub(crate) struct Shards<K, V, Note = ()> {
    shards: Box<[Padded<Shard<K, V, Note>>]>,
    hasher: ahash::RandomState,
}

/// Keeps neighbouring locks off one cache line.
#[repr(align(128))]
struct Padded<T>(Mutex<T>);

pub(crate) struct Shard<K, V, Note> {
    entries: HashTable<(u64, K, V)>,
    /// What the map's user keeps about the whole shard.
    pub(crate) note: Note,
}

/// One key's place, with its shard locked.
pub(crate) struct Slot<'a, K, V, Note> {
    pub(crate) shard: MutexGuard<'a, Shard<K, V, Note>>,
    key: &'a K,
    hash: u64,
}

impl<K, V, Note: Default> Default for Shards<K, V, Note> {
    fn default() -> Self {
        let empty = |_| Padded(Shard { entries: HashTable::new(), note: Note::default() }.into());
        Self { shards: (0..COUNT).map(empty).collect(), hasher: ahash::RandomState::new() }
    }
}

impl<K: Hash, V, Note> Shards<K, V, Note> {
    pub(crate) fn lock<'a>(&'a self, key: &'a K) -> Slot<'a, K, V, Note> {
        let hash = self.hasher.hash_one(key);
        // The table uses the lowest and the highest bits.
        Slot { shard: self.shards[(hash >> 40) as usize % COUNT].0.lock(), key, hash }
    }

    /// Locks each shard from the `first` on, one at a time.
    pub(crate) fn each_from(
        &self,
        first: usize,
    ) -> impl Iterator<Item = MutexGuard<'_, Shard<K, V, Note>>> {
        self.shards.iter().skip(first).map(|shard| shard.0.lock())
    }
}

impl<K, V, Note> Shard<K, V, Note> {
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.entries.iter_mut().map(|(_, key, value)| (&*key, value))
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&K, &V) -> bool) {
        self.entries.retain(|(_, key, value)| keep(key, value));
    }
}

impl<K: Clone + Eq, V, Note> Slot<'_, K, V, Note> {
    pub(crate) fn get(&mut self) -> Option<&mut V> {
        let found = self.shard.entries.find_mut(self.hash, |(_, key, _)| key == self.key);
        found.map(|(.., value)| value)
    }

    /// Returns the value that was there.
    pub(crate) fn insert(&mut self, value: V) -> Option<V> {
        if let Some(old) = self.get() {
            return Some(std::mem::replace(old, value));
        }
        let entry = (self.hash, self.key.clone(), value);
        self.shard.entries.insert_unique(self.hash, entry, |(hash, ..)| *hash);
        None
    }

    pub(crate) fn remove_if(&mut self, test: impl FnOnce(&V) -> bool) -> Option<V> {
        let found = self.shard.entries.find_entry(self.hash, |(_, key, _)| key == self.key).ok()?;
        test(&found.get().2).then(|| found.remove().0.2)
    }
}
