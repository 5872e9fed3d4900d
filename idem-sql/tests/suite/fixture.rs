//! The application's side of the suites, for any sqlx database.

use idem_core::{StoreError, StoreErrorKind, async_trait};
use idem_sql::{
    AsyncPool, Dialect, SqlStore,
    sqlx::{Backend, SqlxPool},
};
use idem_testkit::{Fixture, Handles};
use sqlx::{
    AssertSqlSafe, ColumnIndex, Database, Decode, Executor, Row, Type, pool::PoolConnection,
};
use sqlx_core::transaction::TransactionManager;
use std::any::Any;

pub struct Sqlx<B: Backend> {
    pub stores: [SqlStore<SqlxPool<B>>; 2],
    /// The table of the application's writes.
    pub effects: String,
    /// Selects the session's settings as one text.
    pub session: &'static str,
    /// Removes the tables when it is dropped.
    pub _cleanup: Box<dyn Any + Send + Sync>,
}

impl<B: Backend> Sqlx<B>
where
    SqlxPool<B>: AsyncPool,
{
    pub fn handles(self) -> Handles {
        let [first, second] = self.stores.clone();
        Handles::new(first, second).keeping(self)
    }
}

fn failure(error: sqlx::Error) -> StoreError {
    match error.as_database_error().and_then(|it| it.code()).as_deref() {
        Some("40001" | "40P01") => StoreError::new(StoreErrorKind::Conflict, error.to_string()),
        _ => StoreError::unavailable(error),
    }
}

#[async_trait]
impl<B: Backend<Database = DB>, DB: Database> Fixture for Sqlx<B>
where
    SqlxPool<B>: AsyncPool,
    for<'a> &'a mut DB::Connection: Executor<'a, Database = DB>,
    for<'a> i64: Decode<'a, DB> + Type<DB>,
    for<'a> String: Decode<'a, DB> + Type<DB>,
    usize: ColumnIndex<DB::Row>,
{
    type Store = SqlStore<SqlxPool<B>>;
    type Connection = DB::Connection;
    type Pooled = PoolConnection<DB>;

    fn stores(&self) -> [Self::Store; 2] {
        self.stores.clone()
    }

    fn single_writer(&self) -> bool {
        B::DIALECT == Dialect::Sqlite
    }

    /// sqlx's MySQL driver takes the reply to a dropped `PREPARE` for the start of a result set,
    /// and waits for its end for ever. That holds for the application's own statements too.
    fn survives_a_dropped_prepare(&self) -> bool {
        B::DIALECT != Dialect::MySql
    }

    async fn connect(&self, store: usize) -> Result<Self::Pooled, StoreError> {
        sqlx::Pool::acquire(self.stores[store].pool()).await.map_err(failure)
    }

    async fn begin(&self, connection: &mut DB::Connection) -> Result<(), StoreError> {
        let outermost = DB::TransactionManager::get_transaction_depth(connection) == 0;
        let immediate = sqlx::SqlStr::from_static("BEGIN IMMEDIATE");
        let statement = (outermost && self.single_writer()).then_some(immediate);
        DB::TransactionManager::begin(connection, statement).await.map_err(failure)
    }

    async fn commit(&self, connection: &mut DB::Connection) -> Result<(), StoreError> {
        DB::TransactionManager::commit(connection).await.map_err(failure)
    }

    async fn rollback(&self, connection: &mut DB::Connection) -> Result<(), StoreError> {
        DB::TransactionManager::rollback(connection).await.map_err(failure)
    }

    async fn write_effect(
        &self,
        connection: &mut DB::Connection,
        label: &str,
        step: i32,
    ) -> Result<(), StoreError> {
        let insert = format!("INSERT INTO {} VALUES ('{label}', {step})", self.effects);
        connection.execute(AssertSqlSafe(insert)).await.map(drop).map_err(failure)
    }

    async fn count_effects(
        &self,
        connection: &mut DB::Connection,
        label: &str,
    ) -> Result<i64, StoreError> {
        let count = format!("SELECT COUNT(*) FROM {} WHERE label = '{label}'", self.effects);
        Ok(connection.fetch_all(AssertSqlSafe(count)).await.map_err(failure)?[0].get(0))
    }

    async fn session(&self, connection: &mut DB::Connection) -> Result<String, StoreError> {
        Ok(connection.fetch_all(self.session).await.map_err(failure)?[0].get(0))
    }
}
