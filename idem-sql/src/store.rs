use crate::{
    Pool, Table,
    batch::MAX_BATCHED_RESPONSE_BYTES,
    checkout::Checkout,
    claim::is_plain,
    dialect::{Locks, Place},
    fault::Failure,
    lane::Lane,
    spare::{Loan, Spare},
    sql::{Completion, Sql},
};
use futures_util::FutureExt;
use idem_store::{
    Change, Claim, Claimed, Condition, Id, IdempotencyStore, Page, Record, StoreError,
    StoreErrorKind, Update, async_trait,
};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};
use tokio::sync::Mutex;

/// A store in one table of an SQL database, on the application's own pool. Cheap to clone.
pub struct SqlStore<P> {
    pub(crate) database: Arc<Database<P>>,
    reads: Arc<Lane<Id, Option<Record>>>,
    claims: Arc<Lane<Claim, Claimed>>,
    completions: Arc<Lane<Completion, bool>>,
}

pub(crate) struct Database<P> {
    pool: Arc<P>,
    spare: Arc<Spare>,
    pub(crate) sql: Arc<Sql>,
    /// SQLite's writers poll for its lock and can starve, so this process's queue here instead.
    turn_to_write: Arc<Mutex<()>>,
    /// One bit for each of the last eight claims: set if it found a record.
    recently_found: AtomicU8,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

impl<P: Pool> Database<P> {
    /// Never the spare: the application may write on it, and its pool's hooks must see this task.
    pub(crate) async fn checkout(&self, access: Access) -> Result<Checkout<P>, Failure> {
        // It may be the pool's last connection.
        drop(self.spare.take::<P::Pooled>());
        let queues = access == Access::Write && self.sql.grammar.locks == Locks::SingleWriter;
        let turn = if queues { Some(self.turn_to_write.clone().lock_owned().await) } else { None };
        let pooled = self.pool.acquire().await.map_err(|error| self.sql.failure(error))?;
        Ok(Checkout::new(Loan::new(pooled), self.sql.clone(), turn))
    }

    pub(crate) async fn checkout_for_batch(&self, access: Access) -> Result<Checkout<P>, Failure> {
        let mut checkout = match self.spare.take() {
            Some(loan) => Checkout::new(loan, self.sql.clone(), None),
            None => self.checkout(access).await?,
        };
        // A single writer queues before it borrows, and its pool's pings cross no network.
        if !P::BLOCKS && self.sql.grammar.locks != Locks::SingleWriter {
            checkout.leave_in(self.spare.clone());
        }
        Ok(checkout)
    }
}

impl<P: Pool> SqlStore<P> {
    /// A store in the table `idem_keys`, which [`migrate`](Self::migrate) creates.
    pub fn new(pool: impl Into<P>) -> Self {
        Self::assemble(Arc::new(pool.into()), Table::default())
    }

    /// The same store in another table, named as [`Table::new`] says.
    pub fn with_table(self, name: &str) -> Result<Self, StoreError> {
        Ok(Self::assemble(self.database.pool.clone(), Table::new(name)?))
    }

    /// The pool.
    pub fn pool(&self) -> &P {
        &self.database.pool
    }

    fn assemble(pool: Arc<P>, table: Table) -> Self {
        let sql = Arc::new(Sql::new(P::DIALECT, table));
        let (turn_to_write, recently_found) = Default::default();
        let database =
            Arc::new(Database { pool, spare: Arc::default(), sql, turn_to_write, recently_found });
        macro_rules! lane {
            ($run:ident) => {{
                let database = database.clone();
                Lane::new(Box::new(move |jobs| {
                    let database = database.clone();
                    async move { database.$run(&jobs).await }.boxed()
                }))
            }};
        }
        Self {
            reads: lane!(read_all),
            claims: lane!(claim_all),
            completions: lane!(complete_all),
            database,
        }
    }

