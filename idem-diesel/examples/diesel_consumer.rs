//! Deduplicates a queue consumer on blocking Diesel, with no async runtime.
//!
//! `cargo run -p idem-diesel --example diesel_consumer`

use diesel::connection::SimpleConnection;
use diesel::prelude::*;
use diesel::r2d2::{ConnectionManager, Pool};
use idem_core::{Begin, BoxError, Idempotency, Request, diesel::DieselStore};
use schema::payouts;

mod schema {
    diesel::table!(payouts (id) { id -> Integer, cents -> BigInt });
}

/// For another database, change this line, the URL and the feature of `idem-core`.
type Database = Pool<ConnectionManager<SqliteConnection>>;

fn consume(
    idem: &Idempotency<DieselStore<Database>>,
    id: &str,
    cents: i64,
) -> Result<(), BoxError> {
    let request = Request::new("payouts", id)?.json("pay out", &cents)?;
    idem.store().pool().get()?.transaction(|conn| {
        match idem.claim_in_blocking(conn, &request)? {
            Begin::Replay(()) => println!("{id}: seen before"),
            Begin::Fresh(claim) => {
                diesel::insert_into(payouts::table)
                    .values(payouts::cents.eq(cents))
                    .execute(conn)?;
                idem.complete_in_blocking(conn, claim, ())?;
                println!("{id}: paid {cents}");
            }
        }
        Ok(())
    })
}

fn main() -> Result<(), BoxError> {
    // Each connection to `:memory:` is a database of its own.
    let pool = Database::builder().max_size(1).build(ConnectionManager::new(":memory:"))?;
    let idem = Idempotency::new(DieselStore::new(pool.clone()));
    idem.store().migrate_blocking()?;
    pool.get()?.batch_execute("CREATE TABLE payouts (id INTEGER PRIMARY KEY, cents BIGINT)")?;

    for (id, cents) in [("message-1", 1250), ("message-2", 400), ("message-1", 1250)] {
        consume(&idem, id, cents)?;
    }
    let paid: i64 = payouts::table.count().get_result(&mut pool.get()?)?;
    println!("3 deliveries, {paid} payouts");
    Ok(())
}
