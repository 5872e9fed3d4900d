//! Keeps a batch's connection for a moment, for the next call. A pool pings a connection as it
//! lends it and again as it takes it back, which can be more round trips than the batch has.

use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};

/// The longest that a connection lies idle here, give or take the timer's millisecond.
const IDLE: Duration = Duration::from_millis(1);
/// After this long a busy connection goes back too, so that others in the pool's queue get a turn.
const BUSY: Duration = Duration::from_millis(50);

/// A connection, and when the pool lent it.
pub(crate) struct Loan<Connection> {
    pub(crate) connection: Connection,
    since: Instant,
}

impl<Connection> Loan<Connection> {
    pub(crate) fn new(connection: Connection) -> Self {
        Self { connection, since: Instant::now() }
    }
}

pub(crate) struct Spare<Connection>(Mutex<State<Connection>>);

struct State<Connection> {
    loan: Option<Loan<Connection>>,
    has_timer: bool,
}

impl<Connection: Send + 'static> Spare<Connection> {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { loan: None, has_timer: false })))
    }

    pub(crate) fn take(&self) -> Option<Loan<Connection>> {
        self.0.lock().loan.take()
    }

    /// Only idem's own statements may have run on it, since the pool's hooks will not see it.
    pub(crate) fn keep(self: Arc<Self>, loan: Loan<Connection>) {
        let Ok(runtime) = Handle::try_current() else { return };
        let had_timer = {
            let mut state = self.0.lock();
            if state.loan.is_some() || loan.since.elapsed() >= BUSY {
                return;
            }
            state.loan = Some(loan);
            std::mem::replace(&mut state.has_timer, true)
        };
        if !had_timer {
            // The connection also goes back if the runtime shuts down first.
            let give_back = scopeguard::guard(self, |spare| {
                let none = State { loan: None, has_timer: false };
                let _last = std::mem::replace(&mut *spare.0.lock(), none);
            });
            runtime.spawn(async move {
                sleep(IDLE).await;
                drop(give_back);
            });
        }
    }
}
