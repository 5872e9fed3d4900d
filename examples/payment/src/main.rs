//! The command line. Start reading in `shop.rs`.

mod story;

use clap::{Parser, Subcommand};
use idem_core::{BoxError, mysql::MySqlStore, postgres::PostgresStore, sqlite::SqliteStore};
use payment::{database::Database, process::Options, shop};
use std::process::ExitCode;
use tokio::net::TcpListener;

/// With no command, kills a shop in the middle of two checkouts and shows how they end.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serves POST /orders, GET /orders and POST /callback on a free loopback port
    Serve(Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr);
    log.with_max_level(tracing::Level::ERROR).init();
    let result = match Arguments::parse().command {
        None => story::tell().await,
        Some(Command::Serve(options)) => match options.database.split_once(':') {
            Some(("sqlite", _)) => serve::<SqliteStore>(options).await,
            Some(("mysql", _)) => serve::<MySqlStore>(options).await,
            Some(("postgres" | "postgresql", _)) => serve::<PostgresStore>(options).await,
            _ => Err("--database takes a URL that starts with sqlite:, mysql: or postgres:".into()),
        },
    };
    result
        .inspect_err(|error| eprintln!("payment: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn serve<S: Database>(options: Options) -> Result<(), BoxError> {
    let store = S::open(&options.database).await;
    let store = store.map_err(|error| format!("cannot open the database: {error}"))?;
    let app = shop::router(store, options)?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}
