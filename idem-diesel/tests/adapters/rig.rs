//! Two pools and two new tables for each test.

use crate::application::{AnyPool, Application};
use diesel::result::Error;
use idem_core::{Request, StoreError, StoreErrorKind, Token, async_trait};
use idem_sql::{Dialect, Pool, SqlStore};
use idem_testkit::{Fixture, Handles};
use std::time::Duration;
use tempfile::TempDir;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::{Mutex, Semaphore, SemaphorePermit},
    task::block_in_place,
    time::timeout,
};

/// Keeps the tests within a server's connections, however many cores there are.
static AT_ONCE: Semaphore = Semaphore::const_new(16);

/// How the connections of a rig differ from new ones.
#[derive(Clone, Copy)]
pub enum Setting {
    None,
    Level(&'static str),
    /// SQLite's journal mode, with a busy timeout for the application's statements.
    Journal(&'static str),
    /// Only PostgreSQL's database. Elsewhere a second pool can be read-only.
    ReadOnly,
}

pub struct Rig<P: AnyPool> {
    pub stores: [SqlStore<P::Adapter>; 2],
    pub url: String,
    pub keys: String,
    pub effects: String,
    _kept: (TempDir, SemaphorePermit<'static>),
}

pub fn request(key: impl ToString) -> Request {
    Request::new("shop", key.to_string()).unwrap().bytes("order", "cart")
}

/// A pooler forgets a session's `SET`, so the setting is the default of a database of its own.
async fn postgres_database<P: AnyPool>(setting: &str, value: &'static str) -> String {
    static CREATED: Mutex<Vec<&str>> = Mutex::const_new(Vec::new());
    let mut url: url::Url = variable("IDEM_POSTGRES_URL").parse().unwrap();
    let name = format!("idem_diesel_{setting}_{}", value.to_lowercase().replace(' ', "_"));
    let mut created = CREATED.lock().await;
    if !created.contains(&value) {
        let mut admin = P::open(url.as_str(), "").borrow().await;
        if admin
            .text(&format!("SELECT '' FROM pg_database WHERE datname = '{name}'"))
            .await
            .is_err()
        {
            admin.script(&format!("CREATE DATABASE {name}")).await.unwrap();
        }
        let set = format!("ALTER DATABASE {name} SET default_transaction_{setting} = '{value}'");
        admin.script(&set).await.unwrap();
        created.push(value);
    }
    url.set_path(&name);
    url.into()
}

fn variable(name: &str) -> String {
    std::env::var(name).expect(name)
}

impl<P: AnyPool> Rig<P> {
    pub const DIALECT: Dialect = P::Adapter::DIALECT;

    pub async fn new(setting: Setting) -> Self {
        let (turn, folder) = (AT_ONCE.acquire().await.unwrap(), tempfile::tempdir().unwrap());
        let url = match (Self::DIALECT, setting) {
            (Dialect::Sqlite, _) => folder.path().join("keys.db").display().to_string(),
            (Dialect::MySql, _) => variable("IDEM_MYSQL_URL"),
            (_, Setting::Level(level)) => postgres_database::<P>("isolation", level).await,
            (_, Setting::ReadOnly) => postgres_database::<P>("read_only", "on").await,
            _ => variable("IDEM_POSTGRES_URL"),
        };
        let setup = match (Self::DIALECT, setting) {
            // Not the server's lock wait, so that a store cannot pass by resetting it.
            (Dialect::MySql, Setting::Level(level)) => format!(
                "SET SESSION TRANSACTION ISOLATION LEVEL {level}; SET innodb_lock_wait_timeout = 77"
            ),
            (Dialect::Sqlite, Setting::Journal(mode)) => format!(
                "PRAGMA busy_timeout = 4321; PRAGMA synchronous = OFF; PRAGMA journal_mode = {mode}"
            ),
            // No rule cuts the power. The pragma reads the schema, and so can meet a lock.
            (Dialect::Sqlite, _) => {
                "PRAGMA busy_timeout = 60000; PRAGMA synchronous = OFF; PRAGMA busy_timeout = 0"
                    .into()
            }
            _ => String::new(),
        };
        let keys = format!("keys_{:x}", u128::from_be_bytes(Token::random().0));
        let store = || SqlStore::new(P::open(&url, &setup)).with_table(&keys).unwrap();
        let (stores, effects) = ([store(), store()], format!("{keys}_effects"));
        let rig = Self { stores, url, keys, effects, _kept: (folder, turn) };

        let columns = "label VARCHAR(64), step INTEGER, PRIMARY KEY (label, step)";
        let effects = format!("CREATE TABLE {} ({columns})", rig.effects);
        rig.change_schema(&(rig.stores[0].schema() + &effects)).await.unwrap();
        rig
    }

    pub fn pool(&self, store: usize) -> &P {
        self.stores[store].pool()
    }

    /// A store in the same table, on a new pool.
    pub fn store_on(&self, url: &str, setup: &str) -> SqlStore<P::Adapter> {
        SqlStore::new(P::open(url, setup)).with_table(&self.keys).unwrap()
    }

    pub fn handles(self) -> Handles {
        let [first, second] = self.stores.clone();
        Handles::new(first, second).keeping(self)
    }

    pub async fn count(&self, table: &str) -> usize {
        let count = format!("SELECT COUNT(*) FROM {table}");
        Self::number(&mut *self.pool(0).borrow().await, &count).await.unwrap() as usize
    }

    async fn number(connection: &mut P::Connection, query: &str) -> Result<i64, Error> {
        let text = connection.text(&format!("SELECT CAST(({query}) AS CHAR(20))")).await?;
        Ok(text.trim().parse().unwrap())
    }

    async fn change_schema(&self, script: &str) -> Result<(), Error> {
        let script = match Self::DIALECT {
            Dialect::Postgres => &format!("BEGIN READ WRITE; {script}; COMMIT"),
            _ => script,
        };
        self.pool(0).borrow().await.script(script).await
    }
}

impl<P: AnyPool> Drop for Rig<P> {
    fn drop(&mut self) {
        // A broken rule can leave a lock behind, and its tables with it.
        if Self::DIALECT != Dialect::Sqlite
            && !std::thread::panicking()
            && let Ok(runtime) = Handle::try_current()
            && runtime.runtime_flavor() == RuntimeFlavor::MultiThread
        {
            let script = format!("DROP TABLE {}, {}", self.keys, self.effects);
            let removing = timeout(Duration::from_secs(5), self.change_schema(&script));
            drop(block_in_place(|| runtime.block_on(removing)));
        }
    }
}

fn failure(error: Error) -> StoreError {
    let Error::DatabaseError(_, answer) = &error else { return StoreError::unavailable(error) };
    match answer.sqlstate().map(|it| it.to_string()).as_deref() {
        Some("40001" | "40P01") => StoreError::new(StoreErrorKind::Conflict, error.to_string()),
        _ => StoreError::unavailable(error),
    }
}

#[async_trait]
impl<P: AnyPool> Fixture for Rig<P> {
    type Store = SqlStore<P::Adapter>;
    type Connection = P::Connection;
    type Pooled = P::Loan;

    fn stores(&self) -> [Self::Store; 2] {
        self.stores.clone()
    }

    fn single_writer(&self) -> bool {
        Self::DIALECT == Dialect::Sqlite
    }

    async fn connect(&self, store: usize) -> Result<P::Loan, StoreError> {
        Ok(self.pool(store).borrow().await)
    }

    async fn begin(&self, connection: &mut P::Connection) -> Result<(), StoreError> {
        connection.begin().await.map_err(failure)
    }

    async fn commit(&self, connection: &mut P::Connection) -> Result<(), StoreError> {
        connection.commit().await.map_err(failure)
    }

    async fn rollback(&self, connection: &mut P::Connection) -> Result<(), StoreError> {
        connection.rollback().await.map_err(failure)
    }

    async fn write_effect(
        &self,
        connection: &mut P::Connection,
        label: &str,
        step: i32,
    ) -> Result<(), StoreError> {
        let insert = format!("INSERT INTO {} VALUES ('{label}', {step})", self.effects);
        connection.script(&insert).await.map_err(failure)
    }

    async fn count_effects(
        &self,
        connection: &mut P::Connection,
        label: &str,
    ) -> Result<i64, StoreError> {
        let count = format!("SELECT COUNT(*) FROM {} WHERE label = '{label}'", self.effects);
        Self::number(connection, &count).await.map_err(failure)
    }

    async fn session(&self, connection: &mut P::Connection) -> Result<String, StoreError> {
        let query = match Self::DIALECT {
            Dialect::MySql => {
                "SELECT CONCAT_WS(' ', @@innodb_lock_wait_timeout, @@completion_type)"
            }
            Dialect::Sqlite => "SELECT CAST(timeout AS TEXT) FROM pragma_busy_timeout",
            _ => {
                "SELECT concat_ws(' ', current_setting('lock_timeout'), \
                 current_setting('enable_seqscan'), current_setting('transaction_isolation'))"
            }
        };
        connection.text(query).await.map_err(failure)
    }
}
