//! What a rule works with: the fixture, a scope of its own, and the application's side of things.

use super::fixture::{Fixture, POOL_SIZE};
use crate::{
    calls::{engine, live},
    store::{self, rules::Case as StoreCase},
    waiting::{Polling, promptly},
};
use idem_core::{
    Claim, Claimed, Error, Id, Idempotency, JoinStore, Record, StoreErrorKind, StoreTransaction,
    TransactionalStore,
};
use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

/// An error fails the rule, unless it is a conflict.
pub type Outcome<T = ()> = Result<T, Error>;

/// A fixture whose store opens transactions.
pub trait Owning:
    Fixture<Store: TransactionalStore<Connection = <Self as Fixture>::Connection>>
{
}
impl<F: Fixture<Store: TransactionalStore<Connection = F::Connection>>> Owning for F {}

/// A fixture whose store joins the application's transactions.
pub trait Joining: Fixture<Store: JoinStore<Connection = <Self as Fixture>::Connection>> {}
impl<F: Fixture<Store: JoinStore<Connection = F::Connection>>> Joining for F {}

pub(super) type Open<F> = <<F as Fixture>::Store as TransactionalStore>::Transaction;

/// One run of one rule. It derefs to the case of the calls that need no transaction.
pub struct Case<F: Fixture> {
    pub(super) stores: [F::Store; 2],
    plain: Arc<StoreCase>,
    pub(super) fixture: Arc<F>,
}

impl<F: Fixture> Case<F> {
    /// A case in a new scope.
    pub fn new(fixture: F) -> Self {
        Self::on(Arc::new(fixture))
    }

    fn on(fixture: Arc<F>) -> Self {
        let stores = fixture.stores();
        let plain =
            Arc::new(StoreCase::new(store::Handles::new(stores[0].clone(), stores[1].clone())));
        Self { stores, plain, fixture }
    }

    /// Checks the rule, and starts it again in a new scope after a conflict.
    pub async fn check<R: Future<Output = Outcome>>(self, rule: impl Fn(Self) -> R) {
        let outcome = restarting(|| rule(Self::on(self.fixture.clone()))).await;
        outcome.unwrap_or_else(|error| panic!("a call failed: {error:?}"));
    }

    pub(super) fn engine(&self, turn: usize) -> Idempotency<F::Store> {
        engine(self.stores[turn % 2].clone(), |settings| settings)
    }

    /// Writes one of the effects of the request with this key.
    pub(super) async fn write(
        &self,
        connection: &mut F::Connection,
        id: &Id,
        step: i32,
    ) -> Outcome {
        Ok(self.fixture.write_effect(connection, &label(id), step).await?)
    }

    /// How many effects of this key the connection sees.
    pub(super) async fn count(&self, connection: &mut F::Connection, id: &Id) -> Outcome<i64> {
        Ok(self.fixture.count_effects(connection, &label(id)).await?)
    }

    /// How many effects of this key are committed.
    pub(super) async fn effects(&self, id: &Id) -> Outcome<i64> {
        restarting(|| async { self.count(&mut *self.connect(1).await?, id).await }).await
    }

    pub(super) async fn connect(&self, turn: usize) -> Outcome<F::Pooled> {
        Ok(promptly("the pool has a free connection", self.fixture.connect(turn % 2)).await?)
    }

    /// The settings of the first store's connections.
    pub(super) async fn session(&self) -> Outcome<String> {
        Ok(self.fixture.session(&mut *self.connect(0).await?).await?)
    }

    /// Opens a transaction of the application's own.
    pub(super) async fn transaction(&self, turn: usize) -> Outcome<Application<F>> {
        let connection = Some(self.connect(turn).await?);
        let mut application = Application { fixture: self.fixture.clone(), connection };
        self.fixture.begin(&mut application).await?;
        Ok(application)
    }

    /// Checks that the first store's pool is whole, and that each connection is as it was.
    pub(super) async fn expect_clean_pool(&self, session: &str) -> Outcome {
        let mut connections = Vec::new();
        for _ in 0..POOL_SIZE {
            connections.push(self.connect(0).await?);
        }
        let id = self.id();
        for (step, connection) in (0..).zip(&mut connections) {
            assert_eq!(self.fixture.session(connection).await?, session, "a setting has changed");
            self.write(connection, &id, step).await?;
        }
        let committed = self.effects(&id).await?;
        assert_eq!(
            committed,
            i64::from(POOL_SIZE),
            "a pooled connection does not commit its writes"
        );
        // These fail if the driver still counts a transaction that the database has ended.
        for connection in &mut connections {
            self.fixture.begin(connection).await?;
            self.fixture.rollback(connection).await?;
        }
        Ok(())
    }

