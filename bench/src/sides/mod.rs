//! The sides of a comparison. Each takes a key, and runs or replays the same work.

pub mod orders;
pub mod ours;
pub mod peers;
pub mod recipe;

use anyhow::{Context, Result, ensure};
use futures_util::future::BoxFuture;
use idem_core::Bytes;
use std::sync::Arc;

pub const SCOPE: &str = "customer-7";
pub const BODY_BYTES: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Ran,
    Replayed,
}

trait Caller: Send + Sync + 'static {
    fn call<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Outcome>>;
}

#[derive(Clone)]
pub struct Side {
    pub name: &'static str,
    caller: Arc<dyn Caller>,
}

impl Side {
    pub fn new<State: Send + Sync + 'static>(
        name: &'static str,
        state: State,
        call: for<'a> fn(&'a State, &'a str) -> BoxFuture<'a, Result<Outcome>>,
    ) -> Self {
        Self { name, caller: Arc::new(Bound(state, call)) }
    }

    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub async fn call(&self, key: &str) -> Result<Outcome> {
        self.caller.call(key).await.context(self.name)
    }

    /// A side that gives a wrong answer ends the benchmark.
    pub async fn expect(&self, key: &str, expected: Outcome) -> Result<()> {
        let outcome = self.call(key).await?;
        ensure!(outcome == expected, "{}: {outcome:?} where {expected:?} was due", self.name);
        Ok(())
    }
}

struct Bound<State>(State, for<'a> fn(&'a State, &'a str) -> BoxFuture<'a, Result<Outcome>>);

impl<State: Send + Sync + 'static> Caller for Bound<State> {
    fn call<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Outcome>> {
        self.1(&self.0, key)
    }
}

/// A JSON cart of exactly `bytes` bytes, with random text in it. It is the request and the response.
pub fn body(bytes: usize) -> Bytes {
    let item = || format!(r#"{{"sku":"{}","quantity":2,"price_cents":1250}},"#, crate::load::key());
    let frame = r#"{"items":[],"note":""}"#.len();
    let items: String = (0..(bytes - frame) / item().len()).map(|_| item()).collect();
    let items = items.trim_end_matches(',');
    let note = "n".repeat(bytes - frame - items.len());
    format!(r#"{{"items":[{items}],"note":"{note}"}}"#).into()
}
