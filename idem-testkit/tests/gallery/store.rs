//! A store that is right but for one flaw.

use crate::{
    Flaw::{self, *},
    database::{Connection, Database, Key, LOCK_WAIT, NEVER, Pool, Row},
};
use idem_core::{
    Bytes, Change, Claim, Claimed, Condition, Id, IdempotencyStore, Page, Record, State,
    StoreError, Update, async_trait,
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

#[derive(Clone)]
pub struct Store {
    flaw: Option<Flaw>,
    pub database: Arc<Database>,
    pub pool: Arc<Pool>,
    cache: Arc<Mutex<BTreeMap<Id, Record>>>,
}

impl Store {
    pub fn pair(flaw: Option<Flaw>, seed: u64) -> [Self; 2] {
        let database = Database::new(seed);
        let handle =
            |database| Self { flaw, pool: Pool::new(&database), database, cache: <_>::default() };
        [database.clone(), database].map(handle)
    }

    pub fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    pub fn key(&self, id: &Id) -> Key {
        let (scope, key) = (id.scope().to_owned(), id.key().to_owned());
        match self.flaw {
            Some(FoldsTheKeysCase) => (scope, key.to_lowercase()),
            Some(IgnoresTrailingSpaces) => (scope.trim_end_matches(' ').into(), key),
            Some(CutsTheKeyShort) => (scope, key.chars().take(191).collect()),
            Some(JoinsScopeAndKeyWithAColon) => (String::new(), format!("{scope}:{key}")),
            _ => (scope, key),
        }
    }

    fn body(&self, bytes: &Bytes) -> Option<Bytes> {
        match self.flaw {
            Some(StoresBodiesAsText) => Some(String::from_utf8_lossy(bytes).into_owned().into()),
            Some(CutsBodiesAt64Kibibytes) => Some(bytes.slice(..bytes.len().min(65_535))),
            Some(StoresEmptyAsNull) if bytes.is_empty() => None,
            _ => Some(bytes.clone()),
        }
    }

    fn now(&self, connection: &Connection) -> Duration {
        match &connection.open {
            Some(open) if self.has(ReadsTheClockAtBegin) => open.began,
            _ => self.database.now(),
        }
    }

    fn after(&self, start: Duration, time: Duration) -> Duration {
        match self.flaw {
            Some(CountsWholeSeconds) => start + Duration::from_secs(time.as_secs()),
            Some(CountsIn32Bits) => start + Duration::from_millis((time.as_millis() as u32).into()),
            _ => start + time,
        }
    }

    pub fn record(&self, row: Option<&Row>) -> Option<Record> {
        let now = self.database.now();
        row.filter(|row| now < row.expiry || self.has(ExpiresOnlyOnPurge)).map(|row| row.at(now))
    }

    pub async fn claim_on(&self, on: &mut Connection, claim: &Claim, wait: Duration) -> Claimed {
        let key = self.key(&claim.id);
        let locked =
            if self.has(LocksTheWholeScope) { (key.0.clone(), "".into()) } else { key.clone() };
        let Some(lock) = on.lock(&locked, wait).await else { return Claimed::Busy };
        let old = on.read(&key);
        let found = self.record(old.as_ref());
        let lapsed = |it: &Record| Condition::Lapsed(it.owner).admits(it);
        if let Some(found) = found.filter(|it| !(self.has(FreesALapsedClaim) && lapsed(it))) {
            if self.has(ExtendsTheExpiryOnEachRetry) {
                let expiry = self.now(on) + claim.lease + claim.retention;
                on.write(|it| it.keys.insert(key, old.map(|old| Row { expiry, ..old })));
            } else if self.has(WinsIfTheRecordVanished) {
                drop(lock);
                self.database.round_trip().await;
                return self
                    .record(on.read(&key).as_ref())
                    .map_or(Claimed::Won(()), Claimed::Found);
            }
            return Claimed::Found(found);
        }
        if self.has(ChecksAndThenInserts)
            || self.has(ReplacesAnExpiredRowUnchecked) && old.is_some()
        {
            drop(lock);
            self.database.round_trip().await;
        }

        let mut row = self.new_row(claim, self.now(on));
        if let (State::Claimed { checkpoint, .. }, Some(old)) = (&mut row.record.state, old)
            && let State::Claimed { checkpoint: stale, .. } = old.record.state
            && self.has(KeepsAnExpiredCheckpoint)
        {
            *checkpoint = stale;
        }
        if self.has(SetsTheExpiryInASecondCall) {
            on.write(|it| it.keys.insert(key.clone(), Some(Row { expiry: NEVER, ..row.clone() })));
            self.database.round_trip().await;
        }
        on.write(|it| it.keys.insert(key, Some(row)));
        Claimed::Won(())
    }

    fn new_row(&self, claim: &Claim, mut now: Duration) -> Row {
        if self.has(TrustsTheCallersClock) {
            now -= SystemTime::now().duration_since(claim.created_at).unwrap_or_default();
        }
        let lease_end = self.after(now, claim.lease);
        let expiry = self.after(lease_end, claim.retention);
        Row { id: claim.id.clone(), record: claim.record(), lease_end, expiry }
    }

    fn admits(&self, condition: Condition, record: &Record) -> bool {
        let (owner, lapsed) = (record.owner, Condition::Lapsed(record.owner).admits(record));
        match (self.flaw, condition) {
            (Some(WritesUnfenced), Condition::Owner(_)) => Condition::Owner(owner).admits(record),
            (Some(ReplacesAResponse), Condition::Owner(token)) => token == owner,
            (Some(RefusesALateOwner), Condition::Owner(_)) if lapsed => false,
            (Some(TakesOverALiveLease), Condition::Lapsed(it)) => {
                Condition::Owner(it).admits(record)
            }
            _ => condition.admits(record),
        }
    }

    pub async fn update_on(
        &self,
        on: &mut Connection,
        update: &Update,
    ) -> Result<bool, StoreError> {
        let key = self.key(&update.id);
        let lock = on.lock(&key, LOCK_WAIT).await.ok_or(StoreError::unavailable("lock timeout"))?;
        let hinted = update.origin.as_ref().filter(|_| self.has(TrustsTheHint));
        let old = hinted.map(|origin| self.new_row(origin, self.now(on))).or(on.read(&key));
        let admitted =
            self.record(old.as_ref()).is_some_and(|it| self.admits(update.condition, &it));
        let Some(old) = old.filter(|_| admitted) else { return Ok(false) };
        if self.has(ChecksAndThenUpdates) {
            drop(lock);
            self.database.round_trip().await;
        }
        if self.has(UpdatesByDeleteAndInsert) {
            on.write(|it| it.keys.remove(&key));
            self.database.round_trip().await;
        }
        let now = self.now(on);
        let new = self.changed(old.clone(), &update.change, now);
        let is_same = new.as_ref().is_some_and(|new| new.at(now) == old.at(now));
        on.write(|it| it.keys.insert(key, new));
        Ok(!(is_same && self.has(CountsOnlyChangedRows)))
    }

    fn changed(&self, mut row: Row, change: &Change, now: Duration) -> Option<Row> {
        match change {
            Change::Delete => return None,
            Change::Complete { response, retention } => {
                row.record.state = self.body(response).map_or(row.record.state, State::Done);
                if !self.has(KeepsTheClaimsExpiryForTheResponse) {
                    row.expiry = self.after(now, *retention);
                }
            }
            Change::Hold(hold) => {
                if let State::Claimed { checkpoint, released, .. } = &mut row.record.state {
                    let kept = checkpoint.take().filter(|_| !self.has(DropsTheCheckpointOnRenewal));
                    *checkpoint = hold.checkpoint.as_ref().map_or(kept, |new| self.body(new));
                    *released = hold.released || *released && self.has(NeverClearsTheReleasedMark);
                }
                (row.record.owner, row.record.attempt) = (hold.owner, hold.attempt);
                if self.has(ChangesTheGenerationOnTakeover) {
                    row.record.generation = hold.owner;
                }
                row.lease_end = self.after(now, hold.lease);
                if !self.has(RenewsTheLeaseButNotTheExpiry) {
                    row.expiry = self.after(row.lease_end, hold.retention);
                }
            }
        }
        Some(row)
    }

    /// A connection for one call on this key.
    async fn call(&self, id: &Id) -> Connection {
        self.cache.lock().remove(id);
        self.database.round_trip().await;
        self.database.connect()
    }
}

#[async_trait]
impl IdempotencyStore for Store {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        Ok(self.claim_on(&mut self.call(&claim.id).await, claim, Duration::ZERO).await)
    }

    async fn get(&self, id: &Id) -> Result<Option<Record>, StoreError> {
        if let Some(cached) = self.cache.lock().get(id) {
            return Ok(Some(cached.clone()));
        }
        let record = self.record(self.call(id).await.read(&self.key(id)).as_ref());
        if let Some(record) = record.clone().filter(|_| self.has(CachesReadsInEachProcess)) {
            self.cache.lock().insert(id.clone(), record);
        }
        Ok(record)
    }

    async fn update(&self, update: &Update) -> Result<bool, StoreError> {
        self.update_on(&mut self.call(&update.id).await, update).await
    }

    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        self.database.round_trip().await;
        let is_due = |row: &Row| {
            let is_claim = matches!(row.record.state, State::Claimed { .. });
            let end =
                if is_claim && self.has(PurgesLapsedClaims) { row.lease_end } else { row.expiry };
            end <= self.database.now()
        };
        let limit = if self.has(PurgesWithoutALimit) { usize::MAX } else { limit as usize };
        let due = self.database.rows().into_iter().filter(|(_, row)| is_due(row)).take(limit);
        self.database.round_trip().await;

        let (mut connection, mut purged) = (self.database.connect(), 0);
        for (key, _) in due {
            let wait = if self.has(PurgesByKeyUnchecked) { LOCK_WAIT } else { Duration::ZERO };
            if let Some(_lock) = connection.lock(&key, wait).await
                && (self.has(PurgesByKeyUnchecked)
                    || connection.read(&key).is_some_and(|it| is_due(&it)))
            {
                connection.write(|it| it.keys.remove(&key));
                purged += 1;
            }
        }
        Ok(purged)
    }

    async fn claims(&self, after: Option<&str>, limit: u32) -> Result<Page, StoreError> {
        self.database.round_trip().await;
        let claims = self.database.rows().into_iter().filter_map(|(_, row)| {
            let record = self.record(Some(&row))?;
            matches!(record.state, State::Claimed { .. }).then_some((row, record))
        });
        let position = |(index, (row, record)): (usize, (Row, Record))| {
            let cursor = match self.flaw {
                Some(PagesByOffset) => format!("{index:020}"),
                Some(PagesByDeadlineAlone) => format!("{:020}", row.expiry.as_millis()),
                _ => format!("{:?}", row.id),
            };
            (cursor, (row.id, record))
        };
        let mut claims: Vec<_> = claims.enumerate().map(position).collect();
        claims.sort_by(|a, b| a.0.cmp(&b.0));
        claims.retain(|(cursor, _)| Some(cursor.as_str()) > after);
        claims.truncate(limit as usize);
        let next = claims.last().map(|(cursor, _)| cursor.clone());
        Ok(Page { claims: claims.into_iter().map(|(_, claim)| claim).collect(), next })
    }
}
