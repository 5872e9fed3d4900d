//! Duplicates inside one process. The first caller of a key goes to the store, and the others
//! wait for what it learns, so a storm of retries takes one connection at most.

use crate::{Error, machine, shards::Shards};
use ahash::AHashMap;
use idem_store::{Bytes, Claim, Fingerprint, Id, Token};
use std::{collections::hash_map::Entry, ops::ControlFlow};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

#[derive(Default)]
pub(crate) struct Flights(Shards<AHashMap<Id, Flight>>);

struct Flight {
    leader: Token,
    seen: Seen,
    /// Made by the first duplicate, so that a lone caller pays nothing for it.
    followers: Option<watch::Sender<News>>,
}

/// What the leader last heard from the store.
#[derive(Clone)]
pub(crate) enum Seen {
    Nothing,
    Busy,
    Claimed(Fingerprint),
}

#[derive(Clone)]
enum News {
    Seen(Seen),
    Done(Fingerprint, Bytes),
}

impl Flights {
    /// Waits until it is this caller's turn at the store, or until another caller has its answer.
    pub(crate) async fn enter(
        &self,
        claim: &Claim,
        deadline: Instant,
    ) -> ControlFlow<Result<Bytes, Error>> {
        let answer = |news: &News| match news {
            News::Seen(Seen::Nothing | Seen::Busy) => None,
            News::Seen(Seen::Claimed(held)) => machine::follow(claim.fingerprint, *held, None),
            News::Done(held, response) => machine::follow(claim.fingerprint, *held, Some(response)),
        };
        while let Some(mut news) = self.lead_or_follow(claim) {
            let waiting = news.wait_for(|news| answer(news).is_some());
            let timed_out = timeout_at(deadline, waiting).await.is_err();
            let news = news.borrow();
            match answer(&news) {
                Some(answer) => return ControlFlow::Break(answer),
                // The leader may only be replaying, so "in progress" could be untrue.
                None if timed_out && matches!(*news, News::Seen(Seen::Nothing)) => break,
                None if timed_out => return ControlFlow::Break(Err(Error::InProgress)),
                None => {}
            }
        }
        ControlFlow::Continue(())
    }

    fn lead_or_follow(&self, claim: &Claim) -> Option<watch::Receiver<News>> {
        match self.0.lock(&claim.id).entry(claim.id.clone()) {
            Entry::Vacant(slot) => {
                slot.insert(Flight { leader: claim.owner, seen: Seen::Nothing, followers: None });
                None
            }
            Entry::Occupied(slot) => {
                let Flight { seen, followers, .. } = slot.into_mut();
                let first = || watch::Sender::new(News::Seen(seen.clone()));
                Some(followers.get_or_insert_with(first).subscribe())
            }
        }
    }

    /// Does nothing unless `leader` leads the key.
    pub(crate) fn report(&self, id: &Id, leader: Token, seen: Seen) {
        if let Some(flight) = self.0.lock(id).get_mut(id).filter(|it| it.leader == leader) {
            if let Some(followers) = &flight.followers {
                followers.send_replace(News::Seen(seen.clone()));
            }
            flight.seen = seen;
        }
    }

    /// Gives the followers a committed response, or else lets the next one lead.
    /// Does nothing unless `leader` leads the key.
    pub(crate) fn leave(&self, id: &Id, leader: Token, done: Option<(Fingerprint, &Bytes)>) {
        let flight = match self.0.lock(id).entry(id.clone()) {
            Entry::Occupied(slot) if slot.get().leader == leader => slot.remove(),
            _ => return,
        };
        if let (Some(followers), Some((fingerprint, response))) = (flight.followers, done) {
            followers.send_replace(News::Done(fingerprint, response.clone()));
        }
    }
}
