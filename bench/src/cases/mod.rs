//! What can be measured. Each case gives one or more rows.

mod diesel;
mod filler;
mod fingerprints;
mod footprint;
mod http;
mod leased;
mod transactional;
mod upkeep;

use crate::{Bench, load::CALLERS, report::Row};
use anyhow::Result;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Case {
    /// The time that protection adds to an order, over a round trip of 1 ms.
    Latency,
    /// New and replayed orders in MySQL transactions.
    Orders,
    /// Unrelated orders while 100 duplicates wait on a slow one.
    Storm,
    /// Claims and completions on MySQL.
    Mysql,
    /// Claims and completions on PostgreSQL.
    Postgres,
    /// Claims, completions and replays on Redis.
    Redis,
    /// Claims and completions in memory.
    Memory,
    /// Requests through axum, on Redis.
    Http,
    /// The cases from `orders` to `http` but `storm`, with one caller.
    OneCaller,
    /// Bodies from 100 B to 4 MiB.
    Sizes,
    /// Each Diesel adapter beside sqlx.
    Diesel,
    /// Redis Cluster beside one node.
    Cluster,
    /// The leased mode on SQLite beside its transactional mode.
    Sqlite,
    /// Two phases beside one transaction.
    Phases,
    /// Fingerprints of JSON at the body limit and at ten times that.
    Fingerprints,
    /// Purging a million records under live requests. It takes minutes.
    Purge,
    /// A table of ten million rows beside one that starts with ten thousand. It takes 25 GB of disk.
    LargeTables,
    /// This process's memory over ten million keys, and the bytes that stores keep for a key.
    Footprint,
}

pub const HEADLINE: [Case; 8] = {
    use Case::*;
    [Latency, Orders, Storm, Mysql, Postgres, Redis, Memory, Http]
};

impl Case {
    pub async fn run(self, bench: &Bench) -> Result<Vec<Row>> {
        match self {
            Self::Latency => transactional::added_latency(bench).await,
            Self::Orders => transactional::orders(bench, CALLERS).await,
            Self::Storm => transactional::storm(bench).await,
            Self::Mysql => leased::mysql(bench, CALLERS).await,
            Self::Postgres => leased::postgres(bench, CALLERS).await,
            Self::Redis => leased::redis(bench, CALLERS).await,
            Self::Memory => leased::memory(bench, CALLERS).await,
            Self::Http => http::first_requests(bench, CALLERS).await,
            Self::OneCaller => {
                let mut rows = transactional::orders(bench, 1).await?;
                rows.extend(leased::mysql(bench, 1).await?);
                rows.extend(leased::postgres(bench, 1).await?);
                rows.extend(leased::redis(bench, 1).await?);
                rows.extend(leased::memory(bench, 1).await?);
                rows.extend(http::first_requests(bench, 1).await?);
                rows.iter_mut().for_each(|row| row.name += "-one-caller");
                Ok(rows)
            }
            Self::Sizes => leased::sizes(bench).await,
            Self::Diesel => diesel::adapters(bench).await,
            Self::Cluster => leased::cluster(bench).await,
            Self::Sqlite => leased::sqlite(bench).await,
            Self::Phases => transactional::phases(bench).await,
            Self::Fingerprints => Ok(fingerprints::linearity(bench)),
            Self::Purge => upkeep::purge(bench).await,
            Self::LargeTables => upkeep::large_tables(bench).await,
            Self::Footprint => footprint::measure(bench).await,
        }
    }
}
