use crate::{Claim, Claimed, Id, IdempotencyStore, Record, StoreError, Update};
use async_trait::async_trait;
use std::{ops::DerefMut, time::Duration};

/// A store that opens transactions in which the application's writes and the record commit
/// together.
#[async_trait]
pub trait TransactionalStore: IdempotencyStore {
    /// The driver's connection, on which the application writes.
    type Connection: Send + 'static;
    /// An open transaction.
    type Transaction: StoreTransaction<Target = Self::Connection>;

    /// Opens a transaction and claims the key in it. Unless the claim wins, nothing stays open.
    ///
    /// While another transaction holds the key, the answer is [`Claimed::Busy`], as soon as the
    /// database can give it. The engine waits without a connection.
    async fn begin(&self, claim: &Claim) -> Result<Claimed<Self::Transaction>, StoreError>;

    /// Opens a transaction whose first step is the update, so that it locks the record.
    /// If the update does not apply, nothing stays open.
    async fn begin_with(&self, update: &Update) -> Result<Option<Self::Transaction>, StoreError>;
}

/// A transaction that a [`TransactionalStore`] opened. Dropping it rolls it back.
#[async_trait]
pub trait StoreTransaction: DerefMut + Send + Sized + 'static {
    /// Undoes the application's writes, also after one of them failed, and keeps the claim.
    async fn undo(&mut self) -> Result<(), StoreError>;

    /// Applies the update and commits. If the update does not apply, rolls everything back and
    /// returns `false`. A commit that gets no reply is
    /// [`CommitUnknown`](crate::StoreErrorKind::CommitUnknown).
    async fn commit(self, update: &Update) -> Result<bool, StoreError>;

    /// Rolls back, and returns once the key is unlocked.
    async fn rollback(self) -> Result<(), StoreError>;
}

/// A store that works inside a transaction that the application opened.
///
/// Each method refuses a connection that is not in a transaction, with
/// [`NotInTransaction`](crate::StoreErrorKind::NotInTransaction). None commits or rolls back.
#[async_trait]
pub trait JoinStore: IdempotencyStore {
    /// The driver's connection.
    type Connection: Send;

    /// [`IdempotencyStore::claim`], blocking for about `wait` while another transaction holds
    /// the key. The transaction stays usable after any `Ok`.
    async fn claim_in(
        &self,
        connection: &mut Self::Connection,
        claim: &Claim,
        wait: Duration,
    ) -> Result<Claimed, StoreError>;

    /// [`IdempotencyStore::get`]. It sees the transaction's own writes, and the committed record
    /// that made an update in this transaction fail.
    async fn get_in(
        &self,
        connection: &mut Self::Connection,
        id: &Id,
    ) -> Result<Option<Record>, StoreError>;

    /// [`IdempotencyStore::update`].
    async fn update_in(
        &self,
        connection: &mut Self::Connection,
        update: &Update,
    ) -> Result<bool, StoreError>;
}

/// [`JoinStore`] for a blocking driver. No method needs an async runtime.
pub trait BlockingJoinStore: IdempotencyStore {
    /// The driver's connection.
    type Connection: Send;

    /// As [`JoinStore::claim_in`].
    fn claim_in(
        &self,
        connection: &mut Self::Connection,
        claim: &Claim,
        wait: Duration,
    ) -> Result<Claimed, StoreError>;

    /// As [`JoinStore::get_in`].
    fn get_in(
        &self,
        connection: &mut Self::Connection,
        id: &Id,
    ) -> Result<Option<Record>, StoreError>;

    /// As [`JoinStore::update_in`].
    fn update_in(
        &self,
        connection: &mut Self::Connection,
        update: &Update,
    ) -> Result<bool, StoreError>;

    /// [`IdempotencyStore::purge`], for programs that have no runtime to run the sweeper.
    fn purge_in(&self, connection: &mut Self::Connection, limit: u32) -> Result<u32, StoreError>;
}
