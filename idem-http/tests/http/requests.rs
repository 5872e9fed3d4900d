//! Which requests are the same, and which never reach a claim.

use crate::rig::{Ask, Mode, Rig};
use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

everywhere! {
    another_method_path_query_or_router_is_a_mismatch,
    json_serialised_differently_is_replayed,
    multipart_with_a_new_boundary_is_replayed,
    json_nested_100_000_deep_does_no_harm,
    duplicates_wait_for_one_run_and_another_body_does_not,
    a_request_without_a_scope_gets_401_and_claims_nothing,
    the_body_limit_is_exact,
}

async fn another_method_path_query_or_router_is_a_mismatch(rig: Rig) {
    let rig = rig.serve_orders().await;
    rig.to("/v1/carts/1/cancel", "k").answer().await.assert_fresh(201, "order 1");
    for path in ["/v1/carts/2/cancel", "/v1/carts/1/cancel?all", "/v2/carts/1/cancel"] {
        rig.to(path, "k").answer().await.assert_problem(422, "mismatch");
    }
    let patch = rig.keyless("PATCH", "/v1/carts/1/cancel").header("idempotency-key", "k");
    patch.answer().await.assert_problem(422, "mismatch");
    rig.assert_effects(1).await;
}

async fn json_serialised_differently_is_replayed(rig: Rig) {
    let rig = rig.serve(|call| call.body).await;
    let send = |content_type, body| rig.post("k").header("content-type", content_type).body(body);
    let (json, sent) = ("application/json", r#"{"b": "é", "a": 10.10}"#);
    send(json, sent).answer().await.assert_fresh(200, sent);
    let retry = send("application/json; charset=utf-8", "{\"a\":10.10,\r\n\t\"b\":\"\\u00e9\"}");
    retry.answer().await.assert_replay(200, sent);
    send(json, r#"{"b": "é", "a": 10.11}"#).answer().await.assert_problem(422, "mismatch");
}

async fn multipart_with_a_new_boundary_is_replayed(rig: Rig) {
    let rig = rig.serve_orders().await;
    let send = |boundary: &str, file: &str| {
        let part = format!("Content-Disposition: form-data; name=\"f\"\r\n\r\n{file}");
        let request = rig.post("k").body(format!("--{boundary}\r\n{part}\r\n--{boundary}--\r\n"));
        request.header("content-type", format!("multipart/form-data; boundary={boundary}")).answer()
    };
    send("first", "invoice").await.assert_fresh(201, "order 1");
    send("----second", "invoice").await.assert_replay(201, "order 1");
    send("first", "refund").await.assert_problem(422, "mismatch");
}

async fn json_nested_100_000_deep_does_no_harm(rig: Rig) {
    let rig = rig.serve_orders().await;
    let send = |open: &str, close: &str| {
        let body = format!("{}1{}", open.repeat(50_000), close.repeat(50_000));
        rig.post("k").header("content-type", "application/json").body(body).answer()
    };
    send("[{\"a\":", "}]").await.assert_fresh(201, "order 1");
    send("[ {\"a\": ", "} ]").await.assert_replay(201, "order 1");
    send("[{\"a\":", "").await.assert_problem(422, "mismatch");
}

async fn duplicates_wait_for_one_run_and_another_body_does_not(rig: Rig) {
    let rig = rig.serve_orders().await;
    let first = rig.hold("k").await;
    let duplicates = tokio::spawn(join_all((0..16).map(|_| rig.post("k").answer())));
    rig.post("k").body("other").answer().await.assert_problem(422, "mismatch");
    rig.go.happen();
    first.await.unwrap().assert_fresh(201, "order 1");
    duplicates.await.unwrap().iter().for_each(|answer| answer.assert_replay(201, "order 1"));
    rig.assert_effects(1).await;
}

async fn a_request_without_a_scope_gets_401_and_claims_nothing(rig: Rig) {
    let rig = rig.serve_orders().await;
    let anonymous = || rig.client.post(rig.url("/v1/orders")).header("idempotency-key", "k");
    anonymous().answer().await.assert_problem(401, "no-scope");
    for scope in [String::new(), "s".repeat(256)] {
        anonymous().header("x-tenant", scope).answer().await.assert_problem(401, "no-scope");
    }
    assert_eq!((rig.runs(), rig.count("idem_keys").await), (0, 0));
}

async fn the_body_limit_is_exact(rig: Rig) {
    let rig = rig.with(|it| it.max_request_bytes(4)).serve(|call| call.body).await;
    rig.post("k").body("12345").answer().await.assert_problem(413, "body-too-large");
    let chunks = futures_util::stream::iter(["1", "23", "4"].map(std::io::Result::Ok));
    let chunked = rig.post("k").body(reqwest::Body::wrap_stream(chunks));
    chunked.answer().await.assert_fresh(200, "1234");
    rig.post("k").body("1234").answer().await.assert_replay(200, "1234");
}

#[tokio::test]
async fn a_body_that_breaks_off_claims_nothing() {
    let rig = Rig::new(Mode::Leased).await.serve_orders().await;
    let mut socket = TcpStream::connect(&rig.address).await.unwrap();
    let request = "POST /v1/orders HTTP/1.1\r\nhost: shop\r\nx-tenant: a\r\nidempotency-key: k\r\n\
                   transfer-encoding: chunked\r\n\r\n4\r\nhalf\r\nnot a chunk\r\n";
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    assert!(
        response.starts_with("HTTP/1.1 400") && response.contains("body-unreadable"),
        "{response}"
    );
    rig.post("k").body("whole").answer().await.assert_fresh(201, "order 1");
}
