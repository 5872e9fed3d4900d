//! A database of its own for each test, and in it one customer and provider for each case.

use futures_util::FutureExt;
use payment::{process::ShopProcess, provider::Provider};
use reqwest::{StatusCode, Url};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection};
use std::{
    cell::Cell,
    env,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    time::Duration,
};
use tokio::time::{sleep, timeout};
use uuid::Uuid;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_payment");

#[derive(Clone, Copy, PartialEq)]
pub enum Server {
    Sqlite,
    MySql,
    Postgres,
}

pub struct World {
    database: String,
    customers: Cell<u32>,
}

pub async fn run(server: Server, rule: impl AsyncFnOnce(&World)) {
    let (directory, name) = (tempfile::tempdir().unwrap(), Uuid::new_v4().simple());
    let name = format!("payment_{name}");
    let database = match server.url() {
        None => format!("sqlite:{}/shop.db?mode=rwc", directory.path().display()),
        Some(url) => {
            let mut url = Url::parse(&url).unwrap();
            url.set_path(&name);
            url.into()
        }
    };
    server.execute(format!("CREATE DATABASE {name}")).await;
    let world = World { database, customers: Cell::new(0) };
    let testing = timeout(Duration::from_secs(180), rule(&world));
    let outcome = AssertUnwindSafe(testing).catch_unwind().await;
    let force = if server == Server::Postgres { "WITH (FORCE)" } else { "" };
    server.execute(format!("DROP DATABASE {name} {force}")).await;
    outcome.unwrap_or_else(|panic| resume_unwind(panic)).expect("the order never finished");
}

impl Server {
    fn url(self) -> Option<String> {
        let variable = match self {
            Self::Sqlite => return None,
            Self::MySql => "IDEM_MYSQL_URL",
            Self::Postgres => "IDEM_POSTGRES_URL",
        };
        Some(env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set")))
    }

    async fn execute(self, sql: String) {
        let (Some(url), sql) = (self.url(), sqlx::raw_sql(AssertSqlSafe(sql))) else { return };
        if self == Self::MySql {
            sql.execute(&mut MySqlConnection::connect(&url).await.unwrap()).await.unwrap();
        } else {
            sql.execute(&mut PgConnection::connect(&url).await.unwrap()).await.unwrap();
        }
    }
}

impl World {
    pub async fn case(&self) -> Case<'_> {
        self.customers.set(self.customers.get() + 1);
        let provider = Provider::start().await.unwrap();
        Case { database: &self.database, customer: self.customers.get(), provider }
    }
}

pub struct Case<'a> {
    database: &'a str,
    pub customer: u32,
    pub provider: Arc<Provider>,
}

impl Case<'_> {
    pub async fn start(&self, options: &str) -> ShopProcess {
        let options = format!("--lease-ms 250 {options}");
        ShopProcess::start(PROGRAM.as_ref(), self.database, &self.provider, &options).await.unwrap()
    }

    /// Starts a process, and kills it when `cause` has brought it to the step.
    pub async fn kill_at(&self, step: &str, options: &str, cause: impl AsyncFnOnce(&ShopProcess)) {
        println!("killing at {step}");
        let shop = self.start(&format!("--stop-at {step} {options}")).await;
        let (killed, ()) = tokio::join!(shop.kill_at_its_step(), cause(&shop));
        killed.unwrap();
    }

    pub async fn kill_checkout_at(&self, step: &str) {
        let checkout = async |shop: &ShopProcess| self.checkout_is_cut_off(shop).await;
        self.kill_at(step, "--no-reconciler --hand-off-ms 250", checkout).await;
    }

    pub async fn checkout_is_cut_off(&self, shop: &ShopProcess) {
        self.try_checkout(shop).await.expect_err("the process was to die first");
    }

    /// Retries as a client does.
    pub async fn checkout(&self, shop: &ShopProcess) -> (StatusCode, String) {
        self.try_checkout(shop).await.unwrap()
    }

    async fn try_checkout(&self, shop: &ShopProcess) -> reqwest::Result<(StatusCode, String)> {
        loop {
            let (status, body) = shop.checkout(self.customer).await?;
            if !is_retryable(status) {
                return Ok((status, body));
            }
        }
    }

    /// Retries as a provider does.
    pub async fn call_back(&self, shop: &ShopProcess) {
        loop {
            let status = self.provider.call_back(shop).await.unwrap();
            if !is_retryable(status) {
                return assert_eq!(status, StatusCode::OK);
            }
        }
    }

    /// What is paid of each order.
    pub async fn paid(&self, shop: &ShopProcess) -> Vec<i64> {
        shop.orders(self.customer).await.unwrap().iter().map(|order| order.paid).collect()
    }

    /// Returns when the provider has a charge, and settles it without a callback.
    pub async fn settle(&self) {
        until(async || self.provider.settle().is_some()).await;
    }

    pub async fn wait_until_paid(&self, shop: &ShopProcess) {
        until(async || self.paid(shop).await != [0]).await;
    }

    /// One order, paid once by one charge, and a response that names both and never changes.
    pub async fn assert_finished(&self, shop: &ShopProcess) {
        let response = self.checkout(shop).await;
        assert_eq!(response.0, StatusCode::CREATED, "{}", response.1);
        self.call_back(shop).await;
        assert_eq!(self.checkout(shop).await, response);

        let (orders, charges) =
            (shop.orders(self.customer).await.unwrap(), self.provider.charges());
        assert_eq!((self.paid(shop).await, charges.len()), (vec![1250], 1));
        let receipt = json!({ "order": orders[0].id, "charge": charges[0].id, "cents": 1250 });
        assert_eq!(serde_json::from_str::<Value>(&response.1).unwrap(), receipt);
    }
}

fn is_retryable(status: StatusCode) -> bool {
    matches!(status, StatusCode::CONFLICT | StatusCode::SERVICE_UNAVAILABLE)
}

/// For what only another process's database or requests can tell.
pub async fn until(holds: impl AsyncFn() -> bool) {
    while !holds().await {
        sleep(Duration::from_millis(20)).await;
    }
}
