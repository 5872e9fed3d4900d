//! The driver for sqlx, for any of its databases.

use crate::{
    AsyncPool, Column, Dialect, Driver, DriverError, End, Parameter, Pool, Statement, Value,
};
use idem_store::async_trait;
use sqlx::{
    AssertSqlSafe, ColumnIndex, Database, Decode, Encode, Executor, IntoArguments, Row, SqlSafeStr,
    Type, pool::PoolConnection, query::Query,
};
use sqlx_core::transaction::TransactionManager;
use std::ops::Deref;

/// What sqlx has no trait for. Each backend crate implements it for its database.
pub trait Backend: Send + Sync + 'static {
    /// sqlx's type for the database.
    type Database: Database;

    /// The SQL that it speaks.
    const DIALECT: Dialect;

    /// The number of rows that a statement matched.
    fn rows_affected(result: &<Self::Database as Database>::QueryResult) -> u64;
}

/// An sqlx pool, as a store uses it. It derefs to the pool.
pub struct SqlxPool<B: Backend>(sqlx::Pool<B::Database>);

impl<B: Backend> From<sqlx::Pool<B::Database>> for SqlxPool<B> {
    fn from(pool: sqlx::Pool<B::Database>) -> Self {
        Self(pool)
    }
}

impl<B: Backend> Deref for SqlxPool<B> {
    type Target = sqlx::Pool<B::Database>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl From<sqlx::Error> for DriverError {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error() {
            Some(answer) => {
                let sqlstate = answer.code().unwrap_or_default().into_owned();
                Self::database(sqlstate, answer.message().to_owned(), error)
            }
            None => Self::other(error),
        }
    }
}

fn bound<DB: Database>(statement: &Statement, dialect: Dialect) -> Query<'_, DB, DB::Arguments>
where
    for<'a> i64: Encode<'a, DB> + Type<DB>,
    for<'a> &'a [u8]: Encode<'a, DB> + Type<DB>,
{
    let text = match dialect {
        Dialect::Postgres => statement.numbered_text(),
        _ => statement.text().to_owned(),
    };
    let query = sqlx::query(AssertSqlSafe(text));
    statement.parameters().iter().fold(query, |query, parameter| match parameter {
        Parameter::Int(int) => query.bind(*int),
        Parameter::Bytes(bytes) => query.bind(&bytes[..]),
    })
}

#[async_trait]
impl<B: Backend<Database = DB>, DB: Database> Driver for SqlxPool<B>
where
    for<'a> &'a mut DB::Connection: Executor<'a, Database = DB>,
    DB::Arguments: IntoArguments<DB>,
    for<'a> i64: Encode<'a, DB> + Decode<'a, DB> + Type<DB>,
    for<'a> &'a [u8]: Encode<'a, DB> + Type<DB>,
    for<'a> Vec<u8>: Decode<'a, DB> + Type<DB>,
    usize: ColumnIndex<DB::Row>,
{
    type Connection = DB::Connection;

    async fn execute(
        connection: &mut DB::Connection,
        statement: &Statement,
    ) -> Result<u64, DriverError> {
        Ok(B::rows_affected(&connection.execute(bound(statement, B::DIALECT)).await?))
    }

    async fn query(
        connection: &mut DB::Connection,
        statement: &Statement,
    ) -> Result<Vec<Vec<Value>>, DriverError> {
        // SQLite lets a column hold any type. A value of the other kind makes its row unreadable,
        // where an error would fail the whole batch as an outage.
        let decode = |row: &DB::Row| {
            let value = |(index, column): (usize, &Column)| match column {
                Column::Int => row.try_get(index).map_or(Value::Bytes(None), Value::Int),
                Column::Bytes => row.try_get(index).map_or(Value::Int(0), Value::Bytes),
            };
            statement.columns().iter().enumerate().map(value).collect()
        };
        let rows = connection.fetch_all(bound(statement, B::DIALECT)).await?;
        Ok(rows.iter().map(decode).collect())
    }

    async fn script(connection: &mut DB::Connection, script: &str) -> Result<(), DriverError> {
        connection.execute(sqlx::raw_sql(AssertSqlSafe(script))).await?;
        Ok(())
    }

    async fn begin(connection: &mut DB::Connection, script: &str) -> Result<(), DriverError> {
        let script = AssertSqlSafe(script).into_sql_str();
        Ok(DB::TransactionManager::begin(connection, Some(script)).await?)
    }

    async fn end(connection: &mut DB::Connection, end: End) -> Result<(), DriverError> {
        match end {
            End::Commit => DB::TransactionManager::commit(connection).await?,
            // After a failed `begin` this sends nothing: sqlx has queued the rollback itself.
            End::Rollback => DB::TransactionManager::rollback(connection).await?,
            End::Script(script) => {
                Self::script(connection, script).await?;
                // The only way to lower sqlx's count without a round trip. The `ROLLBACK` that it
                // queues finds no transaction, and travels with the pool's ping.
                DB::TransactionManager::start_rollback(connection);
            }
        }
        Ok(())
    }

    fn depth(connection: &mut DB::Connection) -> usize {
        DB::TransactionManager::get_transaction_depth(connection)
    }
}

#[async_trait]
impl<B: Backend> Pool for SqlxPool<B>
where
    Self: Driver<Connection = <B::Database as Database>::Connection>,
{
    const DIALECT: Dialect = B::DIALECT;

    type Pooled = PoolConnection<B::Database>;

    async fn acquire(&self) -> Result<Self::Pooled, DriverError> {
        self.0.acquire().await.map_err(|error| match error {
            // sqlx keeps trying a server that refuses connections, and then reports only the wait.
            sqlx::Error::PoolTimedOut => DriverError::other(format!(
                "the pool gave no connection within {:?}: no server answers at the URL's host and \
                 port, or all {} connections are in use",
                self.0.options().get_acquire_timeout(),
                self.0.options().get_max_connections()
            )),
            error => error.into(),
        })
    }

    fn discard(connection: Self::Pooled) {
        drop(connection.detach());
    }
}

impl<B: Backend> AsyncPool for SqlxPool<B> where Self: Pool {}
