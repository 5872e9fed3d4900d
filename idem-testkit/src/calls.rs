//! The claims, updates and requests that rules send.

use crate::waiting::{BLINK, LONG};
use idem_core::{
    Begin, Bytes, Change, Claim, Condition, Fingerprint, Hold, Id, Idempotency, IdempotencyStore,
    Request, RequestBuilder, Settings, Token, Update,
};
use std::{sync::Arc, time::Duration};

/// A claim with a live lease and a fingerprint of its own.
pub(crate) fn live(id: &Id) -> Claim {
    Claim::new(id.clone(), Fingerprint(rand::random()), LONG, LONG)
}

pub(crate) fn lapsed(id: &Id) -> Claim {
    Claim { lease: Duration::ZERO, ..live(id) }
}

/// A claim that expires in a [`BLINK`].
pub(crate) fn fleeting(id: &Id) -> Claim {
    Claim { retention: BLINK, ..lapsed(id) }
}

/// The terms of a renewal.
pub(crate) fn renewal(claim: &Claim) -> Hold {
    let owner = claim.owner;
    Hold { owner, attempt: 1, lease: LONG, retention: LONG, checkpoint: None, released: false }
}

/// The terms of a takeover by a new owner.
pub(crate) fn takeover(claim: &Claim) -> Hold {
    Hold { owner: Token::random(), attempt: 2, ..renewal(claim) }
}

pub(crate) fn checkpoint(claim: &Claim, checkpoint: impl Into<Bytes>) -> Hold {
    Hold { checkpoint: Some(checkpoint.into()), ..renewal(claim) }
}

pub(crate) fn completion(response: impl Into<Bytes>) -> Change {
    Change::Complete { response: response.into(), retention: LONG }
}

/// One change of each kind, each of which shows in the record.
pub(crate) fn every_change(claim: &Claim) -> [Change; 3] {
    [Change::Hold(takeover(claim)), completion("a later response"), Change::Delete]
}

pub(crate) fn every_condition(token: Token) -> [Condition; 3] {
    [Condition::Owner(token), Condition::Lapsed(token), Condition::Generation(token)]
}

pub(crate) fn when(claim: &Claim, condition: Condition, change: Change) -> Update {
    Update::new(claim.id.clone(), condition, change)
}

pub(crate) fn by_owner(claim: &Claim, change: Change) -> Update {
    when(claim, Condition::Owner(claim.owner), change)
}

pub(crate) fn hold(claim: &Claim, terms: Hold) -> Update {
    by_owner(claim, Change::Hold(terms))
}

/// Takes a lapsed claim over, as a retry does.
pub(crate) fn take_over(claim: &Claim) -> Update {
    when(claim, Condition::Lapsed(claim.owner), Change::Hold(takeover(claim)))
}

pub(crate) fn complete(claim: &Claim, response: impl Into<Bytes>) -> Update {
    by_owner(claim, completion(response))
}

pub(crate) fn hinted(origin: &Claim, update: Update) -> Update {
    Update { origin: Some(Arc::new(origin.clone())), ..update }
}

pub(crate) fn request(id: &Id, cents: u32) -> Request {
    RequestBuilder::from(id.clone()).bytes("charge", cents.to_be_bytes())
}

/// The claim of work that has to run.
pub(crate) fn fresh<T, Fresh>(begun: Begin<T, Fresh>) -> Fresh {
    let Begin::Fresh(claim) = begun else { panic!("the work should run, but it was replayed") };
    claim
}

/// An engine on which no time runs out, unless `change` says so.
pub(crate) fn engine<S: IdempotencyStore>(
    store: S,
    change: impl FnOnce(Settings) -> Settings,
) -> Idempotency<S> {
    let patient = |it: Settings| it.lease(LONG).retention(LONG).wait(LONG).store_timeout(LONG);
    Idempotency::new(store).without_sweeper().configure(|it| change(patient(it))).unwrap()
}
