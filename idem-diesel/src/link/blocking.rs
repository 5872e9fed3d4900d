//! Blocking connections. Their futures do the work in the first poll.

use crate::call::{Call, Prepared, Reply};
use diesel::{
    QueryResult,
    connection::LoadConnection,
    deserialize::FromSql,
    query_builder::QueryFragment,
    sql_types::{BigInt, Binary},
};

pub(super) fn run<C: LoadConnection>(connection: &mut C, call: &Call) -> QueryResult<Reply>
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
                reply.rows.push(statement.decode(&row?)?);
            }
        }
        Call::Script(script) => connection.batch_execute(script)?,
    }
    Ok(reply)
}

#[cfg(feature = "_blocking")]
macro_rules! link {
    ($connection:ident, $dialect:ident, $run:path) => {
        impl super::Link for diesel::$connection {
            const DIALECT: idem_sql::Dialect = idem_sql::Dialect::$dialect;

            async fn run(&mut self, call: Call) -> QueryResult<Reply> {
                $run(self, &call)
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
link!(MysqlConnection, MySql, run_on_mysql);
#[cfg(feature = "postgres")]
link!(PgConnection, Postgres, run);
#[cfg(feature = "sqlite")]
link!(SqliteConnection, Sqlite, super::sqlite::run);

/// A script takes three round trips, since Diesel turns multi-statements on and off around it.
/// The `COMMIT` that follows most calls needs only one.
#[cfg(feature = "mysql")]
fn run_on_mysql(connection: &mut diesel::MysqlConnection, call: &Call) -> QueryResult<Reply> {
    match call {
        Call::Script(script) if script == "COMMIT" => {
            run(connection, &Call::Execute(Prepared::plain(script)))
        }
        _ => run(connection, call),
    }
}
