//! The commands that concern the whole store.

use crate::{
    arguments::Dialect,
    failure::{Exit, Failure},
    report::{Report, table},
    store::{self, Store},
    terminal,
};
use idem_core::Stats;
use serde_json::json;
use std::time::{Duration, Instant};

const PURGE_BATCH: u32 = 500;
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

pub fn schema(dialect: Dialect, table: Option<&str>) -> Result<Report, Failure> {
    let dialect = match dialect {
        Dialect::Mysql => idem_sql::Dialect::MySql,
        Dialect::Postgres => idem_sql::Dialect::Postgres,
        Dialect::Sqlite => idem_sql::Dialect::Sqlite,
    };
    let ddl = dialect.schema(&store::table(table)?);
    Ok(Report::new(&ddl, json!({ "schema": ddl })))
}

pub async fn migrate(store: &Store) -> Result<Report, Failure> {
    let has_table = store.call(store.backend.migrate()).await?;
    let text = if has_table { "The table is ready." } else { "This store needs no table." };
    Ok(Report::new(text, json!({ "ready": true })))
}

pub async fn check(store: &Store) -> Result<Report, Failure> {
    let found = store.call(store.backend.unsafe_settings()).await?;
    let json = json!({ "safe": found.is_empty(), "unsafe_settings": found });
    if found.is_empty() {
        return Ok(Report::new("The store is ready, and no unsafe setting was found.", json));
    }
    let lines = found.iter().map(|it| format!("Unsafe: {}\n", terminal::escape(it.as_bytes())));
    Ok(Report { text: lines.collect(), json, exit: Exit::Unsafe })
}

pub async fn stats(store: &Store) -> Result<Report, Failure> {
    // It reads the whole store, so no timeout fits.
    let Stats { in_progress, abandoned, released, done, expired } = store.backend.stats().await?;
    let counts = [
        ("in_progress", in_progress),
        ("abandoned", abandoned),
        ("released", released),
        ("done", done),
        ("expired", expired),
    ];
    let rows = counts.map(|(state, count)| [state.replace('_', " "), count.to_string()]);
    Ok(Report::new(table(rows), counts.into_iter().collect()))
}

pub async fn purge(store: &Store) -> Result<Report, Failure> {
    let (mut purged, mut next_progress) = (0, Instant::now());
    loop {
        let started = Instant::now();
        let batch = store.call(store.backend.purge(PURGE_BATCH)).await?;
        purged += u64::from(batch);
        if batch < PURGE_BATCH {
            let text = format!("Expired records purged: {purged}");
            return Ok(Report::new(text, json!({ "purged": purged })));
        }
        if started >= next_progress {
            terminal::complain(&format!("purged {purged} so far"));
            next_progress = started + PROGRESS_EVERY;
        }
        // As in the sweeper, requests get the store to themselves for half of the time.
        tokio::time::sleep(started.elapsed()).await;
    }
}
