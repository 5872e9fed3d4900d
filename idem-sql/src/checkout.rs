use crate::{Pool, session::Session, sql::Sql};
use scopeguard::ScopeGuard;
use std::sync::Arc;
use tokio::sync::OwnedMutexGuard;

/// A connection from the pool. It goes back only in a known state: one that is dropped in the
/// middle of a statement or inside a transaction is closed, and the server rolls back.
pub(crate) struct Checkout<P: Pool>(ScopeGuard<Borrowed<P>, fn(Borrowed<P>)>);

struct Borrowed<P: Pool> {
    pooled: P::Pooled,
    sql: Arc<Sql>,
    in_doubt: bool,
    _turn_to_write: Option<OwnedMutexGuard<()>>,
}

impl<P: Pool> Checkout<P> {
    pub(crate) fn new(pooled: P::Pooled, sql: Arc<Sql>, turn: Option<OwnedMutexGuard<()>>) -> Self {
        let borrowed = Borrowed { pooled, sql, in_doubt: false, _turn_to_write: turn };
        Self(scopeguard::guard(borrowed, |borrowed| {
            if borrowed.in_doubt {
                P::discard(borrowed.pooled);
            }
        }))
    }

    /// For statements that each commit by themselves.
    pub(crate) fn session(&mut self) -> Session<'_, P> {
        let mut session = self.transaction();
        session.alone = true;
        session
    }

    /// For statements in a transaction that idem has opened.
    pub(crate) fn transaction(&mut self) -> Session<'_, P> {
        let Borrowed { pooled, sql, in_doubt, .. } = &mut *self.0;
        Session::in_transaction(&mut **pooled, sql, in_doubt)
    }

    pub(crate) fn connection(&self) -> &P::Connection {
        &self.0.pooled
    }
}
