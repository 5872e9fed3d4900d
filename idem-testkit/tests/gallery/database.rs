//! A small database at READ COMMITTED: row locks, savepoints, a session setting and a pool.

use idem_core::{Id, Record, State};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep},
};

pub const LOCK_WAIT: Duration = Duration::from_secs(50);
pub const NEVER: Duration = Duration::MAX;

/// What the table's primary key holds.
pub type Key = (String, String);

#[derive(Clone)]
pub struct Row {
    pub id: Id,
    pub record: Record,
    pub lease_end: Duration,
    pub expiry: Duration,
}

impl Row {
    pub fn at(&self, now: Duration) -> Record {
        let mut record = self.record.clone();
        record.expires_in = (self.expiry != NEVER).then(|| self.expiry.saturating_sub(now));
        if let State::Claimed { lease_left, .. } = &mut record.state {
            *lease_left = self.lease_end.saturating_sub(now);
        }
        record
    }
}

/// Committed data, or a transaction's changes to it. `None` is a deleted row.
#[derive(Clone, Default)]
pub struct Tables {
    pub keys: BTreeMap<Key, Option<Row>>,
    pub effects: BTreeSet<(String, i32)>,
}

pub struct Database {
    pub committed: Mutex<Tables>,
    /// The number of the connection that holds each lock.
    locks: Mutex<BTreeMap<Key, u64>>,
    random: Mutex<Xoshiro256PlusPlus>,
    started: Instant,
}

impl Database {
    /// The seed decides in which order concurrent calls arrive.
    pub fn new(seed: u64) -> Arc<Self> {
        let (committed, locks) = Default::default();
        let random = Mutex::new(Xoshiro256PlusPlus::seed_from_u64(seed));
        Arc::new(Self { committed, locks, random, started: Instant::now() })
    }

    pub fn now(&self) -> Duration {
        Duration::from_secs(1_000_000) + self.started.elapsed()
    }

    /// Other calls can run here, and the caller can be cancelled.
    pub async fn round_trip(&self) {
        let turns = self.random.lock().random_range(1..5);
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
    }

    pub fn connect(self: &Arc<Self>) -> Connection {
        let (database, number) = (self.clone(), self.random.lock().random());
        Connection { database, number, open: None, depth: 0, lock_wait: LOCK_WAIT }
    }

    pub fn rows(&self) -> Vec<(Key, Row)> {
        let keys = self.committed.lock().keys.clone();
        keys.into_iter().filter_map(|(key, row)| Some((key, row?))).collect()
    }
}

pub struct Open {
    pub changes: Tables,
    pub savepoint: Tables,
    pub snapshot: Tables,
    pub began: Duration,
}

pub struct Connection {
    database: Arc<Database>,
    number: u64,
    pub open: Option<Open>,
    /// How many nested transactions the driver counts.
    pub depth: u32,
    pub lock_wait: Duration,
}

impl Connection {
    /// As on MySQL, this commits a transaction that is open.
    pub fn begin(&mut self) {
        self.commit();
        let (snapshot, began) = (self.database.committed.lock().clone(), self.database.now());
        let (changes, savepoint) = Default::default();
        (self.open, self.depth) = (Some(Open { changes, savepoint, snapshot, began }), 1);
    }

    pub fn commit(&mut self) {
        if let Some(Open { changes, .. }) = self.open.take() {
            let mut committed = self.database.committed.lock();
            committed.keys.extend(changes.keys);
            committed.effects.extend(changes.effects);
        }
        self.rollback();
    }

    pub fn rollback(&mut self) {
        (self.open, self.depth) = (None, 0);
        self.database.locks.lock().retain(|_, holder| *holder != self.number);
    }

    /// `None` if the wait ran out.
    pub async fn lock(&self, key: &Key, wait: Duration) -> Option<Lock> {
        let started = Instant::now();
        loop {
            if *self.database.locks.lock().entry(key.clone()).or_insert(self.number) == self.number
            {
                let statement = self.open.is_none().then(|| (self.database.clone(), key.clone()));
                return Some(Lock(statement));
            }
            if started.elapsed() >= wait {
                return None;
            }
            sleep(Duration::from_millis(1).max(started.elapsed() / 8)).await;
        }
    }

    pub fn read(&self, key: &Key) -> Option<Row> {
        let own = self.open.as_ref().and_then(|open| open.changes.keys.get(key).cloned());
        own.or_else(|| self.database.committed.lock().keys.get(key).cloned())?
    }

    pub fn write<T>(&mut self, change: impl FnOnce(&mut Tables) -> T) -> T {
        match &mut self.open {
            Some(open) => change(&mut open.changes),
            None => change(&mut self.database.committed.lock()),
        }
    }

    pub fn effects(&self, label: &str) -> Vec<i32> {
        let committed = self.database.committed.lock();
        let own = self.open.iter().flat_map(|open| &open.changes.effects);
        committed.effects.iter().chain(own).filter(|it| it.0 == label).map(|it| it.1).collect()
    }
}

/// A row lock. Outside a transaction it ends with its statement.
pub struct Lock(Option<(Arc<Database>, Key)>);

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some((database, key)) = &self.0 {
            database.locks.lock().remove(key);
        }
    }
}

pub struct Pool {
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
}

impl Pool {
    pub fn new(database: &Arc<Database>) -> Arc<Self> {
        let idle: Vec<_> = (0..idem_testkit::POOL_SIZE).map(|_| database.connect()).collect();
        Arc::new(Self { permits: Arc::new(Semaphore::new(idle.len())), idle: Mutex::new(idle) })
    }

    pub async fn acquire(self: &Arc<Self>) -> Pooled {
        let _permit = self.permits.clone().acquire_owned().await.unwrap();
        let connection = self.idle.lock().pop();
        Pooled { connection, pool: self.clone(), rolls_back: false, _permit }
    }
}

/// A connection that goes back to its pool as it is, unless it `rolls_back`.
pub struct Pooled {
    connection: Option<Connection>,
    pool: Arc<Pool>,
    pub rolls_back: bool,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Pooled {
    fn drop(&mut self) {
        if self.rolls_back {
            self.rollback();
        }
        self.pool.idle.lock().extend(self.connection.take());
    }
}

impl Deref for Pooled {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().unwrap()
    }
}

impl DerefMut for Pooled {
    fn deref_mut(&mut self) -> &mut Connection {
        self.connection.as_mut().unwrap()
    }
}
