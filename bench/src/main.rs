//! Measures idem beside its peers. `scripts/bench` builds this and starts its servers.

mod cases;
mod chart;
mod delay;
mod load;
mod report;
mod servers;
mod sides;

use clap::Parser;
use load::Plan;
use servers::Servers;
use std::{path::PathBuf, time::Duration};

#[derive(Parser)]
struct Arguments {
    /// Fewer and shorter rounds.
    #[arg(long)]
    quick: bool,
    /// Leaves the baselines out, for a profiler.
    #[arg(long)]
    alone: bool,
    /// Where `bench.json` and `bench.svg` go.
    #[arg(long)]
    out: PathBuf,
    #[command(flatten)]
    servers: Servers,
    /// What to measure.
    #[arg(value_enum, default_values_t = cases::HEADLINE)]
    cases: Vec<cases::Case>,
}

/// What every case needs.
pub struct Bench {
    plan: Plan,
    servers: Servers,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { quick, alone, out, servers, cases } = Arguments::parse();
    let (rounds, millis) = if quick { (5, 800) } else { (9, 1500) };
    let bench =
        Bench { plan: Plan { rounds, round: Duration::from_millis(millis), alone }, servers };

    println!("{}", report::HEADING);
    let mut rows = Vec::new();
    for case in cases {
        for row in case.run(&bench).await? {
            println!("{row}");
            rows.push(row);
        }
    }
    std::fs::write(out.join("bench.json"), serde_json::to_string_pretty(&rows)?)?;
    std::fs::write(out.join("bench.svg"), chart::svg(&rows))?;
    Ok(())
}
