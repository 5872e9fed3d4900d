//! Books a message that a queue delivers twice, in a transaction that the application opens.
//!
//! ```sh
//! cargo run -p idem-postgres --example postgres_deposit -- postgres://user:password@localhost/bank
//! ```

use idem_core::{Begin, BoxError, Idempotency, Request};
use idem_postgres::{PostgresStore, sqlx};

const DEPOSIT: &str = "INSERT INTO example_accounts VALUES (7, $1) ON CONFLICT (id) \
                       DO UPDATE SET cents = example_accounts.cents + $1 RETURNING cents";

async fn book(
    pool: &sqlx::PgPool,
    idem: &Idempotency<PostgresStore>,
    message_id: &str,
    cents: i64,
) -> Result<i64, BoxError> {
    let request = Request::new("deposit-consumer", message_id)?.json("deposit", &cents)?;
    let mut tx = pool.begin().await?;
    let balance = match idem.claim_in(&mut tx, &request).await? {
        Begin::Replay(balance) => balance,
        Begin::Fresh(claim) => {
            println!("booking {cents} cents");
            let balance = sqlx::query_scalar(DEPOSIT).bind(cents).fetch_one(&mut *tx).await?;
            idem.complete_in(&mut tx, claim, balance).await?
        }
    };
    tx.commit().await?;
    Ok(balance)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("give a URL, such as postgres://localhost/bank")?;
    let pool = sqlx::PgPool::connect(&url).await?;
    let accounts = "CREATE TABLE IF NOT EXISTS example_accounts (id INT PRIMARY KEY, cents BIGINT)";
    sqlx::raw_sql(accounts).execute(&pool).await?;
    let idem = Idempotency::new(PostgresStore::new(pool.clone()));
    idem.store().migrate().await?;

    let message_id = uuid::Uuid::new_v4().to_string();
    for delivery in 1..=2 {
        let balance = book(&pool, &idem, &message_id, 1250).await?;
        println!("delivery {delivery}: the balance is {balance} cents");
    }
    Ok(())
}
