//! The rules of [`IdempotencyStore`](idem_core::IdempotencyStore).

mod bytes;
mod case;
mod claims;
mod engine;
mod hints;
mod histories;
mod races;
mod suite;
mod sweeping;
mod time;
mod updates;

pub use case::Handles;
pub(crate) use time::{DRIFT, expect_times, expired, timed};

/// Every rule, by name.
pub mod rules {
    pub use super::{
        bytes::*, case::Case, claims::*, engine::*, hints::*, histories::*, races::*, sweeping::*,
        time::*, updates::*,
    };
}
