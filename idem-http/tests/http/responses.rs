//! What is stored of a response, and what happens when it cannot be.

use crate::rig::{Ask, Rig, streamed};
use axum::{
    body::{Body, Bytes},
    response::AppendHeaders,
};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderName, StatusCode};
use http_body_util::{BodyExt, Full};
use std::time::Duration;

everywhere! {
    a_replay_has_every_header_but_cookies_and_hop_by_hop_ones,
    any_body_is_replayed_byte_for_byte,
    trailers_are_replayed,
    a_short_stream_is_replayed,
    a_large_response_is_delivered_once_and_then_gone,
    headers_count_towards_the_limit_and_410_keeps_the_status,
    an_endless_stream_reaches_its_caller_and_never_runs_again,
    events_are_not_held_back,
}

const CREATED: StatusCode = StatusCode::CREATED;

async fn assert_gone(rig: &Rig, key: &str) {
    let problem = rig.post(key).answer().await.assert_problem(410, "not-replayable");
    assert_eq!(problem["original_status"], 201);
}

async fn a_replay_has_every_header_but_cookies_and_hop_by_hop_ones(rig: Rig) {
    let headers = [
        ("set-cookie", "session=secret"),
        ("link", "<b>; rel=next, <c>"),
        ("link", "<a>"),
        ("link", "<a>"),
        ("x-name", "Zoë"),
        ("connection", "keep-alive, X-Hop"),
        ("keep-alive", "timeout=5"),
        ("x-hop", "1"),
        ("x-token", "secret"),
    ];
    let rig = rig.with(|it| it.unstored_headers([HeaderName::from_static("x-token")]));
    let rig = rig
        .serve(move |_| AppendHeaders(headers.map(|(name, value)| (name, value.as_bytes()))))
        .await;
    let (first, replay) = (rig.post("k").answer().await, rig.post("k").answer().await);

    assert_eq!(first.headers["set-cookie"], "session=secret");
    assert_eq!(first.headers["x-token"], "secret");
    replay.assert_replay(200, "");
    for name in ["set-cookie", "connection", "keep-alive", "x-hop", "x-token"] {
        assert!(!replay.headers.contains_key(name), "{name}");
    }
    let links: Vec<_> = replay.headers.get_all("link").iter().collect();
    assert_eq!(links, ["<b>; rel=next, <c>", "<a>", "<a>"]);
    assert_eq!(replay.headers["x-name"].as_bytes(), "Zoë".as_bytes());
}

async fn any_body_is_replayed_byte_for_byte(rig: Rig) {
    let gzipped = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb\xcf\x06\0\x47\xdd\xdc\x79\x02\0\0\0";
    let rig = rig.serve(|call| ([("content-encoding", "gzip")], call.body)).await;
    for (key, body) in [("a", &b""[..]), ("b", gzipped), ("c", b"\xff\xfe"), ("d", b"\0a\0")] {
        let send = || rig.post(key).body(body).answer();
        let (first, replay) = (send().await, send().await);
        assert_eq!((&first.body[..], &replay.body[..]), (body, body));
        for name in ["content-encoding", "content-type", "content-length"] {
            assert_eq!(first.headers.get(name), replay.headers.get(name));
        }
    }
    rig.assert_effects(4).await;
}

async fn trailers_are_replayed(rig: Rig) {
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 42.into())]);
    let sent = trailers.clone();
    let rig = rig.serve(move |_| {
        let body = Full::from("data").with_trailers(std::future::ready(Some(Ok(sent.clone()))));
        ([("trailer", "x-sum")], Body::new(body))
    });
    let rig = rig.await;
    for _ in 0..2 {
        let answer = rig.post("k").header("te", "trailers").answer().await;
        assert_eq!((&answer.body[..], answer.trailers), (&b"data"[..], Some(trailers.clone())));
    }
    rig.assert_effects(1).await;
}

async fn a_short_stream_is_replayed(rig: Rig) {
    let later = async |chunk: &'static str| {
        tokio::task::yield_now().await;
        Bytes::from(chunk)
    };
    let rig = rig.serve(move |_| streamed(stream::iter(["a", "", "b", "c"]).then(later))).await;
    rig.post("k").answer().await.assert_fresh(200, "abc");
    rig.post("k").answer().await.assert_replay(200, "abc");
}

async fn a_large_response_is_delivered_once_and_then_gone(rig: Rig) {
    let large: Bytes = (0..5000).map(|n| (n % 251) as u8).collect();
    let sent = large.clone();
    let rig = rig.configure(|it| it.max_response_bytes(1000)).serve(move |call| {
        let chunks: Vec<_> = sent.chunks(300).map(Bytes::copy_from_slice).collect();
        (CREATED, if call.run == 1 { sent.clone().into() } else { streamed(stream::iter(chunks)) })
    });
    let rig = rig.await;
    for key in ["whole", "streamed"] {
        assert_eq!(rig.post(key).answer().await.body, large);
        assert_gone(&rig, key).await;
    }
    rig.assert_effects(2).await;
}

async fn headers_count_towards_the_limit_and_410_keeps_the_status(rig: Rig) {
    // 19 bytes of frame, and 10 for the header.
    let rig = rig.configure(|it| it.max_response_bytes(19 + 10 + 4));
    let rig = rig.serve(|call| (CREATED, [("a", "b")], Body::from("x".repeat(3 + call.run)))).await;
    rig.post("fits").answer().await.assert_fresh(201, "xxxx");
    rig.post("fits").answer().await.assert_replay(201, "xxxx");
    rig.post("over").answer().await.assert_fresh(201, "xxxxx");
    assert_gone(&rig, "over").await;
}

async fn an_endless_stream_reaches_its_caller_and_never_runs_again(rig: Rig) {
    let rig = rig.with(|it| it.max_buffer_time(Duration::from_millis(20))).serve(|call| {
        let start = stream::iter([Bytes::from("start")]);
        let fast = stream::repeat(Bytes::from(vec![0; 1 << 16]));
        (
            CREATED,
            if call.run == 1 {
                streamed(start.chain(stream::pending()))
            } else {
                streamed(start.chain(fast))
            },
        )
    });
    let rig = rig.await;
    for key in ["stalled", "fast"] {
        let mut response = rig.post(key).send().await.unwrap();
        assert!(response.chunk().await.unwrap().unwrap().starts_with(b"s"));
        drop(response);
        assert_gone(&rig, key).await;
    }
    rig.assert_effects(2).await;
}

async fn events_are_not_held_back(rig: Rig) {
    let rig = rig.with(|it| it.max_buffer_time(Duration::MAX)).serve(|_| {
        let events = stream::iter([Bytes::from("data: 1\n\n")]).chain(stream::pending());
        (CREATED, [("content-type", "text/event-stream")], streamed(events))
    });
    let rig = rig.await;
    let mut response = rig.post("k").send().await.unwrap();
    assert_eq!(response.chunk().await.unwrap().unwrap(), "data: 1\n\n");
    assert_gone(&rig, "k").await;
    rig.assert_effects(1).await;
}
