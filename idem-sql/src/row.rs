//! Reads a record from a row.

use crate::{Column, Value};
use idem_store::{Fingerprint, Id, Record, State, StoreError, StoreErrorKind, Token};
use std::time::{Duration, SystemTime};

/// The version of the row's layout that this release reads and writes.
pub(crate) const FORMAT: i64 = 1;

pub(crate) const COLUMNS: &[Column] = {
    use Column::{Bytes, Int};
    &[Bytes, Bytes, Int, Int, Int, Bytes, Bytes, Bytes, Int, Int, Int, Int, Int, Bytes, Bytes]
};

/// The select list that [`Row::decode`] reads.
pub(crate) fn select_list(now: &str, bigint: &str) -> String {
    format!(
        "scope, idem_key, expires_ms, {now}, CAST(format AS {bigint}), fingerprint, generation, \
         owner, CAST(attempt AS {bigint}), CAST(released AS {bigint}), created_ms, lease_end_ms, \
         CAST(done AS {bigint}), checkpoint, response"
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

    fn flag(&mut self) -> Option<bool> {
        self.int().filter(|int| matches!(int, 0 | 1)).map(|int| int == 1)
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
        let (attempt, released) = (self.int()?.try_into().ok()?, self.flag()?);
        let created_at = SystemTime::UNIX_EPOCH.checked_add(between(0, self.int()?))?;
        let (lease_left, done) = (between(now, self.int()?), self.flag()?);
        let checkpoint = self.bytes()?.map(Into::into);
        let state = match (done, self.bytes()?) {
            (true, Some(response)) => State::Done(response.into()),
            (false, None) => State::Claimed { lease_left, checkpoint, released },
            // Finished work whose response was blanked must not pass for an abandoned claim.
            _ => return None,
        };
        let expires_in = Some(between(now, expires_ms));
        Some(Record { fingerprint, generation, owner, attempt, state, created_at, expires_in })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    const EXPIRES: usize = 2;
    const VERSION: usize = 4;

    /// `Value` has no `Debug`, since it can hold a body.
    type Cell = Result<i64, Option<Vec<u8>>>;

    fn decode(cells: Vec<Cell>) -> Result<Option<Record>, StoreError> {
        let values = cells.into_iter().map(|cell| cell.map_or_else(Value::Bytes, Value::Int));
        Row::decode(values.collect())?.record
    }

    fn is_unreadable(cells: Vec<Cell>) -> bool {
        decode(cells).is_err_and(|error| error.kind() == StoreErrorKind::Unreadable)
    }

    fn sound(response: Option<Vec<u8>>) -> Vec<Cell> {
        let (bytes, done) = (|length| Err(Some(vec![b'k'; length])), response.is_some().into());
        let head = [bytes(4), bytes(3), Ok(9000), Ok(1000), Ok(FORMAT)];
        let body = [bytes(32), bytes(16), bytes(16), Ok(1), Ok(0), Ok(500), Ok(3000), Ok(done)];
        head.into_iter().chain(body).chain([Err(None), Err(response)]).collect()
    }

    fn bytes() -> impl Strategy<Value = Option<Vec<u8>>> {
        proptest::option::of(vec(any::<u8>(), 0..40))
    }

    fn cell() -> impl Strategy<Value = Cell> {
        let int = prop_oneof![any::<i64>(), -2..3i64, Just(i64::MIN), Just(i64::MAX)];
        prop_oneof![int.prop_map(Ok), bytes().prop_map(Err)]
    }

    /// Whether no release writes this where a sound row has `before`.
    fn is_damage(column: usize, before: &Cell, after: &Cell) -> bool {
        match (column, before, after) {
            (_, Ok(_), Err(_)) | (_, Err(_), Ok(_)) | (0 | 1, _, Err(None)) => true,
            (VERSION | 12, ..) => before != after,
            (5..=7, Err(a), Err(b)) | (14, Err(a), Err(b)) if a.is_some() != b.is_some() => true,
            (5..=7, Err(Some(a)), Err(Some(b))) => a.len() != b.len(),
            (8, _, &Ok(attempt)) => u32::try_from(attempt).is_err(),
            (9, _, Ok(released)) => !(0..=1).contains(released),
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_sound_row_gives_its_state(response in bytes()) {
            let lease_left = Duration::from_secs(2);
            let claimed = State::Claimed { lease_left, checkpoint: None, released: false };
            let state = response.clone().map_or(claimed, |it| State::Done(it.into()));
            prop_assert_eq!(decode(sound(response)).unwrap().unwrap().state, state);
        }

        #[test]
        fn a_damaged_or_newer_row_is_an_error(
            response in bytes(),
            column in 0..COLUMNS.len(),
            cell in cell(),
        ) {
            let mut cells = sound(response);
            prop_assert!(is_unreadable(cells[..column].to_vec()), "a row that is cut short");
            let is_damage = is_damage(column, &cells[column], &cell);
            cells[column] = cell;
            prop_assert_eq!(is_unreadable(cells), is_damage);
        }

        #[test]
        fn only_an_expired_row_is_a_miss(changes in vec((0..COLUMNS.len(), cell()), 0..8)) {
            let mut cells = sound(None);
            changes.into_iter().for_each(|(column, cell)| cells[column] = cell);
            let has_expired = cells[EXPIRES] <= cells[EXPIRES + 1];
            prop_assert!(!matches!(decode(cells), Ok(None)) || has_expired);
        }
    }
}
