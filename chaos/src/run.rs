//! A run from start to report: load and faults, then calm, then the audit.

use crate::{
    Setup, Store,
    app::connect_redis,
    audit::Audit,
    clients::{Clients, PATIENCE},
    effects::{Database, Effect, Journal},
    faults::Faults,
    fleet::{PROCESSES, Process, Socket},
    protocol::LEASE,
    provider::Provider,
    proxy::Proxy,
};
use clap::Args;
use futures_util::FutureExt;
use idem_core::{BoxError, IdempotencyStore, mysql::MySqlStore, postgres::PostgresStore};
use std::{fs::File, path::PathBuf, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

const ENOUGH_KEYS: usize = 100_000;
const ENOUGH_FAULTS: usize = 200;
const LONGEST_RUN: Duration = Duration::from_secs(900);

#[derive(Args)]
pub struct Options {
    store: Store,
    /// The store's URL, with the proxy's ports. Its tables are dropped
    #[arg(long)]
    url: String,
    /// A loopback port for the proxy, and that of the server behind it
    #[arg(long, value_name = "FROM:TO", required = true, value_parser = parse_ports)]
    proxy: Vec<(u16, u16)>,
    /// The file for the effects of the leased mode
    #[arg(long)]
    journal: PathBuf,
    /// The heading of the report
    #[arg(long)]
    title: String,
    /// How long the faults last. By default, until there are 100,000 keys and 200 faults
    #[arg(long)]
    seconds: Option<u32>,
    /// Switches idem off, and fails unless every mode then has duplicates
    #[arg(long)]
    without_idem: bool,
}

fn parse_ports(text: &str) -> Result<(u16, u16), BoxError> {
    let (from, to) = text.split_once(':').ok_or("write it as FROM:TO")?;
    Ok((from.parse()?, to.parse()?))
}

/// Returns whether the run passed.
pub async fn run(options: Options) -> Result<bool, BoxError> {
    let proxy = Arc::new(Proxy::default());
    for &(from, to) in &options.proxy {
        proxy.forward(from, to).await?;
    }
    match options.store {
        Store::Mysql => run_on_sql::<MySqlStore>(&options, &proxy).await,
        Store::Postgres => run_on_sql::<PostgresStore>(&options, &proxy).await,
        Store::Redis => {
            let phased = async || Ok(connect_redis(&options.url).await?.1);
            exercise(&options, &proxy, phased, async || Ok(Vec::new())).await
        }
    }
}

async fn run_on_sql<S: Database>(options: &Options, proxy: &Proxy) -> Result<bool, BoxError> {
    let open = || S::open(&options.url);
    open()?.reset().await?;
    let effects = async || Ok(open()?.effects().await?);
    exercise(options, proxy, async || open()?.phased(), effects).await
}

async fn exercise<S: IdempotencyStore>(
    options: &Options,
    proxy: &Proxy,
    open_phased: impl AsyncFnOnce() -> Result<S, BoxError>,
    read_table: impl AsyncFnOnce() -> Result<Vec<Effect>, BoxError>,
) -> Result<bool, BoxError> {
    let (store, with_idem) = (options.store, !options.without_idem);
    let (url, journal) = (options.url.clone(), options.journal.clone());
    File::create(&journal)?;
    let (sockets, urls): (Vec<_>, _) =
        (0..PROCESSES).map(|_| Socket::bind()).collect::<Result<_, _>>()?;
    let clients = Clients::new(store, urls)?;
    let (provider, provider_port) = Provider::start(clients.clone()).await?;
    let setup = Setup { store, url, with_idem, journal, provider_port };
    let processes = sockets.into_iter().map(|socket| Process::start(socket, &setup));
    let mut processes = processes.collect::<Result<Vec<_>, _>>()?;

    let (faults, started) = (Faults::default(), Instant::now());
    let limit = options.seconds.map_or(LONGEST_RUN, |seconds| Duration::from_secs(seconds.into()));
    let has_enough = || clients.keys() >= ENOUGH_KEYS && faults.total() >= ENOUGH_FAULTS;
    let timer = async {
        while started.elapsed() < limit && (options.seconds.is_some() || !has_enough()) {
            sleep(Duration::from_millis(100)).await;
        }
        faults.stop.cancel();
        Ok(started.elapsed().as_secs())
    };
    let (seconds, ..) = tokio::try_join!(
        timer,
        clients.send(&faults.stop).map(Ok),
        faults.harm_processes(&mut processes),
        faults.harm_network(proxy, store, with_idem).map(Ok),
        faults.harm_servers(options.proxy.len(), (limit / 2).min(Duration::from_secs(15))),
    )?;

    clients.finish().await;
    // Without idem, asking again would make a duplicate of every key.
    if with_idem {
        for key in left_by_reconciler(open_phased().await?).await? {
            clients.told.lock()[key].stuck = true;
        }
        clients.ask_all_again().await;
        clients.finish().await;
    }
    for process in &mut processes {
        process.end().await?;
    }

    let effects = [read_table().await?, Journal::read(&setup.journal)?, provider.effects()];
    let audit = Audit::new(store, &clients.told.lock(), &effects.concat());
    let (passed, verdict) = match with_idem {
        true if !audit.is_clean() => (false, "FAILED"),
        true if options.seconds.is_none() && !has_enough() => (false, "FAILED, too few keys"),
        true => (true, "passed"),
        false if audit.has_duplicates_in_every_mode() => (true, "duplicates, as expected"),
        false => (false, "FAILED, a mode has no duplicate"),
    };
    let (title, keys, total) = (&options.title, clients.keys(), faults.total());
    println!("{title}: {verdict}. {keys} keys and {total} faults in {seconds} s\n{faults}{audit}");
    if with_idem {
        audit.examples.iter().for_each(|example| println!("  {example}"));
    }
    Ok(passed)
}

/// The clients have gone, so only the reconciler can finish the orders that are still open.
async fn left_by_reconciler(phased: impl IdempotencyStore) -> Result<Vec<usize>, BoxError> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match open_keys(&phased).await {
            Ok(keys) if keys.is_empty() => return Ok(keys),
            open if Instant::now() > deadline => return open,
            _ => sleep(LEASE).await,
        }
    }
}

async fn open_keys(store: &impl IdempotencyStore) -> Result<Vec<usize>, BoxError> {
    let (mut keys, mut after) = (Vec::new(), None);
    loop {
        let page = store.claims(after.as_deref(), 1000).await?;
        for (id, _) in page.claims {
            keys.push(id.key().parse()?);
        }
        after = page.next;
        if after.is_none() {
            return Ok(keys);
        }
    }
}
