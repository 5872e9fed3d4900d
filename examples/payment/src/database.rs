//! The shop's own table, in plain sqlx. An application with one database needs no trait here.

use idem_core::{
    BoxError, TransactionalStore, async_trait, mysql::MySqlStore, postgres::PostgresStore,
    sqlite::SqliteStore,
};
use serde::{Deserialize, Serialize};
use sqlx::Pool;

/// A row of `orders`, and the checkout's checkpoint.
#[derive(Debug, Deserialize, Serialize)]
pub struct Order {
    pub id: String,
    pub cents: i64,
    pub paid: i64,
}

#[async_trait]
pub trait Database: TransactionalStore + Sized {
    /// Connects, and creates the shop's table and idem's.
    async fn open(url: &str) -> Result<Self, BoxError>;

    async fn insert_order(
        connection: &mut Self::Connection,
        customer: i64,
        order: &Order,
    ) -> sqlx::Result<()>;

    /// Adds to what is paid, so running it twice would show.
    async fn add_payment(
        connection: &mut Self::Connection,
        order: &Order,
        cents: i64,
    ) -> sqlx::Result<()>;

    async fn orders(&self, customer: i64) -> sqlx::Result<Vec<Order>>;
}

const CREATE_TABLE: &str = "CREATE TABLE IF NOT EXISTS orders (
    id VARCHAR(36) PRIMARY KEY, customer BIGINT NOT NULL, cents BIGINT NOT NULL, paid BIGINT NOT NULL)";

/// The databases differ in their types and their placeholders.
macro_rules! impl_database {
    ($store:ty, $driver:ty, $a:literal, $b:literal, $c:literal) => {
        #[async_trait]
        impl Database for $store {
            async fn open(url: &str) -> Result<Self, BoxError> {
                let pool = Pool::<$driver>::connect(url).await?;
                sqlx::raw_sql(CREATE_TABLE).execute(&pool).await?;
                let store = Self::new(pool);
                store.migrate().await?;
                Ok(store)
            }

            async fn insert_order(
                connection: &mut Self::Connection,
                customer: i64,
                order: &Order,
            ) -> sqlx::Result<()> {
                let sql = concat!("INSERT INTO orders VALUES (", $a, ", ", $b, ", ", $c, ", 0)");
                let insert = sqlx::query(sql).bind(&order.id).bind(customer).bind(order.cents);
                insert.execute(connection).await.map(drop)
            }

            async fn add_payment(
                connection: &mut Self::Connection,
                order: &Order,
                cents: i64,
            ) -> sqlx::Result<()> {
                let sql = concat!("UPDATE orders SET paid = paid + ", $a, " WHERE id = ", $b);
                sqlx::query(sql).bind(cents).bind(&order.id).execute(connection).await.map(drop)
            }

            async fn orders(&self, customer: i64) -> sqlx::Result<Vec<Order>> {
                let sql = concat!("SELECT id, cents, paid FROM orders WHERE customer = ", $a);
                let rows = sqlx::query_as(sql).bind(customer).fetch_all(&**self.pool()).await?;
                Ok(rows.into_iter().map(|(id, cents, paid)| Order { id, cents, paid }).collect())
            }
        }
    };
}

impl_database!(SqliteStore, sqlx::Sqlite, "?", "?", "?");
impl_database!(MySqlStore, sqlx::MySql, "?", "?", "?");
impl_database!(PostgresStore, sqlx::Postgres, "$1", "$2", "$3");