    /// Claims through `claiming`, after a read if that is likely to be all that it takes.
    ///
    /// A replay is far cheaper as a read, and a new key is cheaper without one. The order changes
    /// no answer. With a single writer the read always comes first, since it need not queue.
    pub(crate) async fn read_or_claim<T>(
        &self,
        id: &Id,
        claiming: impl Future<Output = Result<Claimed<T>, StoreError>>,
    ) -> Result<Claimed<T>, StoreError> {
        let Database { sql, recently_found, .. } = &*self.database;
        let read_first = sql.grammar.locks == Locks::SingleWriter
            || recently_found.load(Relaxed).count_ones() > 2;
        let found = if read_first { self.get(id).await?.filter(is_plain) } else { None };
        let claimed = match found {
            Some(record) => Claimed::Found(record),
            None => claiming.await?,
        };
        let found = u8::from(matches!(claimed, Claimed::Found(_)));
        recently_found.store(recently_found.load(Relaxed) << 1 | found, Relaxed);
        Ok(claimed)
    }
}

#[async_trait]
impl<P: Pool> IdempotencyStore for SqlStore<P> {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        let claiming = async {
            if let Some(answer) = self.claims.submit(claim.clone()).await {
                return answer;
            }
            let mut checkout = self.database.checkout(Access::Write).await?;
            checkout.session().claim(claim, Place::Leased).await
        };
        self.read_or_claim(&claim.id, claiming).await
    }

    async fn get(&self, id: &Id) -> Result<Option<Record>, StoreError> {
        if let Some(answer) = self.reads.submit(id.clone()).await {
            return answer;
        }
        let mut checkout = self.database.checkout(Access::Read).await?;
        checkout.session().read(&[id], "").await?.pop().map_or(Ok(None), |row| row.record)
    }

    async fn update(&self, update: &Update) -> Result<bool, StoreError> {
        if let (Condition::Owner(owner), &Change::Complete { ref response, retention }) =
            (update.condition, &update.change)
            && response.len() <= MAX_BATCHED_RESPONSE_BYTES
            && let (id, response) = (update.id.clone(), response.clone())
            && let completion = (Completion { id, owner, response, retention })
            && let Some(answer) = self.completions.submit(completion).await
        {
            return answer;
        }
        let mut checkout = self.database.checkout(Access::Write).await?;
        Ok(checkout.session().update(update).await?)
    }

    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        self.database.checkout(Access::Write).await?.session().purge(limit).await
    }

    async fn claims(&self, after: Option<&str>, limit: u32) -> Result<Page, StoreError> {
        let parse = |cursor: &str| {
            let (expires_ms, names) = cursor.split_once('.')?;
            let (scope, key) = names.split_once('.')?;
            Some((expires_ms.parse().ok()?, hex::decode(scope).ok()?, hex::decode(key).ok()?))
        };
        let (expires_ms, scope, key) = parse(after.unwrap_or("0..")).ok_or_else(|| {
            StoreError::new(StoreErrorKind::Misconfigured, "the cursor is not this store's")
        })?;
        let (sql, limit) = (&self.database.sql, limit.max(1));
        let statement = sql.claims((expires_ms, &scope, &key), limit);
        let mut checkout = self.database.checkout(Access::Read).await?;
        let rows = checkout.session().rows(&statement, sql.grammar.one_key).await?;

        let next = rows.last().filter(|_| rows.len() == limit as usize).map(|last| {
            format!("{}.{}.{}", last.expires_ms, hex::encode(&last.scope), hex::encode(&last.key))
        });
        // A record that cannot be read fails its own requests, and must not hide the others.
        let claims = rows.into_iter().filter_map(|row| Some((row.id()?, row.record.ok()??)));
        Ok(Page { claims: claims.collect(), next })
    }
}

impl<P> Clone for SqlStore<P> {
    fn clone(&self) -> Self {
        Self {
            database: self.database.clone(),
            reads: self.reads.clone(),
            claims: self.claims.clone(),
            completions: self.completions.clone(),
        }
    }
}

impl<P: Pool> fmt::Debug for SqlStore<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStore")
            .field("dialect", &P::DIALECT)
            .field("table", &self.database.sql.table)
            .finish_non_exhaustive()
    }
}
