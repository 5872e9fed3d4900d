//! The shop as a process, which the story and the tests start, stop at a step and kill.

use crate::{database::Order, provider::Provider};
use clap::{Args, ValueEnum};
use idem_core::BoxError;
use reqwest::{RequestBuilder, StatusCode};
use std::{path::Path, process::Stdio, time::Duration};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    sync::Mutex,
};

#[derive(Args)]
pub struct Options {
    /// A sqlite:, mysql: or postgres: URL. The tables are created if they are missing
    #[arg(long, value_name = "URL")]
    pub database: String,
    /// The payment provider
    #[arg(long, value_name = "URL")]
    pub provider: String,
    /// The Authorization header of the provider's callbacks
    #[arg(long, env = "PROVIDER_SECRET", hide_env_values = true)]
    pub provider_secret: String,
    /// The lease, and the pause between the reconciler's rounds
    #[arg(long, value_name = "N", default_value_t = 30_000)]
    lease_ms: u64,
    /// How long the provider has to call back
    #[arg(long, value_name = "N", default_value_t = 600_000)]
    hand_off_ms: u64,
    /// Leaves abandoned orders to their clients' retries
    #[arg(long)]
    pub no_reconciler: bool,
    /// Prints a line at this step, and hangs there until it is killed
    #[arg(long, value_name = "STEP")]
    stop_at: Option<Step>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Step {
    OrderWritten,
    OrderCommitted,
    Charged,
    HandedOff,
    PaymentWritten,
    PaymentCommitted,
}

impl Options {
    pub fn lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms)
    }

    pub fn hand_off(&self) -> Duration {
        Duration::from_millis(self.hand_off_ms)
    }

    pub fn reach(&self, step: Step) {
        if self.stop_at == Some(step) {
            println!("stopped");
            loop {
                std::thread::park();
            }
        }
    }
}

/// Dropping it kills the process.
pub struct ShopProcess {
    url: String,
    http: reqwest::Client,
    child: Mutex<(Child, Lines<BufReader<ChildStdout>>)>,
}

impl ShopProcess {
    pub async fn start(
        program: &Path,
        database: &str,
        provider: &Provider,
        options: &str,
    ) -> Result<Self, BoxError> {
        let mut command = Command::new(program);
        command.args(["serve", "--database", database, "--provider", &provider.url]);
        command.args(options.split_whitespace()).env("PROVIDER_SECRET", &provider.secret);
        let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut output = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        let line = output.next_line().await?.unwrap_or_default();
        let url = line.strip_prefix("listening on ").ok_or("the shop did not start")?.to_owned();
        let http = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { url, http, child: Mutex::new((child, output)) })
    }

    /// Waits until the process has reached the step of `--stop-at`, and then sends it `kill -9`.
    pub async fn kill_at_its_step(&self) -> Result<(), BoxError> {
        let (child, output) = &mut *self.child.lock().await;
        output.next_line().await?.ok_or("the shop ended before its step")?;
        Ok(child.kill().await?)
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.http.post(format!("{}{path}", self.url))
    }

    /// One try at a customer's checkout. Each has one, with the same key and cart in every try.
    pub async fn checkout(&self, customer: u32) -> reqwest::Result<(StatusCode, String)> {
        let request = self.post("/orders").header("X-Customer-Id", customer);
        let request = request.header("Idempotency-Key", "checkout-1");
        let response = request.json(&serde_json::json!({ "cents": 1250 })).send().await?;
        Ok((response.status(), response.text().await?))
    }

    pub async fn orders(&self, customer: u32) -> reqwest::Result<Vec<Order>> {
        let request = self.http.get(format!("{}/orders", self.url));
        request.header("X-Customer-Id", customer).send().await?.error_for_status()?.json().await
    }
}
