//! Clients that hang up before a slow store has answered their claim.

use axum::{Router, body::Body, routing::post};
use futures_util::FutureExt;
use http::Request;
use idem_core::{Idempotency, MemoryStore};
use idem_http::IdempotencyLayer;
use idem_testkit::{Faults, FaultyStore};
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};
use tower::ServiceExt;

/// Hangs up on ten keys, and returns how many of them ran.
async fn runs_of_ten(max_running: usize) -> usize {
    let slow = Faults::NONE.delays(1.0, Duration::from_millis(500));
    let idem = Idempotency::new(FaultyStore::new(MemoryStore::new(), 1, slow));
    let layer = IdempotencyLayer::leased(idem, |_| Some("a".into())).max_running(max_running);
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let handler = async move || counter.fetch_add(1, SeqCst).to_string();
    let app = Router::new().route("/", post(handler)).layer(layer.clone());
    for key in 0..10 {
        let request = Request::post("/").header("idempotency-key", key).body(Body::empty());
        assert!(app.clone().oneshot(request.unwrap()).now_or_never().is_none());
    }
    layer.drain().await;
    runs.load(SeqCst)
}

#[tokio::test]
async fn a_claim_outlives_its_client_so_that_retries_make_progress() {
    assert_eq!(runs_of_ten(100).await, 10);
}

#[tokio::test]
async fn claims_without_a_client_are_bounded() {
    assert_eq!(runs_of_ten(3).await, 3);
}
