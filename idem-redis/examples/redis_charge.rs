//! Sends one payment three times at once, and charges once.
//!
//! ```sh
//! redis-server --appendonly yes &
//! cargo run -p idem-redis --example redis_charge -- redis://127.0.0.1
//! ```

use idem_core::{Idempotency, Request};
use idem_redis::RedisStore;
use std::{error::Error, io};

async fn charge(provider_key: String, cents: u64) -> io::Result<String> {
    println!("charging {cents} cents");
    Ok(format!("receipt {provider_key}"))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("give a URL, such as redis://127.0.0.1")?;
    let idem = Idempotency::new(RedisStore::connect(&url).await?);

    // A client makes its key once for each payment, outside its retry loop.
    let key = uuid::Uuid::new_v4().to_string();
    let request = Request::new("customer-7", key)?.json("charge", &1250)?;
    let pay = || idem.run(&request, |attempt| charge(attempt.key_for("charge"), 1250));

    let (first, second, third) = tokio::try_join!(pay(), pay(), pay())?;
    println!("{first}\n{second}\n{third}");
    Ok(())
}
