use crate::shards::Shards;
use idem_store::{
    Bytes, Claim, Claimed, Id, IdempotencyStore, Page, Record, State, StoreError, StoreErrorKind,
    Update, async_trait,
};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::time::Instant;

/// A store in this process's memory, for tests and for services of one process that may forget
/// their keys when they restart. Clones share their records.
///
/// When it is full it refuses new keys. It never evicts a record, and it lets every claim
/// complete, so work that is already running can take it past its limit.
#[derive(Clone)]
pub struct MemoryStore(Arc<Inner>);

struct Inner {
    /// Nothing in a shard expires before its note, so a purge can skip it.
    shards: Shards<Id, Box<Entry>, Duration>,
    used_bytes: AtomicUsize,
    max_bytes: usize,
    /// Times are kept as distances from here, which cannot overflow.
    started: Instant,
}

struct Entry {
    record: Record,
    lease_end: Duration,
    expiry: Duration,
}

impl Entry {
    fn new(mut record: Record, now: Duration) -> Self {
        let (lease, value) = match &mut record.state {
            State::Claimed { lease_left, checkpoint, .. } => (*lease_left, checkpoint.as_mut()),
            State::Done(response) => (Duration::ZERO, Some(response)),
        };
        if let Some(value) = value {
            // The caller's buffer may be far larger than the bytes that it holds.
            *value = Bytes::copy_from_slice(value);
        }
        let expiry = now.saturating_add(record.expires_in.unwrap_or_default());
        Self { record, lease_end: now.saturating_add(lease), expiry }
    }

    fn read(&self, now: Duration) -> Option<Record> {
        let mut record = (now < self.expiry).then(|| self.record.clone())?;
        record.expires_in = Some(self.expiry - now);
        if let State::Claimed { lease_left, .. } = &mut record.state {
            *lease_left = self.lease_end.saturating_sub(now);
        }
        Some(record)
    }

    fn bytes(&self, id: &Id) -> usize {
        /// The map's slot and the allocator's headers.
        const OVERHEAD: usize = 96;
        let value = match &self.record.state {
            State::Claimed { checkpoint, .. } => checkpoint.as_ref().map_or(0, Bytes::len),
            State::Done(response) => response.len(),
        };
        OVERHEAD + size_of::<Self>() + id.scope().len() + id.key().len() + value
    }
}

impl MemoryStore {
    /// A store of about 512 MiB at most.
    pub fn new() -> Self {
        Self::with_max_bytes(512 << 20)
    }

    /// A store that refuses new keys once its records take about this much memory.
    pub fn with_max_bytes(max_bytes: usize) -> Self {
        let (shards, used_bytes) = Default::default();
        Self(Arc::new(Inner { shards, used_bytes, max_bytes, started: Instant::now() }))
    }
}

impl Inner {
    fn is_full(&self) -> bool {
        self.used_bytes.load(Relaxed) >= self.max_bytes
    }

    fn resize(&self, before: usize, after: usize) {
        self.used_bytes.fetch_add(after.wrapping_sub(before), Relaxed);
    }

    fn purge(&self, limit: u32) -> u32 {
        let (now, mut purged) = (self.started.elapsed(), 0);
        for mut shard in self.shards.each_from(0).filter(|shard| shard.note <= now) {
            let mut next_expiry = Duration::MAX;
            shard.retain(|id, entry| {
                let keep = now < entry.expiry || purged == limit;
                if keep {
                    next_expiry = next_expiry.min(entry.expiry);
                } else {
                    purged += 1;
                    self.resize(entry.bytes(id), 0);
                }
                keep
            });
            shard.note = next_expiry;
            if purged == limit {
                break;
            }
        }
        purged
    }
}

#[async_trait]
impl IdempotencyStore for MemoryStore {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        let full = self.0.is_full() && self.0.purge(1024) == 0;
        let mut slot = self.0.shards.lock(&claim.id);
        let now = self.0.started.elapsed();
        if let Some(record) = slot.get().and_then(|entry| entry.read(now)) {
            return Ok(Claimed::Found(record));
        }
        if full {
            let message = "the memory store is full; raise its limit or shorten the retention";
            return Err(StoreError::new(StoreErrorKind::Full, message));
        }
        let entry = Box::new(Entry::new(claim.record(), now));
        slot.shard.note = slot.shard.note.min(entry.expiry);
        let after = entry.bytes(&claim.id);
        let expired = slot.insert(entry);
        self.0.resize(expired.map_or(0, |entry| entry.bytes(&claim.id)), after);
        Ok(Claimed::Won(()))
    }

    async fn get(&self, id: &Id) -> Result<Option<Record>, StoreError> {
        Ok(self.0.shards.lock(id).get().and_then(|entry| entry.read(self.0.started.elapsed())))
    }

    async fn update(&self, update: &Update) -> Result<bool, StoreError> {
        let Update { id, condition, change, .. } = update;
        let mut slot = self.0.shards.lock(id);
        let now = self.0.started.elapsed();
        let Some(entry) = slot.get() else { return Ok(false) };
        let Some(claim) = entry.read(now).filter(|record| condition.admits(record)) else {
            return Ok(false);
        };
        let before = entry.bytes(id);
        if let Some(record) = change.applied_to(claim) {
            **entry = Entry::new(record, now);
            self.0.resize(before, entry.bytes(id));
            let expiry = entry.expiry;
            slot.shard.note = slot.shard.note.min(expiry);
        } else {
            slot.remove_if(|_| true);
            self.0.resize(before, 0);
        }
        Ok(true)
    }

    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        Ok(self.0.purge(limit))
    }

    /// A page is a run of whole shards.
    async fn claims(&self, after: Option<&str>, limit: u32) -> Result<Page, StoreError> {
        let first = after.map_or(Ok(0), str::parse).map_err(|_| {
            StoreError::new(StoreErrorKind::Misconfigured, "the cursor is not this store's")
        })?;
        let (now, mut page) = (self.0.started.elapsed(), Page::default());
        for (index, mut shard) in self.0.shards.each_from(first).enumerate() {
            let claims = (shard.iter_mut())
                .filter(|(_, entry)| matches!(entry.record.state, State::Claimed { .. }))
                .filter_map(|(id, entry)| Some((id.clone(), entry.read(now)?)));
            page.claims.extend(claims);
            if page.claims.len() >= limit as usize {
                page.next = Some((first + index + 1).to_string());
                break;
            }
        }
        Ok(page)
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("used_bytes", &self.0.used_bytes)
            .field("max_bytes", &self.0.max_bytes)
            .finish()
    }
}
