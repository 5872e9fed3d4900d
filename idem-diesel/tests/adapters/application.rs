//! What an application does with each connection and each pool, through Diesel's own API.

use diesel::{
    QueryResult,
    dsl::sql,
    r2d2::{self, ConnectionManager},
    sql_types::Text,
};
use diesel_async::pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, bb8, deadpool};
use idem_core::{async_trait, diesel::DieselPool};
use idem_testkit::POOL_SIZE;
use std::ops::{Deref, DerefMut};
use tokio::task::block_in_place;

pub type AsyncSqlite =
    diesel_async::sync_connection_wrapper::SyncConnectionWrapper<diesel::SqliteConnection>;

#[async_trait]
pub trait Application: Send + 'static {
    async fn script(&mut self, script: &str) -> QueryResult<()>;
    /// Runs a statement through `sql_query`.
    async fn matched(&mut self, statement: &str) -> QueryResult<usize>;
    /// Runs a query that gives one text.
    async fn text(&mut self, query: &str) -> QueryResult<String>;
    /// On SQLite it takes the write lock, as `immediate_transaction` does.
    async fn begin(&mut self) -> QueryResult<()>;
    async fn commit(&mut self) -> QueryResult<()>;
    async fn rollback(&mut self) -> QueryResult<()>;
    /// Hands each event of the connection to `log`.
    fn log_to(&mut self, log: impl diesel::connection::Instrumentation);
}

#[async_trait]
pub trait AnyPool: Clone + Send + Sync + 'static {
    type Connection: Application;
    type Loan: DerefMut<Target = Self::Connection> + Send + 'static;
    type Adapter: idem_sql::Pool + From<Self> + Deref<Target = Self>;

    /// A pool that connects on demand, and runs `setup` on each connection.
    fn open(url: &str, setup: &str) -> Self;
    async fn borrow(&self) -> Self::Loan;
}

fn begin_immediate(connection: &mut diesel::SqliteConnection) -> QueryResult<()> {
    use diesel::connection::{AnsiTransactionManager as Manager, TransactionManager};
    match Manager::begin_transaction_sql(connection, "BEGIN IMMEDIATE") {
        Err(diesel::result::Error::AlreadyInTransaction) => Manager::begin_transaction(connection),
        begun => begun,
    }
}

#[derive(Debug)]
struct Setup(String);

impl<C: diesel::Connection> r2d2::CustomizeConnection<C, r2d2::Error> for Setup {
    fn on_acquire(&self, connection: &mut C) -> Result<(), r2d2::Error> {
        Ok(if self.0.is_empty() { Ok(()) } else { connection.batch_execute(&self.0) }?)
    }
}

mod blocking {
    use super::*;
    use diesel::{
        Connection, RunQueryDsl,
        connection::{AnsiTransactionManager as Manager, SimpleConnection, TransactionManager},
    };

    macro_rules! application {
        ($connection:ty, $begin:path) => {
            #[async_trait]
            impl Application for $connection {
                async fn script(&mut self, script: &str) -> QueryResult<()> {
                    self.batch_execute(script)
                }
                async fn text(&mut self, query: &str) -> QueryResult<String> {
                    sql::<Text>(query).get_result(self)
                }
                async fn matched(&mut self, statement: &str) -> QueryResult<usize> {
                    diesel::sql_query(statement).execute(self)
                }
                async fn begin(&mut self) -> QueryResult<()> {
                    $begin(self)
                }
                async fn commit(&mut self) -> QueryResult<()> {
                    Manager::commit_transaction(self)
                }
                async fn rollback(&mut self) -> QueryResult<()> {
                    Manager::rollback_transaction(self)
                }
                fn log_to(&mut self, log: impl diesel::connection::Instrumentation) {
                    self.set_instrumentation(log);
                }
            }

            #[async_trait]
            impl AnyPool for r2d2::Pool<ConnectionManager<$connection>> {
                type Connection = $connection;
                type Loan = r2d2::PooledConnection<ConnectionManager<$connection>>;
                type Adapter = DieselPool<Self>;

                fn open(url: &str, setup: &str) -> Self {
                    let builder = Self::builder().max_size(POOL_SIZE).min_idle(Some(0));
                    let builder = builder.connection_customizer(Box::new(Setup(setup.into())));
                    builder.build_unchecked(ConnectionManager::new(url))
                }
                async fn borrow(&self) -> Self::Loan {
                    block_in_place(|| self.get().unwrap())
                }
            }
        };
    }

