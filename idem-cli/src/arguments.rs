//! The command line. The doc comments here are the help.

use crate::failure::{EXIT_CODES, Failure};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use idem_core::Id;
use std::time::Duration;

/// Inspects and maintains a store of idempotency keys.
#[derive(Parser)]
#[command(name = "idem", version, after_help = EXIT_CODES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object in place of a table
    #[arg(long, global = true)]
    pub json: bool,
    #[command(flatten)]
    pub store: StoreOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Store")]
pub struct StoreOptions {
    /// The store: a mysql, postgres, sqlite, redis, redis+cluster or redis+sentinel URL
    #[arg(long = "store", global = true, env = "IDEM_STORE", hide_env_values = true)]
    pub url: Option<String>,
    /// The table in an SQL store, as NAME or SCHEMA.NAME; idem_keys by default
    #[arg(long, global = true, env = "IDEM_TABLE", hide_env_values = true)]
    pub table: Option<String>,
    /// The key prefix in a Redis store; idem: by default
    #[arg(long, global = true, env = "IDEM_PREFIX", hide_env_values = true)]
    pub prefix: Option<String>,
    /// How long connecting, or one call to the store, may take
    #[arg(long, global = true, value_name = "TIME", default_value = "10s", value_parser = time)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print the DDL of the table, for your own migration tool
    Schema {
        #[arg(ignore_case = true)]
        dialect: Dialect,
    },
    /// Create the table unless it exists
    Migrate,
    /// Check the connection, the table and the server's settings
    Check,
    /// Count the records in each state
    Stats,
    /// List the claims that have no response
    List(Listing),
    /// Show what one key holds
    Show {
        #[command(flatten)]
        name: Name,
        /// Also print the stored response or checkpoint
        #[arg(long)]
        body: bool,
    },
    /// Complete or release an abandoned claim, once you know what happened
    Resolve(Resolution),
    /// Remove the expired records, in small batches
    Purge,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dialect {
    #[value(alias = "mariadb")]
    Mysql,
    #[value(alias = "postgresql", alias = "pg")]
    Postgres,
    #[value(alias = "sqlite3")]
    Sqlite,
}

#[derive(Args)]
#[command(group = ArgGroup::new("scopes").args(["scope", "shared"]).required(true))]
pub struct Name {
    /// The idempotency key; put -- before one that starts with a hyphen
    key: String,
    /// The key's scope: its tenant, account or consumer
    #[arg(long, allow_negative_numbers = true)]
    scope: Option<String>,
    /// The key is in the shared scope
    #[arg(long)]
    shared: bool,
}

impl Name {
    pub fn id(&self) -> Result<Id, Failure> {
        // A key has no space, so any around it came with a paste. A scope can have one.
        let key = self.key.trim();
        let id = self.scope.as_ref().map_or_else(|| Id::shared(key), |scope| Id::new(scope, key));
        id.map_err(Failure::usage)
    }
}

#[derive(Args)]
pub struct Listing {
    /// Which claims
    #[arg(default_value = "abandoned", ignore_case = true)]
    pub state: Wanted,
    /// The size of a page; Redis can give a few more
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub limit: u32,
    /// Go on from the cursor that the previous page gave
    #[arg(long, value_name = "CURSOR")]
    pub after: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Wanted {
    /// The lease has lapsed, and the outcome is unknown
    Abandoned,
    /// The lease is live
    #[value(alias = "in_progress", alias = "in progress")]
    InProgress,
    /// Resolved with --release, and keeps its checkpoint for the next retry
    Released,
    /// Every claim
    All,
}

#[derive(Args)]
#[command(group = ArgGroup::new("outcome").required(true))]
pub struct Resolution {
    #[command(flatten)]
    pub name: Name,
    /// You have checked that a retry is safe: let the next one run, from the checkpoint if there is one
    #[arg(long, group = "outcome")]
    pub release: bool,
    /// The work is done: replay this JSON to callers of the Rust API (text, @FILE or @-)
    #[arg(long, group = "outcome", value_name = "JSON", allow_negative_numbers = true)]
    pub complete_json: Option<String>,
    /// The work is done: replay this status to clients of the HTTP layer
    #[arg(long, group = "outcome", value_name = "STATUS")]
    #[arg(value_parser = clap::value_parser!(u16).range(200..600))]
    pub complete_http: Option<u16>,
    /// A header of the HTTP response, as 'Name: value'; can be repeated
    #[arg(long, short = 'H', conflicts_with_all = ["release", "complete_json"])]
    pub header: Vec<String>,
    /// The body of the HTTP response (text, @FILE or @-)
    #[arg(long, conflicts_with_all = ["release", "complete_json"])]
    pub body: Option<String>,
    /// How long the response is kept; give the application's own if it is not the default
    #[arg(long, value_name = "TIME", value_parser = time, conflicts_with = "release")]
    pub retention: Option<Duration>,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.ok_or("write a time above zero with its unit, such as 500ms, 30s or 7d")
}
