//! A store on the embedded database redb, written against `idem-core` alone.
//!
//! ```
//! use custom_store::RedbStore;
//! use idem_core::{Idempotency, Request};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let directory = tempfile::tempdir()?;
//! let idem = Idempotency::new(RedbStore::open(directory.path().join("keys.redb")).await?);
//! let request = Request::new("customer-7", "key-1")?.json("charge", &1250)?;
//! let first = idem.run(&request, |_| async { std::io::Result::Ok(1) }).await?;
//! let retry = idem.run(&request, |_| async { std::io::Result::Ok(2) }).await?;
//! assert_eq!((first, retry), (1, 1));
//! # Ok(()) }
//! ```

mod row;

use idem_core::{
    BoxError, Claim, Claimed, Id, IdempotencyStore, Page, Record, Status, StoreError, Update,
    async_trait,
};
use redb::{Database, ReadableDatabase, ReadableTable, Table, TableDefinition};
use row::Row;
use std::{ops::Bound, path::PathBuf, sync::Arc};

/// Scope and key stay apart, so no two ids share a row.
type Name = (&'static str, &'static str);

const RECORDS: TableDefinition<Name, Row> = TableDefinition::new("idem_records_1");

/// Keeps records in one redb file. Clones share it.
#[derive(Clone)]
pub struct RedbStore(Arc<Database>);

impl RedbStore {
    /// Opens the file, and creates it if it is missing.
    pub async fn open(path: impl Into<PathBuf>) -> Result<Self, StoreError> {
        let path = path.into();
        let store = Self(Arc::new(blocking(|| Ok(Database::create(path)?)).await?));
        store.write(|_, _| Ok(())).await?;
        Ok(store)
    }

    /// redb has one writer at a time, which makes each check and its change atomic. The commit is
    /// on disk when this returns, and a dropped future leaves the closure to finish whole.
    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Table<Name, Row>, u64) -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let database = self.0.clone();
        blocking(move || {
            let transaction = database.begin_write()?;
            // The clock is read after the wait for the lock, or a lease would start in the past.
            let answer = change(&mut transaction.open_table(RECORDS)?, row::now())?;
            transaction.commit()?;
            Ok(answer)
        })
        .await
    }
}

async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T, BoxError> + Send + 'static,
) -> Result<T, StoreError> {
    let finished = tokio::task::spawn_blocking(call).await.map_err(StoreError::unavailable)?;
    finished.map_err(StoreError::unavailable)
}

fn name(id: &Id) -> (&str, &str) {
    (id.scope(), id.key())
}

fn find(
    table: &impl ReadableTable<Name, Row<'static>>,
    id: &Id,
    now: u64,
) -> redb::Result<Option<Record>> {
    Ok(table.get(name(id))?.and_then(|found| row::decode(found.value(), now)))
}

#[async_trait]
impl IdempotencyStore for RedbStore {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        let (id, record) = (claim.id.clone(), claim.record());
        self.write(move |table, now| {
            if let Some(found) = find(table, &id, now)? {
                return Ok(Claimed::Found(found));
            }
            table.insert(name(&id), row::encode(&record, now))?;
            Ok(Claimed::Won(()))
        })
        .await
    }

    async fn get(&self, id: &Id) -> Result<Option<Record>, StoreError> {
        let (database, id) = (self.0.clone(), id.clone());
        blocking(move || Ok(find(&database.begin_read()?.open_table(RECORDS)?, &id, row::now())?))
            .await
    }

    async fn update(&self, update: &Update) -> Result<bool, StoreError> {
        let Update { id, condition, change, .. } = update.clone();
        self.write(move |table, now| {
            let found = find(table, &id, now)?.filter(|record| condition.admits(record));
            let Some(record) = found else { return Ok(false) };
            match change.applied_to(record) {
                Some(record) => table.insert(name(&id), row::encode(&record, now))?,
                None => table.remove(name(&id))?,
            };
            Ok(true)
        })
        .await
    }

    /// It reads every row. A store for many keys would keep a second table, ordered by expiry.
    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        self.write(move |table, now| {
            let expired = table.extract_if(.., |_, row| row::is_expired(row, now))?;
            Ok(expired.take(limit as usize).try_fold(0, |count, row| row.map(|_| count + 1))?)
        })
        .await
    }

    async fn claims(&self, after: Option<&str>, limit: u32) -> Result<Page, StoreError> {
        let (database, after) = (self.0.clone(), after.map(str::to_owned));
        blocking(move || {
            let (table, now) = (database.begin_read()?.open_table(RECORDS)?, row::now());
            // A cursor is `SCOPE KEY`, and a key has no space.
            let start = after.as_deref().and_then(|it| it.rsplit_once(' ')).unwrap_or_default();
            let mut page = Page::default();
            for entry in table.range((Bound::Excluded(start), Bound::Unbounded))? {
                let (name, row) = entry?;
                let (scope, key) = name.value();
                let record = row::decode(row.value(), now);
                if let Some(record) = record.filter(|it| it.status() != Status::Done) {
                    page.claims.push((Id::from_stored(scope, key)?, record));
                    if page.claims.len() >= limit as usize {
                        page.next = Some(format!("{scope} {key}"));
                        break;
                    }
                }
            }
            Ok(page)
        })
        .await
    }
}
