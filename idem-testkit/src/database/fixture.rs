//! What an adapter supplies, so that the rules can play the application.

use idem_core::{IdempotencyStore, StoreError, async_trait};
use std::ops::DerefMut;

/// How many connections each of a [`Fixture`]'s pools holds at most. The rules borrow them all at
/// once to see that none was leaked or left in a transaction.
pub const POOL_SIZE: u32 = 4;

/// A database with two pools, a store on each, and a table for the application's writes.
///
/// The rules never empty that table, so it can be shared:
///
/// ```sql
/// CREATE TABLE effects (label VARCHAR(64), step INTEGER, PRIMARY KEY (label, step))
/// ```
///
/// Report a deadlock or a serialization failure as
/// [`Conflict`](idem_core::StoreErrorKind::Conflict), on which a rule restarts as an application
/// would, and any other failure as another kind. The methods of a blocking driver's fixture can
/// simply block.
#[async_trait]
pub trait Fixture: Send + Sync + 'static {
    /// The store under test.
    type Store: IdempotencyStore + Clone;
    /// The driver's connection.
    type Connection: Send + 'static;
    /// A connection that goes back to its pool when it is dropped.
    type Pooled: DerefMut<Target = Self::Connection> + Send + 'static;

    /// Two handles on one store. Each has its own pool of [`POOL_SIZE`] connections.
    fn stores(&self) -> [Self::Store; 2];

    /// Whether an open write transaction blocks every other writer, as on SQLite. Such a fixture
    /// needs a database of its own, and its [`begin`](Self::begin) takes the write lock.
    fn single_writer(&self) -> bool {
        false
    }

    /// Whether the driver's connection can still roll back after any future was dropped while it
    /// prepared a statement. A store cannot close a connection that it has only joined, so where
    /// this is `false`, a rule makes each joined call once before it cancels it.
    fn survives_a_dropped_prepare(&self) -> bool {
        true
    }

    /// Borrows a connection from the pool of store 0 or store 1.
    async fn connect(&self, store: usize) -> Result<Self::Pooled, StoreError>;

    /// Opens a transaction through the driver's transaction manager, as an application does.
    async fn begin(&self, connection: &mut Self::Connection) -> Result<(), StoreError>;

    /// Commits what [`begin`](Self::begin) opened.
    async fn commit(&self, connection: &mut Self::Connection) -> Result<(), StoreError>;

    /// Rolls back what [`begin`](Self::begin) opened.
    async fn rollback(&self, connection: &mut Self::Connection) -> Result<(), StoreError>;

    /// Inserts one row. It must fail if a row has this label and step already.
    async fn write_effect(
        &self,
        connection: &mut Self::Connection,
        label: &str,
        step: i32,
    ) -> Result<(), StoreError>;

    /// How many rows have this label.
    async fn count_effects(
        &self,
        connection: &mut Self::Connection,
        label: &str,
    ) -> Result<i64, StoreError>;

    /// Describes the settings that the application's statements feel, above all the lock wait.
    /// Rules compare it before, inside and after a transaction. Leave out autocommit and whether
    /// a transaction is open, which they test by writing.
    async fn session(&self, connection: &mut Self::Connection) -> Result<String, StoreError>;
}
