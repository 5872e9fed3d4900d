//! Each form as a web handler writes it: with borrowed captures, on a task that must be `Send`.

use crate::rig::*;
use idem_core::{
    Begin, BoxError, Idempotency, IdempotencyStore, JoinStore, MemoryStore, Request, Ticket,
    TransactionalStore,
};
use std::{io, sync::Arc};

async fn charge(provider_key: String, cart: &[u32]) -> io::Result<u32> {
    tokio::task::yield_now().await;
    assert_eq!(provider_key.len(), 36);
    Ok(cart.iter().sum())
}

async fn leased<S: IdempotencyStore>(idem: &Idempotency<S>, cart: &[u32]) -> Result<u32, BoxError> {
    let request = Request::new("customer-7", "leased")?.json("charge", cart)?;
    Ok(idem.run(&request, |attempt| charge(attempt.key_for("charge"), cart)).await?)
}

async fn phased<S: TransactionalStore>(
    idem: &Idempotency<S>,
    cart: &[u32],
) -> Result<Ticket, BoxError> {
    let lease = fresh(idem.begin(&order()).await).checkpoint(&1).await?;
    let total = charge(lease.attempt().key_for("charge"), cart).await?;
    let lease = lease.checkpoint(&total).await?.begin().await?.checkpoint(&total).await?;
    let ticket = lease.attempt().ticket();
    lease.hand_off(secs(60)).await?;
    fresh(idem.begin_ticket(&ticket).await).commit(total).await?;
    idem.complete_ticket(&ticket, 0).await?;
    idem.sweep().await?;
    Ok(ticket)
}

async fn joined<S: JoinStore>(
    idem: &Idempotency<S>,
    tx: &mut S::Connection,
    ticket: &Ticket,
) -> Result<u32, BoxError> {
    let Begin::Replay(total) = idem.claim_ticket_in(tx, ticket).await? else { panic!("not done") };
    let claim = fresh(idem.claim_in(tx, &request("joined", 1)).await);
    Ok(idem.complete_in(tx, claim, total).await?)
}

/// Generic, so that it holds for every store and not only for those of this test.
fn spawn_handlers<S: TransactionalStore + JoinStore<Connection = Connection>>(
    idem: Idempotency<S>,
    mut tx: Connection,
) -> tokio::task::JoinHandle<Result<[u32; 2], BoxError>> {
    tokio::spawn(async move {
        let cart = vec![1000, 250];
        let ticket = phased(&idem, &cart).await?;
        let first = leased(&idem, &cart).await?;
        Ok([first, joined(&idem, &mut tx, &ticket).await?])
    })
}

#[tokio::test(start_paused = true)]
async fn every_form_is_send_with_borrowed_captures() {
    let (database, a, _) = cluster();
    assert_eq!(spawn_handlers(a, database.begin()).await.unwrap().unwrap(), [1250, 1250]);
}

#[tokio::test(start_paused = true)]
async fn the_store_can_be_chosen_at_run_time() {
    let store: Arc<dyn IdempotencyStore> = Arc::new(MemoryStore::new());
    let handler = async move { leased(&Idempotency::new(store), &[1, 2]).await };
    assert_eq!(tokio::spawn(handler).await.unwrap().unwrap(), 3);
}
