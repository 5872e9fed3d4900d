//! Mistakes of the application are safe, and their answers name the cause.

use crate::rig::{Answer, Ask, Event, Mode, Rig, Store, write};
use axum::{Router, routing::post};
use idem_core::sqlite::SqliteStore;
use idem_http::{CurrentAttempt, Phase, Tx};
use std::time::Duration;

#[track_caller]
fn assert_misuse(answer: Answer, cause: &str) {
    let problem = answer.assert_problem(500, "misuse");
    assert!(problem["detail"].as_str().unwrap().contains(cause), "{problem}");
}

#[tokio::test]
async fn a_misplaced_extractor_names_the_cause() {
    let rig = Rig::new(Mode::Transactional).await;
    let leased = crate::rig::Layer::leased(rig.idem.clone(), crate::rig::tenant);
    let app = Router::new()
        .route("/store", post(async |_: Tx<SqliteStore>| ()))
        .route("/twice", post(async |_: Tx<Store>, _: Tx<Store>| ()))
        .route("/phase", post(async |_: Phase<Store>| ()))
        .layer(rig.layer.clone())
        .route("/leased", post(async |_: Tx<Store>| ()).layer(leased))
        .route("/late", post(async |_: Tx<Store>| ()))
        .route("/attempt", post(async |_: CurrentAttempt| ()));
    let rig = rig.serve_app(app).await;
    for (path, cause) in [
        ("/store", "not the layer's store"),
        ("/twice", "extracted twice"),
        ("/phase", "this layer is transactional"),
        ("/leased", "this layer is leased"),
        ("/late", "no `IdempotencyLayer` wraps this route"),
        ("/attempt", "no `IdempotencyLayer` wraps this route"),
    ] {
        assert_misuse(rig.to(path, path).answer().await, cause);
    }
}

#[tokio::test]
async fn two_layers_on_one_route_are_refused_and_store_nothing() {
    let rig = Rig::new(Mode::Leased).await;
    let app = Router::new().route("/", post(async || ()).layer(rig.layer.clone()));
    let app = app.layer(rig.layer.clone());
    let rig = rig.serve_app(app).await;
    assert_misuse(rig.to("/", "k").answer().await, "two `IdempotencyLayer`s");
    assert_eq!(rig.count("idem_keys").await, 0);
}

/// Serves a handler that answers at once, and leaves its `Tx` to a task that waits for `go`.
async fn keep_the_transaction(rig: Rig) -> (Rig, Event) {
    let (held, go, dropped) = (rig.held.clone(), rig.go.clone(), Event::default());
    let done = dropped.clone();
    let handler = async move |mut tx: Tx<Store>| {
        held.happen();
        tokio::spawn(async move {
            go.wait().await;
            write(&mut tx).await;
            drop(tx);
            done.happen();
        });
        "ordered"
    };
    let app = Router::new().route("/", post(handler)).layer(rig.layer.clone());
    (rig.serve_app(app).await, dropped)
}

#[tokio::test]
async fn a_transaction_kept_past_the_response_commits_nothing() {
    let rig = Rig::new(Mode::Transactional).await.with(|it| it.max_buffer_time(Duration::ZERO));
    let (rig, dropped) = keep_the_transaction(rig).await;
    assert_misuse(rig.to("/", "k").answer().await, "kept its `Tx`");
    rig.go.happen();
    dropped.wait().await;
    assert_eq!((rig.count("writes").await, rig.count("idem_keys").await), (0, 0));
}

#[tokio::test]
async fn a_transaction_that_comes_back_in_time_commits_before_the_response() {
    let (rig, _) = keep_the_transaction(Rig::new(Mode::Transactional).await).await;
    let first = tokio::spawn(rig.to("/", "k").answer());
    rig.held.wait().await;
    rig.go.happen();
    first.await.unwrap().assert_fresh(200, "ordered");
    assert_eq!(rig.count("writes").await, 1);
}
