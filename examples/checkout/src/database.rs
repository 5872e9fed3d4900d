//! The shop's own tables, in plain sqlx. An application with one database needs no trait here.

use idem_core::{
    BoxError, TransactionalStore, async_trait, mysql::MySqlStore, sqlite::SqliteStore,
};
use serde::{Deserialize, Serialize};
use sqlx::{
    MySqlPool, SqlitePool,
    mysql::{MySqlPoolOptions, MySqlQueryResult},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteQueryResult},
};

#[derive(Deserialize, Serialize)]
pub struct Item {
    pub sku: String,
    pub quantity: u32,
    pub price_cents: u32,
}

#[derive(Serialize)]
pub struct Order {
    pub id: i64,
    pub items: Vec<Item>,
}

#[async_trait]
pub trait Database: TransactionalStore + Sized {
    /// Connects, and creates the shop's tables and idem's.
    async fn open(url: &str) -> Result<Self, BoxError>;

    async fn insert_order(
        connection: &mut Self::Connection,
        customer: &str,
        items: &[Item],
    ) -> sqlx::Result<i64>;

    /// All of a customer's orders, or the one with this id.
    async fn orders(&self, customer: &str, id: Option<i64>) -> sqlx::Result<Vec<Order>>;
}

const INSERT_ORDER: &str = "INSERT INTO orders (customer) VALUES (?)";
const INSERT_ITEM: &str =
    "INSERT INTO order_items (order_id, line, sku, quantity, price_cents) VALUES (?, ?, ?, ?, ?)";
const SELECT_ORDERS: &str = "
    SELECT id, sku, quantity, price_cents FROM orders JOIN order_items ON order_id = id
    WHERE customer = ? AND id = COALESCE(?, id) ORDER BY id, line";

/// The statements are the same on both databases, but sqlx's types are not.
macro_rules! impl_database {
    ($store:ty, $connect:expr, $inserted_id:expr) => {
        #[async_trait]
        impl Database for $store {
            async fn open(url: &str) -> Result<Self, BoxError> {
                let store = Self::new($connect(url).await?);
                store.migrate().await?;
                Ok(store)
            }

            async fn insert_order(
                connection: &mut Self::Connection,
                customer: &str,
                items: &[Item],
            ) -> sqlx::Result<i64> {
                let order = sqlx::query(INSERT_ORDER).bind(customer);
                let id = ($inserted_id)(&order.execute(&mut *connection).await?);
                for (line, item) in (1..).zip(items) {
                    let row = sqlx::query(INSERT_ITEM).bind(id).bind(line).bind(&item.sku);
                    row.bind(item.quantity)
                        .bind(item.price_cents)
                        .execute(&mut *connection)
                        .await?;
                }
                Ok(id)
            }

            async fn orders(&self, customer: &str, id: Option<i64>) -> sqlx::Result<Vec<Order>> {
                let rows = sqlx::query_as(SELECT_ORDERS).bind(customer).bind(id);
                Ok(into_orders(rows.fetch_all(&**self.pool()).await?))
            }
        }
    };
}

impl_database!(SqliteStore, connect_sqlite, SqliteQueryResult::last_insert_rowid);
impl_database!(MySqlStore, connect_mysql, |done: &MySqlQueryResult| done.last_insert_id() as i64);

fn into_orders(rows: Vec<(i64, String, u32, u32)>) -> Vec<Order> {
    let mut orders = Vec::<Order>::new();
    for (id, sku, quantity, price_cents) in rows {
        let item = Item { sku, quantity, price_cents };
        match orders.last_mut().filter(|order| order.id == id) {
            Some(order) => order.items.push(item),
            None => orders.push(Order { id, items: vec![item] }),
        }
    }
    orders
}

async fn connect_sqlite(url: &str) -> sqlx::Result<SqlitePool> {
    let options = url.parse::<SqliteConnectOptions>()?.create_if_missing(true);
    let pool = SqlitePool::connect_with(options.journal_mode(SqliteJournalMode::Wal)).await?;
    let tables = "
        CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer TEXT NOT NULL);
        CREATE INDEX IF NOT EXISTS orders_by_customer ON orders (customer);
        CREATE TABLE IF NOT EXISTS order_items (
            order_id INTEGER NOT NULL REFERENCES orders, line INTEGER NOT NULL, sku TEXT NOT NULL,
            quantity INTEGER NOT NULL, price_cents INTEGER NOT NULL, PRIMARY KEY (order_id, line))";
    sqlx::raw_sql(tables).execute(&pool).await?;
    Ok(pool)
}

async fn connect_mysql(url: &str) -> sqlx::Result<MySqlPool> {
    let pool = MySqlPoolOptions::new().max_connections(16).connect(url).await?;
    let tables = "
        CREATE TABLE IF NOT EXISTS orders (
            id BIGINT AUTO_INCREMENT PRIMARY KEY, customer VARBINARY(255) NOT NULL, KEY (customer));
        CREATE TABLE IF NOT EXISTS order_items (
            order_id BIGINT NOT NULL, line INT NOT NULL,
            sku VARCHAR(64) CHARACTER SET utf8mb4 NOT NULL,
            quantity INT UNSIGNED NOT NULL, price_cents INT UNSIGNED NOT NULL,
            PRIMARY KEY (order_id, line), FOREIGN KEY (order_id) REFERENCES orders (id))";
    sqlx::raw_sql(tables).execute(&pool).await?;
    Ok(pool)
}
