//! The conformance suites on sqlx: each database, at each isolation level from READ COMMITTED up.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "tests")]

mod databases;
mod fixture;
#[path = "../postgres_database/mod.rs"]
mod postgres_database;

macro_rules! suites {
    ($(#[$attribute:meta])* $module:ident, $fixture:expr) => {
        mod $module {
            use crate::databases::*;

            idem_testkit::store_suite!($(#[$attribute])* store, async { $fixture.await.handles() });
            idem_testkit::transactional_suite!($(#[$attribute])* owned, $fixture);
            idem_testkit::join_suite!($(#[$attribute])* joined, $fixture);
        }
    };
}

macro_rules! at_each_level {
    (#[$attribute:meta] $database:ident) => {
        mod $database {
            suites!(
                #[$attribute]
                read_committed,
                $database("READ COMMITTED")
            );
            suites!(
                #[$attribute]
                repeatable_read,
                $database("REPEATABLE READ")
            );
            suites!(
                #[$attribute]
                serializable,
                $database("SERIALIZABLE")
            );
        }
    };
}

at_each_level!(
    #[ignore = "needs IDEM_MYSQL_URL"]
    mysql
);
at_each_level!(
    #[ignore = "needs IDEM_POSTGRES_URL"]
    postgres
);

// SQLite is always serializable. Its journal decides whether readers and the writer block each other.
mod sqlite {
    suites!(rollback_journal, sqlite("DELETE"));
    suites!(wal, sqlite("WAL"));
}
