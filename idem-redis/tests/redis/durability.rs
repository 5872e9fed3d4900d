//! Waiting for replicas and for the disk.

use crate::{
    calls::{assert_fails, claim, complete, eventually, win},
    server::Server,
};
use idem_core::{
    IdempotencyStore,
    StoreErrorKind::{Misconfigured, Unavailable},
};
use idem_redis::{RedisStore, Risk};
use std::time::Duration;

const UNCONFIRMED: &str = "0 of 1 Redis replicas";

async fn waiting_for_a_replica(url: &str) -> RedisStore {
    let builder = RedisStore::builder().wait_for_replicas(1).timeout(Duration::from_secs(3));
    builder.connect(url).await.unwrap()
}

#[tokio::test]
#[ignore = "needs IDEM_REDIS_SERVER"]
async fn a_write_that_no_replica_has_is_never_reported_even_to_a_new_connection() {
    let master = Server::start("").await;
    let (replica, url) = (master.replica().await, master.url());
    let store = waiting_for_a_replica(&url).await;
    let (held, wanted) = (claim("held"), claim("wanted"));
    eventually("a claim is confirmed", async || store.claim(&held).await.ok().map(drop)).await;

    // The replica stays online with all that came before, and applies nothing more.
    replica.run::<()>("CLIENT PAUSE 600000 ALL").await;
    assert_fails(store.claim(&wanted).await, Unavailable, UNCONFIRMED);
    assert_fails(store.update(&complete(&held, "receipt")).await, Unavailable, UNCONFIRMED);
    let fresh = async || waiting_for_a_replica(&url).await;
    assert_fails(fresh().await.claim(&wanted).await, Unavailable, UNCONFIRMED);
    assert_fails(fresh().await.get(&wanted.id).await, Unavailable, UNCONFIRMED);
    assert_fails(fresh().await.update(&complete(&held, "receipt")).await, Unavailable, UNCONFIRMED);
}

#[tokio::test]
#[ignore = "needs IDEM_REDIS_SERVER"]
async fn a_cluster_waits_for_replicas_too() {
    let [node, _other] = Server::cluster(["", ""]).await;
    let store = waiting_for_a_replica(&node.url_for("redis+cluster")).await;
    assert_fails(store.claim(&claim("k")).await, Unavailable, UNCONFIRMED);
}

#[tokio::test]
#[ignore = "needs IDEM_REDIS_SERVER"]
async fn waiting_for_the_disk_is_done_or_refused_on_connecting() {
    let server = Server::start("appendfsync always").await;
    let builder = RedisStore::builder().wait_for_disk().accept(Risk::NoAppendOnlyFile);
    let connected = builder.connect(&server.url()).await;
    if server.run::<String>("INFO").await.contains("redis_version:7.0.") {
        return assert_fails(connected, Misconfigured, "needs Redis 7.2");
    }
    let store = connected.unwrap();
    win(&store, claim("k")).await;
    assert_eq!(server.counter("cmdstat_waitaof:calls=").await, 1);
    server.run::<()>("CONFIG SET appendonly no").await;
    assert_fails(store.claim(&claim("new")).await, Unavailable, "appendonly");
}
