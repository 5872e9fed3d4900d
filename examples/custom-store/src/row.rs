//! A [`Record`] counts time from now. A row holds deadlines, in microseconds since 1970.

use idem_core::{Bytes, Fingerprint, Record, State, Token};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Fingerprint, generation, owner, attempt and creation time.
type Head = ([u8; 32], [u8; 16], [u8; 16], u32, u64);

/// Then the expiry, a claim's lease deadline and released mark, and the checkpoint or response.
pub type Row<'a> = (Head, u64, Option<(u64, bool)>, Option<&'a [u8]>);

pub fn now() -> u64 {
    since_1970(SystemTime::now())
}

fn since_1970(time: SystemTime) -> u64 {
    later(0, time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

fn later(now: u64, by: Duration) -> u64 {
    now.saturating_add(by.as_micros().try_into().unwrap_or(u64::MAX))
}

pub fn encode(record: &Record, now: u64) -> Row<'_> {
    let Record { fingerprint, generation, owner, attempt, created_at, expires_in, .. } = *record;
    let (lease, body) = match &record.state {
        State::Done(response) => (None, Some(&response[..])),
        State::Claimed { lease_left, checkpoint, released } => {
            (Some((later(now, *lease_left), *released)), checkpoint.as_deref())
        }
    };
    let head = (fingerprint.0, generation.0, owner.0, attempt, since_1970(created_at));
    (head, later(now, expires_in.unwrap_or(Duration::MAX)), lease, body)
}

pub fn is_expired((_, expiry, ..): Row, now: u64) -> bool {
    expiry <= now
}

/// `None` if it has expired.
pub fn decode(row: Row, now: u64) -> Option<Record> {
    let ((fingerprint, generation, owner, attempt, created_at), expiry, lease, body) = row;
    let left = |deadline: u64| Duration::from_micros(deadline.saturating_sub(now));
    let body = body.map(Bytes::copy_from_slice);
    (!is_expired(row, now)).then(|| Record {
        fingerprint: Fingerprint(fingerprint),
        generation: Token(generation),
        owner: Token(owner),
        attempt,
        state: match lease {
            Some((end, released)) => {
                State::Claimed { lease_left: left(end), checkpoint: body, released }
            }
            None => State::Done(body.unwrap_or_default()),
        },
        created_at: UNIX_EPOCH + Duration::from_micros(created_at),
        expires_in: Some(left(expiry)),
    })
}
