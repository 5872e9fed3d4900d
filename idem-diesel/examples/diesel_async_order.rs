//! Places an order exactly once on diesel-async, in a transaction that idem opens.
//!
//! `cargo run -p idem-diesel --example diesel_async_order`

use diesel::{ExpressionMethods, QueryDsl, SqliteConnection};
use diesel_async::pooled_connection::{AsyncDieselConnectionManager, deadpool::Pool};
use diesel_async::sync_connection_wrapper::SyncConnectionWrapper;
use diesel_async::{RunQueryDsl, SimpleAsyncConnection};
use idem_core::{Begin, BoxError, Idempotency, Request, diesel::DieselStore};
use schema::orders;

mod schema {
    diesel::table!(orders (id) { id -> Integer, item -> Text });
}

/// For another database, change this line, the URL and the feature of `idem-core`.
type Database = Pool<SyncConnectionWrapper<SqliteConnection>>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // Each connection to `:memory:` is a database of its own.
    let pool =
        Database::builder(AsyncDieselConnectionManager::new(":memory:")).max_size(1).build()?;
    let idem = Idempotency::new(DieselStore::new(pool.clone()));
    idem.store().migrate().await?;
    pool.get()
        .await?
        .batch_execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)")
        .await?;

    let request = Request::new("customer-7", "key-1")?.json("order", "a lamp")?;
    for attempt in 1..=2 {
        let receipt = match idem.begin(&request).await? {
            Begin::Replay(receipt) => receipt,
            Begin::Fresh(mut tx) => {
                let order = orders::item.eq("a lamp");
                diesel::insert_into(orders::table).values(order).execute(&mut tx).await?;
                tx.commit(format!("ordered in attempt {attempt}")).await?
            }
        };
        println!("attempt {attempt}: {receipt}");
    }
    let placed: i64 = orders::table.count().get_result(&mut pool.get().await?).await?;
    println!("2 attempts, {placed} order");
    Ok(())
}
