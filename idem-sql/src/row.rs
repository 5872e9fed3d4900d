//! Reads a record from a row.

use crate::{Column, Value};
use idem_store::{Fingerprint, Id, Record, State, StoreError, StoreErrorKind, Token};
use std::time::{Duration, SystemTime};

/// The version of the row's layout that this release reads and writes.
pub(crate) const FORMAT: i64 = 1;

pub(crate) const COLUMNS: &[Column] = {
    use Column::{Bytes, Int};
    &[Bytes, Bytes, Int, Int, Int, Bytes, Bytes, Bytes, Int, Int, Int, Int, Bytes, Bytes]
};

/// The select list that [`Row::decode`] reads.
pub(crate) fn select_list(now: &str, bigint: &str) -> String {
    format!(
        "scope, idem_key, expires_ms, {now}, CAST(format AS {bigint}), fingerprint, generation, \
         owner, CAST(attempt AS {bigint}), CAST(released AS {bigint}), created_ms, lease_end_ms, \
         checkpoint, response"
    )
}

pub(crate) struct Row {
    pub(crate) scope: Vec<u8>,
    pub(crate) key: Vec<u8>,
    pub(crate) expires_ms: i64,
    /// `None` if it has expired. One unreadable record does not fail the others in its batch.
    pub(crate) record: Result<Option<Record>, StoreError>,
}

impl Row {
    pub(crate) fn decode(values: Vec<Value>) -> Result<Self, StoreError> {
        let mut values = Values(values.into_iter());
        let mut head = || Some((values.bytes()??, values.bytes()??, values.int()?, values.int()?));
        let (scope, key, expires_ms, now) = head().ok_or_else(damaged)?;
        let record = match values.int() {
            _ if expires_ms <= now => Ok(None),
            Some(FORMAT) => values.record(expires_ms, now).map(Some).ok_or_else(damaged),
            _ => Err(StoreError::new(
                StoreErrorKind::Unreadable,
                "the record is in a format that this release does not know; upgrade idem",
            )),
        };
        Ok(Self { scope, key, expires_ms, record })
    }

    pub(crate) fn is(&self, id: &Id) -> bool {
        self.key == id.key().as_bytes() && self.scope == id.scope().as_bytes()
    }

    pub(crate) fn id(&self) -> Option<Id> {
        Id::from_stored(str::from_utf8(&self.scope).ok()?, str::from_utf8(&self.key).ok()?).ok()
    }
}

pub(crate) fn damaged() -> StoreError {
    StoreError::new(StoreErrorKind::Unreadable, "the record is damaged")
}

pub(crate) struct Values(pub(crate) std::vec::IntoIter<Value>);

impl Values {
    pub(crate) fn int(&mut self) -> Option<i64> {
        if let Value::Int(int) = self.0.next()? { Some(int) } else { None }
    }

    pub(crate) fn bytes(&mut self) -> Option<Option<Vec<u8>>> {
        if let Value::Bytes(bytes) = self.0.next()? { Some(bytes) } else { None }
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes()??.try_into().ok()
    }

    fn record(&mut self, expires_ms: i64, now: i64) -> Option<Record> {
        let between = |from: i64, to: i64| {
            Duration::from_millis(to.saturating_sub(from).try_into().unwrap_or(0))
        };
        let fingerprint = Fingerprint(self.array()?);
        let (generation, owner) = (Token(self.array()?), Token(self.array()?));
        let (attempt, released) = (self.int()?.try_into().ok()?, self.int()? != 0);
        let created_at = SystemTime::UNIX_EPOCH.checked_add(between(0, self.int()?))?;
        let (lease_left, checkpoint) = (between(now, self.int()?), self.bytes()?.map(Into::into));
        let state = match self.bytes()? {
            Some(response) => State::Done(response.into()),
            None => State::Claimed { lease_left, checkpoint, released },
        };
        let expires_in = Some(between(now, expires_ms));
        Some(Record { fingerprint, generation, owner, attempt, state, created_at, expires_in })
    }
}
