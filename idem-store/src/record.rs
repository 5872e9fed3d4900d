use crate::Id;
use bytes::Bytes;
use std::{
    fmt,
    time::{Duration, SystemTime},
};

/// A SHA-256 of what was asked for, which tells a retry from another use of the key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub [u8; 32]);

/// 128 random bits that name one owner of a claim, or one generation of a record.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token(pub [u8; 16]);

impl Token {
    /// A token that nobody else has.
    pub fn random() -> Self {
        Self(rand::random())
    }
}

/// What a key holds. An expired record is never reported, whether or not it was purged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The fingerprint of the first claim. It never changes.
    pub fingerprint: Fingerprint,
    /// The owner of the first claim. It never changes, so it tells two uses of a key apart.
    pub generation: Token,
    /// Who holds the claim, or held it when the record was completed.
    pub owner: Token,
    /// 1 for the first claim, then whatever the last [`Hold`](crate::Hold) set.
    pub attempt: u32,
    /// Claimed or done.
    pub state: State,
    /// When the key was first claimed. Shown to operators; it decides nothing.
    pub created_at: SystemTime,
    /// The time left until the record expires, by the store's clock. A store may leave it out
    /// only when [`claim`](crate::IdempotencyStore::claim) finds a response.
    pub expires_in: Option<Duration>,
}

impl Record {
    /// Where the work stands. A live lease counts before the `released` mark.
    pub fn status(&self) -> Status {
        match self.state {
            State::Done(_) => Status::Done,
            State::Claimed { lease_left, .. } if !lease_left.is_zero() => Status::InProgress,
            State::Claimed { released: true, .. } => Status::Released,
            State::Claimed { released: false, .. } => Status::Abandoned,
        }
    }
}

/// What a [`Record`] means, as the engine, [`Stats`] and the `idem` command all read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// A claim with a live lease.
    InProgress,
    /// A claim whose lease has lapsed. Its work may have had an effect.
    Abandoned,
    /// A claim that `Lease::free` or `idem resolve --release` left with its checkpoint, for the
    /// next retry to resume.
    Released,
    /// A record with a response.
    Done,
}

/// The two things that a [`Record`] can hold.
#[derive(Clone, PartialEq, Eq)]
pub enum State {
    /// The work has no response yet.
    Claimed {
        /// The time left on the lease, by the store's clock. Zero once it has lapsed.
        lease_left: Duration,
        /// The last checkpoint, byte for byte. Empty is not the same as none.
        checkpoint: Option<Bytes>,
        /// Whether the next retry may resume the claim. See [`Status::Released`].
        released: bool,
    },
    /// The response, byte for byte. It can be empty.
    Done(Bytes),
}

/// One step through the claims in a store.
#[derive(Clone, Debug, Default)]
pub struct Page {
    /// Records in [`State::Claimed`]. It can be empty before the last page.
    pub claims: Vec<(Id, Record)>,
    /// Where to go on, in a form of the store's choosing. `None` after the last page.
    pub next: Option<String>,
}

/// How many records a store holds, by [`Status`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Claims with a live lease.
    pub in_progress: u64,
    /// Claims whose lease has lapsed, and that nobody resolved.
    pub abandoned: u64,
    /// Claims that wait for a retry to resume from their checkpoint.
    pub released: u64,
    /// Records with a response.
    pub done: u64,
    /// Records that wait to be purged.
    pub expired: u64,
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Token {
    // Four bytes tell tokens apart in a log, and are not enough to write as the owner.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}…", hex::encode(&self.0[..4]))
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Claimed { lease_left, checkpoint, released } => f
                .debug_struct("Claimed")
                .field("lease_left", lease_left)
                .field("checkpoint_bytes", &checkpoint.as_ref().map(Bytes::len))
                .field("released", released)
                .finish(),
            Self::Done(response) => {
                f.debug_struct("Done").field("response_bytes", &response.len()).finish()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Claim;

    #[test]
    fn a_live_lease_is_in_progress_whatever_its_mark() {
        let (live, lapsed) = (Duration::from_millis(1), Duration::ZERO);
        let first = Claim::new(Id::shared("k").unwrap(), Fingerprint([0; 32]), live, live).record();
        let claimed =
            |lease_left, released| State::Claimed { lease_left, checkpoint: None, released };
        for (state, status) in [
            (claimed(live, false), Status::InProgress),
            (claimed(live, true), Status::InProgress),
            (claimed(lapsed, false), Status::Abandoned),
            (claimed(lapsed, true), Status::Released),
            (State::Done(Bytes::new()), Status::Done),
        ] {
            assert_eq!(Record { state, ..first.clone() }.status(), status);
        }
    }
}
