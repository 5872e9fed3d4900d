//! The conformance suite for idem's stores, and a wrapper that injects faults.
//!
//! One line in a test file emits one named test for each rule of the storage contract:
//!
//! ```
//! use idem_core::MemoryStore;
//!
//! async fn two_handles() -> (MemoryStore, MemoryStore) {
//!     let store = MemoryStore::new();
//!     (store.clone(), store)
//! }
//!
//! idem_testkit::store_suite!(memory, two_handles());
//! # fn main() {}
//! ```
//!
//! The tests run in parallel, each on its own tokio runtime and in its own random scope. They
//! never wipe the store, so they can share a table with each other and with earlier runs.

#![expect(
    clippy::expect_used,
    clippy::panic,
    clippy::unwrap_used,
    reason = "a rule fails its test by panicking"
)]

mod calls;
#[expect(missing_docs, reason = "a rule is documented by its name and its cost")]
mod database;
mod faults;
mod model;
mod runner;
#[expect(missing_docs, reason = "a rule is documented by its name and its cost")]
mod store;
mod waiting;

pub use database::{Fixture, POOL_SIZE};
pub use faults::{Faults, FaultyStore};
pub use store::Handles;

/// What the macros expand to. It can change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        database::rules as database,
        runner::{judge, run},
        store::rules as store,
    };
}
