//! The routes on Redis. An order exists only in its checkpoint there, so a lost checkpoint shows
//! as a second charge.

use super::{Answer, Failure, Shared, created, engine, leased_route, phased_engine, scope};
use crate::{
    effects::PHASED,
    protocol::{Callback, HAND_OFF, Key, Order, Receipt, nonce},
};
use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use idem_core::{BoxError, Idempotency, Lease, StoreError, redis::RedisStore};
use idem_http::{IdempotencyLayer, Phase, StoredResponse};
use std::time::Duration;
use tokio::time::sleep;

/// The stores for leased and for phased keys. It waits for servers that are down.
pub async fn connect(url: &str) -> Result<(RedisStore, RedisStore), StoreError> {
    loop {
        let phased = RedisStore::builder().prefix(format!("{PHASED}:")).connect(url);
        match tokio::try_join!(RedisStore::connect(url), phased) {
            Err(error) if error.is_retryable() => sleep(Duration::from_millis(100)).await,
            connected => return connected,
        }
    }
}

pub async fn routes(url: &str, world: Shared) -> Result<Router<Shared>, BoxError> {
    let (leased, phased) = connect(url).await?;
    let phased = phased_engine(phased)?;
    let phased = phased.reconcile_with(move |it| reconcile(world.clone(), it));
    let layer = IdempotencyLayer::leased(phased.clone(), scope);
    Ok(Router::new()
        .route("/leased", leased_route(engine(leased)?))
        .route("/phased", post(checkout).route_layer(layer))
        .route("/callback", post(callback).with_state(phased)))
}

async fn checkout(
    State(world): State<Shared>,
    phase: Phase<RedisStore>,
    Json(key): Json<Key>,
) -> Answer {
    let order = phase.attempt().last_checkpoint()?.unwrap_or(Order { key, nonce: nonce() });
    let phase = phase.checkpoint(&order).await?;
    let charge = world.charge(phase.attempt(), order).await?;
    phase.hand_off(HAND_OFF).await?;
    Ok((StatusCode::ACCEPTED, Json(Receipt::new([charge]))))
}

async fn callback(
    State(idem): State<Idempotency<RedisStore>>,
    Json(Callback { ticket, charge, .. }): Json<Callback>,
) -> Result<(), Failure> {
    let response = StoredResponse::whole(created(Receipt::new([charge]))).await?;
    idem.complete_ticket(&ticket, response).await?;
    Ok(())
}

async fn reconcile(world: Shared, lease: Lease<RedisStore>) -> Result<(), BoxError> {
    // Nothing is charged before the checkpoint.
    let Some(order) = lease.attempt().last_checkpoint()? else { return Ok(lease.free().await?) };
    let charge = world.charge_without_callback(lease.attempt(), order).await?;
    let receipt = Receipt { reconciled: true, ..Receipt::new([charge]) };
    lease.complete(StoredResponse::whole(created(receipt)).await?).await?;
    Ok(())
}
