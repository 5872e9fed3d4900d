//! The work that the transactional cases protect: an order and its items, on MySQL.

use super::{BODY_BYTES, Outcome, Side, body};
use anyhow::Result;
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use sqlx::{Executor, MySqlConnection, MySqlPool};
use std::{sync::LazyLock, time::Duration};

/// The order of a key that starts with this holds its transaction open for [`SLOW`].
pub const SLOW_KEY_PREFIX: &str = "ffffffff";
pub const SLOW: Duration = Duration::from_secs(3);

#[derive(Clone, Serialize, Deserialize)]
pub struct Cart {
    items: Vec<Item>,
    note: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Item {
    sku: String,
    quantity: u32,
    price_cents: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    id: u64,
    cart: Cart,
}

pub static CART: LazyLock<Cart> =
    LazyLock::new(|| serde_json::from_slice(&body(BODY_BYTES)).expect("the body is a cart"));

pub async fn create_tables(pool: &MySqlPool) -> Result<()> {
    let schema = "
        DROP TABLE IF EXISTS orders, order_items;
        CREATE TABLE orders (id BIGINT AUTO_INCREMENT PRIMARY KEY, customer VARCHAR(64) NOT NULL);
        CREATE TABLE order_items (
            id BIGINT AUTO_INCREMENT PRIMARY KEY, order_id BIGINT NOT NULL,
            sku VARCHAR(64) NOT NULL, quantity INT NOT NULL, price_cents INT NOT NULL)";
    pool.execute(sqlx::raw_sql(schema)).await?;
    Ok(())
}

pub async fn insert(connection: &mut MySqlConnection, key: &str) -> Result<Order> {
    let order = sqlx::query("INSERT INTO orders (customer) VALUES (?)").bind(super::SCOPE);
    let id = connection.execute(order).await?.last_insert_id();
    let mut items =
        sqlx::QueryBuilder::new("INSERT INTO order_items (order_id, sku, quantity, price_cents) ");
    items.push_values(&CART.items, |mut row, item| {
        row.push_bind(id).push_bind(&item.sku).push_bind(item.quantity).push_bind(item.price_cents);
    });
    connection.execute(items.build()).await?;
    if key.starts_with(SLOW_KEY_PREFIX) {
        tokio::time::sleep(SLOW).await;
    }
    Ok(Order { id, cart: CART.clone() })
}

pub fn unprotected(pool: MySqlPool) -> Side {
    async fn call(pool: &MySqlPool, key: &str) -> Result<Outcome> {
        let mut transaction = pool.begin().await?;
        insert(&mut transaction, key).await?;
        transaction.commit().await?;
        Ok(Outcome::Ran)
    }
    Side::new("no protection", pool, |pool, key| call(pool, key).boxed())
}
