//! `idem`, the operator's command for any of idem's stores.
//!
//! ```sh
//! export IDEM_STORE=sqlite:keys.db
//! idem migrate
//! idem list abandoned
//! idem resolve --scope customer-7 order-1 --release
//! ```

mod admin;
mod arguments;
mod compose;
mod failure;
mod inspect;
mod location;
mod report;
mod resolve;
mod store;
mod stored;
mod terminal;

use arguments::{Arguments, Command};
use clap::Parser;
use failure::{Exit, Failure};
use report::Report;
use std::{
    io::{self, Write},
    process::ExitCode,
};
use store::{Missing, Store};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            terminal::complain(error.to_string().trim_end());
            return Exit::Usage.into();
        }
    };
    let printed = run(&arguments).await.and_then(|report| {
        match io::stdout().write_all(report.render(arguments.json).as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Failure::new(Exit::Other, format!("cannot write the output: {error}")))
            }
            _ => Ok(report.exit),
        }
    });
    let exit = printed.unwrap_or_else(|failure| {
        terminal::complain(&format!("error: {}", failure.message));
        failure.exit
    });
    exit.into()
}

async fn run(arguments: &Arguments) -> Result<Report, Failure> {
    let options = &arguments.store;
    let store = || Store::open(options, Missing::Refuse);
    match &arguments.command {
        Command::Schema { dialect } => admin::schema(*dialect, options.table.as_deref()),
        Command::Migrate => admin::migrate(&Store::open(options, Missing::Create).await?).await,
        Command::Check => admin::check(&store().await?).await,
        Command::Stats => admin::stats(&store().await?).await,
        Command::Purge => admin::purge(&store().await?).await,
        Command::Show { name, body } => inspect::show(&name.id()?, *body, &store().await?).await,
        Command::List(listing) => inspect::list(listing, &store().await?).await,
        Command::Resolve(resolution) => resolve::resolve(resolution, &store().await?).await,
    }
}
