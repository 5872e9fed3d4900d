//! Sends an email under a lease. Run it twice: the second run replays, and sends nothing.
//!
//! ```sh
//! cargo run -p idem-sqlite --example sqlite_email -- keys.db
//! ```

use idem_core::{BoxError, Idempotency, Request};
use idem_sqlite::{
    SqliteStore,
    sqlx::{SqlitePool, sqlite::SqliteConnectOptions},
};

async fn send(address: &str, message_id: String) -> std::io::Result<String> {
    println!("sending the invoice to {address}");
    Ok(message_id)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let path = std::env::args().nth(1).ok_or("give a file for the keys, such as keys.db")?;
    let file = SqliteConnectOptions::new().filename(path).create_if_missing(true);
    let idem = Idempotency::new(SqliteStore::new(SqlitePool::connect_with(file).await?));
    idem.store().migrate().await?;

    // No transaction can take an email back, so the claim commits before it is sent.
    let address = "customer@example.com";
    let request = Request::new("customer-7", "invoice-1042")?.json("send invoice", address)?;
    let message_id = idem.run(&request, |attempt| send(address, attempt.key_for("email"))).await?;
    println!("the invoice went out as {message_id}");
    Ok(())
}
