//! Makes a blocking driver look like an async one, so that the joined rules are written once.

use super::{
    case::{Case, Outcome},
    fixture::Fixture,
};
use crate::{
    calls::{fleeting, lapsed, live, request},
    waiting::{BLINK, outlast},
};
use idem_core::{
    Begin, BlockingJoinStore, Claim, Claimed, Id, Idempotency, IdempotencyStore, JoinStore, Page,
    Record, StoreError, Update, async_trait,
};
use std::{panic::resume_unwind, thread, time::Duration};
use tokio::{runtime::Handle, task::block_in_place};

/// A blocking store or its fixture.
#[derive(Clone)]
pub struct Blocking<T>(pub T);

/// Makes the call on a thread that has no runtime, since the contract promises to need none.
fn without_runtime<T: Send>(call: impl FnOnce() -> T + Send) -> T {
    block_in_place(|| thread::scope(|scope| scope.spawn(call).join()))
        .unwrap_or_else(|panic| resume_unwind(panic))
}

/// Lets a fixture's method block without holding up other tasks.
fn blocking<T>(call: impl Future<Output = T>) -> T {
    block_in_place(|| Handle::current().block_on(call))
}

#[async_trait]
impl<S: IdempotencyStore> IdempotencyStore for Blocking<S> {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        self.0.claim(claim).await
    }

    async fn get(&self, id: &Id) -> Result<Option<Record>, StoreError> {
        self.0.get(id).await
    }

    async fn update(&self, update: &Update) -> Result<bool, StoreError> {
        self.0.update(update).await
    }

    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        self.0.purge(limit).await
    }

    async fn claims(&self, after: Option<&str>, limit: u32) -> Result<Page, StoreError> {
        self.0.claims(after, limit).await
    }
}

#[async_trait]
impl<S: BlockingJoinStore> JoinStore for Blocking<S> {
    type Connection = S::Connection;

    async fn claim_in(
        &self,
        connection: &mut S::Connection,
        claim: &Claim,
        wait: Duration,
    ) -> Result<Claimed, StoreError> {
        without_runtime(|| self.0.claim_in(connection, claim, wait))
    }

    async fn get_in(
        &self,
        connection: &mut S::Connection,
        id: &Id,
    ) -> Result<Option<Record>, StoreError> {
        without_runtime(|| self.0.get_in(connection, id))
    }

    async fn update_in(
        &self,
        connection: &mut S::Connection,
        update: &Update,
    ) -> Result<bool, StoreError> {
        without_runtime(|| self.0.update_in(connection, update))
    }
}

#[async_trait]
impl<F: Fixture> Fixture for Blocking<F> {
    type Store = Blocking<F::Store>;
    type Connection = F::Connection;
    type Pooled = F::Pooled;

    fn stores(&self) -> [Self::Store; 2] {
        self.0.stores().map(Blocking)
    }

    fn single_writer(&self) -> bool {
        self.0.single_writer()
    }

    async fn connect(&self, store: usize) -> Result<F::Pooled, StoreError> {
        blocking(self.0.connect(store))
    }

    async fn begin(&self, connection: &mut F::Connection) -> Result<(), StoreError> {
        blocking(self.0.begin(connection))
    }

    async fn commit(&self, connection: &mut F::Connection) -> Result<(), StoreError> {
        blocking(self.0.commit(connection))
    }

    async fn rollback(&self, connection: &mut F::Connection) -> Result<(), StoreError> {
        blocking(self.0.rollback(connection))
    }

    async fn write_effect(
        &self,
        connection: &mut F::Connection,
        label: &str,
        step: i32,
    ) -> Result<(), StoreError> {
        blocking(self.0.write_effect(connection, label, step))
    }

    async fn count_effects(
        &self,
        connection: &mut F::Connection,
        label: &str,
    ) -> Result<i64, StoreError> {
        blocking(self.0.count_effects(connection, label))
    }

    async fn session(&self, connection: &mut F::Connection) -> Result<String, StoreError> {
        blocking(self.0.session(connection))
    }
}

pub async fn a_joined_purge_takes_only_expired_records_up_to_its_limit<F>(
    case: Case<Blocking<F>>,
) -> Outcome
where
    F: Fixture<Store: BlockingJoinStore<Connection = F::Connection>>,
{
    let kept = [case.claimed(live).await, case.claimed(lapsed).await, case.done("receipt").await];
    for limit in [1, 2, 128] {
        for _ in 0..3 {
            case.claimed(fleeting).await;
        }
        outlast(BLINK).await;
        let (store, id, mut open) = (&case.stores[0].0, case.id(), case.transaction(0).await?);
        case.write(&mut open, &id, 0).await?;
        let connection = &mut *open;
        let purged = without_runtime(|| store.purge_in(connection, limit))?;
        assert!(purged <= limit, "a purge of up to {limit} records removed {purged}");
        assert_eq!(case.effects(&id).await?, 0, "the purge committed the transaction");
        open.commit().await?;
        assert_eq!(case.effects(&id).await?, 1, "the purge rolled the transaction back");
    }
    for claim in kept {
        case.b.record(&claim.id).await;
    }
    Ok(())
}

pub async fn the_engine_runs_and_replays_without_a_runtime<F>(case: Case<Blocking<F>>) -> Outcome
where
    F: Fixture<Store: BlockingJoinStore<Connection = F::Connection>>,
{
    let request = request(&case.id(), 100);
    for caller in 0..2 {
        let (store, mut open) = (case.stores[caller].0.clone(), case.transaction(caller).await?);
        let connection = &mut *open;
        let response = without_runtime(|| {
            let idem =
                Idempotency::new(store).configure(|it| it.retention(crate::waiting::LONG))?;
            match idem.claim_in_blocking(connection, &request)? {
                Begin::Replay(first) => Ok(first),
                Begin::Fresh(claim) => idem.complete_in_blocking(connection, claim, caller),
            }
        })?;
        open.commit().await?;
        assert_eq!(response, 0, "the second caller should get the first one's response");
    }
    Ok(())
}
