//! The same work with idem switched off, which shows that the audit can see duplicates.

use super::{Answer, Shared, World, append, created};
use crate::{
    effects::{Database, Step},
    protocol::{Charge, Key, Nonce, Order, Receipt, nonce},
};
use axum::{Extension, Json, Router, extract::State, routing::post};
use idem_core::BoxError;

pub fn sql_routes<S: Database>(url: &str) -> Result<Router<Shared>, BoxError> {
    Ok(Router::new()
        .route("/transactional", post(insert::<S>))
        .route("/leased", post(append))
        .route("/phased", post(checkout::<S>))
        .layer(Extension(S::open(url)?)))
}

pub fn redis_routes() -> Router<Shared> {
    let checkout = async |State(world): State<Shared>, Json(key): Json<Key>| {
        Answer::Ok(created(Receipt::new([charge(&world, Order { key, nonce: nonce() }).await?])))
    };
    Router::new().route("/leased", post(append)).route("/phased", post(checkout))
}

async fn insert<S: Database>(Extension(store): Extension<S>, Json(key): Json<Key>) -> Answer {
    Ok(created(Receipt::new([store.record_alone(key, Step::ORDER).await?])))
}

async fn checkout<S: Database>(
    State(world): State<Shared>,
    Extension(store): Extension<S>,
    Json(key): Json<Key>,
) -> Answer {
    let order = Order { key, nonce: store.record_alone(key, Step::ORDER).await? };
    let charge = charge(&world, order).await?;
    let paid = store.record_alone(key, Step::PAID).await?;
    Ok(created(Receipt::new([order.nonce, charge, paid])))
}

async fn charge(world: &World, order: Order) -> reqwest::Result<Nonce> {
    world.send(Charge { provider_key: nonce().to_string(), order, ticket: None }).await
}