    application!(diesel::MysqlConnection, Manager::begin_transaction);
    application!(diesel::PgConnection, Manager::begin_transaction);
    application!(diesel::SqliteConnection, begin_immediate);
}

mod asynchronous {
    use super::*;
    use diesel_async::{AsyncConnection, RunQueryDsl, SimpleAsyncConnection, TransactionManager};

    type Manager<C> = <C as AsyncConnection>::TransactionManager;

    fn manager<C: AsyncConnection + 'static>(
        url: &str,
        setup: &str,
    ) -> AsyncDieselConnectionManager<C> {
        let (mut config, setup) = (ManagerConfig::default(), setup.to_owned());
        config.custom_setup = Box::new(move |url| {
            let setup = setup.clone();
            Box::pin(async move {
                let mut connection = C::establish(url).await?;
                if !setup.is_empty() {
                    connection.batch_execute(&setup).await.unwrap();
                }
                Ok(connection)
            })
        });
        AsyncDieselConnectionManager::new_with_config(url, config)
    }

    macro_rules! application {
        ($connection:ty, |$it:ident| $begin:expr) => {
            #[async_trait]
            impl Application for $connection {
                async fn script(&mut self, script: &str) -> QueryResult<()> {
                    self.batch_execute(script).await
                }
                async fn text(&mut self, query: &str) -> QueryResult<String> {
                    sql::<Text>(query).get_result(self).await
                }
                async fn matched(&mut self, statement: &str) -> QueryResult<usize> {
                    diesel::sql_query(statement).execute(self).await
                }
                async fn begin(&mut self) -> QueryResult<()> {
                    let $it = self;
                    $begin.await
                }
                async fn commit(&mut self) -> QueryResult<()> {
                    Manager::<Self>::commit_transaction(self).await
                }
                async fn rollback(&mut self) -> QueryResult<()> {
                    match Manager::<Self>::rollback_transaction(self).await {
                        // As `transaction` does: the connection is closed, which rolls back.
                        Err(diesel::result::Error::BrokenTransactionManager) => Ok(()),
                        ended => ended,
                    }
                }
                fn log_to(&mut self, log: impl diesel::connection::Instrumentation) {
                    self.set_instrumentation(log);
                }
            }

            #[async_trait]
            impl AnyPool for deadpool::Pool<$connection> {
                type Connection = $connection;
                type Loan = deadpool::Object<$connection>;
                type Adapter = DieselPool<Self>;

                fn open(url: &str, setup: &str) -> Self {
                    Self::builder(manager(url, setup)).max_size(POOL_SIZE as usize).build().unwrap()
                }
                async fn borrow(&self) -> Self::Loan {
                    self.get().await.unwrap()
                }
            }

            #[async_trait]
            impl AnyPool for bb8::Pool<$connection> {
                type Connection = $connection;
                type Loan = bb8::PooledConnection<'static, $connection>;
                type Adapter = DieselPool<Self>;

                fn open(url: &str, setup: &str) -> Self {
                    Self::builder().max_size(POOL_SIZE).build_unchecked(manager(url, setup))
                }
                async fn borrow(&self) -> Self::Loan {
                    self.get_owned().await.unwrap()
                }
            }
        };
    }

    application!(diesel_async::AsyncMysqlConnection, |it| Manager::<Self>::begin_transaction(it));
    application!(diesel_async::AsyncPgConnection, |it| Manager::<Self>::begin_transaction(it));
    application!(AsyncSqlite, |it| it.spawn_blocking(begin_immediate));
}