    /// Checks that the key is unlocked and free, and that none of its effects was committed.
    pub(super) async fn expect_no_trace(&self, id: &Id) -> Outcome {
        self.b.win(live(id)).await;
        assert_eq!(self.effects(id).await?, 0, "a write was committed without its key");
        Ok(())
    }
}

impl<F: Owning> Case<F> {
    /// The transaction in which the claim won, or what it found.
    pub(super) async fn begin(
        &self,
        turn: usize,
        claim: &Claim,
    ) -> Outcome<Result<Open<F>, Record>> {
        let mut polling = Polling::until("`begin` stops answering `Busy`");
        loop {
            match self.stores[turn % 2].begin(claim).await? {
                Claimed::Won(open) => return Ok(Ok(open)),
                Claimed::Found(record) => return Ok(Err(record)),
                Claimed::Busy => polling.pause().await,
            }
        }
    }

    /// A transaction of the first store that has won the claim and written one effect.
    pub(super) async fn working(&self, claim: &Claim) -> Outcome<Open<F>> {
        let mut open = self.begin(0, claim).await?.expect("the key should be free");
        self.write(&mut open, &claim.id, 0).await?;
        Ok(open)
    }
}

impl<F: Fixture> Clone for Case<F> {
    fn clone(&self) -> Self {
        Self {
            stores: self.stores.clone(),
            plain: self.plain.clone(),
            fixture: self.fixture.clone(),
        }
    }
}

impl<F: Fixture> Deref for Case<F> {
    type Target = StoreCase;

    fn deref(&self) -> &StoreCase {
        &self.plain
    }
}

fn label(id: &Id) -> String {
    format!("{}-{}", id.scope(), id.key())
}

/// Commits with an update that must apply.
pub(super) async fn commit(open: impl StoreTransaction, update: &idem_core::Update) -> Outcome {
    assert!(open.commit(update).await?, "the commit of {update:?} was refused");
    Ok(())
}

pub(super) fn is_conflict(error: &Error) -> bool {
    matches!(error, Error::Store(error) if error.kind() == StoreErrorKind::Conflict)
}

/// Runs a transaction until the database stops aborting it.
pub(super) async fn restarting<T, R: Future<Output = Outcome<T>>>(
    run: impl Fn() -> R,
) -> Outcome<T> {
    let mut polling = Polling::until("a transaction stops ending in a conflict");
    loop {
        match run().await {
            Err(error) if is_conflict(&error) => polling.pause().await,
            outcome => return outcome,
        }
    }
}

/// A transaction that the application opened. Dropping it rolls it back.
pub(super) struct Application<F: Fixture> {
    fixture: Arc<F>,
    /// Gone once the transaction has ended.
    connection: Option<F::Pooled>,
}

impl<F: Fixture> Application<F> {
    pub(super) async fn commit(mut self) -> Outcome {
        self.fixture.clone().commit(&mut self).await?;
        self.ended();
        Ok(())
    }

    /// Gives the connection back as it is.
    pub(super) fn ended(mut self) {
        self.connection = None;
    }

    pub(super) async fn rollback(mut self) -> Outcome {
        let mut connection = self.connection.take().unwrap();
        Ok(self.fixture.rollback(&mut connection).await?)
    }
}

impl<F: Fixture> Deref for Application<F> {
    type Target = F::Connection;

    fn deref(&self) -> &F::Connection {
        self.connection.as_ref().unwrap()
    }
}

impl<F: Fixture> DerefMut for Application<F> {
    fn deref_mut(&mut self) -> &mut F::Connection {
        self.connection.as_mut().unwrap()
    }
}

impl<F: Fixture> Drop for Application<F> {
    fn drop(&mut self) {
        if let Some(mut connection) = self.connection.take() {
            let fixture = self.fixture.clone();
            // It fails if the database has rolled back already, which is as good.
            tokio::spawn(async move { fixture.rollback(&mut connection).await });
        }
    }
}
