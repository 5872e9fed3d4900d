//! Makes each Rust example in the README and the manual a doctest.
#![cfg(doctest)]

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(#[doc = include_str!($path)] mod $name {})*
    };
}

pages! {
    readme: "../README.md",
    adopting: "adopting.md",
    architecture: "architecture.md",
    backends: "backends.md",
    diesel: "diesel.md",
    formats: "formats.md",
    guarantees: "guarantees.md",
    http: "http.md",
    modes: "modes.md",
    operations: "operations.md",
    payments: "payments.md",
    performance: "performance.md",
    redis: "redis.md",
    testing: "testing.md",
    writing_a_store: "writing-a-store.md",
}
