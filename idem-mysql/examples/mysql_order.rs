//! Sends one order three times at once. It commits with its key, in a transaction that idem opens.
//!
//! ```sh
//! cargo run -p idem-mysql --example mysql_order -- mysql://user:password@localhost/shop
//! ```

use idem_core::{Begin, BoxError, Idempotency, Request};
use idem_mysql::{MySqlStore, sqlx};

async fn place_order(
    idem: &Idempotency<MySqlStore>,
    key: &str,
    item: &str,
) -> Result<u64, BoxError> {
    let request = Request::new("customer-7", key)?.json("place order", item)?;
    match idem.begin(&request).await? {
        Begin::Replay(order) => Ok(order),
        Begin::Fresh(mut tx) => {
            println!("inserting an order for a {item}");
            let insert = sqlx::query("INSERT INTO example_orders (item) VALUES (?)").bind(item);
            let order = insert.execute(&mut *tx).await?.last_insert_id();
            Ok(tx.commit(order).await?)
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("give a URL, such as mysql://localhost/shop")?;
    let pool = sqlx::MySqlPool::connect(&url).await?;
    let orders = "CREATE TABLE IF NOT EXISTS example_orders (id SERIAL, item TEXT NOT NULL)";
    sqlx::raw_sql(orders).execute(&pool).await?;
    let idem = Idempotency::new(MySqlStore::new(pool));
    idem.store().migrate().await?;

    // A client makes its key once for each order, outside its retry loop.
    let key = uuid::Uuid::new_v4().to_string();
    let order = || place_order(&idem, &key, "kettle");
    let (first, second, third) = tokio::try_join!(order(), order(), order())?;
    println!("orders {first}, {second} and {third}");

    if let Err(error) = place_order(&idem, &key, "toaster").await {
        println!("a toaster under the same key: {error}");
    }
    Ok(())
}
