//! idem's store for Redis 7 and later, and Valkey: a single node, Sentinel or Cluster.
//! Applications reach it through the `redis` feature of `idem-core`.
//!
//! ```no_run
//! use idem_core::{Idempotency, Request};
//! use idem_redis::RedisStore;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let idem = Idempotency::new(RedisStore::connect("redis://127.0.0.1").await?);
//! let request = Request::new("customer-7", "key-1")?.json("charge", &1250)?;
//! let receipt = idem.run(&request, |_| async { std::io::Result::Ok("paid".to_owned()) }).await?;
//! # Ok(()) }
//! ```
//!
//! A server that forgets a claim lets the work run twice. Connecting is therefore refused if the
//! server can evict keys or has no append-only file; see [`Risk`]. A failover or a power cut can
//! still lose the latest writes, unless the store is told to
//! [wait for replicas](RedisStoreBuilder::wait_for_replicas) or
//! [for the disk](RedisStoreBuilder::wait_for_disk).

mod batch;
mod builder;
mod confirm;
mod connection;
mod error;
mod keys;
mod link;
mod node;
mod risk;
mod script;
mod store;
mod url;
mod value;
mod walk;
mod watch;

pub use builder::RedisStoreBuilder;
pub use connection::RedisConnection;
pub use redis;
pub use risk::{Risk, UnsafeSetting};
pub use store::RedisStore;
