//! The real binary, against real stores.

#![expect(clippy::expect_used, clippy::unwrap_used, reason = "a test fails by panicking")]

mod command;
mod input;
mod place;
mod stores;
