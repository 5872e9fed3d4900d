//! Fills a key table in SQL, far faster than requests could.

use crate::sides::{BODY_BYTES, SCOPE};
use anyhow::Result;
use idem_core::{mysql::MySqlStore, postgres::PostgresStore};
use sqlx::{AssertSqlSafe, Executor};
use std::time::{SystemTime, UNIX_EPOCH};

const DAY_MS: u128 = 24 * 3600 * 1000;
const COLUMNS: &str = "scope, idem_key, format, fingerprint, generation, owner, attempt, released, \
                       done, created_ms, lease_end_ms, expires_ms, response";
const ROWS_AT_ONCE: u64 = 10_000;

#[derive(Clone, Copy)]
pub enum Expiry {
    Past,
    Future,
}

impl Expiry {
    /// The start of the day over which the records expire.
    fn earliest_ms(self) -> Result<u128> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
        Ok(if let Self::Past = self { now - 2 * DAY_MS } else { now + DAY_MS })
    }
}

/// A store that can be given completed records whose keys have no relation to their age.
pub trait Fill {
    /// `rows` is a multiple of 10,000.
    async fn fill(&self, table: &str, rows: u64, expiry: Expiry) -> Result<()>;
}

impl Fill for MySqlStore {
    /// InnoDB keeps rows in the order of their keys, so they are made in that order.
    async fn fill(&self, table: &str, rows: u64, expiry: Expiry) -> Result<()> {
        let (earliest, step) = (expiry.earliest_ms()?, (1 << 32) / rows);
        for first in (0..rows).step_by(ROWS_AT_ONCE as usize) {
            let insert = format!(
                "INSERT INTO {table} ({COLUMNS})
                 WITH RECURSIVE c (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM c WHERE i < 99)
                 SELECT '{SCOPE}', CONCAT(LPAD(LOWER(HEX(n * {step})), 8, '0'), LEFT(MD5(n), 28)),
                        1, MD5(n), UNHEX(MD5(n)), UNHEX(MD5(n)), 1, 0, 1, 0, 0,
                        {earliest} + CRC32(n) % {DAY_MS}, RPAD('', {BODY_BYTES}, MD5(n))
                 FROM (SELECT {first} + a.i * 100 + b.i AS n FROM c a, c b) numbers ORDER BY n"
            );
            self.pool().execute(AssertSqlSafe(insert)).await?;
        }
        Ok(())
    }
}

impl Fill for PostgresStore {
    /// PostgreSQL keeps rows in the order of their arrival.
    async fn fill(&self, table: &str, rows: u64, expiry: Expiry) -> Result<()> {
        let earliest = expiry.earliest_ms()?;
        let insert = format!(
            "INSERT INTO {table} ({COLUMNS})
             SELECT '{SCOPE}', h::uuid::text::bytea, 1, h::bytea, decode(h, 'hex'), decode(h, 'hex'),
                    1, 0, 1, 0, 0, {earliest} + n, rpad('', {BODY_BYTES}, h)::bytea
             FROM generate_series(1, {rows}) n, md5(n::text) h"
        );
        for statement in [insert, format!("VACUUM ANALYZE {table}"), "CHECKPOINT".into()] {
            self.pool().execute(AssertSqlSafe(statement)).await?;
        }
        Ok(())
    }
}
