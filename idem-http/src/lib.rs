//! Makes an HTTP service safe to retry. One tower layer claims each request's `Idempotency-Key`,
//! lets the handler run once, stores its response and replays it.
//!
//! ```
//! use axum::{Router, body::Body, http::Request, routing::post};
//! use idem_core::{Idempotency, MemoryStore};
//! use idem_http::IdempotencyLayer;
//! use tower::ServiceExt;
//!
//! /// What your authentication, outside the layer, puts into the request.
//! #[derive(Clone)]
//! struct Customer(u64);
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let layer = IdempotencyLayer::leased(Idempotency::new(MemoryStore::new()), |request| {
//!     Some(request.extensions.get::<Customer>()?.0.to_string())
//! });
//! let app = Router::new().route("/charges", post(async || "charged")).layer(layer);
//!
//! let charge = || {
//!     let request = Request::post("/charges").header("Idempotency-Key", "key-1");
//!     request.extension(Customer(7)).body(Body::empty())
//! };
//! app.clone().oneshot(charge()?).await?;
//! let retry = app.oneshot(charge()?).await?;
//! assert_eq!(retry.headers()["Idempotent-Replayed"], "true");
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | commit a handler's writes with its response | [`IdempotencyLayer::transactional`], [`Tx`] |
//! | protect any other effect, on any store | [`IdempotencyLayer::leased`], [`CurrentAttempt`] |
//! | say what a response means for its key | [`Outcome`] |
//! | work in phases, and finish in a callback | [`Phase`], [`StoredResponse`] |
//! | retry from reqwest | `client::RetryWithKey`, with the feature `client` |

mod body;
#[cfg(feature = "client")]
pub mod client;
mod detach;
mod extract;
mod fingerprint;
mod headers;
mod key;
mod layer;
mod outcome;
mod problem;
mod run;
mod service;
mod slot;
mod stored;

#[doc(no_inline)]
pub use axum::body::Body;
pub use extract::{CurrentAttempt, Phase, Tx};
pub use headers::{IDEMPOTENCY_KEY, IDEMPOTENT_REPLAYED};
pub use http;
pub use layer::IdempotencyLayer;
pub use outcome::Outcome;
pub use problem::{Problem, ProblemKind};
pub use service::IdempotencyService;
pub use stored::StoredResponse;
