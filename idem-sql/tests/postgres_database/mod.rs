//! A setting that holds through a pooler, which forgets or leaks a session's `SET`.

use sqlx::{AssertSqlSafe, ConnectOptions, Executor, postgres::PgConnectOptions};

/// A database on the test server, in which every session starts with the setting.
/// It stays for later runs.
pub async fn with_default(name: &str, setting: &str) -> PgConnectOptions {
    let url = std::env::var("IDEM_POSTGRES_URL").expect("IDEM_POSTGRES_URL");
    let server: PgConnectOptions = url.parse().unwrap();
    let mut admin = server.connect().await.unwrap();
    // It may exist, and another process may be setting it up.
    let created = admin.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await;
    let set = || AssertSqlSafe(format!("ALTER DATABASE {name} SET {setting}"));
    if admin.execute(set()).await.is_err() {
        admin.execute(set()).await.unwrap_or_else(|error| panic!("{error}, after {created:?}"));
    }
    server.database(name)
}
