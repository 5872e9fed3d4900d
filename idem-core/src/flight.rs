//! Duplicates inside one process. The first caller of a key goes to the store, and the others
//! wait for what it learns, so a storm of retries takes one connection at most.

use crate::{Error, engine::no_answer, machine, shards::Shards};
use idem_store::{Bytes, Claim, Fingerprint, Id, StoreErrorKind, Token};
use parking_lot::Mutex;
use std::{ops::ControlFlow, sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

#[derive(Default)]
pub(crate) struct Flights(Shards<Id, Flight>);

struct Flight {
    leader: Token,
    seen: Seen,
    /// A later caller takes the lead. The work can hang in a transaction that the database has
    /// long rolled back, and only the store can tell.
    stale_at: Instant,
    /// Made by the first duplicate, so that a lone caller pays nothing for it.
    followers: Option<Arc<Followers>>,
}

/// What the leader last heard from the store.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Seen {
    Nothing,
    Busy,
    Claimed(Fingerprint),
}

struct Followers {
    news: Mutex<News>,
    changed: Notify,
}

#[derive(Clone)]
struct News {
    seen: Seen,
    response: Option<Bytes>,
    leader_left: bool,
}

impl Flights {
    /// Waits until it is this caller's turn at the store, or until another caller has its answer.
    pub(crate) async fn enter(
        &self,
        claim: &Claim,
        deadline: Instant,
        store_timeout: Duration,
    ) -> ControlFlow<Result<Bytes, Error>> {
        while let Some(followers) = self.lead_or_follow(claim, deadline + claim.lease) {
            Box::pin(followers.wait(claim.fingerprint, deadline, store_timeout)).await?;
        }
        ControlFlow::Continue(())
    }

    fn lead_or_follow(&self, claim: &Claim, stale_at: Instant) -> Option<Arc<Followers>> {
        let mut slot = self.0.lock(&claim.id);
        if let Some(Flight { seen, followers, .. }) =
            slot.get().filter(|flight| Instant::now() < flight.stale_at)
        {
            let news = News { seen: *seen, response: None, leader_left: false };
            let first = || Arc::new(Followers { news: news.into(), changed: Notify::new() });
            return Some(followers.get_or_insert_with(first).clone());
        }
        let own = Flight { leader: claim.owner, seen: Seen::Nothing, stale_at, followers: None };
        if let Some(stale) = slot.insert(own) {
            stale.end(None);
        }
        None
    }

    /// Does nothing unless `leader` leads the key.
    pub(crate) fn report(&self, id: &Id, leader: Token, seen: Seen) {
        if let Some(flight) = self.0.lock(id).get().filter(|it| it.leader == leader)
            && std::mem::replace(&mut flight.seen, seen) != seen
        {
            flight.tell(None, false);
        }
    }

    /// Gives the followers a committed response, or else lets the next one lead.
    /// Does nothing unless `leader` leads the key.
    pub(crate) fn leave(&self, id: &Id, leader: Token, done: Option<(Fingerprint, &Bytes)>) {
        let left = self.0.lock(id).remove_if(|flight| flight.leader == leader);
        if let Some(flight) = left {
            flight.end(done);
        }
    }
}

impl Flight {
    fn end(mut self, done: Option<(Fingerprint, &Bytes)>) {
        if let Some((fingerprint, _)) = done {
            self.seen = Seen::Claimed(fingerprint);
        }
        self.tell(done.map(|(_, response)| response), true);
    }

    fn tell(&self, response: Option<&Bytes>, leader_left: bool) {
        if let Some(Followers { news, changed }) = self.followers.as_deref() {
            *news.lock() = News { seen: self.seen, response: response.cloned(), leader_left };
            changed.notify_waiters();
        }
    }
}

impl Followers {
    /// Continues if the leader leaves without an answer for this caller.
    async fn wait(
        &self,
        own: Fingerprint,
        deadline: Instant,
        store_timeout: Duration,
    ) -> ControlFlow<Result<Bytes, Error>> {
        loop {
            let changed = self.changed.notified();
            let News { seen, response, leader_left } = self.news.lock().clone();
            if let Seen::Claimed(held) = seen
                && let Some(answer) = machine::follow(own, held, response.as_ref())
            {
                return ControlFlow::Break(answer);
            }
            // Until the store has answered, "in progress" could be untrue: it may hold a response.
            let unanswered = seen == Seen::Nothing;
            let limit = if unanswered { deadline + store_timeout } else { deadline };
            if Instant::now() >= limit {
                let silence = || no_answer(StoreErrorKind::Unavailable, store_timeout).into();
                let error = if unanswered { silence() } else { Error::InProgress };
                return ControlFlow::Break(Err(error));
            }
            if leader_left {
                return ControlFlow::Continue(());
            }
            let _ = timeout_at(limit, changed).await;
        }
    }
}
