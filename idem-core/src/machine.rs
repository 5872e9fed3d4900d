//! The protocol. Every mode, backend and interface decides here, and nothing here does I/O.
//!
//! | The key holds | Same fingerprint | Another fingerprint |
//! |---|---|---|
//! | nothing, or an expired record | run | run |
//! | a claim with a live lease | wait, then in progress | mismatch |
//! | an abandoned claim | outcome unknown, or take over if resuming | mismatch |
//! | a claim released with its checkpoint | take over | mismatch |
//! | a response | replay | mismatch |

use crate::Error;
use idem_store::{
    Bytes, Change, Claim, Condition, Fingerprint, Hold, Record, State, Status, Token, Update,
};
use std::time::Duration;

/// What a key held before an attempt claimed it, and so what the attempt may leave behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Prior {
    Nothing,
    /// A claim that [`Exit::Free`] left with its checkpoint.
    Released,
    /// An earlier attempt or phase may have had an effect.
    Abandoned,
}

/// What a caller does about the record that its claim found.
pub(crate) enum Decision {
    /// The record is the caller's own: it took the claim over, or a reply was lost.
    Run,
    Replay(Bytes),
    Wait,
    /// Apply this, then claim again. The record may have gained a checkpoint since it was read,
    /// so only a second look says where to resume.
    TakeOver(Update, Prior),
    Refuse(Error),
}

pub(crate) fn decide(claim: &Claim, found: &Record, resume: bool) -> Decision {
    if let Some(decision) = follow(claim.fingerprint, found.fingerprint, response(found)) {
        return decision.map_or_else(Decision::Refuse, Decision::Replay);
    }
    if found.owner == claim.owner {
        return Decision::Run;
    }
    match lapsed(found) {
        None => Decision::Wait,
        Some(Prior::Abandoned) if !resume => Decision::Refuse(Error::OutcomeUnknown),
        Some(prior) => {
            let hold = Change::Hold(hold(claim, found.attempt.saturating_add(1)));
            let condition = Condition::Lapsed(found.owner);
            Decision::TakeOver(Update::new(claim.id.clone(), condition, hold), prior)
        }
    }
}

/// The answer that a fingerprint and a committed response settle by themselves. This is all that
/// a duplicate may conclude from what another caller in its process saw.
pub(crate) fn follow(
    own: Fingerprint,
    held: Fingerprint,
    response: Option<&Bytes>,
) -> Option<Result<Bytes, Error>> {
    if own == held { response.cloned().map(Ok) } else { Some(Err(Error::Mismatch)) }
}

/// What a record means to somebody who holds a ticket, or whose write was just refused: the
/// response that came first, or none yet. `None` if that use of the key is over.
pub(crate) fn standing(generation: Token, found: Option<&Record>) -> Option<Option<Bytes>> {
    found.filter(|record| record.generation == generation).map(|record| response(record).cloned())
}

/// The owner of a claim that was only taken to be looked at since this attempt held it: no retry
/// took it over, and nobody resolved it.
pub(crate) fn examiner(generation: Token, attempt: u32, found: Option<Record>) -> Option<Token> {
    let record = found.filter(|it| it.generation == generation && it.attempt == attempt)?;
    matches!(record.state, State::Claimed { released: false, .. }).then_some(record.owner)
}

/// The state of a claim that nobody is working on.
pub(crate) fn lapsed(record: &Record) -> Option<Prior> {
    match record.status() {
        Status::Abandoned => Some(Prior::Abandoned),
        Status::Released => Some(Prior::Released),
        Status::InProgress | Status::Done => None,
    }
}

pub(crate) fn lease_left(record: &Record) -> Duration {
    match record.state {
        State::Claimed { lease_left, .. } => lease_left,
        State::Done(_) => Duration::ZERO,
    }
}

pub(crate) fn response(record: &Record) -> Option<&Bytes> {
    match &record.state {
        State::Done(response) => Some(response),
        State::Claimed { .. } => None,
    }
}

/// A full lease for the claim's owner.
pub(crate) fn hold(claim: &Claim, attempt: u32) -> Hold {
    let Claim { owner, lease, retention, .. } = *claim;
    Hold { owner, attempt, lease, retention, checkpoint: None, released: false }
}

/// How an attempt ends without a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// It may have had an effect.
    Abandon,
    /// It had no effect, so the key goes back to its [`Prior`].
    Release,
    /// Somebody has checked that the next retry may run, whatever earlier attempts did.
    Free,
}

/// The write that ends an attempt which holds the claim on `terms`.
pub(crate) fn exit(exit: Exit, prior: Prior, has_checkpoint: bool, terms: Hold) -> Change {
    let lapsed = Hold { lease: Duration::ZERO, ..terms };
    match (exit, prior) {
        // The owner stays, so that it can still complete if it was only late.
        (Exit::Abandon, _) | (Exit::Release, Prior::Abandoned) => Change::Hold(lapsed),
        (Exit::Release, Prior::Nothing) => Change::Delete,
        (Exit::Free, _) if !has_checkpoint => Change::Delete,
        // The owner changes, so that a renewal still on its way cannot undo this.
        (Exit::Free, _) | (Exit::Release, Prior::Released) => {
            Change::Hold(Hold { owner: Token::random(), released: true, ..lapsed })
        }
    }
}
