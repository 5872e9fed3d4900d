//! The reference model of one key, written from the contract and sharing no code with a store.
//!
//! It has no clock. A lease is zero or outlasts the rule, and a record either outlasts the rule or
//! expires before the next call.

use crate::waiting::BLINK;
use idem_core::{Bytes, Change, Claim, Condition, Fingerprint, Record, State, Token, Update};

/// A record without its times.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) generation: Token,
    pub(crate) owner: Token,
    pub(crate) attempt: u32,
    pub(crate) body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Body {
    Claimed { live: bool, checkpoint: Option<Bytes>, released: bool },
    Done(Bytes),
}

impl From<Record> for Shape {
    fn from(record: Record) -> Self {
        let Record { fingerprint, generation, owner, attempt, state, .. } = record;
        let body = match state {
            State::Claimed { lease_left, checkpoint, released } => {
                Body::Claimed { live: !lease_left.is_zero(), checkpoint, released }
            }
            State::Done(response) => Body::Done(response),
        };
        Self { fingerprint, generation, owner, attempt, body }
    }
}

impl Shape {
    pub(crate) fn of(claim: &Claim) -> Self {
        claim.record().into()
    }

    pub(crate) fn admits(&self, condition: Condition) -> bool {
        match (&self.body, condition) {
            (Body::Done(_), _) => false,
            (_, Condition::Owner(token)) => token == self.owner,
            (Body::Claimed { live, .. }, Condition::Lapsed(token)) => token == self.owner && !live,
            (_, Condition::Generation(token)) => token == self.generation,
        }
    }

    /// What the key holds once the change is applied.
    pub(crate) fn after(&self, change: &Change) -> Option<Self> {
        let changed = match (change, &self.body) {
            (Change::Hold(hold), Body::Claimed { checkpoint, .. }) => {
                let (live, released) = (!hold.lease.is_zero(), hold.released);
                let checkpoint = hold.checkpoint.clone().or(checkpoint.clone());
                let body = Body::Claimed { live, checkpoint, released };
                Self { owner: hold.owner, attempt: hold.attempt, body, ..*self }
            }
            (Change::Complete { response, .. }, _) => {
                Self { body: Body::Done(response.clone()), ..*self }
            }
            _ => return None,
        };
        (!expires_at_once(change)).then_some(changed)
    }
}

pub(crate) fn expires_at_once(change: &Change) -> bool {
    match change {
        Change::Hold(hold) => hold.lease + hold.retention <= BLINK,
        Change::Complete { retention, .. } => *retention <= BLINK,
        Change::Delete => false,
    }
}

/// One call with the store's answer.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// The claim won if it found nothing.
    Claim {
        claim: Claim,
        found: Option<Shape>,
    },
    Get {
        found: Option<Shape>,
    },
    Update {
        update: Update,
        applied: bool,
    },
}

impl Event {
    /// Whether a key that holds `held` gives this answer, and what it holds afterwards.
    pub(crate) fn step(&self, held: &Option<Shape>) -> (bool, Option<Shape>) {
        match self {
            Self::Claim { claim, found } => {
                (found == held, held.clone().or_else(|| Some(Shape::of(claim))))
            }
            Self::Get { found } => (found == held, held.clone()),
            Self::Update { update, applied } => match held {
                Some(shape) if shape.admits(update.condition) => {
                    (*applied, shape.after(&update.change))
                }
                _ => (!applied, held.clone()),
            },
        }
    }
}
