//! What the IETF draft for the `Idempotency-Key` header asks of a server.

use crate::rig::{Ask, Rig};
use http::StatusCode;
use idem_http::Outcome;
use std::time::Duration;

everywhere! {
    a_first_request_is_processed_normally,
    the_key_is_a_structured_string,
    a_retry_gets_the_earlier_success,
    a_retry_gets_the_earlier_error,
    a_concurrent_retry_gets_409,
    a_missing_key_gets_400,
    a_key_reused_with_another_payload_gets_422,
    an_uncorrected_request_fails_again,
    a_problem_links_to_the_documentation,
    a_key_is_validated_before_any_lookup,
    two_different_keys_get_400,
    a_key_is_looked_up_with_its_client,
    a_key_expires_as_published,
}

async fn a_first_request_is_processed_normally(rig: Rig) {
    let rig = rig.serve(|call| (StatusCode::CREATED, call.body)).await;
    let response = rig.post("k1").body("one").send().await.unwrap();
    assert_eq!(response.version(), rig.version);
    assert_eq!(response.text().await.unwrap(), "one");
    rig.post("k2").body("one").answer().await.assert_fresh(201, "one");
    rig.assert_effects(2).await;
}

async fn the_key_is_a_structured_string(rig: Rig) {
    let rig = rig.serve_orders().await;
    rig.post(r#""a\"b""#).answer().await.assert_fresh(201, "order 1");
    rig.post(r#""a\"b";unknown=1"#).answer().await.assert_replay(201, "order 1");
    rig.post(r#"a"b"#).answer().await.assert_replay(201, "order 1");
}

async fn a_retry_gets_the_earlier_success(rig: Rig) {
    let rig = rig.serve_orders().await;
    for (method, order) in [("POST", "order 1"), ("PATCH", "order 2")] {
        let request = || rig.keyless(method, "/v1/orders").header("idempotency-key", method);
        request().answer().await.assert_fresh(201, order);
        request().answer().await.assert_replay(201, order);
    }
    rig.assert_effects(2).await;
}

async fn a_retry_gets_the_earlier_error(rig: Rig) {
    let rig = rig.serve(|_| (StatusCode::PAYMENT_REQUIRED, Outcome::Final, "declined")).await;
    rig.post("k").answer().await.assert_fresh(402, "declined");
    rig.post("k").answer().await.assert_replay(402, "declined");
    assert_eq!((rig.runs(), rig.count("writes").await), (1, 0));
}

async fn a_concurrent_retry_gets_409(rig: Rig) {
    let rig = rig.configure(|it| it.wait(Duration::ZERO)).serve_orders().await;
    let first = rig.hold("k").await;
    rig.post("k").answer().await.assert_problem(409, "in-progress");
    rig.go.happen();
    first.await.unwrap().assert_fresh(201, "order 1");
    rig.post("k").answer().await.assert_replay(201, "order 1");
}

async fn a_missing_key_gets_400(rig: Rig) {
    let rig = rig.serve_orders().await;
    for method in ["POST", "PATCH"] {
        rig.keyless(method, "/v1/orders").answer().await.assert_problem(400, "key-missing");
    }
    rig.assert_effects(0).await;
}

async fn a_key_reused_with_another_payload_gets_422(rig: Rig) {
    let rig = rig.serve_orders().await;
    rig.post("k").body("10").answer().await.assert_fresh(201, "order 1");
    rig.post("k").body("11").answer().await.assert_problem(422, "mismatch");
    rig.assert_effects(1).await;
}

async fn an_uncorrected_request_fails_again(rig: Rig) {
    let rig = rig.serve_orders().await;
    rig.post("k").body("10").answer().await;
    for _ in 0..2 {
        rig.post("k").body("11").answer().await.assert_problem(422, "mismatch");
    }
    rig.post("k").body("10").answer().await.assert_replay(201, "order 1");
}

async fn a_problem_links_to_the_documentation(rig: Rig) {
    let rig = rig.with(|it| it.problem_base("https://shop.example/docs#")).serve_orders().await;
    let answer = rig.keyless("POST", "/v1/orders").answer().await;
    let problem: serde_json::Value = serde_json::from_slice(&answer.body).unwrap();
    assert_eq!(problem["type"], "https://shop.example/docs#key-missing");
}

async fn a_key_is_validated_before_any_lookup(rig: Rig) {
    let rig = rig.serve_orders().await;
    rig.idem.store().set_faults(idem_testkit::Faults::NONE.errors(1.0));
    for key in ["", "\"open", "a b", "a\tb", &"k".repeat(256)] {
        rig.post(key).answer().await.assert_problem(400, "key-malformed");
    }
}

async fn two_different_keys_get_400(rig: Rig) {
    let rig = rig.serve_orders().await;
    let with_second = |key| rig.post("k").header("idempotency-key", key).answer();
    with_second("other").await.assert_problem(400, "key-malformed");
    with_second("\"k\"").await.assert_fresh(201, "order 1");
}

async fn a_key_is_looked_up_with_its_client(rig: Rig) {
    let rig = rig.serve_orders().await;
    let of = |tenant| {
        let request = rig.client.post(rig.url("/v1/orders")).header("x-tenant", tenant);
        request.header("idempotency-key", "k").body("same").answer()
    };
    of("a").await.assert_fresh(201, "order 1");
    of("b").await.assert_fresh(201, "order 2");
    of("a").await.assert_replay(201, "order 1");
    rig.assert_effects(2).await;
}

async fn a_key_expires_as_published(rig: Rig) {
    let retention = Duration::from_millis(20);
    let rig = rig.configure(|it| it.retention(retention)).serve_orders().await;
    rig.post("k").answer().await.assert_fresh(201, "order 1");
    tokio::time::sleep(retention * 2).await;
    rig.post("k").answer().await.assert_fresh(201, "order 2");
}
