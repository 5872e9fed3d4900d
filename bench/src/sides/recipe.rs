//! The key table that teams write by hand on MySQL. No peer has that database.

use super::{
    Outcome, Side,
    orders::{self, CART, Order},
};
use anyhow::{Result, ensure};
use futures_util::FutureExt;
use idem_core::Bytes;
use sha2::{Digest, Sha256};
use sqlx::{Executor, MySql, MySqlPool};

const DONE: i8 = 1;

pub async fn create_table(pool: &MySqlPool) -> Result<()> {
    let schema = "
        DROP TABLE IF EXISTS recipe_keys;
        CREATE TABLE recipe_keys (
            id BIGINT AUTO_INCREMENT PRIMARY KEY,
            idem_key CHAR(36) NOT NULL UNIQUE,
            request_hash CHAR(64) NOT NULL,
            status TINYINT NOT NULL DEFAULT 0,
            response JSON,
            created_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP)";
    pool.execute(sqlx::raw_sql(schema)).await?;
    Ok(())
}

/// The new row's id, or `None` for a duplicate.
async fn claim(
    executor: impl Executor<'_, Database = MySql>,
    key: &str,
    hash: &str,
) -> Result<Option<u64>> {
    let insert = sqlx::query("INSERT INTO recipe_keys (idem_key, request_hash) VALUES (?, ?)");
    match insert.bind(key).bind(hash).execute(executor).await {
        Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(None),
        inserted => Ok(Some(inserted?.last_insert_id())),
    }
}

async fn complete(
    executor: impl Executor<'_, Database = MySql>,
    id: u64,
    json: &str,
) -> Result<()> {
    let update = sqlx::query("UPDATE recipe_keys SET status = ?, response = ? WHERE id = ?");
    update.bind(DONE).bind(json).bind(id).execute(executor).await?;
    Ok(())
}

async fn replay(
    executor: impl Executor<'_, Database = MySql>,
    key: &str,
    hash: &str,
) -> Result<String> {
    let select = "SELECT request_hash, status, CAST(response AS CHAR) FROM recipe_keys \
                  WHERE idem_key = ?";
    let (stored_hash, status, response): (String, i8, Option<String>) =
        sqlx::query_as(select).bind(key).fetch_one(executor).await?;
    ensure!(stored_hash == hash && status == DONE, "a mismatch, or still in progress");
    Ok(response.unwrap_or_default())
}

/// The key, the order and the response in one transaction.
pub fn order(pool: MySqlPool) -> Side {
    async fn call(pool: &MySqlPool, key: &str) -> Result<Outcome> {
        let hash = hex::encode(Sha256::digest(serde_json::to_vec(&*CART)?));
        let mut connection = pool.acquire().await?;
        let mut transaction = sqlx::Connection::begin(&mut *connection).await?;
        let Some(id) = claim(&mut *transaction, key, &hash).await? else {
            transaction.rollback().await?;
            serde_json::from_str::<Order>(&replay(&mut *connection, key, &hash).await?)?;
            return Ok(Outcome::Replayed);
        };
        let order = orders::insert(&mut transaction, key).await?;
        complete(&mut *transaction, id, &serde_json::to_string(&order)?).await?;
        transaction.commit().await?;
        Ok(Outcome::Ran)
    }
    Side::new("the recipe", pool, |pool, key| call(pool, key).boxed())
}

/// The claim and the completion each commit by themselves, with no connection held in between.
pub fn two_statements(pool: MySqlPool, body: &Bytes) -> Result<Side> {
    async fn call((pool, body): &(MySqlPool, String), key: &str) -> Result<Outcome> {
        let hash = hex::encode(Sha256::digest(body));
        match claim(pool, key, &hash).await? {
            Some(id) => complete(pool, id, body).await.map(|()| Outcome::Ran),
            None => replay(pool, key, &hash).await.map(|_| Outcome::Replayed),
        }
    }
    let state = (pool, String::from_utf8(body.to_vec())?);
    Ok(Side::new("two statements", state, |state, key| call(state, key).boxed()))
}
