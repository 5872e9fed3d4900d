//! Blocking connections. Their futures do the work in the first poll.

use crate::call::{Call, Prepared, Reply};
use diesel::{
    QueryResult,
    backend::Backend,
    connection::LoadConnection,
    deserialize::FromSql,
    query_builder::QueryFragment,
    sql_types::{BigInt, Binary},
};
use idem_sql::Column;

pub(super) fn run<C: LoadConnection>(
    connection: &mut C,
    call: &Call,
    fits: impl Fn(<C::Backend as Backend>::RawValue<'_>, Column) -> bool,
) -> QueryResult<Reply>
where
    Prepared: QueryFragment<C::Backend>,
    i64: FromSql<BigInt, C::Backend>,
    Vec<u8>: FromSql<Binary, C::Backend>,
{
    let mut reply = Reply::default();
    match call {
        Call::Execute(statement) => {
            reply.matched = connection.execute_returning_count(statement)?
        }
        Call::Query(statement) => {
            for row in connection.load(statement)? {
                reply.rows.push(statement.decode(&row?, &fits));
            }
        }
        Call::Script(script) => connection.batch_execute(script)?,
    }
    Ok(reply)
}

#[cfg(feature = "_blocking")]
macro_rules! link {
    ($connection:ident, $dialect:ident, $run:expr) => {
        impl super::Link for diesel::$connection {
            const DIALECT: idem_sql::Dialect = idem_sql::Dialect::$dialect;

            async fn run(&mut self, call: Call) -> QueryResult<Reply> {
                $run(self, call)
            }

            fn with_status<T>(
                &mut self,
                access: impl FnOnce(&mut diesel::connection::TransactionManagerStatus) -> T,
            ) -> T {
                use diesel::connection::{AnsiTransactionManager, TransactionManager};
                access(AnsiTransactionManager::transaction_manager_status_mut(self))
            }
        }
    };
}

#[cfg(feature = "mysql")]
link!(MysqlConnection, MySql, super::mysql::run);
#[cfg(feature = "postgres")]
link!(PgConnection, Postgres, |connection, call| run(connection, &call, |_, _| true));
#[cfg(feature = "sqlite")]
link!(SqliteConnection, Sqlite, super::sqlite::run);
