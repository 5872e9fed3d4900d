//! The same store's owned and joined transactions, and their fixture.

use crate::{
    Flaw::*,
    database::{Connection, LOCK_WAIT, Pooled},
    store::Store,
};
use idem_core::{
    Claim, Claimed, Id, IdempotencyStore, JoinStore, Record, StoreError, StoreErrorKind,
    StoreTransaction, TransactionalStore, Update, async_trait,
};
use idem_testkit::Fixture;
use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

pub struct Transaction(Store, Pooled);

impl Store {
    async fn open(&self) -> Pooled {
        let mut connection = self.pool.acquire().await;
        connection.begin();
        connection.rolls_back = !self.has(GuardsBeginOnlyAfterItsReply);
        self.database.round_trip().await;
        connection.rolls_back = true;
        connection
    }

    fn hand_over(&self, mut connection: Pooled) -> Transaction {
        let open = connection.open.as_mut().unwrap();
        open.savepoint = open.changes.clone();
        connection.rolls_back = !self.has(LeavesADroppedTransactionOpen);
        if self.has(BeginsBehindTheDriversBack) {
            connection.depth = 0;
        }
        if self.has(ShortensTheWorksLockWait) {
            connection.lock_wait = Duration::from_secs(1);
        }
        Transaction(self.clone(), connection)
    }

    async fn join(&self, connection: &Connection) -> Result<(), StoreError> {
        if connection.depth == 0 && !self.has(JoinsAConnectionInAutocommit) {
            return Err(StoreError::new(StoreErrorKind::NotInTransaction, "no transaction"));
        }
        self.database.round_trip().await;
        Ok(())
    }
}

#[async_trait]
impl TransactionalStore for Store {
    type Connection = Connection;
    type Transaction = Transaction;

    async fn begin(&self, claim: &Claim) -> Result<Claimed<Transaction>, StoreError> {
        let mut connection = self.open().await;
        let wait = if self.has(QueuesDuplicatesOnTheLock) { Duration::MAX } else { Duration::ZERO };
        let claimed = match self.has(CommitsTheClaimOutsideTheTransaction) {
            true => self.claim(claim).await?,
            false => self.claim_on(&mut connection, claim, wait).await,
        };
        connection.rolls_back = !self.has(LeavesALosersTransactionOpen);
        Ok(match claimed {
            Claimed::Won(()) => Claimed::Won(self.hand_over(connection)),
            Claimed::Found(record) => Claimed::Found(record),
            Claimed::Busy => Claimed::Busy,
        })
    }

    async fn begin_with(&self, update: &Update) -> Result<Option<Transaction>, StoreError> {
        let mut connection = self.open().await;
        let applied = match self.has(CommitsAPhasesFenceApart) {
            true => self.update(update).await?,
            false => self.update_on(&mut connection, update).await?,
        };
        if self.has(OpensAPhaseWithoutItsLock) {
            let changes = connection.open.take().unwrap().changes;
            connection.begin();
            connection.write(|it| *it = changes);
        }
        Ok(applied.then(|| self.hand_over(connection)))
    }
}

#[async_trait]
impl StoreTransaction for Transaction {
    async fn undo(&mut self) -> Result<(), StoreError> {
        let Self(store, connection) = self;
        store.database.round_trip().await;
        if store.has(UndoesTheClaimToo) {
            connection.write(|it| *it = <_>::default());
        } else if let Some(open) = &mut connection.open {
            open.changes = open.savepoint.clone();
        }
        Ok(())
    }

    async fn commit(self, update: &Update) -> Result<bool, StoreError> {
        let Self(store, mut connection) = self;
        if store.has(StoresTheResponseAfterTheCommit) {
            connection.commit();
        }
        store.database.round_trip().await;
        let applied = store.update_on(&mut connection, update).await?;
        store.database.round_trip().await;
        if applied || store.has(CommitsWhenNoRowMatched) {
            connection.commit();
        }
        connection.rollback();
        Ok(applied)
    }

    async fn rollback(mut self) -> Result<(), StoreError> {
        self.0.database.round_trip().await;
        self.1.rollback();
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.1
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.1
    }
}

#[async_trait]
impl JoinStore for Store {
    type Connection = Connection;

    async fn claim_in(
        &self,
        connection: &mut Connection,
        claim: &Claim,
        wait: Duration,
    ) -> Result<Claimed, StoreError> {
        self.join(connection).await?;
        if self.has(MakesAJoinedClaimOnThePool) {
            return self.claim(claim).await;
        }
        if self.has(NeverRestoresTheLockWait) || self.has(RestoresTheLockWaitUnlessCancelled) {
            connection.lock_wait = wait;
        }
        let wait = if self.has(GivesUpOnALockAtOnce) { Duration::ZERO } else { wait };
        let claimed = self.claim_on(connection, claim, wait).await;
        if self.has(RestoresTheLockWaitUnlessCancelled) {
            connection.lock_wait = LOCK_WAIT;
        }
        if self.has(RollsBackTheCallerOnAReplay) && matches!(claimed, Claimed::Found(_)) {
            connection.write(|it| *it = <_>::default());
        }
        Ok(claimed)
    }

    async fn get_in(
        &self,
        connection: &mut Connection,
        id: &Id,
    ) -> Result<Option<Record>, StoreError> {
        self.join(connection).await?;
        let key = self.key(id);
        let row = match connection.open.as_ref().filter(|_| self.has(ReadsTheOldSnapshot)) {
            Some(open) => open.changes.keys.get(&key).or(open.snapshot.keys.get(&key)).cloned(),
            None => Some(connection.read(&key)),
        };
        Ok(self.record(row.flatten().as_ref()))
    }

    async fn update_in(
        &self,
        connection: &mut Connection,
        update: &Update,
    ) -> Result<bool, StoreError> {
        self.join(connection).await?;
        let applied = self.update_on(connection, update).await?;
        if self.has(CommitsTheCallersTransaction) {
            connection.begin();
        }
        Ok(applied)
    }
}

pub struct Application(pub [Store; 2]);

#[async_trait]
impl Fixture for Application {
    type Store = Store;
    type Connection = Connection;
    type Pooled = Pooled;

    fn stores(&self) -> [Store; 2] {
        self.0.clone()
    }

    async fn connect(&self, store: usize) -> Result<Pooled, StoreError> {
        Ok(self.0[store].pool.acquire().await)
    }

    async fn begin(&self, connection: &mut Connection) -> Result<(), StoreError> {
        match connection.depth {
            0 => connection.begin(),
            _ => connection.depth += 1,
        }
        Ok(())
    }

    async fn commit(&self, connection: &mut Connection) -> Result<(), StoreError> {
        match connection.depth {
            0 | 1 => connection.commit(),
            _ => connection.depth -= 1,
        }
        Ok(())
    }

    async fn rollback(&self, connection: &mut Connection) -> Result<(), StoreError> {
        connection.rollback();
        Ok(())
    }

    async fn write_effect(
        &self,
        connection: &mut Connection,
        label: &str,
        step: i32,
    ) -> Result<(), StoreError> {
        if connection.effects(label).contains(&step) {
            return Err(StoreError::new(StoreErrorKind::Refused, "duplicate entry"));
        }
        connection.write(|it| it.effects.insert((label.into(), step)));
        Ok(())
    }

    async fn count_effects(
        &self,
        connection: &mut Connection,
        label: &str,
    ) -> Result<i64, StoreError> {
        Ok(connection.effects(label).len() as i64)
    }

    async fn session(&self, connection: &mut Connection) -> Result<String, StoreError> {
        Ok(format!("lock wait {:?}", connection.lock_wait))
    }
}
