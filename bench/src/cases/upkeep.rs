//! A store that has been in use for a long time.

use super::{
    filler::{Expiry, Fill},
    footprint::resident_mebibytes,
    leased::firsts,
};
use crate::{
    Bench,
    load::{self, CALLERS},
    report::{Row, Samples, Unit},
    sides::{BODY_BYTES, body, ours},
};
use anyhow::{Result, ensure};
use idem_core::{Idempotency, IdempotencyStore, TransactionalStore};
use std::time::{Duration, Instant};

const TABLE: &str = "idem_keys";
const SMALL_TABLE: &str = "idem_few_keys";
const EXPIRED: u64 = 1_000_000;

pub async fn purge(bench: &Bench) -> Result<Vec<Row>> {
    let mut rows = purge_on(bench, "mysql", bench.servers.mysql_store(TABLE).await?).await?;
    rows.extend(purge_on(bench, "postgres", bench.servers.postgres_store(TABLE).await?).await?);
    Ok(rows)
}

async fn purge_on(
    bench: &Bench,
    name: &str,
    store: impl TransactionalStore + Fill + Clone,
) -> Result<Vec<Row>> {
    store.fill(TABLE, EXPIRED, Expiry::Past).await?;
    let idem = Idempotency::new(store).without_sweeper();
    let live = ours::phases(idem.clone(), &body(BODY_BYTES), 1).named("first requests");
    let mut rates = bench.plan.firsts(std::slice::from_ref(&live), CALLERS).await?;
    let usual_p99 = load::p99_until(&live, tokio::time::sleep(Duration::from_secs(20))).await?;

    let (memory, started, mut swept) = (resident_mebibytes()?, Instant::now(), None);
    let p99 = load::p99_until(&live, async { swept = Some(idem.sweep().await) }).await?;
    let purged = swept.transpose()?.unwrap_or_default().purged;
    ensure!(purged == EXPIRED, "the sweep purged {purged} records");
    rates.insert(0, Samples::one("", purged as f64 / started.elapsed().as_secs_f64()));

    let pair = |ours, name, baseline| [Samples::one("", ours), Samples::one(name, baseline)];
    let memory = pair(resident_mebibytes()?, "before the purge", memory);
    Ok(vec![
        Row::new(format!("{name}-purge"), Unit::PerSecond, &rates),
        Row::new(format!("{name}-purge-p99"), Unit::Millis, &pair(p99, "no purge", usual_p99)),
        Row::new(format!("{name}-purge-memory"), Unit::Mebibytes, &memory),
    ])
}

pub async fn large_tables(bench: &Bench) -> Result<Vec<Row>> {
    let servers = &bench.servers;
    let mysql = [servers.mysql_store(TABLE).await?, servers.mysql_store(SMALL_TABLE).await?];
    let mut rows = large_table_on(bench, "mysql", mysql).await?;
    let postgres =
        [servers.postgres_store(TABLE).await?, servers.postgres_store(SMALL_TABLE).await?];
    rows.extend(large_table_on(bench, "postgres", postgres).await?);
    Ok(rows)
}

async fn large_table_on(
    bench: &Bench,
    name: &str,
    [large, small]: [impl IdempotencyStore + Fill; 2],
) -> Result<Vec<Row>> {
    large.fill(TABLE, 10_000_000, Expiry::Future).await?;
    small.fill(SMALL_TABLE, 10_000, Expiry::Future).await?;

    let body = body(BODY_BYTES);
    let sides =
        [ours::leased(large, &body), ours::leased(small, &body).named("idem from 10,000 rows")];
    Ok(vec![firsts(bench, &format!("{name}-leased-first-10M-rows"), &sides, CALLERS).await?])
}
