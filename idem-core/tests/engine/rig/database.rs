//! A transactional database in memory, with row locks and one table of the application's writes.

use idem_core::{Change, Claim, Claimed, Id, Page, Record, State, Update};
use parking_lot::Mutex;
use std::{collections::BTreeMap, mem::take, sync::Arc, time::Duration};
use tokio::{
    sync::{Mutex as RowLock, OwnedMutexGuard},
    time::{Instant, timeout},
};

#[derive(Clone, Default)]
pub struct Database(Arc<Mutex<Tables>>);

#[derive(Default)]
struct Tables {
    rows: BTreeMap<Id, Row>,
    locks: BTreeMap<Id, Arc<RowLock<()>>>,
    writes: Vec<String>,
}

#[derive(Clone)]
struct Row {
    record: Record,
    lease_end: Instant,
    expiry: Instant,
}

impl Row {
    fn new(record: Record, lease: Duration, retention: Duration) -> Self {
        let lease_end = Instant::now() + lease;
        Self { record, lease_end, expiry: lease_end + retention }
    }

    fn read(&self) -> Option<Record> {
        let now = Instant::now();
        let mut record = (now < self.expiry).then(|| self.record.clone())?;
        record.expires_in = Some(self.expiry - now);
        if let State::Claimed { lease_left, .. } = &mut record.state {
            *lease_left = self.lease_end - now;
        }
        Some(record)
    }
}

impl Database {
    pub fn begin(&self) -> Connection {
        Connection { database: self.clone(), locked: BTreeMap::new(), writes: Vec::new() }
    }

    pub fn record(&self, id: &Id) -> Option<Record> {
        self.0.lock().rows.get(id)?.read()
    }

    /// The application's committed writes.
    pub fn writes(&self) -> Vec<String> {
        self.0.lock().writes.clone()
    }

    /// Expired rows count.
    pub fn rows(&self) -> usize {
        self.0.lock().rows.len()
    }

    pub fn locked_rows(&self) -> usize {
        self.0.lock().locks.values().filter(|lock| lock.try_lock().is_err()).count()
    }

    pub async fn claim(self, claim: Claim) -> Claimed {
        let mut connection = self.begin();
        let claimed = connection.claim(&claim, Duration::ZERO).await;
        connection.commit();
        claimed
    }

    pub async fn update(self, update: Update) -> bool {
        let mut connection = self.begin();
        let applied = connection.update(&update).await;
        connection.commit();
        applied
    }

    pub fn purge(&self, limit: u32) -> u32 {
        let rows = &mut self.0.lock().rows;
        rows.extract_if(.., |_, row| row.read().is_none()).take(limit as usize).count() as u32
    }

    pub fn claims(&self, after: Option<&str>, limit: u32) -> Page {
        let after = after.map(|it| it.split_once(' ').unwrap());
        let after = after.map(|(scope, key)| Id::from_stored(scope, key).unwrap());
        let claims: Vec<_> = (self.0.lock().rows.iter())
            .filter(|(id, _)| Some(*id) > after.as_ref())
            .filter_map(|(id, row)| Some((id.clone(), row.read()?)))
            .filter(|(_, record)| matches!(record.state, State::Claimed { .. }))
            .take(limit as usize)
            .collect();
        let last = claims.get(limit as usize - 1);
        Page { next: last.map(|(id, _)| format!("{} {}", id.scope(), id.key())), claims }
    }
}

/// An open transaction. Dropping it rolls it back.
pub struct Connection {
    database: Database,
    locked: BTreeMap<Id, (Option<Row>, OwnedMutexGuard<()>)>,
    writes: Vec<String>,
}

impl Connection {
    pub fn write(&mut self, row: impl Into<String>) {
        self.writes.push(row.into());
    }

    pub fn undo(&mut self) {
        self.writes.clear();
    }

    /// Rolls back behind the caller's back and stays usable, as MySQL does after a deadlock.
    pub fn deadlock(&mut self) {
        *self = self.database.begin();
    }

    pub fn commit(&mut self) {
        let mut tables = self.database.0.lock();
        tables.writes.append(&mut self.writes);
        for (id, (row, _lock)) in take(&mut self.locked) {
            match row {
                Some(row) => tables.rows.insert(id, row),
                None => tables.rows.remove(&id),
            };
        }
    }

    async fn lock(&mut self, id: &Id) -> &mut Option<Row> {
        if !self.locked.contains_key(id) {
            let lock = self.database.0.lock().locks.entry(id.clone()).or_default().clone();
            let guard = lock.lock_owned().await;
            let row = self.database.0.lock().rows.get(id).cloned();
            self.locked.insert(id.clone(), (row, guard));
        }
        &mut self.locked.get_mut(id).unwrap().0
    }

    pub fn get(&self, id: &Id) -> Option<Record> {
        match self.locked.get(id) {
            Some((row, _)) => row.as_ref()?.read(),
            None => self.database.record(id),
        }
    }

    pub async fn claim(&mut self, claim: &Claim, wait: Duration) -> Claimed {
        let row = if wait.is_zero() {
            futures_util::FutureExt::now_or_never(self.lock(&claim.id))
        } else {
            timeout(wait, self.lock(&claim.id)).await.ok()
        };
        let Some(row) = row else { return Claimed::Busy };
        if let Some(record) = row.as_ref().and_then(Row::read) {
            return Claimed::Found(record);
        }
        *row = Some(Row::new(claim.record(), claim.lease, claim.retention));
        Claimed::Won(())
    }

    pub async fn update(&mut self, update: &Update) -> bool {
        let row = self.lock(&update.id).await;
        let found = row.as_ref().and_then(Row::read);
        let Some(mut record) = found.filter(|it| update.condition.admits(it)) else { return false };
        *row = match update.change.clone() {
            Change::Delete => None,
            Change::Complete { response, retention } => {
                record.state = State::Done(response);
                Some(Row::new(record, Duration::ZERO, retention))
            }
            Change::Hold(hold) => {
                (record.owner, record.attempt) = (hold.owner, hold.attempt);
                if let State::Claimed { checkpoint, released, .. } = &mut record.state {
                    (*checkpoint, *released) =
                        (hold.checkpoint.or(checkpoint.take()), hold.released);
                }
                Some(Row::new(record, hold.lease, hold.retention))
            }
        };
        true
    }
}
